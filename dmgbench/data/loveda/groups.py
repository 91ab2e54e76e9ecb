"""Reader for the CSV file that assigns tiles to groups."""

from pathlib import Path

from dmgbench.core.errors import DmgbenchError, raise_validation_errors
from dmgbench.core.spreadsheets import read_csv_rows
from dmgbench.data.loveda.tiles import normalize_land_tile_name


def read_groups(csv_path: Path) -> dict[str, str]:
    """Read the group of each tile. Group names that differ only in case or spacing are merged.

    Args:
        csv_path: CSV file with `tile` and `group` columns.

    Returns:
        Group names by tile name, each in its first spelling in the file.

    Raises:
        DmgbenchError: If the file is unreadable or empty, a row is incomplete, or a tile is in two groups.
    """
    groups_by_tile: dict[str, str] = {}
    tile_names_by_key: dict[str, str] = {}
    group_names_by_key: dict[str, str] = {}
    error_messages = []
    for line_number, cells in read_csv_rows(csv_path, ("tile", "group")):
        tile_name, group_name = cells["tile"], cells["group"]
        if not (tile_name and group_name):
            error_messages.append(
                f"{csv_path}, line {line_number}: the row has only {tile_name or group_name!r}. Specify both a "
                "tile and a group."
            )
            continue
        group_name = group_names_by_key.setdefault(group_name.casefold(), group_name)
        if (
            existing_group := groups_by_tile.setdefault(
                tile_names_by_key.setdefault(normalize_land_tile_name(tile_name), tile_name), group_name
            )
        ) != group_name:
            error_messages.append(
                f"{csv_path}, line {line_number}: tile {tile_name} is in both {existing_group} and "
                f"{group_name}. Keep one row."
            )
    raise_validation_errors(error_messages)
    if not groups_by_tile:
        raise DmgbenchError(f"{csv_path} lists no tiles. Add a row for each, such as: 3514,urban")
    return groups_by_tile
