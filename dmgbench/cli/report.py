"""Command-line interface for converting result files to an HTML report or to Markdown, CSV or LaTeX tables."""

from pathlib import Path

import click

from dmgbench.cli import _options
from dmgbench.cli._help import SectionedCommand


@click.command("report", cls=SectionedCommand)
@click.argument("results", nargs=-1, required=True, type=_options.PATH_TYPE, metavar="RESULT.json...")
@click.option(
    "-o",
    "--out",
    "output_path",
    required=True,
    type=_options.PATH_TYPE,
    metavar="FILE",
    help="A page (.html), or tables (.md, .csv, .tex).",
)
@click.option("--no-gallery", is_flag=True, help="Omit the imagery from a benchmark page.")
@click.option("--quoted", is_flag=True, help="Add published scores and speed ratios beside the measured ones.")
@click.option("--fairness", is_flag=True, help="Add the gaps between groups of tiles in each eval result.")
@click.option(
    "--table",
    metavar="NAME",
    help="Write only this table, formatted for a paper: recommendation, leaderboard, datasets, events, hazards, "
    "buildings, robustness, calibration, speed, machines, study, gholami-scores or gholami-speed.",
)
def run_command(
    results: tuple[Path, ...], output_path: Path, no_gallery: bool, quoted: bool, fairness: bool, table: str | None
) -> None:
    """Convert result files to an HTML page or tables."""
    from dmgbench.cli._output import print_lines, print_warnings
    from dmgbench.workflows.report.write import REPORT_SUFFIXES, write_report, write_table

    if output_path.suffix.lower() not in REPORT_SUFFIXES:
        raise click.BadParameter(f"end the name with one of {', '.join(REPORT_SUFFIXES)}", param_hint="--out")
    if table is not None:
        write_table(results, table.lower(), output_path, quoted=quoted)
        print_lines(f"Wrote {output_path}.")
        return
    report = write_report(results, output_path, gallery=not no_gallery, quoted=quoted, fairness=fairness)
    print_warnings(f"no previews for {gallery.model}. {gallery.error}" for gallery in report.galleries if gallery.error)
    print_warnings(report.recommendation.warnings)
    print_lines(report.recommendation.headline, *report.recommendation.summary, f"Wrote {output_path}.")
