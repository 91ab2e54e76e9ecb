"""The entry point of a worker process. Each argument is `SOCKET:FILE`, the two descriptors of one thread's connection.

The process imports neither torch nor the parent's `__main__`, and exits when the parent closes the connections or dies.
"""

import gc
import os
import pickle
import socket
import sys
import threading
import traceback
from contextlib import suppress
from functools import lru_cache
from typing import Any

import cloudpickle

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.hardware import GC_THRESHOLD, disable_malloc_trimming
from dmgbench.engine.executors.shared_memory import SharedMemoryConnection
from dmgbench.engine.executors.tasks import Job, TaskOutcome

_unpickle_lock = threading.Lock()
_unpickle_cached = lru_cache(maxsize=4)(pickle.loads)  # the threads share a job's function and model


def _process_tasks(connection: SharedMemoryConnection) -> None:
    def send_request(request: Any) -> Any:
        connection.send(request)
        return connection.receive()

    job_payloads: list[bytes] = []
    while True:
        new_job_payloads, item_payload = connection.receive()
        job_payloads = new_job_payloads or job_payloads
        try:
            with _unpickle_lock:
                job_arguments, local_model = map(_unpickle_cached, job_payloads)
            outcome = Job(*job_arguments).process_item(pickle.loads(item_payload), send_request, local_model)
            payload = _pickle_error(outcome.error) if outcome.error else cloudpickle.dumps(outcome)
        except Exception as error:
            payload = _pickle_error(error)
        connection.send(payload)  # pickled bytes are copied, so the result stays valid after the connection is reset


def _pickle_error(error: BaseException) -> bytes:
    worker_traceback = "In the worker process:\n" + "".join(traceback.format_exception(error))
    if not isinstance(error, DmgbenchError):
        error.add_note(worker_traceback)
    try:
        payload = cloudpickle.dumps(TaskOutcome(None, error))
        pickle.loads(payload)
    except Exception:
        payload = cloudpickle.dumps(TaskOutcome(None, RuntimeError(worker_traceback)))
    return bytes(payload)


def _run_thread(descriptor_pair: str) -> None:
    socket_descriptor, file_descriptor = map(int, descriptor_pair.split(":"))
    try:
        with suppress(ConnectionError):
            _process_tasks(SharedMemoryConnection(socket.socket(fileno=socket_descriptor), file_descriptor))
    except BaseException:  # the parent detects the exit of a process, but not of one thread
        traceback.print_exc()
        os._exit(1)


def main() -> None:
    disable_malloc_trimming()
    gc.set_threshold(GC_THRESHOLD)
    threads = [threading.Thread(target=_run_thread, args=(descriptor_pair,)) for descriptor_pair in sys.argv[1:]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    sys.stdout.flush()
    os._exit(0)  # the parent waits for the exit, and unloading the libraries is slow


if __name__ == "__main__":
    main()
