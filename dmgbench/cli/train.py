"""Command-line interface for training or fine-tuning a damage model on labeled xBD tiles."""

from pathlib import Path
from typing import Any

import click

from dmgbench.cli import _options, _training
from dmgbench.cli._help import SectionedCommand


@click.command("train", cls=SectionedCommand)
@_options.data_argument
@_options.output_option
@click.option("--hold-out", multiple=True, metavar="EVENT", help="Exclude this event from training. May be repeated.")
@click.option("--split", metavar="NAME", help="Exclude the test tiles of this named split.")
@_options.advanced_option(
    "--damage-hazard",
    type=str.lower,
    metavar="HAZARD",
    help="Supervise damage only with this hazard: wind, flood, fire...",
)
@click.option("--from", "start", metavar="CHECKPOINT", help="Fine-tune this file, or a built-in model.")
@_options.advanced_option("--teacher", metavar="CHECKPOINT", help="Also distil from this checkpoint.")
@click.option(
    "--all-tiles", is_flag=True, help="Train without a validation set.  [default: with --from and under 5 tiles]"
)
@_training.training_options
def run_command(data_directory: Path, output_directory: Path, **options: Any) -> None:
    """Train a model on labelled xBD tiles.

    DATA is a directory of tiles in xBD's layout. Repeat the command to resume.
    """
    from dmgbench.cli._output import print_tables, show_progress
    from dmgbench.report.tables.train import build_training_table
    from dmgbench.workflows.training.train import train

    with show_progress() as progress:
        result = train(data_directory, output_directory, progress=progress, **_training.drop_unset_options(options))
    if result.is_main:
        print_tables([build_training_table(result.trained, result.held_out_pairs, result.unlabelled_tiles)])
