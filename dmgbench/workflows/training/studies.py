"""Studies: series of experiments, each of which trains a model on one split and scores it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import NoneType

from msgspec.structs import replace

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.events import get_hazard, is_synthetic_tile
from dmgbench.core.files import compute_sha256, get_file_signatures
from dmgbench.core.progress import Progress, ignore_progress
from dmgbench.data.error_collection import map_collecting_errors
from dmgbench.data.xbd.file_names import normalize_tile_name
from dmgbench.data.xbd.splits import (
    LEAVE_OUT_PREFIX,
    Partition,
    describe_missing_test_tiles,
    find_split,
    is_labeled,
    is_post_only,
    partition_tiles,
)
from dmgbench.data.xbd.tiles import Tile
from dmgbench.engine.executor import open_executor
from dmgbench.engine.run_directory import RunIdentity
from dmgbench.metrics.scores import score_tiles
from dmgbench.models.registry import load_model
from dmgbench.report.tables.published_studies import PUBLISHED_STUDIES
from dmgbench.results.base import write_result
from dmgbench.results.evaluation import TileCounts
from dmgbench.results.provenance import get_package_versions
from dmgbench.results.study import STUDY_FILE, Experiment, StudyResult
from dmgbench.training.config import DEFAULT_STEP_COUNT, TrainingConfig
from dmgbench.training.crops import is_damage_supervised
from dmgbench.training.processes import TrainingProcesses, initialize_processes
from dmgbench.training.step_timing import measure_step_seconds
from dmgbench.training.tile_store import TileStore
from dmgbench.training.trainer import BEST_FILE, Trainer
from dmgbench.training.training_directory import TrainingDirectory, open_training_directory
from dmgbench.workflows.evaluation.scoring import score_model, validate_tile
from dmgbench.workflows.training.train import find_labeled_dataset, open_tile_store

STUDIES = (*PUBLISHED_STUDIES, "leave-one-out")


@dataclass(frozen=True)
class _ExperimentRun:
    experiment: Experiment
    trainer: Trainer
    test_tiles: list[Tile]
    stage_names: list[str]  # the stages to train, excluding any shared with an earlier run


def run_study(
    name: str,
    data: str | Path,
    out: str | Path,
    *,
    model: str | None = None,
    steps: int = DEFAULT_STEP_COUNT,
    batch_size: int | None = None,
    crop: int | None = None,
    rate: float | None = None,
    seed: int = 0,
    backbone: str | None = None,
    pretrained: bool | None = None,
    augmentation: str | None = None,
    optimizer: str | None = None,
    cache: str | Path | None = None,
    device: str = "auto",
    precision: str = "auto",
    dry_run: bool = False,
    overwrite: bool = False,
    command: Sequence[str] = (),
    progress: Progress = ignore_progress,
) -> StudyResult | None:
    """Train and score each experiment of a damage study. Repeat the call to resume an interrupted run.

    An experiment that `data` has no tiles for is skipped, and the result gives the reason.

    Args:
        name: "paper" (Table III of Gholami et al. 2022), "tier1" (its Table II) or "leave-one-out" (each event held
            out in turn).
        data: Directory of labelled xBD tiles.
        out: Output directory for `study.json` and one subdirectory per experiment.
        model: Built-in architecture, or "package.module:Net" reference to a torch module. None uses "fast".
        steps: Number of optimizer steps in each training stage.
        batch_size: Crops per step in each process. None uses 32 on a GPU and 4 on a CPU.
        crop: Side of a training crop in pixels, a multiple of 32 from 64 to 2048. None uses 256, or 512 for "fast"
            on a GPU.
        rate: Peak learning rate. None derives it from the model and the batch size.
        seed: Random seed for weight initialization and crop sampling.
        backbone: Name of a timm model to use as the backbone of "fast". None uses ResNet-18.
        pretrained: Whether to initialize the backbone with ImageNet weights, which are downloaded once. None does so
            unless the data is synthetic.
        augmentation: "robust" for image degradations and synthetic roof damage, or "basic" for mild color jitter. None
            uses "robust", except when resuming a run that used "basic".
        optimizer: "adamw" or "muon". None uses "adamw".
        cache: Directory in which decoded tiles are kept for later runs. None uses a temporary cache.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: Precision for mixed-precision training: "auto", "fp32", "fp16" or "bf16".
        dry_run: Whether to only estimate the duration of each experiment, without writing to `out`.
        overwrite: Whether to discard saved progress and replace existing results in `out`.
        command: The command line to record in the result.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        The scores of each experiment or, for a dry run, its estimated duration. Under `torchrun`, all processes
        except the main one return None.

    Raises:
        DmgbenchError: If an argument or tile is invalid, no experiment can run on `data`, or `out` is locked or
            contains a different job.
    """
    training_config = TrainingConfig(
        model=model,
        steps=steps,
        batch_size=batch_size,
        crop=crop,
        rate=rate,
        seed=seed,
        backbone=backbone,
        pretrained=pretrained,
        augmentation=augmentation,
        optimizer=optimizer,
    )
    study, processes = _DamageStudy(name, Path(data), command), initialize_processes(device, precision)
    if dry_run:
        with open_tile_store(None, cache) as tile_store:
            result = study.estimate_durations(study.plan_runs(training_config, tile_store, processes))
    else:
        with (
            open_training_directory(Path(out), overwrite, processes) as training_directory,
            open_tile_store(training_directory.path, cache) as tile_store,
        ):
            experiment_runs = study.plan_runs(
                training_directory.apply_implicit_options(training_config), tile_store, processes
            )
            result = study.execute_runs(
                experiment_runs, training_directory, progress if processes.is_main else ignore_progress
            )
    return result if processes.is_main else None


class _DamageStudy:
    """A study on one dataset. The constructor selects the runnable experiments and validates their test tiles."""

    def __init__(self, study_name: str, data_directory: Path, command: Sequence[str]) -> None:
        self.command = list(command)
        if study_name not in STUDIES:
            raise DmgbenchError(f"There is no study {study_name!r}. Choose from {', '.join(STUDIES)}.")
        self.name, self.data_directory, self.tiles = study_name, data_directory, find_labeled_dataset(data_directory)
        self.pairs = [tile for tile in self.tiles if is_labeled(tile) and not is_post_only(tile)]
        partitioned_experiments = [
            (experiment, partition_tiles(find_split(experiment.split), self.tiles))
            for experiment in _list_experiments(study_name, self.pairs)
        ]
        self.experiments_by_name = {
            experiment.name: replace(experiment, skipped=_get_skip_reason(experiment, partition))
            for experiment, partition in partitioned_experiments
        }
        self.runnable_experiments = [
            (experiment, partition)
            for experiment, partition in partitioned_experiments
            if not self.experiments_by_name[experiment.name].skipped
        ]
        if not self.runnable_experiments:
            skip_reasons = (
                "; ".join(dict.fromkeys(str(experiment.skipped) for experiment in self.experiments_by_name.values()))
                or "it has no labelled pair"
            )
            raise DmgbenchError(
                f"No experiment of {study_name} can run on {data_directory}: {skip_reasons}. Add labelled pairs."
            )
        # Validate the test tiles now, so that an invalid tile does not waste a training run.
        map_collecting_errors(
            validate_tile,
            list({tile.name: tile for _, partition in self.runnable_experiments for tile in partition.test}.values()),
        )

    def plan_runs(
        self, training_config: TrainingConfig, tile_store: TileStore, processes: TrainingProcesses
    ) -> list[_ExperimentRun]:
        """Create a trainer for each runnable experiment. Runs on the same split share their localization stage.

        Args:
            training_config: Configuration for all runs. Each experiment sets its own `damage_hazard`.
            tile_store: Cache of decoded tiles.
            processes: Process group that provides the rank and device.

        Returns:
            The runs, in execution order.

        Raises:
            DmgbenchError: If the configuration or a training tile is invalid.
        """
        experiment_runs: list[_ExperimentRun] = []
        for experiment, partition in self.runnable_experiments:
            trainer = Trainer(
                partition, replace(training_config, damage_hazard=experiment.damage_hazard), tile_store, processes
            )
            experiment_runs.append(_plan_run(experiment, trainer, partition.test, experiment_runs))
        return experiment_runs

    def estimate_durations(self, experiment_runs: Sequence[_ExperimentRun]) -> StudyResult:
        """Extrapolate the duration of each run from a few timed training steps.

        Args:
            experiment_runs: Runs from `plan_runs`.

        Returns:
            A dry-run result with the estimated durations and no scores.
        """
        trainer = experiment_runs[0].trainer
        step_seconds_by_stage = measure_step_seconds(trainer)
        estimated_experiments = [
            replace(
                run.experiment,
                seconds=trainer.config.steps * sum(step_seconds_by_stage[stage] for stage in run.stage_names),
            )
            for run in experiment_runs
        ]
        return self._build_result(trainer, estimated_experiments, dry_run=True)

    def execute_runs(
        self, experiment_runs: Sequence[_ExperimentRun], training_directory: TrainingDirectory, progress: Progress
    ) -> StudyResult:
        """Train and score each run, and write `study.json`.

        Args:
            experiment_runs: Runs from `plan_runs`.
            training_directory: Output directory of the study.
            progress: Callback, called as `progress(task, done, total)`.

        Returns:
            The result. Only that of the main process has scores.

        Raises:
            DmgbenchError: If the directory contains a different job.
        """
        trainer, study_path = experiment_runs[0].trainer, training_directory.path / STUDY_FILE
        for run in experiment_runs:
            run.trainer.reserve_outputs(training_directory, run.experiment.name, run.experiment.split)
        # The study file is rewritten on every invocation, because an experiment may have been rerun.
        training_directory.reserve_job(
            STUDY_FILE, replace(RunIdentity.from_settings({"study": self.name}), is_reproducible=False), [study_path]
        )
        result = self._build_result(
            trainer, [_execute_run(run, training_directory, progress) for run in experiment_runs], dry_run=False
        )
        training_directory.run_job_once(
            STUDY_FILE, NoneType, lambda _: write_result(result, study_path) if trainer.processes.is_main else None
        )
        return result

    def _build_result(self, trainer: Trainer, updated_experiments: Sequence[Experiment], dry_run: bool) -> StudyResult:
        training_config = trainer.config
        assert training_config.model and training_config.batch_size and training_config.crop
        return StudyResult(
            command=self.command,
            versions=get_package_versions(),
            study=self.name,
            model=training_config.model,
            data=str(self.data_directory.resolve()),
            synthetic=any(is_synthetic_tile(tile.name) for tile in self.pairs),
            dry_run=dry_run,
            steps=training_config.steps,
            batch_size=training_config.batch_size * trainer.processes.world_size,
            crop=training_config.crop,
            seed=training_config.seed,
            device=training_config.device,
            labelled_pairs=len(self.pairs),
            unlabelled_tiles=sum(not is_labeled(tile) for tile in self.tiles),
            experiments=list(
                (
                    self.experiments_by_name | {experiment.name: experiment for experiment in updated_experiments}
                ).values()
            ),
        )


def _list_experiments(study_name: str, labeled_pairs: Sequence[Tile]) -> list[Experiment]:
    if study_name in PUBLISHED_STUDIES:
        return PUBLISHED_STUDIES[study_name]
    event_by_split_name = {
        LEAVE_OUT_PREFIX + normalize_tile_name(event): event for event in sorted({tile.event for tile in labeled_pairs})
    }
    return [Experiment(name=split, title=event, split=split) for split, event in event_by_split_name.items()]


def _get_skip_reason(experiment: Experiment, partition: Partition) -> str | None:
    hazards = {get_hazard(tile.event) for tile in partition.training if not is_post_only(tile)}
    if not partition.test:
        return describe_missing_test_tiles(find_split(experiment.split))
    if not hazards:
        return "no pair is left to train on"
    if experiment.damage_hazard and experiment.damage_hazard not in hazards:
        return f"no training pair shows {experiment.damage_hazard} damage"
    return None


def _plan_run(
    experiment: Experiment, trainer: Trainer, test_tiles: list[Tile], earlier_runs: Sequence[_ExperimentRun]
) -> _ExperimentRun:
    shares_split = any(run.experiment.split == experiment.split for run in earlier_runs)
    stage_names = [stage.name for stage in trainer.stages if stage.trains_damage or not shares_split]
    planned_experiment = replace(
        experiment,
        training_tiles=len(trainer.training_tiles),
        damage_tiles=sum(is_damage_supervised(tile, experiment.damage_hazard) for tile in trainer.training_tiles),
        validation_tiles=len(trainer.validation_tiles),
        test_tiles=len(test_tiles),
        steps=trainer.config.steps * len(stage_names),
    )
    return _ExperimentRun(planned_experiment, trainer, test_tiles, stage_names)


def _execute_run(run: _ExperimentRun, training_directory: TrainingDirectory, progress: Progress) -> Experiment:
    experiment = run.experiment
    training_result = run.trainer.train_stages(
        training_directory, experiment.name, experiment.split, f"{experiment.title}:", progress
    )
    tile_counts = _score_checkpoint(run, training_result.checkpoint, training_directory, progress)
    if not run.trainer.processes.is_main:
        return experiment
    return replace(
        experiment,
        seconds=sum(training_result.stages[stage].seconds for stage in run.stage_names),
        cpu_seconds=sum(training_result.stages[stage].cpu_seconds for stage in run.stage_names),
        checkpoint=f"{experiment.name}/{BEST_FILE}",
        scores=score_tiles(tile_counts),
        tile_counts=tile_counts,
    )


def _score_checkpoint(
    run: _ExperimentRun, checkpoint_path: Path, training_directory: TrainingDirectory, progress: Progress
) -> list[TileCounts]:
    """Return the per-tile counts on the test tiles, cached for each checkpoint and set of test files."""
    processes, job_name = run.trainer.processes, f"the scores of {run.experiment.name}"
    if processes.is_main:
        file_signatures = get_file_signatures(*(paths[0] for tile in run.test_tiles for paths in tile.files.values()))
        training_directory.reserve_job(
            job_name,
            RunIdentity.from_settings(
                {}, runtime_options={"weights": compute_sha256(checkpoint_path), "test tiles": file_signatures}
            ),
            [],
        )

    def compute_tile_counts(_: Path) -> list[TileCounts]:
        if not processes.is_main:
            return []
        model = load_model(run.trainer.lineage.model, weights=checkpoint_path, device=str(processes.runtime.device))
        progress_title = f"{run.experiment.title}: scoring"
        with open_executor(model) as executor:
            return score_model(
                executor,
                run.test_tiles,
                progress=lambda _, completed_count, total_count: progress(progress_title, completed_count, total_count),
            ).tile_counts

    return training_directory.run_job_once(job_name, list[TileCounts], compute_tile_counts)
