"""Sensor, atmosphere and compression augmentation for batches of RGB images in 0..1.

`data/degradations.py` has the fixed degradations of `eval --robustness`, which run on one image with OpenCV. These run
on the training device, on a whole batch at once, with random parameters for each image.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLUR_RADIUS_PX = 6
JPEG_BLOCK_PX = 8
# The quantization tables of ITU-T T.81, annex K, in row-major order.
LUMA_TABLE = (
    *(16, 11, 10, 16, 24, 40, 51, 61, 12, 12, 14, 19, 26, 58, 60, 55),
    *(14, 13, 16, 24, 40, 57, 69, 56, 14, 17, 22, 29, 51, 87, 80, 62),
    *(18, 22, 37, 56, 68, 109, 103, 77, 24, 35, 55, 64, 81, 104, 113, 92),
    *(49, 64, 78, 87, 103, 121, 120, 101, 72, 92, 95, 98, 112, 100, 103, 99),
)
CHROMA_TABLE = (17, 18, 24, 47, *[99] * 4, 18, 21, 26, 66, *[99] * 4, 24, 26, 56, *[99] * 5, 47, 66, *[99] * 38)
RGB_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))


class _JpegConstants(NamedTuple):
    dct_basis: Tensor
    rgb_to_ycbcr: Tensor
    ycbcr_to_rgb: Tensor
    luma_table: Tensor
    chroma_table: Tensor


def degrade_images(images: Tensor) -> Tensor:
    """Apply each degradation to its own random subset of `images`, using torch's global random generators.

    Args:
        images: Shape (n, 3, height, width), in 0..1. Both sides must be multiples of 16.

    Returns:
        A degraded copy, in 0..1. About a quarter of the images keep their sharpness and noise level.
    """
    degraded_images = images.clone()
    with torch.autocast(images.device.type, enabled=False):  # 16-bit floats cannot represent the DCT coefficients
        for subset_fraction, transform in (
            (0.4, _blur_randomly),
            (0.15, _sharpen_randomly),
            (0.75, _jitter_color),
            (0.12, _add_haze),
            (0.25, _add_noise),
            (0.3, _compress_randomly),
        ):
            # Stochastic rounding keeps the expected fraction in small batches.
            if subset_size := int(subset_fraction * len(images) + torch.rand(())):
                subset_indices = torch.randperm(len(images), device=images.device)[:subset_size]
                degraded_images[subset_indices] = transform(degraded_images[subset_indices])
    return degraded_images.clamp_(0, 1)


def apply_gaussian_blur(images: Tensor, sigma_x: Tensor, sigma_y: Tensor) -> Tensor:
    """Blur each image with its own Gaussian kernel, truncated at `BLUR_RADIUS_PX`.

    Args:
        images: Shape (n, 3, height, width).
        sigma_x: The horizontal standard deviation for each image, in pixels.
        sigma_y: The vertical standard deviation for each image, in pixels.

    Returns:
        The blurred images.
    """
    kernel_offsets_px = torch.arange(-BLUR_RADIUS_PX, BLUR_RADIUS_PX + 1, device=images.device)
    planes = F.pad(images, (BLUR_RADIUS_PX,) * 4, "reflect").flatten(0, 1)[None].contiguous()
    for sigma, kernel_shape in ((sigma_x, (1, -1)), (sigma_y, (-1, 1))):
        kernels = (-0.5 * (kernel_offsets_px / sigma.view(-1, 1)) ** 2).softmax(1).repeat_interleave(3, 0)
        planes = F.conv2d(planes, kernels.view(len(kernels), 1, *kernel_shape), groups=len(kernels))
    return planes.view(images.shape)


def apply_jpeg_compression(images: Tensor, jpeg_quality: Tensor) -> Tensor:
    """Simulate a round trip through baseline JPEG with 4:2:0 chroma subsampling.

    Args:
        images: Shape (n, 3, height, width), in 0..1. Both sides must be multiples of 16.
        jpeg_quality: The libjpeg quality for each image, from 1 to 100.

    Returns:
        The decoded images, which can slightly exceed 0..1.
    """
    constants = _get_jpeg_constants(images.device)
    table_scale = torch.where(jpeg_quality < 50, 50 / jpeg_quality, 2 - jpeg_quality / 50).view(-1, 1, 1, 1, 1)

    def quantize_blocks(planes: Tensor, quantization_table: Tensor) -> Tensor:
        blocks = F.pixel_unshuffle(planes[:, :, None], JPEG_BLOCK_PX).movedim(2, -1)
        step_sizes = (quantization_table * table_scale).round().clamp(1, 255)
        coefficients = (blocks @ constants.dct_basis.T / step_sizes).round() * step_sizes
        return F.pixel_shuffle((coefficients @ constants.dct_basis).movedim(-1, 2), JPEG_BLOCK_PX)[:, :, 0]

    ycbcr = torch.einsum("oc,nchw->nohw", constants.rgb_to_ycbcr, images.clamp(0, 1) * 255 - 128)
    luma = quantize_blocks(ycbcr[:, :1], constants.luma_table)
    chroma = quantize_blocks(F.avg_pool2d(ycbcr[:, 1:], 2), constants.chroma_table)
    ycbcr = torch.cat([luma, F.interpolate(chroma, scale_factor=2.0, mode="bilinear")], 1)
    return (torch.einsum("oc,nchw->nohw", constants.ycbcr_to_rgb, ycbcr) + 128) / 255


@cache
def _get_jpeg_constants(device: torch.device) -> _JpegConstants:
    indices = torch.arange(float(JPEG_BLOCK_PX))
    dct_basis = torch.cos((2 * indices + 1) * indices[:, None] * math.pi / (2 * JPEG_BLOCK_PX)) / 2
    dct_basis[0] /= math.sqrt(2)
    color_matrix = torch.tensor(RGB_TO_YCBCR)
    quantization_tables = map(torch.tensor, (LUMA_TABLE, CHROMA_TABLE))
    constants = torch.kron(dct_basis, dct_basis), color_matrix, color_matrix.inverse(), *quantization_tables
    return _JpegConstants(*(constant.to(device) for constant in constants))


def _sample_uniform(images: Tensor, min_value: float, max_value: float, channel_count: int = 1) -> Tensor:
    return images.new_empty(len(images), channel_count, 1, 1).uniform_(min_value, max_value)


def _sample_log_uniform(images: Tensor, min_value: float, max_value: float) -> Tensor:
    return _sample_uniform(images, math.log(min_value), math.log(max_value)).exp()


def _blur_randomly(images: Tensor) -> Tensor:
    sigma = _sample_log_uniform(images, 0.4, 2.4)
    return apply_gaussian_blur(images, *(sigma * _sample_uniform(images, 0.7, 1.3) for _ in range(2)))


def _sharpen_randomly(images: Tensor) -> Tensor:
    sigma = _sample_uniform(images, 0.7, 2.0)
    return torch.lerp(images, apply_gaussian_blur(images, sigma, sigma), -_sample_uniform(images, 0.2, 1.3))


def _jitter_color(images: Tensor) -> Tensor:
    saturation, contrast = _sample_uniform(images, 0.45, 1.5), _sample_log_uniform(images, 0.52, 1.65)
    gain = _sample_log_uniform(images, 0.55, 1.42) * _sample_uniform(images, 0.88, 1.12, 3)
    offset = _sample_uniform(images, -0.06, 0.1) + _sample_uniform(images, -0.025, 0.025, 3)
    gamma = _sample_log_uniform(images, 0.7, 1.42)
    images = torch.lerp(images.mean(1, keepdim=True), images, saturation)
    images = torch.lerp(images.mean((2, 3), keepdim=True), images, contrast)
    return torch.addcmul(offset, images, gain).clamp_(0, 1).pow_(gamma)


def _add_haze(images: Tensor) -> Tensor:
    opacity = F.interpolate(images.new_empty(len(images), 1, 3, 3).uniform_(), images.shape[2:], mode="bilinear")
    brightness = _sample_uniform(images, 0.6, 0.95).expand_as(images)
    return torch.lerp(images, brightness, opacity * _sample_uniform(images, 0.1, 0.7))


def _add_noise(images: Tensor) -> Tensor:
    return torch.addcmul(images, torch.randn_like(images), _sample_uniform(images, 0, 0.22) ** 2)


def _compress_randomly(images: Tensor) -> Tensor:
    return apply_jpeg_compression(images, _sample_log_uniform(images, 12, 90))
