"""SVG plot of accuracy against throughput. Import this module lazily, because matplotlib is slow to load."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable
from itertools import product

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Annotation
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from dmgbench.report.benchmark.blocks import ModelPalette
from dmgbench.report.benchmark.leaderboard import compute_seconds_per_1000_km2
from dmgbench.report.benchmark.tradeoff import TradeoffPlot, TradeoffPoint
from dmgbench.report.tables.table import replace_control_characters

TEXT_COLOR, MUTED_COLOR, GRID_COLOR, PUBLISHED_COLOR = "#17212e", "#566273", "#e3e7ed", "#a35f00"
PLOT_STYLE = {
    "svg.fonttype": "none",  # emit text elements instead of glyph paths
    "svg.hashsalt": "dmgbench",  # deterministic element ids
    "text.parse_math": False,  # a $ in a model name is literal
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10,
    "text.color": TEXT_COLOR,
    "axes.edgecolor": "#b9c2ce",
    "axes.labelcolor": MUTED_COLOR,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "xtick.color": MUTED_COLOR,
    "ytick.color": MUTED_COLOR,
    "grid.color": GRID_COLOR,
}
TIME_TICK_SECONDS = {"1 s": 1, "10 s": 10, "1 min": 60, "10 min": 600, "1 h": 3600, "6 h": 21600, "1 day": 86400}
TIME_TICK_SECONDS |= {"1 week": 7 * 86400, "1 month": 30 * 86400, "1 year": 365 * 86400}
MAX_LABEL_LENGTH = 30
type PointLabel = tuple[Axes, tuple[float, float], str, str, str]  # axes, position, text, color, font weight


def render_tradeoff_svg(
    tradeoff_plot: TradeoffPlot, palette: ModelPalette | None = None, is_narrow: bool = False
) -> str:
    """Render the accuracy-throughput plot with its legend and caption, so that it can be used outside the page.

    Args:
        tradeoff_plot: Plot data with at least one measured point.
        palette: Color and marker of each measured model. None assigns them in the order of `tradeoff_plot.measured`.
        is_narrow: Whether to use the layout for narrow viewports.

    Returns:
        The `<svg>` element.
    """
    palette = palette or ModelPalette([point.name for point in tradeoff_plot.measured])
    return render_svg(lambda: _draw_tradeoff(tradeoff_plot, palette, is_narrow))


def render_svg(draw_figure: Callable[[], Figure]) -> str:
    """Render a figure as reproducible SVG in the report's style.

    Args:
        draw_figure: Creates the figure. It is called with `PLOT_STYLE` active.

    Returns:
        The `<svg>` element, without an XML prolog or metadata.
    """
    with matplotlib.style.context(["default", PLOT_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts render the text
        buffer = io.StringIO()
        draw_figure().savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + buffer.getvalue().partition("<svg")[2]


def _draw_tradeoff(tradeoff_plot: TradeoffPlot, palette: ModelPalette, is_narrow: bool) -> Figure:
    figure = Figure((4.1, 6.6) if is_narrow else (9.6, 5.5), layout="constrained")
    FigureCanvasAgg(figure)
    height_ratios = [6, 1] if tradeoff_plot.unscored else [1]
    panels = list(figure.subplots(len(height_ratios), sharex=True, height_ratios=height_ratios, squeeze=False)[:, 0])
    _configure_axes(panels, tradeoff_plot, is_narrow)
    labels = _plot_scores(panels[0], tradeoff_plot, palette)
    if tradeoff_plot.unscored:
        unscored_axes = panels[1]
        unscored_axes.set(ylim=(-1, 1), yticks=[0], yticklabels=["not\nscored"])
        for point in tradeoff_plot.unscored:
            unscored_axes.plot(point.pixels_per_second, 0, "s", color="#8d98a7", markersize=6)
            labels.append(
                (unscored_axes, (point.pixels_per_second, 0), _format_point_name(point), MUTED_COLOR, "normal")
            )
    figure.legend(loc="outside upper left", ncols=1 if is_narrow else 3, frameon=False, fontsize=9, columnspacing=1.4)
    figure.supxlabel(
        textwrap.fill(replace_control_characters(tradeoff_plot.caption), 62 if is_narrow else 148),
        x=0.01,
        ha="left",
        size=8.5,
        color=MUTED_COLOR,
    )
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    data_to_display = panels[0].transData.transform
    line_segments = [
        [(point.pixels_per_second, endpoint) for endpoint in point.interval]
        for point in tradeoff_plot.measured
        if point.interval
    ]
    frontier = [(point.pixels_per_second, point.score or 0) for point in tradeoff_plot.frontier]
    step_starts = [panels[0].get_xlim()[0], *(throughput for throughput, _ in frontier)]
    line_segments += [
        [(step_start, endpoint[1]), endpoint] for step_start, endpoint in zip(step_starts, frontier, strict=False)
    ]
    _position_labels(labels, [Bbox(data_to_display(segment)).padded(3) for segment in line_segments])
    return figure


def _configure_axes(panels: list[Axes], tradeoff_plot: TradeoffPlot, is_narrow: bool) -> None:
    score_axes, bottom_axes = panels[0], panels[-1]
    throughputs = [
        point.pixels_per_second
        for point in (*tradeoff_plot.measured, *tradeoff_plot.published, *tradeoff_plot.unscored)
    ]
    margin_factor = max(3.5, (max(throughputs) / min(throughputs)) ** 0.15)
    min_throughput, max_throughput = min(throughputs) / margin_factor, max(throughputs) * margin_factor
    scores = [
        score
        for point in (*tradeoff_plot.measured, *tradeoff_plot.published)
        for score in (point.score or 0, *(point.interval or ()))
    ]
    score_axes.set(
        xscale="log", xlim=(min_throughput, max_throughput), ylabel=f"{tradeoff_plot.metric_name} (higher is better)"
    )
    score_axes.set_ylim(
        max(math.floor(10 * min(scores) - 1) / 10, -0.02), min(math.ceil(10 * max(scores) + 0.5) / 10, 1.02)
    )
    bottom_axes.set_xlabel("Pixels per second (log scale)")
    bottom_axes.xaxis.set_major_locator(LogLocator(numticks=5 if is_narrow else 12))
    bottom_axes.xaxis.set_major_formatter(EngFormatter())
    bottom_axes.xaxis.set_minor_formatter(NullFormatter())
    score_axes.grid()
    bottom_axes.grid(True, axis="x")

    throughputs_by_tick: dict[str, float] = {}
    min_tick_ratio = (max_throughput / min_throughput) ** (0.2 if is_narrow else 0.07)
    for tick_label, tick_seconds in TIME_TICK_SECONDS.items():
        tick_throughput = compute_seconds_per_1000_km2(tick_seconds)  # the conversion is its own inverse
        if min_throughput < tick_throughput < max_throughput and tick_throughput * min_tick_ratio < min(
            throughputs_by_tick.values(), default=math.inf
        ):
            throughputs_by_tick[tick_label] = tick_throughput
    time_axis = score_axes.secondary_xaxis("top")
    time_axis.set_xticks(list(throughputs_by_tick.values()), list(throughputs_by_tick))
    time_axis.minorticks_off()
    time_axis.set_xlabel("Time for 1,000 km²")


def _plot_scores(axes: Axes, tradeoff_plot: TradeoffPlot, palette: ModelPalette) -> list[PointLabel]:
    labels: list[PointLabel] = []
    frontier = tradeoff_plot.frontier
    for point in tradeoff_plot.measured:
        color, position = palette.get_color(point.name), (point.pixels_per_second, point.score or 0)
        if point.interval:
            axes.vlines(position[0], *point.interval, color=color, linewidth=2, alpha=0.5)
        axes.plot(*position, palette.get_marker(point.name), color=color, markersize=9, zorder=3 + (point in frontier))
        labels.append(
            (
                axes,
                position,
                f"{_format_point_name(point)}\n{position[1]:.3f}",
                TEXT_COLOR,
                "bold" if point in frontier else "normal",
            )
        )

    # Pareto frontier: a measured model dominates every point below this step line.
    throughputs = [axes.get_xlim()[0], *(point.pixels_per_second for point in frontier), frontier[-1].pixels_per_second]
    scores = [frontier[0].score or 0, *(point.score or 0 for point in frontier), axes.get_ylim()[0]]
    axes.step(
        throughputs[:-1],
        scores[:-1],
        "--",
        where="pre",
        color=MUTED_COLOR,
        linewidth=1,
        label="Frontier of the measured models",
    )
    axes.fill_between(throughputs, scores, scores[-1], step="pre", color=MUTED_COLOR, alpha=0.05, linewidth=0)

    for point in tradeoff_plot.published:
        position = (point.pixels_per_second, point.score or 0)
        legend_label = "Quoted score, from other tiles: not comparable" * (point is tradeoff_plot.published[0])
        axes.plot(
            *position,
            "D",
            color=PUBLISHED_COLOR,
            markerfacecolor="white",
            markeredgewidth=1.4,
            markersize=7,
            label=legend_label,
        )
        labels.append(
            (axes, position, f"{_format_point_name(point)}\n{position[1]:.3f} quoted", PUBLISHED_COLOR, "normal")
        )
    return labels


def _position_labels(labels: list[PointLabel], obstacles: list[Bbox]) -> None:
    """Position each label in the direction that minimizes its area over `obstacles` or outside the axes."""
    obstacles += [
        Bbox([point - 8, point + 8]) for point in (axes.transData.transform(position) for axes, position, *_ in labels)
    ]
    directions = [(1, 0), (-1, 0), *product((1, -1, 0), (1, -1))]
    for axes, position, text, color, font_weight in labels:
        candidates: list[tuple[int, int, Annotation, Bbox]] = []
        for x_direction, y_direction in directions if "\n" in text else directions[::-1]:
            label = axes.annotate(
                text, position, (9 * x_direction, 7 * y_direction), textcoords="offset points", size=9.5
            )
            label.set(
                color=color,
                weight=font_weight,
                ha=("center", "left", "right")[x_direction],
                va=("center", "bottom", "top")[y_direction],
            )
            box = label.get_window_extent().padded(1)
            overlap_cost = sum(_compute_overlap_area(box, obstacle) for obstacle in obstacles) + 2 * (
                box.width * box.height - _compute_overlap_area(box, axes.bbox)
            )
            candidates.append((round(overlap_cost), len(candidates), label, box))
        best_candidate, *rejected_candidates = sorted(candidates)
        obstacles.append(best_candidate[3])
        for _, _, label, _ in rejected_candidates:
            label.remove()


def _compute_overlap_area(first_box: Bbox, second_box: Bbox) -> float:
    intersection = Bbox.intersection(first_box, second_box)
    return 0 if intersection is None else intersection.width * intersection.height


def _format_point_name(point: TradeoffPoint) -> str:
    return truncate_label(point.name) + "†" * point.extrapolated


def truncate_label(text: str) -> str:
    """Sanitize a plot label and limit it to `MAX_LABEL_LENGTH` characters.

    Args:
        text: Model name or annotation, of any length.

    Returns:
        The label. If it exceeds the limit, an ellipsis replaces its start.
    """
    sanitized_text = replace_control_characters(text)
    return sanitized_text if len(sanitized_text) <= MAX_LABEL_LENGTH else f"…{sanitized_text[1 - MAX_LABEL_LENGTH :]}"
