"""A worker pool of threads in the main process, for jobs that are too small to amortize starting processes."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from dmgbench.engine.executors.batching import BatchScheduler
from dmgbench.engine.executors.pool import WorkerPool
from dmgbench.engine.executors.tasks import Channel, Task


class _ThreadChannel(Channel):
    def __init__(self, message_queue: SimpleQueue[tuple[Channel, Any]]) -> None:
        self._messages, self._is_closed = message_queue, False
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self.thread = threading.Thread(target=self._process_tasks, name="worker", daemon=True)
        self.thread.start()

    def send_task(self, task: Task) -> None:
        self._inbox.put(task)

    def send_response(self, response: Any) -> None:
        self._inbox.put(response)

    def close(self) -> None:
        """Abort the request in progress, and end the thread."""
        self._is_closed = True
        self._inbox.put(None)

    def _process_tasks(self) -> None:
        while not self._is_closed and (task := self._inbox.get()):
            self._messages.put((self, task.job.process_item(task.item, self._send_request)))

    def _send_request(self, request: Any) -> Any:
        self._messages.put((self, request))
        return None if self._is_closed else self._inbox.get()


class ThreadPool(WorkerPool):
    """Starts up to `thread_count` threads, as tasks need them. Nothing is pickled or copied."""

    def __init__(self, scheduler: BatchScheduler, thread_count: int) -> None:
        super().__init__(scheduler)
        self._thread_count = thread_count
        self._messages: SimpleQueue[tuple[Channel, Any]] = SimpleQueue()
        self._channels: list[_ThreadChannel] = []

    @property
    def channel_count(self) -> int:
        return self._thread_count

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
        for channel in self._channels:
            channel.thread.join()

    def _get_idle_channel(self) -> Channel:
        if len(self._channels) == self._running_task_count:
            self._channels.append(_ThreadChannel(self._messages))
        return next(channel for channel in self._channels if channel.task is None)

    def _receive_messages(self, timeout: float | None) -> Iterator[tuple[Channel, Any]]:
        with suppress(Empty):
            yield self._messages.get(timeout=timeout)
            while True:
                yield self._messages.get_nowait()
