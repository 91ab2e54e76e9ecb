"""Detection of the regions in which two co-registered images have no structure in common."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dmgbench.core.morphology import label_components, resize_mask
from dmgbench.validation.alignment import LOCAL_SEARCH_RADIUS_CELLS, enhance_peaks

BLOCK_SIDE_CELLS = 32  # 64 m
# Shapes of the block groups that are tested. The narrow shapes detect a region truncated by a window boundary.
GROUP_SHAPES = ((4, 4), (3, 5), (5, 3), (2, 8), (8, 2))
GROWTH_GROUP_SHAPE = (3, 3)
MAX_GROWTH_Z_SCORE = 4.0
MIN_VISIBLE_FRACTION = 0.6

type BoolMask = NDArray[np.bool_]


class MatchThresholds(NamedTuple):
    min_building_cells: int  # a block group with fewer building cells is not tested
    min_z_score: float  # a block group with a lower correlation peak is unmatched


# The median peak of a 4 x 4 group is 8.9 for training pairs, and 2.6 for unrelated tiles, of which 95% are below 3.5.
IMAGE_THRESHOLDS = MatchThresholds(60, 3.6)  # 60 cells are about three houses
FOOTPRINT_THRESHOLDS = MatchThresholds(400, 3.0)  # footprints correlate less, so about twelve houses are required


def iter_unmatched_regions(
    feature_maps: Sequence[NDArray[np.float32]],
    visible_cells: BoolMask,
    building_cells: BoolMask,
    thresholds: MatchThresholds,
) -> Iterator[BoolMask]:
    """Find the regions with buildings in which no translation of up to 16 m correlates the images.

    Water and forest often fail to correlate between two dates, so a region without buildings is not reported.

    Args:
        feature_maps: The cell features of the two images, from `compute_feature_map`.
        visible_cells: The cells that are visible in both images.
        building_cells: The visible cells that contain a building or a footprint.
        thresholds: `IMAGE_THRESHOLDS` or, if the first feature map shows footprints, `FOOTPRINT_THRESHOLDS`.

    Yields:
        A cell mask for each connected region.
    """
    visible_counts, building_counts = (
        _split_into_blocks(cell_mask).sum((2, 3)) for cell_mask in (visible_cells, building_cells)
    )
    group_shapes = [
        group_shape for group_shape in GROUP_SHAPES if np.less_equal(group_shape, visible_counts.shape).all()
    ]
    correlation_surfaces = _compute_block_correlations(feature_maps)
    seed_blocks = np.zeros(visible_counts.shape, bool)
    for group_shape in group_shapes:
        z_scores = _compute_peak_z_scores(_sum_groups(correlation_surfaces, group_shape))
        is_testable = (_sum_groups(building_counts, group_shape) >= thresholds.min_building_cells) & (
            _sum_groups(visible_counts, group_shape) > MIN_VISIBLE_FRACTION * np.prod(group_shape) * BLOCK_SIDE_CELLS**2
        )
        seed_blocks |= _select_member_blocks(is_testable & (z_scores < thresholds.min_z_score), group_shape)
    if not seed_blocks.any():
        return
    growth_shape = tuple(np.minimum(GROWTH_GROUP_SHAPE, seed_blocks.shape))
    is_weakly_correlated = _compute_peak_z_scores(_sum_groups(correlation_surfaces, growth_shape)) < MAX_GROWTH_Z_SCORE
    _, component_labels = label_components(
        (seed_blocks | _select_member_blocks(is_weakly_correlated, growth_shape)).view(np.uint8), 4
    )
    height, width = visible_cells.shape
    for component_label in np.unique(component_labels[seed_blocks]):
        region_mask = resize_mask(
            component_labels == component_label, tuple(np.multiply(component_labels.shape, BLOCK_SIDE_CELLS).tolist())
        )
        yield region_mask[:height, :width].view(bool) & visible_cells


def _split_into_blocks(cell_values: NDArray) -> NDArray:
    """Zero-pad `cell_values` and reshape it to (block rows, block columns, `BLOCK_SIDE_CELLS`, `BLOCK_SIDE_CELLS`)."""
    padded_values = np.pad(cell_values, [(0, -length % BLOCK_SIDE_CELLS) for length in cell_values.shape])
    return padded_values.reshape(
        len(padded_values) // BLOCK_SIDE_CELLS, BLOCK_SIDE_CELLS, -1, BLOCK_SIDE_CELLS
    ).swapaxes(1, 2)


def _compute_block_correlations(feature_maps: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    """Return the band-pass filtered circular cross-correlation of each block, with zero shift at its center."""
    pre_spectra, post_spectra = (
        np.fft.fft2(_split_into_blocks(feature_map.view(np.complex64)[..., 0])) for feature_map in feature_maps
    )
    return np.asarray(np.fft.ifft2(post_spectra * pre_spectra.conj() * _build_peak_filter()).real, np.float32)


@cache
def _build_peak_filter() -> NDArray[np.complex64]:
    """Return the spectrum of a filter that keeps narrow peaks, and moves zero shift to the center."""
    impulse = np.zeros((BLOCK_SIDE_CELLS, BLOCK_SIDE_CELLS), np.float32)
    impulse[BLOCK_SIDE_CELLS // 2, BLOCK_SIDE_CELLS // 2] = 1
    return np.asarray(np.fft.fft2(enhance_peaks(impulse)), np.complex64)


def _sum_groups(block_values: NDArray, group_shape: tuple[int, ...]) -> NDArray:
    """Sum `block_values` in a sliding window of `group_shape` blocks, along the first two axes."""
    for axis, length in enumerate(group_shape):
        block_values = np.asarray(sum(np.moveaxis(sliding_window_view(block_values, length, axis), -1, 0)))
    return block_values


def _select_member_blocks(is_selected_group: BoolMask, group_shape: tuple[int, ...]) -> BoolMask:
    return _sum_groups(np.pad(is_selected_group, [(length - 1,) * 2 for length in group_shape]), group_shape) > 0


def _compute_peak_z_scores(correlation_surfaces: NDArray[np.float32]) -> NDArray[np.float32]:
    center_index = BLOCK_SIDE_CELLS // 2
    shift_range = slice(center_index - LOCAL_SEARCH_RADIUS_CELLS, center_index + LOCAL_SEARCH_RADIUS_CELLS + 1)
    return correlation_surfaces[..., shift_range, shift_range].max((2, 3)) / (correlation_surfaces.std((2, 3)) + 1e-6)
