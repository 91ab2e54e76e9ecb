"""Writes the damage raster, the previews and the report's image tiles from the stored window results."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Damage, Image, Mask
from dmgbench.core.files import write_bytes
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.core.threads import ParallelMap
from dmgbench.data.codecs import encode_jpeg
from dmgbench.geo.grid import Area, Grid, clip_area, get_area_shape, get_relative_area
from dmgbench.geo.mapping.buildings import EXCLUDED, PIXEL_M2, Buildings
from dmgbench.geo.mapping.image_tiles import compute_preview_factor, remove_tiles, to_preview_area, write_tile
from dmgbench.geo.mapping.window_plan import WindowPlan
from dmgbench.geo.mapping.window_store import WindowResultStore
from dmgbench.geo.outputs.cog import CompressedTiles, compress_block, iter_block_areas
from dmgbench.geo.outputs.damage_raster import write_damage_raster
from dmgbench.results.scene import DAMAGE_NODATA, DAMAGE_TIF, POST_PREVIEW, PRE_PREVIEW, Coverage

HATCH_PX, HATCH_GRAY_LEVELS = 8, (112, 128)
PREVIEW_NAMES = (PRE_PREVIEW, POST_PREVIEW)
UNREAD = len(OcclusionReason) + 1  # index in the pixel counts, after the visible pixels and each occlusion reason


@dataclass(frozen=True)
class _ClassifiedWindow:
    index: int
    write_bounds: Area
    damage: NDArray[np.int8]  # `Damage` value or `EXCLUDED` of each building


def write_rasters(
    output_directory: Path,
    grid: Grid,
    plan: WindowPlan,
    window_store: WindowResultStore,
    buildings: Buildings,
    metadata: dict[str, str],
    parallel_map: ParallelMap,
) -> Coverage:
    """Write damage.tif, the preview images and the image tiles.

    Args:
        output_directory: Directory that contains the run's output files.
        grid: Common pixel grid of the pre and post scenes.
        plan: Window plan of the run.
        window_store: Results of the processed windows.
        buildings: Buildings of the scene, which provide the damage classes.
        metadata: Tags for damage.tif.
        parallel_map: Map function that processes the raster blocks and the previews in parallel.

    Returns:
        The visible, occluded and unread areas.

    Raises:
        DmgbenchError: If a file cannot be written.
    """
    pixel_counts = np.zeros(UNREAD + 1, np.int64)
    pixel_counts[[OcclusionReason.NO_DATA, UNREAD]] = round(plan.blank_m2 / PIXEL_M2), round(plan.unread_m2 / PIXEL_M2)
    remove_tiles(output_directory)

    def iter_compressed_blocks() -> Iterator[CompressedTiles]:
        render_block = partial(_render_block, output_directory, window_store)
        for tiles, block_counts in parallel_map(render_block, _iter_blocks(grid, plan, window_store, buildings)):
            pixel_counts[:] += block_counts
            yield tiles

    write_damage_raster(output_directory / DAMAGE_TIF, grid, iter_compressed_blocks(), metadata)
    list(parallel_map(partial(_write_preview, output_directory, grid, plan, window_store), range(len(PREVIEW_NAMES))))
    # The pixels of windows that were not processed are counted as outside the overlap.
    pixel_counts[OcclusionReason.OUTSIDE] += max(grid.width * grid.height - int(pixel_counts.sum()), 0)
    areas_km2 = (pixel_counts * PIXEL_M2 / 1e6).tolist()
    occluded_km2 = {reason.label: areas_km2[reason] for reason in OcclusionReason if areas_km2[reason]}
    return Coverage(seen_km2=areas_km2[0], hidden_km2=occluded_km2, unread_km2=areas_km2[UNREAD])


def _iter_blocks(
    grid: Grid, plan: WindowPlan, window_store: WindowResultStore, buildings: Buildings
) -> Iterator[tuple[Area, list[_ClassifiedWindow]]]:
    """Yield each block of the raster that processed windows intersect, with those windows."""
    windows = [
        _ClassifiedWindow(index, plan.windows[index].write_bounds, buildings.get_damage_classes(index))
        for index in window_store.indices
    ]
    window_tree = shapely.STRtree([_to_inner_box(window.write_bounds) for window in windows])
    for area in iter_block_areas(grid):
        if len(window_indices := window_tree.query(_to_inner_box(area))):
            yield area, [windows[window_index] for window_index in window_indices]


def _to_inner_box(area: Area) -> shapely.Polygon:
    """Return a box in pixel coordinates that does not touch those of adjacent areas."""
    rows, columns = area
    return shapely.box(columns.start, rows.start, columns.stop - 0.5, rows.stop - 0.5)


def _render_block(
    output_directory: Path, window_store: WindowResultStore, block: tuple[Area, list[_ClassifiedWindow]]
) -> tuple[CompressedTiles, NDArray[np.int64]]:
    """Return a block's compressed tiles and pixel counts, and write the image tiles of the windows that start in it."""
    area, windows = block
    block_mask, pixel_counts = np.full(get_area_shape(area), DAMAGE_NODATA, np.uint8), np.zeros(UNREAD + 1, np.int64)
    for window in windows:
        window_result, intersection = window_store[window.index], clip_area(window.write_bounds, area)
        window_area = get_relative_area(intersection, window.write_bounds)
        if not any(span.start for span in window_area):
            for tile in window_result.tiles:
                write_tile(output_directory, tile)
        damage_classes = window.damage.astype(np.intp)
        pixel_values = np.select(
            [damage_classes == EXCLUDED, damage_classes == Damage.NOT_ASSESSED], [0, DAMAGE_NODATA], damage_classes
        )
        instances = window_result.runs.to_instances(get_area_shape(window.write_bounds), len(pixel_values))
        damage_mask, occlusion_mask = (
            instances.rasterize_values(pixel_values)[window_area],
            window_result.occlusion_mask,
        )
        counts_by_reason = _apply_occlusion(
            damage_mask, None if occlusion_mask is None else occlusion_mask[window_area]
        )
        pixel_counts[1:UNREAD] += counts_by_reason[1:]
        pixel_counts[UNREAD if window_result.post_unread else 0] += counts_by_reason[0]
        block_mask[get_relative_area(intersection, area)] = damage_mask
    return compress_block(area, block_mask, DAMAGE_NODATA), pixel_counts


def _apply_occlusion(damage_mask: Mask, occlusion_mask: Mask | None) -> NDArray[np.intp]:
    """Set occluded pixels of `damage_mask` to nodata, and return the pixel counts: visible first, then by reason."""
    counts_by_reason = np.zeros(len(OcclusionReason) + 1, np.intp)
    if occlusion_mask is not None:
        is_occluded = occlusion_mask > 0
        damage_mask[is_occluded], reasons = DAMAGE_NODATA, occlusion_mask[is_occluded]
        counts_by_reason[1:] = [np.count_nonzero(reasons == value) for value in range(1, len(counts_by_reason))]
    counts_by_reason[0] = damage_mask.size - counts_by_reason.sum()
    return counts_by_reason


def _write_preview(
    output_directory: Path, grid: Grid, plan: WindowPlan, window_store: WindowResultStore, image_index: int
) -> None:
    """Write the pre (0) or post (1) preview: black where there is no imagery, and hatched where it was not read."""
    to_preview = partial(to_preview_area, downscale_factor=compute_preview_factor(grid))
    image = np.zeros((*get_area_shape(to_preview(np.s_[0 : grid.height, 0 : grid.width])), 3), np.uint8)
    for area in plan.unread_areas:
        _draw_hatching(image, to_preview(area))
    for window_result in window_store:
        preview_area = to_preview(plan.windows[window_result.index].write_bounds)
        if image_index < len(window_result.previews):
            image[preview_area] = window_result.previews[image_index]
        if image_index and window_result.post_unread:
            _draw_hatching(image, preview_area)
    write_bytes(output_directory / PREVIEW_NAMES[image_index], encode_jpeg(image, quality=85))


def _draw_hatching(image: Image, area: Area) -> None:
    stripe_indices = np.r_[area[0]] // HATCH_PX % 2  # horizontal and JPEG-block-aligned, to compress well
    image[area] = np.array(HATCH_GRAY_LEVELS, np.uint8)[stripe_indices, None, None]
