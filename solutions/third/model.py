"""Ensemble averaging and post-processing of the third place solution."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dmgbench.core.prediction import Prediction
from dmgbench.models.runtime.torch_model import build_pixel_predictions

from ..ensemble import Ensemble, convert_to_bgr, normalize_imagenet
from ..views import HORIZONTAL, View, average_over_views, average_tensors, softmax
from ..weights import Member
from .checkpoints import CHECKPOINTS
from .networks import ARCHITECTURES

MULTIPLIERS = {
    Member(next(architecture for architecture in ARCHITECTURES if architecture in name), (name,)): multipliers
    for name, multipliers in CHECKPOINTS.items()
}


class Solution(Ensemble):
    architectures = ARCHITECTURES
    members = tuple(MULTIPLIERS)
    views = tuple(View(flips, scale=side_px / 1024) for flips in ((), HORIZONTAL) for side_px in (1024, 896, 1152))
    min_side_px = 96  # Inception-v4 has unpadded convolutions, and requires at least 75 px

    def compute_scores(self, pre: Tensor, post: Tensor) -> Tensor:
        """Average the class-weighted predictions of all networks and views.

        Args:
            pre: Pre images in 0..1, `(batch, 3, height, width)`.
            post: Post images of the same shape.

        Returns:
            Unnormalized scores for the background and DMG-0..3.
        """
        # The authors' training code applies the RGB ImageNet statistics to BGR images.
        images = [normalize_imagenet(convert_to_bgr(pre)), normalize_imagenet(convert_to_bgr(post))]
        multipliers = torch.tensor([MULTIPLIERS[member] for member in self.networks], device=pre.device)
        return average_tensors(
            average_over_views(self.views, network, images, softmax) * multiplier[:, None, None]
            for network, multiplier in zip(self.networks.values(), multipliers, strict=True)
        )

    def decide(self, scores: Tensor) -> list[Prediction]:
        damage_scores = scores[:, 1:]
        building_masks = damage_scores.sum(1) > scores[:, 0]
        damage_masks = (1 + damage_scores.max(1).indices) * building_masks
        probabilities = F.normalize(damage_scores, p=1)
        return build_pixel_predictions(building_masks, damage_masks, probabilities)
