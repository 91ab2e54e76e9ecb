"""HTTP requests with connection pooling and retries. No error message contains the secrets of a URL."""

import hashlib
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry
from urllib3.exceptions import InvalidHeader

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.identity import serialize_identity
from dmgbench.data.urls import Url

TIMEOUT_S = 30
PARTIAL_CONTENT = 206
RETRY_DELAYS_S = (0.25, 1, 3, 8)
MAX_RETRY_AFTER_S = 300
RETRYABLE_STATUS_CODES = (408, 425, 429, 500, 502, 503, 504)
PROBE_BYTES = 1024
MAX_DOCUMENT_BYTES = 64 << 20
MAX_CONCURRENT_REQUESTS = 16
CA_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")  # in the order in which `requests` reads them


class TransientError(DmgbenchError):
    """A failure after which a retry may succeed.

    Attributes:
        retry_after_s: Minimum delay before the retry, as requested by the server.
    """

    retry_after_s: float = 0


class UnavailableFileError(DmgbenchError):
    """The server permanently denies access to a file, or does not have it."""


def call_with_retries[Result](operation: Callable[[], Result]) -> Result:
    """Call a function, retrying on `TransientError` after each delay in `RETRY_DELAYS_S` or a longer `Retry-After`.

    Retries are not left to urllib3, because they must also cover truncated bodies and failed GDAL reads.

    Args:
        operation: Idempotent callable without arguments.

    Returns:
        Its first successful result.

    Raises:
        TransientError: If the last attempt also fails.
    """
    for delay_s in RETRY_DELAYS_S:
        try:
            return operation()
        except TransientError as error:
            time.sleep(max(delay_s, error.retry_after_s))
    return operation()


@dataclass(frozen=True)
class FetchResult:
    content: bytes
    is_partial: bool  # the server honored the Range header
    version: str  # hash of the version headers and `content`; independent of the URL signature
    size_bytes: int | None  # total file size, or None if the response headers omit it
    final_url: Url  # the response URL after all redirects


def fetch_url(url: Url, prefix_bytes: int | None = None) -> FetchResult:
    """Download a document or the start of a file, without retries.

    Args:
        url: Request target, including any credentials.
        prefix_bytes: Number of leading bytes to request; by default, the whole document.

    Returns:
        The content, with the version and size of the file.

    Raises:
        TransientError: If the connection fails or the status code is retryable.
        DmgbenchError: If the request is rejected, or the content reaches `MAX_DOCUMENT_BYTES`.
    """
    max_bytes, content = prefix_bytes or MAX_DOCUMENT_BYTES, bytearray()
    with stream_url(url, range(prefix_bytes or 0)) as response:
        for chunk in response.iter_content(min(max_bytes, 1 << 16)):
            content += chunk
            if len(content) >= max_bytes:
                break
    if len(content) >= MAX_DOCUMENT_BYTES:
        raise DmgbenchError(
            f"{url} exceeds the limit of {max_bytes >> 20} MB for a STAC file. Specify one of its items."
        )
    is_partial = response.status_code == PARTIAL_CONTENT
    size_header = response.headers.get("Content-Range" if is_partial else "Content-Length", "").rpartition("/")[2]
    version_headers = (
        response.headers.get("Content-Range"),
        response.headers.get("ETag") or response.headers.get("Last-Modified"),
    )
    version = hashlib.sha256(serialize_identity(version_headers).encode() + content).hexdigest()
    return FetchResult(
        bytes(content), is_partial, version, int(size_header) if size_header.isdecimal() else None, Url(response.url)
    )


@contextmanager
def stream_url(url: Url, byte_range: range) -> Iterator[requests.Response]:
    """Send a streaming GET request.

    Args:
        url: Request target, including any credentials.
        byte_range: Byte offsets to request. An empty range requests the whole document.

    Yields:
        The response, with its body unread.

    Raises:
        TransientError: If the connection fails or the status code is retryable.
        DmgbenchError: If TLS verification fails, or a rate limit lasts longer than `MAX_RETRY_AFTER_S`.
        UnavailableFileError: If access is denied or the file does not exist.
    """
    headers = {"Range": f"bytes={byte_range[0]}-{byte_range[-1]}", "Accept-Encoding": "identity"} if byte_range else {}
    if url.bearer_token:  # `requests` removes the header when a redirect leaves the host
        headers["Authorization"] = f"Bearer {url.bearer_token}"
    try:
        with _get_session(os.getpid()).get(url.address, headers=headers, stream=True, timeout=TIMEOUT_S) as response:
            _check_status(url, response)
            yield response
    except requests.exceptions.SSLError:  # `from None` hides the original message, which contains the full URL
        raise DmgbenchError(
            f"Cannot make a trusted connection to {url}. Behind a proxy, set {_get_ca_bundle_variable()} to its "
            "certificate."
        ) from None
    except requests.RequestException as error:
        raise _build_connection_error(url, type(error).__name__) from None


def supports_head_request(url: Url) -> bool:
    """Test whether the server accepts HEAD requests for a URL.

    Some signatures are valid only for GET. GDAL must then start a download to get the file size.

    Args:
        url: Request target, including any credentials.

    Returns:
        True if a HEAD request succeeds and returns `Content-Length`.
    """
    try:
        response = _get_session(os.getpid()).head(url.address, allow_redirects=True, timeout=TIMEOUT_S)
    except requests.RequestException:
        return False
    return response.ok and "Content-Length" in response.headers


def get_ca_bundle_path() -> str | None:
    """Return the certificate file that the environment specifies for TLS verification, or None for the default."""
    return os.environ.get(_get_ca_bundle_variable()) or None


def _get_ca_bundle_variable() -> str:
    return next(filter(os.environ.get, CA_BUNDLE_VARIABLES), CA_BUNDLE_VARIABLES[-1])


@cache
def _get_session(process_id: int) -> requests.Session:
    """Return the session of a process. `process_id` is the cache key, so a forked child inherits no sockets."""
    session = requests.Session()
    for prefix in ("http://", "https://"):
        session.mount(prefix, HTTPAdapter(pool_maxsize=MAX_CONCURRENT_REQUESTS))
    return session


def _build_connection_error(url: Url, cause: str) -> TransientError:
    return TransientError(
        f"The connection to {url} failed {len(RETRY_DELAYS_S) + 1} times ({cause}). "
        "Check the address and the network, and repeat the command: finished work is kept."
    )


def _check_status(url: Url, response: requests.Response) -> None:
    status_code = response.status_code
    if status_code < 300:
        return
    retry_after_s = _parse_retry_after(response)
    is_quota_exhausted = status_code in (403, 429) and response.headers.get("X-RateLimit-Remaining") == "0"
    if is_quota_exhausted and (reset_time := response.headers.get("X-RateLimit-Reset", "")).isdecimal():
        retry_after_s = max(retry_after_s, int(reset_time) - time.time())  # GitHub sends a Unix time
    if status_code in RETRYABLE_STATUS_CODES or (status_code == 403 and (is_quota_exhausted or retry_after_s)):
        if retry_after_s > MAX_RETRY_AFTER_S:
            raise DmgbenchError(
                f"The server of {url} is rate limiting requests (HTTP {status_code}). Repeat the command in "
                f"{math.ceil(retry_after_s / 60)} minutes: finished work is kept."
            )
        is_rate_limited = status_code in (403, 429)
        error = _build_connection_error(url, f"HTTP {status_code}{', rate limit exceeded' * is_rate_limited}")
        error.retry_after_s = retry_after_s
        raise error
    if status_code in (401, 403):
        raise UnavailableFileError(
            f"The server denied access to {url} (HTTP {status_code}). Check the address and its password, token or "
            "signature, which may have expired, and put the URL in quotes."
        )
    raise UnavailableFileError(f"The server has no file at {url} (HTTP {status_code}). Check the address.")


def _parse_retry_after(response: requests.Response) -> float:
    with suppress(InvalidHeader):
        return Retry().get_retry_after(response.raw) or 0
    return 0
