"""Tables for the `speed` command, one per timing mode."""

from collections.abc import Callable

from dmgbench.core.timing_modes import PIPELINE, TIMING_MODES
from dmgbench.report.tables.table import NumberCell, Table, format_duration, format_number, format_significant
from dmgbench.results.base import Hardware
from dmgbench.results.speed import SpeedResult, Timing

PIPELINE_STAGES = ("decode", "prepare", "network", "decide", "write")


def build_speed_tables(result: SpeedResult) -> list[Table]:
    """Build the throughput tables of a speed benchmark.

    Args:
        result: Result of `speed`.

    Returns:
        One table per timing mode with the fastest model first, followed by its per-stage times if measured.
    """
    tables = []
    for mode in TIMING_MODES:
        timings = sorted(
            (timing for timing in result.results if timing.mode == mode),
            key=lambda timing: -(timing.pixels_per_second or 0),
        )
        if timings:
            tables.append(_build_mode_table(mode, timings, result))
        if staged_timings := [timing for timing in timings if timing.stage_seconds_per_megapixel]:
            rows = [
                [
                    timing.model,
                    *(
                        format_number(1000 * timing.stage_seconds_per_megapixel.get(stage, 0), "{:,.1f}")
                        for stage in PIPELINE_STAGES
                    ),
                ]
                for timing in staged_timings
            ]
            note = "Summed over threads. Stages overlap, so their sum exceeds the wall-clock time."
            note += " With skipping on, network includes prepare." * any(timing.skipping for timing in staged_timings)
            tables.append(
                Table("pipeline: milliseconds per megapixel in each stage", ["Model", *PIPELINE_STAGES], rows, [note])
            )
    if tables:
        machine_clause = f" of {result.machine_name}" if result.machine_name else ""
        tables[-1].notes.append(f"Hardware{machine_clause}: {format_hardware(result.hardware)}.")
    return tables


def format_hardware(hardware: Hardware) -> str:
    """Summarize a machine's hardware.

    Args:
        hardware: Machine description stored in a result file.

    Returns:
        One line with the CPU, core count, memory and GPUs.
    """
    gpu_descriptions = [
        f"{gpu.name} ({gpu.memory_bytes / 2**30:.0f} GiB, driver {gpu.driver})" for gpu in hardware.gpus
    ]
    return ", ".join(
        [
            f"{hardware.cpu}, {hardware.cores} cores, {hardware.memory_bytes / 2**30:.0f} GiB",
            *(gpu_descriptions or ["no GPU"]),
        ]
    )


def _build_mode_table(mode: str, timings: list[Timing], result: SpeedResult) -> Table:
    max_throughput = timings[0].pixels_per_second or 1
    columns_by_heading: dict[str, tuple[Callable[[Timing], float | None], Callable[[float], str]]] = {
        "Pixels/s": (lambda timing: timing.pixels_per_second, "{:,.0f}".format),
        "IQR": (lambda timing: timing.spread, "{:.0%}".format),
        "Slowdown": (
            lambda timing: timing.pixels_per_second and max_throughput / timing.pixels_per_second,
            "{:,.1f}x".format,
        ),
        "p50": (lambda timing: timing.latency_p50_seconds, _format_milliseconds),
        "p99": (lambda timing: timing.latency_p99_seconds, _format_milliseconds),
        "1,000 km2": (lambda timing: timing.seconds_per_1000_km2, format_duration),
        "Cost": (lambda timing: timing.cost_per_1000_km2, "{:,.4f}".format),
        "Params": (
            lambda timing: timing.card.parameters if timing.card else None,
            lambda parameter_count: f"{parameter_count / 1e6:,.1f} M",
        ),
        "Passes": (lambda timing: timing.card.passes if timing.card else None, str),
        "GMAC": (lambda timing: timing.gmac_per_pair, "{:,.0f}".format),
        "Memory": (lambda timing: timing.usage.peak_memory_bytes, _format_gibibytes),
        "GPU memory": (lambda timing: timing.usage.peak_gpu_bytes, _format_gibibytes),
        "GPU utilization": (lambda timing: timing.usage.gpu_utilisation, "{:.0%}".format),
        "J/Mpx": (lambda timing: timing.joules_per_megapixel, "{:,.2f}".format),
    }
    visible_columns = {
        heading: column
        for heading, column in columns_by_heading.items()
        if any(column[0](timing) is not None for timing in timings)
    }
    rows = [
        [
            format_timing_name(timing, timing.model),
            _format_device(timing),
            *(
                ""
                if (metric_value := get_metric(timing)) is None
                else NumberCell(metric_value, format_metric(metric_value))
                for get_metric, format_metric in visible_columns.values()
            ),
        ]
        for timing in timings
    ]
    height, width = result.size
    title = f"{mode}: {TIMING_MODES[mode].description}; {width} x {height} px" + (
        ", synthetic pairs" if result.synthetic else ""
    )
    return Table(
        title, ["Model", "Device", *visible_columns], rows, _build_mode_notes(mode, timings), text_column_count=2
    )


def _build_mode_notes(mode: str, timings: list[Timing]) -> list[str]:
    notes = [f"{timing.model} failed: {timing.error}" for timing in timings if timing.error]
    notes += [f"{timing.model}: {warning}" for timing in timings if timing.card for warning in timing.card.remarks]
    if len({timing.compiled for timing in timings if timing.card}) > 1:
        notes.append("Only some of these models ran compiled, so they are not equally optimized. Add --no-compile.")
    if len({timing.card.precision == "int8" for timing in timings if timing.card}) > 1:
        notes.append(
            "Only some of these models ran in int8, as they would in eval. For equal precision, add --precision float."
        )
    if mode == PIPELINE:
        skipping_models = ", ".join(timing.model for timing in timings if timing.skipping)
        notes.append(
            f"Skipping was on for {skipping_models}: throughput depends on building density. --no-skip turns it off."
            if skipping_models
            else "Skipping was off."
        )
    if noisy_models := [timing.model for timing in timings if timing.noisy]:
        notes.append(
            f"Warning: noisy or single timing for {', '.join(noisy_models)}. Reduce system load, or raise --budget."
        )
    return notes


def format_timing_name(timing: Timing, display_name: str) -> str:
    """Qualify a model's name with the conditions of its timing.

    Args:
        timing: Measurement whose flags select the qualifiers.
        display_name: Model name to which the qualifiers are appended.

    Returns:
        Text such as "xview2-1 (random weights, noisy)".
    """
    qualifiers = ["random weights"] if timing.random_weights else []
    if timing.skipping:
        qualifiers.append("skipping")
    if timing.extrapolated_from_px:
        qualifiers.append(f"extrapolated from {timing.extrapolated_from_px} px")
    if timing.noisy:
        qualifiers.append("noisy")
    return f"{display_name} ({', '.join(qualifiers)})" if qualifiers else display_name


def _format_device(timing: Timing) -> str:
    return f"{timing.card.device} {timing.card.precision}{' compiled' * timing.compiled}" if timing.card else "failed"


def _format_milliseconds(seconds: float) -> str:
    return f"{format_significant(1000 * seconds)} ms"


def _format_gibibytes(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"
