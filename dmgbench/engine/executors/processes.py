"""A worker pool of processes, which exchange pixels with the main process through shared memory.

`multiprocessing` is not used: its spawn method imports the user's `__main__` again, its fork method is unsafe with
CUDA and threads, and its shared memory is limited by /dev/shm and survives a killed process.
"""

import os
import pickle
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import cloudpickle
from numpy.typing import DTypeLike, NDArray

from dmgbench.core.errors import DmgbenchError
from dmgbench.engine.executors.batching import BatchScheduler
from dmgbench.engine.executors.pool import WorkerPool
from dmgbench.engine.executors.shared_memory import SharedMemoryConnection, create_anonymous_file
from dmgbench.engine.executors.tasks import Channel, Job, Task, TaskOutcome

MAX_ATTEMPTS = 3
EXIT_TIMEOUT_S = 3  # the time that a worker has to complete a file write before it is killed
THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",  # also read by `onnx_session`
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "GDAL_NUM_THREADS",
    "RAYON_NUM_THREADS",
)
GDAL_CACHE_MEGABYTES = 224  # GDAL's default is 5% of the machine's memory in each process
DESCRIPTORS_PER_CHANNEL = 4  # the socket, the shared file, and one duplicate for each of two memory mappings


class _ProcessChannel(Channel):
    def __init__(self, connection: SharedMemoryConnection, pickle_job: Callable[[Job], list[bytes]]) -> None:
        self.connection, self._pickle_job = connection, pickle_job
        self._last_job: Job | None = None

    def send_task(self, task: Task) -> None:
        job_payloads = None if task.job is self._last_job else self._pickle_job(task.job)
        self.connection.reset()
        self._send_message((job_payloads, cloudpickle.dumps(task.item)))
        self._last_job = task.job

    def send_response(self, response: Any) -> None:
        self._send_message(response)

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        return self.connection.allocate_array(shape, dtype)

    def _send_message(self, message: Any) -> None:
        with suppress(ConnectionError):  # the event loop detects the worker's exit and retries the task
            self.connection.send(message)


class _Worker:
    """A worker process and the channels to its threads."""

    def __init__(self, thread_count: int, create_channel: Callable[[socket.socket, int], _ProcessChannel]) -> None:
        socket_pairs = [socket.socketpair() for _ in range(thread_count)]
        file_descriptors = [create_anonymous_file() for _ in range(thread_count)]
        self.channels = [
            create_channel(socket_pair[0], file_descriptor)
            for socket_pair, file_descriptor in zip(socket_pairs, file_descriptors, strict=True)
        ]
        worker_socket_descriptors = [socket_pair[1].detach() for socket_pair in socket_pairs]
        try:
            self.process = subprocess.Popen(
                [
                    *(sys.executable, "-P", "-W", "ignore:Image size", "-m", f"{__package__}.worker"),
                    *map("{}:{}".format, worker_socket_descriptors, file_descriptors),
                ],
                stdin=subprocess.DEVNULL,
                env=_build_worker_environment(),
                pass_fds=[*worker_socket_descriptors, *file_descriptors],
                start_new_session=True,  # Ctrl-C reaches only the main process, which then closes the pool
            )
        finally:
            for descriptor in worker_socket_descriptors:
                os.close(descriptor)

    def count_tasks(self) -> int:
        return sum(channel.task is not None for channel in self.channels)

    def wait_for_exit(self, timeout_seconds: float) -> int:
        """Return the exit status. The process is killed if it is still running after `timeout_seconds`."""
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(timeout_seconds)
        self.process.kill()
        return self.process.wait()


class ProcessPool(WorkerPool):
    """Runs `worker_count` processes of `thread_count` threads. A worker that dies is replaced, and its tasks retried.

    A model that sets `runs_in_workers` is copied to each worker. Any other model stays in the main process, so it
    need not be picklable.
    """

    def __init__(self, scheduler: BatchScheduler, worker_count: int, thread_count: int) -> None:
        super().__init__(scheduler)
        self._thread_count, self._model = thread_count, scheduler.replicas[0]
        self._model_payload = pickle.dumps(self._model if self._model.runs_in_workers else None)
        self._pickle_job = lru_cache(maxsize=2)(self._build_job_payloads)
        self._selector = selectors.DefaultSelector()
        self._workers: list[_Worker] = []
        self._dead_workers: list[_Worker] = []  # a batch in progress may still write to their shared memory
        _increase_descriptor_limit(DESCRIPTORS_PER_CHANNEL * worker_count * thread_count)
        try:
            for _ in range(worker_count):
                self._start_worker()
        except BaseException:
            self.close()
            raise

    @property
    def channel_count(self) -> int:
        return len(self._workers) * self._thread_count

    def close(self) -> None:
        self._selector.close()
        for worker in (*self._workers, *self._dead_workers):
            for channel in worker.channels:
                channel.connection.close()
        deadline = time.monotonic() + EXIT_TIMEOUT_S
        for worker in self._workers:
            worker.wait_for_exit(max(0, deadline - time.monotonic()))

    def _start_worker(self) -> None:
        worker = _Worker(self._thread_count, self._create_channel)
        self._workers.append(worker)
        for channel in worker.channels:
            self._selector.register(channel.connection.socket, selectors.EVENT_READ, (worker, channel))

    def _create_channel(self, connected_socket: socket.socket, file_descriptor: int) -> _ProcessChannel:
        connection = SharedMemoryConnection(connected_socket, file_descriptor, self._model.pin_host_memory)
        return _ProcessChannel(connection, self._pickle_job)

    def _build_job_payloads(self, job: Job) -> list[bytes]:
        return [cloudpickle.dumps((job.function, job.model_info, job.with_features)), self._model_payload]

    def _get_idle_channel(self) -> Channel:
        worker = min(self._workers, key=_Worker.count_tasks)
        return next(channel for channel in worker.channels if channel.task is None)

    def _receive_messages(self, timeout: float | None) -> Iterator[tuple[Channel, Any]]:
        for selector_key, _ in self._selector.select(timeout):
            worker, channel = selector_key.data
            if worker in self._dead_workers:
                continue
            try:
                message = channel.connection.receive()
            except ConnectionError:
                self._replace_worker(worker)
            else:
                yield channel, pickle.loads(message) if isinstance(message, bytes) else message

    def _replace_worker(self, worker: _Worker) -> None:
        exit_status = worker.wait_for_exit(EXIT_TIMEOUT_S)
        self._workers.remove(worker)
        self._dead_workers.append(worker)
        for channel in worker.channels:
            self._selector.unregister(channel.connection.socket)
            if channel.task:
                task = self._release_channel(channel)
                if task.attempt_count < MAX_ATTEMPTS:
                    self._queued_tasks.appendleft(task)
                else:
                    task.outcome = TaskOutcome(None, _build_worker_exit_error(exit_status))
        self._start_worker()


def _build_worker_exit_error(exit_status: int) -> DmgbenchError:
    cause = f"signal {-exit_status}" if exit_status < 0 else f"exit status {exit_status}"
    return DmgbenchError(
        f"A worker process died {MAX_ATTEMPTS} times on the same item, last with {cause}. The usual cause is "
        "insufficient memory. Rerun the command with fewer --workers, or with --workers 0 to use no worker process."
    )


def _build_worker_environment() -> dict[str, str]:
    return {
        "GDAL_CACHEMAX": str(GDAL_CACHE_MEGABYTES),
        **os.environ,
        **dict.fromkeys(THREAD_COUNT_VARIABLES, "1"),
        "MALLOC_ARENA_MAX": "1",  # the threads reuse each other's freed memory
        "PYTHONPATH": os.pathsep.join(str(path) or os.curdir for path in sys.path),
    }


def _increase_descriptor_limit(additional_count: int) -> None:
    """Increase the soft limit on open files, which is commonly 1,024 on Linux and 256 on macOS."""
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    required_limit = 1024 + additional_count
    if 0 <= soft_limit < required_limit:
        new_limit = required_limit if hard_limit < 0 else min(required_limit, hard_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
