"""The inference pipeline for one scene window: reading, prediction, validation and per-building aggregation."""

from dataclasses import replace
from functools import partial

import numpy as np

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.lazy_post_image import LazyPostImage
from dmgbench.core.prediction import Prediction
from dmgbench.geo.imagery.pairs import ScenePair
from dmgbench.geo.mapping.window_processing import (
    WindowRequest,
    build_window_result,
    load_window,
    rasterize_request_buildings,
)
from dmgbench.geo.mapping.window_store import WindowResult
from dmgbench.inference.policy import ValidationPolicy
from dmgbench.inference.preprocessing import PairMetadata, preprocess_pair
from dmgbench.models.predictor import Predictor
from dmgbench.validation.alignment import PixelOffset
from dmgbench.validation.regions import mask_invalid_regions, may_explain_missing_detections


def predict_window(
    predictor: Predictor, scene_pair: ScenePair, request: WindowRequest, policy: ValidationPolicy
) -> WindowResult:
    """Read a window, run the network, validate the imagery, and reduce the prediction to per-building statistics.

    The vote of `postprocess_prediction` is deferred until the statistics have been merged across window seams.

    Args:
        predictor: The handle to the job's model.
        scene_pair: The scenes to read.
        request: Window bounds, view index and input buildings.
        policy: Selects the validation steps. `coregister` must be false: `scene_pair` has one offset for all windows.

    Returns:
        The result within the window's write bounds.

    Raises:
        DmgbenchError: If a file cannot be read.
    """
    pre_image, post_source = load_window(scene_pair, request)
    if not isinstance(post_source, LazyPostImage):
        return build_window_result(
            scene_pair, request, pre_image, post_source, predictor.predict(pre_image, post_source), None
        )
    if policy.validate_regions and scene_pair.pre:
        select_pixels = partial(_select_pixels_or_validation, post_source, pre_image, scene_pair.pre.metres_per_pixel)
        post_source = LazyPostImage(post_source.read, select_pixels)
    prediction, post_image = predictor.predict_lazily(pre_image, post_source)
    if post_image is None:
        return build_window_result(scene_pair, request, pre_image, None, prediction, None)
    metadata = PairMetadata(
        offset=PixelOffset.from_metres(scene_pair.post.east_m, scene_pair.post.north_m),
        has_distinct_acquisitions=scene_pair.has_distinct_acquisitions,
        findings=scene_pair.findings,
    )
    preprocessed_pair = preprocess_pair(pre_image, post_image, policy, metadata)
    occlusion_masks = preprocessed_pair.pre_mask, preprocessed_pair.post_mask
    if policy.validate_regions:
        pixel_sizes_m = scene_pair.pre.metres_per_pixel if scene_pair.pre else 0, scene_pair.post.metres_per_pixel
        occlusion_masks = mask_invalid_regions(
            occlusion_masks,
            replace(preprocessed_pair.validation_input, metres_per_pixel=pixel_sizes_m),
            rasterize_request_buildings(scene_pair.grid, request)
            if request.has_input_buildings
            else prediction.buildings,
            prediction.damage,
            predictor.predict_with_reference_model,
            has_pre_image=scene_pair.pre is not None,
        )
    return build_window_result(scene_pair, request, pre_image, post_image, prediction, occlusion_masks)


def _select_pixels_or_validation(
    lazy_post: LazyPostImage, pre_image: Image, pixel_size_m: float, localization_prediction: Prediction
) -> Mask | None:
    """Return the mask from `lazy_post.select_pixels`, or None to skip reading the post image.

    If no pixel is selected but a defect in `pre_image` may explain that, a zero mask forces the read for validation.
    """
    selection_mask = lazy_post.select_pixels(localization_prediction)
    if selection_mask is None and may_explain_missing_detections(pre_image, pixel_size_m):
        return np.zeros_like(localization_prediction.buildings)
    return selection_mask
