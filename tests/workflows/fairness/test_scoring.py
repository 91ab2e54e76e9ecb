import json
import subprocess
import sys

import numpy as np
import pytest

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import write_bytes
from dmgbench.data.codecs import encode_png
from dmgbench.workflows.fairness.scoring import fairness_of_predictions


def write_masks(directory, mask_rows_by_name):
    for name, mask_row in mask_rows_by_name.items():
        write_bytes(directory / f"{name}.png", encode_png(np.array([mask_row], np.uint8)))
    return directory


@pytest.fixture
def loveda_directory(tmp_path):
    mask_rows_by_name = {
        "Val/Rural/masks_png/1": [0, 1, 1, 7, 7],
        "Val/Urban/masks_png/2": [1, 2, 2, 2, 2],
        "Train/Urban/masks_png/3": [1] * 5,
        "Test/Urban/images_png/4": [9] * 5,
    }
    return write_masks(tmp_path / "LoveDA", mask_rows_by_name)


PREDICTED_MASKS = {"1": [7, 1, 7, 7, 7], "2": [1, 2, 2, 2, 0]}


def test_fairness_command_scores_original_loveda_layout(run_cli, loveda_directory, tmp_path):
    arguments = [
        "fairness",
        loveda_directory,
        "--predictions",
        write_masks(tmp_path / "p", PREDICTED_MASKS),
        "--json",
        tmp_path / "r.json",
    ]

    cli_result = run_cli(*arguments)

    result = json.loads((tmp_path / "r.json").read_text())
    assert (result["schema"], result["kind"]) == (1, "fairness")
    # The rural IoUs are 1/2 (background) and 2/3 (agriculture), ignoring the nodata pixel.
    # The urban IoUs are 1 (background) and 3/4 (building).
    assert result["groups"]["rural"]["mean_iou"] == pytest.approx(7 / 12)
    assert result["groups"]["urban"]["class_std"] == 0.125
    assert result["gap"]["worst"] == -0.25
    assert result["left_out"] == {"their whole split has no predictions": 1}
    assert "Worst group: rural" in cli_result.stdout


def test_json_option_does_not_overwrite_input_file(run_cli, loveda_directory, tmp_path):
    groups_path = tmp_path / "groups.csv"
    groups_path.write_text("tile,group")
    arguments = [
        "fairness",
        loveda_directory,
        "--predictions",
        loveda_directory,
        "--groups",
        groups_path,
        "--json",
        groups_path,
    ]

    cli_result = run_cli(*arguments)

    assert cli_result.exit_code == 1 and "not a result" in cli_result.stderr and groups_path.read_text() == "tile,group"


def test_scoring_predictions_does_not_import_torch(loveda_directory, tmp_path):
    source_code = (
        "import sys; from dmgbench.cli import main; main(standalone_mode=False); sys.exit('torch' in sys.modules)"
    )
    command = [
        sys.executable,
        "-c",
        source_code,
        "fairness",
        loveda_directory,
        "--predictions",
        write_masks(tmp_path / "p", PREDICTED_MASKS),
    ]

    assert subprocess.run(command, capture_output=True, timeout=120).returncode == 0


@pytest.mark.parametrize(
    ("predicted_masks", "message"),
    [
        ({"1": [0, 0, 0, 6, 6], "2": [0, 1, 1, 1, 1]}, "numbered from 0"),
        ({"1": PREDICTED_MASKS["1"]}, r"no prediction for .*2\.png"),
        (PREDICTED_MASKS | {"2": [1, 2]}, "same size"),
        (PREDICTED_MASKS | {"2": [255] * 5}, "contains the value 255"),
        (PREDICTED_MASKS | {"old/2": [1] * 5}, "both predictions"),
        ({"other": [1]}, "no predictions under"),
    ],
)
def test_invalid_predictions_raise_descriptive_error(loveda_directory, tmp_path, predicted_masks, message):
    with pytest.raises(DmgbenchError, match=message):
        fairness_of_predictions(write_masks(tmp_path / "p", predicted_masks), loveda_directory)


def test_directories_disambiguate_duplicate_tile_names(tmp_path):
    data_directory = write_masks(tmp_path / "d", {"Rural/masks_png/0": [1, 1], "Urban/masks_png/0": [2, 2]})

    result = fairness_of_predictions(
        write_masks(tmp_path / "p", {"rural/0": [1, 1], "urban/0": [2, 1]}), data_directory
    )

    assert [group.mean_iou for group in result.groups.values()] == [1, 0.5]
    with pytest.raises(DmgbenchError, match="matches both"):
        fairness_of_predictions(write_masks(tmp_path / "flat", {"0": [1, 1]}), data_directory)


def test_csv_file_groups_arbitrary_class_masks(tmp_path):
    data_directory = write_masks(tmp_path / "d", {"a": [0, 0, 20, 255], "b": [0, 20, 20, 20], "c": [0] * 4})
    prediction_directory = write_masks(data_directory / "predictions", {"A": [0, 20, 20, 20], "b": [0, 20, 20, 20]})
    (groups_path := tmp_path / "g.csv").write_text("tile;group\na.png;north\nb;south\n")

    result = fairness_of_predictions(prediction_directory, data_directory, groups=groups_path, ignore=255)

    assert result.groups["north"].class_iou == {"0": 0.5, "20": 0.5}
    assert result.groups["south"].mean_iou == 1
    assert result.left_out == {"g.csv does not list them": 1}
    with pytest.raises(DmgbenchError, match="--groups"):
        fairness_of_predictions(prediction_directory, data_directory)
    groups_path.write_text("tile,group\nz,north\n")
    with pytest.raises(DmgbenchError, match="lists the tile 'z'"):
        fairness_of_predictions(prediction_directory, data_directory, groups=groups_path)
