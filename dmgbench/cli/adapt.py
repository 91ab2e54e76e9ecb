"""Command-line interface for unsupervised adaptation of a damage model to one event."""

from pathlib import Path
from typing import Any

import click

from dmgbench.cli import _options, _training
from dmgbench.cli._help import SectionedCommand


@click.command("adapt", cls=SectionedCommand)
@_options.data_argument
@click.option("--event", required=True, metavar="EVENT", help="The event to adapt to.")
@_options.output_option
@click.option(
    "--method",
    type=click.Choice(["bn", "cbst", "iast"], case_sensitive=False),
    default="cbst",
    show_default=True,
    help="cbst and iast train on pseudo-labels; bn re-estimates batch-norm statistics.",
)
@click.option("--model", metavar="M", help="A built-in model, a checkpoint or package.module:Net.  [default: as infer]")
@click.option("--weights", type=_options.PATH_TYPE, metavar="FILE", help="Weights for that model.")
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Number of training batches.  [default: 60]")
@_options.device_option
@_training.overwrite_option
def run_command(data_directory: Path, event: str, output_directory: Path, steps: int | None, **options: Any) -> None:
    """Adapt a damage model to one event, without labels.

    Only the images of that event under DATA are read.
    """
    from dmgbench.cli._output import get_command_line, print_tables, show_progress
    from dmgbench.report.tables.fairness import build_adaptation_tables
    from dmgbench.training.adaptation import AdaptSettings
    from dmgbench.workflows.training.adapt import adapt

    settings = AdaptSettings(steps=steps) if steps else AdaptSettings()
    with show_progress() as progress:
        result = adapt(
            data_directory,
            event,
            output_directory,
            settings=settings,
            command=get_command_line(),
            progress=progress,
            **_training.drop_unset_options(options),
        )
    print_tables(build_adaptation_tables(result))
