"""Single-pass inference and post-processing of the fifth place solution."""

import torch.nn.functional as F
from torch import Tensor

from dmgbench.core.prediction import Prediction
from dmgbench.models.runtime.transfers import copy_to_numpy

from ..ensemble import Ensemble, normalize_imagenet
from ..views import View
from ..weights import Member
from .networks import ARCHITECTURES

OUTPUT_STRIDE = 4


class Solution(Ensemble):
    architectures = ARCHITECTURES
    members = (Member("dual_hrnet", ("weight.pth", "*.pth")),)
    views = (View(),)

    def compute_scores(self, pre: Tensor, post: Tensor) -> tuple[Tensor, Tensor]:
        """Run the network once.

        Args:
            pre: Pre images in 0..1, `(batch, 3, height, width)`.
            post: Post images of the same shape.

        Returns:
            The building and damage logits, at stride 4.
        """
        (network,) = self.networks.values()
        return network(normalize_imagenet(pre), normalize_imagenet(post))

    def decide(self, scores: tuple[Tensor, Tensor]) -> list[Prediction]:
        building_logits, damage_logits = (
            F.interpolate(logits.float(), scale_factor=OUTPUT_STRIDE, mode="bilinear") for logits in scores
        )
        building_masks = building_logits[:, 1] > building_logits[:, 0]
        damage_masks = (1 + damage_logits.max(1).indices) * building_masks
        probabilities = scores[1].float().softmax(1)
        return [
            Prediction(building_mask, damage_mask, pair_probabilities, stride=OUTPUT_STRIDE)
            for building_mask, damage_mask, pair_probabilities in zip(
                *map(copy_to_numpy, (building_masks, damage_masks, probabilities)), strict=True
            )
        ]
