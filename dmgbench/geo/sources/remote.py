"""Reads remote rasters through GDAL. A failed request is never read as missing data, and versions are never mixed."""

import itertools
import logging
import re
import string
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import quote

import rasterio
from rasterio.errors import RasterioIOError
from rasterio.io import DatasetReader

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.http_client import (
    MAX_CONCURRENT_REQUESTS,
    PROBE_BYTES,
    TIMEOUT_S,
    TransientError,
    call_with_retries,
    fetch_url,
    get_ca_bundle_path,
    supports_head_request,
)
from dmgbench.data.rasters import RasterReadError, guard_raster_read
from dmgbench.data.urls import Url

DRIVER_BY_SIGNATURE = {
    b"II*\0": "GTiff",
    b"MM\0*": "GTiff",
    b"II+\0": "GTiff",
    b"MM\0+": "GTiff",
    b"\0\0\0\x0c": "JP2OpenJPEG",
}
GDAL_HTTP_OPTIONS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_HTTP_CONNECTTIMEOUT": TIMEOUT_S,
    "GDAL_HTTP_LOW_SPEED_TIME": TIMEOUT_S,
    "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
}
VERSION_CHECK_INTERVAL_S = 30

_READ_ERROR_PATTERN = re.compile(r"IO error|can ?not read|failed to read|read error", re.I)
_open_counter = itertools.count()
_thread_state = threading.local()


class RemoteFileChangedError(DmgbenchError):
    """A remote file was replaced after its metadata was read."""


class RemoteRaster:
    """A remote GeoTIFF or JPEG 2000 file that several threads can read concurrently, each with its own dataset."""

    def __init__(self, url: Url) -> None:
        self.url = url
        self.version: str | None = None  # the file version that the server last reported
        self._lock = threading.Lock()
        self._pool: _DatasetPool | None = None
        self._next_check_time = time.monotonic() + VERSION_CHECK_INTERVAL_S

    def call_with_dataset[Result](self, callback: Callable[[DatasetReader], Result], version: str | None) -> Result:
        """Call a function with an open dataset that no other thread is using.

        Args:
            callback: Function to call. It is retried after transient errors.
            version: Version that the file must have, or None to accept the current one.

        Returns:
            The return value of `callback`.

        Raises:
            RemoteFileChangedError: If the file differs from `version` when it is opened, or at a periodic check.
            DmgbenchError: If a request fails, the format is unsupported, the server does not support range requests,
                or the file references external overviews.
        """
        return call_with_retries(lambda: self._attempt_call(callback, version))

    def _attempt_call[Result](self, callback: Callable[[DatasetReader], Result], version: str | None) -> Result:
        with self._lock:
            if self._pool is None or version not in (None, self._pool.version):
                self._pool = _DatasetPool.from_url(self.url)
            pool, self.version = self._pool, self._pool.version
        try:
            _check_version(self.url, pool.version, version or pool.version)
            with pool.borrow_dataset() as dataset, _guard_remote_read(self.url):
                result = callback(dataset)
            if time.monotonic() >= self._next_check_time:  # detects a replaced file before `verify_remote_versions`
                self._next_check_time = time.monotonic() + VERSION_CHECK_INTERVAL_S
                _check_version(self.url, fetch_url(self.url, PROBE_BYTES).version, pool.version)
        except BaseException:  # GDAL may have cached a failed block as zeros
            self._pool = None
            raise
        return result


def verify_remote_versions(versions_by_url: Mapping[Url, str]) -> None:
    """Verify that remote files are unchanged. Call it after the last read, before any result is published.

    GDAL does not compare the ETags of its responses, and a check after every read would double the number of requests.

    Args:
        versions_by_url: Version of each file when its metadata was read.

    Raises:
        RemoteFileChangedError: If a file has another version.
        DmgbenchError: If a request fails.
    """
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as executor:
        responses = executor.map(lambda url: call_with_retries(partial(fetch_url, url, PROBE_BYTES)), versions_by_url)
        for (url, expected_version), response in zip(versions_by_url.items(), responses, strict=True):
            _check_version(url, response.version, expected_version)


def _check_version(url: Url, actual_version: str, expected_version: str) -> None:
    if actual_version != expected_version:
        raise RemoteFileChangedError(
            f"{url} changed on the server during the run. Repeat the command to process the new version. "
            f"Expected version {expected_version}, got {actual_version}."
        )


@dataclass(frozen=True)
class _DatasetPool:
    """Open datasets of one version of a file. They share `gdal_path`, and therefore GDAL's cache of the header."""

    url: Url
    version: str
    driver: str
    supports_head: bool
    gdal_path: str = field(repr=False)
    idle_datasets: list[DatasetReader] = field(default_factory=list, repr=False)

    @classmethod
    def from_url(cls, url: Url) -> "_DatasetPool":
        response = fetch_url(url, PROBE_BYTES)
        driver = DRIVER_BY_SIGNATURE.get(response.content[:4])
        if driver is None:  # a VRT can reference local files
            raise DmgbenchError(
                f"{url} is not a GeoTIFF or JPEG 2000, the only supported remote formats. "
                "Specify the URL of the file itself, not of a page or a VRT, or download it."
            )
        if not response.is_partial:
            raise DmgbenchError(
                f"The server of {url} does not support range requests. Download the file and use the copy."
            )
        # GDAL caches failures by file name. A URL fragment makes the name unique, and is not sent to the server.
        gdal_path = f"/vsicurl/{quote(url.address.partition('#')[0], string.punctuation)}#{next(_open_counter)}"
        return cls(url, response.version, driver, supports_head_request(url), gdal_path)

    @contextmanager
    def borrow_dataset(self) -> Iterator[DatasetReader]:
        try:
            dataset = self.idle_datasets.pop()
        except IndexError:
            with _guard_remote_read(self.url):
                dataset = self._open_dataset()
        yield dataset
        self.idle_datasets.append(dataset)

    def _open_dataset(self) -> DatasetReader:
        with rasterio.Env(CPL_VSIL_CURL_USE_HEAD=self.supports_head):
            dataset = DatasetReader(self.gdal_path, driver=self.driver)
        if dataset.tags(ns="OVERVIEWS"):
            raise DmgbenchError(f"{self.url} references an external overview file. Download it and use the copy.")
        # Prefetch the list of overviews and masks with the GIL released. `mask_flag_enums` would hold it.
        with suppress(RasterioIOError):
            DatasetReader(self.gdal_path, driver=self.driver, overview_level=0).close()
        return dataset


@contextmanager
def _guard_remote_read(url: Url) -> Iterator[None]:
    """Apply the GDAL HTTP options, and convert raised or logged read errors within the block to exceptions.

    If a request for a mask list or a tag fails, GDAL only logs it and continues as if the file had none.

    Args:
        url: URL that is being read, for error messages.

    Raises:
        TransientError: If GDAL raises or logs a read error.
    """
    messages: list[str] = []
    _thread_state.messages = messages
    # rasterio sets GDAL_CURL_CA_BUNDLE on import, and GDAL then ignores the variables that `requests` reads.
    tls_options = {"GDAL_CURL_CA_BUNDLE": ca_bundle_path} if (ca_bundle_path := get_ca_bundle_path()) else {}
    try:
        with guard_raster_read(url, {**GDAL_HTTP_OPTIONS, **tls_options}):
            yield
        if any(map(_READ_ERROR_PATTERN.search, messages)):
            raise RasterReadError
    except RasterReadError:  # the retry starts with an HTTP request, which may report the cause
        raise TransientError(
            f"Cannot read {url}: the connection fails repeatedly, or the file is corrupt. "
            "Check both, and repeat the command: completed windows are reused."
        ) from None
    finally:
        _thread_state.messages = None


def _filter_log_record(record: logging.LogRecord) -> bool:
    """Capture and suppress GDAL's messages during remote reads, because they contain the full URL with its secrets."""
    messages = getattr(_thread_state, "messages", None)
    if messages is not None:
        messages.append(record.getMessage())
    return messages is None and record.levelno >= logging.getLogger("rasterio").getEffectiveLevel()


for _logger in map(logging.getLogger, ("rasterio._env", "rasterio._err")):
    _logger.setLevel(logging.INFO)  # rasterio logs GDAL's errors below the default level
    _logger.addFilter(_filter_log_record)
