"""Concurrent mapping over an iterable with bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from dmgbench.core.hardware import count_usable_cores


class ParallelMap(Protocol):
    """An ordered, lazy `map` that may run in other processes, so its function, items and results must be picklable."""

    def __call__[Item, Output](self, function: Callable[[Item], Output], items: Iterable[Item], /) -> Iterator[Output]:
        """Apply `function` to each of `items`, and yield the results in order."""


def map_on_threads[Item, Output](function: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
    """Apply `function` to `items` with one thread per core. Jobs without an executor use this `ParallelMap`.

    Args:
        function: Thread-safe callable that receives one item.
        items: Arguments of `function`, one per call.

    Returns:
        An iterator over the results, in input order.
    """
    return map_with_prefetch(function, items, count_usable_cores())


def map_with_prefetch[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], thread_count: int
) -> Iterator[Output]:
    """Apply a function to each item on a thread pool, a bounded number of items ahead of the consumer.

    Args:
        function: The function to apply. Its exceptions propagate to the consumer.
        items: Arguments of `function`, one per call.
        thread_count: The pool size and prefetch depth. With 1, the items are processed sequentially.

    Yields:
        The results, in input order.
    """
    futures: deque[Future[Output]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
