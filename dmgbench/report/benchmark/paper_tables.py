"""Single tables for publication, with a LaTeX label, the best values in bold, and no local paths."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from msgspec import structs

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import compute_shortest_unique_names
from dmgbench.report.benchmark import comparisons
from dmgbench.report.benchmark.gholami_tables import build_gholami_scores_table, build_gholami_speed_table
from dmgbench.report.benchmark.leaderboard import (
    Leaderboard,
    ResultFile,
    TileSet,
    build_leaderboards,
    get_throughput,
    group_scores_by_tiles,
    group_timings_by_device,
)
from dmgbench.report.benchmark.machines import build_machine_tables, build_throughput_table
from dmgbench.report.benchmark.published import PUBLISHED_SCORES
from dmgbench.report.benchmark.ranking import build_overall_significance_notes
from dmgbench.report.benchmark.recommendation import recommend_model
from dmgbench.report.tables.dispatch import build_result_tables
from dmgbench.report.tables.formats import PaperTable
from dmgbench.report.tables.score_cells import METRIC_HEADINGS, build_collapse_notes, build_score_grid, mark_best_cells
from dmgbench.report.tables.scores import build_building_counts_table
from dmgbench.report.tables.table import SYNTHETIC_NOTE, Table, format_number
from dmgbench.results.evaluation import METRIC_NAMES, EvalResult
from dmgbench.results.speed import SpeedResult
from dmgbench.results.study import StudyResult

REQUIRED_COMMANDS = {  # the command that produces each table's data; unlisted tables require `eval`
    "robustness": "eval --robustness",
    "speed": "speed",
    "machines": "speed",
    "study": "study",
    "gholami-scores": "run gholami-2022",
    "gholami-speed": "run gholami-2022",
}
_TILE_SET_TABLE_BUILDERS: dict[str, Callable[[TileSet], Table]] = {
    "events": comparisons.build_events_table,
    "hazards": comparisons.build_hazards_table,
    "buildings": lambda tile_set: build_building_counts_table(
        {name: entry.scores for name, entry in tile_set.entries_by_name.items()}, False
    ),
    "robustness": comparisons.build_robustness_table,
    "calibration": comparisons.build_calibration_table,
}
_TIMING_GROUP_TABLE_BUILDERS = {"speed": build_throughput_table, "gholami-speed": build_gholami_speed_table}
_SCORE_TABLE_NAMES = ("recommendation", "leaderboard", "datasets", *_TILE_SET_TABLE_BUILDERS, "gholami-scores")
TABLE_NAMES = (*_SCORE_TABLE_NAMES, *_TIMING_GROUP_TABLE_BUILDERS, "machines", "study")


def build_paper_table(
    table_name: str, result_files: Sequence[ResultFile], include_published: bool = False
) -> PaperTable:
    """Build one named table from result files.

    Args:
        table_name: One of `TABLE_NAMES`.
        result_files: Result files of any kind.
        include_published: Whether the leaderboard includes published scores.

    Returns:
        The table, with the label `tab:<name>`.

    Raises:
        DmgbenchError: If `table_name` is unknown, or the files contain no data for the table.
    """
    if table_name not in TABLE_NAMES:
        raise DmgbenchError(f"Unknown table {table_name!r}. Choose from: {', '.join(TABLE_NAMES)}.")
    result_files = _shorten_model_paths(result_files)
    tile_sets, timing_groups = group_scores_by_tiles(result_files), group_timings_by_device(result_files)
    if build_timing_table := _TIMING_GROUP_TABLE_BUILDERS.get(table_name):
        table = _concatenate_tables(
            "Hardware", {timing_group.title: build_timing_table(timing_group) for timing_group in timing_groups}
        )
    elif table_name == "machines":
        table = replace(_concatenate_tables("Mode", build_machine_tables(timing_groups)), title="Models and machines")
    elif table_name == "recommendation":
        recommendation_table = recommend_model(tile_sets, timing_groups).table if tile_sets else None
        table = PaperTable(**vars(recommendation_table or Table("", [], [])))
    elif table_name == "gholami-scores":
        table = PaperTable(**vars(build_gholami_scores_table(tile_sets)))
    elif table_name == "study":
        studies_by_file = {
            result_file.name: result_file.result
            for result_file in result_files
            if isinstance(result_file.result, StudyResult)
        }
        table = _concatenate_tables(
            "File",
            {file_name: build_result_tables(study)[0] for file_name, study in studies_by_file.items()},
            has_common_title=False,
        )
    elif table_name == "datasets":
        table = PaperTable(**vars(comparisons.build_datasets_table(tile_sets)))
    elif table_name == "leaderboard":
        leaderboards = build_leaderboards(tile_sets, timing_groups)
        has_one_leaderboard_per_tile_set = len(leaderboards) == len(tile_sets)
        table = _concatenate_tables(
            "Tiles",
            {
                leaderboard.tile_set.title
                if has_one_leaderboard_per_tile_set
                else leaderboard.title: _build_leaderboard_table(leaderboard)
                for leaderboard in leaderboards
            },
        )
    else:
        table = _concatenate_tables(
            "Data", {tile_set.title: _TILE_SET_TABLE_BUILDERS[table_name](tile_set) for tile_set in tile_sets}
        )
    if not table.rows:
        command = REQUIRED_COMMANDS.get(table_name, "eval")
        raise DmgbenchError(
            f"The result files have no data for the table {table_name}. Add one from `dmgbench {command}`."
        )
    notes = list(table.notes)
    for tile_set in tile_sets if table_name in _SCORE_TABLE_NAMES else ():
        notes += [*tile_set.caveats, *[SYNTHETIC_NOTE] * tile_set.synthetic]
    table = replace(table, notes=list(dict.fromkeys(notes)), label=f"tab:{table_name}")
    return _append_published_scores(table) if table_name == "leaderboard" and include_published else table


def _build_leaderboard_table(leaderboard: Leaderboard) -> Table:
    entries = leaderboard.tile_set.entries
    overall_scores = [entry.scores.overall for entry in entries]
    headings, cell_rows = build_score_grid(overall_scores)
    if leaderboard.timing_group:
        headings.append("Mpx/s")
        for entry, cells in zip(entries, cell_rows, strict=True):
            cells.append(
                format_number(get_throughput(leaderboard.find_timing(entry)) / 1e6 or None, "{:,.2f}", "not timed")
            )
    if leaderboard.tile_set.is_score_degenerate:  # convert the degenerate score to text, so that it is never bold
        for cells in cell_rows:
            cells[headings.index("Score")] = str(cells[headings.index("Score")])
    rows = [[entry.name, *cells] for entry, cells in zip(entries, mark_best_cells(cell_rows), strict=True)]
    notes = [
        *build_overall_significance_notes(leaderboard.tile_set),
        comparisons.format_training_overlap_note(entries),
        *leaderboard.caveats,
    ]
    if leaderboard.timing_group:
        notes.append(f"Timed in {leaderboard.mode} mode, on {leaderboard.timing_group.title}.")
    note = f"On {leaderboard.tile_set.title}: {' '.join(notes)}"
    return Table("Pixel F1 and xView2 score", ["Model", *headings], rows, [note, *build_collapse_notes(overall_scores)])


def _append_published_scores(table: PaperTable) -> PaperTable:
    rows = []
    for model_name, published_score in PUBLISHED_SCORES.items():
        metric_cells = {
            heading: published_score.metrics.get(metric, "")
            for heading, metric in zip(METRIC_HEADINGS, METRIC_NAMES, strict=True)
        }
        cells_by_column = {"Tiles": "other tiles", "Model": f"{model_name} (quoted)", **metric_cells}
        rows.append([cells_by_column.get(column, "") for column in table.columns])
    citations = " ".join(
        f"{model_name}: on {published_score.dataset}; {published_score.source}."
        for model_name, published_score in PUBLISHED_SCORES.items()
    )
    note = f"Quoted rows were not measured here, and come from other tiles. {citations}"
    return replace(
        table,
        rows=[*table.rows, *rows],
        notes=[*table.notes, note],
        group_start_rows=(*table.group_start_rows, len(table.rows)),
    )


def _concatenate_tables(
    group_heading: str, tables_by_name: Mapping[str, Table], has_common_title: bool = True
) -> PaperTable:
    """Concatenate tables vertically. If there are several, a first column titled `group_heading` identifies each."""
    tables_by_name = {name: table for name, table in tables_by_name.items() if table.rows}
    if not tables_by_name:
        return PaperTable("", [], [])
    name, first_table = next(iter(tables_by_name.items()))
    if len(tables_by_name) == 1:
        return replace(PaperTable(**vars(first_table)), title=first_table.title + f", on {name}" * has_common_title)
    tables_by_width = sorted(tables_by_name.values(), key=lambda table: -len(table.columns))
    columns = list(dict.fromkeys(column for table in tables_by_width for column in table.columns))
    rows, group_start_rows = [], []
    for name, table in tables_by_name.items():
        for index, row in enumerate(table.rows):
            cells_by_column = dict(zip(table.columns, row, strict=True))
            rows.append(["" if index else name, *(cells_by_column.get(column, "") for column in columns)])
        group_start_rows.append(len(rows))
    notes = list(dict.fromkeys(note for table in tables_by_name.values() for note in table.notes))
    title = first_table.title if has_common_title else "; ".join(table.title for table in tables_by_name.values())
    return PaperTable(
        title,
        [group_heading, *columns],
        rows,
        notes,
        first_table.text_column_count + 1,
        group_start_rows=tuple(group_start_rows[:-1]),
    )


def _shorten_model_paths(result_files: Sequence[ResultFile]) -> list[ResultFile]:
    """Replace each model path with its file or run name: `runs/a/best.safetensors` becomes `a`."""
    results = [
        result_file.result for result_file in result_files if isinstance(result_file.result, EvalResult | SpeedResult)
    ]
    paths_by_model = {
        row.model: PurePosixPath(row.model.replace("\\", "/")) for result in results for row in result.results
    }
    file_paths_by_model = {
        model_name: path for model_name, path in paths_by_model.items() if path.suffix and len(path.parts) > 1
    }
    run_paths = [path.parent if path.stem == "best" else path for path in file_paths_by_model.values()]
    short_names_by_model = dict(
        zip(
            file_paths_by_model,
            compute_shortest_unique_names(run_paths, reserved_names=paths_by_model.keys() - file_paths_by_model.keys()),
            strict=True,
        )
    )

    def rename_models(result_file: ResultFile) -> ResultFile:
        if not isinstance(result := result_file.result, EvalResult | SpeedResult):
            return result_file
        rows = [structs.replace(row, model=short_names_by_model.get(row.model, row.model)) for row in result.results]
        return ResultFile(result_file.name, structs.replace(result, results=rows))

    return list(map(rename_models, result_files))
