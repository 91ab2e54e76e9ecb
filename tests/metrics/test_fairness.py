import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dmgbench.core.errors import DmgbenchError
from dmgbench.metrics.fairness import compute_damage_fairness, compute_fairness, compute_fairness_metrics
from dmgbench.results.evaluation import TileCounts


@pytest.mark.parametrize(
    ("ious", "expected_metrics"),
    [  # The class IoUs are those of U-Net and HRNet in the LoveDA paper.
        ([43.06, 52.74, 52.78, 73.08, 10.33, 43.05, 59.87], [47.84, 18.059, 10.33, 26.69, 66.475]),
        ([44.61, 55.34, 57.42, 73.96, 11.07, 45.25, 60.88], [49.79, 18.295, 11.07, 27.84, 67.42]),
    ],
)
def test_published_class_ious_give_expected_metrics(ious, expected_metrics):
    assert compute_fairness_metrics(np.array(ious)) == pytest.approx(expected_metrics, abs=5e-3)


def test_counts_are_pooled_and_gap_is_relative_to_larger_value():
    rural_counts = np.array([[[1, 0, 3], [2, 3, 0]], [[3, 0, 1], [0, 1, 2]]])  # pooled IoUs 4/8 and 2/8
    urban_counts = np.array([[[3, 1, 0], [3, 0, 1]]])  # Both class IoUs are 3/4.

    fairness_block = compute_fairness({"rural": rural_counts, "urban": urban_counts}, ["a", "b"])

    assert fairness_block.groups["rural"].class_iou == {"a": 0.5, "b": 0.25}
    assert fairness_block.union.class_iou == pytest.approx({"a": 7 / 12, "b": 5 / 12})
    assert (fairness_block.gap.mean_iou, fairness_block.gap.class_std, fairness_block.gap.worst) == (
        -0.375,
        0.125,
        -0.5,
    )
    assert fairness_block.gap.percent["mean_iou"] == -50
    assert fairness_block.gap.percent["class_std"] == 100
    assert fairness_block.worst_served == "rural"
    # Three tiles are too few for a significance test.
    assert fairness_block.gap.within_noise is None and not fairness_block.gap.intervals


def test_absent_class_and_unlabeled_group_are_excluded():
    fairness_block = compute_fairness(
        {"a": np.array([[[1, 0, 1], [0, 1, 0]]]), "b": np.array([[[0, 2, 0], [0, 0, 0]]])}, "xy"
    )

    assert fairness_block.groups["a"].class_iou == {"x": 0.5, "y": None}
    assert fairness_block.groups["a"].worst == 0.5
    assert fairness_block.unlabelled_groups == ["b"]
    assert fairness_block.gap is None


def test_groups_are_resampled_independently():
    tile_counts = np.array([[[correct_count, 0, 10 - correct_count]] for correct_count in range(1, 11)])

    fairness_block = compute_fairness({"a": tile_counts, "b": tile_counts}, ["x"])

    # Each mean has a standard error of sqrt(0.0825 / 10) and their difference one of 0.128,
    # so the 95% confidence interval is (-0.25, 0.25).
    assert fairness_block.gap.intervals["mean_iou"] == pytest.approx((-0.25, 0.25), abs=0.03)
    assert fairness_block.gap.percent["mean_iou"] is None
    assert fairness_block.worst_served is None


def make_tile_counts(event, true_positives, false_negatives):
    confusion = [[false_negatives, true_positives, 0, 0, 0], *[[0] * 5] * 3]
    return TileCounts(
        name=f"{event}_1",
        event=event,
        pixels=200,
        building_pixels=(true_positives, 0, false_negatives),
        confusion=confusion,
        buildings=[],
        unclassified_pixels=0,
        label_source="json",
    )


TILES = [
    make_tile_counts("socal-fire", 3, 6),
    make_tile_counts("woolsey-fire", 5, 5),
    make_tile_counts("palu-tsunami", 30, 10),
]


@pytest.mark.parametrize(
    ("group_by", "expected_mean_ious", "expected_gap_groups"),
    [
        ("event", {"palu-tsunami": 3 / 4, "socal-fire": 1 / 3, "woolsey-fire": 1 / 2}, ("socal-fire", "palu-tsunami")),
        ("hazard", {"fire": 8 / 19, "tsunami": 3 / 4}, ("fire", "tsunami")),
        # A tile is dense if at least 10 of its 200 pixels are building pixels.
        ("density", {"sparse": 1 / 3, "dense": 35 / 50}, ("sparse", "dense")),
    ],
)
def test_damage_tiles_are_grouped_by_key(group_by, expected_mean_ious, expected_gap_groups):
    fairness_block = compute_damage_fairness(TILES, group_by)

    assert {name: group.mean_iou for name, group in fairness_block.groups.items()} == pytest.approx(expected_mean_ious)
    assert (fairness_block.gap.first, fairness_block.gap.second) == expected_gap_groups
    assert fairness_block.worst_served == expected_gap_groups[0]


def test_unknown_grouping_error_lists_choices():
    with pytest.raises(DmgbenchError, match="event, hazard, density"):
        compute_damage_fairness(TILES, "country")


@settings(max_examples=15, derandomize=True, deadline=None)
@given(*[arrays(np.int64, (5, 7, 3), elements=st.integers(0, 9))] * 2)
def test_metrics_are_ordered_and_gap_is_antisymmetric(first_counts, second_counts):
    fairness_block, swapped_block = (
        compute_fairness(dict(group_counts), "abcdefg")
        for group_counts in ([("a", first_counts), ("b", second_counts)], [("b", second_counts), ("a", first_counts)])
    )

    for group in fairness_block.groups.values():
        ordered_metrics = [0, group.worst, group.bottom_30, group.mean_iou, group.top_30, 1]
        assert (np.diff(ordered_metrics) > -1e-12).all()
    if fairness_block.gap:
        assert fairness_block.gap.mean_iou == -swapped_block.gap.mean_iou
        assert abs(fairness_block.gap.percent["mean_iou"] or 0) <= 100 + 1e-9
