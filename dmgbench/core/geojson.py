"""Streaming GeoJSON writer. It does not use GDAL, which would parse the whole file again to append each batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import shapely
from numpy.typing import NDArray

from dmgbench.core.files import write_atomically


def encode_features(
    geometries: NDArray[np.object_], property_rows: Iterable[dict[str, Any]], include_ids: bool = False
) -> bytes:
    """Encode a batch of features, one per line.

    Args:
        geometries: The geometry of each feature, or None.
        property_rows: The properties of each feature.
        include_ids: Whether to give the features consecutive IDs, starting at 1.

    Returns:
        A batch for `open_geojson_writer`.
    """
    encoded_geometries = shapely.to_geojson(shapely.orient_polygons(geometries))
    return b",\n".join(
        msgspec.json.encode(
            {
                "type": "Feature",
                **({"id": feature_id} if include_ids else {}),
                "properties": properties,
                "geometry": geometry and msgspec.Raw(geometry),
            }
        )
        for feature_id, (geometry, properties) in enumerate(zip(encoded_geometries, property_rows, strict=True), 1)
    )


@contextmanager
def open_geojson_writer(
    path: Path, metadata: Mapping[str, str] | None = None, *, units: str | None = None
) -> Iterator[Callable[[bytes], None]]:
    """Open a GeoJSON file for atomic writing.

    Args:
        path: The destination file.
        metadata: The `metadata` member of the feature collection.
        units: The coordinate units, if they are not degrees.

    Yields:
        A function that appends a batch from `encode_features`.

    Raises:
        DmgbenchError: If the file cannot be written.
    """
    separator = b"\n"

    def add_features(encoded_features: bytes) -> None:
        nonlocal separator
        if encoded_features:
            file.writelines([separator, encoded_features])
            separator = b",\n"

    optional_members = {name: value for name, value in (("units", units), ("metadata", metadata)) if value}
    collection_members: dict[str, Any] = {"type": "FeatureCollection", **optional_members, "features": []}
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(msgspec.json.encode(collection_members).removesuffix(b"]}"))
        yield add_features
        file.write(b"\n]}\n")
