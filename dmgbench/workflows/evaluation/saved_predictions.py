"""The output directory of `eval --save-predictions`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dmgbench.core.damage_classes import Mask
from dmgbench.core.files import write_bytes
from dmgbench.core.model_metadata import ModelCard
from dmgbench.data.codecs import encode_png
from dmgbench.data.xbd.file_names import format_prediction_names
from dmgbench.data.xbd.tiles import Tile
from dmgbench.engine.run_directory import RunDirectory, RunIdentity


@contextmanager
def reserve_mask_files(
    output_directory: Path, model_card: ModelCard, tiles: Sequence[Tile], overwrite: bool
) -> Iterator[None]:
    """Lock a directory while the block writes the masks of a model into it.

    Args:
        output_directory: Destination of the masks.
        model_card: Identifies the model. Masks that the same model wrote for `eval` are replaced.
        tiles: The tiles whose masks the block writes.
        overwrite: Whether to also replace masks of any other origin.

    Raises:
        DmgbenchError: If the directory is locked or not writable, or other masks would be replaced.
    """
    run_identity = RunIdentity.from_settings({"command": "eval"}, model_card)
    with RunDirectory(output_directory, overwrite) as run_directory:
        for tile in tiles:
            run_directory.begin_job(tile.name, run_identity, _list_mask_paths(output_directory, tile.name))
        run_directory.back_up_modified_files(
            path for tile in tiles for path in _list_mask_paths(output_directory, tile.name)
        )
        yield
        for tile in tiles:
            run_directory.finish_job(tile.name, run_identity, _list_mask_paths(output_directory, tile.name))


def write_masks(output_directory: Path, tile_name: str, masks: tuple[Mask, Mask]) -> None:
    """Write the masks of one tile, under the names that `eval --predictions` reads.

    Args:
        output_directory: Destination of the mask files.
        tile_name: Tile identifier from which the file names are derived.
        masks: The building mask and the damage mask.

    Raises:
        DmgbenchError: If a file cannot be written.
    """
    for path, mask in zip(_list_mask_paths(output_directory, tile_name), masks, strict=True):
        write_bytes(path, encode_png(mask))


def _list_mask_paths(output_directory: Path, tile_name: str) -> list[Path]:
    return [output_directory / file_name for file_name in format_prediction_names(tile_name)]
