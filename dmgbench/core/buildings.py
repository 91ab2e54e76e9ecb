"""Building instance extraction and per-building damage classification."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import DAMAGE_CLASSES, Damage, Mask
from dmgbench.core.instances import Instances, find_run_starts, sum_run_lengths
from dmgbench.core.morphology import label_components
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.core.prediction import Prediction

MIN_BUILDING_AREA_PX = 16  # 4 square meters at 0.5 m per pixel
MIN_INTERIOR_AREA_PX = 32  # a smaller interior component does not seed a separate building instance


@dataclass(frozen=True)
class BuildingStatistics:
    """Per-building statistics. Every field is a sum, so the parts of a building that crosses a seam can be added.

    Attributes:
        visibility: Pixel counts for each building: visible pixels, then one column for each `OcclusionReason`.
        votes: Damage class probabilities summed over the visible pixels, of shape (count, 4).
        features: Features summed over the visible pixels. It has no columns if the prediction has no features.
    """

    visibility: NDArray[np.intp]
    votes: NDArray[np.float64]
    features: NDArray[np.float32]

    @classmethod
    def from_prediction(cls, instances: Instances, prediction: Prediction) -> "BuildingStatistics":
        """Aggregate a prediction over each building.

        Args:
            instances: Building instances whose pixel indices refer to `prediction`.
            prediction: The per-pixel prediction. If it has no probabilities, its one-hot damage classes are summed.

        Returns:
            Statistics with one row for each building.
        """
        class_weights: NDArray[np.bool_ | np.float32]
        if prediction.probabilities is None:
            class_weights = instances.get_pixel_values(prediction.damage) == np.array(DAMAGE_CLASSES)[:, None]
        else:
            rows = instances.pixels // instances.shape[1]
            columns = instances.pixels - rows * instances.shape[1]
            cell_indices = rows // prediction.stride * prediction.probabilities.shape[2] + columns // prediction.stride
            class_weights = prediction.probabilities.reshape(len(DAMAGE_CLASSES), -1).take(cell_indices, 1)
        is_visible, visibility = None, np.pad(instances.area_px[:, None], ((0, 0), (0, len(OcclusionReason))))
        if prediction.hidden is not None and (occlusion_reasons := instances.get_pixel_values(prediction.hidden)).any():
            is_visible, occluded_indices = occlusion_reasons == 0, np.flatnonzero(occlusion_reasons > 0)
            bin_indices = instances.ids[occluded_indices] * visibility.shape[1] + occlusion_reasons[occluded_indices]
            visibility += np.bincount(bin_indices, minlength=visibility.size).reshape(visibility.shape)
            visibility[:, 0] -= visibility[:, 1:].sum(1)
            class_weights[:, occluded_indices] = 0
        feature_maps = prediction.features
        features = (
            np.zeros((instances.count, 0), np.float32)
            if feature_maps is None
            else feature_maps.sum_by_instance(instances, is_visible)
        )
        return cls(
            visibility, np.stack([instances.sum_values(pixel_weights) for pixel_weights in class_weights], 1), features
        )

    @classmethod
    def concatenate(cls, parts: Sequence["BuildingStatistics"]) -> "BuildingStatistics":
        """Concatenate statistics along the building axis.

        Args:
            parts: Statistics of disjoint building sets. Missing features are filled with zeros.

        Returns:
            The rows of all `parts`, in order.
        """
        return cls(
            np.concatenate([part.visibility for part in parts]),
            np.concatenate([part.votes for part in parts]),
            np.concatenate(pad_feature_columns([part.features for part in parts])),
        )

    def __getitem__(self, index: slice | list[int] | NDArray) -> "BuildingStatistics":
        return BuildingStatistics(self.visibility[index], self.votes[index], self.features[index])

    def sum_by_group(self, group_indices: NDArray[np.intp]) -> "BuildingStatistics":
        """Sum the rows that belong to the same building.

        Args:
            group_indices: The output row of each row. Every index from 0 to the largest must occur.

        Returns:
            Statistics with one row for each group.
        """
        sort_order = np.argsort(group_indices, kind="stable")
        group_starts = np.flatnonzero(np.diff(group_indices[sort_order], prepend=-1))
        return BuildingStatistics(
            *(
                np.add.reduceat(values[sort_order], group_starts)
                for values in (self.visibility, self.votes, self.features)
            )
        )

    @cached_property
    def area_px(self) -> NDArray[np.intp]:
        return self.visibility.sum(1)

    @property
    def is_in_overlap(self) -> NDArray[np.bool_]:
        return self.visibility[:, OcclusionReason.OUTSIDE] < self.area_px

    @cached_property
    def occlusion_reasons(self) -> NDArray[np.intp]:
        """The most frequent `OcclusionReason` of each building that is at least half occluded, otherwise 0."""
        return np.where(2 * self.visibility[:, 0] > self.area_px, 0, 1 + self.visibility[:, 1:].argmax(1))

    @cached_property
    def probabilities(self) -> NDArray[np.float64]:
        return self.votes / np.maximum(self.votes.sum(1, keepdims=True), 1e-12)

    @cached_property
    def damage(self) -> NDArray[np.intp]:
        is_assessed = (self.occlusion_reasons == 0) & self.votes.any(1)
        return np.where(is_assessed, 1 + self.votes.argmax(1), Damage.NOT_ASSESSED)


def pad_feature_columns(feature_arrays: Sequence[NDArray]) -> list[NDArray]:
    """Pad feature arrays to the same column count, so that they can be added or concatenated.

    Args:
        feature_arrays: Arrays of shape (buildings, features). Those of skipped windows have no columns.

    Returns:
        The arrays, with zeros in place of each array that has no columns.
    """
    column_count = max(array.shape[1] for array in feature_arrays)
    return [array if array.shape[1] else np.zeros((len(array), column_count), array.dtype) for array in feature_arrays]


def label_buildings(prediction: Prediction) -> NDArray[np.int32]:
    """Compute a label image of the buildings.

    Args:
        prediction: The prediction. If it has an `interior` mask, touching buildings get separate labels.

    Returns:
        A positive label for each building pixel and 0 for the background. Labels may not be consecutive.
    """
    if not prediction.buildings.any():
        return np.zeros(prediction.buildings.shape, np.int32)
    label_count, labels = label_components(prediction.buildings, connectivity=4)
    if prediction.interior is None:
        return labels
    interior_count, interior_labels = label_components(prediction.interior & prediction.buildings, connectivity=4)
    pixel_indices = np.flatnonzero(prediction.buildings > 0)
    component_ids, interior_ids = labels.take(pixel_indices), interior_labels.take(pixel_indices)
    run_starts = find_run_starts(interior_ids)
    is_seed = sum_run_lengths(interior_ids, run_starts, interior_count) >= MIN_INTERIOR_AREA_PX
    is_seed[0] = False
    component_by_interior = np.zeros(interior_count, np.intp)
    component_by_interior[interior_ids[run_starts]] = component_ids[run_starts]
    needs_split = (np.bincount(component_by_interior[is_seed], minlength=label_count) > 1).take(component_ids)
    pixel_indices, interior_ids = pixel_indices[needs_split], interior_ids[needs_split]
    labels.ravel()[pixel_indices] = np.where(is_seed[interior_ids], label_count + interior_ids, 0)
    _propagate_labels(labels, pixel_indices[~is_seed[interior_ids]])
    return labels


def _propagate_labels(labels: NDArray[np.int32], pending_indices: NDArray[np.intp]) -> None:
    """Assign the nearest label to each pixel in `pending_indices`, in place, by iterative 4-connected dilation."""
    flat_labels, (height, width) = labels.ravel(), labels.shape
    rows, columns = np.divmod(pending_indices, width)
    neighbor_offsets = [-1 * (columns > 0), columns < width - 1, -width * (rows > 0), width * (rows < height - 1)]
    neighbor_indices = pending_indices + np.stack(neighbor_offsets)
    while pending_indices.size:
        flat_labels[pending_indices] = neighbor_labels = flat_labels[neighbor_indices].max(0)
        pending_indices, neighbor_indices = (
            pending_indices[neighbor_labels == 0],
            neighbor_indices[:, neighbor_labels == 0],
        )


def find_buildings(prediction: Prediction) -> Instances:
    """Extract the building instances of a prediction.

    This is the only definition of a building: counts, polygons and voting all use it. Scenes apply it across seams.

    Args:
        prediction: The per-pixel prediction.

    Returns:
        The instances with an area of at least `MIN_BUILDING_AREA_PX`.
    """
    instances = Instances.from_labels(label_buildings(prediction))
    return instances.select(is_building(instances.area_px))


def compute_building_statistics(prediction: Prediction) -> tuple[Instances, BuildingStatistics]:
    """Extract the buildings of a prediction and compute their statistics.

    Args:
        prediction: The per-pixel prediction. The result is cached on it.

    Returns:
        The building instances and their statistics.
    """
    if not prediction.statistics_cache:
        instances = find_buildings(prediction)
        prediction.statistics_cache.extend([instances, BuildingStatistics.from_prediction(instances, prediction)])
    return prediction.statistics_cache[0], prediction.statistics_cache[1]


def is_building(area_px: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Test whether components reach the minimum building area.

    Args:
        area_px: The area of each component, in pixels.

    Returns:
        True where `area_px` is at least `MIN_BUILDING_AREA_PX`.
    """
    return area_px >= MIN_BUILDING_AREA_PX


def remove_small_components(prediction: Prediction) -> Mask:
    """Remove components below `MIN_BUILDING_AREA_PX`, since each would require a full second-stage window.

    Args:
        prediction: The first-stage prediction.

    Returns:
        A mask of the building pixels to classify.
    """
    components = Instances.from_mask(prediction.buildings)
    return components.rasterize_values(is_building(components.area_px))


def classify_buildings(prediction: Prediction, occlusion_mask: Mask, vote: bool) -> Prediction:
    """Mark occluded buildings and pixels as not assessed, and optionally assign one class to each building.

    Args:
        prediction: Network output before voting and occlusion masking.
        occlusion_mask: The `OcclusionReason` of each pixel, or 0 where it is visible.
        vote: Whether to assign each building the class of highest summed probability and remove small components.

    Returns:
        The updated prediction, or `prediction` itself if nothing is occluded and `vote` is false.
    """
    has_occlusion = bool(occlusion_mask.any())
    if has_occlusion:
        prediction = replace(prediction, hidden=occlusion_mask)
    elif not vote:
        return prediction
    instances, statistics = compute_building_statistics(prediction)
    if vote:
        building_mask, damage_mask = instances.to_mask(), instances.rasterize_values(statistics.damage)
    else:
        building_mask, damage_mask = (
            prediction.buildings,
            prediction.damage * (instances.rasterize_values(statistics.occlusion_reasons > 0) == 0),
        )
    classified_prediction = replace(
        prediction,
        buildings=building_mask,
        damage=damage_mask * (occlusion_mask == 0) if has_occlusion else damage_mask,
    )
    classified_prediction.statistics_cache.extend(prediction.statistics_cache)
    return classified_prediction
