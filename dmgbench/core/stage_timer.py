"""Per-stage timing of a run."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class StageTimer:
    """Accumulates the seconds spent in each stage, summed over threads.

    Use `with timer(stage):` to time a block. Stages run concurrently, so their total can exceed the wall time.

    Attributes:
        seconds_by_stage: The total duration of each stage.
        item_seconds: The wall time of each item that an executor has completed.
    """

    def __init__(self) -> None:
        self.seconds_by_stage: dict[str, float] = defaultdict(float)
        self.item_seconds: list[float] = []
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.add_seconds({stage: time.perf_counter() - start_time})

    def add_seconds(self, seconds_by_stage: Mapping[str, float]) -> None:
        """Add durations that were measured elsewhere.

        Args:
            seconds_by_stage: The duration of each stage.
        """
        with self._lock:
            for stage, seconds in seconds_by_stage.items():
                self.seconds_by_stage[stage] += seconds
