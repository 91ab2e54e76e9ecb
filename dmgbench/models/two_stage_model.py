"""Two-stage models, which localize buildings in the pre image and read the post image only around buildings."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.morphology import dilate_mask, label_components
from dmgbench.core.prediction import Prediction
from dmgbench.core.windows import GRID_PX, Window, stitch_predictions
from dmgbench.models.damage_model import DamageModel


@dataclass(frozen=True)
class Localization:
    """The first-stage output for one pre image."""

    prediction: Prediction  # the building mask, with every building not assessed
    encoded: Any  # the encoder output, which the second stage reuses


class TwoStageModel(DamageModel):
    """A model with separate localization and classification stages.

    Call `localize_buildings` once, then `classify_damage` for any number of post images. Both take a single image
    that is no larger than `window`.
    """

    multiple = GRID_PX

    @property
    def skips_empty_regions(self) -> bool:
        """Whether regions without buildings are skipped. GPUs and compiled networks need full, fixed-shape batches."""
        return self.card.device == "cpu" and not self.compiled and (self.spec is None or self.spec.skip)

    @property
    @abstractmethod
    def receptive_radius_px(self) -> int | None:
        """The maximum distance at which a pixel can affect a damage class, or None if it is unknown."""

    @abstractmethod
    def run_first_stage(self, pre: Image) -> tuple[Mask, Any]:
        """Run the localization network.

        Args:
            pre: One padded pre image.

        Returns:
            The building and interior masks, of shape (2, height, width), and the encoder output.
        """

    @abstractmethod
    def run_second_stage(
        self, encoder_output: Any, post: Image, bounds: tuple[slice, slice], with_features: bool
    ) -> Prediction:
        """Run the classification network on one region.

        Args:
            encoder_output: The encoder output of `run_first_stage`.
            post: The whole padded post image.
            bounds: The row and column ranges of the region.
            with_features: Whether the prediction includes the feature maps.

        Returns:
            The prediction for that region.
        """

    def localize_buildings(self, pre: Image) -> Localization:
        """Localize the buildings in a pre image.

        Args:
            pre: One pre image, of shape (height, width, 3).

        Returns:
            The building mask and the encoder output.
        """
        height, width = pre.shape[:2]
        masks, encoder_output = self.run_first_stage(self.pad_images(pre[None])[0])
        building_mask, interior_mask = masks[:, :height, :width]
        return Localization(
            Prediction(building_mask, np.zeros_like(building_mask), interior=interior_mask), encoder_output
        )

    def classify_damage(
        self, localization: Localization, post: Image, selection_mask: Mask | None = None, with_features: bool = False
    ) -> Prediction:
        """Classify the damage of localized buildings.

        Args:
            localization: The result of `localize_buildings`.
            post: One post image, with the shape of the pre image.
            selection_mask: The pixels to classify, or None for all pixels.
            with_features: Whether the prediction includes the feature maps.

        Returns:
            A prediction that equals that of a full forward pass on the selected pixels. Others may be not assessed.
        """
        localization_prediction = localization.prediction
        height, width = localization_prediction.buildings.shape
        padded_post = self.pad_images(post[None])[0]
        required_mask = np.ones_like(localization_prediction.buildings) if selection_mask is None else selection_mask
        windows = plan_covering_windows(
            self.pad_images(required_mask[None, ..., None])[0, ..., 0], self.receptive_radius_px
        )
        if not windows:
            return localization_prediction
        window_predictions = [
            (window, self.run_second_stage(localization.encoded, padded_post, window.read_bounds, with_features))
            for window in windows
        ]
        stitched_prediction = (
            window_predictions[0][1]
            if window_predictions[0][1].buildings.shape == padded_post.shape[:2]
            else stitch_predictions(window_predictions, *padded_post.shape[:2])
        )
        cropped_prediction = stitched_prediction.crop(slice(0, height), slice(0, width))
        return replace(
            cropped_prediction, buildings=localization_prediction.buildings, interior=localization_prediction.interior
        )


def plan_covering_windows(selection_mask: Mask, receptive_radius_px: int | None) -> list[Window]:
    """Plan grid-aligned windows whose write bounds cover the selected pixels.

    Args:
        selection_mask: The pixels to cover. Its sides must be multiples of `GRID_PX`.
        receptive_radius_px: The margin of the read bounds around the write bounds, or None to read the whole image.

    Returns:
        One window for all selected pixels or one for each cluster of them, whichever reads fewer pixels. The list is
        empty if no pixel is selected.
    """
    height, width = selection_mask.shape
    selected_cell_mask = (
        selection_mask.reshape(-1, GRID_PX, width).max(1).reshape(height // GRID_PX, -1, GRID_PX).max(2) > 0
    )
    if not selected_cell_mask.any():
        return []
    margin_cell_count = max(selected_cell_mask.shape) if receptive_radius_px is None else receptive_radius_px // GRID_PX

    def compute_bounds(cell_mask: np.ndarray, margin_cell_count: int) -> tuple[slice, slice]:
        left, top, column_count, row_count = cv2.boundingRect(cell_mask.view(np.uint8))
        rows, columns = (
            slice(
                max(start_cell - margin_cell_count, 0) * GRID_PX,
                min((start_cell + cell_count + margin_cell_count) * GRID_PX, end_px),
            )
            for start_cell, cell_count, end_px in ((top, row_count, height), (left, column_count, width))
        )
        return rows, columns

    def count_read_pixels(windows: list[Window]) -> int:
        return sum(selection_mask[window.read_bounds].size for window in windows)

    label_count, component_labels = label_components(dilate_mask(selected_cell_mask, margin_cell_count).view(np.uint8))
    candidate_partitions = (
        [selected_cell_mask],
        [selected_cell_mask & (component_labels == label) for label in range(1, label_count)],
    )
    return min(
        (
            [
                Window(compute_bounds(cell_mask, margin_cell_count), compute_bounds(cell_mask, 0))
                for cell_mask in cell_masks
            ]
            for cell_masks in candidate_partitions
        ),
        key=count_read_pixels,
    )
