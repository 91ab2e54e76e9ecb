"""Data for the plot of accuracy against throughput."""

from dataclasses import dataclass

from dmgbench.core.text_formatting import select_applicable_notes
from dmgbench.core.timing_modes import TIMING_MODES
from dmgbench.report.benchmark.leaderboard import TileSet, TimingGroup, build_precision_notes, get_throughput
from dmgbench.report.benchmark.published import PUBLISHED_SCORES
from dmgbench.results.base import Interval
from dmgbench.results.speed import Timing


@dataclass(frozen=True)
class TradeoffPoint:
    name: str
    pixels_per_second: float
    score: float | None = None
    interval: Interval | None = None
    extrapolated: bool = False


@dataclass(frozen=True)
class TradeoffPlot:
    """The points and caption of an accuracy-throughput plot.

    Attributes:
        measured: Models with a measured score and throughput.
        published: Models with a published score and a measured throughput.
        unscored: Models with only a throughput.
        metric_name: Label of the score axis.
    """

    caption: str
    measured: list[TradeoffPoint]
    published: list[TradeoffPoint]
    unscored: list[TradeoffPoint]
    metric_name: str = "xView2 score"

    @property
    def frontier(self) -> list[TradeoffPoint]:
        """The Pareto frontier of the measured models in score and throughput, slowest first."""
        frontier: list[TradeoffPoint] = []
        for point in sorted(self.measured, key=lambda point: (point.pixels_per_second, point.score), reverse=True):
            if not frontier or (point.score or 0) > (frontier[-1].score or 0):
                frontier.append(point)
        return frontier[::-1]


def build_tradeoff_plot(tile_set: TileSet, timing_group: TimingGroup, include_published: bool = False) -> TradeoffPlot:
    """Join scores and timings into plot data.

    Args:
        tile_set: Models scored on identical tiles.
        timing_group: Timings from one device.
        include_published: Whether to add the published scores of the timed models.

    Returns:
        The points of every model timed in the selected mode, and a caption that states the method.
    """
    # Use the mode that covers the most models, unless it omits a scored model.
    scored_models = {entry.scores.model for entry in tile_set.entries}
    mode = timing_group.select_mode()
    if any(
        timing_group.find_timing(entry, timing_group.select_mode(scored_models))
        and not timing_group.find_timing(entry, mode)
        for entry in tile_set.entries
    ):
        mode = timing_group.select_mode(scored_models)
    measured_points = [
        _build_point(entry.name, timing, entry.score, entry.scores.overall.ranking_interval)
        for entry in tile_set.entries
        if (timing := timing_group.find_timing(entry, mode))
    ]
    # Published scores are misleading next to synthetic data or a degenerate score.
    published_scores = (
        PUBLISHED_SCORES if include_published and not (tile_set.is_score_degenerate or tile_set.synthetic) else {}
    )
    timings = timing_group.get_mode_timings(mode)
    return TradeoffPlot(
        _format_caption(tile_set, timing_group, mode),
        measured_points,
        [
            _build_point(timing.model, timing, published_scores[timing.model].score)
            for timing in timings
            if timing.model in published_scores
        ],
        [
            _build_point(timing_group.format_run_name(timing), timing)
            for timing in timings
            if timing.model not in {*scored_models, *published_scores}
        ],
        "Supported score" if tile_set.is_score_degenerate else "xView2 score",
    )


def _format_caption(tile_set: TileSet, timing_group: TimingGroup, mode: str) -> str:
    training_statuses = {scores.seen for entry in tile_set.entries for scores in entry.scores.events.values()}
    height, width = timing_group.image_size
    timings = timing_group.get_mode_timings(mode)
    skipping_models = sorted({timing.model for timing in timings if timing.skipping})
    random_weight_models = sorted({timing.model for timing in timings if timing.random_weights})
    contaminated_models = [entry.name for entry in tile_set.entries if entry.scores.trained_tiles_scored]
    interval_clause = "bars are 95% intervals" if tile_set.tile_count > 1 else "there is no interval"
    sentences = [
        (f"Scored on {tile_set.title}; {interval_clause}.", True),
        (
            "Training included other tiles of the same events.",
            training_statuses == {True} and not tile_set.synthetic and not contaminated_models,
        ),
        ("Training included none of these events.", training_statuses == {False} and not tile_set.synthetic),
        (f"Trained on some of these tiles: {', '.join(contaminated_models)}.", contaminated_models),
        ("The score excludes absent or rare classes.", tile_set.is_score_degenerate),
        (
            f"Timed in {mode} mode ({TIMING_MODES[mode].description}), {width} x {height} px, on {timing_group.title}.",
            True,
        ),
        *(
            (note, True)
            for entry in tile_set.entries
            for note in build_precision_notes(entry, timing_group.find_timing(entry, mode))
        ),
        (f"Timed with random weights: {', '.join(random_weight_models)}.", random_weight_models),
        (f"Timed with skipping on, which depends on the data: {', '.join(skipping_models)}.", skipping_models),
        ("† Speed extrapolated from smaller pairs.", any(timing.extrapolated_from_px for timing in timings)),
    ]
    return " ".join(select_applicable_notes(sentences))


def _build_point(
    name: str, timing: Timing, score: float | None = None, interval: Interval | None = None
) -> TradeoffPoint:
    return TradeoffPoint(name, get_throughput(timing), score, interval, bool(timing.extrapolated_from_px))
