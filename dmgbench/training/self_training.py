"""Self-training in rounds. Each round trains on pseudo-labels that the network predicts at its start."""

import shutil
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import write_bytes
from dmgbench.core.progress import Progress, track_progress
from dmgbench.data.codecs import encode_png
from dmgbench.data.masks import read_class_indices
from dmgbench.training.loop import STATE_FILE, Objective, Schedule, fit_network
from dmgbench.training.processes import TrainingProcesses, initialize_processes
from dmgbench.training.pseudo_labels import Probabilities, PseudoLabelMethod

MAX_GRADIENT_NORM = 35.0  # as in LoveDA's reference implementation
type Raster = NDArray[Any]  # an image or a mask


class SelfTrainingObjective(Objective):
    """An objective with unlabeled target tiles.

    If `method` is None, it runs the same rounds without the target tiles, as a control.
    """

    method: PseudoLabelMethod | None
    target_count: int
    first_step = 0  # the first step of the current round
    label_directory: Path

    @abstractmethod
    def predict_probabilities(self, target_index: int) -> Sequence[Probabilities]:
        """Predict class probabilities for a whole target tile.

        Args:
            target_index: Zero-based position in the sequence of unlabeled tiles.

        Returns:
            One probability array per head.
        """

    def get_label_path(self, target_index: int, head_index: int) -> Path:
        """Return the path of a pseudo-label mask of the current round.

        Args:
            target_index: Zero-based position in the sequence of unlabeled tiles.
            head_index: Zero-based position in the result of `predict_probabilities`.

        Returns:
            A PNG path in `label_directory`.
        """
        return self.label_directory / f"{target_index}-{head_index}.png"

    def read_labels(self, target_index: int) -> list[Raster]:
        """Read a target tile's pseudo-labels of the current round.

        Args:
            target_index: Zero-based position in the sequence of unlabeled tiles.

        Returns:
            One label mask per head.
        """
        return list(
            map(read_class_indices, takewhile(Path.is_file, map(partial(self.get_label_path, target_index), count())))
        )


def train_rounds(
    objective: SelfTrainingObjective,
    round_step_ranges: Sequence[range],
    state_directory: Path,
    processes: TrainingProcesses,
    task_title: str,
    progress: Progress,
) -> None:
    """Alternate between pseudo-labeling and training. Only the latest round's state is retained, for resuming.

    Args:
        objective: Objective whose network is trained in place.
        round_step_ranges: Step range of each round.
        state_directory: Parent directory of each round's pseudo-labels and resume state.
        processes: Processes that train together.
        task_title: Prefix of the task titles for `progress`.
        progress: Receives the task title and the completed and total step counts.

    Raises:
        DmgbenchError: If training fails, as described in `fit_network`.
    """
    round_directories = [
        state_directory / f"round-{round_number}" for round_number in range(1, len(round_step_ranges) + 1)
    ]
    started_indices = [
        round_index
        for round_index, round_directory in enumerate(round_directories)
        if (round_directory / STATE_FILE).is_file()
    ]
    objective.network.to(processes.runtime.device)
    for round_index in range(max(started_indices, default=0), len(round_step_ranges)):
        step_range, round_title = (
            round_step_ranges[round_index],
            f"{task_title}, round {round_index + 1} of {len(round_step_ranges)}",
        )
        objective.first_step, objective.label_directory = step_range.start, round_directories[round_index] / "labels"
        if objective.method and round_index not in started_indices:
            _write_pseudo_labels(objective, objective.method, f"{round_title}: pseudo-labeling", progress)
        schedule = Schedule(
            len(step_range),
            step_range.start,
            1,
            final_learning_rate_fraction=1,
            average_weights=False,
            max_gradient_norm=MAX_GRADIENT_NORM,
        )
        fit_network(
            objective, schedule, round_directories[round_index], processes, task_title=round_title, progress=progress
        )
        if round_index:
            shutil.rmtree(round_directories[round_index - 1], ignore_errors=True)


def split_steps(step_range: range, round_count: int) -> list[range]:
    """Split a step range into rounds of nearly equal length.

    Args:
        step_range: Steps to split.
        round_count: Maximum number of ranges, at least 1.

    Returns:
        Consecutive non-empty ranges: `round_count` of them, or one per step if there are fewer steps.
    """
    boundaries = sorted({step_range.start + len(step_range) * index // round_count for index in range(round_count + 1)})
    return list(map(range, boundaries, boundaries[1:]))


def initialize_single_process(device: str) -> TrainingProcesses:
    """Select the device for self-training, which does not support multiple processes.

    Args:
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".

    Returns:
        A process group of size 1.

    Raises:
        DmgbenchError: If `torchrun` started several processes, or the device is not available.
    """
    processes = initialize_processes(device)
    if processes.world_size > 1:
        raise DmgbenchError("Self-training runs in one process. Start it without torchrun.")
    return processes


def sample_aligned_crops(rasters: Sequence[Raster], crop_size: int, rng: np.random.Generator) -> list[Raster]:
    """Crop the same random square from each raster, with the same random 90° rotation and flip.

    Args:
        rasters: Images and masks of equal height and width.
        crop_size: Side of the square in pixels.
        rng: Source of randomness for the offset, rotation and flip.

    Returns:
        One crop per raster.
    """
    top, left = (rng.integers(side_px - crop_size + 1) for side_px in rasters[0].shape[:2])
    quarter_turn_count, flip_direction = int(rng.integers(4)), rng.choice((1, -1))
    return [
        np.rot90(raster[top : top + crop_size, left : left + crop_size], quarter_turn_count)[::flip_direction]
        for raster in rasters
    ]


def _write_pseudo_labels(
    objective: SelfTrainingObjective, pseudo_label_method: PseudoLabelMethod, task_title: str, progress: Progress
) -> None:
    objective.network.eval()
    masks_by_tile = pseudo_label_method.iter_labels(
        lambda: map(
            objective.predict_probabilities,
            track_progress(range(objective.target_count), task_title, objective.target_count, progress),
        )
    )
    for target_index, head_masks in enumerate(masks_by_tile):
        for head_index, mask in enumerate(head_masks):
            write_bytes(objective.get_label_path(target_index, head_index), encode_png(mask))
