"""Named splits shared by `train`, `eval` and `study`. They depend only on file and directory names."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.events import SPLIT_EVENTS
from dmgbench.data.xbd.file_names import FileRole, normalize_tile_name
from dmgbench.data.xbd.ground_truth import DAMAGE_SOURCES
from dmgbench.data.xbd.tiles import Tile

LEAVE_OUT_PREFIX = "without-"
VALIDATION_FRACTION = 0.1


class Split(Struct, frozen=True, forbid_unknown_fields=True):
    """A split definition from splits.toml.

    Attributes:
        source: Citation or description.
        pool: Official splits to include; empty for all.
        test_splits: Official splits to test on.
        test_events: Events to test on.
        test_share: Fraction of each event's pairs to sample for testing.
    """

    source: str = ""
    pool: tuple[str, ...] = ()
    test_splits: tuple[str, ...] = ()
    test_events: tuple[str, ...] = ()
    test_share: float = 0


@dataclass(frozen=True)
class Partition:
    training: list[Tile]
    validation: list[Tile]
    test: list[Tile]


@cache
def load_named_splits() -> dict[str, Split]:
    """Return the split definitions in splits.toml, by name."""
    return msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes(), type=dict[str, Split])


def find_split(split_name: str) -> Split:
    """Look up a split.

    Args:
        split_name: Name in splits.toml, or `without-EVENT`.

    Returns:
        The split definition.

    Raises:
        DmgbenchError: If `split_name` is unknown.
    """
    normalized_name = normalize_tile_name(split_name.strip())
    if normalized_name.startswith(LEAVE_OUT_PREFIX):
        return Split("Leave one event out", test_events=(normalized_name.removeprefix(LEAVE_OUT_PREFIX),))
    if normalized_name not in load_named_splits():
        raise DmgbenchError(
            f"There is no split {split_name!r}. Use {', '.join(load_named_splits())} or {LEAVE_OUT_PREFIX}EVENT."
        )
    return load_named_splits()[normalized_name]


def select_test_tiles(split_name: str, tiles: Sequence[Tile]) -> list[Tile]:
    """Select the test tiles of a named split.

    Args:
        split_name: Name in splits.toml, or `without-EVENT`.
        tiles: All tiles of the dataset, because a random split samples from all of them.

    Returns:
        The test tiles.

    Raises:
        DmgbenchError: If `split_name` is unknown or the split has no test tiles.
    """
    split = find_split(split_name)
    if test_tiles := partition_tiles(split, tiles).test:
        return test_tiles
    raise DmgbenchError(
        f"The split {split_name} has no test tiles here, as {describe_missing_test_tiles(split)}. "
        "Choose another split or directory."
    )


def list_missing_test_events(split_name: str, tiles: Sequence[Tile]) -> list[str]:
    """List the test events of a named split that have no tile.

    Args:
        split_name: Name in splits.toml, or `without-EVENT`.
        tiles: The available test tiles.

    Returns:
        The sorted event names. Empty if no tile belongs to a test event, as in another dataset's `test` directory.

    Raises:
        DmgbenchError: If `split_name` is unknown.
    """
    split = find_split(split_name)
    test_events = set(split.test_events).union(*(SPLIT_EVENTS[split_name] for split_name in split.test_splits))
    present_events = {normalize_tile_name(tile.event) for tile in tiles}
    return sorted(test_events - present_events) if test_events & present_events else []


def describe_missing_test_tiles(split: Split) -> str:
    """Explain why a split has no test tiles.

    Args:
        split: Split whose test set is empty.

    Returns:
        A clause for an error message.
    """
    if split.test_events:
        return f"the data has no labelled pair of {' or '.join(split.test_events)}"
    if directory_names := split.test_splits or split.pool:
        return f"the data has too few labelled pairs in a directory named {' or '.join(directory_names)}"
    return "the data has too few labelled pairs"


def partition_tiles(split: Split, tiles: Sequence[Tile], held_out_events: Collection[str] = ()) -> Partition:
    """Partition the labeled tiles. A tile without a pre image is used only for training.

    Args:
        split: Rules that select the tile pool and the test tiles.
        tiles: All tiles of the dataset.
        held_out_events: Events to add to the test set. They do not change the split's own test tiles.

    Returns:
        Disjoint training, validation and test tiles.
    """
    has_split_directories = any(tile.split for tile in tiles)  # if False, all tiles are in the pool
    pool_tiles = [tile for tile in tiles if is_labeled(tile)]
    pool_tiles = [tile for tile in pool_tiles if not (split.pool and has_split_directories) or tile.split in split.pool]
    paired_tiles = [tile for tile in pool_tiles if not is_post_only(tile)]
    test_names = {
        tile.name
        for tile in pool_tiles
        if tile.split in split.test_splits or normalize_tile_name(tile.event) in split.test_events
    }
    test_names |= _sample_tile_names(paired_tiles, math.ceil(round(len(paired_tiles) * split.test_share, 6)))
    test_names |= {tile.name for tile in pool_tiles if tile.event in held_out_events}
    remaining_pairs = [tile for tile in paired_tiles if tile.name not in test_names]
    validation_names = _sample_tile_names(
        remaining_pairs, math.ceil(round(len(remaining_pairs) * VALIDATION_FRACTION / (1 - split.test_share), 6))
    )
    return Partition(
        [tile for tile in pool_tiles if tile.name not in test_names and tile.name not in validation_names],
        [tile for tile in paired_tiles if tile.name in validation_names],
        [tile for tile in paired_tiles if tile.name in test_names],
    )


def is_labeled(tile: Tile) -> bool:
    """Test whether a tile has damage labels.

    Args:
        tile: Tile whose file roles are inspected. No file is read.

    Returns:
        True if it has a damage target, a post label or a damage mask.
    """
    return any(role in tile.files for role in DAMAGE_SOURCES)


def is_post_only(tile: Tile) -> bool:
    """Test whether a tile has only a post image.

    Args:
        tile: Tile whose file roles are inspected. No file is read.

    Returns:
        True if it has a post image and no pre image.
    """
    return FileRole.POST_IMAGE in tile.files and FileRole.PRE_IMAGE not in tile.files


def sample_tiles(tiles: Sequence[Tile], sample_count: int) -> list[Tile]:
    """Draw a deterministic sample that is stratified by event and depends only on the tile names.

    Args:
        tiles: Tiles to sample from.
        sample_count: Maximum sample size.

    Returns:
        The sampled tiles, in their original order.
    """
    entries_by_event = defaultdict(list)
    for tile in tiles:
        entries_by_event[tile.event].append(
            (hashlib.sha256(normalize_tile_name(tile.name).encode()).digest(), tile.name)
        )
    ranked_entries = [
        ((rank + 0.5) / len(entries), *entry)
        for entries in entries_by_event.values()
        for rank, entry in enumerate(sorted(entries))
    ]
    sampled_names = {name for *_, name in sorted(ranked_entries)[:sample_count]}
    return [tile for tile in tiles if tile.name in sampled_names]


def _sample_tile_names(tiles: Sequence[Tile], sample_count: int) -> set[str]:
    """Return the names of a sample of `sample_count` tiles, capped at half of `tiles`."""
    return {tile.name for tile in sample_tiles(tiles, min(sample_count, len(tiles) // 2))}
