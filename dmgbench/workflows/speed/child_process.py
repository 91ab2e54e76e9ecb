"""The child process of `speed`. One process per model isolates its memory usage and crashes."""

import signal
import sys
import time
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.core.output_files import OutputWriter
from dmgbench.core.timing_modes import COLD
from dmgbench.data.xbd.tiles import Tile, build_pair_tile, load_images
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.registry import load_model_from_spec
from dmgbench.results.speed import Timing
from dmgbench.workflows.pairs.outputs import PairOutputs, write_pair_outputs

MIN_SECONDS_PER_MODE = 1  # applies even if loading exhausts the budget, so that a fast model has several samples


class TimingRequest(Struct, frozen=True):
    """The parameters that the parent process sends to a timing process.

    Attributes:
        spec: Model to time.
        modes: One or more warm modes, or only "cold".
        pairs: Paths of the pre and post images.
        size: Height and width of the images.
        budget_seconds: Time budget for loading the model and timing all modes.
        workers: Number of worker processes in `pipeline` mode, or None for the default.
        batch_size: Number of pairs per forward pass in the warm modes, or None for the default.
        start_time: The value of `time.time()` at which the budget started.
    """

    spec: ModelSpec
    modes: list[str]
    pairs: list[tuple[str, str]]
    size: tuple[int, int]
    budget_seconds: float
    workers: int | None = None
    batch_size: int | None = None
    start_time: float = 0

    def compute_remaining_seconds(self) -> float:
        """Return the unused part of the time budget, which is negative after the deadline."""
        return self.start_time + self.budget_seconds - time.time()


def run_timing_request(request: TimingRequest, scratch_directory: Path) -> list[Timing]:
    """Load the requested model and time it in this process.

    Args:
        request: Model, modes and images to time.
        scratch_directory: Directory for temporary files.

    Returns:
        One timing per mode.

    Raises:
        DmgbenchError: If the model cannot be loaded or run.
    """
    model = load_model_from_spec(request.spec)
    tiles = [
        build_pair_tile(f"pair_{index}", Path(pre_path), Path(post_path))
        for index, (pre_path, post_path) in enumerate(request.pairs)
    ]
    if request.modes == [COLD]:
        return [_run_cold_inference(model, tiles[0], scratch_directory)]
    from dmgbench.engine.executor import ExecutionOptions
    from dmgbench.models.provenance import describe_provenance
    from dmgbench.workflows.speed.warm_timing import time_warm_modes

    provenance = describe_provenance(model)
    budget_seconds = max(
        request.compute_remaining_seconds(), min(request.budget_seconds, MIN_SECONDS_PER_MODE * len(request.modes))
    )
    execution_options = ExecutionOptions(request.workers, request.batch_size)
    timings = time_warm_modes(
        model, request.modes, tiles, request.size, budget_seconds, scratch_directory, execution_options
    )
    return [replace(timing, provenance=provenance) for timing in timings]


def _run_cold_inference(model: DamageModel, tile: Tile, scratch_directory: Path) -> Timing:
    """Run one pair. The parent times the whole process, but an external script is timed here to exclude startup."""
    pre, post = load_images(tile)
    sample_seconds, provenance = [], None
    if model.in_process:
        [prediction] = model.predict(pre[None], post[None])
        outputs, writer = PairOutputs(scratch_directory), OutputWriter(scratch_directory)
        write_pair_outputs(outputs, writer, model.card.name, tile, pre, post, prediction)
    else:
        network_inputs = model.prepare(model.pad_images(pre[None]), model.pad_images(post[None]))
        start_time = time.perf_counter()
        network_scores = model.forward(network_inputs)
        sample_seconds.append(time.perf_counter() - start_time)
        model.decide(network_scores)
        from dmgbench.models.provenance import describe_provenance  # deferred: the parent times imports

        provenance = describe_provenance(model)
    return Timing(model=model.card.name, mode=COLD, card=model.card, seconds=sample_seconds, provenance=provenance)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    scratch_directory = Path(sys.argv[1])
    try:
        timings = run_timing_request(
            msgspec.json.decode((scratch_directory / "request.json").read_bytes(), type=TimingRequest),
            scratch_directory,
        )
    except DmgbenchError as error:
        (scratch_directory / "error.txt").write_text(str(error), "utf-8")
        sys.exit(1)
    (scratch_directory / "timings.json").write_bytes(msgspec.json.encode(timings))
