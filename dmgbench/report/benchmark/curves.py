"""Robustness curves and reliability diagrams. Import this module lazily, because matplotlib is slow to load."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dmgbench.report.benchmark.blocks import ModelPalette, ReliabilityDiagram, RobustnessCurves
from dmgbench.report.benchmark.plots import MUTED_COLOR, truncate_label


def draw_robustness_curves(curves: RobustnessCurves, palette: ModelPalette, is_narrow: bool) -> Figure:
    """Plot each model's score against degradation strength.

    Args:
        curves: Scores of the tested models.
        palette: Color and marker of each model.
        is_narrow: Whether to use the layout for narrow viewports.

    Returns:
        A figure with one panel per degradation kind.
    """
    degradation_kinds = list(
        dict.fromkeys(scores.kind for model_scores in curves.models.values() for scores in model_scores.robustness)
    )
    column_count = 2 if is_narrow else 4
    row_count = -(-len(degradation_kinds) // column_count)
    figure = Figure((4.1 if is_narrow else 9.6, 0.5 + 2.1 * row_count), layout="constrained")
    panels = figure.subplots(row_count, column_count, sharey=True, squeeze=False)
    for axes, degradation_kind in zip(panels.flat, degradation_kinds, strict=False):
        for model_name, model_scores in curves.models.items():
            degraded_scores = [scores for scores in model_scores.robustness if scores.kind == degradation_kind]
            levels = [0, *(scores.level for scores in degraded_scores)]
            _plot_series(
                axes,
                palette,
                model_name,
                levels,
                [scores.ranking_score for scores in (model_scores.overall, *degraded_scores)],
            )
            axes.set_xticks(
                levels,
                ["none", *(truncate_label(scores.setting).replace(" ", "\n", 1) for scores in degraded_scores)],
                size=8,
            )
        axes.set(title=truncate_label(degradation_kind), ylim=(0, 1))
        axes.grid(axis="y")
    for axes in panels[:, 0]:
        axes.set_ylabel(curves.metric_name)
    _add_legend(figure, panels[0, 0], list(curves.models), is_narrow)
    return figure


def draw_reliability_diagram(diagram: ReliabilityDiagram, palette: ModelPalette, is_narrow: bool) -> Figure:
    """Plot accuracy and building count against predicted confidence.

    Args:
        diagram: Calibration bins of each model.
        palette: Color and marker of each model.
        is_narrow: Whether to use the layout for narrow viewports.

    Returns:
        A figure with an accuracy panel and a count panel.
    """
    figure = Figure((4.1, 4.4) if is_narrow else (9.6, 3.8), layout="constrained")
    accuracy_axes, count_axes = figure.subplots(2, height_ratios=[3, 1]) if is_narrow else figure.subplots(1, 2)
    for model_name, calibration in diagram.models.items():
        confidences = [confidence_bin.confidence for confidence_bin in calibration.bins]
        _plot_series(
            accuracy_axes,
            palette,
            model_name,
            confidences,
            [confidence_bin.accuracy for confidence_bin in calibration.bins],
        )
        _plot_series(
            count_axes,
            palette,
            model_name,
            confidences,
            [confidence_bin.buildings for confidence_bin in calibration.bins],
        )
    _add_legend(figure, accuracy_axes, list(diagram.models), is_narrow)
    accuracy_axes.axline((0, 0), slope=1, color=MUTED_COLOR, linestyle="--", linewidth=1)
    accuracy_axes.set(xlim=(0.2, 1), ylim=(0, 1.02), xlabel="Confidence", ylabel="Accuracy")
    count_axes.set(xlim=(0.2, 1), xlabel="Confidence", ylabel="Buildings")
    count_axes.set_ylim(0)
    accuracy_axes.grid()
    count_axes.grid()
    return figure


def _plot_series(
    axes: Axes, palette: ModelPalette, model_name: str, x_values: Sequence[float], y_values: Sequence[float]
) -> None:
    axes.plot(
        x_values,
        y_values,
        color=palette.get_color(model_name),
        marker=palette.get_marker(model_name),
        markersize=4,
    )


def _add_legend(figure: Figure, axes: Axes, model_names: list[str], is_narrow: bool) -> None:
    labels = list(map(truncate_label, model_names))
    figure.legend(axes.lines, labels, loc="outside upper left", ncols=1 if is_narrow else 3, frameon=False)
