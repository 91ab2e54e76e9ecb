"""Evaluation of models and saved predictions on a common set of labelled tiles."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from msgspec.structs import replace

from dmgbench.core.arguments import to_list
from dmgbench.core.errors import DmgbenchError, raise_validation_errors
from dmgbench.core.events import is_synthetic_tile
from dmgbench.core.files import compute_shortest_unique_names
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.core.progress import Progress, ignore_progress
from dmgbench.core.text_formatting import convert_to_file_name, disambiguate_names
from dmgbench.data.degradations import ROBUSTNESS_SUITE
from dmgbench.data.error_collection import map_collecting_errors
from dmgbench.data.xbd.content_hashes import compute_dataset_hashes, compute_tile_hashes
from dmgbench.data.xbd.tiles import Tile, check_has_images
from dmgbench.engine.executor import ExecutionOptions, open_executor
from dmgbench.engine.monitor import describe_hardware
from dmgbench.engine.tile_checks import check_tiles
from dmgbench.metrics.fairness import compute_damage_fairness
from dmgbench.metrics.scores import compare_models
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.provenance import describe_provenance
from dmgbench.models.registry import load_model_from_spec, resolve_model
from dmgbench.results.evaluation import EvalResult, ModelFailure, ModelScores
from dmgbench.results.provenance import get_package_versions
from dmgbench.workflows.evaluation.saved_predictions import reserve_mask_files
from dmgbench.workflows.evaluation.scoring import (
    JournalCheck,
    score_model,
    score_robustness,
    score_saved_predictions,
    validate_tile,
)
from dmgbench.workflows.evaluation.selection import (
    TileSelection,
    exclude_training_tiles,
    limit_tile_count,
    select_tiles,
    validate_declared_events,
)

type ModelLike = DamageModel | ModelSpec | str | Path


@dataclass(frozen=True)
class ScoringOptions:
    """The options of `score_models`.

    Attributes:
        robustness: Whether to also score each model under synthetic degradations.
        journal_path: File that records the completed robustness scores.
        execution: The worker count, batch size and Dask scheduler.
        masks_directory: Directory to write the predicted masks to.
        has_model_subdirectories: Whether each model gets a subdirectory of `masks_directory`.
        overwrite: Whether to replace masks that the same model did not write.
    """

    robustness: bool = False
    journal_path: Path | None = None
    execution: ExecutionOptions = field(default_factory=ExecutionOptions)
    masks_directory: Path | None = None
    has_model_subdirectories: bool = False
    overwrite: bool = False

    def get_masks_directory(self, model_name: str) -> Path | None:
        """Return the directory for the masks of a model.

        Args:
            model_name: Name of the model in the result, from which its subdirectory name is derived.

        Returns:
            The directory, or None if masks are not saved.
        """
        if self.masks_directory and self.has_model_subdirectories:
            return self.masks_directory / convert_to_file_name(model_name)
        return self.masks_directory


def evaluate(
    models: ModelLike | Sequence[ModelLike],
    data: str | Path,
    *,
    predictions: str | Path | Sequence[str | Path] = (),
    events: Sequence[str] = (),
    split: str | None = None,
    include_trained: bool = False,
    skip_unlabelled: bool = False,
    limit: int | None = None,
    save_predictions: str | Path | None = None,
    overwrite: bool = False,
    machine_name: str | None = None,
    robustness: bool = False,
    journal: str | Path | None = None,
    workers: int | None = None,
    batch_size: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> EvalResult:
    """Score models and saved predictions on the same labelled xBD tiles.

    By default, a tile that any of the models was trained on is excluded for all of them.

    Args:
        models: One model or a sequence of models. Each is a loaded `DamageModel`, a `ModelSpec`, or a model name or
            path, which is loaded with the default options. May be empty if `predictions` is not.
        data: Directory that contains the labels and, if `models` is not empty, the images.
        predictions: One or more directories of saved masks to score in addition to `models`.
        events: Names of the events to score. Empty selects all events.
        split: Name of a split, such as "test" or "random", whose test tiles are scored. None selects all tiles.
        include_trained: Whether to also score the tiles that a model was trained on.
        skip_unlabelled: Whether to skip the pairs that have no labels, instead of raising an error.
        limit: Maximum number of tiles to score, which are sampled by event. None scores all.
        save_predictions: Directory to write the predicted masks to, with one subdirectory per model if there are
            several. None writes nothing.
        overwrite: Whether to replace masks in `save_predictions` that the same model did not write.
        machine_name: Name of this machine, which the result records.
        robustness: Whether to also score each model under synthetic degradations, such as blur and haze.
        journal: File that records the completed robustness scores, so that an interrupted run can resume.
        workers: Number of worker processes, or 0 for threads only. None chooses by job size, cores and memory.
        batch_size: Number of 1024 px pairs per forward pass. None uses the model's default.
        scheduler: Address of a Dask scheduler whose workers run the models. None runs them locally.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        The scores of each model and prediction directory, and their pairwise comparisons. One that fails is listed
        in `failures`, and the others are still scored.

    Raises:
        DmgbenchError: If there is nothing to score, the data is invalid, an event or split is unknown, all tiles are
            training tiles, or every model and prediction directory fails.
    """
    models, execution_options = to_list(models), ExecutionOptions(workers, batch_size, scheduler)
    prediction_directories = list(
        {Path(directory).resolve(): Path(directory) for directory in to_list(predictions)}.values()
    )
    if not models and (robustness or not prediction_directories):
        raise DmgbenchError("No model was specified, and --robustness cannot be applied to saved masks. Add --model.")
    if save_predictions is not None and not models:
        raise DmgbenchError("--save-predictions requires a model to run. Add --model.")
    tile_selection = select_tiles(Path(data), events, split, skip_unlabelled)
    if models:
        check_has_images(tile_selection.tiles, Path(data))
    failure_collector = FailureCollector(reraise=len(models) + len(prediction_directories) == 1)
    loaded_models = []
    for model in models:
        with failure_collector.capture(_get_model_name(model)):
            loaded_models.append(load_trained_model(model))
    validate_declared_events(
        {name for model in loaded_models if model.spec for name in model.spec.trained_on or ()}, [Path(data)]
    )
    tile_selection = limit_tile_count(
        tile_selection if include_trained else exclude_training_tiles(tile_selection, loaded_models), limit
    )
    scoring_options = ScoringOptions(
        robustness=robustness,
        journal_path=Path(journal) if journal else None,
        execution=execution_options,
        masks_directory=None if save_predictions is None else Path(save_predictions),
        has_model_subdirectories=len(models) > 1,
        overwrite=overwrite,
    )
    # Networks defined in one module share its TOML file, and therefore have the same name.
    model_names = disambiguate_names(
        [(model.card.name, model.spec.model if model.spec else model.card.name) for model in loaded_models]
    )
    model_scores_list = score_models(
        list(zip(model_names, loaded_models, strict=True)),
        tile_selection.tiles,
        scoring_options,
        failure_collector,
        progress,
    )
    prediction_names = compute_shortest_unique_names(
        [directory.resolve() for directory in prediction_directories],
        reserved_names=[model.card.name for model in loaded_models],
    )
    for name, directory in zip(prediction_names, prediction_directories, strict=True):
        with failure_collector.capture(name):
            model_scores_list.append(score_saved_predictions(name, directory, tile_selection.tiles))
    if not model_scores_list:
        raise_validation_errors([failure.error for failure in failure_collector.failures])
    return replace(
        build_eval_result(tile_selection, model_scores_list, failure_collector.failures), machine_name=machine_name
    )


def build_eval_result(
    tile_selection: TileSelection, model_scores_list: list[ModelScores], failures: list[ModelFailure]
) -> EvalResult:
    """Combine the scores of models with their pairwise comparisons and the description of the tiles.

    Args:
        tile_selection: The tiles that were scored.
        model_scores_list: The scores of at least one model.
        failures: Name and error message of each model that failed.

    Returns:
        The result, including the content hashes of the tiles.

    Raises:
        DmgbenchError: If a file of a tile cannot be read.
    """
    tiles = tile_selection.tiles
    tile_hashes = dict(
        zip((tile.name for tile in tiles), map_collecting_errors(compute_tile_hashes, tiles), strict=True)
    )
    images_sha256, labels_sha256 = compute_dataset_hashes(tile_hashes)
    return EvalResult(
        versions=get_package_versions(),
        hardware=describe_hardware(),
        data=str(tile_selection.data_directory.resolve()),
        synthetic=any(is_synthetic_tile(tile.name) for tile in tiles),
        split=tile_selection.split,
        trained_tiles_left_out=tile_selection.training_count,
        results=model_scores_list,
        comparisons=[
            compare_models(first_scores, second_scores)
            for first_scores, second_scores in combinations(model_scores_list, 2)
        ],
        failures=failures,
        images_sha256=images_sha256,
        labels_sha256=labels_sha256,
        tile_hashes=tile_hashes,
        missing_events=tile_selection.missing_events,
        limit=tile_selection.limit,
        unlabelled_tiles=tile_selection.unlabeled_count,
    )


def evaluate_predictions(
    predictions: str | Path, data: str | Path, *, events: Sequence[str] = (), split: str | None = None
) -> EvalResult:
    """Score saved masks against the labels of xBD tiles, without running a model.

    Args:
        predictions: Directory of localization and damage masks, with dmgbench or xView2 competition file names.
        data: Directory that contains the labels. Images are not required.
        events: Names of the events to score. Empty selects all events.
        split: Name of a split, such as "test" or "random", whose test tiles are scored. None selects all tiles.

    Returns:
        A result with one entry in `results`, named after the `predictions` directory.

    Raises:
        DmgbenchError: If a mask or label is missing or invalid, or an event or split is unknown.
    """
    return evaluate([], data, predictions=predictions, events=events, split=split)


def with_fairness(result: EvalResult, by: str | Sequence[str]) -> EvalResult:
    """Add fairness metrics to an evaluation result, computed from its per-tile counts.

    Args:
        result: Result of `evaluate` or `evaluate_predictions`.
        by: One or more groupings of the tiles: "event", "hazard" or "density" (of buildings).

    Returns:
        A copy of `result` in which each model's `fairness` has one entry per grouping.

    Raises:
        DmgbenchError: If a grouping is unknown.
    """
    groupings = dict.fromkeys(to_list(by))
    return replace(
        result,
        results=[
            replace(
                model_scores,
                fairness=[compute_damage_fairness(model_scores.tile_counts, grouping) for grouping in groupings],
            )
            for model_scores in result.results
        ],
    )


class FailureCollector:
    """Records per-model exceptions, so that one failing model does not abort the evaluation of the others."""

    def __init__(self, reraise: bool) -> None:
        self.reraise = reraise
        self.failures: list[ModelFailure] = []

    @contextmanager
    def capture(self, model_name: str) -> Iterator[None]:
        """Record an exception from the block as a failure of `model_name`, or propagate it if `reraise` is set.

        Args:
            model_name: Name under which the failure is recorded.
        """
        try:
            yield
        except Exception as error:  # user-supplied model code can raise any exception
            if self.reraise:
                raise
            message = str(error) if isinstance(error, DmgbenchError) else f"{model_name} failed: {error!r}"
            self.failures.append(ModelFailure(model_name, message))


def score_models(
    named_models: Sequence[tuple[str, DamageModel]],
    tiles: Sequence[Tile],
    scoring_options: ScoringOptions,
    failure_collector: FailureCollector,
    progress: Progress,
) -> list[ModelScores]:
    """Validate tiles, and score each model on them.

    Args:
        named_models: Each model, with its name in the result.
        tiles: Tiles with images and labels.
        scoring_options: Execution, robustness and mask output settings.
        failure_collector: Receives the exception of each model that fails.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        The scores of the models that did not fail.

    Raises:
        DmgbenchError: If an image or label is invalid.
    """
    model_scores_list: list[ModelScores] = []
    pass_count, pixel_count = 1 + scoring_options.robustness * len(ROBUSTNESS_SUITE), 0
    journal_check = (
        JournalCheck(scoring_options.journal_path)
        if scoring_options.robustness and scoring_options.journal_path
        else None
    )
    for model_name, model in named_models:
        with ExitStack() as exit_stack:
            executor, masks_directory = None, scoring_options.get_masks_directory(model_name)
            with failure_collector.capture(model_name):
                executor = exit_stack.enter_context(open_executor(model, scoring_options.execution))
            if executor is None:
                continue
            if journal_check:
                journal_check.warn_if_outdated(executor.model.card, tiles)
            # An invalid tile is not a failure of the model, so its error is not captured.
            pixel_count = pixel_count or pass_count * sum(check_tiles(executor, validate_tile, tiles, pass_count))
            with (
                failure_collector.capture(model_name),
                reserve_mask_files(masks_directory, model.card, tiles, scoring_options.overwrite)
                if masks_directory
                else nullcontext(),
            ):
                model_scores = score_model(executor, tiles, pixel_count, progress, masks_directory)
                model_scores_list.append(replace(model_scores, model=model_name, provenance=describe_provenance(model)))
                if scoring_options.robustness:
                    degraded_scores = score_robustness(executor, tiles, scoring_options.journal_path, progress)
                    model_scores_list[-1] = replace(model_scores_list[-1], robustness=degraded_scores)
    return model_scores_list


def _get_model_name(model: ModelLike) -> str:
    if isinstance(model, DamageModel):
        return model.card.name
    return model.model if isinstance(model, ModelSpec) else str(model)


def load_trained_model(model: ModelLike) -> DamageModel:
    """Load a model for evaluation.

    Args:
        model: A loaded model, a `ModelSpec`, or a model name or path.

    Returns:
        The loaded model.

    Raises:
        DmgbenchError: If the model cannot be loaded, or has random weights.
    """
    loaded_model = load_model_from_spec(model) if isinstance(model, ModelSpec) else resolve_model(model)
    if loaded_model.card.random_weights:
        raise DmgbenchError(
            f"{loaded_model.card.name} has random weights, so it cannot be evaluated. Specify --weights."
        )
    return loaded_model
