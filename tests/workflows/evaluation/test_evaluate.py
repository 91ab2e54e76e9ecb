import os
from pathlib import Path

import numpy as np
import pytest

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import compute_sha256
from dmgbench.core.model_metadata import TrainedOn
from dmgbench.models.catalog import BUILT_IN_CHECKPOINTS
from dmgbench.models.registry import load_model
from dmgbench.report.tables.scores import build_eval_tables
from dmgbench.results.reader import read_result
from dmgbench.workflows.evaluation.evaluate import evaluate, evaluate_predictions
from dmgbench.workflows.pairs.infer import infer_folder
from tests.fakes import ChannelModel, make_four_class_mask, save_image, save_label, save_tile

XBD_DIRECTORY = os.environ.get("DMGBENCH_XBD")


@pytest.fixture
def data_directory(tmp_path):
    for split, tile_name in [("train", "socal-fire_1"), ("test", "socal-fire_2"), ("tier3", "joplin-tornado_1")]:
        save_tile(tmp_path / "data" / split, tile_name)
    return tmp_path / "data"


def build_trained_model(**training_data):
    model = ChannelModel()
    model.trained_on = TrainedOn(**{field_name: frozenset(values) for field_name, values in training_data.items()})
    return model


def test_training_tiles_of_any_model_are_excluded_for_all_models(data_directory):
    result = evaluate([build_trained_model(tiles=["socal-fire_1"]), ChannelModel()], data_directory)

    assert (result.trained_tiles_left_out, [model_scores.tiles for model_scores in result.results]) == (1, [2, 2])
    assert [[scores.seen for scores in model_scores.events.values()] for model_scores in result.results] == [
        [False, True],
        [None, None],
    ]


def test_training_splits_are_excluded_unless_include_trained(data_directory):
    model = ChannelModel()
    model.trained_on = TrainedOn.from_names(["train", "tier3"])
    assert evaluate(model, data_directory).trained_tiles_left_out == 2
    with pytest.raises(DmgbenchError, match="--include-trained"):
        evaluate(model, data_directory / "train")
    assert evaluate(model, data_directory, include_trained=True).results[0].trained_tiles_scored == 2


def test_evaluate_accepts_checkpoint_path(data_directory):
    assert evaluate(BUILT_IN_CHECKPOINTS["fast"], data_directory).results[0].card.weights_sha256 == compute_sha256(
        BUILT_IN_CHECKPOINTS["fast"]
    )


def test_non_xbd_events_in_train_directory_are_unseen(tmp_path):
    for name in ("AOI1-tile_1-3", "EARTHQUAKE-TURKEY_003679"):
        save_tile(tmp_path / "train", name)
    scores_by_event = evaluate(build_trained_model(splits=["train"]), tmp_path).results[0].events
    assert {name: scores.seen for name, scores in scores_by_event.items()} == {
        "earthquake-turkey": False,
        "hurricane-ida": False,
    }


def test_event_filter_normalizes_names_and_rejects_unknown_events(data_directory):
    assert list(evaluate(ChannelModel(), data_directory, events=["Joplin_Tornado"]).results[0].events) == [
        "joplin-tornado"
    ]
    assert evaluate(ChannelModel(), data_directory, events="socal-fire").results[0].tiles == 2
    with pytest.raises(DmgbenchError, match=r"no event nepal\. Choose from: joplin-tornado, socal-fire"):
        evaluate(ChannelModel(), data_directory, events=["nepal"])


def test_all_data_errors_are_reported_before_inference(data_directory):
    corrupt_contents_by_path = {
        "train/images/socal-fire_1_pre_disaster.png": b"",
        "train/images/socal-fire_1_post_disaster.png": b"\x89PNG",
        "train/labels/socal-fire_1_post_disaster.json": b"{",
        "test/labels/socal-fire_2_pre_disaster.json": b"[]",
    }
    for relative_path, content in corrupt_contents_by_path.items():
        (data_directory / relative_path).write_bytes(content)
    (data_directory / "tier3/images/joplin-tornado_1_post_disaster.png").unlink()
    model = ChannelModel()
    model.forward = pytest.fail

    with pytest.raises(DmgbenchError, match=r"(?s)^5 errors.*has no post image") as error_info:
        evaluate(model, data_directory)

    assert all(
        str(data_directory / relative_path) in str(error_info.value) for relative_path in corrupt_contents_by_path
    )


@pytest.mark.parametrize(("model_count", "worker_count"), [(1, 0), (2, 0), (2, 1)])
def test_label_errors_are_raised_once_for_all_models(data_directory, model_count, worker_count):
    for label_path in data_directory.glob("*/labels/socal*post*"):
        label_path.write_bytes(b"{")
    with pytest.raises(DmgbenchError, match=r"(?s)^2 errors.*socal-fire_1.*socal-fire_2"):
        evaluate([ChannelModel()] * model_count, data_directory, workers=worker_count)


@pytest.mark.parametrize(
    ("subdirectory", "message"), [("images", "There are no labels"), ("labels", "There are labels")]
)
def test_missing_images_or_labels_raise_single_error(sample_directory, subdirectory, message):
    with pytest.raises(DmgbenchError, match=f"^{message}"):
        evaluate(ChannelModel(), sample_directory / subdirectory)


def test_evaluate_accepts_model_name(data_directory, tmp_path):
    infer_folder("fast", data_directory, tmp_path / "out")
    saved_result = evaluate_predictions(tmp_path / "out", data_directory)
    assert evaluate("fast", data_directory).results[0].tile_counts == saved_result.results[0].tile_counts


def test_all_invalid_predictions_are_reported(data_directory, tmp_path):
    output_directory = tmp_path / "out"
    infer_folder(ChannelModel(), data_directory, output_directory)
    (output_directory / "joplin-tornado_1_damage.png").unlink()
    save_image(output_directory / "socal-fire_1_damage.png", np.full((32, 32), 7, np.uint8))
    save_image(output_directory / "socal-fire_2_damage.png", np.zeros((16, 16), np.uint8))
    with pytest.raises(DmgbenchError, match=r"(?s)^3 errors.*no damage prediction.*value 7.*16 x 16"):
        evaluate_predictions(output_directory, data_directory)


def test_table_notes_report_empty_predictions_and_unclassified_pixels(tmp_path):
    save_tile(tmp_path, "socal-fire_1")
    save_label(tmp_path / "labels/socal-fire_1_post_disaster.json", [(6, 4, 9, 7, "no-damage")])
    save_image(tmp_path / "socal-fire_1_localization.png", np.zeros((32, 32), np.uint8))
    save_image(tmp_path / "socal-fire_1_damage.png", make_four_class_mask())

    notes = " ".join(build_eval_tables(evaluate_predictions(tmp_path, tmp_path))[1].notes)

    assert "No building pixels were predicted" in notes
    assert "48 un-classified building pixels" in notes  # three buildings of 4 x 4 px


def test_table_notes_report_empty_ground_truth(tmp_path):
    save_image(tmp_path / "socal-fire_1_pre_disaster_target.png", np.zeros((32, 32), np.uint8))
    save_image(tmp_path / "socal-fire_1_post_disaster_target.png", make_four_class_mask())
    for mask_kind in ("localization", "damage"):
        save_image(tmp_path / f"socal-fire_1_{mask_kind}.png", make_four_class_mask())

    result = evaluate_predictions(tmp_path, tmp_path)

    scores = result.results[0].overall
    assert (scores.bld_1, scores.score) == (0, pytest.approx(0.7, abs=1e-5))  # 0.3 * 0 + 0.7 * 1
    assert "The ground truth has no building pixels." in build_eval_tables(result)[1].notes


def test_result_records_tile_count_per_event(sample_directory):
    event_names = ["hurricane-harvey", "hurricane-michael", "joplin-tornado", "midwest-flooding", "moore-tornado"]

    [result] = evaluate(ChannelModel(), sample_directory, events=event_names).results

    assert {event: scores.tiles for event, scores in result.events.items()} == dict.fromkeys(event_names, 1)
    assert result.tiles == 5


@pytest.mark.skipif(not XBD_DIRECTORY, reason="set DMGBENCH_XBD to the directory that contains the real val tiles")
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_score_on_real_tiles_matches_documentation(precision):
    result = evaluate(load_model(precision=precision), Path(XBD_DIRECTORY, "val"))
    assert result.results[0].overall.score == pytest.approx(0.687, abs=0.005)


@pytest.mark.parametrize(
    ("declared_names", "excluded_count", "expected_seen"),
    [
        (["Socal Fire"], 1, {"joplin-tornado": False, "socal-fire": True}),  # its test tile is still scored
        (["slim=tier3", "hurricane-ida, palu_tsunami"], 1, {"socal-fire": False}),
        (["none"], 0, {"joplin-tornado": False, "socal-fire": False}),
    ],
)
def test_trained_on_option_excludes_tiles_and_marks_events(
    data_directory, tmp_path, run_cli, monkeypatch, declared_names, excluded_count, expected_seen
):
    monkeypatch.setattr("dmgbench.models.named_model.NamedModel.load", lambda *_: ChannelModel())

    run_cli(
        "eval",
        data_directory,
        *(f"--trained-on={declared_name}" for declared_name in declared_names),
        "--json",
        tmp_path / "eval.json",
    )

    result = read_result(tmp_path / "eval.json")
    assert result.trained_tiles_left_out == excluded_count
    assert {event: scores.seen for event, scores in result.results[0].events.items()} == expected_seen


def test_trained_on_preserves_checkpoint_tiles_and_rejects_unknown_event(data_directory, fast_model):
    model = load_model("fast", trained_on=["joplin"])
    assert model.trained_on.tiles == fast_model.trained_on.tiles
    with pytest.raises(DmgbenchError, match=r"--trained-on names joplin, .* joplin-tornado"):
        evaluate(model, data_directory)
