"""Tables for the `eval` command."""

from collections.abc import Mapping, Sequence

import numpy as np

from dmgbench.core.text_formatting import select_applicable_notes
from dmgbench.metrics.counts import MIN_MATCH_IOU
from dmgbench.metrics.scores import MIN_COMPARISON_TILE_COUNT, SCORED_CLASS_NAMES
from dmgbench.report.tables.score_cells import (
    METRIC_HEADINGS,
    TRAINING_STATUS_LABELS,
    build_collapse_notes,
    build_score_grid,
    format_interval,
    format_ranking_interval,
    format_ranking_score,
    format_score_cells,
    format_signed_interval,
    format_supported_classes,
    is_score_degenerate,
)
from dmgbench.report.tables.table import (
    SYNTHETIC_NOTE,
    Cell,
    Table,
    format_count,
    format_number,
    format_synthetic_suffix,
    replace_control_characters,
)
from dmgbench.results.evaluation import METRIC_NAMES, Comparison, EvalResult, ModelScores, Scores


def build_eval_tables(result: EvalResult) -> list[Table]:
    """Build the tables of an evaluation.

    Args:
        result: Result of `eval`.

    Returns:
        Each model's per-event, overall and robustness tables, then the building counts and pairwise comparisons.
        Empty tables are omitted.
    """
    tables = []
    for model_scores in result.results:
        tables += [build_model_events_table(model_scores, result.synthetic), build_overall_table(model_scores, result)]
        tables += [build_model_robustness_table(model_scores, result.synthetic)] if model_scores.robustness else []
    tables.append(
        build_building_counts_table(
            {model_scores.model: model_scores for model_scores in result.results}, result.synthetic
        )
    )
    if result.comparisons:
        tables.append(build_comparisons_table(result.comparisons, result.results[0].overall, result.synthetic))
    return [table for table in tables if table.rows]


def build_model_events_table(model_scores: ModelScores, is_synthetic: bool) -> Table:
    """Build one model's table of scores per event.

    Args:
        model_scores: Overall and per-event scores, which become the rows.
        is_synthetic: Whether to append the synthetic data marker to the title.

    Returns:
        One row per event, and an overall row.
    """
    scores_by_group = {(event, scores.seen): scores for event, scores in model_scores.events.items()}
    return build_groups_table(
        f"{model_scores.model}: pixel F1 by event{format_synthetic_suffix(is_synthetic)}",
        "Event",
        scores_by_group,
        model_scores.overall,
    )


def build_groups_table(
    title: str,
    group_heading: str,
    scores_by_group: Mapping[tuple[str, bool | None], Scores],
    overall_scores: Scores | None = None,
) -> Table:
    """Build a table of scores per group of tiles.

    Args:
        title: Caption displayed above the table.
        group_heading: Heading of the group name column.
        scores_by_group: Scores by group name and whether the group is in the training set (None if unknown).
        overall_scores: Scores for a final "overall" row, if any.

    Returns:
        One row per group.
    """
    labeled_scores = [
        (group_name, TRAINING_STATUS_LABELS[training_status], scores)
        for (group_name, training_status), scores in scores_by_group.items()
    ]
    labeled_scores += [("overall", "", overall_scores)] if overall_scores else []
    all_scores = [scores for *_, scores in labeled_scores]
    headings, cell_rows = build_score_grid(all_scores)
    rows = [
        [group_name, training_status, format_count(scores.tiles), *cells]
        for (group_name, training_status, scores), cells in zip(labeled_scores, cell_rows, strict=True)
    ]
    return Table(
        title,
        [group_heading, "In training", "Tiles", *headings],
        rows,
        build_collapse_notes(all_scores),
        text_column_count=2,
    )


def build_overall_table(model_scores: ModelScores, result: EvalResult) -> Table:
    """Build one model's table of overall metrics.

    Args:
        model_scores: Evaluation of one model, whose overall metrics become the rows.
        result: Evaluation that contains `model_scores`, for the footnotes.

    Returns:
        One row per metric, with its pixel F1, confidence interval, support and object F1.
    """
    scores = model_scores.overall
    rows: list[list[Cell]] = []
    for metric_name, heading, cell in zip(METRIC_NAMES, METRIC_HEADINGS, format_score_cells(scores), strict=True):
        has_valid_interval = (
            scores.support[metric_name] if metric_name in SCORED_CLASS_NAMES else not is_score_degenerate(scores)
        )
        interval_text = format_interval(scores.intervals.get(metric_name)) if has_valid_interval else ""
        pixel_count_cell = format_count(scores.support[metric_name]) if metric_name in SCORED_CLASS_NAMES else ""
        rows.append(
            [
                replace_control_characters(heading),
                cell,
                interval_text,
                pixel_count_cell,
                format_number(scores.building_f1.get(metric_name)),
            ]
        )
    if scores.supported:
        rows.append(
            [
                "Supported score",
                format_ranking_score(scores, supported_marker=""),
                format_ranking_interval(scores),
                "",
                "",
            ]
        )
    columns = ["Metric", "Pixel F1", "95% interval", "True pixels", "Object F1"]
    return Table(
        f"{model_scores.model}: overall{format_synthetic_suffix(result.synthetic)}",
        columns,
        rows,
        _build_overall_notes(model_scores, result),
    )


def build_model_robustness_table(model_scores: ModelScores, is_synthetic: bool) -> Table:
    """Build one model's table of scores on degraded imagery.

    Args:
        model_scores: Evaluation of one model, with its robustness results.
        is_synthetic: Whether to append the synthetic data marker to the title.

    Returns:
        A baseline row, and one row per degradation and strength.
    """
    all_scores = [model_scores.overall, *model_scores.robustness]
    row_headers = [
        ("none", ""),
        *((degraded_scores.kind, degraded_scores.setting) for degraded_scores in model_scores.robustness),
    ]
    headings, cell_rows = build_score_grid(all_scores)
    score_deltas = [
        "",
        *(
            format_number(degraded_scores.ranking_score - model_scores.overall.ranking_score, "{:+.3f}")
            for degraded_scores in model_scores.robustness
        ),
    ]
    rows = [
        [*row_header, *cells, score_delta]
        for row_header, cells, score_delta in zip(row_headers, cell_rows, score_deltas, strict=True)
    ]
    columns = ["Degradation", "Strength", *headings, "Change\nin score"]
    title = f"{model_scores.model}: robustness{format_synthetic_suffix(is_synthetic)}"
    return Table(title, columns, rows, build_collapse_notes(all_scores), text_column_count=2)


def build_building_counts_table(scores_by_model: Mapping[str, ModelScores], is_synthetic: bool) -> Table:
    """Build the table of ground-truth, predicted and false-positive building counts.

    Args:
        scores_by_model: Scores by display name, all on the same tiles. Models without building counts are skipped.
        is_synthetic: Whether to append the synthetic data marker to the title.

    Returns:
        One ground-truth row, and two rows per model.
    """

    def build_row(model_name: str, model_scores: ModelScores, count_field: str) -> list[Cell]:
        unclassified_count, *class_counts = np.sum(
            [getattr(event_counts, count_field) for event_counts in model_scores.building_counts.values()], 0
        ).tolist()
        return [
            model_name,
            count_field,
            *map(
                format_count,
                (unclassified_count + sum(class_counts), *class_counts, unclassified_count, sum(class_counts[1:])),
            ),
        ]

    scores_by_model = {
        model_name: model_scores for model_name, model_scores in scores_by_model.items() if model_scores.building_counts
    }
    rows = [build_row("truth", model_scores, "true") for model_scores in list(scores_by_model.values())[:1]]
    rows += [
        build_row(model_name, model_scores, count_field)
        for model_name, model_scores in scores_by_model.items()
        for count_field in ("predicted", "false")
    ]
    columns = ["Source", "Buildings", "All", *METRIC_HEADINGS[1:5], "Not\nassessed", "Damaged"]
    note = "False positives (false) are predicted buildings where the ground truth has none."
    return Table(
        f"Predicted and true buildings{format_synthetic_suffix(is_synthetic)}",
        columns,
        rows,
        [note],
        text_column_count=2,
    )


def _build_overall_notes(model_scores: ModelScores, result: EvalResult) -> list[str]:
    unclassified_pixel_count = sum(tile.unclassified_pixels for tile in model_scores.tile_counts)
    notes = [
        (f"Intervals are bootstrapped over tiles. Object F1 matches buildings at IoU {MIN_MATCH_IOU}.", True),
        (
            f"{result.trained_tiles_left_out} tiles were excluded because a model trained on them.",
            result.trained_tiles_left_out,
        ),
        (
            f"{model_scores.trained_tiles_scored} of these tiles were in its training data, which inflates its score.",
            model_scores.trained_tiles_scored,
        ),
        (
            f"{unclassified_pixel_count:,} un-classified building pixels are {result.unclassified}.",
            unclassified_pixel_count,
        ),
        ("The ground truth has no building pixels.", not model_scores.overall.support["bld_1"]),
        (
            "No building pixels were predicted, so every damage F1 is 0.",
            not model_scores.overall.predicted_building_pixels,
        ),
        (SYNTHETIC_NOTE, result.synthetic),
    ]
    applicable_notes = select_applicable_notes(notes)
    if calibration := model_scores.calibration:
        applicable_notes.append(
            f"Expected calibration error: {calibration.ece:.3f}, over {calibration.buildings:,} buildings."
        )
    return applicable_notes


def build_comparisons_table(comparisons: Sequence[Comparison], overall_scores: Scores, is_synthetic: bool) -> Table:
    """Build the table of paired bootstrap tests between models.

    Args:
        comparisons: At least one pairwise comparison.
        overall_scores: Overall scores of any compared model, which determine the supported classes.
        is_synthetic: Whether to append the synthetic data marker to the title.

    Returns:
        One row per pair of models.
    """
    columns = ["Models", "Result", "Score difference", "95% interval"]
    notes = []
    if classes_text := format_supported_classes(overall_scores):
        notes.append(
            f"An absent or rare class collapses the score, so this compares the supported score, {classes_text}."
        )
    if not comparisons[0].interval:
        notes.append(f"A significance test requires {MIN_COMPARISON_TILE_COUNT} tiles.")
    title = f"Paired bootstrap over the same tiles{format_synthetic_suffix(is_synthetic)}"
    return Table(title, columns, list(map(_build_comparison_row, comparisons)), notes, text_column_count=2)


def _build_comparison_row(comparison: Comparison) -> list[Cell]:
    difference = comparison.supported or comparison
    better_model = comparison.first if difference.difference > 0 else comparison.second
    conclusion = (
        "not tested"
        if not difference.interval
        else "not statistically significant"
        if difference.within_noise
        else f"{better_model} is better"
    )
    return [
        f"{comparison.first} - {comparison.second}",
        conclusion,
        format_number(difference.difference, "{:+.3f}"),
        format_signed_interval(difference),
    ]
