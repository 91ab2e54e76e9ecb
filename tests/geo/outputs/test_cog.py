"""Round-trip tests of the COG writer, with GDAL as the reader."""

import numpy as np
import pytest
import rasterio

from dmgbench.geo.grid import Grid
from dmgbench.geo.outputs import cog

NODATA = 255


@pytest.mark.parametrize("is_bigtiff", [False, True])
@pytest.mark.parametrize(("height", "width", "overview_count"), [(1, 1, 0), (513, 40, 1), (700, 4500, 4)])
def test_pixels_overviews_and_metadata_round_trip(tmp_path, monkeypatch, height, width, overview_count, is_bigtiff):
    if is_bigtiff:
        monkeypatch.setattr(cog, "MAX_CLASSIC_TIFF_BYTES", 0)
    grid, path = Grid("EPSG:32615", 360_000, 4_100_000, width, height), tmp_path / "damage.tif"
    pixels = np.random.default_rng(0).integers(5, size=(height, width), dtype=np.uint8)
    pixels[:, 1000:4200] = NODATA
    blocks = [cog.compress_block(area, pixels[area], NODATA) for area in cog.iter_block_areas(grid)]

    cog.write_cog(path, grid, blocks[::-1], NODATA, {4: (9, 8, 7)}, "damage", {"A": "b"}, {"title": "İzmir <地震>"})

    assert path.read_bytes()[2:3] == (b"+" if is_bigtiff else b"*")
    with rasterio.open(path) as dataset:
        assert np.array_equal(dataset.read(1), pixels)
        assert (dataset.crs, dataset.transform, dataset.nodata) == (grid.crs, grid.transform, NODATA)
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (dataset.tags()["title"], dataset.tags(1), dataset.descriptions) == (
            "İzmir <地震>",
            {"A": "b"},
            ("damage",),
        )
        assert dataset.colormap(1)[4] == (9, 8, 7, 255)
        assert len(dataset.overviews(1)) == overview_count
    for overview_level in range(overview_count):
        with rasterio.open(path, overview_level=overview_level) as overview:
            assert np.array_equal(overview.read(1), pixels[:: 2 << overview_level, :: 2 << overview_level])


def test_raster_without_tiles_is_nodata(tmp_path):
    cog.write_cog(tmp_path / "a.tif", Grid("EPSG:32615", 0, 0, 5000, 9), [], NODATA, {0: (0, 0, 0)}, "damage", {}, {})

    with rasterio.open(tmp_path / "a.tif") as dataset:
        assert (dataset.read(1) == NODATA).all()
