"""Extraction of checkpoints from single-part and multi-part tar and zip archives."""

import gzip
import io
import itertools
import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from dmgbench.core.errors import DmgbenchError
from dmgbench.models.published.resumable_download import check_disk_space

BUFFER_BYTES = 1 << 20
_PART_SUFFIX = re.compile(r"[-._](part[-._]?)?(a[a-z]|\d+)$")  # part suffixes of `split` and 7-Zip
_CORRUPTION_ERRORS = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError)
type _Member = tuple[str, int, IO[bytes]]  # path, size in bytes, content


def group_archive_parts(paths: Iterable[Path]) -> list[list[Path]]:
    """Group files by the archive that they belong to.

    Args:
        paths: Archives and archive parts.

    Returns:
        The parts of each archive, in concatenation order.
    """
    parts_by_archive: dict[str, list[Path]] = {}
    for path in sorted(paths, key=lambda path: (len(path.name), path.name)):  # sorts part 9 before part 10
        parts_by_archive.setdefault(_PART_SUFFIX.sub("", path.name), []).append(path)
    return list(parts_by_archive.values())


def extract_archive(
    part_paths: list[Path], should_extract: Callable[[str], bool], output_directory: Path
) -> Iterator[str]:
    """Extract the selected regular files of an archive, without their directory structure.

    Args:
        part_paths: Archive parts in concatenation order.
        should_extract: Predicate on the base name of a member.
        output_directory: Existing destination directory.

    Yields:
        The name of each extracted file.

    Raises:
        DmgbenchError: If disk space is insufficient, or the archive is corrupt. The parts of a corrupt archive are
            deleted.
    """
    try:
        with io.BufferedReader(_ConcatenatedFile(part_paths), BUFFER_BYTES) as archive:
            for member_path, size_bytes, member_file in _iter_members(archive):
                if should_extract(file_name := PurePosixPath(member_path).name):
                    check_disk_space(output_directory, size_bytes)
                    with (output_directory / file_name).open("wb") as output_file:
                        shutil.copyfileobj(member_file, output_file, BUFFER_BYTES)
                    yield file_name
    except _CORRUPTION_ERRORS as error:
        for part_path in part_paths:
            part_path.unlink()
        raise DmgbenchError(
            f"The downloaded archive that starts with {part_paths[0].name} is corrupt ({error}) and was deleted. "
            "Repeat the command, or use another --mirror."
        ) from error


def _iter_members(archive: "io.BufferedReader[Any]") -> Iterator[_Member]:
    """Yield the members of `archive` if it is a zip or tar file. Any other format yields no members."""
    header = archive.peek(tarfile.BLOCKSIZE)
    if header.startswith(b"PK"):
        with zipfile.ZipFile(archive) as zip_file:
            for zip_entry in zip_file.infolist():
                with zip_file.open(zip_entry) as zip_member_file:
                    yield zip_entry.filename, zip_entry.file_size, zip_member_file
    elif header.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ")) or header[257:262] == b"ustar":
        with tarfile.open(fileobj=archive) as tar_file:
            for member in tar_file:
                if member.isfile() and (member_file := tar_file.extractfile(member)):
                    yield member.name, member.size, member_file
            while tar_file.fileobj.read(BUFFER_BYTES):  # gzip verifies its CRC only at the end of the stream
                pass


class _ConcatenatedFile(io.RawIOBase):
    """Reads archive parts as one file. Concatenating them on disk would double the space required."""

    def __init__(self, part_paths: list[Path]) -> None:
        self.parts, self.position = part_paths, 0
        self.start_offsets = [0, *itertools.accumulate(part_path.stat().st_size for part_path in part_paths)]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, (0, self.position, self.start_offsets[-1])[whence] + offset)
        return self.position

    def readinto(self, buffer: Any) -> int:
        part_index = bisect_right(self.start_offsets, self.position) - 1
        if part_index == len(self.parts):
            return 0
        with self.parts[part_index].open("rb", buffering=0) as part_file:
            part_file.seek(self.position - self.start_offsets[part_index])
            byte_count = part_file.readinto(buffer) or 0
        self.position += byte_count
        return byte_count
