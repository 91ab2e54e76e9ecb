"""Vectorized scanline rasterization. Unlike a label raster, the result allows geometries to overlap."""

import numpy as np
import shapely
from numpy.typing import NDArray

from dmgbench.core.instances import Instances
from dmgbench.core.polygonization import PixelRuns, concatenate_ranges
from dmgbench.geo.grid import Area, Geometries, Grid


def convert_to_pixel_coordinates(geometries: Geometries, grid: Grid, area: Area) -> Geometries:
    """Convert geometries to pixel coordinates.

    Args:
        geometries: Geometries in the CRS of `grid`.
        grid: Raster grid.
        area: (row, column) slices of the grid, whose start is the new origin.

    Returns:
        The geometries in (column, row) coordinates.
    """
    return shapely.transform(geometries, lambda xy: grid.to_pixel_coordinates(xy) - (area[1].start, area[0].start))


def rasterize_polygons(geometries: Geometries, height: int, width: int) -> PixelRuns:
    """Find the pixels whose centers are inside each geometry.

    Args:
        geometries: Valid polygons or multipolygons in pixel coordinates.
        height: Row count of the raster.
        width: Column count of the raster.

    Returns:
        Horizontal pixel runs, labeled with the index of their geometry.
    """
    polygons, geometry_indices = shapely.get_parts(geometries, return_index=True)
    rings, ring_polygon_indices = shapely.get_rings(polygons, return_index=True)
    points, point_ring_indices = shapely.get_coordinates(rings, return_index=True)
    edge_start_indices = np.flatnonzero(np.diff(point_ring_indices) == 0)
    (x0, y0), (x1, y1) = points[edge_start_indices].T, points[edge_start_indices + 1].T
    start_rows, end_rows = (_ceil_to_pixel_center(y, height) for y in (np.minimum(y0, y1), np.maximum(y0, y1)))

    rows = concatenate_ranges(start_rows, end_rows - start_rows)
    edge_indices = np.repeat(np.arange(len(edge_start_indices)), end_rows - start_rows)
    columns = _ceil_to_pixel_center(
        x0[edge_indices] + (rows + 0.5 - y0[edge_indices]) / (y1 - y0)[edge_indices] * (x1 - x0)[edge_indices], width
    )
    edge_ring_indices = point_ring_indices[edge_start_indices]
    edge_polygon_indices = ring_polygon_indices[edge_ring_indices]
    geometry_ids = geometry_indices[edge_polygon_indices][edge_indices]
    # Even-odd rule: along a row, the crossings of a geometry alternate between entry and exit.
    crossings = np.sort((geometry_ids * height + rows) * (width + 1) + columns)
    geometry_ids, rows, columns = np.unravel_index(crossings[::2], (max(len(geometries), 1), height, width + 1))
    return PixelRuns(rows * width + columns, crossings[1::2] - crossings[::2], geometry_ids)


def compute_footprint_runs(geometries: Geometries, height: int, width: int) -> PixelRuns:
    """Rasterize footprints. A footprint that contains no pixel center is assigned the pixel at its interior point.

    Args:
        geometries: Valid footprints in pixel coordinates.
        height: Row count of the raster.
        width: Column count of the raster.

    Returns:
        Horizontal pixel runs, labeled with the index of their footprint.
    """
    runs = rasterize_polygons(geometries, height, width)
    empty_indices = np.flatnonzero(np.bincount(runs.ids, runs.lengths, len(geometries)) == 0)
    columns, rows = (
        np.floor(shapely.get_coordinates(shapely.point_on_surface(geometries[empty_indices]))).astype(np.intp).T
    )
    in_bounds = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return PixelRuns(
        np.append(runs.starts, (rows * width + columns)[in_bounds]),
        np.append(runs.lengths, np.ones(in_bounds.sum(), np.intp)),
        np.append(runs.ids, empty_indices[in_bounds]),
    )


def compute_footprint_pixels(geometries: Geometries, shape: tuple[int, int]) -> Instances:
    """Rasterize footprints to individual pixels.

    Args:
        geometries: Valid footprints in pixel coordinates.
        shape: Raster (height, width).

    Returns:
        The pixels of `compute_footprint_runs`, with one instance per footprint.
    """
    return compute_footprint_runs(geometries, *shape).to_instances(shape, len(geometries))


def _ceil_to_pixel_center(positions: NDArray[np.float64], max_index: int) -> NDArray[np.intp]:
    return np.clip(np.ceil(positions - 0.5), 0, max_index).astype(np.intp)
