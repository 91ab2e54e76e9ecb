"""Command-line interface for scoring and timing the models of a benchmark suite."""

from pathlib import Path

import click

from dmgbench.cli import _options
from dmgbench.cli._help import SectionedCommand


@click.command("run", cls=SectionedCommand)
@click.argument("suite", metavar="SUITE")
@_options.output_option
@click.option(
    "--data",
    "data_values",
    multiple=True,
    metavar="[NAME=]DIR",
    help="Directory of the dataset NAME, or of every dataset that has no path. May be repeated.",
)
@_options.machine_name_option
@click.option("--overwrite", is_flag=True, help="Run everything again instead of resuming.")
def run_command(
    suite: str, output_directory: Path, data_values: tuple[str, ...], machine_name: str | None, overwrite: bool
) -> None:
    """Score and time the models of a benchmark suite.

    SUITE is a TOML file (see docs/suites.md) or a built-in suite: quick, or gholami-2022, which needs --data XBD.
    """
    from dmgbench.cli._output import get_command_line, print_lines, print_tables, print_warnings, show_progress
    from dmgbench.core.errors import raise_validation_errors
    from dmgbench.report.tables.suite import build_suite_tables
    from dmgbench.workflows.suite.run import CSV_FILE_NAME, REPORT_FILE_NAME, run_suite

    data_directories = _options.parse_named_paths("--data", data_values)
    with show_progress() as progress:
        suite_run = run_suite(
            suite,
            output_directory,
            data=data_directories,
            machine_name=machine_name,
            overwrite=overwrite,
            command=get_command_line(),
            progress=progress,
        )
    print_tables(build_suite_tables(suite_run.results.values()))
    print_warnings(suite_run.warnings)
    if suite_run.reused_count:
        print_lines(f"Reused {suite_run.reused_count} of the scores and timings from an earlier run.")
    if suite_run.report:
        recommendation = suite_run.report.recommendation
        print_warnings(recommendation.warnings)
        print_lines(
            recommendation.headline,
            *recommendation.summary,
            f"Wrote {REPORT_FILE_NAME}, {CSV_FILE_NAME} and the result files to {output_directory}.",
        )
    raise_validation_errors(suite_run.failures)
