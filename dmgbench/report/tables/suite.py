"""Tables for the `run` and `compare` commands."""

from collections.abc import Iterable
from dataclasses import replace

from dmgbench.report.tables.score_cells import build_collapse_notes, build_score_grid
from dmgbench.report.tables.speed import build_speed_tables
from dmgbench.report.tables.table import Cell, Table, format_count, format_number, format_synthetic_suffix
from dmgbench.results.base import Interval
from dmgbench.results.comparison import CompareResult, ScoreChange, TimingChange
from dmgbench.results.evaluation import EvalResult
from dmgbench.results.speed import SpeedResult


def build_suite_tables(results: Iterable[EvalResult | SpeedResult]) -> list[Table]:
    """Summarize the results of a suite.

    Args:
        results: Evaluation and speed results of the suite.

    Returns:
        For each dataset, a table of overall scores and the tables of `speed`.
    """
    tables = []
    for result in results:
        if isinstance(result, EvalResult):
            all_scores = [model_scores.overall for model_scores in result.results]
            headings, cell_rows = build_score_grid(all_scores)
            rows = [
                [model_scores.model, format_count(model_scores.tiles), *cells]
                for model_scores, cells in zip(result.results, cell_rows, strict=True)
            ]
            title = f"{result.dataset}: pixel F1{format_synthetic_suffix(result.synthetic)}"
            tables.append(Table(title, ["Model", "Tiles", *headings], rows, build_collapse_notes(all_scores)))
        else:
            title_prefix = f"{result.dataset}, " if result.dataset else ""
            tables += [replace(table, title=title_prefix + table.title) for table in build_speed_tables(result)]
    return tables


def build_compare_tables(result: CompareResult) -> list[Table]:
    """Build the tables of a comparison.

    Args:
        result: Result of `compare`.

    Returns:
        The table of score changes and the table of timing changes. An empty table is omitted.
    """
    interval_heading = f"{100 * result.confidence:.3g}% interval"
    score_rows: list[list[Cell]] = [
        [
            _format_model_names(change),
            change.dataset or "",
            change.event or "overall",
            change.metric,
            format_number(change.base),
            format_number(change.new),
            format_number(change.difference, "{:+.3f}"),
            _format_interval(change.interval, "{:+.3f}"),
            change.verdict or "",
        ]
        for change in result.scores
    ]
    timing_rows: list[list[Cell]] = [
        [
            _format_model_names(change),
            change.dataset or "",
            change.mode,
            format_number(change.base, "{:,.0f}"),
            format_number(change.new, "{:,.0f}"),
            format_number(change.slowdown, "{:+.1%}"),
            _format_interval(change.interval, "{:+.1%}"),
            change.verdict,
        ]
        for change in result.timings
    ]
    tables = [
        Table(
            "Scores, paired by tile",
            ["Model", "Dataset", "Event", "Metric", "Base", "New", "Change", interval_heading, "Verdict"],
            score_rows,
            [f"A regression is a significant drop of the overall score by more than {result.max_score_drop:g}."],
            text_column_count=4,
        ),
        Table(
            "Timings, in pixels/second",
            ["Model", "Dataset", "Mode", "Base", "New", "Slowdown", interval_heading, "Verdict"],
            timing_rows,
            [f"A regression is a slowdown whose whole interval exceeds {100 * result.max_slowdown:g}%."],
            text_column_count=3,
        ),
    ]
    return [table for table in tables if table.rows]


def _format_model_names(change: ScoreChange | TimingChange) -> str:
    return change.model if change.base_model == change.model else f"{change.base_model} to {change.model}"


def _format_interval(interval: Interval | None, template: str) -> str:
    return " to ".join(map(template.format, interval)) if interval else ""
