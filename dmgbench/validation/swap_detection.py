"""Detection of swapped pre and post images: a model predicts damage only when the order is correct."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from dmgbench.core.buildings import compute_building_statistics
from dmgbench.core.damage_classes import Damage, Image
from dmgbench.core.prediction import Prediction
from dmgbench.validation.occlusion import PairOcclusion, detect_occlusion

CROP_PX = 256
MAX_CROP_COUNT = 48  # the area of three tiles
MIN_BUILDING_AREA_PX = 60
# In reversed order, new buildings and leafless trees resemble damage: training tiles reach half of these thresholds.
MIN_DAMAGE_PROBABILITY, MIN_DAMAGED_COUNT, MIN_DAMAGED_FRACTION = 0.85, 4, 0.08
LOW_DAMAGE_FRACTION = 0.15  # swapped pairs have a lower fraction of building pixels predicted as damaged

type CropPair = tuple[Image, Image]
type PredictFunction = Callable[[Sequence[CropPair]], list[Prediction]]  # one raw prediction for each crop


@dataclass(frozen=True)
class DamageCounts:
    """Count and area of the classified buildings, and of those predicted damaged with high confidence."""

    building_count: int = 0
    damaged_count: int = 0
    building_area_px: int = 0
    damaged_area_px: int = 0

    @classmethod
    def from_prediction(cls, prediction: Prediction) -> "DamageCounts":
        """Count the assessed buildings of at least `MIN_BUILDING_AREA_PX`.

        Args:
            prediction: Model output for one pair.

        Returns:
            The counts. A building is damaged if its damage probability exceeds `MIN_DAMAGE_PROBABILITY`.
        """
        _, statistics = compute_building_statistics(prediction)
        is_included = (statistics.area_px >= MIN_BUILDING_AREA_PX) & (statistics.damage != Damage.NOT_ASSESSED)
        areas_px, is_damaged = (
            statistics.area_px[is_included],
            statistics.probabilities[is_included, 0] < 1 - MIN_DAMAGE_PROBABILITY,
        )
        return cls(len(areas_px), int(is_damaged.sum()), int(areas_px.sum()), int(areas_px[is_damaged].sum()))

    def __add__(self, other: "DamageCounts") -> "DamageCounts":
        return DamageCounts(
            *(count + other_count for count, other_count in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def damaged_fraction(self) -> float:
        return self.damaged_area_px / max(self.building_area_px, 1)

    @property
    def has_some_damage(self) -> bool:
        """Whether `damaged_fraction` reaches a quarter of `MIN_DAMAGED_FRACTION`, which triggers more probes."""
        return self.damaged_fraction >= MIN_DAMAGED_FRACTION / 4

    @property
    def has_significant_damage(self) -> bool:
        return self.damaged_count >= MIN_DAMAGED_COUNT and self.damaged_fraction >= MIN_DAMAGED_FRACTION

    def indicates_swap(self, forward_counts: "DamageCounts") -> bool:
        """Test whether these reversed-order counts exceed `forward_counts` by the swap thresholds.

        Args:
            forward_counts: The counts of the same crops in the original order.

        Returns:
            True if the crops are swapped.
        """
        return self.has_significant_damage and self.damaged_fraction > 3 * forward_counts.damaged_fraction


def count_damage(predict: PredictFunction, crops: Sequence[CropPair]) -> DamageCounts:
    """Count the predicted damage in crops.

    Args:
        predict: Function that runs the reference model on crops.
        crops: (pre, post) crops.

    Returns:
        The counts summed over all crops.
    """
    return sum(count_damage_per_crop(predict, crops), DamageCounts())


def count_damage_per_crop(predict: PredictFunction, crops: Sequence[CropPair]) -> list[DamageCounts]:
    """Count the predicted damage in each crop.

    Args:
        predict: Function that runs the reference model on crops.
        crops: (pre, post) crops.

    Returns:
        The counts of each crop, without its occluded buildings.
    """
    return [
        DamageCounts.from_prediction(replace(prediction, hidden=detect_occlusion(*crop)))
        if prediction.buildings.any()
        else DamageCounts()
        for crop, prediction in zip(crops, predict(crops), strict=True)
    ]


def count_reversed_damage(predict: PredictFunction, crops: Sequence[CropPair]) -> DamageCounts:
    """Count the predicted damage with the pre and post images exchanged.

    Args:
        predict: Function that runs the reference model on crops.
        crops: (pre, post) crops, in their original order.

    Returns:
        The counts summed over all crops.
    """
    return count_damage(predict, [(post_crop, pre_crop) for pre_crop, post_crop in crops])


def select_textured_crops(samples: Sequence[PairOcclusion], image_index: int) -> list[CropPair]:
    """Select the crops with the highest mean gradient over visible pixels.

    Args:
        samples: Analyzed pairs, which are divided into crops of about `CROP_PX` pixels a side.
        image_index: Image whose gradient is scored: 0 for pre, 1 for post.

    Returns:
        At most `MAX_CROP_COUNT` (pre, post) crops, in descending order of score.
    """
    scored_crops = []
    for pre_analysis, post_analysis in samples:
        height, width = pre_analysis.image.shape[:2]
        row_count, column_count = round(height / CROP_PX), round(width / CROP_PX)
        if not row_count * column_count:
            continue
        gradients = (pre_analysis, post_analysis)[image_index].cells.gradient * (
            pre_analysis.clear_cells & post_analysis.clear_cells
        )
        texture_scores = cv2.resize(gradients, (column_count, row_count), interpolation=cv2.INTER_AREA).astype(int)
        crop_height, crop_width = height // row_count, width // column_count
        for row, column in np.argwhere(texture_scores).tolist():
            region = np.s_[row * crop_height : (row + 1) * crop_height, column * crop_width : (column + 1) * crop_width]
            scored_crops.append((texture_scores[row, column], pre_analysis.image[region], post_analysis.image[region]))
    return [
        (pre_crop, post_crop)
        for _, pre_crop, post_crop in sorted(scored_crops, key=lambda crop: -crop[0])[:MAX_CROP_COUNT]
    ]


def detect_swap(
    predict: PredictFunction, samples: Sequence[PairOcclusion], probe_count: int
) -> tuple[DamageCounts, DamageCounts] | None:
    """Test whether the pre and post images are swapped.

    Args:
        predict: Function that runs the reference model on crops.
        samples: Analyzed, co-registered samples of the pair.
        probe_count: Number of crops to predict in reversed order first. Most pairs need no further inference.

    Returns:
        The counts in the original and in the reversed order if the pair is swapped, otherwise None.
    """
    crops = select_textured_crops(samples, image_index=1)
    reversed_counts = count_reversed_damage(predict, crops[:probe_count])
    if not reversed_counts.has_some_damage:
        return None
    reversed_counts += count_reversed_damage(predict, crops[probe_count:])
    if not reversed_counts.has_significant_damage:
        return None
    forward_counts = count_damage(predict, crops)
    return (forward_counts, reversed_counts) if reversed_counts.indicates_swap(forward_counts) else None
