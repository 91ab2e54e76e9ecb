"""The validation policy of each kind of job."""

from typing import Literal

from msgspec import Struct


class ValidationPolicy(Struct, frozen=True, kw_only=True):
    """Selects the validation steps for an image pair. Occlusion is detected under every policy.

    Attributes:
        coregister: Whether the offset of the post image is estimated and corrected.
        mask_unusable_regions: Whether grayscale regions, and regions copied from the pre image, are masked.
        validate_pair: Whether the pair as a whole is tested for color, resolution, duplication, location and order.
        validate_regions: Whether a scene window is tested by area for color, resolution, location and order.
        exhaustive_swap_check: Whether the swap check covers the area of a tile. Otherwise it starts from one crop.
        on_finding: "raise" raises an error, "mask" marks the pair as not assessed, and "record" classifies it anyway.
    """

    coregister: bool = True
    mask_unusable_regions: bool = True
    validate_pair: bool = True
    validate_regions: bool = False
    exhaustive_swap_check: bool = False
    on_finding: Literal["raise", "mask", "record"] = "mask"


SINGLE_PAIR_POLICY = ValidationPolicy(exhaustive_swap_check=True, on_finding="raise")
DIRECTORY_POLICY = ValidationPolicy()
# A scene is co-registered and validated on a sample, before its windows are read.
SCENE_WINDOW_POLICY = ValidationPolicy(coregister=False, validate_pair=False, validate_regions=True)
# `eval` scores the pixels as the dataset provides them, as the official scorer does.
EVALUATION_POLICY = ValidationPolicy(coregister=False, mask_unusable_regions=False, validate_pair=False)
