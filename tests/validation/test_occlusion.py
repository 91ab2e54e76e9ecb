import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.validation.occlusion import detect_occlusion, detect_occlusion_per_date

PAIR = generate_pair(1, 512)


def add_cloud(image, gray_level=235):
    """Return `image` with a `gray_level` cloud, opaque within 100 px of the center and transparent beyond 180 px."""
    opacity = np.clip((180 - np.hypot(*(np.indices((512, 512)) - 256))) / 80, 0, 1)[..., None]
    return (image * (1 - opacity) + gray_level * opacity).astype(np.uint8)


def fill_square(image, color, side_px=160, add_noise=False):
    noise = np.random.default_rng(0).integers(-2, 3, (side_px, side_px, 1))
    image = image.copy()
    image[176 : 176 + side_px, 176 : 176 + side_px] = (noise + color).clip(0, 255) if add_noise else color
    return image


def test_clear_pair_has_no_occlusion():
    assert not detect_occlusion(PAIR.pre, PAIR.post).any()


@pytest.mark.parametrize("gray_level", [170, 255])
@pytest.mark.parametrize("date_index", [0, 1])
def test_cloud_is_detected_on_either_date(date_index, gray_level):
    images = [PAIR.pre, PAIR.post]
    images[date_index] = add_cloud(images[date_index], gray_level)

    occlusion_mask = detect_occlusion(*images)

    assert (occlusion_mask[196:316, 196:316] == OcclusionReason.CLOUD).all()
    assert not occlusion_mask[:60].any()


def test_large_sharp_edged_cloud_is_detected_in_pre_image():
    assert (
        detect_occlusion(fill_square(PAIR.pre, (250, 250, 250), 320), PAIR.post)[180:490, 180:490]
        == OcclusionReason.CLOUD
    ).all()


@pytest.mark.parametrize("color", [(250, 250, 250), (210, 225, 250)])
def test_sharp_edged_cloud_is_detected_in_post_image(color):
    assert (detect_occlusion(PAIR.pre, fill_square(PAIR.post, color))[180:332, 180:332] == OcclusionReason.CLOUD).all()


def test_full_cloud_cover_on_both_dates_is_detected():
    white_image = np.full((512, 512, 3), 240, np.uint8)

    assert (detect_occlusion(white_image, white_image) == OcclusionReason.CLOUD).all()


@pytest.mark.parametrize(
    ("pre_color", "post_color"),
    [
        ((250,) * 3, (250,) * 3),
        ((190,) * 3, (250,) * 3),
        ((250,) * 3, None),
        (None, (190, 165, 120)),
        (None, (240, 225, 200)),
    ],
    ids=["white roof", "roof in brighter light", "white roof destroyed", "muddy flood", "sand"],
)
def test_bright_smooth_surfaces_are_not_cloud(pre_color, post_color):
    pre_image, post_image = (
        fill_square(image, color, add_noise=True) if color else image
        for image, color in ((PAIR.pre, pre_color), (PAIR.post, post_color))
    )

    assert not detect_occlusion(pre_image, post_image).any()


@pytest.mark.parametrize(("side_px", "expected_pixel_count"), [(12, 0), (13, 169)])
def test_black_region_is_nodata_from_minimum_width(side_px, expected_pixel_count):
    assert (
        np.count_nonzero(
            detect_occlusion(PAIR.pre, fill_square(PAIR.post, (0, 0, 0), side_px)) == OcclusionReason.NO_DATA
        )
        == expected_pixel_count
    )


def test_nodata_takes_precedence_over_cloud():
    assert detect_occlusion(fill_square(PAIR.pre, (0, 0, 0)), add_cloud(PAIR.post))[256, 256] == OcclusionReason.NO_DATA


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 90), st.integers(1, 90))
def test_black_image_of_any_size_is_nodata(height, width):
    image = PAIR.pre[:height, :width]

    assert np.array_equal(detect_occlusion(image, image * 0), np.full((height, width), OcclusionReason.NO_DATA))


def blend_with_color(image, opacity, color):
    return (image * (1 - opacity) + np.multiply(color, opacity)).astype(np.uint8)


def compute_masked_building_fraction(mask):
    return np.mean([mask[tuple(building.polygon.mean(0).astype(int)[::-1])] for building in PAIR.buildings])


@pytest.mark.parametrize(
    ("opacity", "color"),
    [(0.94, (0, 0, 0)), (0.85, (120, 120, 120)), (0.85, (170, 135, 100)), (1, (128, 128, 128))],
    ids=["night", "smoke", "brown smoke", "grey fill"],
)
@pytest.mark.parametrize("date_index", [0, 1])
def test_low_contrast_is_attributed_to_affected_date(date_index, opacity, color):
    images = [PAIR.pre, PAIR.post]
    images[date_index] = blend_with_color(images[date_index], opacity, color)

    occlusion_masks = detect_occlusion_per_date(*images)

    assert compute_masked_building_fraction(occlusion_masks[date_index] == OcclusionReason.LOW_CONTRAST) == 1
    assert not occlusion_masks[1 - date_index].any()


def test_night_is_detected_without_pre_image():
    _, post_mask = detect_occlusion_per_date(PAIR.pre * 0, blend_with_color(PAIR.post, 0.94, (0, 0, 0)))

    assert (post_mask == OcclusionReason.LOW_CONTRAST).all()


@pytest.mark.parametrize(("opacity", "color"), [(0.5, (0, 0, 0)), (0.4, (200, 200, 200))], ids=["dusk", "haze"])
def test_mild_contrast_loss_is_not_occlusion(opacity, color):
    assert not detect_occlusion(PAIR.pre, blend_with_color(PAIR.post, opacity, color)).any()


def test_constant_fill_is_masked_within_its_boundary():
    occlusion_mask = detect_occlusion(PAIR.pre, fill_square(PAIR.post, (128, 128, 128)))

    assert (occlusion_mask[184:328, 184:328] == OcclusionReason.LOW_CONTRAST).all()
    assert not occlusion_mask[:140].any()


def test_dark_shadow_is_detected():
    post_image = PAIR.post.copy()
    post_image[100:400, 100:400] //= 7

    occlusion_mask = detect_occlusion(PAIR.pre, post_image)

    assert np.mean(occlusion_mask[120:380, 120:380] == OcclusionReason.SHADOW) > 0.95
    assert not occlusion_mask[:60].any()


def test_thin_cloud_edge_is_detected():
    radius_px = np.hypot(*(np.indices((512, 512)) - 256))
    opacity = np.clip((256 - radius_px) / 200, 0, 1)[..., None]

    occlusion_mask = detect_occlusion(PAIR.pre, (PAIR.post * (1 - opacity) + 235 * opacity).astype(np.uint8))

    assert (occlusion_mask[opacity[..., 0] > 0.65] == OcclusionReason.CLOUD).all()
    assert not occlusion_mask[opacity[..., 0] == 0].any()


@pytest.mark.parametrize("margin_width_px", [20, 255])
def test_white_margin_is_nodata(margin_width_px):
    pre_image, post_image = PAIR.pre.copy(), PAIR.post.copy()
    pre_image[:, :margin_width_px] = post_image[:, :margin_width_px] = 255

    occlusion_mask = detect_occlusion(pre_image, post_image)

    assert (occlusion_mask[:, :margin_width_px] == OcclusionReason.NO_DATA).all()
    assert not occlusion_mask[:, margin_width_px:].any()


def test_white_roof_at_image_edge_is_not_nodata():
    pre_image, post_image = PAIR.pre.copy(), PAIR.post.copy()
    pre_image[:80, 100:220] = post_image[:80, 100:220] = 255

    assert not detect_occlusion(pre_image, post_image).any()


@pytest.mark.parametrize("seed", [49, 89])
def test_large_flood_is_not_occlusion(seed):
    pair = generate_pair(seed, 700, "flood")

    assert not detect_occlusion(pair.pre, pair.post).any()
