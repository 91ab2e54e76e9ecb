"""Only the mosaic regions that fail validation are masked as not assessed."""

import cv2
import numpy as np
import pytest
import shapely

from dmgbench import assess_scene, load_model
from dmgbench.core.errors import DmgbenchError
from dmgbench.data.synthetic.pair_generation import generate_pair
from tests.geo.synthetic_scenes import (
    SceneOutputs,
    run_scene_assessment,
    to_map_geometry,
    write_geotiff,
    write_vector_file,
)

TILE_PX = 512
TILES = [generate_pair(seed, TILE_PX) for seed in range(3)]
UNRELATED_TILE = generate_pair(9, TILE_PX)
POLYGONS = np.array(
    [
        shapely.Polygon(np.add(building.polygon, [index * TILE_PX, 0]))
        for index, tile in enumerate(TILES)
        for building in tile.buildings
    ]
)
CENTROID_COLUMNS = shapely.get_x(shapely.centroid(POLYGONS))
IS_IN_FIRST_TILE, IS_IN_LAST_TILE = CENTROID_COLUMNS < TILE_PX, CENTROID_COLUMNS > 2 * TILE_PX
POST_ONLY_DATES = {"post_date": "2023-02-07", "event_date": "2023-02-06"}


@pytest.fixture(scope="module")
def slim_model():
    return load_model("slim", device="cpu", precision="int8")


@pytest.fixture
def footprints_path(tmp_path):
    return write_vector_file(tmp_path / "f.gpkg", to_map_geometry(POLYGONS))


def build_mosaics(first_pre_tile=TILES[0].pre, first_post_tile=TILES[0].post):
    return np.hstack([first_pre_tile, TILES[1].pre, TILES[2].pre]), np.hstack(
        [first_post_tile, TILES[1].post, TILES[2].post]
    )


def blur_image(image):
    return cv2.resize(cv2.resize(image, (64, 64), interpolation=cv2.INTER_AREA), image.shape[:2])


def assert_only_first_tile_is_masked(outputs, expected_reason):
    reasons = np.array(outputs.read_layer()["reason"])
    assert np.mean(reasons[IS_IN_FIRST_TILE] == expected_reason) > 0.9
    assert set(reasons[IS_IN_LAST_TILE]) == {None}
    assert outputs.result.coverage.hidden_km2[expected_reason] > 0.05
    assert any("km² is not assessed" in warning and "--force" in warning for warning in outputs.result.warnings)


def test_clean_mosaic_is_assessed_everywhere(tmp_path, slim_model):
    result = run_scene_assessment(tmp_path, *build_mosaics(), slim_model).result

    assert result.totals.building_count > 0.8 * len(POLYGONS)
    assert (result.totals.not_assessed, result.warnings) == ({}, [])


@pytest.mark.parametrize(
    ("mosaics", "expected_reason"),
    [
        (build_mosaics(TILES[0].post, TILES[0].pre), "swapped"),
        (build_mosaics(first_post_tile=UNRELATED_TILE.post), "no-match"),
        (build_mosaics(first_post_tile=blur_image(TILES[0].post)), "too-coarse"),
    ],
    ids=["swapped", "other location", "blurred"],
)
def test_invalid_tile_is_not_assessed(tmp_path, slim_model, footprints_path, mosaics, expected_reason):
    outputs = run_scene_assessment(tmp_path, *mosaics, slim_model, footprints=footprints_path)

    assert_only_first_tile_is_masked(outputs, expected_reason)


def test_force_repeats_finished_run_without_validation_by_area(tmp_path, slim_model):
    masked_result = run_scene_assessment(
        tmp_path, *build_mosaics(first_post_tile=UNRELATED_TILE.post), slim_model
    ).result

    forced_result = run_scene_assessment(tmp_path, model=slim_model, force=True).result

    assert masked_result.totals.not_assessed["no-match"] > 0.8 * IS_IN_FIRST_TILE.sum()
    assert (forced_result.totals.not_assessed, forced_result.windows_resumed) == ({}, 0)


def test_earlier_acquisition_replaces_invalid_region(tmp_path, slim_model, footprints_path):
    pre_mosaic, post_mosaic = build_mosaics()
    post_paths = [
        write_geotiff(tmp_path / "2023-02-07.tif", post_mosaic),
        write_geotiff(tmp_path / "2023-02-08.tif", build_mosaics(first_post_tile=UNRELATED_TILE.post)[1]),
    ]

    outputs = run_scene_assessment(tmp_path, pre_mosaic, post_paths, slim_model, footprints=footprints_path)

    post_dates = np.array(outputs.read_layer()["post_date"])
    assert (set(post_dates[IS_IN_FIRST_TILE]), set(post_dates[IS_IN_LAST_TILE])) == ({"2023-02-07"}, {"2023-02-08"})


def test_post_only_tile_of_other_location_is_not_assessed(tmp_path, slim_model, footprints_path):
    post_path = write_geotiff(tmp_path / "post.tif", build_mosaics(first_post_tile=UNRELATED_TILE.post)[1])

    result = assess_scene(slim_model, None, post_path, tmp_path / "out", footprints=footprints_path, **POST_ONLY_DATES)

    assert_only_first_tile_is_masked(SceneOutputs(tmp_path / "out", result), "no-match")


def test_post_only_image_without_buildings_is_rejected(tmp_path, slim_model, footprints_path):
    noise_image = np.random.default_rng(0).integers(40, 110, (TILE_PX // 2, 3 * TILE_PX // 2, 3), np.uint8)
    post_path = write_geotiff(tmp_path / "post.tif", cv2.resize(noise_image, None, fx=2, fy=2))

    with pytest.raises(DmgbenchError, match=r"post\.tif do not match the footprints.*--force"):
        assess_scene(slim_model, None, post_path, tmp_path / "out", footprints=footprints_path, **POST_ONLY_DATES)
