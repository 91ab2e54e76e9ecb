"""Validation of sampled image pairs: the conditions under which a damage map would be incorrect."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from dmgbench.core.damage_classes import METRES_PER_PIXEL
from dmgbench.core.morphology import create_square_kernel, dilate_mask, resize_mask
from dmgbench.results.validation_findings import Side, ValidationFinding
from dmgbench.validation.cells import CELLS_PER_HECTARE, compute_block_means, compute_correlation
from dmgbench.validation.cloud import MAX_SMOOTH_GRADIENT
from dmgbench.validation.image_quality import estimate_pixel_size_m, is_false_color, is_grayscale, sample_cell_colors
from dmgbench.validation.occlusion import OcclusionAnalysis, PairOcclusion
from dmgbench.validation.swap_detection import (
    PredictFunction,
    count_damage,
    count_reversed_damage,
    detect_swap,
    select_textured_crops,
)

MAX_PIXEL_SIZE_M = 2.0  # a house is five pixels wide at this size
UPSAMPLING_THRESHOLD_M = 1.3  # the effective pixel size of every training image is below 1 m
DUPLICATE_TOLERANCE = 8  # maximum intensity difference in any block
MIN_REGISTRATION_CELLS, MAX_BURIED_CELLS = 3 * CELLS_PER_HECTARE, 50 * CELLS_PER_HECTARE
MIN_BUILDING_COUNT = 3
SIDES: tuple[Side, Side] = ("pre", "post")


@dataclass(frozen=True)
class ValidationInput:
    """Samples and metadata of one image pair.

    Attributes:
        names: Names of the pre and post images, for messages.
        samples: Analyzed samples, co-registered if `is_registered`.
        is_registered: Whether an offset between the images was found.
        metres_per_pixel: Pre and post pixel sizes, as declared by the files or the user.
    """

    names: tuple[str, str]
    samples: Sequence[PairOcclusion]
    is_registered: bool
    metres_per_pixel: tuple[float, float] | None = None


def validate_samples(
    validation_input: ValidationInput, predict: PredictFunction, probe_count: int
) -> list[ValidationFinding]:
    """Run the validation stages in order, and stop at the first that fails: it would invalidate the later ones.

    Args:
        validation_input: Samples and metadata of the pair.
        predict: Function that runs the reference model on crops.
        probe_count: Number of crops for the initial swap test; 0 disables swap detection.

    Returns:
        The findings of the first failing stage; empty if the pair is valid.
    """
    return validate_content(validation_input) or validate_with_reference_model(validation_input, predict, probe_count)


def validate_content(validation_input: ValidationInput) -> list[ValidationFinding]:
    """Run the validation stages that need no model: color, resolution and duplication.

    Args:
        validation_input: Samples and metadata of the pair.

    Returns:
        The findings of the first failing stage.
    """
    return validate_image_quality(validation_input) or list(_validate_distinct_images(validation_input))


def validate_with_reference_model(
    validation_input: ValidationInput, predict: PredictFunction, probe_count: int
) -> list[ValidationFinding]:
    """Validate the order of a co-registered pair, or the location of a pair that could not be co-registered.

    Args:
        validation_input: Samples and metadata of a pair that passed `validate_content`.
        predict: Function that runs the reference model on crops.
        probe_count: Number of crops for the initial swap test; 0 disables swap detection.

    Returns:
        At most one finding.
    """
    if validation_input.is_registered:
        return list(_validate_image_order(validation_input, predict, probe_count))
    return list(_validate_unregistered_pair(validation_input, predict))


def validate_image_quality(validation_input: ValidationInput) -> list[ValidationFinding]:
    """Validate the color and resolution of the images, which does not require co-registration.

    Args:
        validation_input: Samples and metadata of the pair.

    Returns:
        The findings. Each names its side, unless it applies to both images.
    """
    findings: list[ValidationFinding] = []
    resolutions_m = []
    for side_index, (side, image_name) in enumerate(zip(SIDES, validation_input.names, strict=True)):
        analyses, other_analyses = (
            [sample[image_index] for sample in validation_input.samples] for image_index in (side_index, 1 - side_index)
        )
        resolutions_m.append(estimate_pixel_size_m(analyses) or 0)
        declared_size_m = validation_input.metres_per_pixel[side_index] if validation_input.metres_per_pixel else 0
        findings += [
            *_validate_color(side, image_name, analyses, other_analyses),
            *_validate_resolution(side, image_name, resolutions_m[-1], declared_size_m),
        ]
    if (
        not findings
        and not validation_input.metres_per_pixel
        and min(resolutions_m) > 1
        and np.mean(resolutions_m) > UPSAMPLING_THRESHOLD_M
    ):
        pre_name, post_name = validation_input.names
        resolution_px = np.mean(resolutions_m) / METRES_PER_PIXEL
        cause = f"{pre_name} and {post_name} are enlarged: their finest detail is {resolution_px:.1f} pixels across."
        return [
            ValidationFinding(
                "too-coarse", cause, "The models expect 0.5 m/px; specify the true size with --pixel-size."
            )
        ]
    return findings


def _validate_color(
    side: Side, image_name: str, analyses: Sequence[OcclusionAnalysis], other_analyses: Sequence[OcclusionAnalysis]
) -> Iterator[ValidationFinding]:
    hint = "The models need natural colour; --bands selects a scene's red, green and blue."
    if is_grayscale(analyses):
        yield ValidationFinding("grey", f"{image_name} is grey, as radar and panchromatic imagery are.", hint, side)
    elif is_false_color(analyses, other_analyses):
        yield ValidationFinding(
            "false-colour", f"{image_name} is in false colour: plants are red, as in near-infrared.", hint, side
        )


def _validate_resolution(
    side: Side, image_name: str, effective_size_m: float, declared_size_m: float
) -> Iterator[ValidationFinding]:
    """Yield a finding if `declared_size_m` or `effective_size_m` exceeds `MAX_PIXEL_SIZE_M`.

    Optical resolution is always coarser than the pixel size, so `effective_size_m` may exceed `declared_size_m` by 50%.
    """
    if round(declared_size_m, 2) > MAX_PIXEL_SIZE_M:
        cause = f"{image_name} has pixels of {declared_size_m:.1f} m, too coarse to show buildings."
    elif effective_size_m > max(MAX_PIXEL_SIZE_M, 1.5 * declared_size_m):
        cause = (
            f"{image_name} is blurred or enlarged: it shows no detail under {effective_size_m:.1f} m, "
            "too coarse for buildings."
        )
    else:
        return
    hint = f"The models were trained at 0.5 m; use imagery of {MAX_PIXEL_SIZE_M:g} m or finer"
    yield ValidationFinding(
        "too-coarse", cause, hint + ("." if declared_size_m else ", or specify its --pixel-size."), side
    )


def _validate_distinct_images(validation_input: ValidationInput) -> Iterator[ValidationFinding]:
    duplicate_flags = [
        is_duplicate(*sample)
        for sample in validation_input.samples
        if (sample[0].clear_cells & sample[1].clear_cells).any()
    ]
    if duplicate_flags and np.mean(duplicate_flags) > 0.5:
        pre_name, post_name = validation_input.names
        cause = f"{pre_name} and {post_name} contain the same image, so no change can be detected."
        yield ValidationFinding("same-pixels", cause, "Specify one pre-disaster and one post-disaster image.")


def is_duplicate(pre_analysis: OcclusionAnalysis, post_analysis: OcclusionAnalysis) -> bool:
    """Test whether two images are copies of one acquisition.

    Block mean colors are compared, because they are nearly invariant to re-encoding, resampling and brightness.

    Args:
        pre_analysis: Occlusion analysis of the pre image.
        post_analysis: Occlusion analysis of the post image.

    Returns:
        True if both the block colors and the high-frequency noise match.
    """
    if min(pre_analysis.clear_cells.shape) < 32:  # too few blocks to distinguish a duplicate from an unchanged area
        return np.array_equal(pre_analysis.image, post_analysis.image)
    unclipped_mask = np.maximum(pre_analysis.cells.max_band, post_analysis.cells.max_band) < 255
    visible_mask = ~dilate_mask(
        compute_block_means((pre_analysis.clear_cells & post_analysis.clear_cells & unclipped_mask) * np.uint8(255))
        < 255,
        1,
    )
    if np.count_nonzero(visible_mask) < 16:
        return False
    for band_name in ("green", "red", "blue"):
        pre_values, post_values = (
            cv2.blur(compute_block_means(getattr(analysis.cells, band_name)), (2, 2))[visible_mask]
            for analysis in (pre_analysis, post_analysis)
        )
        pre_values, post_values = pre_values - pre_values.mean(), post_values - post_values.mean()
        gain = np.clip(pre_values.std() / max(post_values.std(), 1e-3), 0.5, 2)
        if np.abs(pre_values - gain * post_values).max() > min(DUPLICATE_TOLERANCE, pre_values.std()):
            return False
    return _has_correlated_noise(pre_analysis, post_analysis)


def _has_correlated_noise(pre_analysis: OcclusionAnalysis, post_analysis: OcclusionAnalysis) -> bool:
    """Compare high-frequency noise in smooth regions, where it differs between acquisitions of unchanged ground."""
    gradients = cv2.dilate(pre_analysis.cells.gradient, create_square_kernel(3))
    visible_mask = pre_analysis.clear_cells & post_analysis.clear_cells
    smooth_mask = resize_mask(
        visible_mask & (gradients <= np.percentile(gradients[visible_mask], 15)), pre_analysis.image.shape
    ).view(bool)
    green_bands = (np.ascontiguousarray(analysis.image[..., 1]) for analysis in (pre_analysis, post_analysis))
    pre_noise, post_noise = (
        cv2.subtract(green_band, cv2.blur(green_band, (5, 5)), dtype=cv2.CV_32F)[smooth_mask]
        for green_band in green_bands
    )
    return compute_correlation(pre_noise, post_noise) > 0.3


def _validate_unregistered_pair(
    validation_input: ValidationInput, predict: PredictFunction
) -> Iterator[ValidationFinding]:
    """Report a registration failure, except for areas without buildings (forest, water) and mud-covered sites."""
    if (
        sum(
            np.count_nonzero(pre_analysis.clear_cells & post_analysis.clear_cells)
            for pre_analysis, post_analysis in validation_input.samples
        )
        < MIN_REGISTRATION_CELLS
    ):
        return
    crops = select_textured_crops(validation_input.samples, image_index=0)
    building_count = count_damage(predict, crops).building_count
    if building_count < MIN_BUILDING_COUNT:
        return
    if (
        _is_buried_site(validation_input.samples)
        and count_reversed_damage(predict, crops).building_count < building_count / 5
    ):
        return
    pre_name, post_name = validation_input.names
    cause = (
        f"{pre_name} and {post_name} do not match: "
        "they show different locations, or their offset is too large to co-register."
    )
    yield ValidationFinding(
        "no-match", cause, "Check the files. If you know the offset of the post image, specify --offset."
    )


def _is_buried_site(samples: Sequence[PairOcclusion]) -> bool:
    """Return whether the post samples cover a small area that shows only smooth soil or muddy water."""
    analyses = [post_analysis for _, post_analysis in samples]
    cell_colors = sample_cell_colors(analyses)
    gradients = np.concatenate([analysis.cells.gradient[analysis.clear_cells] for analysis in analyses])
    if cell_colors is None or len(gradients) > MAX_BURIED_CELLS:
        return False
    return bool(np.mean(cell_colors[1] > cell_colors[0]) < 0.15 and np.median(gradients) < MAX_SMOOTH_GRADIENT)


def _validate_image_order(
    validation_input: ValidationInput, predict: PredictFunction, probe_count: int
) -> Iterator[ValidationFinding]:
    if probe_count and (swap_counts := detect_swap(predict, validation_input.samples, probe_count)):
        forward_counts, reversed_counts = swap_counts
        cause = (
            f"{' and '.join(validation_input.names)} seem to be swapped: in a sample, "
            f"{forward_counts.damaged_count} of {forward_counts.building_count} buildings are damaged in this order, "
            f"and {reversed_counts.damaged_count} of {reversed_counts.building_count} in reversed order."
        )
        yield ValidationFinding("swapped", cause, "Specify the pre-disaster image first.")
