"""Throughput, latency and cost statistics, computed from timing samples."""

import numpy as np
from msgspec.structs import replace

from dmgbench.core.damage_classes import PIXELS_IN_1000_KM2
from dmgbench.results.speed import Timing

MAX_RELATIVE_IQR = 0.1


def add_timing_statistics(timing: Timing, price_per_hour: float | None = None) -> Timing:
    """Compute every statistic of a timing from its samples.

    Args:
        timing: A timing whose `seconds`, `pixels_per_sample`, `latency_seconds` and `usage` are set.
        price_per_hour: The hourly price of the machine, if known.

    Returns:
        A copy of `timing` with the statistics. Throughput is based on the median duration. A timing without samples
        is returned unchanged.
    """
    if not (timing.seconds and timing.pixels_per_sample):
        return timing
    lower_quartile_s, median_s, upper_quartile_s = np.percentile(timing.seconds, (25, 50, 75)).tolist()
    relative_iqr = (upper_quartile_s - lower_quartile_s) / median_s if len(timing.seconds) > 1 else None
    seconds_per_pixel = median_s / timing.pixels_per_sample
    seconds_per_1000_km2 = PIXELS_IN_1000_KM2 * seconds_per_pixel
    latency_p50_s, latency_p99_s = (
        np.percentile(timing.latency_seconds, (50, 99)).tolist() if timing.latency_seconds else (None, None)
    )
    return replace(
        timing,
        pixels_per_second=1 / seconds_per_pixel,
        spread=relative_iqr,
        noisy=relative_iqr is None or relative_iqr > MAX_RELATIVE_IQR,
        joules_per_megapixel=timing.usage.gpu_watts and timing.usage.gpu_watts * seconds_per_pixel * 1e6,
        seconds_per_1000_km2=seconds_per_1000_km2,
        cost_per_1000_km2=None if price_per_hour is None else seconds_per_1000_km2 / 3600 * price_per_hour,
        latency_p50_seconds=latency_p50_s,
        latency_p99_seconds=latency_p99_s,
    )
