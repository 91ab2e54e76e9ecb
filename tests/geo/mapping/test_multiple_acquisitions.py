"""With several post scenes, each building is classified from its latest unoccluded view."""

import json
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st

from dmgbench import correct_scene
from dmgbench.core.errors import DmgbenchError
from dmgbench.geo.imagery.scenes import Scene
from dmgbench.geo.mapping import image_tiles
from dmgbench.workflows.scene.assess import assess_scene
from tests.geo.synthetic_scenes import (
    BLUE_BY_DAMAGE_CLASS,
    BUILDING_BOXES,
    EXPECTED_BUILDINGS,
    SCENE_TRANSFORM,
    ColorModel,
    SceneOutputs,
    generate_scene_pair,
    make_map_box,
    write_geotiff,
    write_vector_file,
)

PRE_IMAGE, POST_IMAGE = generate_scene_pair()
UNDAMAGED_POST = generate_scene_pair([(*building[:4], 1) for building in BUILDING_BOXES])[1]
DESTROYED_BUILDING_AREA = np.s_[100:220, 280:]
COLOR_MODEL_SPEC = "tests.geo.synthetic_scenes:ColorModel"


def add_clouds(image, *areas):
    image = image.copy()
    for area in areas:
        image[area] = 245
    return image


def assess_post_scenes(directory, scenes_by_file_name, model=None, **scene_options):
    """Run `assess_scene`. Each value of `scenes_by_file_name` is an image or an (image, transform) tuple."""
    post_paths = [
        write_geotiff(directory / file_name, *(scene if isinstance(scene, tuple) else [scene]))
        for file_name, scene in scenes_by_file_name.items()
    ]
    result = assess_scene(
        model or ColorModel(),
        write_geotiff(directory / "pre.tif", PRE_IMAGE),
        post_paths,
        directory / "out",
        **scene_options,
    )
    return SceneOutputs(directory / "out", result)


def read_rows_by_area(outputs, *column_names):
    """Return the values of `column_names` for each building by ascending area (damage class order 1, 2, 4, 3)."""
    layer = outputs.read_layer()
    return [row[1:] for row in sorted(zip(*(layer[name] for name in ("area_m2", *column_names)), strict=True))]


@pytest.mark.parametrize("with_footprints", [False, True])
def test_each_building_uses_latest_clear_view(tmp_path, with_footprints):
    footprints_path = (
        write_vector_file(tmp_path / "f.gpkg", [make_map_box(*building) for building in BUILDING_BOXES])
        if with_footprints
        else None
    )
    model = ColorModel()

    outputs = assess_post_scenes(
        tmp_path,
        {"a.tif": UNDAMAGED_POST, "b.tif": add_clouds(POST_IMAGE, DESTROYED_BUILDING_AREA)},
        model,
        footprints=footprints_path,
    )

    assert read_rows_by_area(outputs, "damage", "post_scene") == [
        ("no-damage", "b.tif"),
        ("minor-damage", "b.tif"),
        ("no-damage", "a.tif"),
        ("major-damage", "b.tif"),
    ]
    assert [(record.name, record.buildings) for record in outputs.result.passes] == [("b.tif", 3), ("a.tif", 1)]
    assert "the last argument counts as the latest): b.tif, a.tif" in outputs.result.chosen[0]
    assert len(model.input_shapes) == 9 + 1  # only the clouded building's window is reprocessed
    assert (outputs.raster[150:170, 320:360] == 1).all()


def test_cli_combines_partly_clouded_scenes(tmp_path, run_cli):
    west_area = np.s_[:120, :200]
    images_by_file_name = {
        "pre.tif": PRE_IMAGE,
        "post-1.tif": add_clouds(POST_IMAGE, west_area),
        "post-2.tif": add_clouds(POST_IMAGE, DESTROYED_BUILDING_AREA),
    }

    cli_result = run_cli(
        "infer",
        *(write_geotiff(tmp_path / name, image) for name, image in images_by_file_name.items()),
        "--model",
        COLOR_MODEL_SPEC,
        "-o",
        tmp_path / "o",
    )

    assert SceneOutputs(tmp_path / "o", None).classes_and_areas == EXPECTED_BUILDINGS
    assert "classified 3 buildings" in cli_result.output and "post-2.tif, post-1.tif" in cli_result.output


def test_dates_override_argument_order(tmp_path):
    outputs = assess_post_scenes(tmp_path, {"2023-02-09.tif": POST_IMAGE, "2023-02-07.tif": UNDAMAGED_POST})

    assert (outputs.classes_and_areas, set(outputs.read_layer()["post_date"])) == (
        EXPECTED_BUILDINGS,
        {"2023-02-09"},
    )
    assert "(by date)" in outputs.result.chosen[0]


def test_unneeded_acquisition_is_not_read(tmp_path, monkeypatch):
    original_read_raw, read_names = Scene.read_raw, set()
    monkeypatch.setattr(
        Scene,
        "read_raw",
        lambda self, *args, **kwargs: read_names.add(Path(self.name).name) or original_read_raw(self, *args, **kwargs),
    )

    outputs = assess_post_scenes(
        tmp_path, {"a.tif": UNDAMAGED_POST, "b.tif": add_clouds(POST_IMAGE, np.s_[280:, :120])}
    )

    assert (outputs.classes_and_areas, read_names) == (EXPECTED_BUILDINGS, {"pre.tif", "b.tif"})
    assert [record.read for record in outputs.result.passes] == [True, False]
    assert outputs.result.coverage.hidden_km2["cloud"] >= 104 * 120 / 4e6


def test_building_across_seams_uses_single_view(tmp_path):
    # The cloud occludes a third of the building that spans four windows.
    outputs = assess_post_scenes(
        tmp_path, {"a.tif": UNDAMAGED_POST, "b.tif": add_clouds(POST_IMAGE, np.s_[180:330, 100:238])}
    )

    assert read_rows_by_area(outputs, "damage", "p_no_damage", "post_scene")[-1] == ("no-damage", 1, "a.tif")
    assert (outputs.raster[234:264, 234:264] == 1).all()


def test_acquisitions_are_coregistered_independently(tmp_path):
    scenes_by_file_name = {
        "a.tif": (POST_IMAGE, Affine.translation(-9, 6) @ SCENE_TRANSFORM),
        "b.tif": (add_clouds(POST_IMAGE, DESTROYED_BUILDING_AREA), Affine.translation(5, 0) @ SCENE_TRANSFORM),
    }

    outputs = assess_post_scenes(tmp_path, scenes_by_file_name)

    assert outputs.classes_and_areas == EXPECTED_BUILDINGS
    assert [(record.offset.east_m, record.offset.north_m) for record in outputs.result.passes] == [(5, 0), (-9, 6)]


@pytest.mark.parametrize(
    ("latest_image", "is_excluded"),
    [
        (np.full_like(POST_IMAGE, 245), False),
        (np.zeros_like(POST_IMAGE), False),
        (POST_IMAGE[..., [1, 1, 1]], True),
        (PRE_IMAGE + 1, True),
    ],
    ids=["all cloud", "all black", "grayscale", "re-encoded pre"],
)
def test_unusable_acquisition_does_not_affect_others(tmp_path, latest_image, is_excluded):
    outputs = assess_post_scenes(tmp_path, {"a.tif": POST_IMAGE, "b.tif": latest_image})

    assert (outputs.classes_and_areas, set(outputs.read_layer()["post_scene"])) == (EXPECTED_BUILDINGS, {"a.tif"})
    assert (
        bool(outputs.result.passes[0].left_out) == ("b.tif was excluded" in str(outputs.result.warnings)) == is_excluded
    )
    assert "offset" not in str(outputs.result.warnings)


def test_invalid_earlier_acquisition_classifies_no_buildings(tmp_path):
    outputs = assess_post_scenes(
        tmp_path, {"a.tif": PRE_IMAGE + 1, "b.tif": add_clouds(POST_IMAGE, DESTROYED_BUILDING_AREA)}
    )

    assert read_rows_by_area(outputs, "reason", "post_scene")[2] == ("cloud", None)
    assert "same image" in outputs.result.passes[1].left_out[0]


def test_run_fails_if_all_acquisitions_are_invalid(tmp_path):
    with pytest.raises(DmgbenchError, match=r"(?s)b\.tif is grey.*a\.tif contain the same image"):
        assess_post_scenes(tmp_path, {"a.tif": PRE_IMAGE + 1, "b.tif": POST_IMAGE[..., [1, 1, 1]]})


@pytest.mark.parametrize("overlap_start_px", [0, 270], ids=["full overlap", "partial overlap"])
@pytest.mark.parametrize("file_stems", ["ab", "ba"])
def test_overlapping_files_prefer_cloud_free_pixels(tmp_path, overlap_start_px, file_stems):
    cloud_area = np.s_[180:330, 210:300]  # Both files contain the building in columns 234 to 264.
    write_geotiff(
        tmp_path / "post" / f"{file_stems[0]}.tif",
        add_clouds(POST_IMAGE, cloud_area)[:, : overlap_start_px + 20 if overlap_start_px else None],
    )
    write_geotiff(
        tmp_path / "post" / f"{file_stems[1]}.tif",
        POST_IMAGE[:, overlap_start_px and 220 :],
        SCENE_TRANSFORM @ Affine.translation(overlap_start_px and 220, 0),
    )

    result = assess_scene(
        ColorModel(), write_geotiff(tmp_path / "pre.tif", PRE_IMAGE), tmp_path / "post", tmp_path / "out"
    )

    assert SceneOutputs(tmp_path / "out", result).classes_and_areas == EXPECTED_BUILDINGS


@pytest.mark.parametrize("preview_px", [4096, 96])
def test_previews_and_tiles_show_selected_view(tmp_path, monkeypatch, preview_px):
    monkeypatch.setattr(image_tiles, "PREVIEW_PX", preview_px)

    output_directory = assess_post_scenes(
        tmp_path, {"a.tif": UNDAMAGED_POST, "b.tif": add_clouds(POST_IMAGE, DESTROYED_BUILDING_AREA)}
    ).directory

    for x, y, damage_class in ((340, 160, 1), (255, 255, 3)):
        preview = cv2.imread(output_directory / "post.jpg")
        blue_values = [preview[y * len(preview) // 384, x * len(preview) // 384, 0]]
        for left, top, right, bottom in image_tiles.list_tile_boxes(output_directory):
            if left <= x < right and top <= y < bottom:
                blue_values.append(
                    cv2.imread(image_tiles.get_tile_paths(output_directory, (left, top, right, bottom))[1])[
                        y - top, x - left, 0
                    ]
                )
        assert list(map(int, blue_values)) == pytest.approx(
            [BLUE_BY_DAMAGE_CLASS[damage_class]] * (1 + (preview_px < 384)), abs=25
        )


def test_run_interrupted_on_earlier_acquisition_resumes(tmp_path):
    post_paths = [
        write_geotiff(tmp_path / "a.tif", POST_IMAGE),
        write_geotiff(tmp_path / "b.tif", np.full_like(POST_IMAGE, 245)),
    ]
    arguments, model = (write_geotiff(tmp_path / "pre.tif", PRE_IMAGE), post_paths, tmp_path / "out"), ColorModel()

    def interrupt_run(task, completed_count, total_count):
        if (task, completed_count) == ("a.tif", 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        assess_scene(ColorModel(), *arguments, progress=interrupt_run)

    assert SceneOutputs(tmp_path / "out", assess_scene(model, *arguments)).classes_and_areas == EXPECTED_BUILDINGS
    assert len(model.input_shapes) == 6 - 2  # six windows intersect a building


def test_correction_preserves_view_columns(tmp_path):
    outputs = assess_post_scenes(
        tmp_path, {"2023-02-07.tif": UNDAMAGED_POST, "2023-02-09.tif": add_clouds(POST_IMAGE, DESTROYED_BUILDING_AREA)}
    )
    original_rows = read_rows_by_area(outputs, "post_scene", "post_date", "post_only")
    (tmp_path / "labels.csv").write_text(f"building_id,damage,run\n1,destroyed,{outputs.result.job}\n")

    result = correct_scene(outputs.directory, tmp_path / "labels.csv")

    assert (read_rows_by_area(outputs, "post_scene", "post_date", "post_only"), result.passes) == (
        original_rows,
        outputs.result.passes,
    )
    assert "2023-02-09, 2023-02-07" in json.dumps(json.loads((outputs.directory / "buildings.geojson").read_text()))


@settings(max_examples=5)
@given(st.lists(st.sets(st.integers(0, 3)), min_size=2, max_size=3))
def test_latest_unmasked_acquisition_is_selected(masked_indices_by_acquisition):
    """In acquisition n, every building has damage class n + 1, so the class identifies the acquisition."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory, mask_paths = Path(directory_name), []
        for acquisition_index, building_indices in enumerate(masked_indices_by_acquisition):
            cloud_mask = np.zeros((384, 384, 1), np.uint8)
            for left, top, right, bottom, _ in (BUILDING_BOXES[building_index] for building_index in building_indices):
                cloud_mask[top:bottom, left:right] = 1
            mask_paths.append(write_geotiff(directory / f"mask-{acquisition_index}.tif", cloud_mask))
        scenes_by_file_name = {
            f"{index}.tif": generate_scene_pair([(*building[:4], index + 1) for building in BUILDING_BOXES])[1]
            for index in range(len(mask_paths))
        }
        footprints_path = write_vector_file(
            directory / "f.gpkg", [make_map_box(*building) for building in BUILDING_BOXES]
        )

        damage_raster = assess_post_scenes(
            directory, scenes_by_file_name, cloud_mask=mask_paths, footprints=footprints_path
        ).raster

    for building_index, (left, top, right, bottom, _) in enumerate(BUILDING_BOXES):
        damage_class = max(
            (
                index + 1
                for index, building_indices in enumerate(masked_indices_by_acquisition)
                if building_index not in building_indices
            ),
            default=255,
        )
        assert (damage_raster[top:bottom, left:right] == damage_class).all()
