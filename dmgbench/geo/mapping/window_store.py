"""Stores per-window results on disk until the scene is complete, which lets an interrupted run resume."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from dmgbench.core.buildings import BuildingStatistics
from dmgbench.core.damage_classes import Mask
from dmgbench.core.files import write_bytes
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.core.polygonization import PixelRuns
from dmgbench.data.codecs import decode_mask, encode_png
from dmgbench.geo.mapping.image_tiles import ImageTile


@dataclass(frozen=True)
class WindowResult:
    """The results within the write bounds of one window. Buildings are numbered from 0.

    The field names are the keys of the stored msgpack files.

    Attributes:
        index: Window index in the plan.
        view: Index of the view on which the window was processed.
        runs: Run-length encoded pixels of the buildings.
        tally: Per-building statistics.
        hidden_png: Occlusion mask as PNG. Empty if no pixel is occluded.
        pre_hidden_png: Occlusion mask of the pre scene alone, in the same format.
        views: Index of the view from which each building's statistics come.
        footprints: Index of each building in the footprints file.
        outlines_wkb: Without footprints, the polygons of the detected buildings in the grid's CRS.
        edges: For each pixel of the top, bottom, left and right edge, 1 + the index of the building that may continue
            across the seam, or 0.
        previews: Pre and post previews, for the images that were read.
        tiles: Full-resolution tiles. Empty if the previews have full resolution.
        without_footprint: With footprints, the x, y and `Damage` value of each other detected building.
        post_unread: Whether the post image was skipped, because the pre image is clear and has no buildings.
    """

    index: int
    view: int
    runs: PixelRuns
    tally: BuildingStatistics
    hidden_png: bytes
    pre_hidden_png: bytes
    views: np.ndarray
    footprints: np.ndarray
    outlines_wkb: list[bytes]
    edges: list[np.ndarray]
    previews: list[np.ndarray]
    tiles: list[ImageTile]
    without_footprint: np.ndarray | None = None
    post_unread: bool = False

    @property
    def known_buildings(self) -> tuple[PixelRuns, int]:
        """The pixel runs and count of the buildings, for processing the window on another view."""
        return self.runs, len(self.views)

    @property
    def occlusion_mask(self) -> Mask | None:
        return decode_mask(self.hidden_png)

    @property
    def pre_occlusion_mask(self) -> Mask | None:
        return decode_mask(self.pre_hidden_png)


def encode_occlusion_mask(occlusion_mask: Mask) -> bytes:
    """Encode an occlusion mask for storage.

    Args:
        occlusion_mask: Occlusion reason of each pixel.

    Returns:
        PNG bytes, or empty bytes if no pixel is occluded.
    """
    return encode_png(occlusion_mask) if occlusion_mask.any() else b""


class WindowResultStore:
    """A directory with one msgpack file per window result.

    Attributes:
        directory: Storage directory.
        indices: Window indices in iteration order.
    """

    def __init__(self, directory: Path, indices: list[int]) -> None:
        self.directory, self.indices = directory, indices

    def __contains__(self, window_index: int) -> bool:
        return self._get_path(window_index).is_file()

    def __getitem__(self, window_index: int) -> WindowResult:
        window_result = msgspec.msgpack.decode(
            self._get_path(window_index).read_bytes(), type=WindowResult, dec_hook=_decode_array
        )
        visibility_counts = window_result.tally.visibility
        missing_column_count = len(OcclusionReason) + 1 - visibility_counts.shape[1]
        if missing_column_count:  # files from an earlier release have fewer occlusion reasons
            return replace(
                window_result,
                tally=replace(
                    window_result.tally, visibility=np.pad(visibility_counts, ((0, 0), (0, missing_column_count)))
                ),
            )
        return window_result

    def __iter__(self) -> Iterator[WindowResult]:
        return (self[window_index] for window_index in self.indices)

    def save(self, window_result: WindowResult) -> None:
        """Write a window result atomically.

        Args:
            window_result: Result to store under its `index`.

        Raises:
            DmgbenchError: If the file cannot be written.
        """
        write_bytes(self._get_path(window_result.index), msgspec.msgpack.encode(window_result, enc_hook=_encode_array))

    def _get_path(self, window_index: int) -> Path:
        return self.directory / f"{window_index}.msgpack"


def _encode_array(array: np.ndarray) -> Any:
    return array.dtype.str, array.shape, array.tobytes()


def _decode_array(_: type, encoded_array: Any) -> np.ndarray:
    dtype, shape, content = encoded_array
    return np.frombuffer(content, dtype).reshape(shape)
