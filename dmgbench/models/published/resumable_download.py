"""Resumable file downloads. pooch is not used because it restarts an interrupted download from the beginning."""

import hashlib
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import format_megabytes
from dmgbench.data.http_client import PARTIAL_CONTENT, TransientError, call_with_retries, stream_url
from dmgbench.models.published.hosts import RemoteFile, probe_asset

CHUNK_BYTES = 1 << 16
type ByteProgressCallback = Callable[[int], None]  # receives the number of bytes of the file downloaded so far


def get_partial_path(remote_file: RemoteFile, staging_directory: Path) -> Path:
    """Return the path of an incomplete download.

    Args:
        remote_file: File being downloaded.
        staging_directory: Directory that holds incomplete downloads.

    Returns:
        A path that includes the server's file version, so that bytes of different versions are never concatenated.
    """
    return staging_directory / f"{remote_file.asset.name}.{remote_file.version[:16]}.partial"


def get_file_size(path: Path) -> int:
    """Return the size of a file.

    Args:
        path: File to inspect.

    Returns:
        The size in bytes, or 0 if `path` is not a file.
    """
    return path.stat().st_size if path.is_file() else 0


def download_file(remote_file: RemoteFile, staging_directory: Path, on_progress: ByteProgressCallback) -> Path:
    """Download a file, resuming any partial download. Only attempts without progress count toward the retry limit.

    Args:
        remote_file: File to download.
        staging_directory: Directory that holds the `.partial` file between attempts.
        on_progress: Called with the number of bytes downloaded so far.

    Returns:
        The path of the complete file, which still has its `.partial` name.

    Raises:
        DmgbenchError: If a request fails permanently or the retry limit is reached.
    """
    while not (
        completed_path := call_with_retries(partial(_attempt_download, remote_file, staging_directory, on_progress))
    ):
        pass
    return completed_path


def _attempt_download(
    expected_file: RemoteFile, staging_directory: Path, on_progress: ByteProgressCallback
) -> Path | None:
    remote_file = probe_asset(expected_file.asset, expected_file.url)
    partial_path = get_partial_path(remote_file, staging_directory)
    initial_size_bytes = get_file_size(partial_path)
    try:
        if initial_size_bytes < remote_file.size_bytes:
            _download_remaining_bytes(remote_file, partial_path, on_progress)
    except TransientError:
        if get_file_size(partial_path) <= initial_size_bytes or remote_file != expected_file:
            raise
    return partial_path if get_file_size(partial_path) >= remote_file.size_bytes else None


def _download_remaining_bytes(remote_file: RemoteFile, partial_path: Path, on_progress: ByteProgressCallback) -> None:
    start_offset = get_file_size(partial_path)
    with (
        stream_url(remote_file.url, range(start_offset, remote_file.size_bytes)) as response,
        partial_path.open("r+b" if start_offset else "wb") as file,
    ):
        file.seek(start_offset if response.status_code == PARTIAL_CONTENT else 0)  # a server may ignore the range
        for chunk in response.iter_content(CHUNK_BYTES):
            file.write(chunk)
            on_progress(file.tell())
        if file.tell() != remote_file.size_bytes:
            file.truncate(0)
            raise TransientError(
                f"{remote_file.url} did not have the size that the server reported, {remote_file.size_bytes} bytes. "
                "Repeat the command."
            )


def compute_git_blob_id(path: Path) -> str:
    """Compute the Git blob ID of a file.

    Args:
        path: File to hash.

    Returns:
        The hexadecimal SHA-1 of the blob header and content.
    """
    header = f"blob {get_file_size(path)}\0".encode()
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha1(header)).hexdigest()


def check_disk_space(directory: Path, required_bytes: float) -> None:
    """Check that a file system has at least `required_bytes` free.

    Args:
        directory: Existing directory on that file system.
        required_bytes: Minimum free space, in bytes.

    Raises:
        DmgbenchError: If the free space is less than `required_bytes`.
    """
    if (free_bytes := shutil.disk_usage(directory).free) < required_bytes:
        raise DmgbenchError(
            f"{directory} has {format_megabytes(free_bytes)} free, and needs {format_megabytes(required_bytes)}. "
            "Free disk space, or set DMGBENCH_CACHE to a directory on a larger disk."
        )
