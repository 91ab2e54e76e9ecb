"""The training label encoding, and the losses shared by all networks except the Siamese U-Net."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dmgbench.core.damage_classes import DAMAGE_CLASSES

# A label's low three bits are its class: 0 for background, 1..4 for damage, `UNCLASSIFIED` or `UNLABELLED`.
UNCLASSIFIED = 5  # a building whose damage is unknown
UNLABELLED = 7  # the pixel has no label
INTERIOR = 8  # flag: the pixel is 2 px or more inside its building
NO_PRE = 16  # flag: the pre image is zero-filled here, so damage is classified from the post image only


def compute_soft_dice_loss(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Compute one minus soft F1 per channel, pooled over the batch as the benchmark score pools over tiles.

    Args:
        probabilities: Predicted probabilities, (n, channels, height, width).
        targets: Targets in 0..1, of the same shape.

    Returns:
        The mean loss over the channels.
    """
    intersection, total_area = (probabilities * targets).sum((0, 2, 3)), (probabilities + targets).sum((0, 2, 3))
    return (1 - (2 * intersection + 1) / (total_area + 1)).mean()


def compute_footprint_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute the localization loss: binary cross-entropy plus soft Dice, excluding unlabeled pixels.

    Args:
        logits: Full-resolution logits. Channel 0 is the footprint and the optional channel 1 is its interior.
        labels: Encoded labels, (n, height, width).

    Returns:
        The scalar loss.
    """
    class_indices, logits = labels % INTERIOR, logits.float()
    labeled_mask = (class_indices != UNLABELLED)[:, None].float()
    targets = torch.stack([class_indices > 0, labels & INTERIOR > 0], 1)[:, : logits.shape[1]]
    targets = targets * labeled_mask * (labels < NO_PRE)[:, None]
    return 2 * F.binary_cross_entropy_with_logits(logits, targets, labeled_mask) + compute_soft_dice_loss(
        logits.sigmoid() * labeled_mask, targets
    )


def compute_damage_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute the damage loss: label-smoothed cross-entropy plus soft Dice.

    Damage is scored only on ground-truth buildings, so only their pixels contribute.

    Args:
        logits: Logits of DMG-0..3, at any stride.
        labels: Encoded full-resolution labels, (n, height, width).

    Returns:
        The scalar loss.
    """
    stride, logits = labels.shape[-1] // logits.shape[-1], logits.float()
    targets = encode_damage_one_hot(labels[:, stride // 2 :: stride, stride // 2 :: stride] % INTERIOR)
    building_mask = targets.sum(1, keepdim=True)
    cross_entropy = -(
        (0.96 * targets + 0.01 * building_mask) * logits.log_softmax(1)
    ).sum() / building_mask.sum().clamp_min(1)
    return 0.6 * cross_entropy + compute_soft_dice_loss(logits.softmax(1) * building_mask, targets)


def encode_damage_one_hot(class_indices: Tensor) -> Tensor:
    """One-hot encode the four damage classes.

    Args:
        class_indices: Label classes without flags, (n, height, width).

    Returns:
        A float tensor, (n, 4, height, width), which is all zero at pixels without a damage class.
    """
    return torch.stack([class_indices == damage_class for damage_class in DAMAGE_CLASSES], 1).float()


def expand_binary_logit(logit: Tensor) -> Tensor:
    """Convert a sigmoid logit to equivalent two-class softmax logits.

    Args:
        logit: Positive-class logit, (n, 1, height, width).

    Returns:
        The (negative, positive) logits, (n, 2, height, width).
    """
    return torch.cat([torch.zeros_like(logit), logit], 1)
