"""ChangeOS inference as its author evaluates it: one pass, classified per pixel without a per-building vote."""

from torch import Tensor

from dmgbench.core.prediction import Prediction
from dmgbench.models.runtime.torch_model import build_pixel_predictions

from ..ensemble import Ensemble, normalize_imagenet
from ..views import View, resize_bilinear
from ..weights import Member
from .networks import ARCHITECTURES


class Solution(Ensemble):
    architectures = ARCHITECTURES
    members = (Member("swin_t", ("model.safetensors", "*.pth")),)
    views = (View(),)

    def compute_scores(self, pre: Tensor, post: Tensor) -> list[Tensor]:
        """Run the network once, and upsample its logits to the input size.

        Args:
            pre: Pre images in 0..1, `(batch, 3, height, width)`.
            post: Post images of the same shape.

        Returns:
            The building logit, and the logits of the background and DMG-0..3.
        """
        (network,) = self.networks.values()
        coarse_logits = network(normalize_imagenet(pre), normalize_imagenet(post))
        return [resize_bilinear(logits.float(), pre.shape[2:], align_corners=True) for logits in coarse_logits]

    def decide(self, scores: list[Tensor]) -> list[Prediction]:
        building_logits, damage_logits = scores
        building_masks = building_logits[:, 0] > 0
        # A building pixel is unclassified if the background has the highest damage logit.
        return build_pixel_predictions(
            building_masks, damage_logits.max(1).indices * building_masks, damage_logits[:, 1:].softmax(1)
        )
