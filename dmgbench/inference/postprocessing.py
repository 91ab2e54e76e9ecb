"""The steps after the network: instance extraction, per-building voting and occlusion masking."""

import numpy as np

from dmgbench.core.buildings import classify_buildings
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.core.prediction import Prediction
from dmgbench.inference.policy import ValidationPolicy
from dmgbench.inference.preprocessing import PreprocessedPair


def postprocess_prediction(
    raw_prediction: Prediction, pair: PreprocessedPair, policy: ValidationPolicy, use_voting: bool
) -> Prediction:
    """Assign a damage class to each predicted building, and mark occluded buildings as not assessed.

    Args:
        raw_prediction: The network's prediction for `pair`.
        pair: The result of `preprocess_pair`.
        policy: Determines whether a pair with validation findings is masked entirely.
        use_voting: Whether each building gets the class of highest summed probability.

    Returns:
        The final prediction.
    """
    if not pair.findings or policy.on_finding == "record":
        return classify_buildings(raw_prediction, pair.occlusion_mask, use_voting)
    rejection_mask = np.full_like(raw_prediction.buildings, OcclusionReason.DOUBTFUL_PAIR)
    return classify_buildings(raw_prediction, rejection_mask, use_voting)
