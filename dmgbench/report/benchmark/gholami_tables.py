"""Tables III and IV of Gholami et al. 2022, compared with the corresponding measurements."""

from collections.abc import Sequence

from dmgbench.core.timing_modes import COLD, TIMING_MODES
from dmgbench.report.benchmark.comparisons import format_training_overlap_note
from dmgbench.report.benchmark.leaderboard import (
    TileSet,
    TimingGroup,
    build_timing_caveats,
    get_precision,
    get_throughput,
)
from dmgbench.report.tables.coverage import build_coverage_warnings
from dmgbench.report.tables.published_studies import PUBLISHED_STUDIES
from dmgbench.report.tables.score_cells import METRIC_HEADINGS, build_collapse_notes, format_score_cells
from dmgbench.report.tables.study import format_published_value
from dmgbench.report.tables.table import Cell, Table, format_count, format_number
from dmgbench.results.evaluation import METRIC_NAMES
from dmgbench.results.speed import Timing

PAPER_MODELS = ("siamese-unet", "siamese-authors")
FIRST_PLACE = "xview2-1"
TIMED_WINNERS = (FIRST_PLACE, "xview2-2", "xview2-3", "xview2-5")  # the authors could not run fourth place
SPEED_CITATION = (
    "Quoted from Gholami et al. 2022, Table IV: each solution's own script, in a new process for each of three pairs, "
    "on one Tesla K80."
)


def build_gholami_scores_table(tile_sets: Sequence[TileSet]) -> Table:
    """Build Table III, with the scores measured on each of its test splits.

    Args:
        tile_sets: Groups of comparable scores. Only those evaluated with one of the paper's splits are used.

    Returns:
        For each experiment whose split was scored, the quoted row and one row per model. Empty if there is none.
    """
    rows: list[list[Cell]] = []
    notes = ["Quoted from Gholami et al. 2022, Table III, whose model was trained separately for each experiment."]
    for experiment in PUBLISHED_STUDIES["paper"]:
        entry_groups = [
            entries
            for tile_set in tile_sets
            if (entries := [entry for entry in tile_set.entries if entry.result.split == experiment.split])
        ]
        if experiment.damage_hazard or not entry_groups:  # only `study` can restrict training to one hazard
            continue
        quoted_cells = [format_published_value(experiment.quoted.get(name)) for name in METRIC_NAMES[:-1]]
        rows.append([experiment.title, "paper (quoted)", "", *quoted_cells])
        for entries in entry_groups:
            rows += [
                ["", entry.name, format_count(entry.scores.tiles), *format_score_cells(entry.scores.overall)[:-1]]
                for entry in entries
            ]
            caveats = [format_training_overlap_note(entries), *build_coverage_warnings(entries[0].result)]
            notes.append(f"{experiment.title}. {' '.join(caveats)}")
            notes += build_collapse_notes(entry.scores.overall for entry in entries)
    columns = ["Experiment", "Model", "Tiles", *METRIC_HEADINGS[:-1]]
    return Table(
        "Pixel F1 beside the paper's Table III", columns, rows, list(dict.fromkeys(notes)), text_column_count=2
    )


def build_gholami_speed_table(timing_group: TimingGroup) -> Table:
    """Build the speedups of the paper's model over the xView2 winners, compared with the ratios of Table IV.

    Args:
        timing_group: Timings from one device.

    Returns:
        The two ratios, in `cold` mode if possible. Empty unless one mode timed the paper's model and a winner.
    """
    for mode in sorted(TIMING_MODES, key=lambda mode: mode != COLD):
        timings = timing_group.get_mode_timings(mode)
        paper_timing = next((timing for timing in timings if timing.model in PAPER_MODELS), None)
        winner_timings = [timing for timing in timings if timing.model in TIMED_WINNERS]
        if paper_timing and winner_timings:
            return _build_speedup_table(paper_timing, winner_timings, timing_group)
    return Table("", [], [])


def _build_speedup_table(paper_timing: Timing, winner_timings: list[Timing], timing_group: TimingGroup) -> Table:
    first_place_timing = next((timing for timing in winner_timings if timing.model == FIRST_PLACE), None)
    comparisons = [("Fastest winner", "3x", winner_timings[0]), ("First place", "over 50x", first_place_timing)]
    rows: list[list[Cell]] = [
        [
            title,
            timing.model if timing else FIRST_PLACE,
            quoted_ratio,
            format_number(get_throughput(paper_timing) / get_throughput(timing), "{:,.1f}x") if timing else "not timed",
        ]
        for title, quoted_ratio, timing in comparisons
    ]
    compared_timings = [timing for timing in (paper_timing, winner_timings[0], first_place_timing) if timing]
    precisions = ", ".join(dict.fromkeys(f"{timing.model} in {get_precision(timing)}" for timing in compared_timings))
    notes = [
        SPEED_CITATION,
        f"Measured in {paper_timing.mode} mode on {timing_group.title}: {precisions}.",
        *(caveat for timing in compared_timings for caveat in build_timing_caveats(timing.model, timing)),
    ]
    if untimed_winners := sorted({*TIMED_WINNERS} - {timing.model for timing in winner_timings}):
        notes.append(f"Winners that were not timed: {', '.join(untimed_winners)}.")
    return Table(
        f"Speedup of {paper_timing.model} beside the paper's Table IV",
        ["Compared with", "Model timed", "Paper\n(quoted)", "Measured"],
        rows,
        list(dict.fromkeys(notes)),
        text_column_count=2,
    )
