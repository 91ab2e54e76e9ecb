from math import log

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dmgbench.training.pseudo_labels import EXCLUDED, UNCERTAIN, Cbst, Iast, compute_cross_entropy


def build_tile(*pixel_probabilities):
    """Build a tile with one head and one row from each pixel's class probabilities."""
    return [np.array(pixel_probabilities, np.float32).T[:, None]]


def compute_labels(method, *tiles):
    return [head_masks[0][0].tolist() for head_masks in method.iter_labels(lambda: tiles)]


CBST_TILES = (
    build_tile((0.95, 0.05, 0), (0.9, 0.1, 0), (0.3, 0.4, 0.3), (0.1, 0.2, 0.7), (0, 0, 0)),
    build_tile((0.8, 0.2, 0), (0.55, 0.45, 0), (0.35, 0.38, 0.27), (0.6, 0.3, 0.1)),
)


def test_cbst_thresholds_select_fraction_of_each_class_over_all_tiles():
    # Class 1 has confidences (0.95, 0.9, 0.8, 0.6, 0.55), of which floor(5 / 2) = 2 are selected.
    # Class 2 has (0.4, 0.38), of which 1 is selected. Class 3 has one pixel, so none is selected.
    assert Cbst(0.5).compute_thresholds(CBST_TILES)[0] == pytest.approx([0.9, 0.4, 1], abs=2e-5)


def test_cbst_labels_by_probability_over_threshold():
    # Pixel (0.55, 0.45) is class 2, because 0.45 / 0.4 > 0.55 / 0.9.
    # Pixel (0.8, 0.2) is uncertain, because 0.8 / 0.9 < 1.
    assert compute_labels(Cbst(0.5), *CBST_TILES) == [
        [1, 1, 2, UNCERTAIN, EXCLUDED],
        [UNCERTAIN, 2, UNCERTAIN, UNCERTAIN],
    ]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.floats(0.1, 1))
def test_cbst_thresholds_match_sorted_confidences(seed, labeled_fraction):
    pixel_probabilities = np.random.default_rng(seed).dirichlet([1, 1, 1], 200)
    sorted_confidences = [
        np.sort(pixel_probabilities[pixel_probabilities.argmax(1) == index, index])[::-1] for index in range(3)
    ]

    [thresholds] = Cbst(labeled_fraction).compute_thresholds(
        [build_tile(*pixel_probabilities[:80]), build_tile(*pixel_probabilities[80:])]
    )

    assert thresholds == pytest.approx(
        [confidences[int(labeled_fraction * len(confidences)) - 1] for confidences in sorted_confidences], abs=2e-5
    )


def test_iast_moves_threshold_ten_percent_toward_quantile():
    [first_tile], [second_tile] = build_tile((0.6, 0.4)), build_tile((0.99, 0.01))

    thresholds = Iast().update_thresholds(np.array([0.9, 0.9]), [first_tile, second_tile])

    # The quantile level is 1 - 0.2 * 0.9 ** 8 = 0.913907; that quantile of (0.6, 0.9, 0.99) is 0.974503.
    # No pixel has class 2, so its threshold stays 0.9.
    assert thresholds == pytest.approx([0.9 * 0.9 + 0.1 * 0.974503, 0.9], abs=1e-6)


def test_iast_thresholds_stay_below_one():
    assert Iast().update_thresholds(np.array([1.0, 0.5]), build_tile((1, 0))).tolist() == [0.999, 0.5]


def test_iast_thresholds_persist_across_batches():
    confident_tile, uncertain_tile = build_tile((0.99, 0.01), (0.99, 0.01)), build_tile((0.905, 0.095), (0.095, 0.905))

    # The confident tiles raise the class 1 threshold to 0.9 * 0.9 + 0.1 * 0.99 = 0.909, and the uncertain tile
    # lowers it to 0.9089. The class 2 threshold stays near 0.9.
    assert compute_labels(Iast(), confident_tile, confident_tile, uncertain_tile) == [[1, 1], [1, 1], [UNCERTAIN, 2]]
    assert compute_labels(Iast(), uncertain_tile) == [[1, 2]]


LOGITS = torch.tensor([[0.8, 0.2], [0.75, 0.25], [0.1, 0.9]]).log().T[None, :, None]


def test_iast_loss_adds_entropy_on_uncertain_and_smoothing_on_labeled_pixels():
    pseudo_labels = torch.tensor([[[1, UNCERTAIN, EXCLUDED]]], dtype=torch.uint8)
    entropy = -0.75 * log(0.75) - 0.25 * log(0.25)
    uniform_cross_entropy = -(log(0.8) + log(0.2)) / 2

    assert Cbst(0.5).compute_loss(LOGITS, pseudo_labels) == pytest.approx(-0.5 * log(0.8))
    assert Iast().compute_loss(LOGITS, pseudo_labels) == pytest.approx(
        -0.5 * log(0.8) + (3 * entropy + 0.1 * uniform_cross_entropy) / 2
    )


def test_fully_excluded_batch_has_zero_loss():
    pseudo_labels = torch.full((1, 1, 3), EXCLUDED, dtype=torch.uint8)

    assert Iast().compute_loss(LOGITS, pseudo_labels) == compute_cross_entropy(LOGITS, pseudo_labels) == 0
