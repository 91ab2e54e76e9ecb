"""Tables and summary text for a scene assessment."""

from pathlib import PurePath

from dmgbench.core.damage_classes import Damage
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.report.tables.correction import UNCHECKED_WARNING
from dmgbench.report.tables.counts import (
    REASON_DESCRIPTIONS,
    build_counts_table,
    build_district_counts_table,
    format_fraction,
)
from dmgbench.report.tables.table import Table, format_duration
from dmgbench.results.correction import NOT_A_BUILDING
from dmgbench.results.scene import PostAcquisition, SceneInput, SceneOffset, SceneResult


def build_scene_tables(result: SceneResult) -> list[Table]:
    """Build the tables of a scene assessment.

    Args:
        result: Record of the scene run, as stored in scene.json.

    Returns:
        The building counts, the district counts if there are districts, and the method table.
    """
    district_tables = [build_districts_table(result)] if result.districts else []
    return [build_counts_table(result.totals), *district_tables, build_method_table(result)]


def format_scene_summary(result: SceneResult) -> str:
    """Summarize a scene assessment in one paragraph.

    Args:
        result: Record of the scene run, as stored in scene.json.

    Returns:
        The headline and its caveats, preceded by `UNCHECKED_WARNING` if there are no sample-based estimates.
    """
    return " ".join(
        [*([] if result.estimates else [UNCHECKED_WARNING]), format_headline(result), *build_headline_caveats(result)]
    )


def format_headline(result: SceneResult) -> str:
    """Format the one-sentence summary of a scene assessment.

    Args:
        result: Record of the scene run, as stored in scene.json.

    Returns:
        One sentence with the estimated damaged count if there is one, otherwise with the predicted counts.
    """
    if estimates := result.estimates:
        lower_bound, upper_bound = estimates.damaged.interval
        return (
            f"An estimated {estimates.damaged.count:,} of the {estimates.buildings:,} buildings assessed are damaged "
            f"(95% interval: {lower_bound:,} to {upper_bound:,})."
        )
    counts_by_class, assessed_count = result.totals.classes, result.totals.assessed_count
    unassessed_count = counts_by_class[Damage.NOT_ASSESSED.label]
    if not assessed_count:
        return (
            f"None of the {unassessed_count:,} buildings could be assessed."
            if unassessed_count
            else "No buildings were detected."
        )
    unassessed_clause = f"; {unassessed_count:,} more could not be assessed" if unassessed_count else ""
    return (
        f"Of {assessed_count:,} buildings assessed, the {'map' if result.correction else 'model'} classifies "
        f"{counts_by_class[Damage.DESTROYED.label]:,} as destroyed and "
        f"{counts_by_class[Damage.MAJOR_DAMAGE.label]:,} as having major "
        f"damage{unassessed_clause}."
    )


def build_headline_caveats(result: SceneResult) -> list[str]:
    """List the limitations of the counts in the headline.

    Args:
        result: Record of the scene run, as stored in scene.json.

    Returns:
        Notes on unassessed buildings, buildings without a footprint and post-only classification, where they
        apply.
    """
    caveats = [format_missing_footprints_note(result), format_post_only_note(result)]
    if result.estimates and (unassessed_count := result.totals.classes[Damage.NOT_ASSESSED.label]):
        false_detection_count = result.totals.not_assessed.get(NOT_A_BUILDING)
        false_detection_clause = (
            f", including {false_detection_count:,} labelled as not a building" if false_detection_count else ""
        )
        caveats.insert(0, f"Not assessed: {unassessed_count:,}{false_detection_clause}.")
    return [caveat for caveat in caveats if caveat]


def format_coverage_summary(result: SceneResult) -> str:
    """Summarize the visible area and the acquisition dates.

    Args:
        result: Record of the scene run, as stored in scene.json.

    Returns:
        One line for the page header.
    """
    visible_km2, occluded_km2 = result.coverage.seen_km2, result.coverage.hidden_km2
    imaged_km2 = (
        visible_km2
        + result.coverage.unread_km2
        + sum(area_km2 for reason, area_km2 in occluded_km2.items() if reason != OcclusionReason.OUTSIDE.label)
    )
    fraction_clause = (
        f", {format_fraction(visible_km2 / imaged_km2)} of the imaged area" if visible_km2 < 0.995 * imaged_km2 else ""
    )
    post_dates = ", ".join(
        dict.fromkeys(post_scene.date_label for post_scene in result.post_scenes[::-1] if post_scene.date_label)
    )
    dates_by_phase = {"before": result.pre.date_label if result.pre else "no image", "after": post_dates}
    date_texts = [f"{phase}: {date_range}" for phase, date_range in dates_by_phase.items() if date_range]
    return " · ".join([f"{visible_km2:,.2f} km² visible{fraction_clause}", *date_texts])


def format_missing_footprints_note(result: SceneResult) -> str:
    """Describe the detected buildings that the footprints file does not contain.

    Args:
        result: Record of the scene run, as stored in scene.json.

    Returns:
        One sentence, or an empty string if there are no such buildings.
    """
    unmatched_counts = result.without_footprint
    if not (unmatched_counts and unmatched_counts.building_count):
        return ""
    subject = (
        "1 more building has"
        if unmatched_counts.building_count == 1
        else f"{unmatched_counts.building_count:,} more buildings have"
    )
    destroyed_count = unmatched_counts.classes[Damage.DESTROYED.label]
    sentence = (
        f"{subject} no footprint (excluded from the totals); the model classifies {destroyed_count:,} as destroyed."
    )
    return f"Estimated from a sample: about {sentence}" if result.without_footprint_sampled else sentence


def format_post_only_note(result: SceneResult) -> str:
    """Describe the buildings that were classified without a pre image.

    Args:
        result: Record of the scene run, as stored in scene.json.

    Returns:
        The note, or an empty string if there are no such buildings.
    """
    if result.pre is None:
        return (
            "No pre image: the damage classes come from the post image alone, and are less accurate. "
            "Buildings missing from the footprints file are not counted."
        )
    if not result.post_only:
        return ""
    return f"No pre image shows {result.post_only:,} of the buildings: their post-only classification is less accurate."


def build_footprint_notes(result: SceneResult) -> list[str]:
    """Build the notes on how the footprints file was used.

    Args:
        result: Record of the scene run, as stored in scene.json.

    Returns:
        Notes on excluded footprints and on the sampled search for other buildings, where they apply.
    """
    excluded_count = result.footprints_left_out
    notes = (
        [f"Excluded {excluded_count:,} of the file's footprints, which do not intersect the scene."]
        if excluded_count
        else []
    )
    return (
        notes
        + ["Far from the footprints, only a sample was searched for other buildings."]
        * result.without_footprint_sampled
    )


def build_unread_area_notes(result: SceneResult) -> list[str]:
    """Build the note on the area whose imagery was skipped.

    Args:
        result: Record of the scene run, as stored in scene.json.

    Returns:
        One note, or an empty list if the area is below 0.005 km².
    """
    reason = "far from the footprints or " * bool(result.footprints) + "where the pre scene shows no building"
    reason = reason if result.pre else "far from the footprints"
    unread_km2 = result.coverage.unread_km2
    return [f"{unread_km2:,.2f} km² not read, {reason} (hatched on the map)"] if unread_km2 >= 0.005 else []


def format_acquisition_outcome(acquisition: PostAcquisition) -> str:
    """Describe how one post-disaster acquisition was used.

    Args:
        acquisition: Record of the acquisition.

    Returns:
        Its classified building count and offset, or that it was excluded or not needed.
    """
    if acquisition.left_out or not acquisition.read:
        return "excluded" if acquisition.left_out else "not needed"
    return f"classified {acquisition.buildings:,} buildings; offset {_format_offset(acquisition.offset)}"


def build_districts_table(result: SceneResult) -> Table:
    """Build the table of a scene's building counts per district.

    Args:
        result: Record of the scene run, as stored in scene.json.

    Returns:
        One row per district, most severely damaged first.
    """
    return build_district_counts_table(result.districts)


def build_method_table(result: SceneResult) -> Table:
    """Build the provenance table: model, imagery, coverage, offset, grid and run time.

    Args:
        result: Record of the scene run, as stored in scene.json.

    Returns:
        A two-column table without the items that are unknown.
    """
    model_card, coverage = result.model, result.coverage
    weights_clause = f", weights sha256 {model_card.weights_sha256[:12]}" if model_card.weights_sha256 else ""
    occluded_areas = [
        f"{area_km2:,.2f} km² {REASON_DESCRIPTIONS.get(reason, reason)}"
        for reason, area_km2 in coverage.hidden_km2.items()
        if area_km2 >= 0.005
    ]
    acquisitions = [
        f"{_format_scene_input(acquisition.scene)}: {format_acquisition_outcome(acquisition)}"
        for acquisition in result.passes
    ]
    footprints_name = result.footprints and PurePath(result.footprints).name
    rows = [
        ["Model", f"{model_card.name}, on {model_card.device} in {model_card.precision}{weights_clause}"],
        ["Licence of the weights", model_card.licence or ""],
        ["Before", _format_scene_input(result.pre) if result.pre else "no image"],
        *(["After", text] for text in (acquisitions if len(acquisitions) > 1 else [_format_scene_input(result.post)])),
        ["Choice of imagery", " ".join(result.chosen)],
        [
            "Buildings",
            " ".join([f"from {footprints_name}.", *build_footprint_notes(result)])
            if footprints_name
            else "detected by the model",
        ],
        [
            "Area",
            "; ".join([f"{coverage.seen_km2:,.2f} km² visible", *occluded_areas, *build_unread_area_notes(result)]),
        ],
        ["Offset between the images" if result.pre else "Offset from the footprints", _format_offset(result.offset)],
        ["Grid", f"{result.grid.width:,} x {result.grid.height:,} px in {result.grid.crs}"],
        ["Run on", result.run_date or ""],
        ["Time", format_duration(result.seconds) + (", after resuming" if result.windows_resumed else "")],
    ]
    return Table("Method", ["Item", "Value"], [row for row in rows if row[1]], text_column_count=2)


def _format_offset(offset: SceneOffset | None) -> str:
    if offset is None:
        return "could not be measured"
    return f"{offset.east_m:g} m east, {offset.north_m:g} m north; {'not ' * (not offset.corrected)}corrected"


def _format_scene_input(scene_input: SceneInput) -> str:
    file_count_suffix = f" ({scene_input.files:,} files)" if scene_input.files > 1 else ""
    details = [
        f"{PurePath(scene_input.path).name}{file_count_suffix}",
        scene_input.date_label,
        f"{scene_input.metres_per_pixel:.2f} m pixels",
        scene_input.crs,
    ]
    cloud_mask_detail = scene_input.cloud_masks and "with a cloud mask"
    return ", ".join(detail for detail in (*details, cloud_mask_detail or None, scene_input.credit) if detail)
