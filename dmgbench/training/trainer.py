"""Training of a damage network, from a tile partition and a configuration to a checkpoint."""

import hashlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path

import msgspec
from torch import nn

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.events import XBD_EVENT_HAZARDS, get_hazard, is_synthetic_tile, parse_event_name
from dmgbench.core.progress import Progress, ignore_progress
from dmgbench.data.xbd.file_names import FileRole
from dmgbench.data.xbd.splits import Partition, is_post_only
from dmgbench.data.xbd.tiles import Tile
from dmgbench.engine.run_directory import RunIdentity
from dmgbench.models.architecture import Stage
from dmgbench.models.checkpoint import Checkpoint, write_checkpoint
from dmgbench.models.named_model import XBD_LICENCE
from dmgbench.training.config import CROP_MULTIPLE, MAX_CROP_SIZE, MIN_CROP_SIZE, TrainingConfig
from dmgbench.training.crops import ROOF_DAMAGE_HAZARD, CropSampler, is_damage_supervised
from dmgbench.training.lineage import Lineage
from dmgbench.training.loop import FitSummary, Metrics, Schedule, fit_network
from dmgbench.training.objective import DamageObjective
from dmgbench.training.processes import TrainingProcesses
from dmgbench.training.tile_store import TileStore, TrainingTile
from dmgbench.training.training_directory import TrainingDirectory

BEST_FILE, STAGE_FILE, METRICS_FILE = "best.safetensors", "stage.safetensors", "metrics.jsonl"
GPU_BATCH_SIZE, CPU_BATCH_SIZE, CPU_CROP_SIZE = 32, 4, 256
FINE_TUNING_LEARNING_RATE_FACTOR = 0.2  # multiplies the default learning rate
MUON_LEARNING_RATE = 0.0006
# Fine-tuning on few tiles mostly learns the class frequencies of the crops, and then predicts those frequencies.
MIN_TILES_FOR_VALIDATION = 5  # with fewer tiles, a split can bias the class frequencies of the training tiles
MIN_TILES_FOR_BALANCING = 100
MAX_MONITORED_TILE_COUNT = 16
VALIDATION_PIXEL_FRACTION = 0.25  # of the training pixels; validation then takes about 1/12 of the time
# Stored training identities depend on this order. Append new roles at the end.
FINGERPRINT_ROLE_ORDER = (
    FileRole.PRE_MASK,
    FileRole.PRE_TARGET,
    FileRole.POST_MASK,
    FileRole.DAMAGE,
    FileRole.POST_TARGET,
    FileRole.LOCALIZATION,
    FileRole.POST_IMAGE,
    FileRole.POST_LABEL,
    FileRole.PRE_IMAGE,
    FileRole.PRE_LABEL,
)


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of a training run.

    Attributes:
        checkpoint: Path of the final checkpoint.
        config: Training configuration, with all defaults resolved.
        stages: Summary of each stage, by name.
        initial_metrics: Metrics of the initial weights when fine-tuning, otherwise empty.
        training_tiles: Number of training tiles.
        post_only_tiles: Number of training tiles without a pre image.
        validation_tiles: Number of validation tiles that were scored.
        synthetic: Whether any training tile is synthetic.
    """

    checkpoint: Path
    config: TrainingConfig
    stages: dict[str, FitSummary]
    initial_metrics: Metrics
    training_tiles: int
    post_only_tiles: int
    validation_tiles: int
    synthetic: bool


class Trainer:
    """Trains the stages of a damage network. The constructor validates all inputs.

    Args:
        partition: Training, validation and test tiles. The files of test tiles are never opened.
        config: Hyperparameters, whose unset values are resolved here.
        tile_store: Cache of decoded tiles.
        processes: Processes that train together.

    Raises:
        DmgbenchError: If a tile or option is invalid, no usable training pair exists, or a parent checkpoint was
            trained on held-out data.
    """

    def __init__(
        self, partition: Partition, config: TrainingConfig, tile_store: TileStore, processes: TrainingProcesses
    ) -> None:
        self.store, self.processes = tile_store, processes
        self.lineage = lineage = Lineage(config)
        lineage.check_leakage(partition)
        self.fine_tuning = lineage.start is not None
        teacher_network = lineage.teacher.network if lineage.teacher else None
        self.stages = lineage.architecture.build_stages(lineage.options, self.fine_tuning, teacher_network)
        self.training_tiles, self.validation_tiles = self._split_tiles(partition, config)
        _validate_training_tiles(self.training_tiles, config.damage_hazard)
        self.config = self._resolve_defaults(config)
        self.settings = self.config.identity | lineage.compute_digests()
        self.settings |= {
            "tiles": _compute_tiles_fingerprint([*self.training_tiles, *self.validation_tiles]),
            "processes": processes.world_size,
        }
        validation_count = min(10, max(2, config.steps // 500))
        self.schedule = Schedule(config.steps, config.seed, validation_count, validate_at_start=self.fine_tuning)

    def reserve_outputs(
        self, training_directory: TrainingDirectory, subdirectory: str = "", shared_subdirectory: str = ""
    ) -> list[Path]:
        """Reserve one job per stage in the output directory.

        Args:
            training_directory: Open run directory, which records the jobs.
            subdirectory: Subdirectory for this run.
            shared_subdirectory: Subdirectory for localization-only stages, which several runs can share.

        Returns:
            The checkpoint path of each stage.

        Raises:
            DmgbenchError: If a path is that of a parent checkpoint, or belongs to another job.
        """
        checkpoint_paths = []
        for stage in self.stages:
            identity_settings, checkpoint_path = (
                self.settings | {"device": None},
                training_directory.path / subdirectory / BEST_FILE,
            )
            if not stage.trains_damage:
                identity_settings["damage_hazard"], checkpoint_path = (
                    None,
                    training_directory.path / shared_subdirectory / stage.name / STAGE_FILE,
                )
            elif stage is not self.stages[-1]:
                checkpoint_path = checkpoint_path.parent / stage.name / STAGE_FILE
            if checkpoint_path.resolve() in [parent_path.resolve() for parent_path in self.lineage.files.values()]:
                raise DmgbenchError(
                    f"This run would overwrite {checkpoint_path}, one of its inputs. Choose another output directory."
                )
            training_directory.reserve_job(
                _get_job_name(training_directory, checkpoint_path),
                RunIdentity.from_settings(identity_settings),
                [checkpoint_path],
                [checkpoint_path.with_name(METRICS_FILE)],
            )
            checkpoint_paths.append(checkpoint_path)
        return checkpoint_paths

    def train_stages(
        self,
        training_directory: TrainingDirectory,
        subdirectory: str = "",
        shared_subdirectory: str = "",
        title: str = "Training",
        progress: Progress = ignore_progress,
    ) -> TrainingResult:
        """Train each stage in order, resuming or skipping those that an earlier invocation started or finished.

        Args:
            training_directory: Open run directory, which receives the checkpoints and the resume state.
            subdirectory: Subdirectory for this run.
            shared_subdirectory: Subdirectory for localization-only stages, which several runs can share.
            title: Prefix of the task titles for `progress`.
            progress: Receives the task title and the completed and total step counts.

        Returns:
            The final checkpoint's path, the resolved configuration and the metrics.

        Raises:
            DmgbenchError: If `reserve_outputs` or `fit_network` fails.
        """
        checkpoint_paths = self.reserve_outputs(training_directory, subdirectory, shared_subdirectory)
        checkpoint = self.lineage.create_initial_checkpoint(self.config.seed, bool(self.config.pretrained))
        summaries_by_stage, initial_metrics = {}, {}
        if self.fine_tuning and len(self.stages) > 1:  # earlier stages modify the last stage's initial weights
            initial_metrics = self._build_objective(checkpoint, self.stages[-1]).validate(checkpoint.network)
        for stage, checkpoint_path in zip(self.stages, checkpoint_paths, strict=True):
            objective = self._build_objective(checkpoint, stage)
            fit_stage = partial(self._fit_stage, objective, checkpoint_path, f"{title} {stage.name}", progress)
            summaries_by_stage[stage.name] = training_directory.run_job_once(
                _get_job_name(training_directory, checkpoint_path), FitSummary, fit_stage
            )
            # The stage's checkpoint may have been written by an earlier invocation or by another experiment.
            if self.processes.is_main and checkpoint_path != checkpoint_paths[-1]:
                stored_checkpoint = self.lineage.architecture.read_checkpoint(checkpoint_path, self.lineage.model)
                checkpoint.network.load_state_dict(stored_checkpoint.network.state_dict())
        return TrainingResult(
            checkpoint_paths[-1],
            self.config,
            summaries_by_stage,
            initial_metrics or summaries_by_stage[stage.name].at_start,
            training_tiles=len(self.training_tiles),
            post_only_tiles=sum(is_post_only(tile.source) for tile in self.training_tiles),
            validation_tiles=len(objective.validation_tiles) if objective.selects_weights else 0,
            synthetic=any(is_synthetic_tile(tile.source.name) for tile in self.training_tiles),
        )

    def run_trial_steps(self, step_count: int, progress: Progress) -> None:
        """Run a few steps of each stage, without downloads, validation or outputs.

        Args:
            step_count: Number of steps in each stage.
            progress: Progress callback. Its task title is the stage name.

        Raises:
            DmgbenchError: If training fails, as described in `fit_network`.
        """
        checkpoint = self.lineage.create_initial_checkpoint(self.config.seed, use_pretrained=False)
        for stage in self.stages:
            objective, schedule = (
                replace(self._build_objective(checkpoint, stage), validation_tiles=[]),
                Schedule(step_count, validation_count=1),
            )
            with tempfile.TemporaryDirectory() as temporary_directory:
                fit_network(
                    objective,
                    schedule,
                    Path(temporary_directory),
                    self.processes,
                    task_title=stage.name,
                    progress=progress,
                )

    def _fit_stage(
        self,
        objective: DamageObjective,
        checkpoint_path: Path,
        task_title: str,
        progress: Progress,
        state_directory: Path,
    ) -> FitSummary:
        objective.save_checkpoint = partial(self._save_checkpoint, objective.checkpoint, checkpoint_path)
        metrics_path = checkpoint_path.with_name(METRICS_FILE)
        summary = fit_network(
            objective,
            self.schedule,
            state_directory,
            self.processes,
            metrics_path=metrics_path,
            task_title=task_title,
            progress=progress,
        )
        if self.processes.is_main:  # the file may have been deleted since an earlier invocation
            objective.save_checkpoint(objective.network, summary.best_step)
        return summary

    def _split_tiles(
        self, partition: Partition, config: TrainingConfig
    ) -> tuple[list[TrainingTile], list[TrainingTile]]:
        def is_usable(tile: Tile) -> bool:
            """Accept a post-only tile only if it supervises damage and the architecture supports it."""
            is_supervised = config.damage_hazard in (None, get_hazard(tile.event))
            return not is_post_only(tile) or (is_supervised and self.lineage.architecture.supports_post_only_training)

        tiles = self.store.index_tiles([*filter(is_usable, partition.training), *partition.validation])
        # Do not validate on tiles that a parent was trained on (biased) or on half-size tiles (unrepresentative).
        unbiased_names = {
            tile.name for tile in partition.validation if tile.name.lower() not in self.lineage.gradient_tiles
        }
        trains_on_all_tiles = config.all_tiles or (self.fine_tuning and len(tiles) < MIN_TILES_FOR_VALIDATION)
        validation_flags = [
            tile.source.name in unbiased_names and not tile.half_size and not trains_on_all_tiles for tile in tiles
        ]
        training_tiles = [tile for tile, is_held_out in zip(tiles, validation_flags, strict=True) if not is_held_out]
        return training_tiles, list(compress(tiles, validation_flags))

    def _resolve_defaults(self, config: TrainingConfig) -> TrainingConfig:
        """Replace each unset option with the default for the model, hardware and data."""
        architecture, runtime = self.lineage.architecture, self.processes.runtime
        batch_size = config.batch_size or (GPU_BATCH_SIZE if runtime.is_cuda else CPU_BATCH_SIZE)
        max_fitting_size = max(
            MIN_CROP_SIZE, max(min(tile.size) for tile in self.training_tiles) // CROP_MULTIPLE * CROP_MULTIPLE
        )
        crop_size = architecture.fixed_size_px or min(
            architecture.gpu_crop_px if runtime.is_cuda else CPU_CROP_SIZE, max_fitting_size
        )
        crop_size = min(max(MIN_CROP_SIZE, crop_size // CROP_MULTIPLE * CROP_MULTIPLE), MAX_CROP_SIZE)
        learning_rate = architecture.get_learning_rate(self.lineage.options, batch_size * self.processes.world_size)
        learning_rate *= FINE_TUNING_LEARNING_RATE_FACTOR if self.fine_tuning else 1
        optimizer_name = config.optimizer or (architecture.fine_tuning_optimizer if self.fine_tuning else "adamw")
        has_real_tiles = not all(is_synthetic_tile(tile.source.name) for tile in self.training_tiles)
        use_pretrained = architecture.supports_backbone and has_real_tiles and not self.fine_tuning
        return msgspec.structs.replace(
            config,
            model=self.lineage.model,
            batch_size=batch_size,
            crop=config.crop or crop_size,
            rate=config.rate or (MUON_LEARNING_RATE if optimizer_name == "muon" else learning_rate),
            augmentation=config.augmentation or "robust",
            optimizer=optimizer_name,
            pretrained=use_pretrained if config.pretrained is None else config.pretrained,
            device=runtime.device.type,
            precision=runtime.precision,
        )

    def _build_objective(self, checkpoint: Checkpoint, stage: Stage) -> DamageObjective:
        config = self.config
        assert config.crop

        def is_supervised(tile: TrainingTile) -> bool:
            return stage.trains_damage and is_damage_supervised(tile, config.damage_hazard)

        training_tiles, validation_tiles = (
            [tile for tile in tiles if stage.trains_localization or is_supervised(tile)]
            for tiles in (self.training_tiles, self.validation_tiles)
        )
        # Without validation tiles, fine-tuning still reports initial metrics, on its training tiles.
        monitored_tiles = [tile for tile in training_tiles if self.fine_tuning and not is_post_only(tile.source)]
        monitored_tiles = monitored_tiles[:: 1 + len(monitored_tiles) // MAX_MONITORED_TILE_COUNT]
        balance_classes = not self.fine_tuning or len(training_tiles) >= MIN_TILES_FOR_BALANCING
        # Synthetic damage changes the class frequencies, and supervises damage of one hazard.
        synthesize_damage = (
            config.augmentation == "robust" and balance_classes and config.damage_hazard in (None, ROOF_DAMAGE_HAZARD)
        )
        return DamageObjective(
            architecture=self.lineage.architecture,
            checkpoint=checkpoint,
            stage=stage,
            crop_sampler=CropSampler(
                self.store, training_tiles, config.crop, is_supervised, balance_classes, synthesize_damage
            ),
            validation_tiles=self._subsample_validation_tiles(validation_tiles or monitored_tiles),
            selects_weights=bool(validation_tiles),
            is_supervised=is_supervised,
            config=config,
            runtime=self.processes.runtime,
        )

    def _subsample_validation_tiles(self, tiles: list[TrainingTile]) -> list[TrainingTile]:
        """Select evenly spaced tiles up to `VALIDATION_PIXEL_FRACTION` of the training pixels, and at least two."""
        assert self.config.batch_size and self.config.crop
        if not tiles:
            return []
        pixel_budget = self.config.steps * self.config.batch_size * self.config.crop**2 * VALIDATION_PIXEL_FRACTION
        height, width = tiles[0].size
        tile_count = min(len(tiles), max(2, int(pixel_budget / self.schedule.validation_count / (height * width))))
        return [tiles[(2 * index + 1) * len(tiles) // (2 * tile_count)] for index in range(tile_count)]

    def _save_checkpoint(
        self, initial_checkpoint: Checkpoint, checkpoint_path: Path, network: nn.Module, step: int
    ) -> None:
        validation_names = [tile.source.name.lower() for tile in self.validation_tiles]
        # The validation tiles selected these weights, so a score on them would be biased too.
        tile_names = self.lineage.inherited_tiles.union(
            validation_names, (tile.source.name.lower() for tile in self.training_tiles)
        )
        metadata = self.settings | {"step": step, "validation_tiles": validation_names}
        has_xbd_tiles = any(
            parse_event_name(name) in XBD_EVENT_HAZARDS and not is_synthetic_tile(name) for name in tile_names
        )
        licence = XBD_LICENCE if has_xbd_tiles else initial_checkpoint.licence
        write_checkpoint(
            replace(initial_checkpoint, network=network, training_tiles=tile_names, recipe=metadata, licence=licence),
            checkpoint_path,
        )


def _get_job_name(training_directory: TrainingDirectory, checkpoint_path: Path) -> str:
    return checkpoint_path.relative_to(training_directory.path).as_posix()


def _validate_training_tiles(training_tiles: Sequence[TrainingTile], hazard: str | None) -> None:
    paired_tiles = [tile for tile in training_tiles if not is_post_only(tile.source)]
    if not any(any(tile.class_point_counts) for tile in paired_tiles):
        raise DmgbenchError("No training pair has labeled buildings. Add labeled pairs, or hold out fewer tiles.")
    if not any(is_damage_supervised(tile, hazard) for tile in paired_tiles):
        available_hazards = sorted({get_hazard(tile.source.event) for tile in paired_tiles})
        raise DmgbenchError(f"No training pair has the hazard {hazard}. Choose from: {', '.join(available_hazards)}.")


def _compute_tiles_fingerprint(tiles: Sequence[TrainingTile]) -> str:
    """Hash the tile names, label statistics and file sizes. Moving or copying the directory does not change it."""
    tile_signatures = []
    for tile in tiles:
        paths_by_role = tile.source.files
        file_sizes = [
            paths_by_role[role][0].stat().st_size for role in sorted(paths_by_role, key=FINGERPRINT_ROLE_ORDER.index)
        ]
        tile_signatures.append((tile.source.name, tile.class_point_counts, file_sizes))
    return hashlib.sha256(msgspec.json.encode(tile_signatures)).hexdigest()
