"""Unit tests of per-area validation on in-memory arrays."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.core.prediction import Prediction
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.validation.findings import ValidationInput
from dmgbench.validation.occlusion import analyze_pair_occlusion
from dmgbench.validation.regions import mask_invalid_regions, may_explain_missing_detections

TILES = [generate_pair(seed, 512) for seed in range(2)]
PRE_IMAGE, POST_IMAGE = np.hstack([tile.pre for tile in TILES]), np.hstack([tile.post for tile in TILES])


def predict_no_buildings(crops):
    return [Prediction(*np.zeros((2, *pre_image.shape[:2]), np.uint8)) for pre_image, _ in crops]


def compute_masks(pre_image, post_image):
    validation_input = ValidationInput(("a", "b"), [analyze_pair_occlusion(pre_image, post_image)], True, (0.5, 0.5))
    zero_mask = np.zeros(pre_image.shape[:2], np.uint8)
    return mask_invalid_regions(
        (zero_mask, zero_mask), validation_input, zero_mask + 1, zero_mask, predict_no_buildings
    )


def replace_west_half(image, west_half):
    return np.hstack([west_half, image[:, 512:]]).clip(0, 255).astype(np.uint8)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(1, 512), st.integers(1, 1024))
def test_clean_pair_of_any_size_is_not_masked(height, width):
    assert not np.any(compute_masks(PRE_IMAGE[:height, :width], POST_IMAGE[:height, :width]))


def test_false_color_region_is_masked_in_its_image():
    pre_mask, post_mask = compute_masks(
        replace_west_half(PRE_IMAGE, TILES[0].pre[..., [1, 0, 0]] * [1.6, 0.6, 0.9]), POST_IMAGE
    )

    assert (pre_mask[:, :512] == OcclusionReason.FALSE_COLOUR).all()
    assert not pre_mask[:, 640:].any() and not post_mask.any()


@pytest.mark.parametrize(("color", "expected_reason"), [((150, 120, 90), 0), ((70, 120, 60), OcclusionReason.NO_MATCH)])
def test_bare_ground_is_assessed_but_unrelated_vegetation_is_not(color, expected_reason):
    texture = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 50, (512, 512)), (0, 0), 0.8)

    _, post_mask = compute_masks(PRE_IMAGE, replace_west_half(POST_IMAGE, texture[..., None] + color))

    assert (post_mask[:, :512] == expected_reason).all()


def test_blurred_region_may_explain_missing_detections():
    assert not may_explain_missing_detections(PRE_IMAGE, 0.5)
    assert may_explain_missing_detections(replace_west_half(PRE_IMAGE, cv2.GaussianBlur(TILES[0].pre, (0, 0), 4)), 0.5)
