import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.xbd.file_names import FileRole, format_prediction_names, normalize_tile_name, parse_file_name
from dmgbench.data.xbd.ground_truth import read_ground_truth
from dmgbench.data.xbd.tiles import find_tiles
from dmgbench.workflows.evaluation.evaluate import evaluate
from tests.fakes import ChannelModel, make_encoded_pair, make_four_class_mask, save_image, save_label, save_tile

TILE_NAME = "socal-fire_00000576"
PERFECT_SCORE = pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("directory", "label_directory", "suffix", "expected_split"),
    [
        ("train", "targets", ".png", "train"),
        ("tier3", "labels", ".png", "tier3"),
        ("geotiffs/tier1", "labels", ".tif", "train"),
        ("kaggle/test/test", "labels", ".png", "test"),
        ("a/xBD/socal-fire", "labels", ".png", None),
        ("hold/socal-fire", "labels", ".PNG", "hold"),
        ("Holdout [é] 2", "Masks", ".png", None),
        ("holdout", "masks", ".png", "hold"),
    ],
)
def test_directory_layouts_are_detected(tmp_path, directory, label_directory, suffix, expected_split):
    save_tile(tmp_path / directory, TILE_NAME, label_directory, suffix)

    [tile] = find_tiles(tmp_path)

    assert (tile.name, tile.event, tile.split) == (TILE_NAME, "socal-fire", expected_split)
    assert evaluate(ChannelModel(), tmp_path).results[0].overall.score == PERFECT_SCORE


def test_competition_names_have_no_event(tmp_path):
    damage_mask = make_four_class_mask()
    for phase, image in zip(("pre", "post"), make_encoded_pair(damage_mask), strict=True):
        save_image(tmp_path / "images" / f"test_{phase}_00007.png", image)
    save_image(tmp_path / "targets" / "test_localization_00007_target.png", damage_mask.clip(0, 1))
    save_image(tmp_path / "targets" / "test_damage_00007_target.png", damage_mask)

    [result] = evaluate(ChannelModel(), tmp_path).results

    assert (list(result.events), result.overall.score) == (["unknown"], PERFECT_SCORE)


def test_unrelated_files_duplicates_and_symlink_loops_are_ignored(tmp_path):
    save_tile(tmp_path / "train", TILE_NAME)
    image_directory = tmp_path / "train" / "images"
    shutil.copytree(image_directory, tmp_path / "backup")
    save_image(tmp_path / "spacenet_gt" / "images" / f"{TILE_NAME}_pre_disaster.png", np.zeros((8, 8, 3), np.uint8))
    for unrelated_name in (
        "Thumbs.db",
        f"._{TILE_NAME}_pre_disaster.png",
        f"{TILE_NAME}_pre_disaster.png.aux.xml",
        "notes.json",
    ):
        (image_directory / unrelated_name).write_text("x")
    (image_directory / "loop").symlink_to(tmp_path)

    [result] = evaluate(ChannelModel(), tmp_path).results

    assert (result.tiles, result.overall.score) == (1, PERFECT_SCORE)


def test_conflicting_duplicates_are_rejected(tmp_path):
    save_tile(tmp_path / "train", TILE_NAME)
    save_image(tmp_path / "other" / f"{TILE_NAME}_pre_disaster.png", np.zeros((32, 32, 3), np.uint8))
    with pytest.raises(DmgbenchError, match=r"both the pre image of .* but differ"):
        evaluate(ChannelModel(), tmp_path)


def test_broken_symlink_duplicate_is_reported(tmp_path):
    save_tile(tmp_path / "train", TILE_NAME)
    (tmp_path / f"{TILE_NAME}_pre_disaster.png").symlink_to("missing")
    with pytest.raises(DmgbenchError, match=f"Cannot read .*{TILE_NAME}_pre_disaster.png"):
        evaluate(ChannelModel(), tmp_path)


def test_unreadable_subdirectory_raises_error(tmp_path, monkeypatch):
    def fake_scandir(path, original_scandir=os.scandir):  # root ignores file permissions
        if str(path).endswith("tier3"):
            raise PermissionError(13, "Permission denied", path)
        return original_scandir(path)

    save_tile(tmp_path / "train", TILE_NAME)
    save_tile(tmp_path / "tier3", "joplin-tornado_00000001")
    monkeypatch.setattr(os, "scandir", fake_scandir)
    with pytest.raises(DmgbenchError, match="tier3: Permission denied"):
        find_tiles(tmp_path)


def test_empty_directory_error_includes_example_path(tmp_path):
    with pytest.raises(DmgbenchError, match=r"images.hurricane-harvey_00000072_pre_disaster\.png"):
        find_tiles(tmp_path)


def test_targets_take_precedence_over_json_and_source_is_recorded(tmp_path):
    save_tile(tmp_path / "train", TILE_NAME, "targets")
    save_label(tmp_path / "train" / "labels" / f"{TILE_NAME}_post_disaster.json", [])
    save_tile(tmp_path / "tier3", "joplin-tornado_00000001")

    [result] = evaluate(ChannelModel(), tmp_path).results

    assert [tile.label_source for tile in result.tile_counts] == ["json", "targets"]
    assert result.overall.score == PERFECT_SCORE


def test_rasterization_includes_diagonal_edge_pixels(tmp_path):
    path = save_label(tmp_path / f"{TILE_NAME}_post_disaster.json", [(0, 0, 3, 3, "destroyed")], side_px=5)
    path.write_text(path.read_text().replace("3 3, ", ""))  # removing this vertex leaves a triangle

    ground_truth = read_ground_truth(find_tiles(tmp_path)[0])

    assert ground_truth.damage.tolist() == [[4 * (x + y <= 3) for x in range(5)] for y in range(5)]


def test_user_masks_with_image_file_names_are_read(tmp_path):
    save_tile(tmp_path, TILE_NAME, label_directory_name=None)
    save_image(
        tmp_path / "masks" / f"{TILE_NAME}_pre_disaster.png", np.dstack([255 * make_four_class_mask().clip(0, 1)] * 3)
    )
    save_image(tmp_path / "masks" / f"{TILE_NAME}_post_disaster.png", make_four_class_mask())
    assert evaluate(ChannelModel(), tmp_path).results[0].overall.score == PERFECT_SCORE


def test_vertices_are_rounded_and_unclassified_buildings_have_no_damage(tmp_path):
    boxes = [(0.6, 0.4, 2.4, 1.6, "Minor Damage"), (5, 0, 6, 0, "un-classified")]
    path = save_label(tmp_path / f"{TILE_NAME}_post_disaster.json", boxes, side_px=8)
    path.write_text(path.read_text(), "utf-8-sig")

    ground_truth = read_ground_truth(find_tiles(tmp_path)[0])

    assert ground_truth.damage[:4].tolist() == [[0, 2, 2, 0, 0, 0, 0, 0]] * 3 + [[0] * 8]
    assert ground_truth.buildings[0].tolist() == [0, 1, 1, 0, 0, 1, 1, 0]


@pytest.mark.parametrize(
    ("box", "expected_message"),
    [
        ((0, 0, 2, 2, "flattened"), "subtype 'flattened'"),
        ((0, 0, 2, 2, None), "Specify the post label"),
        ((370_000, 4_100_000, 370_010, 4_100_010, "destroyed"), "in pixels"),
    ],
)
def test_invalid_label_error_names_cause(tmp_path, box, expected_message):
    save_label(tmp_path / f"{TILE_NAME}_post_disaster.json", [box])
    with pytest.raises(DmgbenchError, match=expected_message):
        read_ground_truth(find_tiles(tmp_path)[0])


@given(st.from_regex(r"[a-z]{1,6}([-_][a-z]{1,6})?_[0-9]{8}|(test|hold)_pre_[0-9]{5}", fullmatch=True), st.booleans())
def test_prediction_file_names_round_trip(tile_name, use_competition_names):
    parsed_names = [
        parse_file_name(Path(file_name)) for file_name in format_prediction_names(tile_name, use_competition_names)
    ]
    assert [(normalize_tile_name(tile), role) for tile, role in parsed_names] == [
        (normalize_tile_name(tile_name), FileRole.LOCALIZATION),
        (normalize_tile_name(tile_name), FileRole.DAMAGE),
    ]
