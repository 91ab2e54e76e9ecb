"""Tests of `export` and `quantise` on a user's network."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from dmgbench.core.errors import DmgbenchError
from dmgbench.models.checkpoint import Checkpoint, write_checkpoint
from dmgbench.models.registry import load_model
from dmgbench.results.reader import read_result

pytest.importorskip("onnxscript")

# Predicts a building where the pre image's red channel exceeds its green channel, always with minor damage.
NETWORK_SOURCE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body, self.head = nn.Conv2d(6, 8, 1), nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 5, 1)

    def forward(self, pre, post):
        scores = self.head(self.body(self.stem(torch.cat([pre, post], 1)).relu()).relu())
        return {"damage": scores[:, 1:], "buildings": scores[:, :1]}
"""
DESCRIPTION_TOML = (
    'inputs = "two-images"\ncolours = "rgb"\ndivide_by = 255\noutputs = ["buildings", "damage"]\nscores = "logits"\n'
)
MODEL_OPTIONS = ("--model", "converted:Net", "--weights", "best.safetensors")


@pytest.fixture(autouse=True)
def network_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    Path("converted.py").write_text(NETWORK_SOURCE)
    Path("converted.toml").write_text(DESCRIPTION_TOML)
    network = __import__("converted").Net().requires_grad_(False)
    for parameter in network.parameters():
        parameter.zero_()
    network.stem.weight[0, :2, 0, 0], network.body.weight[0, 0, 1, 1] = torch.tensor([1, -1]), 1
    network.head.weight[0, 0], network.head.bias[:] = 100, torch.tensor([-1, 0, 1, 0, 0])
    checkpoint = Checkpoint("converted:Net", network, {}, frozenset({"socal-fire_1"}), {}, "MIT")
    write_checkpoint(checkpoint, Path("best.safetensors"))
    yield
    del sys.modules["converted"]


def test_exported_network_matches_torch_and_keeps_training_tiles(run_cli):
    assert run_cli("export", *MODEL_OPTIONS, "-o", "net.onnx").exit_code == 0

    pre_images, post_images = np.random.default_rng(0).choice(np.uint8([20, 120, 220]), (2, 1, 70, 45, 3))
    onnx_model, torch_model = load_model("net.onnx"), load_model("converted:Net", weights="best.safetensors")
    [actual_prediction], [expected_prediction] = (
        model.predict_raw(pre_images, post_images) for model in (onnx_model, torch_model)
    )
    assert np.array_equal(actual_prediction.damage, expected_prediction.damage)
    assert np.array_equal(actual_prediction.damage, 2 * (pre_images[0, ..., 0] > pre_images[0, ..., 1]))
    assert (onnx_model.trained_on.tiles, onnx_model.card.licence) == ({"socal-fire_1"}, "MIT")


def test_quantized_network_runs_until_its_code_changes(run_cli, sample_directory):
    with pytest.raises(DmgbenchError, match=f"Create it with `dmgbench quantise {' '.join(MODEL_OPTIONS)} DATA`"):
        load_model("converted:Net", weights="best.safetensors", precision="int8")

    assert "Wrote best.int8" in run_cli("quantise", *MODEL_OPTIONS, sample_directory).output

    options = (*MODEL_OPTIONS, "--precision", "int8")
    assert run_cli("eval", sample_directory, *options, "--json", "eval.json").exit_code == 0
    assert read_result("eval.json").results[0].card.precision == "int8"
    assert run_cli("infer", sample_directory, *options, "-o", "masks").exit_code == 0
    model = load_model("converted:Net", weights="best.safetensors", precision="int8")
    assert model.trained_on.tiles == {"socal-fire_1"}
    assert b"QuantizeLinear" in Path("best.int8").read_bytes()
    red_image = np.full((1, 32, 32, 3), (200, 0, 0), np.uint8)
    assert pickle.loads(pickle.dumps(model)).predict_raw(red_image, red_image)[0].buildings.all()

    Path("converted.py").write_text(NETWORK_SOURCE + "# changed")
    assert load_model("converted:Net", weights="best.safetensors", device="cpu").card.precision != "int8"
    with pytest.raises(DmgbenchError, match="other weights or code"):
        load_model("converted:Net", weights="best.safetensors", precision="int8")


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["quantise", "best.safetensors", "DATA"], 1, "Specify --model converted:Net"),
        (["quantise", "converted.toml", "DATA"], 1, "--model package.module:Net --weights FILE"),
        (["quantise", "--model", "converted:Net", "DATA"], 1, "with --weights FILE"),
        (["quantise", "DATA"], 2, "exactly one model"),
        (["export", "converted:Net", "-o", "net.onnx"], 1, "has random weights"),
        (["export", "fast", "--model", "slim", "-o", "net.onnx"], 2, "exactly one model"),
    ],
)
def test_incomplete_arguments_name_the_missing_option(run_cli, sample_directory, arguments, exit_code, message):
    cli_result = run_cli(*(sample_directory if argument == "DATA" else argument for argument in arguments))

    assert (cli_result.exit_code, message in " ".join(cli_result.output.split())) == (exit_code, True)
