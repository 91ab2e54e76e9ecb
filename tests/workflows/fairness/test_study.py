import shutil
import sys

import msgspec
import pytest

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.synthetic.land_sample import write_land_sample
from dmgbench.models.land_cover import Segmenter, read_segmenter_checkpoint
from dmgbench.results.fairness import FairnessStudyResult, LandSettings
from dmgbench.workflows.fairness.scoring import fairness_of_model
from dmgbench.workflows.fairness.study import fairness_study

pytest.importorskip("segmentation_models_pytorch")


@pytest.fixture
def loveda_directory(tmp_path):
    write_land_sample(tmp_path / "land", tile_count=8, size_px=40)
    return tmp_path / "land"


@pytest.mark.parametrize(
    ("study_name", "expected_rows", "expected_tile_ids"),
    [
        ("fairness-a", ["U-Net", "DeepLabV3+"], [0, 1]),
        ("fairness-b", ["No adaptation", "CBST", "IAST"], [2, 3, 6, 7]),
        ("fairness-c", ["No adaptation", "CBST", "IAST"], [0, 1, 4, 5]),
    ],
)
def test_study_completes_and_scores_only_held_out_tiles(
    run_cli, loveda_directory, tmp_path, study_name, expected_rows, expected_tile_ids
):
    output_directory = tmp_path / "out"
    small_run_options = ["--steps", "1", "--backbone", "test_resnet", "--crop", "32", "--device", "cpu"]

    cli_result = run_cli("study", study_name, str(loveda_directory), "-o", str(output_directory), *small_run_options)

    result = msgspec.json.decode((output_directory / "study.json").read_bytes(), type=FairnessStudyResult)
    assert result.synthetic and [row.name for row in result.rows] == expected_rows
    assert ("quoted from Zhang" in cli_result.stdout) == (study_name != "fairness-c")
    last_row = result.rows[-1]
    assert list(last_row.fairness.groups) == ["rural", "urban"]
    assert sorted(int(tile.name) % 10 for tile in last_row.tile_counts) == expected_tile_ids
    rescored_result = fairness_of_model(output_directory / last_row.checkpoints[0], loveda_directory, device="cpu")
    assert rescored_result.left_out["the model trained on them"] == len(
        read_segmenter_checkpoint(output_directory / last_row.checkpoints[0]).training_tiles
    )
    assert all(tile in rescored_result.tile_counts for tile in last_row.tile_counts if tile.group == "rural")


def test_output_directory_of_different_study_is_rejected_before_training(loveda_directory, tmp_path):
    def run_small_study(step_count, **options):
        settings = LandSettings(steps=step_count, backbone="test_resnet", crop=32)
        fairness_study("fairness-a", loveda_directory, tmp_path / "out", settings, device="cpu", **options)

    run_small_study(1)
    with pytest.raises(DmgbenchError, match=r"differs in steps.*--overwrite"):
        run_small_study(15_000, progress=lambda *_: pytest.fail("training started"))
    write_land_sample(loveda_directory, tile_count=8, size_px=40, seed=1)
    with pytest.raises(DmgbenchError, match="differs in tiles"):
        run_small_study(1)
    run_small_study(1, overwrite=True)
    run_small_study(1, progress=lambda *_: pytest.fail("a completed study was rerun"))


def test_missing_directory_error_names_expected_path(loveda_directory, tmp_path):
    shutil.rmtree(loveda_directory / "Train" / "Urban")

    with pytest.raises(DmgbenchError, match="Train/Urban/masks_png"):
        fairness_study("fairness-c", loveda_directory, tmp_path / "out")


def test_missing_extra_or_unknown_backbone_raises_descriptive_error(monkeypatch):
    with pytest.raises(DmgbenchError, match="no backbone"):
        Segmenter("unet", "resnet19")
    monkeypatch.setitem(sys.modules, "segmentation_models_pytorch", None)
    with pytest.raises(DmgbenchError, match="needs the loveda extra"):
        Segmenter("unet", "resnet18")
