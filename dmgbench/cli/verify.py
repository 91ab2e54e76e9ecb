"""Command-line interface for verifying a result against its stored counts, content hashes and rerun predictions."""

from pathlib import Path

import click

from dmgbench.cli import _options
from dmgbench.cli._help import SectionedCommand

MAX_LISTED_MISMATCHES = 20


@click.command("verify", cls=SectionedCommand)
@click.argument("result", type=_options.PATH_TYPE)
@click.option(
    "--data",
    "data_directory",
    type=_options.PATH_TYPE,
    metavar="DIR",
    help="Also check the content hashes of these tiles, and run a sample of them again.",
)
@click.option(
    "--limit", type=click.IntRange(1), default=8, show_default=True, metavar="N", help="Tiles to run again per model."
)
@click.option(
    "--predictions", type=_options.PATH_TYPE, metavar="DIR", help="Score these saved masks instead of running a model."
)
@click.option("--weights", multiple=True, metavar="[NAME=]PATH", help="Location of that model's weights.")
@click.option(
    "--trust",
    "trusted_models",
    multiple=True,
    metavar="NAME",
    help="Run the script or installed module that the result records for this model.",
)
def run_command(
    result: Path,
    data_directory: Path | None,
    limit: int,
    predictions: Path | None,
    weights: tuple[str, ...],
    trusted_models: tuple[str, ...],
) -> None:
    """Check a result against its counts and its data.

    RESULT is a result file of eval, speed or study, or an output directory of run. The exit status is 3 if there is a
    mismatch.
    """
    from dmgbench.cli._output import FailedCheckError, print_lines, print_warnings, show_progress
    from dmgbench.core.text_formatting import format_noun_count
    from dmgbench.workflows.suite.verify import verify_result

    with show_progress() as progress:
        verification = verify_result(
            result,
            data_directory,
            predictions=predictions,
            weights=_options.parse_named_paths("--weights", weights),
            trusted_models=trusted_models,
            limit=limit,
            progress=progress,
        )
    print_lines(
        *verification.passed,
        *(f"Mismatch in {mismatch}" for mismatch in verification.mismatches[:MAX_LISTED_MISMATCHES]),
    )
    print_warnings(verification.warnings)
    if verification.mismatches:
        raise FailedCheckError(f"{result} failed {format_noun_count(len(verification.mismatches), 'check')}.")
    print_lines("Verified, except for the checks in the warnings." if verification.warnings else "Verified.")
