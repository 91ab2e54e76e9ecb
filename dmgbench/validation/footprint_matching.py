"""Correlation of an image with building footprints. Unlike detected buildings, it also matches ruins."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import METRES_PER_PIXEL, Mask
from dmgbench.validation.alignment import (
    OFFSET_TOLERANCE_M,
    compute_cross_correlation,
    compute_feature_map,
    enhance_peaks,
)
from dmgbench.validation.cells import CELL_PX
from dmgbench.validation.occlusion import OcclusionAnalysis

SURFACE_RADIUS_CELLS = 48  # maximum shift in the correlation surface from which the noise level is estimated
MIN_MATCH_Z_SCORE = 4  # 99% of unrelated training tiles score below 3.7, and 95% of matching tiles above 5.3


def compute_footprint_feature_map(footprint_mask: Mask) -> NDArray[np.float32]:
    """Compute the features that `compute_feature_map` would find in an image of the footprints.

    Args:
        footprint_mask: A binary mask at the model resolution.

    Returns:
        The edge and local contrast channels of each cell.
    """
    height, width = (-(-length_px // CELL_PX) for length_px in footprint_mask.shape)
    coverage_fractions = cv2.resize(footprint_mask.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
    edge_strength = cv2.magnitude(
        cv2.Sobel(coverage_fractions, cv2.CV_32F, 1, 0), cv2.Sobel(coverage_fractions, cv2.CV_32F, 0, 1)
    )
    channels = edge_strength - edge_strength.mean(), coverage_fractions - cv2.blur(coverage_fractions, (5, 5))
    return np.dstack([channel / max(channel.std(), 1e-3) for channel in channels]).astype(np.float32)


def matches_footprints(samples: Sequence[tuple[OcclusionAnalysis, Mask]]) -> bool:
    """Test whether an image has edges along the footprints, within `OFFSET_TOLERANCE_M`.

    Args:
        samples: At least one analyzed patch of the image, each with its footprint mask.

    Returns:
        True if the summed cross-correlation has a significant peak.
    """
    correlation_surfaces = [
        compute_cross_correlation(
            [
                compute_footprint_feature_map(footprint_mask),
                compute_feature_map(analysis.cells.green, analysis.clear_cells),
            ],
            (SURFACE_RADIUS_CELLS, SURFACE_RADIUS_CELLS),
        )
        for analysis, footprint_mask in samples
    ]
    summed_surface = enhance_peaks(np.sum(correlation_surfaces, 0))
    margin_cells = SURFACE_RADIUS_CELLS - round(OFFSET_TOLERANCE_M / METRES_PER_PIXEL / CELL_PX)
    return bool(
        summed_surface[margin_cells:-margin_cells, margin_cells:-margin_cells].max()
        > MIN_MATCH_Z_SCORE * summed_surface.std()
    )
