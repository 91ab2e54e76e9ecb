"""Progress callbacks for long-running jobs."""

from collections.abc import Callable, Iterable, Iterator

type Progress = Callable[[str, int, int], None]  # task title, completed step count, total step count


def ignore_progress(task_title: str, completed_count: int, total_count: int) -> None:
    """Discard a progress update. This is the default progress callback.

    Args:
        task_title: Text that identifies the task in a progress display.
        completed_count: The number of completed steps.
        total_count: The total number of steps.
    """


def track_progress[Item](
    items: Iterable[Item], task_title: str, total_count: int, progress: Progress
) -> Iterator[Item]:
    """Report progress while the caller iterates.

    Args:
        items: The items to iterate over.
        task_title: Text that `progress` receives to identify the task.
        total_count: The number of items.
        progress: The callback, which is called at the start and after each item is consumed.

    Yields:
        Each element of `items`.
    """
    progress(task_title, 0, total_count)
    for completed_count, item in enumerate(items, 1):
        yield item
        progress(task_title, completed_count, total_count)
