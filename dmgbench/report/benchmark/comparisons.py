"""Tables that compare models and mark the best values, shared by the HTML report and `report --table`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from dmgbench.core.events import get_hazard
from dmgbench.core.text_formatting import format_list
from dmgbench.metrics.scores import score_tiles
from dmgbench.report.benchmark.leaderboard import LeaderboardEntry, TileSet
from dmgbench.report.tables.score_cells import (
    CLASS_NAMES,
    LOW_SUPPORT_NOTE,
    METRIC_HEADINGS,
    SUPPORTED_SCORE_NOTE,
    TRAINING_STATUS_LABELS,
    format_ranking_score,
    format_score_cells,
    mark_best_cells,
)
from dmgbench.report.tables.table import Cell, Table, format_count, format_number
from dmgbench.results.evaluation import Scores

type ScoresByGroup = dict[tuple[str, bool | None], Scores]  # key: group name, and whether it is in the training set


def build_datasets_table(tile_sets: Sequence[TileSet]) -> Table:
    """Build the table of each model's score on each dataset.

    Args:
        tile_sets: One tile set per dataset.

    Returns:
        One row per model and one column per tile set.
    """
    model_names = dict.fromkeys(model_name for tile_set in tile_sets for model_name in tile_set.entries_by_name)
    score_rows = [
        [
            entry.scores.overall if (entry := tile_set.entries_by_name.get(model_name)) else None
            for tile_set in tile_sets
        ]
        for model_name in model_names
    ]
    cell_rows = mark_best_cells(
        [[format_ranking_score(scores) if scores else "not scored" for scores in row] for row in score_rows]
    )
    columns = ["Model", *(f"{tile_set.title}\n({tile_set.training_overlap_label})" for tile_set in tile_sets)]
    rows = [[model_name, *cells] for model_name, cells in zip(model_names, cell_rows, strict=True)]
    notes = _build_supported_score_notes([tile_set.entries[0].scores.overall for tile_set in tile_sets])
    return Table("Score of each model on each dataset", columns, rows, notes)


def build_events_table(tile_set: TileSet) -> Table:
    """Build the table of each model's score on each event.

    Args:
        tile_set: Models scored on identical tiles.

    Returns:
        One row per event and one column per model.
    """
    scores_by_event = tile_set.entries[0].scores.events
    rows = [
        [
            event,
            TRAINING_STATUS_LABELS[tile_set.is_event_in_training_set(event)],
            format_count(scores.tiles),
            *_format_score_row([entry.scores.events[event] for entry in tile_set.entries]),
        ]
        for event, scores in scores_by_event.items()
    ]
    columns = ["Event", "In training", "Tiles", *tile_set.entries_by_name]
    return Table(
        "Score by event",
        columns,
        rows,
        _build_supported_score_notes(list(scores_by_event.values())),
        text_column_count=2,
    )


def compute_hazard_scores(entry: LeaderboardEntry) -> ScoresByGroup:
    """Compute a model's scores per hazard type. Seen and unseen events are never pooled.

    Args:
        entry: One model with its scores on one tile set.

    Returns:
        Scores by hazard and whether its events are in the training set.
    """
    tiles_by_group = defaultdict(list)
    for tile in entry.scores.tile_counts:
        tiles_by_group[get_hazard(tile.event), entry.scores.events[tile.event].seen].append(tile)
    return {
        key: score_tiles(tiles_by_group[key], key[1])
        for key in sorted(tiles_by_group, key=lambda key: (TRAINING_STATUS_LABELS[key[1]], key[0]))
    }


def build_hazards_table(tile_set: TileSet) -> Table:
    """Build the table of per-class F1 by hazard type.

    Args:
        tile_set: Models scored on identical tiles.

    Returns:
        One group of rows per hazard and training status, with every model scored on the same events.
    """
    events_by_group = defaultdict(list)
    for event in tile_set.entries[0].scores.events:
        events_by_group[get_hazard(event), TRAINING_STATUS_LABELS[tile_set.is_event_in_training_set(event)]].append(
            event
        )
    rows: list[list[Cell]] = []
    for (hazard, training_status), events in sorted(events_by_group.items()):
        group_scores = [
            score_tiles([tile for tile in entry.scores.tile_counts if tile.event in events])
            for entry in tile_set.entries
        ]
        cell_rows = mark_best_cells([format_score_cells(scores)[:5] for scores in group_scores])
        row_headers = [
            [hazard + f" ({training_status})" * (training_status != "?"), ", ".join(events)],
            *[["", ""]] * (len(cell_rows) - 1),
        ]
        rows += [
            [*row_header, model_name, *cells]
            for row_header, model_name, cells in zip(row_headers, tile_set.entries_by_name, cell_rows, strict=True)
        ]
    columns = ["Hazard", "Events", "Model", *METRIC_HEADINGS[:5]]
    return Table("F1 of each class by hazard", columns, rows, [LOW_SUPPORT_NOTE], text_column_count=3)


def build_robustness_table(tile_set: TileSet) -> Table:
    """Build the table of each model's score on degraded imagery.

    Args:
        tile_set: Models scored on identical tiles. Those without robustness results are skipped.

    Returns:
        One row per degradation and strength, and one column per model.
    """
    scores_by_model = {entry.name: entry.scores for entry in tile_set.entries if entry.scores.robustness}
    scores_by_setting: dict[tuple[str, str], dict[str, Scores]] = defaultdict(dict)
    for model_name, model_scores in scores_by_model.items():
        scores_by_setting["none", ""][model_name] = model_scores.overall
        for degraded_scores in model_scores.robustness:
            scores_by_setting[degraded_scores.kind, degraded_scores.setting][model_name] = degraded_scores
    rows = [
        [*setting, *_format_score_row([scores_by_model_name.get(model_name) for model_name in scores_by_model])]
        for setting, scores_by_model_name in scores_by_setting.items()
    ]
    notes = _build_supported_score_notes([model_scores.overall for model_scores in scores_by_model.values()])
    return Table(
        "Score on degraded imagery", ["Degradation", "Strength", *scores_by_model], rows, notes, text_column_count=2
    )


def build_calibration_table(tile_set: TileSet) -> Table:
    """Build the table of expected calibration errors.

    Args:
        tile_set: Models scored on identical tiles. Those without calibration results are skipped.

    Returns:
        One row per model.
    """
    calibrations_by_model = {
        entry.name: entry.scores.calibration for entry in tile_set.entries if entry.scores.calibration
    }
    ece_rows = mark_best_cells(
        [[format_number(calibration.ece)] for calibration in calibrations_by_model.values()], lower_is_better=True
    )
    rows = [
        [model_name, *ece_cells, format_count(calibration.buildings)]
        for (model_name, calibration), ece_cells in zip(calibrations_by_model.items(), ece_rows, strict=True)
    ]
    note = "The mean gap between confidence and accuracy, over ten bins. It is biased upward for small samples."
    return Table("Expected calibration error", ["Model", "ECE", "Buildings"], rows, [note])


def format_training_overlap_note(entries: Sequence[LeaderboardEntry]) -> str:
    """State how many of each model's scored tiles come from events in its training set.

    Args:
        entries: Scored models.

    Returns:
        One sentence that groups the models with equal counts.
    """
    models_by_overlap: Mapping[str, list[str]] = defaultdict(list)
    for entry in entries:
        event_scores = entry.scores.events.values()
        overlap_text = f"{sum(scores.tiles for scores in event_scores if scores.seen):,} of {entry.scores.tiles:,}"
        models_by_overlap[
            overlap_text if any(scores.seen is not None for scores in event_scores) else "unknown"
        ].append(entry.name)
    overlap_summary = "; ".join(
        f"{overlap_text} for {format_list(model_names)}" for overlap_text, model_names in models_by_overlap.items()
    )
    return f"Tiles from events seen in training: {overlap_summary}."


def format_most_common_error(entry: LeaderboardEntry) -> str:
    """Describe the off-diagonal cell of a model's confusion matrix that has the most pixels.

    Args:
        entry: One model with its scores on one tile set.

    Returns:
        One sentence, or an empty string if every true building pixel is correct.
    """
    confusion = np.sum([tile.confusion for tile in entry.scores.tile_counts], 0)
    error_counts = confusion * (1 - np.eye(*confusion.shape, k=1, dtype=int))
    if not error_counts.any():
        return ""
    true_index, predicted_index = np.unravel_index(error_counts.argmax(), error_counts.shape)
    class_names = list(CLASS_NAMES.values())
    true_class_name, error_fraction = class_names[true_index], error_counts.max() / confusion[true_index].sum()
    error_text = (
        f"classify “{true_class_name}” as “{class_names[predicted_index - 1]}”"
        if predicted_index
        else f"miss buildings of the class “{true_class_name}”"
    )
    return f"The most common error of {entry.name} is to {error_text}, on {error_fraction:.0%} of that class's pixels."


def _format_score_row(row_scores: Sequence[Scores | None]) -> list[Cell]:
    return [
        cell for (cell,) in mark_best_cells([[format_ranking_score(scores) if scores else ""] for scores in row_scores])
    ]


def _build_supported_score_notes(all_scores: Sequence[Scores]) -> list[str]:
    return [SUPPORTED_SCORE_NOTE] * any(scores.supported for scores in all_scores)
