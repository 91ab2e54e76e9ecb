"""A model's directory in the user's cache. Its weights are valid only after the manifest has been written."""

from pathlib import Path

import msgspec
from msgspec import Struct

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import compute_sha256, get_cache_directory, write_json


class AssetRecord(Struct, frozen=True):
    """Source and checksum of a downloaded asset."""

    url: str
    size_bytes: int
    sha256: str
    published_checksum: str | None  # verified against the download; None if no checksum is published


class CachedFile(Struct, frozen=True):
    size_bytes: int
    sha256: str
    modified_ns: int

    @classmethod
    def from_path(cls, path: Path) -> "CachedFile":
        """Record the size, checksum and modification time of a file.

        Args:
            path: Existing file.

        Returns:
            The manifest entry that `matches_file` verifies.
        """
        return cls(path.stat().st_size, compute_sha256(path), path.stat().st_mtime_ns)

    def matches_file(self, path: Path, force_checksum: bool) -> bool:
        """Check whether a file is unchanged since it was recorded.

        Args:
            path: File to check.
            force_checksum: Whether to verify the checksum even if the modification time is unchanged.

        Returns:
            False if the file is missing or has changed.
        """
        if not path.is_file() or path.stat().st_size != self.size_bytes:
            return False
        return (not force_checksum and path.stat().st_mtime_ns == self.modified_ns) or compute_sha256(
            path
        ) == self.sha256


class Manifest(Struct, frozen=True):
    """The contents of `receipt.json`: the downloaded assets and the resulting weight files, each by name."""

    licence: str
    assets: dict[str, AssetRecord]
    files: dict[str, CachedFile]

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files.values())


class ModelCache:
    def __init__(self, model_name: str) -> None:
        self.name, self.directory = model_name, get_cache_directory() / model_name
        self.weights_directory, self.staging_directory = self.directory / "weights", self.directory / "incoming"
        self.manifest_path, self.lock_path = self.directory / "receipt.json", self.directory / ".lock"

    def read_manifest(self) -> Manifest | None:
        """Return the manifest, or None if it is missing or unreadable."""
        try:
            return msgspec.json.decode(self.manifest_path.read_bytes(), type=Manifest)
        except (OSError, msgspec.DecodeError):  # `download` repairs the cache or reports the cause
            return None

    def write_manifest(self, manifest: Manifest) -> None:
        """Write the manifest atomically, which marks the download as complete.

        Args:
            manifest: Downloaded assets and cached files.
        """
        write_json(self.manifest_path, manifest)

    def find_corrupt_files(self, manifest: Manifest, force_checksum: bool = False) -> list[Path]:
        """Find the cached files that are missing or have changed.

        Args:
            manifest: Expected files.
            force_checksum: Whether to also hash files whose modification time is unchanged.

        Returns:
            The paths of those files.
        """
        cached_files_by_path = {
            self.weights_directory / name: cached_file for name, cached_file in manifest.files.items()
        }
        return [
            path
            for path, cached_file in cached_files_by_path.items()
            if not cached_file.matches_file(path, force_checksum)
        ]

    def find_weights(self) -> Path | None:
        """Locate the cached weights, in the form that `--weights` accepts.

        Returns:
            The single weights file, the directory of an ensemble, or None if the model has not been downloaded.

        Raises:
            DmgbenchError: If a cached file is missing or has changed.
        """
        if not (manifest := self.read_manifest()):
            return None
        if corrupt_files := self.find_corrupt_files(manifest):
            raise DmgbenchError(
                f"{corrupt_files[0]} is missing, or has changed since it was downloaded. Run `dmgbench download "
                f"{self.name}` again."
            )
        return (
            self.weights_directory / next(iter(manifest.files)) if len(manifest.files) == 1 else self.weights_directory
        )
