"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dmgbench.cli._help import ADVANCED_OPTIONS, SCENE_OPTIONS, SectionOption

if TYPE_CHECKING:
    from dmgbench.core.model_metadata import ModelSpec

PATH_TYPE = click.Path(path_type=Path)
MODEL_HELP = "A name (see `dmgbench models`), a model file, a solution's TOML file, or package.module:callable."

scene_option = partial(click.option, cls=SectionOption, section=SCENE_OPTIONS)
advanced_option = partial(click.option, cls=SectionOption, section=ADVANCED_OPTIONS)

data_argument = click.argument("data_directory", type=PATH_TYPE, metavar="DATA")
output_option = click.option(
    "-o", "--out", "output_directory", required=True, type=PATH_TYPE, metavar="DIR", help="Output directory."
)
json_option = click.option("--json", "json_file", type=PATH_TYPE, metavar="FILE", help="Also save the result as JSON.")
device_option = click.option(
    "--device",
    default="auto",
    show_default=True,
    help="auto, cpu, cuda, cuda:N or mps. Inference also accepts cuda:all.",
)
events_option = click.option(
    "--event", "events", multiple=True, metavar="EVENT", help="Use only this event. May be repeated."
)
workers_option = advanced_option(
    "--workers", type=click.IntRange(0), metavar="N", help="Worker processes; 0 uses threads.  [default: by job size]"
)
batch_size_option = advanced_option(
    "--batch-size", type=click.IntRange(1), metavar="N", help="Pairs per forward pass.  [default: 8 on a GPU, else 1]"
)
machine_name_option = click.option(
    "--machine-name", metavar="NAME", help="Name of this machine in results and reports, such as its VM size."
)
scheduler_option = advanced_option(
    "--scheduler", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler."
)
models_option = click.option(
    "--model", "models", multiple=True, metavar="M", help=f"{MODEL_HELP} May be repeated.  [default: slim]"
)


def combine_options(*option_decorators: Callable[..., Any]) -> Callable[..., Any]:
    """Combine click option decorators.

    Args:
        *option_decorators: Decorators, in the order in which the help lists their options.

    Returns:
        A single decorator that applies all of `option_decorators`.
    """
    return lambda command: reduce(
        lambda decorated_command, option: option(decorated_command), reversed(option_decorators), command
    )


model_loading_options = combine_options(  # the keyword arguments of `build_model_specs`
    click.option("--weights", multiple=True, metavar="NAME=PATH", help="Weights for the model of that name."),
    advanced_option(
        "--checkout",
        multiple=True,
        metavar="[NAME=]DIR",
        help="Run the solution's original script from this directory.",
    ),
    advanced_option("--python", multiple=True, metavar="[NAME=]FILE", help="Python interpreter for --checkout."),
    device_option,
    click.option(
        "--precision",
        type=click.Choice(["auto", "float", "fp32", "fp16", "bf16", "int8"], case_sensitive=False),
        default="auto",
        help="auto is the fastest that the device supports; float excludes int8.",
    ),
    advanced_option("--compile/--no-compile", default=None, help="Use torch.compile.  [default: on long GPU jobs]"),
    advanced_option(
        "--skip/--no-skip", default=True, help="On a CPU, skip damage classification where there are no buildings."
    ),
)


conversion_model_options = combine_options(  # the keyword arguments of `select_single_model`
    click.option("--model", "model_option", metavar="M", help="The model, if it is not given as an argument."),
    click.option("--weights", metavar="FILE", help="Weights for a built-in model or package.module:callable."),
)


def select_single_model(
    arguments: Sequence[str], *, model_option: str | None, weights: str | None
) -> tuple[str, str | None]:
    """Select the single model of `export` or `quantise`, which is an argument or the value of `--model`.

    Args:
        arguments: The positional arguments that name a model.
        model_option: Value of `--model`.
        weights: `[NAME=]PATH` value of `--weights`.

    Returns:
        The model name or path, and the path of its weights if there is one.

    Raises:
        click.UsageError: If there is not exactly one model.
    """
    model_names = [*arguments, *filter(None, [model_option])]
    if len(model_names) != 1:
        raise click.UsageError("Specify exactly one model, as an argument or with --model.")
    return model_names[0], _parse_model_paths("--weights", [weights] if weights else [], model_names).get(
        model_names[0]
    )


def build_model_specs(
    model_names: Sequence[str],
    *,
    weights: Sequence[str],
    checkout: Sequence[str],
    python: Sequence[str],
    device: str,
    precision: str,
    compile: bool | None,
    skip: bool,
    trained_on: Sequence[str] = (),
) -> list[ModelSpec]:
    """Convert the values of `model_loading_options` to model specifications.

    Args:
        model_names: Values of `--model`; empty for the default model. Duplicates are ignored.
        weights: `[NAME=]PATH` values of `--weights`. `NAME=` is optional if there is one model.
        checkout: `[NAME=]DIR` values of `--checkout`.
        python: `[NAME=]FILE` values of `--python`.
        device: Device specifier for all models, such as "cuda:0".
        precision: Numeric precision for all models.
        compile: Whether to use `torch.compile`; None decides automatically.
        skip: Whether to skip damage classification where there are no buildings.
        trained_on: `[NAME=]LIST` values of `--trained-on`.

    Returns:
        One specification per model.

    Raises:
        click.BadParameter: If a value names no selected model, or a path is specified twice for one model.
        DmgbenchError: If a model or training data name is invalid.
    """
    from dmgbench.core.model_metadata import ModelSpec
    from dmgbench.models.catalog import MODEL_NAMES
    from dmgbench.models.registry import DEFAULT_MODEL, validate_model_spec

    model_names = list(
        dict.fromkeys(name.lower() if name.lower() in MODEL_NAMES else name for name in model_names or [DEFAULT_MODEL])
    )
    weights_by_model = _parse_model_paths("--weights", weights, model_names)
    checkout_by_model = _parse_model_paths("--checkout", checkout, model_names)
    python_by_model = _parse_model_paths("--python", python, model_names)
    training_data_by_model = _parse_trained_on(trained_on, model_names)
    specs = [
        ModelSpec(
            name,
            weights=weights_by_model.get(name),
            checkout=checkout_by_model.get(name),
            python=python_by_model.get(name),
            device=device,
            precision=precision,
            compile=compile,
            skip=skip,
            trained_on=training_data_by_model.get(name),
        )
        for name in model_names
    ]
    for spec in specs:
        validate_model_spec(spec)
    return specs


def parse_named_paths(option_name: str, option_values: Sequence[str]) -> Path | dict[str, Path] | None:
    """Parse the values of a `[NAME=]PATH` option whose names are not known yet.

    Args:
        option_name: The option's name, for the error message.
        option_values: One `PATH`, or any number of `NAME=PATH`.

    Returns:
        The path, the paths by name, or None if there are no values.

    Raises:
        click.BadParameter: If there are several values and their names are missing or not unique.
    """
    if len(option_values) == 1 and ("=" not in option_values[0] or Path(option_values[0]).exists()):
        return Path(option_values[0])
    paths_by_name = {
        name: Path(path).expanduser() for name, _, path in (value.partition("=") for value in option_values) if path
    }
    if len(paths_by_name) < len(option_values):
        raise click.BadParameter("write NAME=PATH, with a different NAME each time", param_hint=option_name)
    return paths_by_name or None


def _parse_trained_on(option_values: Sequence[str], model_names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    from dmgbench.core.events import parse_training_names

    training_data_by_model: dict[str, tuple[str, ...]] = {}
    for value in option_values:
        ((model_name, name_list),) = _parse_model_paths("--trained-on", [value], model_names, "LIST").items()
        training_data_by_model[model_name] = parse_training_names(
            [*training_data_by_model.get(model_name, ()), name_list]
        )
    return training_data_by_model


def _parse_model_paths(
    option_name: str, option_values: Sequence[str], model_names: Sequence[str], metavar: str = "PATH"
) -> dict[str, str]:
    paths_by_model: dict[str, str] = {}
    for value in option_values:
        model_name, separator, path = value.partition("=")
        if not (separator and model_name in model_names):
            if len(model_names) > 1 or (separator and not Path(value).exists()):
                raise click.BadParameter(
                    f"write NAME={metavar}, with a --model as NAME: {', '.join(model_names)}", param_hint=option_name
                )
            model_name, path = model_names[0], value
        if model_name in paths_by_model:
            raise click.BadParameter(
                f"{option_name} is specified twice for {model_name}: {paths_by_model[model_name]} and {path}. "
                "Run the command once per value with a separate --json file, and compare the files with `report`.",
                param_hint=option_name,
            )
        paths_by_model[model_name] = str(Path(path).expanduser())  # shells do not expand ~ after "="
    return paths_by_model
