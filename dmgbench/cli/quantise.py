"""Command-line interface for int8 quantization of a model for CPU inference."""

from pathlib import Path

import click

from dmgbench.cli import _options
from dmgbench.cli._help import SectionedCommand


@click.command("quantise", cls=SectionedCommand)
@click.argument("models", metavar="[CHECKPOINT]", nargs=-1)
@_options.data_argument
@_options.conversion_model_options
@click.option(
    "--max-changed",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.01,
    show_default=True,
    metavar="FRACTION",
    help="Reject int8 if this fraction of the buildings change their damage class.",
)
def run_command(models: tuple[str, ...], data_directory: Path, max_changed: float, **model_options: str | None) -> None:
    """Quantise a model to int8 for CPU inference.

    The model is a checkpoint of fast or slim, or --model package.module:callable with --weights. It is calibrated on
    the images under DATA; no labels are read.
    """
    from dmgbench.cli._output import print_lines, show_progress
    from dmgbench.models.runtime.int8_files import get_int8_path
    from dmgbench.workflows.weights.quantise import quantise

    model, weights_path = _options.select_single_model(models, **model_options)
    with show_progress() as progress:
        prediction_changes = quantise(
            model, data_directory, weights=weights_path, max_changed=max_changed, progress=progress
        )
    int8_path = get_int8_path(Path(weights_path or model))
    print_lines(
        f"Wrote {int8_path}, which changes {prediction_changes}. CPU inference uses it if it stays next to the weights."
    )
