"""The model recommendation at the top of a benchmark report."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dmgbench.core.damage_classes import Damage
from dmgbench.core.text_formatting import format_list, format_noun_count, select_applicable_notes
from dmgbench.core.timing_modes import TIMING_MODES
from dmgbench.metrics.scores import MIN_COMPARISON_TILE_COUNT
from dmgbench.report.benchmark.comparisons import format_most_common_error
from dmgbench.report.benchmark.leaderboard import (
    Leaderboard,
    LeaderboardEntry,
    TileSet,
    TimingGroup,
    build_leaderboards,
    build_timing_caveats,
    compute_seconds_per_1000_km2,
    get_throughput,
)
from dmgbench.report.benchmark.ranking import MIN_RECOMMENDED_SCORE, Ranking, rank_by_event_mean
from dmgbench.report.benchmark.reference_tiles import list_scorable_events, pool_reference_tiles
from dmgbench.report.tables.coverage import build_coverage_warnings
from dmgbench.report.tables.score_cells import mark_best_cells
from dmgbench.report.tables.table import SYNTHETIC_NOTE, Table, format_duration_cell, format_number, format_significant
from dmgbench.results.evaluation import ModelScores
from dmgbench.results.speed import Timing

TIME_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
EVENT_NOUNS = {False: "unseen event", None: "event", True: "seen event"}
MIN_REPORTED_DAMAGE_FRACTION = 0.5  # a model that reports less of an event's true damaged count gets a warning


@dataclass(frozen=True)
class Recommendation:
    """The selected model and its justification, for the header of a report.

    Attributes:
        headline: One sentence that names the model, or says why none is recommended.
        summary: Up to two sentences, on the worst event and on the processing time.
        reasons: Paragraphs that explain the selection.
        warnings: Caveats that could change the decision.
        model: Display name of the recommended model, if there is one.
        table: Each candidate's mean and worst score, if any event satisfies `has_scorable_damage`.
    """

    headline: str
    summary: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    model: str | None = None
    table: Table | None = None


def recommend_model(tile_sets: Sequence[TileSet], timing_groups: Sequence[TimingGroup]) -> Recommendation:
    """Recommend a model by its mean score over events, or by throughput if no model was scored.

    Args:
        tile_sets: Every tile set of the report.
        timing_groups: Every timing group. It must not be empty if `tile_sets` is.

    Returns:
        The selected model, if any, with the text and table that justify the selection.
    """
    if not tile_sets:
        return _recommend_by_speed(timing_groups[0])
    reference_tile_set, source_tile_sets = pool_reference_tiles(tile_sets)
    if not (events := list_scorable_events(reference_tile_set)):
        return Recommendation(
            "No model is recommended: these tiles have too little damage to score.",
            ["Score the models on tiles with more damaged buildings."],
            [_format_unscorable_events(reference_tile_set, events)],
            [SYNTHETIC_NOTE] * reference_tile_set.synthetic,
        )
    ranking = rank_by_event_mean(reference_tile_set, events)
    leaderboard, *other_leaderboards = sorted(
        build_leaderboards([reference_tile_set], timing_groups),
        key=lambda leaderboard: sum(not leaderboard.find_timing(entry) for entry in reference_tile_set.entries),
    )
    selected_entry = _select_entry(ranking, leaderboard)
    entry = selected_entry or ranking.eligible_entries[0]
    timing, scope_text = leaderboard.find_timing(entry), _format_event_scope(reference_tile_set, events)
    score_clause = f"{ranking.mean_scores[entry]:.2f} out of 1 {scope_text}"
    if not selected_entry:
        headline = f"No model is recommended: the best, “{entry.name}”, scores {score_clause}."
    elif reference_tile_set.synthetic:
        headline = f"On synthetic data, “{entry.name}” leads: it scores {score_clause}."
    else:
        headline = f"Use the “{entry.name}” model: it scores {score_clause}."
    reasons = [
        " ".join([_format_selection_reason(ranking, selected_entry), *ranking.significance_notes]),
        format_most_common_error(entry),
        _format_unscorable_events(reference_tile_set, events),
        " ".join([_format_timing_scope(timing), *leaderboard.build_timing_notes(entry)])
        if timing
        else _format_missing_timing_hint(entry, timing_groups),
        *(_format_other_machine(ranking, other_leaderboard) for other_leaderboard in other_leaderboards),
        _format_unscored_models(tile_sets, timing_groups),
    ]
    if not selected_entry:
        closing_sentence = f"A recommendation requires a score of {MIN_RECOMMENDED_SCORE:.2f}."
    else:
        closing_sentence = (
            f"It would assess {_format_processing_time(entry, leaderboard)}." if timing else "It was not timed."
        )
    is_time_approximate = bool(selected_entry and timing and (timing.noisy or timing.extrapolated_from_px))
    return Recommendation(
        headline,
        [_format_worst_event(entry.scores, events), closing_sentence],
        list(filter(None, reasons)),
        [
            *_build_score_warnings(reference_tile_set, entry.scores, events),
            *["Its timing was noisy or extrapolated, so the time is approximate."] * is_time_approximate,
            *_build_excluded_model_warnings(tile_sets, reference_tile_set),
            *_build_data_warnings(source_tile_sets),
        ],
        selected_entry.name if selected_entry else None,
        _build_ranking_table(ranking, leaderboard, events),
    )


def _select_entry(ranking: Ranking, leaderboard: Leaderboard) -> LeaderboardEntry | None:
    return ranking.select_entry(lambda entry: get_throughput(leaderboard.find_timing(entry)))


def _build_ranking_table(ranking: Ranking, leaderboard: Leaderboard, events: Sequence[str]) -> Table:
    tile_set = leaderboard.tile_set
    worst_events_by_entry = {entry: _find_worst_event(entry.scores, events) for entry in ranking.mean_scores}
    cell_rows = mark_best_cells(
        [
            [format_number(ranking.mean_scores[entry]), format_number(entry.scores.events[event].ranking_score)]
            for entry, event in worst_events_by_entry.items()
        ]
    )
    rows = [
        [entry.name, *cells, event]
        for (entry, event), cells in zip(worst_events_by_entry.items(), cell_rows, strict=True)
    ]
    columns = ["Model", "Mean\nscore", "Worst\nscore", "Worst event"]
    if leaderboard.timing_group:
        columns.append("Time for\n1,000 km²")
        for entry, row in zip(worst_events_by_entry, rows, strict=True):
            throughput = get_throughput(leaderboard.find_timing(entry))
            row.append(format_duration_cell(compute_seconds_per_1000_km2(throughput)) if throughput else "not timed")
    scores_by_event = {event: tile_set.entries[0].scores.events[event] for event in events}
    events_text = format_list(
        f"{event} ({format_noun_count(scores.tiles, 'tile')})" for event, scores in scores_by_event.items()
    )
    degenerate_events = [event for event, scores in scores_by_event.items() if scores.supported]
    timing_group = leaderboard.timing_group
    notes = [
        (f"Each event has the same weight: {events_text}.", True),
        (
            f"A class is absent or rare in {', '.join(degenerate_events)}, so the supported score is used there.",
            degenerate_events,
        ),
        (f"Timed in {leaderboard.mode} mode on {timing_group and timing_group.title}.", timing_group),
    ]
    return Table(f"Score {_format_event_scope(tile_set, events)}", columns, rows, select_applicable_notes(notes))


def _format_event_scope(tile_set: TileSet, events: Sequence[str]) -> str:
    event_noun = EVENT_NOUNS[tile_set.is_event_in_training_set(events[0])]
    return (
        f"on average over {format_noun_count(len(events), event_noun)}" if len(events) > 1 else f"on one {event_noun}"
    )


def _find_worst_event(model_scores: ModelScores, events: Sequence[str]) -> str:
    return min(events, key=lambda event: model_scores.events[event].ranking_score)


def _count_damaged_buildings(model_scores: ModelScores, event: str) -> tuple[int, int] | None:
    """Return the reported and the true number of damaged buildings, if the result has building counts."""
    building_counts = model_scores.building_counts.get(event)
    return (
        (sum(building_counts.predicted[Damage.MINOR_DAMAGE :]), sum(building_counts.true[Damage.MINOR_DAMAGE :]))
        if building_counts
        else None
    )


def _format_damage_counts(building_counts: tuple[int, int]) -> str:
    return f"reports {format_noun_count(building_counts[0], 'damaged building')} where there are {building_counts[1]:,}"


def _format_worst_event(model_scores: ModelScores, events: Sequence[str]) -> str:
    event = _find_worst_event(model_scores, events)
    building_counts = _count_damaged_buildings(model_scores, event)
    if len(events) == 1:
        return (
            f"On that event, {event}, it {_format_damage_counts(building_counts)}."
            if building_counts
            else f"That event is {event}."
        )
    count_clause = f" and {_format_damage_counts(building_counts)}" if building_counts else ""
    return f"On its worst event, {event}, it scores {model_scores.events[event].ranking_score:.2f}{count_clause}."


def _format_unscorable_events(tile_set: TileSet, scorable_events: Sequence[str]) -> str:
    model_scores = tile_set.entries[0].scores
    descriptions = [
        f"{event} ({format_noun_count(building_counts[1], 'damaged building')})"
        if (building_counts := _count_damaged_buildings(model_scores, event))
        else event
        for event in model_scores.events
        if event not in scorable_events
    ]
    return f"Too little damage to score, in every damage class: {format_list(descriptions)}." if descriptions else ""


def _format_selection_reason(ranking: Ranking, selected_entry: LeaderboardEntry | None) -> str:
    model_count = len(ranking.mean_scores)
    if selected_entry is None:
        return (
            f"No model reaches {MIN_RECOMMENDED_SCORE:.2f}. One that finds every building and classifies no damage "
            "correctly scores 0.30."
        )
    if model_count == 1:
        return "It is the only model scored on these tiles."
    if selected_entry is not ranking.eligible_entries[0]:
        return "It is the fastest model whose score is not significantly lower than that of any other."
    if len(ranking.eligible_entries) < model_count:
        return "It has the best score among the models that did not train on these tiles."
    return f"It has the best score of the {model_count} models."


def _format_other_machine(ranking: Ranking, leaderboard: Leaderboard) -> str:
    entry = _select_entry(ranking, leaderboard)
    if not (entry and leaderboard.find_timing(entry)):
        return ""
    return f"On another machine, the choice is “{entry.name}”: {_format_processing_time(entry, leaderboard)}."


def _format_missing_timing_hint(entry: LeaderboardEntry, timing_groups: Sequence[TimingGroup]) -> str:
    card = entry.scores.card
    if card and any(
        timing.model == entry.scores.model for timing_group in timing_groups for timing in timing_group.timings
    ):
        return f"It was timed, but not as it was scored. Add a file from dmgbench speed --precision {card.precision}."
    return "To learn how long 1,000 km² would take, add its file from dmgbench speed."


def _format_unscored_models(tile_sets: Sequence[TileSet], timing_groups: Sequence[TimingGroup]) -> str:
    timed_models = {timing.model for timing_group in timing_groups for timing in timing_group.timings}
    model_names = sorted(timed_models - _get_scored_models(tile_sets))
    return f"Timed but not scored, and so not considered: {format_list(model_names)}." if model_names else ""


def _build_excluded_model_warnings(tile_sets: Sequence[TileSet], reference_tile_set: TileSet) -> list[str]:
    model_names = sorted(_get_scored_models(tile_sets) - _get_scored_models([reference_tile_set]))
    return (
        [f"Not scored on all of these tiles, and so not considered: {format_list(model_names)}."] if model_names else []
    )


def _get_scored_models(tile_sets: Sequence[TileSet]) -> set[str]:
    return {entry.scores.model for tile_set in tile_sets for entry in tile_set.entries}


def _recommend_by_speed(timing_group: TimingGroup) -> Recommendation:
    timing = timing_group.get_mode_timings(timing_group.select_mode())[0]
    return Recommendation(
        f"The fastest model timed is “{timing.model}”.",
        [f"It would assess {_format_timing(timing, timing_group)}."],
        [_format_timing_scope(timing)],
        [
            "Accuracy was not measured. Add a file from dmgbench eval before you choose.",
            *build_timing_caveats(timing.model, timing),
        ],
    )


def format_approximate_duration(seconds: float) -> str:
    """Format a duration to two significant digits, in the largest unit in which it is at least 2.

    Args:
        seconds: Non-negative processing time.

    Returns:
        Text such as "about 2.5 hours".
    """
    unit, unit_seconds = next(
        (unit, unit_seconds) for unit, unit_seconds in TIME_UNITS if seconds >= 2 * unit_seconds or unit_seconds == 1
    )
    return f"about {float(f'{seconds / unit_seconds:.2g}'):,g} {unit}"


def _format_processing_time(entry: LeaderboardEntry, leaderboard: Leaderboard) -> str:
    timing = leaderboard.find_timing(entry)
    assert timing and leaderboard.timing_group
    return _format_timing(timing, leaderboard.timing_group)


def _format_timing(timing: Timing, timing_group: TimingGroup) -> str:
    duration = format_approximate_duration(compute_seconds_per_1000_km2(get_throughput(timing)))
    cost_clause = f", at a cost of {format_significant(timing.cost_per_1000_km2)}" if timing.cost_per_1000_km2 else ""
    return f"1,000 km² in {duration} on {timing_group.title}{cost_clause}"


def _format_timing_scope(timing: Timing) -> str:
    scope_text = TIMING_MODES[timing.mode].description
    return f"The time is extrapolated from the measured throughput, {scope_text}, at 0.5 m per pixel."


def _build_score_warnings(tile_set: TileSet, model_scores: ModelScores, events: Sequence[str]) -> list[str]:
    undercounted_events = [
        event
        for event in events
        if (building_counts := _count_damaged_buildings(model_scores, event))
        and building_counts[0] < MIN_REPORTED_DAMAGE_FRACTION * building_counts[1]
    ]
    failed_events = [event for event in events if model_scores.events[event].ranking_score < MIN_RECOMMENDED_SCORE]
    warnings = [
        (SYNTHETIC_NOTE, tile_set.synthetic),
        (
            f"It reports fewer than half of the damaged buildings on {', '.join(undercounted_events)}.",
            undercounted_events,
        ),
        (
            f"It scores below {MIN_RECOMMENDED_SCORE:.2f} on {', '.join(failed_events)}.",
            0 < len(failed_events) < len(events) and not {*failed_events} <= {*undercounted_events},
        ),
        (
            f"It trained on {model_scores.trained_tiles_scored:,} of these tiles, which inflates its score.",
            model_scores.trained_tiles_scored,
        ),
        (
            f"Fewer than {MIN_COMPARISON_TILE_COUNT} tiles are too few for a significance test.",
            model_scores.tiles < MIN_COMPARISON_TILE_COUNT,
        ),
        (
            "This score is from disasters in its training set. On a new one it may be much lower.",
            any(model_scores.events[event].seen for event in events) and not tile_set.synthetic,
        ),
    ]
    return select_applicable_notes(warnings)


def _build_data_warnings(tile_sets: Sequence[TileSet]) -> list[str]:
    results = [entry.result for tile_set in tile_sets for entry in tile_set.entries]
    has_unverified_match = any(
        len(tile_set.file_names) > 1 and not all(entry.result.images_sha256 for entry in tile_set.entries)
        for tile_set in tile_sets
    )
    return [
        *dict.fromkeys(warning for result in results for warning in build_coverage_warnings(result)),
        *["Some results have no content hash, so they may come from different imagery."] * has_unverified_match,
    ]
