"""Reads labels from CSV files, point or polygon layers, and edited copies of the output buildings layer."""

import os
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray

from dmgbench.core.damage_classes import DAMAGE_CLASSES, Damage
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import check_accessible
from dmgbench.core.spreadsheets import read_csv_rows
from dmgbench.geo.grid import LON_LAT, Geometries
from dmgbench.geo.labels.class_names import DAMAGE_FIELDS, parse_label_codes
from dmgbench.geo.outputs.building_table import PROBABILITY_COLUMNS
from dmgbench.geo.vectors.features import Features
from dmgbench.geo.vectors.gdal_files import read_layer_fields
from dmgbench.geo.vectors.reading import read_features
from dmgbench.results.correction import BY_LABEL, NOT_A_BUILDING

ID_COLUMN, TIME_COLUMN, SAMPLE_COLUMN = "building_id", "labelled_at", "in_sample"
CHECKSUM_COLUMN = "source_checksum"
COLUMN_ALIASES = {name.replace("_", " "): name for name in (ID_COLUMN, TIME_COLUMN, SAMPLE_COLUMN)}
# Copernicus EMS also classifies damage to roads and facilities, in layers with the same damage field.
BUILDING_LAYER_PATTERN = re.compile(r"^buildings$|built_?up|settlements", re.IGNORECASE)
REPEATED_ASSESSMENT_PATTERN = re.compile(r"main_dam\w*_\d+")  # UNOSAT adds a field for each later assessment
COORDINATE_COLUMNS = (("lon", "lat"), ("longitude", "latitude"), ("long", "lat"), ("lng", "lat"), ("x", "y"))
GEOMETRY_COLUMNS = ("wkt", "geometry")
MAX_SHAPEFILE_FIELD_LENGTH = 10  # characters
METRES_PER_DEGREE = 111_320

type Columns = dict[str, pa.Array]  # keyed by lowercase column name


@dataclass(frozen=True)
class Labels:
    """The non-empty labels of one file."""

    path: Path
    codes: NDArray[np.uint8]  # nonzero label code of each label
    row_references: list[str]  # such as "line 3" or "feature 7", for messages
    ids: NDArray[np.int64] | None  # None if labels are matched by position
    geometries: Geometries  # None for a label without coordinates
    times_ms: NDArray[np.int64]  # Unix time of each label; 0 if it only repeats a label that `correct` has saved
    has_explicit_timestamp: NDArray[np.bool_]  # False if the time is that of the file's last modification
    is_sample_label: NDArray[np.bool_]  # whether the label belongs to a row of the random sample
    source_checksums: NDArray[np.int64]  # see `BuildingLabels`
    crs: str
    rounding_error_m: NDArray[np.float64]  # position error caused by rounded coordinates
    areas_m2: NDArray[np.float64]  # from a copy of the buildings layer, or NaN
    job_ids: frozenset[str]  # values of the `run` column


@dataclass(frozen=True)
class LabelReader:
    """Reads label files.

    Attributes:
        mapping: Class name for each custom label value (`--map`).
        field: Name of the label field. None selects the first of `DAMAGE_FIELDS` in the file.
        layer: Name of the layer to read from a vector file.
    """

    mapping: Mapping[str, str]
    field: str | None = None
    layer: str | None = None

    def read(self, path: Path) -> Labels:
        """Read the labels in a file.

        Args:
            path: CSV or vector file.

        Returns:
            The non-empty labels.

        Raises:
            DmgbenchError: If the file is missing, is a workbook, has no label field, or contains invalid values.
        """
        if not path.exists():
            check_accessible(path)
            raise DmgbenchError(f"{path} does not exist. Specify the label file that report.html saves.")
        if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
            raise DmgbenchError(f"{path} is a workbook. Save the sheet as CSV, and specify that file.")
        if path.suffix.lower() in (".csv", ".tsv", ".txt"):
            return self._read_csv(path)
        return self._convert_features(
            read_features(path, self.layer or self._find_label_layer(path), layer_option="--layer")
        )

    @property
    def _field_names(self) -> Sequence[str]:
        return (self.field.lower(),) if self.field else DAMAGE_FIELDS

    def _find_label_layer(self, path: Path) -> str | None:
        """Return the layer that has a label field and, if several do, matches `BUILDING_LAYER_PATTERN`."""
        fields_by_layer = read_layer_fields(path)
        candidate_layers = [
            name for name, fields in fields_by_layer.items() if {*map(str.lower, fields)} & {*self._field_names}
        ]
        candidate_layers = list(filter(BUILDING_LAYER_PATTERN.search, candidate_layers)) or candidate_layers
        if len(candidate_layers) > 1:
            raise DmgbenchError(
                f"{path} has labels in several layers ({', '.join(candidate_layers)}). Select one with --layer."
            )
        return candidate_layers[0] if candidate_layers else None

    def _read_csv(self, path: Path) -> Labels:
        key_columns = [(ID_COLUMN,), *COORDINATE_COLUMNS, *((name,) for name in GEOMETRY_COLUMNS)]
        rows = read_csv_rows(path, *((*key, field_name) for field_name in self._field_names for key in key_columns))
        rows = [
            (line_number, {COLUMN_ALIASES.get(name, name): cell for name, cell in cells.items()})
            for line_number, cells in rows
        ]
        header = list(rows[0][1]) if rows else [ID_COLUMN, self._field_names[0]]
        coordinate_columns = next((names for names in COORDINATE_COLUMNS if {*names} <= {*header}), None)
        if ID_COLUMN not in header and not coordinate_columns:
            return self._convert_features(read_features(path))
        columns = {name: pa.array([cells[name] for _, cells in rows], pa.string()) for name in header}
        points, rounding_error_m = _parse_points(
            [[cells[axis] for axis in coordinate_columns] if coordinate_columns else ["", ""] for _, cells in rows]
        )
        row_numbers = np.array([line_number for line_number, _ in rows], int)
        return self._build_labels(
            path, columns, "line", row_numbers, ID_COLUMN in header, points, LON_LAT, rounding_error_m
        )

    def _convert_features(self, features: Features) -> Labels:
        """Extract labels from features. `building_id` is ignored in third-party layers, where it is unrelated."""
        table = features.attributes
        columns = {name.lower(): table[name] for name in reversed(table.column_names)}
        if not columns.keys() & self._field_names:
            raise DmgbenchError(
                f"{features.path} has no field named {self._field_names[0]}. "
                f"Specify the label field with --field: {', '.join(table.column_names) or 'no fields found'}."
            )
        is_from_dmgbench = _is_output_layer(columns) or {"lon", "lat", "damage"} <= columns.keys()
        has_ids = is_from_dmgbench and _get_column(columns, ID_COLUMN) is not None
        return self._build_labels(
            features.path,
            columns,
            "feature",
            features.fids,
            has_ids,
            features.geometries,
            features.crs,
            np.zeros(len(table)),
        )

    def _build_labels(
        self,
        path: Path,
        columns: Columns,
        row_noun: str,
        row_numbers: NDArray[np.integer],
        has_ids: bool,
        geometries: Geometries,
        crs: str,
        rounding_error_m: NDArray[np.float64],
    ) -> Labels:
        """Select the labeled rows of a table, and parse their columns."""
        codes, is_repeated = self._parse_label_column(path, columns)
        labeled_indices = np.flatnonzero(codes)
        row_references = [f"{row_noun} {row_number}" for row_number in row_numbers[labeled_indices].tolist()]

        def read_cells(name: str) -> list[str]:
            column = _get_column(columns, name)
            return (
                [""] * len(labeled_indices)
                if column is None
                else _to_string_array(column.take(labeled_indices)).tolist()
            )

        times_ms, time_cells = (
            np.where(is_repeated[labeled_indices], 0, path.stat().st_mtime_ns // 10**6),
            read_cells(TIME_COLUMN),
        )
        has_explicit_timestamp = np.array(list(map(bool, time_cells)), bool)
        for index in np.flatnonzero(has_explicit_timestamp):
            times_ms[index] = _parse_time_ms(path, time_cells[index], row_references[index])
        source_checksums = np.array(
            [int(cell) if re.fullmatch("[0-9]{1,10}", cell) else 0 for cell in read_cells(CHECKSUM_COLUMN)], np.int64
        )
        if not _is_output_layer(columns):  # `correct` rewrites that layer, so an edit in it is never a repetition
            checksums = zlib.crc32(os.fsencode(path.name)) + codes[labeled_indices].astype(np.int64)
            source_checksums = np.where(has_explicit_timestamp, source_checksums, checksums)
        is_sample_file = has_ids and not _is_output_layer(columns) and "area_m2" not in columns
        return Labels(
            path=path,
            codes=codes[labeled_indices],
            row_references=row_references,
            ids=_parse_building_ids(path, read_cells(ID_COLUMN), row_references) if has_ids else None,
            geometries=geometries[labeled_indices],
            times_ms=times_ms,
            has_explicit_timestamp=has_explicit_timestamp,
            is_sample_label=np.array(
                [is_sample_file and cell.lower() != "no" for cell in read_cells(SAMPLE_COLUMN)], bool
            ),
            source_checksums=source_checksums,
            crs=crs,
            rounding_error_m=rounding_error_m[labeled_indices],
            areas_m2=np.array(list(map(_parse_float, read_cells("area_m2")))),
            job_ids=frozenset(read_cells("run")) - {""},
        )

    def _parse_label_column(self, path: Path, columns: Columns) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        """Return each row's label code, and whether it only repeats a label that `correct` wrote to that row."""
        field_name = next(field_name for field_name in self._field_names if field_name in columns)
        if not self.field and (later_fields := sorted(filter(REPEATED_ASSESSMENT_PATTERN.fullmatch, columns))):
            raise DmgbenchError(
                f"{path} has assessments of several dates ({', '.join([field_name, *later_fields])}). "
                "Select the one that matches the post scene with --field."
            )
        if _is_output_layer(columns) and field_name == "damage":
            label_values, is_repeated = _extract_edits(path, columns)
        else:
            label_values, is_repeated = _to_string_array(columns[field_name]), np.zeros(len(columns[field_name]), bool)
        return parse_label_codes(path, label_values.tolist(), self.mapping), is_repeated


def _is_output_layer(columns: Columns) -> bool:
    """Return whether this is dmgbench's buildings layer, whose damage classes are mostly predictions, not labels."""
    return any(_get_column(columns, name) is not None for name in ("graded_by", *PROBABILITY_COLUMNS))


def _extract_edits(path: Path, columns: Columns) -> tuple[NDArray[np.object_], NDArray[np.bool_]]:
    """Return the `damage` values, with "" for unedited predictions, and whether each row is unedited.

    A prediction is written as the most probable class, so edits are detectable even in an old copy of the layer.
    """
    probability_columns = [_get_column(columns, name) for name in PROBABILITY_COLUMNS]
    if any(column is None for column in probability_columns):
        raise DmgbenchError(
            f"{path} is a buildings layer without {', '.join(PROBABILITY_COLUMNS)}, so edits cannot be detected. "
            "Export all fields, or only building_id, area_m2 and damage of the buildings that you labeled."
        )
    probabilities = np.array(list(map(_to_float_array, probability_columns)))
    null_column = pa.nulls(probabilities.shape[1])
    label_values, graded_by, reasons = (
        _to_string_array(columns.get(name, null_column)) for name in ("damage", "graded_by", "reason")
    )
    is_unedited = (label_values == Damage.NOT_ASSESSED.label) & np.isnan(probabilities).all(0)
    for damage_class, class_probabilities in zip(DAMAGE_CLASSES, probabilities, strict=True):
        is_unedited |= (label_values == damage_class.label) & (class_probabilities == probabilities.max(0))
    is_labeled = graded_by == BY_LABEL
    # Saved labels have probability 1, so a lower value means that the user edited `graded_by`.
    is_unedited &= ~(is_labeled & (probabilities.max(0) < 1))
    label_values[is_unedited & (reasons == NOT_A_BUILDING)] = NOT_A_BUILDING
    label_values[is_unedited & ~is_labeled] = ""
    return label_values, is_unedited


def _get_column(columns: Columns, name: str) -> pa.Array | None:
    return columns.get(name, columns.get(name[:MAX_SHAPEFILE_FIELD_LENGTH]))


def _to_string_array(column: pa.Array) -> NDArray[np.object_]:
    return np.array(column.cast(pa.string()).fill_null(""), object)


def _to_float_array(column: pa.Array) -> NDArray[np.float64]:
    return np.array(
        column if pa.types.is_floating(column.type) else list(map(_parse_float, _to_string_array(column))), float
    )


def _parse_building_ids(path: Path, cells: list[str], row_references: list[str]) -> NDArray[np.int64]:
    id_matches = [re.fullmatch(r"([0-9]{1,15})([.,]00?)?", cell) for cell in cells]
    if None in id_matches:
        row_index = id_matches.index(None)
        raise DmgbenchError(
            f"{path}, {row_references[row_index]}: {cells[row_index][:40]!r} is not a valid building_id. "
            "Use the integers in sample.csv, or remove that column to match the labels by position."
        )
    return np.array([int(match[1]) for match in id_matches if match], np.int64)


def _parse_time_ms(path: Path, cell: str, row_reference: str) -> int:
    try:
        return round(datetime.fromisoformat(cell).timestamp() * 1000)
    except (ValueError, OverflowError) as error:
        raise DmgbenchError(
            f"{path}, {row_reference}: {cell[:40]!r} is not a valid {TIME_COLUMN}. "
            "Write it like 2023-02-08T09:30:00Z, or leave it empty."
        ) from error


def _parse_float(cell: str) -> float:
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return np.nan


def _parse_points(cells: list[list[str]]) -> tuple[Geometries, NDArray[np.float64]]:
    """Return the points and their rounding errors in meters. Spreadsheets save only the displayed decimals."""
    lon_lat = np.array([[_parse_float(cell) for cell in coordinate_cells] for coordinate_cells in cells]).reshape(-1, 2)
    decimal_counts = np.array(
        [max(len(cell.replace(",", ".").partition(".")[2]) for cell in coordinate_cells) for coordinate_cells in cells]
    )
    points = np.asarray(shapely.points(np.nan_to_num(lon_lat)), object)
    points[~(np.abs(lon_lat) <= (360, 90)).all(1)] = None
    return points, METRES_PER_DEGREE * 0.1**decimal_counts
