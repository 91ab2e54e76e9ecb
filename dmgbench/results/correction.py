"""The records that `dmgbench correct` adds to `scene.json`, and the constants that it shares with the scene page."""

from pathlib import Path

from msgspec import Struct

from dmgbench.core.damage_classes import DAMAGE_CLASSES, Damage

SAMPLE_CSV = "sample.csv"
REFIT_NPZ = "refit.npz"
NOT_A_BUILDING, CANNOT_TELL = "not-a-building", "cannot-tell"  # the label values that are not damage classes
BY_MODEL, BY_REFIT, BY_LABEL = "model", "refit", "label"  # the values of a building's `graded_by` attribute
# Indexed by label code. The code of a damage class is its `Damage` value, and 0 means unlabeled.
LABEL_VALUES = ("", *(damage_class.label for damage_class in DAMAGE_CLASSES), NOT_A_BUILDING, CANNOT_TELL)

# The minimum damage class that each field of `Estimates` counts.
MIN_CLASS_BY_ESTIMATE = {
    "damaged": Damage.MINOR_DAMAGE,
    "major_or_worse": Damage.MAJOR_DAMAGE,
    "destroyed": Damage.DESTROYED,
}


def get_saved_labels_path(output_directory: Path, job_digest: str) -> Path:
    """Return the path of a run's saved labels.

    Args:
        output_directory: The scene's output directory.
        job_digest: The run's `SceneResult.job`, which makes the file name unique to the run.

    Returns:
        The path of the CSV file.
    """
    return output_directory / f"labels-{job_digest}.csv"


class Estimate(Struct, frozen=True, kw_only=True):
    count: int
    interval: tuple[int, int]  # 95% confidence interval of `count`


class Estimates(Struct, frozen=True, kw_only=True):
    """Estimated true counts among the assessed buildings, based only on the random sample."""

    damaged: Estimate  # minor damage or worse
    major_or_worse: Estimate
    destroyed: Estimate
    buildings: int  # number of assessed buildings
    sampled: int  # number of those in the random sample
    undecided: int  # number of sampled buildings skipped or labeled "cannot-tell"; the interval allows any class
    more_to_halve: int | None  # additional labels needed to halve the interval of `damaged`; None if unattainable


class ModelAccuracy(Struct, frozen=True, kw_only=True):
    """The accuracy of the model's original damage classes, measured against the labels."""

    confusion: list[list[int]]  # rows: labeled DMG-0..3, then not a building; columns: predicted DMG-0..3
    precision: float | None  # for minor damage or worse; None if the denominator is 0
    recall: float | None


class RefitSummary(Struct, frozen=True, kw_only=True):
    """The cross-validation result of the refitted classifier."""

    kept: bool  # whether the refit significantly improved the F1 and was applied
    on_features: bool  # False if the refit used only the model's probabilities
    model_f1: float  # macro F1 over the labeled classes
    refit_f1: float  # cross-validated macro F1 over the same classes


class Correction(Struct, frozen=True, kw_only=True):
    labels: int  # number of labeled buildings, over all label files
    chosen: int  # number of those outside the random sample
    cannot_tell: int  # number of buildings labeled "cannot-tell"
    check: ModelAccuracy
    refit: RefitSummary | None  # None if the labels are fewer than `FOLD_COUNT`, or are all damaged or all undamaged
    regraded: int  # number of unlabeled buildings whose class the refit changed
    model_classes: dict[str, int]  # `totals.classes` before correction
    warnings: list[str]
