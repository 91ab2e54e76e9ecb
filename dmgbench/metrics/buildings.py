"""Object-level evaluation of the buildings that `infer` reports: counts, false positives and calibration."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.buildings import compute_building_statistics, is_building
from dmgbench.core.damage_classes import Damage
from dmgbench.core.prediction import Prediction
from dmgbench.metrics.counts import IntArray, MaskOverlay, compute_majority_classes
from dmgbench.results.evaluation import BuildingCounts, Calibration, ConfidenceBin

MIN_TRUE_OVERLAP = 0.1  # a predicted building with a smaller fraction on true buildings is a false positive
CONFIDENCE_BIN_COUNT = 10


@dataclass(frozen=True)
class BuildingEvaluation:
    """The true and predicted buildings of one tile.

    Attributes:
        true_classes: The damage class of each true building.
        predicted_classes: The damage class of each predicted building.
        is_true_positive: Whether each predicted building overlaps true buildings by at least `MIN_TRUE_OVERLAP`.
        confidence_bins: The result of `compute_confidence_bins`, or None if the prediction has no probabilities.
    """

    true_classes: IntArray
    predicted_classes: IntArray
    is_true_positive: NDArray[np.bool_]
    confidence_bins: NDArray[np.float64] | None = None


def evaluate_mask_buildings(overlay: MaskOverlay) -> BuildingEvaluation:
    """Evaluate saved masks, in which each component of at least `MIN_BUILDING_AREA_PX` is one building.

    Saved masks have no interior mask, so touching buildings cannot be separated.

    Args:
        overlay: The tile's ground truth and predicted masks.

    Returns:
        The evaluation, without confidence bins.
    """
    predicted_components = overlay.predicted_components
    overlap_px = overlay.compute_histogram(
        predicted_components.run_labels,
        np.sign(overlay.true_components.run_labels),
        (len(predicted_components.area_px) + 1, 2),
    )[1:, 1]
    is_large_enough = is_building(predicted_components.area_px)
    return BuildingEvaluation(
        _get_true_classes(overlay),
        predicted_components.damage_classes[is_large_enough],
        (overlap_px >= MIN_TRUE_OVERLAP * predicted_components.area_px)[is_large_enough],
    )


def evaluate_predicted_buildings(overlay: MaskOverlay, prediction: Prediction) -> BuildingEvaluation:
    """Evaluate the buildings of a model's prediction.

    Args:
        overlay: The tile's ground truth and predicted masks.
        prediction: The prediction that the masks come from.

    Returns:
        The evaluation, with confidence bins if the prediction has probabilities.
    """
    ground_truth, (instances, statistics) = overlay.truth, compute_building_statistics(prediction)
    is_true_positive = (
        instances.compute_histograms(ground_truth.buildings, 2)[:, 1] >= MIN_TRUE_OVERLAP * statistics.area_px
    )
    confidence_bins = None
    if prediction.probabilities is not None:
        true_classes = compute_majority_classes(instances.compute_histograms(ground_truth.damage, len(Damage)))
        is_evaluated = is_true_positive & (true_classes > 0) & (statistics.damage > 0)
        confidence_bins = compute_confidence_bins(
            statistics.probabilities.max(1)[is_evaluated], (statistics.damage == true_classes)[is_evaluated]
        )
    return BuildingEvaluation(_get_true_classes(overlay), statistics.damage, is_true_positive, confidence_bins)


def compute_confidence_bins(confidences: NDArray[np.float64], is_correct: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Group buildings into equal-width confidence bins.

    Args:
        confidences: The probability of each building's predicted class.
        is_correct: Whether each building's predicted class is correct.

    Returns:
        The building count, summed confidence and correct count of each bin, of shape (CONFIDENCE_BIN_COUNT, 3).
    """
    bin_indices = np.minimum(confidences * CONFIDENCE_BIN_COUNT, CONFIDENCE_BIN_COUNT - 1).astype(np.intp)
    return np.stack(
        [np.bincount(bin_indices, weights, CONFIDENCE_BIN_COUNT) for weights in (None, confidences, is_correct)], 1
    )


def count_buildings(tile_evaluations: Sequence[BuildingEvaluation]) -> BuildingCounts:
    """Count the true, predicted and false positive buildings of each damage class.

    Args:
        tile_evaluations: The evaluations of at least one tile.

    Returns:
        The counts over all tiles.
    """

    def count_by_class(class_arrays: list[IntArray]) -> list[int]:
        return list(map(int, np.bincount(np.concatenate(class_arrays), minlength=len(Damage))))

    return BuildingCounts(
        true=count_by_class([evaluation.true_classes for evaluation in tile_evaluations]),
        predicted=count_by_class([evaluation.predicted_classes for evaluation in tile_evaluations]),
        false=count_by_class(
            [evaluation.predicted_classes[~evaluation.is_true_positive] for evaluation in tile_evaluations]
        ),
    )


def measure_calibration(tile_evaluations: Sequence[BuildingEvaluation]) -> Calibration | None:
    """Compute the expected calibration error of the per-building confidence.

    Args:
        tile_evaluations: The evaluation of each tile.

    Returns:
        The calibration, or None if there are no probabilities or no evaluated buildings.
    """
    confidence_bins = sum(
        (evaluation.confidence_bins for evaluation in tile_evaluations if evaluation.confidence_bins is not None),
        np.zeros((CONFIDENCE_BIN_COUNT, 3)),
    )
    confidence_bins = confidence_bins[confidence_bins[:, 0] > 0]
    if not confidence_bins.size:
        return None
    building_counts, confidence_sums, correct_counts = confidence_bins.T
    return Calibration(
        ece=float(np.abs(confidence_sums - correct_counts).sum() / building_counts.sum()),
        buildings=int(building_counts.sum()),
        bins=[
            ConfidenceBin(int(building_count), confidence_sum / building_count, correct_count / building_count)
            for building_count, confidence_sum, correct_count in confidence_bins.tolist()
        ],
    )


def _get_true_classes(overlay: MaskOverlay) -> IntArray:
    """Return each true building's class, preferring polygon labels, which separate touching buildings."""
    polygon_classes = overlay.truth.polygon_damage_classes
    return overlay.true_components.damage_classes if polygon_classes is None else np.array(polygon_classes, np.intp)
