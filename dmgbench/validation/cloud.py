"""Thick cloud detection. Level thresholds apply to a cell's minimum band, and were tuned on training tiles."""

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.morphology import Regions, apply_opening, create_square_kernel, dilate_mask
from dmgbench.validation.cells import CELLS_PER_HECTARE, CellImage

MIN_CLOUD_LEVEL, MIN_FRINGE_LEVEL, MIN_BRIGHT_CLOUD_LEVEL = 140, 95, 200
MAX_BAND_RANGE, MAX_RED_EXCESS = 42, 30  # levels above a cell's minimum band; cloud is less saturated than mud or sand
MAX_SMOOTH_GRADIENT, SHARP_EDGE_GRADIENT = 20, 50  # level differences between adjacent cells
MIN_CLOUD_WIDTH_CELLS, MIN_FRINGE_WIDTH_CELLS = 9, 5


def detect_thick_cloud(
    cells: CellImage, other_cells: CellImage, min_sharp_edged_area_cells: float
) -> NDArray[np.bool_]:
    """Detect thick cloud as bright, gray, featureless regions.

    A white roof also has these properties, but it has a sharp edge and appears on both dates.

    Args:
        cells: The image to analyze.
        other_cells: The image of the other date.
        min_sharp_edged_area_cells: The minimum area, in cells, at which a sharp-edged region can be cloud.

    Returns:
        The cloud mask, at cell resolution.
    """
    is_gray = (cells.max_band - cells.min_band <= MAX_BAND_RANGE) & (cells.red - cells.min_band <= MAX_RED_EXCESS)
    is_featureless = (cells.gradient <= MAX_SMOOTH_GRADIENT) & is_gray
    candidate_mask = apply_opening(is_featureless & (cells.min_band >= MIN_CLOUD_LEVEL), MIN_CLOUD_WIDTH_CELLS)
    if not candidate_mask.any():
        return candidate_mask
    regions = Regions(candidate_mask)
    mean_levels = regions.compute_means(cells.min_band)
    level_differences = mean_levels - regions.compute_means(other_cells.min_band)
    may_cover_both_dates = (mean_levels >= MIN_BRIGHT_CLOUD_LEVEL) & (regions.area >= 2 * CELLS_PER_HECTARE)
    is_cloud = np.where(
        compute_sharp_edge_fraction(regions, cells) < 0.35,
        (level_differences >= 40) | may_cover_both_dates,
        (level_differences >= 80) & (regions.area >= min_sharp_edged_area_cells),
    )
    if not is_cloud.any():
        return np.zeros_like(candidate_mask)
    fringe_regions = Regions(
        apply_opening(is_featureless & (cells.min_band >= MIN_FRINGE_LEVEL), MIN_FRINGE_WIDTH_CELLS)
    )
    return dilate_mask((fringe_regions.compute_means(is_cloud[regions.labels]) > 0)[fringe_regions.labels], 2)


def compute_sharp_edge_fraction(regions: Regions, cells: CellImage) -> NDArray[np.float64]:
    """Compute the fraction of each region's boundary that lies on a sharp edge.

    Args:
        regions: Regions at cell resolution.
        cells: The image that contains them.

    Returns:
        One fraction for each region label.
    """
    return regions.compute_boundary_means(cv2.dilate(cells.gradient, create_square_kernel(7)) > SHARP_EDGE_GRADIENT)
