"""Tests for `assess_scene`: window boundaries, output files and resuming."""

import errno
import os
import tempfile
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import cv2
import msgspec
import numpy as np
import pytest
import rasterio
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio.windows import Window

from dmgbench.cli._scene import print_scene_summary
from dmgbench.core.damage_classes import CLASS_COLORS, Damage
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.windows import plan_windows
from dmgbench.engine.run_directory import LOCK_FILE_NAME, RUN_RECORD_NAME
from dmgbench.geo.mapping import buildings
from dmgbench.results.scene import SceneResult
from dmgbench.workflows.pairs.infer import infer_pair
from tests import fakes
from tests.geo.synthetic_scenes import (
    BUILDING_BOXES,
    EXPECTED_BUILDINGS,
    SCENE_SIZE_PX,
    SCENE_TRANSFORM,
    UTM_CRS,
    ColorModel,
    generate_scene_pair,
    make_map_box,
    run_scene_assessment,
    write_geotiff,
    write_vector_file,
)


@pytest.fixture(scope="module")
def baseline_outputs(tmp_path_factory):
    return run_scene_assessment(tmp_path_factory.mktemp("baseline"))


def test_building_across_window_boundary_is_merged(baseline_outputs):
    assert (baseline_outputs.result.windows, baseline_outputs.classes_and_areas) == (9, EXPECTED_BUILDINGS)
    assert shapely.equals(
        baseline_outputs.read_layer()["geometry"], [make_map_box(*BUILDING_BOXES[index]) for index in (0, 1, 3, 2)]
    ).all()


def test_damage_raster_is_paletted_cog_on_input_grid(baseline_outputs):
    expected_raster = np.zeros((SCENE_SIZE_PX, SCENE_SIZE_PX), np.uint8)
    for left, top, right, bottom, damage_class in BUILDING_BOXES:
        expected_raster[top:bottom, left:right] = damage_class

    assert np.array_equal(baseline_outputs.raster, expected_raster)
    with rasterio.open(baseline_outputs.directory / "damage.tif") as dataset:
        assert (dataset.crs, dataset.transform, dataset.nodata) == (UTM_CRS, SCENE_TRANSFORM, 255)
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert dataset.colormap(1)[4][:3] == CLASS_COLORS[Damage.DESTROYED]


def test_geojson_uses_degrees_and_counterclockwise_rings(baseline_outputs):
    geometry = shapely.geometry.shape(baseline_outputs.features[0]["geometry"])

    assert geometry.centroid.coords[0] == pytest.approx((-94.574, 37.036), abs=0.001)
    assert geometry.exterior.is_ccw


def test_default_style_covers_all_damage_classes(baseline_outputs):
    styles = baseline_outputs.read_layer("layer_styles")
    renderer = ElementTree.fromstring(styles["styleQML"][0]).find("renderer-v2")

    assert (styles["f_table_name"], styles["useAsDefault"], renderer.get("attr")) == (["buildings"], [True], "damage")
    assert {category.get("value") for category in renderer.iter("category")} == {damage.label for damage in Damage}


def test_result_file_and_previews_are_written(baseline_outputs):
    assert (
        msgspec.json.decode((baseline_outputs.directory / "scene.json").read_bytes(), type=SceneResult)
        == baseline_outputs.result
    )
    assert baseline_outputs.result.coverage.seen_km2 == pytest.approx(0.192**2)
    assert cv2.imread(baseline_outputs.directory / "pre.jpg")[30, 30].tolist() == pytest.approx([70, 70, 220], abs=6)
    assert {path.name for path in baseline_outputs.directory.glob(".*")} <= {LOCK_FILE_NAME, RUN_RECORD_NAME}


def test_class_vote_aggregates_across_windows(tmp_path):
    # 12 columns of this building lie left of the window boundary at x = 144, and 18 right of it.
    outputs = run_scene_assessment(tmp_path, *generate_scene_pair([(132, 60, 144, 80, 1), (144, 60, 162, 80, 4)]))

    layer = outputs.read_layer()
    assert (layer["damage"], layer["confidence"], layer["p_no_damage"]) == (["destroyed"], [0.6], [0.4])
    assert (outputs.raster[60:80, 132:162] == 4).all()


@pytest.mark.parametrize("junction_x", [60, 142, 143, 144, 145])
def test_touching_buildings_are_split_at_window_boundary(tmp_path, junction_x):
    building_boxes = [
        (junction_x - 21, 20, junction_x - 1, 40, 1),
        (junction_x - 1, 29, junction_x + 1, 31, 1),
        (junction_x + 1, 20, junction_x + 21, 40, 4),
    ]

    assert run_scene_assessment(tmp_path, *generate_scene_pair(building_boxes)).classes_and_areas == [
        ("destroyed", 100.5),
        ("no-damage", 100.5),
    ]


@settings(max_examples=5, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 37)] * 2, *[st.integers(1, 20)] * 2, st.integers(1, 4)), max_size=12))
def test_windowed_inference_matches_single_window(grid_boxes):
    # Boxes overlap by 5 px or lie 5 px apart, so that no component has a narrow connection that would split it.
    image_pair = generate_scene_pair(
        [
            (10 * x, 10 * y, 10 * (x + width) + 5, 10 * (y + height) + 5, damage_class)
            for x, y, width, height, damage_class in grid_boxes
        ]
    )
    single_window_model = ColorModel()
    single_window_model.window = SCENE_SIZE_PX
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(buildings, "BUILDING_BATCH_SIZE", 2)
        windowed_outputs = run_scene_assessment(Path(directory, "a"), *image_pair, force=True)
        single_window_outputs = run_scene_assessment(
            Path(directory, "b"), *image_pair, model=single_window_model, force=True
        )

        assert np.array_equal(windowed_outputs.raster, single_window_outputs.raster)
        assert sum(area for _, area in windowed_outputs.classes_and_areas) == sum(
            area for _, area in single_window_outputs.classes_and_areas
        )
        assert len(windowed_outputs.classes_and_areas) == len(single_window_outputs.classes_and_areas)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(1, 30_000), st.integers(256, 2048))
def test_equal_size_windows_partition_scene_with_margin(width, window_size_px):
    spans = [(window.read_bounds[1], window.write_bounds[1]) for window in plan_windows(1, width, window_size_px)]

    assert [write_span.start for _, write_span in spans] + [width] == [0] + [write_span.stop for _, write_span in spans]
    assert len({-(-(read_span.stop - read_span.start) // 32) for read_span, _ in spans}) == 1
    for read_span, write_span in spans:
        assert (
            read_span.start % 32
            == write_span.start % 16
            == 0
            < write_span.stop - write_span.start
            <= read_span.stop - read_span.start
            <= window_size_px
        )
        assert read_span.start <= max(write_span.start - 48, 0) and read_span.stop >= min(write_span.stop + 48, width)


def test_irregular_buildings_have_valid_polygons_with_exact_area(tmp_path):
    pre_image, post_image = generate_scene_pair([])
    pre_image[120:170, 120:170][np.random.default_rng(0).random((50, 50)) < 0.65] = 220, 70, 70

    outputs = run_scene_assessment(tmp_path, pre_image, post_image)

    assert shapely.is_valid(outputs.read_layer()["geometry"]).all()
    assert sum(area for _, area in outputs.classes_and_areas) == np.count_nonzero(outputs.raster) / 4 > 300


def test_component_below_minimum_area_is_removed(tmp_path):
    outputs = run_scene_assessment(
        tmp_path, *generate_scene_pair([(10, 10, 13, 15, 4), (142, 50, 146, 54, 4)])
    )  # 3.75 m2, and 4 m2 across windows

    assert (outputs.classes_and_areas, np.count_nonzero(outputs.raster)) == ([("destroyed", 4)], 16)


def test_cloud_covered_building_is_not_assessed(tmp_path):
    pre_image, post_image = generate_scene_pair()
    post_image[100:220, 280:] = 245

    outputs = run_scene_assessment(tmp_path, pre_image, post_image)

    assert outputs.classes_and_areas == [*EXPECTED_BUILDINGS[1:], ("not-assessed", 200)]
    assert outputs.result.totals.not_assessed == {"cloud": 1}
    assert outputs.raster[160, 340] == 255
    assert "of the overlap is occluded" in outputs.result.warnings[-1]


def test_sparse_scene_uses_bounded_memory_and_skips_empty_windows(tmp_path):
    side_px = 8704
    for file_name, image in zip(("pre.tif", "post.tif"), generate_scene_pair(), strict=True):
        creation_options = {"tiled": True, "sparse_ok": True, "nodata": 0}
        with rasterio.open(
            tmp_path / file_name,
            "w",
            "GTiff",
            side_px,
            side_px,
            3,
            UTM_CRS,
            SCENE_TRANSFORM,
            "uint8",
            **creation_options,
        ) as dataset:
            dataset.write(image.transpose(2, 0, 1), window=Window(100, 100, SCENE_SIZE_PX, SCENE_SIZE_PX))
    model = ColorModel()
    model.window = 1024

    tracemalloc.start()
    outputs = run_scene_assessment(tmp_path, model=model)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert outputs.classes_and_areas == EXPECTED_BUILDINGS
    assert sum(shape != (32, 32) for shape in model.input_shapes) == 1
    assert peak_bytes < side_px * side_px * 3 / 2  # half of one decoded scene
    assert outputs.result.coverage.seen_km2 == pytest.approx(0.192**2)


def interrupt_after_four_windows(task, completed_count, total_count):
    if completed_count == 4:
        raise KeyboardInterrupt


def test_interrupted_run_resumes(tmp_path, baseline_outputs):
    with pytest.raises(KeyboardInterrupt):
        run_scene_assessment(tmp_path, progress=interrupt_after_four_windows)
    assert not (tmp_path / "out" / "damage.tif").exists()
    (tmp_path / "out" / ".partial-0123abcd.gpkg").touch()  # temporary file left by SIGKILL
    model = ColorModel()

    outputs = run_scene_assessment(tmp_path, model=model)

    assert (len(model.input_shapes), outputs.result.windows_resumed) == (5, 4)
    assert outputs.features == baseline_outputs.features
    assert {path.name for path in outputs.directory.glob(".*")} <= {LOCK_FILE_NAME, RUN_RECORD_NAME}


def test_changed_imagery_prevents_resume(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_scene_assessment(tmp_path, progress=interrupt_after_four_windows)
    write_geotiff(tmp_path / "post.tif", generate_scene_pair([(*building[:4], 4) for building in BUILDING_BOXES])[1])
    os.utime(tmp_path / "post.tif", (1, 1))

    with pytest.raises(DmgbenchError, match=r"partial results of another job.*differs in the post scene"):
        run_scene_assessment(tmp_path)
    assert run_scene_assessment(tmp_path, overwrite=True).result.totals.classes["destroyed"] == 4


def test_completed_results_are_reused_unless_overwritten(tmp_path):
    districts_path = write_vector_file(tmp_path / "d.gpkg", [make_map_box(0, 0, 99, 99)])
    run_scene_assessment(tmp_path, districts=districts_path)
    model = ColorModel()

    assert (
        run_scene_assessment(tmp_path, model=model, districts=districts_path).classes_and_areas,
        model.input_shapes,
    ) == (
        EXPECTED_BUILDINGS,
        [],
    )
    with pytest.raises(DmgbenchError, match="--overwrite"):
        run_scene_assessment(tmp_path)
    assert not (run_scene_assessment(tmp_path, overwrite=True).directory / "districts.csv").exists()


def test_changed_precision_recomputes_with_warning(tmp_path):
    run_scene_assessment(tmp_path)
    model = ColorModel()
    model.card = msgspec.structs.replace(model.card, precision="int8")

    result = run_scene_assessment(tmp_path, model=model).result

    assert (result.model.precision, result.windows_resumed) == ("int8", 0)
    assert "precision changed" in result.warnings[0]


def test_rejected_job_preserves_saved_windows(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_scene_assessment(tmp_path, progress=interrupt_after_four_windows)
    with pytest.raises(DmgbenchError, match="differs in the footprints"):
        run_scene_assessment(tmp_path, footprints=write_vector_file(tmp_path / "f.gpkg", [make_map_box(0, 0, 9, 9)]))

    assert run_scene_assessment(tmp_path).result.windows_resumed == 4


def test_png_and_geotiff_inputs_yield_identical_buildings(tmp_path):
    touching_boxes = [(20, 20, 40, 40, 1), (40, 29, 42, 31, 1), (42, 20, 62, 40, 4)]
    image_pair = generate_scene_pair(
        [*touching_boxes, (100, 100, 103, 103, 4), *BUILDING_BOXES[1:]]
    )  # includes a component below the minimum area
    scene_outputs = run_scene_assessment(tmp_path, *image_pair)

    pair_result = infer_pair(
        ColorModel(), *map(fakes.save_image, (tmp_path / "a.png", tmp_path / "b.png"), image_pair), tmp_path / "png"
    )

    assert {
        damage.label: building_count for damage, building_count in pair_result.buildings.items()
    } == scene_outputs.result.totals.classes
    assert scene_outputs.result.totals.building_count == 5
    assert np.array_equal(cv2.imread(tmp_path / "png" / "a_damage.png", cv2.IMREAD_UNCHANGED), scene_outputs.raster)


def test_existing_user_files_are_not_overwritten(tmp_path):
    (tmp_path / "districts.csv").write_text("user content")

    with pytest.raises(DmgbenchError, match=r"already contains districts\.csv"):
        run_scene_assessment(tmp_path, out=tmp_path)
    assert (tmp_path / "districts.csv").read_text() == "user content"


def test_raster_is_discarded_if_disk_is_full(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("dmgbench.geo.outputs.cog._TileSpool.read_tile", raise_disk_full)

    with pytest.raises(DmgbenchError, match=r"damage\.tif.*free space"):
        run_scene_assessment(tmp_path)
    assert not (tmp_path / "out" / "damage.tif").exists()


def test_output_does_not_overwrite_input_file(tmp_path):
    with pytest.raises(DmgbenchError, match="Choose another output directory"):
        run_scene_assessment(
            tmp_path,
            out=tmp_path,
            footprints=write_vector_file(tmp_path / "buildings.gpkg", [make_map_box(0, 0, 9, 9)]),
        )


def test_scene_summary_prints_counts_per_class(tmp_path, capsys):
    print_scene_summary(run_scene_assessment(tmp_path).result, tmp_path / "out")

    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["destroyed", "1", "25%", "25%"] in lines and ["all", "4"] in lines
