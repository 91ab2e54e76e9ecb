"""The `scene.json` record of a scene run, and the names of the other output files."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from dmgbench.core.damage_classes import BUILDING_CLASSES, Damage
from dmgbench.core.identity import IdentityText, serialize_record
from dmgbench.core.model_metadata import ModelCard
from dmgbench.results.base import Count, Result
from dmgbench.results.correction import Correction, Estimates
from dmgbench.results.validation_findings import ValidationFinding

SCENE_JSON = "scene.json"
DAMAGE_TIF = "damage.tif"
BUILDINGS_GPKG = "buildings.gpkg"
BUILDINGS_GEOJSON = "buildings.geojson"
DISTRICTS_CSV = "districts.csv"
DISTRICTS_GEOJSON = "districts.geojson"
WITHOUT_FOOTPRINT_GEOJSON = "without-footprint.geojson"
PRE_PREVIEW = "pre.jpg"
POST_PREVIEW = "post.jpg"

DAMAGE_NODATA = 255  # the value in damage.tif of pixels that could not be assessed
DEFAULT_SAMPLE_SEED = 2019  # the seed of every run whose record has none

_LABEL_PATTERN = "|".join(damage.label for damage in Damage)
type _Label = Annotated[str, Meta(pattern=f"^({_LABEL_PATTERN})$")]
type _SideLength = Annotated[int, Meta(gt=0, lt=2**31)]
type _LonLat = tuple[float, Annotated[float, Meta(ge=-90, le=90)]]


class DamageCounts(Struct, frozen=True, kw_only=True):
    """Building counts by damage class. Each building is counted in exactly one class."""

    classes: Annotated[dict[_Label, Count], Meta(min_length=5)]  # by `Damage.label`, including not-assessed
    not_assessed: dict[str, int]  # by reason; reasons that do not occur are omitted

    @classmethod
    def from_building_counts(cls, building_counts: Mapping[tuple[str, str | None], int]) -> "DamageCounts":
        """Aggregate building counts by class and by reason.

        Args:
            building_counts: The number of buildings for each `(damage label, reason or None)` pair.

        Returns:
            The aggregated counts.
        """
        counts_by_label: Counter[str] = Counter()
        for (label, _), building_count in building_counts.items():
            counts_by_label[label] += building_count
        counts_by_reason = {reason: building_count for (_, reason), building_count in building_counts.items() if reason}
        return cls(
            classes={damage.label: counts_by_label[damage.label] for damage in BUILDING_CLASSES},
            not_assessed=dict(sorted(counts_by_reason.items())),
        )

    @property
    def assessed_count(self) -> int:
        return self.building_count - self.classes[Damage.NOT_ASSESSED.label]

    @property
    def building_count(self) -> int:
        return sum(self.classes.values())

    def get_fraction(self, damage_class: Damage) -> float | None:
        """Return the fraction of all buildings, assessed or not, that are in a class.

        Args:
            damage_class: Class whose count is the numerator.

        Returns:
            The fraction, or None if there are no buildings.
        """
        return self.classes[damage_class.label] / self.building_count if self.building_count else None

    def get_assessed_fraction(self, damage_class: Damage) -> float | None:
        """Return the fraction of the assessed buildings that are in a class.

        Args:
            damage_class: Class whose count is the numerator; one of DMG-0..3.

        Returns:
            The fraction, or None if no building was assessed.
        """
        return self.classes[damage_class.label] / self.assessed_count if self.assessed_count else None


class DistrictRow(Struct, frozen=True, kw_only=True):
    district_id: int | None  # 1-based index in the districts file; None for buildings outside every district
    name: str
    imaged_share: float | None  # fraction of the district's area that is inside both scenes
    seen_share: float | None = None  # fraction of the district's area that is free of cloud and nodata in both scenes
    counts: DamageCounts
    without_footprint: DamageCounts | None = None  # as in `SceneResult`
    estimates: Estimates | None = None


class SceneInput(Struct, frozen=True, kw_only=True):
    path: str
    files: int  # file count
    crs: str
    metres_per_pixel: float
    dtype: str
    bands: tuple[int, ...]  # 1-based indices of the red, green and blue bands
    dates: list[str] = []  # sorted acquisition dates, such as 2023-02-06
    dated_by: str | None = None  # date source: option, stac, tag, path, or saved (the file date, possibly of export)
    credit: str | None = None
    cloud_masks: list[str] = []

    @property
    def date_label(self) -> str | None:
        """The acquisition date or date range for display, or None if it is unknown."""
        if not self.dates:
            return None
        date_range = self.dates[0] if len(self.dates) == 1 else f"{self.dates[0]} to {self.dates[-1]}"
        return f"{date_range} (the file's date)" if self.dated_by == "saved" else date_range


class GridRecord(Struct, frozen=True, kw_only=True):
    crs: str
    width: _SideLength
    height: _SideLength
    metres_per_pixel: Annotated[float, Meta(gt=0, lt=2**31)]
    bounds: tuple[float, float, float, float]  # left, bottom, right, top in `crs`
    corners_lon_lat: Annotated[list[_LonLat], Meta(min_length=4, max_length=4)]  # clockwise from the top left


class SceneOffset(Struct, frozen=True, kw_only=True):
    """Translation of the post scene relative to the pre scene, or to the footprints if there is no pre scene."""

    east_m: float
    north_m: float
    spread_m: float  # median distance between a patch's offset and this offset
    patches: int  # number of matched patches
    corrected: bool

    @property
    def identity(self) -> IdentityText:
        return serialize_record(
            "Offset",
            {
                "east_m": self.east_m,
                "north_m": self.north_m,
                "spread_m": self.spread_m,
                "patches": self.patches,
                "corrected": self.corrected,
            },
        )


class Coverage(Struct, frozen=True, kw_only=True):
    seen_km2: float  # visible area
    hidden_km2: dict[str, float]  # occluded area, by reason
    unread_km2: float = 0  # skipped area: far from the footprints, or without buildings in the pre scene


class PostAcquisition(Struct, frozen=True, kw_only=True):
    """One post scene, and how the run used it."""

    name: str  # the value of the buildings' `post_scene` attribute
    scene: SceneInput
    read: bool  # False if no building required it
    offset: SceneOffset | None = None
    left_out: list[str] = []  # the validation findings for which it was excluded
    buildings: Count = 0  # number of buildings classified from it
    post_only: Count = 0  # number of those that had no pre image


def build_output_metadata(
    model_card: ModelCard,
    pre_scene: SceneInput | None,
    post_scenes: Sequence[SceneInput],
    title: str | None,
    run_date: str | None,
) -> dict[str, str]:
    """Build the provenance metadata that output files embed, so that they can be distributed without `scene.json`.

    Args:
        model_card: Metadata of the model that produced the output.
        pre_scene: The pre scene, or None in a post-only run.
        post_scenes: The post scenes that were used.
        title: The value of `--title`, if any.
        run_date: The time of the run, if known.

    Returns:
        The metadata by key. Unknown values are omitted.
    """
    scenes = [pre_scene, *post_scenes] if pre_scene else post_scenes
    metadata = {
        "title": title,
        "pre_date": pre_scene.date_label if pre_scene else None,
        "post_date": ", ".join(
            dict.fromkeys(post_scene.date_label for post_scene in post_scenes if post_scene.date_label)
        ),
        "imagery_credit": "; ".join(dict.fromkeys(scene.credit for scene in scenes if scene.credit)),
        "run_date": run_date,
        "model": model_card.name,
        "weights_licence": model_card.licence,
    }
    return {name: value for name, value in metadata.items() if value}


class SceneResult(Result, frozen=True, kw_only=True, tag="scene"):
    """The contents of `scene.json`. See docs/result-files.md for the fields."""

    model: ModelCard
    pre: SceneInput | None  # None if the footprints were classified from the post scenes only
    post: SceneInput  # the latest post scene that passed validation
    passes: list[PostAcquisition] = []  # every post acquisition, latest first
    post_only: Count = 0  # number of buildings classified without a pre image
    footprints: str | None  # None if the model detected the buildings
    grid: GridRecord
    offset: SceneOffset | None  # None if it could not be measured
    coverage: Coverage
    totals: DamageCounts
    districts: list[DistrictRow]
    without_footprint: DamageCounts | None = None  # detected buildings that have no footprint; excluded from `totals`
    without_footprint_sampled: bool = False  # whether `without_footprint` is estimated from a sample
    footprints_left_out: Count = 0  # number of footprints in a regional file that do not intersect the scene
    warnings: list[str]
    forced: list[ValidationFinding] = []  # the validation findings that --force overrode
    windows: int
    windows_resumed: int
    skipping: bool = False  # whether the post scene was skipped where the pre scene has no buildings
    seconds: float
    job: str = ""  # a digest of the inputs, the options and the model
    sample_seed: Annotated[int, Meta(ge=0)] = DEFAULT_SAMPLE_SEED  # determines the order of the random sample
    title: str | None = None
    page_fields: list[str] = []  # the footprint attributes that report.html embeds
    run_date: str | None = None  # in UTC, as 2023-02-08T09:30:00Z
    chosen: list[str] = []  # messages about excluded imagery and acquisition conditions
    correction: Correction | None = None  # None if `dmgbench correct` has not run
    estimates: Estimates | None = None  # None until a random sample is labeled

    @property
    def post_scenes(self) -> list[SceneInput]:
        return select_used_post_scenes(self.passes) or [self.post]


def select_used_post_scenes(acquisitions: Sequence[PostAcquisition]) -> list[SceneInput]:
    """Select the post scenes that were read and passed validation.

    Args:
        acquisitions: All post acquisitions of a run.

    Returns:
        Their scenes, in the same order.
    """
    return [acquisition.scene for acquisition in acquisitions if acquisition.read and not acquisition.left_out]
