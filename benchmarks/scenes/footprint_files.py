"""Measure the time and peak memory of `infer` with a regional footprint file, with 10,000 footprints in the scene.

python -m benchmarks.scenes.footprint_files [FOOTPRINT_COUNT]
"""

import gzip
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import rasterio
import shapely
from affine import Affine
from PIL import Image

from benchmarks.common.measurement import DMGBENCH_EXECUTABLE, measure_command, print_hardware, run_command
from dmgbench.geo.grid import LON_LAT, transform_points

UTM_CRS, LEFT, TOP, SCENE_SIZE_M = "EPSG:32615", 360_000, 4_100_000, 1024
IN_SCENE_COUNT, BATCH_COUNT = 10_000, 50
FOOTPRINT_SIZE_DEGREES = 0.00007
UNIT_SQUARE_RING = [(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]


def write_synthetic_scenes(work_directory: Path) -> list[Path]:
    run_command(DMGBENCH_EXECUTABLE, "sample", work_directory / "synthetic", "--tiles", 1, "--size", 2 * SCENE_SIZE_M)
    for phase in ("pre", "post"):
        image = np.array(Image.open(next(work_directory.glob(f"synthetic/images/*_{phase}_*"))))
        transform = Affine(0.5, 0, LEFT, 0, -0.5, TOP)
        with rasterio.open(
            work_directory / f"{phase}.tif", "w", "GTiff", *image.shape, UTM_CRS, transform, image.dtype
        ) as dataset:
            dataset.write(image.transpose(2, 0, 1))
    return [work_directory / "pre.tif", work_directory / "post.tif"]


def iter_corner_batches(footprint_count: int) -> Iterator[np.ndarray]:
    """Yield footprint corners within 100 km of the scene, in random order so that a reader cannot skip any part."""
    rng, in_scene_count = np.random.default_rng(0), IN_SCENE_COUNT // BATCH_COUNT
    for _ in range(BATCH_COUNT):
        offsets_m = rng.uniform([2000, -100_000], [100_000, 100_000], (footprint_count // BATCH_COUNT, 2))
        offsets_m[:in_scene_count] = rng.uniform([10, 10 - SCENE_SIZE_M], [SCENE_SIZE_M - 10, -10], (in_scene_count, 2))
        yield transform_points(rng.permutation(offsets_m) + np.array([LEFT, TOP]), UTM_CRS, LON_LAT)


def write_text_footprints(
    output_path: Path, footprint_count: int, header: str, line_format: tuple[str, str, str, str]
) -> None:
    """Write a gzipped text file. `line_format` is (prefix, coordinate separator, vertex separator, suffix)."""
    prefix, coordinate_separator, vertex_separator, suffix = line_format
    with gzip.open(output_path, "wb", compresslevel=1) as file:
        file.write(header.encode())
        for corner_points in iter_corner_batches(footprint_count):
            x_texts, y_texts = (
                [
                    pa.array((axis_coordinates + corner_offset * FOOTPRINT_SIZE_DEGREES).round(13)).cast(pa.string())
                    for corner_offset in (0, 1)
                ]
                for axis_coordinates in corner_points.T
            )
            ring_texts = pc.binary_join_element_wise(
                *(
                    pc.binary_join_element_wise(x_texts[x_index], y_texts[y_index], coordinate_separator)
                    for x_index, y_index in UNIT_SQUARE_RING
                ),
                vertex_separator,
            )
            file.write(pc.binary_join_element_wise(prefix, ring_texts, suffix, "").buffers()[2])


def write_google_footprints(output_path: Path, footprint_count: int) -> None:
    header = "latitude,longitude,area_in_meters,confidence,geometry,full_plus_code\n"
    write_text_footprints(
        output_path, footprint_count, header, ('37.03,-94.57,48.2,0.8123,"POLYGON((', " ", ", ", '))",86972C3H+3VXJ\n')
    )


def write_microsoft_footprints(output_path: Path, footprint_count: int) -> None:
    prefix = '{"type": "Feature", "properties": {"height": -1.0}, "geometry": {"type": "Polygon","coordinates": [[['
    write_text_footprints(output_path, footprint_count, "", (prefix, ", ", "], [", "]]]}}\n"))


def write_overture_footprints(output_path: Path, footprint_count: int) -> None:
    def build_table(corner_points: np.ndarray) -> pa.Table:
        bounds = [*corner_points.T, *(corner_points + FOOTPRINT_SIZE_DEGREES).T]
        bbox_column = pa.StructArray.from_arrays(bounds, ["xmin", "ymin", "xmax", "ymax"])
        id_column = pa.array(corner_points[:, 0]).cast(pa.string())
        names_column = pa.StructArray.from_arrays([id_column], ["primary"])
        return pa.table(
            {
                "id": id_column,
                "geometry": shapely.to_wkb(shapely.box(*bounds)),
                "bbox": bbox_column,
                "names": names_column,
            }
        )

    geo_metadata = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": {"encoding": "WKB"}}}
    with pq.ParquetWriter(
        output_path, build_table(np.zeros((1, 2))).schema.with_metadata({"geo": json.dumps(geo_metadata)})
    ) as writer:
        for corner_points in iter_corner_batches(footprint_count):
            writer.write_table(build_table(corner_points))


def main(footprint_count: int) -> None:
    print_hardware()
    print("| File | Footprints | Excluded | Seconds | Peak GB |\n|---|---:|---:|---:|---:|")
    writers_by_file_name = {
        "overture.parquet": write_overture_footprints,
        "google.csv.gz": write_google_footprints,
        "microsoft.csv.gz": write_microsoft_footprints,
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        infer_command = [
            DMGBENCH_EXECUTABLE,
            "infer",
            *write_synthetic_scenes(work_directory),
            "-o",
            work_directory / "out",
            "--overwrite",
            "--footprints",
        ]
        for file_name, write_footprints in writers_by_file_name.items():
            for file_footprint_count in (IN_SCENE_COUNT, footprint_count):
                write_footprints(work_directory / file_name, file_footprint_count)
                wall_seconds, peak_bytes = measure_command(*infer_command, work_directory / file_name)
                excluded_count = json.loads((work_directory / "out/scene.json").read_text())["footprints_left_out"]
                print(
                    f"| {file_name} | {file_footprint_count:,} | {excluded_count:,} | "
                    f"{wall_seconds:.1f} | {peak_bytes / 1e9:.2f} |",
                    flush=True,
                )
            (work_directory / file_name).unlink()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 5_000_000)
