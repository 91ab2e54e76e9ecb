"""Content hashes of the images and labels of a dataset. They do not depend on the directory layout."""

from collections.abc import Mapping

from dmgbench.core.files import build_read_error, compute_sha256
from dmgbench.core.identity import compute_fingerprint
from dmgbench.data.xbd.file_names import FileRole, normalize_tile_name
from dmgbench.data.xbd.ground_truth import list_label_paths
from dmgbench.data.xbd.tiles import Tile
from dmgbench.results.evaluation import TileHashes


def compute_tile_hashes(tile: Tile) -> TileHashes:
    """Hash the image files of a tile, and the label files that its ground truth is read from.

    Args:
        tile: Paths of the images and labels. Each file is read in full.

    Returns:
        The image and label digests. The image digest is None unless the tile has both images.

    Raises:
        DmgbenchError: If a file cannot be read, or duplicates differ.
    """
    pre_path, post_path = tile.find_path(FileRole.PRE_IMAGE), tile.find_path(FileRole.POST_IMAGE)
    try:
        return TileHashes(
            compute_sha256(pre_path, post_path) if pre_path and post_path else None,
            compute_sha256(*list_label_paths(tile)),
        )
    except OSError as error:
        raise build_read_error(error) from error


def compute_dataset_hashes(tile_hashes: Mapping[str, TileHashes]) -> tuple[str | None, str | None]:
    """Combine the digests of tiles, independently of their order.

    Args:
        tile_hashes: The digests by tile name.

    Returns:
        The content hash of the images and that of the labels. Each is None unless every tile has that digest.
    """

    def combine_digests(field_name: str) -> str | None:
        digests_by_tile = {
            normalize_tile_name(name): getattr(hashes, field_name) for name, hashes in tile_hashes.items()
        }
        return (
            compute_fingerprint(*sorted(digests_by_tile.items()))
            if digests_by_tile and all(digests_by_tile.values())
            else None
        )

    return combine_digests("images"), combine_digests("labels")
