"""The footprint attributes that the user selects for the page to display and search."""

import gzip
from collections.abc import Sequence
from typing import Any

import msgspec

from dmgbench.report.scene.features import Properties

MAX_TOTAL_BYTES = 3_000_000  # gzipped size of all fields, to keep the page below email attachment limits


class ExtraFields:
    """Accumulates the values of the selected fields. The page is shared, so it embeds no other fields."""

    def __init__(self, field_names: Sequence[str]) -> None:
        """Create an empty accumulator.

        Args:
            field_names: Columns of the buildings layer.
        """
        self._values_by_field: dict[str, list[str]] = {field_name: [] for field_name in field_names}

    def add_batch(self, batch_properties: list[Properties]) -> None:
        """Append the field values of a batch of buildings.

        Args:
            batch_properties: GeoJSON properties of each building.
        """
        for field_name, values in self._values_by_field.items():
            values.extend(_format_value(properties.get(field_name)) for properties in batch_properties)

    def extend(self, other: "ExtraFields") -> None:
        """Append the field values of another accumulator.

        Args:
            other: Accumulator of the subsequent buildings.
        """
        for field_name, values in other._values_by_field.items():
            self._values_by_field.setdefault(field_name, []).extend(values)

    def compress(self) -> tuple[dict[str, bytes], list[str]]:
        """Compress the fields that fit in `MAX_TOTAL_BYTES`. Fields whose names end in "id" have priority.

        Returns:
            A gzipped JSON list for each included field, and the names of the omitted fields.
        """
        gzip_by_field = {
            field_name: gzip.compress(msgspec.json.encode(values), 1, mtime=0)
            for field_name, values in self._values_by_field.items()
        }
        remaining_bytes, omitted_fields = MAX_TOTAL_BYTES, []
        for field_name in sorted(
            gzip_by_field,
            key=lambda field_name: (not field_name.lower().endswith("id"), len(gzip_by_field[field_name])),
        ):
            if len(gzip_by_field[field_name]) <= remaining_bytes:
                remaining_bytes -= len(gzip_by_field[field_name])
            else:
                omitted_fields.append(field_name)
        return {
            field_name: content for field_name, content in gzip_by_field.items() if field_name not in omitted_fields
        }, omitted_fields


def _format_value(value: Any) -> str:
    """Convert `value` to a string, because JavaScript would round a 64-bit id that is encoded as a number."""
    return "" if value is None or value != value else str(value)
