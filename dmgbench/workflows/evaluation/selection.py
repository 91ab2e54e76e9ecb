"""Selection of the tiles that an evaluation scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.events import EBD_EVENT_HAZARDS, SPLIT_EVENTS, XBD_EVENT_HAZARDS
from dmgbench.data.xbd.splits import is_labeled, list_missing_test_events, sample_tiles, select_test_tiles
from dmgbench.data.xbd.tiles import Tile, find_tiles, resolve_events
from dmgbench.models.damage_model import DamageModel
from dmgbench.workflows.evaluation.scoring import has_trained_on


@dataclass(frozen=True)
class TileSelection:
    """The tiles to score, and how they were selected.

    Attributes:
        data_directory: Root directory that was searched for tiles.
        tiles: The selected tiles, in name order.
        split: The name of the split whose test tiles were selected, if any.
        unlabeled_count: The number of tiles that were skipped because they have no labels.
        training_count: The number of tiles that were excluded because a model was trained on them.
        limit: The maximum tile count, if it excluded any tiles.
    """

    data_directory: Path
    tiles: list[Tile]
    split: str | None = None
    unlabeled_count: int = 0
    training_count: int = 0
    limit: int | None = None

    @property
    def missing_events(self) -> list[str]:
        """The test events of the split that have no selected tile."""
        return [] if self.split is None else list_missing_test_events(self.split, self.tiles)


def select_tiles(
    data_directory: Path, events: Sequence[str] = (), split: str | None = None, skip_unlabelled: bool = False
) -> TileSelection:
    """Select the tiles of a dataset by event and split.

    Args:
        data_directory: Directory that contains the labels.
        events: Names of the events to select. Empty selects all events.
        split: Name of a split whose test tiles are selected. None selects all tiles.
        skip_unlabelled: Whether to skip the tiles that have no labels. Otherwise they are selected, and scoring
            reports each of them as an error.

    Returns:
        A selection of at least one tile.

    Raises:
        DmgbenchError: If there are no labels, or an event or the split is unknown or has no tiles.
    """
    tiles = find_tiles(data_directory)
    if split is not None and any(map(is_labeled, tiles)):
        tiles = select_test_tiles(split, tiles)  # before the event filter: a random split depends on all tiles
    selected_events = resolve_events(
        events, tiles, data_directory if split is None else f"The split {split} of {data_directory}"
    )
    tiles = [tile for tile in tiles if not selected_events or tile.event in selected_events]
    labeled_tiles = list(filter(is_labeled, tiles))
    if not labeled_tiles:
        raise DmgbenchError(
            f"There are no labels {'for the selected events ' * bool(selected_events)}under {data_directory}. "
            f"Expected files such as {tiles[0].name}_post_disaster.json or its target PNG. "
            "Specify a directory that contains both images and labels, or use `infer`, which requires no labels."
        )
    if skip_unlabelled:
        return TileSelection(data_directory, labeled_tiles, split, len(tiles) - len(labeled_tiles))
    return TileSelection(data_directory, tiles, split)


def exclude_training_tiles(tile_selection: TileSelection, models: Sequence[DamageModel]) -> TileSelection:
    """Exclude the tiles that any of the models was trained on.

    Args:
        tile_selection: Candidate tiles, which may include training tiles.
        models: The models to score.

    Returns:
        A selection of the remaining tiles.

    Raises:
        DmgbenchError: If no tile remains.
    """
    tiles = tile_selection.tiles
    if test_tiles := [tile for tile in tiles if not any(has_trained_on(model, tile) for model in models)]:
        return replace(tile_selection, tiles=test_tiles, training_count=len(tiles) - len(test_tiles))
    model_names = " or ".join(model.card.name for model in models)
    raise DmgbenchError(
        f"All {len(tiles)} tiles under {tile_selection.data_directory} were used to train {model_names}, "
        "so their scores would be optimistically biased. Choose other tiles, or add --include-trained."
    )


def limit_tile_count(tile_selection: TileSelection, max_tile_count: int | None) -> TileSelection:
    """Reduce a selection to a deterministic sample that is stratified by event.

    Args:
        tile_selection: Tiles to sample from.
        max_tile_count: Upper bound on the sample size, or None for no limit.

    Returns:
        A selection of at most `max_tile_count` tiles.

    Raises:
        DmgbenchError: If `max_tile_count` is less than 1.
    """
    if max_tile_count is None or max_tile_count >= len(tile_selection.tiles):
        return tile_selection
    if max_tile_count < 1:
        raise DmgbenchError(f"Invalid limit: {max_tile_count}. Specify at least 1 tile.")
    return replace(tile_selection, tiles=sample_tiles(tile_selection.tiles, max_tile_count), limit=max_tile_count)


def validate_declared_events(declared_names: set[str], data_directories: Sequence[Path]) -> None:
    """Reject unknown `--trained-on` names, because a misspelled training event would be reported as unseen.

    Args:
        declared_names: The splits and events that the user declared as training data.
        data_directories: The datasets, whose events are valid names too.

    Raises:
        DmgbenchError: If a name is unknown.
    """
    known_names = {*SPLIT_EVENTS, *XBD_EVENT_HAZARDS, *EBD_EVENT_HAZARDS}
    if declared_names - known_names:
        known_names |= {tile.event for directory in data_directories for tile in find_tiles(directory)}
    if unknown_names := sorted(declared_names - known_names):
        raise DmgbenchError(
            f"--trained-on names {', '.join(unknown_names)}, which is not a split, a known event or an event under "
            f"{' or '.join(map(str, data_directories))}. Remove it, or choose from: {', '.join(sorted(known_names))}."
        )
