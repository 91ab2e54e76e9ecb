"""Per-group scoring of land-cover masks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.errors import DmgbenchError, raise_validation_errors
from dmgbench.core.events import is_synthetic_tile
from dmgbench.core.progress import Progress, ignore_progress, track_progress
from dmgbench.data.error_collection import map_collecting_errors
from dmgbench.data.images import check_same_size
from dmgbench.data.loveda.groups import read_groups
from dmgbench.data.loveda.tiles import (
    CLASSES,
    IMAGE_DIRECTORIES,
    MAX_CLASS_INDEX,
    LandTile,
    find_image_files,
    find_land_tiles,
    get_parent_name,
    infer_split_and_area,
    normalize_land_tile_name,
    read_land_mask,
    read_land_tile,
)
from dmgbench.metrics.fairness import compute_class_confusion_counts, compute_fairness
from dmgbench.results.fairness import ClassCounts, FairnessResult
from dmgbench.results.provenance import get_package_versions

type ConfusionCounts = NDArray[np.int64]  # for each mask value: true positives, false positives, false negatives


@dataclass
class GroupedTiles:
    """The land-cover tiles to score, with their groups.

    Attributes:
        data_directory: Root directory of the dataset.
        groups: Group name of each tile.
        excluded_counts: Number of excluded tiles for each exclusion reason.
    """

    data_directory: Path
    groups: dict[LandTile, str]
    excluded_counts: Counter[str] = field(default_factory=Counter)

    def filter(self, predicate: Callable[[LandTile], bool], exclusion_reason: str) -> None:
        """Remove the tiles that fail a predicate, and count them as excluded.

        Args:
            predicate: Returns True for the tiles to retain.
            exclusion_reason: Key in `excluded_counts` for the removed tiles. It is stored in the result.

        Raises:
            DmgbenchError: If no tile remains.
        """
        retained_groups = {tile: group for tile, group in self.groups.items() if predicate(tile)}
        if not retained_groups:
            raise DmgbenchError(
                f"No tile under {self.data_directory} can be scored: {exclusion_reason}. Choose another directory."
            )
        self.excluded_counts += Counter({exclusion_reason: len(self.groups) - len(retained_groups)})
        self.groups = retained_groups


def fairness_of_predictions(
    predictions: str | Path, data: str | Path, *, groups: str | Path | None = None, ignore: int = 0
) -> FairnessResult:
    """Compare the accuracy of saved segmentation masks between groups of tiles.

    Args:
        predictions: Directory of predicted masks, with the same file names and class indices as the ground truth. A
            split that has no predictions is excluded.
        data: LoveDA directory or, with `groups`, any directory of ground-truth class masks.
        groups: CSV file with the columns `tile` and `group`. Unlisted tiles are excluded. None groups the tiles by
            LoveDA area: urban or rural.
        ignore: Ground-truth value of the pixels that are not scored.

    Returns:
        The IoU metrics of each group, and the gap between the groups.

    Raises:
        DmgbenchError: If a prediction is missing, ambiguous or invalid, the predicted classes appear to be numbered
            from 0, or the tiles cannot be grouped.
    """
    prediction_directory, data_directory = Path(predictions), Path(data)
    prediction_paths = [
        path for path in find_image_files(prediction_directory) if get_parent_name(path) not in IMAGE_DIRECTORIES
    ]
    is_nested = data_directory.resolve() in prediction_directory.resolve().parents
    grouped_tiles = _group_tiles(
        data_directory,
        find_land_tiles(data_directory, {path.resolve() for path in prediction_paths if is_nested}),
        groups,
    )
    path_by_tile = _match_predictions(list(grouped_tiles.groups), prediction_paths)
    if not path_by_tile:
        example_name = next(iter(grouped_tiles.groups)).mask.name
        raise DmgbenchError(
            f"There are no predictions under {prediction_directory}. "
            f"Use the file names of the ground-truth masks, such as {example_name}."
        )
    predicted_splits = {tile.split for tile in path_by_tile}
    grouped_tiles.filter(lambda tile: tile.split in predicted_splits, "their whole split has no predictions")
    has_loveda_classes = ignore == 0 and all(
        tile.area and get_parent_name(tile.mask) == "masks_png" for tile in grouped_tiles.groups
    )
    max_class_index = len(CLASSES) if has_loveda_classes else MAX_CLASS_INDEX

    def compute_tile_counts(tile: LandTile) -> ConfusionCounts:
        if tile not in path_by_tile:
            raise DmgbenchError(f"{prediction_directory} has no prediction for {tile.mask}. Add {tile.mask.name}.")
        true_mask, predicted_mask = (
            read_land_mask(tile.mask, max_class_index),
            read_land_mask(path_by_tile[tile], max_class_index),
        )
        check_same_size(tile.mask, true_mask.shape, path_by_tile[tile], predicted_mask.shape)
        return compute_class_confusion_counts(true_mask, predicted_mask, max_class_index, ignore)

    tile_confusion_counts = np.array(map_collecting_errors(compute_tile_counts, list(grouped_tiles.groups)))
    if ignore == 0:
        _reject_zero_based_classes(tile_confusion_counts.sum(0), prediction_directory)
    return _build_result(grouped_tiles, prediction_directory.resolve().name, tile_confusion_counts, has_loveda_classes)


def fairness_of_model(
    checkpoint: str | Path,
    data: str | Path,
    *,
    groups: str | Path | None = None,
    device: str = "auto",
    progress: Progress = ignore_progress,
) -> FairnessResult:
    """Compare the accuracy of a land-cover checkpoint between groups of tiles.

    Tiles that the checkpoint was trained on are excluded.

    Args:
        checkpoint: Checkpoint file written by `fairness_study`.
        data: Directory of LoveDA images and masks.
        groups: CSV file with the columns `tile` and `group`. Unlisted tiles are excluded. None groups the tiles by
            LoveDA area: urban or rural.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        The IoU metrics of each group, and the gap between the groups.

    Raises:
        DmgbenchError: If the checkpoint or a tile is invalid, the device is unavailable, the tiles cannot be
            grouped, or all tiles are training tiles.
    """
    grouped_tiles = _group_tiles(Path(data), find_land_tiles(Path(data)), groups)
    from dmgbench.models.land_cover import predict_land_cover, read_segmenter_checkpoint
    from dmgbench.models.runtime.devices import select_runtime

    runtime = select_runtime(device)
    loaded_checkpoint = read_segmenter_checkpoint(Path(checkpoint))
    network, training_tile_ids = loaded_checkpoint.network, loaded_checkpoint.training_tiles
    network.to(runtime.device)
    grouped_tiles.filter(lambda tile: tile.id not in training_tile_ids, "the model trained on them")
    validate_land_cover_tiles(list(grouped_tiles.groups))
    return score_land_cover(
        lambda image: predict_land_cover(network, image, runtime), str(checkpoint), grouped_tiles, progress
    )


def validate_land_cover_tiles(tiles: Sequence[LandTile]) -> int:
    """Validate land-cover tiles by reading their images and masks.

    Args:
        tiles: Image and mask paths of each tile.

    Returns:
        The shortest side of any tile, in pixels.

    Raises:
        DmgbenchError: If any tile is invalid. The message lists all errors.
    """
    return min(map_collecting_errors(lambda tile: min(read_land_tile(tile)[1].shape), tiles))


def score_land_cover(
    predict: Callable[[Image], Mask], model_name: str, grouped_tiles: GroupedTiles, progress: Progress
) -> FairnessResult:
    """Run a land-cover predictor on tiles and compute per-group metrics.

    Args:
        predict: Function that maps an RGB image to a mask of LoveDA class indices.
        model_name: Name for the result and the progress title.
        grouped_tiles: Tiles to score, with their groups.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        The IoU metrics of each group, and the gap between the groups.

    Raises:
        DmgbenchError: If a tile is invalid, or no pixel is labelled.
    """
    tiles = track_progress(
        map(read_land_tile, grouped_tiles.groups), f"Scoring {model_name}", len(grouped_tiles.groups), progress
    )
    tile_confusion_counts = [
        compute_class_confusion_counts(true_mask, predict(image), len(CLASSES)) for image, true_mask in tiles
    ]
    return _build_result(grouped_tiles, model_name, np.array(tile_confusion_counts), has_loveda_classes=True)


def _group_tiles(data_directory: Path, tiles: list[LandTile], groups_file: str | Path | None) -> GroupedTiles:
    if groups_file is None:
        if ungrouped_tile := next((tile for tile in tiles if tile.area is None), None):
            raise DmgbenchError(
                f"{ungrouped_tile.mask} is in neither an Urban nor a Rural directory. "
                "Use LoveDA's original directory layout, or assign each tile to a group with --groups FILE.csv."
            )
        return GroupedTiles(data_directory, {tile: str(tile.area) for tile in tiles})
    group_by_listed_name = read_groups(Path(groups_file))
    group_by_normalized_name = {normalize_land_tile_name(tile): group for tile, group in group_by_listed_name.items()}
    mask_counts = Counter(normalize_land_tile_name(tile.mask.name) for tile in tiles)
    raise_validation_errors(
        [
            f"{groups_file} lists the tile {tile!r}, but {data_directory} has {mask_count or 'no'} masks of that name. "
            "Correct the row, or specify a directory that contains exactly one such mask."
            for tile in group_by_listed_name
            if (mask_count := mask_counts[normalize_land_tile_name(tile)]) != 1
        ]
    )
    grouped_tiles = GroupedTiles(
        data_directory,
        {tile: group_by_normalized_name.get(normalize_land_tile_name(tile.mask.name), "") for tile in tiles},
    )
    grouped_tiles.filter(lambda tile: bool(grouped_tiles.groups[tile]), f"{Path(groups_file).name} does not list them")
    return grouped_tiles


def _match_predictions(tiles: list[LandTile], prediction_paths: list[Path]) -> dict[LandTile, Path]:
    """Match predictions to tiles by file name, using the split and area directories to resolve duplicates."""
    paths_by_name = defaultdict(list)
    for path in prediction_paths:
        paths_by_name[normalize_land_tile_name(path.name)].append(path)
    name_counts = Counter(normalize_land_tile_name(tile.mask.name) for tile in tiles)
    tile_by_path: dict[Path, LandTile] = {}
    error_messages = []
    for tile in tiles:
        candidate_paths = paths_by_name[normalized_name := normalize_land_tile_name(tile.mask.name)]
        if len(candidate_paths) > 1 or name_counts[normalized_name] > 1:
            candidate_paths = [path for path in candidate_paths if _is_path_compatible(path, tile)]
        if len(candidate_paths) > 1:
            error_messages.append(
                f"{candidate_paths[0]} and {candidate_paths[1]} are both predictions for {tile.mask}. Remove one."
            )
        elif candidate_paths and (matched_tile := tile_by_path.setdefault(candidate_paths[0], tile)) is not tile:
            error_messages.append(
                f"{candidate_paths[0]} matches both {matched_tile.mask} and {tile.mask}. "
                "Store the predictions in split and area directories like those of the masks."
            )
    raise_validation_errors(error_messages)
    return {tile: path for path, tile in tile_by_path.items()}


def _is_path_compatible(prediction_path: Path, tile: LandTile) -> bool:
    split, area = infer_split_and_area(prediction_path)
    return split in (None, tile.split) and area in (None, tile.area)


def _reject_zero_based_classes(pooled_counts: ConfusionCounts, prediction_directory: Path) -> None:
    """Reject classes numbered from 0, as in LoveDA's reference code and test server. Its masks start at 1."""
    predicted_counts, true_counts = pooled_counts[:, :2].sum(1), pooled_counts[:, ::2].sum(1)
    max_class_index = np.flatnonzero(true_counts).max(initial=0)
    if predicted_counts[0] and not predicted_counts[max_class_index]:
        raise DmgbenchError(
            f"The predictions under {prediction_directory} use 0 but never {max_class_index}, "
            "so their classes appear to be numbered from 0. Add 1 to match the ground-truth masks."
        )


def _build_result(
    grouped_tiles: GroupedTiles, model_name: str, tile_confusion_counts: ConfusionCounts, has_loveda_classes: bool
) -> FairnessResult:
    present_classes = np.flatnonzero(tile_confusion_counts[..., ::2].any((0, 2)))
    if not present_classes.size:
        raise DmgbenchError(
            f"Every mask pixel under {grouped_tiles.data_directory} has the --ignore value. Provide labelled masks."
        )
    class_names = list(CLASSES) if has_loveda_classes else [str(class_index) for class_index in present_classes]
    tile_confusion_counts = (
        tile_confusion_counts[:, 1:] if has_loveda_classes else tile_confusion_counts[:, present_classes]
    )
    tile_groups = np.array(list(grouped_tiles.groups.values()))
    group_names = sorted(set(grouped_tiles.groups.values()), key=str.casefold)
    fairness_metrics = compute_fairness(
        {group_name: tile_confusion_counts[tile_groups == group_name] for group_name in group_names}, class_names
    )
    return FairnessResult(
        versions=get_package_versions(),
        data=str(grouped_tiles.data_directory.resolve()),
        synthetic=any(is_synthetic_tile(tile.name) for tile in grouped_tiles.groups),
        model=model_name,
        groups=fairness_metrics.groups,
        union=fairness_metrics.union,
        gap=fairness_metrics.gap,
        worst_served=fairness_metrics.worst_served,
        unlabelled_groups=fairness_metrics.unlabelled_groups,
        left_out=dict(grouped_tiles.excluded_counts),
        classes=class_names,
        tile_counts=[
            ClassCounts(name=tile.name, group=group, hits=list(map(tuple, confusion_counts)))
            for (tile, group), confusion_counts in zip(
                grouped_tiles.groups.items(), tile_confusion_counts.tolist(), strict=True
            )
        ],
    )
