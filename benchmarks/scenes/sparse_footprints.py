"""Compare the time for footprints on 1/32 of a densely built synthetic scene with that for footprints everywhere.

python -m benchmarks.scenes.sparse_footprints [--size 12000] [--model fast]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyogrio
import shapely

from benchmarks.common.inputs import BLOCK_SIZE, CRS, LEFT, TOP, write_vrt_scenes
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.geo.outputs.layers import read_layers
from dmgbench.models.registry import load_model
from dmgbench.results.scene import BUILDINGS_GPKG
from dmgbench.workflows.scene.assess import assess_scene

AREA_FRACTION, MAX_TIME_FRACTION = 1 / 32, 1 / 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=12_000)
    parser.add_argument("--model", default="fast")
    arguments = parser.parse_args()
    model = load_model(arguments.model)
    model.predict(*np.full((2, 1, 1024, 1024, 3), 90, np.uint8))
    block_polygons = np.array([building.polygon for building in generate_pair(0, BLOCK_SIZE).buildings])
    block_offsets = range(0, arguments.size, BLOCK_SIZE)
    corners = np.concatenate([block_polygons + np.array([x, y]) for y in block_offsets for x in block_offsets])
    corners = corners[(corners < arguments.size).all((1, 2))]
    is_in_center = (np.abs(corners.mean(1) - arguments.size / 2) < arguments.size * AREA_FRACTION**0.5 / 2).all(1)
    wkb_geometries = shapely.to_wkb(shapely.polygons(corners * [0.5, -0.5] + [LEFT, TOP]))
    wall_and_cpu_seconds, damage_classes, unmatched_counts = [], [], []
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        scene_paths = write_vrt_scenes(work_directory / "scenes", arguments.size)
        for variant_name, is_selected in (("sparse", is_in_center), ("dense", np.ones_like(is_in_center))):
            footprints_path, output_directory = work_directory / f"{variant_name}.gpkg", work_directory / variant_name
            pyogrio.raw.write(footprints_path, wkb_geometries[is_selected], [], [], crs=CRS, geometry_type="Polygon")
            start_times = np.array([time.perf_counter(), time.process_time()])
            result = assess_scene(model, *scene_paths, output_directory, footprints=footprints_path)
            wall_and_cpu_seconds.append(np.array([time.perf_counter(), time.process_time()]) - start_times)
            damage_classes.append(read_layers(output_directory / BUILDINGS_GPKG)[0].table["damage"].to_numpy())
            unmatched_counts.append(result.without_footprint.building_count)
            print(
                f"{variant_name}: {is_selected.sum():,} footprints in {wall_and_cpu_seconds[-1][0]:.1f} s, "
                f"{wall_and_cpu_seconds[-1][1]:.1f} CPU-s",
                flush=True,
            )
    wall_ratio, cpu_ratio = wall_and_cpu_seconds[0] / wall_and_cpu_seconds[1]
    changed_count = np.count_nonzero(damage_classes[0] != damage_classes[1][is_in_center])
    print(
        f"{wall_ratio:.0%} of the time, {cpu_ratio:.0%} of the CPU time (target: {MAX_TIME_FRACTION:.0%}); "
        f"{changed_count} damage classes differ"
    )
    print(
        f"estimated {unmatched_counts[0]:,} buildings with no footprint, "
        f"where {np.count_nonzero(~is_in_center):,} were generated"
    )
    sys.exit(bool(wall_ratio > MAX_TIME_FRACTION or changed_count))


if __name__ == "__main__":
    main()
