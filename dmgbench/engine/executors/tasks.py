"""The units of work of a worker pool."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dmgbench.core.stage_timer import StageTimer
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.predictor import ModelInfo, ModelSession, Predictor, Request


class TaskAbortedError(Exception):
    """Raised in a worker if the model failed on its request. The main process retains the original exception."""


class TaskOutcome(NamedTuple):
    """The return value or exception of one task, and its duration in each stage and in total."""

    result: Any
    error: BaseException | None
    stage_seconds: Mapping[str, float] = {}
    seconds: float = 0


@dataclass(frozen=True, eq=False)
class Job:
    """A function to apply to many items.

    Attributes:
        function: Called as `function(item, predictor)`, or as `function(item)` if `model_info` is None.
        model_info: The attributes of the job's model.
        with_features: Whether predictions include the model's feature maps.
        max_batch_size: An upper limit on the batch size, so that a short job is not padded to a full batch.
        max_running_tasks: An upper limit on the concurrent tasks, so that large items fit in memory.
        timer: Accumulates the time of each stage, in the main process.
    """

    function: Callable[..., Any]
    model_info: ModelInfo | None = None
    with_features: bool = False
    max_batch_size: int | None = None
    max_running_tasks: float = float("inf")
    timer: StageTimer = field(default_factory=StageTimer)

    def process_item(
        self, item: Any, send_request: Callable[[Request], Any], local_model: DamageModel | None = None
    ) -> TaskOutcome:
        """Apply `function` to one item, in a worker.

        Args:
            item: First argument of `function`.
            send_request: Sends a request to the main process and returns the response, or None if the model failed.
            local_model: The worker's copy of the model, if any, in which case no request is sent.

        Returns:
            The result, or the exception that `function` raised.
        """

        def get_response(request: Request) -> Any:
            if (response := send_request(request)) is None:
                raise TaskAbortedError
            return response

        timer, start_time = StageTimer(), time.perf_counter()
        try:
            if self.model_info is None:
                result = self.function(item)
            elif local_model:
                result = self.function(item, Predictor.from_model(local_model, self.with_features, timer))
            else:
                result = self.function(item, Predictor(self.model_info, get_response, timer))
        except BaseException as error:
            return TaskOutcome(None, error)
        return TaskOutcome(result, None, dict(timer.seconds_by_stage), time.perf_counter() - start_time)


@dataclass(eq=False)
class Task:
    """The main process's record of one item."""

    job: Job
    item: Any
    attempt_count: int = 0
    is_cancelled: bool = False
    session: ModelSession | None = None  # retains the first-stage output
    model_error: BaseException | None = None
    outcome: TaskOutcome | None = None


class Channel(ABC):
    """The main process's connection to one worker thread, which processes one task at a time.

    Attributes:
        task: The task in progress, or None if the worker thread is idle.
    """

    task: Task | None = None

    @abstractmethod
    def send_task(self, task: Task) -> None:
        """Start a task on the idle worker thread.

        Args:
            task: The task whose job and item are sent.
        """

    @abstractmethod
    def send_response(self, response: Any) -> None:
        """Send the response to the worker thread's request. Any thread may call this.

        Args:
            response: The model's output, or None if the model failed.
        """

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Allocate an array that `send_response` passes to the worker thread without a copy.

        Args:
            shape: Length of each axis.
            dtype: Element type, which with `shape` determines the allocation size.

        Returns:
            An uninitialized array.
        """
        return np.empty(shape, dtype)
