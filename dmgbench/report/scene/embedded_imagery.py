"""Imagery embedded in the scene page: whole-scene previews and full-resolution crops of the sampled buildings."""

import io
from functools import partial
from pathlib import Path

import numpy as np
import PIL.Image
import shapely
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.threads import ParallelMap
from dmgbench.data.codecs import decode_jpeg, encode_jpeg
from dmgbench.geo.mapping.image_tiles import JPEG_QUALITY, Box, ImageTile, get_tile_paths
from dmgbench.results.scene import SCENE_JSON

# Above these thresholds images use a lower JPEG quality, to keep the page below email attachment limits.
PREVIEW_SIZE_THRESHOLD_BYTES = 2_500_000
SAMPLE_AREA_THRESHOLD_PX = 8_000_000
LOW_JPEG_QUALITY = 55

MIN_FRAME_PX, FRAME_MARGIN_PX = 128, 24
MAX_CROP_PX = 512
JPEG_BLOCK_PX = 16  # block-aligned crops can be re-encoded with almost no loss


def read_preview(preview_path: Path) -> bytes:
    """Read a preview image, recompressing it if it exceeds `PREVIEW_SIZE_THRESHOLD_BYTES`.

    Args:
        preview_path: JPEG preview written by the scene run.

    Returns:
        The JPEG bytes.

    Raises:
        DmgbenchError: If the file is missing or is not a JPEG.
    """
    try:
        with PIL.Image.open(preview_path, formats=["JPEG"]) as image:
            if preview_path.stat().st_size <= PREVIEW_SIZE_THRESHOLD_BYTES:
                return preview_path.read_bytes()
            buffer = io.BytesIO()
            image.save(buffer, "JPEG", quality=LOW_JPEG_QUALITY, optimize=True)
            return buffer.getvalue()
    except OSError as error:
        raise DmgbenchError(
            f"Cannot read {preview_path}: {error.strerror or error}. Keep {SCENE_JSON} in the directory of its run."
        ) from error


def compute_frame_sizes(building_bounds: NDArray[np.float64]) -> NDArray[np.float64]:
    """Compute the size of the square frame in which each building is displayed for labeling.

    Args:
        building_bounds: `(n, 4)` left, top, right and bottom of each building, in pixels.

    Returns:
        The side length of each frame, in pixels.
    """
    return np.fmax((building_bounds[:, 2:] - building_bounds[:, :2]).max(1) + 2 * FRAME_MARGIN_PX, MIN_FRAME_PX).round()


def extract_building_crops(
    output_directory: Path, tile_boxes: list[Box], building_bounds: NDArray[np.float64], parallel_map: ParallelMap
) -> list[ImageTile]:
    """Crop the frames of buildings from the full-resolution tiles.

    Args:
        output_directory: Output directory of the scene run.
        tile_boxes: Pixel boxes of the stored tiles.
        building_bounds: `(n, 4)` left, top, right and bottom of each building, in pixels.
        parallel_map: Map function that crops the tiles in parallel.

    Returns:
        One pre and post JPEG crop for each intersection of a frame with a tile.

    Raises:
        DmgbenchError: If a required tile is missing or corrupt.
    """
    centers = (building_bounds[:, :2] + building_bounds[:, 2:]) / 2
    frame_sizes = np.minimum(compute_frame_sizes(building_bounds), MAX_CROP_PX)[:, None]
    frame_boxes = np.hstack([centers - frame_sizes / 2, centers + frame_sizes / 2])
    jpeg_quality = JPEG_QUALITY if np.square(frame_sizes).sum() <= SAMPLE_AREA_THRESHOLD_PX else LOW_JPEG_QUALITY
    tile_tree = shapely.STRtree(shapely.box(*np.reshape(tile_boxes, (-1, 4)).T))
    frame_indices, tile_indices = tile_tree.query(shapely.box(*frame_boxes.T))
    tasks = [
        (tile_boxes[index], frame_boxes[frame_indices[tile_indices == index]]) for index in np.unique(tile_indices)
    ]
    return [
        crop for crops in parallel_map(partial(_crop_tile, output_directory, jpeg_quality), tasks) for crop in crops
    ]


def _crop_tile(output_directory: Path, jpeg_quality: int, task: tuple[Box, NDArray[np.float64]]) -> list[ImageTile]:
    tile_box, frame_boxes = task
    x, y, width, height = tile_box[0], tile_box[1], tile_box[2] - tile_box[0], tile_box[3] - tile_box[1]
    images = [_read_tile(path) for path in get_tile_paths(output_directory, tile_box)]
    block_coordinates = (frame_boxes - [x, y, x, y]) / JPEG_BLOCK_PX
    crop_boxes = np.hstack([np.floor(block_coordinates[:, :2]), np.ceil(block_coordinates[:, 2:])]) * JPEG_BLOCK_PX
    return [
        ImageTile(
            (x + left, y + top, x + right, y + bottom),
            [encode_jpeg(image[top:bottom, left:right], jpeg_quality) for image in images],
        )
        for left, top, right, bottom in crop_boxes.clip(0, [width, height, width, height]).astype(int).tolist()
        if left < right and top < bottom
    ]


def _read_tile(tile_path: Path) -> Image:
    try:
        return decode_jpeg(tile_path.read_bytes())
    except (OSError, ValueError) as error:
        raise DmgbenchError(
            f"{tile_path} is missing or corrupt. Restore it, or delete {tile_path.parent} to use only the previews."
        ) from error
