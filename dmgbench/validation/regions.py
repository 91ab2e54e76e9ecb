"""Validation by area: finds the parts of a mosaic that are swapped, unmatched, blurred or in false color."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dmgbench.core.damage_classes import Damage, Image, Mask
from dmgbench.core.morphology import dilate_mask, resize_mask
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.results.validation_findings import Side
from dmgbench.validation.alignment import compute_feature_map
from dmgbench.validation.cells import CELL_PX, CellImage, to_pixel_area
from dmgbench.validation.findings import SIDES, ValidationInput, validate_image_quality
from dmgbench.validation.footprint_matching import compute_footprint_feature_map
from dmgbench.validation.image_quality import has_rubble_texture
from dmgbench.validation.occlusion import OcclusionAnalysis, PairOcclusion
from dmgbench.validation.region_matching import FOOTPRINT_THRESHOLDS, IMAGE_THRESHOLDS, BoolMask, iter_unmatched_regions
from dmgbench.validation.swap_detection import (
    CROP_PX,
    LOW_DAMAGE_FRACTION,
    DamageCounts,
    PredictFunction,
    count_damage_per_crop,
)

CROP_SIDE_CELLS = CROP_PX // CELL_PX
MARGIN_CELLS = 16  # dilation radius of a masked region, whose boundary is only known to the nearest crop or block
MIN_PROBE_GRADIENT = 12  # 99% of the damaged training buildings are in crops above 18
MIN_CLEAR_FRACTION = 0.5  # an image quality finding requires this cloud-free fraction of the tested area
MIN_BUILDING_AGREEMENT = 0.5  # overlap of detected and expected buildings: 0 is chance level and 1 is full overlap
MAX_BURIED_VEGETATION_FRACTION, MAX_BURIED_BUILDING_RATIO = 0.25, 0.2
QUALITY_REASONS = {"false-colour": OcclusionReason.FALSE_COLOUR, "too-coarse": OcclusionReason.TOO_COARSE}

type CellArea = tuple[slice, slice]
type InvalidRegion = tuple[Side, OcclusionReason, BoolMask]  # the invalid image, the reason and a cell mask


def mask_invalid_regions(
    occlusion_masks: tuple[Mask, Mask],
    validation_input: ValidationInput,
    building_mask: Mask,
    damage_mask: Mask,
    predict: PredictFunction,
    has_pre_image: bool = True,
) -> tuple[Mask, Mask]:
    """Add the regions that fail validation to the occlusion masks of a pair. The inputs are not modified.

    Args:
        occlusion_masks: The `OcclusionReason` of each pixel of the pre and the post image. Nonzero codes are preserved.
        validation_input: One co-registered sample and its metadata. An image with a side below `CROP_PX` is not tested.
        building_mask: The detected buildings or the footprints.
        damage_mask: The damage mask that the job's model predicted. Where it shows damage, the order is not tested.
        predict: Function that runs the reference model on crops.
        has_pre_image: If false, the post image is matched to `building_mask` instead of the pre image.

    Returns:
        The masks of the pre and the post image.
    """
    [sample], masks_by_side = validation_input.samples, dict(zip(SIDES, occlusion_masks, strict=True))
    if min(building_mask.shape) < CROP_PX:
        return occlusion_masks
    crop_grid = _CropGrid(sample)
    invalid_regions = [
        *_iter_low_quality_regions(validation_input, crop_grid),
        *(_iter_swapped_regions(crop_grid, damage_mask, predict) if has_pre_image else ()),
        *_iter_wrong_location_regions(crop_grid, building_mask, predict, has_pre_image),
    ]
    for side, reason, cell_mask in invalid_regions:
        region_mask = resize_mask(dilate_mask(cell_mask, MARGIN_CELLS), building_mask.shape) * np.uint8(reason)
        masks_by_side[side] = np.where(masks_by_side[side] > 0, masks_by_side[side], region_mask)
    return masks_by_side["pre"], masks_by_side["post"]


def may_explain_missing_detections(pre_image: Image, pixel_size_m: float) -> bool:
    """Test whether a defect can explain why no building was detected in a pre image that is not occluded.

    Args:
        pre_image: Pre-disaster RGB uint8 array of shape (height, width, 3).
        pixel_size_m: The pixel size that its files declare.

    Returns:
        True if a part of it is blurred, is in false color, or resembles rubble, as a swapped image would.
    """
    if min(pre_image.shape[:2]) < CROP_PX:
        return False
    cells = CellImage(pre_image)
    sample = (analysis := OcclusionAnalysis(cells, None, np.zeros_like(cells.green)), analysis)
    validation_input = ValidationInput(("", ""), [sample], True, (pixel_size_m, pixel_size_m))
    return has_rubble_texture(cells) or any(_iter_low_quality_regions(validation_input, _CropGrid(sample)))


class _CropGrid:
    """Crops of `CROP_PX` that cover a pair. They overlap slightly, so that all have one shape and can be batched.

    Attributes:
        areas: The area of each crop in cells, in row-major order.
        indices: The index of each crop, by row and column.
        groups: The crop indices of each group of about 2 x 2 crops. Each group is probed once.
    """

    def __init__(self, sample: PairOcclusion) -> None:
        self.sample, self.visible_cells = sample, sample[0].clear_cells & sample[1].clear_cells
        row_spans, column_spans = (
            [
                slice(start_cell, start_cell + CROP_SIDE_CELLS)
                for start_cell in np.linspace(
                    0, length_px // CELL_PX - CROP_SIDE_CELLS, round(length_px / CROP_PX + 0.25), dtype=int
                )
            ]
            for length_px in sample[0].image.shape[:2]
        )
        self.areas: list[CellArea] = list(product(row_spans, column_spans))
        self.indices = np.arange(len(self.areas)).reshape(len(row_spans), len(column_spans))
        self.groups = [
            crop_group.ravel().tolist()
            for group_row in np.array_split(self.indices, max(len(row_spans) // 2, 1))
            for crop_group in np.array_split(group_row, max(len(column_spans) // 2, 1), 1)
        ]

    def get_group_area(self, crop_group: Sequence[int]) -> CellArea:
        (top, left), (bottom, right) = self.areas[crop_group[0]], self.areas[crop_group[-1]]
        return slice(top.start, bottom.stop), slice(left.start, right.stop)

    def build_cell_mask(self, areas: Sequence[CellArea]) -> BoolMask:
        cell_mask = np.zeros_like(self.visible_cells)
        for area in areas:
            cell_mask[area] = True
        return cell_mask

    def count_damage(self, crop_indices: Sequence[int], predict: PredictFunction, reverse: bool) -> list[DamageCounts]:
        pre_image, post_image = (analysis.image for analysis in (self.sample[::-1] if reverse else self.sample))
        pixel_areas = [to_pixel_area(self.areas[index]) for index in crop_indices]
        return count_damage_per_crop(predict, [(pre_image[area], post_image[area]) for area in pixel_areas])


def _iter_low_quality_regions(validation_input: ValidationInput, crop_grid: _CropGrid) -> Iterator[InvalidRegion]:
    """Yield the regions that fail `validate_image_quality`. Single crops are tested only if a crop group fails."""

    def find_failures(areas: Sequence[CellArea]) -> list[tuple[Side, OcclusionReason, CellArea]]:
        failures = []
        for area in areas:
            sample = crop_grid.sample[0].crop(area), crop_grid.sample[1].crop(area)
            failures += [
                (finding.side, QUALITY_REASONS[finding.kind], area)
                for finding in validate_image_quality(replace(validation_input, samples=[sample]))
                if finding.side
                and finding.kind in QUALITY_REASONS
                and sample[SIDES.index(finding.side)].cloud_free_cells.mean() > MIN_CLEAR_FRACTION
            ]
        return failures

    if group_failures := find_failures(list(map(crop_grid.get_group_area, crop_grid.groups))):
        failures = group_failures + find_failures(crop_grid.areas)
        for side, reason in sorted({failure[:2] for failure in group_failures}):
            yield (
                side,
                reason,
                crop_grid.build_cell_mask([failure[2] for failure in failures if failure[:2] == (side, reason)]),
            )


def _iter_swapped_regions(crop_grid: _CropGrid, damage_mask: Mask, predict: PredictFunction) -> Iterator[InvalidRegion]:
    """Predict one crop of each group in reversed order. If one shows damage, predict all crops in both orders."""
    gradients, cell_damage = (
        crop_grid.sample[1].cells.gradient * crop_grid.visible_cells,
        damage_mask[::CELL_PX, ::CELL_PX],
    )
    probe_scores = [
        gradients[area].mean()
        * (
            np.count_nonzero(cell_damage[area] > Damage.NO_DAMAGE)
            <= LOW_DAMAGE_FRACTION * np.count_nonzero(cell_damage[area])
        )
        for area in crop_grid.areas
    ]
    best_indices = (max(crop_group, key=probe_scores.__getitem__) for crop_group in crop_grid.groups)
    probe_indices = [index for index in best_indices if probe_scores[index] >= MIN_PROBE_GRADIENT]
    if not any(
        damage_counts.has_some_damage for damage_counts in crop_grid.count_damage(probe_indices, predict, reverse=True)
    ):
        return
    forward_counts, reversed_counts = (
        crop_grid.count_damage(range(len(crop_grid.areas)), predict, reverse) for reverse in (False, True)
    )
    neighborhood_shape = tuple(np.minimum(crop_grid.indices.shape, 2))
    swapped_areas = []
    for crop_indices in sliding_window_view(crop_grid.indices, neighborhood_shape).reshape(
        -1, np.prod(neighborhood_shape)
    ):
        forward_sum, reversed_sum = (
            sum((damage_counts[index] for index in crop_indices), DamageCounts())
            for damage_counts in (forward_counts, reversed_counts)
        )
        if reversed_sum.indicates_swap(forward_sum):
            swapped_areas += [
                crop_grid.areas[index]
                for index in crop_indices
                if forward_counts[index].damaged_count <= reversed_counts[index].damaged_count
            ]
    if swapped_areas:
        yield "post", OcclusionReason.SWAPPED, crop_grid.build_cell_mask(swapped_areas)


def _iter_wrong_location_regions(
    crop_grid: _CropGrid, building_mask: Mask, predict: PredictFunction, has_pre_image: bool
) -> Iterator[InvalidRegion]:
    """Yield the regions in which the post image shows a different location from the pre image or `building_mask`."""
    pre_analysis, post_analysis = crop_grid.sample
    visible_cells = crop_grid.visible_cells if has_pre_image else post_analysis.clear_cells
    building_cells = resize_mask(building_mask, visible_cells.shape).view(bool) & visible_cells
    thresholds = IMAGE_THRESHOLDS if has_pre_image else FOOTPRINT_THRESHOLDS
    if np.count_nonzero(building_cells) < thresholds.min_building_cells:
        return
    feature_maps = (
        compute_feature_map(pre_analysis.cells.green, pre_analysis.clear_cells)
        if has_pre_image
        else compute_footprint_feature_map(building_mask),
        compute_feature_map(post_analysis.cells.green, post_analysis.clear_cells),
    )
    for cell_mask in iter_unmatched_regions(feature_maps, visible_cells, building_cells, thresholds):
        if _is_wrong_location(crop_grid, cell_mask, building_cells, predict):
            yield "post", OcclusionReason.NO_MATCH, cell_mask


def _is_wrong_location(
    crop_grid: _CropGrid, region_mask: BoolMask, building_cells: BoolMask, predict: PredictFunction
) -> bool:
    """Test whether an uncorrelated region shows another location, as opposed to flood or landslide damage.

    After a flood, the remaining buildings are in the expected positions. After a landslide, the ground is bare
    and almost no building is detected.
    """
    post_analysis, areas = crop_grid.sample[1], [area for area in crop_grid.areas if region_mask[area].any()]
    crops = [post_analysis.image[to_pixel_area(area)] for area in areas]
    detected_cells = np.zeros_like(region_mask)
    for area, prediction in zip(areas, predict([(crop, crop) for crop in crops]), strict=True):
        detected_cells[area] = prediction.buildings[::CELL_PX, ::CELL_PX]
    detected_cells &= region_mask
    detected_cell_count = np.count_nonzero(detected_cells)
    if detected_cell_count >= IMAGE_THRESHOLDS.min_building_cells:
        expected_cells = dilate_mask(building_cells, 1)
        chance_fraction = expected_cells[region_mask].mean()
        if expected_cells[detected_cells].mean() > chance_fraction + MIN_BUILDING_AGREEMENT * (1 - chance_fraction):
            return False
    return bool(
        np.mean(post_analysis.cells.green[region_mask] > post_analysis.cells.red[region_mask])
        > MAX_BURIED_VEGETATION_FRACTION
        or detected_cell_count > MAX_BURIED_BUILDING_RATIO * np.count_nonzero(building_cells & region_mask)
    )
