"""The executor for one machine, which chooses between threads and worker processes."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.hardware import count_usable_cores, get_available_memory_bytes
from dmgbench.core.model_metadata import ModelCard
from dmgbench.core.stage_timer import StageTimer
from dmgbench.core.threads import map_with_prefetch
from dmgbench.engine.executors.batching import BatchScheduler
from dmgbench.engine.executors.pool import WorkerPool
from dmgbench.engine.executors.tasks import Job
from dmgbench.engine.executors.threads import ThreadPool
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.predictor import ModelInfo, Predictor
from dmgbench.models.registry import load_replicas

MIN_PIXELS_PER_WORKER = 8e6  # amortizes the start of a worker process
MEMORY_BYTES_PER_WORKER = 1 << 30
MEMORY_BYTES_PER_PIXEL = 60  # upper estimate for the images, predictions and intermediate arrays of a running task
MIN_THREADS_PER_WORKER = 3  # one thread decodes an item while the other threads wait for the device
BATCHES_IN_FLIGHT = 3  # per device: one batch each in decoding, inference and output writing


@dataclass(frozen=True)
class ExecutionOptions:
    """The parallelism and batching options of a job.

    Attributes:
        workers: The number of worker processes, 0 for threads only, or None to choose by job size, cores and memory.
        batch_size: The number of 1024 px pairs per forward pass, or None for the model's default.
        scheduler: The address of a Dask scheduler, or None to run on this machine.
    """

    workers: int | None = None
    batch_size: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        for option_name, option_value, min_value in (
            ("--workers", self.workers, 0),
            ("--batch-size", self.batch_size, 1),
        ):
            if option_value is not None and not (isinstance(option_value, int) and option_value >= min_value):
                raise DmgbenchError(f"{option_name} must be an integer of at least {min_value}, got {option_value!r}.")
        if self.workers and os.name != "posix":
            raise DmgbenchError("Worker processes need Linux or macOS. Remove --workers, or use WSL.")
        if self.workers is not None and self.scheduler:
            raise DmgbenchError("--workers does not apply to a cluster. Remove it, and set `dask worker --nworkers`.")


class Executor:
    """Applies functions to items concurrently. Use it as a context manager, and from one thread.

    Worker processes start with the first call whose `pixel_count` amortizes their startup, and serve all later calls.

    Attributes:
        is_remote: Whether `run` uses other machines, which may have no access to the output directory.
        worker_count: The number of worker processes that have been started.
    """

    is_remote = False

    def __init__(self, model: DamageModel, execution_options: ExecutionOptions) -> None:
        self._replicas, self._options = load_replicas(model), execution_options
        self._scheduler = BatchScheduler(self._replicas, execution_options.batch_size or model.default_batch_size)
        self._pool: WorkerPool | None = None
        self._cleanup = ExitStack()
        self.worker_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        with self._cleanup:
            self._scheduler.close()

    @property
    def model(self) -> DamageModel:
        """The model, with a card that lists every device that it runs on."""
        if len(self._replicas) == 1:
            return self._replicas[0]
        return copy_with_merged_card(self._replicas[0], [replica.card for replica in self._replicas])

    @property
    def batch_size(self) -> int:
        """The current batch size, which is lower than the requested one if that exceeded device memory."""
        return self._scheduler.batch_size

    @property
    def predictor(self) -> Predictor:
        """A predictor that runs the model on the calling thread."""
        return Predictor.from_model(self._replicas[0])

    def run[Item, Result](
        self,
        process_item: Callable[[Item, Predictor], Result],
        items: Iterable[Item],
        *,
        pixel_count: float = 0,
        with_features: bool = False,
        timer: StageTimer | None = None,
    ) -> Iterator[Result]:
        """Apply a function that calls the model to each item.

        Args:
            process_item: Called as `process_item(item, predictor)`, concurrently, and again if its worker dies. The
                function, the items and the results must be picklable, and should not import torch.
            items: The inputs, which are consumed a bounded number ahead of the results.
            pixel_count: The total number of pixels. It determines whether to compile and to start worker processes.
            with_features: Whether predictions include the model's feature maps, if it has any.
            timer: Accumulates the time of each stage.

        Yields:
            The results, in input order. The exception of a failed item is raised at its position.

        Raises:
            DmgbenchError: If an item repeatedly kills its worker, or a single pair exceeds device memory.
        """
        item_count = len(items) if isinstance(items, Sized) else None
        if item_count == 0:
            return
        for replica in self._replicas if pixel_count else ():
            replica.configure_for_workload(pixel_count / len(self._replicas))
        self.start_workers(pixel_count, item_count)
        if item_count == 1 and not self.worker_count:
            predictor = Predictor.from_model(self._replicas[0], with_features, timer)
            yield from (process_item(item, predictor) for item in items)
            return
        if self._pool is None:
            self._set_pool(ThreadPool(self._scheduler, self._choose_thread_count()))
        assert self._pool
        model_info = ModelInfo.from_model(self._replicas[0])
        item_bytes = MEMORY_BYTES_PER_PIXEL * pixel_count / (item_count or float("inf"))
        max_running_tasks = max(1, get_available_memory_bytes() // max(item_bytes, 1))
        job = Job(process_item, model_info, with_features, item_count, max_running_tasks, timer or StageTimer())
        yield from self._pool.map_items(job, items)

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], *, pixel_count: float = 0
    ) -> Iterator[Result]:
        """Apply a function that does not call the model to each item, on this machine.

        Args:
            function: Called as `function(item)`, under the conditions that `run` states.
            items: The inputs, which are consumed a bounded number ahead of the results.
            pixel_count: The total number of pixels. It determines whether to start worker processes.

        Returns:
            An iterator of the results, in input order.
        """
        self.start_workers(pixel_count)
        if self._pool and self.worker_count:
            return self._pool.map_items(Job(function), items)
        return map_with_prefetch(function, items, count_usable_cores())

    def start_workers(self, pixel_count: float, item_count: int | None = None) -> None:
        """Start the worker processes, if the job needs them and they are not running. This does not wait for them.

        Args:
            pixel_count: The total number of pixels in the job.
            item_count: The number of items, if it is known. By default no more workers are started than that.
        """
        if self.worker_count or not (worker_count := self._choose_worker_count(pixel_count, item_count)):
            return
        from dmgbench.engine.executors.processes import ProcessPool

        thread_count = max(MIN_THREADS_PER_WORKER, -(-self._count_pairs_in_flight() // worker_count))
        self._set_pool(
            ProcessPool(self._scheduler, worker_count, 1 if self._replicas[0].runs_in_workers else thread_count)
        )
        self.worker_count = worker_count

    def _set_pool(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._cleanup.callback(pool.close)

    def _choose_worker_count(self, pixel_count: float, item_count: int | None) -> int:
        if self._options.workers is not None:
            return self._options.workers
        worker_count_limits = [count_usable_cores(), pixel_count / MIN_PIXELS_PER_WORKER, item_count or float("inf")]
        if min(worker_count_limits) < 2 or os.name != "posix":
            return 0
        worker_count = int(min(*worker_count_limits, get_available_memory_bytes() / MEMORY_BYTES_PER_WORKER))
        return worker_count if worker_count > 1 else 0

    def _choose_thread_count(self) -> int:
        # CPU inference competes with the workers for cores, whereas GPU inference leaves all cores for decoding.
        core_count = count_usable_cores() // (2 if self._replicas[0].card.device == "cpu" else 1)
        return max(core_count, self._count_pairs_in_flight())

    def _count_pairs_in_flight(self) -> int:
        return BATCHES_IN_FLIGHT * self.batch_size * len(self._replicas)


def copy_with_merged_card(model: DamageModel, cards: Sequence[ModelCard]) -> DamageModel:
    """Copy a model and merge its replicas' cards.

    Args:
        model: Primary replica, which is not modified.
        cards: The card of each of its replicas.

    Returns:
        A shallow copy of `model` whose card lists the replicas' devices and precisions, joined by "+".
    """
    merged_model = copy(model)
    merged_model.card = replace(
        model.card,
        device="+".join(sorted({card.device for card in cards})),
        precision="+".join(sorted({card.precision for card in cards})),
    )
    return merged_model
