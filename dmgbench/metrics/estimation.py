"""Estimation of true damage counts from a simple random sample, with the model as a control variate.

This is prediction-powered inference with a fitted weight (PPI++). Its usual interval is too narrow when the sample
contains few model errors, so this module uses a score interval, like Wilson's.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dmgbench.metrics.sampling import MIN_SAMPLE_SIZE
from dmgbench.results.correction import Estimate

Z_95 = 1.96
MIN_OUTCOME_COUNT = 2  # minimum count of positive labels, and of negative labels, to fit the control weight
MAX_CONTROL_WEIGHT = 2.0
# Wilson's lower limit is too high for 1, 2 or 3 positives, so Poisson limits apply (Brown, Cai and DasGupta 2001).
POISSON_LOWER_LIMITS = {1: 0.051, 2: 0.355, 3: 0.818}


@dataclass(frozen=True)
class _ProportionEstimate:
    """A sample's estimate of the proportion of positives among the unsampled buildings."""

    sample_size: int
    sample_proportion: float
    adjustment: float = 0  # the control variate correction for the unsampled buildings
    explained_variance: float = 0  # the fraction of the label variance that the model explains

    @classmethod
    def from_sample(
        cls, labels: NDArray[np.bool_], probabilities: NDArray, unsampled_mean: float
    ) -> "_ProportionEstimate":
        """Fit the control variate weight to a sample.

        Args:
            labels: The binary label of each sampled building.
            probabilities: The predicted probability of each sampled building.
            unsampled_mean: The mean predicted probability of the other buildings.

        Returns:
            The estimate, which is unadjusted if `labels` or `probabilities` cannot determine a weight.
        """
        sample_size, positive_count = len(labels), int(labels.sum())
        if not _can_fit_control_weight(labels) or probabilities.var() < 1e-9:
            return cls(sample_size, positive_count / sample_size)
        control_weight = np.clip(
            np.cov(labels, probabilities, bias=True)[0, 1] / probabilities.var(), 0, MAX_CONTROL_WEIGHT
        )
        residual_variance = (
            (labels - control_weight * probabilities).var() / labels.var() * sample_size / (sample_size - 2)
        )
        return cls(
            sample_size,
            positive_count / sample_size,
            control_weight * (unsampled_mean - probabilities.mean()),
            max(1 - residual_variance, 0),
        )

    def get_complement(self) -> "_ProportionEstimate":
        """Return the corresponding estimate of the proportion of negatives."""
        return replace(self, sample_proportion=1 - self.sample_proportion, adjustment=-self.adjustment)

    def estimate_count(self, population_size: int) -> float:
        """Return the estimated number of positives among `population_size` buildings."""
        return self.sample_size * self.sample_proportion + (population_size - self.sample_size) * min(
            max(self.sample_proportion + self.adjustment, 0), 1
        )

    def compute_lower_limit(self, population_size: int) -> float:
        """Return the lower score limit of the number of positives among `population_size` buildings.

        It is the count that lies `Z_95` standard errors below the estimate, with the variance evaluated at that count
        and the difference treated as model errors.
        """
        proportion, residual_variance, unsampled_count = (
            self.sample_proportion,
            1 - self.explained_variance,
            population_size - self.sample_size,
        )
        variance_scale = Z_95**2 / self.sample_size * unsampled_count / max(population_size - 1, 1)
        variance, variance_slope = (
            proportion * (1 - proportion) * residual_variance,
            1 - 2 * (1 - proportion) * residual_variance,
        )
        margin = (
            variance_scale * variance_slope
            + math.sqrt((variance_scale * variance_slope) ** 2 + 4 * variance_scale * (1 + variance_scale) * variance)
        ) / (2 * (1 + variance_scale))
        positive_count, lower_limit = (
            self.sample_size * proportion,
            self.estimate_count(population_size) - margin * population_size,
        )
        if poisson_limit := POISSON_LOWER_LIMITS.get(round(positive_count)):
            lower_limit = min(lower_limit, positive_count + unsampled_count * poisson_limit / self.sample_size)
        return max(lower_limit, positive_count)


@dataclass(frozen=True)
class BinarySample:
    """Binary labels, such as destroyed or not, for a simple random sample of buildings.

    Attributes:
        probabilities: For every building, a predicted probability that is independent of its label.
        sample_indices: The indices of the sampled buildings.
        is_positive: Whether each sampled building has a positive label.
        is_undecided: Whether each sampled building has no usable label.
    """

    probabilities: NDArray
    sample_indices: NDArray[np.intp]
    is_positive: NDArray[np.bool_]
    is_undecided: NDArray[np.bool_]

    def estimate_count(self) -> Estimate:
        """Estimate the number of positive buildings.

        Returns:
            The count and its 95% interval. Undecided buildings are negative for the lower limit and positive for the
            upper limit.
        """
        population_size, is_predicted_positive = len(self.probabilities), self.probabilities > 0.5
        lower_limit, upper_limit = (
            self._compute_limits(len(self.sample_indices)) if len(self.sample_indices) else (0, population_size)
        )
        lower_limit, upper_limit = math.floor(lower_limit + 1e-6), math.ceil(upper_limit - 1e-6)
        labels = np.where(self.is_undecided, is_predicted_positive[self.sample_indices], self.is_positive)
        if _can_fit_control_weight(labels):
            estimated_count = self._estimate_proportion(labels).estimate_count(population_size)
        else:  # correct the model's count by its error rate, since a few labels alone have a higher variance
            error_rate = (labels.sum() - is_predicted_positive[self.sample_indices].sum()) / max(
                len(labels), MIN_SAMPLE_SIZE
            )
            estimated_count = (
                labels.sum()
                + np.delete(is_predicted_positive, self.sample_indices).sum()
                + error_rate * (population_size - len(labels))
            )
        return Estimate(
            count=min(max(round(estimated_count), lower_limit), upper_limit), interval=(lower_limit, upper_limit)
        )

    def count_labels_to_halve_interval(self) -> int | None:
        """Estimate how many additional labels would halve the interval, assuming the same label distribution.

        Returns:
            The label count, or None if the undecided buildings alone would keep the interval too wide.
        """

        def compute_interval_width(sample_size: int) -> float:
            lower_limit, upper_limit = self._compute_limits(sample_size)
            return round(upper_limit - lower_limit, 6)

        sample_sizes = range(len(self.sample_indices), len(self.probabilities) + 1)
        target_width = compute_interval_width(sample_sizes[0]) / 2
        additional_count = bisect_left(
            sample_sizes, True, key=lambda sample_size: compute_interval_width(sample_size) <= target_width
        )
        return additional_count if additional_count < len(sample_sizes) else None

    def _compute_limits(self, sample_size: int) -> tuple[float, float]:
        """Return the confidence limits for a hypothetical sample of `sample_size` buildings."""
        population_size = len(self.probabilities)
        lower_estimate, upper_estimate = (
            replace(estimate, sample_size=sample_size) for estimate in self._bounding_estimates
        )
        return lower_estimate.compute_lower_limit(
            population_size
        ), population_size - upper_estimate.get_complement().compute_lower_limit(population_size)

    @cached_property
    def _bounding_estimates(self) -> tuple[_ProportionEstimate, _ProportionEstimate]:
        return self._estimate_proportion(self.is_positive), self._estimate_proportion(
            self.is_positive | self.is_undecided
        )

    def _estimate_proportion(self, labels: NDArray[np.bool_]) -> _ProportionEstimate:
        sample_probabilities = self.probabilities[self.sample_indices].astype(float)
        unsampled_mean = (self.probabilities.sum(dtype=float) - sample_probabilities.sum()) / max(
            len(self.probabilities) - len(sample_probabilities), 1
        )
        return _ProportionEstimate.from_sample(labels, sample_probabilities, unsampled_mean)


def enforce_monotonic_estimates(estimates: Sequence[Estimate]) -> list[Estimate]:
    """Make the estimates of nested categories non-increasing, without narrowing any interval.

    Args:
        estimates: Estimates, each of which counts a subset of the previous one's category.

    Returns:
        The adjusted estimates.
    """
    estimated_counts = np.minimum.accumulate([estimate.count for estimate in estimates])
    lower_limits = np.minimum.accumulate([estimate.interval[0] for estimate in estimates])
    upper_limits = np.maximum.accumulate([estimate.interval[1] for estimate in reversed(estimates)])[::-1]
    estimate_rows = np.column_stack([estimated_counts, lower_limits, upper_limits]).tolist()
    return [
        Estimate(count=estimated_count, interval=(lower_limit, upper_limit))
        for estimated_count, lower_limit, upper_limit in estimate_rows
    ]


def _can_fit_control_weight(labels: NDArray[np.bool_]) -> bool:
    return len(labels) >= MIN_SAMPLE_SIZE and MIN_OUTCOME_COUNT <= int(labels.sum()) <= len(labels) - MIN_OUTCOME_COUNT
