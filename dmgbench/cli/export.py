"""Command-line interface for exporting a model to an ONNX file."""

from pathlib import Path

import click

from dmgbench.cli import _options
from dmgbench.cli._help import SectionedCommand


@click.command("export", cls=SectionedCommand)
@click.argument("models", metavar="[M]", nargs=-1)
@_options.conversion_model_options
@click.option(
    "-o",
    "--out",
    "output_path",
    required=True,
    metavar="FILE.onnx",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Output file.",
)
def run_command(models: tuple[str, ...], output_path: Path, **model_options: str | None) -> None:
    """Write a model to ONNX.

    M is a built-in model, a checkpoint from `train`, or package.module:callable with --weights.
    """
    from dmgbench.cli._output import print_lines
    from dmgbench.workflows.weights.export import export_onnx

    model, weights_path = _options.select_single_model(models, **model_options)
    export_onnx(model, output_path, weights=weights_path)
    print_lines(
        f"Wrote {output_path} ({output_path.stat().st_size / 1e6:.1f} MB). Pass it to any command with --model."
    )
