import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmgbench.metrics.regression import compute_slowdown, compute_t_quantile
from dmgbench.metrics.timing import add_timing_statistics
from dmgbench.results.speed import Timing

SAMPLE_SECONDS_STRATEGY = st.lists(st.floats(1e-6, 1e4), min_size=2, max_size=30)


def make_timing(sample_seconds):
    return add_timing_statistics(Timing(model="model", mode="network", seconds=sample_seconds, pixels_per_sample=1000))


@pytest.mark.parametrize(
    ("confidence", "degrees_of_freedom", "expected_quantile"),
    [(0.95, 1, 12.706), (0.95, 4, 2.776), (0.99, 10, 3.169), (0.95, 10_000, 1.960)],
)
def test_t_quantile_matches_published_tables(confidence, degrees_of_freedom, expected_quantile):
    assert compute_t_quantile(confidence, degrees_of_freedom) == pytest.approx(expected_quantile, abs=1e-3)


@given(SAMPLE_SECONDS_STRATEGY, SAMPLE_SECONDS_STRATEGY)
def test_swapping_timings_inverts_slowdown_and_interval(first_seconds, second_seconds):
    first_timing, second_timing = make_timing(first_seconds), make_timing(second_seconds)

    slowdown, (lower_limit, upper_limit) = compute_slowdown(first_timing, second_timing, 0.95)
    inverse_slowdown, (inverse_lower_limit, _) = compute_slowdown(second_timing, first_timing, 0.95)

    assert lower_limit <= slowdown <= upper_limit
    assert (1 + inverse_slowdown, 1 + inverse_lower_limit) == pytest.approx(
        (1 / (1 + slowdown), 1 / (1 + upper_limit)), rel=1e-4
    )


def test_one_outlier_does_not_hide_slowdown():
    base_seconds = [0.99, 1, 1, 1, 1.01, 1.01, 5]

    slowdown, (lower_limit, _) = compute_slowdown(
        make_timing(base_seconds), make_timing([1.2 * seconds for seconds in base_seconds]), 0.95
    )

    assert (slowdown, lower_limit > 0.15) == (pytest.approx(0.2), True)
