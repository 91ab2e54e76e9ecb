"""The north-up metric grid on which scenes are compared, and CRS and longitude utilities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from pyproj import CRS, Proj, Transformer

from dmgbench.core.damage_classes import METRES_PER_PIXEL
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.identity import IdentityText, serialize_record

LON_LAT = "EPSG:4326"
SCALE_TOLERANCE = 0.005  # UTM is within this scale error; Web Mercator is not

type Area = tuple[slice, slice]  # row and column slices of a grid
type Geometries = NDArray[np.object_]


@dataclass(frozen=True)
class Grid:
    """A north-up pixel grid with a resolution of `METRES_PER_PIXEL`.

    Attributes:
        crs: Metric CRS of the grid.
        left: Easting of the left edge.
        top: Northing of the top edge.
        width: Width in pixels.
        height: Height in pixels.
    """

    crs: str
    left: float
    top: float
    width: int
    height: int

    @property
    def identity(self) -> IdentityText:
        return serialize_record(
            "Grid", {"crs": self.crs, "left": self.left, "top": self.top, "width": self.width, "height": self.height}
        )

    @classmethod
    def from_geometry(cls, geometry: shapely.Geometry, crs: str, anchor: tuple[float, float]) -> "Grid":
        """Create the smallest grid that contains `geometry` and is pixel-aligned with `anchor`.

        Args:
            geometry: Geometry to cover, in `crs`.
            crs: Metric CRS of the grid.
            anchor: Map coordinates of a pixel corner. It may lie outside the grid.

        Returns:
            The new grid.
        """
        bounds_px = np.round((np.reshape(geometry.bounds, (2, 2)) - anchor) / METRES_PER_PIXEL, 3)
        (left, bottom), (right, top) = np.floor(bounds_px[0]), np.ceil(bounds_px[1])
        x, y = anchor[0] + left * METRES_PER_PIXEL, anchor[1] + top * METRES_PER_PIXEL
        return cls(crs, float(x), float(y), int(right - left), int(top - bottom))

    @property
    def transform(self) -> Affine:
        return build_north_up_transform(self.left, self.top)

    @property
    def bounding_box(self) -> shapely.Polygon:
        return self.get_area_polygon((slice(0, self.height), slice(0, self.width)))

    def get_square_area(self, top: int, left: int, size_px: int) -> Area:
        """Return a square area, clipped to the right and bottom edges of the grid.

        Args:
            top: First row.
            left: First column.
            size_px: Side length in pixels, before clipping.

        Returns:
            The row and column slices.
        """
        return slice(top, min(top + size_px, self.height)), slice(left, min(left + size_px, self.width))

    def get_area_polygon(self, area: Area) -> shapely.Polygon:
        """Convert a pixel area to a polygon.

        Args:
            area: Row and column slices.

        Returns:
            The rectangle in map coordinates.
        """
        rows, columns = area
        return shapely.box(
            *self.to_map_coordinates(np.array([[columns.start, rows.stop], [columns.stop, rows.start]])).ravel()
        )

    def to_map_coordinates(self, pixel_points: NDArray) -> NDArray[np.float64]:
        """Convert pixel coordinates to map coordinates.

        Args:
            pixel_points: `(n, 2)` columns and rows.

        Returns:
            `(n, 2)` eastings and northings.
        """
        return pixel_points * [METRES_PER_PIXEL, -METRES_PER_PIXEL] + [self.left, self.top]

    def to_pixel_coordinates(self, points: NDArray) -> NDArray[np.float64]:
        """Convert map coordinates to pixel coordinates.

        Args:
            points: `(n, 2)` eastings and northings.

        Returns:
            `(n, 2)` fractional columns and rows.
        """
        return (points - [self.left, self.top]) / [METRES_PER_PIXEL, -METRES_PER_PIXEL]


def get_area_shape(area: Area) -> tuple[int, int]:
    """Return the array shape of an area.

    Args:
        area: Row and column slices.

    Returns:
        `(height, width)` in pixels.
    """
    return area[0].stop - area[0].start, area[1].stop - area[1].start


def count_pixels(area: Area) -> int:
    """Count the pixels in an area.

    Args:
        area: Row and column slices.

    Returns:
        Height times width.
    """
    return math.prod(get_area_shape(area))


def expand_area(area: Area, margin_px: int) -> Area:
    """Expand an area on all four sides.

    Args:
        area: Row and column slices.
        margin_px: Pixels to add on each side.

    Returns:
        The expanded area. It is not clipped, so its start indices may be negative.
    """
    rows, columns = (slice(span.start - margin_px, span.stop + margin_px) for span in area)
    return rows, columns


def clip_area(area: Area, bounding_area: Area) -> Area:
    """Clip an area to another area.

    Args:
        area: Row and column slices, which may extend beyond `bounding_area`.
        bounding_area: Row and column slices that limit the result.

    Returns:
        The intersection. If the areas are disjoint, a slice has `stop <= start`.
    """
    rows, columns = (
        slice(max(span.start, bounds_span.start), min(span.stop, bounds_span.stop))
        for span, bounds_span in zip(area, bounding_area, strict=True)
    )
    return rows, columns


def get_relative_area(area: Area, bounding_area: Area) -> Area:
    """Express an area in the pixel coordinates of an array that covers `bounding_area`.

    Args:
        area: Row and column slices of the grid, within `bounding_area`.
        bounding_area: Row and column slices that the array covers.

    Returns:
        The row and column slices of the array.
    """
    rows, columns = (
        slice(span.start - bounds_span.start, span.stop - bounds_span.start)
        for span, bounds_span in zip(area, bounding_area, strict=True)
    )
    return rows, columns


def build_north_up_transform(left: float, top: float) -> Affine:
    """Build a north-up geotransform with a resolution of `METRES_PER_PIXEL`.

    Args:
        left: Easting of the top-left corner.
        top: Northing of the top-left corner.

    Returns:
        The transform from pixel to map coordinates.
    """
    return Affine(METRES_PER_PIXEL, 0, left, 0, -METRES_PER_PIXEL, top)


def select_metric_crs(preferred_crs: str, lon: float, lat: float) -> str:
    """Select a CRS whose units are true meters at a location.

    Args:
        preferred_crs: CRS to use if it is in meters and its scale error is within `SCALE_TOLERANCE`.
        lon: Longitude in degrees.
        lat: Latitude in degrees.

    Returns:
        `preferred_crs`, or else the local UTM zone or polar stereographic CRS.
    """
    crs = CRS(preferred_crs)
    if crs.is_projected and crs.axis_info[0].unit_conversion_factor == 1:
        scale_factors = Proj(crs).get_factors(lon, lat)
        if all(
            abs(scale - 1) <= SCALE_TOLERANCE
            for scale in (scale_factors.meridional_scale, scale_factors.parallel_scale)
        ):
            return preferred_crs
    utm_zone = math.floor((lon + 180) / 6) % 60 + 1 if -80 <= lat <= 84 else 61
    return f"EPSG:{(32600 if lat >= 0 else 32700) + utm_zone}"


def get_crs_name(crs: str) -> str:
    """Return a short display name for a CRS.

    Args:
        crs: Any CRS definition that pyproj accepts.

    Returns:
        The authority code, such as "EPSG:4326", or the CRS name if it has no code.
    """
    parsed_crs = CRS(crs)
    authority = parsed_crs.to_authority()
    return ":".join(authority) if authority else parsed_crs.name


def parse_bbox(bbox: str | Sequence[float]) -> shapely.Polygon:
    """Parse the value of `--bbox`.

    Args:
        bbox: West, south, east and north in degrees, as numbers or as comma- or space-separated text.

    Returns:
        The box in degrees. If it crosses the antimeridian (west > east), its east edge is greater than 180.

    Raises:
        DmgbenchError: If `bbox` is malformed or out of range.
    """
    try:
        west, south, east, north = map(float, bbox.replace(",", " ").split() if isinstance(bbox, str) else bbox)
        if west - east > 180:  # a smaller difference more likely means swapped values
            east += 360
        if -180 <= west < east <= west + 360 and west < 360 and -90 <= south < north <= 90:
            return shapely.box(west, south, east, north)
    except ValueError:
        pass
    raise DmgbenchError(
        f"Invalid --bbox {bbox}. Specify west,south,east,north in degrees, such as -94.50,37.06,-94.48,37.08."
    )


def wrap_longitude(longitudes: Any, reference_lon: Any, world_width: float = 360) -> Any:
    """Wrap longitudes to within half a period of a reference longitude.

    Args:
        longitudes: Longitude or array of longitudes.
        reference_lon: Center of the output range.
        world_width: Width of the world in the units of `longitudes`.

    Returns:
        The equivalent longitudes.
    """
    return longitudes - world_width * np.round((longitudes - reference_lon) / world_width)


def unwrap_geometry(geometry: Any, reference_lon: float) -> Any:
    """Wrap each vertex to remove longitude discontinuities at 180 or 0 degrees.

    Args:
        geometry: Geometry or array of geometries in degrees.
        reference_lon: Center of the output longitude range.

    Returns:
        The geometry or array, with every vertex within 180 degrees of `reference_lon`.
    """
    return shapely.transform(
        geometry, lambda points: np.column_stack([wrap_longitude(points[:, 0], reference_lon), points[:, 1]])
    )


def shift_to_longitude(geometry: shapely.Geometry, reference_lon: float) -> shapely.Geometry:
    """Translate a geometry by a multiple of 360 degrees towards a reference longitude.

    Args:
        geometry: Geometry in degrees without a longitude discontinuity. It may be wider than 180 degrees.
        reference_lon: Target longitude.

    Returns:
        The geometry, with its center within 180 degrees of `reference_lon`.
    """
    center_lon = (geometry.bounds[0] + geometry.bounds[2]) / 2
    return shapely.transform(
        geometry, lambda points: points + np.array([360 * round((reference_lon - center_lon) / 360), 0])
    )


@lru_cache(maxsize=64)
def compute_world_width(crs: str) -> float | None:
    """Compute the period of the x coordinate of a CRS.

    Args:
        crs: Any CRS definition that pyproj accepts.

    Returns:
        The period in CRS units for a geographic or normal Mercator CRS, otherwise None.
    """
    parsed_crs = CRS(crs)
    if parsed_crs.is_geographic:
        return round(math.tau / parsed_crs.axis_info[0].unit_conversion_factor, 6)
    projection_method = parsed_crs.coordinate_operation.method_name if parsed_crs.coordinate_operation else ""
    if "Mercator" not in projection_method or "Transverse" in projection_method or "Oblique" in projection_method:
        return None
    return 360 * float(
        np.median(np.diff(transform_points(np.array([[0, 0], [1, 0], [2, 0], [3, 0]]), LON_LAT, crs)[:, 0]))
    )


@lru_cache(maxsize=64)
def get_transformer(source_crs: str, target_crs: str) -> Transformer:
    """Return a cached coordinate transformer.

    Args:
        source_crs: CRS of the input.
        target_crs: CRS of the output.

    Returns:
        A transformer with x, y axis order.
    """
    return Transformer.from_crs(source_crs, target_crs, always_xy=True)


def transform_points(points: NDArray, source_crs: str, target_crs: str) -> NDArray[np.float64]:
    """Transform points between two CRSs.

    Args:
        points: `(n, 2)` x and y coordinates.
        source_crs: CRS of `points`.
        target_crs: CRS of the result.

    Returns:
        `(n, 2)` coordinates, which are infinite outside the domain of `target_crs`.
    """
    if source_crs == target_crs:
        return points
    x, y = points[0] if len(points) == 1 else points.T  # pyproj warns about single-element arrays
    return np.column_stack(get_transformer(source_crs, target_crs).transform(x, y))


def reproject_geometries(geometries: Any, source_crs: str, target_crs: str) -> Geometries:
    """Reproject geometries and drop their z coordinates.

    Args:
        geometries: Sequence or array of geometries.
        source_crs: CRS of `geometries`.
        target_crs: CRS of the result.

    Returns:
        An array of 2D geometries, with None for any that has a vertex outside the domain of `target_crs`.
    """
    reprojected_geometries = shapely.transform(
        np.array(geometries, object), lambda points: transform_points(points, source_crs, target_crs)
    )
    points, geometry_indices = shapely.get_coordinates(reprojected_geometries, return_index=True)
    reprojected_geometries[geometry_indices[~np.isfinite(points).all(1)]] = None
    return reprojected_geometries
