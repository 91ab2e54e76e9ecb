"""Image quality tests for one acquisition: natural color and effective resolution."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import METRES_PER_PIXEL
from dmgbench.validation.cells import CELL_PX, CellImage, compute_block_means, compute_correlation
from dmgbench.validation.occlusion import OcclusionAnalysis

MIN_CELL_COUNT = 256  # minimum count after subsampling one cell in sixteen
# A cell is colored if the range of its bands exceeds `GRAYSCALE_TOLERANCE`.
GRAYSCALE_TOLERANCE, MIN_COLORED_FRACTION = 3, 0.01
MIN_MAGENTA_INDEX, MIN_RED_FRACTION, MIN_CRIMSON_FRACTION = 0.15, 0.05, 0.3  # training tiles are at most 2% red
MIN_RUBBLE_GRADIENT, MIN_RUBBLE_FRACTION = 50, 0.55

CROP_PX, CROP_COUNT = 128, 2
PERIODS_PX = np.array([64, 32, 16, 11, 8, 6.5, 5, 4, 3])  # edges of the frequency bands
# Log of power times squared frequency in each band, relative to the second band. This is the median of the training
# tiles, none of which is 0.75 or more below it in any band.
REFERENCE_LOG_POWER = np.array([0.1, 0, -0.17, -0.32, -0.4, -0.49, -0.6, -0.78])
PIXELS_PER_PERIOD = 0.6  # source pixel size as a fraction of the period at which power is 10% of the reference

type CellColors = NDArray[np.float32]  # RGB values of shape (3, cell_count)


def sample_cell_colors(
    analyses: Sequence[OcclusionAnalysis],
    other_analyses: Sequence[OcclusionAnalysis] = (),
    min_cell_count: int = MIN_CELL_COUNT,
) -> CellColors | None:
    """Sample the colors of visible cells.

    Args:
        analyses: Analyzed samples of one acquisition.
        other_analyses: Corresponding samples in which the cells must also be visible.
        min_cell_count: Minimum number of sampled cells.

    Returns:
        A (3, cell_count) RGB array, or None if there are fewer than `min_cell_count` cells.
    """
    subsample_slices, color_samples = np.s_[::4, ::4], [np.zeros((3, 0), np.float32)]
    for analysis, other_analysis in zip(analyses, other_analyses or analyses, strict=True):
        visible_mask = analysis.clear_cells[subsample_slices] & other_analysis.clear_cells[subsample_slices]
        color_samples.append(
            np.stack(
                [
                    band[subsample_slices][visible_mask]
                    for band in (analysis.cells.red, analysis.cells.green, analysis.cells.blue)
                ]
            )
        )
    cell_colors = np.hstack(color_samples)
    return cell_colors if cell_colors.shape[1] >= min_cell_count else None


def is_grayscale(analyses: Sequence[OcclusionAnalysis]) -> bool:
    """Test whether an acquisition is grayscale.

    Args:
        analyses: Analyzed samples of the acquisition.

    Returns:
        True if almost all visible cells have equal bands; False if they are uniform or too few.
    """
    cell_colors = sample_cell_colors(analyses, min_cell_count=MIN_CELL_COUNT // 4)
    if cell_colors is None or cell_colors.std() < 1:  # a uniform image has no content to test
        return False
    return bool(np.mean(np.ptp(cell_colors, axis=0) > GRAYSCALE_TOLERANCE) < MIN_COLORED_FRACTION)


def is_false_color(analyses: Sequence[OcclusionAnalysis], other_analyses: Sequence[OcclusionAnalysis]) -> bool:
    """Test for a near-infrared composite, in which vegetation is crimson.

    A small red fraction may be roofs, so it counts only where the other acquisition is green.

    Args:
        analyses: Analyzed samples of the acquisition to test.
        other_analyses: Corresponding samples of the other acquisition.

    Returns:
        True if `analyses` are in false color.
    """
    if (cell_colors := sample_cell_colors(analyses)) is None:
        return False
    red, green, blue = cell_colors
    red_mask = (_compute_magenta_index(cell_colors) > MIN_MAGENTA_INDEX) & (red > 1.2 * green) & (red > blue)
    if np.mean(red_mask & (blue > 0.9 * green)) >= MIN_CRIMSON_FRACTION:  # clay roofs and laterite are more orange
        return True
    if np.mean(red_mask) < MIN_RED_FRACTION:
        return False
    visible_colors, other_colors = (
        sample_cell_colors(analyses, other_analyses),
        sample_cell_colors(other_analyses, analyses),
    )
    return (
        visible_colors is not None
        and other_colors is not None
        and compute_correlation(_compute_magenta_index(visible_colors), _compute_magenta_index(other_colors)) < -0.1
    )


def _compute_magenta_index(cell_colors: CellColors) -> NDArray[np.floating]:
    """Return a normalized index that is positive for magenta and negative for green."""
    red, green, blue = cell_colors
    return ((red + blue) / 2 - green) / (cell_colors.mean(0) + 10)


def has_rubble_texture(cells: CellImage) -> bool:
    """Test for rubble-like texture, which one in nine training tiles without buildings also has.

    Args:
        cells: The downsampled image.

    Returns:
        True if some 64 m window consists mostly of high-gradient cells without vegetation.
    """
    rubble_mask = (cells.gradient > MIN_RUBBLE_GRADIENT) & (cells.green.astype(np.int16) - cells.red <= 3)
    return bool(cv2.blur(compute_block_means(rubble_mask * np.uint8(255)), (8, 8)).max() > MIN_RUBBLE_FRACTION * 255)


def estimate_pixel_size_m(analyses: Sequence[OcclusionAnalysis]) -> float | None:
    """Estimate the effective pixel size from the most textured crops.

    Args:
        analyses: Analyzed samples of one acquisition.

    Returns:
        The median pixel size before upsampling, in meters, or None if no crop has enough texture.
    """
    upsampling_factors = [
        _estimate_upsampling_factor(crops) for analysis in analyses if len(crops := _select_textured_crops(analysis))
    ]
    return float(np.median(upsampling_factors)) * METRES_PER_PIXEL if upsampling_factors else None


def _select_textured_crops(analysis: OcclusionAnalysis) -> NDArray[np.float32]:
    side_cells = CROP_PX // CELL_PX
    row_count, column_count = (length_px // CROP_PX for length_px in analysis.image.shape[:2])
    if not row_count * column_count:
        return np.zeros(0, np.float32)
    crops = []
    gradients = (analysis.cells.gradient * analysis.clear_cells)[: row_count * side_cells, : column_count * side_cells]
    texture_scores = cv2.resize(gradients, (column_count, row_count), interpolation=cv2.INTER_AREA)
    for crop_index in np.argsort(texture_scores, axis=None)[::-1][: 4 * CROP_COUNT]:
        row, column = divmod(int(crop_index), column_count)
        is_unoccluded = analysis.cloud_free_cells[
            row * side_cells : (row + 1) * side_cells, column * side_cells : (column + 1) * side_cells
        ].all()
        if is_unoccluded and texture_scores[row, column] >= 3:  # water and fields lack texture at any resolution
            crops.append(analysis.image[row * CROP_PX :, column * CROP_PX :, 1][:CROP_PX, :CROP_PX])
    return np.array(crops[:CROP_COUNT], np.float32)


def _estimate_upsampling_factor(crops: NDArray[np.float32]) -> float:
    return max(1, _estimate_interpolation_factor(crops), _estimate_replication_factor(crops))


def _estimate_interpolation_factor(crops: NDArray[np.float32]) -> float:
    """Estimate the upsampling factor from the loss of high-frequency power that interpolation causes."""
    hann_window, band_matrix, squared_frequencies = _build_spectrum_filters()
    spectra = [cv2.dft((crop - crop.mean()) * hann_window, flags=cv2.DFT_COMPLEX_OUTPUT) for crop in crops]
    power_spectrum = np.sum(
        [cv2.mulSpectrums(spectrum, spectrum, 0, conjB=True)[: CROP_PX // 2, :, 0] for spectrum in spectra], 0
    )
    log_power = band_matrix @ np.log10(power_spectrum.ravel() * squared_frequencies + 1e-6)
    relative_power = log_power - REFERENCE_LOG_POWER
    # The lowest-frequency band varies too much to be the reference, unless the other bands have no power.
    power_deficit = np.maximum.accumulate(max(relative_power[0] - 0.7, relative_power[1]) - relative_power)
    if power_deficit[-1] < 1:
        return 1
    return float(np.interp(1, power_deficit, np.sqrt(PERIODS_PX[1:] * PERIODS_PX[:-1]))) * PIXELS_PER_PERIOD


def _estimate_replication_factor(crops: NDArray[np.float32]) -> float:
    """Estimate the nearest-neighbor upsampling factor n, which confines differences to every nth row and column.

    The minimum over segments is used, because a street has the same effect only locally.
    """
    squared_differences = np.stack([np.square(np.diff(crops, axis=axis)).mean(3 - axis) for axis in (1, 2)])
    segments = squared_differences[..., :120].reshape(-1, 24) + 1e-3
    return float(((segments**2).mean(1) / segments.mean(1) ** 2).min())


@cache
def _build_spectrum_filters() -> tuple[NDArray, NDArray[np.float32], NDArray[np.float32]]:
    """Return the Hann window, the averaging matrix with one row per band, and each term's squared frequency."""
    axis_frequencies = np.fft.fftfreq(CROP_PX)
    radial_frequencies = np.hypot(axis_frequencies[: CROP_PX // 2, None], axis_frequencies).ravel()
    band_masks = np.digitize(radial_frequencies, 1 / PERIODS_PX) == np.arange(1, len(PERIODS_PX))[:, None]
    hann_window = cv2.createHanningWindow((CROP_PX, CROP_PX), cv2.CV_32F)
    return (
        hann_window,
        (band_masks / band_masks.sum(1, keepdims=True)).astype(np.float32),
        (radial_frequencies**2).astype(np.float32),
    )
