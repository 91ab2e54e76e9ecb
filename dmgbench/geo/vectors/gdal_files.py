"""Reader for the vector formats that GDAL supports, including ZIP archives."""

import io
import struct
import warnings
import zipfile
from pathlib import Path
from typing import cast

import pyarrow as pa
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from pyogrio.util import vsi_path

from dmgbench.core.errors import DmgbenchError
from dmgbench.geo.grid import Geometries
from dmgbench.geo.vectors.attributes import convert_to_storable_types
from dmgbench.geo.vectors.features import Features

ZIPPED_SUFFIXES = (".shp", ".gpkg", ".geojson")
SHAPEFILE_SUFFIXES = (".shp", ".shx", ".dbf")
# Without these, GDAL rewrites GeoJSON text that looks like a date, and reads a Shapefile's long integers as floats.
OPEN_OPTIONS = {"DATE_AS_STRING": "YES", "ADJUST_TYPE": "YES"}
DEFAULT_ID_COLUMNS = ("fid", "ogc_fid")

type SourceFile = Path | zipfile.Path


def check_vector_path(path: Path) -> None:
    """Check that pyogrio does not parse a path as a URL, which would make it access a different file.

    Args:
        path: Vector file to read or write.

    Raises:
        DmgbenchError: If pyogrio would alter `path`.
    """
    if not vsi_path(str(path)).endswith(str(path)):
        raise DmgbenchError(f"GDAL cannot open {path}, because of the ! ; or ? in its path. Use another name.")


def read_gdal_file(path: Path, layer: str | None, layer_option: str | None) -> Features:
    """Read one vector layer with GDAL.

    Args:
        path: Vector file, ZIP archive or directory.
        layer: Layer name; by default, the only polygon layer.
        layer_option: Command-line option that selects the layer, for the error message.

    Returns:
        All features of the layer.

    Raises:
        DmgbenchError: If the file is unreadable, truncated or wrongly encoded, or the layer is missing or ambiguous.
    """
    check_vector_path(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # GDAL warns about duplicate IDs and unclosed rings
            source_name, file, layer = _find_layer(path, layer, layer_option)
            metadata, table = pyogrio.read_arrow(
                source_name, layer, _detect_encoding(file), return_fids=True, datetime_as_string=True, **OPEN_OPTIONS
            )
            geometries = _decode_geometries(table.columns[-1], source_name, layer)
        _check_feature_count(file, len(table))
        # A custom primary key, such as ward_no, is retained as an attribute.
        has_custom_id = table.column_names[0].lower() not in DEFAULT_ID_COLUMNS
        attributes = convert_to_storable_types(table.select(range(0 if has_custom_id else 1, table.num_columns - 1)))
        attributes.validate(full=True)
    except (UnicodeDecodeError, pa.ArrowInvalid) as error:
        raise DmgbenchError(
            f"The text in {path} is not in the encoding that it declares, or else in UTF-8. Save it as UTF-8, "
            "or write a Shapefile's code page, such as 1252, in its .cpg file."
        ) from error
    except (DataSourceError, DataLayerError, zipfile.BadZipFile, OSError) as error:
        raise DmgbenchError(
            f"Cannot read {path} as a vector file: {str(error).partition(';')[0].rstrip('.')}. "
            "Specify a complete GeoPackage, GeoJSON, Shapefile, GeoParquet or other file that GDAL reads."
        ) from error
    return Features(path, metadata["crs"], geometries, table.column(0).to_numpy(), attributes)


def read_layer_fields(path: Path) -> dict[str, list[str]]:
    """List the fields of each layer in a file with several layers.

    Args:
        path: Vector file, ZIP archive or directory.

    Returns:
        The field names by layer name. Empty if the format has a single layer, or if the file is unreadable.
    """
    if not path.is_dir() and path.suffix.lower() not in (".gpkg", ".zip"):
        return {}
    try:
        return {
            name: pyogrio.read_info(source_name, name)["fields"].tolist()
            for source_name in _list_sources(path)
            for name, geometry_type in pyogrio.list_layers(source_name)
            if geometry_type
        }
    except (DataSourceError, DataLayerError, zipfile.BadZipFile, OSError, UnicodeDecodeError):
        return {}  # `read_gdal_file` reports the error


def _decode_geometries(wkb: pa.ChunkedArray, source_name: str, layer: str) -> Geometries:
    try:
        return shapely.from_wkb(wkb.to_numpy())
    except (NotImplementedError, shapely.GEOSException):  # this slower reader linearizes curves
        return shapely.from_wkb(pyogrio.raw.read(source_name, layer, columns=[], force_2d=True)[2], on_invalid="fix")


def _find_layer(path: Path, requested_layer: str | None, layer_option: str | None) -> tuple[str, SourceFile, str]:
    """Return the GDAL source name, the file and the name of the selected layer."""
    files_by_source = _list_sources(path)
    for file in files_by_source.values():
        _check_not_truncated(file)
    spatial_layers = [
        ((source_name, file, name), geometry_type)
        for source_name, file in files_by_source.items()
        for name, geometry_type in pyogrio.list_layers(source_name)
        if geometry_type
    ]
    if not spatial_layers:
        raise DmgbenchError(f"{path} has no layer with geometry. Specify a file of polygons.")
    layer_names = ", ".join(name for (*_, name), _ in spatial_layers)
    if requested_layer is None:
        candidate_layers = [
            layer for layer, geometry_type in spatial_layers if "Polygon" in geometry_type or geometry_type == "Unknown"
        ] or [layer for layer, _ in spatial_layers]
    elif not (
        candidate_layers := [layer for layer, _ in spatial_layers if layer[-1].casefold() == requested_layer.casefold()]
    ):
        raise DmgbenchError(f"{path} has no layer called {requested_layer}. Choose from: {layer_names}.")
    if len(candidate_layers) > 1:
        error_hint = (
            f"Select one with {layer_option}"
            if layer_option and not requested_layer
            else "Save the required layer as a separate file"
        )
        raise DmgbenchError(f"{path} has {len(spatial_layers)} layers ({layer_names}). {error_hint}.")
    return candidate_layers[0]


def _list_sources(path: Path) -> dict[str, SourceFile]:
    """Return candidate files by GDAL source name. GDAL itself does not search subdirectories of an archive."""
    if path.is_dir():
        return {str(file): file for file in sorted(path.glob("[!.]*.[sS][hH][pP]"))} or {str(path): path}
    if path.suffix.lower() != ".zip":
        return {str(path): path}
    with zipfile.ZipFile(path) as archive:
        members = [zipfile.Path(path, name) for name in archive.namelist() if name.lower().endswith(ZIPPED_SUFFIXES)]
    archive_sources: dict[str, SourceFile] = {
        f"/vsizip/{path}/{member.at}": member for member in members if not member.name.startswith(".")
    }
    return archive_sources or {str(path): path}


def _list_shapefile_parts(file: SourceFile) -> dict[str, SourceFile]:
    """Return the component files of a Shapefile by suffix; empty for other formats."""
    if file.suffix.lower() not in SHAPEFILE_SUFFIXES:
        return {}
    directory = cast(SourceFile, file.parent)
    return {part.suffix.lower(): part for part in directory.iterdir() if part.stem == file.stem}


def _check_not_truncated(file: SourceFile) -> None:
    """Raise if a Shapefile component is truncated, because GDAL would silently drop features or geometries."""
    for suffix, part in _list_shapefile_parts(file).items():
        if suffix not in SHAPEFILE_SUFFIXES:
            continue
        with part.open("rb") as stream:
            header, file_size_bytes = stream.read(28).ljust(28, b"\xff"), stream.seek(0, io.SEEK_END)
        record_count, header_length, record_length = struct.unpack_from("<IHH", header, 4)
        if file_size_bytes < (
            header_length + record_count * record_length if suffix == ".dbf" else 2 * int.from_bytes(header[24:], "big")
        ):
            raise DmgbenchError(f"{part} is truncated. Copy or download the Shapefile again.")


def _check_feature_count(file: SourceFile, read_count: int) -> None:
    """Raise if GDAL skipped features: unparsable GeoJSON lines, or Shapefile geometries without a .dbf row."""
    expected_count = read_count
    if file.suffix.lower() in (".geojsonl", ".geojsons", ".ndjson", ".jsonl"):
        content = file.read_bytes()
        expected_count = sum(
            bool(record.strip()) for record in content.split(b"\x1e" if content[:1] == b"\x1e" else b"\n")
        )
    elif {".shx", ".dbf"} <= (parts_by_suffix := _list_shapefile_parts(file)).keys():
        with parts_by_suffix[".dbf"].open("rb") as dbf_stream:  # uses the header count, which includes deleted rows
            expected_count += (len(parts_by_suffix[".shx"].read_bytes()) - 100) // 8 - int.from_bytes(
                dbf_stream.read(8)[4:], "little"
            )
    if expected_count > read_count:
        raise DmgbenchError(
            f"Only {read_count:,} of the {expected_count:,} features in {file} can be read. Export it again."
        )


def _detect_encoding(file: SourceFile) -> str | None:
    """Detect a UTF-8 Shapefile without a .cpg file. Many programs write these with a Latin-1 header."""
    parts_by_suffix = _list_shapefile_parts(file)
    if ".cpg" in parts_by_suffix or ".dbf" not in parts_by_suffix:
        return None
    dbf_bytes = parts_by_suffix[".dbf"].read_bytes()
    record_bytes = dbf_bytes[int.from_bytes(dbf_bytes[8:10], "little") :]
    return (
        "UTF-8"
        if not record_bytes.isascii() and record_bytes.decode(errors="replace").encode() == record_bytes
        else None
    )
