"""Validation of external model outputs and their conversion to a `Prediction`."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import DAMAGE_CLASSES, Damage, Mask
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.prediction import Prediction
from dmgbench.core.windows import GRID_PX
from dmgbench.models.external.description import Description

type ScoreMaps = NDArray[np.float32]  # (channels, height, width)
type Shape = tuple[int, ...]
PROBABILITY_TOLERANCE = 0.02  # rounding error that 16-bit arithmetic can add to a probability


def build_prediction_from_masks(
    building_mask: Any, damage_mask: Any, expected_shape: Shape, model_name: str
) -> Prediction:
    """Validate class masks and build a prediction from them.

    Args:
        building_mask: Building mask, or None to treat every pixel with a damage class as a building.
        damage_mask: Damage mask with values from 0 to 4.
        expected_shape: Expected (height, width).
        model_name: Model name for error messages.

    Returns:
        The prediction, with damage set to 0 outside buildings.

    Raises:
        DmgbenchError: If a mask has the wrong shape or an invalid value.
    """
    damage_mask = _validate_mask(damage_mask, expected_shape, f"The damage mask of {model_name}", range(len(Damage)))
    if building_mask is None:
        building_mask = damage_mask
    # The official scorer treats 1 to 4 as a building, and many tools save a binary mask as 255.
    footprint_mask = (
        _validate_mask(building_mask, expected_shape, f"The building mask of {model_name}", [*range(len(Damage)), 255])
        > 0
    )
    return Prediction(footprint_mask.view(np.uint8), damage_mask * footprint_mask)


def _validate_mask(mask_values: Any, expected_shape: Shape, mask_label: str, allowed_values: Sequence[int]) -> Mask:
    mask = np.asarray(mask_values)
    if mask.shape != expected_shape:
        raise DmgbenchError(
            f"{mask_label} has the shape {mask.shape}, not {expected_shape}. Return one class index for each pixel."
        )
    invalid_values = mask[~np.isin(mask, allowed_values)]
    if invalid_values.size:
        raise DmgbenchError(
            f"{mask_label} contains {invalid_values[0]}. Return class indices, not colors or scores: "
            "0 or 1 for buildings, 0 to 4 for damage."
        )
    return mask.astype(np.uint8)


def infer_crop_px(output_shape: Shape, input_shape: Shape) -> int:
    """Infer the border that a network crops, from the sizes of its input and output.

    Args:
        output_shape: (height, width) of an output.
        input_shape: (height, width) of the input.

    Returns:
        The border on each side, in pixels. It is 0 unless the output is cropped equally on all four sides, and is
        larger than an output at stride 2.
    """
    (height, width), (output_height, output_width) = input_shape, output_shape
    size_difference_px = height - output_height
    is_central_crop = (
        size_difference_px == width - output_width and size_difference_px > 0 and size_difference_px % 2 == 0
    )
    return size_difference_px // 2 if is_central_crop and 2 * output_height > height + 2 else 0


class OutputReader:
    """Decodes a network's outputs according to its description."""

    def __init__(self, description: Description, model_name: str) -> None:
        self.description, self.model_name = description, model_name

    def read(self, outputs: Sequence[NDArray[Any]], input_shape: Shape) -> Prediction:
        """Decode the outputs for one pair.

        Args:
            outputs: Output arrays with batch size 1, in the order of `description.outputs`.
            input_shape: (height, width) of the input images.

        Returns:
            The building and damage masks, with the class probabilities if the outputs provide them.

        Raises:
            DmgbenchError: If the outputs do not match the description or are not finite.
        """
        roles = self.description.outputs
        if len(outputs) != len(roles):
            raise self._build_mismatch_error(f"returns {len(outputs)} outputs, but `outputs` lists {len(roles)}")
        scores_by_role = {
            role: self._validate_scores(role, output)
            for role, output in zip(roles, outputs, strict=True)
            if role != "ignore"
        }
        if self.description.scores == "classes":
            masks_by_role = {
                role: np.squeeze(self._resize_scores(scores, input_shape, role), 0)
                for role, scores in scores_by_role.items()
            }
            return build_prediction_from_masks(
                masks_by_role.get("buildings"), masks_by_role["damage"], input_shape, self.model_name
            )

        stride = self._select_stride(scores_by_role["damage"], input_shape)
        damage_scores = self._resize_scores(
            scores_by_role["damage"], (input_shape[0] // stride, input_shape[1] // stride), "damage"
        )
        if "buildings" in scores_by_role:
            building_mask = self._threshold_scores(
                self._resize_scores(scores_by_role["buildings"], input_shape, "buildings")
            )
        else:
            building_mask = _upsample_mask(damage_scores[1:].max(0) > damage_scores[0], stride)
        interior_mask = (
            self._threshold_scores(self._resize_scores(scores_by_role["interior"], input_shape, "interior"))
            if "interior" in scores_by_role
            else None
        )
        class_scores = damage_scores[-len(DAMAGE_CLASSES) :]
        damage_classes = _upsample_mask(1 + class_scores.argmax(0), stride)
        return Prediction(
            building_mask,
            damage_classes * building_mask,
            self._compute_probabilities(class_scores),
            stride,
            interior_mask,
        )

    def _validate_scores(self, role: str, output: NDArray[Any]) -> ScoreMaps:
        scores = np.asarray(output[:, None] if output.ndim == 3 else output, np.float32)
        channel_counts = self._get_channel_counts(role)
        if scores.ndim != 4 or len(scores) != 1 or scores.shape[1] not in channel_counts:
            expected_channels = " or ".join(map(str, channel_counts))
            raise self._build_mismatch_error(
                f"returns {role} of shape {output.shape}, not (1, {expected_channels}, height, width)"
            )
        min_score, max_score = scores.min(), scores.max()
        if not np.isfinite([min_score, max_score]).all():
            raise DmgbenchError(
                f"{self.model_name} returns NaN or infinity. Check its weights, or use --precision fp32."
            )
        if self.description.scores == "probabilities" and (
            min_score < -PROBABILITY_TOLERANCE or max_score > 1 + PROBABILITY_TOLERANCE
        ):
            raise self._build_mismatch_error(
                f"returns {role} from {min_score:.3g} to {max_score:.3g}, which are not probabilities"
            )
        return scores[0]

    def _get_channel_counts(self, role: str) -> tuple[int, ...]:
        if self.description.scores == "classes":
            return (1,)
        if role != "damage":
            return (1, 2)
        return (4, 5) if "buildings" in self.description.outputs else (5,)

    def _select_stride(self, damage_scores: ScoreMaps, input_shape: Shape) -> int:
        """Return the stride of the damage scores if `Prediction` can store them without costly upsampling, else 1."""
        stride = max(1, input_shape[0] // damage_scores.shape[1])
        is_aligned = (
            damage_scores.shape[1] * stride,
            damage_scores.shape[2] * stride,
        ) == input_shape and GRID_PX % stride == 0
        return stride if is_aligned and self.description.upsample == "nearest" else 1

    def _resize_scores(self, scores: ScoreMaps, target_shape: Shape, role: str) -> ScoreMaps:
        if scores.shape[1:] == target_shape:
            return scores
        self._validate_upsampling(scores.shape[1:], target_shape, role)
        interpolation = cv2.INTER_LINEAR if self.description.upsample == "bilinear" else cv2.INTER_NEAREST
        return np.stack(
            [cv2.resize(plane, target_shape[::-1], interpolation=interpolation) for plane in scores], dtype=np.float32
        )

    def _validate_upsampling(self, output_shape: Shape, target_shape: Shape, role: str) -> None:
        """Reject an output that must not be resized to `target_shape`, because stretching a crop would misalign it."""
        mismatch_description = f"returns {role} of size {output_shape} where {target_shape} is expected"
        if self.description.crop is None and (crop_px := infer_crop_px(output_shape, target_shape)):
            raise self._build_mismatch_error(
                f"{mismatch_description}. Set crop = {crop_px} if that is the center of the input, or else crop = 0"
            )
        if self.description.upsample:
            return
        if any(
            not output_side_px or target_side_px % output_side_px
            for output_side_px, target_side_px in zip(output_shape, target_shape, strict=True)
        ):
            raise self._build_mismatch_error(
                f"{mismatch_description}, which is not an integer multiple of it. Check `crop`, `size` and `multiple`"
            )
        raise self._build_mismatch_error(
            f'{mismatch_description}, and `upsample` is not set to "bilinear" or "nearest"'
        )

    def _threshold_scores(self, scores: ScoreMaps) -> Mask:
        threshold = 0 if self.description.scores == "logits" else 0.5
        return (scores[-1] > (scores[0] if len(scores) == 2 else threshold)).view(np.uint8)

    def _compute_probabilities(self, class_scores: ScoreMaps) -> ScoreMaps:
        unnormalized_probabilities = (
            np.exp(class_scores - class_scores.max(0)) if self.description.scores == "logits" else class_scores
        )
        return unnormalized_probabilities / np.maximum(unnormalized_probabilities.sum(0), 1e-12)

    def _build_mismatch_error(self, mismatch_description: str) -> DmgbenchError:
        return DmgbenchError(
            f"{self.model_name} {mismatch_description}. Correct its TOML file: see docs/your-model.md."
        )


def _upsample_mask(coarse_mask: NDArray[Any], stride: int) -> Mask:
    return coarse_mask.astype(np.uint8).repeat(stride, 0).repeat(stride, 1)
