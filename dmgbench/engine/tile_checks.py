"""Parallel validation of a job's input files, before its first forward pass."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.error_collection import map_collecting_errors
from dmgbench.data.xbd.tiles import Tile, check_images
from dmgbench.engine.executor import Executor


def check_tiles[Result](
    executor: Executor, check_tile: Callable[[Tile], Result], tiles: Sequence[Tile], pass_count: int = 1
) -> list[Result]:
    """Start the workers for a job, whose size is estimated from its first tile, and check every tile on them.

    Args:
        executor: Executor whose workers run `check_tile`, and later the job.
        check_tile: Checks one tile. It must be picklable.
        tiles: Inputs of `check_tile`, in result order.
        pass_count: Number of passes over each tile, which scales the estimated pixel count.

    Returns:
        The result of `check_tile` for each tile.

    Raises:
        DmgbenchError: If any check fails. It lists the errors of all tiles.
    """
    item_count = len(tiles) * pass_count
    if item_count > 1 and not executor.is_remote:
        with suppress(DmgbenchError):  # reported below, with the errors of the other tiles
            executor.start_workers(math.prod(check_images(tiles[0])) * item_count, item_count)
    return map_collecting_errors(check_tile, tiles, executor.map)
