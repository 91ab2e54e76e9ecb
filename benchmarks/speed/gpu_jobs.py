"""Measure the throughput from input files to output files on a GPU, with the default settings and every check.

    python -m benchmarks.speed.gpu_jobs XBD [--release-python PYTHON]

XBD contains labeled 1024 px pairs, which are repeated. The scene repeats the first four. PYTHON is an interpreter with
an earlier release installed, which runs `fast` on smaller inputs for comparison.
"""

import sys
import tempfile
from pathlib import Path

import click

from benchmarks.common.inputs import TILE_SIZE, read_mosaic_blocks, repeat_tiles, write_vrt_scenes
from benchmarks.common.measurement import print_hardware
from benchmarks.speed.timed_job import run_timed_job
from dmgbench.core.model_metadata import ModelSpec

WARM_UP_PAIR_COUNT, WARM_UP_SCENE_PX = 8, 3232


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--release-python", type=click.Path(exists=True, dir_okay=False))
@click.option("--pairs", "pair_count", default=4000, help="The number of pairs in the directory.")
@click.option("--scene-size", "scene_px", default=40_000, help="Side length of the scene, in pixels.")
def main(data_directory: Path, release_python: str | None, pair_count: int, scene_px: int) -> None:
    print_hardware()
    print("| Function | Version | Model | Mpx | Mpx/s | Busy cores | Main process, CPU ms per Mpx |")
    print("|---|---|---|--:|--:|--:|--:|")
    versions = [("current", sys.executable, ModelSpec().model, pair_count, scene_px)]
    if release_python:
        versions.append(("release", release_python, "fast", pair_count // 8, scene_px // 3))
    blocks = read_mosaic_blocks(data_directory)
    for version, python_path, model_name, version_pair_count, version_scene_px in versions:
        with tempfile.TemporaryDirectory() as work_directory:
            pair_directories = [
                repeat_tiles(data_directory, tile_count, Path(work_directory, f"pairs-{index}"))
                for index, tile_count in enumerate((WARM_UP_PAIR_COUNT, version_pair_count))
            ]
            scene_arguments = [
                ",".join(map(str, write_vrt_scenes(Path(work_directory, f"scene-{index}"), side_px, blocks)))
                for index, side_px in enumerate((WARM_UP_SCENE_PX, version_scene_px))
            ]
            for function_name, inputs, pixel_count in (
                ("infer_folder", pair_directories, version_pair_count * TILE_SIZE**2),
                ("evaluate", pair_directories, version_pair_count * TILE_SIZE**2),
                ("assess_scene", scene_arguments, version_scene_px**2),
            ):
                [measurements], megapixels = (
                    run_timed_job(python_path, function_name, model_name, inputs),
                    pixel_count / 1e6,
                )
                print(
                    f"| {function_name} | {version} | {model_name} | {megapixels:,.0f} | "
                    f"{megapixels / measurements['seconds']:.0f} "
                    f"| {measurements['total_cpu_seconds'] / measurements['seconds']:.1f} "
                    f"| {1000 * measurements['main_cpu_seconds'] / megapixels:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
