import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.models.catalog import get_checkpoint_path
from dmgbench.models.checkpoint import write_checkpoint
from dmgbench.models.checkpoint_model import read_checkpoint
from dmgbench.models.fast import int8
from dmgbench.models.fast.entry import MODELS
from dmgbench.models.registry import load_model
from dmgbench.models.runtime import int8_files, onnx_session
from dmgbench.models.runtime.onnx_int8 import (
    MAX_WEIGHT,
    Int8Graph,
    QuantizationParameters,
    QuantizedKernel,
    QuantizedTensor,
)

FAST_MODEL_NAMES = [model.name for model in MODELS]


def assert_predictions_close(int8_model, fp32_model):
    pair = generate_pair(3, 300)
    [int8_prediction], [fp32_prediction] = (
        model.predict(pair.pre[None, :250], pair.post[None, :250]) for model in (int8_model, fp32_model)
    )
    assert (int8_prediction.buildings & fp32_prediction.buildings).sum() / (
        int8_prediction.buildings | fp32_prediction.buildings
    ).sum() > 0.97
    assert np.abs(int8_prediction.probabilities - fp32_prediction.probabilities).mean() < 0.01


@pytest.mark.parametrize("model_name", FAST_MODEL_NAMES)
def test_int8_agrees_with_fp32(model_name):
    int8_model, fp32_model = (
        load_model(model_name, device="cpu", precision=precision) for precision in ("int8", "fp32")
    )

    assert_predictions_close(int8_model, fp32_model)
    assert (int8_model.card.weights_sha256, int8_model.trained_on) == (
        fp32_model.card.weights_sha256,
        fp32_model.trained_on,
    )


@pytest.mark.parametrize(
    ("spec_options", "cpu_features", "visible_gpus", "expects_int8"),
    [
        ({}, {"AVX2", "AVX_VNNI"}, [], True),
        ({}, {"NEON", "NEON_DOTPROD"}, [], True),
        ({}, {"NEON"}, [], False),
        ({}, {"AVX2"}, [], True),
        ({}, {"AVX"}, [], False),
        ({}, {"AVX512VNNI"}, ["0"], False),
        ({"device": "cpu"}, {"AVX512VNNI"}, ["0"], True),
        ({"precision": "float"}, {"AVX512VNNI"}, [], False),
    ],
)
def test_int8_is_default_only_when_fastest(monkeypatch, spec_options, cpu_features, visible_gpus, expects_int8):
    monkeypatch.setattr(onnx_session, "_get_cpu_features", lambda: cpu_features)
    monkeypatch.setattr(int8_files, "list_visible_gpus", lambda: visible_gpus)
    monkeypatch.setattr(int8_files, "has_torch_cuda_build", lambda: True)
    assert (int8.load_int8_model(ModelSpec(**spec_options), get_checkpoint_path("fast")) is not None) == expects_int8


@pytest.mark.parametrize(("weight", "has_reduced_range"), [(127, False), (MAX_WEIGHT, True), (-MAX_WEIGHT, True)])
def test_int8_convolution_does_not_saturate(weight, has_reduced_range):
    graph, channel_count = Int8Graph(calibration=None), 64
    output = graph.add_quantized_conv(
        QuantizedTensor("image", QuantizationParameters(torch.ones(channel_count))),
        QuantizedKernel(torch.full((16, channel_count, 1, 1), weight), torch.ones(16), torch.zeros(16)),
        QuantizationParameters(torch.full((16,), channel_count * 255.0), zero_point=128),
    )
    session = int8._Session(graph.serialize(["image"], [output.name]), has_reduced_range)

    [actual] = session(np.full((1, 4, 4, channel_count), 255, np.uint8))

    assert (actual == 128 + weight).all()


def test_int8_precision_is_rejected_for_siamese_unet():
    with pytest.raises(DmgbenchError, match="int8"):
        load_model("siamese-unet", precision="int8")


@pytest.fixture
def custom_checkpoint(tmp_path):
    checkpoint = read_checkpoint(get_checkpoint_path(FAST_MODEL_NAMES[-1]))
    with torch.no_grad():
        checkpoint.network.damage_head.bias[2] += 1
    write_checkpoint(replace(checkpoint, training_tiles=frozenset({"custom_1"})), tmp_path / "custom.safetensors")
    return tmp_path / "custom.safetensors"


def test_checkpoint_runs_in_int8_after_quantization(run_cli, sample_directory, custom_checkpoint, monkeypatch):
    monkeypatch.setattr(int8_files, "is_int8_faster_than_float", lambda: True)
    monkeypatch.setattr("dmgbench.workflows.weights.quantise.VALIDATION_PAIR_COUNT", 1)
    with pytest.raises(DmgbenchError, match=r"custom.int8 does not exist. Create it with `dmgbench quantise"):
        load_model(FAST_MODEL_NAMES[-1], weights=custom_checkpoint, precision="int8")

    result = run_cli("quantise", custom_checkpoint, sample_directory, "--max-changed", 0.1)  # one building exceeds 1%

    assert "custom.int8, which changes" in result.output

    int8_model = load_model(FAST_MODEL_NAMES[-1], weights=custom_checkpoint, device="cpu")
    assert (int8_model.card.precision, int8_model.trained_on.tiles) == ("int8", {"custom_1"})
    assert_predictions_close(int8_model, load_model(custom_checkpoint, device="cpu", precision="fp32"))


@pytest.mark.parametrize(("size_bytes", "message"), [(None, "was made from other weights"), (1000, "cannot be read")])
def test_stale_or_corrupt_int8_file_is_not_loaded(custom_checkpoint, size_bytes, message):
    bundled_path = int8_files.get_int8_path(get_checkpoint_path(FAST_MODEL_NAMES[-1]))
    int8_files.get_int8_path(custom_checkpoint).write_bytes(bundled_path.read_bytes()[:size_bytes])

    assert load_model(FAST_MODEL_NAMES[-1], weights=custom_checkpoint, device="cpu").card.precision != "int8"
    with pytest.raises(DmgbenchError, match=message):
        load_model(FAST_MODEL_NAMES[-1], weights=custom_checkpoint, precision="int8")


def test_int8_file_is_not_written_when_damage_classes_change(run_cli, sample_directory, custom_checkpoint, monkeypatch):
    monkeypatch.setattr("dmgbench.models.fast.quantization.LATE_HEADROOM", 0.05)
    monkeypatch.setattr("dmgbench.workflows.weights.quantise.CALIBRATION_PAIR_COUNT", 1)

    result = run_cli("quantise", custom_checkpoint, sample_directory)

    assert (result.exit_code, "was not quantized" in result.output) == (1, True)
    assert not int8_files.get_int8_path(custom_checkpoint).exists()


def test_quantise_rejects_unsupported_and_built_in_models(run_cli, sample_directory, tmp_path):
    checkpoint_path = shutil.copy(get_checkpoint_path("siamese-unet"), tmp_path)
    assert "does not support int8" in run_cli("quantise", checkpoint_path, sample_directory).output
    assert "is built in" in run_cli("quantise", "fast", sample_directory).output
