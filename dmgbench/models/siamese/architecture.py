"""Construction, training, adaptation and export of the Siamese U-Net."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dmgbench.core.model_metadata import ModelSpec
from dmgbench.models.architecture import Architecture, Stage, TrainingBatch
from dmgbench.models.checkpoint import Checkpoint, Options
from dmgbench.models.losses import INTERIOR, UNCLASSIFIED, compute_soft_dice_loss, encode_damage_one_hot
from dmgbench.models.output_roles import OutputRole
from dmgbench.models.siamese.model import SiameseModel
from dmgbench.models.siamese.network import SiameseUNet

AUTHORS_BUILDING_WEIGHTS = (1, 15)
AUTHORS_DAMAGE_WEIGHTS = (1, 35, 70, 150, 120)
FINE_TUNING_DAMAGE_WEIGHTS = (0.01, 1, 2, 2, 2)


class SiameseArchitecture(Architecture):
    def build_network(self, options: Options) -> nn.Module:
        return SiameseUNet(**options)

    def build_model(self, checkpoint: Checkpoint, spec: ModelSpec, weights_sha256: str | None) -> SiameseModel:
        return SiameseModel(checkpoint, spec, weights_sha256)

    def build_stages(self, options: Options, fine_tuning: bool, teacher: nn.Module | None) -> list[Stage]:
        return [
            SiameseStage(name="buildings", trains_damage=False, fine_tuning=fine_tuning),
            SiameseStage(name="damage", trains_localization=False, fine_tuning=fine_tuning),
        ]

    def compute_logits(self, network: Any, pre: Tensor, post: Tensor) -> list[Tensor]:
        building_logits, damage_logits = network(pre, post)
        return [building_logits, damage_logits[:, 1:]]

    def build_export_module(self, network: Any) -> tuple[nn.Module, tuple[OutputRole, ...]]:
        return SiameseExportModule(network), ("buildings", "damage")


@dataclass(kw_only=True)
class SiameseStage(Stage):
    """One training stage of the paper. The other stage's layers are frozen, including their batch norms."""

    fine_tuning: bool

    def _get_trainable_layers(self, network: nn.Module) -> nn.ModuleList:
        return nn.ModuleList(
            layer for name, layer in network.named_children() if name.endswith("_c") == self.trains_damage
        )

    def build_optimizer(self, network: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(self._get_trainable_layers(network).parameters(), learning_rate, fused=True)

    def set_training_mode(self, network: nn.Module, device: torch.device) -> None:
        network.eval().requires_grad_(False)
        self._get_trainable_layers(network).train().requires_grad_(True)

    def compute_loss(self, network: Any, batch: TrainingBatch) -> Tensor:
        pre, post, labels, _ = batch
        features = network.encode_images(network.standardize_images(torch.cat([pre, post])))
        if not self.trains_damage:
            return compute_weighted_building_loss(
                network.localize_buildings(features), torch.cat([labels, labels]), self.fine_tuning
            )
        pre_features, post_features = (
            [feature_map.chunk(2)[image_index] for feature_map in features] for image_index in (0, 1)
        )
        return compute_weighted_damage_loss(
            network.classify_damage(pre_features, post_features), labels, self.fine_tuning
        )


class SiameseExportModule(nn.Module):
    """Export wrapper that averages row by row, because onnxruntime's float32 sums lose precision over a whole tile."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, pre: Tensor, post: Tensor) -> tuple[Tensor, Tensor]:
        pre_features, post_features = (
            self.network.encode_images(self.standardize_images(images)) for images in (pre, post)
        )
        return self.network.localize_buildings(pre_features), self.network.classify_damage(pre_features, post_features)

    @staticmethod
    def standardize_images(images: Tensor) -> Tensor:
        """Standardize each image by its per-channel mean and standard deviation.

        Args:
            images: Batch, (n, 3, height, width).

        Returns:
            The standardized batch.
        """
        centered_images = images - images.mean(3, keepdim=True).mean(2, keepdim=True)
        return centered_images / centered_images.square().mean(3, keepdim=True).mean(2, keepdim=True).sqrt().clamp_min(
            1e-3
        )


def compute_weighted_building_loss(logits: Tensor, labels: Tensor, fine_tuning: bool) -> Tensor:
    """Compute the localization loss.

    The authors' class weights converge quickly from scratch but dilate every building, so fine-tuning omits them.

    Args:
        logits: (background, building) logits, (n, 2, height, width).
        labels: Encoded labels, (n, height, width).
        fine_tuning: Whether to use unweighted cross-entropy plus soft Dice instead of the authors' loss.

    Returns:
        The scalar loss.
    """
    targets, logits = labels > 0, logits.float()
    if fine_tuning:
        return F.cross_entropy(logits, targets.long()) + compute_soft_dice_loss(
            logits.softmax(1)[:, 1:], targets[:, None].float()
        )
    return F.cross_entropy(logits, targets.long(), logits.new_tensor(AUTHORS_BUILDING_WEIGHTS))


def compute_weighted_damage_loss(logits: Tensor, labels: Tensor, fine_tuning: bool) -> Tensor:
    """Compute the class-weighted damage loss, excluding unclassified buildings.

    Args:
        logits: (background, DMG-0..3) logits, (n, 5, height, width).
        labels: Encoded labels, (n, height, width).
        fine_tuning: Whether to use `FINE_TUNING_DAMAGE_WEIGHTS` and add soft Dice instead of using the authors' loss.

    Returns:
        The scalar loss.
    """
    class_indices, logits = (labels % INTERIOR).long(), logits.float()
    class_weights = logits.new_tensor(FINE_TUNING_DAMAGE_WEIGHTS if fine_tuning else AUTHORS_DAMAGE_WEIGHTS)
    # The "mean" reduction is undefined for a batch in which every pixel is unclassified.
    loss = F.cross_entropy(logits, class_indices, class_weights, ignore_index=UNCLASSIFIED, reduction="sum")
    loss = loss / F.pad(class_weights, (0, 1))[class_indices].sum().clamp_min(1)
    if not fine_tuning:
        return loss
    targets = encode_damage_one_hot(class_indices)
    return 0.6 * loss + compute_soft_dice_loss(logits.softmax(1)[:, 1:] * targets.sum(1, keepdim=True), targets)
