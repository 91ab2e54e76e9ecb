"""The robustness suite: image degradations that occur in real imagery, each at three severity levels."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Image
from dmgbench.core.nodata import detect_black_nodata
from dmgbench.data.codecs import decode_jpeg, encode_jpeg

HAZE_LEVEL = 200


def _translate_image(image: Image, distance_px: float, rng: np.random.Generator) -> NDArray[Any]:
    angle_rad = rng.uniform(0, 2 * np.pi)
    # A subpixel translation would also blur the image.
    translation_matrix = np.array(
        [[1, 0, round(distance_px * np.cos(angle_rad))], [0, 1, round(distance_px * np.sin(angle_rad))]], np.float64
    )
    return cv2.warpAffine(
        image, translation_matrix, image.shape[1::-1], flags=cv2.INTER_NEAREST, borderMode=cv2.BORDER_REFLECT
    )


def _blur_image(image: Image, sigma_px: float, _: np.random.Generator) -> NDArray[Any]:
    return cv2.GaussianBlur(image, (0, 0), sigma_px)


def _reduce_resolution(image: Image, downscale_factor: float, _: np.random.Generator) -> NDArray[Any]:
    size_px = image.shape[1::-1]
    downsampled_image = cv2.resize(
        image, [max(1, round(side_px / downscale_factor)) for side_px in size_px], interpolation=cv2.INTER_AREA
    )
    return cv2.resize(downsampled_image, size_px, interpolation=cv2.INTER_LINEAR)


def _darken_image(image: Image, darkening_percent: float, _: np.random.Generator) -> NDArray[Any]:
    return image * np.float32(1 - darkening_percent / 100)


def _add_haze(image: Image, opacity_percent: float, _: np.random.Generator) -> NDArray[Any]:
    return image * np.float32(1 - opacity_percent / 100) + HAZE_LEVEL * opacity_percent / 100


def _add_color_cast(image: Image, gain_percent: float, rng: np.random.Generator) -> NDArray[Any]:
    """Increase the gain of one band and decrease that of another."""
    return image * (1 + rng.permutation([-1, 0, 1]) * gain_percent / 100).astype(np.float32)


def _add_noise(image: Image, sigma: float, rng: np.random.Generator) -> NDArray[Any]:
    return image + sigma * rng.standard_normal(image.shape, np.float32)


def _add_jpeg_artifacts(image: Image, quality: float, _: np.random.Generator) -> NDArray[Any]:
    return decode_jpeg(encode_jpeg(image, int(quality)))


@dataclass(frozen=True)
class _DegradationSpec:
    transform: Callable[[Image, float, np.random.Generator], NDArray[Any]]
    amounts: tuple[float, float, float]
    setting_format: str
    applies_to_pre: bool = False  # if False, only the post image is degraded; its conditions are less controlled


_SPECS = {
    "misregistration": _DegradationSpec(_translate_image, (4, 8, 16), "{} px"),
    "blur": _DegradationSpec(_blur_image, (1, 2, 4), "sigma {} px"),
    "coarser-pixels": _DegradationSpec(_reduce_resolution, (2, 3, 4), "{} times", applies_to_pre=True),
    "darkness": _DegradationSpec(_darken_image, (25, 50, 75), "{}% darker"),
    "haze": _DegradationSpec(_add_haze, (20, 40, 60), "{}% grey"),
    "colour-cast": _DegradationSpec(_add_color_cast, (10, 20, 30), "{}% gain"),
    "noise": _DegradationSpec(_add_noise, (5, 10, 20), "sigma {}"),
    "jpeg": _DegradationSpec(_add_jpeg_artifacts, (50, 25, 10), "quality {}", applies_to_pre=True),
}


@dataclass(frozen=True)
class Degradation:
    kind: str
    level: int  # severity, from 1 (lowest) to 3 (highest)

    @property
    def amount(self) -> float:
        return _SPECS[self.kind].amounts[self.level - 1]

    @property
    def setting(self) -> str:
        return _SPECS[self.kind].setting_format.format(self.amount)

    def apply(self, pre_image: Image, post_image: Image, tile_name: str) -> tuple[Image, Image]:
        """Degrade an image pair.

        Args:
            pre_image: Pre-disaster RGB uint8 array of shape (height, width, 3).
            post_image: Post-disaster array of the same shape.
            tile_name: Seeds the random generator, so all models and levels get the same direction, cast and noise.

        Returns:
            The degraded (pre, post) images. Most degradations return `pre_image` unchanged.
        """
        spec = _SPECS[self.kind]
        rng = np.random.default_rng(zlib.crc32(tile_name.lower().encode()))

        def degrade_image(image: Image) -> Image:
            pixels = spec.transform(image, self.amount, rng).round().clip(0, 255).astype(np.uint8)
            pixels[detect_black_nodata(image) > 0] = 0  # preserve nodata
            return pixels

        return degrade_image(pre_image) if spec.applies_to_pre else pre_image, degrade_image(post_image)


ROBUSTNESS_SUITE = tuple(Degradation(kind, level) for kind in _SPECS for level in (1, 2, 3))
