"""The timing modes of `speed`. Measurements from different modes are not comparable."""

from typing import NamedTuple


class TimingMode(NamedTuple):
    description: str
    realism_rank: int  # recommendations use the highest-ranked mode, which is closest to production use


NETWORK, PIPELINE, COLD = "network", "pipeline", "cold"
TIMING_MODES = {
    NETWORK: TimingMode("the network alone, warm, without reading or writing files", realism_rank=1),
    PIPELINE: TimingMode("from image files to mask files, warm", realism_rank=2),
    COLD: TimingMode("with a fresh process for each pair", realism_rank=0),
}
