"""Tests for a user-defined network, referenced as `mine:Net`, in `train`, `study` and `adapt`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.models.catalog import load_architecture
from dmgbench.models.checkpoint import Checkpoint
from dmgbench.models.registry import load_model
from dmgbench.training.adaptation import AdaptSettings
from dmgbench.workflows.training.adapt import adapt
from dmgbench.workflows.training.studies import run_study
from dmgbench.workflows.training.train import train

MODULE_SOURCE = """
import torch
from torch import nn

class Net(nn.Sequential):
    def __init__(self, channels=5, stride=1):
        super().__init__(nn.Conv2d(6, 16, 3, stride, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, channels, 1))

class StridedNet(Net):
    def __init__(self):
        super().__init__(6, 4)

    def forward(self, pre, post):
        buildings, damage = super().forward(torch.cat([pre, post], 1)).split([2, 4], 1)
        return damage.softmax(1), pre, buildings.softmax(1)

def build_three_channel_net():
    return Net(3)

def build_seeded_net():
    torch.manual_seed(0)
    return Net()

def build_generator_seeded_net():
    network, generator = nn.Conv2d(6, 5, 1, bias=False), torch.Generator().manual_seed(0)
    nn.init.trunc_normal_(network.weight, generator=generator)
    return network

prebuilt_net = build_seeded_net()

class ViewNet(Net):
    def forward(self, images):
        scores = super().forward(images)
        return scores.view(len(scores), -1).view(scores.shape)

class Conv3dNet(nn.Conv3d):
    def __init__(self):
        super().__init__(3, 5, (2, 1, 1))

    def forward(self, images):
        return super().forward(torch.stack(images.chunk(2, 1), 2))[:, :, 0]

class AuxiliaryHeadNet(Net):
    def forward(self, images):
        return (super().forward(images), images) if self.training else super().forward(images)

def build_lazy_net():
    return nn.LazyConv2d(5, 1)

def build_uncopyable_net():
    network = Net()
    network.doubled = 2 * network[0].weight
    return network

def call_exit():
    raise SystemExit(2)
"""
DEFAULT_TOML = 'inputs = "six-channels"\ncolours = "rgb"\ndivide_by = 255\noutputs = ["damage"]\nscores = "logits"\n'
STRIDED_TOML = """
inputs = "two-images"
colours = "bgr"
divide_by = 100
mean = [1, 2, 0.5]
std = [0.5, 1, 2]
outputs = ["damage", "ignore", "buildings"]
scores = "probabilities"
upsample = "nearest"
size = 24
"""
TINY_RUN_OPTIONS = {"steps": 2, "crop": 64, "batch_size": 2, "device": "cpu"}
EVENT_NAME = "joplin-tornado"


@pytest.fixture(autouse=True)
def custom_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(MODULE_SOURCE)
    Path("mine.toml").write_text(DEFAULT_TOML)
    yield
    sys.modules.pop("mine", None)


def test_eval_excludes_training_tiles_of_custom_network(twelve_tile_directory, run_cli):
    options = ["--steps=1", "--crop=64"]
    cli_result = run_cli(
        "train", twelve_tile_directory, "-o", "run", "--model", "mine:Net", "--hold-out", EVENT_NAME, *options
    )
    run_cli(
        "eval", twelve_tile_directory, "--model", "mine:Net", "--weights", "run/best.safetensors", "--json", "eval.json"
    )

    result = json.loads(Path("eval.json").read_text())
    [model_scores] = result["results"]
    assert "--model mine:Net" in " ".join(cli_result.stdout.split())
    assert (result["trained_tiles_left_out"], model_scores["events"][EVENT_NAME]["seen"]) == (10, False)


@pytest.mark.parametrize(
    ("model_reference", "description_toml"),
    [("mine:Net", DEFAULT_TOML + "multiple = 16"), ("mine:StridedNet", STRIDED_TOML)],
)
def test_training_and_inference_decode_outputs_identically(model_reference, description_toml):
    Path("mine.toml").write_text(description_toml)
    torch.manual_seed(3)
    architecture = load_architecture(model_reference)
    network = architecture.build_network({}).eval()
    network[-1].bias.data.zero_()
    image_pair = np.random.default_rng(0).integers(256, size=(2, 2, 48, 96, 3), dtype=np.uint8)

    building_logits, damage_logits = architecture.compute_logits(
        network, *torch.from_numpy(image_pair).permute(0, 1, 4, 2, 3) / 255
    )
    model = architecture.build_model(
        Checkpoint(model_reference, network, {}, frozenset(), {}), ModelSpec(precision="fp32"), None
    )

    predicted_masks = np.array(
        [prediction.damage for prediction in model.decide(model.forward(model.prepare(*image_pair)))]
    )
    assert len(np.unique(predicted_masks)) > 2
    assert (predicted_masks == (building_logits.argmax(1) * (1 + damage_logits.argmax(1))).numpy()).mean() > 0.999


def test_study_uses_same_tiles_for_custom_and_built_in_models(twelve_tile_directory):
    built_in_result, custom_result = (
        run_study("tier1", twelve_tile_directory, model_reference[:4], model=model_reference, **TINY_RUN_OPTIONS)
        for model_reference in ("fast", "mine:Net")
    )
    [built_in_experiment], [custom_experiment] = built_in_result.experiments, custom_result.experiments
    assert custom_result.model == "mine:Net" and built_in_experiment.training_tiles == custom_experiment.training_tiles
    assert [tile.name for tile in built_in_experiment.tile_counts] == [
        tile.name for tile in custom_experiment.tile_counts
    ]


@pytest.mark.parametrize("method", ["cbst", "bn"])
def test_adaptation_updates_weights_and_preserves_training_tiles(twelve_tile_directory, method):
    Path("mine.toml").write_text(STRIDED_TOML)
    checkpoint_path = train(
        twelve_tile_directory, "run", model="mine:StridedNet", hold_out=[EVENT_NAME], **TINY_RUN_OPTIONS
    ).trained.checkpoint
    settings = AdaptSettings(steps=1, batch=1, crop=64)
    result = adapt(
        twelve_tile_directory,
        EVENT_NAME,
        "adapted",
        model="mine:StridedNet",
        weights=checkpoint_path,
        method=method,
        settings=settings,
    )

    initial_model, adapted_model = (
        load_model("mine:StridedNet", weights=path, precision="fp32") for path in (checkpoint_path, result.checkpoint)
    )
    assert adapted_model.trained_on == initial_model.trained_on and len(adapted_model.trained_on.tiles) == 10
    assert not adapted_model.network[0].weight.equal(initial_model.network[0].weight)


def test_plain_state_dict_can_be_fine_tuned(twelve_tile_directory):
    torch.save(load_architecture("mine:Net").build_network({}).state_dict(), "w.pth")
    assert (
        "score"
        in train(
            twelve_tile_directory, "run", model="mine:Net", start="w.pth", **TINY_RUN_OPTIONS
        ).trained.initial_metrics
    )


def test_loading_checkpoint_does_not_import_referenced_module(twelve_tile_directory):
    checkpoint_path = train(twelve_tile_directory, "run", model="mine:Net", **TINY_RUN_OPTIONS).trained.checkpoint
    del sys.modules["mine"]
    with pytest.raises(DmgbenchError, match="Specify --model mine:Net, and pass"):
        load_model(checkpoint_path)
    assert "mine" not in sys.modules


def test_changed_source_code_prevents_resume(twelve_tile_directory):
    train(twelve_tile_directory, "run", model="mine:Net", **TINY_RUN_OPTIONS)
    Path("mine.py").write_text(MODULE_SOURCE.replace("ReLU", "GELU"))
    with pytest.raises(DmgbenchError, match="differs in code"):
        train(twelve_tile_directory, "run", model="mine:Net", **TINY_RUN_OPTIONS)


@pytest.mark.parametrize(
    ("model_reference", "description_toml", "message"),
    [
        ("mine:build_three_channel_net", DEFAULT_TOML, r"returns damage of shape \(1, 3, 64, 64\)"),
        ("mine:Net", DEFAULT_TOML.replace("logits", "classes"), "class indices; training requires logits"),
        ("mine:Net", DEFAULT_TOML.replace("six-channels", "two-images"), "Check `inputs`"),
        (
            "mine:Net",
            DEFAULT_TOML + '[trained_on]\nsplits = ["tier3"]',
            f"trained on {EVENT_NAME}, which this run holds out",
        ),
        ("mine:missing", DEFAULT_TOML, "no attribute"),
        ("mine:torch", DEFAULT_TOML, "not a torch module"),
        ("mine:nn.Linear", DEFAULT_TOML, "requires arguments"),
        ("mine:build_lazy_net", DEFAULT_TOML, "lazy layers"),
        ("mine:build_uncopyable_net", DEFAULT_TOML, "cannot be copied"),
        ("mine:call_exit", DEFAULT_TOML, r"called exit\(2\)"),
    ],
)
def test_untrainable_network_raises_descriptive_error(
    twelve_tile_directory, model_reference, description_toml, message
):
    Path("mine.toml").write_text(description_toml)
    with pytest.raises(DmgbenchError, match=message):
        train(twelve_tile_directory, "run", model=model_reference, hold_out=[EVENT_NAME], **TINY_RUN_OPTIONS)


@pytest.mark.parametrize("class_name", ["ViewNet", "Conv3dNet", "AuxiliaryHeadNet"])
def test_networks_with_views_conv3d_or_auxiliary_heads_train_and_predict(twelve_tile_directory, class_name):
    checkpoint_path = train(
        twelve_tile_directory, "run", model=f"mine:{class_name}", **TINY_RUN_OPTIONS
    ).trained.checkpoint
    model = load_model(f"mine:{class_name}", weights=checkpoint_path)
    assert model.predict(*np.ones((2, 1, 32, 32, 3), np.uint8))[0].damage.shape == (32, 32)
    assert bool(model.card.remarks) == (class_name != "AuxiliaryHeadNet")


@pytest.mark.parametrize("attribute_name", ["build_seeded_net", "build_generator_seeded_net", "prebuilt_net"])
def test_seeded_initialization_is_detected_as_random_weights(attribute_name):
    with pytest.raises(DmgbenchError, match="random weights"):
        load_model(f"mine:{attribute_name}")


def test_weights_loaded_at_import_are_accepted():
    torch.save(torch.nn.Conv2d(6, 5, 1).state_dict(), "w.pth")
    Path("mine.py").write_text(MODULE_SOURCE + "net = nn.Conv2d(6, 5, 1)\nnet.load_state_dict(torch.load('w.pth'))")
    assert not load_model("mine:net").card.random_weights


def test_adapt_rejects_random_weights(twelve_tile_directory):
    with pytest.raises(DmgbenchError, match="random weights"):
        adapt(twelve_tile_directory, EVENT_NAME, "adapted", model="mine:Net")
