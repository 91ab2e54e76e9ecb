"""Atomic file writes, path validation and file change detection."""

import hashlib
import math
import os
import secrets
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

import msgspec
import platformdirs

from dmgbench.core.errors import DmgbenchError

BYTES_PER_MEGABYTE = 10**6


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Write a file through a temporary path that is renamed only if the block succeeds.

    Args:
        path: The destination file. Missing parent directories are created.

    Yields:
        A temporary dotfile path in the same directory, with the same suffix.

    Raises:
        DmgbenchError: If `path` exists and is not a regular file, or if an `OSError` occurs.
    """
    try:
        temporary_path = _create_temporary_path(path)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise build_write_error(path, error) from error


def _create_temporary_path(path: Path) -> Path:
    """Create the parent directory of `path`, and return a random dotfile path in it."""
    if path.exists() and not path.is_file():  # a rename would replace a device file such as /dev/null
        file_type = "a directory" if path.is_dir() else "a device or pipe"
        raise DmgbenchError(f"Cannot write {path}: it is {file_type}. Specify the path of a regular file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError) as error:
        blocking_path = next((parent for parent in path.parents if parent.is_file()), path.parent)
        raise DmgbenchError(
            f"Cannot write into {blocking_path}: it is not a directory. Choose another path."
        ) from error
    return path.with_name(f".partial-{secrets.token_hex(4)}{path.suffix}")


def build_read_error(error: OSError) -> DmgbenchError:
    """Build the user-facing error for a failed read.

    Args:
        error: The OS error, with its `filename` set.

    Returns:
        An error that names the file, the cause and the fix.
    """
    return DmgbenchError(f"Cannot read {error.filename}: {error.strerror}. Check the path and its permissions.")


def build_write_error(path: Path, error: OSError) -> DmgbenchError:
    """Build the user-facing error for a failed write.

    Args:
        path: The destination file.
        error: The OS error.

    Returns:
        An error that names the file, the cause and the fix.
    """
    return DmgbenchError(
        f"Cannot write {path}: {error.strerror or error}. Choose a writable directory with free space."
    )


def write_bytes(path: Path, content: bytes) -> None:
    """Write bytes to a file atomically.

    Args:
        path: The destination file.
        content: The bytes to write.

    Raises:
        DmgbenchError: If the file cannot be written.
    """
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, value: object, indent: bool = True) -> None:
    """Write a value to a JSON file atomically.

    Args:
        path: The destination file.
        value: A value that msgspec can encode.
        indent: Whether to pretty-print the JSON.

    Raises:
        DmgbenchError: If the file cannot be written.
    """
    json_bytes = msgspec.json.encode(value)
    write_bytes(path, (msgspec.json.format(json_bytes) if indent else json_bytes) + b"\n")


def get_cache_directory() -> Path:
    """Return the directory in the `DMGBENCH_CACHE` environment variable, or the user's default cache directory."""
    cache_directory = os.environ.get("DMGBENCH_CACHE") or platformdirs.user_cache_dir("dmgbench", appauthor=False)
    return Path(cache_directory).expanduser().absolute()


def check_accessible(path: Path) -> None:
    """Raise the OS error, if any, that makes `path` appear to be missing.

    Since Python 3.14, `Path.exists`, `Path.is_file` and `Path.is_dir` return False on every `OSError`.

    Args:
        path: The path that the caller is about to report as missing.

    Raises:
        OSError: If `stat` fails for a reason other than a missing path, such as EACCES or ENAMETOOLONG.
    """
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):  # ValueError: a NUL byte in `path`
        path.stat()


def check_writable(path: Path) -> None:
    """Check that a file can be written, so that a long-running job fails early.

    Args:
        path: The destination file. Missing parent directories are created.

    Raises:
        DmgbenchError: If `path` is not valid UTF-8 or cannot be written.
    """
    check_path_encoding(path)
    try:
        probe_path = _create_temporary_path(path)
        probe_path.touch()
        probe_path.unlink()
    except OSError as error:
        raise build_write_error(path, error) from error


def check_path_encoding(path: Path) -> None:
    """Check that a path can be encoded as UTF-8, which JSON records require.

    Args:
        path: Absolute or relative path that a record will store.

    Raises:
        DmgbenchError: If the absolute path contains undecodable bytes.
    """
    try:
        str(path.absolute()).encode()
    except UnicodeEncodeError as error:
        raise DmgbenchError(
            f"The path {error.object!a} is not UTF-8 text. Rename it, or run in a UTF-8 locale."
        ) from error


def compute_sha256(*paths: Path) -> str:
    """Compute the SHA-256 checksum of one or more files.

    Args:
        *paths: The files to hash.

    Returns:
        The hexadecimal digest of a single file, or the digest of several files' concatenated digests.

    Raises:
        OSError: If a file cannot be read.
    """
    if len(paths) != 1:
        return hashlib.sha256("".join(map(compute_sha256, paths)).encode()).hexdigest()
    with paths[0].open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_file_signatures(*paths: Path) -> list[tuple[int, int]]:
    """Return signatures that change when any of the files is rewritten or removed.

    Args:
        *paths: The files to inspect. Missing files are skipped.

    Returns:
        One `(size_bytes, mtime_ns)` tuple for each existing file.
    """
    file_stats = [path.stat() for path in paths if path.exists()]
    return [(file_stat.st_size, file_stat.st_mtime_ns) for file_stat in file_stats]


def format_megabytes(size_bytes: float) -> str:
    """Format a size in megabytes, rounded up.

    Args:
        size_bytes: The size in bytes.

    Returns:
        A string such as "1,200 MB".
    """
    return f"{math.ceil(size_bytes / BYTES_PER_MEGABYTE):,} MB"


def compute_shortest_unique_names(paths: Sequence[PurePath], reserved_names: Collection[str] = ()) -> list[str]:
    """Compute the shortest unique trailing part of each path.

    Args:
        paths: File paths whose final components may collide.
        reserved_names: Names that are already in use.

    Returns:
        For each path, its file name with as many parent directories as make it unique, in POSIX form.
    """

    def list_trailing_paths(path: PurePath) -> list[str]:
        return [PurePath(*path.parts[-depth:]).as_posix() for depth in range(1, len(path.parts) + 1)]

    name_counts = Counter([*reserved_names, *(name for path in set(paths) for name in list_trailing_paths(path))])
    return [
        next((name for name in list_trailing_paths(path) if name_counts[name] == 1), path.as_posix()) for path in paths
    ]
