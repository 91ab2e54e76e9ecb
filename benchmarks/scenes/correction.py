"""Measure the overhead of saving features in `infer`, and the run time of `correct` with many synthetic footprints.

python -m benchmarks.scenes.correction PRE POST [XBD]

With XBD, also times `correct` on detected buildings, in scenes that repeat XBD's first four pairs (two minutes more).
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyogrio
import shapely

from benchmarks.common.inputs import read_mosaic_blocks, write_labels, write_vrt_scenes
from benchmarks.common.measurement import (
    DMGBENCH_EXECUTABLE,
    measure_command,
    measure_median_seconds,
    measure_seconds,
    print_hardware,
)
from benchmarks.scenes.replayed_scene import PrecomputedWindowModel
from dmgbench import assess_scene, load_model
from dmgbench.engine.executor import Executor
from dmgbench.geo.outputs.building_predictions import read_building_predictions
from dmgbench.metrics.correction import LabeledBuildings
from dmgbench.metrics.refit import Predictors
from dmgbench.metrics.sampling import compute_sample_order
from dmgbench.results.correction import REFIT_NPZ, SAMPLE_CSV
from dmgbench.results.scene import SceneResult

FOOTPRINT_SIZE_M, SCENE_SIZES_PX = 8, (9_000, 28_400)


def run_refit(output_directory: Path, scene_result: SceneResult, label_codes: np.ndarray) -> None:
    predictions = read_building_predictions(output_directory, scene_result.job)
    assessed_indices = predictions.assessed_indices
    predictors = Predictors.from_features(predictions.features, predictions.probabilities[assessed_indices])
    labeled_buildings = LabeledBuildings(
        predictors,
        predictions.damage[assessed_indices],
        label_codes[assessed_indices],
        compute_sample_order(assessed_indices + 1, scene_result.sample_seed),
        label_codes[assessed_indices] > 0,
    )
    labeled_buildings.refit_classifier(), labeled_buildings.estimate_counts()


def measure_correction(output_directory: Path, scene_result: SceneResult, description: str) -> None:
    building_count, labels_path = scene_result.totals.building_count, output_directory.with_name("labels.csv")
    stored_bytes = sum((output_directory / name).stat().st_size for name in (REFIT_NPZ, SAMPLE_CSV))
    label_codes = np.zeros(building_count, np.uint8)
    for building_id, damage_class in write_labels(output_directory, labels_path).items():
        label_codes[building_id - 1] = damage_class
    command_seconds, peak_bytes = measure_command(
        DMGBENCH_EXECUTABLE, "correct", output_directory, "--labels", labels_path
    )
    print(
        f"{building_count:,} {description}: {stored_bytes / building_count:.0f} bytes each; "
        f"refit {measure_seconds(run_refit, output_directory, scene_result, label_codes):.2f} s; "
        f"end to end {command_seconds:.1f} s and {peak_bytes / 1e9:.2f} GB",
        flush=True,
    )


def main(work_directory: Path, pre_path: str, post_path: str, xbd_directory: str | None = None) -> None:
    print_hardware()
    output_directory, rng = work_directory / "out", np.random.default_rng(0)
    run_inference = partial(assess_scene, load_model("fast"), pre_path, post_path, output_directory, overwrite=True)

    def run_without_features() -> None:
        original_run = Executor.run
        with patch.object(
            Executor, "run", lambda *args, **kwargs: original_run(*args, **kwargs | {"with_features": False})
        ):
            run_inference()

    seconds_by_variant = measure_median_seconds({"without": run_without_features, "with": run_inference}, round_count=5)
    print(
        f"infer: {seconds_by_variant['with']:.2f} s, "
        f"{seconds_by_variant['with'] / seconds_by_variant['without'] - 1:+.1%} for the features"
    )
    grid = run_inference().grid
    for footprint_count in (10_000, 100_000):
        corners = rng.uniform(grid.bounds[:2], np.subtract(grid.bounds[2:], FOOTPRINT_SIZE_M), (footprint_count, 2))
        polygons, footprints_path = (
            shapely.box(*corners.T, *(corners + FOOTPRINT_SIZE_M).T),
            work_directory / f"{footprint_count}.gpkg",
        )
        pyogrio.raw.write(footprints_path, shapely.to_wkb(polygons), [], [], crs=grid.crs, geometry_type="Polygon")
        measure_correction(output_directory, run_inference(footprints=footprints_path), "footprints")
    for scene_size_px in SCENE_SIZES_PX if xbd_directory else ():
        blocks = read_mosaic_blocks(Path(xbd_directory))
        scene_paths = write_vrt_scenes(work_directory / str(scene_size_px), scene_size_px, blocks)
        measure_correction(
            output_directory,
            assess_scene(PrecomputedWindowModel(blocks), *scene_paths, output_directory, overwrite=True),
            f"detected buildings on {scene_size_px:,} px",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), *sys.argv[1:])
