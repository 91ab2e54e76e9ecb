import numpy as np
import pytest
import torch

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.models.catalog import get_checkpoint_path
from dmgbench.models.checkpoint_model import read_checkpoint
from dmgbench.models.registry import load_model
from dmgbench.models.siamese.network import SiameseUNet


def load_authors_model(state_dict, directory):
    torch.save({"state_dict": state_dict, "epoch": 3, "best_f1": np.float64(0.7)}, directory / "model_best.pth.tar")
    return load_model("siamese-unet", weights=directory / "model_best.pth.tar", precision="fp32")


def test_authors_model_standardizes_before_tiling_and_includes_background_in_argmax(tmp_path):
    network = read_checkpoint(get_checkpoint_path("siamese-unet")).network.requires_grad_(False)
    pair = generate_pair(0, 512)
    images = [image[:256].copy() for image in (pair.pre, pair.post)]
    for image in images:
        image[:, 256:] //= 2  # makes the patch statistics differ from the image statistics

    standardized_images = [
        torch.tensor((image - image.mean((0, 1))) / image.std((0, 1))).float().permute(2, 0, 1)[None]
        for image in images
    ]
    building_masks, damage_logit_patches = [], []
    for patches in zip(*(image.split(256, 3) for image in standardized_images), strict=True):
        pre_features, post_features = map(network.encode_images, patches)
        building_masks.append(network.localize_buildings(pre_features)[0].argmax(0))
        damage_logit_patches.append(network.classify_damage(pre_features, post_features)[0])
    building_mask, damage_logits = torch.cat(building_masks, 1), torch.cat(damage_logit_patches, 2)
    # Increase the background logit until it is the maximum on a third of the building pixels.
    bias_offset = (damage_logits[1:].amax(0) - damage_logits[0])[building_mask > 0].quantile(1 / 3)
    damage_logits[0] += bias_offset
    network.conv_c.bias[0] += bias_offset

    model = load_authors_model(network.state_dict(), tmp_path)
    (prediction,) = model.predict(images[0][None], images[1][None])

    assert building_mask.sum() > 5000
    assert (prediction.buildings != building_mask.numpy()).sum() <= 5
    assert (prediction.damage != (damage_logits.argmax(0) * building_mask).numpy()).sum() <= 5
    assert (prediction.damage[prediction.buildings > 0] == 0).mean() == pytest.approx(1 / 3, abs=0.01)
    assert model.trained_on.splits == {"train", "tier3", "test", "hold"}


def test_missing_key_error_includes_key_name(tmp_path):
    state_dict = SiameseUNet().state_dict()
    del state_dict["conv_c.bias"]

    with pytest.raises(DmgbenchError, match=r"conv_c\.bias is missing"):
        load_authors_model(state_dict, tmp_path)
