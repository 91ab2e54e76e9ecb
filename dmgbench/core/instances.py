"""Building instances, stored as pixel indices with a building ID for each pixel."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Mask
from dmgbench.core.morphology import label_components


@dataclass(frozen=True)
class Instances:
    """The building pixels of an image, each with its building ID.

    Attributes:
        shape: The image shape.
        count: The number of buildings.
        pixels: The flat index of each building pixel, in ascending order unless buildings overlap.
        ids: The building ID of each pixel, from 0 to `count - 1`.
    """

    shape: tuple[int, ...]
    count: int
    pixels: NDArray[np.intp]
    ids: NDArray[np.intp]

    @classmethod
    def from_mask(cls, mask: Mask) -> "Instances":
        """Create one instance for each 4-connected component of a mask.

        Args:
            mask: A building mask, such as the ground truth. For a prediction, use `find_buildings`.

        Returns:
            The instances.
        """
        label_count, labels = label_components(mask, connectivity=4)
        pixel_indices = np.flatnonzero(mask > 0)
        return cls(mask.shape, label_count - 1, pixel_indices, labels.ravel()[pixel_indices].astype(np.intp) - 1)

    @classmethod
    def from_labels(cls, labels: NDArray[np.integer]) -> "Instances":
        """Create one instance for each distinct positive label.

        Args:
            labels: A label image, with 0 for the background.

        Returns:
            The instances, with IDs in ascending label order.
        """
        pixel_indices = np.flatnonzero(labels > 0)
        pixel_labels = labels.take(pixel_indices)
        is_present = np.zeros(pixel_labels.max(initial=0) + 1, bool)
        is_present[pixel_labels[find_run_starts(pixel_labels)]] = True
        return cls(labels.shape, int(is_present.sum()), pixel_indices, (np.cumsum(is_present) - 1).take(pixel_labels))

    @cached_property
    def _run_starts(self) -> NDArray[np.intp]:
        return find_run_starts(self.ids)

    @cached_property
    def area_px(self) -> NDArray[np.intp]:
        return sum_run_lengths(self.ids, self._run_starts, self.count)

    def sum_values(self, values: NDArray) -> NDArray[np.float64]:
        """Sum per-pixel values over each building.

        Runs are summed first to shorten the input to `bincount`, which holds the GIL.

        Args:
            values: One value for each entry of `pixels`.

        Returns:
            One sum for each building.
        """
        run_sums = np.add.reduceat(values, self._run_starts, dtype=np.float32) if len(values) else values
        return np.bincount(self.ids[self._run_starts], run_sums, self.count).astype(np.float64)

    def select(self, is_selected: NDArray[np.bool_]) -> "Instances":
        """Select a subset of the buildings.

        Args:
            is_selected: One flag for each building.

        Returns:
            The selected buildings, with consecutive IDs.
        """
        if is_selected.all():
            return self
        is_pixel_selected = is_selected[self.ids]
        return Instances(
            self.shape,
            int(is_selected.sum()),
            self.pixels[is_pixel_selected],
            (np.cumsum(is_selected) - 1)[self.ids[is_pixel_selected]],
        )

    def get_pixel_values(self, mask: Mask) -> Mask:
        """Return the values of a mask at the building pixels.

        Args:
            mask: An array with the image's shape.

        Returns:
            One value for each entry of `pixels`.
        """
        return mask.take(self.pixels)

    def compute_histograms(self, mask: Mask, class_count: int) -> NDArray[np.intp]:
        """Count the pixels of each class in each building.

        Args:
            mask: Per-pixel class indices, from 0 to `class_count - 1`.
            class_count: Number of histogram bins per building.

        Returns:
            Pixel counts of shape (count, class_count).
        """
        bin_indices = self.ids * class_count + self.get_pixel_values(mask)
        return np.bincount(bin_indices, minlength=self.count * class_count).reshape(self.count, class_count)

    def to_mask(self) -> Mask:
        """Return a mask that is 1 on building pixels and 0 elsewhere."""
        return self.rasterize_values(np.ones(self.count, np.uint8))

    def rasterize_values(self, values: NDArray[np.integer | np.bool_]) -> Mask:
        """Rasterize one value per building.

        Args:
            values: One value for each building, from 0 to 255.

        Returns:
            A mask with each building's value on its pixels and 0 elsewhere.
        """
        mask = np.zeros(self.shape, np.uint8)
        mask.ravel()[self.pixels] = values.astype(np.uint8).take(self.ids)
        return mask


def find_run_starts(values: NDArray[np.integer]) -> NDArray[np.intp]:
    """Find the start of each run of equal values.

    Args:
        values: A one-dimensional array.

    Returns:
        The start indices, in ascending order.
    """
    return np.flatnonzero(np.concatenate([np.ones(min(len(values), 1), bool), values[1:] != values[:-1]]))


def sum_run_lengths(values: NDArray[np.integer], run_starts: NDArray[np.intp], bin_count: int) -> NDArray[np.intp]:
    """Count the occurrences of each value by summing its run lengths.

    Args:
        values: A one-dimensional array of non-negative integers.
        run_starts: The result of `find_run_starts(values)`.
        bin_count: The minimum length of the result.

    Returns:
        The occurrence counts, indexed by value.
    """
    return np.bincount(values[run_starts], np.diff(run_starts, append=len(values)), bin_count).astype(np.intp)
