"""Tables that compare timings across result files and machines."""

from collections import defaultdict
from collections.abc import Sequence

from dmgbench.core.timing_modes import TIMING_MODES
from dmgbench.report.benchmark.leaderboard import (
    TimingGroup,
    build_timing_caveats,
    compute_seconds_per_1000_km2,
    get_precision,
    get_throughput,
)
from dmgbench.report.tables.score_cells import mark_best_cells
from dmgbench.report.tables.speed import format_timing_name
from dmgbench.report.tables.table import (
    Cell,
    Table,
    format_count,
    format_duration_cell,
    format_number,
    format_significant,
    format_throughput,
)
from dmgbench.results.speed import Timing

MIN_P99_SAMPLE_COUNT = 100


def build_machine_tables(timing_groups: Sequence[TimingGroup]) -> dict[str, Table]:
    """Build the tables of each model's throughput, latency, time and cost on each machine.

    Args:
        timing_groups: Groups of comparable timings.

    Returns:
        One table per timing mode that has timings, by mode, in descending order of `realism_rank`.
    """
    modes = sorted(TIMING_MODES, key=lambda mode: -TIMING_MODES[mode].realism_rank)
    tables_by_mode = {mode: _build_machine_table(timing_groups, mode) for mode in modes}
    return {mode: table for mode, table in tables_by_mode.items() if table.rows}


def _build_machine_table(timing_groups: Sequence[TimingGroup], mode: str) -> Table:
    group_run_pairs = [
        (timing_group, run) for timing_group in timing_groups for run in timing_group.runs if run.timing.mode == mode
    ]
    group_run_pairs.sort(
        key=lambda group_and_run: (group_and_run[1].timing.model, -get_throughput(group_and_run[1].timing))
    )
    rows: list[list[Cell]] = []
    notes = [f"In {mode} mode: {TIMING_MODES[mode].description}."]
    for timing_group, run in group_run_pairs:
        timing, throughput = run.timing, get_throughput(run.timing)
        latency_percentiles_s = timing.latency_p50_seconds, timing.latency_p99_seconds
        rows.append(
            [
                format_timing_name(timing, timing_group.format_run_name(timing)),
                timing_group.title,
                get_precision(timing),
                format_throughput(throughput),
                *(
                    "not recorded" if latency_s is None else format_significant(1000 * latency_s)
                    for latency_s in latency_percentiles_s
                ),
                format_duration_cell(compute_seconds_per_1000_km2(throughput)),
                "no price" if timing.cost_per_1000_km2 is None else format_significant(timing.cost_per_1000_km2),
            ]
        )
        if run.result.price_per_hour is not None:
            notes.append(f"The price of {timing_group.title} is {run.result.price_per_hour:g} an hour.")
    if any(0 < len(run.timing.latency_seconds) < MIN_P99_SAMPLE_COUNT for _, run in group_run_pairs):
        notes.append(f"Where fewer than {MIN_P99_SAMPLE_COUNT} pairs were timed, p99 is close to the maximum.")
    if (
        len(
            {
                (timing_group.image_size, run.result.synthetic, run.result.images_sha256)
                for timing_group, run in group_run_pairs
            }
        )
        > 1
    ):
        notes.append(f"The {mode} rows were not all timed on the same images.")
    columns = ["Model", "Machine", "Precision", "Mpx/s", "Latency\np50, ms", "Latency\np99, ms"]
    return Table(
        "Models and machines",
        [*columns, "Time for\n1,000 km²", "Cost of\n1,000 km²"],
        rows,
        list(dict.fromkeys(notes)),
        text_column_count=3,
    )


def build_throughput_table(timing_group: TimingGroup) -> Table:
    """Build the table of throughputs on one machine.

    Args:
        timing_group: Timings from one device.

    Returns:
        One row per model, precision and repetition, and one throughput column per timing mode.
    """
    modes = [mode for mode in TIMING_MODES if timing_group.get_mode_timings(mode)]
    timings_by_row: dict[tuple[str, str], dict[str, Timing]] = defaultdict(dict)
    height, width = timing_group.image_size
    notes = [f"On {timing_group.title}: pairs of {width} x {height} px."]
    for mode in modes:
        for timing in timing_group.get_mode_timings(mode):
            run_name = timing_group.format_run_name(timing)
            timings_by_row[run_name, get_precision(timing)][mode] = timing
            notes += build_timing_caveats(run_name, timing)
    cell_rows = mark_best_cells(
        [
            [
                format_count(round(get_throughput(timings_by_mode[mode]))) if mode in timings_by_mode else ""
                for mode in modes
            ]
            for timings_by_mode in timings_by_row.values()
        ]
    )
    rows = []
    for (row_header, timings_by_mode), cells in zip(timings_by_row.items(), cell_rows, strict=True):
        gmac_per_pair = next(
            (timing.gmac_per_pair for timing in timings_by_mode.values() if timing.gmac_per_pair), None
        )
        rows.append([*row_header, *cells, format_number(gmac_per_pair, "{:,.0f}")])
    columns = ["Model", "Precision", *(f"Pixels/s,\n{mode} mode" for mode in modes), "GMAC"]
    return Table("Speed", columns, rows, list(dict.fromkeys(notes)), text_column_count=2)
