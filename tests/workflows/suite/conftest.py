import sys

import pytest

from tests.fakes import save_tile

MODEL_SOURCE = """
from pathlib import Path

from dmgbench.core.model_metadata import ModelCard
from tests.fakes import ChannelModel

DIRECTORY = Path(__file__).parent


class Exact(ChannelModel):
    def __init__(self):
        self.card = ModelCard(name="exact", weights_sha256=(DIRECTORY / "checksum.txt").read_text())

    def forward(self, inputs):
        with (DIRECTORY / "calls.txt").open("a") as file:
            file.write("." * len(inputs[0]))
        return inputs


def predict_undamaged(pre, post):
    if (DIRECTORY / "fail").exists():
        raise RuntimeError("simulated failure")
    return (pre[..., 0] == 200).astype("uint8")
"""
SUITE_TEXT = """
name = "test"

[[datasets]]
name = "wind"
path = "data"
events = "joplin-tornado"

[[datasets]]
name = "fire"
path = "data"
events = ["socal-fire"]

[[models]]
name = "exact"
model = "suite_models:Exact"

[[models]]
name = "=undamaged"
model = "suite_models:predict_undamaged"
"""


@pytest.fixture
def suite_path(tmp_path, monkeypatch):
    """A suite of two models and two datasets, with five and two tiles, outside the working directory."""
    directory = tmp_path / "project"
    for event, tile_count in (("joplin-tornado", 5), ("socal-fire", 2)):
        for index in range(tile_count):
            save_tile(directory / "data", f"{event}_{index:08}")
    (directory / "suite_models.py").write_text(MODEL_SOURCE)
    (directory / "checksum.txt").write_text("1")
    (directory / "suite.toml").write_text(SUITE_TEXT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield directory / "suite.toml"
    sys.modules.pop("suite_models", None)
