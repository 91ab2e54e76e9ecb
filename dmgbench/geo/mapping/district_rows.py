"""Computes each district's imaged and visible fractions, and its counts of buildings without a footprint."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import shapely
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Mask
from dmgbench.core.threads import ParallelMap
from dmgbench.core.windows import Window
from dmgbench.geo.grid import Area, Geometries, Grid
from dmgbench.geo.mapping.unmatched_buildings import count_buildings_without_footprint
from dmgbench.geo.mapping.window_store import WindowResultStore
from dmgbench.geo.vectors.districts import Districts
from dmgbench.geo.vectors.geometries import repair_geometries
from dmgbench.geo.vectors.scanlines import convert_to_pixel_coordinates, rasterize_polygons
from dmgbench.results.scene import DamageCounts, DistrictRow


def build_district_rows(
    districts: Districts,
    overlap: shapely.Geometry,
    grid: Grid,
    windows: Sequence[Window],
    window_store: WindowResultStore,
    unmatched_buildings: NDArray[np.float64] | None,
    parallel_map: ParallelMap,
) -> list[DistrictRow]:
    """Build the district rows of a scene. `write_layers` fills in their `counts`.

    Args:
        districts: District boundaries and names.
        overlap: Overlap of the scenes in map coordinates.
        grid: Common pixel grid of the pre and post scenes.
        windows: All windows of the plan.
        window_store: Results of the processed windows.
        unmatched_buildings: `(n, 3)` x, y and `Damage` value of the buildings without a footprint, or None.
        parallel_map: Map function that processes the windows in parallel.

    Returns:
        One row per district, followed by one for the area outside all districts.
    """
    clipped_districts, imaged_fractions = districts.clip(overlap, grid.crs)
    measure_window = partial(_measure_visible_areas, shapely.STRtree(clipped_districts), grid, window_store)
    visible_areas = np.zeros(len(clipped_districts))  # windows that were not processed count as not visible
    for district_indices, areas_m2 in parallel_map(
        measure_window, [(window_index, windows[window_index].write_bounds) for window_index in window_store.indices]
    ):
        visible_areas[district_indices] += areas_m2
    clipped_areas = np.maximum(np.nan_to_num(shapely.area(clipped_districts)), 1e-9)
    visible_fractions = imaged_fractions * visible_areas / clipped_areas
    unmatched_counts: list[DamageCounts | None] = [None] * len(districts.names)
    if unmatched_buildings is not None:
        district_ids = districts.assign_ids(shapely.points(unmatched_buildings[:, :2]), grid.crs)  # type: ignore[arg-type]
        sort_indices = np.argsort(district_ids)
        buildings_by_district = np.split(
            unmatched_buildings[sort_indices],
            np.searchsorted(district_ids[sort_indices], np.arange(1, len(unmatched_counts))),
        )
        unmatched_counts = [
            count_buildings_without_footprint(district_buildings) for district_buildings in buildings_by_district
        ]

    def build_row(district_id: int) -> DistrictRow:
        has_fractions = district_id and np.isfinite(imaged_fractions[district_id - 1])
        return DistrictRow(
            district_id=district_id or None,
            name=districts.names[district_id],
            imaged_share=_round_significant(imaged_fractions[district_id - 1]) if has_fractions else None,
            seen_share=_round_significant(visible_fractions[district_id - 1]) if has_fractions else None,
            counts=DamageCounts.from_building_counts({}),
            without_footprint=unmatched_counts[district_id],
        )

    return [build_row(district_id) for district_id in (*range(1, len(districts.names)), 0)]


def _round_significant(fraction: float) -> float:
    """Round to four significant digits, so that a small fraction of a large district does not become 0."""
    return float(f"{fraction:.4g}")


def _measure_visible_areas(
    district_tree: shapely.STRtree, grid: Grid, window_store: WindowResultStore, index_and_bounds: tuple[int, Area]
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return the indices of the districts near a window, and their visible areas within its write bounds."""
    window_index, write_bounds = index_and_bounds
    district_indices = district_tree.query(window_polygon := grid.get_area_polygon(write_bounds))
    intersections = repair_geometries(shapely.intersection(district_tree.geometries[district_indices], window_polygon))
    areas_m2 = shapely.area(intersections)
    if (occlusion_mask := window_store[window_index].occlusion_mask) is not None:
        areas_m2 *= _compute_clear_fractions(
            convert_to_pixel_coordinates(intersections, grid, write_bounds), occlusion_mask
        )
    return district_indices, areas_m2


def _compute_clear_fractions(geometries: Geometries, occlusion_mask: Mask) -> NDArray[np.float64]:
    runs = rasterize_polygons(geometries, *occlusion_mask.shape)
    prefix_sums = np.concatenate([[0], np.cumsum(occlusion_mask.ravel() == 0)])  # cumulative count of clear pixels
    clear_counts = np.bincount(
        runs.ids, prefix_sums[runs.starts + runs.lengths] - prefix_sums[runs.starts], len(geometries)
    )
    return clear_counts / np.maximum(np.bincount(runs.ids, runs.lengths, len(geometries)), 1)
