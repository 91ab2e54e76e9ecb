"""Writes a one-band Cloud Optimized GeoTIFF from tiles that were compressed in parallel.

GDAL's COG driver accepts only a finished raster, which it decodes, downsamples and encodes again in one process.
"""

import io
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path

import numpy as np
from PIL import TiffImagePlugin, TiffTags
from PIL.ExifTags import Base as Tag
from rasterio.io import MemoryFile

from dmgbench.core.damage_classes import Mask
from dmgbench.core.files import write_atomically
from dmgbench.geo.grid import Area, Grid

TILE_PX = 512
BLOCK_LEVELS = 2  # overview levels that are computed per block; the remaining levels read 1/16 of the pixels
BLOCK_PX = TILE_PX << BLOCK_LEVELS
MAX_CLASSIC_TIFF_BYTES = 4_000_000_000  # limit on tile data; the rest of the 32-bit range is reserved for the header
GEOREFERENCE_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 42112)  # GeoTIFF keys and GDAL metadata
# https://gdal.org/en/stable/drivers/raster/cog.html#header-ghost-area
LAYOUT_DESCRIPTION = (
    b"LAYOUT=IFDS_BEFORE_DATA\nBLOCK_ORDER=ROW_MAJOR\nBLOCK_LEADER=SIZE_AS_UINT4\n"
    b"BLOCK_TRAILER=LAST_4_BYTES_REPEATED\nKNOWN_INCOMPATIBLE_EDITION=NO\n "
)
LEADER_BYTES = TRAILER_BYTES = 4

type TileKey = tuple[int, int, int]  # overview level (0 is full resolution), row and column
type CompressedTiles = dict[TileKey, bytes]


def iter_block_areas(grid: Grid) -> Iterator[Area]:
    """Divide a grid into the blocks that `compress_block` accepts.

    Args:
        grid: Grid of the raster.

    Yields:
        Areas of at most `BLOCK_PX` pixels a side, in row-major order.
    """
    for top, left in product(range(0, grid.height, BLOCK_PX), range(0, grid.width, BLOCK_PX)):
        yield grid.get_square_area(top, left, BLOCK_PX)


def compress_block(area: Area, pixels: Mask, nodata: int) -> CompressedTiles:
    """Compress the tiles of a block, and those of its first `BLOCK_LEVELS` nearest-neighbor overviews.

    Args:
        area: An area from `iter_block_areas`.
        pixels: The pixels of that area.
        nodata: The nodata value of the raster.

    Returns:
        The tiles that contain data.
    """
    tiles = {}
    for level in range(BLOCK_LEVELS + 1):
        overview = pixels[:: 1 << level, :: 1 << level]
        first_row, first_column = ((span.start >> level) // TILE_PX for span in area)
        for top, left in product(*(range(0, side_px, TILE_PX) for side_px in overview.shape)):
            tile = overview[top : top + TILE_PX, left : left + TILE_PX]
            if (tile != nodata).any():
                padded_tile = np.pad(tile, [(0, TILE_PX - side_px) for side_px in tile.shape], constant_values=nodata)
                tiles[level, first_row + top // TILE_PX, first_column + left // TILE_PX] = _compress_tile(padded_tile)
    return tiles


def write_cog(
    path: Path,
    grid: Grid,
    blocks: Iterable[CompressedTiles],
    nodata: int,
    palette: dict[int, tuple[int, int, int]],
    band_name: str,
    band_tags: dict[str, str],
    dataset_tags: dict[str, str],
) -> None:
    """Write a COG atomically.

    Args:
        path: Output file.
        grid: Grid of the raster.
        blocks: Results of `compress_block`, in any order. Missing tiles are nodata.
        nodata: Pixel value that the GeoTIFF declares as nodata.
        palette: RGB color of each pixel value.
        band_name: Description of the band.
        band_tags: Metadata of the band.
        dataset_tags: Metadata of the dataset.

    Raises:
        DmgbenchError: If the file cannot be written.
    """
    with MemoryFile() as template_file:  # GDAL encodes the CRS, the palette and the metadata as TIFF tags
        profile = {"width": 1, "height": 1, "count": 1, "dtype": "uint8", "nodata": nodata, "compress": "deflate"}
        tiling_options = {"tiled": True, "blockxsize": TILE_PX, "blockysize": TILE_PX, "endianness": "little"}
        with template_file.open(
            driver="GTiff", crs=grid.crs, transform=grid.transform, **profile, **tiling_options
        ) as raster:
            raster.write_colormap(1, palette)
            raster.set_band_description(1, band_name)
            raster.update_tags(1, **band_tags)
            raster.update_tags(**dataset_tags)
        template_tags = _read_tiff_tags(template_file.read())
    level_shapes = [(grid.height, grid.width)]
    while max(level_shapes[-1]) > TILE_PX:
        level_shapes.append((-(-level_shapes[-1][0] // 2), -(-level_shapes[-1][1] // 2)))
    with write_atomically(path) as temporary_path, tempfile.TemporaryFile(dir=path.parent) as spool_file:
        spool = _TileSpool(spool_file)
        for tiles in blocks:
            spool.add_tiles({tile_key: tile for tile_key, tile in tiles.items() if tile_key[0] < len(level_shapes)})
        for level in range(BLOCK_LEVELS + 1, len(level_shapes)):
            _add_overview_level(spool, level, nodata)
        tile_keys = sorted(spool.extents, key=lambda tile_key: (-tile_key[0], tile_key))  # smallest overview first
        with temporary_path.open("wb") as file:
            file.write(
                _encode_header(
                    template_tags, level_shapes, {tile_key: spool.extents[tile_key][1] for tile_key in tile_keys}
                )
            )
            for tile in map(spool.read_tile, tile_keys):
                file.write(struct.pack("<I", len(tile)) + tile + tile[-TRAILER_BYTES:])


class _TileSpool:
    """Compressed tiles in a temporary file, because the header that precedes them depends on all their sizes."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file
        self.extents: dict[TileKey, tuple[int, int]] = {}  # offset and length

    def add_tiles(self, tiles: CompressedTiles) -> None:
        for tile_key, tile in tiles.items():
            self.extents[tile_key] = self._file.seek(0, io.SEEK_END), self._file.write(tile)

    def read_tile(self, tile_key: TileKey) -> bytes:
        byte_offset, byte_count = self.extents[tile_key]
        self._file.seek(byte_offset)
        return self._file.read(byte_count)


def _compress_tile(pixels: Mask) -> bytes:
    return zlib.compress(pixels.tobytes(), 1)


def _add_overview_level(spool: _TileSpool, level: int, nodata: int) -> None:
    for row, column in {(tile_key[1] // 2, tile_key[2] // 2) for tile_key in spool.extents if tile_key[0] == level - 1}:
        quadrants = np.full((2, TILE_PX // 2, 2, TILE_PX // 2), nodata, np.uint8)
        for y, x in product(range(2), repeat=2):
            if (tile_key := (level - 1, 2 * row + y, 2 * column + x)) in spool.extents:
                pixels = np.frombuffer(zlib.decompress(spool.read_tile(tile_key)), np.uint8).reshape(TILE_PX, TILE_PX)
                quadrants[y, :, x] = pixels[::2, ::2]
        spool.add_tiles({(level, row, column): _compress_tile(quadrants)})


def _read_tiff_tags(content: bytes) -> TiffImagePlugin.ImageFileDirectory_v2:
    tags, file = TiffImagePlugin.ImageFileDirectory_v2(content[:8]), io.BytesIO(content)
    file.seek(tags.next)  # type: ignore[arg-type]
    tags.load(file)
    return tags


def _encode_header(
    template_tags: TiffImagePlugin.ImageFileDirectory_v2,
    level_shapes: list[tuple[int, int]],
    tile_lengths: dict[TileKey, int],
) -> bytes:
    """Encode the signature and one image file directory (IFD) per level. `tile_lengths` is in file order."""
    tile_keys, tile_byte_counts = (
        np.reshape(list(tile_lengths), (-1, 3)).astype(int),
        np.array([*tile_lengths.values()], int),
    )
    tile_ends = np.cumsum(tile_byte_counts + LEADER_BYTES + TRAILER_BYTES)
    is_bigtiff = tile_ends.max(initial=0) > MAX_CLASSIC_TIFF_BYTES
    signature, pointer_struct, offset_type, count_bytes, entry_bytes = (
        (b"II+\0\x08\0\0\0", struct.Struct("<Q"), TiffTags.LONG8, 8, 20)
        if is_bigtiff
        else (b"II*\0", struct.Struct("<I"), TiffTags.LONG, 2, 12)
    )

    def encode_with_offset(data_offset: int) -> bytes:
        header = bytearray(signature + pointer_struct.pack(0))
        header += b"GDAL_STRUCTURAL_METADATA_SIZE=%06d bytes\n" % len(LAYOUT_DESCRIPTION) + LAYOUT_DESCRIPTION
        pointer_offset = len(signature)
        for level, (height, width) in enumerate(level_shapes):
            tile_table, is_in_level = (
                np.zeros((2, -(-height // TILE_PX), -(-width // TILE_PX)), int),
                tile_keys[:, 0] == level,
            )
            tile_table[:, *tile_keys[is_in_level, 1:].T] = np.stack(
                [data_offset + tile_ends - TRAILER_BYTES - tile_byte_counts, tile_byte_counts]
            )[:, is_in_level]
            offsets, byte_counts = map(tuple, tile_table.reshape(2, -1).tolist())
            ifd_entries = {
                tag: (template_tags.tagtype[tag], value.encode("latin-1") if isinstance(value, str) else value)
                for tag, value in template_tags.items()  # Pillow decodes the UTF-8 of ASCII tags as Latin-1
                if not (level and tag in GEOREFERENCE_TAGS)
            } | {
                Tag.NewSubfileType: (TiffTags.LONG, int(level > 0)),
                Tag.ImageWidth: (TiffTags.LONG, width),
                Tag.ImageLength: (TiffTags.LONG, height),
                Tag.TileOffsets: (offset_type, offsets),
                Tag.TileByteCounts: (TiffTags.LONG, byte_counts),
            }
            ifd = TiffImagePlugin.ImageFileDirectory_v2(signature + pointer_struct.pack(0))
            for tag, (tag_type, value) in ifd_entries.items():
                ifd.tagtype[tag], ifd[tag] = tag_type, value
            header += bytes(len(header) % 2)  # an IFD starts at an even offset
            pointer_struct.pack_into(header, pointer_offset, len(header))
            pointer_offset = len(header) + count_bytes + entry_bytes * len(ifd_entries)
            header += ifd.tobytes(len(header))
        return bytes(header)

    return encode_with_offset(len(encode_with_offset(0)))  # the length does not depend on the offsets
