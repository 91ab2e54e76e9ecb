"""The measured errors of each bundled checkpoint on unseen disasters, for the warning on unchecked maps."""

from pathlib import Path

import msgspec
from msgspec import Struct


class EventErrors(Struct, frozen=True):
    """Results for minor damage or worse, as `eval` reports them."""

    predicted_count: int
    true_count: int
    damaged_f1: float


def read_measured_errors(weights_sha256: str | None) -> dict[str, EventErrors]:
    """Look up the measured errors of a checkpoint.

    Args:
        weights_sha256: Checksum of the weights, from the model card.

    Returns:
        The errors by event title, or an empty dict if these weights have not been measured.
    """
    toml_bytes = Path(__file__).with_suffix(".toml").read_bytes()
    return msgspec.toml.decode(toml_bytes, type=dict[str, dict[str, EventErrors]]).get(weights_sha256 or "", {})
