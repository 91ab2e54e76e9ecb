"""Compare the accuracy with and without a pre image, on labeled tiles as scenes with their true footprints.

python -m benchmarks.accuracy.post_only XBD... [--model slim]

Prints one table per directory. The metrics are F1 over the true building pixels. An unassessed building is an error.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely
from affine import Affine
from rasterio.vrt import WarpedVRT

from benchmarks.common.inputs import CRS, SCENE_TRANSFORM, write_geotiff
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.instances import Instances
from dmgbench.core.polygonization import polygonize_instances
from dmgbench.data.xbd.ground_truth import DAMAGE_SOURCES, read_ground_truth
from dmgbench.data.xbd.tiles import Tile, find_pairs, load_images
from dmgbench.metrics.counts import compute_tile_counts
from dmgbench.metrics.scores import score_tiles
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.registry import load_model
from dmgbench.results.evaluation import TileCounts
from dmgbench.results.scene import DAMAGE_NODATA, DAMAGE_TIF
from dmgbench.workflows.scene.assess import assess_scene

METRIC_NAMES = ("dmg_mean", "dmg_0", "dmg_1", "dmg_2", "dmg_3")
PAIR, POST_ONLY, SHIFTED, MIRRORED = "pair", "post only", "post only, 25 m off", "post only, mirrored"
# Post-only assessment requires both dates, and `post_date` must be later than `event_date`.
POST_ONLY_DATES = {"event_date": "2020-01-01", "post_date": "2020-01-02"}


def evaluate_tile(
    model: DamageModel, tile: Tile, work_directory: Path, outcome_counts: Counter[str]
) -> dict[str, TileCounts]:
    ground_truth, (pre_bands, post_bands) = (
        read_ground_truth(tile),
        (image.transpose(2, 0, 1) for image in load_images(tile)),
    )
    polygons = shapely.transform(
        polygonize_instances(Instances.from_mask(ground_truth.buildings)),
        lambda xy: np.column_stack(SCENE_TRANSFORM @ xy.T),
    )
    if not len(polygons):
        return {}
    footprints_path, output_directory = work_directory / "footprints.gpkg", work_directory / "out"
    pyogrio.raw.write(footprints_path, shapely.to_wkb(polygons), [], [], crs=CRS, geometry_type="Unknown")
    # Pad with nodata, so that the shifted scene's grid still contains every footprint.
    padded_bands, padded_transform = (
        np.pad(post_bands, ((0, 0), (64, 64), (64, 64))),
        SCENE_TRANSFORM @ Affine.translation(-64, -64),
    )
    scene_paths_by_variant = {
        PAIR: (
            write_geotiff(work_directory / "pre.tif", pre_bands),
            write_geotiff(work_directory / "post.tif", post_bands),
        ),
        POST_ONLY: (None, work_directory / "post.tif"),
        SHIFTED: (
            None,
            write_geotiff(work_directory / "shifted.tif", padded_bands, Affine.translation(20, -15) @ padded_transform),
        ),
        MIRRORED: (None, write_geotiff(work_directory / "mirrored.tif", post_bands[:, ::-1])),
    }
    counts_by_variant = {}
    for variant_name, scene_paths in scene_paths_by_variant.items():
        damage_mask, date_options = np.zeros_like(ground_truth.damage), {} if variant_name == PAIR else POST_ONLY_DATES
        try:
            result = assess_scene(
                model, *scene_paths, output_directory, footprints=footprints_path, overwrite=True, **date_options
            )
        except DmgbenchError as error:
            if variant_name == PAIR:
                print(f"{tile.name}: {error}")
            outcome_counts[f"{variant_name}: rejected"] += 1
        else:
            outcome_counts[f"{variant_name}: offset not measured"] += result.offset is None
            grid_options = {"transform": SCENE_TRANSFORM, "height": len(damage_mask), "width": damage_mask.shape[1]}
            with (
                rasterio.open(output_directory / DAMAGE_TIF) as dataset,
                WarpedVRT(dataset, **grid_options) as warped_dataset,
            ):
                damage_mask = warped_dataset.read(1)
        counts_by_variant[variant_name] = compute_tile_counts(
            tile.name, ground_truth, ground_truth.buildings, damage_mask * (damage_mask != DAMAGE_NODATA)
        )
    return counts_by_variant


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--model", default="slim")
    arguments = parser.parse_args()
    model = load_model(arguments.model)
    model.post_only = True  # this benchmark determines whether the model supports it
    for data_directory in arguments.data:
        tiles = [tile for tile in find_pairs(data_directory) if tile.files.keys() & DAMAGE_SOURCES]
        outcome_counts: Counter[str] = Counter()
        with tempfile.TemporaryDirectory() as work_directory:
            tile_results = [
                counts_by_variant
                for tile in tiles
                if (counts_by_variant := evaluate_tile(model, tile, Path(work_directory), outcome_counts))
            ]
        print(f"{data_directory.name}, {len(tile_results)} tiles".ljust(24), *(name.rjust(8) for name in METRIC_NAMES))
        for variant_name in (PAIR, POST_ONLY, SHIFTED):
            scores = score_tiles([counts_by_variant[variant_name] for counts_by_variant in tile_results])
            print(
                variant_name.ljust(24), *(f"{getattr(scores, metric_name) or 0:8.3f}" for metric_name in METRIC_NAMES)
            )
        print(
            *(
                f"{outcome} in {tile_count} tiles"
                for outcome, tile_count in sorted(outcome_counts.items())
                if tile_count
            ),
            "",
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
