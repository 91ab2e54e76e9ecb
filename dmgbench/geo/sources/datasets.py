"""Opens local and remote raster datasets, and caches open datasets and decoded small files."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from rasterio.io import DatasetReader

from dmgbench.core.files import get_file_signatures
from dmgbench.core.identity import serialize_identity
from dmgbench.data.rasters import MaskedPixels, guard_raster_read, open_raster
from dmgbench.data.urls import Location, Url
from dmgbench.geo.sources.remote import RemoteRaster

MAX_SMALL_FILE_PX, SMALL_FILE_CACHE_BYTES = 256**2, 192 << 20


@dataclass
class _DatasetHandle:
    lock: threading.Lock = field(default_factory=threading.Lock)
    dataset: DatasetReader | None = None


class _SmallFileCache:
    """Decoded pixels of small files, up to `SMALL_FILE_CACHE_BYTES`. Reopening one costs more than decoding it."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.pixels: dict[object, MaskedPixels] = {}
        self._remaining_bytes = SMALL_FILE_CACHE_BYTES

    def add_if_small(self, cache_key: object, dataset: DatasetReader, read_pixels: Callable[[], MaskedPixels]) -> None:
        """Decode and cache a dataset if it is small and the cache is not full.

        Args:
            cache_key: Hashable value that identifies the cached pixels.
            dataset: Raster that is open for reading.
            read_pixels: Decodes the whole dataset.
        """
        if self._remaining_bytes > 0 and dataset.width * dataset.height <= MAX_SMALL_FILE_PX:
            self.pixels[cache_key] = pixels = read_pixels()
            self._remaining_bytes -= pixels[0].nbytes


small_file_cache = _SmallFileCache()


def call_with_dataset[Result](
    location: Location,
    callback: Callable[[DatasetReader], Result],
    *,
    version: str | None = None,
    keep_open: bool = False,
) -> Result:
    """Open a dataset and call a function with it.

    GDAL caches the blocks of an open file, so remote datasets always stay open.

    Args:
        location: Path or URL of the raster.
        callback: Function to call. For a URL, it is retried after transient errors.
        version: Version that a remote file must still have, or None to accept the current one.
        keep_open: Whether to keep a local dataset open for later calls.

    Returns:
        The return value of `callback`.

    Raises:
        DmgbenchError: If the file cannot be read, or has changed on the server.
    """
    if isinstance(location, Url):
        return _get_remote_raster(location).call_with_dataset(callback, version)
    if keep_open:
        return _call_with_cached_dataset(location, callback)
    with guard_raster_read(location), open_raster(location) as dataset:
        return callback(dataset)


def get_dataset_version(location: Location, dataset: DatasetReader) -> str:
    """Return the version string of a dataset.

    Args:
        location: Path or URL of the raster.
        dataset: Raster that is open for reading.

    Returns:
        Text that changes with the imagery, but not when a viewer writes statistics or overview sidecar files.
    """
    if isinstance(location, Url):
        return str(_get_remote_raster(location).version)
    file_paths = [location, *(Path(name) for name in dataset.files[1:] if not name.endswith((".aux.xml", ".ovr")))]
    return serialize_identity(
        (
            get_file_signatures(*file_paths),
            dataset.nodatavals,
            [color_interpretation.value for color_interpretation in dataset.colorinterp],
        )
    )


def close_datasets() -> None:
    """Release all cached datasets and decoded pixels."""
    _get_handle.cache_clear()
    _get_remote_raster.cache_clear()
    small_file_cache.clear()


@lru_cache(maxsize=256)
def _get_remote_raster(url: Url) -> RemoteRaster:
    return RemoteRaster(url)


@lru_cache(maxsize=256)
def _get_handle(path: Path) -> _DatasetHandle:
    return _DatasetHandle()


def _call_with_cached_dataset[Result](path: Path, callback: Callable[[DatasetReader], Result]) -> Result:
    handle = _get_handle(path)
    with handle.lock, guard_raster_read(path):
        dataset, handle.dataset = handle.dataset or open_raster(path), None
        result = callback(dataset)
        handle.dataset = dataset  # not reached after an error, because GDAL may have cached a failed block as zeros
        return result
