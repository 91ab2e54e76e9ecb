"""Checkpoint discovery and validation, and random weights, for the xView2 winners."""

import hashlib

import numpy as np
import pytest
import torch
from dmgbench.solutions.first.model import Solution as FirstPlace

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.models.catalog import MODELS

FIRST_PLACE_FILES = [member.file_patterns[-1] for member in FirstPlace.members]


def write_tiny_checkpoint(path, key="state_dict", kernel_value=1.0, overrides=()):
    """Write a `TinyNetwork` checkpoint that multiplies the sum of the input channels by `kernel_value`."""
    state_dict = {"upstream.0.weight": torch.full((2, 3, 1, 1), kernel_value)}
    state_dict |= {f"upstream.1.{name}": torch.ones(2) for name in ("weight", "running_var")}
    state_dict |= {f"upstream.1.{name}": torch.zeros(2) for name in ("bias", "running_mean")}
    state_dict = {
        f"module.{name}": value for name, value in (state_dict | dict(overrides)).items() if value is not None
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({key: state_dict, "best_score": np.float64(0.8)}, path)
    return path


def get_kernel_values(model):
    unit_input = torch.ones(1, 3, 1, 1)
    return [round(network(unit_input, unit_input).mean().item() / 3) for network in model.networks.values()]


@pytest.mark.parametrize(
    ("model_name", "expected_source"),
    [("xview2-1", "dmgbench download xview2-1"), ("xview2-4", "no link is published")],
)
def test_missing_weights_error_names_source(model_name, expected_source):
    with pytest.raises(DmgbenchError, match=f"(?=.*{expected_source}).*--weights {model_name}=PATH"):
        MODELS[model_name].load(ModelSpec(model_name))


def test_checkpoint_search_is_recursive_and_case_insensitive(tiny_model_loader, tmp_path):
    checkpoint_paths = [
        write_tiny_checkpoint(tmp_path / "weights" / file_name[:3] / file_name.title(), kernel_value=float(index))
        for index, file_name in enumerate(FIRST_PLACE_FILES)
    ]
    (tmp_path / "notes.txt").touch()

    model = tiny_model_loader("xview2-1", weights=str(tmp_path), allow_random_weights=True)

    assert get_kernel_values(model) == list(range(24))
    digests = "".join(hashlib.sha256(path.read_bytes()).hexdigest() for path in checkpoint_paths)
    assert model.card.weights_sha256 == hashlib.sha256(digests.encode()).hexdigest()
    assert (model.card.random_weights, model.card.parameters) == (False, 24 * (6 + 4))
    assert model.trained_on.splits == {"train", "tier3"} and len(model.trained_on.events) == 19


def test_first_place_prefers_inference_script_file_name(tiny_model_loader, tmp_path):
    for file_name in FIRST_PLACE_FILES:
        write_tiny_checkpoint(tmp_path / file_name)
    write_tiny_checkpoint(tmp_path / "res50_cls_cce_0_tuned2_best", kernel_value=2.0)
    assert get_kernel_values(tiny_model_loader("xview2-1", weights=str(tmp_path))) == [1] * 15 + [2] + [1] * 8


def test_error_lists_all_missing_checkpoints(tiny_model_loader, tmp_path):
    for file_name in FIRST_PLACE_FILES[1:-1]:
        (tmp_path / file_name).touch()
    with pytest.raises(DmgbenchError, match=r"lacks 2 of the 24 .*: res34_loc_0_1_best, se154_cls_cce_2_tuned_best\."):
        tiny_model_loader("xview2-1", weights=str(tmp_path))


@pytest.mark.parametrize(("model_name", "key"), [("xview2-4", "model"), ("xview2-5", "state_dict")])
def test_single_network_loads_from_file_or_directory(tiny_model_loader, tmp_path, model_name, key):
    path = write_tiny_checkpoint(
        tmp_path / "run" / "model-60000.pth", key, kernel_value=3.0, overrides={"training_only.bias": torch.ones(7)}
    )
    (path.parent / "._model-60000.pth").touch()  # macOS adds such files to archives
    for weights_path in (path, tmp_path):
        model = tiny_model_loader(model_name, weights=str(weights_path))
        assert (get_kernel_values(model), model.card.weights_sha256) == (
            [3],
            hashlib.sha256(path.read_bytes()).hexdigest(),
        )


@pytest.mark.parametrize(
    ("model_name", "relative_path", "expected_message"),
    [
        ("xview2-4", ".", r"a\.pth and .*b\.pth could be the same checkpoint"),
        ("xview2-2", "a.pth", "is one file, but xview2-2 has 21 checkpoints"),
        ("xview2-3", "absent", "no weights file or directory"),
        ("xview2-3", ".", "lacks 13 of the 13 .* Dec30_15_34_resnet34_unet_v2_512_fold0_fp16_pseudo_crops.pth"),
        ("xview2-5", "a.pth", "is not a readable torch.save"),
    ],
)
def test_invalid_weights_path_error_names_cause(
    tiny_model_loader, tmp_path, model_name, relative_path, expected_message
):
    (tmp_path / "a.pth").touch()
    (tmp_path / "b.pth").touch()
    with pytest.raises(DmgbenchError, match=expected_message):
        tiny_model_loader(model_name, weights=str(tmp_path / relative_path))


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"upstream.1.running_var": None}, "upstream.1.running_var is missing"),
        ({"upstream.2.bias": torch.ones(2)}, "upstream.2.bias is extra"),
        ({"upstream.1.bias": torch.ones(1)}, r"upstream.1.bias has shape \[1\], not \[2\]"),
    ],
)
def test_key_mismatch_error_uses_checkpoint_key(tiny_model_loader, tmp_path, overrides, expected_message):
    with pytest.raises(DmgbenchError, match=f"weight.pth does not match xview2-5: {expected_message}"):
        tiny_model_loader("xview2-5", weights=str(write_tiny_checkpoint(tmp_path / "weight.pth", overrides=overrides)))


def test_random_weights_differ_per_member_and_are_flagged_in_card(tiny_model_loader):
    model = tiny_model_loader("xview2-3", allow_random_weights=True)
    assert len({network.layers[0].weight.sum().item() for network in model.networks.values()}) == 13
    assert (model.card.random_weights, model.card.weights_sha256) == (True, None)


def test_fifth_place_with_random_weights_has_published_size_and_fp16_range():
    model = MODELS["xview2-5"].load(ModelSpec("xview2-5", device="cpu", precision="fp32", allow_random_weights=True))
    max_activations = []
    for layer in next(iter(model.networks.values())).modules():
        assert not isinstance(layer, torch.nn.BatchNorm2d) or layer.num_features == 64  # only the stem's is unfolded
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda _, __, output: max_activations.append(output.abs().max().item()))
    images = np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8)

    mac_count = model.count_macs(model.prepare(images, images))

    assert round(model.card.parameters / 1e6, 1) == 59.5
    assert round(mac_count * 16**2 / 1e9) == 363
    assert min(max_activations) > 1e-2 and max(max_activations) < 1e4
