import json
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from dmgbench.cli.sample import run_command
from dmgbench.core.damage_classes import DAMAGE_CLASSES
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.data.synthetic.pair_generation import SYNTHETIC_HAZARDS, generate_pair
from dmgbench.data.synthetic.sample import write_sample
from dmgbench.models.catalog import get_checkpoint_path
from dmgbench.models.checkpoint_model import build_checkpoint_model, read_checkpoint
from dmgbench.validation.occlusion import detect_occlusion


def read_directory_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(128, 300), st.sampled_from(SYNTHETIC_HAZARDS))
def test_pair_has_all_damage_classes_on_disjoint_visible_buildings(seed, size_px, hazard):
    pair = generate_pair(seed, size_px, hazard)

    assert pair.pre.shape == pair.post.shape == (size_px, size_px, 3)
    assert {building.damage for building in pair.buildings} == set(DAMAGE_CLASSES)
    polygons = [shapely.Polygon(building.polygon) for building in pair.buildings]
    assert shapely.box(0, 0, size_px, size_px).contains(polygons).all()
    assert len(shapely.union_all(shapely.buffer(polygons, 2)).geoms) == len(polygons)
    assert not detect_occlusion(pair.pre, pair.post).any()


def test_sample_has_xbd_layout_and_labels(tmp_path):
    tile_names = write_sample(tmp_path, tiles=7, size=128)

    assert tile_names[:2] == ["joplin-tornado_90000000", "nepal-flooding_90000001"]
    assert tile_names[6] == "joplin-tornado_90000006"
    assert len(read_directory_files(tmp_path)) == 7 * 4
    pre_label, post_label = (
        json.loads((tmp_path / f"labels/{tile_names[0]}_{phase}_disaster.json").read_text())
        for phase in ("pre", "post")
    )
    assert (post_label["metadata"]["width"], post_label["metadata"]["height"]) == (128, 128)
    assert [feature["wkt"] for feature in pre_label["features"]["xy"]] == [
        feature["wkt"] for feature in post_label["features"]["xy"]
    ]
    assert all(shapely.from_wkt(feature["wkt"]).is_valid for feature in pre_label["features"]["xy"])
    subtypes = {feature["properties"]["subtype"] for feature in post_label["features"]["xy"]}
    assert subtypes == {"no-damage", "minor-damage", "major-damage", "destroyed"}
    saved_image = cv2.imread(str(tmp_path / f"images/{tile_names[0]}_post_disaster.png"))
    assert np.array_equal(saved_image[..., ::-1], generate_pair(0, 128, "wind").post)


def test_seed_determines_names_and_content(tmp_path):
    for directory, seed in (("a", 1), ("b", 1), ("c", 2)):
        write_sample(tmp_path / directory, tiles=1, size=128, seed=seed)

    assert read_directory_files(tmp_path / "a") == read_directory_files(tmp_path / "b")
    assert not read_directory_files(tmp_path / "a").keys() & read_directory_files(tmp_path / "c").keys()
    assert not set(read_directory_files(tmp_path / "a").values()) & set(read_directory_files(tmp_path / "c").values())


def test_png_size_and_row_filters_match_xbd(tmp_path):
    (tile_name,) = write_sample(tmp_path, tiles=1)
    png_bytes = (tmp_path / f"images/{tile_name}_pre_disaster.png").read_bytes()

    compressed_data, chunk_offset = b"", 8
    while chunk_offset < len(png_bytes):
        chunk_length = int.from_bytes(png_bytes[chunk_offset : chunk_offset + 4])
        compressed_data += (
            png_bytes[chunk_offset + 8 : chunk_offset + 8 + chunk_length]
            if png_bytes[chunk_offset + 4 : chunk_offset + 8] == b"IDAT"
            else b""
        )
        chunk_offset += chunk_length + 12
    row_filters = np.frombuffer(zlib.decompress(compressed_data), np.uint8)[:: 1 + 3 * 1024]
    assert 1.3e6 < len(png_bytes) < 1.7e6
    assert np.isin(row_filters, (3, 4)).mean() > 0.95  # Filters 3 (Average) and 4 (Paeth) decode slowest.


@pytest.mark.parametrize("model_name", ["fast", "siamese-unet"])
def test_bundled_models_detect_synthetic_buildings_and_damage(model_name):
    checkpoint_path = get_checkpoint_path(model_name)
    pair = generate_pair(1, 320)
    ground_truth_mask = np.zeros((320, 320), np.uint8)
    for building in pair.buildings:
        cv2.fillPoly(ground_truth_mask, [building.polygon.round().astype(np.int32)], int(building.damage))

    (prediction,) = build_checkpoint_model(read_checkpoint(checkpoint_path), ModelSpec(model_name)).predict(
        pair.pre[None], pair.post[None]
    )

    assert (
        2
        * prediction.buildings[ground_truth_mask > 0].sum()
        / (prediction.buildings.sum() + (ground_truth_mask > 0).sum())
        > 0.85
    )
    assert (prediction.damage[ground_truth_mask == 1] == 1).mean() > 0.7
    assert (prediction.damage[ground_truth_mask == 4] >= 3).mean() > 0.7


@pytest.mark.parametrize("real_path", ["train/images/joplin-tornado_00000000_pre_disaster.png", "test_pre_00000.png"])
def test_directory_with_real_tiles_is_not_modified(tmp_path, real_path):
    (tmp_path / real_path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / real_path).write_bytes(b"real")

    with pytest.raises(DmgbenchError, match="contains real data"):
        write_sample(tmp_path, tiles=1, size=128)
    assert read_directory_files(tmp_path) == {Path(real_path): b"real"}


def test_size_below_minimum_is_rejected(tmp_path):
    with pytest.raises(DmgbenchError, match="from 128 to 8192"):
        write_sample(tmp_path, size=127)


def test_command_reports_synthetic_data_and_is_repeatable(tmp_path):
    for _ in range(2):
        cli_result = CliRunner().invoke(run_command, [str(tmp_path), "--tiles", "2", "--size", "128"])
        assert cli_result.exit_code == 0
        assert "2 synthetic pairs" in cli_result.output


def test_loveda_flag_generates_land_cover(tmp_path):
    cli_result = CliRunner().invoke(run_command, [str(tmp_path), "--tiles", "1", "--loveda"])

    assert "synthetic" in cli_result.output
    assert sorted(path.parent.name for path in read_directory_files(tmp_path)) == ["images_png", "masks_png"]
