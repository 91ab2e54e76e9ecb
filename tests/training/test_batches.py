import math
import shutil

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.xbd.tiles import find_pairs
from dmgbench.models.losses import INTERIOR, NO_PRE, UNCLASSIFIED, UNLABELLED, compute_soft_dice_loss
from dmgbench.models.siamese.architecture import compute_weighted_building_loss, compute_weighted_damage_loss
from dmgbench.training import tile_store as store_module
from dmgbench.training.augmentation import build_augmented_batch
from dmgbench.training.crops import CropSampler, extract_crop, remap_labels
from dmgbench.training.tile_store import TileStore
from tests.fakes import save_label

CPU = torch.device("cpu")


def write_tile(directory, boxes, label_side_px=64, image_side_px=64):
    """Write and index one tile. Each box is (left, top, right, bottom, subtype), with inclusive bounds."""
    save_label(directory / "socal-fire_00000001_post_disaster.json", boxes, label_side_px)
    for phase, gray_level in (("pre", 50), ("post", 200)):
        cv2.imwrite(
            directory / f"socal-fire_00000001_{phase}_disaster.png", np.full((image_side_px,) * 2, gray_level, np.uint8)
        )
    tile_store = TileStore(directory / "cache")
    return tile_store, tile_store.index_tiles(find_pairs(directory))[0]


@pytest.mark.parametrize(
    ("synthesize_damage", "image_side_px", "class_count"), [(True, 128, 4), (False, 128, 2), (True, 64, 2)]
)
def test_sampler_synthesizes_damage_only_in_full_size_pairs(tmp_path, synthesize_damage, image_side_px, class_count):
    boxes = [(left, top, left + 23, top + 23, "no-damage") for left in (20, 52, 84) for top in (20, 52, 84)]
    tile_store, tile = write_tile(tmp_path, boxes, 128, image_side_px)
    sampler = CropSampler(tile_store, [tile], 64, lambda _: True, synthesize_damage=synthesize_damage)
    rng = np.random.default_rng(0)
    labels = np.stack([sampler.sample_crop(rng)[6] for _ in range(150)])
    assert np.unique(labels % INTERIOR).tolist() == list(range(class_count))


def test_adjacent_buildings_have_separate_interiors(tmp_path):
    tile_store, tile = write_tile(tmp_path, [(10, 10, 15, 20, "destroyed"), (16, 10, 21, 20, "un-classified")])
    label_row = tile_store.load_planes(tile)[6, 15, 9:23]
    assert (label_row % INTERIOR).tolist() == [0] + [4] * 6 + [UNCLASSIFIED] * 6 + [0]
    assert (label_row // INTERIOR).tolist() == [0, 0, 0, 1, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0]


def test_half_size_images_are_upscaled_and_other_sizes_rejected(tmp_path):
    tile_store, tile = write_tile(tmp_path, [], image_side_px=32)
    assert tile.half_size and tile_store.load_planes(tile).shape == (7, 64, 64)
    with pytest.raises(DmgbenchError, match=r"64 x 64 px, but .* 48 x 48 px"):
        write_tile(tmp_path, [], image_side_px=48)


def test_cache_decodes_once_invalidates_on_label_change_and_skips_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "MIN_FREE_DISK_BYTES", 0)
    tile_store, tile = write_tile(tmp_path, [(0, 0, 9, 9, "destroyed")])
    decoded_planes, cached_planes = tile_store.load_planes(tile), tile_store.load_planes(tile)
    assert np.array_equal(decoded_planes, cached_planes) and tile_store.load_planes(tile) is cached_planes
    assert cached_planes[:, 0, 0].tolist() == [50, 50, 50, 200, 200, 200, 4]

    monkeypatch.setattr(store_module, "MIN_FREE_DISK_BYTES", math.inf)
    tile_store, tile = write_tile(tmp_path, [(0, 0, 9, 9, "minor-damage")])
    assert tile_store.load_planes(tile)[6, 0, 0] == 2
    assert len(list(tile_store.cache_directory.iterdir())) == 1


@pytest.mark.parametrize(("balance_classes", "centered_fraction"), [(True, 0.24 / 0.64), (False, 0.002)])
def test_rare_class_is_oversampled_only_if_balanced(tmp_path, balance_classes, centered_fraction):
    building_boxes = [(0, 0, 200, 500, "no-damage"), (400, 400, 415, 415, "minor-damage")]  # 0.1% of the tile
    tile_store, tile = write_tile(tmp_path, building_boxes, 512, 512)
    sampler, rng = CropSampler(tile_store, [tile], 64, lambda _: True, balance_classes), np.random.default_rng(0)
    sampled_fraction = np.mean([(sampler.sample_crop(rng)[6] % INTERIOR == 2).any() for _ in range(400)])
    assert sampled_fraction == pytest.approx(0.75 * centered_fraction + 0.25 * 0.02, abs=0.07)


def test_unsupervised_tiles_have_building_labels_without_damage_classes(twelve_tile_directory, tmp_path):
    for path in twelve_tile_directory.rglob("nepal*"):
        shutil.copy(path, tmp_path)
    tile_store = TileStore(tmp_path / "cache")
    sampler, rng = (
        CropSampler(tile_store, tile_store.index_tiles(find_pairs(tmp_path)), 64, lambda _: False),
        np.random.default_rng(0),
    )
    labels = torch.tensor(np.array([sampler.sample_crop(rng)[6] for _ in range(100)]))
    assert (labels % INTERIOR).unique().tolist() == [0, UNCLASSIFIED]


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(0, 3), st.integers(4, 12), st.integers(4, 8))
def test_quarter_turns_are_pixel_exact_for_images_and_labels(quarter_turn_count, x, y):
    planes = np.random.default_rng(0).integers(0, 5, (7, 12, 16), np.uint8)
    rotation = np.linalg.matrix_power(np.array([[0.0, -1], [1, 0]]), quarter_turn_count)
    crop = extract_crop(planes, np.array([x, y]), rotation, np.zeros(2, int), 8)
    np.testing.assert_array_equal(crop, np.rot90(planes[:, y - 4 : y + 4, x - 4 : x + 4], quarter_turn_count, (1, 2)))


def test_shift_translates_only_post_image_and_pads_with_zeros():
    planes = np.tile(np.arange(1, 5, dtype=np.uint8), (7, 4, 1))
    crop = extract_crop(planes, np.array([2, 2]), np.eye(2), np.array([1, 0]), 4)
    assert crop[:, 0].tolist() == [[1, 2, 3, 4]] * 3 + [[2, 3, 4, 0]] * 3 + [[1, 2, 3, 4]]


def test_labels_are_remapped_for_unchanged_and_post_only_crops():
    labels = np.array([[0, 2, 3 + INTERIOR, 4]], np.uint8)
    assert remap_labels(labels, True, is_post_only_tile=False, is_unchanged=True).tolist() == [[0, 1, 1 + INTERIOR, 1]]
    assert remap_labels(labels, True, is_post_only_tile=True, is_unchanged=True).tolist() == [
        [0, 1, 1 + INTERIOR, UNLABELLED]
    ]
    assert remap_labels(labels, True, is_post_only_tile=True, is_unchanged=False).tolist() == (labels + NO_PRE).tolist()


def test_augmentation_has_constant_operation_count_and_zeroes_missing_pre_image():
    class OperationCounter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.count += 1
            return operation(*args, **kwargs or {})

    operation_counts = []
    for batch_size in (4, 32):
        with OperationCounter() as counter:
            pre, post, *_ = build_augmented_batch(
                torch.full((batch_size, 7, 64, 64), 100 | NO_PRE, dtype=torch.uint8), CPU, 0.3
            )
        operation_counts.append(counter.count)
        assert not pre.any() and 0.1 < post.min() < post.max() < 0.9
    assert operation_counts[0] == operation_counts[1] < 100


def test_siamese_losses_use_published_class_weights():
    labels = torch.tensor([[[0, 3, UNCLASSIFIED]]], dtype=torch.uint8)
    logits = torch.tensor([0.5, 0.1, 0.1, 0.2, 0.1]).log().view(1, 5, 1, 1).expand(1, 5, 1, 3)
    assert compute_weighted_damage_loss(logits, labels, fine_tuning=False) == pytest.approx(
        (math.log(2) + 150 * math.log(5)) / 151
    )
    assert compute_weighted_damage_loss(logits, torch.full_like(labels, UNCLASSIFIED), fine_tuning=False) == 0
    # The first two logits alone give probabilities 5/6 and 1/6, and two of the pixels are buildings.
    assert compute_weighted_building_loss(logits[:, :2], labels, fine_tuning=False) == pytest.approx(
        (math.log(1.2) + 30 * math.log(6)) / 31
    )


def test_soft_dice_loss_matches_formula():
    probabilities, true_mask = torch.tensor([[[[1, 0.5, 0.5]]]]), torch.tensor([[[[1.0, 1, 0]]]])
    assert compute_soft_dice_loss(probabilities, true_mask) == pytest.approx(1 - (2 * 1.5 + 1) / (4 + 1))
