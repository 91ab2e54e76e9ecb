"""Test-time augmentation and per-building majority vote of the fourth place solution."""

import numpy as np
from torch import Tensor

from dmgbench.core.damage_classes import Damage, Mask
from dmgbench.core.instances import Instances
from dmgbench.core.prediction import Prediction
from dmgbench.models.runtime.transfers import copy_to_numpy

from ..ensemble import Ensemble, normalize_imagenet
from ..instances import label_connected_components
from ..views import BOTH_AXES, HORIZONTAL, VERTICAL, View, average_over_views
from ..weights import Member
from .networks import ARCHITECTURES, compute_probabilities


class Solution(Ensemble):
    architectures = ARCHITECTURES
    members = (Member("guided_resnext101", ("*.pth",)),)
    views = (
        View(HORIZONTAL, transposed=True),  # rotated by 90°
        View(BOTH_AXES),  # 180°
        View(VERTICAL, transposed=True),  # 270°
        View(HORIZONTAL),
        View(VERTICAL),
        View(transposed=True),
        *(View(scale=scale, align_corners=True) for scale in (0.75, 1, 1.25, 1.5)),
    )

    def compute_scores(self, pre: Tensor, post: Tensor) -> Tensor:
        """Average the network's predictions over all views.

        Args:
            pre: Pre images in 0..1, `(batch, 3, height, width)`.
            post: Post images of the same shape.

        Returns:
            The building probability, followed by the probabilities of classes 0..4.
        """
        (network,) = self.networks.values()
        return average_over_views(
            self.views, network, [normalize_imagenet(pre), normalize_imagenet(post)], compute_probabilities
        )

    def decide(self, scores: Tensor) -> list[Prediction]:
        building_masks, class_masks = copy_to_numpy(scores[:, 0] > 0.5), copy_to_numpy(scores[:, 1:].max(1).indices)
        return [
            Prediction(building_mask, classify_by_majority(building_mask, class_mask))
            for building_mask, class_mask in zip(building_masks, class_masks, strict=True)
        ]


def classify_by_majority(building_mask: Mask, class_mask: Mask) -> Mask:
    """Assign each building its most frequent damage class. Ties select the lower class.

    Args:
        building_mask: Non-zero on buildings, which are its 8-connected components.
        class_mask: Class 0..4 of each pixel. Background pixels are not counted.

    Returns:
        The damage mask.
    """
    instances = Instances.from_labels(label_connected_components(building_mask.astype(np.bool_)))
    return instances.rasterize_values(1 + instances.compute_histograms(class_mask, len(Damage))[:, 1:].argmax(1))
