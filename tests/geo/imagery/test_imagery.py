"""Imagery in different CRSs, resolutions and formats yields the same buildings, or a descriptive error."""

import cv2
import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

import dmgbench
from dmgbench.core.errors import DmgbenchError
from dmgbench.data.stretch import Stretch
from dmgbench.geo.grid import LON_LAT, select_metric_crs, transform_points
from dmgbench.geo.imagery import pairs
from dmgbench.geo.imagery.layout import build_layout
from dmgbench.geo.sources.acquisitions import ImageryOptions
from dmgbench.geo.sources.inputs import find_imagery
from dmgbench.models.predictor import Predictor
from tests.geo.synthetic_scenes import (
    EXPECTED_BUILDINGS,
    ORIGIN_X,
    ORIGIN_Y,
    SCENE_SIZE_PX,
    SCENE_TRANSFORM,
    UTM_CRS,
    ColorModel,
    generate_scene_pair,
    run_scene_assessment,
    warp_geotiff,
    write_geotiff,
)

PRE_IMAGE, POST_IMAGE = generate_scene_pair()
NIR_BAND = np.full((SCENE_SIZE_PX, SCENE_SIZE_PX, 1), 90, np.uint8)


def load_scene_pair(pre_path, post_path):
    layout = build_layout(find_imagery(pre_path, [post_path], ImageryOptions()))
    return pairs.prepare_pair(
        layout.pre, layout.posts[0], layout.area, Predictor.from_model(ColorModel()).predict_with_reference_model
    )


def assert_expected_buildings(outputs):
    assert [damage for damage, _ in outputs.classes_and_areas] == [damage for damage, _ in EXPECTED_BUILDINGS]
    assert [area for _, area in outputs.classes_and_areas] == pytest.approx(
        [area for _, area in EXPECTED_BUILDINGS], rel=0.1
    )


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857", "EPSG:32614", "EPSG:2274"])  # EPSG:2274 uses feet.
def test_areas_are_metric_in_any_crs(tmp_path, crs):
    outputs = run_scene_assessment(
        tmp_path,
        *(
            warp_geotiff(write_geotiff(tmp_path / f"{index}.tif", image), crs=crs)
            for index, image in enumerate((PRE_IMAGE, POST_IMAGE))
        ),
    )

    assert_expected_buildings(outputs)
    assert outputs.result.grid.crs == ("EPSG:32614" if crs == "EPSG:32614" else UTM_CRS)


def test_minimum_building_area_is_metric_in_geographic_crs(tmp_path):
    # The building areas are 2.25 m2 and 16 m2, and the minimum area is 4 m2.
    images = generate_scene_pair([(20, 20, 23, 23, 4), (60, 60, 68, 68, 4)])
    scene_paths = (
        warp_geotiff(write_geotiff(tmp_path / f"{index}.tif", image), crs="EPSG:4326")
        for index, image in enumerate(images)
    )

    assert run_scene_assessment(tmp_path, *scene_paths).classes_and_areas == [
        ("destroyed", pytest.approx(16, rel=0.25))
    ]


@pytest.mark.parametrize("resolution_m", [0.1, 0.3, 0.7])
def test_result_is_independent_of_resolution(tmp_path, resolution_m):
    size_px = round(SCENE_SIZE_PX * 0.5 / resolution_m)
    post_path = write_geotiff(
        tmp_path / "p.tif",
        cv2.resize(POST_IMAGE, (size_px, size_px)),
        SCENE_TRANSFORM @ Affine.scale(SCENE_SIZE_PX / size_px),
    )

    assert run_scene_assessment(tmp_path, post=post_path).classes_and_areas == EXPECTED_BUILDINGS


@pytest.mark.parametrize(
    "transform", [Affine.rotation(25, (192, 192)), Affine(1, 0, 0, 0, -1, SCENE_SIZE_PX)], ids=["rotated", "south-up"]
)
def test_warp_matches_gdal(tmp_path, transform):
    post_path = warp_geotiff(
        write_geotiff(tmp_path / "post.tif", POST_IMAGE),
        transform=SCENE_TRANSFORM @ transform,
        width=SCENE_SIZE_PX,
        height=SCENE_SIZE_PX,
    )
    scene_pair = load_scene_pair(write_geotiff(tmp_path / "pre.tif", PRE_IMAGE), post_path)
    with rasterio.open(post_path) as dataset:
        vrt = WarpedVRT(
            dataset, transform=SCENE_TRANSFORM, width=SCENE_SIZE_PX, height=SCENE_SIZE_PX, resampling=Resampling.cubic
        )
        expected_pixels = vrt.read().transpose(1, 2, 0)[100:300, 100:300]

    assert np.abs(scene_pair.post.read((slice(100, 300), slice(100, 300))).astype(int) - expected_pixels).mean() < 1


@pytest.mark.parametrize(
    "image",
    [
        POST_IMAGE * np.uint16(257),
        POST_IMAGE * np.uint16(8),
        POST_IMAGE.astype(np.int16),
        POST_IMAGE / np.float32(255),
        POST_IMAGE.astype(float),
    ],
    ids=["16-bit", "11-bit", "signed", "float32", "float64"],
)
def test_result_is_independent_of_bit_depth(tmp_path, image):
    assert run_scene_assessment(tmp_path, post=image).classes_and_areas == EXPECTED_BUILDINGS


def test_stretch_is_fitted_per_scene_not_per_window(tmp_path):
    raw_pixels = POST_IMAGE * np.uint16(7) + 101
    raw_pixels[:, 192:] += 900
    raw_pixels[10, 10] = raw_pixels[10, 300] = 800
    scene_pair = load_scene_pair(
        write_geotiff(tmp_path / "pre.tif", PRE_IMAGE), write_geotiff(tmp_path / "post.tif", raw_pixels)
    )

    dark_window, bright_window = (scene_pair.post.read((slice(0, 100), slice(left, left + 100))) for left in (0, 284))

    assert dark_window[10, 10].tolist() == bright_window[10, 16].tolist()
    assert bright_window.mean() > dark_window.mean() + 100


@pytest.mark.parametrize(
    "bright_value", [np.linspace(1300, 2000, 384)[:, None, None], 65535], ids=["cloud", "white fill"]
)
def test_bright_regions_do_not_affect_stretch(tmp_path, bright_value):
    clear_image = (POST_IMAGE * 2.3 + 101).astype(np.uint16)
    covered_image = clear_image.copy()
    covered_image[:, :100] = bright_value
    scene_pairs = [
        load_scene_pair(write_geotiff(tmp_path / "pre.tif", PRE_IMAGE), write_geotiff(tmp_path / f"{index}.tif", image))
        for index, image in enumerate((clear_image, covered_image))
    ]

    expected_mean, actual_mean = (
        scene_pair.post.read((slice(0, 384), slice(200, 384))).mean() for scene_pair in scene_pairs
    )

    assert actual_mean == pytest.approx(expected_mean, rel=0.1)


def test_undeclared_fill_value_is_nodata(tmp_path):
    post_image = POST_IMAGE.astype(np.int16)
    post_image[:, :100] = -9999

    assert run_scene_assessment(tmp_path, post=post_image).classes_and_areas == [
        *EXPECTED_BUILDINGS[:3],
        ("not-assessed", 100),
    ]


def test_reflectance_stretch_clips_outlier():
    samples = np.repeat(np.r_[np.linspace(0, 0.3, 1001), 1.4][:, None], 3, 1).astype(np.float32)

    # The 1st and 99th percentiles, 0.003 and 0.297, map to 10 and 220.
    assert Stretch.fit(samples).apply(np.float32([[[0.003, 0.297, 1.4]]])).tolist() == [[[10, 220, 255]]]


def test_band_order_is_read_from_color_tags(tmp_path):
    image = np.dstack([POST_IMAGE[..., ::-1], NIR_BAND])
    post_path = write_geotiff(tmp_path / "p.tif", image, tags="blue green red undefined", photometric="minisblack")

    assert run_scene_assessment(tmp_path, post=post_path).classes_and_areas == EXPECTED_BUILDINGS


def test_band_descriptions_override_default_color_tags(tmp_path):
    post_path = write_geotiff(tmp_path / "p.tif", POST_IMAGE[..., ::-1])
    with rasterio.open(post_path, "r+") as dataset:
        dataset.descriptions = "Blue", "Green", "Red"

    assert run_scene_assessment(tmp_path, post=post_path).classes_and_areas == EXPECTED_BUILDINGS


def test_eight_untagged_bands_require_bands_option(tmp_path):
    image = np.dstack(
        [NIR_BAND, POST_IMAGE[..., 2], POST_IMAGE[..., 1], NIR_BAND, POST_IMAGE[..., 0], NIR_BAND, NIR_BAND, NIR_BAND]
    )
    post_path = write_geotiff(tmp_path / "p.tif", image, photometric="minisblack")

    with pytest.raises(DmgbenchError, match=r"p\.tif has 8 bands.*ambiguous.*--bands"):
        run_scene_assessment(tmp_path, post=post_path)
    assert run_scene_assessment(tmp_path, post=post_path, bands="/5,3,2").classes_and_areas == EXPECTED_BUILDINGS


def assert_last_building_is_nodata(outputs):
    assert [damage for damage, _ in outputs.classes_and_areas] == [
        "major-damage",
        "minor-damage",
        "no-damage",
        "not-assessed",
    ]
    assert outputs.result.totals.not_assessed == {"no-data": 1}
    assert (outputs.raster[150:170, 320:360] == 255).all()


def make_mask_without_last_building():
    valid_mask = np.full((SCENE_SIZE_PX, SCENE_SIZE_PX), 255, np.uint8)
    valid_mask[140:180, 310:370] = 0
    return valid_mask


def test_arcgis_untagged_bands_with_alpha_are_masked(tmp_path):
    image, tags = np.dstack([POST_IMAGE, make_mask_without_last_building()]), "undefined undefined undefined alpha"

    assert_last_building_is_nodata(
        run_scene_assessment(
            tmp_path, post=write_geotiff(tmp_path / "p.tif", image, tags=tags, photometric="minisblack")
        )
    )


def test_maxar_jpeg_geotiff_with_overviews_is_masked(tmp_path):
    jpeg_options = {"compress": "jpeg", "photometric": "ycbcr", "tiled": True, "jpeg_quality": 95}
    post_path = write_geotiff(tmp_path / "p.tif", POST_IMAGE, mask=make_mask_without_last_building(), **jpeg_options)
    with rasterio.open(post_path, "r+") as dataset:
        dataset.build_overviews([2, 4])

    assert_last_building_is_nodata(run_scene_assessment(tmp_path, post=post_path))


@pytest.mark.parametrize(
    ("dtype", "fill_value", "nodata"),
    [("uint8", 0, None), ("uint8", 255, 255), ("uint16", 0, None), ("int16", -9999, -9999), ("float32", np.nan, None)],
)
def test_building_under_nodata_is_not_assessed(tmp_path, dtype, fill_value, nodata):
    image = POST_IMAGE.astype(dtype)
    image[make_mask_without_last_building() == 0] = fill_value

    outputs = run_scene_assessment(tmp_path, post=write_geotiff(tmp_path / "p.tif", image, nodata=nodata))

    assert_last_building_is_nodata(outputs)
    assert outputs.result.coverage.hidden_km2 == {"no-data": pytest.approx(20 * 30 / 1e6)}


@pytest.mark.parametrize("driver", ["COG", "VRT"])
def test_cog_and_vrt_are_supported(tmp_path, driver):
    rasterio.shutil.copy(write_geotiff(tmp_path / "source.tif", POST_IMAGE), tmp_path / f"p.{driver}", driver)

    assert run_scene_assessment(tmp_path, post=tmp_path / f"p.{driver}").classes_and_areas == EXPECTED_BUILDINGS


def test_directory_with_collars_and_unrelated_files_is_read(tmp_path):
    strips_directory = tmp_path / "strips"
    west_strip = POST_IMAGE[:, :350].copy()
    west_strip[:, 260:] = 0
    write_geotiff(strips_directory / "a.TIF", west_strip)
    write_geotiff(
        strips_directory / "deep" / "b.tiff", POST_IMAGE[:, 250:], SCENE_TRANSFORM @ Affine.translation(250, 0)
    )
    for unrelated_name in ("._a.TIF", "a.TIF.aux.txt", "README"):
        (strips_directory / unrelated_name).write_text("not imagery")

    outputs = run_scene_assessment(tmp_path, post=strips_directory)

    assert (outputs.classes_and_areas, len(outputs.result.post_scenes)) == (EXPECTED_BUILDINGS, 2)
    # Neither strip fully covers the building in columns 234 to 264. It is classified from a single strip,
    # so 4 x 30 px are nodata.
    assert outputs.result.coverage.hidden_km2 == {"no-data": pytest.approx(30e-6)}


def test_wide_striped_geotiff_is_read(tmp_path):
    post_path = write_geotiff(tmp_path / "p.tif", np.pad(POST_IMAGE, ((0, 0), (0, 4000), (0, 0))), compress="lzw")

    assert run_scene_assessment(tmp_path, post=post_path).classes_and_areas == EXPECTED_BUILDINGS


def test_only_scene_overlap_is_processed(tmp_path):
    outputs = run_scene_assessment(
        tmp_path,
        post=write_geotiff(tmp_path / "p.tif", POST_IMAGE[100:, 200:], SCENE_TRANSFORM @ Affine.translation(200, 100)),
    )

    assert outputs.classes_and_areas == EXPECTED_BUILDINGS[:2]
    assert outputs.result.grid.bounds == (ORIGIN_X + 100, ORIGIN_Y - 192, ORIGIN_X + 192, ORIGIN_Y - 50)


def test_bbox_restricts_processed_area(tmp_path):
    corner_coordinates = transform_points(
        np.array([[ORIGIN_X + 5, ORIGIN_Y - 25], [ORIGIN_X + 30, ORIGIN_Y - 5]]), UTM_CRS, LON_LAT
    )

    assert run_scene_assessment(tmp_path, bbox=",".join(map(str, corner_coordinates.ravel()))).classes_and_areas == [
        ("no-damage", 100)
    ]


def test_offset_is_measured_and_corrected(tmp_path):
    outputs = run_scene_assessment(
        tmp_path, post=write_geotiff(tmp_path / "p.tif", POST_IMAGE, Affine.translation(7, -3) @ SCENE_TRANSFORM)
    )

    offset = outputs.result.offset
    assert (offset.east_m, offset.north_m, offset.corrected) == (7, -3, True)
    assert outputs.classes_and_areas == EXPECTED_BUILDINGS


@pytest.mark.parametrize(
    ("lon", "lat", "crs"),
    [(-94.5, 37, "EPSG:32615"), (119.8, -0.9, "EPSG:32750"), (180, 10, "EPSG:32601"), (0, 88, "EPSG:32661")],
)
def test_metric_crs_is_local_utm_zone_or_polar(lon, lat, crs):
    assert select_metric_crs(LON_LAT, lon, lat) == crs


def test_scene_across_antimeridian_is_assessed(tmp_path):
    (x, y), crs = transform_points(np.array([[179.9992, -16.8]]), LON_LAT, "EPSG:32760")[0], "EPSG:32760"
    transform = Affine(0.5, 0, round(x), 0, -0.5, round(y))

    outputs = run_scene_assessment(
        tmp_path,
        write_geotiff(tmp_path / "a.tif", PRE_IMAGE, transform, crs),
        write_geotiff(tmp_path / "b.tif", POST_IMAGE, transform, crs),
    )

    assert (outputs.classes_and_areas, outputs.result.grid.crs) == (EXPECTED_BUILDINGS, crs)


def write_mixed_dtype_files(directory):
    write_geotiff(directory / "a.tif", POST_IMAGE[:192])
    write_geotiff(directory / "b.tif", POST_IMAGE[192:] * np.uint16(8), SCENE_TRANSFORM @ Affine.translation(0, 192))


def write_truncated_geotiff(path):
    write_geotiff(path, POST_IMAGE)
    path.write_bytes(path.read_bytes()[:200_000])


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize(
    ("write_input", "expected_message"),
    [
        (
            lambda path: write_geotiff(path, POST_IMAGE, SCENE_TRANSFORM @ Affine.scale(20)),
            r"pixels of 10\.0 m, too coarse",
        ),
        (
            lambda path: write_geotiff(path, POST_IMAGE, Affine.translation(9000, 0) @ SCENE_TRANSFORM),
            r"do not overlap.*longitude -94\.57",
        ),
        (lambda path: write_geotiff(path, POST_IMAGE, crs="EPSG:32745"), "do not overlap"),
        (lambda path: write_geotiff(path, POST_IMAGE, crs=None), "no CRS"),
        (lambda path: write_geotiff(path, POST_IMAGE, crs=LON_LAT), "out of range for its CRS"),
        (lambda path: write_geotiff(path, NIR_BAND), "1 band"),
        (lambda path: write_geotiff(path, POST_IMAGE * np.uint16(0)), "only no-data"),
        (lambda path: path.write_text("<html>403</html>"), "Cannot read"),
        (write_truncated_geotiff, "Cannot read"),
        (lambda path: path.mkdir(), "contains no imagery"),
        (lambda path: None, "does not exist"),
        (write_mixed_dtype_files, "differ in data type"),
    ],
)
def test_invalid_imagery_error_names_file(tmp_path, write_input, expected_message):
    write_input(tmp_path / "malformed.tif")

    with pytest.raises(DmgbenchError, match=expected_message) as error:
        run_scene_assessment(tmp_path, post=tmp_path / "malformed.tif")
    assert "malformed.tif" in str(error.value)


@pytest.mark.parametrize(
    ("scene_options", "expected_message"),
    [
        ({"bands": "1,2"}, "Cannot read --bands"),
        ({"bands": "r,g,b"}, "Cannot read --bands"),
        ({"bands": "1,2,9"}, "has bands 1 to 3"),
        ({"bbox": "1,2,3"}, "Invalid --bbox"),
        ({"bbox": "360000,4099000,361000,4100000"}, "in degrees"),
        ({"bbox": "10,10,11,11"}, "the scenes overlap on longitude -94"),
    ],
)
def test_invalid_bands_and_bbox_options_are_rejected(tmp_path, scene_options, expected_message):
    with pytest.raises(DmgbenchError, match=expected_message):
        run_scene_assessment(tmp_path, **scene_options)


def test_swapped_file_names_are_rejected(tmp_path):
    with pytest.raises(DmgbenchError, match="swapped"):
        dmgbench.assess_scene("fast", tmp_path / "after.tif", tmp_path / "before.tif", tmp_path / "out")
