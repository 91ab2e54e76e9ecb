"""The inference pipeline for one image pair: preprocessing, prediction, validation and postprocessing."""

from dataclasses import replace

import numpy as np

from dmgbench.core.buildings import remove_small_components
from dmgbench.core.damage_classes import Damage, Image, Mask
from dmgbench.core.lazy_post_image import LazyPostImage
from dmgbench.core.prediction import Prediction
from dmgbench.inference.policy import ValidationPolicy
from dmgbench.inference.postprocessing import postprocess_prediction
from dmgbench.inference.preprocessing import PairMetadata, PreprocessedPair, preprocess_pair
from dmgbench.models.predictor import Predictor
from dmgbench.results.validation_findings import raise_findings
from dmgbench.validation.findings import validate_with_reference_model
from dmgbench.validation.image_quality import has_rubble_texture
from dmgbench.validation.swap_detection import LOW_DAMAGE_FRACTION

EXHAUSTIVE_PROBE_COUNT = 16  # enough crops to cover a whole tile


def predict_pair(
    predictor: Predictor,
    pre: Image,
    post: Image,
    policy: ValidationPolicy,
    metadata: PairMetadata | None = None,
    cloud_mask: Mask | None = None,
) -> tuple[PreprocessedPair, Prediction]:
    """Preprocess a pair, run the network once, run the checks that need the reference model, and postprocess.

    Args:
        predictor: The handle to the job's model.
        pre: The pre image, RGB uint8 of shape (height, width, 3).
        post: The post image, of the same shape.
        policy: Selects the validation steps and the handling of findings.
        metadata: The image names, pixel size and offset. None means 0.5 m per pixel and no known offset.
        cloud_mask: The externally supplied `OcclusionReason` of each pixel of `post`, or None.

    Returns:
        The preprocessed pair with all its validation findings, and the final prediction.

    Raises:
        DmgbenchError: If there is a finding and `policy.on_finding` is "raise".
    """
    with predictor.timer("decode"):
        preprocessed_pair = preprocess_pair(pre, post, policy, metadata, cloud_mask)
    raise_findings(preprocessed_pair.findings, force=policy.on_finding != "raise")
    raw_prediction, _ = predictor.predict_lazily(
        preprocessed_pair.pre, LazyPostImage(lambda: preprocessed_pair.post, remove_small_components)
    )
    with predictor.timer("decide"):
        if policy.validate_pair and not preprocessed_pair.findings:
            probe_count = _select_probe_count(raw_prediction, preprocessed_pair, policy)
            findings = validate_with_reference_model(
                preprocessed_pair.validation_input, predictor.predict_with_reference_model, probe_count
            )
            raise_findings(findings, force=policy.on_finding != "raise")
            preprocessed_pair = replace(preprocessed_pair, findings=findings) if findings else preprocessed_pair
        return preprocessed_pair, postprocess_prediction(
            raw_prediction, preprocessed_pair, policy, predictor.model_info.votes
        )


def _select_probe_count(raw_prediction: Prediction, pair: PreprocessedPair, policy: ValidationPolicy) -> int:
    """Return the number of crops for the initial swap test, which is 0 if the prediction already excludes a swap."""
    if policy.exhaustive_swap_check:
        return EXHAUSTIVE_PROBE_COUNT
    damage_classes = raw_prediction.damage[::4, ::4] * (pair.occlusion_mask[::4, ::4] == 0)
    if building_pixel_count := np.count_nonzero(damage_classes):
        return int(np.count_nonzero(damage_classes > Damage.NO_DAMAGE) <= LOW_DAMAGE_FRACTION * building_pixel_count)
    return int(has_rubble_texture(pair.analyses[0].cells))  # a swapped pair of total destruction has no buildings
