"""GeoParquet reader, for files such as Overture's. The GDAL build in pyogrio has no Parquet driver."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import shapely
from numpy.typing import NDArray
from pyproj import CRS
from pyproj.exceptions import CRSError

from dmgbench.core.errors import DmgbenchError
from dmgbench.geo.grid import LON_LAT
from dmgbench.geo.vectors.attributes import convert_to_storable_types
from dmgbench.geo.vectors.features import Features
from dmgbench.geo.vectors.spatial_filter import BATCH_BYTES, BATCH_ROWS, Region, SpatialFilter

BBOX_FIELDS = ("xmin", "ymin", "xmax", "ymax")
GEOMETRY_COLUMNS = ("geometry", "geom")  # for a file with neither `geo` metadata nor a geometry type


@dataclass(frozen=True)
class _GeometryMetadata:
    column: str
    crs: str
    bbox_column: str | None


def read_geoparquet(path: Path, part_paths: Sequence[Path], region: Region | None) -> Features:
    """Read the features of a GeoParquet dataset that intersect a region.

    Args:
        path: File, or directory of parts.
        part_paths: The files of the dataset, in row order.
        region: Spatial filter; None selects all features.

    Returns:
        The selected features.

    Raises:
        DmgbenchError: If a file is unreadable or has no WKB geometry column or CRS, or the parts differ in CRS.
    """
    spatial_filter, tables = None, []
    for part_path in part_paths:
        with (
            _convert_read_errors(part_path),
            pq.ParquetFile(part_path, pre_buffer=False, buffer_size=BATCH_BYTES) as parquet_file,
        ):
            metadata = _read_geometry_metadata(part_path, parquet_file)
            spatial_filter = spatial_filter or SpatialFilter(region, metadata.crs)
            if metadata.crs != spatial_filter.crs:
                raise DmgbenchError(f"{part_path} and {part_paths[0]} differ in CRS. Convert all parts to one CRS.")
            tables.append(_read_selected_attributes(parquet_file, metadata, spatial_filter))
    assert spatial_filter is not None
    with _convert_read_errors(path):
        attributes = pa.concat_tables(tables, promote_options="permissive")
        return spatial_filter.build_features(path, convert_to_storable_types(attributes))


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, shapely.GEOSException, CRSError, ValueError, LookupError) as error:
        raise DmgbenchError(
            f"Cannot read {path} as GeoParquet: {str(error).rstrip('.')}. Download or export it again."
        ) from error


def _read_selected_attributes(
    parquet_file: pq.ParquetFile, metadata: _GeometryMetadata, spatial_filter: SpatialFilter
) -> pa.Table:
    selected_batches = []
    for row_group_index in range(parquet_file.num_row_groups):
        row_group = parquet_file.metadata.row_group(row_group_index)
        if not spatial_filter.may_intersect(*_get_row_group_bounds(row_group, metadata)):
            spatial_filter.row_count += row_group.num_rows
            continue
        for batch in parquet_file.iter_batches(BATCH_ROWS, [row_group_index], use_threads=False):
            selected_batches.append(
                batch.take(_select_rows(spatial_filter, batch, metadata.column, metadata.bbox_column))
            )
    return pa.Table.from_batches(selected_batches, parquet_file.schema_arrow).drop_columns(metadata.column)


def _read_geometry_metadata(path: Path, parquet_file: pq.ParquetFile) -> _GeometryMetadata:
    """Combine the `geo` metadata of GeoParquet 1 with the native geometry types of GeoParquet 2."""
    schema, file_metadata = parquet_file.schema_arrow, parquet_file.metadata.metadata or {}
    geo_metadata = json.loads(file_metadata.get(b"geo", "{}"))
    native_crs_by_column = {
        column.path: logical_type.get("crs") or LON_LAT
        for column in map(parquet_file.schema.column, range(len(parquet_file.schema)))
        if (logical_type := json.loads(column.logical_type.to_json()))["Type"] in ("Geometry", "Geography")
    }
    candidate_columns = [*native_crs_by_column, *(name for name in schema.names if name.lower() in GEOMETRY_COLUMNS)]
    geometry_column = geo_metadata.get("primary_column") or next(iter(candidate_columns), "")
    column_metadata = geo_metadata.get("columns", {}).get(geometry_column, {})
    if (
        geometry_column not in schema.names
        or column_metadata.get("encoding", "WKB") != "WKB"
        or "string" in str(schema.field(geometry_column).type)
    ):
        raise DmgbenchError(f"{path} has no column of WKB geometry. Export it as GeoParquet with the WKB encoding.")
    crs = column_metadata.get("crs", native_crs_by_column.get(geometry_column, LON_LAT))
    if crs in (None, "srid:0"):
        raise DmgbenchError(f"{path} has no CRS. Assign one, and export it again.")
    if isinstance(crs, str) and crs.startswith("projjson:"):  # followed by a key of the file metadata
        crs = file_metadata[crs.removeprefix("projjson:").encode()].decode()
    parsed_crs = CRS.from_user_input(crs.replace("srid:", "EPSG:") if isinstance(crs, str) else crs)
    bbox_column = column_metadata.get("covering", {}).get("bbox", {}).get("xmin", ["bbox"])[0]
    has_bbox = "covering" in column_metadata or parsed_crs.is_geographic  # Overture may not declare its bbox column
    has_bbox &= bbox_column in schema.names and all(
        f"{bbox_field}:" in str(schema.field(bbox_column).type) for bbox_field in BBOX_FIELDS
    )
    return _GeometryMetadata(
        geometry_column,
        LON_LAT if parsed_crs.equals(LON_LAT, ignore_axis_order=True) else parsed_crs.to_wkt(),
        bbox_column if has_bbox else None,
    )


def _get_row_group_bounds(row_group: pq.RowGroupMetaData, metadata: _GeometryMetadata) -> NDArray[np.float64]:
    """Return the bounds from the statistics of the bounding box column or the geometry; NaN where they are missing."""
    columns_by_path = {column.path_in_schema: column for column in map(row_group.column, range(row_group.num_columns))}

    def get_bound(bbox_field: str) -> float | None:
        if metadata.bbox_column is None:
            return getattr(columns_by_path[metadata.column].geo_statistics, bbox_field, None)
        statistics = getattr(columns_by_path.get(f"{metadata.bbox_column}.{bbox_field}"), "statistics", None)
        has_bounds = statistics is not None and statistics.has_min_max and not statistics.null_count
        return getattr(statistics, bbox_field[1:]) if has_bounds else None

    return np.array([get_bound(bbox_field) for bbox_field in BBOX_FIELDS], float)


def _select_rows(
    spatial_filter: SpatialFilter, batch: pa.RecordBatch, geometry_column: str, bbox_column: str | None
) -> NDArray[np.intp]:
    candidate_mask = np.ones(len(batch), bool)
    if bbox_column:
        bounds = (
            pc.struct_field(batch[bbox_column], bbox_field).to_numpy(zero_copy_only=False) for bbox_field in BBOX_FIELDS
        )
        candidate_mask = spatial_filter.may_intersect(*bounds)
    return spatial_filter.filter_batch(
        candidate_mask,
        lambda row_indices: shapely.from_wkb(batch[geometry_column].take(row_indices).to_numpy(zero_copy_only=False)),
    )
