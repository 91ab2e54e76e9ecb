"""The steps before the network: resampling, co-registration, occlusion detection and validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from dmgbench.core.damage_classes import METRES_PER_PIXEL, Image, Mask
from dmgbench.core.morphology import resample_mask
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.inference.policy import ValidationPolicy
from dmgbench.results.validation_findings import ValidationFinding
from dmgbench.validation.alignment import ZERO_OFFSET, PixelOffset, undo_offset
from dmgbench.validation.coregistration import coregister_images
from dmgbench.validation.findings import ValidationInput, validate_content
from dmgbench.validation.mosaics import mask_unusable_regions
from dmgbench.validation.occlusion import PairOcclusion, analyze_pair_occlusion, merge_occlusion_masks


@dataclass(frozen=True)
class PairMetadata:
    """The properties of an image pair that are known without its pixels.

    Attributes:
        names: Names of the pre and post images, for messages.
        pixel_size_m: Pixel size of both images. None means 0.5 m, which needs no resampling.
        offset: Offset of the post image. If the policy co-registers, it is the initial estimate. Otherwise the caller
            has already corrected it.
        has_distinct_acquisitions: Whether the images are separate acquisitions. None determines it from the pixels.
        findings: Validation findings from other evidence, such as the file names.
    """

    names: tuple[str, str] = ("the pre image", "the post image")
    pixel_size_m: float | None = None
    offset: PixelOffset = ZERO_OFFSET
    has_distinct_acquisitions: bool | None = None
    findings: Sequence[ValidationFinding] = ()


@dataclass(frozen=True)
class PreprocessedPair:
    """A co-registered image pair at 0.5 m per pixel.

    Attributes:
        analyses: The occlusion analyses of the pre and post images.
        pre_mask: The `OcclusionReason` of each pixel of the pre image, or 0 where it is visible.
        post_mask: The occlusion mask of the post image, including unusable regions and the supplied cloud mask.
        offset: The offset of the post image that was corrected.
        validation_input: The input of the validation steps.
        findings: The validation findings that require no model, unless `predict_pair` has replaced them.
    """

    analyses: PairOcclusion
    pre_mask: Mask
    post_mask: Mask
    offset: PixelOffset
    validation_input: ValidationInput
    findings: list[ValidationFinding]

    @property
    def pre(self) -> Image:
        return self.analyses[0].image

    @property
    def post(self) -> Image:
        return self.analyses[1].image

    @cached_property
    def occlusion_mask(self) -> Mask:
        """The `OcclusionReason` of each pixel that is occluded on either date."""
        return merge_occlusion_masks(self.pre_mask, self.post_mask)


def preprocess_pair(
    pre: Image,
    post: Image,
    policy: ValidationPolicy,
    metadata: PairMetadata | None = None,
    cloud_mask: Mask | None = None,
) -> PreprocessedPair:
    """Resample, co-register and validate an image pair, and compute its occlusion masks. The inputs are not modified.

    Args:
        pre: The pre image, RGB uint8 of shape (height, width, 3).
        post: The post image, of the same shape.
        policy: The steps to apply.
        metadata: The properties of the pair. None describes a pair at 0.5 m with no known offset.
        cloud_mask: The `OcclusionReason` of each pixel of `post` according to an external source, or None.

    Returns:
        The network input, its occlusion masks, and the findings that need no model.
    """
    metadata = metadata or PairMetadata()
    pixel_size_m, offset, is_registered = metadata.pixel_size_m, metadata.offset, True
    if pixel_size_m:
        pre, post = _resample_image(pre, pixel_size_m), _resample_image(post, pixel_size_m)
    if policy.coregister:
        offset, is_registered = coregister_images(pre, post, offset)
    translation = offset if policy.coregister else ZERO_OFFSET
    analyses = _analyze_translated_pair(pre, post, translation)
    validation_input = ValidationInput(
        metadata.names, [analyses], is_registered, (pixel_size_m, pixel_size_m) if pixel_size_m else None
    )
    findings = [*(validate_content(validation_input) if policy.validate_pair else ()), *metadata.findings]
    pre_mask, post_mask = (analysis.compute_mask() for analysis in analyses)
    if policy.mask_unusable_regions and not findings:  # a forced grayscale or duplicate pair must not be masked
        post_mask = mask_unusable_regions(post_mask, pre, analyses[1].image, metadata.has_distinct_acquisitions, offset)
    if cloud_mask is not None:
        cloud_mask = undo_offset(resample_mask(cloud_mask, post_mask.shape), translation)
        np.copyto(post_mask, cloud_mask, where=(cloud_mask > 0) & (post_mask != OcclusionReason.NO_DATA))
    return PreprocessedPair(analyses, pre_mask, post_mask, offset, validation_input, findings)


def compute_resampled_size(image_shape: Sequence[int], pixel_size_m: float) -> tuple[int, int]:
    """Compute the size of an image at the model resolution.

    Args:
        image_shape: The height and width of the image. Further entries are ignored.
        pixel_size_m: The pixel size of the image, in meters.

    Returns:
        The height and width at 0.5 m per pixel.
    """
    height, width = (max(1, round(length_px * pixel_size_m / METRES_PER_PIXEL)) for length_px in image_shape[:2])
    return height, width


def _resample_image(image: Image, pixel_size_m: float) -> Image:
    height, width = compute_resampled_size(image.shape, pixel_size_m)
    interpolation = cv2.INTER_AREA if pixel_size_m < METRES_PER_PIXEL else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(image, (width, height), interpolation=interpolation), np.uint8)


def _analyze_translated_pair(pre_image: Image, post_image: Image, offset: PixelOffset) -> PairOcclusion:
    """Undo `offset`, and mark the vacated border as nodata: it may be too narrow to be detected as black fill."""
    if not offset.distance_m:
        return analyze_pair_occlusion(pre_image, post_image)
    pre_analysis, post_analysis = analyze_pair_occlusion(pre_image, undo_offset(post_image, offset))
    return pre_analysis, post_analysis.add_nodata(
        undo_offset(np.zeros(post_image.shape[:2], np.uint8), offset, fill_value=1)
    )
