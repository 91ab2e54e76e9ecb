"""Tests that load one small network in each supported format."""

import io
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.jit._trace import trace

from dmgbench.core.errors import DmgbenchError
from dmgbench.models.registry import load_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

# Channel 0 is blue, normalized as (blue / 100 - 1) / 0.5.
DESCRIPTION_TOML = """
inputs = "six-channels"
colours = "bgr"
divide_by = 100
mean = [1, 0, 0]
std = [0.5, 1, 1]
outputs = ["buildings", "damage"]
scores = "logits"
multiple = 4
"""


class TinyNetwork(nn.Module):
    """Predicts a building where pre channel 0 is positive, and the class index nearest to post channel 0."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(6, 5, 1), nn.BatchNorm2d(5)
        class_indices = torch.arange(4.0)
        self.conv.weight.data.zero_()[0, 0] = 1
        # The class index g nearest to x maximizes 2 g x - g ** 2.
        self.conv.weight.data[1:, 3, 0, 0], self.conv.bias.data = (
            2 * class_indices,
            torch.cat([torch.zeros(1), -(class_indices**2)]),
        )

    def forward(self, images):
        scores = self.norm(self.conv(images))
        return scores[:, :1], scores[:, 1:]


def assert_expected_predictions(model):
    pre, post = np.full((2, 2, 9, 10, 3), 60, np.uint8)
    pre[0, 1:, 2:, 2] = 150  # 1 in the network, where the other pixels are -0.8
    post[..., 2] = [100] * 4 + [150, 150, 200, 200, 250, 250]  # 0, 1, 2, 3

    building_prediction, empty_prediction = model.predict(pre, post)

    assert building_prediction.damage.tolist() == [[0] * 10] + [[0, 0, 1, 1, 2, 2, 3, 3, 4, 4]] * 8
    assert not empty_prediction.buildings.any()


def export_network(path, network=None, input_shape=(1, 6, 8, 8), is_dynamic=False, toml=DESCRIPTION_TOML):
    network, example_inputs = network or TinyNetwork().eval(), (torch.zeros(input_shape),)
    dynamic_shapes = (dict.fromkeys((2, 3), torch.export.Dim.AUTO),) if is_dynamic else None
    if path.suffix == ".pt":
        trace(network, example_inputs).save(path)
    elif path.suffix == ".pt2":
        torch.export.save(torch.export.export(network, example_inputs, dynamic_shapes=dynamic_shapes), path)
    else:
        pytest.importorskip("onnxscript")
        torch.onnx.export(network, example_inputs, path, dynamic_shapes=dynamic_shapes, dynamo=True, verbose=False)
    if toml:
        path.with_suffix(".toml").write_text(toml)
    return path


@pytest.fixture
def module_writer(tmp_path, monkeypatch):
    """Function that writes mine.py in a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield Path("mine.py").write_text
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(
    ("file_name", "is_dynamic", "expected_size_px"),
    [("net.pt", True, None), ("net.pt2", True, None), ("net.pt2", False, 8), ("net.onnx", False, 8)],
)
def test_exported_formats_run_and_fixed_size_inputs_are_tiled(tmp_path, file_name, is_dynamic, expected_size_px):
    model = load_model(export_network(tmp_path / file_name, is_dynamic=is_dynamic))

    assert_expected_predictions(model)
    assert model.description.size == expected_size_px
    assert (model.card.precision, model.trained_on) == ("fp32", None)


def test_voting_assigns_one_class_per_building(tmp_path):
    pre, post = np.full((2, 1, 4, 4, 3), 150, np.uint8)
    post[0, 1:, :, 2] = 250

    (prediction,) = load_model(export_network(tmp_path / "net.pt", toml=DESCRIPTION_TOML + "vote = true")).predict(
        pre, post
    )

    assert (prediction.damage == 4).all()  # majority vote: 12 pixels against 4


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (None, r"(?s)Write .*net\.toml like this.*divide_by"),
        (DESCRIPTION_TOML.replace('colours = "bgr"', ""), "missing required field `colours`"),
        (DESCRIPTION_TOML.replace('"damage"', '"buildings"'), 'must list "damage"'),
        (DESCRIPTION_TOML.replace("0.5", "0"), r"> 0\.0 - at `\$\.std"),
        (DESCRIPTION_TOML.replace("six-channels", "two-images"), "net.pt failed .* Check `inputs`"),
    ],
)
def test_missing_or_invalid_description_is_rejected(tmp_path, toml, message):
    with pytest.raises(DmgbenchError, match=message):
        assert_expected_predictions(load_model(export_network(tmp_path / "net.pt", toml=toml)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"network": TinyNetwork()}, "training mode"), ({"input_shape": (1, 6, 8, 12)}, "only images of 12 x 8")],
)
def test_training_mode_or_non_square_program_is_rejected(tmp_path, options, message):
    with pytest.raises(DmgbenchError, match=message):
        load_model(export_network(tmp_path / "net.pt2", **options))


@pytest.mark.parametrize("file_name", ["net.pt", "net.onnx"])
def test_corrupt_model_error_includes_file_name(tmp_path, file_name):
    (tmp_path / file_name).write_text("<html>")

    with pytest.raises(DmgbenchError, match=f"{file_name} is not a"):
        load_model(tmp_path / file_name)


def test_description_passed_as_model_suggests_network_file(tmp_path):
    with pytest.raises(DmgbenchError, match=r"Use --model .*net\.pt\."):
        load_model(export_network(tmp_path / "net.pt").with_suffix(".toml"))


def test_pickled_code_is_not_executed(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    pickle_buffer = io.BytesIO()
    torch.save(Marker(), pickle_buffer)
    (tmp_path / "whole.pt").write_bytes(pickle_buffer.getvalue())
    (tmp_path / "changed.toml").write_text(DESCRIPTION_TOML)
    with (
        zipfile.ZipFile(export_network(tmp_path / "net.pt2")) as original_archive,
        zipfile.ZipFile(tmp_path / "changed.pt2", "w") as modified_archive,
    ):
        for member_name in original_archive.namelist():
            modified_archive.writestr(
                member_name,
                pickle_buffer.getvalue() if "_inputs" in member_name else original_archive.read(member_name),
            )

    with pytest.raises(DmgbenchError, match=r"torch\.save cannot run by itself"):
        load_model(tmp_path / "whole.pt")
    with pytest.raises(DmgbenchError, match="cannot load"):
        load_model(tmp_path / "changed.pt2")
    assert not (tmp_path / "ran").exists()


def test_module_is_built_loaded_and_optimized(module_writer):
    module_writer(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self): super().__init__(); self.conv, self.norm = nn.Conv2d(6, 5, 1), nn.BatchNorm2d(5)\n"
        "    def forward(self, images): return self.norm(self.conv(images)).split([1, 4], 1)\n"
    )
    Path("mine.toml").write_text(DESCRIPTION_TOML)
    torch.save(TinyNetwork().state_dict(), "w.pth")

    model = load_model("mine:Net", weights="w.pth")

    assert_expected_predictions(model)
    assert isinstance(model.network.norm, nn.Identity)
    assert model.card.parameters == 6 * 5 + 5 + 2 * 5
    blank_images = np.zeros((1, 4, 4, 3), np.uint8)
    assert model.count_macs(model.prepare(blank_images, blank_images)) == 4 * 4 * 6 * 5


def test_random_weights_require_opt_in_unless_factory_loads_weights(module_writer):
    module_writer(
        "import torch\n"
        "class Net(torch.nn.Conv2d):\n"
        "    def __init__(self): super().__init__(6, 5, 1)\n"
        "    def forward(self, images): return super().forward(images).split([1, 4], 1)\n"
        "def trained(): net = Net(); net.load_state_dict(torch.load('w.pth')); return net\n"
    )
    Path("mine.toml").write_text(DESCRIPTION_TOML)
    torch.save(TinyNetwork().conv.state_dict(), "w.pth")

    with pytest.raises(DmgbenchError, match=r"mine:Net has random weights. .* --weights"):
        load_model("mine:Net")
    assert load_model("mine:Net", allow_random_weights=True).card.random_weights
    assert not load_model("mine:trained").card.random_weights
    assert_expected_predictions(load_model("mine:trained"))


def test_model_card_hash_covers_imported_local_modules(module_writer, monkeypatch):
    module_writer("import my_rule\ndef predict(pre, post): return my_rule.DAMAGE_CLASS + 0 * pre[..., 0]\n")
    monkeypatch.setitem(sys.modules, "my_rule", None)  # removes the module after the test
    del sys.modules["my_rule"]
    cards = []
    for file_name, source_code in (
        ("my_rule.py", "DAMAGE_CLASS = 1"),
        ("unrelated.py", ""),
        ("my_rule.py", "DAMAGE_CLASS = 2"),
    ):
        Path(file_name).write_text(source_code)
        cards.append(load_model("mine:predict").card)
    assert cards[0] == cards[1] != cards[2]


@pytest.mark.parametrize(
    "reference",
    ["mine:predict_masks", "mine:predict_damage", "mine:predict_dict", "mine:build_predictor", "mine:Predictor"],
)
def test_prediction_function_requires_no_description(module_writer, reference):
    module_writer(
        "def predict_masks(pre, post, threshold=100): return pre[..., 2] > threshold, post[..., 2] // 50 - 1\n"
        "def predict_damage(pre, post): return (pre[..., 2] > 100) * (post[..., 2] // 50 - 1)\n"
        "def predict_dict(pre, post): return {'damage': post[..., 2] // 50 - 1, 'buildings': pre[..., 2] > 100}\n"
        "def build_predictor(size='small', pretrained=False): return predict_masks\n"
        "class Predictor:\n"
        "    def __call__(self, pre, post): return predict_masks(pre, post)\n"
    )

    assert_expected_predictions(load_model(reference))


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("absent:model", "No module named 'absent'"),
        ("mine:absent", "no attribute 'absent'"),
        ("mine:number", "is not a model"),
        ("mine:raise_error", "ZeroDivisionError"),
        ("mine:return_image", r"has the shape \(9, 10, 3\), not \(9, 10\)"),
    ],
)
def test_invalid_callable_error_reports_cause(module_writer, reference, message):
    module_writer("number = 3\ndef raise_error(pre, post): 1 / 0\ndef return_image(pre, post): return post\n")

    with pytest.raises(DmgbenchError, match=message):
        assert_expected_predictions(load_model(reference))


def test_description_change_updates_model_card(tmp_path):
    path = export_network(tmp_path / "net.pt")
    original_card = load_model(path).card
    assert load_model(path).card == original_card
    path.with_suffix(".toml").write_text(DESCRIPTION_TOML.replace("bgr", "rgb"))
    assert load_model(path).card != original_card


class CroppingNetwork(TinyNetwork):
    """Returns the center of its input. Each score depends on the pixel 2 px to its left, so patches must overlap."""

    def forward(self, images):
        return tuple(scores[..., 2:-2, :-4] for scores in super().forward(images))


@pytest.mark.parametrize(
    ("file_name", "is_dynamic", "settings"),
    [("net.onnx", False, ""), ("net.pt2", False, ""), ("net.pt", True, ""), ("net.pt", True, "crop = 2\nsize = 8")],
)
def test_cropped_output_is_aligned_and_covers_whole_image(tmp_path, file_name, is_dynamic, settings):
    pre, post = np.random.default_rng(0).choice(np.uint8([60, 150, 200, 250]), (2, 1, 29, 38, 3))
    path = export_network(
        tmp_path / file_name, CroppingNetwork().eval(), (1, 6, 16, 16), is_dynamic, DESCRIPTION_TOML + settings
    )

    [cropped_prediction] = load_model(path).predict_raw(pre, post)
    [uncropped_prediction] = load_model(export_network(tmp_path / "whole.pt")).predict_raw(pre, post)

    assert cropped_prediction.damage.shape == (29, 38)
    assert np.array_equal(cropped_prediction.damage[:, 2:], uncropped_prediction.damage[:, :-2])


@pytest.mark.parametrize(
    "expression",
    [
        "OrderedDict(out=buildings, aux=damage)",
        "{'damage': damage, 'loss': None, 'buildings': buildings}",
        "Outputs(None, damage, buildings)",
        "namedtuple('Pair', 'damage buildings')(damage, buildings)",
        "SimpleNamespace(mask=buildings, logits=damage)",
        "([buildings], {'logits': damage}, None)",
    ],
)
def test_outputs_are_read_from_common_containers(module_writer, expression):
    module_writer(
        "from collections import OrderedDict, namedtuple\n"
        "from dataclasses import make_dataclass\n"
        "from types import SimpleNamespace\n"
        "from torch import nn\n"
        "Outputs = make_dataclass('Outputs', ['loss', 'damage', 'buildings'])\n"
        "class Net(nn.Conv2d):\n"
        "    def __init__(self): super().__init__(6, 5, 1)\n"
        "    def forward(self, images):\n"
        "        buildings, damage = super().forward(images).split([1, 4], 1)\n"
        f"        return {expression}\n"
    )
    Path("mine.toml").write_text(DESCRIPTION_TOML)
    torch.save(TinyNetwork().conv.state_dict(), "w.pth")

    assert_expected_predictions(load_model("mine:Net", weights="w.pth"))
