"""Merges a window's results from several views. Each building's statistics and imagery come from its selected view."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.buildings import BuildingStatistics
from dmgbench.core.damage_classes import Mask
from dmgbench.core.morphology import dilate_mask, resize_mask
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.data.codecs import decode_jpeg, encode_jpeg
from dmgbench.geo.grid import Area, get_area_shape
from dmgbench.geo.mapping.image_tiles import JPEG_QUALITY, Box, ImageTile
from dmgbench.geo.mapping.window_store import WindowResult, encode_occlusion_mask

BUILDING_MARGIN_PX = 24  # context around a building that is taken from the same view


def merge_views(
    window_results: Sequence[WindowResult],
    post_only_flags: Sequence[bool],
    view_indices: NDArray[np.intp],
    write_bounds: Area,
) -> WindowResult:
    """Merge the results of one window into a single result.

    Args:
        window_results: One result per view, starting with the one that defined the buildings.
        post_only_flags: For each result, whether its view has no pre scene.
        view_indices: Selected view of each building.
        write_bounds: Write bounds of the window.

    Returns:
        A result with merged statistics, occlusion mask, previews and tiles.
    """
    first_result = window_results[0]
    if len(window_results) == 1 and (view_indices == first_result.view).all():
        return first_result
    building_count, shape = len(view_indices), get_area_shape(write_bounds)
    # Index into `window_results` for each building. `len(window_results)` means that its view has no result.
    result_indices = np.full(building_count, len(window_results))
    for result_index, result in enumerate(window_results):
        result_indices[view_indices == result.view] = result_index
    statistics = BuildingStatistics.concatenate(
        [*(result.tally for result in window_results), _build_nodata_statistics(first_result.tally)]
    )
    occlusion_masks = np.stack(
        [np.zeros(shape, np.uint8) if (mask := result.occlusion_mask) is None else mask for result in window_results]
    )
    building_sources = first_result.runs.to_instances(shape, building_count).rasterize_values(
        (result_indices + 1) * (result_indices < len(window_results))
    )
    pixel_sources = np.where(
        building_sources,
        building_sources - 1,
        _select_background_sources(window_results, post_only_flags, occlusion_masks),
    )
    display_sources = pixel_sources.copy()
    for result_index in range(len(window_results)):
        display_sources[
            dilate_mask(building_sources == result_index + 1, BUILDING_MARGIN_PX) & (building_sources == 0)
        ] = result_index
    return replace(
        first_result,
        tally=statistics[result_indices * building_count + np.arange(building_count)],
        views=view_indices,
        hidden_png=encode_occlusion_mask(np.take_along_axis(occlusion_masks, pixel_sources[None], 0)[0]),
        previews=_merge_previews(window_results, display_sources),
        tiles=_merge_tiles(window_results, display_sources, write_bounds),
        post_unread=False,
    )


def _build_nodata_statistics(template_statistics: BuildingStatistics) -> BuildingStatistics:
    visibility_counts = np.zeros_like(template_statistics.visibility)
    visibility_counts[:, OcclusionReason.OUTSIDE] = template_statistics.visibility[:, OcclusionReason.OUTSIDE]
    visibility_counts[:, OcclusionReason.NO_DATA] = (
        template_statistics.area_px - visibility_counts[:, OcclusionReason.OUTSIDE]
    )
    return BuildingStatistics(
        visibility_counts, np.zeros_like(template_statistics.votes), np.zeros_like(template_statistics.features)
    )


def _select_background_sources(
    window_results: Sequence[WindowResult], post_only_flags: Sequence[bool], occlusion_masks: Mask
) -> Mask:
    """Return for each pixel the index of the first result in which it is clear, or else of the first with data."""
    penalties = (occlusion_masks > 0).astype(np.uint8) + (occlusion_masks == OcclusionReason.NO_DATA)
    if not post_only_flags[0]:  # prefer paired views where the pre scene is clear, because they detect haze best
        pre_occlusion_masks = [mask > 0 for result in window_results if (mask := result.pre_occlusion_mask) is not None]
        np.copyto(penalties, 3, where=np.array(post_only_flags)[:, None, None] & ~np.any(pre_occlusion_masks, 0))
    return penalties.argmin(0).astype(np.uint8)


def _merge_previews(window_results: Sequence[WindowResult], display_sources: Mask) -> list[np.ndarray]:
    post_previews = {
        result_index: result.previews[1]
        for result_index, result in enumerate(window_results)
        if len(result.previews) == 2
    }
    if not post_previews:
        return window_results[0].previews
    return [window_results[min(post_previews)].previews[0], _build_mosaic(post_previews, display_sources)]


def _merge_tiles(window_results: Sequence[WindowResult], display_sources: Mask, write_bounds: Area) -> list[ImageTile]:
    tiles_by_box: dict[Box, dict[int, ImageTile]] = {}
    for result_index, result in enumerate(window_results):
        for tile in result.tiles:
            tiles_by_box.setdefault(tile.box, {})[result_index] = tile
    tiles = []
    for (left, top, right, bottom), tiles_by_result_index in tiles_by_box.items():
        tile_sources = display_sources[
            top - write_bounds[0].start : bottom - write_bounds[0].start,
            left - write_bounds[1].start : right - write_bounds[1].start,
        ]
        tile = tiles_by_result_index[min(tiles_by_result_index)]
        if (tile_sources != min(tiles_by_result_index)).any():
            post_images = {
                result_index: decode_jpeg(source_tile.jpegs[1])
                for result_index, source_tile in tiles_by_result_index.items()
            }
            tile = replace(
                tile, jpegs=[tile.jpegs[0], encode_jpeg(_build_mosaic(post_images, tile_sources), JPEG_QUALITY)]
            )
        tiles.append(tile)
    return tiles


def _build_mosaic(images_by_result_index: dict[int, np.ndarray], display_sources: Mask) -> np.ndarray:
    mosaic = images_by_result_index[min(images_by_result_index)].copy()
    display_sources = resize_mask(np.ascontiguousarray(display_sources), mosaic.shape[:2])
    for result_index, image in images_by_result_index.items():
        np.copyto(mosaic, image, where=(display_sources == result_index)[..., None])
    return mosaic
