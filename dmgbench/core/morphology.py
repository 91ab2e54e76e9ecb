"""Mask operations: connected component labeling, dilation, opening and resizing."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Mask


def label_components(mask: Mask, connectivity: int = 8) -> tuple[int, NDArray[np.int32]]:
    """Label the connected components of a mask.

    Args:
        mask: A two-dimensional array. Non-zero pixels are foreground.
        connectivity: Neighbors per pixel: 4, or 8 to include diagonals.

    Returns:
        The number of labels, including the background label 0, and the label image.
    """
    label_count, labels = cv2.connectedComponents(mask, connectivity=connectivity)
    return label_count, np.asarray(labels, np.int32)


def resize_mask(mask: NDArray, shape: tuple[int, ...]) -> Mask:
    """Resize a mask by nearest-neighbor interpolation aligned on pixel corners, which suits whole grid cells.

    Args:
        mask: A bool or uint8 mask.
        shape: The output height and width. Further entries are ignored.

    Returns:
        The resized mask, as uint8.
    """
    return np.asarray(cv2.resize(mask.view(np.uint8), shape[1::-1], interpolation=cv2.INTER_NEAREST), np.uint8)


def resample_mask(mask: Mask, shape: Sequence[int]) -> Mask:
    """Resize a mask by nearest-neighbor interpolation aligned on pixel centers.

    Args:
        mask: A uint8 array of shape (height, width).
        shape: The output height and width.

    Returns:
        The resized mask, or `mask` itself if it already has that shape.
    """
    if mask.shape == shape:
        return mask
    return np.asarray(cv2.resize(mask, shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT), np.uint8)


def create_square_kernel(side_px: int) -> Mask:
    """Create a square structuring element.

    Args:
        side_px: The side length, in pixels.

    Returns:
        An array of ones, of shape (side_px, side_px).
    """
    return np.ones((side_px, side_px), np.uint8)


def apply_opening(mask: NDArray, side_px: int) -> NDArray[np.bool_]:
    """Apply a morphological opening, which removes the parts of a mask that are narrower than `side_px`.

    Args:
        mask: A bool or uint8 mask.
        side_px: The side of the square structuring element, in pixels.

    Returns:
        The opened mask.
    """
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, create_square_kernel(side_px)).view(bool)


def dilate_mask(mask: NDArray, radius_px: int) -> NDArray[np.bool_]:
    """Dilate a mask with a square structuring element.

    Args:
        mask: A bool or uint8 mask.
        radius_px: The dilation distance, in pixels.

    Returns:
        The dilated mask.
    """
    return cv2.dilate(mask.view(np.uint8), create_square_kernel(2 * radius_px + 1)).view(bool)


class Regions:
    """The 8-connected components of a mask. Index 0 of each per-region array is the background.

    Attributes:
        count: The number of labels, including the background.
        labels: The label image.
        area: The pixel count of each region. It is 0 for the background.
    """

    def __init__(self, mask: NDArray[np.bool_]) -> None:
        self.count, self.labels = label_components(mask.view(np.uint8))
        self._pixel_indices = np.flatnonzero(mask)
        self._boundary_indices = np.flatnonzero(mask & dilate_mask(~mask, 1))
        self.area = np.bincount(self.labels.ravel()[self._pixel_indices], minlength=self.count)

    def compute_means(self, values: NDArray) -> NDArray[np.float64]:
        """Average an image over each region.

        Args:
            values: An array with the mask's shape.

        Returns:
            One mean for each label, with 0 for the background.
        """
        return self._compute_means_at(values, self._pixel_indices)

    def compute_boundary_means(self, values: NDArray) -> NDArray[np.float64]:
        """Average an image over the boundary pixels of each region.

        Args:
            values: An array with the mask's shape.

        Returns:
            One mean for each label, with 0 for the background.
        """
        return self._compute_means_at(values, self._boundary_indices)

    def _compute_means_at(self, values: NDArray, pixel_indices: NDArray[np.intp]) -> NDArray[np.float64]:
        region_ids = self.labels.ravel()[pixel_indices]
        region_sums = np.bincount(region_ids, values.ravel()[pixel_indices], self.count)
        return region_sums / np.maximum(np.bincount(region_ids, minlength=self.count), 1)
