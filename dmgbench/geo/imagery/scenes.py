"""Reads the files of an acquisition as 8-bit RGB on a grid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray

from dmgbench.core.damage_classes import METRES_PER_PIXEL, Image, Mask
from dmgbench.core.morphology import apply_opening
from dmgbench.core.nodata import MAX_BLACK_RGB
from dmgbench.data.rasters import MaskedPixels, configure_gdal, get_working_dtype, reduce_all_bands
from dmgbench.data.stretch import Stretch
from dmgbench.geo.grid import Area, Geometries, Grid, build_north_up_transform, get_area_shape, get_crs_name
from dmgbench.geo.sources.acquisitions import Acquisition
from dmgbench.geo.sources.scene_files import SceneFile
from dmgbench.results.scene import SceneInput

# JPEG compression alters a black collar, and the imagery beside it, over up to two 16 px blocks.
MIN_COLLAR_WIDTH_PX, COLLAR_FRINGE_PX, MAX_COLLAR_FRINGE_LEVEL = 3, 32, 64


@dataclass(frozen=True)
class Scene:
    """An acquisition that is read on a grid.

    Attributes:
        acquisition: The acquisition, restricted to the files that intersect the grid.
        grid: Target grid.
        file_boundaries: Spatial index of the file boundaries in the grid's CRS.
        data_regions: Spatial index of the file regions that exclude the blank blocks of each file's block index.
        stretch: Contrast stretch to 8 bits, or None.
        east_m: Eastward offset of the imagery relative to the grid.
        north_m: Northward offset of the imagery relative to the grid.
    """

    acquisition: Acquisition
    grid: Grid
    file_boundaries: shapely.STRtree
    data_regions: shapely.STRtree
    stretch: Stretch | None = None
    east_m: float = 0
    north_m: float = 0

    @classmethod
    def from_acquisition(cls, grid: Grid, acquisition: Acquisition, margin_m: float = 0) -> "Scene":
        """Create a scene from the files of an acquisition that are on or near a grid.

        Args:
            grid: Target grid.
            acquisition: Source files.
            margin_m: Maximum distance of an included file from the grid.

        Returns:
            A scene without stretch or offset.

        Raises:
            DmgbenchError: If a large local file cannot be read.
        """
        boundaries = acquisition.compute_boundaries(grid.crs)
        file_indices = np.flatnonzero(shapely.dwithin(boundaries, grid.bounding_box, margin_m))
        files = tuple(acquisition.files[file_index] for file_index in file_indices)
        data_regions = [
            file.find_data_regions(grid.crs, boundary)
            for file, boundary in zip(files, boundaries[file_indices], strict=True)
        ]
        return cls(
            replace(acquisition, files=files),
            grid,
            shapely.STRtree(boundaries[file_indices]),
            shapely.STRtree(np.concatenate(data_regions)),
        )

    @property
    def name(self) -> str:
        return self.acquisition.name

    @property
    def files(self) -> tuple[SceneFile, ...]:
        return self.acquisition.files

    @property
    def metres_per_pixel(self) -> float:
        """The resolution of the coarsest file."""
        return max(file.georeference.metres_per_pixel for file in self.files)

    @property
    def identity(self) -> object:
        """Everything that the pixels depend on, for the run identity."""
        return self.files, self.acquisition.cloud_masks, self.stretch

    def to_record(self) -> SceneInput:
        """Return the description of this scene that scene.json stores."""
        first_file, dates = self.files[0], self.acquisition.dates
        return SceneInput(
            path=self.name,
            files=len(self.files),
            crs=get_crs_name(first_file.georeference.crs),
            metres_per_pixel=round(self.metres_per_pixel, 3),
            dtype=first_file.dtype,
            bands=first_file.bands,
            dates=sorted(set(map(str, dates))),
            dated_by=dates[-1].by if dates else None,
            credit=self.acquisition.credit,
            cloud_masks=[str(cloud_mask.location) for cloud_mask in self.acquisition.cloud_masks],
        )

    def has_imagery(self, area: Area) -> bool:
        """Check whether an area may contain imagery, without reading pixels.

        Args:
            area: Row and column slices of the grid.

        Returns:
            False only if the area certainly contains no imagery.
        """
        return bool(len(self.data_regions.query(shapely.box(*self._get_source_bounds(area)), "intersects")))

    def read(self, area: Area) -> Image:
        """Read an area as 8-bit RGB.

        Args:
            area: Row and column slices, which may extend beyond the grid.

        Returns:
            The image. A pixel is (0, 0, 0) if and only if it is nodata.

        Raises:
            DmgbenchError: If a file cannot be read.
        """
        pixels, valid_mask = self.read_raw(area)
        pixels = self.apply_stretch(pixels)
        cv2.max(pixels, (1, 1, 1, 1), pixels)  # type: ignore[call-overload]
        return pixels if valid_mask is None else cv2.bitwise_and(pixels, pixels, mask=valid_mask.view(np.uint8))  # type: ignore[return-value]

    def apply_stretch(self, pixels: NDArray) -> Image:
        """Convert raw pixels to 8 bits. Shadows stay above the black threshold, and undeclared black collars stay 0.

        Args:
            pixels: RGB values from `read_raw`.

        Returns:
            The stretched image, or `pixels` if the scene has no stretch.
        """
        if not self.stretch:
            return pixels
        nonzero_mask = (~reduce_all_bands(pixels == 0)).view(np.uint8)
        stretched_image = np.maximum(self.stretch.apply(pixels), int(MAX_BLACK_RGB[0]) + 1)
        return np.asarray(cv2.bitwise_and(stretched_image, stretched_image, mask=nonzero_mask), np.uint8)

    def read_raw(self, area: Area, smooth: bool = True) -> MaskedPixels:
        """Read an area without applying the stretch.

        Args:
            area: Row and column slices, which may extend beyond the grid.
            smooth: Whether to interpolate. If false, nearest-neighbor resampling preserves the source values.

        Returns:
            The pixels and their validity mask, which may be None if all are valid.

        Raises:
            DmgbenchError: If a file cannot be read.
        """
        with configure_gdal():
            return self._read_mosaic(area, smooth)

    def _read_mosaic(self, area: Area, smooth: bool) -> MaskedPixels:
        """Mosaic the files. Where they overlap, the first takes precedence, except in and near its black fill."""
        shape = get_area_shape(area)
        pixels, valid_mask = np.zeros((*shape, 3), get_working_dtype(self.files[0].dtype)), np.zeros(shape, bool)
        is_read = np.zeros(shape, bool)
        for file, file_area, target_transform in self._iter_file_areas(area):
            has_overlap = valid_mask[file_area].any()
            if has_overlap:
                fill_distances_px = _compute_fill_distances(pixels[file_area], is_read[file_area])
                if fill_distances_px.min() == COLLAR_FRINGE_PX:
                    continue
            warp_result = file.georeference.warp(
                file.read, self.grid.crs, target_transform, *get_area_shape(file_area), smooth
            )
            if warp_result is None:
                continue
            file_pixels, file_valid_mask = warp_result
            if file_pixels.shape == pixels.shape and len(self.files) == 1:
                return warp_result
            if has_overlap:
                np.copyto(
                    pixels[file_area],
                    file_pixels,
                    where=(_compute_fill_distances(file_pixels) > fill_distances_px)[..., None],
                )
            else:
                pixels[file_area] = file_pixels
            is_read[file_area] = True
            valid_mask[file_area] |= True if file_valid_mask is None else file_valid_mask
        return pixels, None if valid_mask.all() else valid_mask

    def read_cloud_mask(self, area: Area) -> Mask | None:
        """Read the scene's cloud masks for an area.

        Args:
            area: Row and column slices of the grid.

        Returns:
            The occlusion reason of each pixel, or None if no mask intersects the area.

        Raises:
            DmgbenchError: If a mask cannot be read.
        """
        left, _, _, top = self._get_source_bounds(area)
        occlusion_masks = (
            cloud_mask.read_occlusion_mask(self.grid.crs, build_north_up_transform(left, top), *get_area_shape(area))
            for cloud_mask in self.acquisition.cloud_masks
        )
        intersecting_masks = [occlusion_mask for occlusion_mask in occlusion_masks if occlusion_mask is not None]
        return np.maximum.reduce(intersecting_masks) if intersecting_masks else None

    def compute_extent(self) -> shapely.Geometry:
        """Return the union of the file boundaries in map coordinates, corrected for the scene's offset."""
        return shapely.transform(
            merge_boundaries(self.file_boundaries.geometries), lambda points: points - [self.east_m, self.north_m]
        )

    def _get_source_bounds(self, area: Area) -> list[float]:
        return list(np.add(self.grid.get_area_polygon(area).bounds, [self.east_m, self.north_m] * 2))

    def _iter_file_areas(self, area: Area) -> Iterator[tuple[SceneFile, Area, Affine]]:
        """Yield each file that intersects `area`, the intersection's slices within `area`, and its transform."""
        if not self.has_imagery(area):
            return
        left, bottom, right, top = self._get_source_bounds(area)
        file_indices = np.sort(self.file_boundaries.query(shapely.box(left, bottom, right, top), "intersects"))
        intersection_bounds = shapely.bounds(
            shapely.clip_by_rect(self.file_boundaries.geometries[file_indices], left, bottom, right, top)
        )
        corner_points_px = (np.nan_to_num(intersection_bounds).reshape(-1, 2, 2) - [left, top]) / [
            METRES_PER_PIXEL,
            -METRES_PER_PIXEL,
        ]
        starts_px, stops_px = (
            np.floor(corner_points_px.min(1) + 1e-3).astype(int),
            np.ceil(corner_points_px.max(1) - 1e-3).astype(int),
        )
        is_nonempty = (stops_px > starts_px).all(1) & np.isfinite(intersection_bounds).all(1)
        for file_index, (x0, y0), (x1, y1) in zip(
            *(array[is_nonempty].tolist() for array in (file_indices, starts_px, stops_px)), strict=True
        ):
            target_transform = build_north_up_transform(left + x0 * METRES_PER_PIXEL, top - y0 * METRES_PER_PIXEL)
            yield self.files[file_index], (slice(y0, y1), slice(x0, x1)), target_transform


def _compute_fill_distances(pixels: NDArray, is_read: NDArray[np.bool_] | bool = True) -> Mask:
    """Return each pixel's distance from black fill, up to `COLLAR_FRINGE_PX`. Fill is detected only within `is_read`.

    A zero pixel has distance 0. A dark pixel near fill has distance 1, because it may be fill that lossy compression
    has altered.
    """
    is_zero = reduce_all_bands(pixels == 0)
    fill_distances_px = np.full(is_zero.shape, COLLAR_FRINGE_PX, np.uint8)
    if pixels.dtype == np.uint8 and (is_zero & is_read).any():
        is_fill = apply_opening(reduce_all_bands(pixels <= MAX_BLACK_RGB[0]) & is_read, MIN_COLLAR_WIDTH_PX)
        fill_distances_px = np.minimum(
            cv2.distanceTransform((~is_fill).view(np.uint8), cv2.DIST_L1, 3, dstType=cv2.CV_8U), fill_distances_px
        )
        fill_distances_px[
            (fill_distances_px < COLLAR_FRINGE_PX) & reduce_all_bands(pixels <= MAX_COLLAR_FRINGE_LEVEL)
        ] = 1
    fill_distances_px[is_zero] = 0
    return fill_distances_px


def merge_boundaries(boundaries: Geometries) -> shapely.Geometry:
    """Merge file boundaries, and close the slivers that rounding leaves between adjacent files.

    Args:
        boundaries: Polygons in a metric CRS.

    Returns:
        Their union.
    """
    return shapely.union_all(boundaries).buffer(0.05, join_style="mitre").buffer(-0.05, join_style="mitre")
