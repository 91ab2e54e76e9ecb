import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmgbench.metrics.sampling import compute_sample_order, compute_sample_size


@given(st.sets(st.integers(1, 300)), st.integers(1, 300))
def test_adding_building_preserves_relative_order(building_ids, extra_id):
    base_ids, extended_ids = (
        np.array(sorted(id_set), int) for id_set in (building_ids - {extra_id}, building_ids | {extra_id})
    )
    assert [
        building_id for building_id in extended_ids[compute_sample_order(extended_ids, 7)] if building_id != extra_id
    ] == base_ids[compute_sample_order(base_ids, 7)].tolist()


def test_first_rows_are_uniformly_distributed():
    first_indices = compute_sample_order(np.arange(1, 10_001), 2019)[:1000]
    # The tolerance of 30 is three standard deviations of a bin count.
    assert np.bincount(first_indices // 1000).tolist() == pytest.approx([100] * 10, abs=30)


@pytest.mark.parametrize(
    ("labeled_indices", "expected_size"),
    [
        (range(100), 100),
        (set(range(100)) - {0, 40, 41}, 100),
        ([*range(100), 104, 500], 100),
        (range(0, 1000, 2), 0),
        (range(9), 0),
        (range(100, 200), 0),
    ],
)
def test_sample_is_labeled_prefix_of_order(labeled_indices, expected_size):
    assert compute_sample_size(np.isin(np.arange(1000), list(labeled_indices))) == expected_size
