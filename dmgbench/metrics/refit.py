"""Refitting of the damage classifier to user labels, by logistic regression regularized toward the model's output.

Classes are indexed 0 to 3 here. The hyperparameters were tuned on blurred, darkened and hazy validation tiles.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import DAMAGE_CLASSES

FOLD_COUNT = 10
FEATURE_PENALTY, PROBABILITY_PENALTY, BIAS_PENALTY = 0.2, 3.0, 1.0
PROBABILITY_ONLY_PENALTY = 0.3  # replaces PROBABILITY_PENALTY if there are no features
ADJACENT_CLASS_CORRELATION = 0.8  # prior correlation of weights: evidence of major damage also indicates minor damage
CLASS_COUNT_SMOOTHING = 5  # added to each class's label count before rare classes are upweighted
ITERATION_COUNT = 25
MAX_LABEL_COUNT = 5000  # additional labels increase the fit time with a negligible effect on the coefficients
MIN_CLASS_SUPPORT = 3  # the F1 of a class with fewer labels is too noisy
BOOTSTRAP_COUNT = 2000

type FloatArray = NDArray[np.float32]
type IndexArray = NDArray[np.intp]


@dataclass(frozen=True)
class Predictors:
    """The inputs of the logistic regression for each building."""

    design_matrix: FloatArray  # standardized features, centered log-probabilities and a bias column
    penalties: FloatArray  # the L2 penalty on each column's weights
    log_prior: FloatArray  # the model's log-probabilities

    @classmethod
    def from_features(cls, features: NDArray, probabilities: NDArray) -> "Predictors":
        """Build the design matrix.

        Args:
            features: Per-building features of shape (buildings, features). It may have no columns.
            probabilities: The model's class probabilities, of shape (buildings, 4).

        Returns:
            The predictors.
        """
        building_count, feature_count = features.shape
        log_prior = np.log(probabilities + 1e-4, dtype=np.float32)
        design_matrix = np.ones((building_count, feature_count + len(DAMAGE_CLASSES) + 1), np.float32)
        standardized_features = design_matrix[:, :feature_count]
        standardized_features[:] = features
        standardized_features -= standardized_features.sum(0) / max(building_count, 1)
        feature_std = np.sqrt(
            np.einsum("nd,nd->d", standardized_features, standardized_features) / max(building_count, 1)
        )
        standardized_features /= (feature_std + 1e-3 * feature_std.max(initial=1e-6)) * np.sqrt(feature_count)
        design_matrix[:, feature_count:-1] = (log_prior - log_prior.mean(1, keepdims=True)) / len(DAMAGE_CLASSES)
        probability_penalty = PROBABILITY_PENALTY if feature_count else PROBABILITY_ONLY_PENALTY
        penalties = np.repeat(
            [FEATURE_PENALTY, probability_penalty, BIAS_PENALTY], [feature_count, len(DAMAGE_CLASSES), 1]
        )
        return cls(design_matrix, penalties.astype(np.float32), log_prior)

    @property
    def has_features(self) -> bool:
        return self.design_matrix.shape[1] > len(DAMAGE_CLASSES) + 1


def cross_fit_probabilities(predictors: Predictors, labeled_indices: IndexArray, labels: IndexArray) -> FloatArray:
    """Fit the classifier with cross-validation, and predict every building.

    Args:
        predictors: The inputs for every building.
        labeled_indices: The indices of the labeled buildings. At most `MAX_LABEL_COUNT` of them are used.
        labels: The class of each labeled building, from 0 to 3.

    Returns:
        Class probabilities of shape (buildings, 4). Those of labeled buildings are out-of-fold predictions.
    """
    shuffled_indices = np.random.default_rng(0).permutation(len(labeled_indices))[:MAX_LABEL_COUNT]
    labeled_indices, labels, fold_indices = (
        labeled_indices[shuffled_indices],
        labels[shuffled_indices],
        np.arange(len(shuffled_indices)) % FOLD_COUNT,
    )
    class_weights = (np.bincount(labels)[labels] + CLASS_COUNT_SMOOTHING) ** -0.5
    # Column `FOLD_COUNT` holds out no fold; its coefficients predict the unlabeled buildings.
    sample_weights = (fold_indices[:, None] != np.arange(FOLD_COUNT + 1)) * (class_weights / class_weights.mean())[
        :, None
    ]
    fold_coefficients = _fit_coefficients(predictors, labeled_indices, labels, sample_weights.astype(np.float32))
    logit_offsets = predictors.design_matrix @ fold_coefficients[:, FOLD_COUNT]
    logit_offsets[labeled_indices] = np.einsum(
        "nd,dng->ng", predictors.design_matrix[labeled_indices], fold_coefficients[:, fold_indices]
    )
    return _compute_softmax(predictors.log_prior + logit_offsets)


def _fit_coefficients(
    predictors: Predictors, labeled_indices: IndexArray, labels: IndexArray, sample_weights: FloatArray
) -> FloatArray:
    """Fit one model per column of `sample_weights`, by Newton steps on Böhning's bound with momentum.

    The result has the shape (predictors, fits, classes).
    """
    design_matrix, log_prior, penalties = (
        predictors.design_matrix[labeled_indices],
        predictors.log_prior[labeled_indices, None],
        predictors.penalties,
    )
    one_hot_labels = np.eye(len(DAMAGE_CLASSES), dtype=np.float32)[labels, None]
    inverse_hessian = np.linalg.inv(
        0.5 * (design_matrix.T * sample_weights.max(1)) @ design_matrix + np.diag(penalties)
    )
    mixing_matrix, logit_shape = _compute_mixing_matrix(), (-1, sample_weights.shape[1], len(DAMAGE_CLASSES))
    coefficients = lookahead_coefficients = np.zeros((len(penalties), logit_shape[1] * logit_shape[2]), np.float32)
    for iteration in range(ITERATION_COUNT):
        logits = log_prior + (design_matrix @ lookahead_coefficients).reshape(logit_shape) @ mixing_matrix
        residuals = ((_compute_softmax(logits) - one_hot_labels) * sample_weights[..., None]) @ mixing_matrix.T
        gradient = (
            design_matrix.T @ residuals.reshape(len(design_matrix), -1) + penalties[:, None] * lookahead_coefficients
        )
        previous_coefficients, coefficients = coefficients, lookahead_coefficients - inverse_hessian @ gradient
        lookahead_coefficients = coefficients + iteration / (iteration + 3) * (coefficients - previous_coefficients)
    return coefficients.reshape(logit_shape) @ mixing_matrix


def _compute_mixing_matrix() -> FloatArray:
    """Return the matrix that correlates the weights of ordinal classes. Its norm is 1, so Böhning's bound holds."""
    class_ranks = np.arange(len(DAMAGE_CLASSES))
    centering_matrix = np.eye(len(class_ranks)) - 1 / len(
        class_ranks
    )  # softmax is invariant to a constant logit offset
    eigenvalues, eigenvectors = np.linalg.eigh(
        centering_matrix @ ADJACENT_CLASS_CORRELATION ** np.abs(class_ranks[:, None] - class_ranks) @ centering_matrix
    )
    return (eigenvectors * np.sqrt(eigenvalues.clip(0) / eigenvalues.max())).T.astype(np.float32)


def _compute_softmax(logits: FloatArray) -> FloatArray:
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def compute_macro_f1(
    true_classes: IndexArray, predicted_classes: IndexArray, scored_classes: IndexArray | None = None
) -> float:
    """Compute the unweighted mean of per-class F1 scores.

    Args:
        true_classes: The true class of each building, from 0 to 3.
        predicted_classes: The predicted class of each building.
        scored_classes: The classes to average over. By default, those with at least `MIN_CLASS_SUPPORT` labels.

    Returns:
        The macro F1.
    """
    true_counts, predicted_counts, correct_counts = (
        np.bincount(classes, minlength=len(DAMAGE_CLASSES))
        for classes in (true_classes, predicted_classes, true_classes[true_classes == predicted_classes])
    )
    scored_classes = np.flatnonzero(true_counts >= MIN_CLASS_SUPPORT) if scored_classes is None else scored_classes
    return float(np.mean(2 * correct_counts[scored_classes] / (true_counts + predicted_counts)[scored_classes]))


def compute_gain_probability(
    true_classes: IndexArray, baseline_classes: IndexArray, candidate_classes: IndexArray
) -> float:
    """Estimate the probability that one classifier has a higher macro F1 than another, by a paired Bayesian bootstrap.

    Args:
        true_classes: The true class of each building, from 0 to 3.
        baseline_classes: The baseline's predicted class of each building.
        candidate_classes: The candidate's out-of-fold predicted class of each building.

    Returns:
        The fraction of the resamples in which the macro F1 of `candidate_classes` is higher.
    """
    joint_shape = (len(DAMAGE_CLASSES),) * 3
    joint_counts = np.bincount(
        np.ravel_multi_index((true_classes, baseline_classes, candidate_classes), joint_shape),
        minlength=np.prod(joint_shape),
    )
    resampled_counts = np.random.default_rng(0).gamma(
        joint_counts.reshape(joint_shape), size=(BOOTSTRAP_COUNT, *joint_shape)
    )
    is_scored = np.bincount(true_classes, minlength=len(DAMAGE_CLASSES)) >= MIN_CLASS_SUPPORT
    baseline_f1, candidate_f1 = (
        (
            np.einsum("nii->ni", confusion_matrices)[:, is_scored]
            / (confusion_matrices.sum(1) + confusion_matrices.sum(2))[:, is_scored]
        ).sum(1)
        for confusion_matrices in (resampled_counts.sum(3), resampled_counts.sum(2))
    )
    return float(np.mean(candidate_f1 > baseline_f1))
