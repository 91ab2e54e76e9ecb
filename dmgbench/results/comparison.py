"""The result records of `compare`."""

from enum import StrEnum

from msgspec import Struct

from dmgbench.results.base import Interval, Result


class Verdict(StrEnum):
    REGRESSION = "regression"
    INCONCLUSIVE = "inconclusive"  # worse by more than the tolerance, but the interval is too wide to confirm it
    WITHIN_TOLERANCE = "within tolerance"
    IMPROVEMENT = "improvement"


class ScoreChange(Struct, frozen=True, kw_only=True):
    """The change of one metric of one model on one dataset."""

    model: str
    base_model: str
    dataset: str | None
    event: str | None  # None for all tiles
    metric: str
    base: float
    new: float
    difference: float  # new minus base
    interval: Interval | None  # None for a single tile
    verdict: Verdict | None = None  # set only for the overall score


class TimingChange(Struct, frozen=True, kw_only=True):
    """The change of the throughput of one model in one timing mode."""

    model: str
    base_model: str
    dataset: str | None
    mode: str
    base: float  # pixels per second
    new: float
    slowdown: float  # the relative increase in time; negative if the new result is faster
    interval: Interval | None  # None if either result has a single sample
    verdict: Verdict


class CompareResult(Result, frozen=True, kw_only=True, tag="compare"):
    max_score_drop: float
    max_slowdown: float
    confidence: float  # the confidence level of every interval
    regressed: bool
    scores: list[ScoreChange]
    timings: list[TimingChange]
    warnings: list[str]
