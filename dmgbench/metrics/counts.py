"""Confusion counts of one tile's prediction against its ground truth."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import DAMAGE_CLASSES, Damage, Mask
from dmgbench.core.events import parse_event_name
from dmgbench.core.morphology import label_components
from dmgbench.data.xbd.ground_truth import GroundTruth
from dmgbench.results.base import ConfusionCounts
from dmgbench.results.evaluation import TileCounts

MIN_MATCH_IOU = 0.1  # as in Gholami et al. 2022
type IntArray = NDArray[np.intp]


def compute_tile_counts(
    tile_name: str, ground_truth: GroundTruth, building_mask: Mask, damage_mask: Mask
) -> TileCounts:
    """Compute the pixel and object confusion counts of one tile.

    Args:
        tile_name: Identifier that is stored with the counts.
        ground_truth: Reference masks, with the same shape as the predicted masks.
        building_mask: Predicted mask that is nonzero on buildings.
        damage_mask: Predicted `Damage` value of each pixel.

    Returns:
        The tile's counts.
    """
    return MaskOverlay(ground_truth, building_mask, damage_mask).to_tile_counts(tile_name)


@dataclass(frozen=True)
class MaskComponents:
    """The 4-connected components of a building mask, labeled from 1."""

    run_labels: IntArray  # the component label of each run; 0 for the background
    area_px: IntArray
    damage_classes: IntArray  # the majority class of each component's classified pixels, or 0 if it has none


class MaskOverlay:
    """A joint run-length encoding of ground truth and predicted masks, with about 100 times fewer runs than pixels.

    Args:
        ground_truth: Reference masks, with the same shape as the predicted masks.
        building_mask: The predicted building mask.
        damage_mask: The predicted damage mask.
    """

    def __init__(self, ground_truth: GroundTruth, building_mask: Mask, damage_mask: Mask) -> None:
        self.truth = ground_truth
        packed_masks = ((ground_truth.damage * 8 + damage_mask) * 2 + ground_truth.buildings) * 2 + building_mask
        is_run_start = np.ones(packed_masks.shape, bool)
        np.not_equal(packed_masks[:, 1:], packed_masks[:, :-1], out=is_run_start[:, 1:])
        self.run_starts = np.flatnonzero(is_run_start)
        self.run_lengths = np.diff(self.run_starts, append=packed_masks.size)
        self.true_damage, self.predicted_damage = (
            self.get_run_values(ground_truth.damage),
            self.get_run_values(damage_mask),
        )
        self.true_components, self.predicted_components = (
            self._find_components(ground_truth.buildings, self.true_damage),
            self._find_components(building_mask, self.predicted_damage),
        )

    def get_run_values(self, image: NDArray[np.integer]) -> IntArray:
        """Return the value of an image at the start of each run.

        Args:
            image: An array with the masks' shape.

        Returns:
            One value for each run.
        """
        return image.ravel()[self.run_starts].astype(np.intp)

    def compute_histogram(self, row_indices: IntArray, column_indices: IntArray, shape: tuple[int, int]) -> IntArray:
        """Compute a two-dimensional histogram of the runs, weighted by run length.

        Args:
            row_indices: The histogram row of each run.
            column_indices: The histogram column of each run.
            shape: The histogram shape.

        Returns:
            The pixel count of each bin.
        """
        pixel_counts = np.bincount(row_indices * shape[1] + column_indices, self.run_lengths, shape[0] * shape[1])
        return pixel_counts.astype(np.intp).reshape(shape)

    def to_tile_counts(self, tile_name: str) -> TileCounts:
        """Compute the tile's confusion counts.

        As in the official scorer, predicted damage counts only inside predicted buildings, and only on pixels that
        have a true damage class.

        Args:
            tile_name: Identifier that is stored with the counts.

        Returns:
            The pixel and object counts.
        """
        is_true, is_predicted = self.true_components.run_labels > 0, self.predicted_components.run_labels > 0
        confusion_matrix = self.compute_histogram(
            self.true_damage, self.predicted_damage * is_predicted, (len(Damage), len(Damage))
        )
        return TileCounts(
            name=tile_name,
            event=parse_event_name(tile_name),
            pixels=self.truth.damage.size,
            building_pixels=_compute_confusion_counts(is_true, is_predicted, self.run_lengths),
            confusion=confusion_matrix[1:].tolist(),
            buildings=self._compute_object_counts(),
            unclassified_pixels=int(self.run_lengths @ (is_true & (self.true_damage == 0))),
            label_source=self.truth.source,
        )

    def _find_components(self, building_mask: Mask, run_damage_classes: IntArray) -> MaskComponents:
        label_count, labels = label_components(building_mask, connectivity=4)
        run_labels = self.get_run_values(labels)
        class_counts = self.compute_histogram(run_labels, run_damage_classes, (label_count, len(Damage)))[1:]
        return MaskComponents(run_labels, class_counts.sum(1), compute_majority_classes(class_counts))

    def _compute_object_counts(self) -> list[ConfusionCounts]:
        """Count objects. Damage is scored only on true buildings; an unmatched one is a false negative."""
        predicted_id_by_true_id = self._match_components()
        true_classes = self.true_components.damage_classes
        predicted_classes = np.zeros_like(true_classes)
        predicted_classes[list(predicted_id_by_true_id)] = self.predicted_components.damage_classes[
            list(predicted_id_by_true_id.values())
        ]
        predicted_classes[true_classes == 0] = 0
        localization_counts = (
            len(predicted_id_by_true_id),
            len(self.predicted_components.damage_classes) - len(predicted_id_by_true_id),
            len(true_classes) - len(predicted_id_by_true_id),
        )
        return [
            localization_counts,
            *(
                _compute_confusion_counts(
                    true_classes == damage_class, predicted_classes == damage_class, np.ones_like(true_classes)
                )
                for damage_class in DAMAGE_CLASSES
            ),
        ]

    def _match_components(self) -> dict[int, int]:
        """Match true components to predicted components one to one, greedily by descending IoU."""
        true_components, predicted_components = self.true_components, self.predicted_components
        is_overlap, predicted_count = (
            (true_components.run_labels > 0) & (predicted_components.run_labels > 0),
            max(len(predicted_components.area_px), 1),
        )
        pair_keys, pair_index_by_run = np.unique(
            ((true_components.run_labels - 1) * predicted_count + predicted_components.run_labels - 1)[is_overlap],
            return_inverse=True,
        )
        overlap_px = np.bincount(pair_index_by_run, self.run_lengths[is_overlap])
        true_ids, predicted_ids = np.divmod(pair_keys, predicted_count)
        iou = overlap_px / (
            true_components.area_px[true_ids] + predicted_components.area_px[predicted_ids] - overlap_px
        )
        match_order = np.argsort(-iou, kind="stable")[: np.count_nonzero(iou >= MIN_MATCH_IOU)]
        predicted_id_by_true_id: dict[int, int] = {}
        matched_ids = set()
        for true_id, predicted_id in zip(
            true_ids[match_order].tolist(), predicted_ids[match_order].tolist(), strict=True
        ):
            if true_id not in predicted_id_by_true_id and predicted_id not in matched_ids:
                predicted_id_by_true_id[true_id] = predicted_id
                matched_ids.add(predicted_id)
        return predicted_id_by_true_id


def compute_majority_classes(class_counts: IntArray) -> IntArray:
    """Find the most frequent damage class of each building.

    Args:
        class_counts: Each building's pixel counts for the `Damage` values 0 to 4.

    Returns:
        The majority class among the values 1 to 4, or 0 for a building with no such pixel.
    """
    damage_counts = class_counts[:, 1:]
    return (1 + damage_counts.argmax(1)) * damage_counts.any(1)


def _compute_confusion_counts(
    is_true: NDArray[np.bool_], is_predicted: NDArray[np.bool_], element_weights: IntArray
) -> ConfusionCounts:
    return (
        int(element_weights @ (is_true & is_predicted)),
        int(element_weights @ (is_predicted & ~is_true)),
        int(element_weights @ (is_true & ~is_predicted)),
    )
