"""Computes a window's occlusion mask from its imagery, cloud masks, nodata and the scene overlap."""

import numpy as np
import shapely

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.nodata import MAX_BLACK_RGB
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.core.windows import Window
from dmgbench.geo.grid import Area, Grid, get_area_shape
from dmgbench.geo.imagery.pairs import ScenePair
from dmgbench.geo.imagery.scenes import Scene
from dmgbench.geo.vectors.geometries import extract_polygons
from dmgbench.geo.vectors.scanlines import convert_to_pixel_coordinates, rasterize_polygons
from dmgbench.validation.occlusion import merge_occlusion_masks


def is_black_image(image: Image) -> bool:
    """Check whether an image contains only zero or near-zero values.

    Args:
        image: RGB uint8 array of shape (height, width, 3).

    Returns:
        True if no value exceeds `MAX_BLACK_RGB`.
    """
    return bool(image[0].max() <= MAX_BLACK_RGB[0] and image.max() <= MAX_BLACK_RGB[0])


def compute_window_occlusion(
    pair: ScenePair,
    window: Window,
    overlap: shapely.Geometry,
    pre_image: Image,
    post_image: Image | None,
    detected_masks: tuple[Mask, Mask] | None,
) -> tuple[Mask, Mask]:
    """Compute the occlusion reason of each pixel within a window's write bounds.

    Args:
        pair: Scenes from which the images were read.
        window: Window bounds on the grid.
        overlap: Overlap of the scenes in map coordinates. Other pixels are marked as outside.
        pre_image: Pre image, covering the read bounds.
        post_image: Post image, covering the read bounds, or None if it was not read.
        detected_masks: The occlusion masks that validation found in `pre_image` and `post_image`, or None if
            it did not run.

    Returns:
        The occlusion mask of the pair, and that of the pre scene alone.
    """
    pre_occlusion, post_occlusion = np.zeros((2, *get_area_shape(window.write_bounds)), np.uint8)
    if pair.pre and is_black_image(pre_image):
        pre_occlusion[:] = OcclusionReason.NO_DATA
    else:
        for occlusion_mask, scene, image, detected_mask in zip(
            (pre_occlusion, post_occlusion),
            (pair.pre, pair.post),
            (pre_image, post_image),
            detected_masks or (None, None),
            strict=True,
        ):
            if scene:
                _fill_occlusion_mask(occlusion_mask, scene, window, image, detected_mask)
    combined_occlusion = merge_occlusion_masks(pre_occlusion, post_occlusion)
    for run in _find_runs_outside_overlap(pair.grid, window.write_bounds, overlap):
        combined_occlusion.ravel()[run], pre_occlusion.ravel()[run] = OcclusionReason.OUTSIDE, 0
    return combined_occlusion, pre_occlusion


def _fill_occlusion_mask(
    occlusion_mask: Mask, scene: Scene, window: Window, image: Image | None, detected_mask: Mask | None
) -> None:
    """Fill `occlusion_mask` in increasing precedence: `detected_mask`, the scene's cloud masks, nodata pixels."""
    write_area = window.relative_write_bounds
    if detected_mask is not None:
        occlusion_mask[:] = detected_mask[write_area]
    if (cloud_mask := scene.read_cloud_mask(window.write_bounds)) is not None:
        np.copyto(occlusion_mask, cloud_mask, where=cloud_mask > 0)
    if image is not None and not image[write_area].min():
        occlusion_mask[image[write_area][..., 0] == 0] = OcclusionReason.NO_DATA


def _find_runs_outside_overlap(grid: Grid, write_bounds: Area, overlap: shapely.Geometry) -> list[slice]:
    outside_region = extract_polygons(grid.get_area_polygon(write_bounds) - overlap)
    runs = rasterize_polygons(
        convert_to_pixel_coordinates(np.array([outside_region]), grid, write_bounds), *get_area_shape(write_bounds)
    )
    return list(map(slice, runs.starts.tolist(), (runs.starts + runs.lengths).tolist()))
