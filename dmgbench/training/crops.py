"""Crop sampling and geometric augmentation. Runs on the loader threads."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain, compress

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Damage, Mask
from dmgbench.core.events import get_hazard
from dmgbench.data.xbd.splits import is_post_only
from dmgbench.models.losses import INTERIOR, NO_PRE, UNCLASSIFIED, UNLABELLED
from dmgbench.training.synthetic_damage import DamageSynthesizer, extract_debris_textures
from dmgbench.training.tile_store import GRID_STRIDE_PX, Planes, TileStore, TrainingTile, subsample_classes

BUILDING_CROP_FRACTION = 0.75  # fraction of the crops that are centered near a building
BALANCED_CLASS_FRACTIONS = (0.40, 0.24, 0.20, 0.16)  # fraction of the building crops per damage class, if balanced
HALF_SIZE_WEIGHT, POST_ONLY_WEIGHT = 0.3, 0.5
MAX_SHIFT_PX = 10  # pre and post images are never perfectly co-registered
SYNTHETIC_CROP_FRACTION = 0.12
ROOF_DAMAGE_HAZARD = "wind"  # the hazard that synthetic damage imitates, and whose tiles supply its debris textures
MAX_TEXTURE_TILE_COUNT = 64
type Vector = NDArray[np.int64]  # x, y


def is_damage_supervised(tile: TrainingTile, hazard: str | None) -> bool:
    """Check whether a tile's damage labels may be used for training.

    Args:
        tile: Tile whose event determines the hazard.
        hazard: The only hazard whose damage labels are used, or None for all hazards.

    Returns:
        True if `hazard` is None or is the hazard of the tile's event.
    """
    return hazard is None or get_hazard(tile.source.event) == hazard


class CropSampler:
    """Samples randomly rotated, scaled and shifted training crops, mostly near buildings.

    Args:
        tile_store: Source of the decoded tiles.
        tiles: Tiles to sample from.
        crop_size: Side of a crop in pixels.
        is_supervised: Whether a tile's damage labels may be used. If not, they affect neither the crop labels nor the
            class balancing.
        balance_classes: Sample the damage classes at `BALANCED_CLASS_FRACTIONS`, not in proportion to their area.
        synthesize_damage: Paste synthetic roof damage into `SYNTHETIC_CROP_FRACTION` of the crops.
    """

    def __init__(
        self,
        tile_store: TileStore,
        tiles: Sequence[TrainingTile],
        crop_size: int,
        is_supervised: Callable[[TrainingTile], bool],
        balance_classes: bool = True,
        synthesize_damage: bool = False,
    ) -> None:
        self.store, self.tiles, self.crop_size = tile_store, tiles, crop_size
        self.damage_supervised = np.array([is_supervised(tile) for tile in tiles])
        # Down-weight large events and dense tiles, which would otherwise let a few cities dominate the samples.
        event_tile_counts = Counter(tile.source.event for tile in tiles)
        tile_weights = np.array(
            [event_tile_counts[tile.source.event] ** -0.3 * _get_tile_weight(tile) for tile in tiles]
        )
        self.tile_probabilities = tile_weights / tile_weights.sum()
        point_counts = np.array([tile.class_point_counts for tile in tiles])
        point_counts[:, -1] = point_counts.sum(1) * ~self.damage_supervised
        point_counts[:, :-1] *= self.damage_supervised[:, None]
        self.tile_weights_by_class = (
            (np.sqrt(point_counts) if balance_classes else point_counts) * tile_weights[:, None]
        ).T
        unsupervised_fraction = min(0.5, self.tile_probabilities[~self.damage_supervised].sum())
        balanced_weights = np.array(
            [*np.multiply(BALANCED_CLASS_FRACTIONS, 1 - unsupervised_fraction), unsupervised_fraction]
        ) * point_counts.any(0)
        self.class_weights = balanced_weights if balance_classes else self.tile_weights_by_class.sum(1)
        # In an upscaled or recompressed image, the sharpness of a pasted patch would leak its label.
        is_full_pair = np.array([not (tile.half_size or is_post_only(tile.source)) for tile in tiles])
        self.synthesis_tile_weights = self.tile_weights_by_class[0] * is_full_pair * synthesize_damage

    def sample_crop(self, rng: np.random.Generator, max_shift_px: int = MAX_SHIFT_PX) -> Planes:
        """Sample one crop.

        Args:
            rng: Source of randomness for the tile, position and transform.
            max_shift_px: Maximum translation of the post image along each axis.

        Returns:
            The pre RGB, post RGB and label planes, `(7, crop_size, crop_size)`.
        """
        if self.synthesis_tile_weights.any() and rng.random() < SYNTHETIC_CROP_FRACTION:
            return self._sample_synthetic_crop(rng, max_shift_px)
        is_near_building = self.class_weights.any() and rng.random() < BUILDING_CROP_FRACTION
        class_index = _sample_index(rng, self.class_weights) if is_near_building else None
        tile_index = _sample_index(
            rng, self.tile_probabilities if class_index is None else self.tile_weights_by_class[class_index]
        )
        tile, is_supervised = self.tiles[tile_index], self.damage_supervised[tile_index]
        planes, is_post_only_tile = list(self.store.load_planes(tile)), is_post_only(tile.source)
        center = self._sample_center(rng, planes[6], class_index)
        # Use the pre image as the post image: an unchanged pair has no damage, even if it shows rubble.
        is_unchanged = bool(rng.random() < (0.25 if is_post_only_tile else 0.03) and is_supervised)
        if is_unchanged:
            planes[3:6] = planes[:3]
        shift_px = _sample_shift(rng, max_shift_px)
        crop = extract_crop(planes, center, _sample_transform(rng), shift_px, self.crop_size)
        crop[6] = remap_labels(crop[6], bool(is_supervised), is_post_only_tile, is_unchanged)
        return crop

    def _sample_synthetic_crop(self, rng: np.random.Generator, max_shift_px: int) -> Planes:
        """Paste damage into a co-registered crop with a margin, then shift the post image within that margin."""
        planes = list(self.store.load_planes(self.tiles[_sample_index(rng, self.synthesis_tile_weights)]))
        center, crop_size = self._sample_center(rng, planes[6], class_index=0), self.crop_size
        padded_crop = extract_crop(
            planes, center, _sample_transform(rng), np.zeros(2, int), crop_size + 2 * max_shift_px
        )
        self._synthesizer.paste_damage(padded_crop, rng)
        crop = padded_crop[:, max_shift_px : max_shift_px + crop_size, max_shift_px : max_shift_px + crop_size].copy()
        left, top = max_shift_px + _sample_shift(rng, max_shift_px)
        crop[3:6] = padded_crop[3:6, top : top + crop_size, left : left + crop_size]
        return crop

    @cached_property
    def _synthesizer(self) -> DamageSynthesizer:
        tiles = [
            tile
            for tile in compress(self.tiles, self.damage_supervised)
            if get_hazard(tile.source.event) == ROOF_DAMAGE_HAZARD and not tile.half_size
        ]
        tiles.sort(key=lambda tile: -sum(tile.class_point_counts[Damage.MAJOR_DAMAGE - 1 : Damage.DESTROYED]))
        decoded_tiles = map(self.store.load_planes, tiles[:MAX_TEXTURE_TILE_COUNT])
        return DamageSynthesizer(chain.from_iterable(map(extract_debris_textures, decoded_tiles)))

    def _sample_center(self, rng: np.random.Generator, labels: Mask, class_index: int | None) -> Vector:
        """Sample a crop center near a pixel of class `class_index`.

        `class_index` is 0 to 3 for a damage class, 4 for any building, or None for a uniformly random position.
        """
        tile_size = np.array(labels.shape[::-1])
        center = rng.integers(0, tile_size)
        if class_index is not None:
            class_mask = subsample_classes(labels)
            grid_point = rng.choice(
                np.argwhere(
                    class_mask == class_index + 1 if class_index < len(BALANCED_CLASS_FRACTIONS) else class_mask > 0
                )
            )
            center = (
                grid_point[::-1] * GRID_STRIDE_PX
                + GRID_STRIDE_PX // 2
                + rng.integers(-self.crop_size // 3, self.crop_size // 3, 2)
            )
        margin_px = np.minimum(self.crop_size, tile_size) // 2
        return center.clip(margin_px, tile_size - margin_px)


def extract_crop(
    planes: Sequence[Mask], center: Vector, transform: NDArray[np.float64], shift_px: Vector, crop_size: int
) -> Planes:
    """Resample a square crop from a tile. Pixels outside the tile are 0.

    Args:
        planes: The tile's pre RGB, post RGB and label planes.
        center: Crop center in the tile, as (x, y).
        transform: 2 x 2 matrix that maps offsets in the crop to offsets in the tile.
        shift_px: Additional (x, y) offset at which the post image is sampled.
        crop_size: Side of the crop in pixels.

    Returns:
        The crop, `(7, crop_size, crop_size)`.
    """
    crop = np.empty((7, crop_size, crop_size), np.uint8)
    crop_origin = center - 0.5 - transform.sum(1) * (crop_size - 1) / 2
    for index, plane in enumerate(planes):
        affine_matrix = np.column_stack([transform, crop_origin + shift_px * (3 <= index < 6)])
        interpolation = cv2.INTER_LINEAR if index < 6 else cv2.INTER_NEAREST
        cv2.warpAffine(plane, affine_matrix, (crop_size, crop_size), crop[index], interpolation | cv2.WARP_INVERSE_MAP)
    return crop


def remap_labels(labels: Mask, is_supervised: bool, is_post_only_tile: bool, is_unchanged: bool) -> Mask:
    """Adjust a crop's labels to how the crop was sampled.

    Args:
        labels: Label plane of the crop.
        is_supervised: Whether the damage labels may be used. If not, buildings become `UNCLASSIFIED`.
        is_post_only_tile: Whether the tile has no pre image. Sets the `NO_PRE` flag, unless `is_unchanged`.
        is_unchanged: Whether the crop has the same image as pre and post. Supervised buildings become undamaged.

    Returns:
        A new label plane.
    """
    lookup_table = np.arange(256, dtype=np.uint8)
    class_mask = lookup_table % INTERIOR
    if is_unchanged or not is_supervised:
        lookup_table = (
            lookup_table - class_mask + (class_mask > 0) * np.uint8(Damage.NO_DAMAGE if is_supervised else UNCLASSIFIED)
        )
    if is_post_only_tile and is_unchanged:  # rubble is not a valid example of a building
        lookup_table[class_mask == Damage.DESTROYED] = UNLABELLED
    elif is_post_only_tile:
        lookup_table |= NO_PRE
    return np.asarray(cv2.LUT(labels, lookup_table), np.uint8)


def _get_tile_weight(tile: TrainingTile) -> float:
    return POST_ONLY_WEIGHT if is_post_only(tile.source) else HALF_SIZE_WEIGHT if tile.half_size else 1


def _sample_index(rng: np.random.Generator, weights: NDArray[np.float64]) -> int:
    return int(rng.choice(len(weights), p=weights / weights.sum()))


def _sample_shift(rng: np.random.Generator, max_shift_px: int) -> Vector:
    return rng.integers(-max_shift_px, max_shift_px + 1, 2) * rng.integers(2)


def _sample_transform(rng: np.random.Generator) -> NDArray[np.float64]:
    angle_radians, zoom_factor = int(rng.integers(4)) * math.pi / 2, 1.0
    if rng.random() < 0.6:  # the other crops are not interpolated, so they are as sharp as inference inputs
        angle_radians, zoom_factor = rng.uniform(0, 2 * math.pi), math.exp(rng.uniform(-0.45, 0.35))
    cos, sin, flip_sign = math.cos(angle_radians), math.sin(angle_radians), rng.choice((-1, 1))
    return zoom_factor * np.array([[cos * flip_sign, -sin], [sin * flip_sign, cos]])
