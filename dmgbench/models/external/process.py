"""Subprocess execution that leaves no child processes running."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

TAIL_BYTES, TAIL_LINES = 4000, 20


@dataclass(frozen=True)
class ProcessExit:
    exit_code: int
    timed_out: bool
    output_tail: str  # end of stderr, or of stdout if stderr is empty


def run_process(
    command: Sequence[str], working_directory: Path, environment: Mapping[str, str], timeout_s: float
) -> ProcessExit:
    """Run a command without a shell, in a new process group that is killed on exit, timeout or Ctrl-C.

    Args:
        command: Program and arguments.
        working_directory: Directory to run in.
        environment: Complete set of environment variables.
        timeout_s: Time after which the process group is killed.

    Returns:
        The exit code, whether the command timed out, and the end of its output.

    Raises:
        OSError: If the program cannot be started.
    """
    timeout_event = threading.Event()
    # Use files, because reading a pipe would block while any grandchild keeps it open.
    with tempfile.TemporaryFile() as stdout_file, tempfile.TemporaryFile() as stderr_file:
        process = subprocess.Popen(
            command,
            cwd=working_directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout_file,
            stderr=stderr_file,
            start_new_session=True,
        )

        def handle_timeout() -> None:
            timeout_event.set()
            _kill_process_group(process)

        # `wait(timeout)` polls, which would add up to 50 ms to a timing.
        timer = threading.Timer(timeout_s, handle_timeout)
        try:
            timer.start()
            process.wait()
        finally:
            timer.cancel()
            _kill_process_group(process)
        return ProcessExit(
            process.returncode, timeout_event.is_set(), _read_tail(stderr_file) or _read_tail(stdout_file)
        )


def _kill_process_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):  # raised on Linux and macOS if the group has exited
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _read_tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
    return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-TAIL_LINES:])
