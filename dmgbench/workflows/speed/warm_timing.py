"""Timing of a loaded model in the warm modes, `network` and `pipeline`."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import OutOfDeviceMemoryError
from dmgbench.core.files import write_bytes
from dmgbench.core.hardware import count_usable_cores
from dmgbench.core.output_files import OutputWriter
from dmgbench.core.stage_timer import StageTimer
from dmgbench.core.timing_modes import NETWORK
from dmgbench.data.codecs import encode_xbd_png
from dmgbench.data.images import Size
from dmgbench.data.xbd.tiles import Tile, build_pair_tile, load_images
from dmgbench.engine.executor import ExecutionOptions, Executor, open_executor
from dmgbench.engine.monitor import ResourceMonitor
from dmgbench.models.damage_model import DamageModel
from dmgbench.results.speed import Timing
from dmgbench.workflows.pairs.outputs import PairOutputs
from dmgbench.workflows.pairs.processing import PairJob, PairTask, run_pair_tasks

MIN_SIDE_PX = 256  # below this size, fixed overhead would distort the extrapolation
ENSEMBLE_WARM_UP_SIDE_PX = 64
MIN_PASSES_PER_BUDGET = 6  # a size is timed only if this many passes fit the budget
TARGET_SECONDS, TARGET_SAMPLE_COUNT, MIN_SAMPLE_COUNT = 2.0, 7, 3
STEADY_STATE_BATCH_COUNT = 64
MAX_PAIRS_PER_CORE = 50  # about 3 s of CPU time for decoding and validation, which are the bottleneck of a GPU run
PAIRS_PER_WORKER = 4  # minimum per timing sample, to amortize the time that workers are idle at the end of the sample


class ProbeResult(NamedTuple):
    """The measurements that determine the workload for timing a model.

    Attributes:
        size: Largest image size that fits the time budget.
        warm_up_seconds: Durations of the warm-up passes on a batch of that size. The last pass is warm.
        batch_size: Largest batch size that fits the time budget and the device memory.
        macs_per_pixel: Multiply-accumulate operations per pixel, or None if they cannot be counted.
    """

    size: Size
    warm_up_seconds: list[float]
    batch_size: int
    macs_per_pixel: float | None


def time_warm_modes(
    model: DamageModel,
    modes: Sequence[str],
    tiles: Sequence[Tile],
    image_size: Size,
    budget_seconds: float,
    scratch_directory: Path,
    execution_options: ExecutionOptions | None = None,
) -> list[Timing]:
    """Time a loaded model in `network` or `pipeline` mode.

    Args:
        model: Model to time.
        modes: Warm modes to time.
        tiles: Image pairs of size `image_size`.
        image_size: Height and width to time. Smaller images are used if this size exceeds the budget.
        budget_seconds: Time budget, which the modes share. It excludes compilation, and allows each mode at least
            one sample after one warm-up pass.
        scratch_directory: Directory for temporary files.
        execution_options: Worker count and batch size. A batch is halved if it exceeds the device memory or,
            unless its size is specified, the budget.

    Returns:
        One timing per mode.

    Raises:
        DmgbenchError: If an image is invalid, or a single pair exceeds the device memory.
    """
    execution_options, deadline = execution_options or ExecutionOptions(), time.perf_counter() + budget_seconds
    probe_result = _probe_model(
        model, load_images(tiles[0]), image_size, budget_seconds / len(modes), execution_options.batch_size
    )
    compile_seconds = probe_result.warm_up_seconds[0] if model.compiled else 0
    timings = []
    with open_executor(model, replace(execution_options, batch_size=probe_result.batch_size)) as executor:
        for index, mode in enumerate(modes):
            mode_budget_seconds = (deadline + compile_seconds - time.perf_counter()) / (len(modes) - index)
            timing = _time_mode(
                model, executor, mode, tiles, image_size, probe_result, mode_budget_seconds, scratch_directory
            )
            timings.append(msgspec.structs.replace(timing, compile_seconds=compile_seconds))
    return timings


def _probe_model(
    model: DamageModel,
    image_pair: tuple[Image, Image],
    image_size: Size,
    budget_seconds: float,
    requested_batch_size: int | None,
) -> ProbeResult:
    """Select the image size and batch size that fit `budget_seconds`, from the duration of a pass after warm-up."""
    candidate_sizes, batch_size = [image_size], requested_batch_size or model.default_batch_size
    # A small input underutilizes a GPU, so its duration cannot be extrapolated to a large input.
    while model.card.device == "cpu" and batch_size == 1 and min(candidate_sizes[0]) >= 2 * MIN_SIDE_PX:
        candidate_sizes.insert(0, (candidate_sizes[0][0] // 2, candidate_sizes[0][1] // 2))
    # One pass of an ensemble can take a minute on a CPU, so a small crop warms it up and gives its operation count.
    is_cpu_ensemble = model.card.device == "cpu" and (model.card.passes or 1) > 1
    crop_side_px = max(ENSEMBLE_WARM_UP_SIDE_PX, model.multiple)
    first_size = (crop_side_px, crop_side_px) if is_cpu_ensemble else candidate_sizes[0]
    start_time = time.perf_counter()
    mac_count = model.count_macs(_prepare_batch(model, image_pair, first_size, 1))
    pass_seconds = [time.perf_counter() - start_time]
    for timed_size in candidate_sizes:
        workload = partial(_run_forward_pass, model, _prepare_batch(model, image_pair, timed_size, 1))
        pass_seconds = pass_seconds if timed_size == first_size else [_measure_seconds(workload)]
        if timed_size == image_size or _is_largest_size_in_budget(pass_seconds[-1], budget_seconds):
            if timed_size == first_size or not is_cpu_ensemble or 2 * pass_seconds[-1] < budget_seconds:
                pass_seconds.append(_measure_seconds(workload))
            if _is_largest_size_in_budget(pass_seconds[-1], budget_seconds):
                break
    while (
        not requested_batch_size
        and batch_size > 1
        and MIN_SAMPLE_COUNT * batch_size * pass_seconds[-1] > budget_seconds
    ):
        batch_size //= 2
    model.configure_for_workload(float("inf"))  # warm modes measure the steady-state throughput of a long job
    if model.compiled or batch_size > 1:
        batch_size, pass_seconds = _warm_up_largest_batch(model, image_pair, timed_size, batch_size)
    return ProbeResult(timed_size, pass_seconds, batch_size, mac_count and mac_count / (first_size[0] * first_size[1]))


def _is_largest_size_in_budget(pass_seconds: float, budget_seconds: float) -> bool:
    return 4 * pass_seconds * MIN_PASSES_PER_BUDGET > budget_seconds


def _warm_up_largest_batch(
    model: DamageModel, image_pair: tuple[Image, Image], image_size: Size, batch_size: int
) -> tuple[int, list[float]]:
    """Halve the batch size until a batch fits in device memory, and return it with the durations of two passes."""
    while True:
        try:
            workload = partial(_run_forward_pass, model, _prepare_batch(model, image_pair, image_size, batch_size))
            return batch_size, [_measure_seconds(workload), _measure_seconds(workload)]
        except OutOfDeviceMemoryError:
            if batch_size == 1:
                raise
        batch_size //= 2


def _time_mode(
    model: DamageModel,
    executor: Executor,
    mode: str,
    tiles: Sequence[Tile],
    image_size: Size,
    probe_result: ProbeResult,
    budget_seconds: float,
    scratch_directory: Path,
) -> Timing:
    timed_size, warm_up_seconds, batch_size, macs_per_pixel = probe_result
    stage_timers: list[StageTimer] = []
    if mode == NETWORK:
        pair_count = batch_size
        workload = partial(
            _run_forward_pass, model, _prepare_batch(model, load_images(tiles[0]), timed_size, pair_count)
        )
    else:
        pair_count = batch_size * _compute_batches_per_sample(batch_size, warm_up_seconds[-1], budget_seconds)
        pair_seconds = warm_up_seconds[-1] / batch_size
        if (MIN_SAMPLE_COUNT + 1) * PAIRS_PER_WORKER * count_usable_cores() * pair_seconds < budget_seconds:
            executor.start_workers(float("inf"))  # an infinite pixel count selects the worker count of a long job
        pair_count = max(pair_count, PAIRS_PER_WORKER * executor.worker_count)
        sized_tiles = (
            tiles
            if timed_size == image_size
            else write_resized_pairs(tiles[:pair_count], timed_size, scratch_directory)
        )
        renamed_tiles = (
            replace(tile, name=f"pair_{index}") for index, tile in enumerate(islice(cycle(sized_tiles), pair_count))
        )
        masks_directory = scratch_directory / "masks"
        pair_tasks = [PairTask(tile, timed_size, OutputWriter(masks_directory)) for tile in renamed_tiles]
        workload = partial(_run_file_pipeline, executor, pair_tasks, masks_directory, stage_timers)
        if MIN_SAMPLE_COUNT * warm_up_seconds[-1] < budget_seconds:
            warm_up_seconds = [_measure_seconds(workload)]
            budget_seconds -= warm_up_seconds[0]
    with ResourceMonitor(_get_gpu_uuid(model)) as resource_monitor:
        if mode == NETWORK and warm_up_seconds[-1] > budget_seconds:  # the probe's last pass is a valid sample
            warm_up_seconds, sample_seconds = warm_up_seconds[:-1], warm_up_seconds[-1:]
        else:
            sample_seconds = _collect_samples(
                workload, budget_seconds, TARGET_SAMPLE_COUNT if mode == NETWORK else MIN_SAMPLE_COUNT
            )
    pixel_count = pair_count * timed_size[0] * timed_size[1]
    extrapolation_factor = image_size[0] * image_size[1] / (timed_size[0] * timed_size[1])
    latency_seconds = sample_seconds
    if mode != NETWORK and pair_count > 1:
        latency_seconds = [
            duration_seconds
            for timer in stage_timers[-len(sample_seconds) :]
            for duration_seconds in timer.item_seconds
        ]
    return Timing(
        model=model.card.name,
        mode=mode,
        card=model.card if mode == NETWORK else executor.model.card,
        random_weights=model.card.random_weights,
        seconds=sample_seconds,
        warm_up_seconds=warm_up_seconds,
        batch_size=batch_size if mode == NETWORK else executor.batch_size,
        workers=None if mode == NETWORK else executor.worker_count,
        latency_seconds=[duration_seconds * extrapolation_factor for duration_seconds in latency_seconds],
        pixels_per_sample=pixel_count,
        usage=resource_monitor.usage,
        compiled=model.compiled,
        skipping=mode != NETWORK and model.skips_empty_regions,
        extrapolated_from_px=None if timed_size == image_size else max(timed_size),
        gmac_per_pair=macs_per_pixel and macs_per_pixel * image_size[0] * image_size[1] / 1e9,
        stage_seconds_per_megapixel={
            stage: statistics.median(
                stage_timer.seconds_by_stage[stage] for stage_timer in stage_timers[-len(sample_seconds) :]
            )
            / pixel_count
            * 1e6
            for stage in (stage_timers[-1].seconds_by_stage if stage_timers else ())
        },
    )


def _compute_batches_per_sample(batch_size: int, batch_seconds: float, budget_seconds: float) -> int:
    """Return a batch count that amortizes filling and draining the queues, capped by the time budget."""
    max_batch_count = budget_seconds / (MIN_SAMPLE_COUNT + 2) / batch_seconds
    target_batch_count = max(TARGET_SECONDS / batch_seconds, STEADY_STATE_BATCH_COUNT if batch_size > 1 else 1)
    return max(1, int(min(target_batch_count, max_batch_count, MAX_PAIRS_PER_CORE * count_usable_cores() / batch_size)))


def write_resized_pairs(tiles: Sequence[Tile], image_size: Size, output_directory: Path) -> list[Tile]:
    """Write PNG copies of image pairs, cropped or mirror-padded to a size.

    Args:
        tiles: Pairs to copy.
        image_size: Height and width of the copies.
        output_directory: Directory for the copies.

    Returns:
        The tiles of the copies, with their original names.

    Raises:
        DmgbenchError: If an image cannot be read or written.
    """
    resized_tiles = []
    for tile in tiles:
        image_paths = [output_directory / f"{tile.name}_{image_size[0]}_{phase}.png" for phase in ("pre", "post")]
        for path, image in zip(image_paths, load_images(tile), strict=True):
            write_bytes(path, encode_xbd_png(_crop_or_pad(image, image_size)))
        resized_tiles.append(build_pair_tile(tile.name, *image_paths))
    return resized_tiles


def _crop_or_pad(image: Image, image_size: Size) -> Image:
    cropped_image = image[: image_size[0], : image_size[1]]
    return np.pad(
        cropped_image,
        ((0, image_size[0] - cropped_image.shape[0]), (0, image_size[1] - cropped_image.shape[1]), (0, 0)),
        "symmetric",
    )


def _prepare_batch(model: DamageModel, image_pair: tuple[Image, Image], image_size: Size, batch_size: int) -> Any:
    return model.prepare(
        *(model.pad_images(np.stack([_crop_or_pad(image, image_size)] * batch_size)) for image in image_pair)
    )


def _run_forward_pass(model: DamageModel, network_inputs: Any) -> None:
    model.forward(network_inputs)
    model.synchronize()


def _run_file_pipeline(
    executor: Executor, pair_tasks: list[PairTask], masks_directory: Path, stage_timers: list[StageTimer]
) -> None:
    stage_timers.append(StageTimer())
    for _ in run_pair_tasks(executor, PairJob(PairOutputs(masks_directory)), pair_tasks, stage_timers[-1]):
        pass


def _measure_seconds(workload: Callable[[], None]) -> float:
    start_time = time.perf_counter()
    workload()
    return time.perf_counter() - start_time


def _collect_samples(workload: Callable[[], None], budget_seconds: float, target_sample_count: int) -> list[float]:
    sample_seconds = [_measure_seconds(workload)]
    while sum(sample_seconds) + sample_seconds[-1] < budget_seconds and (
        len(sample_seconds) < target_sample_count or sum(sample_seconds) < TARGET_SECONDS
    ):
        sample_seconds.append(_measure_seconds(workload))
    return sample_seconds


def _get_gpu_uuid(model: DamageModel) -> str | None:
    if not model.card.device.startswith("cuda"):
        return None
    import torch

    if not torch.cuda.is_available():  # onnxruntime or a user function may use a GPU that torch cannot access
        return None
    return f"GPU-{torch.cuda.get_device_properties(model.card.device).uuid}"
