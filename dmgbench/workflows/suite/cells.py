"""Scoring and timing of the cells of a suite. A cell is one model on one dataset, and is the unit of resumption."""

import gc
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from dmgbench.core.files import get_file_signatures
from dmgbench.core.model_metadata import ModelCard, ModelSpec
from dmgbench.core.progress import Progress
from dmgbench.data.xbd.tiles import Tile, iter_files
from dmgbench.engine.monitor import describe_hardware
from dmgbench.engine.run_directory import RunDirectory, RunIdentity
from dmgbench.models.catalog import MODELS
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.external.source_files import list_model_files
from dmgbench.models.published.cache import ModelCache
from dmgbench.results.evaluation import EvalResult, ModelFailure, ModelScores
from dmgbench.results.provenance import get_package_versions
from dmgbench.results.speed import SpeedResult
from dmgbench.workflows.evaluation.evaluate import (
    FailureCollector,
    ScoringOptions,
    build_eval_result,
    load_trained_model,
    score_models,
    with_fairness,
)
from dmgbench.workflows.evaluation.scoring import score_saved_predictions
from dmgbench.workflows.evaluation.selection import TileSelection, exclude_training_tiles, limit_tile_count
from dmgbench.workflows.speed.measure import build_timing_specs, measure_speed
from dmgbench.workflows.suite.definition import DatasetEntry, ModelEntry, Suite, includes_dataset, list_names

COMPLETED_RUNS_JOB = "completed runs"


class CellRunner:
    """Runs the cells of a suite, and reuses each one that the run directory has recorded with the same inputs.

    A model without a weights checksum can change undetected, so its cells are reused only until a run completes.

    Args:
        suite: Validated definition of the models, datasets and timing settings.
        run_directory: Open output directory that records the completed cells.
        progress: Callback, called as `progress(task, done, total)`.

    Attributes:
        failures: One message for each cell that failed.
        reused_count: The number of cells that were reused.
    """

    def __init__(self, suite: Suite, run_directory: RunDirectory, progress: Progress) -> None:
        self.failures: list[str] = []
        self.reused_count = 0
        self._suite, self._run_directory, self._progress = suite, run_directory, progress
        self._models: dict[str, DamageModel] = {}
        self._cards: dict[str, ModelCard] = {}
        self._load_failures = FailureCollector(reraise=False)
        has_record = run_directory.is_finished(COMPLETED_RUNS_JOB, RunIdentity.from_settings({}), [])
        self._completed_run_count = run_directory.get_summary(COMPLETED_RUNS_JOB, int) if has_record else 0

    def load_models(self) -> None:
        """Load the models to score. All are needed at once, as each one's training tiles are excluded for all."""
        for model_entry in self._suite.models:
            if model_entry.model and not model_entry.timing_only:
                with self._load_failures.capture(model_entry.name):
                    self._models[model_entry.name] = load_trained_model(model_entry.to_spec())
                    self._cards[model_entry.name] = self._models[model_entry.name].card
        self.failures += [
            f"{failure.model} was not scored. {failure.error}" for failure in self._load_failures.failures
        ]

    def unload_models(self) -> None:
        """Release the memory of the models, which would otherwise count towards the GPU memory of a timing."""
        self._models.clear()
        gc.collect()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()

    def score_dataset(self, dataset: DatasetEntry, tile_selection: TileSelection) -> EvalResult | None:
        """Score each model on a dataset.

        Args:
            dataset: `[[datasets]]` entry that identifies the cells.
            tile_selection: Tiles of `dataset`, including any that a model was trained on.

        Returns:
            The result, or None if no model was scored.
        """
        model_entries = [
            model_entry for model_entry in self._suite.models if includes_dataset(model_entry.datasets, dataset)
        ]
        models = [self._models[model_entry.name] for model_entry in model_entries if model_entry.name in self._models]
        failure_collector, model_scores_list = FailureCollector(reraise=False), []
        with failure_collector.capture("Every model"):
            tile_selection = (
                tile_selection if dataset.include_trained else exclude_training_tiles(tile_selection, models)
            )
            tile_selection = limit_tile_count(tile_selection, dataset.limit)
            for model_entry in model_entries:
                if model_entry.predictions or model_entry.name in self._models:
                    with failure_collector.capture(model_entry.name):
                        model_scores_list.append(self._score_cell(model_entry, dataset, tile_selection.tiles))
        self.failures += [
            f"{failure.model} was not scored on {dataset.name}. {failure.error}"
            for failure in failure_collector.failures
        ]
        if not model_scores_list:
            return None
        entry_names = {model_entry.name for model_entry in model_entries}
        failures = [failure for failure in self._load_failures.failures if failure.model in entry_names]
        result = build_eval_result(tile_selection, model_scores_list, failures + failure_collector.failures)
        return replace(with_fairness(result, list_names(dataset.by)), dataset=dataset.name)

    def time_dataset(self, dataset: DatasetEntry | None, tile_selection: TileSelection | None) -> SpeedResult | None:
        """Time each model on a dataset.

        Args:
            dataset: `[[datasets]]` entry to time on, or None for synthetic pairs.
            tile_selection: Tiles of `dataset`, or None for synthetic pairs.

        Returns:
            The result, or None if no model was timed.
        """
        model_entries = [
            model_entry
            for model_entry in self._suite.models
            if model_entry.model and (dataset is None or includes_dataset(model_entry.datasets, dataset))
        ]
        failure_collector, speed_results = FailureCollector(reraise=False), []
        for model_entry, spec in zip(
            model_entries, build_timing_specs([model_entry.to_spec() for model_entry in model_entries]), strict=True
        ):
            with failure_collector.capture(model_entry.name):
                speed_results.append(self._time_cell(model_entry, spec, dataset, tile_selection))
        timings = [timing for result in speed_results for timing in result.results]
        failures = failure_collector.failures + [
            ModelFailure(timing.model, timing.error) for timing in timings if timing.error
        ]
        dataset_suffix = f" on {dataset.name}" if dataset else ""
        self.failures += [f"{failure.model} was not timed{dataset_suffix}. {failure.error}" for failure in failures]
        if all(timing.error for timing in timings):
            return None
        return replace(speed_results[0], results=timings, dataset=dataset.name if dataset else None)

    def record_completion(self) -> None:
        """Record that a run has completed, unless a cell failed."""
        if not self.failures:
            self._run_directory.finish_job(
                COMPLETED_RUNS_JOB, RunIdentity.from_settings({}), [], self._completed_run_count + 1
            )

    def _score_cell(self, model_entry: ModelEntry, dataset: DatasetEntry, tiles: Sequence[Tile]) -> ModelScores:
        def compute_scores() -> ModelScores:
            if model_entry.predictions:
                return score_saved_predictions(model_entry.name, Path(model_entry.predictions), tiles)
            [model_scores] = score_models(
                [(model_entry.name, self._models[model_entry.name])],
                tiles,
                ScoringOptions(robustness=dataset.robustness),
                FailureCollector(reraise=True),
                partial(self._report_progress, f"Scoring {model_entry.name} on {dataset.name}"),
            )
            return model_scores

        cell_inputs = {"tiles": _describe_tiles(tiles), "robustness": dataset.robustness}
        return self._run_cell(
            f"scores of {model_entry.name!r} on {dataset.name!r}", model_entry, cell_inputs, ModelScores, compute_scores
        )

    def _time_cell(
        self,
        model_entry: ModelEntry,
        spec: ModelSpec,
        dataset: DatasetEntry | None,
        tile_selection: TileSelection | None,
    ) -> SpeedResult:
        speed_settings = self._suite.speed
        assert speed_settings is not None
        task_name = f"Timing {model_entry.name}{f' on {dataset.name}' if dataset else ''}, seconds of budget"

        def measure_timings() -> SpeedResult:
            result = measure_speed(
                spec,
                tile_selection.data_directory if tile_selection else None,
                modes=speed_settings.modes,
                size=speed_settings.size,
                budget_seconds=speed_settings.budget,
                price_per_hour=speed_settings.price_per_hour,
                workers=speed_settings.workers,
                batch_size=speed_settings.batch_size,
                tile_names=[tile.name for tile in tile_selection.tiles] if tile_selection else None,
                progress=partial(self._report_progress, task_name),
            )
            return replace(result, results=[replace(timing, model=model_entry.name) for timing in result.results])

        cell_inputs = {
            "tiles": tile_selection and _describe_tiles(tile_selection.tiles),
            "settings": msgspec.json.encode((replace(speed_settings, datasets="", machine_name=None), spec.compile)),
            "hardware": msgspec.json.encode(describe_hardware()),
        }
        job_name = f"timings of {model_entry.name!r} on {dataset and dataset.name!r}"
        return self._run_cell(job_name, model_entry, cell_inputs, SpeedResult, measure_timings)

    def _run_cell[Cell](
        self,
        job_name: str,
        model_entry: ModelEntry,
        cell_inputs: dict[str, object],
        cell_type: type[Cell],
        compute_cell: Callable[[], Cell],
    ) -> Cell:
        run_identity = RunIdentity.from_settings(
            {**cell_inputs, "versions": get_package_versions(), "model": self._describe_model(model_entry)}
        )
        if self._run_directory.is_finished(job_name, run_identity, []):
            self.reused_count += 1
            return self._run_directory.get_summary(job_name, cell_type)
        cell_result = compute_cell()
        if not (isinstance(cell_result, SpeedResult) and any(timing.error for timing in cell_result.results)):
            self._run_directory.finish_job(job_name, run_identity, [], cell_result)
        return cell_result

    def _describe_model(self, model_entry: ModelEntry) -> object:
        """Return a cache key that changes with the options, weights or saved masks of `model_entry`."""
        encoded_options = msgspec.json.encode(replace(model_entry, datasets=""))
        if model_entry.predictions:
            return encoded_options, _describe_files(list(iter_files(Path(model_entry.predictions))))
        if (model_card := self._cards.get(model_entry.name)) and model_card.weights_sha256:
            return encoded_options, msgspec.json.encode(model_card)
        if model_entry.timing_only and model_entry.model in MODELS and not model_entry.checkout:
            weights_path = (
                model_entry.weights
                or MODELS[model_entry.model].weights
                or ModelCache(model_entry.model).weights_directory
            )
            return encoded_options, _describe_files(list_model_files(Path(weights_path)))
        return encoded_options, msgspec.json.encode(model_card), self._completed_run_count

    def _report_progress(self, task_name: str, _: str, completed_count: int, total_count: int) -> None:
        self._progress(task_name, completed_count, total_count)


def _describe_tiles(tiles: Sequence[Tile]) -> object:
    return _describe_files([path for tile in tiles for paths in tile.files.values() for path in paths])


def _describe_files(paths: list[Path]) -> object:
    return paths, get_file_signatures(*paths)
