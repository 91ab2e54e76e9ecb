"""Detection of unusable regions in a mosaic: gaps filled with pre-disaster imagery, and grayscale strips."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.morphology import apply_opening, create_square_kernel, dilate_mask, resize_mask
from dmgbench.core.nodata import MAX_BLACK_RGB, MIN_WHITE_RGB
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.validation.alignment import PixelOffset, undo_offset

SAMPLING_STRIDE_PX, NOISE_BLOCK_PX = 8, 32  # row stride, and the side of the blocks in which noise is compared
# Noise agreement over 48 m is at most 0.28 in training tiles, and about 0.6 for a resampled duplicate.
MIN_DUPLICATE_AGREEMENT, MAX_DISTINCT_AGREEMENT = 0.5, 0.28
MIN_DISTINCT_FRACTION = 0.15  # fraction of the textured area in which the noise must be uncorrelated
MIN_GRAYSCALE_WIDTH = 25  # in strides (100 m); no training tile has a pure gray region 60 m wide

type BoolMask = NDArray[np.bool_]


def are_distinct_acquisitions(samples: Sequence[tuple[Image, Image]]) -> bool:
    """Test whether the images are separate acquisitions, the only case in which a duplicate region is an error.

    A locally retouched image is a duplicate everywhere else, and must not be masked.

    Args:
        samples: (pre, post) samples of the pair.

    Returns:
        True if the noise is uncorrelated in more than `MIN_DISTINCT_FRACTION` of the textured area.
    """
    agreements = [_smooth_agreement(_compute_noise_agreement(*sample)).ravel() for sample in samples]
    valid_agreements = np.concatenate(
        [np.zeros(0), *(noise_agreement[~np.isnan(noise_agreement)] for noise_agreement in agreements)]
    )
    return bool(
        np.count_nonzero(valid_agreements < MAX_DISTINCT_AGREEMENT) > MIN_DISTINCT_FRACTION * len(valid_agreements)
    )


def mask_unusable_regions(
    occlusion_mask: Mask, pre_image: Image, post_image: Image, detect_duplicates: bool | None, offset: PixelOffset
) -> Mask:
    """Add grayscale and duplicate regions to an occlusion mask.

    Args:
        occlusion_mask: Reason code of each pixel. Nonzero codes are preserved.
        pre_image: Pre-disaster RGB uint8 array of shape (height, width, 3).
        post_image: Post image, already translated to undo `offset`.
        detect_duplicates: Whether to mask regions of `post_image` that are copied from `pre_image`. None does so if
            `are_distinct_acquisitions` is true for the pair.
        offset: Offset that was undone. A duplicate region may have been translated with the image.

    Returns:
        The combined mask. The input is not modified.
    """
    # The masks are combined with XOR, because a region that is gray on both dates may be in natural color.
    masks_by_reason = {
        OcclusionReason.GREY: apply_opening(
            _detect_grayscale_regions(post_image) ^ _detect_grayscale_regions(pre_image), 5
        )
    }
    if detect_duplicates is not False:
        duplicate_mask = _detect_duplicate_regions(pre_image, post_image)
        if offset.distance_m:
            duplicate_mask |= _detect_duplicate_regions(undo_offset(pre_image, offset), post_image)
        if duplicate_mask.any() and (detect_duplicates or are_distinct_acquisitions([(pre_image, post_image)])):
            masks_by_reason[OcclusionReason.SAME_PIXELS] = duplicate_mask
    for reason, region_mask in masks_by_reason.items():
        if region_mask.any():
            occlusion_mask = np.where(
                occlusion_mask > 0, occlusion_mask, resize_mask(region_mask, occlusion_mask.shape) * np.uint8(reason)
            )
    return occlusion_mask


def _detect_grayscale_regions(image: Image) -> BoolMask:
    red, green, blue = (
        np.ascontiguousarray(image[::SAMPLING_STRIDE_PX, ::SAMPLING_STRIDE_PX, band_index]) for band_index in range(3)
    )
    grayscale_mask = apply_opening(cv2.max(cv2.absdiff(red, green), cv2.absdiff(green, blue)) <= 1, MIN_GRAYSCALE_WIDTH)
    if not grayscale_mask.any() or min(grayscale_mask.shape) < MIN_GRAYSCALE_WIDTH:
        return np.zeros_like(grayscale_mask)
    flat_mask = cv2.morphologyEx(green, cv2.MORPH_GRADIENT, create_square_kernel(3)) == 0
    # Nodata, constant fill and saturated pixels have equal bands, but are not grayscale imagery.
    blank_mask = apply_opening(flat_mask | (green <= MAX_BLACK_RGB[0]) | (green >= MIN_WHITE_RGB[0]), 3)
    return grayscale_mask & ~dilate_mask(blank_mask, 2)


def _detect_duplicate_regions(pre_image: Image, post_image: Image) -> BoolMask:
    noise_agreement = _compute_noise_agreement(pre_image, post_image)
    seed_mask = apply_opening(_smooth_agreement(noise_agreement) > MIN_DUPLICATE_AGREEMENT, 3)
    return (
        dilate_mask(seed_mask, 2) & dilate_mask(noise_agreement > MIN_DUPLICATE_AGREEMENT, 1)
        if seed_mask.any()
        else seed_mask
    )


def _compute_noise_agreement(pre_image: Image, post_image: Image) -> NDArray[np.float32]:
    """Return the sign agreement of second derivatives per block: 1 if identical, 0 if random, NaN if either is flat."""
    block_grid_size = max(pre_image.shape[1] // NOISE_BLOCK_PX, 1), max(len(pre_image) // NOISE_BLOCK_PX, 1)
    pre_derivative, post_derivative = (
        cv2.Sobel(np.ascontiguousarray(image[::SAMPLING_STRIDE_PX, :, 1]), cv2.CV_32F, 2, 0, ksize=1)
        for image in (pre_image, post_image)
    )
    signs = np.sign(pre_derivative * post_derivative)
    mean_sign, nonzero_fraction = (
        cv2.resize(sign_map, block_grid_size, interpolation=cv2.INTER_AREA) for sign_map in (signs, np.abs(signs))
    )
    return np.asarray(mean_sign / np.where(nonzero_fraction > 0.25, nonzero_fraction, np.nan), np.float32)


def _smooth_agreement(noise_agreement: NDArray[np.float32]) -> NDArray[np.float32]:
    mean_agreement = cv2.blur(np.nan_to_num(noise_agreement), (3, 3))
    return np.where(np.isnan(noise_agreement), np.nan, mean_agreement).astype(np.float32)
