"""Builds the columns of the districts layer, and writes districts.csv."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely

from dmgbench.core.damage_classes import BUILDING_CLASSES, DAMAGE_CLASSES, Damage
from dmgbench.core.files import write_bytes
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.core.spreadsheets import escape_formula
from dmgbench.geo.mapping.buildings import NO_GEOMETRY, NOT_DETECTED
from dmgbench.geo.vectors.features import Features
from dmgbench.geo.vectors.layer import Layer, infer_geometry_type, rename_conflicting_columns
from dmgbench.results.correction import MIN_CLASS_BY_ESTIMATE, NOT_A_BUILDING
from dmgbench.results.scene import DamageCounts, DistrictRow

REASONS = (*(reason.label for reason in OcclusionReason), NO_GEOMETRY, NOT_DETECTED, NOT_A_BUILDING)
WITHOUT_FOOTPRINT_COLUMNS = ("without_footprint", "without_footprint_destroyed")
ESTIMATE_COLUMNS = {
    name: [f"estimated_{name}{suffix}" for suffix in ("", "_low", "_high")] for name in MIN_CLASS_BY_ESTIMATE
}


def flatten_district_row(row: DistrictRow) -> dict[str, str | float | None]:
    """Convert a district row to table cells.

    Args:
        row: Results for one district.

    Returns:
        The value of each column. Without-footprint and estimate columns are included only if `row` has them.
    """
    damage_counts = row.counts
    cells_by_column: dict[str, str | float | None] = {
        "district_id": row.district_id,
        "district": row.name,
        "buildings": damage_counts.building_count,
        **{damage.name.lower(): damage_counts.classes[damage.label] for damage in BUILDING_CLASSES},
        **{
            f"share_{damage.name.lower()}": _round_fraction(damage_counts.get_fraction(damage))
            for damage in BUILDING_CLASSES
        },
        **{f"reason_{reason.replace('-', '_')}": damage_counts.not_assessed.get(reason, 0) for reason in REASONS},
        "imaged_share": row.imaged_share,
        "seen_share": row.seen_share,
        "assessed": damage_counts.assessed_count,
        **{
            f"assessed_share_{damage_class.name.lower()}": _round_fraction(
                damage_counts.get_assessed_fraction(damage_class)
            )
            for damage_class in DAMAGE_CLASSES
        },
    }
    if unmatched_counts := row.without_footprint:
        cells_by_column.update(
            zip(
                WITHOUT_FOOTPRINT_COLUMNS,
                (unmatched_counts.building_count, unmatched_counts.classes[Damage.DESTROYED.label]),
                strict=True,
            )
        )
    if row.estimates:
        for name, column_names in ESTIMATE_COLUMNS.items():
            estimate = getattr(row.estimates, name)
            cells_by_column.update(zip(column_names, (estimate.count, *estimate.interval), strict=True))
    return cells_by_column


def _round_fraction(fraction: float | None) -> float | None:
    return None if fraction is None else round(fraction, 4)


# The estimates precede the map's counts, because they are the values to report.
COMPUTED_COLUMNS = tuple(
    dict.fromkeys(
        [
            "district_id",
            "district",
            *(name for columns in ESTIMATE_COLUMNS.values() for name in columns),
            *flatten_district_row(
                DistrictRow(district_id=None, name="", imaged_share=None, counts=DamageCounts.from_building_counts({}))
            ),
            *WITHOUT_FOOTPRINT_COLUMNS,
        ]
    )
)


def build_district_layer(features: Features) -> Layer:
    """Build the districts layer without counts.

    Args:
        features: Features of the user's districts file.

    Returns:
        The user's attributes and geometries, with None for non-polygonal geometries.
    """
    polygons = np.where(shapely.get_dimensions(features.geometries) == 2, features.geometries, None)  # type: ignore[call-overload]
    columns = {
        "source_fid": features.fids,
        **rename_conflicting_columns(features.attributes, [*COMPUTED_COLUMNS, "source_fid"]),
    }
    layer_geometry_type = "Unknown" if infer_geometry_type(polygons) == "Unknown" else "MultiPolygon"
    return Layer(pa.table(columns), polygons, features.crs, layer_geometry_type)


def build_district_table(district_layer: Layer, rows: Sequence[DistrictRow]) -> pa.Table:
    """Join the district results with the user's attributes.

    Args:
        district_layer: Layer from `build_district_layer`.
        rows: One row per district, optionally followed by one for buildings outside all districts.

    Returns:
        A table with the computed columns, followed by the user's columns.
    """
    flat_rows = [flatten_district_row(row) for row in rows]
    computed_columns = {
        name: pa.array([row.get(name) for row in flat_rows], _get_column_type(name))
        for name in COMPUTED_COLUMNS
        if any(name in row for row in flat_rows)
    }
    user_table = district_layer.table.take(
        pa.array([row.district_id and row.district_id - 1 for row in rows], pa.int64())
    )
    return pa.table(computed_columns | dict(zip(user_table.column_names, user_table.columns, strict=True)))


def _get_column_type(column_name: str) -> pa.DataType:
    return pa.string() if column_name == "district" else pa.float64() if "share" in column_name else pa.int64()


def write_csv(path: Path, table: pa.Table) -> None:
    """Write a table as CSV, escaping text that a spreadsheet would evaluate as a formula.

    Args:
        path: Output file.
        table: Its column names form the header row.

    Raises:
        DmgbenchError: If the file cannot be written.
    """
    buffer = io.StringIO()
    rows = (table.column_names, *(row.values() for row in table.to_pylist()))
    csv.writer(buffer).writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    write_bytes(path, buffer.getvalue().encode("utf-8-sig"))  # Excel needs the BOM to detect UTF-8
