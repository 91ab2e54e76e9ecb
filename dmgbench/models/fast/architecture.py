"""Construction, training, adaptation and export of the fast network."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.models.architecture import REFERENCE_BATCH_SIZE, Architecture, Stage, TrainingBatch
from dmgbench.models.checkpoint import Checkpoint, Options
from dmgbench.models.checkpoint_model import Logits
from dmgbench.models.fast.model import FastModel
from dmgbench.models.fast.network import DEFAULT_BACKBONE, FastNet
from dmgbench.models.losses import (
    INTERIOR,
    UNLABELLED,
    compute_damage_loss,
    compute_footprint_loss,
    compute_soft_dice_loss,
    expand_binary_logit,
)
from dmgbench.models.output_roles import OutputRole

IMAGENET_BACKBONE = "resnet18.a1_in1k"
BACKBONE_STRIDES = [4, 8, 16, 32]
BUILDING_PRIOR_LOGIT = -2.0  # initial bias, so that a short run need not learn that most pixels are background


class FastArchitecture(Architecture):
    supports_post_only_training = supports_backbone = True
    gpu_crop_px = 512

    def build_network(self, options: Options) -> nn.Module:
        if "pretrained" in options or ":" in options.get("backbone", ""):
            raise ValueError(f"checkpoint options must not specify a download source, but are {options}")
        return FastNet(**options)

    def build_model(self, checkpoint: Checkpoint, spec: ModelSpec, weights_sha256: str | None) -> FastModel:
        return FastModel(checkpoint, spec, weights_sha256)

    def get_default_options(self, backbone: str | None) -> Options:
        backbone = backbone or IMAGENET_BACKBONE
        return {"backbone": backbone, "width": 16 if backbone.startswith("resnet") else 24}

    def initialize_network(self, options: Options, pretrained: bool) -> nn.Module:
        self._check_backbone(options)
        network = FastNet(**options)
        nn.init.constant_(network.get_parameter("building_head.0.bias"), BUILDING_PRIOR_LOGIT)
        if pretrained:
            network.trunk.load_state_dict(_load_imagenet_backbone(options).state_dict())
        return network

    def get_learning_rate(self, options: Options, batch_size: int) -> float:
        return 0.002 * min(1, batch_size / REFERENCE_BATCH_SIZE) ** 0.25 if _has_resnet_backbone(options) else 0.001

    def build_stages(self, options: Options, fine_tuning: bool, teacher: nn.Module | None) -> list[Stage]:
        # At the full learning rate, the pretrained features of backbones other than ResNet degrade.
        backbone_lr_multiplier = 1 if _has_resnet_backbone(options) else 0.2
        return [
            FastStage(
                name="fast",
                cutmix_fraction=0.5 if teacher else 0.3,
                teacher=teacher,
                backbone_lr_multiplier=backbone_lr_multiplier,
            )
        ]

    def can_distill_from(self, teacher: Architecture) -> bool:
        return isinstance(teacher, FastArchitecture)

    def compute_logits(self, network: Any, pre: Tensor, post: Tensor) -> list[Tensor]:
        building_logits, damage_logits = network(pre, post)
        return [
            *map(expand_binary_logit, building_logits.chunk(2, 1)),
            F.interpolate(damage_logits.float(), pre.shape[2:], mode="bilinear"),
        ]

    def build_export_module(self, network: Any) -> tuple[nn.Module, tuple[OutputRole, ...]]:
        return FastExportModule(network), ("buildings", "interior", "damage")

    def _check_backbone(self, options: Options) -> None:
        if options["backbone"].partition(".")[0] == DEFAULT_BACKBONE:
            return
        try:
            network: Any = self.build_network(options).eval()
            with torch.no_grad():
                features = network.encode_images(torch.zeros(1, 3, 64, 64))
            if [64 // feature_map.shape[-1] for feature_map in features] != BACKBONE_STRIDES:
                raise ValueError(f"its features are not at strides {BACKBONE_STRIDES}")
        except (RuntimeError, ValueError, TypeError, AssertionError, IndexError) as error:
            raise DmgbenchError(
                f"Cannot use the backbone {options['backbone']!r}: {error}. "
                "Specify a convolutional timm model, such as resnet50.a1_in1k or convnext_tiny.fb_in1k."
            ) from error


class SlimArchitecture(FastArchitecture):
    """Pruned variant. Its widths have no ImageNet weights, so train it from a checkpoint or with a teacher."""

    supports_backbone = False
    fine_tuning_optimizer = "muon"  # the scales of the pruned kernels range from 0.001 to 0.3

    def get_default_options(self, backbone: str | None) -> Options:
        return {"backbone": DEFAULT_BACKBONE, "stages": [48, 96, 192], "middles": [32, 64, 96]}


@dataclass(kw_only=True)
class FastStage(Stage):
    teacher: nn.Module | None
    backbone_lr_multiplier: float

    def get_learning_rate_multiplier(self, parameter_name: str) -> float:
        return self.backbone_lr_multiplier if parameter_name.startswith("trunk.") else 1

    def set_training_mode(self, network: nn.Module, device: torch.device) -> None:
        network.train()
        if self.teacher:
            self.teacher.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compute_loss(self, network: Any, batch: TrainingBatch) -> Tensor:
        pre, post, labels, teacher_images = batch
        building_logits, damage_logits = logits = network(pre, post)
        loss = compute_footprint_loss(building_logits, labels) + compute_damage_loss(
            _upsample_damage_logits(damage_logits.float()), labels
        )
        if not self.teacher:
            return loss
        with torch.no_grad():
            teacher_logits = self.teacher(*teacher_images)
        return (loss + 2 * compute_distillation_loss(logits, teacher_logits, labels)) / 3


class FastExportModule(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pre: Tensor, post: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        building_logits, damage_logits = self.network(pre, post)
        return building_logits[:, :1], building_logits[:, 1:], _upsample_damage_logits(damage_logits)


def compute_distillation_loss(student_logits: Logits, teacher_logits: Logits, labels: Tensor) -> Tensor:
    """Compute the knowledge distillation loss.

    Args:
        student_logits: Building and damage logits of the network being trained.
        teacher_logits: Building and damage logits of the teacher.
        labels: Encoded labels. The damage term is weighted toward labeled and teacher-predicted buildings.

    Returns:
        The scalar sum of the localization loss and the damage KL divergence at temperature 2.
    """
    teacher_footprint_probabilities = teacher_logits[0].float().sigmoid()
    loss = 2 * F.binary_cross_entropy_with_logits(student_logits[0].float(), teacher_footprint_probabilities)
    loss = loss + compute_soft_dice_loss(student_logits[0].float().sigmoid(), teacher_footprint_probabilities)
    labeled_building_mask = (labels % INTERIOR > 0) & (labels % INTERIOR != UNLABELLED)
    pixel_weights = (
        F.avg_pool2d(torch.maximum(teacher_footprint_probabilities[:, :1], labeled_building_mask[:, None]), 8) + 0.01
    )
    soft_targets = (teacher_logits[1].float() / 2).softmax(1)
    divergence = F.kl_div((student_logits[1].float() / 2).log_softmax(1), soft_targets, reduction="none")
    return loss + 4 * (divergence * pixel_weights).sum() / pixel_weights.sum()


def _upsample_damage_logits(damage_logits: Tensor) -> Tensor:
    """Upsample the damage logits by 2, to the resolution used for training and inference."""
    return F.interpolate(damage_logits, scale_factor=2.0, mode="bilinear")


def _has_resnet_backbone(options: Options) -> bool:
    return options.get("backbone", DEFAULT_BACKBONE).startswith("resnet")


def _load_imagenet_backbone(options: Options) -> nn.Module:
    try:
        return FastNet(**options, pretrained=True).trunk
    except Exception as error:  # timm, the hub client and its HTTP library raise unrelated exception types
        raise DmgbenchError(
            f"Cannot download the ImageNet weights of {options['backbone']} from the Hugging Face Hub "
            f"({type(error).__name__}). Check the name and run once with network access, or add --no-pretrained to "
            "start from random weights."
        ) from error
