"""A disk cache of decoded training tiles, which are read through memory mapping."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Mask
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import get_file_signatures, write_atomically
from dmgbench.core.identity import compute_fingerprint
from dmgbench.data.error_collection import map_collecting_errors
from dmgbench.data.images import Size, check_image, read_image
from dmgbench.data.xbd.file_names import FileRole
from dmgbench.data.xbd.ground_truth import GroundTruth, read_ground_truth
from dmgbench.data.xbd.label_files import read_label
from dmgbench.data.xbd.splits import is_post_only
from dmgbench.data.xbd.tiles import Tile, check_images, load_images
from dmgbench.models.losses import INTERIOR, UNCLASSIFIED

GRID_STRIDE_PX = 8
MIN_FREE_DISK_BYTES = 5 * 2**30  # with less free space, tiles are decoded on every access
CACHE_VERSION = 1
type Planes = NDArray[np.uint8]  # (7, height, width): pre RGB, post RGB and the labels


@dataclass(frozen=True)
class TrainingTile:
    """The size and class statistics that crop sampling needs without decoding a tile's images."""

    source: Tile
    size: Size  # height and width of the label mask
    half_size: bool  # whether the images have half the resolution of the label mask, and are upscaled
    class_point_counts: tuple[int, ...]  # grid points (GRID_STRIDE_PX apart) in each class from 1 to UNCLASSIFIED


class TileStore:
    def __init__(self, cache_directory: Path) -> None:
        self.cache_directory = cache_directory
        self._tiles_by_name: dict[str, TrainingTile] = {}
        self._mapped_planes: dict[str, Planes] = {}

    def index_tiles(self, tiles: Sequence[Tile]) -> list[TrainingTile]:
        """Validate the files of each tile and collect its metadata.

        Args:
            tiles: Labeled tiles.

        Returns:
            One `TrainingTile` per tile, in order.

        Raises:
            DmgbenchError: If any file is invalid. The errors of all tiles are reported together.
        """
        for training_tile in map_collecting_errors(
            _inspect_tile, [tile for tile in tiles if tile.name not in self._tiles_by_name]
        ):
            self._tiles_by_name[training_tile.source.name] = training_tile
        return [self._tiles_by_name[tile.name] for tile in tiles]

    def load_planes(self, training_tile: TrainingTile) -> Planes:
        """Load a tile from the cache, decoding and caching it if necessary.

        Args:
            training_tile: Tile returned by `index_tiles`.

        Returns:
            The pre RGB, post RGB and label planes. A post-only tile has its post image in the pre planes too.

        Raises:
            DmgbenchError: If a file cannot be decoded or the cache cannot be written.
        """
        tile_name = training_tile.source.name
        if tile_name in self._mapped_planes:
            return self._mapped_planes[tile_name]
        source_paths = [path.resolve() for paths in training_tile.source.files.values() for path in paths]
        cache_key = compute_fingerprint(CACHE_VERSION, source_paths, get_file_signatures(*source_paths))[:32]
        cache_path = self.cache_directory / f"{cache_key}.tile"
        shape = (7, *training_tile.size)
        if cache_path.is_file() and (size_bytes := cache_path.stat().st_size) == np.prod(shape):
            # Unlike `np.memmap`, this mapping holds no file descriptor, so thousands of them can stay open.
            planes = (
                torch.from_file(str(cache_path), shared=False, size=size_bytes, dtype=torch.uint8).view(shape).numpy()
            )
            self._mapped_planes[tile_name] = planes
            return planes
        planes = _decode_planes(training_tile)
        if self._has_free_space():
            with write_atomically(cache_path) as temporary_path:
                temporary_path.write_bytes(planes.data)
        return planes

    def delete_cache(self) -> None:
        """Unmap the tiles and delete the cache directory, which other processes may be deleting too."""
        self._mapped_planes.clear()
        shutil.rmtree(self.cache_directory, ignore_errors=True)

    def _has_free_space(self) -> bool:
        existing_directory = next(
            directory
            for directory in (self.cache_directory.absolute(), *self.cache_directory.absolute().parents)
            if directory.exists()
        )
        return shutil.disk_usage(existing_directory).free > MIN_FREE_DISK_BYTES


def subsample_classes(labels: Mask) -> Mask:
    """Sample a label plane on a grid with a spacing of `GRID_STRIDE_PX`.

    Args:
        labels: Label plane of a tile.

    Returns:
        The class at each grid point, without the `INTERIOR` flag.
    """
    return labels[GRID_STRIDE_PX // 2 :: GRID_STRIDE_PX, GRID_STRIDE_PX // 2 :: GRID_STRIDE_PX] % INTERIOR


def _inspect_tile(tile: Tile) -> TrainingTile:
    image_size = check_image(tile.require_path(FileRole.POST_IMAGE)) if is_post_only(tile) else check_images(tile)
    try:
        ground_truth = read_ground_truth(tile, (tile.require_path(FileRole.POST_IMAGE), image_size))
    except DmgbenchError:
        ground_truth = read_ground_truth(tile)
        if not ground_truth.damage.shape == ground_truth.buildings.shape == (2 * image_size[0], 2 * image_size[1]):
            raise
    point_counts = np.bincount(subsample_classes(_build_class_mask(ground_truth)).ravel(), minlength=UNCLASSIFIED + 1)[
        1:
    ]
    height, width = ground_truth.damage.shape
    return TrainingTile(tile, (height, width), (height, width) != image_size, tuple(point_counts.tolist()))


def _decode_planes(training_tile: TrainingTile) -> Planes:
    tile = training_tile.source
    images = [read_image(tile.require_path(FileRole.POST_IMAGE))] * 2 if is_post_only(tile) else load_images(tile)
    planes = np.empty((7, *training_tile.size), np.uint8)
    for first_plane, image in zip((0, 3), images, strict=True):
        planes[first_plane : first_plane + 3] = cv2.resize(
            image, training_tile.size[::-1], interpolation=cv2.INTER_CUBIC
        ).transpose(2, 0, 1)
    ground_truth = read_ground_truth(tile, (tile.require_path(FileRole.POST_IMAGE), training_tile.size))
    planes[6] = _build_class_mask(ground_truth) + INTERIOR * _build_interior_mask(tile, ground_truth.buildings)
    return planes


def _build_class_mask(ground_truth: GroundTruth) -> Mask:
    return np.where(ground_truth.damage > 0, ground_truth.damage, np.uint8(UNCLASSIFIED)) * (ground_truth.buildings > 0)


def _build_interior_mask(tile: Tile, building_mask: Mask) -> Mask:
    """Erode the building mask. Label polygons, if available, also separate adjacent buildings."""
    eroded_mask = cv2.erode(building_mask, np.ones((3, 3), np.uint8))
    if label_path := tile.find_path(FileRole.PRE_LABEL) or tile.find_path(FileRole.POST_LABEL):
        cv2.polylines(
            eroded_mask, [ring.round().astype(np.int32) for ring in read_label(label_path, False).rings], True, 0
        )
    return (cv2.erode(eroded_mask, np.ones((3, 3), np.uint8)) > 0).view(np.uint8)
