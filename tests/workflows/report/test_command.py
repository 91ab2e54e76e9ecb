import json

import cv2
import msgspec
import numpy as np
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from dmgbench.cli import main
from dmgbench.data.synthetic.sample import write_sample
from dmgbench.data.xbd.file_names import format_prediction_names
from dmgbench.data.xbd.ground_truth import read_ground_truth
from dmgbench.data.xbd.tiles import find_tiles
from dmgbench.report.benchmark.leaderboard import group_scores_by_tiles
from dmgbench.results.base import write_result
from dmgbench.results.reader import read_result
from dmgbench.results.study import Experiment, StudyResult
from dmgbench.workflows.evaluation.evaluate import evaluate, evaluate_predictions
from dmgbench.workflows.report.gallery import build_gallery
from tests.fakes import ChannelModel, save_tile
from tests.report.factories import (
    TILE_NAMES,
    make_eval_result,
    make_model_scores,
    make_result_files,
    make_speed_result,
    write_synthetic_scene,
)

VALID_RESULT_JSON = msgspec.json.encode(make_eval_result(make_model_scores("a", 50, TILE_NAMES[:2])))


def run_report_command(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)


def build_result_json(**fields):
    return json.dumps(json.loads(VALID_RESULT_JSON) | fields).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_RESULT_JSON[:200], "is corrupt, or is not JSON"),
        (b"", "is corrupt, or is not JSON"),
        (b"\x89PNG\r\n", "is corrupt, or is not JSON"),
        (b"[" * 100_000, "is corrupt, or is not JSON"),
        (VALID_RESULT_JSON.replace(b'"bld_1":1.0', b'"bld_1":NaN'), "Invalid JSON constant: NaN"),
        (b"[1, 2]", "is not a dmgbench result"),
        (build_result_json(schema=2, results="a new layout"), "has schema 2, and this dmgbench reads up to 1. Upgrade"),
        (build_result_json(kind="other"), "has the result kind 'other'"),
        (build_result_json(results=[]), "length >= 1 - at `$.results`"),
        (build_result_json(results=[{"model": "a"}]), "missing required field `tiles`"),
        (VALID_RESULT_JSON.replace(b'"dmg_2":200,', b""), "length >= 5 - at `$.results[0].overall.support`"),
        (msgspec.json.encode(make_speed_result({"a": -1})), "at `$.results[0].pixels_per_second`"),
        (
            VALID_RESULT_JSON.replace(b'"score":0.65', b'"score":0.95', 1),
            "edited or is corrupt: a: overall.score is 0.95",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_result_file_reports_error_and_preserves_existing_report(tmp_path, content, message):
    (tmp_path / "malformed.json").write_bytes(content)
    (tmp_path / "out.html").write_text("old")
    cli_result = run_report_command(tmp_path / "malformed.json", "-o", tmp_path / "out.html")
    assert cli_result.exit_code == 1
    assert "malformed.json" in cli_result.stderr
    assert message in cli_result.stderr
    assert (tmp_path / "out.html").read_text() == "old"


def test_missing_files_are_listed_and_invalid_suffix_is_usage_error(tmp_path):
    cli_result = run_report_command(tmp_path / "a.json", tmp_path, "-o", tmp_path / "out.md")
    assert (cli_result.exit_code, cli_result.stderr.count("Cannot read")) == (1, 2)
    assert run_report_command(tmp_path / "a.json", "-o", tmp_path / "out.pdf").exit_code == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_report_reads_windows_encodings_and_line_endings(tmp_path, encoding):
    (tmp_path / "a.json").write_text(json.dumps(json.loads(VALID_RESULT_JSON), indent=2), encoding, newline="\r\n")
    assert run_report_command(tmp_path / "a.json", "-o", tmp_path / "new" / "OUT.MD").exit_code == 0
    assert "| a | 0.650 |" in (tmp_path / "new" / "OUT.MD").read_text("utf-8")


def test_table_option_writes_single_latex_table(tmp_path):
    (tmp_path / "a.json").write_bytes(VALID_RESULT_JSON)
    assert run_report_command(tmp_path / "a.json", "--table", "Leaderboard", "-o", tmp_path / "t.tex").exit_code == 0
    assert (tmp_path / "t.tex").read_text("utf-8").count("\\caption") == 1


def test_study_report_includes_published_metrics(tmp_path):
    model_scores = make_model_scores("a", 50)
    experiment = Experiment(
        name="e",
        title="Joplin",
        split="s",
        quoted={"bld_1": 0.76},
        scores=model_scores.overall,
        tile_counts=model_scores.tile_counts,
    )
    settings = dict.fromkeys(("steps", "batch_size", "crop", "seed", "labelled_pairs", "unlabelled_tiles"), 1)
    study_result = StudyResult(
        study="x", model="a", data="d", synthetic=False, device="cpu", experiments=[experiment], **settings
    )
    write_result(study_result, tmp_path / "study.json")
    assert run_report_command(tmp_path / "study.json", "-o", tmp_path / "out.md").exit_code == 0
    assert "| Joplin | measured | 1.000 | 0.500 |" in (report_text := (tmp_path / "out.md").read_text("utf-8"))
    assert "| paper | 0.76 |" in report_text


def test_scene_result_renders_as_html_or_csv(tmp_path):
    result_path = write_synthetic_scene(tmp_path / "scene", 10, ["=West", "East"]) / "scene.json"
    assert run_report_command(result_path, "-o", tmp_path / "out.csv").exit_code == 0
    # The grid has four columns; the west district contains buildings 1, 2, 5, 6, 9 and 10.
    assert '"\'=West","1","0","1","2","2","6","25%","100%"' in (tmp_path / "out.csv").read_text("utf-8")
    cli_result = run_report_command(result_path, "-o", tmp_path / "out.html")
    assert "Of 8 buildings assessed, the model classifies 2 as destroyed" in cli_result.stdout
    assert 'id="map"' in (tmp_path / "out.html").read_text("utf-8")
    for file_name in ("buildings.geojson", "pre.jpg"):
        moved_path = (result_path.parent / file_name).rename(tmp_path / file_name)
        assert file_name in run_report_command(result_path, "-o", tmp_path / "out.html").stderr
        moved_path.rename(result_path.parent / file_name)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    write_sample(directory, 2, 256)
    return directory


def build_first_gallery(result):
    return build_gallery(group_scores_by_tiles(make_result_files(result))[0].entries[0])


def test_gallery_renders_saved_predictions(data_directory, tmp_path):
    correct_tile, misclassified_tile = find_tiles(data_directory)
    for tile in (correct_tile, misclassified_tile):
        ground_truth = read_ground_truth(tile)
        masks = ground_truth.buildings, ground_truth.damage if tile is correct_tile else 4 * ground_truth.buildings
        for file_name, mask in zip(format_prediction_names(tile.name), masks, strict=True):
            cv2.imwrite(str(tmp_path / file_name), mask)
    result = evaluate_predictions(tmp_path, data_directory)

    best_example, worst_example = build_first_gallery(result).examples
    assert (best_example.tile_name, best_example.pixel_accuracy, worst_example.tile_name) == (
        correct_tile.name,
        1,
        misclassified_tile.name,
    )
    assert best_example.panels["Truth"] == best_example.panels["Predicted"] != best_example.panels["After"]
    blue, green, red = cv2.imdecode(np.frombuffer(worst_example.panels["Predicted"], np.uint8), 1).transpose(2, 0, 1)
    assert ((red > 200) & (green < 50) & (abs(blue - 120.0) < 30)).sum() > 100  # dark pink: all classified as destroyed

    cv2.imwrite(str(tmp_path / format_prediction_names(misclassified_tile.name)[1]), ground_truth.buildings)
    assert "changed since they were scored" in build_first_gallery(result).error
    assert "images were not found" in build_first_gallery(replace(result, data=str(tmp_path / "missing"))).error


def test_gallery_uses_masks_stored_in_result_file(tmp_path):
    save_tile(tmp_path / "data", "socal-fire_1")
    write_result(evaluate(ChannelModel(), tmp_path / "data"), tmp_path / "a.json")
    result = read_result(tmp_path / "a.json")

    [example] = build_first_gallery(result).examples
    assert example.panels["Truth"] == example.panels["Predicted"] != example.panels["After"]
    for gallery_masks in ({}, {"socal-fire_1": b"not an image"}):
        result_without_masks = replace(result, results=[replace(result.results[0], gallery_masks=gallery_masks)])
        assert "contains no masks. Run `dmgbench eval` again" in build_first_gallery(result_without_masks).error


def test_page_reports_reason_for_missing_gallery(tmp_path):
    (tmp_path / "a.json").write_bytes(VALID_RESULT_JSON)
    cli_result = run_report_command(tmp_path / "a.json", "-o", tmp_path / "out.html")
    assert (cli_result.exit_code, "no previews for a" in cli_result.stderr) == (0, True)
    assert "not found in missing-directory" in (tmp_path / "out.html").read_text("utf-8")
    run_report_command(tmp_path / "a.json", "-o", tmp_path / "out.html", "--no-gallery")
    assert 'id="gallery"' not in (tmp_path / "out.html").read_text("utf-8")
