"""Writes damage.tif, and updates its building pixels after a correction."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import rasterio
import shapely
from rasterio.errors import RasterioError
from rasterio.windows import Window as RasterWindow

from dmgbench.core.damage_classes import CLASS_COLORS, DAMAGE_CLASSES, Damage
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.polygonization import concatenate_ranges
from dmgbench.core.threads import map_on_threads
from dmgbench.geo.grid import Area, Geometries, Grid
from dmgbench.geo.outputs.building_table import BuildingClassifications
from dmgbench.geo.outputs.cog import CompressedTiles, compress_block, iter_block_areas, write_cog
from dmgbench.geo.vectors.scanlines import compute_footprint_runs, convert_to_pixel_coordinates
from dmgbench.results.correction import NOT_A_BUILDING
from dmgbench.results.scene import DAMAGE_NODATA

PALETTE = {
    0: (255, 255, 255),
    **{int(damage_class): CLASS_COLORS[damage_class] for damage_class in DAMAGE_CLASSES},
    DAMAGE_NODATA: CLASS_COLORS[Damage.NOT_ASSESSED],
}


def write_damage_raster(path: Path, grid: Grid, blocks: Iterable[CompressedTiles], metadata: dict[str, str]) -> None:
    """Write a damage raster atomically, in COG format.

    Args:
        path: Output file.
        grid: Grid of the raster.
        blocks: Results of `compress_block`. Missing blocks are nodata.
        metadata: Dataset tags.

    Raises:
        DmgbenchError: If the file cannot be written.
    """
    class_tags = {f"CLASS_{damage_class.value}": damage_class.label for damage_class in DAMAGE_CLASSES}
    write_cog(path, grid, blocks, DAMAGE_NODATA, PALETTE, "damage", class_tags, metadata)


def read_grid(path: Path) -> Grid:
    """Read the grid of a damage raster.

    Args:
        path: Path of damage.tif.

    Returns:
        The grid, with its CRS as WKT.

    Raises:
        DmgbenchError: If the file cannot be read.
    """
    try:
        with rasterio.open(path) as raster:
            return Grid(raster.crs.to_wkt(), raster.bounds.left, raster.bounds.top, raster.width, raster.height)
    except RasterioError as error:
        raise _build_read_error(path) from error


def update_damage_raster(
    path: Path,
    grid: Grid,
    building_geometries: Geometries,
    classifications: BuildingClassifications,
    metadata: dict[str, str],
) -> None:
    """Rewrite the building pixels of a damage raster with corrected classes.

    Occluded pixels remain nodata, unless a label classifies a building that the model did not assess.

    Args:
        path: Path of damage.tif.
        grid: Grid of the raster.
        building_geometries: Building geometries in the CRS of `grid`.
        classifications: Corrected class of each building.
        metadata: Dataset tags.

    Raises:
        DmgbenchError: If the file cannot be rewritten.
    """
    pixel_values = np.where(
        classifications.damage == Damage.NOT_ASSESSED, DAMAGE_NODATA, classifications.damage
    ).astype(np.uint8)
    is_unassessed = classifications.model_damage == Damage.NOT_ASSESSED
    pixel_values[(classifications.reasons == NOT_A_BUILDING) & ~is_unassessed] = 0
    building_tree = shapely.STRtree(building_geometries)

    def update_block(area: Area) -> CompressedTiles:
        try:
            with rasterio.open(path) as raster:
                damage_mask = raster.read(1, window=RasterWindow.from_slices(*area))
        except RasterioError as error:
            raise _build_read_error(path) from error
        candidate_indices = np.sort(building_tree.query(grid.get_area_polygon(area)))
        runs = compute_footprint_runs(
            convert_to_pixel_coordinates(building_geometries[candidate_indices], grid, area), *damage_mask.shape
        )
        pixel_indices, building_indices = concatenate_ranges(runs.starts, runs.lengths), candidate_indices[runs.ids]
        is_writable = (damage_mask.take(pixel_indices) != DAMAGE_NODATA) | is_unassessed[building_indices].repeat(
            runs.lengths
        )
        damage_mask.ravel()[pixel_indices[is_writable]] = pixel_values[building_indices].repeat(runs.lengths)[
            is_writable
        ]
        return compress_block(area, damage_mask, DAMAGE_NODATA)

    write_damage_raster(path, grid, map_on_threads(update_block, iter_block_areas(grid)), metadata)


def _build_read_error(path: Path) -> DmgbenchError:
    return DmgbenchError(f"Cannot read {path}. Run `dmgbench infer` again, with --overwrite.")
