"""Ground truth masks of a tile, from target PNGs or JSON labels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dmgbench.core.damage_classes import Damage, Mask
from dmgbench.core.errors import DmgbenchError
from dmgbench.data.error_collection import run_collecting_errors
from dmgbench.data.images import Size, check_same_size
from dmgbench.data.masks import read_building_mask, read_damage_mask
from dmgbench.data.xbd.file_names import FileRole
from dmgbench.data.xbd.label_files import read_label
from dmgbench.data.xbd.tiles import Tile

XBD_SIZE = (1024, 1024)
# In order of precedence: user-generated masks are often eroded, or label un-classified buildings as undamaged.
BUILDING_SOURCES = (FileRole.PRE_TARGET, FileRole.PRE_LABEL, FileRole.PRE_MASK)
DAMAGE_SOURCES = (FileRole.POST_TARGET, FileRole.POST_LABEL, FileRole.POST_MASK)


@dataclass(frozen=True)
class GroundTruth:
    buildings: Mask
    damage: Mask  # 0 on un-classified buildings
    source: str  # format of the damage labels: "targets" or "json"
    polygon_damage_classes: list[Damage] | None = None  # one for each building, where the labels are JSON


def read_ground_truth(tile: Tile, reference_path_and_size: tuple[Path, Size] | None = None) -> GroundTruth:
    """Read the building and damage masks of a tile.

    Args:
        tile: Tile with at least one damage label file.
        reference_path_and_size: Path and (height, width) of an image whose size the masks must match. None
            skips that check.

    Returns:
        The masks, each from the available file of highest precedence.

    Raises:
        DmgbenchError: If the tile has no damage labels, or a label file is invalid or of the wrong size.
    """
    damage_path, building_path = _find_label_paths(tile)
    if damage_path is None:
        raise DmgbenchError(
            f"{tile.first_path} has no labels. Add {tile.name}_post_disaster.json or its target PNG, "
            "select labelled events with --event, or add --skip-unlabelled."
        )

    read_results = run_collecting_errors(
        lambda: _read_label_mask(damage_path, reference_path_and_size, is_damage=True),
        *([lambda: _read_label_mask(building_path, reference_path_and_size, is_damage=False)] if building_path else []),
    )
    damage_mask, damage_classes = read_results[0]
    building_mask = read_results[1][0] if building_path else (damage_mask > 0).view(np.uint8)
    return GroundTruth(building_mask, damage_mask, "json" if _is_json(damage_path) else "targets", damage_classes)


def list_label_paths(tile: Tile) -> list[Path]:
    """List the files that `read_ground_truth` reads.

    Args:
        tile: Tile whose label files are selected by precedence.

    Returns:
        The damage label file and then the building label file, omitting any that is missing.

    Raises:
        DmgbenchError: If duplicates of a file differ.
    """
    return list(filter(None, _find_label_paths(tile)))


def _find_label_paths(tile: Tile) -> tuple[Path | None, Path | None]:
    return _find_first_path(tile, DAMAGE_SOURCES), _find_first_path(tile, (*BUILDING_SOURCES, FileRole.POST_LABEL))


def _read_label_mask(
    path: Path, reference_path_and_size: tuple[Path, Size] | None, is_damage: bool
) -> tuple[Mask, list[Damage] | None]:
    damage_classes = None
    if _is_json(path):
        label = read_label(path, is_damage)
        mask_size = label.size or (reference_path_and_size[1] if reference_path_and_size else XBD_SIZE)
        mask = label.rasterize_damage(mask_size) if is_damage else label.rasterize_buildings(mask_size)
        damage_classes = label.damage
    else:
        mask = read_damage_mask(path) if is_damage else read_building_mask(path)
    if reference_path_and_size:
        check_same_size(path, mask.shape, *reference_path_and_size)
    return mask, damage_classes


def _find_first_path(tile: Tile, roles: tuple[FileRole, ...]) -> Path | None:
    return next((tile.require_path(role) for role in roles if role in tile.files), None)


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"
