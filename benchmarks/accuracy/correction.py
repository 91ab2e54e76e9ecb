"""Measure the accuracy gain of `correct` with 100 ground truth labels. Each event's tiles form one scene.

python -m benchmarks.accuracy.correction XBD... [--detected]
"""

import argparse
import tempfile
from itertools import groupby
from pathlib import Path

import numpy as np
import pyogrio
import shapely

from benchmarks.common.inputs import CRS, SCENE_TRANSFORM, write_geotiff
from dmgbench.core.instances import Instances
from dmgbench.core.polygonization import polygonize_instances
from dmgbench.data.xbd.ground_truth import DAMAGE_SOURCES, read_ground_truth
from dmgbench.data.xbd.tiles import Tile, find_pairs, load_images
from dmgbench.geo.outputs.building_predictions import read_building_predictions
from dmgbench.geo.outputs.layers import read_layers
from dmgbench.geo.vectors.scanlines import rasterize_polygons
from dmgbench.metrics.correction import LabeledBuildings, is_damage_class
from dmgbench.metrics.estimation import BinarySample
from dmgbench.metrics.refit import Predictors, compute_macro_f1
from dmgbench.results.correction import CANNOT_TELL, LABEL_VALUES, MIN_CLASS_BY_ESTIMATE, NOT_A_BUILDING
from dmgbench.results.scene import BUILDINGS_GPKG
from dmgbench.workflows.scene.assess import assess_scene

LABEL_COUNT, REFIT_TRIAL_COUNT, ESTIMATE_TRIAL_COUNT = 100, 200, 1000
MIN_BUILDING_COUNT, MIN_CLASS_SUPPORT = 250, 15
MAX_F1_LOSS = 0.01


def assess_event(
    tiles: list[Tile], work_directory: Path, arguments: argparse.Namespace
) -> tuple[Predictors, np.ndarray, np.ndarray]:
    """Return the refit inputs, the predicted damage class and the true label of each assessed building."""
    ground_truths = [read_ground_truth(tile) for tile in tiles]
    building_mask, damage_mask = (
        np.hstack([getattr(ground_truth, name) for ground_truth in ground_truths]) for name in ("buildings", "damage")
    )
    pre_mosaic, post_mosaic = (np.hstack(images) for images in zip(*map(load_images, tiles), strict=True))
    scene_paths = [
        write_geotiff(work_directory / name, image.transpose(2, 0, 1))
        for name, image in (("pre.tif", pre_mosaic), ("post.tif", post_mosaic))
    ]
    footprints_path, output_directory = (
        None if arguments.detected else work_directory / "footprints.gpkg",
        work_directory / "out",
    )
    if footprints_path:
        polygons = shapely.transform(
            polygonize_instances(Instances.from_mask(building_mask)), lambda xy: np.column_stack(SCENE_TRANSFORM @ xy.T)
        )
        pyogrio.raw.write(footprints_path, shapely.to_wkb(polygons), [], [], crs=CRS, geometry_type="Unknown")
    predictions = read_building_predictions(
        output_directory, assess_scene(arguments.model, *scene_paths, output_directory, footprints=footprints_path).job
    )

    polygons = read_layers(output_directory / BUILDINGS_GPKG)[0].geometries[predictions.assessed_indices]
    pixel_polygons = shapely.transform(polygons, lambda xy: np.column_stack(~SCENE_TRANSFORM @ xy.T))
    instances = rasterize_polygons(pixel_polygons, *damage_mask.shape).to_instances(damage_mask.shape, len(polygons))
    class_counts = instances.compute_histograms(damage_mask, 5)[:, 1:]
    fallback_labels = np.where(
        instances.compute_histograms(building_mask, 2)[:, 1], *map(LABEL_VALUES.index, (CANNOT_TELL, NOT_A_BUILDING))
    )
    true_labels = np.where(class_counts.any(1), 1 + class_counts.argmax(1), fallback_labels)
    has_truth = true_labels != LABEL_VALUES.index(CANNOT_TELL)  # xBD's un-classified buildings have no ground truth
    predictors = Predictors.from_features(
        predictions.features[has_truth], predictions.probabilities[predictions.assessed_indices][has_truth]
    )
    return predictors, predictions.damage[predictions.assessed_indices][has_truth], true_labels[has_truth]


def sample_labels(
    predictors: Predictors, predicted_damage: np.ndarray, true_labels: np.ndarray, seed: int
) -> LabeledBuildings:
    sample_order, label_codes = np.random.default_rng(seed).permutation(len(true_labels)), np.zeros_like(true_labels)
    label_codes[sample_order[:LABEL_COUNT]] = true_labels[sample_order[:LABEL_COUNT]]
    return LabeledBuildings(predictors, predicted_damage, label_codes, sample_order, label_codes > 0)


def print_refit_scores(trials: list[LabeledBuildings], true_labels: np.ndarray) -> None:
    scored_classes = np.flatnonzero(np.bincount(true_labels[is_damage_class(true_labels)] - 1) >= MIN_CLASS_SUPPORT)
    trial_metrics = []
    for trial in trials:
        is_held_out, (_, refit_probabilities) = (
            is_damage_class(true_labels) & (trial.label_codes == 0),
            trial.refit_classifier(),
        )
        predictions = (
            trial.model_damage - 1,
            trial.model_damage - 1 if refit_probabilities is None else refit_probabilities.argmax(1),
        )
        trial_metrics.append(
            [
                *(
                    compute_macro_f1(true_labels[is_held_out] - 1, prediction[is_held_out], scored_classes)
                    for prediction in predictions
                ),
                refit_probabilities is not None,
            ]
        )
    original_f1, corrected_f1, accepted_fraction = np.mean(trial_metrics, 0)
    loss_fraction = np.mean(
        [
            trial_original_f1 - trial_corrected_f1 > MAX_F1_LOSS
            for trial_original_f1, trial_corrected_f1, _ in trial_metrics
        ]
    )
    print(
        f"  mean class F1 {original_f1:.3f} to {corrected_f1:.3f} ({corrected_f1 - original_f1:+.3f}); "
        f"refit accepted in {accepted_fraction:.0%} of trials, and F1 loss > {MAX_F1_LOSS} in {loss_fraction:.1%}"
    )


def print_interval_coverage(trials: list[LabeledBuildings], true_labels: np.ndarray) -> None:
    estimates, zero_predictions = [trial.estimate_counts() for trial in trials], np.zeros(len(true_labels))
    for estimate_name, min_damage in MIN_CLASS_BY_ESTIMATE.items():
        is_positive = is_damage_class(true_labels) & (true_labels >= min_damage)
        intervals = np.array([getattr(estimate, estimate_name).interval for estimate in estimates])
        samples = (
            BinarySample(
                zero_predictions, trial.sample_indices, is_positive[trial.sample_indices], np.zeros(LABEL_COUNT, bool)
            )
            for trial in trials
        )
        label_only_intervals = np.array([sample.estimate_count().interval for sample in samples])
        coverage_fraction = np.mean((intervals[:, 0] <= is_positive.sum()) & (is_positive.sum() <= intervals[:, 1]))
        print(
            f"  {estimate_name}: {is_positive.sum()} true, {np.sum(trials[0].model_damage >= min_damage)} predicted; "
            f"coverage {coverage_fraction:.1%}, interval width {np.diff(intervals).mean():.1f}, "
            f"against {np.diff(label_only_intervals).mean():.1f} from the labels alone"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--model", default="slim")
    parser.add_argument("--detected", action="store_true", help="Use detected buildings instead of true footprints.")
    arguments = parser.parse_args()
    tiles = [
        tile for directory in arguments.data for tile in find_pairs(directory) if tile.files.keys() & DAMAGE_SOURCES
    ]
    for event, tile_group in groupby(tiles, lambda tile: tile.event):
        event_tiles = list(tile_group)
        if (
            sum(Instances.from_mask(read_ground_truth(tile).buildings).count for tile in event_tiles)
            < MIN_BUILDING_COUNT
        ):
            continue
        with tempfile.TemporaryDirectory() as directory:
            predictors, predicted_damage, true_labels = assess_event(event_tiles, Path(directory), arguments)
        print(
            f"{event}: {len(true_labels)} buildings, {np.mean(predicted_damage != true_labels):.0%} misclassified",
            flush=True,
        )
        trials = [
            sample_labels(predictors, predicted_damage, true_labels, seed) for seed in range(ESTIMATE_TRIAL_COUNT)
        ]
        print_refit_scores(trials[:REFIT_TRIAL_COUNT], true_labels)
        print_interval_coverage(trials, true_labels)


if __name__ == "__main__":
    main()
