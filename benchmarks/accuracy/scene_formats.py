"""Compare the score of separate xBD tiles with that of their GeoTIFF mosaic, for several formats of the post scene.

python -m benchmarks.accuracy.scene_formats XBD
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

from benchmarks.common.inputs import SCENE_TRANSFORM, TILE_SIZE, write_geotiff
from dmgbench.data.xbd.ground_truth import read_ground_truth
from dmgbench.data.xbd.tiles import find_pairs, load_images
from dmgbench.metrics.counts import compute_tile_counts
from dmgbench.metrics.scores import score_tiles
from dmgbench.models.registry import load_model
from dmgbench.results.scene import DAMAGE_NODATA, DAMAGE_TIF
from dmgbench.workflows.scene.assess import assess_scene

METRIC_NAMES = ("score", "bld_1", "dmg_0", "dmg_1", "dmg_2", "dmg_3")


def write_warped_scene(source_path: Path, output_path: Path, **grid_options: object) -> Path:
    with (
        rasterio.open(source_path) as dataset,
        WarpedVRT(dataset, resampling=Resampling.cubic, **grid_options) as warped_dataset,
    ):
        return write_geotiff(output_path, warped_dataset.read(), warped_dataset.transform, warped_dataset.crs)


def iter_post_variants(work_directory: Path, post_bands: np.ndarray) -> Iterator[tuple[str, float, Path]]:
    """Yield the name, score tolerance and path of each variant of the post scene."""
    original_path, variant_path = write_geotiff(work_directory / "post.tif", post_bands), work_directory / "other.tif"
    height, width = (round(side_px * 0.5 / 0.3) for side_px in post_bands.shape[1:])
    yield "unmodified", 0.01, original_path
    yield "EPSG:4326", 0.03, write_warped_scene(original_path, variant_path, crs="EPSG:4326")
    yield (
        "0.3 m",
        0.03,
        write_warped_scene(
            original_path, variant_path, transform=SCENE_TRANSFORM @ Affine.scale(0.6), width=width, height=height
        ),
    )
    yield "16-bit, x 257", 0.03, write_geotiff(variant_path, post_bands * np.uint16(257))
    # Simulate raw sensor values with gain, haze and noise, so that the 8-bit values cannot be recovered exactly.
    sensor_noise = np.random.default_rng(0).integers(0, 7, post_bands.shape, np.uint8)
    yield (
        "11-bit counts",
        0.03,
        write_geotiff(variant_path, (post_bands * np.uint16(7) + 120 + sensor_noise) * post_bands.any(0)),
    )
    yield "shifted 3 m", 0.03, write_geotiff(variant_path, post_bands, Affine.translation(2.4, -1.8) @ SCENE_TRANSFORM)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--columns", type=int, default=4)
    parser.add_argument("--rows", type=int, default=11, help="Maximum number of rows.")
    parser.add_argument("--model", default="slim")
    arguments = parser.parse_args()
    model, tiles = load_model(arguments.model), find_pairs(arguments.data)
    row_count = min(arguments.rows, len(tiles) // arguments.columns)
    tiles = tiles[: row_count * arguments.columns]
    windows = [
        np.s_[y * TILE_SIZE : (y + 1) * TILE_SIZE, x * TILE_SIZE : (x + 1) * TILE_SIZE]
        for y, x in np.ndindex(row_count, arguments.columns)
    ]
    pre_bands, post_bands = np.zeros((2, 3, row_count * TILE_SIZE, arguments.columns * TILE_SIZE), np.uint8)
    ground_truths, tile_counts = [], []
    for tile, window in zip(tiles, windows, strict=True):
        tile_pre, tile_post = load_images(tile)
        pre_bands[:, *window], post_bands[:, *window] = tile_pre.transpose(2, 0, 1), tile_post.transpose(2, 0, 1)
        ground_truths.append(read_ground_truth(tile, (tile.first_path, (TILE_SIZE, TILE_SIZE))))
        (prediction,) = model.predict(tile_pre[None], tile_post[None])
        tile_counts.append(compute_tile_counts(tile.name, ground_truths[-1], prediction.buildings, prediction.damage))
    tile_scores = score_tiles(tile_counts)
    print(f"{len(tiles)} tiles".ljust(14), *(metric_name.rjust(6) for metric_name in METRIC_NAMES), "change")
    print(
        "separate tiles".ljust(14),
        *(f"{getattr(tile_scores, metric_name):6.3f}" for metric_name in METRIC_NAMES),
        flush=True,
    )

    is_within_tolerance = True
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        write_geotiff(work_directory / "pre.tif", pre_bands)
        for variant_name, tolerance, post_path in iter_post_variants(work_directory, post_bands):
            result = assess_scene(model, work_directory / "pre.tif", post_path, work_directory / "out", overwrite=True)
            grid_options = {"transform": SCENE_TRANSFORM, "height": pre_bands.shape[1], "width": pre_bands.shape[2]}
            with (
                rasterio.open(work_directory / "out" / DAMAGE_TIF) as dataset,
                WarpedVRT(dataset, **grid_options) as warped_dataset,
            ):
                damage_mask = warped_dataset.read(1)
            damage_mask[damage_mask == DAMAGE_NODATA] = 0
            scene_scores = score_tiles(
                [
                    compute_tile_counts(
                        tile.name, ground_truth, (damage_mask[window] > 0).view(np.uint8), damage_mask[window]
                    )
                    for tile, ground_truth, window in zip(tiles, ground_truths, windows, strict=True)
                ]
            )
            score_change = scene_scores.score - tile_scores.score
            is_within_tolerance &= abs(score_change) <= tolerance
            formatted_metrics = (f"{getattr(scene_scores, metric_name):6.3f}" for metric_name in METRIC_NAMES)
            print(variant_name.ljust(14), *formatted_metrics, f"{score_change:+.3f}", result.offset, flush=True)
    sys.exit(not is_within_tolerance)


if __name__ == "__main__":
    main()
