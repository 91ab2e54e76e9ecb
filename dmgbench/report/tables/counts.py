"""Tables of building counts per damage class for an image pair, a directory or a scene."""

from collections import Counter
from collections.abc import Sequence

from dmgbench.core.damage_classes import BUILDING_CLASSES, DAMAGE_CLASSES, Damage
from dmgbench.report.tables.table import Cell, NumberCell, Table, format_count
from dmgbench.results.scene import DamageCounts, DistrictRow

REASON_DESCRIPTIONS = {
    "no-data": "where an image has no data",
    "cloud": "under cloud",
    "outside": "outside the imagery",
    "shadow": "in a cloud's shadow",
    "low-contrast": "in darkness, smoke or haze",
    "doubtful-pair": "in pairs that failed validation",
    "same-pixels": "where the post image is a copy of the pre image",
    "grey": "where an image has no colour",
    "swapped": "where the pre and post images seem to be swapped",
    "no-match": "where the post image does not match the location",
    "false-colour": "where an image is in false colour",
    "too-coarse": "where an image is blurred",
    "no-geometry": "with no geometry in the footprints file",
    "not-detected": "where the model detected no building",
    "not-a-building": "marked as not a building",
}
CLASSES_BY_SEVERITY = (*reversed(DAMAGE_CLASSES), Damage.NOT_ASSESSED)


def format_class_name(damage_class: Damage) -> str:
    """Format a damage class for display.

    Args:
        damage_class: Class whose label is converted to a display name.

    Returns:
        The capitalized name, such as "Minor damage".
    """
    return damage_class.label.replace("-", " ").capitalize()


def build_counts_table(
    damage_counts: DamageCounts, title: str = "Buildings by damage", notes: Sequence[str] = ()
) -> Table:
    """Build the table of building counts and percentages per damage class.

    Args:
        damage_counts: Totals per damage class and per reason for not assessing.
        title: Caption displayed above the table.
        notes: Footnotes appended after the note on unassessed buildings.

    Returns:
        One row per damage class, and a total row.
    """
    rows = [
        [
            damage_class.label,
            format_count(damage_counts.classes[damage_class.label]),
            *map(format_fraction_cell, _compute_class_fractions(damage_counts, damage_class)),
        ]
        for damage_class in BUILDING_CLASSES
    ]
    rows.append(["all", format_count(damage_counts.building_count), "", ""])
    columns = ["Damage", "Buildings", "% of all", "% of assessed"]
    return Table(title, columns, rows, [*build_unassessed_notes(damage_counts), *notes])


def _compute_class_fractions(damage_counts: DamageCounts, damage_class: Damage) -> tuple[float | None, float | None]:
    return damage_counts.get_fraction(damage_class), damage_counts.get_assessed_fraction(
        damage_class
    ) if damage_class in DAMAGE_CLASSES else None


def build_unassessed_notes(damage_counts: DamageCounts) -> list[str]:
    """Build the footnote that lists why buildings were not assessed.

    Args:
        damage_counts: Totals that include the reasons for not assessing.

    Returns:
        One note, or an empty list if every building was assessed.
    """
    reasons = [
        f"{building_count:,} {REASON_DESCRIPTIONS.get(reason, reason)}"
        for reason, building_count in damage_counts.not_assessed.items()
    ]
    return [f"Not assessed does not mean undamaged: {', '.join(reasons)}."] if reasons else []


def sort_districts_by_severity(district_rows: Sequence[DistrictRow]) -> list[DistrictRow]:
    """Sort districts by descending fraction of destroyed buildings, then of major damage, and so on.

    Args:
        district_rows: District results. Fractions are relative to the assessed buildings.

    Returns:
        The sorted rows. The row for buildings outside all districts is last.
    """

    def compute_severity_key(row: DistrictRow) -> list[float]:
        fractions = [row.counts.get_assessed_fraction(damage_class) or 0 for damage_class in reversed(DAMAGE_CLASSES)]
        return [row.district_id is not None, *fractions, row.counts.building_count, row.imaged_share or 0]

    return sorted(district_rows, key=compute_severity_key, reverse=True)


def build_district_labels(district_rows: Sequence[DistrictRow]) -> dict[int | None, str]:
    """Build a unique display name for each district.

    Args:
        district_rows: Id and name of each district.

    Returns:
        Display names by district id. Duplicate names have their id appended.
    """
    name_counts = Counter(row.name for row in district_rows)
    return {
        row.district_id: f"{row.name} (#{row.district_id})"
        if name_counts[row.name] > 1 and row.district_id
        else row.name
        for row in district_rows
    }


def build_district_counts_table(district_rows: Sequence[DistrictRow]) -> Table:
    """Build the table of building counts per district.

    Args:
        district_rows: Building counts and coverage of each district, in any order.

    Returns:
        One row per district, most severely damaged first.
    """
    district_labels, has_unmatched_buildings = (
        build_district_labels(district_rows),
        any(row.without_footprint for row in district_rows),
    )
    has_visible_fraction = any(row.seen_share is not None for row in district_rows)  # absent from first-release results

    def format_row(row: DistrictRow) -> list[Cell]:
        damage_counts = row.counts
        return [
            district_labels[row.district_id],
            *(format_count(damage_counts.classes[damage_class.label]) for damage_class in CLASSES_BY_SEVERITY),
            format_count(damage_counts.building_count),
            *(
                [format_count(row.without_footprint.building_count) if row.without_footprint else ""]
                if has_unmatched_buildings
                else []
            ),
            format_fraction_cell(damage_counts.get_assessed_fraction(Damage.DESTROYED)),
            format_fraction_cell(row.seen_share if has_visible_fraction else row.imaged_share),
        ]

    columns = [
        "District",
        *map(format_class_name, CLASSES_BY_SEVERITY),
        "Buildings",
        *["No footprint"] * has_unmatched_buildings,
    ]
    columns += ["Destroyed of assessed", "Area visible" if has_visible_fraction else "Area imaged"]
    notes = ["A district that is only partly visible is undercounted."]
    if has_unmatched_buildings:
        notes.append("No footprint: detected buildings missing from the footprints file. Other columns exclude them.")
    return Table(
        "Buildings by district", columns, [format_row(row) for row in sort_districts_by_severity(district_rows)], notes
    )


def format_fraction(fraction: float | None) -> str:
    """Format a fraction as a whole percentage without rounding to 0% or 100%.

    Args:
        fraction: Value from 0 to 1, or None.

    Returns:
        Text such as "42%", "<1%" or ">99%", or an empty string for None.
    """
    if fraction is None:
        return ""
    return "<1%" if 0 < fraction < 0.005 else ">99%" if 0.995 <= fraction < 1 else f"{fraction:.0%}"


def format_fraction_cell(fraction: float | None) -> Cell:
    """Format a fraction as a cell.

    Args:
        fraction: Value from 0 to 1, or None.

    Returns:
        A numeric cell that displays `format_fraction(fraction)`, or an empty string for None.
    """
    return "" if fraction is None else NumberCell(fraction, format_fraction(fraction))
