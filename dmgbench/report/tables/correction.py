"""Tables and text that evaluate a damage map against user labels, for the terminal and the scene page."""

from dmgbench.core.damage_classes import DAMAGE_CLASSES
from dmgbench.core.model_metadata import ModelCard
from dmgbench.models.measured_errors import read_measured_errors
from dmgbench.report.tables.table import Cell, NumberCell, Table, format_count, format_number
from dmgbench.results.correction import MIN_CLASS_BY_ESTIMATE, NOT_A_BUILDING, Correction, Estimate, Estimates

UNCHECKED_WARNING = (
    "Unchecked: these damage classes are a model's predictions, and a low count does not rule out damage."
)
ESTIMATE_NAMES = {"damaged": "Damaged (minor or worse)", "major_or_worse": "Major or worse", "destroyed": "Destroyed"}


def format_measured_errors(model_card: ModelCard) -> str:
    """Describe the errors that a model's weights made on unseen disasters.

    Args:
        model_card: Card whose weights checksum selects the measurements.

    Returns:
        One sentence with the per-event errors, or stating that no measurement exists.
    """
    clauses = [
        f"{errors.predicted_count} damaged buildings after {title}, where {errors.true_count} were "
        f"(F1 {errors.damaged_f1:.2f})"
        for title, errors in read_measured_errors(model_card.weights_sha256).items()
    ]
    if not clauses:
        return f"dmgbench has no measurement of the errors of {model_card.name} on unseen disasters."
    return f"On unseen disasters, {model_card.name} reported {', and '.join(clauses)}."


def build_label_confusion_table(correction: Correction) -> Table:
    """Build the confusion matrix of user labels against the model's predictions.

    Args:
        correction: Result of applying the labels.

    Returns:
        One row per label and one column per predicted damage class, with precision and recall in the notes.
    """
    label_check, class_labels = correction.check, [damage_class.label for damage_class in DAMAGE_CLASSES]
    labels = [*class_labels, NOT_A_BUILDING]
    rows: list[list[Cell]] = [
        [label, *map(format_count, row)] for label, row in zip(labels, label_check.confusion, strict=True)
    ]
    precision, recall = (
        format_number(fraction, "{:.0%}", "n/a") for fraction in (label_check.precision, label_check.recall)
    )
    notes = [f"Damage (minor or worse): precision {precision}, recall {recall}."]
    if correction.chosen:
        notes.append(f"Labels outside the random sample, which may bias these metrics: {correction.chosen:,}.")
    if correction.cannot_tell:
        notes.append(f"Excluded as 'cannot tell': {correction.cannot_tell:,}.")
    return Table(
        f"The model against your labels ({correction.labels:,})", ["label \\ model", *class_labels], rows, notes
    )


def format_refit_summary(correction: Correction) -> str:
    """Describe the outcome of refitting the classifier to the labels.

    Args:
        correction: Result of applying the labels.

    Returns:
        One sentence that states whether the refit was applied, with its cross-validated F1 if it was attempted.
    """
    if (refit := correction.refit) is None:
        return "The labels are too few or too one-sided for a refit, so the other buildings keep the model's classes."
    scores_text = f"mean class F1 {refit.model_f1:.2f} for the model, {refit.refit_f1:.2f} refitted"
    if refit.kept:
        return (
            f"The refit gains in cross-validation ({scores_text}), "
            f"and reclassifies {correction.regraded:,} other buildings."
        )
    return f"The refit shows no significant gain in cross-validation ({scores_text}), so it is not applied."


def build_estimates_table(estimates: Estimates) -> Table:
    """Build the table of true damage counts estimated from the random sample.

    Args:
        estimates: Estimates for the whole scene.

    Returns:
        One row per severity threshold, with the estimate and its 95% confidence interval.
    """
    rows = [
        [ESTIMATE_NAMES[estimate_name], *_format_count_and_interval(getattr(estimates, estimate_name))]
        for estimate_name in MIN_CLASS_BY_ESTIMATE
    ]
    notes = [
        f"From a random sample of {estimates.sampled:,} of the {estimates.buildings:,} assessed buildings. "
        "Excluded: undetected buildings, and those that the model could not assess."
    ]
    if estimates.undecided:
        notes.append(f"The intervals allow any damage class for {estimates.undecided:,} skipped or 'cannot tell'.")
    if estimates.more_to_halve:
        notes.append(f"About {estimates.more_to_halve:,} more rows of the sample would halve the interval of damaged.")
    elif estimates.undecided:
        notes.append("More rows would not halve the interval until those are labelled.")
    return Table("Estimated true counts", ["", "buildings", "95% interval"], rows, notes)


def build_district_estimates_table(district_estimates: list[tuple[str, Estimates]]) -> Table:
    """Build the table of estimated true damage counts per district.

    Args:
        district_estimates: Display name and estimates of each district, in row order.

    Returns:
        One row per district.
    """

    def format_estimate(estimate: Estimate) -> NumberCell:
        return NumberCell(estimate.count, "{} ({})".format(*_format_count_and_interval(estimate)))

    rows: list[list[Cell]] = [
        [
            district_name,
            format_count(estimates.buildings),
            format_count(estimates.sampled),
            *(format_estimate(getattr(estimates, estimate_name)) for estimate_name in MIN_CLASS_BY_ESTIMATE),
        ]
        for district_name, estimates in district_estimates
    ]
    columns = ["district", "assessed", "sampled", "damaged", "major or worse", "destroyed"]
    note = "Each district is estimated from its part of the sample, so the rows need not sum to the total."
    return Table("Estimated true counts by district (95% interval)", columns, rows, [note])


def _format_count_and_interval(estimate: Estimate) -> tuple[Cell, Cell]:
    return format_count(estimate.count), "{:,} to {:,}".format(*estimate.interval)
