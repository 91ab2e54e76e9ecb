"""Scoring of one model, or one directory of saved predictions, on a list of tiles."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from pathlib import Path

from msgspec.structs import asdict, replace

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.errors import DmgbenchError, raise_validation_errors
from dmgbench.core.events import UNKNOWN_EVENT
from dmgbench.core.files import get_file_signatures
from dmgbench.core.hardware import disable_malloc_trimming
from dmgbench.core.model_metadata import ModelCard, TrainedOn
from dmgbench.core.progress import Progress, ignore_progress, track_progress
from dmgbench.data.degradations import ROBUSTNESS_SUITE, Degradation
from dmgbench.data.error_collection import map_collecting_errors, run_collecting_errors
from dmgbench.data.images import check_same_size
from dmgbench.data.masks import read_building_mask, read_damage_mask
from dmgbench.data.xbd.file_names import FileRole, format_prediction_names, normalize_tile_name
from dmgbench.data.xbd.ground_truth import GroundTruth, read_ground_truth
from dmgbench.data.xbd.tiles import PREDICTION_ROLES, Tile, check_images, index_directory, load_images
from dmgbench.engine.executor import Executor
from dmgbench.engine.journal import Journal
from dmgbench.engine.run_directory import RunIdentity
from dmgbench.inference.pair_prediction import predict_pair
from dmgbench.inference.policy import EVALUATION_POLICY
from dmgbench.metrics.buildings import (
    BuildingEvaluation,
    count_buildings,
    evaluate_mask_buildings,
    evaluate_predicted_buildings,
    measure_calibration,
)
from dmgbench.metrics.counts import MaskOverlay, compute_tile_counts
from dmgbench.metrics.scores import score_tiles
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.predictor import Predictor
from dmgbench.report.benchmark.gallery import encode_gallery_masks, select_best_and_worst_tiles
from dmgbench.results.evaluation import DegradedScores, ModelScores, TileCounts
from dmgbench.results.provenance import get_package_versions
from dmgbench.workflows.evaluation.saved_predictions import write_masks


@dataclass(frozen=True)
class _ScoredTile:
    counts: TileCounts
    buildings: BuildingEvaluation
    packed_masks: bytes = b""


def score_model(
    executor: Executor,
    tiles: Sequence[Tile],
    pixel_count: float = 0,
    progress: Progress = ignore_progress,
    masks_directory: Path | None = None,
) -> ModelScores:
    """Run a model on labelled tiles and score its predictions.

    Args:
        executor: Executor of the model to run.
        tiles: Tiles with images and labels.
        pixel_count: Estimated pixel count of the whole job, for which the model is optimized. 0 if unknown.
        progress: Callback, called as `progress(task, done, total)`.
        masks_directory: Directory to write the predicted masks to. None writes nothing.

    Returns:
        Overall, per-event and per-tile scores, with the predicted masks of the gallery tiles.

    Raises:
        DmgbenchError: If an image or label is invalid.
    """
    pipeline_results = executor.run(partial(_score_tile, masks_directory), tiles, pixel_count=pixel_count)
    scored_tiles = list(track_progress(pipeline_results, f"Scoring {executor.model.card.name}", len(tiles), progress))
    model = executor.model
    model_scores = _aggregate_scores(model.card.name, scored_tiles, model.trained_on)
    gallery_tile_names = {tile.name for _, tile in select_best_and_worst_tiles(model_scores.tile_counts)}
    return replace(
        model_scores,
        trained_tiles_scored=sum(has_trained_on(model, tile) for tile in tiles),
        card=model.card,
        spec=model.spec,
        validation_policy=asdict(EVALUATION_POLICY),
        gallery_masks={
            tile.counts.name: tile.packed_masks for tile in scored_tiles if tile.counts.name in gallery_tile_names
        },
    )


def score_robustness(
    executor: Executor, tiles: Sequence[Tile], journal_path: Path | None = None, progress: Progress = ignore_progress
) -> list[DegradedScores]:
    """Score a model on the same tiles under each degradation of the robustness suite.

    Args:
        executor: Executor of the model to run.
        tiles: Tiles with images and labels.
        journal_path: File that records completed degradations. Entries for the same model and tiles are reused.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        The scores for each degradation, in suite order.

    Raises:
        DmgbenchError: If an image or label is invalid.
    """
    model = executor.model
    run_identity = _build_robustness_identity(model.card, tiles)
    journal = _open_journal(journal_path) if journal_path and run_identity.is_reproducible else None
    journaled_scores = [
        degraded_scores
        for digest, degraded_scores in (journal.read() if journal else ())
        if digest == run_identity.digest
    ]
    scores_by_degradation = {
        Degradation(degraded_scores.kind, degraded_scores.level): degraded_scores
        for degraded_scores in journaled_scores
    }
    pending_degradations = [degradation for degradation in ROBUSTNESS_SUITE if degradation not in scores_by_degradation]
    pipeline_results = executor.run(_compute_degraded_counts, product(pending_degradations, tiles))
    tile_counts = iter(
        track_progress(
            pipeline_results, f"Robustness of {model.card.name}", len(pending_degradations) * len(tiles), progress
        )
    )
    for degradation in pending_degradations:
        scores = score_tiles(list(islice(tile_counts, len(tiles))))
        scores_by_degradation[degradation] = DegradedScores(
            kind=degradation.kind, level=degradation.level, setting=degradation.setting, **asdict(scores)
        )
        if journal:
            journal.append((run_identity.digest, scores_by_degradation[degradation]))
    next(tile_counts, None)  # exhaust the iterator, which shuts down the pipeline and completes the progress bar
    return [scores_by_degradation[degradation] for degradation in ROBUSTNESS_SUITE]


class JournalCheck:
    """Warns when a model cannot resume from the robustness journal of an earlier run."""

    def __init__(self, journal_path: Path) -> None:
        self._journal_path = journal_path
        self._unmatched_digests = {digest for digest, _ in _open_journal(journal_path).read()}

    def warn_if_outdated(self, model_card: ModelCard, tiles: Sequence[Tile]) -> None:
        """Warn if the journal has no entry for a model, but has entries that no preceding model matched.

        Args:
            model_card: The card of the model that is scored next.
            tiles: The tiles to score.
        """
        if not self._unmatched_digests:
            return
        if (digest := _build_robustness_identity(model_card, tiles).digest) in self._unmatched_digests:
            self._unmatched_digests.remove(digest)
            return
        warnings.warn(
            f"The robustness scores of {model_card.name} in {model_card.precision} are computed from the start: "
            f"{self._journal_path} was recorded with another model, precision, package version or tile files. "
            "If only --model or --precision differs, stop this run and specify the earlier value to resume.",
            stacklevel=2,
        )


def _open_journal(journal_path: Path) -> Journal[tuple[str, DegradedScores]]:
    return Journal(journal_path, tuple[str, DegradedScores])


def _build_robustness_identity(model_card: ModelCard, tiles: Sequence[Tile]) -> RunIdentity:
    input_paths = [path.resolve() for tile in tiles for paths in tile.files.values() for path in paths]
    return RunIdentity.from_settings(
        {"files": (input_paths, get_file_signatures(*input_paths)), "versions": get_package_versions()}, model_card
    )


def score_saved_predictions(model_name: str, predictions_directory: Path, tiles: Sequence[Tile]) -> ModelScores:
    """Score a directory of saved masks.

    Args:
        model_name: Model name to record in the result.
        predictions_directory: Directory that contains a localization mask and a damage mask for each tile.
        tiles: Labelled tiles to score.

    Returns:
        Overall, per-event and per-tile scores.

    Raises:
        DmgbenchError: If any mask or label is missing or invalid. The message lists all errors.
    """
    prediction_tiles = {
        tile_key: tile
        for tile_key, tile in index_directory(predictions_directory).items()
        if PREDICTION_ROLES & tile.files.keys()
    }
    if not prediction_tiles:
        raise DmgbenchError(
            f"There are no predictions under {predictions_directory}. "
            f"Expected files such as {format_prediction_names(tiles[0].name)[1]} "
            f"or {format_prediction_names(tiles[0].name, use_competition_names=True)[1]}."
        )
    disable_malloc_trimming()
    scored_tiles = map_collecting_errors(
        lambda tile: _score_saved_tile(
            tile, prediction_tiles.get(normalize_tile_name(tile.name)), predictions_directory
        ),
        tiles,
    )
    return replace(_aggregate_scores(model_name, scored_tiles, None), predictions=str(predictions_directory.resolve()))


def has_trained_on(model: DamageModel, tile: Tile) -> bool:
    """Check whether a tile is part of a model's training data.

    Args:
        model: Model whose recorded training data is searched.
        tile: Tile to look up by name and split.

    Returns:
        True if the model was trained on `tile`. False if it was not, or if its training data is unknown.
    """
    return model.trained_on is not None and model.trained_on.includes_tile(tile.name, tile.split)


def validate_tile(tile: Tile) -> int:
    """Validate the images and labels of a tile.

    Args:
        tile: Paths of the image and label files.

    Returns:
        The tile's pixel count.

    Raises:
        DmgbenchError: If an image or label is missing or invalid. The message lists all errors.
    """
    with _append_label_errors(tile):
        image_size = check_images(tile)
    return read_ground_truth(tile, (tile.require_path(FileRole.PRE_IMAGE), image_size)).buildings.size


def read_tile_ground_truth(tile: Tile, pre: Image) -> GroundTruth:
    """Read the ground truth of a tile at the size of its pre image.

    Args:
        tile: Tile whose label files are read.
        pre: The tile's decoded pre image.

    Returns:
        The ground truth.

    Raises:
        DmgbenchError: If a label is missing or invalid, or its size differs from that of `pre`.
    """
    return read_ground_truth(tile, (tile.require_path(FileRole.PRE_IMAGE), (pre.shape[0], pre.shape[1])))


def read_saved_masks(tile: Tile, prediction_tile: Tile | None, predictions_directory: Path) -> tuple[Mask, Mask]:
    """Read the saved prediction for a tile.

    Args:
        tile: Tile whose prediction is read.
        prediction_tile: The tile's files in the predictions directory, or None if there are none.
        predictions_directory: Predictions directory, for error messages.

    Returns:
        The building mask and the damage mask.

    Raises:
        DmgbenchError: If a mask is missing or invalid, or the two masks differ in size.
    """
    if prediction_tile is None:
        expected_names = " and ".join(format_prediction_names(tile.name))
        raise DmgbenchError(
            f"{predictions_directory} has no {expected_names}. "
            "Run inference on that tile, or select other events with --event."
        )
    building_mask, damage_mask = run_collecting_errors(
        lambda: read_building_mask(prediction_tile.require_path(FileRole.LOCALIZATION)),
        lambda: read_damage_mask(prediction_tile.require_path(FileRole.DAMAGE)),
    )
    check_same_size(
        prediction_tile.require_path(FileRole.LOCALIZATION),
        building_mask.shape,
        prediction_tile.require_path(FileRole.DAMAGE),
        damage_mask.shape,
    )
    return building_mask, damage_mask


@contextmanager
def _append_label_errors(tile: Tile) -> Iterator[None]:
    """Add the label errors of `tile` to any `DmgbenchError` raised in the block."""
    try:
        yield
    except DmgbenchError as error:
        run_collecting_errors(partial(raise_validation_errors, error.messages), partial(read_ground_truth, tile))
        raise


def _score_tile(masks_directory: Path | None, tile: Tile, predictor: Predictor) -> _ScoredTile:
    pre, post = load_images(tile)
    _, prediction = predict_pair(predictor, pre, post, EVALUATION_POLICY)
    masks = prediction.buildings, prediction.damage
    if masks_directory:
        write_masks(masks_directory, tile.name, masks)
    overlay = MaskOverlay(read_tile_ground_truth(tile, pre), *masks)
    return _ScoredTile(
        overlay.to_tile_counts(tile.name),
        evaluate_predicted_buildings(overlay, prediction),
        encode_gallery_masks(masks),
    )


def _score_saved_tile(tile: Tile, prediction_tile: Tile | None, predictions_directory: Path) -> _ScoredTile:
    with _append_label_errors(tile):
        building_mask, damage_mask = read_saved_masks(tile, prediction_tile, predictions_directory)
    assert prediction_tile is not None
    ground_truth = read_ground_truth(
        tile, (prediction_tile.require_path(FileRole.DAMAGE), (damage_mask.shape[0], damage_mask.shape[1]))
    )
    overlay = MaskOverlay(ground_truth, building_mask, damage_mask)
    return _ScoredTile(overlay.to_tile_counts(tile.name), evaluate_mask_buildings(overlay))


def _compute_degraded_counts(degraded_tile: tuple[Degradation, Tile], predictor: Predictor) -> TileCounts:
    degradation, tile = degraded_tile
    pre, post = degradation.apply(*load_images(tile), tile.name)
    _, prediction = predict_pair(predictor, pre, post, EVALUATION_POLICY)
    return compute_tile_counts(tile.name, read_tile_ground_truth(tile, pre), prediction.buildings, prediction.damage)


def _aggregate_scores(model_name: str, scored_tiles: list[_ScoredTile], trained_on: TrainedOn | None) -> ModelScores:
    tiles_by_event = defaultdict(list)
    for tile in sorted(scored_tiles, key=lambda tile: tile.counts.event):
        tiles_by_event[tile.counts.event].append(tile)
    tile_counts = [tile.counts for tile in scored_tiles]

    def is_training_event(event: str) -> bool | None:
        return None if trained_on is None or event == UNKNOWN_EVENT else event in trained_on.events

    return ModelScores(
        model=model_name,
        tiles=len(tile_counts),
        overall=score_tiles(tile_counts),
        events={
            event: score_tiles([tile.counts for tile in tiles], is_training_event(event))
            for event, tiles in tiles_by_event.items()
        },
        tile_counts=tile_counts,
        building_counts={
            event: count_buildings([tile.buildings for tile in tiles]) for event, tiles in tiles_by_event.items()
        },
        calibration=measure_calibration([tile.buildings for tile in scored_tiles]),
    )
