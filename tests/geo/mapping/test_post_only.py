"""Classification of footprints without a pre image."""

import json

import cv2
import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine

from dmgbench import load_model
from dmgbench.core.buildings import BuildingStatistics
from dmgbench.core.damage_classes import Damage
from dmgbench.core.errors import DmgbenchError
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.geo.vectors.scanlines import compute_footprint_pixels
from dmgbench.models.catalog import MODELS
from dmgbench.workflows.scene.assess import assess_scene
from tests.geo.synthetic_scenes import (
    BUILDING_BOXES,
    EXPECTED_BUILDINGS,
    SCENE_TRANSFORM,
    ColorModel,
    SceneOutputs,
    generate_scene_pair,
    make_map_box,
    run_scene_assessment,
    to_map_geometry,
    write_geotiff,
    write_vector_file,
)

PRE_IMAGE, POST_IMAGE = generate_scene_pair()
SYNTHETIC_PAIR = generate_pair(0, 512)
BUILDING_POLYGONS = np.array([shapely.Polygon(building.polygon) for building in SYNTHETIC_PAIR.buildings])


class PostOnlyColorModel(ColorModel):
    post_only = True


@pytest.fixture
def footprints_path(tmp_path):
    return write_vector_file(tmp_path / "f.gpkg", [make_map_box(*building) for building in BUILDING_BOXES])


@pytest.fixture(scope="module")
def fast_model():
    return load_model("fast", device="cpu")


def assess_dated_post(model, post_path, output_directory, **scene_options):
    return assess_scene(
        model,
        None,
        post_path,
        output_directory,
        **{"post_date": "2023-02-07", "event_date": "2023-02-06"} | scene_options,
    )


def assess_post_only(
    directory,
    model,
    image=SYNTHETIC_PAIR.post,
    transform=SCENE_TRANSFORM,
):
    post_path = write_geotiff(directory / "post.tif", image, transform)
    footprints_path = write_vector_file(directory / "f.gpkg", to_map_geometry(BUILDING_POLYGONS))
    return SceneOutputs(
        directory / "out", assess_dated_post(model, post_path, directory / "out", footprints=footprints_path)
    )


def test_post_only_cli_matches_network_with_black_pre_image(tmp_path, run_cli, fast_model):
    footprints_path, output_directory = (
        write_vector_file(tmp_path / "f.gpkg", to_map_geometry(BUILDING_POLYGONS)),
        tmp_path / "out",
    )
    [prediction] = fast_model.predict_raw(np.zeros_like(SYNTHETIC_PAIR.post)[None], SYNTHETIC_PAIR.post[None])
    expected_labels = [
        Damage(damage_class).label
        for damage_class in BuildingStatistics.from_prediction(
            compute_footprint_pixels(BUILDING_POLYGONS, (512, 512)), prediction
        ).damage
    ]

    cli_result = run_cli(
        "infer",
        "--post",
        write_geotiff(tmp_path / "post_2023-02-07.tif", SYNTHETIC_PAIR.post),
        "--event-date",
        "2023-02-06",
        "--footprints",
        footprints_path,
        "-o",
        output_directory,
    )

    layer, scene_record = (
        SceneOutputs(output_directory, None).read_layer(),
        json.loads((output_directory / "scene.json").read_text()),
    )
    assert len(set(expected_labels)) > 1
    assert (
        np.mean(np.array(layer["damage"]) == expected_labels) >= 0.95
    )  # co-registration may shift the image by a pixel
    assert (scene_record["pre"], scene_record["without_footprint"], scene_record["post_only"]) == (
        None,
        None,
        len(BUILDING_POLYGONS),
    )
    assert all(layer["post_only"])
    assert "No pre image" in cli_result.stdout.splitlines()[1] and "No pre image" in (
        output_directory / "report.html"
    ).read_text("utf-8")


def test_post_image_is_coregistered_to_footprints(tmp_path, fast_model):
    padded_image, transform = (
        np.pad(SYNTHETIC_PAIR.post, ((64, 64), (64, 64), (0, 0))),
        SCENE_TRANSFORM @ Affine.translation(-64, -64),
    )
    aligned_outputs = assess_post_only(tmp_path / "a", fast_model, padded_image, transform)

    shifted_outputs = assess_post_only(
        tmp_path / "b", fast_model, padded_image, Affine.translation(16, -16) @ transform
    )

    offset = shifted_outputs.result.offset
    assert (offset.east_m, offset.north_m) == pytest.approx((16, -16), abs=1)
    assert np.mean(np.array(shifted_outputs.read_layer()["damage"]) == aligned_outputs.read_layer()["damage"]) >= 0.95
    assert shapely.equals_exact(shifted_outputs.read_layer()["geometry"], to_map_geometry(BUILDING_POLYGONS)).all()


@pytest.mark.parametrize(
    ("image", "expected_message"),
    [
        (SYNTHETIC_PAIR.post[..., [1, 1, 1]], "is grey"),
        (cv2.resize(cv2.resize(SYNTHETIC_PAIR.post, (64, 64), interpolation=cv2.INTER_AREA), (512, 512)), "too coarse"),
        (generate_pair(5, 512).pre, "do not match the footprints"),
    ],
    ids=["grayscale", "coarse", "different location"],
)
def test_invalid_post_image_is_rejected(tmp_path, fast_model, image, expected_message):
    with pytest.raises(DmgbenchError, match=rf"post\.tif.*{expected_message}.*--force"):
        assess_post_only(tmp_path, fast_model, image)


def test_pre_image_passed_as_post_is_rejected(tmp_path, footprints_path):
    with pytest.raises(DmgbenchError, match=r"town_pre\.tif indicates a pre-disaster"):
        assess_dated_post(
            PostOnlyColorModel(),
            write_geotiff(tmp_path / "town_pre.tif", PRE_IMAGE),
            tmp_path / "o",
            footprints=footprints_path,
        )


@pytest.mark.parametrize(
    ("date_options", "expected_message"),
    [
        ({"post_date": None}, r"Specify the acquisition date of .*town\.tif \(--post-date\)\.$"),
        ({"event_date": None}, r"Specify the date of the event \(--event-date\)"),
        ({"post_date": "2023-02-05"}, r"town\.tif is from 2023-02-05, before the event on 2023-02-06"),
    ],
)
def test_post_only_requires_post_date_after_event_date(tmp_path, footprints_path, date_options, expected_message):
    post_path = write_geotiff(tmp_path / "town.tif", PRE_IMAGE)
    with rasterio.open(post_path, "r+") as dataset:
        dataset.update_tags(TIFFTAG_DATETIME="2024:01:01 00:00:00")  # the export date

    with pytest.raises(DmgbenchError, match=expected_message):
        assess_dated_post(PostOnlyColorModel(), post_path, tmp_path / "out", footprints=footprints_path, **date_options)


def test_clouded_building_is_assessed_only_with_earlier_acquisition(tmp_path, footprints_path):
    clouded_post = POST_IMAGE.copy()
    clouded_post[100:220, 280:] = 245
    acquisition_paths = [
        write_geotiff(tmp_path / "2023-02-07.tif", POST_IMAGE),
        write_geotiff(tmp_path / "2023-02-08.tif", clouded_post),
    ]

    single_result, combined_result = (
        assess_dated_post(
            PostOnlyColorModel(),
            post_paths,
            tmp_path / str(len(post_paths)),
            footprints=footprints_path,
            post_date=None,
        )
        for post_paths in (acquisition_paths[1:], acquisition_paths)
    )

    assert single_result.totals.not_assessed == {"cloud": 1}
    assert (
        SceneOutputs(tmp_path / "2", combined_result).classes_and_areas,
        [record.post_only for record in combined_result.passes],
    ) == (EXPECTED_BUILDINGS, [3, 1])


def test_post_only_requires_footprints_and_supporting_model(tmp_path, footprints_path):
    post_path, output_directory = write_geotiff(tmp_path / "post.tif", POST_IMAGE), tmp_path / "out"

    with pytest.raises(DmgbenchError, match="Add --footprints"):
        assess_dated_post(PostOnlyColorModel(), post_path, output_directory)
    with pytest.raises(DmgbenchError, match=r"colours does not support classification .* --model fast"):
        assess_dated_post(ColorModel(), post_path, output_directory, footprints=footprints_path)
    assert not output_directory.exists()


def test_custom_weights_disable_post_only(fast_model):
    assert fast_model.post_only and not load_model("fast", weights=MODELS["fast"].weights, device="cpu").post_only


def make_pre_image_with_east_fill(fill_value):
    pre_image = PRE_IMAGE.copy()
    pre_image[:, 280:] = fill_value
    return pre_image


@pytest.mark.parametrize(
    "pre_image",
    [make_pre_image_with_east_fill(250), make_pre_image_with_east_fill(0), PRE_IMAGE[:, :280]],
    ids=["cloud", "black", "cropped"],
)
def test_post_only_applies_only_where_pre_is_occluded(tmp_path, footprints_path, pre_image):
    outputs = run_scene_assessment(tmp_path / "a", pre_image, model=PostOnlyColorModel(), footprints=footprints_path)

    assert (outputs.classes_and_areas, outputs.read_layer()["post_only"]) == (
        EXPECTED_BUILDINGS,
        [False, False, False, True],
    )
    assert "No pre image shows 1 of the buildings" in (outputs.directory / "report.html").read_text("utf-8")
    assert (
        run_scene_assessment(tmp_path / "b", pre_image, footprints=footprints_path).read_layer()["damage"][3]
        == "not-assessed"
    )


def test_post_only_does_not_apply_where_post_is_occluded(tmp_path, footprints_path):
    darkened_post = POST_IMAGE.copy()
    darkened_post[100:220, 280:] //= 8
    model = PostOnlyColorModel()

    outputs = run_scene_assessment(tmp_path, post=darkened_post, model=model, footprints=footprints_path)

    assert (outputs.read_layer()["damage"][3], outputs.result.post_only, len(model.input_shapes)) == (
        "not-assessed",
        0,
        9,
    )


def test_coarse_pre_scene_falls_back_to_post_only(tmp_path, footprints_path):
    pre_path = write_geotiff(
        tmp_path / "pre.tif",
        cv2.resize(PRE_IMAGE, (64, 64), interpolation=cv2.INTER_AREA),
        SCENE_TRANSFORM @ Affine.scale(6),
    )

    outputs = run_scene_assessment(tmp_path, pre_path, model=PostOnlyColorModel(), footprints=footprints_path)

    assert (outputs.classes_and_areas, outputs.result.pre, outputs.result.post_only) == (EXPECTED_BUILDINGS, None, 4)
    assert "pre.tif has pixels of 3.0 m" in outputs.result.warnings[0]
    with pytest.raises(DmgbenchError, match="too coarse"):
        run_scene_assessment(tmp_path, pre_path, model=PostOnlyColorModel(), out=tmp_path / "none")


def test_coarse_pre_scene_with_later_date_is_rejected_as_swap(tmp_path, footprints_path):
    pre_path = write_geotiff(
        tmp_path / "a.tif",
        cv2.resize(PRE_IMAGE, (64, 64), interpolation=cv2.INTER_AREA),
        SCENE_TRANSFORM @ Affine.scale(6),
    )

    with pytest.raises(DmgbenchError, match="swapped"):
        run_scene_assessment(
            tmp_path,
            pre_path,
            model=PostOnlyColorModel(),
            footprints=footprints_path,
            pre_date="2024-03-02",
            post_date="2023-11-20",
        )


@pytest.mark.parametrize("smoke_color", [(150, 145, 140), (160, 130, 100)], ids=["gray", "brown"])
def test_smoke_is_not_assessed(tmp_path, fast_model, smoke_color):
    totals = assess_post_only(
        tmp_path, fast_model, (0.15 * SYNTHETIC_PAIR.post + 0.85 * np.array(smoke_color)).astype(np.uint8)
    ).result.totals

    assert totals.not_assessed["low-contrast"] > 0.9 * len(BUILDING_POLYGONS)


def test_16_bit_post_scene_is_stretched_without_pre_scene(tmp_path, footprints_path):
    post_path = write_geotiff(tmp_path / "post.tif", POST_IMAGE * np.uint16(8))

    result = assess_dated_post(PostOnlyColorModel(), post_path, tmp_path / "out", footprints=footprints_path)

    assert SceneOutputs(tmp_path / "out", result).classes_and_areas == EXPECTED_BUILDINGS


def test_correction_preserves_post_only_flag(tmp_path, footprints_path, run_cli):
    output_directory = tmp_path / "out"
    result = assess_dated_post(
        PostOnlyColorModel(),
        write_geotiff(tmp_path / "post.tif", POST_IMAGE),
        output_directory,
        footprints=footprints_path,
    )
    (tmp_path / "labels.csv").write_text(f"building_id,damage,run\n1,destroyed,{result.job}\n")

    cli_result = run_cli("correct", output_directory, "--labels", tmp_path / "labels.csv")

    assert "No pre image" in cli_result.output and "No pre image" in (output_directory / "report.html").read_text(
        "utf-8"
    )
    assert SceneOutputs(output_directory, None).read_layer()["post_only"] == [True] * 4
