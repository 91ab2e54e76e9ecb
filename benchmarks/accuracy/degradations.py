"""Simulated image degradations to apply to clean pairs, because xBD has no labeled examples of them."""

from collections.abc import Callable

import cv2
import numpy as np

ImageTransform = Callable[[np.ndarray], np.ndarray]


def convert_to_uint8(pixels: np.ndarray) -> np.ndarray:
    return pixels.round().clip(0, 255).astype(np.uint8)


def preserve_nodata(transform: ImageTransform) -> ImageTransform:
    return lambda image: convert_to_uint8(transform(image.astype(np.float32))) * image.any(2, keepdims=True)


def generate_noise(image: np.ndarray, sigma: float) -> np.ndarray:
    return sigma * np.random.default_rng(0).standard_normal((*image.shape[:2], 1), np.float32)


def compute_center_distance(image: np.ndarray) -> np.ndarray:
    """Return each pixel's distance from the image center, scaled to 1 at the midpoint of each edge."""
    return np.hypot(*np.meshgrid(*(np.linspace(-1, 1, side_px, dtype=np.float32) for side_px in image.shape[1::-1])))


def build_night_transform(gain: float) -> ImageTransform:
    return preserve_nodata(lambda image: image * gain + generate_noise(image, 1))


def build_overlay_transform(opacity: float, color: tuple[int, int, int]) -> ImageTransform:
    return preserve_nodata(lambda image: image * (1 - opacity) + np.float32(color) * opacity)


def compute_cloud_opacity(image: np.ndarray) -> np.ndarray:
    return np.clip((1 - compute_center_distance(image)) / 0.7, 0, 1)


def add_cloud(image: np.ndarray) -> np.ndarray:
    opacity = compute_cloud_opacity(image)[..., None]
    return preserve_nodata(lambda pixels: pixels * (1 - opacity) + 235 * opacity)(image)


def build_shadow_transform(gain: float) -> ImageTransform:
    return preserve_nodata(
        lambda image: image * np.clip(gain + 8 * (compute_center_distance(image) - 0.6), gain, 1)[..., None]
    )


def add_white_margin(image: np.ndarray) -> np.ndarray:
    return np.where((np.arange(image.shape[1]) < image.shape[1] // 3)[:, None], np.uint8(255), image)


def convert_to_grayscale(image: np.ndarray) -> np.ndarray:
    return np.dstack([cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)] * 3)


def simulate_radar(image: np.ndarray) -> np.ndarray:
    return convert_to_uint8(
        convert_to_grayscale(image) * np.random.default_rng(0).gamma(4, 0.25, (*image.shape[:2], 1))
    )


def simulate_infrared(image: np.ndarray) -> np.ndarray:
    """Simulate a near-infrared, red and green composite, in which vegetation is bright in the first band."""
    red, green, blue = cv2.split(image.astype(np.float32))
    return convert_to_uint8(np.dstack([(red + green) / 2 + 1.5 * np.maximum(2 * green - red - blue, 0), red, green]))


def build_downsample_transform(resolution_m: float, interpolation: int = cv2.INTER_LINEAR) -> ImageTransform:
    def resample_image(image: np.ndarray) -> np.ndarray:
        downsampled_image = cv2.resize(
            image, None, fx=0.5 / resolution_m, fy=0.5 / resolution_m, interpolation=cv2.INTER_AREA
        )
        return cv2.resize(downsampled_image, image.shape[1::-1], interpolation=interpolation)

    return resample_image


def upsample_center(image: np.ndarray) -> np.ndarray:
    """Crop the center and upsample it to 0.15 m per pixel."""
    height, width = image.shape[:2]
    center_crop = image[int(0.35 * height) : int(0.65 * height), int(0.35 * width) : int(0.65 * width)]
    return cv2.resize(center_crop, (width, height), interpolation=cv2.INTER_CUBIC)


def apply_jpeg_compression(image: np.ndarray) -> np.ndarray:
    return cv2.imdecode(cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, 75))[1], cv2.IMREAD_COLOR)
