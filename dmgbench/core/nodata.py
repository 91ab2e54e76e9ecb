"""Nodata fill in RGB images."""

import cv2
import numpy as np

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.morphology import apply_opening

MAX_BLACK_RGB, MIN_WHITE_RGB = np.full(3, 2.0), np.full(3, 250.0)  # with a tolerance for lossy compression
MIN_NODATA_WIDTH_PX = 13  # black shadows are narrower than this


def detect_black_nodata(image: Image) -> Mask:
    """Detect black nodata fill, as used by xBD and most exports.

    Args:
        image: RGB uint8 array of shape (height, width, 3).

    Returns:
        A mask that is 1 on black regions at least `MIN_NODATA_WIDTH_PX` wide.
    """
    black_mask = cv2.inRange(image, np.zeros_like(MAX_BLACK_RGB), MAX_BLACK_RGB)
    if cv2.countNonZero(black_mask):
        black_mask = apply_opening(black_mask, MIN_NODATA_WIDTH_PX).view(np.uint8)
    return (black_mask > 0).view(np.uint8)
