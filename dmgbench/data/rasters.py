"""Raster reading for tiles and scenes. GDAL is slow to load, so import this module only when it is needed."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import cv2
import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader
from rasterio.session import DummySession
from rasterio.windows import Window as RasterWindow

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import check_path_encoding
from dmgbench.data.bands import Bands, select_bands
from dmgbench.data.urls import Location

FILL_VALUE_THRESHOLD = -999  # below any sensor value: fills such as -9999 are nodata, even if undeclared
NATIVE_DTYPES = ("uint8", "uint16")  # other types are read as float32
OPAQUE_VALUES = (1, 255, 65535)
LOCAL_GDAL_OPTIONS = {"GDAL_DISABLE_READDIR_ON_OPEN": "TRUE"}  # otherwise every open lists the file's directory

type MaskedPixels = tuple[NDArray, NDArray[np.bool_] | None]  # (height, width, 3), and validity mask (None: all valid)

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)  # a tile needs no coordinates


class RasterReadError(DmgbenchError):
    """GDAL could not open or decode the file."""


def configure_gdal(gdal_options: Mapping[str, object] = LOCAL_GDAL_OPTIONS) -> AbstractContextManager[object]:
    """Create a GDAL environment. Its setup costs as much as a small file read, so enter it outside per-file loops.

    Args:
        gdal_options: GDAL configuration options.

    Returns:
        A context manager, which does nothing if the active environment already has `gdal_options`.
    """
    if rasterio.env.hasenv() and gdal_options.items() <= rasterio.env.getenv().items():
        return nullcontext()
    return rasterio.Env(session=DummySession(), **gdal_options)


@contextmanager
def guard_raster_read(location: Location, gdal_options: Mapping[str, object] = LOCAL_GDAL_OPTIONS) -> Iterator[None]:
    """Configure GDAL for all operations on one file, suppress its terminal output and convert its errors.

    Args:
        location: Path or URL that the `with` block reads.
        gdal_options: GDAL configuration options.

    Raises:
        RasterReadError: If GDAL cannot open or decode the file.
        DmgbenchError: If the file name is invalid.
    """
    if isinstance(location, Path):
        check_path_encoding(location)
    try:
        with configure_gdal(gdal_options):
            yield
    except (RasterioError, UnicodeDecodeError) as error:
        raise RasterReadError(
            f"Cannot read {location}: it is truncated or not a TIFF ({str(error.__cause__ or error).rstrip('.')}). "
            "Download or export it again."
        ) from None


def open_raster(path: Path) -> DatasetReader:
    """Open a raster in the active GDAL environment; `rasterio.open` would create a new one for each file.

    Args:
        path: Raster file.

    Returns:
        The open dataset.

    Raises:
        RasterioError: If GDAL cannot open the file.
    """
    return DatasetReader(str(path.absolute()))


def is_georeferenced(path: Path) -> bool:
    """Test whether a raster is georeferenced.

    Args:
        path: Raster file.

    Returns:
        True if it has a CRS, a geotransform, ground control points or RPCs.

    Raises:
        RasterReadError: If GDAL cannot open the file.
    """
    with guard_raster_read(path), open_raster(path) as dataset:
        return bool(dataset.crs or not dataset.transform.is_identity or dataset.gcps[0] or dataset.rpcs)


def read_tiff(path: Path, check_size: Callable[[Path, int, int], None]) -> MaskedPixels:
    """Read the RGB bands of a whole TIFF.

    Args:
        path: TIFF file.
        check_size: Called with the path, height and width before any pixels are read; raises to reject the file.

    Returns:
        The pixels and validity mask, as from `read_rgb`.

    Raises:
        DmgbenchError: If the file is unreadable or has no identifiable RGB bands.
    """
    with guard_raster_read(path), open_raster(path) as dataset:
        check_size(path, dataset.height, dataset.width)
        return read_rgb(dataset, select_bands(dataset, path))


def read_rgb(
    dataset: DatasetReader,
    bands: Bands,
    window: RasterWindow | None = None,
    shape: tuple[int, int] | None = None,
    *,
    smooth: bool = True,
    verify_alpha: bool = False,
) -> MaskedPixels:
    """Read three bands and set nodata pixels to 0.

    A pixel is nodata if it is transparent, masked, NaN, a fill value, or the nodata value in all three bands.

    Args:
        dataset: Raster that is open for reading.
        bands: 1-based indices of red, green and blue.
        window: Region to read; by default, the whole raster.
        shape: Output (height, width); by default, that of `window`.
        smooth: Whether to resample by averaging instead of nearest neighbor.
        verify_alpha: Whether to ignore an alpha band whose values do not resemble transparency.

    Returns:
        The (height, width, 3) pixels and their validity mask, which is None if all are valid.

    Raises:
        RasterioError: If GDAL cannot read or decode the pixels of `dataset`.
    """
    shape = shape or ((window.height, window.width) if window else dataset.shape)
    pixels = np.empty((*shape, 3), get_working_dtype(dataset.dtypes[bands[0] - 1]))
    resampling = Resampling.average if smooth else Resampling.nearest
    dataset.read(bands, out=pixels.transpose(2, 0, 1), window=window, resampling=resampling)
    valid_masks = []
    for band, color_interpretation in enumerate(dataset.colorinterp, 1):
        if color_interpretation == ColorInterp.alpha and band not in bands:
            alpha_band = dataset.read(band, window=window, out_shape=shape)
            if not verify_alpha or _is_transparency(alpha_band, pixels):
                valid_masks.append(alpha_band > 0)
    if dataset.mask_flag_enums[bands[0] - 1] == [MaskFlags.per_dataset]:
        valid_masks.append(dataset.read_masks(bands[0], window=window, out_shape=shape) > 0)
    if (nodata_value := dataset.nodatavals[bands[0] - 1]) is not None:
        valid_masks.append(~reduce_all_bands(pixels == np.float32(nodata_value)))
    if pixels.dtype == np.float32:
        valid_masks.append(reduce_all_bands(np.isfinite(pixels) & (pixels > FILL_VALUE_THRESHOLD)))
    if all(mask.all() for mask in valid_masks):
        return pixels, None
    valid_mask = np.logical_and.reduce(valid_masks)
    return cv2.bitwise_and(pixels, pixels, mask=valid_mask.view(np.uint8)), valid_mask


def get_working_dtype(dtype: str) -> str:
    """Return the data type in which a band is read.

    Args:
        dtype: Data type of the band in the file.

    Returns:
        `dtype` if it is in `NATIVE_DTYPES`, otherwise `float32`.
    """
    return dtype if dtype in NATIVE_DTYPES else "float32"


def reduce_all_bands(band_masks: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Compute `band_masks.all(2)`, several times faster.

    Args:
        band_masks: Boolean array of shape (height, width, 3).

    Returns:
        The logical AND of the three bands.
    """
    return band_masks[..., 0] & band_masks[..., 1] & band_masks[..., 2]


def _is_transparency(band_values: NDArray, pixels: NDArray) -> bool:
    """Return whether `band_values` is mostly opaque or covers a uniform fill, as true alpha does.

    GDAL tags any fourth 8-bit band as alpha, including near-infrared.
    """
    max_value = band_values.max()
    if not max_value:
        return bool((pixels == pixels[0, 0]).all())
    return bool(
        max_value in OPAQUE_VALUES and 2 * np.count_nonzero(band_values == max_value) > np.count_nonzero(band_values)
    )
