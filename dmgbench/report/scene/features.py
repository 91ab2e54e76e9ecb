"""Streaming reader for the GeoJSON files of a scene run, which have one feature per line."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import shapely

from dmgbench.core.errors import DmgbenchError
from dmgbench.geo.grid import Geometries

FEATURE_BATCH_SIZE = 4000

type Properties = dict[str, Any]


class _Feature(msgspec.Struct):
    properties: Properties
    geometry: msgspec.Raw


def iter_feature_batches(geojson_path: Path) -> Iterator[tuple[Geometries, list[Properties]]]:
    """Read a GeoJSON output file in batches of up to `FEATURE_BATCH_SIZE` features.

    Args:
        geojson_path: GeoJSON file written by a scene run.

    Yields:
        The geometries and properties of each batch. There is at least one batch, which may be empty. A null
        geometry is None.

    Raises:
        DmgbenchError: If the file is missing or cannot be parsed.
    """
    decoder = msgspec.json.Decoder(_Feature)
    try:
        with geojson_path.open("rb") as file:
            lines = (line.rstrip(b",\r\n") for line in islice(file, 1, None) if line.strip() not in (b"", b"]}"))
            while True:
                batch = [decoder.decode(line) for line in islice(lines, FEATURE_BATCH_SIZE)]
                geometry_json = np.array([bytes(feature.geometry) for feature in batch], object)
                geometries = shapely.from_geojson(np.where(geometry_json == b"null", None, geometry_json))  # type: ignore[call-overload]
                yield geometries, [feature.properties for feature in batch]
                if len(batch) < FEATURE_BATCH_SIZE:
                    return
    except (OSError, msgspec.DecodeError, shapely.GEOSException) as error:
        raise build_modified_file_error(geojson_path, error) from error


def build_modified_file_error(geojson_path: Path, error: Exception) -> DmgbenchError:
    """Build the error for an output file that is missing or was modified.

    Args:
        geojson_path: The unreadable file.
        error: Underlying exception.

    Returns:
        An error that names the file, the cause and the fix.
    """
    return DmgbenchError(
        f"{geojson_path} is missing, or was modified after dmgbench wrote it ({error}). "
        "Run `dmgbench infer` with --overwrite."
    )
