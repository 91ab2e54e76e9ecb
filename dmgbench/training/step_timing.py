"""Step timing, for estimating the duration of a training run."""

import time
from itertools import pairwise
from statistics import median

from dmgbench.core.progress import ignore_progress
from dmgbench.training.trainer import Trainer


def measure_step_seconds(trainer: Trainer, step_count: int = 5) -> dict[str, float]:
    """Measure the duration of a training step, from loading the crops to updating the weights.

    Args:
        trainer: Trainer whose stages are timed.
        step_count: Number of steps to time in each stage.

    Returns:
        The median seconds per step, by stage name.
    """
    # This warm-up samples the same crops as the timed run, so the tile cache is filled, as it is in a long run.
    trainer.run_trial_steps(step_count, ignore_progress)
    timestamps_by_stage: dict[str, list[float]] = {}
    trainer.run_trial_steps(
        step_count, lambda stage_name, *_: timestamps_by_stage.setdefault(stage_name, []).append(time.perf_counter())
    )
    return {
        stage_name: median(end_time - start_time for start_time, end_time in pairwise(stage_timestamps))
        for stage_name, stage_timestamps in timestamps_by_stage.items()
    }
