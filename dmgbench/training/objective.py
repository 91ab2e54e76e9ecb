"""The training objective for one stage of a damage network."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn

from dmgbench.core.model_metadata import ModelSpec
from dmgbench.data.xbd.ground_truth import GroundTruth
from dmgbench.metrics.counts import compute_tile_counts
from dmgbench.metrics.scores import SCORED_CLASS_NAMES, compute_xview2_score, score_tiles
from dmgbench.models.architecture import Architecture, Stage
from dmgbench.models.checkpoint import Checkpoint
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.losses import INTERIOR, UNCLASSIFIED
from dmgbench.models.runtime.devices import Runtime
from dmgbench.results.evaluation import METRIC_NAMES, TileCounts
from dmgbench.training.augmentation import build_augmented_batch
from dmgbench.training.config import TrainingConfig
from dmgbench.training.crops import MAX_SHIFT_PX, CropSampler
from dmgbench.training.loop import Metrics, Objective
from dmgbench.training.muon import RelativeMuon
from dmgbench.training.tile_store import TrainingTile


@dataclass(kw_only=True)
class DamageObjective(Objective):
    architecture: Architecture
    checkpoint: Checkpoint  # its network is trained in place
    stage: Stage
    crop_sampler: CropSampler
    validation_tiles: Sequence[TrainingTile]
    selects_weights: bool  # False if `validation_tiles` are also trained on, so their metrics are biased
    is_supervised: Callable[[TrainingTile], bool]  # whether a tile's damage labels may be used
    config: TrainingConfig  # with all defaults resolved
    runtime: Runtime
    save_checkpoint: Callable[[nn.Module, int], None] | None = None

    def __post_init__(self) -> None:
        self.network, self.memory_format = self.checkpoint.network, self.architecture.memory_format

    def create_optimizer(self) -> torch.optim.Optimizer:
        assert self.config.rate
        if self.config.optimizer == "muon":
            parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
            return RelativeMuon(parameters, self.config.rate)
        return self.stage.build_optimizer(self.network, self.config.rate)

    def set_training_mode(self) -> None:
        self.stage.set_training_mode(self.network, self.runtime.device)

    def load_batch(self, rng: np.random.Generator) -> Tensor:
        # A localization-only stage applies the building labels to the post image too, so it must not be shifted.
        max_shift_px = MAX_SHIFT_PX if self.stage.trains_damage else 0
        assert self.config.batch_size
        crops = [self.crop_sampler.sample_crop(rng, max_shift_px) for _ in range(self.config.batch_size)]
        # A transfer from pinned memory is asynchronous, so the host can queue the step's kernels meanwhile.
        batch = torch.empty(len(crops), *crops[0].shape, dtype=torch.uint8, pin_memory=self.runtime.is_cuda)
        np.stack(crops, out=batch.numpy())
        return batch

    def compute_loss(self, batch: Tensor) -> Tensor:
        augmented_batch = build_augmented_batch(
            batch,
            self.runtime.device,
            self.stage.cutmix_fraction,
            degrade=self.config.augmentation == "robust",
            has_teacher=self.config.teacher is not None,
        )
        return self.stage.compute_loss(self.network, augmented_batch)

    def validate(self, network: nn.Module) -> Metrics:
        """Compute the metrics of `eval` on the validation tiles.

        Args:
            network: Network to evaluate. It is copied, because inference optimization modifies it.

        Returns:
            Metrics by name, or none without validation tiles. If `selects_weights`, "quality" is the selection score.
        """
        if not self.validation_tiles:
            return {}
        spec = ModelSpec(device=str(self.runtime.device), precision=self.runtime.precision)
        model = self.architecture.build_model(
            replace(self.checkpoint, network=copy.deepcopy(network).cpu()), spec, None
        )
        tile_counts = [self._compute_tile_counts(model, tile) for tile in self.validation_tiles]
        scores = score_tiles(tile_counts)
        metrics, selection_score = {"bld_1": scores.bld_1}, scores.bld_1
        if self.stage.trains_damage:
            metrics = {name: getattr(scores, name) for name in METRIC_NAMES} | _compute_damaged_fractions(tile_counts)
            # With few tiles, one rare class at 0 would zero the harmonic mean, so selection uses the arithmetic mean.
            present_class_scores = [metrics[name] for name in SCORED_CLASS_NAMES[1:] if scores.support[name]] or [0]
            selection_score = compute_xview2_score(selection_score, fmean(present_class_scores))
        return metrics | {"quality": selection_score} if self.selects_weights else metrics

    def save_best_network(self, network: nn.Module, step: int) -> None:
        if self.save_checkpoint:
            self.save_checkpoint(network, step)

    def _compute_tile_counts(self, model: DamageModel, tile: TrainingTile) -> TileCounts:
        planes = np.asarray(self.crop_sampler.store.load_planes(tile))
        [prediction] = model.predict(
            *(np.stack(list(planes[first_plane : first_plane + 3]), -1)[None] for first_plane in (0, 3))
        )
        class_mask = planes[6] % INTERIOR
        supervised_mask = (class_mask != UNCLASSIFIED) & self.is_supervised(tile)
        ground_truth = GroundTruth((class_mask > 0).view(np.uint8), class_mask * supervised_mask, "training")
        return compute_tile_counts(tile.source.name, ground_truth, prediction.buildings, prediction.damage)


def _compute_damaged_fractions(tile_counts: Sequence[TileCounts]) -> Metrics:
    """Return the predicted and true damaged fractions of the labeled pixels. F1 does not show the direction of bias."""
    confusion_matrix = np.sum([tile.confusion for tile in tile_counts], 0)
    pixel_fractions = confusion_matrix / max(1, int(confusion_matrix.sum()))
    return {"called_damaged": float(pixel_fractions[:, 2:].sum()), "truly_damaged": float(pixel_fractions[1:].sum())}
