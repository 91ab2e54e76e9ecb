"""Network feature maps, which are pooled per building so that the classifier can be refitted without imagery."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.instances import Instances


@dataclass(frozen=True)
class FeatureMap:
    """One feature map of a network.

    Attributes:
        values: Activations of shape (height / stride, width / stride, channels).
        stride: The side of a cell, in image pixels.
        projection: An optional (channels, features) matrix. It is applied after pooling, which is much cheaper.
    """

    values: NDArray[Any]
    stride: int
    projection: NDArray[np.float32] | None = None

    def get_region(self, rows: slice, columns: slice) -> NDArray[Any]:
        """Return the cells that cover a region of the image.

        Args:
            rows: The row range, in pixels.
            columns: The column range, in pixels.

        Returns:
            A view of `values`.
        """
        return self.values[to_cell_slice(rows, self.stride), to_cell_slice(columns, self.stride)]


@dataclass(frozen=True)
class FeatureMaps:
    """Feature maps that yield at most 256 features per building in total."""

    maps: Sequence[FeatureMap]

    def crop(self, rows: slice, columns: slice) -> "FeatureMaps":
        """Crop every map to a region of the image.

        Args:
            rows: The row range, in pixels.
            columns: The column range, in pixels.

        Returns:
            Views of the maps.
        """
        return FeatureMaps(
            [replace(feature_map, values=feature_map.get_region(rows, columns)) for feature_map in self.maps]
        )

    def create_zeros(self, height: int, width: int) -> "FeatureMaps":
        """Create zero-filled maps with the same strides, channels and projections.

        Args:
            height: The image height, in pixels.
            width: The image width, in pixels.

        Returns:
            Maps that cover an image of that size.
        """

        def allocate_values(feature_map: FeatureMap) -> NDArray[Any]:
            return np.zeros(
                (-(-height // feature_map.stride), -(-width // feature_map.stride), feature_map.values.shape[2]),
                feature_map.values.dtype,
            )

        return FeatureMaps([replace(feature_map, values=allocate_values(feature_map)) for feature_map in self.maps])

    def paste(self, source_maps: "FeatureMaps", rows: slice, columns: slice) -> None:
        """Copy other maps into a region of these maps, in place.

        Args:
            source_maps: Maps with the same layout and the size of the region.
            rows: The destination row range, in pixels.
            columns: The destination column range, in pixels.
        """
        for target_map, source_map in zip(self.maps, source_maps.maps, strict=True):
            target_map.get_region(rows, columns)[:] = source_map.values

    def sum_by_instance(self, instances: Instances, is_visible: NDArray[np.bool_] | None = None) -> NDArray[np.float32]:
        """Sum the features over the pixels of each building.

        Args:
            instances: Building instances in the image that the maps cover.
            is_visible: Which entries of `instances.pixels` to include, or None to include all.

        Returns:
            An array of shape (buildings, features).
        """
        pixel_indices, building_ids = instances.pixels, instances.ids
        if is_visible is not None:
            pixel_indices, building_ids = pixel_indices[is_visible], building_ids[is_visible]
        rows, columns = np.divmod(pixel_indices, instances.shape[1])
        counts_by_stride = {1: _CellPixelCounts(building_ids, rows, columns, np.ones(len(building_ids), np.float32))}
        for stride in sorted({feature_map.stride for feature_map in self.maps}):
            finer_stride = max(counts_by_stride)
            counts_by_stride[stride] = counts_by_stride[finer_stride].downsample(stride // finer_stride)
        return np.hstack(
            [
                counts_by_stride[feature_map.stride].sum_features(feature_map, instances.count)
                for feature_map in self.maps
            ]
        )


@dataclass(frozen=True)
class _CellPixelCounts:
    """The pixel count of each building in each cell of a grid. `downsample` sorts the entries by `ids`."""

    ids: NDArray[np.intp]
    rows: NDArray[np.intp]
    columns: NDArray[np.intp]
    pixel_counts: NDArray[np.float32]

    def downsample(self, factor: int) -> "_CellPixelCounts":
        rows, columns = self.rows // factor, self.columns // factor
        key_shape = [int(index.max(initial=0)) + 1 for index in (self.ids, rows, columns)]
        entry_keys = (self.ids * key_shape[1] + rows) * key_shape[2] + columns
        run_starts = np.flatnonzero(
            np.diff(entry_keys, prepend=-1)
        )  # run-length encoding reduces the input to the sort
        cell_keys, cell_index_by_run = np.unique(entry_keys[run_starts], return_inverse=True)
        building_ids, rows, columns = np.unravel_index(cell_keys, key_shape)
        pixel_counts = np.bincount(cell_index_by_run, np.add.reduceat(self.pixel_counts, run_starts)).astype(np.float32)
        return _CellPixelCounts(building_ids, rows, columns, pixel_counts)

    def sum_features(self, feature_map: FeatureMap, building_count: int) -> NDArray[np.float32]:
        cell_features = feature_map.values[self.rows, self.columns]
        feature_sums = np.zeros((building_count, cell_features.shape[1]), np.float32)
        building_boundaries = np.searchsorted(self.ids, np.arange(building_count + 1)).tolist()
        for building_id, cell_slice in enumerate(map(slice, building_boundaries, building_boundaries[1:])):
            feature_sums[building_id] = self.pixel_counts[cell_slice] @ cell_features[cell_slice]
        return feature_sums if feature_map.projection is None else feature_sums @ feature_map.projection


def to_cell_slice(pixel_range: slice, stride: int) -> slice:
    """Convert a pixel range to the range of grid cells that covers it.

    Args:
        pixel_range: A pixel range with an explicit start and stop.
        stride: The side of a cell, in pixels.

    Returns:
        The cell range.
    """
    return slice(pixel_range.start // stride, -(-pixel_range.stop // stride))
