"""Command-line interface for detecting score and timing regressions between two runs."""

from pathlib import Path

import click

from dmgbench.cli import _options
from dmgbench.cli._help import SectionedCommand


@click.command("compare", cls=SectionedCommand)
@click.argument("base", type=_options.PATH_TYPE)
@click.argument("new", type=_options.PATH_TYPE)
@click.option(
    "--max-score-drop",
    type=click.FloatRange(0, 1),
    default=0.01,
    show_default=True,
    metavar="DROP",
    help="Largest acceptable drop of an overall score.",
)
@click.option(
    "--max-slowdown",
    type=click.FloatRange(0),
    default=0.05,
    show_default=True,
    metavar="FRACTION",
    help="Largest acceptable increase in time; 0.05 is 5%.",
)
@click.option("--scores-only", is_flag=True, help="Ignore the timings, which may then be from different machines.")
@_options.json_option
def run_command(
    base: Path, new: Path, max_score_drop: float, max_slowdown: float, scores_only: bool, json_file: Path | None
) -> None:
    """Test a run for regressions against a base run.

    BASE and NEW are result files of eval or speed, or output directories of run. The exit status is 3 if a score or
    timing has regressed significantly.
    """
    from dmgbench.cli._output import (
        FailedCheckError,
        check_result_file,
        print_lines,
        print_tables,
        print_warnings,
        save_result,
    )
    from dmgbench.report.tables.suite import build_compare_tables
    from dmgbench.results.comparison import Verdict
    from dmgbench.workflows.suite.compare import compare_results

    if json_file and json_file.resolve() in (base.resolve(), new.resolve()):
        raise click.BadParameter(
            f"{json_file} would replace one of the compared results, BASE or NEW", param_hint="--json"
        )
    check_result_file(json_file)
    result = compare_results(
        base, new, max_score_drop=max_score_drop, max_slowdown=max_slowdown, scores_only=scores_only
    )
    save_result(result, json_file)
    print_tables(build_compare_tables(result))
    print_warnings(result.warnings)
    if result.regressed:
        regression_messages = [
            f"the score of {change.model} dropped by {-change.difference:.3f}"
            for change in result.scores
            if change.verdict is Verdict.REGRESSION
        ] + [
            f"{change.model} takes {change.slowdown:.0%} longer in {change.mode} mode"
            for change in result.timings
            if change.verdict is Verdict.REGRESSION
        ]
        raise FailedCheckError(f"Regression: {'; '.join(regression_messages)}.")
    print_lines("No significant regression.")
