"""Terminal output on the verification of a damage map against user labels."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from dmgbench.cli._output import print_lines, print_tables, print_warnings
from dmgbench.core.model_metadata import ModelCard
from dmgbench.metrics.sampling import MIN_SAMPLE_SIZE
from dmgbench.report.tables import correction as correction_tables
from dmgbench.report.tables.counts import build_counts_table, build_district_labels
from dmgbench.report.tables.scene import format_missing_footprints_note, format_post_only_note
from dmgbench.report.tables.table import Table
from dmgbench.results.correction import SAMPLE_CSV, get_saved_labels_path
from dmgbench.results.scene import DISTRICTS_CSV, SceneResult

MAX_DISTRICT_ROWS = 20


def print_unverified_warning(
    model_card: ModelCard, output_directory: Path | None, exclusion_notes: Sequence[str] = ()
) -> None:
    """Print a warning that the map is unverified, with instructions for verifying it.

    Args:
        model_card: Metadata of the model that produced the map.
        output_directory: Output directory of a scene, or None for images without georeferencing.
        exclusion_notes: Notes on buildings that the map omits.
    """
    if output_directory is None:
        hint = "Compare the masks with the images. To label a sample and correct a pair, run it with --as-scene."
    else:
        hint = (
            f"To check, label 100 buildings of the random sample in report.html, or in {SAMPLE_CSV} and then run: "
            + shlex.join(["dmgbench", "correct", str(output_directory), "--labels", str(output_directory / SAMPLE_CSV)])
        )
    measured_errors = correction_tables.format_measured_errors(model_card)
    print_lines(correction_tables.UNCHECKED_WARNING, *exclusion_notes, measured_errors, hint, "")


def print_verification(scene_result: SceneResult, output_directory: Path) -> None:
    """Print the confusion matrix and the estimated counts, or a warning if no random sample has been labeled.

    Args:
        scene_result: Return value of `assess_scene` or `correct_scene`.
        output_directory: Directory that contains the scene's output files.
    """
    missing_footprints_note = format_missing_footprints_note(scene_result)
    exclusion_notes = (
        [f"{scene_result.totals.building_count:,} footprints were given. {missing_footprints_note}"]
        if missing_footprints_note
        else []
    )
    exclusion_notes += filter(None, [format_post_only_note(scene_result)])
    if correction := scene_result.correction:
        print_lines(*exclusion_notes)
        print_tables([correction_tables.build_label_confusion_table(correction)])
        print_lines(correction_tables.format_refit_summary(correction), "")
        if scene_result.estimates:
            print_tables(
                [
                    correction_tables.build_estimates_table(scene_result.estimates),
                    *_build_district_estimate_tables(scene_result),
                ]
            )
            return
        print_lines(
            f"No estimate of the true counts: it requires the sample's first {MIN_SAMPLE_SIZE} rows or more, "
            f"labelled in report.html or {SAMPLE_CSV}."
        )
    print_unverified_warning(scene_result.model, output_directory, () if correction else exclusion_notes)


def print_correction_summary(result: SceneResult, output_directory: Path) -> None:
    """Print the result of `correct`.

    Args:
        result: Return value of `correct_scene`.
        output_directory: Directory that contains the scene's output files.
    """
    print_verification(result, output_directory)
    print_tables([build_counts_table(result.totals, "Buildings on the corrected map")])
    print_warnings(result.correction.warnings if result.correction else [])
    print_lines(
        f"The results in {output_directory} are corrected, "
        f"and every label so far is in {get_saved_labels_path(output_directory, result.job)}."
    )


def _build_district_estimate_tables(scene_result: SceneResult) -> list[Table]:
    labels_by_district_id = build_district_labels(scene_result.districts)
    district_estimates = [
        (labels_by_district_id[row.district_id], row.estimates) for row in scene_result.districts if row.estimates
    ]
    sorted_districts = sorted(district_estimates, key=lambda district: -district[1].damaged.count)
    table = correction_tables.build_district_estimates_table(sorted_districts[:MAX_DISTRICT_ROWS])
    if len(sorted_districts) > MAX_DISTRICT_ROWS:
        table.notes.append(f"Top {MAX_DISTRICT_ROWS} districts by damage; full table in {DISTRICTS_CSV}.")
    return [table] if sorted_districts else []
