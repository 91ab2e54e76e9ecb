"""Confidence intervals and verdicts for the change of a score or a timing between two runs."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dmgbench.metrics.scores import SCORED_CLASS_NAMES, compute_f1, score_present_classes, stack_pixel_counts
from dmgbench.results.base import Interval
from dmgbench.results.comparison import Verdict
from dmgbench.results.evaluation import TileCounts
from dmgbench.results.speed import Timing

SIGNIFICANCE_LEVEL = 0.05  # two-sided, for all verdicts of a comparison together
MAX_BLOCK_COUNT = 10  # consecutive timing samples are correlated, so many samples are merged into this many blocks
WINSORIZED_FRACTION = 0.2  # fraction of the block medians that is clipped in each tail
INTEGRATION_STEP_COUNT = 20_000


def compute_confidence_level(verdict_count: int) -> float:
    """Apply the Bonferroni correction, so that the false positive rate does not grow with the size of a suite.

    Args:
        verdict_count: The number of scores and timings that get a verdict.

    Returns:
        The confidence level for each interval.
    """
    return 1 - SIGNIFICANCE_LEVEL / max(verdict_count, 1)


def compute_score_margin(
    base_tiles: Sequence[TileCounts],
    new_tiles: Sequence[TileCounts],
    metric_name: str,
    damage_classes: Sequence[str],
    confidence_level: float,
) -> float | None:
    """Compute the margin of error of a metric's change, from a paired jackknife over the tiles.

    A percentile bootstrap is not used, because its intervals have insufficient coverage for small tile counts.

    Args:
        base_tiles: The counts of the base run.
        new_tiles: The counts of the new run, for the same tiles in the same order.
        metric_name: One of `SCORED_CLASS_NAMES`. Any other value selects the score over `damage_classes`.
        damage_classes: The names of the damage classes in the score.
        confidence_level: Two-sided coverage probability of the interval, such as 0.95.

    Returns:
        Half the width of the confidence interval, or None for a single tile.
    """

    def compute_leave_one_out_values(tiles: Sequence[TileCounts]) -> NDArray[np.float64]:
        pixel_counts = stack_pixel_counts(tiles)
        pixel_counts = pixel_counts.sum(0) - pixel_counts
        if metric_name in SCORED_CLASS_NAMES:
            return compute_f1(pixel_counts[:, SCORED_CLASS_NAMES.index(metric_name)])
        return score_present_classes(pixel_counts, damage_classes)[1]

    if (degrees_of_freedom := len(base_tiles) - 1) < 1:
        return None
    differences = compute_leave_one_out_values(new_tiles) - compute_leave_one_out_values(base_tiles)
    return compute_t_quantile(confidence_level, degrees_of_freedom) * math.sqrt(degrees_of_freedom * differences.var())


def compute_slowdown(base_timing: Timing, new_timing: Timing, confidence_level: float) -> tuple[float, Interval | None]:
    """Compute the relative increase in the median time per pixel.

    The interval is that of Yuen's test on the samples' logarithms, which tolerates outliers and unequal variances.

    Args:
        base_timing: The base timing, with its samples.
        new_timing: The new timing, with its samples.
        confidence_level: Two-sided coverage probability of the interval, such as 0.95.

    Returns:
        The slowdown and its confidence interval, which is None if either timing has a single sample.
    """
    assert base_timing.pixels_per_second and new_timing.pixels_per_second
    time_ratio = base_timing.pixels_per_second / new_timing.pixels_per_second
    if min(len(base_timing.seconds), len(new_timing.seconds)) < 2:
        return time_ratio - 1, None
    variances, degrees_of_freedom = np.transpose(
        [_estimate_log_variance(timing.seconds) for timing in (base_timing, new_timing)]
    )
    welch_degrees_of_freedom = variances.sum() ** 2 / (variances**2 / degrees_of_freedom).sum()
    margin = compute_t_quantile(confidence_level, welch_degrees_of_freedom) * math.sqrt(variances.sum())
    margin_factor = math.exp(min(margin, 50))  # `margin` is capped at 50 so that `math.exp` cannot overflow
    return time_ratio - 1, (time_ratio / margin_factor - 1, time_ratio * margin_factor - 1)


def classify_change(loss: float, interval: Interval | None, tolerance: float, min_lower_bound: float) -> Verdict:
    """Decide whether a change is a regression.

    Args:
        loss: The drop in score or the slowdown. It is positive if the new run is worse.
        interval: The confidence interval of `loss`, if there is one.
        tolerance: The largest acceptable loss.
        min_lower_bound: The value that the whole interval must exceed for a regression.

    Returns:
        The verdict.
    """
    if loss > tolerance:
        return Verdict.REGRESSION if interval and interval[0] > min_lower_bound else Verdict.INCONCLUSIVE
    return Verdict.IMPROVEMENT if interval and interval[1] < -min_lower_bound else Verdict.WITHIN_TOLERANCE


def compute_t_quantile(confidence_level: float, degrees_of_freedom: float) -> float:
    """Compute the two-sided critical value of Student's t distribution.

    Args:
        confidence_level: Two-sided coverage probability, such as 0.95.
        degrees_of_freedom: At least 1.

    Returns:
        The value that the absolute t statistic exceeds with probability `1 - confidence_level`.
    """
    # With t = sqrt(degrees_of_freedom) * tan(angle), the density is proportional to a power of cos(angle).
    angles = np.linspace(0, np.pi / 2, INTEGRATION_STEP_COUNT + 1)
    cumulative_density = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees_of_freedom - 1))
    return math.sqrt(degrees_of_freedom) * math.tan(
        np.interp(confidence_level * cumulative_density[-1], cumulative_density, angles[1:])
    )


def _estimate_log_variance(sample_seconds: Sequence[float]) -> tuple[float, int]:
    """Return Yuen's squared standard error of the logarithms of the block medians, and its degrees of freedom."""
    sample_blocks = np.array_split(np.log(sample_seconds), min(len(sample_seconds), MAX_BLOCK_COUNT))
    block_medians = np.sort([np.median(block) for block in sample_blocks])
    trim_count = int(WINSORIZED_FRACTION * len(block_medians))
    untrimmed_count = len(block_medians) - 2 * trim_count
    winsorized_medians = block_medians.clip(block_medians[trim_count], block_medians[-1 - trim_count])
    variance = len(block_medians) * winsorized_medians.var() / (untrimmed_count * (untrimmed_count - 1))
    return max(float(variance), 1e-24), untrimmed_count - 1  # identical samples must not cause a division by zero
