"""Command-line interface for comparing land-cover segmentation accuracy between groups of tiles."""

from pathlib import Path

import click

from dmgbench.cli import _options
from dmgbench.cli._help import SectionedCommand


@click.command("fairness", cls=SectionedCommand)
@_options.data_argument
@click.option(
    "--predictions",
    type=_options.PATH_TYPE,
    metavar="DIR",
    help="Masks with the ground truth's file names and classes.",
)
@click.option("--model", type=_options.PATH_TYPE, metavar="FILE", help="A checkpoint from one of the fairness studies.")
@click.option(
    "--groups", type=_options.PATH_TYPE, metavar="FILE.csv", help="Columns tile and group.  [default: by area]"
)
@click.option(
    "--ignore", type=click.IntRange(0, 255), default=0, metavar="N", help="Mask value to ignore.  [default: 0]"
)
@_options.json_option
@_options.device_option
def run_command(
    data_directory: Path,
    predictions: Path | None,
    model: Path | None,
    groups: Path | None,
    ignore: int,
    json_file: Path | None,
    device: str,
) -> None:
    """Compare land-cover accuracy between groups of tiles.

    DATA is LoveDA, whose groups are urban and rural, or any directory of class masks.
    """
    if (predictions is None) == (model is None):
        raise click.UsageError("Specify either --predictions or --model.")
    if model and ignore:
        raise click.UsageError("A model predicts LoveDA's classes, where 0 is unscored. Omit --ignore.")
    from dmgbench.cli._output import check_result_file, print_tables, save_result, show_progress
    from dmgbench.report.tables.fairness import build_fairness_tables
    from dmgbench.workflows.fairness.scoring import fairness_of_model, fairness_of_predictions

    check_result_file(json_file)
    if predictions:
        result = fairness_of_predictions(predictions, data_directory, groups=groups, ignore=ignore)
    else:
        with show_progress() as progress:
            result = fairness_of_model(str(model), data_directory, groups=groups, device=device, progress=progress)
    save_result(result, json_file)
    print_tables(build_fairness_tables(result))
