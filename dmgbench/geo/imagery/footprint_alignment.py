"""Co-registers a post scene to footprints, using the detected buildings, when there is no pre scene.

The thresholds were selected on training and validation tiles.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from dmgbench.core.buildings import find_buildings
from dmgbench.core.damage_classes import Mask
from dmgbench.core.instances import Instances
from dmgbench.geo.grid import Area, Geometries, Grid, expand_area, get_area_shape
from dmgbench.geo.imagery.alignment import build_offset_record, translate_scene
from dmgbench.geo.imagery.scenes import Scene
from dmgbench.geo.vectors.scanlines import compute_footprint_pixels, convert_to_pixel_coordinates
from dmgbench.results.scene import SceneOffset
from dmgbench.results.validation_findings import ValidationFinding
from dmgbench.validation.alignment import OFFSET_TOLERANCE_M, PixelOffset
from dmgbench.validation.coregistration import PATCH_PX
from dmgbench.validation.footprint_matching import matches_footprints
from dmgbench.validation.occlusion import OcclusionAnalysis, analyze_pair_occlusion
from dmgbench.validation.swap_detection import PredictFunction

SEARCH_RADIUS_PX = 192
PATCH_COUNT, MAX_PATCH_ATTEMPTS = 8, 48
BACKGROUND_KERNEL_PX = 49  # built-up areas correlate at any shift, a building only within its own width
MIN_PEAK_Z_SCORE = 6.5  # minimum correlation peak for an offset above `OFFSET_TOLERANCE_M`
MIN_MATCHED_BUILDINGS, MIN_FOOTPRINTS_TO_REJECT = 5, 10


@dataclass(frozen=True)
class _Patch:
    analysis: OcclusionAnalysis  # occlusion analysis of the post image
    detected: Instances  # buildings in the post scene
    footprint_mask: Mask  # padded by `SEARCH_RADIUS_PX` on every side
    visible_footprint_count: int

    def compute_correlation(self) -> NDArray[np.float32]:
        """Return the overlap of detections and footprints in pixels for each shift, with zero shift at the center."""
        detected_mask = self.detected.to_mask()
        return np.asarray(cv2.matchTemplate(self.footprint_mask, detected_mask, cv2.TM_CCORR), np.float32)[::-1, ::-1]

    def count_matches(self, offset: PixelOffset) -> int:
        """Count the detected buildings that lie mostly on footprints.

        Args:
            offset: Offset of the post scene relative to the footprints.

        Returns:
            The number of matched buildings.
        """
        height, width = self.detected.shape
        shifted_footprint_mask = self.footprint_mask[
            SEARCH_RADIUS_PX - offset.y_px :, SEARCH_RADIUS_PX - offset.x_px :
        ][:height, :width]
        return int(
            np.count_nonzero(
                2 * self.detected.sum_values(self.detected.get_pixel_values(shifted_footprint_mask))
                > self.detected.area_px
            )
        )


def align_to_footprints(
    post_scene: Scene, footprints: Geometries, predict: PredictFunction, initial_offset: PixelOffset
) -> tuple[Scene, SceneOffset | None, list[ValidationFinding]]:
    """Estimate and correct the offset of a post scene relative to the footprints.

    Args:
        post_scene: Post scene, already translated by `initial_offset`.
        footprints: Footprints in the grid's CRS.
        predict: Prediction function that localizes buildings.
        initial_offset: Offset that has been applied to `post_scene`.

    Returns:
        The translated scene, its offset record or None if the offset cannot be measured, and the validation findings.
        There is a finding if at least `MIN_FOOTPRINTS_TO_REJECT` footprints are visible, and they match neither the
        detected buildings nor the edges in the image.

    Raises:
        DmgbenchError: If a file cannot be read.
    """
    patches = list(islice(_iter_visible_patches(post_scene, footprints, predict), PATCH_COUNT))
    if patches:
        residual_offset = _find_correlation_peak(np.sum([patch.compute_correlation() for patch in patches], 0))
        match_counts = [patch.count_matches(residual_offset) for patch in patches]
        if sum(match_counts) >= MIN_MATCHED_BUILDINGS and (
            residual_offset.peak_z_score >= MIN_PEAK_Z_SCORE or residual_offset.distance_m <= OFFSET_TOLERANCE_M
        ):
            total_offset = residual_offset.compose(initial_offset)
            offset_record = build_offset_record(
                total_offset, 0, int(np.count_nonzero(match_counts)), is_corrected=bool(total_offset.distance_m)
            )
            return translate_scene(post_scene, total_offset), offset_record, []
    unpadded_slices = np.s_[SEARCH_RADIUS_PX:-SEARCH_RADIUS_PX, SEARCH_RADIUS_PX:-SEARCH_RADIUS_PX]
    if sum(patch.visible_footprint_count for patch in patches) < MIN_FOOTPRINTS_TO_REJECT or matches_footprints(
        [(patch.analysis, patch.footprint_mask[unpadded_slices]) for patch in patches]
    ):
        return post_scene, None, []
    cause = (
        f"The buildings in {post_scene.name} do not match the footprints: it covers another area, its offset is "
        "too large to be measured, or all buildings are destroyed."
    )
    return (
        post_scene,
        None,
        [ValidationFinding("no-match", cause, "Check the files, or specify a known offset with --offset.")],
    )


def _find_correlation_peak(correlation: NDArray[np.float32]) -> PixelOffset:
    high_pass_correlation = correlation - cv2.blur(correlation, (BACKGROUND_KERNEL_PX,) * 2)
    row, column = np.unravel_index(high_pass_correlation.argmax(), high_pass_correlation.shape)
    return PixelOffset(
        int(column) - SEARCH_RADIUS_PX,
        int(row) - SEARCH_RADIUS_PX,
        float(high_pass_correlation.max() / max(high_pass_correlation.std(), 1e-3)),
    )


def _iter_visible_patches(post_scene: Scene, footprints: Geometries, predict: PredictFunction) -> Iterator[_Patch]:
    grid, footprint_tree = post_scene.grid, shapely.STRtree(footprints)

    def rasterize_area_footprints(area: Area) -> Instances:
        return compute_footprint_pixels(
            convert_to_pixel_coordinates(footprints[footprint_tree.query(grid.get_area_polygon(area))], grid, area),
            get_area_shape(area),
        )

    for area in islice(filter(post_scene.has_imagery, _iter_densest_patches(grid, footprints)), MAX_PATCH_ATTEMPTS):
        image, footprint_instances = post_scene.read(area), rasterize_area_footprints(area)
        analysis = analyze_pair_occlusion(np.zeros_like(image), image)[1]
        if visible_count := int(
            np.count_nonzero(
                2 * footprint_instances.sum_values(footprint_instances.get_pixel_values(analysis.compute_mask()) == 0)
                > footprint_instances.area_px
            )
        ):
            yield _Patch(
                analysis,
                find_buildings(predict([(image, image)])[0]),
                rasterize_area_footprints(expand_area(area, SEARCH_RADIUS_PX)).to_mask(),
                visible_count,
            )


def _iter_densest_patches(grid: Grid, footprints: Geometries) -> Iterator[Area]:
    """Yield patch areas in descending order of footprint count."""
    corners_px = grid.to_pixel_coordinates(shapely.bounds(footprints)[:, :2])
    corners_px = corners_px[((corners_px >= 0) & (corners_px < [grid.width, grid.height])).all(1)]
    patch_cells, footprint_counts = np.unique((corners_px // PATCH_PX).astype(int), axis=0, return_counts=True)
    for left, top in (PATCH_PX * patch_cells[np.argsort(-footprint_counts, kind="stable")]).tolist():
        yield grid.get_square_area(top, left, PATCH_PX)
