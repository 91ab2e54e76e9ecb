"""Download of a published model's weights into the user's cache."""

import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, Timeout

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import BYTES_PER_MEGABYTE, compute_sha256
from dmgbench.core.progress import Progress, ignore_progress, track_progress
from dmgbench.data.http_client import call_with_retries
from dmgbench.models.catalog import MODELS
from dmgbench.models.published.archives import extract_archive, group_archive_parts
from dmgbench.models.published.cache import AssetRecord, CachedFile, Manifest, ModelCache
from dmgbench.models.published.hosts import RemoteFile, list_assets, probe_asset, resolve_download_url
from dmgbench.models.published.release import Release
from dmgbench.models.published.resumable_download import (
    check_disk_space,
    compute_git_blob_id,
    download_file,
    get_file_size,
    get_partial_path,
)

UNPACKED_SIZE_RATIO = 1.1  # extracted size / archive size; weights are nearly incompressible


@dataclass(frozen=True)
class DownloadResult:
    """The result of `download`.

    Attributes:
        weights_directory: Directory that contains the weights.
        manifest: Manifest of the downloaded assets and their checksums.
        manifest_path: Path of the manifest.
        fetched: False if all files were already cached and intact.
    """

    weights_directory: Path
    manifest: Manifest
    manifest_path: Path
    fetched: bool


def download(name: str, *, mirror: str | None = None, progress: Progress = ignore_progress) -> DownloadResult:
    """Download a published model's weights, or verify and repair the cached files.

    Repeat the call to resume an interrupted download. The `DMGBENCH_CACHE` environment variable overrides the location
    of the cache.

    Args:
        name: Name of a published model, such as "xview2-1". `dmgbench models` lists them.
        mirror: Base URL of a mirror, which serves `https://HOST/PATH` at `mirror/HOST/PATH`. None uses the
            `DMGBENCH_MIRROR` environment variable, if it is set.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        The location and manifest of the weights.

    Raises:
        DmgbenchError: If the model has no downloadable weights, a transfer or checksum verification fails, the
            release is incomplete, a checkpoint does not load, or the cache is not writable or has too little free
            space.
    """
    release, model_cache = get_release(name), ModelCache(name)
    try:
        model_cache.weights_directory.mkdir(parents=True, exist_ok=True)
        with _acquire_cache_lock(model_cache, progress):
            previous_manifest = model_cache.read_manifest()
            corrupt_paths = (
                model_cache.find_corrupt_files(previous_manifest, force_checksum=True) if previous_manifest else []
            )
            if previous_manifest and not corrupt_paths:
                _validate_checkpoints(model_cache, previous_manifest)
                return DownloadResult(
                    model_cache.weights_directory, previous_manifest, model_cache.manifest_path, fetched=False
                )
            for path in corrupt_paths:
                path.unlink(missing_ok=True)
            manifest = _ReleaseDownloader(release, model_cache, previous_manifest, progress).fetch_files(
                list_remote_files(name, mirror=mirror)
            )
    except OSError as error:
        raise DmgbenchError(
            f"Cannot write to {model_cache.directory}: {error.strerror or error}. "
            "Set DMGBENCH_CACHE to a writable directory with free space."
        ) from error
    return DownloadResult(model_cache.weights_directory, manifest, model_cache.manifest_path, fetched=True)


def _acquire_cache_lock(model_cache: ModelCache, progress: Progress) -> AcquireReturnProxy:
    """Acquire the cache's file lock, waiting for any concurrent download of the same model."""
    lock = FileLock(model_cache.lock_path)
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        progress(f"Waiting for another download of {model_cache.name}", 0, 1)
        return lock.acquire()


def _validate_checkpoints(model_cache: ModelCache, manifest: Manifest) -> None:
    """Load each checkpoint, unless published checksums identify all assets. An unreadable file is deleted."""
    if all(asset_record.published_checksum for asset_record in manifest.assets.values()):
        return
    from dmgbench.models.runtime.weight_files import read_state_dict

    for path in (model_cache.weights_directory / name for name in manifest.files):
        try:
            read_state_dict(path, ())
        except DmgbenchError as error:
            model_cache.manifest_path.unlink(missing_ok=True)  # its checksums must not reject the correct file later
            path.unlink()
            raise DmgbenchError(
                f"The downloaded weights of {model_cache.name} do not load, and were deleted. "
                f"Repeat the command, or use another --mirror. Cause: {error}"
            ) from error


def get_release(model_name: str) -> Release:
    """Look up the weights release of a published model.

    Args:
        model_name: Name of a published model, such as "xview2-1".

    Returns:
        The model's release.

    Raises:
        DmgbenchError: If the model is unknown or has no downloadable weights.
    """
    model_entry = MODELS.get(model_name)
    if model_entry and model_entry.release:
        return model_entry.release
    if model_entry:
        cause = "its weights are bundled with dmgbench" if model_entry.weights else model_entry.weights_instructions
    else:
        cause = "no model has that name"
    downloadable_names = ", ".join(named_model.name for named_model in MODELS.values() if named_model.release)
    raise DmgbenchError(f"Cannot download {model_name}: {cause}. Choose from {downloadable_names}.")


def list_remote_files(model_name: str, *, mirror: str | None = None) -> list[RemoteFile]:
    """Query the host for the files that `download` would fetch.

    Args:
        model_name: Name of a published model, such as "xview2-1".
        mirror: Base URL of a mirror. None uses the `DMGBENCH_MIRROR` environment variable, if it is set.

    Returns:
        The URL and size of each file.

    Raises:
        DmgbenchError: If the model has no downloadable weights, or a request fails.
    """
    release, mirror = get_release(model_name), mirror or os.environ.get("DMGBENCH_MIRROR")
    return [
        call_with_retries(partial(probe_asset, asset, resolve_download_url(f"{release.base_url}/{asset.name}", mirror)))
        for asset in list_assets(release, mirror)
    ]


@dataclass
class _ReleaseDownloader:
    release: Release
    cache: ModelCache
    previous_manifest: Manifest | None
    progress: Progress
    _reported_megabytes: int = -1

    def fetch_files(self, remote_files: Sequence[RemoteFile]) -> Manifest:
        """Download, verify and extract `remote_files`, then write the manifest.

        Args:
            remote_files: The release's assets.

        Returns:
            The manifest of the cached files.

        Raises:
            DmgbenchError: If disk space is insufficient, a transfer or checksum verification fails, or a checkpoint
                is missing, duplicated or unreadable.
        """
        self._prepare_disk_space(remote_files)
        total_bytes, records_by_asset_name = (
            sum(remote_file.size_bytes for remote_file in remote_files),
            dict[str, AssetRecord](),
        )
        for remote_file in remote_files:
            completed_bytes = sum(asset_record.size_bytes for asset_record in records_by_asset_name.values())
            records_by_asset_name[remote_file.asset.name] = self._download_file(
                remote_file, completed_bytes, total_bytes
            )
        checkpoint_names = [name for name in records_by_asset_name if self.release.is_checkpoint(name)]
        checkpoint_names += self._extract_archives(
            [self.cache.staging_directory / name for name in records_by_asset_name if name not in checkpoint_names]
        )
        if missing_names := self.release.find_missing_checkpoints(checkpoint_names):
            raise DmgbenchError(
                f"The files of {self.release.page_url} lack {', '.join(missing_names)}, "
                "or are not tar or zip archives. "
                f"They remain in {self.cache.directory}. "
                "Extract the checkpoints, and pass their directory to --weights."
            )
        records_by_file_name = {
            name: CachedFile.from_path(self.cache.weights_directory / name) for name in checkpoint_names
        }
        manifest = Manifest(MODELS[self.cache.name].licence, records_by_asset_name, records_by_file_name)
        _validate_checkpoints(self.cache, manifest)
        self.cache.write_manifest(manifest)
        shutil.rmtree(self.cache.staging_directory)
        return manifest

    def _get_target_path(self, remote_file: RemoteFile) -> Path:
        asset_name = remote_file.asset.name
        return (
            self.cache.weights_directory if self.release.is_checkpoint(asset_name) else self.cache.staging_directory
        ) / asset_name

    def _prepare_disk_space(self, remote_files: Sequence[RemoteFile]) -> None:
        self.cache.staging_directory.mkdir(exist_ok=True)
        partial_paths = [get_partial_path(remote_file, self.cache.staging_directory) for remote_file in remote_files]
        for stale_path in set(self.cache.staging_directory.glob("*.partial")) - set(partial_paths):
            stale_path.unlink()
        archive_bytes = sum(
            remote_file.size_bytes
            for remote_file in remote_files
            if not self.release.is_checkpoint(remote_file.asset.name)
        )
        existing_bytes = sum(map(get_file_size, [*partial_paths, *self.cache.weights_directory.iterdir()]))
        existing_bytes += sum(
            get_file_size(self.cache.staging_directory / remote_file.asset.name) for remote_file in remote_files
        )
        check_disk_space(
            self.cache.directory,
            sum(remote_file.size_bytes for remote_file in remote_files)
            + UNPACKED_SIZE_RATIO * archive_bytes
            - existing_bytes,
        )

    def _download_file(self, remote_file: RemoteFile, completed_bytes: int, total_bytes: int) -> AssetRecord:
        downloaded_path = target_path = self._get_target_path(remote_file)
        if get_file_size(target_path) != remote_file.size_bytes:
            downloaded_path = download_file(
                remote_file,
                self.cache.staging_directory,
                lambda received_bytes: self._report_progress(completed_bytes + received_bytes, total_bytes),
            )
        asset_record = AssetRecord(
            str(remote_file.url),
            get_file_size(downloaded_path),
            compute_sha256(downloaded_path),
            remote_file.asset.checksum,
        )
        self._verify_checksum(remote_file, asset_record, downloaded_path)
        downloaded_path.replace(target_path)
        return asset_record

    def _report_progress(self, completed_bytes: int, total_bytes: int) -> None:
        completed_megabytes, total_megabytes = (
            math.ceil(byte_count / BYTES_PER_MEGABYTE) for byte_count in (completed_bytes, total_bytes)
        )
        if completed_megabytes != self._reported_megabytes:
            self._reported_megabytes = completed_megabytes
            self.progress(f"Downloading {self.cache.name}, in MB", completed_megabytes, total_megabytes)

    def _verify_checksum(self, remote_file: RemoteFile, asset_record: AssetRecord, downloaded_path: Path) -> None:
        previous_record = self.previous_manifest.assets.get(remote_file.asset.name) if self.previous_manifest else None
        if expected_checksum := remote_file.asset.checksum:
            explanation = "as published. Repeat the command, or use a different --mirror"
        elif previous_record:
            expected_checksum = f"sha256:{previous_record.sha256}"
            explanation = f"as first downloaded. If the file was replaced upstream, delete {self.cache.directory}"
        else:
            return
        actual_checksum = (
            f"git:{compute_git_blob_id(downloaded_path)}"
            if expected_checksum.startswith("git:")
            else f"sha256:{asset_record.sha256}"
        )
        if actual_checksum != expected_checksum:
            downloaded_path.unlink()
            raise DmgbenchError(
                f"{remote_file.url} was discarded: its checksum is {actual_checksum}, "
                f"not {expected_checksum} {explanation}."
            )

    def _extract_archives(self, archive_paths: list[Path]) -> list[str]:
        if not archive_paths:
            return []
        extracted_names = (
            name
            for part_paths in group_archive_parts(archive_paths)
            for name in extract_archive(part_paths, self.release.is_checkpoint, self.cache.weights_directory)
        )
        checkpoint_names = list(
            track_progress(
                extracted_names, f"Unpacking {self.cache.name}", len(self.release.checkpoints), self.progress
            )
        )
        if len(set(checkpoint_names)) < len(checkpoint_names):
            raise DmgbenchError(
                f"The archives in {self.cache.staging_directory} contain "
                f"{max(checkpoint_names, key=checkpoint_names.count)} twice. "
                "Extract them manually, and pass the correct directory to --weights."
            )
        return checkpoint_names
