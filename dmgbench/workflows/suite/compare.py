"""Comparison of two runs, to detect regressions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dmgbench.core.errors import DmgbenchError, raise_validation_errors
from dmgbench.core.text_formatting import format_noun_count
from dmgbench.data.xbd.file_names import normalize_tile_name
from dmgbench.metrics.regression import (
    classify_change,
    compute_confidence_level,
    compute_score_margin,
    compute_slowdown,
)
from dmgbench.metrics.scores import SCORED_CLASS_NAMES, score_tiles
from dmgbench.metrics.verification import find_metric_mismatches
from dmgbench.report.benchmark.leaderboard import get_ground_truth_key
from dmgbench.results.base import Result
from dmgbench.results.comparison import CompareResult, ScoreChange, TimingChange, Verdict
from dmgbench.results.evaluation import EvalResult, ModelScores, TileCounts
from dmgbench.results.provenance import get_package_versions
from dmgbench.results.speed import SpeedResult, Timing
from dmgbench.workflows.suite.result_files import ResultSource, read_results


@dataclass(frozen=True)
class _Entry[ResultType: (EvalResult, SpeedResult), Record: (ModelScores, Timing)]:
    """The scores or one timing of a model, with the result and file that contain them."""

    file_name: str
    result: ResultType
    record: Record


type _ScoreEntry = _Entry[EvalResult, ModelScores]
type _TimingEntry = _Entry[SpeedResult, Timing]


def compare_results(
    base: ResultSource,
    new: ResultSource,
    *,
    max_score_drop: float = 0.01,
    max_slowdown: float = 0.05,
    scores_only: bool = False,
) -> CompareResult:
    """Compare the scores and timings of two runs.

    Models are matched by name, unless each run has only one.

    Args:
        base: The reference: one or more `eval` and `speed` results, a result file, or a directory of such files.
        new: The candidate run, in any of the forms accepted for `base`.
        max_score_drop: The largest drop of an overall score that is not a regression.
        max_slowdown: The largest relative increase in time that is not a regression.
        scores_only: Whether to ignore the timings, so that runs from different machines can be compared.

    Returns:
        Each change with its confidence interval. `regressed` is True if any of them is a regression.

    Raises:
        DmgbenchError: If a result is invalid or edited, a model of `base` failed in `new`, the runs have nothing in
            common, or they differ in data, hardware or timing mode.
    """
    for option_name, tolerance in (("--max-score-drop", max_score_drop), ("--max-slowdown", max_slowdown)):
        if not 0 <= tolerance < math.inf:
            raise DmgbenchError(f"Invalid {option_name}: {tolerance}. Specify a fraction of 0 or more, such as 0.05.")
    base_results, new_results = _read_comparable_results(base), _read_comparable_results(new)
    warnings: list[str] = []
    score_pairs = _pair_entries(
        _list_score_entries(base_results), _list_score_entries(new_results), _find_score_conflict, warnings
    )
    timing_pairs = []
    if not scores_only:
        timing_pairs = _pair_timings(_list_timing_entries(base_results), _list_timing_entries(new_results), warnings)
    _check_failures(base_results, new_results, scores_only)
    if not (score_pairs or timing_pairs):
        raise DmgbenchError(
            f"The two runs have no scores{' or timings' * (not scores_only)} of the same model. "
            "Specify results of the same kind, with the same model names or with one model each."
        )
    if any(not (entry.result.images_sha256 and entry.result.labels_sha256) for pair in score_pairs for entry in pair):
        warnings.append("A result has no content hash of its images, so the tiles were matched by their labels only.")
    confidence_level = compute_confidence_level(len(score_pairs) + len(timing_pairs))
    score_changes = [
        change for pair in score_pairs for change in _compare_scores(*pair, max_score_drop, confidence_level)
    ]
    timing_changes = [_compare_timings(*pair, max_slowdown, confidence_level) for pair in timing_pairs]
    verdicts = [change.verdict for change in score_changes] + [change.verdict for change in timing_changes]
    if inconclusive_count := verdicts.count(Verdict.INCONCLUSIVE):
        warnings.append(
            f"{format_noun_count(inconclusive_count, 'change')} exceeded the tolerance, but could be due to noise. "
            "Score more tiles, or raise the time budget."
        )
    return CompareResult(
        versions=get_package_versions(),
        max_score_drop=max_score_drop,
        max_slowdown=max_slowdown,
        confidence=confidence_level,
        regressed=Verdict.REGRESSION in verdicts,
        scores=score_changes,
        timings=timing_changes,
        warnings=list(dict.fromkeys(warnings)),
    )


def _read_comparable_results(result_source: ResultSource) -> dict[str, Result]:
    results_by_file_name = read_results(result_source)
    for file_name, result in results_by_file_name.items():
        if not isinstance(result, EvalResult | SpeedResult):
            raise DmgbenchError(f"{file_name} is a {result.kind} result. Specify a result of eval, speed or run.")
        if mismatches := find_metric_mismatches(result):
            raise DmgbenchError(f"{file_name} was edited or is corrupt. {mismatches[0]}. Run its command again.")
    return results_by_file_name


def _list_score_entries(results_by_file_name: dict[str, Result]) -> list[_ScoreEntry]:
    return [
        _Entry(file_name, result, model_scores)
        for file_name, result in results_by_file_name.items()
        if isinstance(result, EvalResult)
        for model_scores in result.results
    ]


def _list_timing_entries(results_by_file_name: dict[str, Result]) -> list[_TimingEntry]:
    return [
        _Entry(file_name, result, timing)
        for file_name, result in results_by_file_name.items()
        if isinstance(result, SpeedResult)
        for timing in result.results
        if timing.pixels_per_second
    ]


def _check_failures(base_results: dict[str, Result], new_results: dict[str, Result], scores_only: bool) -> None:
    """Raise an error if a model succeeded in the base run but failed in the new run."""
    scored_names = {entry.record.model for entry in _list_score_entries(base_results)}
    timed_names = {entry.record.model for entry in _list_timing_entries(base_results)}
    new_timed_names = {entry.record.model for entry in _list_timing_entries(new_results)}
    if len(timed_names) == len(new_timed_names) == 1:  # `_pair_entries` pairs them regardless of their names
        timed_names |= new_timed_names
    error_messages = []
    for file_name, result in new_results.items():
        failures = []
        if isinstance(result, EvalResult):
            failures = [(failure.model, failure.error) for failure in result.failures if failure.model in scored_names]
        elif isinstance(result, SpeedResult) and not scores_only:
            failures = [
                (timing.model, timing.error)
                for timing in result.results
                if timing.error and timing.model in timed_names
            ]
        error_messages += [
            f"{model_name} failed in {file_name}, so it cannot be compared. {error}" for model_name, error in failures
        ]
    raise_validation_errors(error_messages)


def _pair_timings(
    base_entries: Sequence[_TimingEntry], new_entries: Sequence[_TimingEntry], warnings: list[str]
) -> list[tuple[_TimingEntry, _TimingEntry]]:
    base_modes, new_modes = ({entry.record.mode for entry in entries} for entries in (base_entries, new_entries))
    if base_modes and new_modes:
        if not base_modes & new_modes:
            raise DmgbenchError(
                f"{base_entries[0].file_name} was timed in the mode {' and '.join(sorted(base_modes))}, and "
                f"{new_entries[0].file_name} in {' and '.join(sorted(new_modes))}. Time both with the same --mode."
            )
        warnings += [f"Only one run has timings in {mode} mode." for mode in sorted(base_modes ^ new_modes)]
        base_entries, new_entries = (
            [entry for entry in entries if entry.record.mode in base_modes & new_modes]
            for entries in (base_entries, new_entries)
        )
    entry_pairs = _pair_entries(base_entries, new_entries, _find_timing_conflict, warnings)
    warnings += [
        f"The two {new_entry.record.mode} timings of {new_entry.record.model} "
        "are extrapolated from different image sizes."
        for base_entry, new_entry in entry_pairs
        if base_entry.record.extrapolated_from_px != new_entry.record.extrapolated_from_px
    ]
    return entry_pairs


def _pair_entries[Entry: _Entry](
    base_entries: Sequence[Entry],
    new_entries: Sequence[Entry],
    find_conflict: Callable[[Entry, Entry], str | None],
    warnings: list[str],
) -> list[tuple[Entry, Entry]]:
    """Pair each base entry with the new entry of the same model and conditions, and warn about unpaired models."""
    base_names, new_names = ({entry.record.model for entry in entries} for entries in (base_entries, new_entries))
    ignores_names = len(base_names) == len(new_names) == 1
    for entry in [] if ignores_names else [*base_entries, *new_entries]:
        if entry.record.model in base_names ^ new_names:
            warnings.append(f"{entry.record.model} in {entry.file_name} has no counterpart, so it was not compared.")
    entry_pairs, error_messages = [], []
    for base_entry in base_entries:
        candidate_entries = [
            new_entry for new_entry in new_entries if ignores_names or new_entry.record.model == base_entry.record.model
        ]
        candidate_entries.sort(key=lambda new_entry: _compute_similarity_key(base_entry, new_entry), reverse=True)
        if matching_entry := next(
            (new_entry for new_entry in candidate_entries if not find_conflict(base_entry, new_entry)), None
        ):
            entry_pairs.append((base_entry, matching_entry))
        elif candidate_entries:
            error_messages.append(
                f"{base_entry.file_name} and {candidate_entries[0].file_name} "
                f"{find_conflict(base_entry, candidate_entries[0])}"
            )
    raise_validation_errors(error_messages)
    return entry_pairs


def _compute_similarity_key(base_entry: _Entry, new_entry: _Entry) -> tuple[bool, bool, bool]:
    return (
        getattr(base_entry.record, "mode", None) == getattr(new_entry.record, "mode", None),
        base_entry.result.dataset == new_entry.result.dataset,
        Path(base_entry.file_name).name == Path(new_entry.file_name).name,
    )


def _find_score_conflict(base_entry: _ScoreEntry, new_entry: _ScoreEntry) -> str | None:
    base_tiles, new_tiles = _sort_tiles(base_entry.record.tile_counts), _sort_tiles(new_entry.record.tile_counts)
    if [tile.name.lower() for tile in base_tiles] != [tile.name.lower() for tile in new_tiles]:
        difference_text = f"other tiles ({len(base_tiles):,} and {len(new_tiles):,})"
    elif list(map(get_ground_truth_key, base_tiles)) != list(
        map(get_ground_truth_key, new_tiles)
    ) or _has_hash_mismatch(base_entry.result.labels_sha256, new_entry.result.labels_sha256):
        difference_text = "other labels"
    elif _has_hash_mismatch(base_entry.result.images_sha256, new_entry.result.images_sha256):
        difference_text = "other images"
    else:
        return None
    return f"were scored on different data, with {difference_text}. Score both on the same tiles."


def _find_timing_conflict(base_entry: _TimingEntry, new_entry: _TimingEntry) -> str | None:
    if base_entry.record.mode != new_entry.record.mode:
        return f"time {new_entry.record.model} in different modes. Time both with --mode {base_entry.record.mode}."
    if (base_hardware := _describe_hardware(base_entry)) != (new_hardware := _describe_hardware(new_entry)):
        return (
            f"were timed on different hardware: {base_hardware}, and {new_hardware}. "
            "Time both on the same machine type, or add --scores-only."
        )
    base_data, new_data = ((entry.result.size, entry.result.data is None) for entry in (base_entry, new_entry))
    if base_data != new_data or _has_hash_mismatch(base_entry.result.images_sha256, new_entry.result.images_sha256):
        return "were timed on different data or image sizes. Time both on the same pairs with the same --size."
    return None


def _describe_hardware(entry: _TimingEntry) -> str:
    """Describe the hardware, omitting driver and kernel versions so that their effect can be compared."""
    hardware, device = entry.result.hardware, entry.record.card.device if entry.record.card else "cpu"
    gpu_names = ", ".join(gpu.name for gpu in hardware.gpus)
    return f"{format_noun_count(hardware.cores, 'core')} of {hardware.cpu}" + (
        "" if device == "cpu" else f" with {device} of {gpu_names}"
    )


def _has_hash_mismatch(base_hash: str | None, new_hash: str | None) -> bool:
    return bool(base_hash and new_hash and base_hash != new_hash)


def _sort_tiles(tiles: Sequence[TileCounts]) -> list[TileCounts]:
    return sorted(tiles, key=lambda tile: normalize_tile_name(tile.name))


def _compare_scores(
    base_entry: _ScoreEntry, new_entry: _ScoreEntry, tolerance: float, confidence_level: float
) -> Iterator[ScoreChange]:
    """Yield the change of the overall score with its verdict, then of each class, then of each event's score."""
    for event in [None, *base_entry.record.events] if len(base_entry.record.events) > 1 else [None]:
        base_tiles, new_tiles = (
            _sort_tiles([tile for tile in entry.record.tile_counts if event in (None, tile.event)])
            for entry in (base_entry, new_entry)
        )
        base_scores, new_scores = score_tiles(base_tiles), score_tiles(new_tiles)  # older files lack `supported`
        supported_scores = base_scores.supported
        values_by_metric = {
            "supported" if supported_scores else "score": (base_scores.ranking_score, new_scores.ranking_score)
        }
        for class_name in SCORED_CLASS_NAMES if event is None else ():
            if base_scores.support[class_name]:
                values_by_metric[class_name] = getattr(base_scores, class_name), getattr(new_scores, class_name)
        for metric, (base_value, new_value) in values_by_metric.items():
            damage_classes = supported_scores.classes if supported_scores else SCORED_CLASS_NAMES[1:]
            margin_of_error = compute_score_margin(base_tiles, new_tiles, metric, damage_classes, confidence_level)
            score_difference = new_value - base_value
            confidence_interval = (
                None
                if margin_of_error is None
                else (max(score_difference - margin_of_error, -1), min(score_difference + margin_of_error, 1))
            )
            verdict = classify_change(
                -score_difference,
                confidence_interval and (-confidence_interval[1], -confidence_interval[0]),
                tolerance,
                0,
            )
            yield ScoreChange(
                model=new_entry.record.model,
                base_model=base_entry.record.model,
                dataset=new_entry.result.dataset,
                event=event,
                metric=metric,
                base=base_value,
                new=new_value,
                difference=score_difference,
                interval=confidence_interval,
                verdict=verdict if event is None and metric not in SCORED_CLASS_NAMES else None,
            )


def _compare_timings(
    base_entry: _TimingEntry, new_entry: _TimingEntry, tolerance: float, confidence_level: float
) -> TimingChange:
    assert base_entry.record.pixels_per_second and new_entry.record.pixels_per_second
    slowdown, confidence_interval = compute_slowdown(base_entry.record, new_entry.record, confidence_level)
    return TimingChange(
        model=new_entry.record.model,
        base_model=base_entry.record.model,
        dataset=new_entry.result.dataset,
        mode=new_entry.record.mode,
        base=base_entry.record.pixels_per_second,
        new=new_entry.record.pixels_per_second,
        slowdown=slowdown,
        interval=confidence_interval,
        # The samples of one process exclude inter-process variance, so the tolerance must cover it.
        verdict=classify_change(slowdown, confidence_interval, tolerance, min_lower_bound=tolerance),
    )
