"""The fairness metrics of Zhang et al. 2022, computed from per-tile confusion counts."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from dmgbench.core.damage_classes import DAMAGE_CLASSES, Mask
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.events import get_hazard
from dmgbench.metrics.bootstrap import compute_bootstrap_sums, compute_percentile_interval, contains_zero
from dmgbench.metrics.scores import MIN_COMPARISON_TILE_COUNT, stack_pixel_counts
from dmgbench.results.base import Interval
from dmgbench.results.evaluation import TileCounts
from dmgbench.results.fairness import FAIRNESS_METRIC_NAMES, FairnessBlock, FairnessGap, GroupFairness

MIN_DENSE_FRACTION = 0.05
XVIEW2_CLASS_NAMES = ("building", *(damage_class.label for damage_class in DAMAGE_CLASSES))
type FloatArray = NDArray[np.float64]

_GROUP_KEY_FUNCTIONS: dict[str, Callable[[TileCounts], str]] = {
    "event": lambda tile: tile.event,
    "hazard": lambda tile: get_hazard(tile.event),
    "density": lambda tile: "dense" if _compute_building_fraction(tile) >= MIN_DENSE_FRACTION else "sparse",
}


def compute_damage_fairness(tile_counts: Sequence[TileCounts], group_by: str) -> FairnessBlock:
    """Compute fairness metrics over the xView2 classes: buildings, and the four damage classes on true building pixels.

    Args:
        tile_counts: The confusion counts of each tile.
        group_by: How to group the tiles: "event", "hazard" or "density".

    Returns:
        The metrics of each group, and the gap between groups.

    Raises:
        DmgbenchError: If `group_by` is not supported.
    """
    if group_by not in _GROUP_KEY_FUNCTIONS:
        raise DmgbenchError(f"Tiles cannot be grouped by {group_by!r}. Choose from: {', '.join(_GROUP_KEY_FUNCTIONS)}.")
    tiles_by_group = defaultdict(list)
    for tile in tile_counts:
        tiles_by_group[_GROUP_KEY_FUNCTIONS[group_by](tile)].append(tile)
    # The density gap is sparse minus dense, like the paper's rural minus urban.
    group_names = sorted(tiles_by_group, reverse=group_by == "density")
    fairness_block = compute_fairness(
        {name: stack_pixel_counts(tiles_by_group[name]) for name in group_names}, XVIEW2_CLASS_NAMES, group_by
    )
    return replace(fairness_block, dense_share=MIN_DENSE_FRACTION) if group_by == "density" else fairness_block


def compute_fairness(
    counts_by_group: Mapping[str, NDArray[Any]], class_names: Sequence[str], group_by: str = "group"
) -> FairnessBlock:
    """Compute the fairness metrics of groups of tiles.

    Args:
        counts_by_group: Each group's true positives, false positives and false negatives, of shape (tiles, classes, 3).
        class_names: The name of each class.
        group_by: The name of the grouping, which the result records.

    Returns:
        The metrics of each group that has labeled pixels and of their union, and the gap between groups.
    """
    labeled_counts = {name: tile_counts for name, tile_counts in counts_by_group.items() if tile_counts[..., ::2].any()}
    fairness_by_group, bootstrap_metrics = {}, {}
    for index, (name, tile_counts) in enumerate(labeled_counts.items()):
        # Groups of equal size get the same resamples, so `np.roll` by `index` decorrelates them.
        bootstrap_metrics[name] = np.roll(_bootstrap_fairness_metrics(tile_counts), index, 0)
        fairness_by_group[name] = _summarize_group(tile_counts, bootstrap_metrics[name], class_names)
    union_fairness = gap = worst_group = None
    if fairness_by_group:
        all_counts = np.concatenate(list(counts_by_group.values()))
        union_fairness = _summarize_group(all_counts, _bootstrap_fairness_metrics(all_counts), class_names)
    if len(fairness_by_group) > 1:
        ranked_names = sorted(fairness_by_group, key=lambda name: fairness_by_group[name].mean_iou)
        first_group, second_group = (
            fairness_by_group if len(fairness_by_group) == 2 else (ranked_names[0], ranked_names[-1])
        )
        gap = _compute_gap(
            first_group,
            second_group,
            fairness_by_group,
            bootstrap_metrics[first_group] - bootstrap_metrics[second_group],
        )
        worst_group = ranked_names[0] if gap.mean_iou else None
    unlabeled_names = [name for name in counts_by_group if name not in fairness_by_group]
    return FairnessBlock(
        by=group_by,
        groups=fairness_by_group,
        union=union_fairness,
        gap=gap,
        worst_served=worst_group,
        unlabelled_groups=unlabeled_names,
    )


def compute_class_confusion_counts(
    true_mask: Mask, predicted_mask: Mask, max_class: int, ignore_index: int = 0
) -> NDArray[np.int64]:
    """Compute the confusion counts of each class in a segmentation mask.

    Args:
        true_mask: The ground truth mask.
        predicted_mask: The predicted mask.
        max_class: The highest class index.
        ignore_index: The ground truth value whose pixels are excluded.

    Returns:
        True positives, false positives and false negatives, of shape (max_class + 1, 3).
    """
    class_count = max_class + 1
    bin_indices = true_mask.astype(np.uint16) * class_count + predicted_mask
    confusion_matrix = np.bincount(bin_indices.ravel(), minlength=class_count**2).reshape(class_count, class_count)
    confusion_matrix[ignore_index] = 0
    true_positives = confusion_matrix.diagonal()
    return np.stack(
        [true_positives, confusion_matrix.sum(0) - true_positives, confusion_matrix.sum(1) - true_positives], -1
    )


def compute_class_iou(confusion_counts: NDArray[Any]) -> FloatArray:
    """Compute the intersection over union (IoU) of each class.

    Args:
        confusion_counts: Confusion counts of shape (..., classes, 3).

    Returns:
        IoUs of shape (..., classes), with NaN for a class that is absent from the ground truth.
    """
    return np.where(
        confusion_counts[..., ::2].any(-1), confusion_counts[..., 0] / np.maximum(confusion_counts.sum(-1), 1), np.nan
    )


def compute_fairness_metrics(ious: FloatArray) -> FloatArray:
    """Compute the fairness metrics from per-class IoUs.

    Args:
        ious: IoUs of shape (..., classes), at least one of which is not NaN.

    Returns:
        An array of shape (..., 5), in the order of `FAIRNESS_METRIC_NAMES`.
    """
    sorted_ious = np.sort(ious)  # NaN sorts last
    present_count = np.isfinite(sorted_ious).sum(-1, keepdims=True)
    tail_count = np.maximum((3 * present_count + 5) // 10, 1)  # 30% of the classes, rounded: 2 of 7
    class_ranks = np.arange(ious.shape[-1])
    bottom_mean = sorted_ious.mean(-1, where=class_ranks < tail_count)
    top_mean = sorted_ious.mean(-1, where=(class_ranks >= present_count - tail_count) & (class_ranks < present_count))
    return np.stack(
        [np.nanmean(sorted_ious, -1), np.nanstd(sorted_ious, -1), sorted_ious[..., 0], bottom_mean, top_mean], -1
    )


def compute_gap_percent(first_value: float, second_value: float) -> float | None:
    """Compute the relative difference of two metric values.

    Args:
        first_value: The first group's value.
        second_value: The second group's value.

    Returns:
        `first_value - second_value` as a percentage of the larger value, or None if they are equal.
    """
    return None if first_value == second_value else 100 * (first_value - second_value) / max(first_value, second_value)


def _compute_building_fraction(tile: TileCounts) -> float:
    true_positives, _, false_negatives = tile.building_pixels
    return (true_positives + false_negatives) / tile.pixels


def _bootstrap_fairness_metrics(tile_counts: NDArray[Any]) -> FloatArray:
    """Return the metrics of each resample. They are NaN if it has no labeled pixel, or if there are too few tiles."""
    ious = compute_class_iou(compute_bootstrap_sums(tile_counts))
    bootstrap_metrics = np.full((len(ious), len(FAIRNESS_METRIC_NAMES)), np.nan)
    if len(tile_counts) >= MIN_COMPARISON_TILE_COUNT:
        is_valid = np.isfinite(ious).any(-1)
        bootstrap_metrics[is_valid] = compute_fairness_metrics(ious[is_valid])
    return bootstrap_metrics


def _compute_intervals(bootstrap_metrics: FloatArray) -> dict[str, Interval]:
    valid_metrics = bootstrap_metrics[np.isfinite(bootstrap_metrics[:, 0])]
    return {
        metric_name: compute_percentile_interval(metric_values)
        for metric_name, metric_values in zip(FAIRNESS_METRIC_NAMES, valid_metrics.T, strict=True)
        if metric_values.size
    }


def _summarize_group(
    tile_counts: NDArray[Any], bootstrap_metrics: FloatArray, class_names: Sequence[str]
) -> GroupFairness:
    ious = compute_class_iou(tile_counts.sum(0))
    return GroupFairness(
        **dict(zip(FAIRNESS_METRIC_NAMES, compute_fairness_metrics(ious).tolist(), strict=True)),
        intervals=_compute_intervals(bootstrap_metrics),
        tiles=len(tile_counts),
        class_iou={name: None if np.isnan(iou) else float(iou) for name, iou in zip(class_names, ious, strict=True)},
    )


def _compute_gap(
    first_group: str,
    second_group: str,
    fairness_by_group: Mapping[str, GroupFairness],
    bootstrap_differences: FloatArray,
) -> FairnessGap:
    value_pairs = {
        name: (getattr(fairness_by_group[first_group], name), getattr(fairness_by_group[second_group], name))
        for name in FAIRNESS_METRIC_NAMES
    }
    intervals = _compute_intervals(bootstrap_differences)
    return FairnessGap(
        **{name: first_value - second_value for name, (first_value, second_value) in value_pairs.items()},
        intervals=intervals,
        first=first_group,
        second=second_group,
        percent={name: compute_gap_percent(*value_pair) for name, value_pair in value_pairs.items()},
        within_noise=contains_zero(intervals.get("mean_iou")),
    )
