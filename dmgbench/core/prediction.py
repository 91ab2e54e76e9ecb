"""The output of a model for one image pair."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Mask
from dmgbench.core.features import FeatureMaps, to_cell_slice


@dataclass(frozen=True)
class Prediction:
    """The per-pixel output of a model for one image pair.

    Attributes:
        buildings: The building mask, with the values 0 and 1.
        damage: The damage mask, with `Damage` values. A building pixel with 0 was not assessed.
        probabilities: The damage class probabilities, of shape (4, height / stride, width / stride), if any.
        stride: The side of a cell of `probabilities`, in pixels.
        interior: A mask that is 1 where a pixel is at least 2 px inside its building, if the model predicts it.
        hidden: The occlusion mask, with `OcclusionReason` values, or None if every pixel is visible.
        features: The feature maps, if the model has any and they were requested.
        statistics_cache: The cached result of `compute_building_statistics`.
    """

    buildings: Mask
    damage: Mask
    probabilities: NDArray[np.float32] | None = None
    stride: int = 1
    interior: Mask | None = None
    hidden: Mask | None = None
    features: FeatureMaps | None = None
    statistics_cache: list = field(default_factory=list, init=False, repr=False, compare=False)

    def crop(self, rows: slice, columns: slice) -> "Prediction":
        """Crop every array to a region of the image.

        Args:
            rows: The row range. It needs an explicit stop, and a start that is a multiple of every stride.
            columns: The column range, with the same requirements.

        Returns:
            A prediction whose arrays are views of this prediction's arrays.
        """
        probabilities = self.probabilities
        if probabilities is not None:
            probabilities = probabilities[:, to_cell_slice(rows, self.stride), to_cell_slice(columns, self.stride)]
        return Prediction(
            self.buildings[rows, columns],
            self.damage[rows, columns],
            probabilities,
            self.stride,
            None if self.interior is None else self.interior[rows, columns],
            None if self.hidden is None else self.hidden[rows, columns],
            None if self.features is None else self.features.crop(rows, columns),
        )
