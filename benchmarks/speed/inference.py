"""Measure network throughput, pipeline throughput, start-up time and peak memory, as ratios within one run.

    python -m benchmarks.speed.inference XBD [--only network|pipeline|start|memory]... [--compile]

XBD is a directory of 1024 px pairs. `dmgbench sample` generates synthetic ones.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np

from benchmarks.common.inputs import repeat_tiles
from benchmarks.common.measurement import (
    DMGBENCH_EXECUTABLE,
    measure_command,
    measure_median_seconds,
    print_hardware,
    run_command,
)
from dmgbench import DamageModel, infer_folder, load_model
from dmgbench.core.hardware import count_usable_cores
from dmgbench.data.xbd.file_names import FileRole
from dmgbench.data.xbd.tiles import find_pairs, load_images
from dmgbench.models.catalog import get_checkpoint_path

PIPELINE_PAIR_COUNT = 88
MODEL_NAMES = ("slim", "fast", "siamese-unet")


def build_forward_runner(model: DamageModel, image_pair: tuple[np.ndarray, np.ndarray]):
    model.configure_for_workload(float("inf"))
    inputs = model.prepare(*(np.stack([image] * model.default_batch_size) for image in image_pair))

    def run_forward() -> None:
        model.forward(inputs)
        model.synchronize()

    return run_forward


def build_published_runner(reference_model: DamageModel, image_pair: tuple[np.ndarray, np.ndarray]):
    """Return a function that runs siamese-unet as published: fp32, unoptimized, on sixteen separate 256 px patches."""
    import torch

    from dmgbench.models.checkpoint_model import read_checkpoint

    device = reference_model.card.device
    network = read_checkpoint(get_checkpoint_path("siamese-unet")).network.to(device)
    images = [
        network.standardize_images(torch.tensor(image, device=device).permute(2, 0, 1)[None] / 255)
        for image in image_pair
    ]
    patch_origins = [(y, x) for y in range(0, 1024, 256) for x in range(0, 1024, 256)]
    patches = [[image[..., y : y + 256, x : x + 256].contiguous() for image in images] for y, x in patch_origins]

    @torch.inference_mode()
    def run_patches() -> None:
        for patch_pair in patches:
            pre_features, post_features = map(network.encode_images, patch_pair)
            network.localize_buildings(pre_features)
            network.localize_buildings(post_features)
            network.classify_damage(pre_features, post_features)
        reference_model.synchronize()

    return run_patches


def benchmark_network(data_directory: Path, temporary_directory: Path, include_compiled: bool) -> None:
    image_pair = load_images(find_pairs(data_directory)[0])
    models_by_name = {name: load_model(name) for name in MODEL_NAMES}
    if models_by_name["slim"].card.device == "cpu":
        models_by_name |= {f"{name}, float": load_model(name, precision="float") for name in ("slim", "fast")}
        models_by_name["xview2-5"] = load_model("xview2-5", allow_random_weights=True)
        models_by_name |= {
            f"{name}, compiled": load_model(name, compile=True) for name in MODEL_NAMES if include_compiled
        }
    else:
        models_by_name |= {f"{name}, not compiled": load_model(name, compile=False) for name in MODEL_NAMES}
    runners_by_name = {name: build_forward_runner(model, image_pair) for name, model in models_by_name.items()}
    seconds_by_name = measure_median_seconds(
        {
            **runners_by_name,
            "siamese-unet, as published": build_published_runner(models_by_name["siamese-unet"], image_pair),
        },
        7,
        warm_up_count=2,
    )
    seconds_by_name = {
        name: seconds / (models_by_name[name].default_batch_size if name in models_by_name else 1)
        for name, seconds in seconds_by_name.items()
    }
    baseline_seconds = min(seconds for name, seconds in seconds_by_name.items() if name.startswith("siamese-unet"))
    print("| Network | Precision | ms per pair | Mpx/s | Against the fastest siamese-unet |\n|---|---|--:|--:|--:|")
    for name, seconds in seconds_by_name.items():
        precision = models_by_name[name].card.precision if name in models_by_name else "fp32"
        print(
            f"| {name} | {precision} | {1000 * seconds:,.2f} "
            f"| {1024**2 / seconds / 1e6:,.2f} | {baseline_seconds / seconds:.1f}x |"
        )


def benchmark_pipeline(data_directory: Path, temporary_directory: Path, include_compiled: bool) -> None:
    """Compare CPU pipeline throughput with its upper bound: perfectly parallel decoding plus the forward pass."""
    model = load_model(device="cpu", skip=False)  # skipping could exceed the upper bound
    tiles_directory = repeat_tiles(data_directory, PIPELINE_PAIR_COUNT, temporary_directory / "tiles")
    tiles = find_pairs(tiles_directory)
    run_forward = build_forward_runner(model, load_images(tiles[0]))
    run_forward()
    runners_by_name = {
        "decode": lambda: sum(pre.size for pre, _ in map(load_images, tiles)),
        "network": lambda: [run_forward() for _ in tiles],
        "end to end": partial(infer_folder, model, tiles_directory, temporary_directory / "out", overwrite=True),
    }
    seconds_by_name = measure_median_seconds(runners_by_name, round_count=1, warm_up_count=0)
    seconds_by_name["decode"] /= count_usable_cores()
    throughputs = ", ".join(
        f"{name} {len(tiles) * 1024**2 / seconds / 1e6:.1f}" for name, seconds in seconds_by_name.items()
    )
    limit_fraction = (seconds_by_name["decode"] + seconds_by_name["network"]) / seconds_by_name["end to end"]
    print(
        f"{model.card.name}, {model.card.precision}, skipping off, Mpx/s: {throughputs}: {limit_fraction:.0%} of the "
        "limit"
    )


def benchmark_startup(data_directory: Path, temporary_directory: Path, include_compiled: bool) -> None:
    tile = find_pairs(data_directory)[0]
    infer_command = (
        DMGBENCH_EXECUTABLE,
        "infer",
        tile.require_path(FileRole.PRE_IMAGE),
        tile.require_path(FileRole.POST_IMAGE),
        "-o",
        temporary_directory,
        "--overwrite",
    )
    commands_by_name = {
        "python -c pass": (sys.executable, "-c", "pass"),
        "dmgbench --help": (DMGBENCH_EXECUTABLE, "--help"),
        "import torch": (sys.executable, "-c", "import torch"),
        "infer, one pair": infer_command,
        "infer, one pair, --precision float": (*infer_command, "--precision", "float"),
    }
    for name, seconds in measure_median_seconds(
        {name: partial(run_command, *command) for name, command in commands_by_name.items()}, 5
    ).items():
        print(f"{name}: {seconds:.3f} s")


def benchmark_memory(data_directory: Path, temporary_directory: Path, include_compiled: bool) -> None:
    for tile_count in (30, 300):
        tiles_directory = repeat_tiles(data_directory, tile_count, temporary_directory / str(tile_count))
        seconds, peak_bytes = measure_command(
            DMGBENCH_EXECUTABLE, "infer", tiles_directory, "-o", temporary_directory / f"out-{tile_count}"
        )
        print(f"infer, {tile_count} tiles: {seconds:.1f} s, {peak_bytes / 2**20:,.0f} MiB")


PARTS = {
    "network": benchmark_network,
    "pipeline": benchmark_pipeline,
    "start": benchmark_startup,
    "memory": benchmark_memory,
}


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", "selected_part_names", multiple=True, type=click.Choice(list(PARTS)))
@click.option("--compile", "compiled", is_flag=True, help="Also time torch.compile, the default on a GPU.")
def main(data_directory: Path, selected_part_names: tuple[str, ...], compiled: bool) -> None:
    print_hardware()
    for part_name in selected_part_names or PARTS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            PARTS[part_name](data_directory, Path(temporary_directory), compiled)
        print(flush=True)


if __name__ == "__main__":
    main()
