"""Ensemble averaging and post-processing of the second place solution."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dmgbench.core.prediction import Prediction
from dmgbench.models.runtime.transfers import copy_to_numpy

from ..ensemble import Ensemble, normalize_imagenet, quantize_probabilities
from ..views import FOUR_FLIPS, average_over_views, average_tensors, softmax
from ..weights import Member
from .checkpoints import CHECKPOINTS
from .networks import ARCHITECTURES
from .smoothing import smooth_damage_classes

PADDING_PX = {"dpn92_loc": 16, "densenet161_loc": 0}  # reflection padding on each side
ENSEMBLE_WEIGHTS = {
    "dpn92_cls": 1,
    "densenet161_cls": 1,
    "seresnext50_cls": 1,
    "efficientnetb2_cls": 1,
    "resnext101_cls": 2,
}
BUILDING_THRESHOLD, CONFIDENCE_THRESHOLD = 0.25, 0.6
BACKGROUND_WEIGHT = 0.8
CLASS_WEIGHTS = np.array([1, 2, 2, 2])[:, None, None]


class Solution(Ensemble):
    architectures = ARCHITECTURES
    members = tuple(Member(architecture, (name,)) for name, architecture in CHECKPOINTS.items())
    views = FOUR_FLIPS

    def compute_scores(self, pre: Tensor, post: Tensor) -> tuple[Tensor, Tensor]:
        """Average the predictions of all networks and flips.

        Args:
            pre: Pre images in 0..1, `(batch, 3, height, width)`.
            post: Post images of the same shape.

        Returns:
            The probabilities of a building and of DMG-0..3, quantized to integers in 0..255.
        """
        pre, post = normalize_imagenet(pre), normalize_imagenet(post)
        return average_tensors(self._iter_building_scores(pre))[:, 0].floor(), average_tensors(
            self._iter_damage_scores(pre, post)
        )[:, 1:].floor()

    def decide(self, scores: tuple[Tensor, Tensor]) -> list[Prediction]:
        # Two thresholds equal 204 / 255 and 153 / 255 exactly, so this must use float64, as the original does.
        building_probabilities, damage_probabilities = (
            copy_to_numpy(quantized_scores).astype(np.float64) / 255 for quantized_scores in scores
        )
        return [
            postprocess_pair(*pair_probabilities)
            for pair_probabilities in zip(building_probabilities, damage_probabilities, strict=True)
        ]

    def _iter_building_scores(self, pre: Tensor) -> Iterator[Tensor]:
        for architecture, padding_px in PADDING_PX.items():
            padded_images = F.pad(pre, [padding_px] * 4, "reflect")
            for network in self.get_networks(architecture):
                yield quantize_probabilities(
                    F.pad(average_over_views(self.views, network, [padded_images], torch.sigmoid), [-padding_px] * 4)
                )

    def _iter_damage_scores(self, pre: Tensor, post: Tensor) -> Iterator[Tensor]:
        for architecture, ensemble_weight in ENSEMBLE_WEIGHTS.items():
            for network in self.get_networks(architecture):
                yield from [
                    quantize_probabilities(average_over_views(self.views, network, [pre, post], softmax))
                ] * ensemble_weight


def postprocess_pair(
    building_probabilities: NDArray[np.float64], damage_probabilities: NDArray[np.float64]
) -> Prediction:
    """Threshold the probabilities of one pair, and smooth the damage classes within each building.

    Args:
        building_probabilities: Building probabilities, `(height, width)`.
        damage_probabilities: Probabilities of DMG-0..3, `(4, height, width)`.

    Returns:
        The building and damage masks.
    """
    building_mask = (building_probabilities > BUILDING_THRESHOLD) | (
        (damage_probabilities * CLASS_WEIGHTS).max(0) > BACKGROUND_WEIGHT * (1 - damage_probabilities.sum(0))
    )
    damage_mask = smooth_damage_classes(
        (1 + damage_probabilities.argmax(0)).astype(np.uint8),
        damage_probabilities.max(0) < CONFIDENCE_THRESHOLD,
        building_probabilities,
        building_mask,
    )
    return Prediction(building_mask.astype(np.uint8), damage_mask * building_mask)
