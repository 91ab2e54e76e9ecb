"""Resolution of directories, dates, cloud masks and georeferencing in supplier products."""

import os
from datetime import date

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.codecs import encode_png
from dmgbench.data.dates import find_date_in_names
from dmgbench.data.images import read_image
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.geo.grid import LON_LAT, transform_points
from dmgbench.geo.imagery.layout import build_layout
from dmgbench.geo.sources.acquisitions import ImageryOptions
from dmgbench.geo.sources.inputs import find_imagery
from tests.geo.synthetic_scenes import (
    EXPECTED_BUILDINGS,
    SCENE_SIZE_PX,
    SCENE_TRANSFORM,
    UTM_CRS,
    generate_scene_pair,
    make_map_box,
    run_scene_assessment,
    write_geotiff,
    write_vector_file,
)

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
PRE_IMAGE, POST_IMAGE = generate_scene_pair()
EXPECTED_CLASSES = [damage for damage, _ in EXPECTED_BUILDINGS]
LAST_BUILDING_AREA = np.s_[140:180, 310:370]


def find_post_acquisitions(*locations, **imagery_options):
    return find_imagery(None, locations, ImageryOptions(**imagery_options)).posts


def get_file_names(acquisitions):
    return [[file.location.name for file in acquisition.files] for acquisition in acquisitions]


def make_mask(background_value, last_building_value):
    mask_values = np.full((SCENE_SIZE_PX, SCENE_SIZE_PX, 1), background_value, np.uint8)
    mask_values[LAST_BUILDING_AREA] = last_building_value
    return mask_values


def add_tags(path, **tags):
    with rasterio.open(path, "r+") as dataset:
        dataset.update_tags(**tags)
    return path


@pytest.mark.parametrize("visual_name", ["A-visual.tif", "A.tif"])
def test_product_directory_yields_color_files_and_cloud_masks(tmp_path, visual_name):
    directory = tmp_path / "delivery"
    write_geotiff(directory / visual_name, POST_IMAGE)
    write_geotiff(directory / "A-pan.tif", POST_IMAGE[..., :1] * np.uint16(8))
    write_geotiff(directory / "A-ms.tif", np.dstack([POST_IMAGE] * 2) * np.uint16(8))
    write_geotiff(directory / "A-browse.tif", POST_IMAGE[::8, ::8], SCENE_TRANSFORM @ Affine.scale(8))
    write_geotiff(directory / "A-clouds.tif", make_mask(1, 2))

    result = run_scene_assessment(tmp_path, post=directory).result

    assert (result.post.files, result.totals.building_count, result.totals.not_assessed) == (1, 4, {"cloud": 1})
    assert result.chosen[0].endswith("A-browse.tif, A-ms.tif, A-pan.tif")


def test_directory_is_split_into_acquisitions_latest_first(tmp_path):
    for iso_date in ("2023-02-07", "2023-02-11"):
        for left in (0, 180):
            write_geotiff(
                tmp_path / iso_date / f"{iso_date[-2:]}-{left}.tif",
                POST_IMAGE[:, left : left + 204],
                SCENE_TRANSFORM @ Affine.translation(left, 0),
            )

    assert get_file_names(find_post_acquisitions(tmp_path)) == [["11-0.tif", "11-180.tif"], ["07-0.tif", "07-180.tif"]]


def test_adjacent_files_form_one_scene_regardless_of_date(tmp_path):
    write_geotiff(tmp_path / "20230207.tif", POST_IMAGE[:, :200])
    write_geotiff(tmp_path / "20230211.tif", POST_IMAGE[:, 200:], SCENE_TRANSFORM @ Affine.translation(200, 0))

    assert get_file_names(find_post_acquisitions(tmp_path)) == [["20230207.tif", "20230211.tif"]]


def test_undated_scenes_are_sorted_in_reverse_argument_or_name_order(tmp_path):
    post_paths = [write_geotiff(tmp_path / name, POST_IMAGE) for name in ("a.tif", "b.tif")]

    assert (
        get_file_names(find_post_acquisitions(*post_paths))
        == get_file_names(find_post_acquisitions(tmp_path))
        == [["b.tif"], ["a.tif"]]
    )


@pytest.mark.parametrize("tags", [{}, {"TIFFTAG_DATETIME": "2024:01:01 10:00:00"}], ids=["undated", "export date"])
def test_undated_scene_never_outranks_overlapping_dated_scene(tmp_path, tags):
    dated_path = write_geotiff(tmp_path / "b_2023-02-08.tif", POST_IMAGE)
    undated_path = add_tags(write_geotiff(tmp_path / "c.tif", POST_IMAGE), **tags)

    for locations in ((dated_path, undated_path), (tmp_path,)):
        with pytest.raises(DmgbenchError, match=r"c\.tif\)? has no acquisition date.*--post-date"):
            find_post_acquisitions(*locations)
    post_acquisitions = find_post_acquisitions(dated_path, undated_path, post_date="2023-02-07")
    assert [str(post.date) for post in post_acquisitions] == ["2023-02-08", "2023-02-07"]


def test_undated_scene_is_accepted_where_it_cannot_outrank_dated_scene(tmp_path):
    dated_path, undated_path = (
        write_geotiff(tmp_path / "2023-02-08.tif", POST_IMAGE),
        write_geotiff(tmp_path / "a.tif", POST_IMAGE),
    )
    adjacent_path = write_geotiff(
        tmp_path / "b.tif", POST_IMAGE, SCENE_TRANSFORM @ Affine.translation(POST_IMAGE.shape[1], 0)
    )

    assert get_file_names(find_post_acquisitions(undated_path, dated_path, adjacent_path)) == [
        ["b.tif"],
        [dated_path.name],
        ["a.tif"],
    ]


def test_vrt_sources_are_not_separate_acquisitions(tmp_path):
    rasterio.shutil.copy(write_geotiff(tmp_path / "a.tif", POST_IMAGE), tmp_path / "all.vrt", "VRT")

    assert get_file_names(find_post_acquisitions(tmp_path)) == [["all.vrt"]]


@given(st.dates(date(1990, 1, 1), date(2068, 1, 1)), st.sampled_from(["%Y-%m-%d", "a_%Y%m%d_1.tif", "%Y%m%dT0830"]))
def test_date_is_parsed_from_file_name(expected_date, name_format):
    assert find_date_in_names(["tile.tif", expected_date.strftime(name_format)]).time.date() == expected_date


@pytest.mark.parametrize("name", ["10300100D9F8D200.tif", "031120230206", "1040020230206A00", "tile_20231345"])
def test_ids_are_not_dates(name):
    assert find_date_in_names([name]) is None


def test_date_precedence_is_option_tag_path_save_time(tmp_path):
    undated_path, dated_path = (
        add_tags(write_geotiff(tmp_path / name, POST_IMAGE), TIFFTAG_DATETIME="2024:01:01 10:00:00")
        for name in ("a.tif", "23FEB07083015-S2AS.tif")
    )
    acquisition_lists = [
        find_post_acquisitions(undated_path),
        find_post_acquisitions(dated_path),
        find_post_acquisitions(add_tags(dated_path, ACQUISITION_DATE="2023-02-08")),
    ]
    acquisition_lists.append(find_post_acquisitions(dated_path, post_date="2023-02-09"))

    assert [f"{post.date} {post.date.by}" for (post,) in acquisition_lists] == [
        "2024-01-01 saved",
        "2023-02-07 path",
        "2023-02-08 tag",
        "2023-02-09 option",
    ]


def test_path_date_shared_by_pre_and_post_is_ignored(tmp_path):
    pre_path, post_path = (
        write_geotiff(tmp_path / "quake-2023-02-06" / name, POST_IMAGE) for name in ("a.tif", "b.tif")
    )
    imagery = find_imagery(pre_path, [post_path], ImageryOptions())

    assert (imagery.pre.date, imagery.posts[0].date) == (None, None)


@pytest.mark.parametrize(("clear_code", "cloud_code"), [(0, 255), (1, 2), (0, 2)])
def test_cloud_mask_supports_both_encodings_and_other_resolutions(tmp_path, clear_code, cloud_code):
    mask_path = write_geotiff(
        tmp_path / "m.tif", make_mask(clear_code, cloud_code)[::4, ::4], SCENE_TRANSFORM @ Affine.scale(4)
    )

    totals = run_scene_assessment(tmp_path, cloud_mask=mask_path).result.totals

    assert (totals.building_count, totals.not_assessed) == (4, {"cloud": 1})


def test_polygon_cloud_mask_is_applied(tmp_path):
    mask_path = write_vector_file(tmp_path / "clouds.gpkg", [make_map_box(310, 140, 370, 180)])

    assert run_scene_assessment(tmp_path, cloud_mask=mask_path).classes_and_areas == [
        *EXPECTED_BUILDINGS[1:],
        ("not-assessed", 200),
    ]


def test_disjoint_cloud_mask_is_rejected(tmp_path):
    with pytest.raises(DmgbenchError, match=r"m\.tif does not overlap"):
        run_scene_assessment(
            tmp_path,
            cloud_mask=write_geotiff(
                tmp_path / "m.tif", make_mask(0, 1), Affine.translation(9000, 0) @ SCENE_TRANSFORM
            ),
        )


def test_cloud_mask_applies_to_images_without_georeference(tmp_path, run_cli):
    pair, cloud_mask = generate_pair(0, 256), np.zeros((256, 256), np.uint8)
    cloud_mask[:, 128:] = 255
    for name, image in (("a", pair.pre), ("b", pair.post), ("m", cloud_mask), ("small", cloud_mask[:99])):
        (tmp_path / f"{name}.png").write_bytes(encode_png(image))

    def run_infer(*imagery_options):
        return run_cli("infer", tmp_path / "a.png", tmp_path / "b.png", "-o", tmp_path / "out", *imagery_options)

    def find_classified_halves():
        return [half.any() for half in np.hsplit(read_image(tmp_path / "out/a_damage.png"), 2)]

    assert (run_infer().exit_code, find_classified_halves()) == (0, [True, True])
    assert (run_infer("--cloud-mask", tmp_path / "m.png").exit_code, find_classified_halves()) == (0, [True, False])
    assert "small.png is 256 x 99 px" in run_infer("--cloud-mask", tmp_path / "small.png").stderr


def test_new_cloud_mask_changes_run_identity(tmp_path):
    run_scene_assessment(tmp_path)

    with pytest.raises(DmgbenchError, match="differs in the post scene"):
        run_scene_assessment(tmp_path, cloud_mask=write_geotiff(tmp_path / "m.tif", make_mask(0, 1)))


def test_cloud_masks_are_assigned_in_argument_order(tmp_path):
    post_paths = [write_geotiff(tmp_path / f"{name}.tif", POST_IMAGE) for name in "ab"]
    mask_paths = [write_geotiff(tmp_path / f"{name}-m.tif", make_mask(0, 1)) for name in "ab"]

    assert [
        post.cloud_masks[0].location for post in find_post_acquisitions(*post_paths, cloud_masks=mask_paths)
    ] == mask_paths[::-1]
    with pytest.raises(DmgbenchError, match="one --cloud-mask for each"):
        find_post_acquisitions(*post_paths, cloud_masks=mask_paths[:1])


def test_viewer_sidecar_files_do_not_invalidate_run(tmp_path):
    run_scene_assessment(tmp_path)
    with rasterio.open(tmp_path / "post.tif") as dataset:
        dataset.stats()
    write_geotiff(tmp_path / "post.tif.ovr", POST_IMAGE[::2, ::2])

    result = run_scene_assessment(tmp_path).result

    assert (tmp_path / "post.tif.aux.xml").exists()
    assert result.windows_resumed == result.windows


@pytest.mark.parametrize("background_value", [0, 90])
def test_nir_band_tagged_as_alpha_is_ignored_with_explicit_bands(tmp_path, background_value):
    post_path = write_geotiff(
        tmp_path / "p.tif", np.dstack([POST_IMAGE, make_mask(background_value, 0)]), tags="red green blue alpha"
    )

    assert run_scene_assessment(tmp_path, post=post_path, bands="1,2,3").classes_and_areas == EXPECTED_BUILDINGS


def test_binary_alpha_band_is_applied_with_explicit_bands(tmp_path):
    post_path = write_geotiff(
        tmp_path / "p.tif", np.dstack([POST_IMAGE, make_mask(255, 0)]), tags="red green blue alpha"
    )

    assert run_scene_assessment(tmp_path, post=post_path, bands="1,2,3").result.totals.not_assessed == {"no-data": 1}


@pytest.mark.parametrize(
    ("dtype", "fill_value", "nodata"), [("uint8", 255, 255), ("int16", -9999, None), ("float32", np.nan, None)]
)
def test_tile_and_scene_readers_agree_on_nodata(tmp_path, dtype, fill_value, nodata):
    image = POST_IMAGE.astype(dtype)
    image[LAST_BUILDING_AREA] = fill_value
    image[5, 5, 0] = 255  # a pixel with nodata in only one band is valid
    path = write_geotiff(tmp_path / "p.tif", image, nodata=nodata)
    (scene,) = build_layout(find_imagery(None, [path], ImageryOptions())).posts

    _, valid_mask = scene.read_raw((slice(0, SCENE_SIZE_PX), slice(0, SCENE_SIZE_PX)))

    assert (valid_mask == read_image(path).any(2)).all()
    assert (~valid_mask).sum() == 40 * 60


def make_control_points(distortion_px):
    pixel_coordinates = [(0, 0), (SCENE_SIZE_PX, 0), (0, SCENE_SIZE_PX), (SCENE_SIZE_PX, SCENE_SIZE_PX), (200, 200)]
    return [
        GroundControlPoint(y, x, *(SCENE_TRANSFORM @ (x + distortion_px * (x == 200), y))) for x, y in pixel_coordinates
    ]


def test_affine_control_points_georeference_scene(tmp_path):
    assert (
        run_scene_assessment(
            tmp_path, post=write_geotiff(tmp_path / "p.tif", POST_IMAGE, None, UTM_CRS, gcps=make_control_points(0))
        ).classes_and_areas
        == EXPECTED_BUILDINGS
    )


UNIT_POLYNOMIAL = [1] + [0] * 19
RPC_MODEL = RPC(
    0,
    500,
    37,
    0.001,
    UNIT_POLYNOMIAL,
    [0, 0, -1] + [0] * 17,
    192,
    192,
    -94,
    0.001,
    UNIT_POLYNOMIAL,
    [0, 1] + [0] * 18,
    192,
    192,
)


@pytest.mark.parametrize(
    ("georeference", "expected_message"),
    [({"crs": None, "rpcs": RPC_MODEL}, "gdalwarp -rpc"), ({"gcps": make_control_points(20)}, "gdalwarp -tps")],
)
def test_unrectified_tiffs_are_rejected_with_gdalwarp_hint(tmp_path, run_cli, georeference, expected_message):
    scene_paths = [
        write_geotiff(tmp_path / f"{index}.tif", image, None, **georeference)
        for index, image in enumerate((PRE_IMAGE, POST_IMAGE))
    ]

    cli_result = run_cli("infer", *scene_paths, "-o", tmp_path / "out")

    assert (cli_result.exit_code, expected_message in cli_result.stderr, "0.tif" in cli_result.stderr) == (
        1,
        True,
        True,
    )


def make_lon_lat_georeference(west_longitude):
    return Affine(0.5 / 106_590, 0, west_longitude, 0, -0.5 / 110_670, -16.8), LON_LAT


def make_mercator_georeference(west_longitude):
    (_, y), meters_per_degree = (
        transform_points(np.array([[0, -16.8]]), LON_LAT, "EPSG:3857")[0],
        20037508.342789244 / 180,
    )
    return Affine(
        0.5 / 106_590 * meters_per_degree,
        0,
        west_longitude * meters_per_degree,
        0,
        -0.5 / 106_020 * meters_per_degree,
        y,
    ), "EPSG:3857"


@pytest.mark.parametrize(
    ("pre_georeference", "post_georeference"),
    [
        (make_lon_lat_georeference(265.5), make_lon_lat_georeference(-94.5)),
        (make_lon_lat_georeference(179.9992), make_lon_lat_georeference(-180.0008)),
        (make_lon_lat_georeference(359.9992), make_lon_lat_georeference(-0.0008)),
        (make_mercator_georeference(179.9992), make_lon_lat_georeference(179.9992)),
    ],
)
def test_longitudes_wrap_at_180_and_360(tmp_path, pre_georeference, post_georeference):
    outputs = run_scene_assessment(
        tmp_path,
        write_geotiff(tmp_path / "a.tif", PRE_IMAGE, *pre_georeference),
        write_geotiff(tmp_path / "b.tif", POST_IMAGE, *post_georeference),
    )

    assert [damage for damage, _ in outputs.classes_and_areas] == EXPECTED_CLASSES


@pytest.mark.parametrize("bbox", ["179.9997,-17,-179.9995,-16", "179.9997,-17,180.0005,-16"])
def test_bbox_across_antimeridian_selects_buildings(tmp_path, bbox):
    scene_paths = (
        write_geotiff(tmp_path / f"{index}.tif", image, *make_lon_lat_georeference(179.9992))
        for index, image in enumerate((PRE_IMAGE, POST_IMAGE))
    )

    assert [
        damage for damage, _ in run_scene_assessment(tmp_path, *scene_paths, bbox=bbox).classes_and_areas
    ] == EXPECTED_CLASSES[1:3]


@pytest.mark.parametrize("file_name_bytes", [b"caf\xe9.tif", b"strips/caf\xe9.tif", b"caf\xe9.png"])
def test_latin_1_file_name_is_rejected(tmp_path, run_cli, file_name_bytes):
    path = tmp_path / os.fsdecode(file_name_bytes)
    path.parent.mkdir(exist_ok=True)
    try:
        write_geotiff(tmp_path / "b.tif", POST_IMAGE).rename(path)
    except OSError:
        pytest.skip("this file system supports only UTF-8 names")
    post_path = path.parent if b"/" in file_name_bytes else path

    cli_result = run_cli("infer", post_path, write_geotiff(tmp_path / "a.tif", PRE_IMAGE), "-o", tmp_path / "out")

    assert (cli_result.exit_code, "is not UTF-8 text. Rename it" in cli_result.stderr) == (1, True)
