"""Ensemble averaging and post-processing of the first place solution."""

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dmgbench.core.damage_classes import Damage
from dmgbench.core.prediction import Prediction
from dmgbench.models.runtime.transfers import copy_to_numpy

from ..ensemble import Ensemble, convert_to_bgr, quantize_probabilities
from ..views import FOUR_FLIPS, average_over_views, average_tensors, softmax
from ..weights import Member
from .checkpoints import CHECKPOINTS
from .networks import ARCHITECTURES, FAMILIES

# Building probability thresholds by damage class. Predicted damage is itself evidence of a building.
BUILDING_THRESHOLDS = np.array([0.38, 0.13, 0.13, 0.14])
MINOR_DILATION_KERNEL = np.ones((5, 5), np.uint8)


class Solution(Ensemble):
    architectures = ARCHITECTURES
    members = tuple(Member(*checkpoint) for checkpoint in CHECKPOINTS)
    views = FOUR_FLIPS

    def compute_scores(self, pre: Tensor, post: Tensor) -> tuple[Tensor, Tensor]:
        """Average the predictions of all networks and flips.

        Args:
            pre: Pre images in 0..1, `(batch, 3, height, width)`.
            post: Post images of the same shape.

        Returns:
            The probabilities of a building and of DMG-0..3.
        """
        pre, post = ((convert_to_bgr(images).float() * (255 / 127) - 1).to(images.dtype) for images in (pre, post))
        building_scores = average_tensors(
            quantize_probabilities(self._predict_buildings(family, pre)) for family in FAMILIES
        )
        damage_scores = average_tensors(
            quantize_probabilities(
                average_over_views(self.views, network, [pre, post], torch.sigmoid if family == "res34" else softmax)
            )
            for family in FAMILIES
            for network in self.get_networks(f"{family}_cls")
        )
        return building_scores[:, 0] / 255, damage_scores[:, 1:] / 255

    def decide(self, scores: tuple[Tensor, Tensor]) -> list[Prediction]:
        return [postprocess_pair(*pair_scores) for pair_scores in zip(*map(copy_to_numpy, scores), strict=True)]

    def _predict_buildings(self, backbone_family: str, pre_images: Tensor) -> Tensor:
        networks = self.get_networks(f"{backbone_family}_loc")
        return average_tensors(
            average_over_views(self.views, network, [pre_images], torch.sigmoid) for network in networks
        )


def postprocess_pair(
    building_probabilities: NDArray[np.float32], damage_probabilities: NDArray[np.float32]
) -> Prediction:
    """Threshold the probabilities of one pair, and dilate minor damage by 2 px.

    Args:
        building_probabilities: Building probabilities, `(height, width)`.
        damage_probabilities: Probabilities of DMG-0..3, `(4, height, width)`.

    Returns:
        The building and damage masks.
    """
    class_indices = damage_probabilities.argmax(0)
    building_mask = (building_probabilities > BUILDING_THRESHOLDS[class_indices]).astype(np.uint8)
    damage_mask = (1 + class_indices).astype(np.uint8) * building_mask
    dilated_minor_mask = cv2.dilate((damage_mask == Damage.MINOR_DAMAGE).astype(np.uint8), MINOR_DILATION_KERNEL) > 0
    # Major damage is overwritten too, which reproduces an operator precedence bug in the winning submission.
    damage_mask[dilated_minor_mask & np.isin(damage_mask, (Damage.NO_DAMAGE, Damage.MAJOR_DAMAGE))] = (
        Damage.MINOR_DAMAGE
    )
    return Prediction(building_mask, damage_mask)
