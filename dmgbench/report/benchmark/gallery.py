"""Gallery of a model's best and worst tiles, in the layout of Figure 4 of Gholami et al. 2022."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from dmgbench.core.damage_classes import Damage, Image, Mask
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.morphology import resample_mask
from dmgbench.data.codecs import decode_mask, encode_jpeg, encode_png
from dmgbench.report.visualization import draw_building_overlay
from dmgbench.results.evaluation import TileCounts

EXAMPLES_PER_RANK = 2
MIN_GALLERY_BUILDING_COUNT = 10
PANEL_PX, JPEG_QUALITY = 560, 72
type Masks = tuple[Mask, Mask]  # the building mask and the damage mask


@dataclass(frozen=True)
class GalleryExample:
    rank: str  # "Best" or "Worst"
    tile_name: str
    pixel_accuracy: float
    panels: dict[str, bytes]  # JPEGs, by caption


@dataclass(frozen=True)
class Gallery:
    model: str
    examples: list[GalleryExample] = field(default_factory=list)
    error: str = ""  # the reason why `examples` is empty


def compute_pixel_accuracy(tile: TileCounts) -> float:
    """Compute the accuracy over labeled and false-positive building pixels.

    The xView2 score is unsuitable for ranking single tiles, because most tiles lack a class.

    Args:
        tile: Counts of one scored tile.

    Returns:
        The fraction of those pixels that have the correct damage class.
    """
    confusion = np.array(tile.confusion)
    return float(confusion[:, 1:].trace() / max(int(confusion.sum()) + tile.building_pixels[1], 1))


def select_best_and_worst_tiles(tiles: Sequence[TileCounts]) -> list[tuple[str, TileCounts]]:
    """Select the tiles with the highest and lowest pixel accuracy.

    Candidates are the tiles with damage and at least `MIN_GALLERY_BUILDING_COUNT` buildings. These conditions are
    dropped in that order while there are fewer than `2 * EXAMPLES_PER_RANK` candidates.

    Args:
        tiles: Counts of every scored tile.

    Returns:
        Up to `EXAMPLES_PER_RANK` `("Best", tile)` pairs, then up to as many `("Worst", tile)` pairs.
    """
    labeled_tiles = [tile for tile in tiles if any(map(any, tile.confusion))]
    dense_tiles = [
        tile for tile in labeled_tiles if tile.buildings[0][0] + tile.buildings[0][2] >= MIN_GALLERY_BUILDING_COUNT
    ]
    damaged_tiles = [tile for tile in dense_tiles if any(map(any, tile.confusion[1:]))]
    candidates = next(
        (candidates for candidates in (damaged_tiles, dense_tiles) if len(candidates) >= 2 * EXAMPLES_PER_RANK),
        labeled_tiles,
    )
    ranked_tiles = sorted(candidates, key=lambda tile: (-compute_pixel_accuracy(tile), tile.name))
    best_count = min(EXAMPLES_PER_RANK, (len(ranked_tiles) + 1) // 2)
    return [("Best", tile) for tile in ranked_tiles[:best_count]] + [
        ("Worst", tile) for tile in ranked_tiles[best_count:][::-1][:EXAMPLES_PER_RANK]
    ]


def render_example(
    rank: str, tile: TileCounts, pre_image: Image, post_image: Image, true_masks: Masks, predicted_masks: Masks
) -> GalleryExample:
    """Render the four panels of one gallery tile.

    Args:
        rank: "Best" or "Worst".
        tile: Counts of the tile.
        pre_image: Pre-disaster RGB image.
        post_image: Post-disaster RGB image.
        true_masks: Ground-truth building and damage masks.
        predicted_masks: Predicted building and damage masks.

    Returns:
        The example, with each panel encoded as JPEG.
    """
    panel_size_px = _compute_panel_size(pre_image)
    pre_panel, post_panel = (
        np.asarray(cv2.resize(image, panel_size_px, interpolation=cv2.INTER_AREA), np.uint8)
        for image in (pre_image, post_image)
    )

    def draw_overlay(masks: Masks) -> Image:
        return draw_building_overlay(post_panel, *(resample_mask(mask, post_panel.shape) for mask in masks))

    panels_by_caption = {
        "Before": pre_panel,
        "After": post_panel,
        "Truth": draw_overlay(true_masks),
        "Predicted": draw_overlay(predicted_masks),
    }
    # Chroma subsampling would desaturate the thin building boundaries.
    jpegs_by_caption = {
        caption: encode_jpeg(image, JPEG_QUALITY, full_chroma=True) for caption, image in panels_by_caption.items()
    }
    return GalleryExample(rank, tile.name, compute_pixel_accuracy(tile), jpegs_by_caption)


def encode_gallery_masks(masks: Masks) -> bytes:
    """Compress a prediction to a few kilobytes for storage in a result file.

    Args:
        masks: Building and damage masks.

    Returns:
        A single-channel PNG, downsampled to at most `PANEL_PX` per side.
    """
    building_mask, damage_mask = masks
    class_map = building_mask * (1 + damage_mask)
    if max(class_map.shape) > PANEL_PX:
        class_map = resample_mask(class_map, _compute_panel_size(class_map)[::-1])
    return encode_png(class_map)


def decode_gallery_masks(png_bytes: bytes | None) -> Masks:
    """Decode the output of `encode_gallery_masks`.

    Args:
        png_bytes: PNG bytes, or None if the result file has none.

    Returns:
        The building and damage masks.

    Raises:
        DmgbenchError: If `png_bytes` is missing or cannot be decoded.
    """
    class_map = decode_mask(png_bytes)
    if class_map is None:
        raise DmgbenchError("Its result file contains no masks. Run `dmgbench eval` again.")
    return (class_map > 0).view(np.uint8), class_map.clip(1, len(Damage)) - 1


def _compute_panel_size(image: Image | Mask) -> list[int]:
    return [max(1, round(side_px * PANEL_PX / max(image.shape[:2]))) for side_px in image.shape[1::-1]]
