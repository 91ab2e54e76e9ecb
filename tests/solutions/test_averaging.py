"""Input preprocessing, test-time augmentation and ensemble averaging of the xView2 winners."""

import numpy as np
import pytest
import torch
from dmgbench.solutions.fourth.model import Solution as FourthPlace
from dmgbench.solutions.views import FOUR_FLIPS, View, average_over_views
from hypothesis import given, settings
from hypothesis import strategies as st

ZERO_INPUTS = (torch.zeros(1, 3, 32, 32),) * 2
LOGIT_COUNTS = {"xview2-3": 5, "xview2-4": 6}


def compute_logit(probability):
    return torch.tensor([probability]).logit()


def get_top_left_pixel(scores):
    return scores[0, ..., 0, 0].tolist()


def record_inputs(stub_model_factory, model_name, pre, post, **options):
    recorded_inputs = []

    def stub_forward(member, *images):
        recorded_inputs.append((member.architecture, images))
        batch_size, _, height, width = images[0].shape
        if model_name == "xview2-5":
            return [images[0].new_zeros(batch_size, logit_count, height // 4, width // 4) for logit_count in (2, 4)]
        return images[0].new_zeros(
            batch_size, 1 if len(images) == 1 else LOGIT_COUNTS.get(model_name, 5), height, width
        )

    model = stub_model_factory(model_name, stub_forward, **options)
    return model, model.predict(pre, post), recorded_inputs


def build_uniform_image(color, *size):
    return np.full((1, *size, 3), color, np.uint8)


NORMALIZED_RED_RGB = [0.515 / 0.229, -0.456 / 0.224, -0.406 / 0.225]


@pytest.mark.parametrize(
    ("model_name", "expected_pass_count", "expected_red", "expected_black"),
    [
        ("xview2-1", 96, [-1, -1, 255 / 127 - 1], -1),
        ("xview2-2", 84, NORMALIZED_RED_RGB, -0.485 / 0.229),
        ("xview2-3", 78, [-0.485 / 0.229, -0.456 / 0.224, 0.594 / 0.225], -0.485 / 0.229),
        ("xview2-4", 10, NORMALIZED_RED_RGB, -0.485 / 0.229),
        ("xview2-5", 1, NORMALIZED_RED_RGB, -0.485 / 0.229),
    ],
)
def test_pass_count_channel_order_and_normalization_match_original(
    stub_model_factory, model_name, expected_pass_count, expected_red, expected_black
):
    model, _, recorded_inputs = record_inputs(
        stub_model_factory, model_name, build_uniform_image((255, 0, 0), 32, 32), build_uniform_image(0, 32, 32)
    )

    assert len(recorded_inputs) == model.card.passes == expected_pass_count
    for architecture, (pre, *post) in recorded_inputs:
        assert get_top_left_pixel(pre) == pytest.approx(expected_red, abs=1e-5)
        assert [get_top_left_pixel(image)[0] for image in post] == pytest.approx(
            [] if "_loc" in architecture else [expected_black]
        )


@pytest.mark.parametrize("model_name", [f"xview2-{rank}" for rank in range(1, 6)])
def test_bf16_prediction_preserves_odd_input_shape(stub_model_factory, model_name):
    images = build_uniform_image(90, 45, 70).repeat(2, 0)
    _, predictions, recorded_inputs = record_inputs(stub_model_factory, model_name, images, images, precision="bf16")

    assert [(prediction.buildings.shape, prediction.damage.dtype) for prediction in predictions] == [
        ((45, 70), np.uint8)
    ] * 2
    assert {image.dtype for _, images in recorded_inputs for image in images} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("model_name", "side_px", "expected_sides_px"),
    [
        ("xview2-2", 64, {64, 96}),  # only DPN-92 has 16 px of padding
        ("xview2-3", 256, {224, 256, 288}),
        ("xview2-3", 32, {96}),  # Inception-v4 needs 75 px
        ("xview2-4", 256, {192, 256, 320, 384}),
        ("xview2-4", 160, {128, 160, 192, 256}),  # 120, 200 and 240, rounded to multiples of 32
    ],
)
def test_views_resize_inputs_to_expected_sizes(stub_model_factory, model_name, side_px, expected_sides_px):
    _, _, recorded_inputs = record_inputs(
        stub_model_factory, model_name, *[build_uniform_image(90, side_px, side_px)] * 2
    )
    assert {images[0].shape[2] for _, images in recorded_inputs} == expected_sides_px


def test_first_place_quantizes_buildings_per_architecture_and_damage_per_checkpoint(
    stub_model_factory, logit_broadcaster
):
    def stub_forward(member, pre, post=None):
        if post is not None:
            return logit_broadcaster([0.0, 0, 0, 0, np.log(3)], pre)
        probability_by_file = {"res34_loc_0_1_best": 0.95, "res34_loc_1_1_best": 0.45}
        return logit_broadcaster(compute_logit(probability_by_file.get(member.file_patterns[0], 0.1)), pre)

    building_scores, damage_scores = stub_model_factory("xview2-1", stub_forward).forward(ZERO_INPUTS)

    # The mean probability of the ResNet-34 seeds is 0.5, which quantizes to 127. The other three architectures
    # quantize to 25.
    assert get_top_left_pixel(building_scores) == pytest.approx((127 + 3 * 25) / 4 / 255)
    # Three sigmoid members output 1/2 and 3/4, which quantize to 127 and 191.
    # Nine softmax members output 1/7 and 3/7, which quantize to 36 and 109.
    low_score, high_score = (3 * 127 + 9 * 36) / 12 / 255, (3 * 191 + 9 * 109) / 12 / 255
    assert get_top_left_pixel(damage_scores) == pytest.approx([low_score, low_score, low_score, high_score])


def test_second_place_quantizes_twice_and_doubles_resnext_weight(stub_model_factory, logit_broadcaster):
    def stub_forward(member, pre, post=None):
        if post is None:
            return logit_broadcaster(compute_logit(0.9 if member.architecture == "dpn92_loc" else 0.25), pre)
        probabilities = (
            [0.02, 0.02, 0.02, 0.02, 0.92] if "resnext101" in member.architecture else [0.1, 0.5, 0.3, 0.05, 0.05]
        )
        return logit_broadcaster(torch.tensor(probabilities).log(), pre)

    building_scores, damage_scores = stub_model_factory("xview2-2", stub_forward).forward(ZERO_INPUTS)

    assert building_scores.shape == (1, 32, 32)
    assert get_top_left_pixel(building_scores) == 173  # (4 * 229 + 2 * 63) / 6 = 173.7
    # The weighted mean of (127, 76, 12, 12) with weight 14 and (5, 5, 5, 234) with weight 2 is
    # (111.75, 67.1, 11.1, 39.75), which is truncated to integers.
    assert get_top_left_pixel(damage_scores) == [111, 67, 11, 39]


def test_third_place_multiplies_each_checkpoint_without_renormalizing(stub_model_factory, logit_broadcaster):
    def stub_forward(member, pre, post):
        # Only one of the 13 members predicts a class other than 0.
        return logit_broadcaster(
            [-99.0, 0, -99, -99, 0] if "inception" in member.architecture else [99.0, 0, 0, 0, 0], pre
        )

    scores = stub_model_factory("xview2-3", stub_forward).forward(ZERO_INPUTS)

    # The other twelve multipliers of class 0 add up to 7.0276.
    assert get_top_left_pixel(scores) == pytest.approx(np.array([7.0276, 1.6349 / 2, 0, 0, 1.1219 / 2]) / 13, abs=1e-4)


def test_fourth_place_averages_probabilities_not_logits(stub_model_factory, logit_broadcaster):
    def stub_forward(member, pre, post):
        return logit_broadcaster([99.0, 0, 0, 0, 0, 99] if pre.shape[2] > 128 else [-99.0, 0, 99, 0, 0, 0], pre)

    scores = stub_model_factory("xview2-4", stub_forward).forward((torch.zeros(1, 3, 128, 128),) * 2)

    assert get_top_left_pixel(scores) == pytest.approx([0.2, 0, 0.8, 0, 0, 0.2])  # two of the ten views are upscaled


def test_fourth_place_views_rotate_and_flip():
    image = torch.arange(6.0).view(1, 1, 2, 3)
    expected_images = [
        *(image.rot90(quarter_turns, (2, 3)) for quarter_turns in (1, 2, 3)),
        image.flip(3),
        image.flip(2),
        image.mT,
    ]
    assert [view.transform_images(image).tolist() for view in FourthPlace.views[:6]] == [
        view.tolist() for view in expected_images
    ]


def test_flip_averaging_distributes_constant_output_over_corners():
    top_left_image = torch.tensor([[[[8.0, 0, 0], [0, 0, 0]]]])
    averaged_output = average_over_views(FOUR_FLIPS, lambda _: top_left_image, [top_left_image], torch.clone)
    assert averaged_output[0, 0].tolist() == [[2, 0, 2], [2, 0, 2]]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.sampled_from([(), (2,), (3,), (2, 3)]), st.booleans(), st.integers(1, 5), st.integers(1, 5))
def test_inverse_transform_restores_image(flips, transposed, height, width):
    view, image = View(flips, transposed), torch.arange(2.0 * height * width).view(1, 2, height, width)
    assert torch.equal(view.invert_transform(view.transform_images(image), (height, width)), image)
