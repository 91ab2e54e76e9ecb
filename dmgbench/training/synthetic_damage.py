"""Copy-paste augmentation: damage textures on undamaged roofs, labeled by the fraction of the roof that they cover.

Within one xBD event most buildings share a damage class, so a network can infer the class from the event's appearance.
Synthetic damage adds minor and major damage to every event. Distractor patches, which are pasted into both images or
beside a building, keep their labels, so paste artifacts do not predict the class.

Each operation processes all buildings of a crop at once. A Python loop over them would hold the GIL for about as long
as a GPU step takes.
"""

import math
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Damage, Mask
from dmgbench.models.losses import INTERIOR
from dmgbench.training.tile_store import Planes

type Texture = NDArray[np.float32]  # (TEXTURE_PX, TEXTURE_PX, 3), relative to the mean brightness of the image
type Indices = NDArray[np.integer[Any]]

MIN_DEBRIS_PX, TEXTURE_PX = 12, 48
MIN_ROOF_AREA_PX, MAX_ROOF_AREA_PX = 120, 8000
ADJACENT_DISTANCE_PX = 12
MIN_CONTRAST = 0.3  # relative to the mean brightness; invisible damage would be label noise
MINOR_COVERAGE, MAJOR_COVERAGE = (0.04, 0.25), (0.35, 0.8)
MAJOR_FRACTION, DISTRACTOR_FRACTION, DEBRIS_FRACTION = 0.4, 0.2, 0.6
# Relative RGB colors of the materials on a damaged roof: new and weathered plywood decking, underlayment and tarpaulin.
MATERIAL_COLORS = ((1.75, 1.5, 1.2), (1.45, 1.2, 0.98), (0.42, 0.4, 0.4), (0.65, 1.0, 1.5))
TEXTURES_PER_MATERIAL = 16
WHITE_NOISE = np.random.default_rng(0).standard_normal((256, 256), np.float32)


class PatchKind(IntEnum):
    NONE = 0
    DAMAGE = 1  # on the roof, in the post image
    PREEXISTING = 2  # on the roof, in both images
    ADJACENT = 3  # on the surrounding ground, in the post image


def extract_debris_textures(planes: Planes) -> Iterator[Texture]:
    """Extract textures from the post image of a tile.

    Args:
        planes: The decoded tile.

    Yields:
        A texture for each building with major damage or destruction whose interior fills most of its bounding box.
    """
    is_debris = np.isin(planes[6], (INTERIOR + Damage.MAJOR_DAMAGE, INTERIOR + Damage.DESTROYED))
    brightness = _compute_brightness(planes[3:6])
    for x, y, width, height, area_px in cv2.connectedComponentsWithStats(is_debris.view(np.uint8))[2][1:].tolist():
        if min(width, height) >= MIN_DEBRIS_PX and area_px > 0.6 * width * height:
            offsets = np.arange(TEXTURE_PX)
            region = planes[3:6, y + _reflect_indices(offsets, height)[:, None], x + _reflect_indices(offsets, width)]
            yield region.transpose(1, 2, 0).astype(np.float32) / brightness


class DamageSynthesizer:
    """Pastes debris textures and plain roofing materials. Without `debris_textures`, it pastes only the latter."""

    def __init__(self, debris_textures: Iterable[Texture]) -> None:
        material_textures = list(_generate_material_textures())
        self.textures = np.stack([*material_textures, *debris_textures])
        self.material_count = len(material_textures)

    def paste_damage(self, crop: Planes, rng: np.random.Generator) -> None:
        """Damage a random subset of the undamaged buildings, and add distractor patches to some of the others.

        Args:
            crop: Co-registered images and their labels, which are modified in place.
            rng: The only source of randomness.
        """
        pre_image, post_image, labels = crop[:3], crop[3:6], crop[6]
        interior_mask = (labels == INTERIOR + int(Damage.NO_DAMAGE)).view(np.uint8)
        roof_count, roof_ids = cv2.connectedComponents(interior_mask, connectivity=4)
        patch_kinds = _sample_patch_kinds(np.bincount(roof_ids[interior_mask > 0], minlength=roof_count), rng)
        is_major = (rng.random(roof_count) < MAJOR_FRACTION) & (patch_kinds != PatchKind.ADJACENT)
        coverage_fractions = np.where(
            is_major, rng.uniform(*MAJOR_COVERAGE, roof_count), rng.uniform(*MINOR_COVERAGE, roof_count)
        )

        region_ids = _compute_region_ids(roof_ids, patch_kinds, labels)
        rows, columns = np.nonzero(region_ids)
        building_ids = region_ids[rows, columns]
        is_patch = _select_top_fraction(
            _sample_noise_field(labels.shape, rng)[rows, columns], building_ids, coverage_fractions
        )
        colors = self._sample_colors(rows, columns, building_ids, roof_count, rng)

        contrasts = np.abs(colors - post_image[:, rows, columns] / _compute_brightness(post_image)).mean(0)
        patch_kinds[np.bincount(building_ids, (contrasts - MIN_CONTRAST) * is_patch, roof_count) <= 0] = PatchKind.NONE
        patch_mask = np.zeros(labels.shape, np.float32)
        patch_mask[rows, columns] = is_patch & (patch_kinds[building_ids] != PatchKind.NONE)
        alpha = cv2.GaussianBlur(patch_mask, (5, 5), rng.uniform(0.5, 1.0))[rows, columns]
        for image, opacity in (
            (post_image, alpha),
            (pre_image, alpha * (patch_kinds[building_ids] == PatchKind.PREEXISTING)),
        ):
            blended_pixels = (1 - opacity) * image[:, rows, columns] + opacity * colors * _compute_brightness(image)
            image[:, rows, columns] = blended_pixels.round().clip(0, 255)

        class_increments = ((patch_kinds == PatchKind.DAMAGE) * (1 + is_major)).astype(np.uint8).take(roof_ids)
        is_boundary = labels == int(Damage.NO_DAMAGE)
        labels += class_increments + is_boundary * cv2.dilate(class_increments, np.ones((7, 7), np.uint8))

    def _sample_colors(
        self, rows: Indices, columns: Indices, building_ids: Indices, roof_count: int, rng: np.random.Generator
    ) -> NDArray[np.float32]:
        """Return relative colors, (3, pixels), from one random texture, offset and gain per building ID."""
        texture_indices = rng.integers(self.material_count, size=roof_count)
        if len(self.textures) > self.material_count:
            debris_indices = rng.integers(self.material_count, len(self.textures), roof_count)
            texture_indices = np.where(rng.random(roof_count) < DEBRIS_FRACTION, debris_indices, texture_indices)
        coordinates = (
            rng.permutation([rows, columns]) + rng.integers(2 * TEXTURE_PX, size=(2, roof_count))[:, building_ids]
        )
        gains = (rng.uniform(0.6, 1.4, roof_count) * rng.uniform(0.91, 1.09, (3, roof_count))).astype(np.float32)
        return (
            self.textures[texture_indices[building_ids], *_reflect_indices(coordinates, TEXTURE_PX)].T
            * gains[:, building_ids]
        )


def _generate_material_textures() -> Iterator[Texture]:
    rng = np.random.default_rng(0)
    for color in MATERIAL_COLORS * TEXTURES_PER_MATERIAL:
        shading = _resample_noise((TEXTURE_PX, TEXTURE_PX), rng.uniform(1.5, 5, 2), cv2.INTER_LINEAR, rng)
        yield ((1 + rng.uniform(0.05, 0.3) * shading[..., None]) * color).astype(np.float32)


def _sample_patch_kinds(areas_px: Indices, rng: np.random.Generator) -> Indices:
    damaged_fraction = rng.uniform(0.15, 0.55)
    probabilities = 1 - damaged_fraction - DISTRACTOR_FRACTION, damaged_fraction, *[DISTRACTOR_FRACTION / 2] * 2
    is_eligible = (areas_px >= MIN_ROOF_AREA_PX) & (areas_px <= MAX_ROOF_AREA_PX)
    return rng.choice(len(PatchKind), len(areas_px), p=probabilities) * is_eligible


def _compute_region_ids(roof_ids: Indices, patch_kinds: Indices, labels: Mask) -> Indices:
    """Return a map of building IDs, which marks the roof or the ground where each building's patch can be."""
    building_ids = np.arange(len(patch_kinds), dtype=np.uint16) * (patch_kinds != PatchKind.NONE)
    is_adjacent = patch_kinds == PatchKind.ADJACENT
    kernel = np.ones((2 * ADJACENT_DISTANCE_PX + 1,) * 2, np.uint8)
    ground_ids = cv2.dilate((building_ids * is_adjacent).take(roof_ids), kernel) * (labels == 0)
    return (building_ids * ~is_adjacent).take(roof_ids) + ground_ids


def _select_top_fraction(
    noise_values: NDArray[np.float32], building_ids: Indices, coverage_fractions: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """Return whether each value is among the highest `coverage_fractions[id]` of the values with its ID."""
    group_sizes = np.bincount(building_ids, minlength=len(coverage_fractions))
    ranks = np.empty(len(building_ids), np.intp)
    ranks[np.argsort(building_ids + np.arctan(noise_values.astype(np.float64)) / math.pi)] = np.arange(
        len(building_ids)
    )
    return ranks >= (group_sizes.cumsum() - coverage_fractions * group_sizes)[building_ids]


def _sample_noise_field(shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.float32]:
    """Return noise whose superlevel sets are irregular regions or, with nearest-neighbor interpolation, rectangles."""
    interpolation = cv2.INTER_NEAREST if rng.random() < 0.25 else cv2.INTER_LINEAR
    coarse_noise = _resample_noise(shape, rng.uniform(5, 18, 2), interpolation, rng)
    return coarse_noise + rng.uniform(0.1, 0.5) * _resample_noise(shape, np.full(2, 2.5), cv2.INTER_LINEAR, rng)


def _resample_noise(
    shape: tuple[int, ...], zoom_factors: NDArray[np.float64], interpolation: int, rng: np.random.Generator
) -> NDArray[Any]:
    """Return a randomly rotated window of `WHITE_NOISE`, enlarged by `zoom_factors` along its two axes."""
    affine_matrix = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 1) / zoom_factors[:, None]
    affine_matrix[:, 2] = rng.uniform(0.3, 0.7, 2) * WHITE_NOISE.shape
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(WHITE_NOISE, affine_matrix, shape[::-1], flags=flags, borderMode=cv2.BORDER_WRAP)


def _reflect_indices(indices: Indices, length: int) -> Indices:
    remainders = indices % (2 * length)
    return np.minimum(remainders, 2 * length - 1 - remainders)


def _compute_brightness(image: NDArray[np.uint8]) -> float:
    return max(1.0, float(image[:, ::8, ::8].mean()))
