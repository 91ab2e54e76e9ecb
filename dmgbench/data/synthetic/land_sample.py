"""Synthetic land cover in LoveDA's layout. Its two areas differ in haze and class distribution."""

from itertools import product
from pathlib import Path

import cv2
import numpy as np

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.events import is_synthetic_tile
from dmgbench.core.output_files import open_output_writer
from dmgbench.data.codecs import encode_png
from dmgbench.data.loveda.tiles import AREAS, CLASSES, find_image_files
from dmgbench.data.synthetic.sample import FIRST_ID

CLASS_COLORS = np.array(
    [(120, 120, 110), (190, 90, 80), (200, 200, 200), (50, 80, 150), (190, 160, 90), (40, 90, 50), (110, 180, 70)]
)
CLASS_WEIGHTS = {"rural": (3, 2, 2, 3, 2, 4, 4), "urban": (4, 4, 3, 3, 2, 2, 2)}  # each tuple sums to 20
HAZE_RANGES = {"rural": (0.0, 0.1), "urban": (0.1, 0.5)}  # minimum and maximum haze opacity of a tile
HAZE_COLOR = np.array((190, 200, 230))
PARCELS_PER_SIDE = 4
MIN_SIZE_PX, MAX_SIZE_PX = 32, 4096


def generate_land_tile(seed: int, size_px: int, area: str) -> tuple[Image, Mask]:
    """Generate a tile of single-class parcels with one nodata corner.

    Args:
        seed: Determines the parcel layout, the classes and the haze.
        size_px: Image side in pixels.
        area: `rural` or `urban`.

    Returns:
        The RGB image and its class mask.
    """
    rng = np.random.default_rng(seed)
    parcel_classes = rng.choice(
        len(CLASSES), (PARCELS_PER_SIDE, PARCELS_PER_SIDE), p=np.array(CLASS_WEIGHTS[area]) / 20
    )
    class_indices = cv2.resize(parcel_classes.astype(np.uint8), (size_px, size_px), interpolation=cv2.INTER_NEAREST)
    class_indices = np.roll(class_indices, rng.integers(size_px, size=2).tolist(), (0, 1))
    haze_opacity = rng.uniform(*HAZE_RANGES[area])
    pixel_colors = (
        (1 - haze_opacity) * CLASS_COLORS[class_indices.astype(np.intp)]
        + haze_opacity * HAZE_COLOR
        + rng.normal(0, 8, (size_px, size_px, 3))
    )
    image, mask = pixel_colors.clip(0, 255).astype(np.uint8), np.asarray(class_indices + 1, np.uint8)
    image[: size_px // 16, : size_px // 16] = mask[: size_px // 16, : size_px // 16] = 0
    return image, mask


def write_land_sample(output_directory: Path, tile_count: int = 12, size_px: int = 256, seed: int = 0) -> list[str]:
    """Write synthetic tiles, distributed over the Urban and Rural directories of Train and Val.

    Args:
        output_directory: Root directory, in which the split directories are created.
        tile_count: Total over all splits and areas; at least 1.
        size_px: Image side in pixels.
        seed: Non-negative random seed.

    Returns:
        The tile names.

    Raises:
        DmgbenchError: If an argument is out of range, or `output_directory` has non-synthetic data or is unwritable.
    """
    if tile_count < 1 or seed < 0 or not MIN_SIZE_PX <= size_px <= MAX_SIZE_PX:
        raise DmgbenchError(
            f"Cannot generate {tile_count} tiles of {size_px} px with seed {seed}. "
            f"Specify 1 or more, of {MIN_SIZE_PX} to {MAX_SIZE_PX} px, and a seed of 0 or more."
        )
    if output_directory.is_dir() and (
        non_synthetic_paths := [path for path in find_image_files(output_directory) if not is_synthetic_tile(path.stem)]
    ):
        raise DmgbenchError(
            f"{output_directory} contains real data ({non_synthetic_paths[0].name}). "
            "Write the sample to a new directory."
        )
    split_area_pairs = list(product(("Train", "Val"), AREAS))
    tile_names = [str(FIRST_ID + index) for index in range(tile_count)]
    with open_output_writer(output_directory) as writer:
        for index, tile_name in enumerate(tile_names):
            split, area = split_area_pairs[index % len(split_area_pairs)]
            for subdirectory, pixels in zip(
                ("images_png", "masks_png"), generate_land_tile(seed * FIRST_ID + index, size_px, area), strict=True
            ):
                writer.write_bytes(
                    output_directory / split / area.title() / subdirectory / f"{tile_name}.png", encode_png(pixels)
                )
    return tile_names
