"""Tables for the `study` command."""

from statistics import fmean

from dmgbench.core.events import TIER3_EVENTS
from dmgbench.core.text_formatting import select_applicable_notes
from dmgbench.report.tables.score_cells import (
    DEGENERATE_SCORE_NOTE,
    METRIC_HEADINGS,
    format_score_cells,
    is_score_degenerate,
)
from dmgbench.report.tables.table import (
    SYNTHETIC_NOTE,
    Cell,
    NumberCell,
    Table,
    format_count,
    format_duration,
    format_duration_cell,
    format_number,
    format_synthetic_suffix,
)
from dmgbench.results.evaluation import METRIC_NAMES
from dmgbench.results.study import Experiment, StudyResult

XBD_PAIR_COUNT, TIER1_PAIR_COUNT = 11_034, 2_799
PUBLISHED_ROWS_NOTE = "Rows marked paper are quoted from Gholami et al. 2022, who trained for six days on a V100."


def build_study_tables(result: StudyResult) -> list[Table]:
    """Build the tables of a training study.

    Args:
        result: Result of `study`.

    Returns:
        The scores table, which a dry run omits, and the table of tile counts and training time.
    """
    return [_build_runs_table(result)] if result.dry_run else [_build_scores_table(result), _build_runs_table(result)]


def _build_scores_table(result: StudyResult) -> Table:
    rows: list[list[Cell]] = []
    for experiment in result.experiments:
        cells = format_score_cells(experiment.scores) if experiment.scores else ["-"] * len(METRIC_NAMES)
        rows.append([experiment.title, "measured" if experiment.scores else "not run", *cells])
        if experiment.quoted:
            rows.append(
                [
                    "",
                    "paper",
                    *(format_published_value(experiment.quoted.get(metric_name)) for metric_name in METRIC_NAMES),
                ]
            )
    experiment_scores = [experiment.scores for experiment in result.experiments if experiment.scores]
    has_summary_rows = result.study == "leave-one-out" and bool(experiment_scores)
    if has_summary_rows:
        rows += _build_summary_rows(result.experiments)
    notes = [
        (PUBLISHED_ROWS_NOTE, any(experiment.quoted for experiment in result.experiments)),
        (DEGENERATE_SCORE_NOTE, any(map(is_score_degenerate, experiment_scores))),
        ("The mean and the worst are computed per column, over the events that have those classes.", has_summary_rows),
        *_list_protocol_deviations(result),
        (SYNTHETIC_NOTE, result.synthetic),
    ]
    title = f"Study {result.study}, {result.model}: pixel F1 on test tiles{format_synthetic_suffix(result.synthetic)}"
    applicable_notes = select_applicable_notes(notes) + _build_skip_notes(result)
    return Table(title, ["Experiment", "Source", *METRIC_HEADINGS], rows, applicable_notes, text_column_count=2)


def _list_protocol_deviations(result: StudyResult) -> list[tuple[str, bool]]:
    """Return a `(note, applies)` pair for each way in which real data can deviate from the paper's."""
    first_experiment, is_tier1 = result.experiments[0], result.study == "tier1"
    pair_count, full_pair_count, dataset_name = result.labelled_pairs, XBD_PAIR_COUNT, "xBD"
    if is_tier1:
        pair_count, full_pair_count, dataset_name = (
            first_experiment.training_tiles + first_experiment.validation_tiles + first_experiment.test_tiles,
            TIER1_PAIR_COUNT,
            "tier 1",
        )
    has_tier3_events = is_tier1 and any(tile.event in TIER3_EVENTS for tile in first_experiment.tile_counts)
    notes = [
        (
            f"From {pair_count:,} labelled pairs of {dataset_name}'s {full_pair_count:,}: "
            "a subset, so not a reproduction.",
            pair_count < full_pair_count,
        ),
        (
            "Tier 3 events were included, so this is not tier 1 alone. Move them to a directory named tier3.",
            has_tier3_events,
        ),
    ]
    return [] if result.synthetic else notes


def format_published_value(metric_value: float | None) -> Cell:
    """Format a published metric with the paper's precision.

    Args:
        metric_value: The metric, or None if it was not published.

    Returns:
        A cell with two decimals, or three if the third is nonzero. An empty string for None.
    """
    return "" if metric_value is None else NumberCell(metric_value, f"{metric_value:.3f}".removesuffix("0"))


def _build_summary_rows(experiments: list[Experiment]) -> list[list[Cell]]:
    experiment_scores = [experiment.scores for experiment in experiments if experiment.scores]
    columns = [
        [
            getattr(scores, metric_name)
            for scores in experiment_scores
            if scores.support.get(metric_name, not is_score_degenerate(scores))
        ]
        for metric_name in METRIC_NAMES
    ]
    return [
        [title, "", *(format_number(aggregate(column)) if column else "n/a" for column in columns)]
        for title, aggregate in (("mean", fmean), ("worst", min))
    ]


def _build_skip_notes(result: StudyResult) -> list[str]:
    return [
        f"{experiment.title}: not run, because {experiment.skipped}."
        for experiment in result.experiments
        if experiment.skipped
    ]


def _build_runs_table(result: StudyResult) -> Table:
    rows: list[list[Cell]] = []
    for experiment in result.experiments:
        tile_and_step_counts = (
            experiment.training_tiles,
            experiment.damage_tiles,
            experiment.validation_tiles,
            experiment.test_tiles,
            experiment.steps,
        )
        cells = (
            ["-"] * 5 + ["not run"]
            if experiment.skipped
            else [*map(format_count, tile_and_step_counts), format_duration_cell(experiment.seconds)]
        )
        rows.append([experiment.title, *cells])
    total_duration = format_duration(sum(experiment.seconds for experiment in result.experiments))
    notes = [f"Batches of {result.batch_size} crops of {result.crop} px on {result.device}, seed {result.seed}."]
    if result.dry_run:
        notes += [f"About {total_duration} in total: an estimate from a few timed steps.", *_build_skip_notes(result)]
    else:
        cpu_duration = format_duration(sum(experiment.cpu_seconds for experiment in result.experiments))
        notes.append(f"{total_duration} in total; {cpu_duration} of CPU time.")
    if result.unlabelled_tiles:
        notes.append(f"{result.unlabelled_tiles:,} tiles without labels were skipped.")
    columns = ["Experiment", "Train", "Damage labels", "Validate", "Test", "Steps", "Time"]
    return Table(f"Study {result.study}, {result.model}: tiles and budget", columns, rows, notes)
