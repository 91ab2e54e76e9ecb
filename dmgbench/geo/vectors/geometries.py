"""Repair and reprojection of geometries, including those that cross the antimeridian."""

import numpy as np
import shapely
from pyproj import CRS

from dmgbench.geo.grid import LON_LAT, Geometries, reproject_geometries, unwrap_geometry

MAX_EDGE_DEGREES, MAX_EDGE_PROJECTED = 0.01, 1000  # projected units are meters or feet
MAX_EDGE_COUNT = 100_000
# An edge from 179 to -179 degrees crosses the antimeridian, unless its geometry exceeds these limits.
MAX_CROSSING_WIDTH_DEGREES, MAX_CROSSING_HEIGHT_DEGREES = 60, 45


def transform_geometries(geometries: Geometries, source_crs: str, target_crs: str) -> Geometries:
    """Densify, reproject and repair geometries.

    Args:
        geometries: Geometries to transform. They may be invalid or None.
        source_crs: CRS of `geometries`.
        target_crs: CRS of the result.

    Returns:
        A valid geometry or None for each input. Longitudes are between -180 and 180.
    """
    is_geographic = CRS(source_crs).is_geographic
    transformed_geometries = wrap_longitudes(geometries) if is_geographic else geometries.copy()
    if source_crs != target_crs:  # a long border that is straight in one CRS is curved in another
        max_edge_length = MAX_EDGE_DEGREES if is_geographic else MAX_EDGE_PROJECTED
        long_indices = np.flatnonzero(shapely.length(transformed_geometries) > max_edge_length)
        # Repair precedes `segmentize`, which would drop half of a self-intersecting ring.
        repaired_geometries = repair_geometries(transformed_geometries[long_indices])
        transformed_geometries[long_indices] = shapely.segmentize(
            repaired_geometries, np.maximum(max_edge_length, shapely.length(repaired_geometries) / MAX_EDGE_COUNT)
        )
        transformed_geometries = reproject_geometries(transformed_geometries, source_crs, target_crs)
    return repair_geometries(
        wrap_longitudes(transformed_geometries) if CRS(target_crs).is_geographic else transformed_geometries
    )


def convert_to_lon_lat(geometries: Geometries, crs: str) -> Geometries:
    """Reproject geometries for GeoJSON, vertex by vertex and without densification.

    Args:
        geometries: Array of geometries in `crs`.
        crs: Source CRS.

    Returns:
        The geometries in longitude and latitude, split at the antimeridian.
    """
    return wrap_longitudes(reproject_geometries(geometries, crs, LON_LAT))


def wrap_longitudes(geometries: Geometries) -> Geometries:
    """Wrap longitudes to the range -180 to 180.

    Args:
        geometries: Geometries in degrees.

    Returns:
        A new array in which geometries that cross the antimeridian are split there, as RFC 7946 recommends.
    """
    wrapped_geometries = geometries.copy()
    west, _, east, _ = shapely.bounds(wrapped_geometries).T
    is_wide = east - west > 180
    is_past_antimeridian = ~is_wide & (west >= 180)
    wrapped_geometries[is_past_antimeridian] = _shift_longitudes(wrapped_geometries[is_past_antimeridian], -360)
    for index in np.flatnonzero(~is_past_antimeridian & (is_wide | (east > 180) | (west < -180))):
        wrapped_geometries[index] = _split_at_antimeridian(wrapped_geometries[index])
    return wrapped_geometries


def _split_at_antimeridian(geometry: shapely.Geometry) -> shapely.Geometry:
    parts = np.array([_unwrap_part(part) for part in shapely.get_parts(geometry)], object)
    west, _, east, _ = shapely.total_bounds(parts)
    if west >= -180 and east <= 180 and shapely.equals_identical(parts, shapely.get_parts(geometry)).all():
        return geometry
    world_box = shapely.box(-180, -90, 180, 90)
    clipped_parts = [
        shapely.intersection(repair_geometries(_shift_longitudes(parts, offset_degrees)), world_box)
        for offset_degrees in (-360, 0, 360)
    ]
    return extract_polygons(shapely.union_all(repair_geometries(np.concatenate(clipped_parts))))


def _unwrap_part(part: shapely.Geometry) -> shapely.Geometry:
    """Remove longitude discontinuities. An edge from -180 to 180 spans the globe and is not a discontinuity."""
    longitudes, latitudes = shapely.get_coordinates(part).T
    wrapped_differences = 360 - np.abs(np.diff(longitudes))
    has_discontinuity = ((wrapped_differences > 0) & (wrapped_differences <= MAX_CROSSING_WIDTH_DEGREES)).any()
    return (
        unwrap_geometry(part, longitudes[0])
        if has_discontinuity and np.ptp(latitudes) <= MAX_CROSSING_HEIGHT_DEGREES
        else part
    )


def _shift_longitudes(geometries: Geometries, offset_degrees: float) -> Geometries:
    return shapely.transform(geometries, lambda points: np.add(points, [offset_degrees, 0]))


def repair_geometries(geometries: Geometries) -> Geometries:
    """Make geometries valid, and convert closed lines to polygons.

    Args:
        geometries: Geometries to repair. None is preserved.

    Returns:
        A new array of valid geometries.
    """
    repaired_geometries = geometries.copy()
    needs_repair = ~shapely.is_valid(geometries) | (
        shapely.get_type_id(geometries) == shapely.GeometryType.GEOMETRYCOLLECTION
    )
    for index in np.flatnonzero(needs_repair & ~shapely.is_missing(geometries)):
        repaired_geometries[index] = extract_polygons(shapely.make_valid(geometries[index], method="structure"))
    line_indices = np.flatnonzero(shapely.get_dimensions(repaired_geometries) == 1)
    # CAD files store a building as a closed line.
    enclosed_polygons = shapely.build_area(repaired_geometries[line_indices])
    repaired_geometries[line_indices] = np.where(
        shapely.is_empty(enclosed_polygons), repaired_geometries[line_indices], enclosed_polygons
    )
    return repaired_geometries


def extract_polygons(geometry: shapely.Geometry) -> shapely.Geometry:
    """Discard the line and point components of a geometry.

    Args:
        geometry: Any geometry or collection.

    Returns:
        The union of its polygons, or `geometry` unchanged if it has no area.
    """
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return shapely.union_all(parts[shapely.area(parts) > 0]) if geometry.area else geometry
