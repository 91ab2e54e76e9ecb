"""Tests of checkpoints written by 0.1.0, in released/. Each tensor is constant, so that the files compress well."""

import lzma
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from dmgbench.core.errors import DmgbenchError
from dmgbench.models.checkpoint import read_checkpoint_metadata, write_checkpoint
from dmgbench.models.checkpoint_model import read_checkpoint
from dmgbench.models.land_cover import read_segmenter_checkpoint
from dmgbench.models.registry import load_model


@pytest.fixture
def released_checkpoint_extractor(tmp_path):
    def extract_checkpoint(model_name):
        path = tmp_path / f"{model_name}.safetensors"
        path.write_bytes(lzma.decompress((Path(__file__).parent / "released" / f"{path.name}.xz").read_bytes()))
        return path

    return extract_checkpoint


def assert_expected_weights(checkpoint):
    state_dict = {name: value for name, value in checkpoint.network.state_dict().items() if value.is_floating_point()}
    assert state_dict and all((value == len(name) / 1024).all() for name, value in state_dict.items())


@pytest.mark.parametrize("model_name", ["fast", "siamese-unet"])
def test_released_damage_checkpoint_loads_and_predicts(released_checkpoint_extractor, model_name):
    path = released_checkpoint_extractor(model_name)
    checkpoint = read_checkpoint(path)
    assert_expected_weights(checkpoint)
    assert (checkpoint.architecture, checkpoint.recipe["steps"], len(checkpoint.training_tiles)) == (model_name, 1, 10)
    model = load_model(path, precision="fp32")
    assert model.trained_on.tiles == checkpoint.training_tiles
    assert model.predict(*np.full((2, 1, 32, 32, 3), 99, np.uint8))[0].damage.shape == (32, 32)


def test_released_land_cover_checkpoint_round_trips_to_current_format(released_checkpoint_extractor, tmp_path):
    pytest.importorskip("segmentation_models_pytorch")
    write_checkpoint(
        read_segmenter_checkpoint(released_checkpoint_extractor("land-cover")), tmp_path / "new.safetensors"
    )
    checkpoint = read_segmenter_checkpoint(tmp_path / "new.safetensors")
    assert_expected_weights(checkpoint)
    assert (checkpoint.architecture, checkpoint.recipe["method"]) == ("deeplabv3plus", "cbst")
    assert checkpoint.training_tiles == {"train/rural/90000000"}
    assert (
        read_checkpoint_metadata(tmp_path / "new.safetensors").keys()
        == read_checkpoint_metadata(released_checkpoint_extractor("fast")).keys()
    )


def test_wrong_checkpoint_type_is_rejected(released_checkpoint_extractor):
    with pytest.raises(DmgbenchError, match="deeplabv3plus, which is not a damage model"):
        load_model(released_checkpoint_extractor("land-cover"))
    with pytest.raises(DmgbenchError, match="not a land-cover checkpoint"):
        read_segmenter_checkpoint(released_checkpoint_extractor("fast"))


def test_newer_format_error_suggests_upgrade(tmp_path):
    save_file({"weight": torch.zeros(1)}, tmp_path / "new.safetensors", {"dmgbench_format": "2"})
    with pytest.raises(DmgbenchError, match="newer dmgbench"):
        load_model(tmp_path / "new.safetensors")
