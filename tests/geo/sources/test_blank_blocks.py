"""Skipping windows without imagery does not change the results."""

import pytest
import rasterio
import rasterio.shutil
from rasterio.windows import Window

from dmgbench.geo.sources import scene_files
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

RASTER_WIDTH_PX = 1536


def write_sparse_geotiff(path, image, **creation_options):
    storage_options = {"tiled": True, "blockxsize": 128, "blockysize": 128, "compress": "deflate"}
    with rasterio.open(
        path,
        "w",
        "GTiff",
        RASTER_WIDTH_PX,
        SCENE_SIZE_PX,
        3,
        UTM_CRS,
        SCENE_TRANSFORM,
        "uint8",
        **storage_options,
        **creation_options,
    ) as dataset:
        dataset.write(image.transpose(2, 0, 1), window=Window(0, 0, SCENE_SIZE_PX, SCENE_SIZE_PX))
    return path


def write_padded_vrt(path, image):
    rasterio.shutil.copy(write_geotiff(path, image), path := path.with_suffix(".vrt"), "VRT")
    path.write_text(path.read_text().replace(f'rasterXSize="{SCENE_SIZE_PX}"', f'rasterXSize="{RASTER_WIDTH_PX}"'))
    return path


@pytest.mark.parametrize(
    "write_raster",
    [
        lambda *args: write_sparse_geotiff(*args, sparse_ok=True),
        write_sparse_geotiff,
        lambda *args: write_sparse_geotiff(*args, interleave="band"),
        write_padded_vrt,
    ],
    ids=["sparse blocks", "zero blocks", "band interleaved", "VRT"],
)
def test_blank_windows_are_skipped_and_counted_as_nodata(tmp_path, monkeypatch, write_raster):
    monkeypatch.setattr(scene_files, "LARGE_FILE_PX", 0)
    scene_paths = [write_raster(tmp_path / f"{index}.tif", image) for index, image in enumerate(generate_scene_pair())]

    outputs = run_scene_assessment(tmp_path, *scene_paths)

    assert outputs.classes_and_areas == EXPECTED_BUILDINGS
    assert outputs.result.windows <= 15  # The full raster has 45 windows.
    assert outputs.result.coverage.hidden_km2 == {
        "no-data": pytest.approx((RASTER_WIDTH_PX - SCENE_SIZE_PX) * SCENE_SIZE_PX / 4e6)
    }


def test_footprint_in_blank_window_is_nodata(tmp_path, monkeypatch):
    monkeypatch.setattr(scene_files, "LARGE_FILE_PX", 0)
    scene_paths = [
        write_sparse_geotiff(tmp_path / f"{index}.tif", image) for index, image in enumerate(generate_scene_pair())
    ]
    footprints_path = write_vector_file(
        tmp_path / "houses.gpkg", [make_map_box(20, 20, 40, 40), make_map_box(1400, 20, 1420, 40)]
    )

    assert run_scene_assessment(tmp_path, *scene_paths, footprints=footprints_path).result.totals.not_assessed == {
        "no-data": 1
    }
