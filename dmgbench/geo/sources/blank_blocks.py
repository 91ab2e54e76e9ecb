"""Finds the regions of a large file that can contain imagery from its block index, decoding at most one block."""

import re

import numpy as np
import rasterio.features
import shapely
from affine import Affine
from numpy.typing import NDArray
from rasterio.enums import Interleaving
from rasterio.io import DatasetReader

from dmgbench.core.nodata import MAX_BLACK_RGB
from dmgbench.data.bands import Bands
from dmgbench.data.rasters import read_rgb

MAX_BLANK_SIZE_FRACTION = 0.05  # compressed size over raw size; a larger block is not blank

_DESTINATION_RECT_PATTERN = re.compile(r'<DstRect xOff="(.+?)" yOff="(.+?)" xSize="(.+?)" ySize="(.+?)"')


def find_data_region(dataset: DatasetReader, bands: Bands) -> shapely.Geometry | None:
    """Find the region of a GeoTIFF or VRT that can contain imagery.

    Args:
        dataset: Raster that is open for reading.
        bands: Red, green and blue band numbers.

    Returns:
        The region in the file's pixel coordinates, or None if no part is known to be blank.
    """
    if dataset.driver == "VRT":
        return _compute_vrt_source_region(dataset)
    if dataset.driver != "GTiff":
        return None
    has_data = _find_nonblank_blocks(dataset, bands)
    if has_data.all():
        return None
    block_height, block_width = dataset.block_shapes[0]
    shapes = rasterio.features.shapes(
        has_data.view(np.uint8), has_data, transform=Affine.scale(block_width, block_height)
    )
    return shapely.MultiPolygon([shapely.geometry.shape(shape) for shape, _ in shapes])


def _find_nonblank_blocks(dataset: DatasetReader, bands: Bands) -> NDArray[np.bool_]:
    """Flag the blocks with data. A blank block is either sparse or has the same small size as all blank blocks."""
    block_height, block_width = dataset.block_shapes[0]
    row_count, column_count = -(-dataset.height // block_height), -(-dataset.width // block_width)
    block_sizes = np.zeros((row_count, column_count), np.int64)
    for band in bands[:1] if dataset.interleaving == Interleaving.pixel else bands:
        size_tags = [
            dataset.get_tag_item(f"BLOCK_SIZE_{x}_{y}", "TIFF", band) for y, x in np.ndindex(row_count, column_count)
        ]
        block_sizes += np.reshape([int(size_tag or 0) for size_tag in size_tags], block_sizes.shape)
    has_data = block_sizes > 0
    if has_data.any():
        unique_sizes, size_counts = np.unique(block_sizes[has_data], return_counts=True)
        modal_size = unique_sizes[size_counts.argmax()]
        if modal_size < MAX_BLANK_SIZE_FRACTION * 3 * block_height * block_width:
            row, column = np.argwhere(block_sizes == modal_size)[0].tolist()
            if read_rgb(dataset, bands, dataset.block_window(1, row, column))[0].max() <= MAX_BLACK_RGB[0]:
                has_data &= block_sizes != modal_size
    return has_data


def _compute_vrt_source_region(dataset: DatasetReader) -> shapely.Geometry | None:
    vrt_xml = dataset.tags(ns="xml:VRT").get("xml:VRT", "")
    rectangles = _DESTINATION_RECT_PATTERN.findall(vrt_xml)
    if not rectangles or "subClass" in vrt_xml or len(rectangles) != vrt_xml.count("<SourceFilename"):
        return None
    x, y, width, height = np.array(list(set(rectangles)), float).T
    return shapely.union_all(shapely.box(x, y, x + width, y + height))
