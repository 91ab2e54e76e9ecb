"""Reading of class index masks."""

from contextlib import suppress
from pathlib import Path

import kornia_rs
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Damage, Mask
from dmgbench.core.errors import DmgbenchError
from dmgbench.data.images import PNG_BIT_DEPTH_OFFSET, open_image

MIN_DISPLAY_INTENSITY = 16  # a gray palette darker than this stores class indices, not display colors


def read_class_indices(path: Path) -> NDArray[np.generic]:
    """Read a single-band mask without validating its values.

    Args:
        path: Mask file. A color palette yields its indices, and three equal bands are read as one.

    Returns:
        A (height, width) array.

    Raises:
        DmgbenchError: If the file is unreadable or is a color image.
    """
    with open_image(path) as (image, content):
        if image.format == "PNG" and image.mode == "L" and content[PNG_BIT_DEPTH_OFFSET] == 8:
            # kornia-rs decodes masks 10 times faster than Pillow. If it raises, Pillow retries and reports the error.
            with suppress(Exception):
                return np.asarray(kornia_rs.io.decode_image_png_u8(content, image.size[::-1], "mono"))[..., 0]
        pixels = np.asarray(image.convert("L") if image.mode == "1" or _has_values_in_palette(image) else image)
    if pixels.ndim == 2:
        return pixels
    if pixels.shape[2] > 2 and (pixels[..., :3] != pixels[..., :1]).any():
        raise DmgbenchError(
            f"{path} is a colour image, but masks store class indices in a single band. Save the class indices instead."
        )
    return pixels[..., 0]


def _has_values_in_palette(image: PIL.Image.Image) -> bool:
    """Return whether `image` stores its mask values as palette gray levels, as PNG optimizers do."""
    if image.mode != "P":
        return False
    used_indices = np.flatnonzero(image.histogram())
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    if used_indices[-1] >= len(palette):
        return False
    colors = palette[used_indices]
    gray_levels = colors[:, 0]
    if not palette.any() or (colors != gray_levels[:, None]).any() or len(set(gray_levels)) < len(used_indices):
        return False
    return bool(
        gray_levels.max() < MIN_DISPLAY_INTENSITY or gray_levels.tolist() == [255, 0]
    )  # [255, 0] is a binary palette whose index 0 is white


def read_damage_mask(path: Path) -> Mask:
    """Read a damage mask.

    Args:
        path: Single-band image with `Damage` values from 0 to 4.

    Returns:
        A uint8 array of `Damage` values.

    Raises:
        DmgbenchError: If the file is unreadable or contains a value other than 0 to 4.
    """
    pixels = read_class_indices(path)
    check_range(pixels, path, "damage masks use 0 to 4")
    return np.ascontiguousarray(pixels, np.uint8)


def read_building_mask(path: Path) -> Mask:
    """Read a building mask.

    As in the official scorer, the values 1 to 4 denote buildings, as does the nonzero value of a binary mask.

    Args:
        path: Mask file.

    Returns:
        A uint8 array of 0 and 1.

    Raises:
        DmgbenchError: If the file is unreadable or uses neither encoding.
    """
    pixels = read_class_indices(path)
    max_value = pixels.max().item()
    building_mask = pixels != 0
    if max_value < 1 or max_value > Damage.DESTROYED:
        check_range(
            pixels[building_mask & (pixels != max_value)], path, "building masks use 0 and one other value", max_value=0
        )
    return building_mask.view(np.uint8)


def check_range(pixels: NDArray, path: Path, requirement: str, max_value: int = Damage.DESTROYED) -> None:
    """Check that all mask values are integers from 0 to `max_value`.

    Args:
        pixels: Mask values.
        path: Mask file, for the error message.
        requirement: Clause that describes the valid values in the error message.
        max_value: Largest valid value.

    Raises:
        DmgbenchError: If a value is invalid.
    """
    if pixels.dtype == np.uint8 and pixels.max(initial=0) <= max_value:
        return
    invalid_values = np.setdiff1d(pixels, range(max_value + 1))
    if invalid_values.size:
        raise DmgbenchError(
            f"{path} contains the value {invalid_values[0]}, but {requirement}. "
            "Save class indices, not colors or probabilities."
        )
