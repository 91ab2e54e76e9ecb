"""Selects the windows to process: those with imagery or, with footprints, those near a footprint plus a sample."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import shapely
from numpy.typing import NDArray

from dmgbench.core.windows import GRID_PX, Window, plan_windows
from dmgbench.geo.grid import Area, Geometries, Grid, clip_area, count_pixels, expand_area, get_area_shape

FOOTPRINT_MARGIN_PX = 64  # context around a footprint that the report shows
SAMPLE_CELLS_PER_SIDE = 5
SAMPLE_WEIGHT = SAMPLE_CELLS_PER_SIDE**2  # inverse of the sampled fraction of each window
SAMPLE_MARGIN_PX = 32
# Skipping windows leaves gaps in the map and makes the count of buildings without a footprint an estimate, so it
# applies only if it saves at least `MIN_SKIPPED_PX` pixels and `MIN_SKIPPED_FRACTION` of all pixels.
MIN_SKIPPED_PX, MIN_SKIPPED_FRACTION = 6_000_000, 0.25


@dataclass(frozen=True)
class WindowPlan:
    """The windows of a scene, and which of them to process."""

    windows: list[Window]  # all windows of the grid; some may be cropped to their footprints
    selected_indices: list[int]  # windows to process
    sample_windows: dict[int, Window]  # a sampled cell of each cropped or skipped window, by window index
    unread_areas: list[Area]  # original write bounds of the cropped or skipped windows
    unread_m2: float  # overlap area that cropping and skipping exclude
    blank_m2: float  # overlap area in windows without imagery


def plan_scene_windows(
    grid: Grid,
    overlap: shapely.Geometry,
    window_size_px: int,
    has_imagery: Callable[[Area], bool],
    footprints: Geometries | None,
) -> WindowPlan:
    """Select every window in the overlap that may contain imagery or a footprint.

    Args:
        grid: Common pixel grid of the pre and post scenes.
        overlap: Overlap of the scenes in map coordinates.
        window_size_px: Maximum side length of a window.
        has_imagery: Returns whether an area may contain imagery.
        footprints: Footprints in the CRS of `grid`, or None.

    Returns:
        A plan without cropped or sampled windows.
    """
    windows = plan_windows(grid.height, grid.width, window_size_px)
    window_polygons = np.array([grid.get_area_polygon(window.write_bounds) for window in windows])
    shapely.prepare(overlap)
    is_in_overlap = shapely.intersects(overlap, window_polygons)
    has_content = np.array(
        [
            intersects_overlap and has_imagery(window.read_bounds)
            for intersects_overlap, window in zip(is_in_overlap, windows, strict=True)
        ]
    )
    if footprints is not None:
        has_content[shapely.STRtree(window_polygons).query(footprints)[1]] = True
    if not (is_in_overlap & has_content).any():  # the output writers require at least one window
        has_content[is_in_overlap.argmax()] = True
    blank_m2 = shapely.area(shapely.intersection(window_polygons[is_in_overlap & ~has_content], overlap)).sum()
    return WindowPlan(windows, np.flatnonzero(is_in_overlap & has_content).tolist(), {}, [], 0, float(blank_m2))


def restrict_plan_to_footprints(
    plan: WindowPlan, grid: Grid, overlap: shapely.Geometry, footprints: Geometries, receptive_field_px: int | None
) -> WindowPlan:
    """Skip the windows that are far from all footprints, and crop the others to their footprints.

    Args:
        plan: Plan from `plan_scene_windows`.
        grid: Common pixel grid of the pre and post scenes.
        overlap: Overlap of the scenes in map coordinates.
        footprints: Footprints in the CRS of `grid`.
        receptive_field_px: Distance within which pixels affect a prediction. If None, no window is cropped.

    Returns:
        The restricted plan, or `plan` if that would save less than `MIN_SKIPPED_PX` or `MIN_SKIPPED_FRACTION`.
    """
    footprint_tree, footprint_bounds = shapely.STRtree(footprints), shapely.bounds(footprints)
    cropped_windows: dict[int, Window | None] = {}
    for window_index in plan.selected_indices:
        window = plan.windows[window_index]
        nearby_indices = footprint_tree.query(
            grid.get_area_polygon(expand_area(window.write_bounds, FOOTPRINT_MARGIN_PX))
        )
        cropped_window = (
            _crop_window(
                window, grid.to_pixel_coordinates(footprint_bounds[nearby_indices].reshape(-1, 2)), receptive_field_px
            )
            if len(nearby_indices)
            else None
        )
        if cropped_window is None or count_pixels(cropped_window.read_bounds) < (
            1 - MIN_SKIPPED_FRACTION
        ) * count_pixels(window.read_bounds):
            cropped_windows[window_index] = cropped_window

    def compute_overlap_m2(window: Window | None) -> float:
        return 0 if window is None else (grid.get_area_polygon(window.write_bounds) & overlap).area

    skipped_pixel_count = sum(
        count_pixels(plan.windows[window_index].read_bounds)
        - (count_pixels(cropped_window.read_bounds) if cropped_window else 0)
        for window_index, cropped_window in cropped_windows.items()
    )
    total_pixel_count = sum(
        count_pixels(plan.windows[window_index].read_bounds) for window_index in plan.selected_indices
    )
    if skipped_pixel_count < max(MIN_SKIPPED_PX, MIN_SKIPPED_FRACTION * total_pixel_count):
        return plan
    selected_indices = [
        window_index for window_index in plan.selected_indices if cropped_windows.get(window_index, True)
    ]
    if not selected_indices:
        selected_indices = [cropped_windows.popitem()[0]]
    return replace(
        plan,
        windows=[cropped_windows.get(window_index) or window for window_index, window in enumerate(plan.windows)],
        selected_indices=selected_indices,
        sample_windows={
            window_index: _sample_window(plan.windows[window_index], window_index) for window_index in cropped_windows
        },
        unread_areas=[plan.windows[window_index].write_bounds for window_index in cropped_windows],
        unread_m2=sum(
            compute_overlap_m2(plan.windows[window_index]) - compute_overlap_m2(cropped_window)
            for window_index, cropped_window in cropped_windows.items()
        ),
    )


def _crop_window(window: Window, corners_px: NDArray[np.float64], receptive_field_px: int | None) -> Window | None:
    """Crop `window` around `corners_px` (columns, rows) at multiples of `GRID_PX`, so predictions do not change."""
    if receptive_field_px is None:
        return window
    first_cell, last_cell = (
        (corners_px.min(0) // GRID_PX).astype(int).tolist(),
        (corners_px.max(0) // GRID_PX).astype(int).tolist(),
    )
    rows, columns = (slice(first_cell[axis] * GRID_PX, (last_cell[axis] + 1) * GRID_PX) for axis in (1, 0))
    write_bounds = clip_area(expand_area((rows, columns), FOOTPRINT_MARGIN_PX), window.write_bounds)
    read_bounds = clip_area(
        expand_area((rows, columns), max(receptive_field_px, 2 * FOOTPRINT_MARGIN_PX)), window.read_bounds
    )
    return Window(read_bounds, write_bounds) if min(get_area_shape(write_bounds)) > 0 else None


def _sample_window(window: Window, seed: int) -> Window:
    """Select a random cell of `window`, with the same probability for every pixel in its write bounds.

    All samples have the same read size, so they can be batched and are compiled once.
    """
    read_spans, write_spans = [], []
    cell_indices = np.random.default_rng(seed).integers(SAMPLE_CELLS_PER_SIDE, size=2).tolist()
    for read_span, write_span, cell_index in zip(window.read_bounds, window.write_bounds, cell_indices, strict=True):
        grid_step_count = -(-(write_span.stop - write_span.start) // GRID_PX)
        start, stop = (
            write_span.start + grid_step_count * boundary_index // SAMPLE_CELLS_PER_SIDE * GRID_PX
            for boundary_index in (cell_index, cell_index + 1)
        )
        read_length_px = (
            -(-(read_span.stop - read_span.start) // (SAMPLE_CELLS_PER_SIDE * GRID_PX)) * GRID_PX + 2 * SAMPLE_MARGIN_PX
        )
        write_spans.append(slice(start, min(max(stop, start + 1), write_span.stop)))
        read_spans.append(slice(start - SAMPLE_MARGIN_PX, start - SAMPLE_MARGIN_PX + read_length_px))
    return Window((read_spans[0], read_spans[1]), (write_spans[0], write_spans[1]))
