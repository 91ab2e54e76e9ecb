"""Projection of geometries to the page's map coordinates: integers with the origin at the top left of the imagery."""

import re
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from dmgbench.geo.grid import LON_LAT, Geometries, transform_points
from dmgbench.results.scene import GridRecord

UNITS_PER_METRE = 5
MAX_COORDINATE = 10**8  # in map units; clips outlying footprints to the int32 range
SIMPLIFY_TOLERANCE_M = 0.75  # removes raster stair-stepping from polygons
MARKER_RADIUS_M = 2  # buffer radius for point and line footprints

type Columns = dict[str, NDArray[Any]]


class MapProjection:
    """Projects longitude and latitude to map coordinates.

    The transform is fitted to the grid's corners, because the stored CRS may be a name without a definition.
    """

    def __init__(self, grid: GridRecord) -> None:
        """Fit the projection.

        Args:
            grid: Raster grid of the scene.
        """
        corners = np.array(grid.corners_lon_lat)
        self.units_per_pixel = grid.metres_per_pixel * UNITS_PER_METRE
        self.size = np.array([grid.width, grid.height]) * self.units_per_pixel
        local_crs = f"+proj=stere +lon_0={corners[0, 0]} +lat_0={corners[0, 1]} +datum=WGS84"
        self._crs = grid.crs if re.fullmatch(r"EPSG:\d+", grid.crs) else local_crs
        map_corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * self.size
        self._affine = np.linalg.lstsq(self._compute_homogeneous_coordinates(corners), map_corners, rcond=None)[0]

    def __call__(self, geometries: Geometries) -> Geometries:
        """Project geometries, and buffer points and lines to small polygons.

        Args:
            geometries: Geometries in longitude and latitude.

        Returns:
            Polygons in map coordinates, with None for missing or empty geometries.
        """
        nonempty_geometries = np.where(shapely.is_empty(geometries), np.array(None), geometries)
        projected_geometries = shapely.transform(nonempty_geometries, self._project_points)
        polygon_types = (shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON)
        is_marker = ~np.isin(shapely.get_type_id(projected_geometries), polygon_types)
        projected_geometries[is_marker] = shapely.buffer(
            projected_geometries[is_marker], MARKER_RADIUS_M * UNITS_PER_METRE, quad_segs=2
        )
        return projected_geometries

    def _project_points(self, lon_lat: NDArray[np.float64]) -> NDArray[np.float64]:
        return (
            (self._compute_homogeneous_coordinates(lon_lat) @ self._affine).clip(-MAX_COORDINATE, MAX_COORDINATE)
            if len(lon_lat)
            else lon_lat
        )

    def _compute_homogeneous_coordinates(self, lon_lat: NDArray[np.float64]) -> NDArray[np.float64]:
        points_m = transform_points(lon_lat, LON_LAT, self._crs).clip(-MAX_COORDINATE, MAX_COORDINATE)
        return np.column_stack([points_m, np.ones(len(points_m))])


def encode_polygons(projected_geometries: Geometries, column_prefix: str) -> Columns:
    """Simplify polygons and flatten them into integer columns.

    Args:
        projected_geometries: Polygons in map coordinates.
        column_prefix: Prefix of the column names.

    Returns:
        The ring count of each geometry (`_rings`), the vertex count of each ring (`_vertices`), and the vertex
        coordinates (`_x`, `_y`) without each ring's closing vertex.
    """
    simplified_polygons = shapely.simplify(
        projected_geometries, SIMPLIFY_TOLERANCE_M * UNITS_PER_METRE, preserve_topology=False
    )
    parts, part_geometry_indices = shapely.get_parts(
        np.where(shapely.is_empty(simplified_polygons), projected_geometries, simplified_polygons), return_index=True
    )
    rings, ring_part_indices = shapely.get_rings(parts, return_index=True)
    coordinate_counts = shapely.get_num_coordinates(rings)
    vertices = np.delete(shapely.get_coordinates(rings), np.cumsum(coordinate_counts) - 1, 0).round().astype(np.int32)
    return {
        f"{column_prefix}_rings": np.bincount(
            part_geometry_indices[ring_part_indices], minlength=len(projected_geometries)
        ),
        f"{column_prefix}_vertices": coordinate_counts - 1,
        f"{column_prefix}_x": vertices[:, 0],
        f"{column_prefix}_y": vertices[:, 1],
    }
