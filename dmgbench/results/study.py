"""The result records of `study`: the settings, tile counts and scores of each experiment."""

from typing import Annotated

from msgspec import Meta, Struct

from dmgbench.results.base import Result
from dmgbench.results.evaluation import Scores, TileCounts

STUDY_FILE = "study.json"


class Experiment(Struct, frozen=True, kw_only=True):
    """The result of one experiment in a study."""

    name: str
    title: str
    split: str
    damage_hazard: str | None = None
    quoted: dict[str, float] = {}  # the paper's metrics, keyed by `Scores` field name
    skipped: str | None = None  # the reason, if the dataset does not support the experiment
    training_tiles: int = 0
    damage_tiles: int = 0  # number of training tiles that supervise damage classification
    validation_tiles: int = 0
    test_tiles: int = 0
    steps: int = 0  # a shared localization stage counts only toward the first experiment that ran it
    seconds: float = 0  # training time; an estimate in a dry run
    cpu_seconds: float = 0
    checkpoint: str | None = None  # relative to the study directory
    scores: Scores | None = None
    tile_counts: list[TileCounts] = []


class StudyResult(Result, frozen=True, kw_only=True, tag="study"):
    study: str
    model: str
    data: str
    synthetic: bool
    dry_run: bool = False
    steps: int
    batch_size: int
    crop: int
    seed: int
    device: str
    labelled_pairs: int
    unlabelled_tiles: int  # number of tiles skipped because they have no labels
    experiments: Annotated[list[Experiment], Meta(min_length=1)]
