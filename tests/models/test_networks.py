import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.models.catalog import get_checkpoint_path
from dmgbench.models.checkpoint_model import read_checkpoint
from dmgbench.models.fast.network import ResNet18Backbone
from dmgbench.models.registry import load_model
from dmgbench.models.runtime.batch_norm_folding import fold_batch_norms
from dmgbench.models.siamese.network import SiameseUNet
from dmgbench.workflows.evaluation.evaluate import evaluate
from tests.parity.synthetic_weights import PARITY_DIRECTORY, generate_state_dict


def test_siamese_unet_matches_reference_outputs():
    network = SiameseUNet().eval()
    network.load_state_dict(generate_state_dict(PARITY_DIRECTORY / "microsoft" / "siam_unet.keys.json.gz"))
    reference_arrays = np.load(PARITY_DIRECTORY / "microsoft" / "siam_unet.npz")

    with torch.no_grad():
        pre_features, post_features = map(network.encode_images, torch.tensor(reference_arrays["input"]).chunk(2, 1))
        outputs = (
            network.localize_buildings(pre_features),
            network.localize_buildings(post_features),
            network.classify_damage(pre_features, post_features),
        )

    for output, name in zip(outputs, ("output_loc_pre", "output_loc_post", "output_cls"), strict=True):
        assert np.abs(output.numpy() - reference_arrays[name]).max() <= 5e-5 * np.abs(reference_arrays[name]).max()


def test_backbone_matches_timm_resnet18():
    import timm

    timm_backbone, backbone = (
        timm.create_model("resnet18", features_only=True, out_indices=(1, 2, 3), zero_init_last=False),
        ResNet18Backbone(),
    )
    backbone.load_state_dict(timm_backbone.state_dict())
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(backbone.eval()(images), timm_backbone.eval()(images))


@pytest.mark.parametrize("model_name", ["fast", "slim", "siamese-unet"])
def test_folding_removes_batch_norms_and_preserves_output(model_name):
    original_network = read_checkpoint(get_checkpoint_path(model_name)).network
    folded_network, images = (
        copy.deepcopy(original_network),
        torch.rand(2, 1, 3, 64, 64, generator=torch.manual_seed(0)),
    )

    fold_batch_norms(folded_network, list(images))

    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in folded_network.modules())
    torch.testing.assert_close(folded_network(*images), original_network(*images), atol=1e-3, rtol=1e-3)


class ConvNormNetwork(nn.Module):
    def __init__(self, forward_function):
        super().__init__()
        self.conv, self.norm, self.forward_function = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), forward_function

    def forward(self, inputs):
        return self.forward_function(self.conv(inputs), self.norm)


@pytest.mark.parametrize(
    "forward_function",
    [lambda features, norm: norm(features) + features, lambda features, norm: norm(features.relu_())],
)
def test_batch_norm_is_not_folded_unless_sole_consumer_of_convolution(forward_function):
    network = ConvNormNetwork(forward_function)
    fold_batch_norms(network, [torch.rand(1, 2, 4, 4)])
    assert isinstance(network.norm, nn.BatchNorm2d)


@pytest.mark.parametrize("model_name", ["fast", "slim", "siamese-unet"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_optimized_model_matches_fp32_on_synthetic_tiles(model_name, device, sample_directory):
    models = [load_model(model_name, device=device), load_model(model_name, device="cpu", precision="fp32")]
    optimized_scores, fp32_scores = (result.overall for result in evaluate(models, sample_directory).results)
    assert fp32_scores.bld_1 > 0.7
    assert optimized_scores.bld_1 == pytest.approx(fp32_scores.bld_1, abs=0.01)


@pytest.mark.gpu
def test_compilation_preserves_masks(fast_model):
    compiled_model, pair = load_model("fast", device="cuda", compile=True), generate_pair(0, 256)
    compiled_model.configure_for_workload(1)
    actual, expected = (model.predict(pair.pre[None], pair.post[None])[0] for model in (compiled_model, fast_model))
    assert (actual.buildings == expected.buildings).mean() > 0.999


def test_windowed_inference_matches_full_image(fast_model, monkeypatch):
    pair = generate_pair(1, 500)
    [full_prediction] = fast_model.predict(pair.pre[None], pair.post[None])
    monkeypatch.setattr(fast_model, "window", 384)
    [windowed_prediction] = fast_model.predict(pair.pre[None], pair.post[None])
    assert (full_prediction.buildings == windowed_prediction.buildings).mean() > 0.995


@pytest.mark.parametrize("model_name", ["fast", "slim", "siamese-unet"])
def test_missing_weights_error_includes_file_name(tmp_path, model_name):
    with pytest.raises(DmgbenchError, match=r"There is no .*missing\.pth\. Check the path"):
        load_model(model_name, weights=tmp_path / "missing.pth")


def test_shape_mismatch_error_includes_tensor_name(tmp_path):
    state_dict = safetensors.torch.load_file(get_checkpoint_path("fast")) | {"damage_head.bias": torch.zeros(5)}
    safetensors.torch.save_file(
        state_dict, tmp_path / "w.safetensors", {"architecture": "fast", "training_tiles": "[]"}
    )
    with pytest.raises(DmgbenchError, match=r"w.safetensors does not match fast: damage_head.bias has shape \[5\]"):
        load_model(tmp_path / "w.safetensors")


@pytest.mark.parametrize(
    ("content", "expected_cause"),
    [(b"<?xml version", "web page"), (b"\x1f\x8b\x08 and so on", "gzip archive"), (b"", "truncated")],
)
def test_invalid_weights_error_identifies_file_type(tmp_path, content, expected_cause):
    (tmp_path / "weights").write_bytes(content)
    for model_name in ("fast", "siamese-unet"):
        with pytest.raises(DmgbenchError, match=expected_cause):
            load_model(model_name, weights=tmp_path / "weights")
