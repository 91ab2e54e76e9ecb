"""Evaluate screening for buildings at half resolution before the full first stage. `infer` does not do this.

python -m benchmarks.speed.screening XBD [--only recall|scene]

A square cell passes the screen if the half-resolution pass finds any building pixel in it.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import cv2
import numpy as np

from benchmarks.speed.release_comparison import iter_sparse_scenes
from dmgbench import assess_scene, load_model
from dmgbench.core.buildings import MIN_BUILDING_AREA_PX
from dmgbench.core.prediction import Prediction
from dmgbench.data.xbd.tiles import find_pairs, load_images
from dmgbench.models.two_stage_model import Localization

CELL_SIZES_PX = (128, 256, 512, 1024)


def find_occupied_cells(mask: np.ndarray, cell_px: int) -> np.ndarray:
    return mask.reshape(-1, cell_px, mask.shape[1] // cell_px, cell_px).any((1, 3))


def halve_resolution(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, None, fx=0.5, fy=0.5)


def print_recall(data_directory: Path) -> None:
    model, seconds_by_resolution = load_model(device="cpu"), Counter()
    counts_by_cell_px = {cell_px: Counter() for cell_px in CELL_SIZES_PX}
    for tile in find_pairs(data_directory):
        pre_image, masks_by_resolution = load_images(tile)[0], {}
        for resolution, image in (("full", pre_image), ("half", halve_resolution(pre_image))):
            start_time = time.process_time()
            masks_by_resolution[resolution] = model.localize_buildings(image).prediction.buildings
            seconds_by_resolution[resolution] += time.process_time() - start_time
        _, building_ids, component_statistics, _ = cv2.connectedComponentsWithStats(
            masks_by_resolution["full"], connectivity=4
        )
        is_building = (component_statistics[:, cv2.CC_STAT_AREA] >= MIN_BUILDING_AREA_PX) & (
            np.arange(len(component_statistics)) > 0
        )
        for cell_px, cell_counts in counts_by_cell_px.items():
            is_selected_cell = find_occupied_cells(masks_by_resolution["half"], cell_px // 2)
            is_empty = ~find_occupied_cells(is_building[building_ids], cell_px)
            retained_ids = np.unique(building_ids[is_selected_cell.repeat(cell_px, 0).repeat(cell_px, 1)])
            cell_counts.update(
                buildings=is_building.sum(),
                retained=is_building[retained_ids].sum(),
                empty=is_empty.sum(),
                empty_selected=(is_empty & is_selected_cell).sum(),
            )
    print(
        f"The half-resolution pass takes {seconds_by_resolution['half'] / seconds_by_resolution['full']:.0%} of the "
        "full pass's CPU time."
    )
    print("| Cell, px | Buildings | In cells that pass | Empty cells that pass |\n|--:|--:|--:|--:|")
    for cell_px, cell_counts in counts_by_cell_px.items():
        print(
            f"| {cell_px} | {cell_counts['buildings']:,} | {cell_counts['retained'] / cell_counts['buildings']:.2%} | "
            f"{cell_counts['empty_selected']:,} of {cell_counts['empty']:,} |"
        )


def print_scene_speedup(data_directory: Path) -> None:
    """Compare the CPU time of `infer` with and without screening each window."""
    model, screening_model = load_model(device="cpu"), load_model(device="cpu")

    def localize_after_screening(pre_image: np.ndarray) -> Localization:
        if model.localize_buildings(halve_resolution(pre_image)).prediction.buildings.any():
            return model.localize_buildings(pre_image)
        empty_mask = np.zeros(pre_image.shape[:2], np.uint8)
        return Localization(Prediction(empty_mask, empty_mask, interior=empty_mask), encoded=None)

    screening_model.localize_buildings = localize_after_screening
    with tempfile.TemporaryDirectory() as work_directory:
        for layout_name, scene_paths in iter_sparse_scenes(data_directory, Path(work_directory)):
            cpu_seconds_by_variant = []
            for variant_model in (model, screening_model):
                start_time = time.process_time()
                assess_scene(
                    variant_model, *scene_paths, Path(work_directory, "out"), overwrite=True, force=True, workers=0
                )
                cpu_seconds_by_variant.append(time.process_time() - start_time)
            print(
                f"{layout_name}: {cpu_seconds_by_variant[0]:.1f} CPU-s, {cpu_seconds_by_variant[1]:.1f} with "
                f"screening: {cpu_seconds_by_variant[0] / cpu_seconds_by_variant[1]:.2f}x"
            )


PARTS = {"recall": print_recall, "scene": print_scene_speedup}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A directory of labeled 1024 px pairs, some without buildings.")
    parser.add_argument("--only", choices=PARTS)
    arguments = parser.parse_args()
    for part_name in [arguments.only] if arguments.only else PARTS:
        PARTS[part_name](arguments.data)


if __name__ == "__main__":
    main()
