"""Measure the validation of scenes by area, on mosaics of 3 x 3 labeled tiles in which every other tile is defective.

    python -m benchmarks.accuracy.scene_validation [XBD] [--only NAME]... [--scene PRE POST]

A building counts as masked if its label's interior point is nodata in damage.tif, or if the scene is rejected.
"""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import click
import numpy as np
import pyogrio
import rasterio
import shapely

import dmgbench
from benchmarks.accuracy import degradations
from benchmarks.common.inputs import CRS, LEFT, TILE_SIZE, TOP, write_geotiff
from dmgbench.core.damage_classes import METRES_PER_PIXEL, Damage, Image
from dmgbench.core.instances import Instances
from dmgbench.core.polygonization import polygonize_instances
from dmgbench.data.xbd.ground_truth import read_ground_truth
from dmgbench.data.xbd.tiles import Tile, find_pairs, load_images
from dmgbench.geo.imagery.footprint_alignment import MIN_FOOTPRINTS_TO_REJECT
from dmgbench.results.scene import DAMAGE_NODATA, DAMAGE_TIF

TILES_PER_SIDE = 3
POST_ONLY_DATES = {"post_date": "2020-01-02", "event_date": "2020-01-01"}

type Row = tuple[str, int, int]  # name, flagged count and total count


@dataclass
class LabeledTile:
    pre: Image
    post: Image
    polygons: np.ndarray  # in pixels
    is_damaged: np.ndarray

    @classmethod
    def from_tile(cls, tile: Tile) -> "LabeledTile":
        pre_image, post_image = load_images(tile)
        damage_mask = read_ground_truth(tile, (tile.first_path, pre_image.shape[:2])).damage
        instances = Instances.from_mask((damage_mask > 0).view(np.uint8))
        damage_classes = instances.compute_histograms(damage_mask.clip(0, Damage.DESTROYED), len(Damage)).argmax(1)
        return cls(pre_image, post_image, polygonize_instances(instances), damage_classes > Damage.NO_DAMAGE)


type Defect = Callable[[LabeledTile, LabeledTile], tuple[Image | None, Image]]  # from a tile and an unrelated tile

DEFECTS: dict[str, Defect] = {
    "clean": lambda tile, _: (tile.pre, tile.post),
    "swapped": lambda tile, _: (tile.post, tile.pre),
    "other location": lambda tile, unrelated_tile: (tile.pre, unrelated_tile.post),
    "3 m": lambda tile, _: (tile.pre, degradations.build_downsample_transform(3)(tile.post)),
    "post-only, clean": lambda tile, _: (None, tile.post),
    "post-only, other location": lambda _, unrelated_tile: (None, unrelated_tile.post),
}
SINGLE_TILE_NAME = "post-only, single tiles"


def write_mosaic(output_path: Path, images: Sequence[Image]) -> Path:
    """Write the images in rows of up to `TILES_PER_SIDE`. An incomplete last row is zero-filled."""
    rows = [np.hstack(row) for row in batched(images, TILES_PER_SIDE)]
    mosaic = np.vstack([np.pad(row, ((0, 0), (0, rows[0].shape[1] - row.shape[1]), (0, 0))) for row in rows])
    return write_geotiff(output_path, mosaic.transpose(2, 0, 1))


def find_masked_buildings(
    model: dmgbench.DamageModel, pairs: Sequence[tuple[Image | None, Image]], polygons: np.ndarray
) -> np.ndarray | None:
    """Run a mosaic, and return whether each of `polygons` is masked, or None if the scene is rejected."""
    map_polygons = shapely.transform(polygons, lambda xy: xy * [METRES_PER_PIXEL, -METRES_PER_PIXEL] + [LEFT, TOP])
    with tempfile.TemporaryDirectory() as directory_name:
        work_directory, pre_path, post_only_options = Path(directory_name), None, {}
        post_path = write_mosaic(work_directory / "b.tif", [pair[1] for pair in pairs])
        if pairs[0][0] is None:
            post_only_options = {"footprints": work_directory / "f.gpkg", **POST_ONLY_DATES}
            pyogrio.raw.write(
                post_only_options["footprints"], shapely.to_wkb(map_polygons), [], [], geometry_type="Unknown", crs=CRS
            )
        else:
            pre_path = write_mosaic(work_directory / "a.tif", [pair[0] for pair in pairs])
        try:
            dmgbench.assess_scene(model, pre_path, post_path, work_directory / "out", workers=0, **post_only_options)
        except dmgbench.DmgbenchError as error:
            if "--force" not in str(error):
                raise
            return None
        with rasterio.open(work_directory / "out" / DAMAGE_TIF) as dataset:
            columns, rows = ~dataset.transform @ shapely.get_coordinates(shapely.point_on_surface(map_polygons)).T
            return dataset.read(1)[rows.astype(int), columns.astype(int)] == DAMAGE_NODATA


def iter_mosaic_rows(
    model: dmgbench.DamageModel,
    defect_name: str,
    tiles: list[LabeledTile],
    unrelated_tiles: list[LabeledTile],
    defect_index_parity: int,
) -> Iterator[Row]:
    clean_name = "post-only, clean" if defect_name.startswith("post-only") else "clean"
    is_defective = [defect_name != clean_name and index % 2 == defect_index_parity for index in range(len(tiles))]
    pairs = [
        DEFECTS[defect_name if is_tile_defective else clean_name](tile, unrelated_tile)
        for tile, unrelated_tile, is_tile_defective in zip(tiles, unrelated_tiles, is_defective, strict=True)
    ]
    tile_origins = TILE_SIZE * np.column_stack(np.divmod(np.arange(len(tiles)), TILES_PER_SIDE)[::-1])
    polygons = np.concatenate(
        [shapely.transform(tile.polygons, origin.__add__) for tile, origin in zip(tiles, tile_origins, strict=True)]
    )
    is_masked = find_masked_buildings(model, pairs, polygons)
    yield f"{defect_name}: mosaics rejected", is_masked is None, 1
    is_masked = np.ones(len(polygons), bool) if is_masked is None else is_masked
    is_in_defect = np.repeat(is_defective, [len(tile.polygons) for tile in tiles])
    is_damaged = np.concatenate([tile.is_damaged for tile in tiles])
    for description, is_selected in {
        "buildings in defective tiles": is_in_defect,
        "damaged buildings in defective tiles": is_in_defect & is_damaged,
        "buildings in intact tiles": ~is_in_defect,
    }.items():
        yield f"{defect_name}: {description} masked", is_masked[is_selected].sum(), is_selected.sum()


def iter_single_tile_rows(model: dmgbench.DamageModel, tile: LabeledTile, unrelated_tile: LabeledTile) -> Iterator[Row]:
    if len(tile.polygons) >= MIN_FOOTPRINTS_TO_REJECT:
        for description, post_image in {"clean": tile.post, "other location": unrelated_tile.post}.items():
            is_rejected = find_masked_buildings(model, [(None, post_image)], tile.polygons) is None
            yield f"{SINGLE_TILE_NAME}: {description} rejected", is_rejected, 1


def print_scene_validation(pre_path: str, post_path: str) -> None:
    """Print the masked area of a non-synthetic scene, and the CPU time with and without validation (`--force`)."""
    model = dmgbench.load_model("slim")
    for force in (False, True):
        with tempfile.TemporaryDirectory() as output_directory:
            start_time = time.process_time()
            result = dmgbench.assess_scene(model, pre_path, post_path, output_directory, workers=0, force=force)
            print(
                f"{force=}: {time.process_time() - start_time:.1f} CPU-seconds, {result.totals.building_count:,} "
                f"buildings, not assessed: {result.totals.not_assessed}, km²: {result.coverage}"
            )


def print_detection_rates(data_directory: Path, defect_names: Sequence[str]) -> None:
    model, tiles = dmgbench.load_model("slim"), list(map(LabeledTile.from_tile, find_pairs(data_directory)))
    unrelated_tiles = tiles[len(tiles) // 2 :] + tiles[: len(tiles) // 2]
    for defect_name in defect_names or [*DEFECTS, SINGLE_TILE_NAME]:
        if defect_name == SINGLE_TILE_NAME:
            rows = [
                row for pair in zip(tiles, unrelated_tiles, strict=True) for row in iter_single_tile_rows(model, *pair)
            ]
        else:
            mosaic_slices = (
                np.s_[start_index : start_index + TILES_PER_SIDE**2]
                for start_index in range(0, len(tiles), TILES_PER_SIDE**2)
            )
            rows = [
                row
                for index, mosaic_slice in enumerate(mosaic_slices)
                for row in iter_mosaic_rows(
                    model, defect_name, tiles[mosaic_slice], unrelated_tiles[mosaic_slice], index % 2
                )
            ]
        counts_by_row_name = defaultdict(lambda: np.zeros(2, int))
        for row_name, *counts in rows:
            counts_by_row_name[row_name] += counts
        for row_name, (flagged_count, total_count) in counts_by_row_name.items():
            if total_count:
                print(f"{row_name:75}{flagged_count:6,} of {total_count:6,}", flush=True)


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path), required=False)
@click.option("--only", multiple=True, type=click.Choice([*DEFECTS, SINGLE_TILE_NAME]))
@click.option("--scene", nargs=2, metavar="PRE POST")
def main(data_directory: Path | None, only: tuple[str, ...], scene: tuple[str, str] | None) -> None:
    if data_directory:
        print_detection_rates(data_directory, only)
    if scene:
        print_scene_validation(*scene)


if __name__ == "__main__":
    main()
