"""Postprocessing of the fast network's outputs, shared by the torch and int8 runtimes."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.features import FeatureMaps
from dmgbench.core.prediction import Prediction

DAMAGE_STRIDE = 4  # the stride-8 damage logits are upsampled by 2, as in training
ENCODER_STRIDES = (4, 8, 16, 32)
WINDOW_PX = 2048
RECEPTIVE_RADIUS_PX = 256  # with the ResNet-18 backbone, only pixels within this distance affect a 32 px cell

# Three backbone stages of the pre image, three of the post image, and the damage head's input: 256 features in total.
FEATURE_STRIDES = (4, 8, 16, 4, 8, 16, 8)
FEATURE_COUNTS = (16, 32, 64, 16, 32, 64, 32)


def build_fast_prediction(
    masks: NDArray[np.uint8], probabilities: NDArray[np.float32], features: FeatureMaps | None = None
) -> Prediction:
    """Build the prediction for one pair.

    Args:
        masks: Footprint and interior masks, (2, height, width).
        probabilities: Probabilities of the four damage classes at `DAMAGE_STRIDE`.
        features: Feature maps to attach, if any.

    Returns:
        The prediction, with the most probable damage class at each building pixel.
    """
    footprint_mask, interior_mask = masks
    damage_classes = (1 + probabilities.argmax(0)).astype(np.uint8).repeat(DAMAGE_STRIDE, 1).repeat(DAMAGE_STRIDE, 0)
    return Prediction(
        footprint_mask, damage_classes * footprint_mask, probabilities, DAMAGE_STRIDE, interior_mask, features=features
    )


@cache
def get_projection_matrix(channel_count: int, feature_count: int) -> NDArray[np.float32]:
    """Return a fixed random projection matrix.

    A random projection preserves distances between buildings and needs no data, so it works with any checkpoint.

    Args:
        channel_count: Input dimension.
        feature_count: Output dimension.

    Returns:
        The cached matrix, (channel_count, feature_count).
    """
    return np.random.default_rng(0).standard_normal((channel_count, feature_count), np.float32) / np.float32(
        channel_count**0.5
    )
