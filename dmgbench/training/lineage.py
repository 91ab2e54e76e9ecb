"""The initial network of a training run, and the parent checkpoints whose training tiles and license it inherits."""

from collections.abc import Iterator
from pathlib import Path

import torch

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import compute_sha256
from dmgbench.core.model_metadata import TrainedOn
from dmgbench.data.xbd.splits import Partition
from dmgbench.models.architecture import Architecture
from dmgbench.models.catalog import TRAINABLE_ARCHITECTURES, get_checkpoint_path, load_architecture
from dmgbench.models.checkpoint import Checkpoint
from dmgbench.models.checkpoint_model import read_checkpoint
from dmgbench.training.config import DEFAULT_NETWORK, TrainingConfig


def resolve_network(model_name: str | None, weights_path: Path | None) -> tuple[str, Architecture, Checkpoint | None]:
    """Resolve a model name and a weights file to an architecture and a checkpoint.

    Args:
        model_name: Model name. If None, the architecture named in `weights_path` or else `DEFAULT_NETWORK` is used.
        weights_path: Checkpoint file, or None.

    Returns:
        The model name, its architecture, and its trained weights or None.

    Raises:
        DmgbenchError: If the model cannot be trained or `weights_path` cannot be read.
    """
    if weights_path and not model_name:
        checkpoint = read_checkpoint(weights_path)
        return checkpoint.architecture, load_architecture(checkpoint.architecture), checkpoint
    model_name = model_name or DEFAULT_NETWORK
    model_name = model_name.lower() if model_name.lower() in TRAINABLE_ARCHITECTURES else model_name
    architecture = load_architecture(model_name)
    return (
        model_name,
        architecture,
        architecture.read_checkpoint(weights_path, model_name)
        if weights_path
        else architecture.load_embedded_weights(),
    )


class Lineage:
    """The architecture of a training run and its parent checkpoints: `start` to fine-tune, `teacher` to distill.

    Args:
        config: Options that name the model, `start` and `teacher`.

    Raises:
        DmgbenchError: If a checkpoint cannot be read, or the architecture does not support an option.
    """

    def __init__(self, config: TrainingConfig) -> None:
        self.files = {
            role: get_checkpoint_path(name) for role in ("start", "teacher") if (name := getattr(config, role))
        }
        self.model, self.architecture, self.start = resolve_network(config.model, self.files.get("start"))
        self.teacher = read_checkpoint(self.files["teacher"]) if config.teacher else None
        self._validate_options(config)
        self.options = self.start.options if self.start else self.architecture.get_default_options(config.backbone)
        parent_checkpoints = [parent for parent in (self.start, self.teacher) if parent]
        self.inherited_tiles = frozenset(
            name.lower() for parent in parent_checkpoints for name in parent.training_tiles
        )
        # Tiles that contributed gradients to a parent. A parent's validation tiles may be used for validation again.
        self.gradient_tiles = {
            name.lower()
            for parent in parent_checkpoints
            for name in parent.training_tiles - {*parent.recipe.get("validation_tiles", ())}
        }

    def create_initial_checkpoint(self, seed: int, use_pretrained: bool) -> Checkpoint:
        """Return the checkpoint to fine-tune, or else a newly initialized one.

        Args:
            seed: Seed for the weight initialization.
            use_pretrained: Initialize the backbone with ImageNet weights.

        Returns:
            The checkpoint from which training starts.
        """
        if self.start:
            return self.start
        torch.manual_seed(seed)
        network = self.architecture.initialize_network(self.options, use_pretrained)
        return Checkpoint(self.model, network, self.options, frozenset(), {})

    def compute_digests(self) -> dict[str, str | None]:
        """Return the SHA-256 of each parent checkpoint by role, and that of the architecture's settings as "code"."""
        digests_by_role = {role: compute_sha256(checkpoint_path) for role, checkpoint_path in self.files.items()}
        return digests_by_role | {"code": self.architecture.settings_sha256}

    def check_leakage(self, partition: Partition) -> None:
        """Check that the parent checkpoints were not trained on held-out data.

        Args:
            partition: Training, validation and test tiles of this run.

        Raises:
            DmgbenchError: If a parent was trained on a test tile, or on an event that has only test tiles.
        """
        held_out_events = {tile.event for tile in partition.test} - {
            tile.event for tile in (*partition.training, *partition.validation)
        }
        for parent_name, training_data in self._iter_training_data():
            leaked_tiles = [tile.name for tile in partition.test if training_data.includes_tile(tile.name, tile.split)]
            if leaked_names := sorted(held_out_events & training_data.events) + leaked_tiles:
                raise DmgbenchError(
                    f"{parent_name} was trained on {leaked_names[0]}, which this run holds out. "
                    "Start from weights that were not trained on it, or hold out other data."
                )

    def _iter_training_data(self) -> Iterator[tuple[str | Path, TrainedOn]]:
        for role, checkpoint_path in self.files.items():
            yield checkpoint_path, TrainedOn(frozenset(map(str.lower, getattr(self, role).training_tiles)))
        if self.architecture.trained_on:
            yield f"{self.model}, by the [trained_on] of its TOML file,", self.architecture.trained_on

    def _validate_options(self, config: TrainingConfig) -> None:
        if (config.backbone or config.pretrained) and not self.architecture.supports_backbone:
            raise DmgbenchError(f"{self.model} has a fixed backbone. Omit --backbone and --pretrained.")
        if self.teacher and not self.architecture.can_distill_from(load_architecture(self.teacher.architecture)):
            raise DmgbenchError(f"{self.model} cannot be distilled from {self.teacher.architecture}. Omit --teacher.")
