"""Recomputation of a result's stored metrics from its stored counts and samples."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.xbd.content_hashes import compute_dataset_hashes
from dmgbench.metrics.fairness import compute_damage_fairness
from dmgbench.metrics.scores import compare_models, compute_harmonic_mean, compute_xview2_score, score_tiles
from dmgbench.metrics.timing import add_timing_statistics
from dmgbench.results.base import Result
from dmgbench.results.evaluation import DegradedScores, EvalResult, ModelScores, Scores, TileCounts
from dmgbench.results.fairness import FairnessBlock
from dmgbench.results.speed import SpeedResult
from dmgbench.results.study import StudyResult

VERIFIABLE_RESULT_TYPES = (EvalResult, SpeedResult, StudyResult)
TOLERANCE = 1e-9  # absolute and relative; covers floating-point rounding only


def find_metric_mismatches(result: Result) -> list[str]:
    """Recompute the metrics of a result from its counts and samples, and compare them with the stored values.

    Args:
        result: A result of any kind. Only instances of `VERIFIABLE_RESULT_TYPES` are checked.

    Returns:
        One phrase per mismatch, such as "slim: overall.score is 0.9, but recomputes to 0.69". Empty if none differs.
    """
    match result:
        case EvalResult():
            return list(_check_evaluation(result))
        case SpeedResult():
            return list(_check_timings(result))
        case StudyResult():
            return list(_check_study(result))
    return []


def _check_evaluation(result: EvalResult) -> Iterator[str]:
    for model_scores in result.results:
        yield from _check_model(model_scores, is_older_release=not result.tile_hashes)
        if result.tile_hashes and sorted(result.tile_hashes) != sorted(tile.name for tile in model_scores.tile_counts):
            yield f"{model_scores.model}: tile_counts and tile_hashes list different tiles"
    images_sha256, labels_sha256 = compute_dataset_hashes(result.tile_hashes)
    yield from _diff_values("images_sha256", result.images_sha256, images_sha256)
    yield from _diff_values("labels_sha256", result.labels_sha256, labels_sha256)
    scores_by_model = {model_scores.model: model_scores for model_scores in result.results}
    for stored_comparison in result.comparisons:
        first_scores, second_scores = (
            scores_by_model.get(stored_comparison.first),
            scores_by_model.get(stored_comparison.second),
        )
        field_path = f"{stored_comparison.first} minus {stored_comparison.second}: comparison"
        if not (first_scores and second_scores and first_scores.tiles == second_scores.tiles):
            yield f"{field_path} is not of two models with scores on the same tiles"
        else:
            yield from _diff_records(field_path, stored_comparison, compare_models(first_scores, second_scores))


def _check_model(model_scores: ModelScores, is_older_release: bool) -> Iterator[str]:
    yield from _check_scores(f"{model_scores.model}: overall", model_scores.overall, model_scores.tile_counts)
    for event, scores in model_scores.events.items():
        event_tiles = [tile for tile in model_scores.tile_counts if tile.event == event]
        yield from _check_scores(f"{model_scores.model}: events.{event}", scores, event_tiles)
    for scores in model_scores.robustness:
        yield from _check_degraded_scores(f"{model_scores.model}: robustness.{scores.kind}.{scores.level}", scores)
    for fairness_block in model_scores.fairness:
        yield from _check_fairness(
            f"{model_scores.model}: fairness.{fairness_block.by}",
            fairness_block,
            model_scores.tile_counts,
            is_older_release,
        )
    if calibration := model_scores.calibration:
        error_sum = sum(
            confidence_bin.buildings * abs(confidence_bin.confidence - confidence_bin.accuracy)
            for confidence_bin in calibration.bins
        )
        yield from _diff_values(
            f"{model_scores.model}: calibration.ece", calibration.ece, error_sum / calibration.buildings
        )


def _check_scores(field_path: str, stored_scores: Scores, tiles: Sequence[TileCounts]) -> Iterator[str]:
    recomputed_scores = score_tiles(tiles, stored_scores.seen)
    if stored_scores.supported is None and stored_scores.damaged_f1 is None:  # dmgbench 0.1 stored neither
        recomputed_scores = replace(recomputed_scores, supported=None, damaged_f1=None)
    yield from _diff_records(field_path, stored_scores, recomputed_scores)


def _check_degraded_scores(field_path: str, stored_scores: DegradedScores) -> Iterator[str]:
    """Check the means against the class F1 scores, because a result has no counts for degraded images."""
    damage_f1 = float(
        compute_harmonic_mean(
            np.array([stored_scores.dmg_0, stored_scores.dmg_1, stored_scores.dmg_2, stored_scores.dmg_3])
        )
    )
    yield from _diff_values(f"{field_path}.dmg_mean", stored_scores.dmg_mean, damage_f1)
    yield from _diff_values(
        f"{field_path}.score", stored_scores.score, compute_xview2_score(stored_scores.bld_1, damage_f1)
    )
    if supported_score := stored_scores.supported:
        supported_f1 = float(
            compute_harmonic_mean(np.array([getattr(stored_scores, name) for name in supported_score.classes]))
        )
        yield from _diff_values(
            f"{field_path}.supported.score",
            supported_score.score,
            compute_xview2_score(stored_scores.bld_1, supported_f1),
        )


def _check_fairness(
    field_path: str, stored_block: FairnessBlock, tiles: Sequence[TileCounts], is_older_release: bool
) -> Iterator[str]:
    try:
        recomputed_block = compute_damage_fairness(tiles, stored_block.by)
    except DmgbenchError:
        yield f"{field_path} has an unknown grouping"
        return
    if (
        is_older_release and stored_block.gap and recomputed_block.gap
    ):  # dmgbench 0.1 resampled the two groups differently
        gap = replace(
            recomputed_block.gap, intervals=stored_block.gap.intervals, within_noise=stored_block.gap.within_noise
        )
        recomputed_block = replace(recomputed_block, gap=gap)
    yield from _diff_records(field_path, stored_block, recomputed_block)


def _check_timings(result: SpeedResult) -> Iterator[str]:
    for timing in result.results:
        field_path = f"{timing.model}: {timing.mode}"
        if timing.pixels_per_second and not (timing.seconds and timing.pixels_per_sample):
            yield f"{field_path}.pixels_per_second has no samples"
        yield from _diff_records(field_path, timing, add_timing_statistics(timing, result.price_per_hour))


def _check_study(result: StudyResult) -> Iterator[str]:
    for experiment in result.experiments:
        if experiment.scores and experiment.tile_counts:
            yield from _check_scores(f"{experiment.name}: scores", experiment.scores, experiment.tile_counts)
        elif experiment.scores:
            yield f"{experiment.name}: scores has no tile_counts"


def _diff_records(field_path: str, stored_record: msgspec.Struct, recomputed_record: msgspec.Struct) -> Iterator[str]:
    return _diff_values(field_path, msgspec.to_builtins(stored_record), msgspec.to_builtins(recomputed_record))


def _diff_values(field_path: str, stored_value: Any, recomputed_value: Any) -> Iterator[str]:
    if isinstance(stored_value, dict) and isinstance(recomputed_value, dict):
        for key in stored_value | recomputed_value:
            yield from _diff_values(f"{field_path}.{key}", stored_value.get(key), recomputed_value.get(key))
    elif (
        isinstance(stored_value, list | tuple)
        and isinstance(recomputed_value, list | tuple)
        and len(stored_value) == len(recomputed_value)
    ):
        for index, (stored_item, recomputed_item) in enumerate(zip(stored_value, recomputed_value, strict=True)):
            yield from _diff_values(f"{field_path}[{index}]", stored_item, recomputed_item)
    elif isinstance(stored_value, float) and isinstance(recomputed_value, float):
        if not math.isclose(stored_value, recomputed_value, rel_tol=TOLERANCE, abs_tol=TOLERANCE):
            yield f"{field_path} is {stored_value:.10g}, but recomputes to {recomputed_value:.10g}"
    # dmgbench 0.1 stored an untested difference as within noise.
    elif stored_value != recomputed_value and not (
        field_path.endswith(".within_noise") and stored_value and recomputed_value is None
    ):
        yield f"{field_path} is {stored_value}, but recomputes to {recomputed_value}"
