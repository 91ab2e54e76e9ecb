"""Conversion of user attributes to types that GeoPackage and GeoJSON store without loss."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

# A value with leading zeros, or with more digits than a float can represent, is an identifier and stays a string.
NUMBER_PATTERNS = {pa.int64(): r"^(0|-?[1-9]\d*)$", pa.float64(): r"^-?(0|[1-9]\d{0,14})(\.\d+([eE][-+]?\d+)?)?$"}


def convert_to_storable_types(table: pa.Table) -> pa.Table:
    """Convert columns to types that both GeoPackage and GeoJSON support.

    Args:
        table: Attribute table.

    Returns:
        The table with numeric columns widened as needed, and unsupported types converted to strings.
    """
    return pa.table([_convert_column(column) for column in table.columns], table.column_names)


def _convert_column(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    data_type = column.type
    if pa.types.is_dictionary(data_type):
        return _convert_column(column.cast(data_type.value_type))
    if data_type in (pa.string(), pa.bool_(), pa.int16(), pa.int32(), pa.int64(), pa.float64(), pa.date32()):
        return column
    if pa.types.is_floating(data_type):  # cast through a string, so that 0.8 does not become 0.800000011920929
        return column.cast(pa.string()).cast(pa.float64())
    if pa.types.is_integer(data_type):
        with suppress(pa.ArrowInvalid):  # an unsigned id may be too large
            return column.cast(pa.int64())
    if pa.types.is_temporal(data_type) and not pa.types.is_interval(data_type):
        return column.cast(pa.string())
    return _build_string_column(column.to_pylist())


def build_json_column(values: Sequence[Any]) -> pa.Array:
    """Build a column from one GeoJSON property.

    Args:
        values: The property's value in each feature; None where it is missing.

    Returns:
        A numeric or boolean array if that represents all values exactly, otherwise a string array.
    """
    value_types = set(map(type, values)) - {type(None)}
    if value_types and (value_types <= {int, float} or value_types == {bool}):
        with suppress(OverflowError, pa.ArrowInvalid):  # an integer that would lose digits
            return pa.array(values)
    return _build_string_column(values)


def infer_csv_column_type(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert a CSV column to a numeric type if all its values are numbers.

    Args:
        cells: String column.

    Returns:
        An int64 or float64 column, or `cells` unchanged.
    """
    for data_type, pattern in NUMBER_PATTERNS.items():
        if pc.all(pc.match_substring_regex(cells, pattern)).as_py():
            with suppress(pa.ArrowInvalid):
                return cells.cast(data_type)
    return cells


def _build_string_column(values: Sequence[Any]) -> pa.Array:
    def format_value(value: Any) -> str | None:
        builtin_value = value.hex() if isinstance(value, bytes) else msgspec.to_builtins(value, enc_hook=str)
        return (
            builtin_value
            if builtin_value is None or isinstance(builtin_value, str)
            else msgspec.json.encode(builtin_value).decode()
        )

    return pa.array(map(format_value, values), pa.string(), size=len(values))
