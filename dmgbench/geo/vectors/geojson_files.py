"""GeoJSON reader that preserves property values. GDAL would coerce them and skip invalid features."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from dmgbench.core.files import build_read_error
from dmgbench.geo.vectors.attributes import build_json_column
from dmgbench.geo.vectors.features import Features


class JsonFeature(msgspec.Struct):
    geometry: msgspec.Raw
    properties: dict[str, Any] | None = None
    id: Any = None


class _FeatureCollection(msgspec.Struct, rename="camel"):
    features: list[JsonFeature]
    crs: Any = None
    # Esri JSON and JSON-FG also have `features`. These fields make decoding fail for those formats.
    spatial_reference: None = None
    geometry_type: None = None
    coord_ref_sys: None = None


def read_geojson(path: Path) -> Features | None:
    """Read a GeoJSON feature collection.

    Args:
        path: File to read.

    Returns:
        The features, or None if the file is not strict JSON or is in another JSON format.

    Raises:
        DmgbenchError: If the file cannot be opened.
    """
    try:
        content = path.read_bytes()
        collection = msgspec.json.decode(content.decode(json.detect_encoding(content)), type=_FeatureCollection)
        with warnings.catch_warnings(action="ignore"):  # GDAL warns about duplicate IDs and unclosed rings
            metadata, fids, wkb, _ = pyogrio.raw.read(
                _encode_without_properties(collection), columns=[], force_2d=True, return_fids=True
            )
    except OSError as error:
        raise build_read_error(error) from error
    except (UnicodeDecodeError, msgspec.DecodeError, DataSourceError, DataLayerError):
        return None
    features = collection.features
    ids_are_fids = all(feature.id in (None, fid) for feature, fid in zip(features, fids.tolist(), strict=True))
    attributes = build_properties_table(features, include_ids=not ids_are_fids)
    return Features(path, metadata["crs"], shapely.from_wkb(wkb, on_invalid="fix"), fids, attributes)


def _encode_without_properties(collection: _FeatureCollection) -> bytes:
    features = [
        {"type": "Feature", "id": _get_feature_id(feature), "geometry": feature.geometry}
        for feature in collection.features
    ]
    return msgspec.json.encode({"type": "FeatureCollection", "crs": collection.crs, "features": features})


def _get_feature_id(feature: JsonFeature) -> int | None:
    candidate_ids = (feature.id, (feature.properties or {}).get("id"))
    return next(
        (candidate_id for candidate_id in candidate_ids if type(candidate_id) is int and 0 <= candidate_id < 2**63),
        None,
    )


def build_properties_table(features: Sequence[JsonFeature], include_ids: bool = True) -> pa.Table:
    """Build an attribute table from GeoJSON properties.

    Args:
        features: Decoded features.
        include_ids: Whether to append an `id` column if any feature has an ID.

    Returns:
        One row per feature, with columns in order of first occurrence.
    """
    property_rows = [feature.properties or {} for feature in features]
    property_names = list(dict.fromkeys(name for row in property_rows for name in row))
    columns = [build_json_column([row.get(name) for row in property_rows]) for name in property_names]
    if include_ids and any(feature.id is not None for feature in features):
        return pa.table([*columns, build_json_column([feature.id for feature in features])], [*property_names, "id"])
    return pa.table(columns, property_names)
