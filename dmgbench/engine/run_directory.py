"""Output directories that resume the same job, protect the output of other jobs, and allow one run at a time."""

import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import filelock
import msgspec
from msgspec import Struct

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import check_writable, compute_sha256, write_json
from dmgbench.core.identity import compute_fingerprint, serialize_identity
from dmgbench.core.model_metadata import ModelCard
from dmgbench.core.output_files import Backup, Checksums, OutputWriter, get_relative_name, warn_about_backups
from dmgbench.engine.journal import Journal

RUN_RECORD_NAME, LOCK_FILE_NAME, WORK_DIRECTORY_PREFIX = ".dmgbench-run.jsonl", ".dmgbench.lock", ".dmgbench-work-"
MAX_VALUE_LENGTH = 80  # a longer serialized value is stored as its digest
LEGACY_RUN_RECORD_NAME = ".dmgbench-infer.jsonl"
STAGING_DIRECTORY_NAME, COMMITTED_DIRECTORY_NAME = ".dmgbench-staging", ".dmgbench-committed"
TRANSACTION_FILE_NAME = ".transaction.json"
CONTAINS_USER_DATA = "contains user data"  # recorded in place of a checksum, so that the file never matches it


class RunIdentity(Struct, frozen=True):
    """The inputs that a job's results depend on, under human-readable keys for error messages.

    Attributes:
        job: The values that define the job. If one differs, it is a different job, which is rejected.
        runtime_options: Other values that affect the results. If one differs, the job is rerun.
        is_reproducible: False if the model has no checksum, and so may have changed under the same name.
    """

    job: dict[str, str]
    runtime_options: dict[str, str] = msgspec.field(name="tuning")
    is_reproducible: bool = msgspec.field(default=True, name="repeatable")

    @classmethod
    def from_settings(
        cls,
        job_settings: dict[str, Any],
        model_card: ModelCard | None = None,
        runtime_options: dict[str, Any] | None = None,
    ) -> Self:
        """Build the identity of a job. Values are serialized with `serialize_identity`, and None values are omitted.

        Args:
            job_settings: The values that define the job.
            model_card: The model's card, if any. Its device is excluded, so that a run can resume on another device.
            runtime_options: The values whose change causes a rerun.

        Returns:
            The serialized job settings, model attributes and runtime options.

        Raises:
            TypeError: If `serialize_identity` does not support a value.
        """
        runtime_options = runtime_options or {}
        if model_card:
            job_settings = {"model": model_card.name, "weights": model_card.weights_sha256, **job_settings}
            runtime_options = {
                "precision": model_card.precision,
                "model description": model_card.settings_sha256,
                **runtime_options,
            }
        return cls(
            _serialize_values(job_settings),
            _serialize_values(runtime_options),
            is_reproducible=model_card is None or model_card.weights_sha256 is not None,
        )

    @property
    def digest(self) -> str:
        return _compute_short_digest(
            sorted(self.job.items()), sorted(self.runtime_options.items()), self.is_reproducible
        )


class _JobRecord(Struct, frozen=True):
    name: str
    identity: RunIdentity
    files: list[str]  # relative to the output directory
    finished: bool = False
    summary: Any = None
    checksums: Checksums = msgspec.field(default_factory=dict)


class _ChecksumRecord(Struct, frozen=True):
    """The checksums in any line of the run record. For each file, the last one applies."""

    checksums: Checksums


class _Transaction(Struct, frozen=True):
    checksums: Checksums  # of the new files
    merged_checksums: dict[str, str]  # of the existing files whose content the new files include


class RunDirectory:
    """An output directory with one or more named jobs, such as pairs or experiments.

    Use it as a context manager, which holds a file lock. Entering it raises `DmgbenchError` if the directory is
    locked, is not writable, or contains output from dmgbench 0.1. Leaving it issues a `BackupWarning` if files
    were renamed.

    Args:
        path: The directory, which is created if it does not exist.
        overwrite: Whether to replace existing output instead of resuming it or raising an error. Files that dmgbench
            did not write, or that were modified, are renamed even then.
    """

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path, self.overwrite = path, overwrite
        self._changed_options: set[str] = set()
        self._backups: list[Backup] = []
        self._journal = Journal(path / RUN_RECORD_NAME, _JobRecord)
        self._checksum_journal = Journal(path / RUN_RECORD_NAME, _ChecksumRecord)
        self._lock = filelock.FileLock(path / LOCK_FILE_NAME, blocking=False)

    def __enter__(self) -> Self:
        self._is_new_directory = not self.path.exists()
        if (self.path / LEGACY_RUN_RECORD_NAME).exists() and not self.overwrite and not self._journal.path.exists():
            raise DmgbenchError(
                f"{self.path} contains masks from dmgbench 0.1. Choose another directory, or add --overwrite."
            )
        check_writable(self._journal.path)
        try:
            self._lock.acquire()
        except filelock.Timeout as error:
            raise DmgbenchError(
                f"Another dmgbench process has locked {self.path}. Wait for it to exit, or choose another directory."
            ) from error
        self._entries = {job_record.name: job_record for job_record in self._journal.read()}
        for temporary_path in self.path.glob(".partial-*"):  # from an interrupted run
            temporary_path.unlink()
        self._checksums: Checksums = {
            file_name: None for job_record in self._entries.values() for file_name in job_record.files
        }
        for checksum_record in self._checksum_journal.read():
            self._checksums |= checksum_record.checksums
        shutil.rmtree(self.path / STAGING_DIRECTORY_NAME, ignore_errors=True)
        if (self.path / COMMITTED_DIRECTORY_NAME).exists():
            self._publish_committed_files()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        if self._is_new_directory and not self._journal.path.exists():  # no job started, so remove the directory
            with suppress(OSError):
                (self.path / LOCK_FILE_NAME).unlink(missing_ok=True)
                self.path.rmdir()
        warn_about_backups(self.path, self._backups)

    def resolve_identity(self, job_name: str, identity: RunIdentity, obsolete_option: str) -> RunIdentity:
        """Return a job's recorded identity, and so its digest, if it differs from `identity` only by an obsolete key.

        Args:
            job_name: Key of the job record.
            identity: The identity of the requested job.
            obsolete_option: A key of `runtime_options` that an earlier release recorded.

        Returns:
            The recorded identity if it is equivalent, otherwise `identity`.
        """
        recorded_identity = self._entries[job_name].identity if job_name in self._entries else identity
        runtime_options = {
            key: value for key, value in recorded_identity.runtime_options.items() if key != obsolete_option
        }
        return (
            recorded_identity
            if msgspec.structs.replace(recorded_identity, runtime_options=runtime_options) == identity
            else identity
        )

    def is_finished(self, job_name: str, identity: RunIdentity, output_paths: Sequence[Path]) -> bool:
        """Test whether a job's existing output is complete and up to date.

        Args:
            job_name: Key of the job record.
            identity: The identity of the requested job.
            output_paths: The output files that must exist.

        Returns:
            True if the job finished with the same identity and all `output_paths` exist.

        Raises:
            DmgbenchError: If a different job has output under `job_name`, and `overwrite` is false.
        """
        job_record = None if self.overwrite else self._entries.get(job_name)
        if job_record is None:
            return False
        existing_files = [file_name for file_name in job_record.files if (self.path / file_name).exists()]
        if (changed_keys := _find_changed_keys(job_record.identity.job, identity.job)) and (
            existing_files or self._get_work_directory(job_name).exists()
        ):
            raise DmgbenchError(
                f"{self.path} contains {'the results' if job_record.finished else 'partial results'} of another job "
                f"for {job_name}, which differs in {', '.join(changed_keys)}. "
                "Choose another directory, or add --overwrite."
            )
        self._changed_options.update(_find_changed_keys(job_record.identity.runtime_options, identity.runtime_options))
        return (
            job_record.finished
            and {*self._get_relative_paths(output_paths)} <= {*existing_files}
            and self._can_resume(job_name, identity)
        )

    def list_identities(self) -> list[RunIdentity]:
        """Return the identity of each recorded job, or an empty list if the directory is being overwritten."""
        return [] if self.overwrite else [record.identity for record in self._entries.values()]

    def get_warnings(self) -> list[str]:
        """Return a warning if changed runtime options caused a job to be rerun, otherwise an empty list."""
        changed_options = " and ".join(sorted(self._changed_options))
        if not changed_options:
            return []
        return [f"The existing results were recomputed, because the {changed_options} changed."]

    def get_summary[Summary](self, job_name: str, summary_type: type[Summary]) -> Summary:
        """Return the summary that was passed to `finish_job`.

        Args:
            job_name: The name of a finished job.
            summary_type: The type to decode the summary as.

        Returns:
            The decoded summary.
        """
        return msgspec.convert(self._entries[job_name].summary, summary_type)

    def begin_job(self, job_name: str, identity: RunIdentity, output_paths: Sequence[Path]) -> Path:
        """Record the start of a job, and reserve its output files.

        Args:
            job_name: Key of the job record.
            identity: Inputs to record, which are compared with those of an earlier invocation.
            output_paths: The output files that the job will write.

        Returns:
            The path of the job's work directory. It keeps the partial results of an earlier invocation if the job can
            resume, and otherwise does not exist yet.

        Raises:
            DmgbenchError: If another job's output or an unrecorded file would be replaced, and `overwrite` is false.
        """
        self.is_finished(job_name, identity, output_paths)
        recorded_files = self._entries[job_name].files if job_name in self._entries else []
        conflicting_files = [
            file_name
            for file_name in self._get_relative_paths(output_paths)
            if file_name not in recorded_files and (self.path / file_name).exists()
        ]
        if conflicting_files and not self.overwrite:
            raise DmgbenchError(
                f"{self.path} already contains {', '.join(conflicting_files)}. "
                "Choose another directory, or add --overwrite."
            )
        if not self._can_resume(job_name, identity):
            shutil.rmtree(self._get_work_directory(job_name), ignore_errors=True)
        self._append_job_record(
            _JobRecord(job_name, identity, sorted({*recorded_files, *self._get_relative_paths(output_paths)}))
        )
        return self._get_work_directory(job_name)

    def create_writer(self, output_paths: Iterable[Path]) -> OutputWriter:
        """Create a writer that a worker can use for one job's files. Pass it to `finish_job` afterwards.

        Args:
            output_paths: The files that the job may write.

        Returns:
            A writer that holds the recorded checksums of `output_paths`.
        """
        file_names = self._get_relative_paths(output_paths)
        return OutputWriter(
            self.path,
            {file_name: self._checksums[file_name] for file_name in file_names if file_name in self._checksums},
        )

    def back_up_modified_files(self, output_paths: Iterable[Path]) -> None:
        """Rename those of `output_paths` that dmgbench did not write or that were modified, before they are replaced.

        Args:
            output_paths: The files that are about to be replaced or deleted without an `OutputWriter`.
        """
        writer = OutputWriter(self.path, self._checksums, self._backups)
        for output_path in output_paths:
            writer.back_up_if_modified(output_path)

    @contextmanager
    def stage_files(self, merged_names: Collection[str] = ()) -> Iterator[Path]:
        """Replace several files as one transaction.

        One rename commits it. If the process is killed after that, the next use of the directory completes it.

        Args:
            merged_names: Files whose new version includes any changes that the user made, so they need no backup.

        Yields:
            An empty directory, whose files replace those of the same names if the block succeeds.
        """
        merged_checksums = {file_name: compute_sha256(self.path / file_name) for file_name in merged_names}
        staging_directory = self.path / STAGING_DIRECTORY_NAME
        staging_directory.mkdir()
        try:
            yield staging_directory
            checksums: Checksums = {
                staged_path.name: compute_sha256(staged_path) for staged_path in staging_directory.iterdir()
            }
            for file_name, checksum in merged_checksums.items():
                if checksum != self._checksums.get(file_name):
                    checksums[file_name] = CONTAINS_USER_DATA
            write_json(staging_directory / TRANSACTION_FILE_NAME, _Transaction(checksums, merged_checksums))
            staging_directory.rename(self.path / COMMITTED_DIRECTORY_NAME)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        self._publish_committed_files()

    def finish_job(
        self,
        job_name: str,
        identity: RunIdentity,
        output_paths: Sequence[Path],
        summary: Any = None,
        writer: OutputWriter | None = None,
    ) -> None:
        """Record a job as finished, and delete its work directory and any stale output files of an earlier run.

        Args:
            job_name: Key of the job record.
            identity: Inputs that produced the output, which `is_finished` compares on later invocations.
            output_paths: The output files, which must already be written.
            summary: A value that msgspec can encode, for `get_summary`.
            writer: The writer that wrote `output_paths`. If None, their checksums are computed here.

        Raises:
            DmgbenchError: If one of `output_paths` does not exist.
        """
        if missing_paths := [output_path for output_path in output_paths if not output_path.exists()]:
            raise DmgbenchError(
                f"{missing_paths[0]} was not written. "
                "On a cluster, specify a directory that every worker shares with this machine."
            )
        file_names = self._get_relative_paths(output_paths)
        for stale_name in {*(self._entries[job_name].files if job_name in self._entries else ())} - {*file_names}:
            if (stale_path := self.path / stale_name).resolve().is_relative_to(self.path.resolve()):
                self.back_up_modified_files([stale_path])
                stale_path.unlink(missing_ok=True)
        if writer:
            self._backups += writer.backups
        checksums = (
            writer.checksums if writer else dict(zip(file_names, map(compute_sha256, output_paths), strict=True))
        )
        may_have_work_directory = job_name in self._entries  # only `begin_job` assigns a work directory
        self._append_job_record(
            _JobRecord(job_name, identity, file_names, True, msgspec.to_builtins(summary), {**checksums})
        )
        if may_have_work_directory:
            self.discard_partial_results(job_name)

    def discard_partial_results(self, job_name: str) -> None:
        """Delete the work directory of an unfinished job, so that the next invocation starts it from the beginning.

        Args:
            job_name: Key of the job record. It also determines the work directory.
        """
        shutil.rmtree(self._get_work_directory(job_name), ignore_errors=True)

    def _publish_committed_files(self) -> None:
        """Move the files of a committed transaction into the directory. It can be repeated after an interruption."""
        committed_directory = self.path / COMMITTED_DIRECTORY_NAME
        if (transaction_path := committed_directory / TRANSACTION_FILE_NAME).exists():
            transaction = msgspec.json.decode(transaction_path.read_bytes(), type=_Transaction)
            pending_names = [
                file_name for file_name in transaction.checksums if (committed_directory / file_name).exists()
            ]
            writer = OutputWriter(self.path, self._checksums | transaction.merged_checksums, self._backups)
            for file_name in pending_names:
                writer.back_up_if_modified(self.path / file_name, transaction.checksums[file_name])
            for file_name in pending_names:
                (committed_directory / file_name).replace(self.path / file_name)
            self._checksum_journal.append(_ChecksumRecord(transaction.checksums))
            self._checksums |= transaction.checksums
        shutil.rmtree(committed_directory)

    def _can_resume(self, job_name: str, identity: RunIdentity) -> bool:
        job_record = self._entries.get(job_name)
        return (
            job_record is not None
            and job_record.identity == identity
            and identity.is_reproducible
            and not self.overwrite
        )

    def _append_job_record(self, job_record: _JobRecord) -> None:
        self._journal.append(job_record)
        self._entries[job_record.name] = job_record
        self._checksums |= job_record.checksums

    def _get_work_directory(self, job_name: str) -> Path:
        return self.path / f"{WORK_DIRECTORY_PREFIX}{_compute_short_digest(job_name)}"

    def _get_relative_paths(self, output_paths: Iterable[Path]) -> list[str]:
        return [get_relative_name(output_path, self.path) for output_path in output_paths]


def read_last_identity(output_directory: Path) -> RunIdentity | None:
    """Read the identity of the most recent job in an output directory, without locking it.

    Args:
        output_directory: The output directory, which need not exist.

    Returns:
        The identity, or None if the directory has no run record.
    """
    records = Journal(output_directory / RUN_RECORD_NAME, _JobRecord).read()
    return records[-1].identity if records else None


def _serialize_values(values_by_key: dict[str, Any]) -> dict[str, str]:
    """Serialize `values_by_key`. None values are omitted, so that runs still resume after a release adds an option."""
    serialized_values = {key: serialize_identity(value) for key, value in values_by_key.items() if value is not None}
    return {
        key: serialized_value if len(serialized_value) <= MAX_VALUE_LENGTH else _compute_short_digest(serialized_value)
        for key, serialized_value in serialized_values.items()
    }


def _find_changed_keys(previous_values: dict[str, str], current_values: dict[str, str]) -> list[str]:
    return [key for key in previous_values | current_values if previous_values.get(key) != current_values.get(key)]


def _compute_short_digest(*values: object) -> str:
    return compute_fingerprint(*values)[:16]
