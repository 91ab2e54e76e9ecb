"""The long-format `results.csv` of a suite: one row per model, dataset, event or mode, and metric."""

import csv
import io
from collections.abc import Iterable, Iterator

from dmgbench.core.spreadsheets import escape_formula
from dmgbench.core.text_formatting import select_applicable_notes
from dmgbench.report.benchmark.leaderboard import format_device
from dmgbench.report.tables.table import replace_control_characters
from dmgbench.results.base import Interval
from dmgbench.results.evaluation import METRIC_NAMES, EvalResult, Scores
from dmgbench.results.speed import SpeedResult

COLUMNS = ("model", "dataset", "event", "machine", "mode", "metric", "value", "low", "high", "precision", "caveats")
ALL_EVENTS = "overall"
TIMING_METRIC_NAMES = (
    "pixels_per_second",
    "spread",
    "latency_p50_seconds",
    "latency_p99_seconds",
    "seconds_per_1000_km2",
    "cost_per_1000_km2",
    "joules_per_megapixel",
    "gmac_per_pair",
)

type Row = dict[str, str | float | None]


def format_metrics_csv(results: Iterable[EvalResult | SpeedResult]) -> str:
    """Serialize the metrics of results to CSV.

    Args:
        results: The results of a suite.

    Returns:
        A header and one row per measured value. A cell that does not apply is empty.
    """
    csv_buffer = io.StringIO()
    writer = csv.DictWriter(csv_buffer, COLUMNS, lineterminator="\n")
    writer.writeheader()
    for result in results:
        for row in _iter_score_rows(result) if isinstance(result, EvalResult) else _iter_timing_rows(result):
            if row["value"] is not None:
                writer.writerow(
                    {
                        column: escape_formula(replace_control_characters(cell)) if isinstance(cell, str) else cell
                        for column, cell in {"dataset": result.dataset, **row}.items()
                    }
                )
    return csv_buffer.getvalue()


def _iter_score_rows(result: EvalResult) -> Iterator[Row]:
    for model_scores in result.results:
        caveats = select_applicable_notes(
            [
                ("synthetic", result.synthetic),
                ("partial split", result.missing_events),
                ("limited", result.limit),
                ("includes training tiles", model_scores.trained_tiles_scored),
            ]
        )
        for event, scores in [(ALL_EVENTS, model_scores.overall), *model_scores.events.items()]:
            for metric, value, interval in _iter_score_metrics(scores):
                lower_bound, upper_bound = interval or (None, None)
                yield {
                    "model": model_scores.model,
                    "event": event,
                    "machine": result.machine_name,
                    "metric": metric,
                    "value": value,
                    "low": lower_bound,
                    "high": upper_bound,
                    "precision": model_scores.card.precision if model_scores.card else None,
                    "caveats": "; ".join(caveats),
                }


def _iter_score_metrics(scores: Scores) -> Iterator[tuple[str, float | None, Interval | None]]:
    for metric_name in (*METRIC_NAMES, "damaged_f1", "tiles"):
        yield metric_name, getattr(scores, metric_name), scores.intervals.get(metric_name)
    if scores.supported:
        yield "supported", scores.supported.score, scores.supported.interval


def _iter_timing_rows(result: SpeedResult) -> Iterator[Row]:
    for timing in result.results:
        caveats = select_applicable_notes(
            [
                ("synthetic", result.synthetic),
                ("random weights", timing.random_weights),
                ("extrapolated", timing.extrapolated_from_px),
                ("noisy", timing.noisy),
            ]
        )
        for metric in TIMING_METRIC_NAMES:
            yield {
                "model": timing.model,
                "machine": result.machine_name or format_device(result, timing),
                "mode": timing.mode,
                "metric": metric,
                "value": getattr(timing, metric),
                "precision": timing.card.precision if timing.card else None,
                "caveats": "; ".join(caveats),
            }
