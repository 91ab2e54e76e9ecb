"""Checkpoint loading that uses the int8 model when one is available."""

from pathlib import Path

from dmgbench.core.model_metadata import ModelSpec
from dmgbench.models.catalog import get_checkpoint_path
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.fast.int8 import load_int8_model


def load_int8_or_float_model(spec: ModelSpec) -> DamageModel:
    """Load a checkpoint, using its int8 file where applicable.

    This also loads arbitrary checkpoint files, because any of them may be a fast network with an int8 file.

    Args:
        spec: Model name or path, and load options.

    Returns:
        The int8 or float model.

    Raises:
        DmgbenchError: If the checkpoint is invalid, or the device or precision is unavailable.
    """
    if int8_model := load_int8_model(spec, Path(spec.weights or get_checkpoint_path(spec.model))):
        return int8_model
    from dmgbench.models.checkpoint_model import load_checkpoint_model

    return load_checkpoint_model(spec)
