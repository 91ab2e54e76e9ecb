"""F1 scores and the xView2 score, computed from per-tile confusion counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from dmgbench.metrics.bootstrap import compute_bootstrap_sums, compute_percentile_interval, contains_zero
from dmgbench.results.evaluation import (
    METRIC_NAMES,
    Comparison,
    ModelScores,
    ScoreDifference,
    Scores,
    SupportedScore,
    TileCounts,
)

SCORED_CLASS_NAMES = METRIC_NAMES[:5]
MIN_COMPARISON_TILE_COUNT = 5  # with fewer tiles, the paired bootstrap has an excessive false positive rate
# A class is supported if it has this many true buildings, or this fraction of all classified true buildings.
MIN_SUPPORT_COUNT, MIN_SUPPORT_FRACTION = 10, 0.1


def score_tiles(tiles: Sequence[TileCounts], is_in_training_set: bool | None = None) -> Scores:
    """Compute the scores of a set of tiles from their pooled counts.

    Args:
        tiles: The confusion counts of at least one tile.
        is_in_training_set: Whether the tiles' event is in the model's training set, if known.

    Returns:
        The scores, with bootstrap confidence intervals if there are several tiles.
    """
    tile_counts = stack_pixel_counts(tiles)
    pooled_counts = tile_counts.sum(0)
    metric_values = compute_metrics(pooled_counts)
    true_pixel_counts = pooled_counts[:, 0] + pooled_counts[:, 2]
    bootstrap_counts = compute_bootstrap_sums(tile_counts) if len(tiles) > 1 else None
    intervals = (
        [] if bootstrap_counts is None else map(compute_percentile_interval, compute_metrics(bootstrap_counts).T)
    )
    object_counts = np.sum([tile.buildings for tile in tiles], 0)
    return Scores(
        **dict(zip(METRIC_NAMES, metric_values.tolist(), strict=True)),
        dmg_mean_present=float(score_present_classes(pooled_counts, SCORED_CLASS_NAMES[1:])[0])
        if true_pixel_counts[1:].any()
        else None,
        tiles=len(tiles),
        support=dict(zip(SCORED_CLASS_NAMES, true_pixel_counts.tolist(), strict=True)),
        predicted_building_pixels=int(pooled_counts[0, :2].sum()),
        intervals=dict(zip(METRIC_NAMES, intervals, strict=False)),
        building_f1={
            name: float(compute_f1(confusion_counts)) if confusion_counts[0] + confusion_counts[2] else None
            for name, confusion_counts in zip(SCORED_CLASS_NAMES, object_counts, strict=True)
        },
        seen=is_in_training_set,
        damaged_f1=_compute_damaged_f1(tiles),
        supported=_compute_supported_score(
            pooled_counts, bootstrap_counts, object_counts[1:, 0] + object_counts[1:, 2]
        ),
    )


def compare_models(first_scores: ModelScores, second_scores: ModelScores) -> Comparison:
    """Compare two models with a paired bootstrap.

    Args:
        first_scores: The first model's scores.
        second_scores: The second model's scores on the same tiles.

    Returns:
        The difference in xView2 score, and in supported score if the tiles have one.
    """
    score_pairs = [(first_scores, second_scores)]
    supported_difference = compute_score_difference(score_pairs) if first_scores.overall.supported else None
    return Comparison(
        first=first_scores.model,
        second=second_scores.model,
        supported=supported_difference,
        **asdict(compute_score_difference(score_pairs, use_official_score=True)),
    )


def compute_score_difference(
    score_pairs: Sequence[tuple[ModelScores, ModelScores]], use_official_score: bool = False
) -> ScoreDifference:
    """Compute the mean score difference of two models over one or more tile sets, with a paired bootstrap.

    Args:
        score_pairs: For each tile set, the scores of the first and the second model.
        use_official_score: Whether to compare the xView2 score instead of `Scores.ranking_score`.

    Returns:
        The first model's score minus the second's, with a confidence interval unless the tile count is insufficient.
    """

    def get_score(model_scores: ModelScores) -> float:
        return model_scores.overall.score if use_official_score else model_scores.overall.ranking_score

    def compute_bootstrap_scores(model_scores: ModelScores) -> NDArray[np.float64]:
        confusion_counts, supported_score = (
            compute_bootstrap_sums(stack_pixel_counts(model_scores.tile_counts)),
            model_scores.overall.supported,
        )
        return (
            score_present_classes(confusion_counts, supported_score.classes)[1]
            if supported_score and not use_official_score
            else compute_metrics(confusion_counts)[:, -1]
        )

    confidence_interval = None
    degrees_of_freedom = [first_scores.tiles - 1 for first_scores, _ in score_pairs]
    if all(degrees_of_freedom) and sum(degrees_of_freedom) >= MIN_COMPARISON_TILE_COUNT - 1:
        # Tile sets of equal size get the same resamples, so `np.roll` by `index` decorrelates them.
        confidence_interval = compute_percentile_interval(
            np.mean(
                [
                    np.roll(compute_bootstrap_scores(first_scores) - compute_bootstrap_scores(second_scores), index)
                    for index, (first_scores, second_scores) in enumerate(score_pairs)
                ],
                0,
            )
        )
    difference = float(
        np.mean([get_score(first_scores) - get_score(second_scores) for first_scores, second_scores in score_pairs])
    )
    return ScoreDifference(
        difference=difference, interval=confidence_interval, within_noise=contains_zero(confidence_interval)
    )


def stack_pixel_counts(tiles: Sequence[TileCounts]) -> NDArray[np.int64]:
    """Stack the per-class pixel confusion counts of tiles.

    Args:
        tiles: The counts of each tile.

    Returns:
        The true positives, false positives and false negatives of BLD-1 and DMG-0..3, of shape (tiles, 5, 3).
    """
    confusion_matrix = np.array([tile.confusion for tile in tiles], np.int64)
    true_positives = confusion_matrix[:, :, 1:].diagonal(axis1=1, axis2=2)
    damage_counts = np.stack(
        [true_positives, confusion_matrix[:, :, 1:].sum(1) - true_positives, confusion_matrix.sum(2) - true_positives],
        -1,
    )
    return np.concatenate([np.array([[tile.building_pixels] for tile in tiles]), damage_counts], 1)


def compute_metrics(confusion_counts: NDArray[Any]) -> NDArray[np.float64]:
    """Compute the xView2 metrics from confusion counts.

    Args:
        confusion_counts: Confusion counts of shape (..., 5, 3), as from `stack_pixel_counts`.

    Returns:
        An array of shape (..., 7), in the order of `METRIC_NAMES`.
    """
    class_f1 = compute_f1(confusion_counts)
    damage_f1 = compute_harmonic_mean(class_f1[..., 1:])
    return np.concatenate([class_f1, np.stack([damage_f1, compute_xview2_score(class_f1[..., 0], damage_f1)], -1)], -1)


def compute_f1(confusion_counts: NDArray[Any]) -> NDArray[np.float64]:
    """Compute F1 scores from confusion counts.

    Args:
        confusion_counts: True positives, false positives and false negatives, along the last axis.

    Returns:
        The F1 scores. As in the official scorer, the F1 is 0 if there is no true positive.
    """
    return 2 * confusion_counts[..., 0] / np.maximum(confusion_counts[..., 0] + confusion_counts.sum(-1), 1)


def compute_harmonic_mean(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Compute the harmonic mean, adding 1e-6 to each value as the official scorer does.

    Args:
        values: The values to average along the last axis.

    Returns:
        The harmonic means.
    """
    return values.shape[-1] / (1 / (values + 1e-6)).sum(-1)


def compute_xview2_score(localization_f1: Any, damage_f1: Any) -> Any:
    """Combine the localization and damage F1 into the xView2 score.

    Args:
        localization_f1: The localization F1, as a scalar or an array.
        damage_f1: The harmonic mean of the damage class F1 scores.

    Returns:
        Their weighted sum.
    """
    return 0.3 * localization_f1 + 0.7 * damage_f1


def score_present_classes(
    confusion_counts: NDArray[Any], class_names: Sequence[str]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Compute the score over those of the damage classes that occur in the ground truth.

    Args:
        confusion_counts: Confusion counts of shape (..., 5, 3).
        class_names: The names of the damage classes to include.

    Returns:
        The harmonic mean of their F1 scores, and the xView2 score that results from it.
    """
    selected_counts = confusion_counts[..., [SCORED_CLASS_NAMES.index(name) for name in class_names], :]
    is_present = selected_counts[..., ::2].any(-1)  # a class that a resample omits must not reduce its score to 0
    damage_f1 = is_present.sum(-1) / np.maximum((is_present / (compute_f1(selected_counts) + 1e-6)).sum(-1), 1e-6)
    return damage_f1, compute_xview2_score(compute_f1(confusion_counts[..., 0, :]), damage_f1)


def _compute_supported_score(
    confusion_counts: NDArray[Any], bootstrap_counts: NDArray[Any] | None, building_counts: NDArray[Any]
) -> SupportedScore | None:
    """Compute the supported score. Its classes depend only on the ground truth, so they are equal for all models."""
    has_support = confusion_counts[1:, ::2].any(-1) & (
        building_counts >= min(MIN_SUPPORT_COUNT, MIN_SUPPORT_FRACTION * building_counts.sum())
    )
    if has_support.all() or not has_support.any():
        return None
    class_names = [name for name, is_supported in zip(SCORED_CLASS_NAMES[1:], has_support, strict=True) if is_supported]
    damage_f1, score = map(float, score_present_classes(confusion_counts, class_names))
    confidence_interval = (
        None
        if bootstrap_counts is None
        else compute_percentile_interval(score_present_classes(bootstrap_counts, class_names)[1])
    )
    return SupportedScore(classes=class_names, dmg_mean=damage_f1, score=score, interval=confidence_interval)


def _compute_damaged_f1(tiles: Sequence[TileCounts]) -> float | None:
    confusion_matrix = np.sum([tile.confusion for tile in tiles], 0)
    true_positives, true_count = confusion_matrix[1:, 2:].sum(), confusion_matrix[1:].sum()
    return float(2 * true_positives / (true_count + confusion_matrix[:, 2:].sum())) if true_count else None
