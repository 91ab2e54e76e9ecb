"""The labels of a run's buildings, and the rule that merges them: the newest label of a building applies."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class BuildingLabels:
    """One optional label for each building, in `building_id` order.

    Attributes:
        codes: Index into `LABEL_VALUES`, which is 0 for a building without a label.
        times_ms: Unix time of the label.
        has_explicit_timestamp: False if `times_ms` is only the modification time of the label's file.
        is_sample_label: Whether the building was labeled as a row of the random sample. A later label retains this.
        source_checksums: Checksum of the file name and the code of the last label that was read without a timestamp,
            or 0. A later label with a timestamp retains this.
    """

    codes: NDArray[np.uint8]
    times_ms: NDArray[np.int64]
    has_explicit_timestamp: NDArray[np.bool_]
    is_sample_label: NDArray[np.bool_]
    source_checksums: NDArray[np.int64]

    @classmethod
    def create_empty(cls, building_count: int) -> Self:
        """Create labels in which every building is unlabeled.

        Args:
            building_count: Length of each array.

        Returns:
            Labels whose arrays are all zero.
        """
        return cls(*(np.zeros(building_count, dtype) for dtype in (np.uint8, np.int64, bool, bool, np.int64)))

    def merge(self, incoming_labels: "BuildingLabels") -> "BuildingLabels":
        """Merge the labels of another file.

        Args:
            incoming_labels: Labels for the same buildings.

        Returns:
            The newest label of each building. If both have the same time, `incoming_labels` is an edited copy,
            and applies.
        """
        is_changed = incoming_labels.codes != self.codes
        # An unchanged checksum identifies a row of a re-saved file, which must not override a newer label.
        has_checksum = incoming_labels.source_checksums != 0
        is_repeated = has_checksum & (incoming_labels.source_checksums == self.source_checksums)
        is_applied = (
            (incoming_labels.codes > 0)
            & (incoming_labels.times_ms >= self.times_ms)
            & ((is_changed & ~is_repeated) | incoming_labels.has_explicit_timestamp)
        )
        incoming_times_ms = incoming_labels.times_ms + (is_changed & (incoming_labels.times_ms == self.times_ms))
        return BuildingLabels(
            np.where(is_applied, incoming_labels.codes, self.codes),
            np.where(is_applied, incoming_times_ms, self.times_ms),
            is_applied | self.has_explicit_timestamp,
            self.is_sample_label | incoming_labels.is_sample_label,
            np.where(has_checksum, incoming_labels.source_checksums, self.source_checksums),
        )
