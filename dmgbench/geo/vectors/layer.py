"""A vector layer: an attribute table with one geometry per row."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import shapely

from dmgbench.geo.grid import Geometries

ID_COLUMN, GEOMETRY_COLUMN = "fid", "geom"  # reserved in a GeoPackage


@dataclass(frozen=True)
class Layer:
    table: pa.Table
    geometries: Geometries
    crs: str
    geometry_type: str  # geometry type of the whole layer, even if `table` is only one batch

    def with_columns(self, columns_by_name: Mapping[str, Any]) -> "Layer":
        """Add or replace columns.

        Args:
            columns_by_name: Values by column name. A new name is appended after the existing columns.

        Returns:
            An updated copy of the layer.
        """
        existing_columns = dict(zip(self.table.column_names, self.table.columns, strict=True))
        return replace(self, table=pa.table(existing_columns | dict(columns_by_name)))


def infer_geometry_type(geometries: Geometries) -> str:
    """Infer the geometry type of a layer.

    Args:
        geometries: Geometries of the layer. Missing ones are ignored.

    Returns:
        `Polygon`, `MultiPolygon` or, if any geometry is not polygonal, `Unknown`.
    """
    type_ids = set(shapely.get_type_id(geometries).tolist()) - {shapely.GeometryType.MISSING}
    polygon_type, multipolygon_type = shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON
    return (
        "Polygon"
        if type_ids <= {polygon_type}
        else "MultiPolygon"
        if type_ids <= {polygon_type, multipolygon_type}
        else "Unknown"
    )


def rename_conflicting_columns(attributes: pa.Table, reserved_names: Collection[str]) -> dict[str, pa.ChunkedArray]:
    """Add the prefix `input_` to user columns whose names are already in use, ignoring case.

    Args:
        attributes: The user's attribute table.
        reserved_names: Lowercase names of the output columns.

    Returns:
        All user columns, by unique name.
    """
    columns_by_name, used_names = {}, {ID_COLUMN, GEOMETRY_COLUMN, *reserved_names}
    for name, values in zip(attributes.column_names, attributes.columns, strict=True):
        while name.lower() in used_names:
            name = f"input_{name}"
        used_names.add(name.lower())
        columns_by_name[name] = values
    return columns_by_name
