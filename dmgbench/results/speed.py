"""The result records of `speed`."""

from typing import Annotated

from msgspec import Meta, Struct

from dmgbench.core.model_metadata import ModelCard
from dmgbench.results.base import Count, Hardware, Result
from dmgbench.results.provenance import ModelProvenance

type Duration = Annotated[float, Meta(gt=1e-12, lt=1e9)]  # in seconds


class ResourceUsage(Struct, frozen=True):
    """The resource usage of a timed run. None means that a value was not measured."""

    peak_memory_bytes: int | None = None
    peak_gpu_bytes: int | None = None
    gpu_utilisation: float | None = None
    gpu_watts: float | None = None


class Timing(Struct, frozen=True, kw_only=True):
    """The throughput of one model in one timing mode."""

    model: str
    mode: str
    pixels_per_second: Annotated[float, Meta(gt=1e-3, lt=1e15)] | None = None  # median; None if `error` is set
    error: str | None = None
    card: ModelCard | None = None
    random_weights: bool = False
    seconds: list[Duration] = []
    warm_up_seconds: list[float] = []
    pixels_per_sample: Count = 0
    batch_size: int = 1
    workers: int | None = None  # the number of worker processes in `pipeline` mode
    compiled: bool = False
    skipping: bool = False  # whether regions without buildings were skipped, which makes throughput data-dependent
    spread: float | None = None  # interquartile range (IQR) divided by the median
    noisy: bool = False
    extrapolated_from_px: int | None = None  # the reduced image side that was timed to stay within the time budget
    stage_seconds_per_megapixel: dict[str, float] = {}
    gmac_per_pair: float | None = None
    usage: ResourceUsage = ResourceUsage()
    joules_per_megapixel: float | None = None
    seconds_per_1000_km2: float | None = None
    cost_per_1000_km2: float | None = None
    compile_seconds: float = 0  # compile time during the warm-up; excluded from the time budget
    latency_seconds: list[Duration] = []  # from the start of a pair, or of its batch, to its output
    latency_p50_seconds: float | None = None
    latency_p99_seconds: float | None = None
    provenance: ModelProvenance | None = None  # set for a user's callable or script


class SpeedResult(Result, frozen=True, kw_only=True, tag="speed"):
    hardware: Hardware
    data: str | None  # None for synthetic pairs
    synthetic: bool
    size: tuple[int, int]  # height and width of a pair
    price_per_hour: float | None = None
    results: Annotated[list[Timing], Meta(min_length=1)]
    tile_names: list[str] = []  # the pairs that were taken from `data`
    images_sha256: str | None = None  # the content hash of the images in `tile_names`
    machine_name: str | None = None  # the user's name for the machine
    suite: str | None = None  # the name of the suite that produced the result
    dataset: str | None = None  # the dataset's name in that suite
