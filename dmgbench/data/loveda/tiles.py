"""Discovery and reading of land-cover tiles, in LoveDA's layout or any directory of class masks."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.errors import DmgbenchError, raise_validation_errors
from dmgbench.core.files import check_accessible
from dmgbench.data.images import IMAGE_SUFFIXES, check_same_size, read_image
from dmgbench.data.masks import check_range, read_class_indices
from dmgbench.data.xbd.tiles import iter_files

CLASSES = ("background", "building", "road", "water", "barren", "forest", "agriculture")  # indices 1 to 7; 0 is nodata
AREAS = ("rural", "urban")
SPLITS = ("train", "val", "test")
IMAGE_DIRECTORIES = {"images_png", "images"}
MASK_DIRECTORIES = {"masks_png", "masks"}
MAX_CLASS_INDEX = 255
INTEGER_PATTERN = re.compile(r"\d+(\.0+)?|\d\.\d+e\+\d\d")

type SplitAndArea = tuple[str | None, str | None]


@dataclass(frozen=True)
class LandTile:
    name: str
    split: str | None
    area: str | None
    mask: Path
    image: Path | None

    @property
    def id(self) -> str:
        return "/".join(filter(None, (self.split, self.area, self.name)))

    @property
    def image_path(self) -> Path:
        if self.image is None:
            raise DmgbenchError(
                f"{self.mask} has no image. Add one with the same name in the sibling directory images_png."
            )
        return self.image


def normalize_land_tile_name(name: str) -> str:
    """Normalize a tile name. Spreadsheets drop leading zeros, and may add a decimal point or an exponent.

    Args:
        name: Tile name, file name or path.

    Returns:
        A key that is equal for all spellings of the name.
    """
    path = Path(name.strip().lower().replace("\\", "/"))
    stem = path.stem if path.suffix in IMAGE_SUFFIXES else path.name
    return f"{Decimal(stem):.0f}" if INTEGER_PATTERN.fullmatch(stem) else stem


def find_image_files(root_directory: Path) -> list[Path]:
    """List image files recursively.

    Args:
        root_directory: Directory to search.

    Returns:
        The paths of all PNG, JPEG and TIFF files.

    Raises:
        DmgbenchError: If `root_directory` is not a readable directory.
    """
    if not root_directory.is_dir():
        check_accessible(root_directory)
        raise DmgbenchError(f"{root_directory} is not a directory. Check the path.")
    return [path for path in iter_files(root_directory) if path.suffix.lower() in IMAGE_SUFFIXES]


def infer_split_and_area(path: Path) -> SplitAndArea:
    """Infer the split and area of a file from its three nearest parent directories.

    Args:
        path: Image or mask file.

    Returns:
        The (split, area); each is None if no directory name matches.
    """
    parent_names = [part.lower() for part in reversed(path.absolute().parts[-4:-1])]
    return _find_first_match(parent_names, SPLITS), _find_first_match(parent_names, AREAS)


def get_parent_name(path: Path) -> str:
    """Return the name of a file's directory.

    Args:
        path: Absolute or relative file path.

    Returns:
        The directory name in lowercase.
    """
    return path.absolute().parent.name.lower()


def find_land_tiles(root_directory: Path, excluded_paths: Collection[Path] = ()) -> list[LandTile]:
    """Find land-cover masks and their images.

    Masks are the files in mask directories or, if there are none, all image files outside image directories.

    Args:
        root_directory: Directory to search recursively.
        excluded_paths: Resolved paths to ignore.

    Returns:
        One tile per mask, sorted by name length and ID.

    Raises:
        DmgbenchError: If `root_directory` is unreadable, has no masks, or has two masks for one tile.
    """
    image_paths = [path for path in find_image_files(root_directory) if path.resolve() not in excluded_paths]
    image_paths_by_key = {
        (path.parent.parent, normalize_land_tile_name(path.name)): path
        for path in image_paths
        if get_parent_name(path) in IMAGE_DIRECTORIES
    }
    mask_paths = [path for path in image_paths if get_parent_name(path) in MASK_DIRECTORIES] or [
        path for path in image_paths if get_parent_name(path) not in IMAGE_DIRECTORIES
    ]
    if not mask_paths:
        example_path = root_directory / "Val" / "Urban" / "masks_png" / "3514.png"
        raise DmgbenchError(
            f"There are no masks under {root_directory}. Expected files such as {example_path}. Test has none."
        )
    mask_paths_by_key = defaultdict(list)
    for mask_path in mask_paths:
        mask_paths_by_key[*infer_split_and_area(mask_path), normalize_land_tile_name(mask_path.name)].append(mask_path)
    raise_validation_errors(
        [
            f"{duplicate_paths[0]} and {duplicate_paths[1]} have the same tile name. Remove one, or specify a "
            "subdirectory."
            for duplicate_paths in mask_paths_by_key.values()
            if len(duplicate_paths) > 1
        ]
    )
    tiles = [
        LandTile(mask_path.stem, split, area, mask_path, image_paths_by_key.get((mask_path.parent.parent, tile_key)))
        for (split, area, tile_key), (mask_path,) in mask_paths_by_key.items()
    ]
    return sorted(tiles, key=lambda tile: (len(tile.name), tile.id))


def read_land_mask(path: Path, max_class_index: int = len(CLASSES)) -> Mask:
    """Read a land-cover mask.

    Args:
        path: Mask file.
        max_class_index: Largest valid class index.

    Returns:
        A uint8 array of class indices, where 0 is nodata.

    Raises:
        DmgbenchError: If the file is unreadable or contains an invalid value.
    """
    pixels = read_class_indices(path)
    check_range(pixels, path, f"classes are numbered up to {max_class_index}", max_class_index)
    return np.ascontiguousarray(pixels, np.uint8)


def read_land_tile(tile: LandTile) -> tuple[Image, Mask]:
    """Read the image and mask of a tile.

    Args:
        tile: Paths of the image and its class mask.

    Returns:
        The RGB image and the class mask.

    Raises:
        DmgbenchError: If a file is missing or invalid, or their sizes differ.
    """
    image, mask = read_image(tile.image_path), read_land_mask(tile.mask)
    check_same_size(tile.image_path, image.shape[:2], tile.mask, mask.shape)
    return image, mask


def _find_first_match(directory_names: list[str], candidate_names: Collection[str]) -> str | None:
    return next((name for name in directory_names if name in candidate_names), None)
