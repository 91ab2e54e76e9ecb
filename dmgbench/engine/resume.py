"""Selection of the model variant with which an output directory can be resumed."""

from pathlib import Path

from msgspec.structs import replace

from dmgbench.core.identity import serialize_identity
from dmgbench.engine.run_directory import RunIdentity, read_last_identity
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.registry import DEFAULT_MODEL, load_model_from_spec, resolve_model

PREVIOUS_DEFAULT_MODEL = "fast"


def select_default_model(output_directory: Path, overwrite: bool) -> str:
    """Select the model for a command without `--model`.

    Args:
        output_directory: The job's output directory, which need not exist.
        overwrite: Whether the existing results will be replaced, in which case they are ignored.

    Returns:
        `PREVIOUS_DEFAULT_MODEL` if the directory has its results, so that the job resumes. Otherwise `DEFAULT_MODEL`.
    """
    recorded_identity = None if overwrite else read_last_identity(output_directory)
    if recorded_identity and recorded_identity.job.get("model") == serialize_identity(PREVIOUS_DEFAULT_MODEL):
        return PREVIOUS_DEFAULT_MODEL
    return DEFAULT_MODEL


def resolve_model_for_directory(
    model: DamageModel | str | Path, output_directory: Path, overwrite: bool
) -> DamageModel:
    """Resolve a model, in fp32 if its precision is `auto` and `output_directory` has fp32 results of its weights.

    `auto` would otherwise select int8 on a CPU, and the change of precision would discard those results.

    Args:
        model: Loaded model, or a name or path accepted by `load_model`.
        output_directory: The job's output directory, which need not exist.
        overwrite: Whether the existing results will be replaced, in which case they are ignored.

    Returns:
        The loaded model.

    Raises:
        DmgbenchError: If the model cannot be loaded.
    """
    model = resolve_model(model)
    if overwrite or not (model.spec and model.spec.precision == "auto" and model.card.precision == "int8"):
        return model
    recorded_identity = read_last_identity(output_directory)
    expected_identity = RunIdentity.from_settings({}, replace(model.card, precision="fp32", settings_sha256=None))
    if (
        recorded_identity
        and expected_identity.job.items() <= recorded_identity.job.items()
        and expected_identity.runtime_options.items() <= recorded_identity.runtime_options.items()
    ):
        return load_model_from_spec(replace(model.spec, device="cpu", precision="fp32"))
    return model
