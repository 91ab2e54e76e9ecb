"""Loading of a `DamageModel` from a name, a file or `package.module:callable`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.events import parse_training_names
from dmgbench.core.files import format_megabytes
from dmgbench.core.hardware import ALL_GPUS, get_idle_gpu_warnings, list_visible_gpus, parse_gpu_index
from dmgbench.core.model_metadata import ModelSpec, TrainedOn
from dmgbench.models.catalog import MODEL_NAMES, MODELS, is_callable_reference
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.named_model import NamedModel
from dmgbench.models.published.cache import ModelCache

DEFAULT_MODEL = ModelSpec().model


@dataclass(frozen=True)
class ModelListing:
    name: str
    summary: str
    licence: str
    available_commands: str  # commands that work without further setup
    missing_requirements: str
    download_summary: str  # size and directory of the cached weights


def list_models() -> list[ModelListing]:
    """Return the availability of each named model."""
    return list(map(_build_listing, MODELS.values()))


def _build_listing(named_model: NamedModel) -> ModelListing:
    model_cache = ModelCache(named_model.name)
    manifest = model_cache.read_manifest() if named_model.release else None
    download_summary = f"{format_megabytes(manifest.size_bytes)} in {model_cache.weights_directory}" if manifest else ""
    if manifest and model_cache.find_corrupt_files(manifest):
        inference_commands, missing_requirements = (
            "",
            f"intact files, so run `dmgbench download {named_model.name}` again",
        )
    elif named_model.weights or manifest:
        inference_commands, missing_requirements = "infer, eval, speed", ""
    else:
        inference_commands, missing_requirements = (
            "speed (random weights)",
            f"its weights, so {named_model.weights_instructions}",
        )
    summary = named_model.summary + " (the default)" * (named_model.name == DEFAULT_MODEL)
    commands = ", ".join(filter(None, [inference_commands, "train" if named_model.architecture else ""]))
    return ModelListing(
        named_model.name, summary, named_model.licence, commands, missing_requirements, download_summary
    )


def load_model(
    model: str | Path = DEFAULT_MODEL,
    *,
    weights: str | Path | None = None,
    checkout: str | Path | None = None,
    python: str | Path | None = None,
    device: str = "auto",
    precision: str = "auto",
    compile: bool | None = None,
    allow_random_weights: bool = False,
    skip: bool = True,
    trained_on: Sequence[str] | None = None,
) -> DamageModel:
    """Load a model by name, file or `package.module:callable`.

    Args:
        model: Model name, model file, script TOML file or callable reference.
        weights: File or directory that replaces the model's default weights.
        checkout: Repository checkout from which to run the solution's original script.
        python: Interpreter for that script.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        precision: `auto`, `float`, `fp32`, `fp16`, `bf16` or `int8`.
        compile: Whether to use `torch.compile`. None compiles only if the job's pixel count amortizes the cost.
        allow_random_weights: Whether to load a model that has no trained weights, which is useful only for timing.
        skip: Whether to skip the damage stage and the post image where there are no buildings.
        trained_on: xBD splits and events on which the weights were trained.

    Returns:
        The loaded model.

    Raises:
        DmgbenchError: If the model is unknown, its files are missing or invalid, or an option is unsupported.
    """
    weights, checkout, python = (str(path) if path else None for path in (weights, checkout, python))
    spec = ModelSpec(str(model), weights, checkout, python, device, precision, compile, allow_random_weights, skip)
    return load_model_from_spec(
        replace(spec, trained_on=None if trained_on is None else parse_training_names(trained_on))
    )


def resolve_model(model: DamageModel | str | Path) -> DamageModel:
    """Return a loaded model, loading it with default options if necessary.

    Args:
        model: Loaded model, or a name or path accepted by `load_model`.

    Returns:
        The loaded model.

    Raises:
        DmgbenchError: If the model cannot be loaded.
    """
    return model if isinstance(model, DamageModel) else load_model(model)


def load_model_from_spec(spec: ModelSpec) -> DamageModel:
    """Load the model that `spec` describes.

    Args:
        spec: Model name or path, and load options.

    Returns:
        The loaded model, with its `spec` attribute set.

    Raises:
        DmgbenchError: If the model is unknown, its files are missing or invalid, or an option is unsupported.
    """
    device_spec = replace(spec, device="cuda:0") if spec.device == ALL_GPUS else spec  # see `load_replicas`
    validate_model_spec(spec)
    model = MODELS[spec.model].load(device_spec) if spec.model in MODELS else _load_unregistered_model(device_spec)
    model.spec = spec
    if spec.trained_on is not None:  # keep the tiles that the checkpoint lists
        model.trained_on = TrainedOn.from_names(spec.trained_on, model.trained_on.tiles if model.trained_on else ())
    model.add_warnings(*get_idle_gpu_warnings(spec.device, model.card.device))
    return model


def load_replicas(model: DamageModel) -> list[DamageModel]:
    """Load a copy of a model on each additional GPU, if it was loaded with the device "cuda:all".

    Args:
        model: A loaded model.

    Returns:
        `model`, followed by the copies on cuda:1, cuda:2 and so on.

    Raises:
        DmgbenchError: If a copy cannot be loaded, or the model selects its device itself.
    """
    if model.spec is None or model.spec.device != ALL_GPUS:
        return [model]
    replica_specs = [
        replace(model.spec, device=f"cuda:{gpu_index}") for gpu_index in range(1, len(list_visible_gpus()))
    ]
    replicas = [model, *map(load_model_from_spec, replica_specs)]
    if len({replica.card.device for replica in replicas}) < len(replicas) or (
        replica_specs and model.card.precision == "own"
    ):
        raise DmgbenchError(
            f"{model.card.name} selects its own device, so {ALL_GPUS} cannot distribute it. Use --device cuda."
        )
    return replicas


def validate_model_spec(spec: ModelSpec) -> None:
    """Validate the model name and options before any slow import.

    Args:
        spec: Model name or path, and load options.

    Raises:
        DmgbenchError: If the model or device name is invalid, or a script option is set for a model without a script.
    """
    if spec.device != ALL_GPUS:
        parse_gpu_index(spec.device)
    if python_file_match := re.fullmatch(r"(?:.*[/\\])?(\w+)\.py(?::([\w.]+))?", spec.model):
        raise DmgbenchError(
            f"{spec.model} is a Python file. Run from its directory with --model "
            f"{python_file_match[1]}:{python_file_match[2] or 'FUNCTION'}."
        )
    if not get_script_path(spec) and spec.python:
        raise DmgbenchError(
            f"--python applies only to a solution's script. Add --checkout, or omit --python for {spec.model}."
        )
    if spec.model not in MODEL_NAMES and not Path(spec.model).is_file() and not is_callable_reference(spec.model):
        raise DmgbenchError(
            f"There is no model or file {spec.model!r}. Use one of {', '.join(MODEL_NAMES)}, "
            "a checkpoint, an exported model, a solution's TOML file, or package.module:callable."
        )


def get_script_path(spec: ModelSpec) -> Path | None:
    """Return the script configuration of a model that runs as an external script.

    Args:
        spec: Model name or path, and load options.

    Returns:
        The TOML file, or None if the model runs in process.

    Raises:
        DmgbenchError: If `spec.checkout` is set but the model has no script.
    """
    if spec.model in MODELS:
        return MODELS[spec.model].get_script_path(spec)
    if spec.model.lower().endswith(".toml"):
        return Path(spec.model)
    if spec.checkout:
        raise DmgbenchError(f"{spec.model} is not a script to run from {spec.checkout}. Omit --checkout.")
    return None


def _load_unregistered_model(spec: ModelSpec) -> DamageModel:
    model_path = Path(spec.model)
    if get_script_path(spec):
        from dmgbench.models.external.script import load_script_model

        return load_script_model(model_path, spec)
    if not model_path.is_file():
        from dmgbench.models.external.python_callable import load_callable_model

        return load_callable_model(spec.model, spec)
    if spec.weights:
        raise DmgbenchError(f"{model_path} contains its own weights. Omit --weights.")
    if model_path.suffix.lower() == ".safetensors":
        from dmgbench.models.fast.loader import load_int8_or_float_model

        return load_int8_or_float_model(spec)
    if model_path.suffix.lower() == ".onnx":
        from dmgbench.models.external.onnx_file import load_onnx_file

        return load_onnx_file(model_path, spec)
    from dmgbench.models.external.torch_file import load_torch_file

    return load_torch_file(model_path, spec)
