"""Headings, notes and cell formatters for the xView2 metrics, shared by all score tables."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from dmgbench.core.text_formatting import format_list
from dmgbench.metrics.scores import SCORED_CLASS_NAMES
from dmgbench.report.tables.table import Cell, NumberCell, format_number
from dmgbench.results.base import Interval
from dmgbench.results.evaluation import ScoreDifference, Scores

CLASS_NAMES = dict(zip(SCORED_CLASS_NAMES[1:], ("no damage", "minor", "major", "destroyed"), strict=True))
METRIC_HEADINGS = [
    "BLD-1",
    *(f"DMG-{index}\n{class_name}" for index, class_name in enumerate(CLASS_NAMES.values())),
    "DMG-mean",
    "Score",
]
SUPPORTED_SCORE_HEADING = "Supported\nscore"
NO_INTERVAL = "no interval"
TRAINING_STATUS_LABELS = {True: "seen", False: "unseen", None: "?"}
DEGENERATE_SCORE_NOTE = (
    "* A class is absent (n/a) or too rare to score (†), which can collapse the score. "
    "The DMG-mean in parentheses and the supported score exclude those classes."
)
SUPPORTED_SCORE_NOTE = "* Supported score: it excludes absent or rare classes, which collapse the official score."
LOW_SUPPORT_NOTE = "n/a: absent from the ground truth. †: too rare to score."
TOO_LITTLE_DAMAGE = "too little damage to score"


def is_score_degenerate(scores: Scores) -> bool:
    """Check whether an absent or low-support damage class dominates the official score's harmonic mean.

    Args:
        scores: Scores of one group of tiles.

    Returns:
        True if a damage class has no ground-truth pixels or is excluded from `scores.supported`.
    """
    return bool(scores.supported) or not all(scores.support[class_name] for class_name in CLASS_NAMES)


def has_scorable_damage(scores: Scores) -> bool:
    """Check whether any of the minor, major and destroyed classes has ground-truth pixels and is a supported class.

    Args:
        scores: Scores of one group of tiles.

    Returns:
        False if the ranking score would be high for a model that never predicts damage.
    """
    scored_classes = scores.supported.classes if scores.supported else CLASS_NAMES
    return any(scores.support[class_name] for class_name in scored_classes if class_name != "dmg_0")


def build_collapse_notes(row_scores: Iterable[Scores]) -> list[str]:
    """Build the footnote that explains degenerate scores.

    Args:
        row_scores: Scores of every row in a table.

    Returns:
        `[DEGENERATE_SCORE_NOTE]` if any score is degenerate, otherwise an empty list.
    """
    return [DEGENERATE_SCORE_NOTE] * any(map(is_score_degenerate, row_scores))


def format_score_cells(scores: Scores) -> list[Cell]:
    """Format the seven xView2 metrics. A degenerate score always carries a footnote marker.

    Args:
        scores: Scores of one group of tiles.

    Returns:
        One cell per entry of `METRIC_HEADINGS`.
    """
    low_support_classes = CLASS_NAMES.keys() - scores.supported.classes if scores.supported else set()
    cells = [
        format_number(getattr(scores, class_name), "{:.3f}†" if class_name in low_support_classes else "{:.3f}")
        if scores.support[class_name]
        else "n/a"
        for class_name in SCORED_CLASS_NAMES
    ]
    if not is_score_degenerate(scores):
        return [*cells, format_number(scores.dmg_mean), format_number(scores.score)]
    dmg_mean = scores.supported.dmg_mean if scores.supported else scores.dmg_mean_present
    return [*cells, format_number(dmg_mean, "({:.3f})", "(n/a)"), format_number(scores.score, "{:.3f}*")]


def build_score_grid(row_scores: Sequence[Scores]) -> tuple[list[str], list[list[Cell]]]:
    """Build the metric columns of a score table.

    The columns are the seven xView2 metrics, the supported score if any row has one, the confidence interval of
    the ranking score, and the binary damage F1.

    Args:
        row_scores: Scores of each table row.

    Returns:
        The column headings, and the cells of each row.
    """
    has_supported_score = any(scores.supported for scores in row_scores)
    cell_rows = [
        [
            *format_score_cells(scores),
            *[format_ranking_score(scores, supported_marker="")] * has_supported_score,
            format_ranking_interval(scores),
            format_damaged_f1(scores),
        ]
        for scores in row_scores
    ]
    return [
        *METRIC_HEADINGS,
        *[SUPPORTED_SCORE_HEADING] * has_supported_score,
        "95% interval",
        "Damaged\nor not",
    ], cell_rows


def format_ranking_score(scores: Scores, supported_marker: str = "*") -> Cell:
    """Format the score that ranks models.

    Args:
        scores: Scores of one group of tiles.
        supported_marker: Suffix that marks a supported score.

    Returns:
        The supported score if there is one, otherwise the official score, or `TOO_LITTLE_DAMAGE`.
    """
    if not has_scorable_damage(scores):
        return TOO_LITTLE_DAMAGE
    return format_number(scores.ranking_score, "{:.3f}" + supported_marker * bool(scores.supported))


def format_ranking_interval(scores: Scores) -> Cell:
    """Format the confidence interval of the ranking score.

    Args:
        scores: Scores of one group of tiles.

    Returns:
        A cell that sorts by the lower bound, or `NO_INTERVAL`.
    """
    interval = scores.ranking_interval
    return (
        NumberCell(interval[0], format_interval(interval)) if interval and has_scorable_damage(scores) else NO_INTERVAL
    )


def mark_best_cells(rows: Sequence[Sequence[Cell]], lower_is_better: bool = False) -> list[list[Cell]]:
    """Set `is_best` on the best cells of each column.

    Ties are detected on the formatted text. A column whose values are all equal has no best cell.

    Args:
        rows: Rows of equal length. They are not modified.
        lower_is_better: Whether to mark the minimum instead of the maximum.

    Returns:
        A copy of `rows` with the best cells marked.
    """
    marked_rows = [list(row) for row in rows]
    for index, column in enumerate(zip(*rows, strict=True)):
        numeric_cells = [cell for cell in column if isinstance(cell, NumberCell)]
        if len({cell.text for cell in numeric_cells}) > 1:
            best_cell = (min if lower_is_better else max)(numeric_cells, key=lambda cell: cell.value)
            for row in marked_rows:
                if isinstance(cell := row[index], NumberCell) and cell.text == best_cell.text:
                    row[index] = replace(cell, is_best=True)
    return marked_rows


def format_supported_classes(scores: Scores) -> str:
    """Describe the damage classes that the supported score includes.

    Args:
        scores: Scores of one group of tiles.

    Returns:
        A phrase such as "over no damage and minor", or an empty string if there is no supported score.
    """
    return (
        f"over {format_list(CLASS_NAMES[class_name] for class_name in scores.supported.classes)}"
        if scores.supported
        else ""
    )


def format_damaged_f1(scores: Scores) -> Cell:
    """Format the binary F1 of damaged (minor or worse) against undamaged.

    Args:
        scores: Scores of one group of tiles.

    Returns:
        A numeric cell, or "n/a" if the metric is undefined.
    """
    return format_number(scores.damaged_f1, placeholder="n/a")


def format_interval(interval: Interval | None) -> str:
    """Format a confidence interval.

    Args:
        interval: Lower and upper bound, or None.

    Returns:
        "low-high" with three decimals, or `NO_INTERVAL`.
    """
    return "{:.3f}-{:.3f}".format(*interval) if interval else NO_INTERVAL


def format_signed_interval(difference: ScoreDifference) -> str:
    """Format the confidence interval of a score difference.

    Args:
        difference: Paired score difference.

    Returns:
        Both bounds with explicit signs, or `NO_INTERVAL`.
    """
    return "{:+.3f} to {:+.3f}".format(*difference.interval) if difference.interval else NO_INTERVAL
