"""Isolation and failure handling of worker processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from dmgbench.core.errors import DmgbenchError
from dmgbench.engine.executor import ExecutionOptions, open_executor
from dmgbench.engine.executors import processes
from dmgbench.engine.executors.shared_memory import SharedMemoryConnection, create_anonymous_file
from tests.fakes import ChannelModel, predict_uniform_pair

REPOSITORY_ROOT = Path(__file__).parents[2]
ONE_WORKER = ExecutionOptions(workers=1)
UNGUARDED_SCRIPT = """
import signal, sys, time
from dmgbench.engine.executor import ExecutionOptions, open_executor
from tests.fakes import ChannelModel, predict_uniform_pair

def process_item(item, predictor):
    time.sleep(0.01)
    return predict_uniform_pair(item, predictor)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
print("started", flush=True)
with open_executor(ChannelModel(), ExecutionOptions(workers=2)) as executor:
    for result in executor.run(process_item, [(4, 2)] * int(sys.argv[1])):
        print(*result, flush=True)
"""


def start_script(directory, item_count):
    (directory / "script.py").write_text(UNGUARDED_SCRIPT)
    return psutil.Popen(
        [sys.executable, directory / "script.py", str(item_count)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(REPOSITORY_ROOT), *sys.path])},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_script_without_main_guard_runs_once(tmp_path):
    assert start_script(tmp_path, 3).communicate(timeout=60) == ("started\n" + "4 2\n" * 3, "")


def test_idle_worker_survives_default_socket_timeout(request, capfd):
    request.addfinalizer(partial(socket.setdefaulttimeout, socket.getdefaulttimeout()))
    socket.setdefaulttimeout(30)
    with open_executor(ChannelModel(), ONE_WORKER) as executor:
        worker_ids = set(executor.map(lambda _: os.getpid(), range(20)))
    assert (len(worker_ids), capfd.readouterr().err) == (1, "")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.skipif(sys.platform != "linux", reason="inspects memory mappings")
def test_interrupted_job_leaves_no_process(tmp_path, signal_number):
    process = start_script(tmp_path, 100_000)
    assert [process.stdout.readline() for _ in range(2)] == ["started\n", "4 2\n"]
    worker_processes = process.children()
    mapped_paths = {mapping.path for mapping in process.memory_maps()}

    os.killpg(process.pid, signal_number)  # a terminal sends Ctrl-C to the process group
    _, stderr = process.communicate(timeout=60)  # returns when every process that inherited the pipes has closed them

    assert len(worker_processes) == 2
    assert stderr.count("Traceback") == (signal_number == signal.SIGINT)  # only the main process prints one
    assert any("memfd:dmgbench" in path for path in mapped_paths)
    assert not any(path.startswith("/dev/shm") for path in mapped_paths)


def kill_worker_once(marker_path, item, predictor):
    result = predict_uniform_pair((4, 1 + item % 4), predictor)
    if item == 7 and not marker_path.exists():
        marker_path.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return item, result[1]


def test_items_of_killed_worker_are_retried(tmp_path):
    with open_executor(ChannelModel(), ONE_WORKER) as executor:
        results = list(executor.run(partial(kill_worker_once, tmp_path / "killed"), range(20)))

    assert results == [(item, 1 + item % 4) for item in range(20)]
    assert (tmp_path / "killed").exists()


def test_item_that_always_kills_its_worker_raises_error(monkeypatch):
    monkeypatch.setattr(processes, "MAX_ATTEMPTS", 2)
    initial_child_processes = set(psutil.Process().children())
    with (
        pytest.raises(DmgbenchError, match=r"died 2 times.*signal 9.*--workers"),
        open_executor(ChannelModel(), ONE_WORKER) as executor,
    ):
        list(executor.map(lambda item: os.kill(os.getpid(), signal.SIGKILL), [0]))
    assert set(psutil.Process().children()) <= initial_child_processes


def test_close_kills_worker_that_does_not_exit(monkeypatch):
    monkeypatch.setattr(processes, "EXIT_TIMEOUT_S", 0.1)
    with open_executor(ChannelModel(), ONE_WORKER) as executor:
        pid = next(executor.map(lambda seconds: time.sleep(seconds) or os.getpid(), [0, 600]))
    assert not psutil.pid_exists(pid)


def test_worker_is_single_threaded_and_does_not_import_torch(fast_model):
    def inspect_worker(item, predictor):
        import cv2

        import dmgbench.workflows.evaluation.scoring
        import dmgbench.workflows.pairs.infer
        import dmgbench.workflows.scene.assess  # noqa: F401

        image = np.zeros((32, 32, 3), np.uint8)
        predictor.predict(image, image)
        predictor.predict_with_reference_model([(image, image)])
        return "torch" in sys.modules, cv2.getNumThreads(), os.environ["OMP_NUM_THREADS"]

    with open_executor(fast_model, ONE_WORKER) as executor:
        assert list(executor.run(inspect_worker, [0])) == [(False, 1, "1")]


def test_unpicklable_result_or_exception_is_reported():
    class TwoArgumentError(Exception):
        def __init__(self, prefix, suffix):
            super().__init__(prefix + suffix)

    def raise_error(item):
        raise TwoArgumentError("disk ", "full")

    with open_executor(ChannelModel(), ONE_WORKER) as executor:
        with pytest.raises(TypeError, match="pickle"):
            list(executor.map(lambda item: (value for value in ()), [0]))
        with pytest.raises(RuntimeError, match="TwoArgumentError: disk full"):
            list(executor.map(raise_error, [0]))


@given(
    st.lists(
        numpy_strategies.arrays(
            st.sampled_from(["u1", "f2", "f4", "i8", "?"]), numpy_strategies.array_shapes(min_side=0)
        ),
        max_size=4,
    )
)
def test_connection_passes_arrays_through_shared_memory(arrays):
    file_descriptor, sockets = create_anonymous_file(), socket.socketpair()
    sender, receiver = map(SharedMemoryConnection, sockets, (file_descriptor, os.dup(file_descriptor)))
    shared_array = sender.allocate_array((2, 3), np.float32)

    sender.send(([array.T for array in arrays], shared_array[1, ::2]))
    received_arrays, received_view = receiver.receive()
    shared_array[:] = [[1, 2, 3], [4, 5, 6]]

    np.testing.assert_equal(received_arrays, [array.T for array in arrays])
    assert received_view.tolist() == [4, 6]
    sender.close()
    with pytest.raises(ConnectionError):
        receiver.receive()
    receiver.close()
