"""Execution of multiple tasks that reports all their validation errors together."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import batched
from typing import Any

from dmgbench.core.errors import DmgbenchError, raise_validation_errors
from dmgbench.core.hardware import count_usable_cores
from dmgbench.core.threads import map_with_prefetch

MAX_CHUNK_SIZE, MIN_CHUNKS_PER_CORE = 32, 4


def run_collecting_errors[Result](*tasks: Callable[[], Result]) -> list[Result]:
    """Run every task, even after one raises `DmgbenchError`.

    Args:
        *tasks: Functions to call in order.

    Returns:
        The result of each task.

    Raises:
        DmgbenchError: If any task fails. It lists the errors of all tasks.
    """
    results: list[Result] = []
    error_messages: list[str] = []
    for task in tasks:
        try:
            results.append(task())
        except DmgbenchError as error:
            error_messages.extend(error.messages)
    raise_validation_errors(error_messages)
    return results


def map_collecting_errors[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], parallel_map: Callable[..., Iterable[Any]] | None = None
) -> list[Result]:
    """Apply a function to every item concurrently, even after a call raises `DmgbenchError`.

    Args:
        function: Callable that receives one item.
        items: Arguments of `function`, one per call.
        parallel_map: An ordered `map` that receives chunks of items. None uses a thread for each core.

    Returns:
        The results, in the order of `items`.

    Raises:
        DmgbenchError: If any call fails. It lists the errors of all calls.
    """
    core_count = count_usable_cores()
    parallel_map = parallel_map or partial(map_with_prefetch, thread_count=core_count)
    chunk_size = min(MAX_CHUNK_SIZE, 1 + len(items) // (MIN_CHUNKS_PER_CORE * core_count))
    chunk_results = list(parallel_map(partial(_process_chunk, function), batched(items, chunk_size)))
    raise_validation_errors([message for _, messages in chunk_results for message in messages])
    return [result for results, _ in chunk_results for result in results]


def _process_chunk(function: Callable[[Any], Any], chunk: Sequence[Any]) -> tuple[list[Any], Sequence[str]]:
    try:
        return run_collecting_errors(*(partial(function, item) for item in chunk)), []
    except DmgbenchError as error:
        return [], error.messages
