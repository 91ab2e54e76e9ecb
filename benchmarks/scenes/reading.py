"""Measure the CPU time of reading a synthetic scene.

python -m benchmarks.scenes.reading [warp] [files] [sparse]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import rasterio
from affine import Affine
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from benchmarks.common.inputs import CRS, SCENE_TRANSFORM
from dmgbench.core.windows import plan_windows
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.engine.scene_windows import MAX_WINDOW_PX
from dmgbench.geo.imagery.layout import build_layout
from dmgbench.geo.imagery.scenes import Scene
from dmgbench.geo.sources.acquisitions import ImageryOptions
from dmgbench.geo.sources.inputs import find_imagery
from dmgbench.models.registry import load_model
from dmgbench.workflows.scene.assess import assess_scene

CREATION_OPTIONS = {"tiled": True, "compress": "deflate", "zlevel": 1, "predictor": 2}
SYNTHETIC_PAIR = generate_pair(0, 1024)


def measure_cpu_seconds(function: Callable[[], object], round_count: int = 3) -> float:
    cpu_seconds_by_round = []
    for _ in range(round_count):
        start_time = time.process_time()
        function()
        cpu_seconds_by_round.append(time.process_time() - start_time)
    return min(cpu_seconds_by_round)


def write_scene(
    output_path: Path,
    image: np.ndarray,
    transform: Affine = SCENE_TRANSFORM,
    crs: str = CRS,
    sparse_size_px: int | None = None,
) -> Path:
    """Write a GeoTIFF. With `sparse_size_px`, `image` is the top left corner of a sparse square file of that size."""
    output_path.parent.mkdir(parents=True, exist_ok=True)
    height, width = image.shape[:2]
    raster_size = (sparse_size_px, sparse_size_px) if sparse_size_px else (width, height)
    with rasterio.open(
        output_path, "w", "GTiff", *raster_size, 3, crs, transform, "uint8", sparse_ok=True, **CREATION_OPTIONS
    ) as dataset:
        dataset.write(image.transpose(2, 0, 1), window=Window(0, 0, width, height))
    return output_path


def write_scene_tiles(output_directory: Path, image: np.ndarray, tile_size_px: int) -> Path:
    for row in range(0, image.shape[0], tile_size_px):
        for column in range(0, image.shape[1], tile_size_px):
            tile = image[row : row + tile_size_px, column : column + tile_size_px]
            write_scene(
                output_directory / f"{row}-{column}.tif", tile, SCENE_TRANSFORM @ Affine.translation(column, row)
            )
    return output_directory


def repeat_image(image: np.ndarray, height: int, width: int) -> np.ndarray:
    return np.tile(image, (-(-height // len(image)), -(-width // len(image)), 1))[:height, :width]


def read_with_dmgbench(scene: Scene) -> None:
    for window in plan_windows(scene.grid.height, scene.grid.width, MAX_WINDOW_PX):
        scene.read_raw(window.read_bounds)


def read_with_gdal(scene: Scene) -> None:
    """Read each window through one `WarpedVRT` per file, opened once and read only within the file's extent."""
    grid = scene.grid
    grid_options = {"crs": grid.crs, "transform": grid.transform, "width": grid.width, "height": grid.height}
    with ExitStack() as stack:
        datasets = [stack.enter_context(rasterio.open(file.location)) for file in scene.files]
        warped_datasets = [
            stack.enter_context(WarpedVRT(file, resampling=Resampling.cubic, **grid_options)) for file in datasets
        ]
        for window in plan_windows(grid.height, grid.width, MAX_WINDOW_PX):
            rows, columns = window.read_bounds
            pixels = np.zeros((3, rows.stop - rows.start, columns.stop - columns.start), np.uint8)
            for index in scene.file_boundaries.query(grid.get_area_polygon(window.read_bounds)):
                overlap = scene.file_boundaries.geometries[index] & grid.get_area_polygon(window.read_bounds)
                (x0, y1), (x1, y0) = (
                    grid.to_pixel_coordinates(np.reshape(overlap.bounds, (2, 2))).round().astype(int).tolist()
                )
                target_pixels = pixels[:, y0 - rows.start : y1 - rows.start, x0 - columns.start : x1 - columns.start]
                target_pixels[:] = warped_datasets[index].read(window=Window(x0, y0, x1 - x0, y1 - y0))


def benchmark_resampling(work_directory: Path) -> None:
    image = repeat_image(SYNTHETIC_PAIR.post, 3072, 3072)
    original_path = write_scene(work_directory / "plain.tif", image)
    with (
        rasterio.open(original_path) as dataset,
        WarpedVRT(dataset, crs="EPSG:4326", resampling=Resampling.bilinear) as warped_dataset,
    ):
        geographic_path = write_scene(
            work_directory / "degrees.tif",
            warped_dataset.read().transpose(1, 2, 0),
            warped_dataset.transform,
            warped_dataset.crs,
        )
    paths_by_variant = {
        "on the grid": original_path,
        "at 0.3 m": write_scene(
            work_directory / "fine.tif", cv2.resize(image, (5120, 5120)), SCENE_TRANSFORM @ Affine.scale(0.6)
        ),
        "in degrees": geographic_path,
        "in 36 files": write_scene_tiles(work_directory / "pieces", image, 512),
    }
    for variant_name, variant_path in paths_by_variant.items():
        (scene,) = build_layout(find_imagery(original_path, [variant_path], ImageryOptions())).posts
        dmgbench_seconds, gdal_seconds = (
            measure_cpu_seconds(partial(read_scene, scene)) for read_scene in (read_with_dmgbench, read_with_gdal)
        )
        print(
            f"{variant_name}: dmgbench {dmgbench_seconds:.2f} s, WarpedVRT {gdal_seconds:.2f} s, "
            f"{gdal_seconds / dmgbench_seconds:.1f} times as long",
            flush=True,
        )


def measure_inference_cpu_seconds(work_directory: Path, *scene_paths: Path) -> float:
    model = load_model("fast")
    model.predict(SYNTHETIC_PAIR.pre[None], SYNTHETIC_PAIR.post[None])
    return measure_cpu_seconds(
        lambda: assess_scene(model, *scene_paths, work_directory / "out", overwrite=True), round_count=2
    )


def benchmark_file_count(work_directory: Path) -> None:
    for tile_size_px in (64, 128):
        _compare_file_counts(work_directory / str(tile_size_px), tile_size_px)


def _compare_file_counts(work_directory: Path, tile_size_px: int) -> None:
    images_by_phase = {
        phase: repeat_image(getattr(SYNTHETIC_PAIR, phase), 40 * tile_size_px, 50 * tile_size_px)
        for phase in ("pre", "post")
    }
    single_file_seconds = measure_inference_cpu_seconds(
        work_directory,
        *(write_scene(work_directory / f"{phase}.tif", image) for phase, image in images_by_phase.items()),
    )
    multi_file_seconds = measure_inference_cpu_seconds(
        work_directory,
        *(write_scene_tiles(work_directory / phase, image, tile_size_px) for phase, image in images_by_phase.items()),
    )
    print(
        f"one file per scene: {single_file_seconds:.1f} s; 2,000 of {tile_size_px} px: {multi_file_seconds:.1f} s, "
        f"{multi_file_seconds / single_file_seconds:.1f} times as long"
    )


def benchmark_sparse_scene(work_directory: Path) -> None:
    dense_seconds, sparse_seconds = (
        measure_inference_cpu_seconds(
            work_directory,
            *(
                write_scene(
                    work_directory / f"{phase}.tif", getattr(SYNTHETIC_PAIR, phase), sparse_size_px=sparse_size_px
                )
                for phase in ("pre", "post")
            ),
        )
        for sparse_size_px in (None, 30_000)
    )
    print(f"0.26 km2 alone: {dense_seconds:.1f} s; in a sparse 30,000 px scene: {sparse_seconds:.1f} s")


def main() -> None:
    benchmarks_by_name = {"warp": benchmark_resampling, "files": benchmark_file_count, "sparse": benchmark_sparse_scene}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(benchmarks_by_name))
    for benchmark_name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as work_directory:
            benchmarks_by_name[benchmark_name](Path(work_directory))


if __name__ == "__main__":
    main()
