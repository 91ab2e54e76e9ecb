"""Validation of the pixel size of plain images, which have no header that states it.

A model finds only a few large buildings in coarse imagery, but many after it is upsampled. Upsampling
imagery of the correct scale has the opposite effect.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.buildings import find_buildings
from dmgbench.core.damage_classes import METRES_PER_PIXEL, Image
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.prediction import Prediction
from dmgbench.results.validation_findings import ValidationFinding
from dmgbench.validation.cells import CELL_PX
from dmgbench.validation.findings import MAX_PIXEL_SIZE_M, ValidationInput, validate_image_quality
from dmgbench.validation.occlusion import OcclusionAnalysis, analyze_pair_occlusion

PIXEL_SIZE_RANGE_M = (0.01, 100)
CROP_PX, MIN_CROP_PX = 128, 64
PROBE_FACTOR, CONFIRMATION_FACTOR = 2, 6  # upsampling factors; a factor of 6 converts 3 m imagery to 0.5 m per pixel
# The remaining thresholds were chosen on training tiles, at their own scale and downsampled to 2 m and 3 m.
MIN_PROBE_GAIN, MIN_PROBE_AREA_PX = 6, 60  # additional buildings at `PROBE_FACTOR`
MIN_CONFIRMED_COUNT, MIN_CONFIRMED_AREA_PX = 15, 400  # buildings at `CONFIRMATION_FACTOR`
MIN_COVERAGE_RATIO = 0.45  # building fraction at `CONFIRMATION_FACTOR`, relative to that at `PROBE_FACTOR`
TYPICAL_BUILDING_AREA_M2 = 220

type LocalizeFunction = Callable[[Image], Prediction]


def validate_pixel_size(pixel_size_m: float | None) -> None:
    """Validate the value of `--pixel-size`.

    Args:
        pixel_size_m: Meters per pixel, or None if not specified.

    Raises:
        DmgbenchError: If `pixel_size_m` is outside `PIXEL_SIZE_RANGE_M`.
    """
    if pixel_size_m is not None and not PIXEL_SIZE_RANGE_M[0] <= pixel_size_m <= PIXEL_SIZE_RANGE_M[1]:
        raise DmgbenchError(
            f"Cannot use --pixel-size {pixel_size_m}. "
            f"Specify meters per pixel, from {PIXEL_SIZE_RANGE_M[0]} to {PIXEL_SIZE_RANGE_M[1]}, such as 0.3."
        )


def format_pixel_size_note(pixel_size_m: float | None) -> str:
    """Describe the scale at which plain images were processed.

    Args:
        pixel_size_m: The value of `--pixel-size`, or None.

    Returns:
        One sentence.
    """
    if pixel_size_m is None:
        return f"Assumed {METRES_PER_PIXEL:g} m per pixel; if that is wrong, specify --pixel-size."
    return f"Used a pixel size of {pixel_size_m:g} m."


def estimate_coarse_pixel_size(pre_image: Image, predict_buildings: LocalizeFunction) -> float | None:
    """Test whether an image is much coarser than 0.5 m per pixel, from the buildings in its most textured crop.

    Args:
        pre_image: Pre-disaster RGB uint8 array of shape (height, width, 3).
        predict_buildings: Function that predicts the building mask of an image.

    Returns:
        The estimated pixel size in meters, or None if there is no evidence that the image is coarse.
    """
    if min(pre_image.shape[:2]) < MIN_CROP_PX:
        return None
    analyses = analyze_pair_occlusion(pre_image, pre_image)
    if validate_image_quality(ValidationInput(("", ""), [analyses], is_registered=True)):
        return None  # the prediction is invalid, and pair validation reports the cause
    crop = _select_textured_crop(analyses[0])
    original_areas_px, probe_areas_px = (
        _compute_building_areas(crop, upsampling_factor, predict_buildings) for upsampling_factor in (1, PROBE_FACTOR)
    )
    if np.count_nonzero(probe_areas_px >= MIN_PROBE_AREA_PX) < len(original_areas_px) + MIN_PROBE_GAIN:
        return None
    upsampled_areas_px = _compute_building_areas(crop, CONFIRMATION_FACTOR, predict_buildings)
    building_areas_px = upsampled_areas_px[upsampled_areas_px >= MIN_CONFIRMED_AREA_PX]
    coverage_ratio = upsampled_areas_px.sum() / probe_areas_px.sum() * (PROBE_FACTOR / CONFIRMATION_FACTOR) ** 2
    if len(building_areas_px) < MIN_CONFIRMED_COUNT or coverage_ratio < MIN_COVERAGE_RATIO:
        return None
    return float(CONFIRMATION_FACTOR * np.sqrt(TYPICAL_BUILDING_AREA_M2 / np.median(building_areas_px)))


def build_scale_finding(imagery_name: str, pixel_size_m: float) -> ValidationFinding:
    """Describe imagery that is coarser than the assumed pixel size.

    Args:
        imagery_name: The name of the imagery, for the message.
        pixel_size_m: The result of `estimate_coarse_pixel_size`.

    Returns:
        The finding, with the estimate rounded to 0.5 m.
    """
    rounded_size_m = max(round(2 * pixel_size_m) / 2, 1)
    return ValidationFinding(
        "too-coarse",
        f"The buildings in {imagery_name} indicate about {rounded_size_m:g} m per pixel, "
        f"not the assumed {METRES_PER_PIXEL:g} m.",
        f"Specify the true size with --pixel-size; the models need {MAX_PIXEL_SIZE_M:g} m or finer.",
    )


def _select_textured_crop(analysis: OcclusionAnalysis) -> Image:
    image = analysis.image
    side_px = min(CROP_PX, *image.shape[:2])
    side_cells = side_px // CELL_PX
    gradients = analysis.cells.gradient * analysis.clear_cells
    texture_scores = cv2.boxFilter(gradients, cv2.CV_32F, (side_cells, side_cells), anchor=(0, 0))
    row_count, column_count = ((length_px - side_px) // CELL_PX + 1 for length_px in image.shape[:2])
    row, column = divmod(int(texture_scores[:row_count, :column_count].argmax()), column_count)
    return image[row * CELL_PX :, column * CELL_PX :][:side_px, :side_px]


def _compute_building_areas(
    crop: Image, upsampling_factor: int, predict_buildings: LocalizeFunction
) -> NDArray[np.intp]:
    """Return the pixel area of each building in `crop` after upsampling it by `upsampling_factor`."""
    upsampled_crop = np.asarray(
        cv2.resize(crop, None, fx=upsampling_factor, fy=upsampling_factor, interpolation=cv2.INTER_CUBIC), np.uint8
    )
    return find_buildings(predict_buildings(upsampled_crop)).area_px
