import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dmgbench.core.errors import DmgbenchError
from dmgbench.models.external.description import Description
from dmgbench.models.external.outputs import OutputReader


def decode_outputs(outputs, shape=(1, 2), roles=("buildings", "damage"), scores="logits", **description_options):
    description = Description(
        inputs="two-images", colours="rgb", divide_by=1, outputs=roles, scores=scores, **description_options
    )
    return OutputReader(description, "net").read([np.asarray(output) for output in outputs], shape)


def build_row_output(*pixels):
    """Build an output of shape (1, channels, 1, width) from the channel values of each pixel."""
    return np.array(pixels, np.float32).T[None, :, None]


def test_single_building_channel_threshold_depends_on_score_type():
    outputs = [build_row_output([0.3], [0.7]), build_row_output([0.1, 0.6, 0.2, 0.1], [0.1, 0.1, 0.1, 0.7])]

    assert decode_outputs(outputs).damage.tolist() == [[2, 4]]
    assert decode_outputs(outputs, scores="probabilities").damage.tolist() == [[0, 4]]


def test_background_channel_is_used_only_without_building_output():
    damage_logits = build_row_output([9, 0, 0, np.log(3), 0], [0, 1, 0, 0, 0])

    prediction_with_buildings = decode_outputs([build_row_output([0, 1], [1, 0]), damage_logits])

    assert prediction_with_buildings.damage.tolist() == [[3, 0]]
    assert prediction_with_buildings.probabilities[:, 0, 0] == pytest.approx([1 / 6, 1 / 6, 3 / 6, 1 / 6])
    assert decode_outputs([damage_logits], roles=("damage",)).damage.tolist() == [[0, 1]]


def test_class_outputs_are_passed_through():
    prediction = decode_outputs([[0.5], np.array([[[0, 3]]])], roles=("ignore", "damage"), scores="classes")

    assert (prediction.buildings.tolist(), prediction.damage.tolist(), prediction.probabilities) == (
        [[0, 1]],
        [[0, 3]],
        None,
    )


def test_low_resolution_scores_use_configured_upsampling():
    outputs = [build_row_output([1], [-7]), build_row_output([1, 0, 0, 0], [0, 1, 0, 0])]

    # Bilinear gives 1, 0.75 * 1 + 0.25 * -7 = -1, -5, -7.
    assert decode_outputs(outputs, (2, 4), upsample="bilinear").damage.tolist() == [[1, 0, 0, 0]] * 2
    assert decode_outputs(outputs, (2, 4), upsample="nearest").damage.tolist() == [[1, 1, 0, 0]] * 2


@pytest.mark.parametrize(
    ("outputs", "options", "message"),
    [
        ([np.zeros((1, 5, 1, 2))], {}, "returns 1 outputs, but `outputs` lists 2"),
        ([np.zeros((1, 4, 1, 2)), np.zeros((1, 1, 1, 2))], {}, r"buildings of shape \(1, 4, 1, 2\), not \(1, 1 or 2,"),
        ([np.zeros((1, 4, 1, 2))], {"roles": ("damage",)}, r"not \(1, 5, height, width\)"),
        ([np.zeros((1, 1, 1, 2)), np.zeros((1, 4, 1, 1))], {}, "`upsample` is not set"),
        ([np.full((1, 5, 1, 2), -3)], {"roles": ("damage",), "scores": "probabilities"}, "not probabilities"),
        ([np.full((1, 5, 1, 2), np.nan)], {"roles": ("damage",)}, "NaN"),
        ([np.full((1, 1, 2), 1.5)], {"roles": ("damage",), "scores": "classes"}, "contains 1.5"),
    ],
)
def test_outputs_inconsistent_with_description_are_rejected(outputs, options, message):
    with pytest.raises(DmgbenchError, match=message):
        decode_outputs(outputs, **options)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([1, 2, 3, 8]))
def test_logits_and_softmax_produce_equal_predictions(seed, stride):
    logits = np.random.default_rng(seed).normal(size=(1, 5, 3, 4))
    options = {"shape": (3 * stride, 4 * stride), "roles": ("damage",), "upsample": "nearest"}

    logit_prediction = decode_outputs([logits], **options)
    softmax_prediction = decode_outputs([np.exp(logits) / np.exp(logits).sum(1)], scores="probabilities", **options)

    expected = np.kron(logits[0].argmax(0), np.ones((stride, stride)))
    assert np.array_equal(logit_prediction.damage, expected)
    assert np.array_equal(softmax_prediction.damage, expected)
    assert logit_prediction.probabilities == pytest.approx(softmax_prediction.probabilities, abs=1e-5)


@pytest.mark.parametrize(
    ("output_side_px", "upsample", "message"),
    [(56, None, "Set crop = 4"), (56, "bilinear", "Set crop = 4"), (24, None, "not an integer multiple")],
)
def test_non_integer_size_ratio_does_not_suggest_upsample(output_side_px, upsample, message):
    with pytest.raises(DmgbenchError, match=message) as error_info:
        decode_outputs([np.zeros((1, 5, output_side_px, output_side_px))], (64, 64), ("damage",), upsample=upsample)

    assert "upsample" not in str(error_info.value)
