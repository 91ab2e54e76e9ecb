"""Rendering of a benchmark report as one HTML or Markdown document."""

from pathlib import Path

from markupsafe import Markup

from dmgbench.report.benchmark.blocks import STAGE_COLORS, ModelPalette, ReliabilityDiagram, Report, RobustnessCurves
from dmgbench.report.benchmark.tradeoff import TradeoffPlot
from dmgbench.report.html import write_page
from dmgbench.report.tables.formats import escape_markdown_paragraph, format_markdown_table


def write_benchmark_page(report: Report, output_path: Path) -> None:
    """Write a report as a self-contained HTML page.

    Args:
        report: Report to render.
        output_path: Output file.

    Raises:
        DmgbenchError: If `output_path` cannot be written.
    """
    write_page(
        output_path,
        "benchmark.html.j2",
        report=report,
        render_plot=_render_plot,
        get_block_type=lambda block: type(block).__name__,
        STAGE_COLORS=STAGE_COLORS,
    )


def format_markdown_report(report: Report) -> str:
    """Serialize a report to Markdown.

    Args:
        report: Report to serialize.

    Returns:
        The recommendation and every table. Charts and images are omitted.
    """
    recommendation = report.recommendation
    paragraphs = [
        "# dmgbench report",
        *map(escape_markdown_paragraph, (recommendation.headline, *recommendation.summary)),
        *map(escape_markdown_paragraph, (*recommendation.warnings, *recommendation.reasons)),
    ]
    for section in report.sections:
        if tables := list(section.iter_tables()):
            paragraphs += [f"## {section.title}", *map(format_markdown_table, tables)]
    return "\n\n".join(paragraphs) + "\n"


def _render_plot(
    block: TradeoffPlot | RobustnessCurves | ReliabilityDiagram, palette: ModelPalette, is_narrow: bool
) -> Markup:
    from dmgbench.report.benchmark.curves import draw_reliability_diagram, draw_robustness_curves
    from dmgbench.report.benchmark.plots import render_svg, render_tradeoff_svg

    # matplotlib escapes all text in the SVG, so it is safe to mark as markup.
    if isinstance(block, RobustnessCurves):
        return Markup(render_svg(lambda: draw_robustness_curves(block, palette, is_narrow)))
    if isinstance(block, ReliabilityDiagram):
        return Markup(render_svg(lambda: draw_reliability_diagram(block, palette, is_narrow)))
    return Markup(render_tradeoff_svg(block, palette, is_narrow))
