"""Detection of contrast loss relative to the other date: night, smoke, shadow, constant fill and thin cloud.

The thresholds were tuned on training tiles, where `slim` and `fast` start to make errors once haze reduces the
contrast ratio below 0.3, or darkness reduces it below 0.25.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.morphology import Regions, apply_opening, create_square_kernel, dilate_mask, resize_mask
from dmgbench.validation.cells import (
    BlockValues,
    CellImage,
    compute_block_means,
    compute_correlation,
    compute_neighborhood_means,
)

MIN_CONTRAST_RATIO, MIN_DARK_RATIO = 0.3, 0.25  # relative to the other date; `MIN_DARK_RATIO` applies to dark blocks
LOW_CONTRAST_THRESHOLD, FLAT_CONTRAST_THRESHOLD, MIN_TEXTURED_CONTRAST = 16, 5, 12  # in gray levels
FILL_CONTRAST_THRESHOLD = 0.5
HYSTERESIS_FACTOR = 1.5  # multiplies the contrast threshold next to a low-contrast region
NIGHT_THRESHOLD, DARK_THRESHOLD = 20, 50  # thresholds on `CellImage.brightness`
# `THIN_CLOUD_MIN_LEVEL` applies to the darkest cells of a block.
THIN_CLOUD_CONTRAST_RATIO, THIN_CLOUD_MIN_LEVEL = 0.55, 115
CLOUD_SEARCH_RADIUS_BLOCKS, MIN_WIDTH_BLOCKS = 8, 5  # a single roof is narrower than `MIN_WIDTH_BLOCKS`
DEFAULT_CONTRAST, DEFAULT_BRIGHTNESS = 12, 80  # values of low-texture ground, used where the other date has no data
# `DEFAULT_PALE_CONTRAST` applies to ground as bright as smoke, where few buildings have less than 0.3 of that contrast.
MIN_PALE_LEVEL, DEFAULT_PALE_CONTRAST = 90, 27

type BoolMask = NDArray[np.bool_]


def detect_low_contrast(
    cells: CellImage, other_cells: CellImage, has_data: BoolMask, other_has_data: BoolMask, min_area_blocks: float
) -> BoolMask | None:
    """Detect regions with much lower contrast or brightness than on the other date.

    Args:
        cells: The image to analyze.
        other_cells: The image of the other date.
        has_data: The blocks of `cells` that are unaffected by nodata.
        other_has_data: The blocks of `other_cells` that are unaffected by nodata.
        min_area_blocks: The minimum area of a region.

    Returns:
        The low-contrast mask at cell resolution, or None if there is no candidate block.
    """
    contrast, brightness = cells.contrast, cells.brightness
    if other_has_data.all() and not _has_candidate_blocks(cells, other_cells):
        return None
    is_pale = (
        ~other_has_data
        if other_has_data.all()
        else ~other_has_data & (compute_neighborhood_means(cells.min_band) >= MIN_PALE_LEVEL)
    )
    reference_contrast = np.where(
        other_has_data, other_cells.contrast, np.where(is_pale, DEFAULT_PALE_CONTRAST, DEFAULT_CONTRAST)
    )
    reference_brightness = np.where(other_has_data, other_cells.brightness, DEFAULT_BRIGHTNESS)
    is_dark = brightness < DARK_THRESHOLD
    contrast_threshold = np.minimum(
        reference_contrast * np.where(is_dark, MIN_DARK_RATIO, MIN_CONTRAST_RATIO), LOW_CONTRAST_THRESHOLD
    )
    is_low_contrast = (contrast < contrast_threshold) | (
        brightness < np.minimum(reference_brightness * MIN_DARK_RATIO, NIGHT_THRESHOLD)
    )
    if _is_sunlit(cells):  # calm water is dark and smooth, but has no texture on either date and no buildings
        is_low_contrast &= (reference_contrast >= MIN_TEXTURED_CONTRAST) | (
            contrast < FILL_CONTRAST_THRESHOLD
        ) & ~is_dark
    is_weak_candidate = is_low_contrast | (
        contrast < np.maximum(HYSTERESIS_FACTOR * contrast_threshold, FLAT_CONTRAST_THRESHOLD)
    )
    is_low_contrast = apply_opening(is_low_contrast & has_data, 2) & apply_opening(is_weak_candidate, MIN_WIDTH_BLOCKS)
    if not is_low_contrast.any():
        return None
    is_colored = _is_mud_or_water(cells) & ~is_pale
    if np.median(other_cells.gradient):  # if the other date has sensor noise, a noise-free block is fill and not mud
        is_colored &= contrast >= FILL_CONTRAST_THRESHOLD
    if not _is_texture_preserved(cells, other_cells, is_low_contrast & is_colored):
        is_low_contrast &= ~is_colored
    regions = Regions(dilate_mask(is_low_contrast, 3) & is_weak_candidate)
    selected_block_mask = ((regions.compute_means(is_low_contrast) > 0) & (regions.area >= min_area_blocks))[
        regions.labels
    ]
    # The contrast of a border block includes the adjacent clear ground, so border cells are tested individually.
    interior_mask, border_mask = (
        resize_mask(block_mask, cells.gradient.shape).view(bool)
        for block_mask in (selected_block_mask, dilate_mask(selected_block_mask, 2))
    )
    return interior_mask | border_mask & apply_opening(cells.gradient < 2 * FLAT_CONTRAST_THRESHOLD, 5)


def detect_thin_cloud(cells: CellImage, other_cells: CellImage, thick_cloud_mask: BoolMask) -> BoolMask:
    """Detect thin cloud around thick cloud.

    A block qualifies if it is brighter than on the other date, and has either lower contrast or no dark cells.

    Args:
        cells: The image to analyze.
        other_cells: The image of the other date.
        thick_cloud_mask: The result of `detect_thick_cloud`.

    Returns:
        The thin cloud mask, at block resolution.
    """
    level_difference = compute_neighborhood_means(cells.min_band) - compute_neighborhood_means(other_cells.min_band)
    local_minimum = compute_block_means(cv2.erode(cells.min_band, create_square_kernel(5)))
    is_hazy = (level_difference > 25) & (cells.contrast < other_cells.contrast * THIN_CLOUD_CONTRAST_RATIO)
    is_hazy |= (level_difference > 50) & (local_minimum >= THIN_CLOUD_MIN_LEVEL)
    cloud_block_mask = resize_mask(thick_cloud_mask, is_hazy.shape).view(bool)
    regions = Regions(cloud_block_mask | is_hazy & dilate_mask(cloud_block_mask, CLOUD_SEARCH_RADIUS_BLOCKS))
    return (regions.compute_means(cloud_block_mask) > 0)[regions.labels] & is_hazy


def detect_shadow(cells: CellImage, other_cells: CellImage) -> BoolMask:
    """Detect dark blocks in an image that is otherwise sunlit.

    Args:
        cells: The image to analyze.
        other_cells: The image of the other date. A shadow has less than half its brightness.

    Returns:
        The shadow mask, at block resolution.
    """
    is_dark = (cells.brightness < DARK_THRESHOLD) & (cells.brightness < other_cells.brightness / 2)
    return is_dark & _is_sunlit(cells)


def _has_candidate_blocks(cells: CellImage, other_cells: CellImage) -> bool:
    """Test a necessary condition of `detect_low_contrast`, which is faster and false for most images."""
    contrast_threshold = np.minimum(other_cells.contrast * MIN_CONTRAST_RATIO, LOW_CONTRAST_THRESHOLD)
    return bool(apply_opening((cells.contrast < contrast_threshold) | (cells.brightness < NIGHT_THRESHOLD), 2).any())


def _is_sunlit(cells: CellImage) -> bool:
    return bool(np.mean(cells.brightness >= DARK_THRESHOLD) > 0.02)


def _is_mud_or_water(cells: CellImage) -> BoolMask:
    """Flag blocks with the color of a flood or landslide, whose low contrast indicates damage and not occlusion."""
    min_band_level: BlockValues = compute_neighborhood_means(cells.min_band)
    is_brown = compute_neighborhood_means(cells.red) - min_band_level > 30
    return (is_brown | (min_band_level < 0.8 * cells.brightness)) & (cells.brightness >= DARK_THRESHOLD)


def _is_texture_preserved(cells: CellImage, other_cells: CellImage, block_mask: BoolMask) -> bool:
    """Test whether the texture in `block_mask` correlates between the dates, as it does under tinted smoke but not mud.

    Only the signs of the band-pass response are compared, because the shoreline would dominate its magnitude.
    """
    block_mask = ~dilate_mask(~block_mask, 2)
    if np.count_nonzero(block_mask) < 2 * MIN_WIDTH_BLOCKS**2:  # too few blocks for a reliable correlation
        return False
    cell_mask = resize_mask(block_mask, cells.min_band.shape).view(bool)
    signs, other_signs = (
        np.sign(
            cv2.boxFilter(min_band_level, cv2.CV_32F, (3, 3)) - cv2.boxFilter(min_band_level, cv2.CV_32F, (11, 11))
        )[cell_mask]
        for min_band_level in (cells.min_band, other_cells.min_band)
    )
    min_correlation = np.clip(20 / np.sqrt(len(signs)), 0.08, 0.15)  # chance correlation decreases with the area
    return bool(compute_correlation(signs, other_signs) > min_correlation)
