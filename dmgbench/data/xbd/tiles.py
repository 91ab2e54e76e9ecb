"""Discovery of xBD tiles by file name, in any directory layout."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dmgbench.core.arguments import to_list
from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.events import parse_event_name
from dmgbench.core.files import build_read_error, check_accessible, check_path_encoding
from dmgbench.data.error_collection import run_collecting_errors
from dmgbench.data.images import Size, check_image, check_same_size, read_pair
from dmgbench.data.xbd.file_names import FileRole, normalize_tile_name, parse_file_name
from dmgbench.data.xbd.unsupported_datasets import reject_unsupported_datasets

SPLITS_BY_DIRECTORY = {
    "train": "train",
    "tier1": "train",
    "tier3": "tier3",
    "test": "test",
    "hold": "hold",
    "holdout": "hold",
}
IGNORED_DIRECTORIES = {"spacenet_gt", "__macosx", "lost+found"}  # the baseline's derived copies, and system files
IMAGE_ROLES = {FileRole.PRE_IMAGE, FileRole.POST_IMAGE}
PREDICTION_ROLES = {FileRole.LOCALIZATION, FileRole.DAMAGE}


@dataclass(frozen=True)
class Tile:
    name: str
    files: dict[FileRole, list[Path]]
    split: str | None = None  # the official split, if a directory name identifies it

    @property
    def event(self) -> str:
        return parse_event_name(self.name)

    def find_path(self, role: FileRole) -> Path | None:
        """Find the file with a role. Identical duplicates are allowed.

        Args:
            role: Selects the image, label or mask file of the tile.

        Returns:
            The file path, or None if the tile has no file with `role`.

        Raises:
            DmgbenchError: If duplicates differ or cannot be read.
        """
        paths = self.files.get(role, [])
        for duplicate_path in paths[1:]:
            try:
                is_identical = filecmp.cmp(paths[0], duplicate_path, shallow=False)
            except OSError as error:
                raise build_read_error(error) from error
            if not is_identical:
                raise DmgbenchError(
                    f"{paths[0]} and {duplicate_path} are both the {role} of {self.name}, but differ. "
                    "Remove one, or specify a subdirectory."
                )
        return paths[0] if paths else None

    def require_path(self, role: FileRole) -> Path:
        """Return the path of a required file.

        Args:
            role: Selects the image, label or mask file of the tile.

        Returns:
            The path of the file with `role`.

        Raises:
            DmgbenchError: If the file is missing, or duplicates differ or cannot be read.
        """
        if path := self.find_path(role):
            return path
        raise DmgbenchError(f"{self.first_path} has no {role}. Add it, or remove the tile's files.")

    @property
    def first_path(self) -> Path:
        return next(iter(self.files.values()))[0]


def build_pair_tile(name: str, pre_path: Path, post_path: Path) -> Tile:
    """Build a tile from two image files.

    Args:
        name: Identifies the pair in output file names and results.
        pre_path: Path of the pre image.
        post_path: Path of the post image.

    Returns:
        A tile without labels.
    """
    return Tile(name, {FileRole.PRE_IMAGE: [pre_path], FileRole.POST_IMAGE: [post_path]})


def load_images(tile: Tile) -> tuple[Image, Image]:
    """Read the images of a tile.

    Args:
        tile: Tile with both a pre and a post image file.

    Returns:
        The pre and post RGB images.

    Raises:
        DmgbenchError: If an image is missing or unreadable, or their sizes differ.
    """
    return read_pair(tile.require_path(FileRole.PRE_IMAGE), tile.require_path(FileRole.POST_IMAGE))


def check_images(tile: Tile) -> Size:
    """Check that both images of a tile are complete and of equal size.

    Args:
        tile: Tile with both a pre and a post image file.

    Returns:
        The (height, width) of the images.

    Raises:
        DmgbenchError: If an image is missing or unreadable, or their sizes differ.
    """
    pre_size, post_size = run_collecting_errors(
        lambda: check_image(tile.require_path(FileRole.PRE_IMAGE)),
        lambda: check_image(tile.require_path(FileRole.POST_IMAGE)),
    )
    check_same_size(tile.require_path(FileRole.PRE_IMAGE), pre_size, tile.require_path(FileRole.POST_IMAGE), post_size)
    return pre_size


def find_tiles(root_directory: Path, events: Sequence[str] = ()) -> list[Tile]:
    """Find all tiles that have an image or a label.

    Args:
        root_directory: Directory to search recursively.
        events: Events to select; empty for all.

    Returns:
        The tiles, sorted by normalized name.

    Raises:
        DmgbenchError: If `root_directory` is unreadable, has no tiles, or lacks one of `events`.
    """
    tiles = [tile for tile in index_directory(root_directory).values() if tile.files.keys() - PREDICTION_ROLES]
    if not tiles:
        reject_unsupported_datasets(iter_files(root_directory))
        example_path = root_directory / "images" / "hurricane-harvey_00000072_pre_disaster.png"
        raise DmgbenchError(
            f"There are no xBD tiles under {root_directory}. Expected files such as {example_path}, at any depth."
        )
    selected_events = resolve_events(events, tiles, root_directory)
    return [tile for tile in tiles if not selected_events or tile.event in selected_events]


def find_pairs(root_directory: Path, events: Sequence[str] = ()) -> list[Tile]:
    """Find all tiles that have at least one image.

    Args:
        root_directory: Directory to search recursively.
        events: Events to select; empty for all.

    Returns:
        The tiles, sorted by normalized name.

    Raises:
        DmgbenchError: If `root_directory` is unreadable, has no images, or lacks one of `events`.
    """
    tiles = find_tiles(root_directory, events)
    check_has_images(tiles, root_directory)
    return [tile for tile in tiles if tile.files.keys() & IMAGE_ROLES]


def check_has_images(tiles: Sequence[Tile], root_directory: Path) -> None:
    """Check that at least one tile has an image.

    Args:
        tiles: Tiles that were found under `root_directory`.
        root_directory: The dataset directory, for the error message.

    Raises:
        DmgbenchError: If the tiles have only labels.
    """
    if not any(tile.files.keys() & IMAGE_ROLES for tile in tiles):
        raise DmgbenchError(
            f"There are labels under {root_directory}, but no images. Specify the directory that contains both."
        )


def resolve_events(events: Sequence[str], tiles: Sequence[Tile], dataset_name: Path | str) -> set[str]:
    """Match event names to the events of a dataset.

    Args:
        events: Event names, in any letter case and with spaces, hyphens or underscores.
        tiles: Tiles of the dataset.
        dataset_name: Name of the dataset, for the error message.

    Returns:
        The event names as spelled in the tile names.

    Raises:
        DmgbenchError: If an event has no tiles.
    """
    events_by_key = {normalize_tile_name(tile.event): tile.event for tile in tiles}
    requested_keys = [normalize_tile_name(event.strip().replace(" ", "-")) for event in to_list(events)]
    if unknown_keys := [event for event in requested_keys if event not in events_by_key]:
        raise DmgbenchError(
            f"{dataset_name} has no event {', '.join(unknown_keys)}. "
            f"Choose from: {', '.join(sorted(events_by_key.values()))}."
        )
    return {events_by_key[event] for event in requested_keys}


def index_directory(root_directory: Path) -> dict[str, Tile]:
    """Group the files in a directory by tile.

    Args:
        root_directory: Directory to search recursively.

    Returns:
        Tiles by normalized name, in sorted order.

    Raises:
        DmgbenchError: If `root_directory` is not a readable directory, a file name is invalid, or the dataset
            is unsupported.
    """
    if not root_directory.is_dir():
        check_accessible(root_directory)
        raise DmgbenchError(f"{root_directory} is not a directory. Check the path, and unpack it if it is an archive.")
    check_path_encoding(root_directory.resolve())
    names_by_key: dict[str, str] = {}
    files_by_key: dict[str, dict[FileRole, list[Path]]] = defaultdict(dict)
    for path in iter_files(root_directory):
        if name_and_role := parse_file_name(path):
            check_path_encoding(path)
            tile_name, role = name_and_role
            if role is FileRole.DAMAGE:
                reject_unsupported_datasets([path])  # BRIGHT's labels are named like predictions
            if role is FileRole.PRE_IMAGE or normalize_tile_name(tile_name) not in names_by_key:
                names_by_key[normalize_tile_name(tile_name)] = tile_name
            files_by_key[normalize_tile_name(tile_name)].setdefault(role, []).append(path)
    return {
        tile_key: Tile(names_by_key[tile_key], files_by_key[tile_key], _infer_official_split(files_by_key[tile_key]))
        for tile_key in sorted(files_by_key)
    }


def iter_files(root_directory: Path) -> Iterator[Path]:
    """Iterate over files recursively, following symbolic links and visiting each directory once.

    Args:
        root_directory: Directory to search.

    Yields:
        File paths in sorted order, except dotfiles and the contents of `IGNORED_DIRECTORIES`.

    Raises:
        DmgbenchError: If a directory cannot be listed.
    """

    def raise_read_error(error: OSError) -> None:  # by default, os.walk silently skips unreadable directories
        raise build_read_error(error) from error

    visited_paths = set()
    for directory, subdirectories, file_names in os.walk(root_directory, onerror=raise_read_error, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited_paths:
            subdirectories.clear()
            continue
        visited_paths.add(real_path)
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith(".") and name.lower() not in IGNORED_DIRECTORIES
        )
        yield from (Path(directory, name) for name in sorted(file_names) if not name.startswith("."))


def _infer_official_split(paths_by_role: dict[FileRole, list[Path]]) -> str | None:
    path = next(iter(paths_by_role.values()))[0].absolute()
    parent_names = reversed(path.parts[-4:-1])  # three levels cover split/event/images
    return next(
        (SPLITS_BY_DIRECTORY[part.lower()] for part in parent_names if part.lower() in SPLITS_BY_DIRECTORY), None
    )
