"""The overwrite policy for the output files of all commands.

A file is replaced only if its SHA-256 equals the one that was recorded when dmgbench wrote it. Any other file is first
renamed to a backup. `RunDirectory` stores the checksums of a job's files; the cache directory stores all others.
"""

import hashlib
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import msgspec

from dmgbench.core.errors import BackupWarning, DmgbenchError
from dmgbench.core.files import compute_sha256, get_cache_directory, write_atomically, write_json
from dmgbench.core.text_formatting import format_truncated_list

UNVERIFIED_BACKUP_DIRECTORY_NAME = "previous-outputs"
SQLITE_SIDECAR_SUFFIXES = ("-wal", "-shm")  # an editor keeps a GeoPackage's pending changes in these files
MAX_LISTED_BACKUPS = 5

type Checksums = dict[str, str | None]  # by path relative to the output directory
type Backup = tuple[str, str]  # the original path and the new path, relative to the output directory


@dataclass
class OutputWriter:
    """Writes files into a directory without destroying user data. It is picklable, so workers compute the checksums.

    Attributes:
        directory: The output directory.
        checksums: The SHA-256 of each file as dmgbench last wrote it, by relative path. It is None for a file that an
            earlier release or an interrupted job recorded without a checksum. Each write updates it.
        backups: The files that were renamed.
    """

    directory: Path
    checksums: Checksums = field(default_factory=dict)
    backups: list[Backup] = field(default_factory=list)

    @contextmanager
    def open(self, path: Path) -> Iterator[Path]:
        """Write a file atomically, and record its checksum.

        Args:
            path: The destination file, inside `directory`.

        Yields:
            The temporary path to write to.

        Raises:
            DmgbenchError: If the file cannot be written.
        """
        with write_atomically(path) as temporary_path:
            yield temporary_path
            checksum = compute_sha256(temporary_path)
            self.back_up_if_modified(path, checksum)
        self.checksums[get_relative_name(path, self.directory)] = checksum

    def write_bytes(self, path: Path, content: bytes) -> None:
        """Write bytes to a file atomically, and record their checksum.

        Args:
            path: The destination file, inside `directory`.
            content: The bytes to write.

        Raises:
            DmgbenchError: If the file cannot be written.
        """
        with self.open(path) as temporary_path:
            temporary_path.write_bytes(content)

    def back_up_if_modified(self, path: Path, new_checksum: str | None = None) -> None:
        """Rename a non-empty file, unless it matches its recorded checksum or `new_checksum` and has no SQLite sidecar.

        Args:
            path: The file that is about to be replaced or deleted, inside `directory`.
            new_checksum: The SHA-256 of the content that will replace it, if known.

        Raises:
            OSError: If the file cannot be read or renamed.
        """
        if not path.is_file() or not path.stat().st_size:
            return
        relative_name = get_relative_name(path, self.directory)
        sidecar_suffixes = [suffix for suffix in SQLITE_SIDECAR_SUFFIXES if Path(f"{path}{suffix}").exists()]
        if not sidecar_suffixes and compute_sha256(path) in (self.checksums.get(relative_name), new_checksum):
            return
        is_unverified = relative_name in self.checksums and self.checksums[relative_name] is None
        base_path = (
            path.parent / UNVERIFIED_BACKUP_DIRECTORY_NAME / path.name
            if is_unverified
            else path.with_stem(f"{path.stem}-edited")
        )
        candidate_paths = (base_path.with_stem(f"{base_path.stem}-{number}") for number in count(1))
        backup_path = next(candidate_path for candidate_path in candidate_paths if not os.path.lexists(candidate_path))
        backup_path.parent.mkdir(exist_ok=True)
        for suffix in ("", *sidecar_suffixes):
            Path(f"{path}{suffix}").rename(f"{backup_path}{suffix}")
        self.backups.append((relative_name, get_relative_name(backup_path, self.directory)))


def get_relative_name(path: Path, directory: Path) -> str:
    """Return the key under which a file's checksum is recorded.

    Args:
        path: A file inside `directory`.
        directory: The output directory.

    Returns:
        The relative path in POSIX form.
    """
    return "/".join(path.parts[len(directory.parts) :])  # several times faster than `Path.relative_to`


def warn_about_backups(directory: Path, backups: Sequence[Backup]) -> None:
    """Issue a `BackupWarning` if any files were renamed.

    Args:
        directory: The output directory.
        backups: `(original, new)` path pairs, relative to `directory`.
    """
    if backups:
        rename_list_text = format_truncated_list(
            [f"{name} to {new_name}" for name, new_name in backups], MAX_LISTED_BACKUPS
        )
        message = f"Files in {directory} that may have user edits were renamed, not replaced: {rename_list_text}."
        # `catch_warnings` on concurrent threads, as in the vector readers, can leave an "ignore" filter installed.
        with warnings.catch_warnings(action="always", category=BackupWarning):
            warnings.warn(message, BackupWarning, stacklevel=2)


@contextmanager
def open_output_writer(directory: Path, record_name: str = "") -> Iterator[OutputWriter]:
    """Open a writer for a directory that has no run record. Its checksums are recorded in the user's cache.

    Args:
        directory: The output directory.
        record_name: Distinguishes the records of commands that write to `directory` concurrently.

    Yields:
        The writer. If it renames files, a `BackupWarning` is issued on exit.
    """
    record_key = hashlib.sha256(bytes(directory.resolve() / record_name)).hexdigest()
    record_path, writer = get_cache_directory() / ".output-checksums" / record_key, OutputWriter(directory)
    with suppress(OSError, msgspec.DecodeError):
        writer.checksums = msgspec.json.decode(record_path.read_bytes(), type=Checksums)
    try:
        yield writer
    finally:
        with suppress(DmgbenchError, UnicodeEncodeError):  # without a record, the next write renames the files
            write_json(record_path, writer.checksums, indent=False)
        warn_about_backups(directory, writer.backups)


@contextmanager
def write_output_file(path: Path) -> Iterator[Path]:
    """Atomically write a single output file, such as that of `--json`, with `open_output_writer`.

    Args:
        path: The destination file.

    Yields:
        The temporary path to write to, in the same directory and with the same suffix.

    Raises:
        DmgbenchError: If the file cannot be written.
    """
    with open_output_writer(path.parent, path.name) as writer, writer.open(path) as temporary_path:
        yield temporary_path
