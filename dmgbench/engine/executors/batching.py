"""Dynamic batching of the workers' model requests, in the main process."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, islice
from typing import Any, NamedTuple

from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import OutOfDeviceMemoryError
from dmgbench.core.hardware import count_usable_cores
from dmgbench.engine.executors.tasks import Channel, Job, Task
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.predictor import BatchRequest, ModelSession, get_device_lock
from dmgbench.models.reference_model import get_reference_model

TILE_PIXELS = 1024 * 1024
REFERENCE_CROPS_PER_PAIR = 4  # a batch of the swap check's 256 px crops has a quarter of the pixels
BATCH_TIMEOUT_S = 0.02  # the maximum time that a request waits for a full batch


class _PendingRequest(NamedTuple):
    request: Any
    channel: Channel
    task: Task
    deadline: float


class _Row(NamedTuple):
    """One image pair of a batch, with the channel that receives its prediction."""

    pre: Image
    post: Image
    channel: Channel


class BatchScheduler:
    """Groups requests of one job and shape into batches, and runs them on the model's replicas.

    With one replica, `forward` runs on the thread that calls `run_next_batch`, because torch's grad mode and cuDNN's
    tuning are thread-local. Several replicas get one thread each. On CUDA, a thread pool runs `decide` and the
    downloads, concurrently with the next forward pass.

    Attributes:
        replicas: The model on each device.
        batch_size: The number of 1024 px pairs per forward pass. It is halved when a batch exceeds device memory.
    """

    def __init__(self, replicas: Sequence[DamageModel], batch_size: int) -> None:
        self.replicas, self.batch_size = replicas, batch_size
        self._uses_cuda = replicas[0].card.device.startswith("cuda")
        self._queues: dict[Hashable, deque[_PendingRequest]] = {}
        self._thread_state, unassigned_replicas = threading.local(), list(replicas)
        self._device_threads = ThreadPoolExecutor(
            len(replicas), "device", lambda: setattr(self._thread_state, "replica", unassigned_replicas.pop(0))
        )
        self._decide_threads = ThreadPoolExecutor(max(2, count_usable_cores()), "decide")

    def enqueue_request(self, request: Any, channel: Channel, task: Task) -> None:
        """Queue a request. Its response is sent through `channel`, and is None if the model fails.

        Args:
            request: A request of `dmgbench.models.predictor`.
            channel: The connection to the worker thread that waits for the response.
            task: The task that made the request, whose `model_error` receives the model's exception.
        """
        is_batchable = isinstance(request, BatchRequest)
        batch_key = (task.job, request.use_reference_model, request.pre.shape[1:]) if is_batchable else None
        deadline = time.monotonic() + BATCH_TIMEOUT_S * is_batchable
        self._queues.setdefault(batch_key, deque()).append(_PendingRequest(request, channel, task, deadline))

    def get_timeout(self, running_task_count: int) -> float | None:
        """Return the seconds until the next batch deadline, or None if no request is queued.

        Args:
            running_task_count: The number of tasks in progress. If all of them are queued, no batch can grow.
        """
        if not self._queues:
            return None
        if sum(map(len, self._queues.values())) >= running_task_count:
            return 0
        return max(0, min(map(self._get_deadline, self._queues.values())) - time.monotonic())

    def run_next_batch(self) -> None:
        """Run the batch with the earliest deadline. At least one request must be queued."""
        batch_key, queue = min(self._queues.items(), key=lambda entry: self._get_deadline(entry[1]))
        batch = [queue.popleft()]
        if batch_key is not None:
            free_row_count = self._get_batch_capacity(batch[0]) - len(batch[0].request.pre)
            while queue and len(queue[0].request.pre) <= free_row_count:
                free_row_count -= len(queue[0].request.pre)
                batch.append(queue.popleft())
        if not queue:
            del self._queues[batch_key]
        if batch_key is None:
            _report_errors(batch, self._run_stage, batch[0])
        elif len(self.replicas) == 1:
            _report_errors(batch, self._run_batch, batch)
        else:
            self._device_threads.submit(_report_errors, batch, self._run_batch, batch)

    def close(self) -> None:
        """Wait for the batches in progress, and discard the queued batches."""
        self._device_threads.shutdown(cancel_futures=True)
        self._decide_threads.shutdown(cancel_futures=True)

    def _get_batch_capacity(self, pending_request: _PendingRequest) -> int:
        """Return the batch capacity, in pairs of the request's shape."""
        if pending_request.request.use_reference_model:
            return self.batch_size * REFERENCE_CROPS_PER_PAIR
        _, height, width, _ = pending_request.request.pre.shape
        batch_capacity = max(1, self.batch_size * TILE_PIXELS // max(height * width, TILE_PIXELS))
        return min(batch_capacity, pending_request.task.job.max_batch_size or batch_capacity)

    def _get_deadline(self, queue: deque[_PendingRequest]) -> float:
        oldest_request = queue[0]
        is_full = isinstance(oldest_request.request, BatchRequest) and (
            sum(len(pending_request.request.pre) for pending_request in queue)
            >= self._get_batch_capacity(oldest_request)
        )
        return oldest_request.deadline - BATCH_TIMEOUT_S * is_full

    def _run_stage(self, pending_request: _PendingRequest) -> None:
        task = pending_request.task
        if pending_request.channel.task is not task:  # the worker died, and the task is retried
            return
        task.session = task.session or ModelSession(self.replicas[0], task.job.with_features, task.job.timer)
        pending_request.channel.send_response(task.session.execute_request(pending_request.request))

    def _run_batch(self, batch: list[_PendingRequest]) -> None:
        model: DamageModel = getattr(self._thread_state, "replica", self.replicas[0])
        job = batch[0].task.job
        with_features = job.with_features
        if batch[0].request.use_reference_model:
            model, with_features = get_reference_model(model.card.device), False
        rows = [
            _Row(pre, post, pending_request.channel)
            for pending_request in batch
            for pre, post in zip(pending_request.request.pre, pending_request.request.post, strict=True)
        ]
        while True:
            batch_capacity = self._get_batch_capacity(batch[0])
            try:
                chunk_outputs = [
                    (chunk, self._run_forward_pass(model, chunk, batch_capacity, with_features, job))
                    for chunk in batched(rows, batch_capacity)
                ]
                break
            except OutOfDeviceMemoryError:
                if batch_capacity == 1 or self.batch_size == 1:
                    raise
                self.batch_size = max(1, self.batch_size // 2)
        if self._uses_cuda:
            self._decide_threads.submit(_report_errors, batch, _send_predictions, model, batch, chunk_outputs)
        else:  # the network needs every core of a CPU, and Metal is not thread-safe
            _send_predictions(model, batch, chunk_outputs)

    def _run_forward_pass(
        self, model: DamageModel, rows: Sequence[_Row], batch_capacity: int, with_features: bool, job: Job
    ) -> Any:
        if self._uses_cuda and model.default_batch_size > 1:
            # With one batch shape, compilation and cuDNN's tuning happen once, and rounding does not depend on timing.
            rows = [*rows, *[rows[-1]] * (batch_capacity - len(rows))]
        with job.timer("prepare"):
            inputs = model.prepare_images([row.pre for row in rows], [row.post for row in rows])
        with get_device_lock(model.card.device), job.timer("network"):
            model.synchronize()  # the previous batch ran during the upload
            return model.forward_with_features(inputs) if with_features else model.forward(inputs)


def _send_predictions(
    model: DamageModel, batch: list[_PendingRequest], chunk_outputs: list[tuple[tuple[_Row, ...], Any]]
) -> None:
    predictions = []
    with batch[0].task.job.timer("decide"):
        model.synchronize()
        for rows, scores in chunk_outputs:
            predictions += model.decide_into(scores, [row.channel.allocate_array for row in rows])
    remaining_predictions = iter(predictions)
    for pending_request in batch:
        pending_request.channel.send_response(list(islice(remaining_predictions, len(pending_request.request.pre))))


def _report_errors(batch: list[_PendingRequest], function: Callable[..., None], *arguments: Any) -> None:
    """Call `function`. If it raises, abort the tasks of `batch`, which then raise that exception in item order."""
    try:
        function(*arguments)
    except (Exception, SystemExit) as error:
        for pending_request in batch:
            pending_request.task.model_error = error
            pending_request.channel.send_response(None)
