"""The result records of `eval`."""

from typing import Annotated

from msgspec import Meta, Struct

from dmgbench.core.model_metadata import ModelCard, ModelSpec
from dmgbench.results.base import ConfusionCounts, Count, Fraction, Hardware, Interval, Result
from dmgbench.results.fairness import FairnessBlock
from dmgbench.results.provenance import ModelProvenance

METRIC_NAMES = ("bld_1", "dmg_0", "dmg_1", "dmg_2", "dmg_3", "dmg_mean", "score")
_CLASS_COUNT_CONSTRAINT = Meta(min_length=5, max_length=5)
type _ClassName = Annotated[str, Meta(pattern="^(bld_1|dmg_[0-3])$")]


class TileCounts(Struct, frozen=True, kw_only=True):
    """The confusion counts of one tile, from which all scores are computed."""

    name: str
    event: str
    pixels: Annotated[int, Meta(gt=0, le=2**48)]
    building_pixels: ConfusionCounts
    # Pixel counts. Rows are the true DMG-0..3. Columns are no predicted class, then the predicted DMG-0..3.
    confusion: Annotated[list[Annotated[list[Count], _CLASS_COUNT_CONSTRAINT]], Meta(min_length=4, max_length=4)]
    buildings: Annotated[
        list[ConfusionCounts], _CLASS_COUNT_CONSTRAINT
    ]  # object counts for localization, then for DMG-0..3
    unclassified_pixels: Count
    label_source: str  # "targets" or "json"


class SupportedScore(Struct, frozen=True, kw_only=True):
    """The score over the damage classes that have enough ground truth buildings."""

    classes: list[_ClassName]
    dmg_mean: Fraction
    score: Fraction
    interval: tuple[Fraction, Fraction] | None


class Scores(Struct, frozen=True, kw_only=True):
    """Pixel F1 scores, as computed by the official xView2 scorer.

    Attributes:
        bld_1: The localization F1.
        dmg_mean: The harmonic mean of `dmg_0` to `dmg_3`.
        score: The xView2 score, `0.3 * bld_1 + 0.7 * dmg_mean`.
        dmg_mean_present: The harmonic mean over the classes that occur in the ground truth.
        tiles: The number of tiles.
        support: The number of ground truth pixels for `bld_1` and each damage class.
        intervals: 95% confidence intervals from a bootstrap over tiles. Empty for a single tile.
        building_f1: The object F1 for `bld_1` and each damage class.
        seen: For an event, whether it is in the model's training set, if known.
        damaged_f1: The binary F1 of minor damage or worse against no damage.
        supported: The supported score. It is set only if an absent or rare class makes `score` degenerate.
    """

    bld_1: Fraction
    dmg_0: Fraction
    dmg_1: Fraction
    dmg_2: Fraction
    dmg_3: Fraction
    dmg_mean: Fraction
    score: Fraction
    dmg_mean_present: Fraction | None
    tiles: int
    support: Annotated[dict[_ClassName, Count], _CLASS_COUNT_CONSTRAINT]
    predicted_building_pixels: Count
    intervals: dict[str, tuple[Fraction, Fraction]]
    building_f1: dict[str, float | None]
    seen: bool | None = None
    damaged_f1: Fraction | None = None
    supported: SupportedScore | None = None

    @property
    def ranking_score(self) -> float:
        return (self.supported or self).score

    @property
    def ranking_interval(self) -> Interval | None:
        return self.supported.interval if self.supported else self.intervals.get("score")


class DegradedScores(Scores, frozen=True, kw_only=True):
    kind: str
    level: Annotated[int, Meta(ge=1, le=3)]
    setting: str


class BuildingCounts(Struct, frozen=True, kw_only=True):
    """Building counts indexed by `Damage` value: unclassified, then DMG-0..3."""

    true: Annotated[list[Count], _CLASS_COUNT_CONSTRAINT]
    predicted: Annotated[list[Count], _CLASS_COUNT_CONSTRAINT]
    false: Annotated[list[Count], _CLASS_COUNT_CONSTRAINT]  # the predicted buildings that are false positives


class ConfidenceBin(Struct, frozen=True):
    buildings: Count
    confidence: Fraction  # mean confidence of the buildings in the bin
    accuracy: Fraction


class Calibration(Struct, frozen=True, kw_only=True):
    ece: Fraction  # expected calibration error
    buildings: Annotated[int, Meta(gt=0, le=2**48)]
    bins: list[ConfidenceBin]


class ModelScores(Struct, frozen=True, kw_only=True):
    model: str
    tiles: int
    overall: Scores
    events: dict[str, Scores]
    tile_counts: Annotated[list[TileCounts], Meta(min_length=1)]
    trained_tiles_scored: int = 0
    card: ModelCard | None = None
    spec: ModelSpec | None = None
    fairness: list[FairnessBlock] = []
    predictions: str | None = None  # the directory of masks, if saved predictions were scored
    building_counts: dict[str, BuildingCounts] = {}  # by event
    calibration: Calibration | None = None
    robustness: list[DegradedScores] = []
    gallery_masks: dict[str, bytes] = {}  # PNG thumbnails of the masks of the best and worst tiles
    provenance: ModelProvenance | None = None  # set for a user's callable or script
    validation_policy: dict[str, bool | str] | None = None  # the fields of `ValidationPolicy`, if a model was run

    def __post_init__(self) -> None:
        if self.tiles != len(self.tile_counts) or {tile.event for tile in self.tile_counts} != self.events.keys():
            raise ValueError(f"tile_counts of {self.model} does not match the fields tiles and events")


class ScoreDifference(Struct, frozen=True, kw_only=True):
    difference: float
    interval: Interval | None  # None if there are too few tiles for a significance test
    within_noise: bool | None  # True if the difference is not statistically significant


class Comparison(ScoreDifference, frozen=True, kw_only=True):
    """The first model's score minus the second model's score, on the same tiles."""

    first: str
    second: str
    supported: ScoreDifference | None = None  # the difference of the supported scores, if they are set


class ModelFailure(Struct, frozen=True):
    model: str
    error: str


class TileHashes(Struct, frozen=True):
    """The SHA-256 digests of the files of one tile."""

    images: str | None  # None if the dataset has only labels
    labels: str


class EvalResult(Result, frozen=True, kw_only=True, tag="eval"):
    """The scores of one or more models on the same tiles.

    Attributes:
        images_sha256: The content hash of the scored tiles' images. None if the dataset has only labels, or if an
            older release wrote the result.
        labels_sha256: The content hash of their labels. None if an older release wrote the result.
        tile_hashes: The digests from which both content hashes are computed, by tile name.
        missing_events: The test events of `split` that have no scored tile. If there are any, the split is partial.
        limit: The value of `--limit`, if it excluded any tiles.
        unlabelled_tiles: The number of tiles that were skipped because they have no labels.
        machine_name: The user's name for the machine.
        suite: The name of the suite that produced the result.
        dataset: The dataset's name in that suite.
    """

    data: str
    synthetic: bool
    hardware: Hardware | None = None
    split: str | None = None
    trained_tiles_left_out: int = 0  # number of tiles excluded because they are in a model's training set
    unclassified: str = "counted for bld_1, left out of the damage scores"
    results: Annotated[list[ModelScores], Meta(min_length=1)]
    comparisons: list[Comparison] = []
    failures: list[ModelFailure] = []
    images_sha256: str | None = None
    labels_sha256: str | None = None
    tile_hashes: dict[str, TileHashes] = {}
    missing_events: list[str] = []
    limit: int | None = None
    unlabelled_tiles: int = 0
    machine_name: str | None = None
    suite: str | None = None
    dataset: str | None = None
