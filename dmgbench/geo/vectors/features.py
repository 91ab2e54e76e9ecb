"""Format-independent representation of the features in a vector file."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray

from dmgbench.core.identity import serialize_identity
from dmgbench.geo.grid import Geometries
from dmgbench.geo.vectors.geometries import transform_geometries


@dataclass(frozen=True)
class Features:
    """Geometries and attributes read from a vector file.

    Attributes:
        path: Source file.
        crs: CRS of `geometries`.
        geometries: Unrepaired 2D geometries; None where a feature has none.
        fids: Feature IDs from the file, or else 1-based row numbers.
        attributes: Attribute table, in types that both GeoPackage and GeoJSON support.
        excluded_count: Number of features in a regional file that do not intersect the scene.
    """

    path: Path
    crs: str
    geometries: Geometries
    fids: NDArray[np.int64]
    attributes: pa.Table
    excluded_count: int = 0

    def __len__(self) -> int:
        return len(self.geometries)

    def transform_to(self, crs: str) -> Geometries:
        """Reproject and repair the geometries.

        Args:
            crs: Target CRS.

        Returns:
            A valid geometry or None for each feature.
        """
        return transform_geometries(self.geometries, self.crs, crs)

    def compute_digest(self) -> str:
        """Return the SHA-256 of the features. A file hash would be unstable: a GIS modifies a GeoPackage on opening."""
        digest = hashlib.sha256(serialize_identity((self.crs, self.attributes.column_names)).encode())
        for column in (pa.array(shapely.to_wkb(self.geometries)), *self.attributes.columns):
            digest.update(msgspec.msgpack.encode(column.to_pylist()))
        return digest.hexdigest()


@dataclass(frozen=True)
class ProjectedFeatures:
    features: Features
    geometries: Geometries  # the result of `features.transform_to` for a grid's CRS
