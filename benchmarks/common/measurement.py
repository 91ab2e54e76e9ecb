"""Wall time and peak memory measurement for the benchmarks."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from dmgbench.engine.monitor import ResourceMonitor, describe_hardware
from dmgbench.report.tables.speed import format_hardware

DMGBENCH_EXECUTABLE = Path(sys.executable).with_name("dmgbench")


def measure_seconds(function: Callable[..., object], *arguments: object, **options: object) -> float:
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def measure_median_seconds(
    functions_by_name: Mapping[str, Callable[[], object]], round_count: int, warm_up_count: int = 1
) -> dict[str, float]:
    """Return each function's median wall time. The calls are interleaved, so that system load affects all equally."""
    seconds_by_round = [
        [measure_seconds(function) for function in functions_by_name.values()]
        for _ in range(warm_up_count + round_count)
    ][warm_up_count:]
    return dict(zip(functions_by_name, map(statistics.median, zip(*seconds_by_round, strict=True)), strict=True))


def run_command(*command: object) -> None:
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(process.stderr)


def measure_command(*command: object) -> tuple[float, int]:
    """Run a command, and return its wall time in seconds and its peak memory in bytes."""
    with ResourceMonitor(include_self=False) as monitor:
        wall_seconds = measure_seconds(run_command, *command)
    return wall_seconds, monitor.usage.peak_memory_bytes


def print_hardware() -> None:
    print(format_hardware(describe_hardware()), end="\n\n", flush=True)
