"""The georeference of a raster, and the warp from its pixels to a grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import cv2
import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from pyproj import Geod
from pyproj.exceptions import ProjError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.io import DatasetReader
from rasterio.windows import Window as RasterWindow

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.identity import IdentityText, serialize_identity, serialize_record
from dmgbench.data.rasters import MaskedPixels
from dmgbench.data.urls import Location
from dmgbench.data.world_files import find_sidecar
from dmgbench.geo.grid import (
    LON_LAT,
    Geometries,
    compute_world_width,
    reproject_geometries,
    transform_points,
    wrap_longitude,
)

KERNEL_MARGIN_PX = 3  # extra source pixels around a window, for the cubic kernel
MAX_GCP_RESIDUAL_PX = 1
MAX_STRAIGHT_EDGE_PX = 1024
WGS84_ELLIPSOID = Geod(ellps="WGS84")
UNIT_SQUARE_RING = shapely.get_coordinates(shapely.box(0, 0, 1, 1).segmentize(1 / 16))
IDENTITY_TRANSFORM = Affine.identity()
UNIT_FIT_POINTS = np.array([(x, y) for x in (0, 0.5, 1) for y in (0, 0.5, 1)])

# Arguments: the window, the output shape, and whether to average (True) or subsample (False).
type WindowReader = Callable[[RasterWindow, tuple[int, int], bool], MaskedPixels]


@dataclass(frozen=True)
class Georeference:
    """The CRS, geotransform and size in pixels of a raster."""

    crs: str
    transform: Affine
    width: int
    height: int
    metres_per_pixel: float  # square root of the ground area of the center pixel
    lon: float  # longitude of the raster's center
    lat: float

    @property
    def identity(self) -> IdentityText:
        rows = (", ".join(map(serialize_identity, row)) for row in (self.transform[:3], self.transform[3:6]))
        transform = IdentityText("Affine(" + ",\n       ".join(rows) + ")")
        return serialize_record(
            "Placement",
            {
                "crs": self.crs,
                "transform": transform,
                "width": self.width,
                "height": self.height,
                "metres_per_pixel": self.metres_per_pixel,
                "lon": self.lon,
                "lat": self.lat,
            },
        )

    @classmethod
    def from_dataset(cls, dataset: DatasetReader, location: Location) -> "Georeference":
        """Read the georeference of a dataset from its geotransform, or from control points that fit an affine map.

        Args:
            dataset: Raster that is open for reading.
            location: Path or URL of the dataset, for error messages.

        Returns:
            The georeference.

        Raises:
            DmgbenchError: If the dataset has no usable georeference, or its coordinates are invalid in its CRS.
        """
        crs, transform = dataset.crs or _read_projection_file(location), dataset.transform
        if transform == IDENTITY_TRANSFORM:
            control_points, crs = dataset.gcps
            transform = _fit_control_points(control_points)
        if not crs or transform is None or transform.is_degenerate:
            raise DmgbenchError(f"{location} {_describe_georeference_error(dataset)}")
        wkt, center_pixels = crs.to_wkt(), np.array([[0, 0], [1, 0], [0, 1]]) + np.array(dataset.shape[::-1]) / 2
        try:
            longitudes, latitudes = transform_points(
                _apply_transform(transform, center_pixels), wkt, LON_LAT
            ).T.tolist()
            pixel_width_m, pixel_height_m = (
                WGS84_ELLIPSOID.inv(longitudes[0], latitudes[0], longitudes[neighbor_index], latitudes[neighbor_index])[
                    2
                ]
                for neighbor_index in (1, 2)
            )
        except ProjError:
            pixel_width_m = pixel_height_m = np.nan
        if not np.isfinite(pixel_width_m * pixel_height_m):
            raise DmgbenchError(f"The coordinates of {location} are out of range for its CRS. Assign the correct CRS.")
        return cls(
            wkt,
            transform,
            dataset.width,
            dataset.height,
            (pixel_width_m * pixel_height_m) ** 0.5,
            longitudes[0],
            latitudes[0],
        )

    def warp(
        self,
        read_window: WindowReader,
        crs: str,
        target_transform: Affine,
        height: int,
        width: int,
        smooth: bool = True,
    ) -> MaskedPixels | None:
        """Resample the raster to a target window.

        Args:
            read_window: Reads source pixels.
            crs: CRS of the target window.
            target_transform: Geotransform of the target window.
            height: Target height in pixels.
            width: Target width in pixels.
            smooth: Whether to interpolate. If false, nearest-neighbor resampling preserves the source values.

        Returns:
            The pixels and their validity mask (None if all are valid), or None if the raster is outside the window.
        """
        if crs == self.crs and (window := self._find_aligned_window(target_transform, height, width)):
            return read_window(window, (height, width), smooth)
        # Over a 1 km window, a CRS transformation is affine to within 0.1 px, and OpenCV warps several times
        # faster than GDAL: see benchmarks/scenes/reading.py.
        target_points = UNIT_FIT_POINTS * [width, height]
        source_points = self._to_pixel_coordinates(_apply_transform(target_transform, target_points), crs)
        source_size_px = np.array([self.width, self.height])
        is_aligned = np.abs(source_points - target_points - np.round(source_points[0])).max() <= 0.01
        warp_matrix = _fit_affine(target_points, source_points)
        decimation = np.maximum(np.hypot(warp_matrix[:, 0], warp_matrix[:, 1]) + 0.01, 1).astype(int)
        margin_px = 0 if is_aligned else KERNEL_MARGIN_PX
        start_px = np.clip(
            (np.round(source_points.min(0) / decimation) - margin_px) * decimation, 0, source_size_px
        ).astype(int)
        stop_px = np.clip(
            (np.round(source_points.max(0) / decimation) + margin_px) * decimation, 0, source_size_px
        ).astype(int)
        if (stop_px <= start_px).any():
            return None
        column_count, row_count = (-(-(stop_px - start_px) // decimation)).tolist()
        pixels, valid_mask = read_window(
            RasterWindow(*start_px, *(stop_px - start_px)), (row_count, column_count), smooth
        )

        # The half-pixel terms convert to OpenCV's pixel-center coordinates.
        warp_matrix[:, 2] += (warp_matrix[:, 0] + warp_matrix[:, 1]) / 2 - start_px
        warp_matrix *= ([column_count, row_count] / (stop_px - start_px))[:, None]
        warp_matrix[:, 2] -= 0.5
        interpolation = cv2.INTER_CUBIC if smooth and not is_aligned else cv2.INTER_NEAREST
        pixels = cv2.warpAffine(
            pixels,
            warp_matrix,
            (width, height),
            flags=interpolation | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        if valid_mask is None and (source_points >= 0).all() and (source_points <= source_size_px).all():
            return pixels, None
        coverage_mask = (
            np.ones((row_count, column_count), np.uint8) if valid_mask is None else valid_mask.view(np.uint8)
        )
        coverage_mask = cv2.warpAffine(
            coverage_mask, warp_matrix, (width, height), flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
        )
        return cv2.bitwise_and(pixels, pixels, mask=coverage_mask), coverage_mask.view(bool)

    def to_map_geometries(self, geometries: Geometries, crs: str) -> Geometries:
        """Convert geometries from the raster's pixel coordinates to map coordinates.

        Args:
            geometries: Geometries in pixel coordinates.
            crs: CRS of the result.

        Returns:
            The densified and reprojected geometries.
        """
        map_geometries = shapely.transform(
            shapely.segmentize(geometries, 1024), lambda pixel_points: _apply_transform(self.transform, pixel_points)
        )
        return reproject_geometries(map_geometries, self.crs, crs)

    def _find_aligned_window(self, target_transform: Affine, height: int, width: int) -> RasterWindow | None:
        """Return the equivalent source window if it is inside the raster and needs no resampling."""
        source_transform = self.transform
        if (source_transform.a, source_transform.b, source_transform.d, source_transform.e) != (
            target_transform.a,
            0,
            0,
            target_transform.e,
        ):
            return None
        x, y = (
            (target_transform.c - source_transform.c) / source_transform.a,
            (target_transform.f - source_transform.f) / source_transform.e,
        )
        column, row = round(x), round(y)
        is_inside = 0 <= column <= self.width - width and 0 <= row <= self.height - height
        return (
            RasterWindow(column, row, width, height) if is_inside and abs(x - column) + abs(y - row) <= 0.01 else None
        )

    def _to_pixel_coordinates(self, points: NDArray, crs: str) -> NDArray[np.float64]:
        x, y = transform_points(points, crs, self.crs).T
        if world_width := compute_world_width(self.crs):  # the file's longitudes may be 0..360, or continue past 180
            x = wrap_longitude(x, self.transform.c + self.transform.a * self.width / 2, world_width)
        return _apply_transform(~self.transform, np.column_stack([x, y]))


def compute_raster_boundaries(
    georeferences: Sequence[Georeference], crs: str, reference_lon: float | None = None
) -> Geometries:
    """Compute the boundary polygons of rasters.

    Args:
        georeferences: Georeference of each raster.
        crs: CRS of the result.
        reference_lon: For a CRS in degrees, the longitude to wrap around, which avoids a discontinuity at 180.

    Returns:
        One polygon per raster, which is empty if the raster is outside the domain of `crs`.
    """
    ring_arrays = []
    # A small file's edges are straight in any CRS.
    unit_ring = (
        UNIT_SQUARE_RING
        if max(max(georeference.width, georeference.height) for georeference in georeferences) > MAX_STRAIGHT_EDGE_PX
        else UNIT_SQUARE_RING[::16]
    )
    for source_crs, group in groupby(georeferences, lambda georeference: georeference.crs):
        points = [
            _apply_transform(georeference.transform, unit_ring * [georeference.width, georeference.height])
            for georeference in group
        ]
        ring_arrays.append(transform_points(np.concatenate(points), source_crs, crs))
    rings = np.concatenate(ring_arrays).reshape(len(georeferences), -1, 2)
    is_finite = np.isfinite(rings).all((1, 2))
    rings[~is_finite] = 0
    if reference_lon is not None:
        rings[..., 0] = wrap_longitude(rings[..., 0], wrap_longitude(rings[:, :1, 0], reference_lon))
    polygons = shapely.polygons(rings)
    polygons[~(is_finite & shapely.is_valid(polygons))] = shapely.Polygon()
    return polygons


def _fit_control_points(control_points: list[GroundControlPoint]) -> Affine | None:
    """Fit a geotransform to the points, or return None if it is degenerate or exceeds `MAX_GCP_RESIDUAL_PX`."""
    if len(control_points) < 3:
        return None
    pixel_points, map_points = np.hsplit(
        np.array([(point.col, point.row, point.x, point.y) for point in control_points]), 2
    )
    if np.linalg.matrix_rank(pixel_points - pixel_points[0]) < 2:
        return None
    transform = Affine(*_fit_affine(pixel_points, map_points).ravel().tolist())
    if (
        transform.is_degenerate
        or np.abs(_apply_transform(~transform, map_points) - pixel_points).max() > MAX_GCP_RESIDUAL_PX
    ):
        return None
    return transform


def _read_projection_file(location: Location) -> CRS | None:
    """Read the `.prj` file that accompanies a world file, which GDAL ignores for PNG, JPEG and TIFF images."""
    path = find_sidecar(location, ".prj") if isinstance(location, Path) else None
    try:
        return CRS.from_wkt(path.read_text("utf-8-sig")) if path else None
    except (CRSError, UnicodeDecodeError) as error:
        raise DmgbenchError(f"{path} does not contain a CRS as WKT. Export it again.") from error


def _describe_georeference_error(dataset: DatasetReader) -> str:
    if dataset.rpcs:
        return (
            "is georeferenced only by RPCs, which have errors of tens of meters without a DEM. Use the "
            "orthorectified product, or make one: gdalwarp -rpc -to RPC_DEM=dem.tif raw.tif ortho.tif."
        )
    if dataset.gcps[0]:
        return (
            "is georeferenced only by control points, which have no CRS or do not fit an affine transform. "
            "Warp it first: gdalwarp -tps raw.tif warped.tif."
        )
    if not dataset.crs and dataset.transform != IDENTITY_TRANSFORM:
        return (
            "has no CRS: a world file or geotransform does not state one. Add a .prj file with the same name, "
            "or assign the CRS: gdal_translate -a_srs EPSG:CODE image scene.tif."
        )
    return "has no CRS or no geotransform. Georeference it."


def _fit_affine(source_points: NDArray, target_points: NDArray) -> NDArray[np.float64]:
    return np.linalg.lstsq(np.column_stack([source_points, np.ones(len(source_points))]), target_points, rcond=None)[
        0
    ].T


def _apply_transform(transform: Affine, points: NDArray) -> NDArray[np.float64]:
    return points @ np.array([[transform.a, transform.d], [transform.b, transform.e]]) + (transform.c, transform.f)
