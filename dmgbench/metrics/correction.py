"""Use of a user's labels to measure model accuracy, refit the damage classifier and estimate true counts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import DAMAGE_CLASSES, Damage
from dmgbench.metrics.estimation import BinarySample, enforce_monotonic_estimates
from dmgbench.metrics.refit import (
    FOLD_COUNT,
    FloatArray,
    IndexArray,
    Predictors,
    compute_gain_probability,
    compute_macro_f1,
    cross_fit_probabilities,
)
from dmgbench.metrics.sampling import compute_sample_size
from dmgbench.results.correction import (
    CANNOT_TELL,
    LABEL_VALUES,
    MIN_CLASS_BY_ESTIMATE,
    NOT_A_BUILDING,
    Estimates,
    ModelAccuracy,
    RefitSummary,
)

MIN_RANDOM_EVALUATION_COUNT = 30  # minimum sampled label count to evaluate the refit on the random sample alone
MIN_AGREEMENT_FRACTION = 0.2  # lower agreement with the model suggests that the user labeled only its errors
MIN_OUTCOME_FRACTION = 0.1  # minimum fraction of damaged, and of undamaged, labels outside the random sample
MIN_GAIN_PROBABILITY = 0.98  # at 0.95, F1 decreased by more than 0.01 in over 5% of a validation event's samples


@dataclass(frozen=True)
class LabeledBuildings:
    """The buildings that the model assessed, with the user's labels.

    Attributes:
        predictors: The inputs of the refit for each building.
        model_damage: The model's damage class for each building.
        label_codes: Each building's label, as an index into `LABEL_VALUES`.
        sample_order: The building indices in random sampling order.
        is_sample_label: Whether each building was labeled as a row of the random sample.
    """

    predictors: Predictors
    model_damage: NDArray[np.integer]
    label_codes: NDArray[np.integer]
    sample_order: IndexArray
    is_sample_label: NDArray[np.bool_]

    @cached_property
    def sample_indices(self) -> IndexArray:
        """The random sample: a prefix of `sample_order`, of which some rows may be unlabeled."""
        return self.sample_order[: compute_sample_size(self.is_sample_label[self.sample_order])]

    def compute_model_accuracy(self) -> ModelAccuracy:
        """Return the confusion matrix, precision and recall of the model's classes against the labels."""
        confusion_matrix = np.zeros((len(LABEL_VALUES), len(Damage)), int)
        np.add.at(confusion_matrix, (self.label_codes, self.model_damage), 1)
        confusion_matrix = confusion_matrix[1 : LABEL_VALUES.index(NOT_A_BUILDING) + 1, 1:]
        damaged_slice = slice(1, len(DAMAGE_CLASSES))
        true_positive_count, predicted_count, true_count = (
            confusion_matrix[damaged_slice, damaged_slice].sum(),
            confusion_matrix[:, damaged_slice].sum(),
            confusion_matrix[damaged_slice].sum(),
        )
        return ModelAccuracy(
            confusion=confusion_matrix.tolist(),
            precision=float(true_positive_count / predicted_count) if predicted_count else None,
            recall=float(true_positive_count / true_count) if true_count else None,
        )

    def refit_classifier(self) -> tuple[RefitSummary | None, FloatArray | None]:
        """Refit the damage classifier to the labels, and cross-validate it against the model.

        Returns:
            The cross-validation summary, or None if the labels do not allow a refit, and every building's new class
            probabilities, or None unless the refit significantly improves the macro F1.
        """
        sampled_indices, non_random_indices = self._sampled_class_indices, self._select_usable_non_random_indices()
        training_indices = np.union1d(sampled_indices, non_random_indices)
        is_undamaged = self.label_codes[training_indices] == Damage.NO_DAMAGE
        if len(training_indices) < FOLD_COUNT or is_undamaged.all() or not is_undamaged.any():
            return None, None
        probabilities = (
            self._cross_fit_classifier(training_indices) if len(non_random_indices) else self._sample_probabilities
        )
        evaluation_indices = (
            sampled_indices if len(sampled_indices) >= MIN_RANDOM_EVALUATION_COUNT else training_indices
        )
        true_classes, model_classes, refit_classes = (
            self.label_codes[evaluation_indices] - 1,
            self.model_damage[evaluation_indices] - 1,
            probabilities[evaluation_indices].argmax(1),
        )
        model_f1, refit_f1 = (
            compute_macro_f1(true_classes, model_classes),
            compute_macro_f1(true_classes, refit_classes),
        )
        is_improved = compute_gain_probability(true_classes, model_classes, refit_classes) >= MIN_GAIN_PROBABILITY
        summary = RefitSummary(
            kept=is_improved, on_features=self.predictors.has_features, model_f1=model_f1, refit_f1=refit_f1
        )
        return summary, probabilities if is_improved else None

    def estimate_counts(self, building_indices: IndexArray | None = None) -> Estimates | None:
        """Estimate the true damage counts from the random sample.

        Args:
            building_indices: The buildings to count, such as those of a district, or None for all. The sampled
                buildings of any subset are a simple random sample of that subset.

        Returns:
            The estimates, or None if there is no random sample or no building.
        """
        building_indices = np.arange(len(self.label_codes)) if building_indices is None else building_indices
        # Without assessed buildings, counts of zero would wrongly suggest that there is no damage.
        if not len(self.sample_indices) or not len(building_indices):
            return None
        sample_rows = np.flatnonzero(self._is_in_sample[building_indices])
        label_codes, probabilities = (
            self.label_codes[building_indices[sample_rows]],
            self._sample_probabilities[building_indices],
        )
        is_undecided = (label_codes == 0) | (label_codes == LABEL_VALUES.index(CANNOT_TELL))
        samples_by_estimate = {
            name: BinarySample(
                probabilities[:, min_class - 1 :].sum(1),
                sample_rows,
                is_damage_class(label_codes) & (label_codes >= min_class),
                is_undecided,
            )
            for name, min_class in MIN_CLASS_BY_ESTIMATE.items()
        }
        return Estimates(
            **dict(
                zip(
                    samples_by_estimate,
                    enforce_monotonic_estimates([sample.estimate_count() for sample in samples_by_estimate.values()]),
                    strict=True,
                )
            ),
            buildings=len(building_indices),
            sampled=len(sample_rows),
            undecided=int(is_undecided.sum()),
            more_to_halve=samples_by_estimate["damaged"].count_labels_to_halve_interval() if len(sample_rows) else None,
        )

    def _select_usable_non_random_indices(self) -> IndexArray:
        """Return the indices of class labels outside the sample, or none if they would bias the refit."""
        non_random_indices = np.flatnonzero(is_damage_class(self.label_codes) & ~self._is_in_sample)
        if not len(non_random_indices):
            return non_random_indices
        label_codes = self.label_codes[non_random_indices]
        has_both_outcomes = MIN_OUTCOME_FRACTION <= np.mean(label_codes == Damage.NO_DAMAGE) <= 1 - MIN_OUTCOME_FRACTION
        has_agreement = np.mean(label_codes == self.model_damage[non_random_indices]) >= MIN_AGREEMENT_FRACTION
        return non_random_indices if has_both_outcomes and has_agreement else non_random_indices[:0]

    @cached_property
    def _sampled_class_indices(self) -> IndexArray:
        return np.flatnonzero(is_damage_class(self.label_codes) & self._is_in_sample)

    @cached_property
    def _is_in_sample(self) -> NDArray[np.bool_]:
        return np.bincount(self.sample_indices, minlength=len(self.label_codes)) > 0

    @cached_property
    def _sample_probabilities(self) -> FloatArray:
        """The control variate: class probabilities that are fitted only to the labels of the random sample."""
        return self._cross_fit_classifier(self._sampled_class_indices)

    def _cross_fit_classifier(self, labeled_indices: IndexArray) -> FloatArray:
        if not len(labeled_indices):
            return np.exp(self.predictors.log_prior)
        return cross_fit_probabilities(
            self.predictors, labeled_indices, self.label_codes[labeled_indices].astype(np.intp) - 1
        )


def is_damage_class(label_codes: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Test whether labels are damage classes.

    Args:
        label_codes: Indices into `LABEL_VALUES`.

    Returns:
        True where the label is one of DMG-0..3.
    """
    return (label_codes >= DAMAGE_CLASSES[0]) & (label_codes <= DAMAGE_CLASSES[-1])
