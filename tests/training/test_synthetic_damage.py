import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dmgbench.models.losses import INTERIOR
from dmgbench.training.synthetic_damage import DamageSynthesizer, extract_debris_textures

GRAY_LEVEL = 100
BUILDING_SLICES = [np.s_[top : top + 24, left : left + 24] for top in range(10, 200, 50) for left in range(10, 200, 50)]


def build_crop(damage_class=1):
    crop = np.full((7, 200, 200), GRAY_LEVEL, np.uint8)
    crop[6] = 0
    for building_slice in BUILDING_SLICES:
        crop[6][building_slice] = damage_class
    crop[6] += INTERIOR * (cv2.erode(crop[6], np.ones((5, 5), np.uint8)) > 0).view(np.uint8)
    return crop


@pytest.fixture(scope="module")
def damage_synthesizer():
    return DamageSynthesizer([])


@settings(derandomize=True, max_examples=30, deadline=None)
@given(seed=st.integers(0, 1000))
def test_damage_class_follows_changed_fraction_of_roof(damage_synthesizer, seed):
    original_crop, crop = build_crop(), build_crop()
    damage_synthesizer.paste_damage(crop, np.random.default_rng(seed))

    np.testing.assert_array_equal(crop[6] > 0, original_crop[6] > 0)
    np.testing.assert_array_equal(crop[6] // INTERIOR, original_crop[6] // INTERIOR)
    for building_slice in BUILDING_SLICES:
        [damage_class] = np.unique(crop[6][building_slice] % INTERIOR)
        differences = np.abs(crop[3:6].astype(int) - crop[:3]).max(0)[building_slice][2:-2, 2:-2]
        if damage_class == 1:
            assert differences.max() < 0.1 * GRAY_LEVEL
        else:
            min_fraction, max_fraction = {2: (0.005, 0.35), 3: (0.15, 0.95)}[damage_class]
            assert min_fraction < (differences > 0.4 * differences.max()).mean() < max_fraction


def test_all_patch_kinds_occur(damage_synthesizer):
    crops = np.stack([build_crop() for _ in range(10)])
    for seed, crop in enumerate(crops):
        damage_synthesizer.paste_damage(crop, np.random.default_rng(seed))

    class_masks = crops[:, 6] % INTERIOR
    assert np.unique(class_masks).tolist() == [0, 1, 2, 3]
    assert np.unique(class_masks[crops[:, 0] != GRAY_LEVEL]).tolist() == [1]  # preexisting patches
    assert (crops[:, 3][class_masks == 0] != GRAY_LEVEL).any()  # adjacent patches


def test_invisible_texture_does_not_change_labels():
    synthesizer, crop = DamageSynthesizer([]), build_crop()
    synthesizer.textures[:] = 0
    crop[:6] = 0
    synthesizer.paste_damage(crop, np.random.default_rng(0))
    np.testing.assert_array_equal(crop[6], build_crop()[6])


@pytest.mark.parametrize("damage_class", [0, 2, 4, 5])
def test_crop_without_undamaged_buildings_is_unchanged(damage_synthesizer, damage_class):
    crop = build_crop(damage_class)
    damage_synthesizer.paste_damage(crop, np.random.default_rng(0))
    np.testing.assert_array_equal(crop, build_crop(damage_class))


@pytest.mark.parametrize(("damage_class", "expected_count"), [(1, 0), (2, 0), (3, 16), (4, 16)])
def test_textures_come_from_major_damage_and_destruction(damage_class, expected_count):
    textures = list(extract_debris_textures(build_crop(damage_class)))
    assert len(textures) == expected_count
    assert all(np.allclose(texture, 1) for texture in textures)
