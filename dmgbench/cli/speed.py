"""Command-line interface for measuring model throughput in pixels per second in each timing mode."""

from pathlib import Path
from typing import Any

import click

from dmgbench.cli import _options
from dmgbench.cli._help import SectionedCommand
from dmgbench.core.timing_modes import TIMING_MODES


@click.command("speed", cls=SectionedCommand)
@click.argument("data_directory", type=_options.PATH_TYPE, required=False, metavar="[DATA]")
@_options.models_option
@click.option(
    "--mode",
    "modes",
    multiple=True,
    type=click.Choice(list(TIMING_MODES), case_sensitive=False),
    help="Timing mode. May be repeated.  [default: all three]",
)
@click.option("--size", type=click.IntRange(128, 2048), metavar="PX", help="Image size.  [default: 1024]")
@click.option(
    "--budget",
    type=click.FloatRange(0, min_open=True),
    default=20,
    metavar="SECONDS",
    help="Time for each model, in all modes. A slow model gets fewer samples.  [default: 20]",
)
@click.option("--price-per-hour", type=click.FloatRange(0), metavar="PRICE", help="Also report the cost per 1,000 km2.")
@_options.machine_name_option
@_options.json_option
@_options.workers_option
@_options.batch_size_option
@_options.model_loading_options
def run_command(
    data_directory: Path | None,
    models: tuple[str, ...],
    modes: tuple[str, ...],
    size: int | None,
    budget: float,
    price_per_hour: float | None,
    machine_name: str | None,
    json_file: Path | None,
    workers: int | None,
    batch_size: int | None,
    **loading_options: Any,
) -> None:
    """Measure model throughput in pixels/second.

    Models run on pairs from DATA, or on synthetic pairs without it. `--model all` times every named model.
    """
    from dmgbench.cli._output import check_result_file, print_tables, save_result, show_progress
    from dmgbench.core.errors import raise_validation_errors
    from dmgbench.models.catalog import MODEL_NAMES
    from dmgbench.report.tables.speed import build_speed_tables
    from dmgbench.workflows.speed.measure import measure_speed

    model_specs = _options.build_model_specs(
        [
            model_name
            for model_option in models
            for model_name in (MODEL_NAMES if model_option == "all" else [model_option])
        ],
        **loading_options,
    )
    check_result_file(json_file)
    with show_progress() as progress:
        result = measure_speed(
            model_specs,
            data_directory,
            modes=modes or list(TIMING_MODES),
            size=size,
            budget_seconds=budget,
            price_per_hour=price_per_hour,
            workers=workers,
            batch_size=batch_size,
            machine_name=machine_name,
            progress=progress,
        )
    if not all(timing.error for timing in result.results):
        save_result(result, json_file)
        print_tables(build_speed_tables(result))
    raise_validation_errors([f"{timing.model}: {timing.error}" for timing in result.results if timing.error])
