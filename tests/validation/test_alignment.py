import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.validation.alignment import PixelOffset, estimate_offset, refine_offset, undo_offset
from dmgbench.validation.findings import ValidationInput, validate_image_quality
from dmgbench.validation.occlusion import analyze_pair_occlusion

PAIR = generate_pair(1, 640)


@settings(max_examples=20)
@given(st.integers(-100, 100), st.integers(-100, 100))
def test_offset_is_estimated_and_undone(x_px, y_px):
    region = np.s_[100:540, 100:540]
    post_image = PAIR.post[100 - y_px : 540 - y_px, 100 - x_px : 540 - x_px]
    analyzed_pair = analyze_pair_occlusion(PAIR.pre[region], post_image)

    offset = refine_offset(*analyzed_pair, estimate_offset(*analyzed_pair))

    assert offset[:2] == (x_px, y_px)
    assert np.array_equal(undo_offset(post_image, offset)[100:340, 100:340], PAIR.post[200:440, 200:440])


def test_unrelated_or_uniform_images_have_no_offset():
    assert estimate_offset(*analyze_pair_occlusion(PAIR.pre, np.ascontiguousarray(np.rot90(PAIR.post)))) is None
    assert estimate_offset(*analyze_pair_occlusion(PAIR.pre * 0 + 90, PAIR.pre * 0 + 90)) is None


def test_offset_larger_than_image_returns_zeros():
    assert not undo_offset(PAIR.post, PixelOffset(-700, 30)).any()


@settings(max_examples=25)
@given(st.integers(1, 300), st.integers(1, 300))
def test_valid_images_of_any_size_pass_validation(height, width):
    analyzed_pair = analyze_pair_occlusion(PAIR.pre[:height, :width], PAIR.post[:height, :width])
    offset = estimate_offset(*analyzed_pair)

    assert not offset or offset.distance_m < 4
    assert not validate_image_quality(ValidationInput(("pre", "post"), [analyzed_pair], is_registered=True))


def test_sliver_of_unrelated_imagery_gives_no_offset():
    images = np.random.default_rng(0).integers(40, 200, (2, 512, 512, 3), np.uint8)
    images[:, 20:] = 0

    assert estimate_offset(*analyze_pair_occlusion(*images)) is None
