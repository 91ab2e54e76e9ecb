"""Measure the host CPU overhead, which bounds GPU throughput, with a model that replays cached predictions.

    python -m benchmarks.speed.host_overhead XBD [--release-python PYTHON] [--only infer_folder|evaluate|assess_scene]

XBD contains labeled 1024 px pairs. PYTHON is an interpreter with an earlier release installed, for comparison.
"""

import sys
import tempfile
import time
from pathlib import Path

import click
import cv2

from benchmarks.common.inputs import TILE_SIZE, read_mosaic_blocks, repeat_tiles, write_vrt_scenes
from benchmarks.common.measurement import print_hardware
from benchmarks.speed.timed_job import run_timed_job
from dmgbench.core.hardware import disable_malloc_trimming

FUNCTIONS = ("infer_folder", "evaluate", "assess_scene")
DISTINCT_PAIR_COUNT, PAIR_COUNT = 22, 440
WARM_UP_SCENE_PX, SCENE_PX = 3232, 12_640  # both are tiled with 1664 px windows


def measure_opencv_seconds_per_pair(pairs_directory: Path) -> float:
    disable_malloc_trimming()
    image_paths = sorted(pairs_directory.glob("*_disaster.png"))
    start_time = time.thread_time()
    for image_path in image_paths * 2:
        cv2.imread(str(image_path), cv2.IMREAD_COLOR_RGB)
    return (time.thread_time() - start_time) / len(image_paths)


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--release-python", type=click.Path(exists=True, dir_okay=False))
@click.option("--only", multiple=True, type=click.Choice(FUNCTIONS))
def main(data_directory: Path, release_python: str | None, only: tuple[str, ...]) -> None:
    print_hardware()
    with tempfile.TemporaryDirectory() as directory_name:
        work_directory = Path(directory_name)
        distinct_pairs_directory = repeat_tiles(data_directory, DISTINCT_PAIR_COUNT, work_directory / "distinct")
        decode_seconds = measure_opencv_seconds_per_pair(distinct_pairs_directory)
        print(f"OpenCV decodes a pair in {1000 * decode_seconds:.1f} ms. CPU times are per 1024 px pair.\n")
        print(
            "| Function | Version | One core, ms | In OpenCV decodes | Two cores, ms | Of which the main process "
            "| Busy cores | Speedup on two cores |\n|---|---|--:|--:|--:|--:|--:|--:|"
        )
        for function_name in only or FUNCTIONS:
            if function_name == "assess_scene":
                blocks, pair_count = read_mosaic_blocks(data_directory), SCENE_PX**2 / TILE_SIZE**2
                scene_path_pairs = [
                    write_vrt_scenes(work_directory / str(side_px), side_px, blocks)
                    for side_px in (WARM_UP_SCENE_PX, SCENE_PX)
                ]
                inputs = [",".join(map(str, paths)) for paths in scene_path_pairs]
            else:
                pair_count = PAIR_COUNT
                inputs = [
                    distinct_pairs_directory,
                    repeat_tiles(distinct_pairs_directory, PAIR_COUNT, work_directory / function_name),
                ]
            for version, python_path in {"current": sys.executable, "release": release_python}.items():
                if python_path:
                    one_core_timing, two_core_timing = run_timed_job(
                        python_path, function_name, "fast", inputs, "--replay", "--cores=1", "--cores=2"
                    )
                    one_core_ms, total_ms, main_ms = (
                        1000 * timing[f"{name}_cpu_seconds"] / pair_count
                        for timing, name in (
                            (one_core_timing, "total"),
                            (two_core_timing, "total"),
                            (two_core_timing, "main"),
                        )
                    )
                    busy_core_count = two_core_timing["total_cpu_seconds"] / two_core_timing["seconds"]
                    print(
                        f"| {function_name} | {version} | {one_core_ms:.1f} "
                        f"| {one_core_ms / 1000 / decode_seconds:.2f} "
                        f"| {total_ms:.1f} | {main_ms:.2f} | {busy_core_count:.2f} "
                        f"| {one_core_timing['seconds'] / two_core_timing['seconds']:.2f}x |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
