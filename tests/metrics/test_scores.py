import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dmgbench.data.xbd.ground_truth import GroundTruth
from dmgbench.metrics.counts import compute_tile_counts
from dmgbench.metrics.scores import compare_models, score_tiles
from dmgbench.report.tables.score_cells import format_score_cells
from dmgbench.results.evaluation import ModelScores

MASK_STRATEGY = arrays(np.uint8, (6, 7), elements=st.integers(0, 4))


def make_tile_counts(true_damage, predicted_damage, true_buildings=None, predicted_buildings=None):
    true_damage, predicted_damage = (np.atleast_2d(np.uint8(mask)) for mask in (true_damage, predicted_damage))
    true_buildings, predicted_buildings = (
        np.atleast_2d(np.uint8(default_mask if mask is None else mask)).clip(0, 1)
        for mask, default_mask in ((true_buildings, true_damage), (predicted_buildings, predicted_damage))
    )
    return compute_tile_counts(
        "event_1", GroundTruth(true_buildings, true_damage, "targets"), predicted_buildings, predicted_damage
    )


def test_false_positive_reduces_only_localization_f1():
    scores = score_tiles([make_tile_counts([0, 1, 1, 2, 3, 4], [1, 1, 2, 2, 3, 4])])

    assert scores.bld_1 == pytest.approx(10 / 11)  # 5 true positives, 1 false positive
    assert (scores.dmg_0, scores.dmg_1, scores.dmg_2, scores.dmg_3) == pytest.approx((2 / 3, 2 / 3, 1, 1))
    assert scores.score == pytest.approx(0.3 * 10 / 11 + 0.7 * 0.8, abs=1e-5)
    assert scores.support == {"bld_1": 5, "dmg_0": 2, "dmg_1": 1, "dmg_2": 1, "dmg_3": 1}


def test_damage_outside_predicted_buildings_is_ignored():
    scores = score_tiles([make_tile_counts([1, 2, 3, 4], [1, 2, 3, 4], predicted_buildings=[0, 0, 0, 0])])
    assert (scores.bld_1, scores.dmg_0, scores.predicted_building_pixels) == (0, 0, 0)


def test_unclassified_building_counts_only_for_localization():
    tile_counts = make_tile_counts([1, 0, 0], [1, 0, 1], true_buildings=[1, 0, 1])
    scores = score_tiles([tile_counts])
    assert (scores.bld_1, scores.dmg_0, scores.building_f1["dmg_0"], tile_counts.unclassified_pixels) == (1, 1, 1, 1)


def test_absent_class_caps_score_and_adds_marker():
    scores = score_tiles([make_tile_counts([1, 0, 4], [1, 0, 4])])
    assert scores.score == pytest.approx(0.3, abs=1e-5)
    assert list(map(str, format_score_cells(scores))) == ["1.000", "1.000", "n/a", "n/a", "1.000", "(1.000)", "0.300*"]


def test_rare_class_is_excluded_from_supported_score():
    true_damage = [1, 0] * 12 + [4, 0] * 10 + [2]  # one building of 23 has minor damage, and it is missed
    scores = score_tiles([make_tile_counts(true_damage, [*true_damage[:-1], 1])])

    assert (scores.score, scores.supported.classes) == (pytest.approx(0.3, abs=1e-5), ["dmg_0", "dmg_3"])
    assert scores.ranking_score == pytest.approx(0.3 + 0.7 * 2 / (25 / 24 + 1), abs=1e-5)
    assert list(map(str, format_score_cells(scores)))[2:] == ["0.000†", "n/a", "1.000", "(0.980)", "0.300*"]


def test_supported_interval_ignores_classes_absent_from_resample():
    scores = score_tiles([make_tile_counts([1], [1]), make_tile_counts([4], [4])])
    assert scores.supported.interval == pytest.approx((1, 1), abs=1e-5)


def test_damaged_f1_ignores_severity_errors():
    # 2 true positives, 1 false positive, 1 false negative
    assert score_tiles([make_tile_counts([1, 1, 2, 3, 4], [1, 2, 4, 2, 1])]).damaged_f1 == 2 / 3
    assert score_tiles([make_tile_counts([1], [4])]).damaged_f1 is None


def test_buildings_match_one_to_one_at_iou_threshold():
    true_damage = [1] * 10 + [0] + [2] * 11 + [0] + [4, 0, 4]
    predicted_damage = [1] + [0] * 10 + [2] + [0] * 11 + [4, 4, 4]  # IoU 1/10, IoU 1/11, and two buildings merged

    localization_counts, no_damage_counts, minor_counts, _, destroyed_counts = make_tile_counts(
        true_damage, predicted_damage
    ).buildings

    assert (localization_counts, no_damage_counts, minor_counts, destroyed_counts) == (
        (2, 1, 2),
        (1, 0, 0),
        (0, 0, 1),
        (1, 0, 1),
    )


def test_two_tile_interval_spans_all_resample_scores():
    scores = score_tiles([make_tile_counts([1, 1], [1, 1]), make_tile_counts([1, 1], [0, 0])])
    assert scores.bld_1 == pytest.approx(2 / 3)
    assert scores.intervals["bld_1"] == (0, 1)


@given(st.lists(st.tuples(MASK_STRATEGY, MASK_STRATEGY, MASK_STRATEGY, MASK_STRATEGY), min_size=1, max_size=3))
def test_score_matches_official_formula(masks_by_tile):
    true_damage, predicted_damage, true_buildings, predicted_buildings = (
        np.concatenate(masks) for masks in zip(*masks_by_tile, strict=True)
    )

    def compute_f1(is_true, is_predicted):
        return 2 * (is_true & is_predicted).sum() / max(is_true.sum() + is_predicted.sum(), 1)

    is_classified = true_damage > 0
    class_f1 = [
        compute_f1(
            true_damage[is_classified] == damage_class,
            (predicted_damage * (predicted_buildings > 0))[is_classified] == damage_class,
        )
        for damage_class in (1, 2, 3, 4)
    ]
    expected_score = 0.3 * compute_f1(true_buildings > 0, predicted_buildings > 0) + 0.7 * 4 / sum(
        1 / (f1 + 1e-6) for f1 in class_f1
    )

    assert score_tiles([make_tile_counts(*tile_masks) for tile_masks in masks_by_tile]).score == pytest.approx(
        expected_score, abs=1e-12
    )


def make_model_scores(model_name, predictions):
    tiles = [make_tile_counts([1, 2, 3, 4, 1, 1], predicted_damage) for predicted_damage in predictions]
    scores = score_tiles(tiles)
    return ModelScores(model=model_name, tiles=len(tiles), overall=scores, events={"event": scores}, tile_counts=tiles)


def test_paired_bootstrap_detects_significant_difference():
    exact_prediction, single_error_prediction, low_accuracy_prediction = (
        [1, 2, 3, 4, 1, 1],
        [1, 2, 3, 4, 1, 0],
        [1, 0, 0, 0, 0, 0],
    )
    significant_comparison = compare_models(
        make_model_scores("a", [exact_prediction, low_accuracy_prediction] * 4),
        make_model_scores("b", [single_error_prediction, [0] * 6] * 4),
    )
    insignificant_comparison = compare_models(
        make_model_scores("a", [exact_prediction, single_error_prediction] * 4),
        make_model_scores("b", [single_error_prediction, exact_prediction] * 3 + [single_error_prediction] * 2),
    )

    assert (significant_comparison.difference > 0, significant_comparison.within_noise) == (True, False)
    assert (insignificant_comparison.difference > 0, insignificant_comparison.within_noise) == (True, True)
    assert (
        compare_models(
            make_model_scores("a", [exact_prediction] * 2), make_model_scores("b", [low_accuracy_prediction] * 2)
        ).within_noise
        is None
    )
