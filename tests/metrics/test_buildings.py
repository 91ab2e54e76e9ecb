import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dmgbench.core.prediction import Prediction
from dmgbench.data.xbd.ground_truth import GroundTruth
from dmgbench.metrics.buildings import (
    count_buildings,
    evaluate_mask_buildings,
    evaluate_predicted_buildings,
    measure_calibration,
)
from dmgbench.metrics.counts import MaskOverlay


def make_building_row(building_values):
    """Return a mask with a row of 4 x 4 px buildings, one for each non-zero entry of `building_values`."""
    return np.kron(np.insert(building_values, range(len(building_values)), 0), np.ones((4, 4))).astype(np.uint8)


def make_overlay(true_mask, predicted_mask, polygon_classes=None):
    return MaskOverlay(
        GroundTruth(true_mask.clip(0, 1), true_mask, "targets", polygon_classes),
        predicted_mask.clip(0, 1),
        predicted_mask,
    )


def test_false_positive_is_counted_and_small_component_is_ignored():
    predicted_mask = make_building_row([1, 4, 4, 0])
    predicted_mask[0, 0] = 2
    building_counts = count_buildings(
        [evaluate_mask_buildings(make_overlay(make_building_row([1, 3, 0, 2]), predicted_mask))]
    )
    assert (building_counts.true, building_counts.predicted, building_counts.false) == (
        [0, 1, 1, 1, 0],
        [0, 1, 0, 0, 2],
        [0, 0, 0, 0, 1],
    )


def test_touching_true_buildings_are_counted_by_polygon():
    assert count_buildings(
        [evaluate_mask_buildings(make_overlay(make_building_row([1]), make_building_row([1]), [1, 1, 4]))]
    ).true == [0, 2, 0, 0, 1]


@given(arrays(np.uint8, (2, 5, 6), elements=st.integers(0, 4)))
def test_saved_masks_and_prediction_give_equal_counts(masks):
    true_mask, predicted_mask = masks.repeat(3, 1).repeat(3, 2)
    mask_overlay = make_overlay(true_mask, predicted_mask)
    evaluation = evaluate_predicted_buildings(mask_overlay, Prediction(predicted_mask.clip(0, 1), predicted_mask))
    assert count_buildings([evaluation]) == count_buildings([evaluate_mask_buildings(mask_overlay)])
    assert measure_calibration([evaluation]) is None


def test_calibration_weights_bins_by_building_count():
    predicted_mask = make_building_row([1] * 5)
    confidence = make_building_row([95, 95, 95, 55, 95]) / 100
    probabilities = np.stack([confidence, 1 - confidence, 0 * confidence, 0 * confidence]).astype(np.float32)
    # The last building is a false positive, which has no true class.
    mask_overlay = make_overlay(make_building_row([1, 1, 4, 1, 0]), predicted_mask)

    calibration = measure_calibration(
        [evaluate_predicted_buildings(mask_overlay, Prediction(predicted_mask, predicted_mask, probabilities))]
    )

    assert [(confidence_bin.buildings, confidence_bin.accuracy) for confidence_bin in calibration.bins] == [
        (1, 1),
        (3, 2 / 3),
    ]
    assert (calibration.buildings, calibration.ece) == (4, pytest.approx(1 / 4 * 0.45 + 3 / 4 * (0.95 - 2 / 3)))
