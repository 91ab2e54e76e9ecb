"""Skipping and cropping of windows that contain no buildings to classify."""

import cv2
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from dmgbench import load_model
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.engine import scene_windows
from dmgbench.geo.grid import Grid, get_area_shape
from dmgbench.geo.mapping import window_plan
from dmgbench.report.tables.scene import format_missing_footprints_note
from tests.geo.synthetic_scenes import (
    ORIGIN_X,
    ORIGIN_Y,
    UTM_CRS,
    ColorModel,
    generate_scene_pair,
    make_map_box,
    run_scene_assessment,
    to_map_geometry,
    write_vector_file,
)

LARGE_SCENE_SIZE_PX = 1536
ALL_BUILDINGS = [
    (x, y, x + 14, y + 14, 1 + (x + y) // 48 % 4)
    for x in range(8, LARGE_SCENE_SIZE_PX, 48)
    for y in range(8, LARGE_SCENE_SIZE_PX, 48)
]
# 36 of the 1,024 buildings are in the top left corner.
CORNER_BUILDINGS = [building for building in ALL_BUILDINGS if max(building[:2]) < 280]


@pytest.fixture(autouse=True)
def zero_skip_threshold(monkeypatch):
    monkeypatch.setattr(window_plan, "MIN_SKIPPED_PX", 0)


def test_area_far_from_footprints_is_sampled_and_reported_unread(tmp_path):
    model = ColorModel()
    model.window = 512
    footprints_path = write_vector_file(tmp_path / "f.gpkg", [make_map_box(*building) for building in CORNER_BUILDINGS])
    districts_path = write_vector_file(
        tmp_path / "d.gpkg",
        [make_map_box(0, 0, 384, 384), make_map_box(768, 0, LARGE_SCENE_SIZE_PX, LARGE_SCENE_SIZE_PX)],
    )

    outputs = run_scene_assessment(
        tmp_path,
        *generate_scene_pair(ALL_BUILDINGS, LARGE_SCENE_SIZE_PX),
        model,
        footprints=footprints_path,
        districts=districts_path,
        force=True,
    )

    result, coverage = outputs.result, outputs.result.coverage
    assert [outputs.raster[top, left] for left, top, *_ in CORNER_BUILDINGS] == [
        building[4] for building in CORNER_BUILDINGS
    ]
    assert sum(height * width for height, width in model.input_shapes) < LARGE_SCENE_SIZE_PX**2 / 2
    assert result.without_footprint.building_count == pytest.approx(len(ALL_BUILDINGS) - len(CORNER_BUILDINGS), rel=0.2)
    assert result.without_footprint_sampled and "Estimated from a sample" in format_missing_footprints_note(result)
    assert coverage.seen_km2 + coverage.unread_km2 == pytest.approx(LARGE_SCENE_SIZE_PX**2 / 4e6)
    assert coverage.seen_km2 == pytest.approx(np.count_nonzero(outputs.raster != 255) / 4e6) and not coverage.hidden_km2
    assert [(row.imaged_share, row.seen_share) for row in result.districts[:2]] == [(1, 1), (1, 0)]
    assert result.districts[1].without_footprint.building_count == pytest.approx(512, rel=0.3)


def test_small_scene_is_processed_without_sampling(tmp_path, monkeypatch):
    monkeypatch.undo()

    result = run_scene_assessment(
        tmp_path, footprints=write_vector_file(tmp_path / "f.gpkg", [make_map_box(20, 20, 40, 40)])
    ).result

    assert (result.without_footprint.building_count, result.without_footprint_sampled) == (3, False)


def test_cropped_window_yields_same_damage_classes(tmp_path):
    pair = generate_pair(0, 1024)
    polygons = [
        shapely.Polygon(building.polygon) for building in pair.buildings if np.abs(building.polygon - 150).max() < 110
    ]
    footprints_path = write_vector_file(tmp_path / "f.gpkg", to_map_geometry(np.array(polygons)))

    cropped_outputs, full_outputs = (
        run_scene_assessment(
            tmp_path / str(skip), pair.pre, pair.post, load_model(device="cpu", skip=skip), footprints=footprints_path
        )
        for skip in (True, False)
    )

    assert cropped_outputs.result.coverage.unread_km2 > 0.2 and full_outputs.result.coverage.unread_km2 == 0
    assert len(polygons) > 2 and cropped_outputs.read_layer()["damage"] == full_outputs.read_layer()["damage"]
    assert cropped_outputs.read_layer()["confidence"] == pytest.approx(
        full_outputs.read_layer()["confidence"], abs=2e-3
    )


def test_post_scene_is_not_read_where_pre_has_no_buildings(tmp_path, monkeypatch):
    monkeypatch.setattr(scene_windows, "MAX_WINDOW_PX", 384)
    pair, background_images = generate_pair(0, 256), generate_scene_pair([], 672)
    for image, building_patch in zip(background_images, (pair.pre, pair.post), strict=True):
        image[:256, :256] = building_patch

    skipped_outputs, full_outputs = (
        run_scene_assessment(tmp_path / str(skip), *background_images, load_model(device="cpu", skip=skip), force=True)
        for skip in (True, False)
    )

    coverage = skipped_outputs.result.coverage
    assert skipped_outputs.classes_and_areas == full_outputs.classes_and_areas != []
    assert coverage.seen_km2 + coverage.unread_km2 == pytest.approx(full_outputs.result.coverage.seen_km2)
    assert coverage.unread_km2 == pytest.approx(3 * coverage.seen_km2)
    assert np.ptp(cv2.imread(skipped_outputs.directory / "post.jpg")[500, 500]) < 3  # Unread areas have gray hatching.


@given(st.integers(200, 9000), st.integers(200, 9000), st.lists(st.tuples(*[st.floats(0, 1)] * 2), max_size=6))
def test_plan_covers_all_footprints_and_accounts_for_total_area(height, width, relative_positions):
    grid = Grid(UTM_CRS, ORIGIN_X, ORIGIN_Y, width, height)
    footprints = np.array(
        [make_map_box(x * width - 9, y * height - 9, x * width + 9, y * height + 9) for x, y in relative_positions],
        object,
    )
    full_plan = window_plan.plan_scene_windows(grid, grid.bounding_box, 1664, lambda area: True, footprints)

    plan = window_plan.restrict_plan_to_footprints(full_plan, grid, grid.bounding_box, footprints, 256)

    written_region = shapely.union_all(
        [grid.get_area_polygon(plan.windows[index].write_bounds) for index in plan.selected_indices]
    )
    assert all(written_region.covers(footprint & grid.bounding_box) for footprint in footprints)
    assert written_region.area + plan.unread_m2 == pytest.approx(grid.bounding_box.area)
    for index, sample_window in plan.sample_windows.items():
        assert min(get_area_shape(sample_window.write_bounds)) > 0 and grid.get_area_polygon(
            full_plan.windows[index].write_bounds
        ).covers(grid.get_area_polygon(sample_window.write_bounds))
        assert grid.get_area_polygon(sample_window.read_bounds).covers(
            grid.get_area_polygon(sample_window.write_bounds)
        )
