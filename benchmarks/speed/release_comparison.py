"""Compare the throughput of `infer` with that of an earlier release, as ratios within one run.

    python -m benchmarks.speed.release_comparison XBD PYTHON [--only files|scene]... [--rounds N]

XBD contains real, labeled 1024 px pairs, some without buildings. PYTHON is an interpreter with the release installed.
Every run is a new process with the default settings, apart from the model where the row names one.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path

import click
import numpy as np

from benchmarks.common.inputs import TILE_SIZE, write_geotiff
from benchmarks.common.measurement import measure_median_seconds, print_hardware, run_command
from dmgbench import load_model
from dmgbench.core.buildings import remove_small_components
from dmgbench.data.xbd.ground_truth import read_ground_truth
from dmgbench.data.xbd.tiles import find_pairs, load_images
from dmgbench.validation.occlusion import select_if_post_required

ROW_COUNT, COLUMN_COUNT = 8, 10
TOWN_CELLS = {(row, column) for row in (3, 4) for column in range(3, 7)}
VILLAGE_CELLS = {(row, (3 * row + 1) % COLUMN_COUNT) for row in range(ROW_COUNT)}


def compare_throughput(
    table_title: str, input_paths: list[Path], pixel_count: int, release_python: Path, round_count: int
) -> None:
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = ("-P", "-m", "dmgbench", "infer", *input_paths, "-o", output_directory, "--overwrite")
        runners_by_version = {
            "release": partial(run_command, release_python, *arguments),
            "current": partial(run_command, sys.executable, *arguments),
            "current, fast": partial(run_command, sys.executable, *arguments, "--model", "fast"),
        }
        seconds_by_version = measure_median_seconds(runners_by_version, round_count, warm_up_count=0)
    print(f"| {table_title} | Mpx/s | Speedup |\n|---|--:|--:|")
    for version, seconds in seconds_by_version.items():
        print(
            f"| {version} | {pixel_count / seconds / 1e6:.1f} | {seconds_by_version['release'] / seconds:.2f}x |",
            flush=True,
        )


def benchmark_directory(data_directory: Path, compare_versions: Callable[..., None], temporary_directory: Path) -> None:
    pair_count = len(find_pairs(data_directory))
    compare_versions(f"{pair_count} pairs", [data_directory], pair_count * TILE_SIZE**2)


def iter_sparse_scenes(data_directory: Path, temporary_directory: Path) -> Iterator[tuple[str, list[Path]]]:
    """Write mosaics in which 10% of the tiles are the most densely built, and the others have no labeled building.

    The best case uses only empty tiles that skipping omits. The worst case adds nodata, shadow and false detections.
    """
    building_fractions = {tile.name: read_ground_truth(tile).buildings.mean() for tile in find_pairs(data_directory)}
    tiles = sorted(find_pairs(data_directory), key=lambda tile: -building_fractions[tile.name])
    empty_pairs = [load_images(tile) for tile in tiles if not building_fractions[tile.name]]
    models = list(map(load_model, ("fast", "slim")))
    skippable_pairs = [
        (pre_image, post_image)
        for pre_image, post_image in empty_pairs
        if all(
            select_if_post_required(pre_image, remove_small_components(model.localize_buildings(pre_image).prediction))
            is None
            for model in models
        )
    ] or sys.exit(f"{data_directory} has no clear tile without buildings.")
    cases_by_layout = {
        "one town on a skippable background": (TOWN_CELLS, skippable_pairs),
        "eight villages on a mixed background": (VILLAGE_CELLS, empty_pairs),
    }
    for layout_name, (built_cells, background_pairs) in cases_by_layout.items():
        built_iterator, background_iterator = map(load_images, tiles), cycle(background_pairs)
        mosaic = np.zeros((2, 3, ROW_COUNT, TILE_SIZE, COLUMN_COUNT, TILE_SIZE), np.uint8)
        for row, column in np.ndindex(ROW_COUNT, COLUMN_COUNT):
            pair = next(built_iterator if (row, column) in built_cells else background_iterator)
            mosaic[:, :, row, :, column] = np.moveaxis(pair, 3, 1)
        scene_paths = [
            write_geotiff(temporary_directory / f"{phase}.tif", image.reshape(3, ROW_COUNT * TILE_SIZE, -1))
            for phase, image in zip(("pre", "post"), mosaic, strict=True)
        ]
        yield layout_name, scene_paths


def benchmark_scene(data_directory: Path, compare_versions: Callable[..., None], temporary_directory: Path) -> None:
    for layout_name, scene_paths in iter_sparse_scenes(data_directory, temporary_directory):
        compare_versions(f"A scene with {layout_name}", scene_paths, ROW_COUNT * COLUMN_COUNT * TILE_SIZE**2)


PARTS = {"files": benchmark_directory, "scene": benchmark_scene}
DIRECTORY_TYPE = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command(help=__doc__)
@click.argument("data_directory", type=DIRECTORY_TYPE)
@click.argument("release_python", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--only", multiple=True, type=click.Choice(list(PARTS)))
@click.option("--rounds", "round_count", default=3, help="The median of this many runs is reported.")
def main(data_directory: Path, release_python: Path, only: tuple[str, ...], round_count: int) -> None:
    compare_versions = partial(compare_throughput, release_python=release_python, round_count=round_count)
    print_hardware()
    for part_name in only or PARTS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            PARTS[part_name](data_directory, compare_versions, Path(temporary_directory))
        print(flush=True)


if __name__ == "__main__":
    main()
