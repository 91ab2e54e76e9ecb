"""Unsupervised domain adaptation of a damage network to unlabeled image pairs."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor, nn

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.progress import Progress, track_progress
from dmgbench.data.xbd.tiles import Tile, load_images
from dmgbench.models.architecture import Architecture
from dmgbench.models.runtime.devices import Runtime
from dmgbench.training.augmentation import apply_color_jitter
from dmgbench.training.config import CROP_MULTIPLE
from dmgbench.training.processes import TrainingProcesses
from dmgbench.training.pseudo_labels import Cbst, Iast, Probabilities, PseudoLabelMethod
from dmgbench.training.self_training import SelfTrainingObjective, sample_aligned_crops, split_steps, train_rounds
from dmgbench.validation.occlusion import detect_occlusion

PAIR_CACHE_SIZE = 64


class AdaptSettings(Struct, frozen=True, kw_only=True):
    """Hyperparameters of `adapt`.

    The defaults were tuned on hurricane-florence, with a model that was not trained on it. Higher learning rates
    reduced the accuracy on minor damage.

    Attributes:
        steps: Number of batches, for every method.
        batch: Crops per batch.
        crop: Side of a crop in pixels.
        event_weight: For bn, the weight of the event's batch norm statistics relative to the model's, from 0 to 1.
        rounds: Number of pseudo-labeling rounds, for cbst and iast.
        cbst_rate: Learning rate for cbst.
        iast_rate: Learning rate for iast.
        kept_share: For cbst, the fraction of each predicted class that is pseudo-labeled.
    """

    steps: int = 60
    batch: int = 4
    crop: int = 256
    event_weight: float = 0.75
    rounds: int = 1
    cbst_rate: float = 4e-6
    iast_rate: float = 2e-6
    kept_share: float = 0.5


class AdaptationObjective(SelfTrainingObjective):
    """Source-free self-training: pseudo-labels come from unmodified pairs, and training uses color-jittered crops."""

    def __init__(
        self,
        network: nn.Module,
        architecture: Architecture,
        tiles: Sequence[Tile],
        method: PseudoLabelMethod | None,
        settings: AdaptSettings,
        runtime: Runtime,
    ) -> None:
        self.network, self.method, self.settings, self.runtime = network, method, settings, runtime
        self.target_count, self.memory_format = len(tiles), architecture.memory_format
        self.compute_logits = partial(architecture.compute_logits, network)
        self._load_pair = lru_cache(PAIR_CACHE_SIZE)(lambda target_index: load_images(tiles[target_index]))

    def create_optimizer(self) -> torch.optim.Optimizer:
        learning_rate = self.settings.iast_rate if isinstance(self.method, Iast) else self.settings.cbst_rate
        return torch.optim.Adam(self.network.parameters(), learning_rate)

    def set_training_mode(self) -> None:
        self.network.eval()  # freeze the batch norm statistics that produced the pseudo-labels

    def load_batch(self, rng: np.random.Generator) -> list[Tensor]:
        """Sample a batch of crops from the target pairs.

        Args:
            rng: Generator seeded for this step.

        Returns:
            The pre images, the post images and, if `method` is set, each head's pseudo-labels.
        """
        crops = []
        for target_index in rng.integers(self.target_count, size=self.settings.batch).tolist():
            pseudo_labels = self.read_labels(target_index) if self.method else []
            crops.append(
                sample_aligned_crops([*self._load_pair(target_index), *pseudo_labels], self.settings.crop, rng)
            )
        return [torch.from_numpy(np.stack(raster)) for raster in zip(*crops, strict=True)]

    def compute_loss(self, batch: list[Tensor]) -> Tensor:
        assert self.method
        pre_images, post_images, *pseudo_labels = batch
        head_logits = self.compute_logits(
            apply_color_jitter(self.move_to_device(pre_images)), apply_color_jitter(self.move_to_device(post_images))
        )
        losses = [
            self.method.compute_loss(logits, head_labels.to(logits.device))
            for logits, head_labels in zip(head_logits, pseudo_labels, strict=True)
        ]
        return torch.stack(losses).sum()

    def predict_probabilities(self, target_index: int) -> list[Probabilities]:
        pre_image, post_image = self._load_pair(target_index)
        height, width = pre_image.shape[:2]
        padding = (0, -width % CROP_MULTIPLE, 0, -height % CROP_MULTIPLE)
        images = (
            F.pad(self.move_to_device(torch.from_numpy(image)[None]), padding, "replicate")
            for image in (pre_image, post_image)
        )
        with torch.no_grad(), self.runtime.autocast():
            head_logits = self.compute_logits(*images)
        *building_probabilities, damage_probabilities = (
            head_output[0, :, :height, :width].float().softmax(0).cpu().numpy() for head_output in head_logits
        )
        visible_mask = detect_occlusion(pre_image, post_image) == 0
        return [
            *(head_output * visible_mask for head_output in building_probabilities),
            damage_probabilities * (visible_mask & (building_probabilities[0][1] > 0.5)),
        ]

    def move_to_device(self, images: Tensor) -> Tensor:
        """Convert images to network inputs on the training device.

        Args:
            images: uint8 images, `(batch, height, width, 3)`.

        Returns:
            Float images in 0..1, `(batch, 3, height, width)`.
        """
        return images.to(self.runtime.device).permute(0, 3, 1, 2) / 255


def adapt_network(
    network: nn.Module,
    architecture: Architecture,
    tiles: Sequence[Tile],
    method_name: str,
    settings: AdaptSettings,
    processes: TrainingProcesses,
    state_directory: Path,
    progress: Progress,
) -> None:
    """Adapt a network in place to unlabeled pairs.

    Args:
        network: Trained damage network.
        architecture: Architecture of `network`.
        tiles: Unlabeled pairs of the target event.
        method_name: "cbst" or "iast" for self-training, or "bn" to re-estimate batch norm statistics.
        settings: Step count, crop size, learning rates and pseudo-label fraction.
        processes: The single training process.
        state_directory: Directory from which self-training resumes.
        progress: Receives the task title and the completed and total step counts.

    Raises:
        DmgbenchError: If `method_name` is "bn" and the network has no batch norm layers, or if training fails.
    """
    pseudo_label_method = {"cbst": Cbst(settings.kept_share), "iast": Iast()}.get(method_name)
    objective = AdaptationObjective(network, architecture, tiles, pseudo_label_method, settings, processes.runtime)
    if pseudo_label_method:
        round_step_ranges = split_steps(range(settings.steps), settings.rounds)
        train_rounds(objective, round_step_ranges, state_directory, processes, "Adapting", progress)
    else:
        reestimate_batch_norms(objective, progress)


def reestimate_batch_norms(objective: AdaptationObjective, progress: Progress) -> None:
    """Interpolate each batch norm layer's statistics toward their mean over crops of the target event.

    Args:
        objective: Supplies the network, which is modified in place, the crops and the settings.
        progress: Receives the task title and the completed and total step counts.

    Raises:
        DmgbenchError: If the network has no batch norm layers.
    """
    network, step_count = objective.network.to(objective.runtime.device).eval(), objective.settings.steps
    batch_norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    if not batch_norms:
        raise DmgbenchError("This network has no batch norm layers to adapt. Use --method cbst.")
    running_statistics = [
        statistic for batch_norm in batch_norms for name, statistic in batch_norm.named_buffers() if "running" in name
    ]
    original_statistics = [statistic.clone() for statistic in running_statistics]
    for batch_norm in batch_norms:
        batch_norm.train().reset_running_stats()
        batch_norm.momentum = None  # cumulative mean over the batches
    with torch.no_grad(), objective.runtime.autocast():
        for step in track_progress(range(step_count), "Estimating batch norm statistics", step_count, progress):
            objective.compute_logits(*map(objective.move_to_device, objective.load_batch(np.random.default_rng(step))))
    for statistic, original_statistic in zip(running_statistics, original_statistics, strict=True):
        statistic.lerp_(original_statistic, 1 - objective.settings.event_weight)
    network.eval()
