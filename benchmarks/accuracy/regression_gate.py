"""False-positive rate and sensitivity of `dmgbench compare`, on simulated runs.

    python -m benchmarks.accuracy.regression_gate

Each simulated run has one score on 12 tiles, 7 `network` samples and 3 `pipeline` samples. Equivalent runs differ by
independent score noise per class and tile, which models retraining, and by timing noise per sample plus a timing
offset per process.
"""

from bisect import bisect_left

import numpy as np

from dmgbench.metrics.scores import score_tiles
from dmgbench.metrics.timing import add_timing_statistics
from dmgbench.results.base import Hardware
from dmgbench.results.comparison import Verdict
from dmgbench.results.evaluation import EvalResult, ModelScores, TileCounts
from dmgbench.results.speed import SpeedResult, Timing
from dmgbench.workflows.suite.compare import compare_results

TILE_COUNT, ACCURACY_NOISE = 12, 0.05
SAMPLE_COUNTS = {"network": 7, "pipeline": 3}
NOISE_LEVELS = [(0.01, 0.01), (0.03, 0.02), (0.10, 0.03)]  # standard deviations of a sample and of a process
MIN_DETECTION_COUNT = 80  # per 100 comparisons
EVENT = "joplin-tornado"


def simulate_scores(
    rng: np.random.Generator, class_pixel_counts: np.ndarray, class_accuracies: np.ndarray
) -> EvalResult:
    """Return the scores of a model that classifies about `class_accuracies` of each tile's class pixels correctly."""
    correct_pixel_counts = (class_pixel_counts * rng.normal(class_accuracies, ACCURACY_NOISE).clip(0, 1)).astype(int)
    tile_counts = []
    for index, (pixel_counts, correct_counts) in enumerate(zip(class_pixel_counts, correct_pixel_counts, strict=True)):
        confusion_matrix = np.diag(correct_counts) + np.roll(np.diag(pixel_counts - correct_counts), 1, axis=1)
        tile_counts.append(
            TileCounts(
                name=f"{EVENT}_{index:08}",
                event=EVENT,
                pixels=1024**2,
                building_pixels=(int(pixel_counts.sum()), 0, 0),
                confusion=np.pad(confusion_matrix, ((0, 0), (1, 0))).tolist(),
                buildings=[(10, 0, 0)] * 5,
                unclassified_pixels=0,
                label_source="json",
            )
        )
    scores = score_tiles(tile_counts)
    model_scores = ModelScores(
        model="model", tiles=len(tile_counts), overall=scores, events={EVENT: scores}, tile_counts=tile_counts
    )
    return EvalResult(data="simulated", synthetic=True, results=[model_scores])


def simulate_timings(
    rng: np.random.Generator, slowdown: float, timing_noise_levels: tuple[float, float]
) -> SpeedResult:
    """Return the simulated timings of one process.

    Args:
        rng: Random number generator for the timing noise.
        slowdown: The relative increase of the mean time.
        timing_noise_levels: The log-normal standard deviations of each sample and of the whole process.
    """
    sample_noise, process_noise = timing_noise_levels
    mean_seconds = (1 + slowdown) * rng.lognormal(0, process_noise)
    timings = [
        Timing(
            model="model",
            mode=mode,
            seconds=(mean_seconds * rng.lognormal(0, sample_noise, sample_count)).tolist(),
            pixels_per_sample=1024**2,
        )
        for mode, sample_count in SAMPLE_COUNTS.items()
    ]
    return SpeedResult(
        hardware=Hardware("simulated", 1, 0, "", []),
        data=None,
        synthetic=True,
        size=(1024, 1024),
        results=list(map(add_timing_statistics, timings)),
    )


def simulate_comparison(
    seed: int, timing_noise_levels: tuple[float, float], slowdown: float = 0, accuracy_drop: float = 0
):
    """Compare two simulated runs.

    Args:
        seed: Random seed for the score and timing noise.
        timing_noise_levels: The log-normal standard deviations of each timing sample and of each process.
        slowdown: The relative increase of the second run's time.
        accuracy_drop: The decrease of the second run's per-class accuracy.
    """
    rng = np.random.default_rng(seed)
    class_pixel_counts = rng.lognormal(9, 1, (TILE_COUNT, 4)).astype(int) + 1
    class_accuracies = rng.uniform(0.4, 0.9, (TILE_COUNT, 4))
    base_results = [
        simulate_scores(rng, class_pixel_counts, class_accuracies),
        simulate_timings(rng, 0, timing_noise_levels),
    ]
    new_results = [
        simulate_scores(rng, class_pixel_counts, class_accuracies - accuracy_drop),
        simulate_timings(rng, slowdown, timing_noise_levels),
    ]
    return compare_results(base_results, new_results)


def count_timing_regressions(timing_noise_levels: tuple[float, float], slowdown: float) -> int:
    """Count how many of 100 comparisons report a timing regression. The arguments are as in `simulate_comparison`."""
    comparisons = (simulate_comparison(seed, timing_noise_levels, slowdown) for seed in range(100))
    return sum(any(change.verdict is Verdict.REGRESSION for change in result.timings) for result in comparisons)


def find_smallest_detected_slowdown(timing_noise_levels: tuple[float, float]) -> int:
    """Return the smallest slowdown, in percent, that is reported in `MIN_DETECTION_COUNT` of 100 comparisons.

    Args:
        timing_noise_levels: The log-normal standard deviations of each timing sample and of each process.
    """
    slowdown_percentages = range(5, 69)
    return slowdown_percentages[
        bisect_left(
            slowdown_percentages,
            MIN_DETECTION_COUNT,
            key=lambda percent: count_timing_regressions(timing_noise_levels, percent / 100),
        )
    ]


def main() -> None:
    print("Sample noise | Process noise | False alarms in 100 | Smallest detected slowdown")
    for timing_noise_levels in NOISE_LEVELS:
        false_positive_count = sum(simulate_comparison(seed, timing_noise_levels).regressed for seed in range(100))
        print(
            f"{timing_noise_levels[0]:.0%} | {timing_noise_levels[1]:.0%} | {false_positive_count} | "
            f"{find_smallest_detected_slowdown(timing_noise_levels)}%"
        )
    for accuracy_drop in (0.02, 0.04, 0.06):
        score_changes = [simulate_comparison(seed, NOISE_LEVELS[0], 0, accuracy_drop).scores[0] for seed in range(100)]
        regression_count = sum(change.verdict is Verdict.REGRESSION for change in score_changes)
        print(
            f"A mean score drop of {-np.mean([change.difference for change in score_changes]):.3f}: {regression_count} "
            "alarms"
        )


if __name__ == "__main__":
    main()
