"""Confidence intervals from a bootstrap over tiles."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmgbench.results.base import Interval

RESAMPLE_COUNT = 1000


def compute_bootstrap_sums(tile_values: NDArray[Any]) -> NDArray[np.float64]:
    """Resample the tiles with replacement, and sum the values of each resample.

    The seed is fixed, so inputs with the same tile count get the same resamples and can be compared pairwise.

    Args:
        tile_values: An array with one entry per tile along its first axis.

    Returns:
        The sums, with `RESAMPLE_COUNT` entries along the first axis.
    """
    tile_count = len(tile_values)
    rng = np.random.default_rng(0)
    flat_values = tile_values.reshape(tile_count, -1).astype(np.float64)
    resample_sums = [
        np.bincount(tile_indices, minlength=tile_count) @ flat_values
        for tile_indices in rng.integers(tile_count, size=(RESAMPLE_COUNT, tile_count))
    ]
    return np.reshape(resample_sums, (RESAMPLE_COUNT, *tile_values.shape[1:]))


def compute_percentile_interval(resample_values: NDArray[np.float64]) -> Interval:
    """Compute a 95% percentile interval.

    Args:
        resample_values: A statistic of each resample.

    Returns:
        The 2.5th and 97.5th percentiles.
    """
    lower_limit, upper_limit = np.percentile(resample_values, (2.5, 97.5))
    return float(lower_limit), float(upper_limit)


def contains_zero(interval: Interval | None) -> bool | None:
    """Test whether a confidence interval contains zero, in which case a difference is not statistically significant.

    Args:
        interval: The confidence interval of a difference, or None if no test was run.

    Returns:
        Whether the interval contains zero, or None if `interval` is None.
    """
    return None if interval is None else interval[0] <= 0 <= interval[1]
