"""Mapping of cloud mask values to occlusion reasons."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Mask
from dmgbench.core.occlusion_reason import OcclusionReason

CLEAR = 0
type CloudCodes = tuple[tuple[int, int], ...]  # (mask value, occlusion reason or CLEAR); unlisted values are cloud

BINARY_CODES: CloudCodes = ((0, CLEAR),)
MAXAR_CODES: CloudCodes = ((0, OcclusionReason.NO_DATA), (1, CLEAR), (3, OcclusionReason.SHADOW))
UDM2_BAND_COUNT = 8
# The flags for shadow, heavy haze and cloud in Planet's mask. Buildings are visible under snow and light haze.
UDM2_REASONS_BY_BAND = {3: OcclusionReason.SHADOW, 5: OcclusionReason.CLOUD, 6: OcclusionReason.CLOUD}
_REASONS_BY_KEYWORD = {
    "notclear": OcclusionReason.CLOUD,
    "shadow": OcclusionReason.SHADOW,
    "nodata": OcclusionReason.NO_DATA,
    "clear": CLEAR,
    "nocloud": CLEAR,
    "cloudfree": CLEAR,
}


def infer_cloud_codes(mask_values: NDArray) -> CloudCodes:
    """Infer the encoding of a cloud mask. An incorrect encoding would mask clear pixels.

    Args:
        mask_values: Pixel values of the mask.

    Returns:
        `MAXAR_CODES` if the maximum is 2 or 3 and 1 is more frequent than 0, otherwise `BINARY_CODES`.
    """
    is_multiclass = mask_values.max() in (2, 3)
    return MAXAR_CODES if is_multiclass and np.sum(mask_values == 1) > np.sum(mask_values == 0) else BINARY_CODES


def parse_cloud_codes(class_names_by_value: Mapping[int, str]) -> CloudCodes | None:
    """Derive the encoding of a cloud mask from its class names.

    Args:
        class_names_by_value: Class name for each mask value.

    Returns:
        The encoding, or None if no class denotes clear ground.
    """
    names_by_value = {value: "".join(filter(str.isalpha, name.lower())) for value, name in class_names_by_value.items()}
    codes = tuple(
        (
            value,
            next((reason for keyword, reason in _REASONS_BY_KEYWORD.items() if keyword in name), OcclusionReason.CLOUD),
        )
        for value, name in names_by_value.items()
    )
    return codes if any(reason == CLEAR for _, reason in codes) else None


def decode_cloud_mask(mask_values: NDArray, codes: CloudCodes) -> Mask:
    """Convert cloud mask values to occlusion reasons.

    Args:
        mask_values: Pixel values of the mask.
        codes: Encoding of the mask. Unlisted values are cloud.

    Returns:
        The reason code of each pixel; 0 where it is clear.
    """
    occlusion_reasons = np.full(mask_values.shape, OcclusionReason.CLOUD, np.uint8)
    for value, reason in codes:
        occlusion_reasons[mask_values == value] = reason
    return occlusion_reasons


def is_udm2_mask(band_values: NDArray) -> bool:
    """Check whether pixels are in the format of Planet's Usable Data Mask (UDM2).

    Args:
        band_values: Pixel values, with the band as the first axis.

    Returns:
        True if there are eight bands, of which the first six are binary flags.
    """
    return len(band_values) == UDM2_BAND_COUNT and bool(np.isin(band_values[:6], (0, 1)).all())


def decode_udm2_mask(band_values: NDArray) -> Mask:
    """Convert a UDM2 mask to occlusion reasons.

    Args:
        band_values: Values of the bands in `UDM2_REASONS_BY_BAND`, with the band as the first axis.

    Returns:
        The reason code of each pixel; 0 where it is clear.
    """
    return np.select(list(band_values == 1), list(UDM2_REASONS_BY_BAND.values()), CLEAR).astype(np.uint8)
