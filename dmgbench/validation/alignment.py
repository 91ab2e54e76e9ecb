"""Estimation of the translation between two images: coarse cross-correlation on cells, then pixel refinement."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import METRES_PER_PIXEL, Image
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.identity import IdentityText, serialize_record
from dmgbench.core.morphology import resize_mask
from dmgbench.validation.cells import CELL_PX
from dmgbench.validation.occlusion import OcclusionAnalysis, PairOcclusion, analyze_pair_occlusion

SEARCH_RADIUS_FRACTION = 3 / 8  # search radius as a fraction of the image side length
LOCAL_SEARCH_RADIUS_CELLS = 8  # 16 m, which covers the offsets of real xBD pairs
# Correlation peak thresholds. Unrelated training tiles score up to 5.3 globally, and rarely 4 near zero offset.
MIN_GLOBAL_Z_SCORE, MIN_LOCAL_Z_SCORE, MIN_FAST_PATH_Z_SCORE = 6.5, 4.2, 9
MIN_SIDE_CELLS = 16
# With less visible area, most of the correlation surface is zero, so that any peak has a high z-score.
MIN_VISIBLE_CELLS, MIN_VISIBLE_FRACTION = 2048, 1 / 8  # the threshold that requires fewer cells applies
FAST_PATH_SIDE_CELLS, REFINEMENT_SIDE_PX = 128, 256
LOG_INTENSITIES = cv2.log(np.arange(256, dtype=np.float32) + 10)
MAX_OFFSET_M = 10_000
OFFSET_TOLERANCE_M = 8.0  # an offset of 8 m changes 2% of the predicted damage classes on training tiles


class PixelOffset(NamedTuple):
    """Translation of the post image relative to the pre image.

    Attributes:
        x_px: Offset to the right.
        y_px: Offset downward.
        peak_z_score: Height of the correlation peak in standard deviations; 0 if the offset was not estimated.
    """

    x_px: int
    y_px: int
    peak_z_score: float = 0

    @property
    def identity(self) -> IdentityText:
        return serialize_record("Match", {"columns": self.x_px, "rows": self.y_px, "peak": self.peak_z_score})

    @classmethod
    def from_metres(cls, east_m: float, north_m: float) -> "PixelOffset":
        """Convert a ground offset to whole pixels, because a subpixel translation would blur the post image.

        Args:
            east_m: Eastward offset.
            north_m: Northward offset.

        Returns:
            The rounded offset at the model resolution.
        """
        return cls(round(east_m / METRES_PER_PIXEL), round(-north_m / METRES_PER_PIXEL))

    @property
    def east_north_m(self) -> tuple[float, float]:
        return self.x_px * METRES_PER_PIXEL, -self.y_px * METRES_PER_PIXEL

    def compose(self, applied_offset: "PixelOffset") -> "PixelOffset":
        """Add this residual offset to one that was already corrected.

        Args:
            applied_offset: Offset that was undone before this one was estimated.

        Returns:
            The total offset, with this offset's `peak_z_score`.
        """
        return PixelOffset(applied_offset.x_px + self.x_px, applied_offset.y_px + self.y_px, self.peak_z_score)

    @property
    def distance_m(self) -> float:
        return float(np.hypot(self.x_px, self.y_px)) * METRES_PER_PIXEL


ZERO_OFFSET = PixelOffset(0, 0)


def estimate_offset(pre_analysis: OcclusionAnalysis, post_analysis: OcclusionAnalysis) -> PixelOffset | None:
    """Estimate the offset of the post image at cell resolution.

    Most pairs are already co-registered, which a center crop confirms at a quarter of the cost.

    Args:
        pre_analysis: Occlusion analysis of the pre image.
        post_analysis: Occlusion analysis of the post image.

    Returns:
        The offset, or None if too little of the images is visible or the correlation has no significant peak.
    """
    cell_grid_shape = pre_analysis.clear_cells.shape
    if min(cell_grid_shape) < MIN_SIDE_CELLS:
        return None
    if min(cell_grid_shape) >= 2 * FAST_PATH_SIDE_CELLS:
        center_offset = _estimate_cell_offset(
            pre_analysis, post_analysis, _compute_center_slices(cell_grid_shape, FAST_PATH_SIDE_CELLS)
        )
        if (
            center_offset
            and center_offset.peak_z_score >= MIN_FAST_PATH_Z_SCORE
            and center_offset.distance_m <= OFFSET_TOLERANCE_M / 2
        ):
            return center_offset
    return _estimate_cell_offset(pre_analysis, post_analysis, np.s_[:, :])


def refine_offset(
    pre_analysis: OcclusionAnalysis, post_analysis: OcclusionAnalysis, coarse_offset: PixelOffset
) -> PixelOffset:
    """Refine an offset at full resolution, within two cells.

    Args:
        pre_analysis: Occlusion analysis of the pre image.
        post_analysis: Occlusion analysis of the post image.
        coarse_offset: Result of `estimate_offset`.

    Returns:
        The offset to the nearest pixel, or `coarse_offset` if the correlation is zero everywhere.
    """
    feature_maps = []
    for analysis, region in zip(
        (pre_analysis, post_analysis), _compute_overlap_slices(pre_analysis.image.shape, coarse_offset), strict=True
    ):
        image = analysis.image[region]
        center_slices = _compute_center_slices(image.shape, REFINEMENT_SIDE_PX)
        visible_mask = (
            np.broadcast_to(np.uint8(1), image.shape[:2])
            if analysis.clear_cells.all()
            else resize_mask(analysis.clear_cells, analysis.image.shape)[region]
        )
        feature_maps.append(
            compute_feature_map(
                cv2.cvtColor(image[center_slices], cv2.COLOR_RGB2GRAY), visible_mask[center_slices].view(bool)
            )
        )
    search_radius_px = 2 * CELL_PX
    correlation_surface = compute_cross_correlation(feature_maps, (search_radius_px, search_radius_px))
    if not correlation_surface.any():
        return coarse_offset
    y_px, x_px = _find_peak(correlation_surface)
    return PixelOffset(x_px, y_px, coarse_offset.peak_z_score).compose(coarse_offset)


def parse_offset(offset: str | Sequence[float] | None) -> PixelOffset:
    """Parse the value of `--offset`.

    Args:
        offset: Meters east and north, as text such as `120,-45` or as two numbers. None means zero.

    Returns:
        The offset in whole pixels.

    Raises:
        DmgbenchError: If `offset` is not two numbers within `MAX_OFFSET_M`.
    """
    try:
        east_m, north_m = map(float, offset.replace(",", " ").split() if isinstance(offset, str) else offset or (0, 0))
        if abs(east_m) <= MAX_OFFSET_M and abs(north_m) <= MAX_OFFSET_M:
            return PixelOffset.from_metres(east_m, north_m)
    except ValueError:
        pass
    raise DmgbenchError(
        f"Cannot use --offset {offset}. Specify the offset of the post image in metres east and north, "
        f"as in 120,-45, within {MAX_OFFSET_M:,} m."
    )


def undo_offset(post_image: Image, offset: PixelOffset, fill_value: int = 0) -> Image:
    """Translate the post image onto the pre image's grid.

    Args:
        post_image: Image or mask to translate.
        offset: Its offset relative to the pre image.
        fill_value: Value of the pixels outside the overlap.

    Returns:
        The translated image, which is a view of `post_image` if `offset` is zero.
    """
    return read_translated_area(post_image, np.s_[0 : post_image.shape[0], 0 : post_image.shape[1]], offset, fill_value)


def read_translated_area(
    post_image: Image, pixel_area: tuple[slice, slice], offset: PixelOffset, fill_value: int = 0
) -> Image:
    """Return the part of the post image that corresponds to an area of the pre image.

    Args:
        post_image: Image or mask to read.
        pixel_area: Row and column ranges in the pre image.
        offset: Offset of `post_image` relative to the pre image.
        fill_value: Value of the pixels outside `post_image`.

    Returns:
        The pixels, which are a view of `post_image` if they lie inside it.
    """
    (top, bottom), (left, right) = (
        (axis_slice.start + shift_px, axis_slice.stop + shift_px)
        for axis_slice, shift_px in zip(pixel_area, (offset.y_px, offset.x_px), strict=True)
    )
    overlap_pixels = post_image[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
    output_shape = (bottom - top, right - left, *post_image.shape[2:])
    if overlap_pixels.shape == output_shape:
        return overlap_pixels
    translated_image = np.full(output_shape, fill_value, post_image.dtype)
    translated_image[max(-top, 0) :, max(-left, 0) :][: overlap_pixels.shape[0], : overlap_pixels.shape[1]] = (
        overlap_pixels
    )
    return translated_image


def crop_to_overlap(pair_analysis: PairOcclusion, offset: PixelOffset) -> PairOcclusion:
    """Crop both images to their overlap and repeat the occlusion analysis.

    Args:
        pair_analysis: Analyzed pre and post images.
        offset: Offset of the post image.

    Returns:
        The co-registered pair, or `pair_analysis` if the offset is zero or the overlap is empty.
    """
    overlap_slices = _compute_overlap_slices(pair_analysis[0].image.shape, offset)
    if not offset.distance_m or not pair_analysis[0].image[overlap_slices[0]].size:
        return pair_analysis
    return analyze_pair_occlusion(
        *(
            np.ascontiguousarray(analysis.image[region])
            for analysis, region in zip(pair_analysis, overlap_slices, strict=True)
        )
    )


def _compute_overlap_slices(
    image_shape: tuple[int, ...], offset: PixelOffset
) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Return the (row, column) slices of the overlap in the pre image and in the post image."""
    shifts_and_lengths = list(zip((offset.y_px, offset.x_px), image_shape, strict=False))
    return (
        tuple(
            slice(max(-shift_px, 0), max(length_px - max(shift_px, 0), 0)) for shift_px, length_px in shifts_and_lengths
        ),
        tuple(
            slice(max(shift_px, 0), max(length_px + min(shift_px, 0), 0)) for shift_px, length_px in shifts_and_lengths
        ),
    )


def _estimate_cell_offset(
    pre_analysis: OcclusionAnalysis, post_analysis: OcclusionAnalysis, region: tuple[slice, ...]
) -> PixelOffset | None:
    for visible_mask in (pre_analysis.clear_cells[region], post_analysis.clear_cells[region]):
        if np.count_nonzero(visible_mask) < min(MIN_VISIBLE_CELLS, MIN_VISIBLE_FRACTION * visible_mask.size):
            return None
    feature_maps = [
        compute_feature_map(analysis.cells.green[region], analysis.clear_cells[region])
        for analysis in (pre_analysis, post_analysis)
    ]
    max_shift_cells = tuple(int(length_cells * SEARCH_RADIUS_FRACTION) for length_cells in feature_maps[0].shape[:2])
    correlation_surface = enhance_peaks(compute_cross_correlation(feature_maps, max_shift_cells))
    if not (standard_deviation := float(cv2.meanStdDev(correlation_surface)[1][0, 0])):
        return None
    local_surface = correlation_surface[
        _compute_center_slices(correlation_surface.shape, 2 * LOCAL_SEARCH_RADIUS_CELLS + 1)
    ]
    for search_surface, min_z_score in ((correlation_surface, MIN_GLOBAL_Z_SCORE), (local_surface, MIN_LOCAL_Z_SCORE)):
        if (z_score := float(search_surface.max()) / standard_deviation) >= min_z_score:
            row_shift, column_shift = _find_peak(search_surface)
            return PixelOffset(column_shift * CELL_PX, row_shift * CELL_PX, z_score)
    return None


def compute_feature_map(grayscale_image: NDArray, visible_mask: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Compute normalized gradient and local contrast channels, which are robust to season, lighting and sensor.

    Args:
        grayscale_image: One band of an image.
        visible_mask: The pixels to use. Others become 0, because a nodata boundary would be the strongest edge.

    Returns:
        An array of shape (height, width, 2).
    """
    log_intensity = cv2.LUT(grayscale_image, LOG_INTENSITIES)
    edge_strength = cv2.sqrt(
        cv2.magnitude(cv2.Sobel(log_intensity, cv2.CV_32F, 1, 0), cv2.Sobel(log_intensity, cv2.CV_32F, 0, 1))
    )
    local_contrast = log_intensity - cv2.blur(log_intensity, (5, 5))
    np.divide(local_contrast, cv2.blur(np.abs(local_contrast), (9, 9)) + 0.02, out=local_contrast)
    opencv_mask = None if visible_mask.all() else visible_mask.view(np.uint8)
    for channel in (edge_strength, local_contrast):
        mean, standard_deviation = (statistic.item() for statistic in cv2.meanStdDev(channel, mask=opencv_mask))
        channel -= mean
        channel *= 1 / max(standard_deviation, 1e-3)
    features = cv2.merge([edge_strength, local_contrast])
    return np.asarray(features if opencv_mask is None else cv2.copyTo(features, opencv_mask), np.float32)


def compute_cross_correlation(feature_maps: Sequence[NDArray[np.float32]], max_shift: tuple[int, ...]) -> NDArray:
    """Compute the FFT cross-correlation of two feature maps.

    Args:
        feature_maps: The pre and post features. The two channels of each are its real and imaginary parts.
        max_shift: The largest shift in rows and in columns.

    Returns:
        The correlation for each shift, with zero shift at the center.
    """
    height, width = (cv2.getOptimalDFTSize(length) for length in feature_maps[0].shape[:2])
    pre_spectrum, post_spectrum = (
        cv2.dft(
            cv2.copyMakeBorder(
                feature_map, 0, height - len(feature_map), 0, width - feature_map.shape[1], cv2.BORDER_CONSTANT
            )
        )
        for feature_map in feature_maps
    )
    correlation_surface = cv2.idft(cv2.mulSpectrums(post_spectrum, pre_spectrum, 0, conjB=True))[..., 0]
    row_shifts, column_shifts = (np.arange(-radius, radius + 1) for radius in max_shift)
    return correlation_surface.take(row_shifts, 0, mode="wrap").take(column_shifts, 1, mode="wrap")


def enhance_peaks(correlation_surface: NDArray) -> NDArray:
    """Apply a band-pass filter that keeps the narrow peak of a true match.

    Args:
        correlation_surface: A cross-correlation at cell resolution.

    Returns:
        The filtered surface.
    """
    return cv2.GaussianBlur(correlation_surface, (3, 3), 0.6) - cv2.blur(correlation_surface, (13, 13))


def _find_peak(correlation_surface: NDArray) -> tuple[int, int]:
    row, column = np.unravel_index(correlation_surface.argmax(), correlation_surface.shape)
    return int(row) - len(correlation_surface) // 2, int(column) - correlation_surface.shape[1] // 2


def _compute_center_slices(array_shape: tuple[int, ...], crop_length: int) -> tuple[slice, ...]:
    return tuple(slice(max(length - crop_length, 0) // 2, (length + crop_length) // 2) for length in array_shape[:2])
