"""Occlusion masks. Without them, a network would classify occluded buildings as undamaged."""

from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.morphology import Regions, apply_opening, dilate_mask, resize_mask
from dmgbench.core.nodata import MAX_BLACK_RGB, MIN_WHITE_RGB, detect_black_nodata
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.validation.cells import BLOCK_CELLS, CELLS_PER_HECTARE, CellImage, compute_block_means, to_pixel_area
from dmgbench.validation.cloud import compute_sharp_edge_fraction, detect_thick_cloud
from dmgbench.validation.contrast import detect_low_contrast, detect_shadow, detect_thin_cloud

MIN_MARGIN_LENGTH_CELLS = 48  # along the image edge; few white roofs are this long


class OcclusionAnalysis:
    """The occlusion analysis of one date's image."""

    def __init__(self, cells: CellImage, nodata_mask: Mask | None, cell_reasons: Mask) -> None:
        self.cells, self.image, self._nodata_mask, self._cell_reasons = cells, cells.image, nodata_mask, cell_reasons

    def compute_mask(self) -> Mask:
        """Return the `OcclusionReason` of each pixel, with 0 where it is visible."""
        image_shape = self.image.shape[:2]
        occlusion_mask = (
            resize_mask(self._cell_reasons, image_shape)
            if self._cell_reasons.any()
            else np.zeros(image_shape, np.uint8)
        )
        if self._nodata_mask is not None:
            np.copyto(occlusion_mask, np.uint8(OcclusionReason.NO_DATA), where=self._nodata_mask.view(bool))
        return occlusion_mask

    def crop(self, cell_area: tuple[slice, slice]) -> "OcclusionAnalysis":
        """Restrict the analysis to a part of the image.

        Args:
            cell_area: Row and column ranges in cells.

        Returns:
            The analysis of that part, in which the occlusion is not detected again.
        """
        pixel_area = to_pixel_area(cell_area)
        nodata_mask = None if self._nodata_mask is None else self._nodata_mask[pixel_area]
        return OcclusionAnalysis(CellImage(self.image[pixel_area]), nodata_mask, self._cell_reasons[cell_area])

    def add_nodata(self, nodata_mask: Mask) -> "OcclusionAnalysis":
        """Return a copy of this analysis with additional nodata pixels.

        Args:
            nodata_mask: A mask that is 1 on pixels that are known to be nodata.

        Returns:
            The new analysis.
        """
        combined_mask = nodata_mask if self._nodata_mask is None else nodata_mask | self._nodata_mask
        return OcclusionAnalysis(self.cells, combined_mask, self._cell_reasons)

    @cached_property
    def clear_cells(self) -> NDArray[np.bool_]:
        """A mask of the cells that are more than 3 cells from any occlusion."""
        return self._exclude_with_buffer(self._cell_reasons > 0)

    @cached_property
    def cloud_free_cells(self) -> NDArray[np.bool_]:
        """A mask of the cells that are more than 3 cells from nodata and cloud, regardless of their contrast."""
        return self._exclude_with_buffer(self._cell_reasons == OcclusionReason.CLOUD)

    def _exclude_with_buffer(self, excluded_cells: NDArray[np.bool_]) -> NDArray[np.bool_]:
        if self._nodata_mask is not None:
            excluded_cells |= resize_mask(self._nodata_mask, excluded_cells.shape).view(bool)
        return ~dilate_mask(excluded_cells, 3) if excluded_cells.any() else ~excluded_cells


type PairOcclusion = tuple[OcclusionAnalysis, OcclusionAnalysis]  # analyses of the pre image and the post image


def analyze_pair_occlusion(pre_image: Image, post_image: Image) -> PairOcclusion:
    """Analyze the occlusion of both images of a pair.

    Args:
        pre_image: Pre-disaster RGB uint8 array of shape (height, width, 3).
        post_image: The post image, of the same shape.

    Returns:
        The analyses of `pre_image` and `post_image`.
    """
    pre_cells, post_cells = CellImage(pre_image), CellImage(post_image)
    nodata_masks = _detect_nodata(pre_cells), _detect_nodata(post_cells)
    # In the pre image, a white roof that is later destroyed resembles a sharp-edged cloud. Few roofs exceed 2 ha.
    return (
        OcclusionAnalysis(
            pre_cells,
            nodata_masks[0],
            _compute_cell_reasons(pre_cells, post_cells, *nodata_masks, min_area_cells=2 * CELLS_PER_HECTARE),
        ),
        OcclusionAnalysis(
            post_cells,
            nodata_masks[1],
            _compute_cell_reasons(post_cells, pre_cells, *nodata_masks[::-1], min_area_cells=0.15 * CELLS_PER_HECTARE),
        ),
    )


def detect_occlusion_per_date(pre_image: Image, post_image: Image) -> tuple[Mask, Mask]:
    """Compute a separate occlusion mask for each image of a pair.

    Args:
        pre_image: Pre-disaster RGB uint8 array of shape (height, width, 3).
        post_image: The post image, of the same shape.

    Returns:
        The `OcclusionReason` masks of `pre_image` and `post_image`.
    """
    pre_analysis, post_analysis = analyze_pair_occlusion(pre_image, post_image)
    return pre_analysis.compute_mask(), post_analysis.compute_mask()


def detect_post_only_occlusion(post_image: Image) -> Mask:
    """Compute the occlusion mask of a post image that has no pre image.

    Args:
        post_image: Post-disaster RGB uint8 array of shape (height, width, 3).

    Returns:
        The `OcclusionReason` of each pixel, with 0 where it is visible.
    """
    return detect_occlusion_per_date(np.zeros_like(post_image), post_image)[1]


def has_possible_occlusion(pre_image: Image) -> bool:
    """Test whether a pre image may be occluded, without reading the post image.

    Args:
        pre_image: Pre-disaster RGB uint8 array of shape (height, width, 3).

    Returns:
        True if it contains nodata, a cloud candidate, or a region with less contrast than low-texture ground.
    """
    cells = CellImage(pre_image)
    black_cells = CellImage(np.zeros_like(pre_image))
    return _detect_nodata(cells) is not None or bool(
        _compute_cell_reasons(cells, black_cells, None, np.ones_like(cells.min_band), 2 * CELLS_PER_HECTARE).any()
    )


def select_if_post_required(pre_image: Image, selection_mask: Mask) -> Mask | None:
    """Return the selection only if the post image must be read.

    An empty selection is inconclusive if the pre image may be occluded, and confirming cloud needs the post image.

    Args:
        pre_image: Pre-disaster RGB uint8 array of shape (height, width, 3).
        selection_mask: The pixels to classify.

    Returns:
        `selection_mask`, or None if it is empty and `pre_image` shows no possible occlusion.
    """
    return selection_mask if selection_mask.any() or has_possible_occlusion(pre_image) else None


def merge_occlusion_masks(pre_mask: Mask, post_mask: Mask) -> Mask:
    """Merge the occlusion masks of both dates.

    Args:
        pre_mask: The occlusion mask of the pre image.
        post_mask: The occlusion mask of the post image, which is returned if `pre_mask` is empty.

    Returns:
        The `OcclusionReason` of each pixel. `NO_DATA` takes precedence, followed by the pre image's reason.
    """
    if not cv2.hasNonZero(pre_mask):
        return post_mask
    occlusion_mask = post_mask.copy()
    np.copyto(occlusion_mask, pre_mask, where=(pre_mask > 0) & (post_mask != OcclusionReason.NO_DATA.value))
    return occlusion_mask


def detect_occlusion(pre_image: Image, post_image: Image) -> Mask:
    """Compute the combined occlusion mask of a pair.

    Args:
        pre_image: Pre-disaster RGB uint8 array of shape (height, width, 3).
        post_image: The post image, of the same shape.

    Returns:
        The `OcclusionReason` of each pixel that is occluded on either date, and 0 elsewhere.
    """
    return merge_occlusion_masks(*detect_occlusion_per_date(pre_image, post_image))


def _detect_nodata(cells: CellImage) -> Mask | None:
    """Return the mask of black fill and white margins, or None if there is no candidate for either."""
    nodata_mask = (
        detect_black_nodata(cells.image) if apply_opening(cells.max_band <= MAX_BLACK_RGB[0], 2).any() else None
    )
    margin_mask = _detect_white_margin(cells)
    if margin_mask is not None:
        white_mask = resize_mask(dilate_mask(margin_mask, 2), cells.image.shape) * (
            cv2.inRange(cells.image, MIN_WHITE_RGB, np.full(3, 255.0)) > 0
        )
        nodata_mask = white_mask if nodata_mask is None else nodata_mask | white_mask
    return nodata_mask


def _detect_white_margin(cells: CellImage) -> NDArray[np.bool_] | None:
    """Detect pure white regions along the image edge. Unlike saturated cloud, they have a sharp boundary."""
    is_white = cells.min_band >= MIN_WHITE_RGB[0]
    is_edge = np.ones_like(is_white)
    is_edge[1:-1, 1:-1] = False
    min_length_cells = min(MIN_MARGIN_LENGTH_CELLS, *is_white.shape)
    if np.count_nonzero(is_white & is_edge) < min_length_cells:
        return None
    regions = Regions(apply_opening(is_white, 3))
    is_along_edge = np.rint(regions.compute_means(is_edge) * regions.area) >= min_length_cells
    margin_mask = (is_along_edge & ((compute_sharp_edge_fraction(regions, cells) > 0.7) | is_white.all()))[
        regions.labels
    ]
    return margin_mask if margin_mask.any() else None


def _compute_cell_reasons(
    cells: CellImage,
    other_cells: CellImage,
    nodata_mask: Mask | None,
    other_nodata_mask: Mask | None,
    min_area_cells: float,
) -> Mask:
    """Return each cell's `OcclusionReason`, except nodata. Regions smaller than `min_area_cells` may be roofs."""
    has_data, other_has_data = (
        _find_valid_blocks(cells, nodata_mask),
        _find_valid_blocks(other_cells, other_nodata_mask),
    )
    cell_grid_shape = cells.min_band.shape
    cell_reasons = np.zeros(cell_grid_shape, np.uint8)
    low_contrast_mask = detect_low_contrast(
        cells, other_cells, has_data, other_has_data, min_area_cells / BLOCK_CELLS**2
    )
    if low_contrast_mask is not None:
        cell_reasons[low_contrast_mask] = OcclusionReason.LOW_CONTRAST
        cell_reasons[
            low_contrast_mask
            & resize_mask(dilate_mask(detect_shadow(cells, other_cells), 2), cell_grid_shape).view(bool)
        ] = OcclusionReason.SHADOW
    cloud_mask = detect_thick_cloud(cells, other_cells, min_area_cells)
    if nodata_mask is not None and cloud_mask.any():  # a white margin must not be classified as cloud
        cloud_mask &= ~dilate_mask(resize_mask(nodata_mask, cell_grid_shape), 3)
    if cloud_mask.any():
        cell_reasons[
            cloud_mask | resize_mask(detect_thin_cloud(cells, other_cells, cloud_mask), cell_grid_shape).view(bool)
        ] = OcclusionReason.CLOUD
    return cell_reasons


def _find_valid_blocks(cells: CellImage, nodata_mask: Mask | None) -> NDArray[np.bool_]:
    """Return a mask of the blocks whose contrast is unaffected by nodata."""
    if nodata_mask is None:
        return np.ones(cells.contrast.shape, bool)
    return ~dilate_mask(compute_block_means(resize_mask(nodata_mask, cells.min_band.shape) * np.uint8(255)) > 0, 1)
