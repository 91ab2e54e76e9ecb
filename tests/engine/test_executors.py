"""Contract tests shared by the thread and worker-process executors."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmgbench.core.errors import DmgbenchError, OutOfDeviceMemoryError
from dmgbench.core.hardware import count_usable_cores
from dmgbench.core.model_metadata import ModelCard
from dmgbench.core.stage_timer import StageTimer
from dmgbench.engine.executor import ExecutionOptions, open_executor
from dmgbench.engine.executors import local
from dmgbench.models import registry
from tests.fakes import ChannelModel, make_encoded_pair, predict_uniform_pair

THREADS = ExecutionOptions(workers=0)
ITEMS = [(4, 1 + index % 4) for index in range(20)]


@pytest.fixture(params=[0, 1], ids=["threads", "processes"])
def execution_options(request):
    return ExecutionOptions(workers=request.param)


def run_items(model, items, execution_options, process_item=predict_uniform_pair, **run_options):
    with open_executor(model, execution_options) as executor:
        return list(executor.run(process_item, items, **run_options))


class RecordingModel(ChannelModel):
    """Records its forward passes. The lock makes it unpicklable."""

    def __init__(self, device="cpu", default_batch_size=1, max_batch_size=100):
        self.card = ModelCard(name="recording", device=device)
        self.default_batch_size, self.max_batch_size = default_batch_size, max_batch_size
        self.lock, self.batch_sizes, self.threads = threading.Lock(), [], set()

    def forward(self, inputs):
        if len(inputs[0]) > self.max_batch_size:
            raise OutOfDeviceMemoryError("out of memory")
        self.batch_sizes.append(len(inputs[0]))
        self.threads.add(threading.current_thread())
        return inputs


@given(st.lists(st.tuples(st.integers(4, 5), st.integers(1, 4)), max_size=20), st.integers(1, 5))
def test_each_item_gets_its_prediction_in_order(items, batch_size):
    assert run_items(ChannelModel(), items, ExecutionOptions(0, batch_size)) == items


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_unpicklable_model_runs_in_batches_on_calling_thread(execution_options, device):
    model, timer = RecordingModel(device, default_batch_size=4), StageTimer()

    assert run_items(model, ITEMS, execution_options, timer=timer) == ITEMS
    assert model.threads == {threading.current_thread()}  # torch's grad mode and cuDNN's tuning are thread-local
    assert max(model.batch_sizes) == 4
    assert timer.seconds_by_stage.keys() == {"decode", "prepare", "network", "decide"}


def test_gpu_batches_are_padded_to_one_size():
    model = RecordingModel("cuda:0", default_batch_size=8)
    assert run_items(model, ITEMS[:7], ExecutionOptions(0, batch_size=3)) == ITEMS[:7]
    assert set(model.batch_sizes) == {3}


def test_batch_size_is_halved_until_it_fits():
    model = RecordingModel("cuda:0", default_batch_size=8, max_batch_size=3)
    with open_executor(model, THREADS) as executor:
        assert list(executor.run(predict_uniform_pair, ITEMS)) == ITEMS
    assert (executor.batch_size, model.default_batch_size) == (2, 8)


def test_model_error_reaches_caller(execution_options):
    with pytest.raises(OutOfDeviceMemoryError, match="out of memory"):
        run_items(RecordingModel(default_batch_size=8, max_batch_size=0), ITEMS, execution_options)


def test_error_in_decide_on_another_thread_reaches_caller():
    model = RecordingModel("cuda:0")
    model.decide = lambda scores: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run_items(model, ITEMS, THREADS)


def test_item_error_is_raised_at_its_position_and_executor_stays_usable(execution_options):
    def reject_sixth_item(item, predictor):
        if item == 5:
            raise DmgbenchError("Tile 5 is corrupt.")
        return predict_uniform_pair((4, 1), predictor)

    results = []
    with open_executor(ChannelModel(), execution_options) as executor:
        with pytest.raises(DmgbenchError, match=r"^Tile 5 is corrupt\.$"):
            results.extend(executor.run(reject_sixth_item, range(50)))
        assert list(executor.run(predict_uniform_pair, ITEMS)) == ITEMS
    assert len(results) == 5


def test_map_can_consume_results_of_run(execution_options):
    with open_executor(ChannelModel(), execution_options) as executor:
        assert list(executor.map(sum, executor.run(predict_uniform_pair, ITEMS))) == list(map(sum, ITEMS))


def test_large_image_is_padded_and_processed_in_windows(execution_options):
    model = ChannelModel()
    model.multiple, model.window = 32, 1024
    damage = np.random.default_rng(0).integers(0, 5, (1500, 1301), np.uint8)  # exceeds the first shared mapping

    def predict_damage(mask, predictor):
        return predictor.predict(*make_encoded_pair(mask)).damage

    actual_large, actual_small = run_items(model, [damage, damage[:50, :70]], execution_options, predict_damage)

    assert np.array_equal(actual_large, damage) and np.array_equal(actual_small, damage[:50, :70])


def test_items_are_consumed_a_bounded_number_ahead():
    items = iter([(4, 1)] * 5000)
    with open_executor(ChannelModel(), THREADS) as executor:
        next(executor.run(predict_uniform_pair, items))
    assert 5000 - len(list(items)) <= 3 * max(count_usable_cores(), 3)


@pytest.mark.parametrize(
    ("pixel_count", "item_count", "memory_gib", "expected_worker_count"),
    [(15e6, None, 64, 0), (40e6, None, 64, 5), (1e9, None, 64, 16), (1e9, 3, 64, 3), (1e9, None, 4, 4), (1e9, 9, 1, 0)],
)
def test_default_worker_count_follows_job_size_cores_and_memory(
    monkeypatch, pixel_count, item_count, memory_gib, expected_worker_count
):
    monkeypatch.setattr(local, "count_usable_cores", lambda: 16)
    monkeypatch.setattr(local, "get_available_memory_bytes", lambda: memory_gib << 30)
    with open_executor(ChannelModel()) as executor:
        assert executor._choose_worker_count(pixel_count, item_count) == expected_worker_count


def test_large_items_run_one_at_a_time_if_memory_is_low(monkeypatch):
    monkeypatch.setattr(local, "get_available_memory_bytes", lambda: 4 << 30)
    model = RecordingModel(default_batch_size=4)

    assert run_items(model, ITEMS, THREADS, pixel_count=len(ITEMS) * 80e6) == ITEMS
    assert set(model.batch_sizes) == {1}


@pytest.mark.parametrize(
    "option_values", [{"workers": -1}, {"batch_size": 0}, {"workers": 2, "scheduler": "tcp://x:1"}]
)
def test_invalid_options_are_rejected(option_values):
    with pytest.raises(DmgbenchError, match=r"--workers|--batch-size"):
        ExecutionOptions(**option_values)


def test_cuda_all_runs_a_replica_on_every_gpu_concurrently(monkeypatch, execution_options):
    barrier, replicas = threading.Barrier(3), []

    class GpuModel(RecordingModel):
        def forward(self, inputs):
            if not self.batch_sizes:
                barrier.wait(timeout=30)
            return super().forward(inputs)

    def load_replica(spec):
        replicas.append(GpuModel(spec.device))
        return replicas[-1]

    monkeypatch.setattr(registry, "list_visible_gpus", lambda: ["0", "1", "2"])
    monkeypatch.setattr(registry, "_load_unregistered_model", load_replica)

    with open_executor(registry.load_model("fake:model", device="cuda:all"), execution_options) as executor:
        assert list(executor.run(predict_uniform_pair, ITEMS)) == ITEMS
        assert executor.model.card.device == "cuda:0+cuda:1+cuda:2"
    assert [len(replica.threads) for replica in replicas] == [1, 1, 1]


def test_cuda_all_rejects_model_that_ignores_the_device(monkeypatch):
    monkeypatch.setattr(registry, "list_visible_gpus", lambda: ["0", "1"])
    with pytest.raises(DmgbenchError, match="selects its own device"):
        open_executor(registry.load_model("tests.fakes:ChannelModel", device="cuda:all"))
