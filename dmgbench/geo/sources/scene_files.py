"""One georeferenced file of a scene: its metadata and pixel access."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import shapely
from rasterio.io import DatasetReader
from rasterio.windows import Window as RasterWindow

from dmgbench.core.identity import IdentityText, serialize_record
from dmgbench.data.bands import Bands, select_bands
from dmgbench.data.dates import AcquisitionDate, find_date_in_tags
from dmgbench.data.rasters import MaskedPixels, read_rgb
from dmgbench.data.urls import Location
from dmgbench.geo.grid import Geometries
from dmgbench.geo.sources.blank_blocks import find_data_region
from dmgbench.geo.sources.datasets import call_with_dataset, get_dataset_version, small_file_cache
from dmgbench.geo.sources.georeference import Georeference

CREDIT_TAGS = ("TIFFTAG_COPYRIGHT", "TIFFTAG_ARTIST")
WIDE_STRIP_PX = 4096
LARGE_FILE_PX = 2048**2


@dataclass(frozen=True)
class SceneFile:
    """The metadata of an imagery file. `identity` includes everything that its pixels depend on, and no secrets."""

    location: Location
    version: str
    georeference: Georeference
    dtype: str
    bands: Bands
    has_explicit_bands: bool
    has_wide_strips: bool = field(repr=False)  # if true, the dataset stays open so that each strip is decoded once
    sources: tuple[str, ...] = field(repr=False)  # source files of a VRT
    date: AcquisitionDate | None = field(repr=False)
    credit: str | None = field(repr=False)

    @property
    def identity(self) -> IdentityText:
        return serialize_record(
            "SceneFile",
            {
                "location": self.location,
                "version": self.version,
                "placement": self.georeference,
                "dtype": self.dtype,
                "bands": self.bands,
                "bands_given": self.has_explicit_bands,
            },
        )

    @classmethod
    def from_location(cls, location: Location, bands: Bands | None) -> "SceneFile":
        """Read the metadata of an imagery file.

        Args:
            location: Path or URL of the file.
            bands: Red, green and blue band numbers, or None to detect them.

        Returns:
            The file's metadata.

        Raises:
            DmgbenchError: If the file is unreadable, not georeferenced, or has no usable color bands.
        """
        location = location.absolute() if isinstance(location, Path) else location

        def read_metadata(dataset: DatasetReader) -> SceneFile:
            selected_bands, tags = select_bands(dataset, location, bands), dataset.tags()
            scene_file = cls(
                location,
                get_dataset_version(location, dataset),
                Georeference.from_dataset(dataset, location),
                dataset.dtypes[selected_bands[0] - 1],
                selected_bands,
                bands is not None,
                dataset.block_shapes[0][1] == dataset.width > WIDE_STRIP_PX,
                tuple(dataset.files[1:]) if dataset.driver == "VRT" else (),
                find_date_in_tags(tags | dataset.tags(ns="IMAGERY")),
                next((tags[name] for name in CREDIT_TAGS if tags.get(name)), None),
            )
            small_file_cache.add_if_small(scene_file._cache_key, dataset, partial(scene_file._decode_pixels, dataset))
            return scene_file

        return call_with_dataset(location, read_metadata)

    def find_data_regions(self, crs: str, boundary: shapely.Geometry) -> Geometries:
        """Find polygons that contain all imagery of the file.

        Only the block index of a large local file is used. For a remote file, a failed request would look like a blank
        block.

        Args:
            crs: CRS of `boundary` and of the result.
            boundary: Boundary of the whole file.

        Returns:
            The polygons, or `boundary` alone if no blank region is known.

        Raises:
            DmgbenchError: If a large local file cannot be read.
        """
        is_large = (
            isinstance(self.location, Path) and self.georeference.width * self.georeference.height > LARGE_FILE_PX
        )
        data_region = (
            call_with_dataset(self.location, partial(find_data_region, bands=self.bands)) if is_large else None
        )
        return (
            np.array([boundary])
            if data_region is None
            else self.georeference.to_map_geometries(shapely.get_parts(data_region), crs)
        )

    def read(self, window: RasterWindow, output_shape: tuple[int, int], smooth: bool) -> MaskedPixels:
        """Read a window of the file as RGB.

        Args:
            window: Window in the file's pixel coordinates.
            output_shape: Output height and width.
            smooth: Whether to average instead of subsample when downscaling.

        Returns:
            The pixels and their validity mask, which may be None if all are valid.

        Raises:
            DmgbenchError: If the file cannot be read.
        """
        if (cached_pixels := small_file_cache.pixels.get(self._cache_key)) and output_shape == (
            window.height,
            window.width,
        ):
            window_slices = np.s_[
                window.row_off : window.row_off + output_shape[0], window.col_off : window.col_off + output_shape[1]
            ]
            return cached_pixels[0][window_slices].copy(), None if cached_pixels[1] is None else cached_pixels[1][
                window_slices
            ].copy()
        decode_window = partial(self._decode_pixels, window=window, output_shape=output_shape, smooth=smooth)
        return call_with_dataset(self.location, decode_window, version=self.version, keep_open=self.has_wide_strips)

    @property
    def _cache_key(self) -> object:
        return self.location, self.version, self.bands, self.has_explicit_bands

    def _decode_pixels(
        self,
        dataset: DatasetReader,
        window: RasterWindow | None = None,
        output_shape: tuple[int, int] | None = None,
        smooth: bool = True,
    ) -> MaskedPixels:
        return read_rgb(dataset, self.bands, window, output_shape, smooth=smooth, verify_alpha=self.has_explicit_bands)
