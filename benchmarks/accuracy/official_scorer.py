"""Compare the metrics and the run time of `eval --predictions` with those of the official xView2 scorer.

    python -m benchmarks.accuracy.official_scorer XBD path/to/xview2_metrics.py [--tiles 440]

XBD contains labeled 1024 px pairs. The scorer (DIUx-xView/xView2_scoring) requires pandas and fire.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
import numpy as np

from benchmarks.common.measurement import DMGBENCH_EXECUTABLE, measure_median_seconds, print_hardware, run_command
from dmgbench import load_model
from dmgbench.core.files import write_bytes
from dmgbench.data.codecs import encode_png
from dmgbench.data.xbd.ground_truth import read_ground_truth
from dmgbench.data.xbd.tiles import find_pairs, load_images
from dmgbench.results.evaluation import METRIC_NAMES

OFFICIAL_METRIC_NAMES = (
    "localization_f1",
    *(f"damage_f1_{damage_class}" for damage_class in ("no_damage", "minor_damage", "major_damage", "destroyed")),
    "damage_f1",
    "score",
)
MASK_KINDS = [(source, task) for source in ("target", "prediction") for task in ("localization", "damage")]


def iter_predicted_masks(data_directory: Path) -> Iterator[list[np.ndarray]]:
    model = load_model()
    for tile in find_pairs(data_directory):
        ground_truth, [prediction] = (
            read_ground_truth(tile),
            model.predict(*(image[None] for image in load_images(tile))),
        )
        yield [ground_truth.buildings, ground_truth.damage, prediction.buildings, prediction.damage]


def iter_random_masks() -> Iterator[list[np.ndarray]]:
    """Yield sets of four independent random masks, with several block sizes."""
    rng = np.random.default_rng(0)
    for block_size_px in (1, 4, 32, 256):
        block_classes = rng.integers(0, 5, (4, 1024 // block_size_px, 1024 // block_size_px), np.uint8)
        yield list(block_classes.repeat(block_size_px, 1).repeat(block_size_px, 2))


def compare_scorers(
    masks_by_tile: Iterator[list[np.ndarray]], tile_count: int, scorer_path: Path
) -> tuple[float, dict[str, float]]:
    """Return the largest difference between the two scorers' metrics, and each scorer's median seconds."""
    encoded_masks_by_tile = [list(map(encode_png, tile_masks)) for tile_masks in masks_by_tile]
    with tempfile.TemporaryDirectory() as temporary_directory:
        target_directory, prediction_directory, dmgbench_result_path, official_result_path = (
            Path(temporary_directory, name) for name in ("target", "prediction", "dmgbench", "official")
        )
        for index in range(tile_count):
            for (source, task), content in zip(
                MASK_KINDS, encoded_masks_by_tile[index % len(encoded_masks_by_tile)], strict=True
            ):
                write_bytes(Path(temporary_directory, source, f"test_{task}_{index:05}_{source}.png"), content)
        runners_by_scorer = {
            "dmgbench": partial(
                run_command,
                DMGBENCH_EXECUTABLE,
                "eval",
                target_directory,
                "--predictions",
                prediction_directory,
                "--json",
                dmgbench_result_path,
            ),
            "official": partial(
                run_command, sys.executable, scorer_path, prediction_directory, target_directory, official_result_path
            ),
        }
        seconds_by_scorer = measure_median_seconds(runners_by_scorer, round_count=3, warm_up_count=0)
        dmgbench_metrics, official_metrics = (
            json.loads(dmgbench_result_path.read_text())["results"][0]["overall"],
            json.loads(official_result_path.read_text()),
        )
    return max(
        abs(dmgbench_metrics[name] - official_metrics[official_name])
        for name, official_name in zip(METRIC_NAMES, OFFICIAL_METRIC_NAMES, strict=True)
    ), seconds_by_scorer


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("scorer_path", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--tiles", "tile_count", default=440)
def main(data_directory: Path, scorer_path: Path, tile_count: int) -> None:
    print_hardware()
    print(f"Random masks: largest difference {compare_scorers(iter_random_masks(), 4, scorer_path)[0]:.1e}")
    max_difference, seconds_by_scorer = compare_scorers(iter_predicted_masks(data_directory), tile_count, scorer_path)
    print(f"Real predictions, {tile_count} tiles: largest difference {max_difference:.1e}")
    print(
        f"dmgbench {seconds_by_scorer['dmgbench']:.2f} s, official {seconds_by_scorer['official']:.2f} s: "
        f"{seconds_by_scorer['official'] / seconds_by_scorer['dmgbench']:.1f}x"
    )


if __name__ == "__main__":
    main()
