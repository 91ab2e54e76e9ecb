"""Report blocks for accuracy: leaderboard, events and hazards, errors, robustness, calibration and fairness."""

from collections import defaultdict
from itertools import combinations

import numpy as np
from msgspec.structs import replace

from dmgbench.core.damage_classes import DAMAGE_CLASSES
from dmgbench.core.text_formatting import format_noun_count, select_applicable_notes
from dmgbench.core.timing_modes import TIMING_MODES
from dmgbench.metrics.fairness import compute_damage_fairness
from dmgbench.metrics.scores import SCORED_CLASS_NAMES, compare_models
from dmgbench.report.benchmark import comparisons
from dmgbench.report.benchmark.blocks import (
    Block,
    CollapsibleTables,
    Heatmap,
    IntervalChart,
    IntervalMarker,
    IntervalRow,
    LeaderboardTable,
    ReliabilityDiagram,
    RobustnessCurves,
)
from dmgbench.report.benchmark.comparisons import ScoresByGroup, compute_hazard_scores
from dmgbench.report.benchmark.leaderboard import (
    Leaderboard,
    LeaderboardEntry,
    TileSet,
    compute_seconds_per_1000_km2,
    get_throughput,
)
from dmgbench.report.benchmark.ranking import build_overall_significance_notes
from dmgbench.report.tables import scores as score_tables
from dmgbench.report.tables.counts import format_class_name
from dmgbench.report.tables.fairness import build_fairness_block_tables
from dmgbench.report.tables.score_cells import (
    CLASS_NAMES,
    METRIC_HEADINGS,
    SUPPORTED_SCORE_HEADING,
    SUPPORTED_SCORE_NOTE,
    build_collapse_notes,
    format_damaged_f1,
    format_ranking_interval,
    format_ranking_score,
    format_score_cells,
    format_supported_classes,
    has_scorable_damage,
)
from dmgbench.report.tables.table import SYNTHETIC_NOTE, Cell, Table, format_count, format_duration_cell, format_number

TRAINING_STATUS_HEADINGS = {False: "Unseen in training", True: "Seen in training", None: "Training overlap unknown"}
LOW_CLASS_F1_NOTE = "One class with an F1 near 0 limits the score to about 0.30: see the F1 of each class."
CLASS_HEADINGS = [name.capitalize() for name in CLASS_NAMES.values()]


def build_leaderboard_table(leaderboard: Leaderboard, recommended_model: str | None) -> LeaderboardTable:
    """Build the sortable leaderboard block.

    Args:
        leaderboard: Scores and timings to display.
        recommended_model: Name of the row to highlight, if any.

    Returns:
        One row per model in descending order of score.
    """
    tile_set = leaderboard.tile_set
    rows = []
    for entry in tile_set.entries:
        overall_scores, throughput = entry.scores.overall, get_throughput(leaderboard.find_timing(entry))
        *class_cells, mean_cell, score_cell = format_score_cells(overall_scores)
        ranking_cells = [
            *[format_ranking_score(overall_scores, supported_marker="")] * tile_set.is_score_degenerate,
            score_cell,
        ]
        speed_cells: list[Cell] = (
            [format_duration_cell(compute_seconds_per_1000_km2(throughput)), format_count(round(throughput))]
            if throughput
            else ["not timed", ""]
        )
        detail_cells = [
            format_ranking_interval(overall_scores),
            *class_cells,
            mean_cell,
            format_damaged_f1(overall_scores),
        ]
        rows.append([entry.name, *ranking_cells, *(speed_cells if leaderboard.timing_group else []), *detail_cells])
    provenance = f"Scores from {', '.join(tile_set.file_names)}."
    if leaderboard.timing_group and leaderboard.mode:
        file_names, mode = ", ".join(leaderboard.timing_group.file_names), leaderboard.mode
        provenance += f" Speed from {file_names}, in {mode} mode: {TIMING_MODES[mode].description}."
    notes = [
        " ".join([comparisons.format_training_overlap_note(tile_set.entries), *leaderboard.caveats]),
        *build_collapse_notes(entry.scores.overall for entry in tile_set.entries),
        *tile_set.caveats,
        *[SYNTHETIC_NOTE] * tile_set.synthetic,
        provenance,
    ]
    speed_columns = ["Time for\n1,000 km²", "Pixels/s"] if leaderboard.timing_group else []
    interval_heading = "Supported,\n95%" if tile_set.is_score_degenerate else "Score, 95%"
    columns = [
        "Model",
        *[SUPPORTED_SCORE_HEADING] * tile_set.is_score_degenerate,
        "Score",
        *speed_columns,
        interval_heading,
        *METRIC_HEADINGS[:-1],
    ]
    table = Table(
        "Leaderboard", [*columns, "Damaged\nor not"], rows, [*build_overall_significance_notes(tile_set), *notes]
    )
    return LeaderboardTable(table, recommended_model)


def build_event_blocks(tile_set: TileSet) -> list[Block]:
    """Build the breakdown of scores by event and hazard type.

    Args:
        tile_set: Models scored on identical tiles.

    Returns:
        Interval charts, per-class heatmaps and a collapsible block of detailed tables.
    """
    event_scores_by_entry = {
        entry: {(name, scores.seen): scores for name, scores in entry.scores.events.items()}
        for entry in tile_set.entries
    }
    hazard_scores_by_entry = {entry: compute_hazard_scores(entry) for entry in tile_set.entries}
    model_scores_by_entry = {entry: replace(entry.scores, model=entry.name) for entry in tile_set.entries}
    tables = []
    for entry, model_scores in model_scores_by_entry.items():
        tables += [
            score_tables.build_model_events_table(model_scores, tile_set.synthetic),
            score_tables.build_overall_table(model_scores, entry.result),
        ]
        tables.append(
            score_tables.build_groups_table(
                f"{entry.name}: pixel F1 by hazard", "Hazard", hazard_scores_by_entry[entry]
            )
        )
    if paired_tests := [compare_models(*pair) for pair in combinations(model_scores_by_entry.values(), 2)]:
        tables.append(
            score_tables.build_comparisons_table(paired_tests, tile_set.entries[0].scores.overall, tile_set.synthetic)
        )
    charts: list[Block] = [
        _build_interval_chart("Score by event", event_scores_by_entry),
        _build_interval_chart("Score by hazard", hazard_scores_by_entry),
    ]
    charts.append(Heatmap(comparisons.build_hazards_table(tile_set)))
    if len(tile_set.entries[0].scores.events) > 1:
        charts += map(_build_class_f1_heatmap, tile_set.entries)
    return [*charts, CollapsibleTables("All metrics, by event and hazard", [*tables, _build_support_table(tile_set)])]


def build_error_blocks(tile_set: TileSet) -> list[Block]:
    """Build the error analysis.

    Args:
        tile_set: Models scored on identical tiles.

    Returns:
        One confusion matrix per model, then the building counts if the results contain them.
    """
    building_counts_table = score_tables.build_building_counts_table(
        {name: entry.scores for name, entry in tile_set.entries_by_name.items()}, tile_set.synthetic
    )
    return [
        *map(build_confusion_heatmap, tile_set.entries),
        *[building_counts_table] * bool(building_counts_table.rows),
    ]


def build_confusion_heatmap(entry: LeaderboardEntry) -> Heatmap:
    """Build a model's row-normalized pixel confusion matrix.

    Args:
        entry: One model with its scores on one tile set.

    Returns:
        One row per ground-truth damage class, with notes on the most common error and on false positives.
    """
    confusion_rows = np.sum([tile.confusion for tile in entry.scores.tile_counts], 0)[:, [1, 2, 3, 4, 0]].tolist()
    rows = [
        [
            format_class_name(damage_class),
            *(format_number(pixel_count / sum(row), "{:.0%}") if any(row) else "n/a" for pixel_count in row),
            format_count(sum(row)),
        ]
        for damage_class, row in zip(DAMAGE_CLASSES, confusion_rows, strict=True)
    ]
    true_positives, false_positives, _ = np.sum([tile.building_pixels for tile in entry.scores.tile_counts], 0).tolist()
    false_discovery_rate = false_positives / max(true_positives + false_positives, 1)
    note = f"{false_discovery_rate:.0%} of its predicted building pixels are false positives."
    if building_counts := entry.scores.building_counts.values():
        false_positive_count, predicted_count = (
            sum(sum(event_counts.false) for event_counts in building_counts),
            sum(sum(event_counts.predicted) for event_counts in building_counts),
        )
        note = f"False-positive buildings: {false_positive_count:,} of the {predicted_count:,} predicted. {note}"
    notes = list(filter(None, [comparisons.format_most_common_error(entry), note]))
    columns = ["Truth", *CLASS_HEADINGS, "Missed", "True pixels"]
    return Heatmap(Table(f"{entry.name}: confusion matrix", columns, rows, notes))


def build_robustness_blocks(tile_set: TileSet) -> list[Block]:
    """Build the robustness curves and tables.

    Args:
        tile_set: Models scored on identical tiles.

    Returns:
        The blocks, or an empty list if no model has robustness results.
    """
    scores_by_model = {
        entry.name: replace(entry.scores, model=entry.name) for entry in tile_set.entries if entry.scores.robustness
    }
    if not scores_by_model:
        return []
    detail_tables = [
        score_tables.build_model_robustness_table(model_scores, tile_set.synthetic)
        for model_scores in scores_by_model.values()
    ]
    return [
        RobustnessCurves("Supported score" if tile_set.is_score_degenerate else "Score", scores_by_model),
        comparisons.build_robustness_table(tile_set),
        CollapsibleTables("All metrics, by degradation", detail_tables),
    ]


def build_calibration_blocks(tile_set: TileSet) -> list[Block]:
    """Build the reliability diagram and the calibration error table.

    Args:
        tile_set: Models scored on identical tiles.

    Returns:
        The blocks, or an empty list if no model has calibration results.
    """
    calibrations_by_model = {
        entry.name: entry.scores.calibration for entry in tile_set.entries if entry.scores.calibration
    }
    return (
        [ReliabilityDiagram(calibrations_by_model), comparisons.build_calibration_table(tile_set)]
        if calibrations_by_model
        else []
    )


def build_fairness_blocks(tile_set: TileSet) -> list[Block]:
    """Build the tables of mean IoU gaps between tiles grouped by density, hazard and event.

    Args:
        tile_set: Models scored on identical tiles.

    Returns:
        A summary table and a collapsible block of details, or an empty list if no grouping has two groups.
    """
    rows, tables = [], []
    for entry in tile_set.entries:
        for grouping in ("density", "hazard", "event"):
            fairness_block = compute_damage_fairness(entry.scores.tile_counts, grouping)
            if (gap := fairness_block.gap) is None:
                continue
            worst_group, best_group = sorted(
                (gap.first, gap.second), key=lambda group_name: fairness_block.groups[group_name].mean_iou
            )
            significance_label = {None: "too few tiles", True: "not significant", False: "statistically significant"}[
                gap.within_noise
            ]
            group_cells = [
                f"{group_name} ({fairness_block.groups[group_name].mean_iou:.3f})"
                for group_name in (worst_group, best_group)
            ]
            rows.append([entry.name, grouping, *group_cells, significance_label, format_number(abs(gap.mean_iou))])
            tables.append(build_fairness_block_tables(fairness_block, entry.name, tile_set.synthetic)[0])
    if not rows:
        return []
    columns = ["Model", "Grouped by", "Worst group", "Best group", "Significance", "Gap"]
    note = "Values are mean IoU. With many groups, sampling variance inflates the gap between the extremes."
    summary_table = Table(
        "Gaps between groups", columns, rows, [note, *[SYNTHETIC_NOTE] * tile_set.synthetic], text_column_count=5
    )
    return [summary_table, CollapsibleTables("All metrics, by group", tables)]


def _build_interval_chart(title: str, scores_by_entry: dict[LeaderboardEntry, ScoresByGroup]) -> IntervalChart:
    markers_by_status: dict[bool | None, dict[tuple[str, str], list[IntervalMarker]]] = {
        in_training_set: defaultdict(list) for in_training_set in TRAINING_STATUS_HEADINGS
    }
    for entry, scores_by_group in scores_by_entry.items():
        for (group_name, in_training_set), scores in scores_by_group.items():
            support_text = f"{format_noun_count(scores.tiles, 'tile')}, {scores.support['bld_1']:,} px"
            if not has_scorable_damage(scores):
                markers_by_status[in_training_set][group_name, support_text] = []
                continue
            support_text += f"; {format_supported_classes(scores)}" * bool(scores.supported)
            marker = IntervalMarker(
                entry.name, scores.ranking_score, scores.ranking_interval, str(format_ranking_score(scores))
            )
            markers_by_status[in_training_set][group_name, support_text].append(marker)
    rows_by_heading = {
        TRAINING_STATUS_HEADINGS[in_training_set]: [
            IntervalRow(*row_header, row_markers) for row_header, row_markers in markers_by_row.items()
        ]
        for in_training_set, markers_by_row in markers_by_status.items()
        if markers_by_row
    }
    all_scores = [
        scores
        for scores_by_group in scores_by_entry.values()
        for scores in scores_by_group.values()
        if has_scorable_damage(scores)
    ]
    notes = [
        (SUPPORTED_SCORE_NOTE, any(scores.supported for scores in all_scores)),
        (
            "A hollow marker has no interval, because its group has one tile.",
            not all(scores.ranking_interval for scores in all_scores),
        ),
        (LOW_CLASS_F1_NOTE, any((scores.supported or scores).dmg_mean < 0.1 for scores in all_scores)),
    ]
    return IntervalChart(
        title, [entry.name for entry in scores_by_entry], rows_by_heading, select_applicable_notes(notes)
    )


def _build_class_f1_heatmap(entry: LeaderboardEntry) -> Heatmap:
    rows = [[event, *format_score_cells(scores)[:5]] for event, scores in entry.scores.events.items()]
    return Heatmap(
        Table(f"{entry.name}: F1 of each class", ["Event", "Building", *CLASS_HEADINGS], rows), html_only=True
    )


def _build_support_table(tile_set: TileSet) -> Table:
    model_scores = tile_set.entries[0].scores
    named_scores = [*model_scores.events.items(), ("overall", model_scores.overall)]
    rows: list[list[Cell]] = [
        [
            name,
            format_count(scores.tiles),
            *(format_count(scores.support[class_name]) for class_name in SCORED_CLASS_NAMES),
        ]
        for name, scores in named_scores
    ]
    return Table("Support: ground-truth pixels per class", ["Event", "Tiles", *METRIC_HEADINGS[:5]], rows)
