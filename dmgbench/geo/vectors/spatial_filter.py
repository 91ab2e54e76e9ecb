"""Batch-wise spatial filtering of files that cover a much larger region than the scene."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray
from pyproj import CRS

from dmgbench.geo.grid import Geometries
from dmgbench.geo.vectors.features import Features
from dmgbench.geo.vectors.geometries import transform_geometries, wrap_longitudes

BATCH_BYTES, BATCH_ROWS = 1 << 20, 16_384

type Region = tuple[shapely.Geometry, str]  # a geometry and its CRS


class SpatialFilter:
    """Accumulator of the rows that intersect a region, or of all rows if it is None. Rows without geometry are kept."""

    def __init__(self, region: Region | None, crs: str) -> None:
        self.crs, self.is_geographic, self.row_count = crs, CRS(crs).is_geographic, 0
        self._region_geometry = (
            None if region is None else transform_geometries(np.array([region[0]]), region[1], crs)[0]
        )
        if region is not None and self._region_geometry is None:  # the scene is outside the domain of this CRS
            self._region_geometry = shapely.Polygon()
        shapely.prepare(self._region_geometry)
        self._geometries, self._fids = [np.empty(0, object)], [np.empty(0, np.int64)]

    def may_intersect(self, west: Any, south: Any, east: Any, north: Any) -> NDArray[np.bool_]:
        """Test bounding boxes against the bounds of the region.

        Args:
            west: Minimum x of each box.
            south: Minimum y.
            east: Maximum x.
            north: Maximum y.

        Returns:
            False where a box is certainly outside the region. A NaN bound excludes nothing.
        """
        if self._region_geometry is None:
            return np.ones(np.shape(west), bool)
        left, bottom, right, top = self._region_geometry.bounds
        is_regular_box = (
            (west >= -180) & (west <= east) & (east <= 180) & (east - west < 180) if self.is_geographic else True
        )
        return ~((north < bottom) | (south > top) | (is_regular_box & ((east < left) | (west > right))))

    def filter_batch(
        self, candidate_mask: NDArray[np.bool_], parse_geometries: Callable[[NDArray[np.intp]], Geometries]
    ) -> NDArray[np.intp]:
        """Filter the next batch of rows and store the selected geometries.

        Args:
            candidate_mask: For each row of the batch, whether it may intersect the region.
            parse_geometries: Function that returns the geometries at the specified row indices.

        Returns:
            The indices of the selected rows within the batch.
        """
        row_indices = np.flatnonzero(candidate_mask)
        geometries = parse_geometries(row_indices)
        if self._region_geometry is not None:
            bbox_overlap_mask = self.may_intersect(*shapely.bounds(geometries).T)
            row_indices, geometries = row_indices[bbox_overlap_mask], geometries[bbox_overlap_mask]
            intersection_mask = shapely.intersects(
                self._region_geometry, wrap_longitudes(geometries) if self.is_geographic else geometries
            )
            is_selected = intersection_mask | shapely.is_missing(geometries) | shapely.is_empty(geometries)
            row_indices, geometries = row_indices[is_selected], geometries[is_selected]
        self._geometries.append(geometries)
        self._fids.append(self.row_count + 1 + row_indices)
        self.row_count += len(candidate_mask)
        return row_indices

    def build_features(self, path: Path, attributes: pa.Table) -> Features:
        """Combine the selected rows of all batches.

        Args:
            path: Source file.
            attributes: Attributes of the selected rows.

        Returns:
            The features, with 1-based source row numbers as IDs.
        """
        geometries, fids = np.concatenate(self._geometries), np.concatenate(self._fids)
        return Features(path, self.crs, geometries, fids, attributes, self.row_count - len(fids))
