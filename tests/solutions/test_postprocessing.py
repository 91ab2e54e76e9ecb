"""Thresholds and post-processing of the xView2 winners."""

import cv2
import numpy as np
import pytest
import torch
from dmgbench.solutions.instances import label_connected_components
from dmgbench.solutions.second.smoothing import compute_watershed, smooth_damage_classes
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays


@pytest.fixture
def postprocessor(stub_model_factory):
    return lambda name, scores: stub_model_factory(name, None).decide(scores)[0]


def build_score_row(*pixel_scores):
    """Stack per-pixel score vectors into a `(1, channels, 1, pixel_count)` tensor."""
    return torch.tensor(pixel_scores, dtype=torch.float32).T[None, :, None]


def build_one_hot_row(damage_classes):
    return build_score_row(*(np.eye(4)[damage_class - 1].tolist() for damage_class in damage_classes))


def parse_mask(*lines):
    return np.array([[int(cell.replace(".", "0")) for cell in line] for line in lines], np.uint8)


@pytest.mark.parametrize(("damage_class", "threshold"), [(1, 0.38), (2, 0.13), (3, 0.13), (4, 0.14)])
def test_first_place_building_threshold_depends_on_damage_class(postprocessor, damage_class, threshold):
    prediction = postprocessor(
        "xview2-1", (torch.tensor([[[threshold - 0.001, threshold + 0.001]]]), build_one_hot_row([damage_class] * 2))
    )
    assert (prediction.buildings.tolist(), prediction.damage.tolist()) == ([[0, 1]], [[0, damage_class]])


def test_first_place_dilates_minor_damage_two_pixels_over_undamaged_and_major(postprocessor):
    building_scores = torch.tensor([[[1.0, 1, 1, 1, 1, 0, 1, 1, 0, 1]]])
    prediction = postprocessor("xview2-1", (building_scores, build_one_hot_row([1, 1, 3, 2, 4, 1, 3, 1, 2, 1])))
    assert prediction.damage.tolist() == [
        [1, 2, 2, 2, 4, 0, 3, 1, 0, 1]
    ]  # minor damage outside a building is not dilated


@pytest.mark.parametrize(
    ("building_score", "damage_scores", "expected_class"),
    [
        (63, [1, 0, 0, 0], 0),  # 63 / 255 < 0.25
        (64, [1, 0, 0, 0], 1),  # 64 / 255 > 0.25
        (0, [113, 0, 0, 0], 0),  # 113 < 0.8 * 142
        (0, [114, 0, 0, 0], 1),  # 114 > 0.8 * 141
        (0, [0, 0, 0, 72], 0),  # 2 * 72 < 0.8 * 183
        (0, [0, 0, 0, 73], 4),  # 2 * 73 > 0.8 * 182
        (0, [70, 60, 0, 0], 1),  # 2 * 60 > 0.8 * 125 detects it, but the class comes from the unweighted scores
    ],
)
def test_second_place_applies_building_and_damage_thresholds(
    postprocessor, building_score, damage_scores, expected_class
):
    prediction = postprocessor("xview2-2", (torch.tensor([[[float(building_score)]]]), build_score_row(damage_scores)))
    assert (prediction.buildings.item(), prediction.damage.item()) == (expected_class > 0, expected_class)


@pytest.mark.parametrize(
    ("marker_score", "outlier_score", "expected_class"), [(205, 152, 1), (204, 152, 4), (205, 153, 4)]
)
def test_second_place_smoothing_requires_marker_above_204_and_confidence_below_153(
    postprocessor, marker_score, outlier_score, expected_class
):
    undamaged_scores, background_scores = [200, 0, 0, 0], [0, 0, 0, 0]
    damage_scores = build_score_row(
        undamaged_scores, undamaged_scores, [0, 0, 0, outlier_score], background_scores, undamaged_scores
    )
    prediction = postprocessor("xview2-2", (torch.tensor([[[marker_score, 100.0, 100, 0, 255]]]), damage_scores))
    assert prediction.damage.tolist() == [[1, 1, expected_class, 0, 1]]


@pytest.mark.parametrize(
    ("input_rows", "expected_rows"),
    [
        (["1114.1114"], ["1111.1114"]),  # the last building is skipped
        (["11144.1"], ["11144.1"]),  # 60 % is not more than 60 %
        (["114.1", "1.1..", "111.."], ["114.1", "1.1..", "111.."]),  # a building with a hole is skipped
        (["114..", "1.1..", "11..1"], ["111..", "1.1..", "11..1"]),  # diagonally connected to the exterior, so no hole
        (["....114", "114...."], ["....111", "114...."]),  # the last building in row-major order is skipped
        (["..."], ["..."]),
    ],
)
def test_second_place_smoothing_assigns_majority_class(input_rows, expected_rows):
    damage_mask = parse_mask(*input_rows)
    assert (
        smooth_damage_classes(damage_mask, damage_mask > 0, 1.0 * (damage_mask > 0), damage_mask > 0).tolist()
        == parse_mask(*expected_rows).tolist()
    )


def test_watershed_assigns_nearest_marker_with_4_connectivity():
    mask = parse_mask("111111.", "......1") > 0
    labels = compute_watershed(parse_mask("1....2.", ".......").astype(np.int32), mask, barrier_mask=~mask)
    assert labels.tolist() == parse_mask("111222.", ".......").tolist()


def test_watershed_crosses_barriers_last():
    labels = compute_watershed(
        parse_mask("..1......2").astype(np.int32),
        parse_mask("1111111111") > 0,
        barrier_mask=parse_mask(".1.1......") > 0,
    )
    assert labels.tolist() == parse_mask("1111222222").tolist()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(arrays(np.uint8, (7, 9), elements=st.integers(0, 3), fill=st.nothing()))
def test_watershed_preserves_markers_and_fills_only_their_components(elevations):
    markers, mask = label_connected_components(elevations == 2), elevations > 0
    labels = compute_watershed(markers, mask, barrier_mask=elevations == 3)
    _, component_labels = cv2.connectedComponents(mask.astype(np.uint8), connectivity=4)

    assert np.array_equal(labels[markers > 0], markers[markers > 0])
    assert np.array_equal(labels > 0, np.isin(component_labels, component_labels[markers > 0]))


def test_third_place_compares_background_with_sum_of_damage_scores(postprocessor):
    prediction = postprocessor(
        "xview2-3", build_score_row([0.5, 0.125, 0.125, 0.125, 0.125], [0.5, 0.1, 0.1, 0.3, 0.1])
    )

    assert (prediction.buildings.tolist(), prediction.damage.tolist()) == ([[0, 1]], [[0, 3]])
    # One cell averages the class probabilities of both pixels: (1/4, 1/4, 1/4, 1/4) and (1/6, 1/6, 1/2, 1/6).
    assert prediction.probabilities[:, 0, 0] == pytest.approx([5 / 24, 5 / 24, 3 / 8, 5 / 24])


def test_fourth_place_votes_in_8_connected_buildings(postprocessor):
    building_mask = parse_mask("11..11.11.111", "..1..........")
    class_mask = parse_mask("44.232.00.003", "..1..........")
    scores = np.concatenate([0.5 + 0.01 * building_mask[None], np.eye(5)[class_mask].transpose(2, 0, 1)])

    prediction = postprocessor("xview2-4", torch.tensor(scores)[None])

    # Diagonal neighbors connect, ties select the lower class, the default is 1, and background is not counted.
    assert prediction.damage.tolist() == parse_mask("44..22.11.333", "..4..........").tolist()
    assert prediction.buildings.tolist() == building_mask.tolist()  # exactly 0.5 is background


def test_fifth_place_upsamples_logits_before_argmax(postprocessor):
    prediction = postprocessor(
        "xview2-5", (build_score_row([0, -1], [0, 3]), build_score_row([0, 3, 0, 0], [0, 0, 0, 1]))
    )

    # The interpolation weights of the right cell are 0, 0, 1/8, 3/8, 5/8, 7/8, 1 and 1.
    # A pixel is a building if its weight exceeds 1/4, and has class 4 if its weight exceeds 3/4.
    assert prediction.damage.tolist() == [[0, 0, 0, 2, 2, 4, 4, 4]] * 4
    assert prediction.buildings.tolist() == [[0, 0, 0, 1, 1, 1, 1, 1]] * 4
