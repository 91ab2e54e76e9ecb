"""The architecture interface used by `train`, `study`, `adapt` and `export`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.model_metadata import ModelSpec, TrainedOn
from dmgbench.models.checkpoint import Checkpoint, Options, read_checkpoint_file
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.output_roles import OutputRole

WEIGHT_DECAY = 0.05
REFERENCE_BATCH_SIZE = 32  # crops per step for which the learning rates were tuned


class TrainingBatch(NamedTuple):
    """The augmented crops of one training step."""

    pre: Tensor  # (n, 3, size, size), RGB in 0..1
    post: Tensor
    labels: Tensor  # (n, size, size), in the encoding defined in `losses.py`
    teacher_images: tuple[Tensor, ...]  # the pre and post images for a teacher, with the same geometry


@dataclass(kw_only=True)
class Stage(ABC):
    """One training phase. By default it trains the whole network on localization and damage jointly."""

    name: str = "network"
    trains_localization: bool = True
    trains_damage: bool = True
    cutmix_fraction: float = 0  # fraction of crops that receive a region pasted from another crop

    @abstractmethod
    def compute_loss(self, network: Any, batch: TrainingBatch) -> Tensor:
        """Compute the training loss of a batch.

        Args:
            network: Network being trained.
            batch: Augmented crops and encoded labels, on the training device.

        Returns:
            The scalar loss.
        """

    def build_optimizer(self, network: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        """Build the optimizer for this stage.

        Args:
            network: Network being trained.
            learning_rate: Base learning rate, before the per-parameter multiplier.

        Returns:
            An AdamW optimizer that applies weight decay only to parameters with more than one dimension.
        """
        parameter_groups: dict[tuple[float, float], list[Tensor]] = {}
        for parameter_name, parameter in network.named_parameters():
            hyperparameters = (
                learning_rate * self.get_learning_rate_multiplier(parameter_name),
                WEIGHT_DECAY if parameter.ndim > 1 else 0,
            )
            parameter_groups.setdefault(hyperparameters, []).append(parameter)
        return torch.optim.AdamW(
            [
                {"params": group_parameters, "lr": group_learning_rate, "weight_decay": weight_decay}
                for (group_learning_rate, weight_decay), group_parameters in parameter_groups.items()
            ],
            fused=True,
        )

    def get_learning_rate_multiplier(self, parameter_name: str) -> float:
        """Return the factor by which a parameter's learning rate is scaled.

        Args:
            parameter_name: Name from `named_parameters()`.

        Returns:
            The multiplier, 1 by default.
        """
        return 1

    def set_training_mode(self, network: nn.Module, device: torch.device) -> None:
        """Set the mode of each submodule and freeze those that this stage does not train.

        Args:
            network: Network to modify in place.
            device: Training device, for auxiliary modules such as a teacher.
        """
        network.train()


class Architecture(ABC):
    """Defines how one type of network is built, trained, adapted and exported."""

    supports_post_only_training = False  # can train on tiles that have no pre image
    supports_backbone = False  # accepts --backbone and --pretrained
    gpu_crop_px = 256
    fine_tuning_optimizer = "adamw"  # the default of --optimizer with --from
    memory_format = torch.channels_last  # used during training
    fixed_size_px: int | None = None  # side length, if the network accepts only one input size
    trained_on: TrainedOn | None = None  # training data that precedes any dmgbench checkpoint
    settings_sha256: str | None = None  # hash of the code and descriptions outside dmgbench

    @abstractmethod
    def build_network(self, options: Options) -> nn.Module:
        """Build the network with random weights.

        Args:
            options: Constructor arguments. They may come from a file, so they must not trigger a download.

        Returns:
            The untrained module, on the CPU.
        """

    @abstractmethod
    def build_model(self, checkpoint: Checkpoint, spec: ModelSpec, weights_sha256: str | None) -> DamageModel:
        """Build an inference model, which takes ownership of the checkpoint's network.

        Args:
            checkpoint: Network and training metadata.
            spec: Device, precision and other load options.
            weights_sha256: Checksum for the model card, or None if there is no weights file.

        Returns:
            The inference model.
        """

    @abstractmethod
    def build_stages(self, options: Options, fine_tuning: bool, teacher: nn.Module | None) -> list[Stage]:
        """Build the training stages.

        Args:
            options: Constructor arguments of the network.
            fine_tuning: Whether training starts from trained weights.
            teacher: Network to distill from, or None.

        Returns:
            The stages in execution order.
        """

    @abstractmethod
    def compute_logits(self, network: Any, pre: Tensor, post: Tensor) -> list[Tensor]:
        """Compute full-resolution logits for `adapt`.

        Args:
            network: Network of this architecture.
            pre: Pre images, (n, 3, height, width), RGB in 0..1.
            post: Post images in the same format.

        Returns:
            The (background, building) logits, then any other two-class maps, then the logits of the four damage
            classes.
        """

    def read_checkpoint(self, checkpoint_path: Path, architecture_name: str) -> Checkpoint:
        """Read a checkpoint, and verify that it declares `architecture_name`.

        Args:
            checkpoint_path: Safetensors file written by `write_checkpoint`.
            architecture_name: Architecture name that the checkpoint must declare.

        Returns:
            The checkpoint, with its weights loaded.

        Raises:
            DmgbenchError: If the file is invalid or contains another architecture.
        """

        def build_expected_network(stored_name: str, options: Options) -> nn.Module:
            if stored_name != architecture_name:
                raise DmgbenchError(
                    f"{checkpoint_path} contains {stored_name}, not {architecture_name}. "
                    f"Specify a checkpoint of {architecture_name}."
                )
            return self.build_network(options)

        return read_checkpoint_file(checkpoint_path, build_expected_network)

    def load_embedded_weights(self) -> Checkpoint | None:
        """Return the trained weights that the network's code loads itself, or None if there are none."""
        return None

    def get_default_options(self, backbone: str | None) -> Options:
        """Return the constructor arguments for training from scratch.

        Args:
            backbone: Value of `--backbone`, or None for the default.

        Returns:
            Options for `build_network`.
        """
        return {}

    def initialize_network(self, options: Options, pretrained: bool) -> nn.Module:
        """Build a network with its initial weights for training.

        Args:
            options: Constructor arguments of the network.
            pretrained: Whether to load ImageNet backbone weights, if the architecture supports them.

        Returns:
            The module from which training starts.
        """
        return self.build_network(options)

    def get_learning_rate(self, options: Options, batch_size: int) -> float:
        """Return the default peak learning rate.

        Args:
            options: Constructor arguments of the network.
            batch_size: Crops per training step.

        Returns:
            The maximum of the schedule, before per-parameter multipliers.
        """
        return 0.001

    def can_distill_from(self, teacher: "Architecture") -> bool:
        """Check whether this architecture supports knowledge distillation from `teacher`.

        Args:
            teacher: Architecture of the teacher network.

        Returns:
            True if distillation is supported.
        """
        return False

    def build_export_module(self, network: Any) -> tuple[nn.Module, tuple[OutputRole, ...]]:
        """Wrap a network for ONNX export.

        Args:
            network: Network of this architecture.

        Returns:
            A module that maps (pre, post) to one logit map per output role, and those roles.

        Raises:
            DmgbenchError: If the architecture does not support export.
        """
        raise DmgbenchError("This network cannot be exported by dmgbench. Use torch.onnx.export.")
