"""Reads raster and polygon cloud masks, and resamples them to a grid."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import rasterio.features
import rasterio.transform
import shapely
from affine import Affine
from rasterio.io import DatasetReader
from rasterio.windows import Window as RasterWindow

from dmgbench.core.damage_classes import Mask
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.identity import IdentityText, serialize_record
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.data.cloud_codes import (
    MAXAR_CODES,
    UDM2_REASONS_BY_BAND,
    CloudCodes,
    decode_cloud_mask,
    decode_udm2_mask,
    infer_cloud_codes,
    is_udm2_mask,
)
from dmgbench.data.rasters import MaskedPixels
from dmgbench.data.urls import Location, get_location_path
from dmgbench.geo.grid import LON_LAT, reproject_geometries
from dmgbench.geo.sources.datasets import call_with_dataset, get_dataset_version
from dmgbench.geo.sources.georeference import Georeference, compute_raster_boundaries
from dmgbench.geo.vectors.features import Features
from dmgbench.geo.vectors.reading import read_features

MAXAR_NAME_PATTERN = re.compile(r"[0-9A-F]{16}-clouds\.tif")
VECTOR_SUFFIXES = (".geojson", ".json", ".gpkg", ".shp", ".zip", ".kml", ".fgb")
SAMPLE_PX = 1024


@dataclass(frozen=True)
class CloudRaster:
    """A cloud mask in a single-band raster, or in Planet's eight-band UDM2 format."""

    location: Location
    version: str
    georeference: Georeference
    codes: CloudCodes | None  # None for UDM2
    excluded_region_wkb: bytes | None = None  # in degrees; where the scene shows another acquisition than the mask's

    @property
    def identity(self) -> IdentityText:
        return serialize_record(
            "CloudRaster",
            {
                "location": self.location,
                "version": self.version,
                "placement": self.georeference,
                "codes": self.codes,
                "except_in": self.excluded_region_wkb,
            },
        )

    @classmethod
    def from_location(cls, location: Location, codes: CloudCodes | None = None) -> "CloudRaster":
        """Read the metadata of a cloud mask raster.

        Args:
            location: Path or URL of the raster.
            codes: Meaning of the pixel values, or None to infer it from the file name or the values.

        Returns:
            The mask.

        Raises:
            DmgbenchError: If the file is unreadable, not georeferenced, or has several bands and is not UDM2.
        """
        if codes is None and MAXAR_NAME_PATTERN.fullmatch(get_location_path(location).name):
            codes = MAXAR_CODES

        def read_metadata(dataset: DatasetReader) -> CloudRaster:
            sample_shape = tuple(np.minimum(dataset.shape, SAMPLE_PX))
            resolved_codes = None
            if dataset.count == 1:
                resolved_codes = codes or infer_cloud_codes(dataset.read(1, out_shape=sample_shape))
            elif not is_udm2_mask(dataset.read(out_shape=sample_shape)):
                raise DmgbenchError(
                    f"{location} has {dataset.count} bands, but a cloud mask must have one (0 where clear, 1 under "
                    "cloud), or be a Planet UDM2 mask."
                )
            version, georeference = get_dataset_version(location, dataset), Georeference.from_dataset(dataset, location)
            return cls(location, version, georeference, resolved_codes)

        if isinstance(location, Path):
            location = location.absolute()
        return call_with_dataset(location, read_metadata)

    def read_occlusion_mask(self, crs: str, target_transform: Affine, height: int, width: int) -> Mask | None:
        """Resample the mask to a window.

        Args:
            crs: CRS of the window.
            target_transform: Geotransform of the window.
            height: Window height in pixels.
            width: Window width in pixels.

        Returns:
            The occlusion reason of each pixel, or None if the mask does not intersect the window.

        Raises:
            DmgbenchError: If the file cannot be read.
        """
        warp_result = self.georeference.warp(self._read_window, crs, target_transform, height, width, smooth=False)
        if warp_result is None:
            return None
        occlusion_reasons = warp_result[0]
        if self.excluded_region_wkb:
            excluded_region = reproject_geometries([shapely.from_wkb(self.excluded_region_wkb)], LON_LAT, crs)
            occlusion_reasons *= rasterio.features.geometry_mask(excluded_region, (height, width), target_transform)
        return occlusion_reasons

    def compute_boundary(self, crs: str) -> shapely.Geometry:
        """Compute the boundary of the raster.

        Args:
            crs: CRS of the result.

        Returns:
            The boundary polygon, which is empty if it is outside the domain of `crs`.
        """
        return compute_raster_boundaries([self.georeference], crs)[0]

    def _read_window(self, window: RasterWindow, shape: tuple[int, int], smooth: bool) -> MaskedPixels:
        bands = list(UDM2_REASONS_BY_BAND) if self.codes is None else 1
        mask_values = call_with_dataset(
            self.location, lambda dataset: dataset.read(bands, window=window, out_shape=shape), version=self.version
        )
        return decode_udm2_mask(mask_values) if self.codes is None else decode_cloud_mask(mask_values, self.codes), None


@dataclass(frozen=True)
class CloudPolygons:
    """A cloud mask that consists of polygons, such as those that an analyst digitizes."""

    location: Path
    version: str
    features: Features = field(repr=False, compare=False)

    @property
    def identity(self) -> IdentityText:
        return serialize_record("CloudPolygons", {"location": self.location, "version": self.version})

    @classmethod
    def from_path(cls, path: Path) -> "CloudPolygons":
        """Read cloud polygons.

        Args:
            path: Vector file.

        Returns:
            The mask.

        Raises:
            DmgbenchError: If the file cannot be read.
        """
        features = read_features(path)
        return cls(path.absolute(), features.compute_digest(), features)

    def read_occlusion_mask(self, crs: str, target_transform: Affine, height: int, width: int) -> Mask | None:
        """Rasterize the polygons in a window.

        Args:
            crs: CRS of the window.
            target_transform: Geotransform of the window.
            height: Window height in pixels.
            width: Window width in pixels.

        Returns:
            The occlusion reason of each pixel, or None if no polygon intersects the window.
        """
        window_polygon = shapely.box(*rasterio.transform.array_bounds(height, width, target_transform))
        polygons = self.features.transform_to(crs)
        intersecting_polygons = polygons[shapely.intersects(polygons, window_polygon)]
        if not len(intersecting_polygons):
            return None
        return rasterio.features.rasterize(
            intersecting_polygons, (height, width), transform=target_transform, dtype="uint8"
        ) * np.uint8(OcclusionReason.CLOUD)

    def compute_boundary(self, crs: str) -> shapely.Geometry:
        """Compute the region that the mask covers.

        Args:
            crs: CRS of the result.

        Returns:
            A geometry collection of the polygons.
        """
        return shapely.geometrycollections(self.features.transform_to(crs))


type CloudMask = CloudRaster | CloudPolygons


def open_cloud_mask(location: Location) -> CloudMask:
    """Open a cloud mask as polygons if it is a local file with a vector suffix, and otherwise as a raster.

    Args:
        location: Path or URL of the mask.

    Returns:
        The mask.

    Raises:
        DmgbenchError: If the file is not a readable cloud mask.
    """
    if isinstance(location, Path) and location.suffix.lower() in VECTOR_SUFFIXES:
        return CloudPolygons.from_path(location)
    return CloudRaster.from_location(location)
