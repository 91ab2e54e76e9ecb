"""Terminal output for an assessed scene."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from dmgbench.cli._output import print_lines, print_tables, print_warnings
from dmgbench.cli._verification import MAX_DISTRICT_ROWS, print_verification
from dmgbench.report.tables.counts import build_counts_table
from dmgbench.report.tables.scene import (
    build_districts_table,
    build_footprint_notes,
    build_unread_area_notes,
    format_acquisition_outcome,
)
from dmgbench.report.tables.table import Table, format_duration
from dmgbench.results.scene import DISTRICTS_CSV, SceneInput, SceneResult


def print_scene_summary(result: SceneResult, output_directory: Path) -> None:
    """Print the verification status, inputs and building counts of a scene.

    Args:
        result: Return value of `assess_scene`.
        output_directory: Directory that contains the scene's output files.
    """
    print_verification(result, output_directory)
    print_warnings(result.warnings)
    print_lines(*_iter_imagery_lines(result), *result.chosen, *build_footprint_notes(result))
    print_tables(build_count_tables(result))
    print_lines(f"Results are in {output_directory}; open report.html, or buildings.gpkg in QGIS.")


def _iter_imagery_lines(result: SceneResult) -> Iterator[str]:
    if result.pre:
        yield _format_scene_input("Pre", result.pre)
    for acquisition in result.passes:
        yield _format_scene_input("Post", acquisition.scene) + f": {format_acquisition_outcome(acquisition)}" * (
            len(result.passes) > 1
        )


def _format_scene_input(phase_label: str, scene_input: SceneInput) -> str:
    cloud_mask_summary = f"{len(scene_input.cloud_masks)} cloud mask(s)" if scene_input.cloud_masks else None
    summary_parts = (
        scene_input.path,
        f"{scene_input.files:,} file(s)",
        cloud_mask_summary,
        scene_input.date_label,
        scene_input.credit,
    )
    return f"{phase_label}: " + ", ".join(filter(None, summary_parts))


def build_count_tables(result: SceneResult) -> list[Table]:
    """Build the building count tables of a scene.

    Args:
        result: Return value of `assess_scene`.

    Returns:
        The totals table, followed by the most damaged districts if there are districts.
    """
    grid, offset = result.grid, result.offset
    notes = [
        f"{result.coverage.seen_km2:.2f} km2 visible, on a {grid.width:,} x {grid.height:,} px grid in {grid.crs}."
    ]
    notes += [f"{note}.".replace("²", "2") for note in build_unread_area_notes(result)]
    if offset and offset.corrected and len(result.passes) == 1:
        notes.append(f"Corrected the post scene's offset of {offset.east_m:g} m east, {offset.north_m:g} m north.")
    if result.windows_resumed:
        notes.append(f"{result.windows_resumed:,} of {result.windows:,} windows were already done.")
    title = f"Buildings by damage ({result.model.name}, {format_duration(result.seconds)})"
    return [
        build_counts_table(result.totals, title, notes),
        *([_build_top_districts_table(result)] if result.districts else []),
    ]


def _build_top_districts_table(result: SceneResult) -> Table:
    table = build_districts_table(result)
    if len(table.rows) <= MAX_DISTRICT_ROWS:
        return table
    note = f"Top {MAX_DISTRICT_ROWS} of {len(table.rows):,} rows by damage; full table in {DISTRICTS_CSV}."
    return replace(table, rows=table.rows[:MAX_DISTRICT_ROWS], notes=[note, *table.notes])
