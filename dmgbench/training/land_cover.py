"""Land cover training on labeled source tiles, with optional self-training on unlabeled target tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dmgbench.core.nodata import detect_black_nodata
from dmgbench.core.progress import Progress, ignore_progress
from dmgbench.data.images import read_image
from dmgbench.data.loveda.tiles import LandTile, read_land_tile
from dmgbench.models.land_cover import compute_land_cover_logits
from dmgbench.results.fairness import LandSettings
from dmgbench.training.processes import TrainingProcesses
from dmgbench.training.pseudo_labels import Cbst, Iast, Probabilities, PseudoLabelMethod, compute_cross_entropy
from dmgbench.training.self_training import SelfTrainingObjective, sample_aligned_crops, split_steps, train_rounds

LEARNING_RATE, PRETRAINED_LEARNING_RATE = 1e-3, 1e-4
INTERVAL_COUNT = 15  # intervals per run; with 15,000 steps, the target tiles are pseudo-labeled every 1,000 steps
MIN_ROUND_STEPS = 25
TILE_CACHE_SIZE = 64


@dataclass(frozen=True)
class AdaptationPlan:
    name: str
    method: PseudoLabelMethod | None
    warm_up_intervals: int = 4  # the number of initial intervals that train on the source tiles only


def build_adaptation_plan(method_name: str, target_area: str | None) -> AdaptationPlan:
    """Return a method's settings from LoveDA's reference implementation.

    Args:
        method_name: "none", "cbst" or "iast".
        target_area: "rural" or "urban". None, a mixed target, has no reference settings and uses the urban ones.

    Returns:
        The pseudo-label method and the length of the warm-up.
    """
    is_rural = target_area == "rural"
    return {
        "none": AdaptationPlan(method_name, None),
        "cbst": AdaptationPlan(method_name, Cbst(labeled_fraction=0.1 if is_rural else 0.5)),
        "iast": AdaptationPlan(method_name, Iast(), warm_up_intervals=8 if is_rural else 4),
    }[method_name]


class LandCoverObjective(SelfTrainingObjective):
    """Land cover segmentation. The target is given as image paths, so its ground truth cannot be read here."""

    def __init__(
        self,
        network: nn.Module,
        source_tiles: Sequence[LandTile],
        target_paths: Sequence[Path],
        settings: LandSettings,
        processes: TrainingProcesses,
    ) -> None:
        self.network, self.source_tiles, self.target_paths = network, source_tiles, target_paths
        self.settings, self.processes = settings, processes
        self.method, self.target_count = None, len(target_paths)
        self._read_source_tile = lru_cache(TILE_CACHE_SIZE)(read_land_tile)
        self._read_target_image = lru_cache(TILE_CACHE_SIZE)(read_image)

    def create_optimizer(self) -> torch.optim.Optimizer:
        decay_factor = (1 - self.first_step / self.settings.steps) ** 0.9
        parameters_by_learning_rate: dict[float, list[Tensor]] = {}
        for name, parameter in self.network.named_parameters():
            learning_rate = (
                PRETRAINED_LEARNING_RATE if self.settings.pretrained and ".encoder." in name else LEARNING_RATE
            )
            parameters_by_learning_rate.setdefault(learning_rate * decay_factor, []).append(parameter)
        return torch.optim.Adam(
            [
                {"params": parameters, "lr": learning_rate}
                for learning_rate, parameters in parameters_by_learning_rate.items()
            ]
        )

    def load_batch(self, rng: np.random.Generator) -> list[Tensor]:
        batch_size, crop_size = self.settings.batch, self.settings.crop
        crops = [
            sample_aligned_crops(self._read_source_tile(self.source_tiles[index]), crop_size, rng)
            for index in rng.integers(len(self.source_tiles), size=batch_size).tolist()
        ]
        if self.method:
            crops += [
                sample_aligned_crops(
                    (self._read_target_image(self.target_paths[index]), *self.read_labels(index)), crop_size, rng
                )
                for index in rng.integers(self.target_count, size=batch_size).tolist()
            ]
        return [torch.from_numpy(np.stack(raster)) for raster in zip(*crops, strict=True)]

    def compute_loss(self, batch: list[Tensor]) -> Tensor:
        images, labels = (raster.to(self.processes.runtime.device) for raster in batch)
        # One forward pass, so that batch norm sees both domains together, as its running statistics do.
        logits, source_count = self.network(images.permute(0, 3, 1, 2) / 255), self.settings.batch
        loss = compute_cross_entropy(logits[:source_count], labels[:source_count])
        return loss + self.method.compute_loss(logits[source_count:], labels[source_count:]) if self.method else loss

    def predict_probabilities(self, target_index: int) -> list[Probabilities]:
        image = self._read_target_image(self.target_paths[target_index])
        return [
            compute_land_cover_logits(self.network, image, self.processes.runtime).softmax(0).cpu().numpy()
            * (detect_black_nodata(image) == 0)
        ]


def train_land_cover(
    objective: LandCoverObjective,
    plan: AdaptationPlan,
    state_directory: Path,
    task_title: str,
    progress: Progress = ignore_progress,
) -> None:
    """Run the source-only warm-up, followed by the self-training rounds.

    Args:
        objective: Objective whose network is trained in place.
        plan: Pseudo-label method and warm-up length.
        state_directory: Directory of the resume state. Plans with the same directory and warm-up length share the
            warm-up.
        task_title: Prefix of the task titles for `progress`.
        progress: Receives the task title and the completed and total step counts.

    Raises:
        DmgbenchError: If training fails, as described in `fit_network`.
    """
    step_count = objective.settings.steps
    warm_up_step_count = step_count * plan.warm_up_intervals // INTERVAL_COUNT
    round_count = min(
        INTERVAL_COUNT - plan.warm_up_intervals, max(1, (step_count - warm_up_step_count) // MIN_ROUND_STEPS)
    )
    stages = [
        (f"warm-up-{warm_up_step_count}", None, split_steps(range(warm_up_step_count), 1)),
        (plan.name, plan.method, split_steps(range(warm_up_step_count, step_count), round_count)),
    ]
    for stage_name, objective.method, round_step_ranges in stages:
        train_rounds(
            objective,
            round_step_ranges,
            state_directory / stage_name,
            objective.processes,
            f"{task_title}, {stage_name}",
            progress,
        )
