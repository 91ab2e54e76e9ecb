"""A run directory for multi-process training. The main process holds the lock and broadcasts the job status."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from msgspec.structs import replace

from dmgbench.engine.run_directory import RunDirectory, RunIdentity
from dmgbench.training.config import IMPLICIT_OPTIONS, TrainingConfig
from dmgbench.training.processes import TrainingProcesses


class TrainingDirectory:
    def __init__(self, run_directory: RunDirectory, processes: TrainingProcesses) -> None:
        self.path, self._run_directory, self._processes = run_directory.path, run_directory, processes
        self._pending_jobs: dict[str, tuple[RunIdentity, Sequence[Path], Path]] = {}
        self._reserved_names: set[str] = set()

    def apply_implicit_options(self, config: TrainingConfig) -> TrainingConfig:
        """Keep the `IMPLICIT_OPTIONS` of a run that is being resumed, which may differ from the defaults.

        Args:
            config: The options that the user specified.

        Returns:
            `config`, in which an unset option has its implicit value if a recorded training job used that value.
        """
        identities = self._run_directory.list_identities() if self._processes.is_main else []
        implicit_options = {
            option_name: value
            for identity in self._processes.broadcast(identities)
            for option_name, value in IMPLICIT_OPTIONS.items()
            if "all_tiles" in identity.job and option_name not in identity.job and getattr(config, option_name) is None
        }
        return replace(config, **implicit_options)

    def reserve_job(
        self, job_name: str, identity: RunIdentity, output_paths: Sequence[Path], log_paths: Sequence[Path] = ()
    ) -> None:
        """Register a job before training starts, so that a conflict with existing outputs is reported early.

        Args:
            job_name: Job name, unique within the directory.
            identity: Identity of the job's inputs and settings.
            output_paths: Output files that a finished job must have.
            log_paths: Additional output files. A job still counts as finished if they are missing.

        Raises:
            DmgbenchError: If the outputs belong to a job with another identity.
        """
        if self._processes.is_main and job_name not in self._reserved_names:
            self._reserved_names.add(job_name)
            if not self._run_directory.is_finished(job_name, identity, output_paths):
                output_paths = [*output_paths, *log_paths]
                self._pending_jobs[job_name] = (
                    identity,
                    output_paths,
                    self._run_directory.begin_job(job_name, identity, output_paths),
                )

    def run_job_once[Summary](
        self, job_name: str, summary_type: type[Summary], run_job: Callable[[Path], Summary]
    ) -> Summary:
        """Run a reserved job, unless an earlier invocation finished it.

        Args:
            job_name: Name passed to `reserve_job`.
            summary_type: Type to decode a stored summary as.
            run_job: Runs the job and returns its summary. Receives the directory for its resume state.

        Returns:
            The new or stored summary.
        """
        is_main = self._processes.is_main
        if not self._processes.broadcast(job_name in self._pending_jobs):
            return self._processes.broadcast(
                self._run_directory.get_summary(job_name, summary_type) if is_main else None
            )  # type: ignore[return-value]
        if not is_main:
            return run_job(self.path)
        identity, output_paths, work_directory = self._pending_jobs.pop(job_name)
        # A resumed job has already written its logs, so only its final output, `job_name`, is checked for changes.
        self._run_directory.back_up_modified_files([self.path / job_name] if work_directory.exists() else output_paths)
        summary = run_job(work_directory)
        self._run_directory.finish_job(job_name, identity, output_paths, summary)
        return summary


@contextmanager
def open_training_directory(
    output_directory: Path, overwrite: bool, processes: TrainingProcesses
) -> Iterator[TrainingDirectory]:
    """Open a training output directory, and lock it in the main process.

    Args:
        output_directory: Destination of the checkpoints, logs and run record.
        overwrite: Replace existing outputs instead of resuming or raising.
        processes: Processes that train together.

    Yields:
        The open directory.

    Raises:
        DmgbenchError: If the directory is locked by another run or cannot be written.
    """
    run_directory = RunDirectory(output_directory, overwrite)
    with run_directory if processes.is_main else nullcontext():
        yield TrainingDirectory(run_directory, processes)
