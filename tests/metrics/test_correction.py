import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dmgbench.metrics.correction import LabeledBuildings
from dmgbench.metrics.estimation import BinarySample, enforce_monotonic_estimates
from dmgbench.metrics.refit import Predictors, compute_macro_f1, cross_fit_probabilities
from dmgbench.results.correction import Estimate

NOT_A_BUILDING, CANNOT_TELL = 5, 6
RNG = np.random.default_rng(0)
TRUE_CLASSES = RNG.choice([1, 2, 3, 4], 600, p=[0.6, 0.2, 0.1, 0.1])
INFORMATIVE_FEATURES = np.eye(4)[TRUE_CLASSES - 1] @ RNG.normal(size=(4, 16)) + 0.5 * RNG.normal(size=(600, 16))
ALL_UNDAMAGED = np.ones(600, int)


def make_labeled_buildings(
    model_damage=ALL_UNDAMAGED,
    features=INFORMATIVE_FEATURES,
    labeled_indices=range(100),
    true_classes=TRUE_CLASSES,
    is_sample=True,
):
    label_codes = np.where(np.isin(np.arange(600), list(labeled_indices)), true_classes, 0)
    return LabeledBuildings(
        Predictors.from_features(features, 0.1 + 0.6 * np.eye(4)[model_damage - 1]),
        model_damage,
        label_codes,
        np.arange(600),
        (label_codes > 0) & is_sample,
    )


def make_sample(probabilities, is_positive, undecided_count=0):
    indices = np.arange(len(is_positive))
    is_undecided = indices >= len(is_positive) - undecided_count
    return BinarySample(
        np.asarray(probabilities, float), indices, np.asarray(is_positive, bool) & ~is_undecided, is_undecided
    )


def test_false_positive_building_reduces_precision():
    label_codes, model_damage = np.array([1, 2, 4, 4, NOT_A_BUILDING, CANNOT_TELL, 0]), np.array([2, 1, 4, 3, 4, 4, 4])
    accuracy = LabeledBuildings(None, model_damage, label_codes, np.arange(7), label_codes > 0).compute_model_accuracy()
    assert accuracy.confusion == [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 1, 1], [0, 0, 0, 1]]
    assert (accuracy.precision, accuracy.recall) == (2 / 4, 2 / 3)


def test_refit_on_features_corrects_constant_model():
    refit_summary, probabilities = make_labeled_buildings().refit_classifier()
    assert refit_summary.kept and refit_summary.on_features
    assert compute_macro_f1(TRUE_CLASSES[100:] - 1, probabilities[100:].argmax(1)) > 0.95


def test_refit_without_features_uses_probabilities():
    refit_summary, probabilities = make_labeled_buildings(
        np.where(TRUE_CLASSES == 3, 2, np.where(TRUE_CLASSES == 2, 3, TRUE_CLASSES)), INFORMATIVE_FEATURES[:, :0]
    ).refit_classifier()
    assert not refit_summary.on_features
    assert (probabilities.argmax(1) + 1 == TRUE_CLASSES).all()


def test_refit_without_improvement_is_discarded():
    refit_summary, probabilities = make_labeled_buildings(TRUE_CLASSES, RNG.normal(size=(600, 256))).refit_classifier()
    assert not refit_summary.kept and probabilities is None


def test_labeled_buildings_get_out_of_fold_predictions():
    noise_features, labels = RNG.normal(size=(100, 256)), RNG.integers(4, size=100)
    probabilities = cross_fit_probabilities(
        Predictors.from_features(noise_features, np.full((100, 4), 0.25)), np.arange(100), labels
    )
    assert np.mean(probabilities.argmax(1) == labels) < 0.4  # chance accuracy is 0.25, and in-sample accuracy is 1


def test_non_random_labels_affect_refit_but_not_estimates():
    non_random_buildings = make_labeled_buildings(labeled_indices=range(200, 300))
    assert non_random_buildings.refit_classifier()[0].kept and non_random_buildings.estimate_counts() is None
    destroyed_indices = np.flatnonzero(TRUE_CLASSES == 4)
    assert (
        make_labeled_buildings(
            labeled_indices=[*range(100), *destroyed_indices[destroyed_indices > 100]]
        ).estimate_counts()
        == make_labeled_buildings().estimate_counts()
    )


def test_labels_of_only_model_errors_disable_refit():
    model_damage = np.where(np.arange(600) % 20 == 19, 5 - TRUE_CLASSES, TRUE_CLASSES)
    assert make_labeled_buildings(model_damage, labeled_indices=range(19, 600, 20)).refit_classifier() == (None, None)


def test_labels_from_other_sources_never_form_the_sample():
    assert make_labeled_buildings(is_sample=False).estimate_counts() is None


@pytest.mark.parametrize("undamaged_count", [0, 5])
def test_damage_inventory_does_not_train_refit(undamaged_count):
    inventory_indices = [*np.flatnonzero(TRUE_CLASSES > 1), *np.flatnonzero(TRUE_CLASSES == 1)[:undamaged_count]]
    model_damage = np.where(np.arange(600) % 2, TRUE_CLASSES, 1)
    assert make_labeled_buildings(
        model_damage, labeled_indices=inventory_indices, is_sample=False
    ).refit_classifier() == (
        None,
        None,
    )
    sample_refit, inventory_refit = (
        make_labeled_buildings(model_damage, labeled_indices=indices, is_sample=np.arange(600) < 100).refit_classifier()
        for indices in (range(100), [*range(100), *inventory_indices])
    )
    assert np.array_equal(sample_refit[1], inventory_refit[1]) and sample_refit[0].kept


def test_sample_without_undamaged_building_does_not_train_refit():
    assert make_labeled_buildings(true_classes=TRUE_CLASSES.clip(2)).refit_classifier() == (None, None)


def test_insignificant_gain_is_discarded(monkeypatch):
    model_damage, refit_damage = (
        np.where(np.isin(np.arange(600), error_indices), TRUE_CLASSES % 4 + 1, TRUE_CLASSES)
        for error_indices in (range(12), range(12, 20))
    )
    monkeypatch.setattr("dmgbench.metrics.correction.cross_fit_probabilities", lambda *_: np.eye(4)[refit_damage - 1])
    refit_summary, probabilities = make_labeled_buildings(model_damage).refit_classifier()
    assert refit_summary.refit_f1 > refit_summary.model_f1 and not refit_summary.kept and probabilities is None


def test_unlabeled_district_has_full_range_interval():
    estimates = make_labeled_buildings().estimate_counts(np.arange(400, 600))
    assert make_labeled_buildings().estimate_counts(np.arange(0)) is None
    assert (estimates.sampled, estimates.damaged.interval) == (0, (0, 200))
    assert estimates.damaged.count == pytest.approx(np.sum(TRUE_CLASSES[400:] > 1), abs=8)


def test_subset_estimate_does_not_exceed_superset_estimate():
    superset_estimate, subset_estimate = enforce_monotonic_estimates(
        [Estimate(count=217, interval=(186, 232)), Estimate(count=218, interval=(187, 233))]
    )
    assert superset_estimate == subset_estimate == Estimate(count=217, interval=(186, 233))


def test_uninformative_model_gives_wilson_interval():
    estimate = make_sample(np.zeros(1_000_000), np.arange(100) < 30).estimate_count()
    assert estimate.count == 300_000
    assert estimate.interval == pytest.approx((218_949, 395_849), abs=30)


def test_undecided_labels_widen_interval_to_both_outcomes():
    lower_limit, upper_limit = (
        make_sample(np.zeros(10_000), np.arange(100) < 30, undecided_count=10).estimate_count().interval
    )
    assert lower_limit == make_sample(np.zeros(10_000), np.arange(100) < 30).estimate_count().interval[0]
    assert upper_limit == make_sample(np.zeros(10_000), np.arange(100) < 40).estimate_count().interval[1]


def test_halving_interval_needs_fourfold_labels_in_large_population():
    is_positive = np.arange(100) < 50
    assert make_sample(np.zeros(1_000_000), is_positive).count_labels_to_halve_interval() == pytest.approx(300, abs=15)
    # In a population of 200, 160 labels give a quarter of the variance of 100: 1/160 - 1/200 = (1/100 - 1/200) / 4.
    assert make_sample(np.zeros(200), is_positive).count_labels_to_halve_interval() == pytest.approx(60, abs=2)
    assert make_sample(np.zeros(10_000), is_positive, undecided_count=30).count_labels_to_halve_interval() is None


@settings(deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.booleans(), st.floats(0, 1)), min_size=1, max_size=60), st.integers(0, 60))
def test_interval_is_consistent_with_labels(label_probability_pairs, sample_size):
    true_labels, probabilities = map(np.array, zip(*label_probability_pairs, strict=True))
    is_positive = true_labels[:sample_size]
    estimate = make_sample(probabilities, is_positive).estimate_count()
    assert (
        is_positive.sum()
        <= estimate.interval[0]
        <= estimate.count
        <= estimate.interval[1]
        <= len(true_labels) - (~is_positive).sum()
    )


@pytest.mark.parametrize(
    ("positive_fraction", "miss_rate"), [(0.002, 1), (0.03, 0.3), (0.3, 0.05), (0.5, 0.5), (0.98, 0.02)]
)
def test_intervals_have_nominal_coverage_and_model_does_not_widen_them(positive_fraction, miss_rate):
    rng = np.random.default_rng(1)
    true_labels = np.arange(1000) < positive_fraction * 1000
    probabilities, is_undecided = true_labels * (rng.random(1000) > miss_rate), np.zeros(100, bool)
    sample_index_arrays = [rng.choice(1000, 100, replace=False) for _ in range(500)]
    model_intervals, baseline_intervals = (
        np.array(
            [
                BinarySample(control_variate, indices, true_labels[indices], is_undecided).estimate_count().interval
                for indices in sample_index_arrays
            ]
        )
        for control_variate in (probabilities, 0 * probabilities)
    )
    assert np.mean((model_intervals[:, 0] <= true_labels.sum()) & (true_labels.sum() <= model_intervals[:, 1])) >= 0.93
    assert np.diff(model_intervals).mean() <= np.diff(baseline_intervals).mean()
