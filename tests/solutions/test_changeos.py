"""ChangeOS compared with the output of torchange 0.0.4 on the same synthetic weights."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from dmgbench.solutions.changeos.model import Solution

from dmgbench.core.model_metadata import ModelSpec
from tests.parity.synthetic_weights import PARITY_DIRECTORY, generate_tensor

REFERENCE_ARRAYS = dict(np.load(PARITY_DIRECTORY / "changeos" / "swin_t.npz"))


def generate_weight(key, shape):
    if not key.endswith("relative_position_index"):
        return generate_tensor(key, shape, torch.int64 if key.endswith("tracked") else torch.float32)
    rows, columns = (
        coordinates[:, None] - coordinates + 6 for coordinates in np.divmod(np.arange(49), 7)
    )  # in a window of 7 x 7
    return torch.from_numpy(13 * rows + columns).flatten()


@pytest.fixture(scope="module")
def changeos_model(tmp_path_factory):
    shape_by_key = json.loads((PARITY_DIRECTORY / "changeos" / "swin_t.shapes.json").read_text())
    weights_path = tmp_path_factory.mktemp("changeos") / "model.safetensors"
    safetensors.torch.save_file({key: generate_weight(key, shape) for key, shape in shape_by_key.items()}, weights_path)
    assert weights_path.stat().st_size == 166_117_752  # the size of the published file
    yield Solution(ModelSpec("changeos-swin-t", str(weights_path), device="cpu", precision="fp32"))
    weights_path.unlink()


def test_logits_and_masks_match_reference(changeos_model):
    image_pair, reference_logits = (
        (REFERENCE_ARRAYS["pre"], REFERENCE_ARRAYS["post"]),
        (REFERENCE_ARRAYS["buildings"], REFERENCE_ARRAYS["damage"]),
    )

    for logits, expected_logits in zip(
        changeos_model.forward(changeos_model.prepare(*image_pair)), reference_logits, strict=True
    ):
        np.testing.assert_allclose(logits.numpy(), expected_logits, rtol=0, atol=5e-5 * np.abs(expected_logits).max())
    (prediction,) = changeos_model.predict(*image_pair)

    expected_building_mask = REFERENCE_ARRAYS["buildings"][0, 0] > 0
    assert (prediction.buildings != expected_building_mask).sum() <= 1
    assert (prediction.damage != REFERENCE_ARRAYS["damage"][0].argmax(0) * expected_building_mask).sum() <= 1
    assert changeos_model.card.parameters == 41_446_272


def test_background_logit_competes_with_damage_logits(changeos_model):
    building_logits = torch.tensor([-1.0, 1, 1]).view(1, 1, 1, 3)
    damage_logits = torch.eye(5)[[4, 0, 3]].T.reshape(1, 5, 1, 3)

    (prediction,) = changeos_model.decide([building_logits, damage_logits])

    assert (prediction.buildings.tolist(), prediction.damage.tolist()) == ([[0, 1, 1]], [[0, 0, 3]])
