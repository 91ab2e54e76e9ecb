"""Measure training throughput with each augmentation, the tile cache's speedup, and augmentation's operation count.

python -m benchmarks.speed.training XBD [--steps 40] [--device auto] [--batch-size N] [--crop PX]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dmgbench.data.xbd.splits import Partition, is_labeled
from dmgbench.data.xbd.tiles import find_pairs
from dmgbench.models.catalog import TRAINABLE_ARCHITECTURES
from dmgbench.training.augmentation import build_augmented_batch
from dmgbench.training.config import AUGMENTATIONS, TrainingConfig
from dmgbench.training.crops import CropSampler
from dmgbench.training.processes import initialize_processes
from dmgbench.training.step_timing import measure_step_seconds
from dmgbench.training.tile_store import TileStore
from dmgbench.training.trainer import GPU_BATCH_SIZE, Trainer

MAX_TILE_COUNT, CROP_COUNT = 24, 200


class OperationCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.call_count = self.kernel_count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.call_count += 1
        self.kernel_count += not operation.is_view
        return operation(*args, **kwargs or {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--crop", type=int)
    arguments = parser.parse_args()
    tiles = [tile for tile in find_pairs(arguments.data) if is_labeled(tile)]
    tiles = tiles[:: 1 + len(tiles) // MAX_TILE_COUNT]
    processes = initialize_processes(arguments.device)
    with tempfile.TemporaryDirectory() as cache_directory:
        tile_store = TileStore(Path(cache_directory))
        training_tiles = tile_store.index_tiles(tiles)
        start_time = time.perf_counter()
        for tile in training_tiles:
            tile_store.load_planes(tile)
        tiles_per_second = len(training_tiles) / (time.perf_counter() - start_time)

        print(f"{processes.runtime.device}, {processes.runtime.precision}; median of {arguments.steps} steps")
        print("| Model | Stage | Batch | Crop, px | Crops/s, basic | Crops/s, robust | Added step time |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for model_name in TRAINABLE_ARCHITECTURES:
            step_seconds_by_augmentation = {}
            for augmentation in AUGMENTATIONS:
                config = TrainingConfig(
                    model=model_name, batch_size=arguments.batch_size, crop=arguments.crop, augmentation=augmentation
                )
                trainer = Trainer(Partition(tiles, [], []), config, tile_store, processes)
                step_seconds_by_augmentation[augmentation] = measure_step_seconds(trainer, arguments.steps)
            batch_size, crop_size_px = trainer.config.batch_size, trainer.config.crop
            for stage, basic_seconds in step_seconds_by_augmentation["basic"].items():
                robust_seconds = step_seconds_by_augmentation["robust"][stage]
                print(
                    f"| {model_name} | {stage} | {batch_size} | {crop_size_px} | {batch_size / basic_seconds:.1f} | "
                    f"{batch_size / robust_seconds:.1f} | {robust_seconds / basic_seconds - 1:.0%} |"
                )

        sampler, rng = CropSampler(tile_store, training_tiles, crop_size_px, lambda _: True), np.random.default_rng(0)
        start_time = time.perf_counter()
        for _ in range(CROP_COUNT):
            sampler.sample_crop(rng)
        crops_per_second = CROP_COUNT / (time.perf_counter() - start_time)
        batch = torch.from_numpy(np.stack([sampler.sample_crop(rng) for _ in range(GPU_BATCH_SIZE)]))
    with OperationCounter() as operation_counter:
        build_augmented_batch(batch, processes.runtime.device, cutmix_fraction=0.3, degrade=True)
    print(
        f"\nAugmenting {GPU_BATCH_SIZE} crops takes {operation_counter.call_count} torch operations; "
        f"{operation_counter.kernel_count} without views."
    )
    print(
        f"One thread decodes {tiles_per_second:.0f} tiles/s, and samples {crops_per_second:.0f} cached crops/s: "
        f"{crops_per_second / tiles_per_second:.0f}x."
    )


if __name__ == "__main__":
    main()
