"""Readers for Google's CSV with WKT and Microsoft's .csv.gz, which contains GeoJSON lines. Both use degrees."""

import csv
import io
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import shapely
from numpy.typing import NDArray

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import build_read_error
from dmgbench.core.spreadsheets import find_csv_header
from dmgbench.geo.grid import LON_LAT, Geometries
from dmgbench.geo.vectors.attributes import infer_csv_column_type
from dmgbench.geo.vectors.features import Features
from dmgbench.geo.vectors.geojson_files import JsonFeature, build_properties_table
from dmgbench.geo.vectors.spatial_filter import BATCH_BYTES, Region, SpatialFilter

GEOMETRY_COLUMNS = ("geometry", "wkt", "geom", "the_geom")
GOOGLE_COLUMNS = ["latitude", "longitude", "area_in_meters", "confidence", "geometry", "full_plus_code"]
HEAD_BYTES = 1 << 16

# Parsing every geometry is ten times slower than filtering on the first vertex of each polygon.
_VERTEX_PATTERN = r"\s*(?P<x>-?\d+\.?\d*)[\s,]+(?P<y>-?\d+\.?\d*)[\s,\]]"
WKT_VERTEX_PATTERN, JSON_VERTEX_PATTERN = (
    rf"^POLYGON ?\(\({_VERTEX_PATTERN}",
    rf'"coordinates":\s*\[\s*\[\s*\[{_VERTEX_PATTERN}',
)
MAX_BUILDING_WIDTH_DEGREES = 0.1


def read_text_file(path: Path, region: Region | None) -> Features:
    """Read the features of a CSV or GeoJSON lines file that intersect a region.

    Args:
        path: File to read, optionally compressed with gzip.
        region: Spatial filter; None selects all features.

    Returns:
        The selected features, in longitude and latitude.

    Raises:
        DmgbenchError: If the file is unreadable, truncated or wrongly encoded, or has an invalid row or no geometry.
    """
    spatial_filter = SpatialFilter(region, LON_LAT)
    try:
        with _open_stream(path) as file:
            head_bytes = file.read(HEAD_BYTES)
        encoding = json.detect_encoding(head_bytes)  # UTF-8, unless a byte-order mark specifies otherwise
        head_text = head_bytes.decode(encoding, "replace")
        with _open_stream(path) as file:
            if head_text.lstrip().startswith("{"):
                attributes = _read_json_lines(io.TextIOWrapper(file, encoding), spatial_filter)
            else:
                attributes = _read_csv(path, file, encoding, head_text, spatial_filter)
    except OSError as error:
        if error.filename:
            raise build_read_error(error) from error
        raise DmgbenchError(f"{path} is truncated or damaged. Download it again.") from error
    except (ValueError, csv.Error) as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise DmgbenchError(f"The text in {path} is not UTF-8. Save it as CSV UTF-8.") from error
        raise DmgbenchError(f"Cannot read {path}: {str(error)[:200]}. Fix that row, or download it again.") from error
    return spatial_filter.build_features(path, attributes)


def _open_stream(path: Path) -> pa.NativeFile:
    with path.open("rb") as file:  # detect gzip by content: browsers may decompress a file and keep its name
        return pa.input_stream(path, "gzip" if file.read(2) == b"\x1f\x8b" else None, BATCH_BYTES)


def _read_json_lines(file: IO[str], spatial_filter: SpatialFilter) -> pa.Table:
    decoder, selected_features = msgspec.json.Decoder(JsonFeature), []

    def parse_geometries(lines: list[str]) -> Geometries:
        geometry_texts = (bytes(decoder.decode(line).geometry) for line in lines)
        return shapely.from_geojson(np.array([None if text == b"null" else text for text in geometry_texts], object))

    while batch := file.readlines(BATCH_BYTES):
        lines = [stripped_line for line in batch if (stripped_line := line.strip())]
        selected_features += [
            decoder.decode(lines[row_index])
            for row_index in _select_rows(
                spatial_filter, pa.array(lines, pa.string()), JSON_VERTEX_PATTERN, parse_geometries
            )
        ]
    return build_properties_table(selected_features)


def _read_csv(
    path: Path, file: pa.NativeFile, encoding: str, head_text: str, spatial_filter: SpatialFilter
) -> pa.Table:
    header_line_count, separator, column_names = _parse_header(path, head_text)
    geometry_index = next(index for index, name in enumerate(column_names) if name.lower() in GEOMETRY_COLUMNS)
    reader = pyarrow.csv.open_csv(
        file,
        pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=BATCH_BYTES,
            skip_rows=header_line_count,
            column_names=column_names,
            encoding=encoding.removesuffix("-sig"),
        ),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=_skip_if_blank),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(column_names, pa.string()), null_values=[""], strings_can_be_null=True
        ),
    )
    selected_batches = []
    for batch in reader:
        if batch[geometry_index].null_count:  # spreadsheets write rows that contain only separators
            batch = batch.filter(np.any([column.is_valid() for column in batch.columns], axis=0))
        selected_batches.append(
            batch.take(_select_rows(spatial_filter, batch[geometry_index], WKT_VERTEX_PATTERN, shapely.from_wkt))
        )
    table = pa.Table.from_batches(selected_batches, reader.schema).remove_column(geometry_index)
    return pa.table([infer_csv_column_type(column) for column in table.columns], table.column_names)


def _skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
    return "error" if row.text.strip() else "skip"


def _parse_header(path: Path, head_text: str) -> tuple[int, str, list[str]]:
    """Return the number of lines before the first data row, the separator and the column names."""
    if header_match := find_csv_header(
        head_text, lambda cells: any(cell.lower() in GEOMETRY_COLUMNS for cell in cells)
    ):
        separator, line_number, column_names = header_match
        return line_number, separator, column_names
    first_line = head_text.partition("\n")[0]
    if header_match := find_csv_header(
        first_line, lambda cells: len(cells) == len(GOOGLE_COLUMNS) and "POLYGON" in cells[4]
    ):
        return 0, header_match[0], GOOGLE_COLUMNS  # Google's smaller tiles have no header
    raise DmgbenchError(
        f"{path} has no layer with geometry. Expected one GeoJSON feature per line, or a WKT column in degrees."
    )


def _select_rows(
    spatial_filter: SpatialFilter,
    geometry_texts: pa.Array,
    vertex_pattern: str,
    parse_geometries: Callable[[Any], Geometries],
) -> NDArray[np.intp]:
    first_vertices = pc.extract_regex(geometry_texts, vertex_pattern)
    x, y = (pc.struct_field(first_vertices, axis).cast(pa.float64()).to_numpy(zero_copy_only=False) for axis in "xy")
    margin_degrees = MAX_BUILDING_WIDTH_DEGREES
    candidate_mask = spatial_filter.may_intersect(
        x - margin_degrees, y - margin_degrees, x + margin_degrees, y + margin_degrees
    )
    is_truncated = pc.invert(pc.is_in(pc.utf8_slice_codeunits(geometry_texts, -1), pa.array([")", "}"])))
    candidate_mask |= is_truncated.to_numpy(zero_copy_only=False)  # parse truncated rows, so that they raise an error
    return spatial_filter.filter_batch(
        candidate_mask, partial(_parse_rows, geometry_texts, parse_geometries, spatial_filter.row_count)
    )


def _parse_rows(
    geometry_texts: pa.Array,
    parse_geometries: Callable[[Any], Geometries],
    row_offset: int,
    row_indices: NDArray[np.intp],
) -> Geometries:
    try:
        return parse_geometries(geometry_texts.take(row_indices).to_numpy(zero_copy_only=False))
    except (shapely.GEOSException, msgspec.DecodeError, NotImplementedError) as error:
        if len(row_indices) == 1:
            raise ValueError(
                f"row {row_offset + row_indices[0] + 1:,} has no valid geometry ({str(error).strip()})"
            ) from error
        # Bisect `row_indices` to find the first row with an invalid geometry.
        return np.concatenate(
            [
                _parse_rows(geometry_texts, parse_geometries, row_offset, half_indices)
                for half_indices in np.array_split(row_indices, 2)
            ]
        )
