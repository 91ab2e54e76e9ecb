import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmgbench.data.degradations import ROBUSTNESS_SUITE, Degradation
from dmgbench.data.xbd.tiles import find_pairs, load_images


@pytest.mark.parametrize("kind", sorted({degradation.kind for degradation in ROBUSTNESS_SUITE}))
def test_pixel_error_increases_with_level(sample_directory, kind):
    pre_image, post_image = load_images(find_pairs(sample_directory)[0])
    mean_errors = [
        np.abs(Degradation(kind, level).apply(pre_image, post_image, "a")[1] - post_image.astype(int)).mean()
        for level in (1, 2, 3)
    ]
    assert 0 < mean_errors[0] < mean_errors[1] < mean_errors[2]


@given(st.sampled_from(ROBUSTNESS_SUITE), st.integers(1, 40), st.integers(1, 40))
def test_degradation_is_deterministic_and_preserves_shape_and_input(degradation, height, width):
    pair = np.random.default_rng(0).integers(0, 256, (2, height, width, 3), np.uint8)
    input_pair = pair.copy()
    first_output, second_output = (np.stack(degradation.apply(*input_pair, "a")) for _ in range(2))
    assert (first_output.shape, first_output.dtype) == (pair.shape, np.uint8)
    assert np.array_equal(first_output, second_output) and np.array_equal(input_pair, pair)


def test_haze_brightens_valid_pixels_and_preserves_nodata():
    image = np.full((32, 64, 3), 100, np.uint8)
    image[:, :32] = 0
    pre_image, post_image = Degradation("haze", 1).apply(image, image, "a")
    assert (pre_image[0, -1, 0], post_image[0, -1, 0], post_image[0, 0, 0]) == (100, 120, 0)  # 0.8 * 100 + 0.2 * 200
