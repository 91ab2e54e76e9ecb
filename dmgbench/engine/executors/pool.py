"""The event loop that assigns tasks to worker threads and serves their model requests."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from dmgbench.engine.executors.batching import BatchScheduler
from dmgbench.engine.executors.tasks import Channel, Job, Task, TaskOutcome

TASKS_PER_CHANNEL = 3  # limits the number of results that are buffered until an earlier item completes


class WorkerPool(ABC):
    """Runs jobs on worker threads, in this process or in others. The event loop runs while a result is awaited."""

    def __init__(self, scheduler: BatchScheduler) -> None:
        self.scheduler = scheduler
        self._queued_tasks: deque[Task] = deque()
        self._running_task_count = 0

    @property
    @abstractmethod
    def channel_count(self) -> int:
        """The number of tasks that can run concurrently."""

    @abstractmethod
    def _get_idle_channel(self) -> Channel:
        """Return a channel without a task. Fewer than `channel_count` tasks are running."""

    @abstractmethod
    def _receive_messages(self, timeout: float | None) -> Iterable[tuple[Channel, Any]]:
        """Wait up to `timeout` seconds, and return the requests and task outcomes that have arrived."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers and release their resources."""

    def map_items(self, job: Job, items: Iterable[Any]) -> Iterator[Any]:
        """Process items concurrently, a bounded number ahead of the consumer.

        Args:
            job: Per-item function, with its model attributes and concurrency limits.
            items: Inputs of `job.function`, which are consumed lazily.

        Yields:
            The results, in input order. The exception of a failed item is raised at its position.
        """
        tasks: deque[Task] = deque()
        try:
            for item in items:
                tasks.append(Task(job, item))
                self._queued_tasks.append(tasks[-1])
                self._dispatch_tasks()
                if len(tasks) >= TASKS_PER_CHANNEL * self.channel_count:
                    yield self._wait_for_result(tasks.popleft())
            while tasks:
                yield self._wait_for_result(tasks.popleft())
        finally:
            for task in tasks:
                task.is_cancelled = True

    def _wait_for_result(self, task: Task) -> Any:
        self._handle_messages(0)  # keeps the workers busy while the consumer takes completed results
        while task.outcome is None:
            timeout = self.scheduler.get_timeout(self._running_task_count)
            if timeout == 0:
                self.scheduler.run_next_batch()
            self._handle_messages(timeout)
        if error := task.model_error or task.outcome.error:
            raise error
        task.job.timer.add_seconds(task.outcome.stage_seconds)
        task.job.timer.item_seconds.append(task.outcome.seconds)
        return task.outcome.result

    def _handle_messages(self, timeout: float | None) -> None:
        for channel, message in self._receive_messages(timeout):
            assert channel.task
            if isinstance(message, TaskOutcome):
                self._release_channel(channel).outcome = message
            else:
                self.scheduler.enqueue_request(message, channel, channel.task)
        self._dispatch_tasks()

    def _dispatch_tasks(self) -> None:
        while self._queued_tasks and self._running_task_count < min(
            self.channel_count, self._queued_tasks[0].job.max_running_tasks
        ):
            task = self._queued_tasks.popleft()
            if not task.is_cancelled:
                channel = self._get_idle_channel()
                channel.send_task(task)
                channel.task = task
                task.attempt_count += 1
                self._running_task_count += 1

    def _release_channel(self, channel: Channel) -> Task:
        task, channel.task = channel.task, None
        assert task
        task.session = None
        self._running_task_count -= 1
        return task
