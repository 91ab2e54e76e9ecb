"""Measure the serial part of a dense scene, which is the CPU time of the main process with precomputed model output.

    python -m benchmarks.scenes.host_overhead XBD [--side-px 12000] [--release-python PYTHON]

The scene repeats the first four pairs in XBD, which should be densely built. PYTHON is an interpreter with an earlier
release installed, for comparison.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from benchmarks.common.inputs import read_mosaic_blocks, write_vrt_scenes
from benchmarks.common.measurement import print_hardware
from benchmarks.scenes import replayed_scene


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--side-px", default=12_000)
@click.option("--release-python", type=click.Path(exists=True, dir_okay=False))
def main(data_directory: Path, side_px: int, release_python: str | None) -> None:
    print_hardware()
    megapixels = side_px**2 / 1e6
    with tempfile.TemporaryDirectory() as work_directory:
        scene_paths = write_vrt_scenes(Path(work_directory, "scenes"), side_px, read_mosaic_blocks(data_directory))
        for version, python_path in {"current": sys.executable, "release": release_python}.items():
            if not python_path:
                continue
            measurements = json.loads(
                subprocess.check_output([python_path, "-P", replayed_scene.__file__, *scene_paths])
            )
            print(
                f"{version}: {megapixels:.0f} Mpx, {measurements['building_count']:,} buildings, "
                f"{1000 * measurements['total_cpu_seconds'] / megapixels:.0f} CPU-ms/Mpx in all processes\n\n"
                "| Stage | Wall time, ms/Mpx | Main process, CPU-ms/Mpx |\n|---|--:|--:|"
            )
            for stage, (wall_seconds, cpu_seconds) in measurements["stages"].items():
                print(f"| {stage} | {1000 * wall_seconds / megapixels:.1f} | {1000 * cpu_seconds / megapixels:.1f} |")
            print(flush=True)


if __name__ == "__main__":
    main()
