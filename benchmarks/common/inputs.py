"""Input files for the benchmarks: repeated tiles, GeoTIFF and VRT scenes, and label files."""

import os
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine

from dmgbench.core.damage_classes import Image
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.data.xbd.tiles import find_pairs, load_images
from dmgbench.results.correction import LABEL_VALUES, SAMPLE_CSV

TILE_SIZE, BLOCK_SIZE = 1024, 2000
CRS, LEFT, TOP = "EPSG:32615", 360_000, 4_100_000
SCENE_TRANSFORM = Affine(0.5, 0, LEFT, 0, -0.5, TOP)


def read_mosaic_blocks(data_directory: Path) -> list[Image]:
    """Return a pre and a post block, each a 2 x 2 mosaic of the first four 1024 px pairs in `data_directory`."""
    images_by_phase = np.array([load_images(tile) for tile in find_pairs(data_directory)[:4]]).swapaxes(0, 1)
    return [
        np.vstack([np.hstack(images[:2]), np.hstack(images[2:])])[:BLOCK_SIZE, :BLOCK_SIZE]
        for images in images_by_phase
    ]


def write_vrt_scenes(output_directory: Path, size_px: int, blocks: Sequence[Image] = ()) -> list[Path]:
    """Write a pre and a post VRT of `size_px` pixels square, which repeat `blocks` or else a synthetic pair.

    Each repetition is a separate hard link to one compressed file, so that GDAL decodes it again.
    """
    output_directory.mkdir()
    vrt_paths = []
    for phase, image in zip(
        ("pre", "post"), blocks or attrgetter("pre", "post")(generate_pair(0, BLOCK_SIZE)), strict=True
    ):
        block_path = output_directory / f"{phase}.tif"
        creation_options = {"tiled": True, "compress": "deflate", "predictor": 2, "zlevel": 1}
        with rasterio.open(
            block_path, "w", "GTiff", BLOCK_SIZE, BLOCK_SIZE, 3, CRS, Affine.scale(2), "uint8", **creation_options
        ) as dataset:
            dataset.write(image.transpose(2, 0, 1))
        block_offsets = [(x, y) for y in range(0, size_px, BLOCK_SIZE) for x in range(0, size_px, BLOCK_SIZE)]
        for x, y in block_offsets:
            os.link(block_path, output_directory / f"{phase}-{x}-{y}.tif")
        size_attributes = f'xSize="{BLOCK_SIZE}" ySize="{BLOCK_SIZE}"'
        bands_xml = "".join(
            f'<VRTRasterBand dataType="Byte" band="{band_number}">'
            + "".join(
                f'<SimpleSource><SourceFilename relativeToVRT="1">{phase}-{x}-{y}.tif</SourceFilename>'
                f'<SourceBand>{band_number}</SourceBand><SrcRect xOff="0" yOff="0" {size_attributes}/>'
                f'<DstRect xOff="{x}" yOff="{y}" {size_attributes}/></SimpleSource>'
                for x, y in block_offsets
            )
            + "</VRTRasterBand>"
            for band_number in (1, 2, 3)
        )
        vrt_paths.append(output_directory / f"{phase}.vrt")
        vrt_paths[-1].write_text(
            f'<VRTDataset rasterXSize="{size_px}" rasterYSize="{size_px}"><SRS>{CRS}</SRS>'
            f"<GeoTransform>{LEFT},0.5,0,{TOP},0,-0.5</GeoTransform>{bands_xml}</VRTDataset>"
        )
    return vrt_paths


def write_geotiff(output_path: Path, bands: np.ndarray, transform: Affine = SCENE_TRANSFORM, crs: str = CRS) -> Path:
    band_count, height, width = bands.shape
    with rasterio.open(
        output_path, "w", "GTiff", width, height, band_count, crs, transform, bands.dtype, tiled=True
    ) as dataset:
        dataset.write(bands)
    return output_path


def repeat_tiles(data_directory: Path, tile_count: int, output_directory: Path, event: str | None = None) -> Path:
    """Fill `output_directory` with `tile_count` tiles: renamed symlinks that cycle through `data_directory`."""
    tiles = find_pairs(data_directory)
    output_directory.mkdir(parents=True)
    for index in range(tile_count):
        tile = tiles[index % len(tiles)]
        for source_path, *_ in tile.files.values():
            link_name = source_path.name.replace(tile.name, f"{event or tile.event}_{80_000_000 + index}")
            (output_directory / link_name).symlink_to(source_path.resolve())
    return output_directory


def write_labels(scene_directory: Path, labels_path: Path, label_count: int = 100) -> dict[int, int]:
    """Write arbitrary labels for the first `label_count` sampled buildings, and return them by building ID."""
    building_ids = [
        int(line.partition(",")[0])
        for line in (scene_directory / SAMPLE_CSV).read_text().splitlines()[1 : label_count + 1]
    ]
    classes_by_building_id = {building_id: 1 + building_id % 4 for building_id in building_ids}
    labels_path.write_text(
        "building_id,damage\n"
        + "".join(
            f"{building_id},{LABEL_VALUES[damage_class]}\n"
            for building_id, damage_class in classes_by_building_id.items()
        )
    )
    return classes_by_building_id
