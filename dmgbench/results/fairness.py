"""The fairness metrics of Zhang et al. 2022, and the result records of `fairness` and `adapt`."""

from msgspec import Struct

from dmgbench.results.base import ConfusionCounts, Result

FAIRNESS_METRIC_NAMES = ("mean_iou", "class_std", "worst", "bottom_30", "top_30")


class FairnessMetrics(Struct, frozen=True, kw_only=True):
    """Statistics of the IoUs of the classes that occur in the ground truth."""

    mean_iou: float
    class_std: float
    worst: float  # minimum IoU
    bottom_30: float  # mean IoU of the lowest 30% of the classes
    top_30: float  # mean IoU of the highest 30% of the classes
    intervals: dict[str, tuple[float, float]] = {}  # 95%, from a bootstrap over tiles; empty with too few tiles


class GroupFairness(FairnessMetrics, frozen=True, kw_only=True):
    tiles: int
    class_iou: dict[str, float | None]  # None if the class is absent from the group's ground truth


class FairnessGap(FairnessMetrics, frozen=True, kw_only=True):
    """The first group's metrics minus the second group's metrics."""

    first: str
    second: str
    percent: dict[str, float | None]  # relative to the larger value; None if the values are equal
    within_noise: bool | None  # True if the mean IoU gap is not statistically significant; None with too few tiles


class FairnessBlock(Struct, frozen=True, kw_only=True):
    """The fairness metrics for one grouping of the tiles.

    Attributes:
        by: The name of the grouping.
        union: The metrics over all groups, or None if no group has a labeled pixel.
        gap: The gap between two groups, or the worst minus the best of more than two. None for a single group.
        worst_served: The group with the lowest mean IoU, if there are at least two.
        unlabelled_groups: The groups that are excluded because their ground truth has none of the classes.
        dense_share: When grouping by density, the minimum fraction of building pixels in a dense tile.
    """

    by: str
    groups: dict[str, GroupFairness]
    union: GroupFairness | None
    gap: FairnessGap | None
    worst_served: str | None
    unlabelled_groups: list[str] = []
    dense_share: float | None = None

    def __post_init__(self) -> None:
        if self.worst_served not in (None, *self.groups):
            raise ValueError(f"worst_served is {self.worst_served!r}, expected one of {list(self.groups)}")


class ClassCounts(Struct, frozen=True, kw_only=True):
    name: str
    group: str
    hits: list[ConfusionCounts]  # the confusion counts of each class


class FairnessResult(Result, frozen=True, kw_only=True, tag="fairness"):
    data: str
    synthetic: bool
    model: str  # a checkpoint, or a directory of predictions
    groups: dict[str, GroupFairness]
    union: GroupFairness | None
    gap: FairnessGap | None
    worst_served: str | None
    unlabelled_groups: list[str]
    left_out: dict[str, int]  # number of excluded tiles, by reason
    classes: list[str]
    tile_counts: list[ClassCounts]

    def __post_init__(self) -> None:
        self.block  # noqa: B018 (constructing the block validates it)

    @property
    def block(self) -> FairnessBlock:
        return FairnessBlock(
            by="group",
            groups=self.groups,
            union=self.union,
            gap=self.gap,
            worst_served=self.worst_served,
            unlabelled_groups=self.unlabelled_groups,
        )


class LandSettings(Struct, frozen=True, kw_only=True):
    """Training settings of a land cover fairness study.

    The defaults are from Zhang et al. 2022, except `crop`, which is from the LoveDA reference code.

    Attributes:
        steps: The number of training steps.
        backbone: The name of the backbone.
        crop: The side of a training crop, in pixels.
        batch: The batch size.
        pretrained: Whether to initialize the backbone with pretrained weights.
    """

    steps: int = 15_000
    backbone: str = "resnet50"
    crop: int = 512
    batch: int = 8
    pretrained: bool = True

    @property
    def identity(self) -> dict[str, object]:
        return {
            "steps": self.steps,
            "backbone": self.backbone,
            "crop": self.crop,
            "batch": self.batch,
            "pretrained": self.pretrained,
        }


class StudyRow(Struct, frozen=True, kw_only=True):
    name: str
    checkpoints: list[str]  # relative to the study directory; Task C has one for each direction
    fairness: FairnessBlock
    tile_counts: list[ClassCounts]


class FairnessStudyResult(Result, frozen=True, kw_only=True, tag="fairness-study"):
    study: str
    data: str
    synthetic: bool
    protocol: str  # describes the training and evaluation tiles
    settings: LandSettings
    rows: list[StudyRow]


class AdaptResult(Result, frozen=True, kw_only=True, tag="adapt"):
    data: str
    synthetic: bool
    model: str
    event: str
    method: str
    tiles: list[str]  # the tiles whose images were used for adaptation, without their labels
    trained_on_event: bool
    settings: dict[str, float]
    checkpoint: str
