"""Pseudo-label selection and losses for CBST (Zou et al. 2018) and IAST (Mei et al. 2020)."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dmgbench.core.damage_classes import Mask

# Class indices in a pseudo-label mask start at 1.
UNCERTAIN = 0
EXCLUDED = 255  # ignored by every loss: nodata, or damage outside buildings

type Probabilities = NDArray[np.float32]  # (classes, height, width); all 0 at an excluded pixel
type TargetPredictor = Callable[[], Iterable[Sequence[Probabilities]]]  # per target tile, one array per head
type Thresholds = NDArray[np.float64]

CONFIDENCE_BIN_COUNT = 2**16
TARGET_LOSS_WEIGHT = 0.5


class PseudoLabelMethod(ABC):
    @abstractmethod
    def iter_labels(self, predict_targets: TargetPredictor) -> Iterator[list[Mask]]:
        """Convert predictions on the target tiles to pseudo-labels.

        Args:
            predict_targets: Runs the network over all target tiles. May be called more than once.

        Yields:
            For each tile, one label mask per head.
        """

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute the weighted loss on pseudo-labels.

        Args:
            logits: Network output, `(batch, classes, height, width)`.
            labels: Pseudo-labels, `(batch, height, width)`.

        Returns:
            The scalar loss.
        """
        return TARGET_LOSS_WEIGHT * compute_cross_entropy(logits, labels)


@dataclass(frozen=True)
class Cbst(PseudoLabelMethod):
    """Class-balanced self-training. Labels the same fraction of every class, so that easy classes do not dominate."""

    labeled_fraction: float

    def compute_thresholds(self, tile_probabilities: Iterable[Sequence[Probabilities]]) -> list[Thresholds]:
        """Compute the confidence thresholds that select `labeled_fraction` of each class.

        Confidences are accumulated in histograms, so memory use is independent of the tile count.

        Args:
            tile_probabilities: For each tile, the probabilities of each head.

        Returns:
            For each head, one threshold per class.
        """
        histograms_by_head: dict[int, NDArray[np.int64]] = defaultdict(lambda: np.zeros((), np.int64))
        for head_probabilities in tile_probabilities:
            for head_index, probabilities in enumerate(head_probabilities):
                bin_indices_by_class = [
                    (class_confidences * CONFIDENCE_BIN_COUNT).astype(np.intp)
                    for class_confidences in _group_confidences_by_class(probabilities)
                ]
                bin_counts = np.stack(
                    [
                        np.bincount(bin_indices, minlength=CONFIDENCE_BIN_COUNT + 1)
                        for bin_indices in bin_indices_by_class
                    ]
                )
                histograms_by_head[head_index] = histograms_by_head[head_index] + bin_counts
        return [self._find_histogram_thresholds(bin_counts) for bin_counts in histograms_by_head.values()]

    def _find_histogram_thresholds(self, bin_counts: NDArray[np.int64]) -> Thresholds:
        descending_cumulative_counts = bin_counts[:, ::-1].cumsum(1)
        labeled_counts = np.floor(self.labeled_fraction * descending_cumulative_counts[:, -1:])
        return 1 - (descending_cumulative_counts >= labeled_counts).argmax(1) / CONFIDENCE_BIN_COUNT

    def iter_labels(self, predict_targets: TargetPredictor) -> Iterator[list[Mask]]:
        thresholds = self.compute_thresholds(predict_targets())
        for head_probabilities in predict_targets():
            threshold_ratios = (
                probabilities / head_thresholds[:, None, None]
                for probabilities, head_thresholds in zip(head_probabilities, thresholds, strict=True)
            )
            yield [_encode_labels(threshold_ratio, threshold_ratio.max(0) >= 1) for threshold_ratio in threshold_ratios]


@dataclass(frozen=True)
class Iast(PseudoLabelMethod):
    """Instance-adaptive self-training, with thresholds that are a moving average over the tiles.

    The loss minimizes entropy on uncertain pixels and smooths the predictions on labeled pixels.

    Attributes:
        alpha: Base fraction of each class to label.
        beta: Momentum of the thresholds.
        gamma: Exponent that reduces the labeled fraction of classes with low thresholds.
    """

    alpha: float = 0.2
    beta: float = 0.9
    gamma: float = 8.0
    initial_threshold: float = 0.9
    tiles_per_update: int = 2
    entropy_weight: float = 3.0
    smoothing_weight: float = 0.1

    def update_thresholds(self, thresholds: Thresholds, tile_probabilities: Sequence[Probabilities]) -> Thresholds:
        """Move the thresholds toward the confidence quantiles of a batch of tiles.

        Args:
            thresholds: Current threshold of each class, for one head.
            tile_probabilities: That head's probabilities for each tile.

        Returns:
            The new thresholds, all less than 1.
        """
        confidences_by_class = zip(*map(_group_confidences_by_class, tile_probabilities), strict=True)
        quantiles = [
            np.quantile(np.concatenate([*class_confidences, [threshold]]), 1 - self.alpha * threshold**self.gamma)
            for class_confidences, threshold in zip(confidences_by_class, thresholds, strict=True)
        ]
        smoothed_thresholds = self.beta * thresholds + (1 - self.beta) * np.array(quantiles)
        return np.where(smoothed_thresholds >= 1, 0.999, smoothed_thresholds)

    def iter_labels(self, predict_targets: TargetPredictor) -> Iterator[list[Mask]]:
        thresholds: list[Thresholds] = []
        for tile_batch in batched(predict_targets(), self.tiles_per_update):
            thresholds = thresholds or [
                np.full(len(probabilities), self.initial_threshold) for probabilities in tile_batch[0]
            ]
            thresholds = [
                self.update_thresholds(
                    head_thresholds, [head_probabilities[head_index] for head_probabilities in tile_batch]
                )
                for head_index, head_thresholds in enumerate(thresholds)
            ]
            for head_probabilities in tile_batch:
                yield [
                    _encode_labels(probabilities, probabilities.max(0) >= head_thresholds[probabilities.argmax(0)])
                    for probabilities, head_thresholds in zip(head_probabilities, thresholds, strict=True)
                ]

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        log_probabilities = logits.float().log_softmax(1)
        entropy = _compute_masked_mean(-(log_probabilities.exp() * log_probabilities).sum(1), labels == UNCERTAIN)
        uniform_cross_entropy = _compute_masked_mean(-log_probabilities.mean(1), _is_labeled(labels))
        # The reference implementation also divides both terms by the class count.
        class_count = logits.shape[1]
        regularization = (self.entropy_weight * entropy + self.smoothing_weight * uniform_cross_entropy) / class_count
        return super().compute_loss(logits, labels) + regularization


def compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute the cross-entropy, ignoring `UNCERTAIN` and `EXCLUDED` pixels.

    Args:
        logits: Network output, `(batch, classes, height, width)`.
        labels: Class indices starting at 1, `(batch, height, width)`.

    Returns:
        The mean over the labeled pixels, or 0 if there are none.
    """
    labeled_mask = _is_labeled(labels)
    class_indices = torch.where(labeled_mask, labels.long() - 1, 0)
    return _compute_masked_mean(-logits.float().log_softmax(1).gather(1, class_indices[:, None])[:, 0], labeled_mask)


def _is_labeled(labels: Tensor) -> Tensor:
    return (labels != UNCERTAIN) & (labels != EXCLUDED)


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp_min(1)


def _group_confidences_by_class(probabilities: Probabilities) -> list[NDArray[np.float32]]:
    """Return, for each class, its probabilities at the pixels where it is the predicted class."""
    confidences, predicted_classes = probabilities.max(0), probabilities.argmax(0)
    return [confidences[(predicted_classes == index) & (confidences > 0)] for index in range(len(probabilities))]


def _encode_labels(scores: NDArray[np.floating], confident_mask: NDArray[np.bool_]) -> Mask:
    return np.where(scores.any(0), (1 + scores.argmax(0)) * confident_mask, EXCLUDED).astype(np.uint8)
