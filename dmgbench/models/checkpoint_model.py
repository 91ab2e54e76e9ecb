"""Loading of checkpoints as damage models."""

from pathlib import Path

import torch
from torch import Tensor, nn

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import compute_sha256
from dmgbench.core.model_metadata import ModelCard, ModelSpec, TrainedOn
from dmgbench.models.catalog import (
    MODELS,
    TRAINABLE_ARCHITECTURES,
    get_checkpoint_path,
    is_callable_reference,
    load_architecture,
)
from dmgbench.models.checkpoint import Checkpoint, Options, read_checkpoint_file
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.runtime.torch_model import TorchModel, count_parameters

type Logits = tuple[Tensor, Tensor]  # buildings, damage


class CheckpointModel(TorchModel):
    """A damage model that owns a checkpoint's network and optimizes it in place. Subclasses implement `decide`."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec, weights_sha256: str | None = None) -> None:
        super().__init__(spec)
        self.card = ModelCard(
            name=spec.model,
            device=str(self.runtime.device),
            precision=self.runtime.precision,
            parameters=count_parameters(checkpoint.network),
            passes=1,
            weights_sha256=weights_sha256,
            licence=checkpoint.licence or None,
        )
        self.trained_on = TrainedOn(checkpoint.training_tiles)
        self.network = self.optimize_for_inference(checkpoint.network, [torch.zeros(1, 3, 32, 32)] * 2)

    def compute_scores(self, pre: Tensor, post: Tensor) -> Logits:
        return self.network(pre, post)


def build_checkpoint_model(checkpoint: Checkpoint, spec: ModelSpec, weights_sha256: str | None = None) -> DamageModel:
    """Build the inference model for a checkpoint's architecture.

    Args:
        checkpoint: Checkpoint whose network the model takes ownership of.
        spec: Device, precision and other load options.
        weights_sha256: Checksum for the model card.

    Returns:
        The inference model.

    Raises:
        DmgbenchError: If the architecture is unknown, or the device or precision is unavailable.
    """
    return load_architecture(checkpoint.architecture).build_model(checkpoint, spec, weights_sha256)


def load_checkpoint_model(spec: ModelSpec) -> DamageModel:
    """Load a checkpoint file, or a named model whose weights are a checkpoint.

    Args:
        spec: Model name or path, and load options.

    Returns:
        The inference model.

    Raises:
        DmgbenchError: If the checkpoint is invalid, or the device or precision is unavailable.
    """
    checkpoint = read_named_checkpoint(spec.model, spec.weights)
    weights_sha256 = compute_sha256(Path(spec.weights or get_checkpoint_path(spec.model)))
    return build_checkpoint_model(checkpoint, spec, weights_sha256)


def read_named_checkpoint(model_name: str, weights_path: str | Path | None) -> Checkpoint:
    """Read the checkpoint that a model name or path and a weights option select.

    Args:
        model_name: Name of a trainable model, or path of a checkpoint.
        weights_path: Checkpoint that replaces the named model's default weights.

    Returns:
        The checkpoint, with its weights loaded.

    Raises:
        DmgbenchError: If the checkpoint is invalid or of another model, or both arguments are files.
    """
    if model_name in MODELS:
        return load_architecture(model_name).read_checkpoint(
            Path(weights_path or get_checkpoint_path(model_name)), model_name
        )
    if weights_path:
        raise DmgbenchError(f"{model_name} contains its own weights. Omit --weights.")
    return read_checkpoint(Path(model_name))


def read_checkpoint(checkpoint_path: Path) -> Checkpoint:
    """Read the checkpoint of a named damage model, without importing any code that the file references.

    Args:
        checkpoint_path: Safetensors file written by `write_checkpoint`.

    Returns:
        The checkpoint, with its weights loaded.

    Raises:
        DmgbenchError: If the file is invalid or its architecture is not a named damage model.
    """

    def build_damage_network(architecture_name: str, options: Options) -> nn.Module:
        if is_callable_reference(architecture_name):
            raise DmgbenchError(
                f"{checkpoint_path} contains the weights of {architecture_name}. "
                f"Specify --model {architecture_name}, and pass this file with --weights, or with --from to train it."
            )
        if architecture_name not in TRAINABLE_ARCHITECTURES:
            raise DmgbenchError(
                f"{checkpoint_path} contains {architecture_name}, which is not a damage model. "
                "Specify a file written by `dmgbench train`."
            )
        return load_architecture(architecture_name).build_network(options)

    return read_checkpoint_file(checkpoint_path, build_damage_network)
