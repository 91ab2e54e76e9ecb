"""Tiling of large images into overlapping windows, and stitching of the windows' predictions."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from dmgbench.core.features import to_cell_slice
from dmgbench.core.prediction import Prediction

MARGIN_PX = 48  # the minimum context that a window reads beyond its write bounds
GRID_PX = 32  # windows are aligned to the networks' largest stride, so that adjacent predictions agree


@dataclass(frozen=True)
class Window:
    """A window of an image, as row and column slices of the whole image.

    Attributes:
        read_bounds: The region that is passed to the model.
        write_bounds: The part of `read_bounds` that is written to the output.
    """

    read_bounds: tuple[slice, slice]
    write_bounds: tuple[slice, slice]

    @property
    def relative_write_bounds(self) -> tuple[slice, slice]:
        rows, columns = (
            slice(write_span.start - read_span.start, write_span.stop - read_span.start)
            for write_span, read_span in zip(self.write_bounds, self.read_bounds, strict=True)
        )
        return rows, columns

    def crop_prediction(self, prediction: Prediction) -> Prediction:
        """Crop a prediction to the write bounds.

        Args:
            prediction: The prediction for `read_bounds`.

        Returns:
            The prediction for `write_bounds`.
        """
        if prediction.probabilities is not None and prediction.stride == GRID_PX:  # a seam may bisect a cell
            prediction = replace(
                prediction, probabilities=prediction.probabilities.repeat(2, 1).repeat(2, 2), stride=GRID_PX // 2
            )
        return prediction.crop(*self.relative_write_bounds)


def plan_windows(height: int, width: int, max_side_px: int) -> list[Window]:
    """Tile an image with overlapping windows.

    All windows pad to the same size, so they can be batched, compile once and reuse memory. Seams lie on multiples
    of `GRID_PX / 2`.

    Args:
        height: The image height, in pixels.
        width: The image width, in pixels.
        max_side_px: The maximum side of a window's read bounds, in pixels.

    Returns:
        Windows in row-major order, whose write bounds partition the image.
    """
    return [
        Window((read_rows, read_columns), (write_rows, write_columns))
        for read_rows, write_rows in _plan_spans(height, max_side_px)
        for read_columns, write_columns in _plan_spans(width, max_side_px)
    ]


def _plan_spans(length_px: int, max_side_px: int) -> list[tuple[slice, slice]]:
    if length_px <= max_side_px:
        return [(slice(0, length_px), slice(0, length_px))]
    cell_count, overlap_cell_count = -(-length_px // GRID_PX), 2 * MARGIN_PX // GRID_PX
    window_count = -(-(cell_count - overlap_cell_count) // (max_side_px // GRID_PX - overlap_cell_count))
    window_cell_count = -(-(cell_count - overlap_cell_count) // window_count) + overlap_cell_count
    window_starts = [
        GRID_PX * (index * (cell_count - window_cell_count) // (window_count - 1)) for index in range(window_count)
    ]
    seam_positions = [
        0,
        *((start + next_start + window_cell_count * GRID_PX) // 2 for start, next_start in pairwise(window_starts)),
        length_px,
    ]
    return [
        (slice(start, min(start + window_cell_count * GRID_PX, length_px)), slice(*write_span))
        for start, write_span in zip(window_starts, pairwise(seam_positions), strict=True)
    ]


def stitch_predictions(window_predictions: Iterable[tuple[Window, Prediction]], height: int, width: int) -> Prediction:
    """Stitch the predictions of windows into one prediction.

    Args:
        window_predictions: At least one window, each with the prediction for its read bounds.
        height: The image height, in pixels.
        width: The image width, in pixels.

    Returns:
        The prediction for the whole image, with zeros outside the windows' write bounds.
    """
    stitched_prediction = None
    for window, prediction in window_predictions:
        cropped_prediction = window.crop_prediction(prediction)
        stitched_prediction = stitched_prediction or _create_empty_prediction(cropped_prediction, height, width)
        stitched_prediction.buildings[window.write_bounds] = cropped_prediction.buildings
        stitched_prediction.damage[window.write_bounds] = cropped_prediction.damage
        if stitched_prediction.interior is not None and cropped_prediction.interior is not None:
            stitched_prediction.interior[window.write_bounds] = cropped_prediction.interior
        if stitched_prediction.probabilities is not None:
            rows, columns = (to_cell_slice(span, cropped_prediction.stride) for span in window.write_bounds)
            stitched_prediction.probabilities[:, rows, columns] = cropped_prediction.probabilities
        if stitched_prediction.features is not None and cropped_prediction.features is not None:
            stitched_prediction.features.paste(cropped_prediction.features, *window.write_bounds)
    assert stitched_prediction is not None
    return stitched_prediction


def _create_empty_prediction(template: Prediction, height: int, width: int) -> Prediction:
    building_mask, damage_mask, interior_mask = (np.zeros((height, width), np.uint8) for _ in range(3))
    probability_shape = (4, -(-height // template.stride), -(-width // template.stride))
    probabilities = None if template.probabilities is None else np.zeros(probability_shape, np.float32)
    features = template.features and template.features.create_zeros(height, width)
    empty_prediction = Prediction(
        building_mask, damage_mask, probabilities, template.stride, interior_mask, features=features
    )
    return replace(empty_prediction, interior=None) if template.interior is None else empty_prediction
