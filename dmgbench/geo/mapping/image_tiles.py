"""Imagery for the HTML report: a scene preview, and full-resolution JPEG tiles around buildings."""

import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.files import write_bytes
from dmgbench.core.windows import Window
from dmgbench.data.codecs import encode_jpeg
from dmgbench.geo.grid import Area, Grid, clip_area, expand_area, get_area_shape

PREVIEW_PX = 4096
TILE_DIRECTORY_NAME = "report-tiles"
TILE_PX = 512
CONTEXT_PX = 48  # context around a building; read bounds extend at least this far past a seam
JPEG_QUALITY = 80
PHASES = ("pre", "post")

type Box = tuple[int, int, int, int]  # left, top, right and bottom in grid pixels

_TILE_NAME_PATTERN = re.compile(r"(\d+)_(\d+)_(\d+)_(\d+)_post\.jpg")


@dataclass(frozen=True)
class ImageTile:
    box: Box
    jpegs: list[bytes]  # pre and post


def compute_preview_factor(grid: Grid) -> int:
    """Compute the downscale factor of the previews.

    Args:
        grid: Common pixel grid of the pre and post scenes.

    Returns:
        The smallest power of two that reduces both sides to at most `PREVIEW_PX`.
    """
    return 1 << (-(-max(grid.width, grid.height) // PREVIEW_PX) - 1).bit_length()


def to_preview_area(area: Area, downscale_factor: int) -> Area:
    """Convert a grid area to preview pixels.

    Args:
        area: Row and column slices of the grid.
        downscale_factor: Grid pixels per preview pixel.

    Returns:
        The row and column slices of the preview.
    """
    rows, columns = (slice(-(-span.start // downscale_factor), -(-span.stop // downscale_factor)) for span in area)
    return rows, columns


def build_window_previews(window: Window, images: list[Image], downscale_factor: int) -> list[np.ndarray]:
    """Crop a window's images to its write bounds and downscale them.

    Args:
        window: Window bounds on the grid.
        images: Images that cover the read bounds.
        downscale_factor: Grid pixels per preview pixel.

    Returns:
        One preview per image, or an empty list if the window covers no preview pixel.
    """
    preview_size = get_area_shape(to_preview_area(window.write_bounds, downscale_factor))[::-1]
    write_area = window.relative_write_bounds
    return [
        cv2.resize(image[write_area], preview_size, interpolation=cv2.INTER_AREA)
        for image in images
        if min(preview_size)
    ]


def encode_window_tiles(window: Window, pre_image: Image, post_image: Image, building_mask: Mask) -> list[ImageTile]:
    """Encode the tiles in a window's write bounds that are within `CONTEXT_PX` of a building.

    Args:
        window: Window bounds on the grid.
        pre_image: Pre image for the read bounds.
        post_image: Post image for the read bounds.
        building_mask: Binary building mask for the read bounds.

    Returns:
        The tiles, each with a pre and a post JPEG.
    """
    top, left = (span.start for span in window.read_bounds)
    mask_bounds, tiles = np.s_[0 : len(building_mask), 0 : building_mask.shape[1]], []
    for rows, columns in product(*map(_split_span, window.relative_write_bounds)):
        if building_mask[clip_area(expand_area((rows, columns), CONTEXT_PX), mask_bounds)].any():
            box = (left + columns.start, top + rows.start, left + columns.stop, top + rows.stop)
            jpegs = [encode_jpeg(image[rows, columns], JPEG_QUALITY) for image in (pre_image, post_image)]
            tiles.append(ImageTile(box, jpegs))
    return tiles


def write_tile(output_directory: Path, tile: ImageTile) -> None:
    """Write the pre and post JPEG files of a tile.

    Args:
        output_directory: Directory that contains the run's output files.
        tile: Bounds and encoded JPEG data of the tile.

    Raises:
        DmgbenchError: If a file cannot be written.
    """
    for path, jpeg_bytes in zip(get_tile_paths(output_directory, tile.box), tile.jpegs, strict=True):
        write_bytes(path, jpeg_bytes)


def get_tile_paths(output_directory: Path, box: Box) -> list[Path]:
    """Return the file paths of a tile. templates/scene/imagery.js builds the same names.

    Args:
        output_directory: Directory that contains the run's output files.
        box: Left, top, right and bottom of the tile, in grid pixels.

    Returns:
        The pre path and the post path.
    """
    return [output_directory / TILE_DIRECTORY_NAME / "{}_{}_{}_{}_{}.jpg".format(*box, phase) for phase in PHASES]


def list_tile_boxes(output_directory: Path) -> list[Box]:
    """List the tiles on disk.

    Args:
        output_directory: Directory that contains the run's output files.

    Returns:
        The sorted tile bounds, parsed from the file names.
    """
    matches = (
        _TILE_NAME_PATTERN.fullmatch(path.name) for path in (output_directory / TILE_DIRECTORY_NAME).glob("*.jpg")
    )
    return sorted((int(match[1]), int(match[2]), int(match[3]), int(match[4])) for match in matches if match)


def remove_tiles(output_directory: Path) -> None:
    """Delete all image tiles of a run.

    Args:
        output_directory: Directory that contains the run's output files.
    """
    for box in list_tile_boxes(output_directory):
        for path in get_tile_paths(output_directory, box):
            path.unlink(missing_ok=True)


def _split_span(span: slice) -> list[slice]:
    """Split `span` into nearly equal slices of at most `TILE_PX`, which avoids very narrow tiles."""
    span_px = span.stop - span.start
    tile_px = -(-span_px // -(-span_px // TILE_PX))
    return [slice(start, min(start + tile_px, span.stop)) for start in range(span.start, span.stop, tile_px)]
