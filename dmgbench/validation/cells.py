"""Downsampling of an image to 2 m cells and 8 m blocks, shared by all image content checks."""

from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Image
from dmgbench.core.morphology import create_square_kernel

CELL_PX, BLOCK_CELLS = 4, 4
CELLS_PER_HECTARE = 2500
type BlockValues = NDArray[np.float32]


class CellImage:
    """An image downsampled to cells of `CELL_PX` pixels.

    Attributes:
        image: The full-resolution image.
        min_band: The minimum over the RGB bands of each cell.
        max_band: The maximum over the RGB bands of each cell.
        gradient: The 3 x 3 morphological gradient of `min_band`.
    """

    def __init__(self, image: Image) -> None:
        height, width = image.shape[:2]
        self.image = image
        self.red, self.green, self.blue = cv2.split(cv2.resize(image, (-(-width // CELL_PX), -(-height // CELL_PX))))
        self.min_band = np.minimum(np.minimum(self.red, self.green), self.blue)  # haze and cloud increase every band
        self.max_band = np.maximum(np.maximum(self.red, self.green), self.blue)
        self.gradient = np.asarray(
            cv2.morphologyEx(self.min_band, cv2.MORPH_GRADIENT, create_square_kernel(3)), np.uint8
        )

    @cached_property
    def contrast(self) -> BlockValues:
        return compute_neighborhood_means(self.gradient)

    @cached_property
    def brightness(self) -> BlockValues:
        return compute_neighborhood_means(self.max_band)


def to_pixel_area(cell_area: tuple[slice, slice]) -> tuple[slice, ...]:
    """Convert an area from cells to pixels.

    Args:
        cell_area: Row and column ranges in cells, with explicit starts and stops.

    Returns:
        The same ranges in pixels.
    """
    return tuple(slice(axis_slice.start * CELL_PX, axis_slice.stop * CELL_PX) for axis_slice in cell_area)


def compute_block_means(cell_values: NDArray) -> BlockValues:
    """Downsample cell values to blocks.

    Args:
        cell_values: One value for each cell.

    Returns:
        The mean over the cells of each block.
    """
    height, width = (-(-length_cells // BLOCK_CELLS) for length_cells in cell_values.shape)
    return cv2.resize(cell_values, (width, height), interpolation=cv2.INTER_AREA).astype(np.float32)


def compute_neighborhood_means(cell_values: NDArray) -> BlockValues:
    """Average cell values over 3 x 3 blocks, which span 24 m, about the size of a residential lot.

    Args:
        cell_values: One value for each cell.

    Returns:
        The mean over each block and its eight neighbors.
    """
    return np.asarray(cv2.blur(compute_block_means(cell_values), (3, 3)), np.float32)


def compute_correlation(first_vector: NDArray, second_vector: NDArray) -> float:
    """Compute the Pearson correlation of two vectors.

    Args:
        first_vector: A one-dimensional array.
        second_vector: An array of the same length.

    Returns:
        The correlation coefficient, or 0 if either vector is constant.
    """
    first_vector, second_vector = first_vector - first_vector.mean(), second_vector - second_vector.mean()
    return float(first_vector @ second_vector / max(np.linalg.norm(first_vector) * np.linalg.norm(second_vector), 1e-9))
