import errno
import json
from pathlib import Path

import numpy as np
import pytest

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.model_metadata import ModelCard
from dmgbench.data.masks import read_damage_mask
from dmgbench.engine.run_directory import RUN_RECORD_NAME
from dmgbench.workflows.evaluation.evaluate import evaluate_predictions
from dmgbench.workflows.pairs.infer import infer_folder, infer_pair
from tests.fakes import ChannelModel, make_encoded_pair, make_four_class_mask, save_image, save_tile


@pytest.fixture
def data_directory(tmp_path):
    for index in range(4):
        save_tile(tmp_path / "data", f"socal-fire_{index}")
    return tmp_path / "data"


def test_infer_pair_writes_masks_polygons_and_overview(tmp_path):
    pre_image, post_image = make_encoded_pair(make_four_class_mask())
    post_image[:, :13] = 0  # nodata over the first building and a quarter of the second
    output_directory = tmp_path / "out [é]"

    result = infer_pair(
        ChannelModel(),
        save_image(tmp_path / "a_pre_disaster.png", pre_image),
        save_image(tmp_path / "b.png", post_image),
        output_directory,
    )

    assert list(result.buildings.values()) == [1, 0, 1, 1, 1]
    assert {path.name for path in output_directory.glob("a_*")} == {
        "a_localization.png",
        "a_damage.png",
        "a_buildings.geojson",
        "a_overview.png",
    }
    features = json.loads((output_directory / "a_buildings.geojson").read_text())["features"]
    assert features[0]["properties"] == {
        "damage": "not-assessed",
        "confidence": None,
        "reason": "no-data",
        "area_px": 16,
    }
    assert features[3]["properties"] == {"damage": "destroyed", "confidence": 1, "reason": None, "area_px": 16}
    assert {*map(tuple, features[3]["geometry"]["coordinates"][0])} == {(24, 4), (28, 4), (28, 8), (24, 8)}


def test_pair_without_buildings_has_zero_counts(tmp_path):
    image_path = save_image(tmp_path / "a.png", np.full((5, 900, 3), 90, np.uint8))
    assert sum(infer_pair(ChannelModel(), image_path, image_path, tmp_path / "out", force=True).buildings.values()) == 0


@pytest.mark.parametrize("competition_names", [False, True])
def test_saved_masks_can_be_evaluated(data_directory, tmp_path, competition_names):
    infer_folder(ChannelModel(), data_directory, tmp_path / "out", competition_names=competition_names)
    file_name = "test_damage_socal-fire-0_prediction.png" if competition_names else "socal-fire_0_damage.png"
    assert np.array_equal(read_damage_mask(tmp_path / "out" / file_name), make_four_class_mask())
    assert evaluate_predictions(tmp_path / "out", data_directory).results[0].overall.score == pytest.approx(1, abs=1e-5)


def test_rerun_recomputes_only_missing_truncated_or_outdated_pairs(data_directory, tmp_path):
    output_directory = tmp_path / "out"
    first_result = infer_folder(ChannelModel(), data_directory, output_directory)
    (output_directory / "socal-fire_0_damage.png").unlink()
    save_image(
        data_directory / "images" / "socal-fire_1_post_disaster.png",
        make_encoded_pair(make_four_class_mask().clip(0, 1))[1],
    )
    (output_directory / RUN_RECORD_NAME).write_bytes(
        (output_directory / RUN_RECORD_NAME).read_bytes()[:-9]
    )  # simulate a kill while the last record is written

    second_result = infer_folder(ChannelModel(), data_directory, output_directory)

    assert (
        first_result.resumed,
        second_result.resumed,
        infer_folder(ChannelModel(), data_directory, output_directory).resumed,
    ) == (0, 1, 4)
    assert list(second_result.buildings.values()) == [0, 7, 3, 3, 3]


def test_replacing_results_of_different_model_requires_overwrite(data_directory, tmp_path):
    other_model = ChannelModel()
    other_model.card = ModelCard(name="other")
    infer_folder(ChannelModel(), data_directory, tmp_path / "out")
    with pytest.raises(DmgbenchError, match="--overwrite"):
        infer_folder(other_model, data_directory, tmp_path / "out")
    assert infer_folder(other_model, data_directory, tmp_path / "out", overwrite=True).resumed == 0


def test_invalid_input_creates_no_output(data_directory, tmp_path):
    pre_path, post_path = (
        data_directory / "images" / f"socal-fire_3_{phase}_disaster.png" for phase in ("pre", "post")
    )
    with pytest.raises(DmgbenchError, match="swapped"):
        infer_pair(ChannelModel(), post_path, pre_path, tmp_path / "out")
    save_image(post_path, np.zeros((8, 9, 3), np.uint8))
    with pytest.raises(DmgbenchError, match=r"32 x 32 px, but .* is 9 x 8 px"):
        infer_folder(ChannelModel(), data_directory, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_disk_full_error_leaves_no_partial_file(data_directory, tmp_path, monkeypatch):
    def raise_disk_full(path, content):
        path.write_text("partial content")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(DmgbenchError, match=r"Cannot write .*localization.png: No space left"):
        infer_folder(ChannelModel(), data_directory, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("pre_path", "post_path"),
    [
        ("pre.png", "post.png"),
        ("TownBefore.jpg", "TownAfter.jpg"),
        ("PRE/7.png", "POST/7.png"),
        ("post-office_pre1.png", "post-office_after.png"),
    ],
)
def test_pair_with_swapped_file_names_is_rejected(tmp_path, pre_path, post_path):
    pre_path, post_path = map(
        save_image, (tmp_path / pre_path, tmp_path / post_path), make_encoded_pair(make_four_class_mask())
    )
    assert infer_pair(ChannelModel(), pre_path, post_path, tmp_path / "out").pairs
    with pytest.raises(DmgbenchError, match="swapped"):
        infer_pair(ChannelModel(), post_path, pre_path, tmp_path / "out")


@pytest.mark.parametrize(
    ("post_file_name", "post_color", "expected_warning"),
    [
        ("a_1_post_disaster.png", (90, 80, 70), None),
        ("a_2_post_disaster.png", (90, 80, 70), "not the pre and post image of one tile"),
        ("a_1_post_disaster.png", (0, 0, 0), "Nothing could be assessed"),
    ],
)
def test_mismatched_names_or_blank_image_emit_warning(tmp_path, post_file_name, post_color, expected_warning):
    pre_path = save_image(tmp_path / "a_1_pre_disaster.png", np.full((32, 32, 3), (70, 80, 60), np.uint8))
    post_path = save_image(tmp_path / post_file_name, np.full((32, 32, 3), post_color, np.uint8))
    warnings = infer_pair(ChannelModel(), pre_path, post_path, tmp_path / "out").warnings
    assert [expected_warning in text for text in warnings] == ([True] if expected_warning else [])


def test_output_does_not_overwrite_input_image(tmp_path):
    pre_path, post_path = map(
        save_image, (tmp_path / "town.png", tmp_path / "town_damage.png"), make_encoded_pair(make_four_class_mask())
    )
    with pytest.raises(DmgbenchError, match=r"would replace .*town_damage\.png"):
        infer_pair(ChannelModel(), pre_path, post_path, tmp_path, overwrite=True)


def test_changed_model_description_recomputes_all_pairs(data_directory, tmp_path):
    updated_model = ChannelModel()
    updated_model.card = ModelCard(name="channel-model", weights_sha256="0", settings_sha256="1")
    infer_folder(ChannelModel(), data_directory, tmp_path / "out")
    assert infer_folder(updated_model, data_directory, tmp_path / "out").resumed == 0


def test_non_utf8_path_is_rejected_before_inference(tmp_path):
    with pytest.raises(DmgbenchError, match=r"caf.*not UTF-8"):
        infer_pair(ChannelModel(), tmp_path / "caf\udce9.png", tmp_path / "b.png", tmp_path / "out")


def test_overwrite_removes_stale_geojson_files(data_directory, tmp_path):
    infer_folder(ChannelModel(), data_directory, tmp_path / "out", geojson=True)
    infer_folder(ChannelModel(), data_directory, tmp_path / "out", overwrite=True)
    assert {path.suffix for path in (tmp_path / "out").glob("socal*")} == {".png"}
