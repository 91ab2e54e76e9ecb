"""Co-registration of pairs and scenes, with a single translation on which the sampled patches agree."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from dmgbench.core.damage_classes import METRES_PER_PIXEL, Image
from dmgbench.validation.alignment import (
    MIN_FAST_PATH_Z_SCORE,
    MIN_GLOBAL_Z_SCORE,
    OFFSET_TOLERANCE_M,
    ZERO_OFFSET,
    PixelOffset,
    estimate_offset,
    read_translated_area,
    refine_offset,
)
from dmgbench.validation.occlusion import PairOcclusion, analyze_pair_occlusion

PATCH_PX, PATCH_COUNT = 512, 24
MAX_PATCHES_PER_SIDE = 100
MAX_SPREAD_M, CLUSTER_RADIUS_M = 4.0, 16.0  # offsets more than `CLUSTER_RADIUS_M` apart are distinct translations
NOISE_PEAK_Z_SCORE = 4
WIDE_PATCH_PX, MAX_WIDE_SEARCHES = 2048, 2

type Area = tuple[slice, slice]
type SampleReader = Callable[[Area, PixelOffset], PairOcclusion]  # undoes the offset of the post image, then crops


@dataclass(frozen=True)
class OffsetConsensus:
    """The offset on which the patches of a pair agree.

    Attributes:
        samples: The patches, in which the post image still has the offset `residual`.
        offset: The offset of the post image, or the initial estimate if the patches do not agree.
        residual: The part of `offset` that is not corrected in `samples`.
        spread_m: The median distance of the agreeing patches' offsets from `offset`.
        patch_count: The number of patches that agree, or 0 if there is no consensus.
    """

    samples: list[PairOcclusion]
    offset: PixelOffset
    residual: PixelOffset = ZERO_OFFSET
    spread_m: float = 0
    patch_count: int = 0

    @property
    def correction(self) -> PixelOffset:
        """The offset to undo, or zero if `spread_m` exceeds both `MAX_SPREAD_M` and half of the offset distance."""
        return self.offset if self.spread_m <= max(MAX_SPREAD_M, self.offset.distance_m / 2) else ZERO_OFFSET


@dataclass(frozen=True)
class _OffsetTrial:
    """The patches with the post scene translated by `initial_offset`, and the residual offsets of those that match."""

    initial_offset: PixelOffset
    samples: list[PairOcclusion]
    residuals: list[PixelOffset]

    @property
    def inliers(self) -> list[PixelOffset]:
        clusters = (
            [neighbor for neighbor in self.residuals if _compute_distance_m(residual, neighbor) <= CLUSTER_RADIUS_M]
            for residual in self.residuals
        )
        return max(clusters, key=_compute_consensus_score, default=[])

    @property
    def has_consensus(self) -> bool:
        """Whether the inliers score above chance for this patch count, and at most 25% of strong peaks are outliers."""
        inliers = self.inliers
        inlier_flags = [
            residual in inliers for residual in self.residuals if residual.peak_z_score >= MIN_FAST_PATH_Z_SCORE
        ]
        return _compute_consensus_score(inliers) > max(len(self.samples) - 1, 0) / 4 and 4 * inlier_flags.count(
            False
        ) <= len(inlier_flags)

    @property
    def is_confident(self) -> bool:
        return 3 * sum(inlier.peak_z_score >= MIN_FAST_PATH_Z_SCORE for inlier in self.inliers) >= len(self.samples)


def plan_patches(height_px: int, width_px: int) -> list[Area]:
    """Cover an image with square patches.

    Args:
        height_px: The image height, in pixels.
        width_px: The image width, in pixels.

    Returns:
        The patches, shuffled with a fixed seed. Those of a very large image have gaps between them.
    """
    row_spans, column_spans = (
        [
            slice(start_px, min(start_px + PATCH_PX, length_px))
            for start_px in np.linspace(
                0, max(length_px - PATCH_PX, 0), min(-(-length_px // PATCH_PX), MAX_PATCHES_PER_SIDE)
            )
            .astype(int)
            .tolist()
        ]
        for length_px in (height_px, width_px)
    )
    areas = [(row_span, column_span) for row_span in row_spans for column_span in column_spans]
    return [areas[index] for index in np.random.default_rng(0).permutation(len(areas))]


def find_offset_consensus(
    read_sample: SampleReader,
    patches: Sequence[Area],
    image_shape: tuple[int, ...],
    initial_offset: PixelOffset,
    map_function: Callable[..., Iterable] = map,
) -> OffsetConsensus:
    """Estimate the offset of the post image from patches.

    The search radius is 96 m around `initial_offset`. If the result is not confident, wider patches search 384 m, and
    the estimate is repeated around their offset.

    Args:
        read_sample: Reads and analyzes one area of both images.
        patches: The areas to correlate.
        image_shape: The height and width of the pre image.
        initial_offset: Offset around which the search is centered.
        map_function: Applies a function to each patch, possibly in parallel.

    Returns:
        The consensus of the patches.
    """

    def run_trial(translation: PixelOffset) -> _OffsetTrial:
        samples = list(map_function(lambda patch: read_sample(patch, translation), patches))
        return _OffsetTrial(translation, samples, list(filter(None, map_function(_estimate_refined_offset, samples))))

    best_trial = run_trial(initial_offset)
    wide_patch = None
    for patch in patches[:MAX_WIDE_SEARCHES]:
        previous_wide_patch, wide_patch = wide_patch, _widen_patch(patch, image_shape)
        if best_trial.is_confident or wide_patch in (patch, previous_wide_patch):
            break
        wide_offset = estimate_offset(*read_sample(wide_patch, initial_offset))
        if wide_offset and wide_offset.peak_z_score >= MIN_GLOBAL_Z_SCORE and wide_offset.distance_m > CLUSTER_RADIUS_M:
            best_trial = max(
                best_trial,
                run_trial(wide_offset.compose(initial_offset)),
                key=lambda trial: _compute_consensus_score(trial.inliers),
            )
    if not best_trial.has_consensus:
        return OffsetConsensus(best_trial.samples, initial_offset)
    inliers = best_trial.inliers
    residual_offset = PixelOffset(
        *np.floor(np.median([inlier[:2] for inlier in inliers], 0) + 0.5).astype(int).tolist()
    )
    spread_m = float(np.median([_compute_distance_m(inlier, residual_offset) for inlier in inliers]))
    return OffsetConsensus(
        best_trial.samples, residual_offset.compose(best_trial.initial_offset), residual_offset, spread_m, len(inliers)
    )


def coregister_images(pre_image: Image, post_image: Image, initial_offset: PixelOffset) -> tuple[PixelOffset, bool]:
    """Estimate the offset between two images in memory, with the same result as for a scene of the same pixels.

    Args:
        pre_image: Reference image, RGB uint8 of shape (height, width, 3).
        post_image: The post image, of the same shape.
        initial_offset: Offset around which the search is centered.

    Returns:
        The offset to undo, and whether the images show the same location.
    """

    def read_sample(area: Area, offset: PixelOffset) -> PairOcclusion:
        return analyze_pair_occlusion(pre_image[area], read_translated_area(post_image, area, offset))

    def find_consensus(offset: PixelOffset) -> OffsetConsensus:
        patches = filter(partial(_has_imagery, pre_image, post_image, offset), plan_patches(*pre_image.shape[:2]))
        return find_offset_consensus(read_sample, list(islice(patches, PATCH_COUNT)), pre_image.shape, offset)

    consensus = find_consensus(initial_offset)
    if _compute_distance_m(consensus.correction, initial_offset) > OFFSET_TOLERANCE_M:
        consensus = find_consensus(consensus.correction)  # the first estimate used only part of each patch
    if consensus.patch_count or max(pre_image.shape[:2]) <= PATCH_PX:
        return consensus.correction, bool(consensus.patch_count)
    # If most of the area has changed, only a larger patch has a significant correlation peak.
    residual_offset = estimate_offset(
        *read_sample(_widen_patch(plan_patches(*pre_image.shape[:2])[0], pre_image.shape), consensus.offset)
    )
    return consensus.correction, residual_offset is not None and residual_offset.distance_m <= CLUSTER_RADIUS_M


def _has_imagery(pre_image: Image, post_image: Image, offset: PixelOffset, area: Area) -> bool:
    """Test whether both images have nonzero pixels in `area`. Its center row is tested first, for speed."""
    center_row = (area[0].start + area[0].stop) // 2
    return any(
        pre_image[probe_area].any() and read_translated_area(post_image, probe_area, offset).any()
        for probe_area in ((slice(center_row, center_row + 1), area[1]), area)
    )


def _estimate_refined_offset(pair_analysis: PairOcclusion) -> PixelOffset | None:
    return (coarse_offset := estimate_offset(*pair_analysis)) and refine_offset(*pair_analysis, coarse_offset)


def _widen_patch(patch: Area, image_shape: tuple[int, ...]) -> Area:
    def widen_span(axis_slice: slice, length_px: int) -> slice:
        start_px = max(min(axis_slice.start - WIDE_PATCH_PX // 2, length_px - WIDE_PATCH_PX), 0)
        return slice(start_px, min(start_px + WIDE_PATCH_PX, length_px))

    return widen_span(patch[0], image_shape[0]), widen_span(patch[1], image_shape[1])


def _compute_consensus_score(offsets: Sequence[PixelOffset]) -> float:
    return sum(offset.peak_z_score - NOISE_PEAK_Z_SCORE for offset in offsets)


def _compute_distance_m(first_offset: PixelOffset, second_offset: PixelOffset) -> float:
    return (
        float(np.hypot(first_offset.x_px - second_offset.x_px, first_offset.y_px - second_offset.y_px))
        * METRES_PER_PIXEL
    )
