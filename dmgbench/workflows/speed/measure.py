"""Throughput measurement in pixels per second, reported separately for each of three timing modes."""

import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import msgspec
from msgspec.structs import replace

from dmgbench.core.arguments import to_list
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.events import is_synthetic_tile
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.core.progress import Progress, ignore_progress
from dmgbench.core.text_formatting import disambiguate_names
from dmgbench.core.timing_modes import COLD, TIMING_MODES
from dmgbench.data.error_collection import map_collecting_errors
from dmgbench.data.images import Size
from dmgbench.data.synthetic.sample import write_sample
from dmgbench.data.xbd.content_hashes import compute_dataset_hashes, compute_tile_hashes
from dmgbench.data.xbd.file_names import FileRole
from dmgbench.data.xbd.tiles import Tile, check_images, find_pairs
from dmgbench.engine.executor import ExecutionOptions
from dmgbench.engine.monitor import ResourceMonitor, describe_hardware
from dmgbench.metrics.timing import add_timing_statistics
from dmgbench.models.catalog import MODELS
from dmgbench.models.registry import DEFAULT_MODEL, get_script_path, validate_model_spec
from dmgbench.results.provenance import get_package_versions
from dmgbench.results.speed import SpeedResult, Timing
from dmgbench.workflows.speed.child_process import TimingRequest
from dmgbench.workflows.speed.warm_timing import write_resized_pairs

COLD_PAIR_COUNT = 3  # as in Gholami et al. 2022
SYNTHETIC_PAIR_COUNT, MAX_PAIR_COUNT = 4, 16
PROGRESS_INTERVAL_SECONDS = 0.5
SIDE_RANGE_PX = range(128, 2049)

type ModelLike = str | Path | ModelSpec


def measure_speed(
    models: ModelLike | Sequence[ModelLike] = (DEFAULT_MODEL,),
    data: str | Path | None = None,
    *,
    modes: str | Sequence[str] = tuple(TIMING_MODES),
    tile_names: Sequence[str] | None = None,
    size: int | None = None,
    budget_seconds: float = 20,
    price_per_hour: float | None = None,
    workers: int | None = None,
    batch_size: int | None = None,
    machine_name: str | None = None,
    progress: Progress = ignore_progress,
) -> SpeedResult:
    """Measure the throughput of models in pixels per second.

    Each model runs in a separate process. A model whose weights are unavailable is timed with random weights.

    Args:
        models: One or more model names, paths or `ModelSpec`s. Loaded models are not accepted.
        data: xBD directory from which up to 16 pairs are taken. None generates synthetic pairs.
        modes: One or more of "network" (forward pass only), "pipeline" (from input files to output files) and "cold"
            (a new process for each pair).
        tile_names: Names of the pairs in `data` to choose from. None allows all.
        size: Side of the images in pixels, from 128 to 2048. Pairs are cropped or mirror-padded to it. None keeps
            the size of the pairs in `data`, or uses 1024 if they are synthetic, differ in size or exceed 2048.
        budget_seconds: Time budget for each model, which its modes share and which includes loading but not
            compilation. A model that would exceed it uses fewer samples, and smaller batches or images.
        price_per_hour: Hourly price of the machine. If given, each timing includes the cost of 1,000 km².
        workers: Number of worker processes in "pipeline" mode, or 0 for threads only. None uses a long job's default.
        batch_size: Number of pairs per forward pass in the warm modes. None uses the model's default.
        machine_name: Name of this machine, which the result records.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        The hardware description and one timing per model and mode. If a model fails, its timings have `error` set.

    Raises:
        DmgbenchError: If a model name or mode is unknown, `size` or `budget_seconds` is out of range, or `data` has
            no pairs or invalid images.
    """
    model_specs, modes = build_timing_specs(to_list(models)), to_list(modes)
    ExecutionOptions(workers, batch_size)  # validates them before any process starts
    if not 0 < budget_seconds < math.inf:
        raise DmgbenchError(f"Invalid time budget: {budget_seconds} s. Specify a positive, finite number, such as 20.")
    if not modes or not set(modes) <= set(TIMING_MODES):
        raise DmgbenchError(f"Unknown mode in {list(modes)}. Choose from {', '.join(TIMING_MODES)}.")
    timings_with_sources: list[tuple[Timing, str]] = []
    with tempfile.TemporaryDirectory(prefix="dmgbench-") as scratch_directory:
        tiles, image_size, images_sha256 = _select_pairs(data, tile_names, size, Path(scratch_directory))
        image_paths = [
            (str(tile.require_path(FileRole.PRE_IMAGE)), str(tile.require_path(FileRole.POST_IMAGE))) for tile in tiles
        ]
        for index, model_spec in enumerate(model_specs, 1):
            index_suffix = f" (model {index} of {len(model_specs)})" if len(model_specs) > 1 else ""
            task_name = f"Timing {model_spec.model}{index_suffix}, seconds of budget"
            request = TimingRequest(
                model_spec,
                [mode for mode in TIMING_MODES if mode in modes],
                image_paths,
                image_size,
                budget_seconds,
                workers,
                batch_size,
            )
            timings_with_sources += [(timing, model_spec.model) for timing in _time_model(request, task_name, progress)]
    model_names = disambiguate_names([(timing.model, model_source) for timing, model_source in timings_with_sources])
    return SpeedResult(
        versions=get_package_versions(),
        hardware=describe_hardware(),
        data=None if data is None else str(Path(data).resolve()),
        synthetic=is_synthetic_tile(tiles[0].name),
        size=image_size,
        price_per_hour=price_per_hour,
        tile_names=[] if data is None else [tile.name for tile in tiles],
        images_sha256=images_sha256,
        machine_name=machine_name,
        results=[
            add_timing_statistics(replace(timing, model=model_name), price_per_hour)
            for (timing, _), model_name in zip(timings_with_sources, model_names, strict=True)
        ],
    )


def build_timing_specs(models: Sequence[ModelLike]) -> list[ModelSpec]:
    """Build the arguments with which models are loaded for a comparison of their speed.

    Args:
        models: Model names, paths or `ModelSpec`s.

    Returns:
        One specification per model, which accepts random weights.

    Raises:
        DmgbenchError: If a model or device name is invalid.
    """
    requested_specs = [model if isinstance(model, ModelSpec) else ModelSpec(str(model)) for model in models]
    model_specs = [replace(model_spec, allow_random_weights=True) for model_spec in requested_specs]
    for model_spec in model_specs:
        validate_model_spec(model_spec)
    if any(MODELS[model_spec.model].ensemble for model_spec in model_specs if model_spec.model in MODELS):
        # An ensemble has dozens of graphs to compile, so compilation becomes opt-in for all models.
        return [replace(model_spec, compile=bool(model_spec.compile)) for model_spec in model_specs]
    return model_specs


def _select_pairs(
    data_directory: str | Path | None, tile_names: Sequence[str] | None, side_px: int | None, scratch_directory: Path
) -> tuple[list[Tile], Size, str | None]:
    """Return up to `MAX_PAIR_COUNT` evenly spaced pairs in a common size, that size, and their content hash."""
    if side_px is not None and side_px not in SIDE_RANGE_PX:
        raise DmgbenchError(
            f"Cannot time pairs of {side_px} px. Choose a size from {SIDE_RANGE_PX[0]} to {SIDE_RANGE_PX[-1]}."
        )
    if data_directory is None:
        write_sample(scratch_directory, SYNTHETIC_PAIR_COUNT, side_px or 1024)
    all_tiles = find_pairs(Path(data_directory or scratch_directory))
    if tile_names is not None:
        allowed_names = set(tile_names)
        if not (all_tiles := [tile for tile in all_tiles if tile.name in allowed_names]):
            raise DmgbenchError(
                f"{data_directory or scratch_directory} contains no image pair named in tile_names={tile_names!r}. "
                "Specify the names of tiles in that directory."
            )
    tiles = all_tiles[:: -(-len(all_tiles) // MAX_PAIR_COUNT)]
    image_sizes = set(map_collecting_errors(check_images, tiles))
    images_sha256 = None
    if data_directory is not None:
        images_sha256, _ = compute_dataset_hashes({tile.name: compute_tile_hashes(tile) for tile in tiles})
    if side_px is None and (len(image_sizes) > 1 or max(map(max, image_sizes)) > SIDE_RANGE_PX[-1]):
        side_px = 1024
    if side_px is None or image_sizes == {(side_px, side_px)}:
        return tiles, image_sizes.pop(), images_sha256
    return write_resized_pairs(tiles, (side_px, side_px), scratch_directory), (side_px, side_px), images_sha256


def _time_model(request: TimingRequest, task_name: str, progress: Progress) -> list[Timing]:
    """Time one model in all modes of `request`, and report the elapsed seconds of its budget as progress."""
    start_time, total_seconds, reported_seconds = time.time(), math.ceil(request.budget_seconds), 0

    def report_progress() -> None:
        nonlocal reported_seconds
        if (elapsed_seconds := min(int(time.time() - start_time), total_seconds - 1)) > reported_seconds:
            progress(task_name, reported_seconds := elapsed_seconds, total_seconds)

    progress(task_name, 0, total_seconds)
    timings = []
    # The warm modes share one process, so that the model is loaded only once.
    warm_modes = [mode for mode in request.modes if mode != COLD]
    if warm_modes and not (get_script_path(request.spec) and COLD in request.modes):
        warm_budget_seconds = request.budget_seconds * len(warm_modes) / len(request.modes)
        warm_request = replace(request, modes=warm_modes, budget_seconds=warm_budget_seconds, start_time=start_time)
        timings += _time_request(warm_request, report_progress)
    if COLD in request.modes:
        compile_seconds = next((timing.compile_seconds for timing in timings), 0)
        cold_request = replace(request, modes=[COLD], start_time=start_time + compile_seconds)
        timings += _time_request(cold_request, report_progress)
    progress(task_name, total_seconds, total_seconds)
    return timings


def _time_request(request: TimingRequest, report_progress: Callable[[], None]) -> list[Timing]:
    try:
        if request.modes == [COLD]:
            return [_time_cold_start(request, report_progress)]
        if get_script_path(request.spec):
            raise DmgbenchError("An external script can only be timed with --mode cold.")
        return _run_in_child_process(request, report_progress)
    except DmgbenchError as error:
        return [Timing(model=request.spec.model, mode=mode, error=str(error)) for mode in request.modes]


def _time_cold_start(request: TimingRequest, report_progress: Callable[[], None]) -> Timing:
    sample_seconds: list[float] = []
    with ResourceMonitor(include_self=False) as resource_monitor:
        for pair_paths in islice(cycle(request.pairs), COLD_PAIR_COUNT):
            start_time = time.perf_counter()
            [child_timing] = _run_in_child_process(replace(request, pairs=[pair_paths]), report_progress)
            process_seconds = time.perf_counter() - start_time
            sample_seconds += child_timing.seconds or [process_seconds]
            if process_seconds > request.compute_remaining_seconds():
                break
    assert child_timing.card is not None
    return replace(
        child_timing,
        random_weights=child_timing.card.random_weights,
        seconds=sample_seconds,
        latency_seconds=sample_seconds,
        pixels_per_sample=request.size[0] * request.size[1],
        usage=resource_monitor.usage,
    )


def _run_in_child_process(request: TimingRequest, report_progress: Callable[[], None]) -> list[Timing]:
    with tempfile.TemporaryDirectory(prefix="dmgbench-") as scratch_directory:
        Path(scratch_directory, "request.json").write_bytes(msgspec.json.encode(request))
        command = [sys.executable, "-P", "-m", TimingRequest.__module__, scratch_directory]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as child_process:
            try:
                stderr_output = None
                while stderr_output is None:
                    with suppress(subprocess.TimeoutExpired):
                        stderr_output = child_process.communicate(timeout=PROGRESS_INTERVAL_SECONDS)[1]
                    report_progress()
            finally:
                child_process.terminate()  # SIGTERM instead of SIGKILL, so that the child can stop an external script
        if child_process.returncode == 0:
            return msgspec.json.decode(Path(scratch_directory, "timings.json").read_bytes(), type=list[Timing])
        if (error_path := Path(scratch_directory, "error.txt")).exists():
            raise DmgbenchError(error_path.read_text("utf-8"))
    last_stderr_line = stderr_output.decode(errors="replace").strip().rpartition("\n")[2]
    raise DmgbenchError(
        f"The timing process exited with status {child_process.returncode}: "
        f"{last_stderr_line or 'possibly out of memory'}"
    )
