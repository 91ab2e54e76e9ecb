"""Builds the common grid over the overlap of the scenes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from shapely.affinity import translate

from dmgbench.core.errors import DmgbenchError
from dmgbench.geo.grid import (
    LON_LAT,
    Geometries,
    Grid,
    reproject_geometries,
    select_metric_crs,
    shift_to_longitude,
    unwrap_geometry,
    wrap_longitude,
)
from dmgbench.geo.imagery.scenes import Scene
from dmgbench.geo.sources.acquisitions import Acquisition, Imagery
from dmgbench.geo.sources.georeference import Georeference
from dmgbench.geo.vectors.geometries import extract_polygons

MAX_GRID_SIDE_PX = 400_000
CONTEXT_M = 128  # margin around footprints that only a post scene covers

type OffsetMeters = tuple[float, float]  # east and north


@dataclass(frozen=True)
class SceneLayout:
    """The scenes on their grid, before contrast stretching and co-registration. Geometries are in the grid's CRS.

    Attributes:
        grid: Common grid.
        pre: Pre scene, or None.
        posts: Post scenes that intersect `area`, latest first.
        area: Intersection of the pre scene, any post scene and `--bbox`, plus the region around extra points.
        post_area: Union of the post scenes within `--bbox`. It may extend beyond the grid.
        requested_area: Intersection of the grid and `--bbox`.
        offset_m: East and north offset of the post scenes that the grid extent accommodates.
    """

    grid: Grid
    pre: Scene | None
    posts: list[Scene]
    area: shapely.Geometry
    post_area: shapely.Geometry
    requested_area: shapely.Geometry
    offset_m: OffsetMeters


def build_layout(
    imagery: Imagery, extra_points: Geometries | None = None, offset_m: OffsetMeters = (0, 0)
) -> SceneLayout:
    """Build a grid that covers the overlap of the pre and post scenes.

    Args:
        imagery: Input acquisitions and bounding box.
        extra_points: Points outside the pre scene to cover as well, in the CRS of the grid built without them.
        offset_m: East and north offset of the post scenes. The grid also covers their extent after its correction.

    Returns:
        The grid and the scenes on it.

    Raises:
        DmgbenchError: If the scenes do not overlap each other or the bounding box, or the grid is too large.
    """
    acquisitions_by_phase = [[imagery.pre], imagery.posts] if imagery.pre else [imagery.posts]
    first_georeference = acquisitions_by_phase[0][0].files[0].georeference
    bbox = imagery.bbox and shift_to_longitude(imagery.bbox, first_georeference.lon).segmentize(0.01)
    extents = [
        _compute_lon_lat_extent(phase_acquisitions, first_georeference.lon)
        for phase_acquisitions in acquisitions_by_phase
    ]
    crs = _select_grid_crs(first_georeference, [*extents, bbox] if bbox else extents)
    coverages_by_phase = [
        [shapely.union_all(acquisition.compute_boundaries(crs)) for acquisition in phase_acquisitions]
        for phase_acquisitions in acquisitions_by_phase
    ]
    if any(offset_m):
        coverages_by_phase[-1] = [
            coverage | translate(coverage, -offset_m[0], -offset_m[1]) for coverage in coverages_by_phase[-1]
        ]
    area = shapely.intersection_all([shapely.union_all(phase_coverages) for phase_coverages in coverages_by_phase])
    scene_names = [
        ", ".join(acquisition.name for acquisition in phase_acquisitions)
        for phase_acquisitions in acquisitions_by_phase
    ]
    if area.area < 1:
        coverage_description = ", and ".join(
            f"{scene_name} covers {_format_bounds(extent)}"
            for scene_name, extent in zip(scene_names, extents, strict=True)
        )
        raise DmgbenchError(
            f"The scenes do not overlap: {coverage_description}. "
            "Check that they cover the same area and have correct CRSs."
        )
    requested_area, post_area = None, shapely.union_all(coverages_by_phase[-1])
    if bbox:
        area, requested_area = area & _project_bbox(bbox, area, crs), _project_bbox(bbox, post_area, crs)
        post_area &= requested_area
    if extra_points is not None:
        area |= post_area & shapely.box(*shapely.total_bounds(extra_points) + np.array([-1, -1, 1, 1]) * CONTEXT_M)
    area = extract_polygons(area)
    grid = Grid.from_geometry(
        area,
        crs,
        (first_georeference.transform.c, first_georeference.transform.f) if crs == first_georeference.crs else (0, 0),
    )
    _check_grid_size(grid, scene_names)
    post_acquisitions = [
        post_acquisition
        for post_acquisition, coverage in zip(imagery.posts, coverages_by_phase[-1], strict=True)
        if (coverage & area).area > 0
    ]
    return SceneLayout(
        grid,
        Scene.from_acquisition(grid, imagery.pre) if imagery.pre else None,
        [
            Scene.from_acquisition(grid, post_acquisition, float(np.hypot(*offset_m)))
            for post_acquisition in post_acquisitions
        ],
        area,
        extract_polygons(post_area),
        grid.bounding_box & requested_area if requested_area else grid.bounding_box,
        offset_m,
    )


def extend_layout_to_footprints(layout: SceneLayout, imagery: Imagery, footprints: Geometries) -> SceneLayout:
    """Extend a layout to the footprints that a post scene covers and the pre scene does not.

    Args:
        layout: Result of `build_layout` without extra points.
        imagery: Imagery from which `layout` was built.
        footprints: Footprints in the grid's CRS.

    Returns:
        The extended layout, or `layout` if there are no such footprints.

    Raises:
        DmgbenchError: If the extended grid is too large.
    """
    centroids = shapely.centroid(footprints)
    shapely.prepare([layout.area, layout.post_area])
    is_outside_pre = shapely.intersects(layout.post_area, centroids) & ~shapely.intersects(layout.area, centroids)
    return build_layout(imagery, centroids[is_outside_pre], layout.offset_m) if is_outside_pre.any() else layout


def _select_grid_crs(first_georeference: Georeference, extents: Sequence[shapely.Geometry]) -> str:
    """Select a CRS whose units are true meters at the centroid of the smallest extent."""
    centroid = min(extents, key=lambda extent: extent.area or np.inf).centroid
    return select_metric_crs(
        first_georeference.crs, *(centroid.coords or [(first_georeference.lon, first_georeference.lat)])[0]
    )


def _check_grid_size(grid: Grid, scene_names: Sequence[str]) -> None:
    if max(grid.width, grid.height) > MAX_GRID_SIDE_PX:
        raise DmgbenchError(
            f"The overlap of {' and '.join(scene_names)} is {grid.width:,} x {grid.height:,} px, and the limit is "
            f"{MAX_GRID_SIDE_PX:,} px per side. Process it in parts with --bbox."
        )


def _project_bbox(bbox: shapely.Geometry, area: shapely.Geometry, crs: str) -> shapely.Geometry:
    """Project the part of `bbox` near `area` to `crs`. The rest of a large box may be outside the CRS's domain."""
    (area_lon_lat,) = reproject_geometries([area.segmentize(500)], crs, LON_LAT)
    area_lon_lat = unwrap_geometry(
        area_lon_lat, wrap_longitude(shapely.get_coordinates(area_lon_lat)[0, 0], bbox.centroid.x)
    )
    (projected_bbox,) = reproject_geometries([bbox & shapely.envelope(area_lon_lat).buffer(0.01)], LON_LAT, crs)
    if (area & projected_bbox).area < 1:
        raise DmgbenchError(
            f"--bbox covers {_format_bounds(bbox)}, but the scenes overlap on {_format_bounds(area_lon_lat)}. "
            "Specify west,south,east,north in degrees."
        )
    return projected_bbox


def _compute_lon_lat_extent(phase_acquisitions: Sequence[Acquisition], reference_lon: float) -> shapely.Geometry:
    return shapely.geometrycollections(
        np.concatenate([acquisition.compute_boundaries(LON_LAT, reference_lon) for acquisition in phase_acquisitions])
    ).envelope


def _format_bounds(geometry: shapely.Geometry) -> str:
    west, south, east, north = geometry.bounds
    return (
        f"longitude {wrap_longitude(west, 0):.4f} to {wrap_longitude(east, 0):.4f}, latitude {south:.4f} to {north:.4f}"
    )
