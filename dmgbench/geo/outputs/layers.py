"""Writes the buildings and districts layers as GeoPackage, GeoJSON and CSV, and reads them from the GeoPackage."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import build_write_error, write_atomically
from dmgbench.core.geojson import encode_features, open_geojson_writer
from dmgbench.core.threads import map_with_prefetch
from dmgbench.geo.grid import Geometries
from dmgbench.geo.mapping.buildings import BUILDING_BATCH_SIZE
from dmgbench.geo.outputs.district_table import COMPUTED_COLUMNS, build_district_table, write_csv
from dmgbench.geo.outputs.styles import build_buildings_style, build_districts_style, build_style_table
from dmgbench.geo.vectors.districts import NO_DISTRICT
from dmgbench.geo.vectors.geometries import convert_to_lon_lat
from dmgbench.geo.vectors.layer import GEOMETRY_COLUMN, Layer
from dmgbench.results.scene import (
    BUILDINGS_GEOJSON,
    BUILDINGS_GPKG,
    DISTRICTS_CSV,
    DISTRICTS_GEOJSON,
    DamageCounts,
    DistrictRow,
)

DEGREE_DECIMALS = 7  # about 1 cm

type BuildingCounter = Counter[tuple[str, str | None]]  # keyed by damage class and not-assessed reason
type CopyFeatures = Callable[[Geometries, list[dict[str, Any]]], None]  # geometries in degrees, and their properties


@dataclass(frozen=True)
class EncodedLayer:
    """A batch of a layer in the formats of the output files, so that writing it requires no work per feature."""

    table: pa.Table  # attributes and WKB geometries
    geojson: bytes
    crs: str
    geometry_type: str


def encode_layer(layer: Layer, copy_to: CopyFeatures | None = None) -> EncodedLayer:
    """Encode a batch of a layer for the GeoPackage and for GeoJSON.

    Args:
        layer: Attributes and geometries of one batch of features.
        copy_to: Callback that receives the GeoJSON features, which is much faster than reading the file back.

    Returns:
        The encoded batch.
    """
    geometries, rows = _to_rounded_lon_lat(layer), layer.table.to_pylist()
    if copy_to:
        copy_to(shapely.orient_polygons(geometries), rows)
    return EncodedLayer(_to_wkb_table(layer), encode_features(geometries, rows), layer.crs, layer.geometry_type)


def encode_layer_batches(layer: Layer, copy_to: CopyFeatures | None = None) -> Iterator[EncodedLayer]:
    """Encode a whole layer in batches of `BUILDING_BATCH_SIZE`, one batch ahead of the consumer.

    Args:
        layer: All features to encode. An empty layer yields one empty batch.
        copy_to: See `encode_layer`. It receives the batches in order.

    Returns:
        An iterator over the encoded batches.
    """
    return map_with_prefetch(partial(encode_layer, copy_to=copy_to), _iter_layer_batches(layer), 1)


def write_layers(
    output_directory: Path,
    building_batches: Iterable[EncodedLayer],
    district_layer: Layer | None,
    district_rows: Sequence[DistrictRow],
    metadata: dict[str, str],
    base_geopackage: Path | None = None,
) -> tuple[DamageCounts, list[DistrictRow]]:
    """Write the building and district output files.

    Args:
        output_directory: Directory that contains the run's output files.
        building_batches: Batches of the buildings layer. There must be at least one.
        district_layer: District geometries and user attributes, or None.
        district_rows: District rows, whose counts are computed here.
        metadata: Run metadata to embed in every file.
        base_geopackage: An earlier version of the GeoPackage, whose other layers and styles are retained.

    Returns:
        The total counts, and `district_rows` with their counts filled in.

    Raises:
        DmgbenchError: If a file cannot be written.
    """
    counts_by_district: defaultdict[int | None, BuildingCounter] = defaultdict(Counter)
    styles_by_layer, counted_rows = {"buildings": build_buildings_style()}, []

    def count_buildings(batch: EncodedLayer) -> EncodedLayer:
        group_columns = ["damage", "reason", *["district_id"] * bool(district_layer)]
        for group in batch.table.group_by(group_columns, use_threads=False).aggregate([([], "count_all")]).to_pylist():
            counts_by_district[group.get("district_id")][group["damage"], group["reason"]] += group["count_all"]
        return batch

    with (
        write_atomically(output_directory / BUILDINGS_GPKG) as geopackage_path,
        open_geojson_writer(output_directory / BUILDINGS_GEOJSON, metadata) as add_features,
    ):
        if base_geopackage:
            shutil.copyfile(base_geopackage, geopackage_path)
        _write_layer(geopackage_path, "buildings", add_features, map(count_buildings, building_batches), metadata)
        if district_layer:
            counted_rows = _fill_district_counts(district_rows, counts_by_district)
            district_table = build_district_table(district_layer, counted_rows)
            with open_geojson_writer(output_directory / DISTRICTS_GEOJSON, metadata) as add_districts:
                batches = encode_layer_batches(
                    replace(district_layer, table=district_table[: len(district_layer.table)])
                )
                _write_layer(geopackage_path, "districts", add_districts, batches, metadata)
            write_csv(output_directory / DISTRICTS_CSV, _append_metadata_columns(district_table, metadata))
            styles_by_layer["districts"] = build_districts_style()
        if not base_geopackage:
            _write_geopackage_layer(geopackage_path, "layer_styles", iter([build_style_table(styles_by_layer)]))
    return DamageCounts.from_building_counts(sum(counts_by_district.values(), Counter())), counted_rows


def _fill_district_counts(
    district_rows: Sequence[DistrictRow], counts_by_district: defaultdict[int | None, BuildingCounter]
) -> list[DistrictRow]:
    """Return `district_rows` with their counts, omitting an empty row for buildings outside all districts."""
    rows_by_id = {row.district_id: row for row in district_rows}
    unassigned_row = rows_by_id.pop(
        None,
        DistrictRow(
            district_id=None, name=NO_DISTRICT, imaged_share=None, counts=DamageCounts.from_building_counts({})
        ),
    )
    if counts_by_district[None] or (
        unassigned_row.without_footprint and unassigned_row.without_footprint.building_count
    ):
        rows_by_id[None] = unassigned_row
    return [
        msgspec.structs.replace(row, counts=DamageCounts.from_building_counts(counts_by_district[district_id]))
        for district_id, row in rows_by_id.items()
    ]


def _append_metadata_columns(table: pa.Table, metadata: dict[str, str]) -> pa.Table:
    """Append `metadata` as constant columns, because CSV has no file-level metadata."""
    for name, value in metadata.items():
        if name not in table.column_names:
            table = table.append_column(name, pa.repeat(value, len(table)))
    return table


def _write_layer(
    geopackage_path: Path,
    layer_name: str,
    add_features: Callable[[bytes], None],
    batches: Iterator[EncodedLayer],
    metadata: dict[str, str],
) -> None:
    """Write a layer to the GeoPackage and to GeoJSON."""

    def iter_tables() -> Iterator[pa.Table]:
        for batch in chain([first_batch], batches):
            add_features(batch.geojson)
            yield batch.table

    first_batch = next(batches)
    _write_geopackage_layer(
        geopackage_path,
        layer_name,
        iter_tables(),
        geometry_name=GEOMETRY_COLUMN,
        geometry_type=first_batch.geometry_type,
        crs=first_batch.crs,
        layer_metadata=metadata,
    )


def _iter_layer_batches(layer: Layer) -> Iterator[Layer]:
    for start_index in range(0, max(len(layer.table), 1), BUILDING_BATCH_SIZE):
        batch_slice = slice(start_index, start_index + BUILDING_BATCH_SIZE)
        yield replace(layer, table=layer.table[batch_slice], geometries=layer.geometries[batch_slice])


def _to_rounded_lon_lat(layer: Layer) -> Geometries:
    return shapely.transform(convert_to_lon_lat(layer.geometries, layer.crs), lambda xy: xy.round(DEGREE_DECIMALS))


def _to_wkb_table(layer: Layer) -> pa.Table:
    geometries = layer.geometries.copy()
    if layer.geometry_type == "MultiPolygon":
        is_polygon = shapely.get_type_id(geometries) == shapely.GeometryType.POLYGON
        geometries[is_polygon] = shapely.multipolygons(geometries[is_polygon, None])
    return layer.table.append_column(GEOMETRY_COLUMN, pa.array(shapely.to_wkb(geometries), pa.binary()))


def _write_geopackage_layer(
    geopackage_path: Path, layer_name: str, tables: Iterator[pa.Table], **write_options: Any
) -> None:
    """Write `tables` as one stream, so that GDAL bulk-loads the spatial index, three times faster than appending."""
    first_table, errors = next(tables), []

    def iter_record_batches() -> Iterator[pa.RecordBatch]:
        try:
            for table in chain([first_table], tables):
                yield from table.to_batches()
        except (Exception, KeyboardInterrupt) as error:  # GDAL would replace the exception with its own
            errors.append(error)

    stream = pa.RecordBatchReader.from_batches(first_table.schema, iter_record_batches())
    try:  # older QGIS warns about versions after 1.2
        pyogrio.write_arrow(
            stream,
            geopackage_path,
            layer=layer_name,
            driver="GPKG",
            dataset_options={"VERSION": "1.2"},
            **write_options,
        )
    except (DataSourceError, DataLayerError) as error:
        raise build_write_error(geopackage_path.with_name(BUILDINGS_GPKG), OSError(str(error))) from error
    if errors:
        raise errors[0]


def read_layers(geopackage_path: Path) -> tuple[Layer, Layer | None]:
    """Read the layers of a GeoPackage that `write_layers` wrote.

    Args:
        geopackage_path: Path of buildings.gpkg.

    Returns:
        The buildings layer, and the districts layer without its computed columns, or None if there is none.

    Raises:
        DmgbenchError: If a layer cannot be read.
    """
    try:
        building_layer = _read_layer(geopackage_path, "buildings")
        if "districts" not in pyogrio.list_layers(geopackage_path)[:, 0]:
            return building_layer, None
        district_layer = _read_layer(geopackage_path, "districts")
    except (DataSourceError, DataLayerError) as error:
        raise DmgbenchError(
            f"Cannot read the layers of {geopackage_path}. Run `dmgbench infer` with --overwrite."
        ) from error
    user_column_names = [name for name in district_layer.table.column_names if name not in COMPUTED_COLUMNS]
    return building_layer, replace(district_layer, table=district_layer.table.select(user_column_names))


def _read_layer(geopackage_path: Path, layer_name: str) -> Layer:
    layer_info, table = pyogrio.read_arrow(geopackage_path, layer_name)
    geometries = shapely.from_wkb(table[GEOMETRY_COLUMN].to_numpy())
    return Layer(table.drop_columns(GEOMETRY_COLUMN), geometries, layer_info["crs"], layer_info["geometry_type"])
