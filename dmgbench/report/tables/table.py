"""Format-independent table model and cell formatters."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal

# Control codes, line breaks, bidirectional overrides, surrogates and noncharacters. Zero-width joiners are preserved.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
SYNTHETIC_NOTE = "Synthetic: these metrics come from synthetic sample data and do not apply to real imagery."


@dataclass(frozen=True)
class NumberCell:
    """A numeric cell. It sorts by `value` and is exported to CSV as a number."""

    value: float
    text: str
    is_best: bool = False  # best value in its column; rendered in bold

    def __str__(self) -> str:
        return self.text


type Cell = str | NumberCell


@dataclass(frozen=True)
class Table:
    """A titled grid of cells with footnotes.

    Attributes:
        text_column_count: Number of leading left-aligned text columns. The remaining columns are numeric.
    """

    title: str
    columns: list[str]
    rows: Sequence[Sequence[Cell]]
    notes: list[str] = field(default_factory=list)
    text_column_count: int = 1

    @property
    def text_rows(self) -> list[list[str]]:
        return [list(map(str, row)) for row in self.rows]


def format_number(value: float | None, template: str = "{:.3f}", placeholder: str = "") -> Cell:
    """Format an optional number as a cell.

    Args:
        value: Number to format, or None.
        template: `str.format` template for the cell text.
        placeholder: Cell text if `value` is None.

    Returns:
        A numeric cell, or `placeholder`.
    """
    return placeholder if value is None else NumberCell(value, template.format(value))


def format_count(value: int) -> NumberCell:
    """Format an integer as a cell.

    Args:
        value: Count to format.

    Returns:
        A numeric cell with thousands separators.
    """
    return NumberCell(value, f"{value:,}")


def format_duration_cell(seconds: float) -> NumberCell:
    """Format a duration as a cell.

    Args:
        seconds: Non-negative elapsed or estimated time.

    Returns:
        A numeric cell that sorts by `seconds` and displays `format_duration(seconds)`.
    """
    return NumberCell(seconds, format_duration(seconds))


def format_throughput(pixels_per_second: float) -> NumberCell:
    """Format a throughput as a cell, in megapixels per second.

    Args:
        pixels_per_second: Positive throughput.

    Returns:
        A numeric cell with at least three significant digits.
    """
    return format_significant(pixels_per_second / 1e6)


def format_significant(value: float) -> NumberCell:
    """Format a number of arbitrary magnitude as a cell.

    Args:
        value: Number to format.

    Returns:
        A numeric cell with at least three significant digits and no exponent.
    """
    return NumberCell(value, f"{value:,.{max(0, 2 - Decimal(value).adjusted())}f}")


def format_synthetic_suffix(is_synthetic: bool) -> str:
    """Format the title suffix that marks synthetic data.

    Args:
        is_synthetic: Whether the result comes from synthetic data.

    Returns:
        The suffix with a leading space, or an empty string.
    """
    return " (synthetic data)" if is_synthetic else ""


def replace_control_characters(text: str) -> str:
    """Replace control characters, which are invalid in cells and XML and which a terminal would interpret.

    Args:
        text: Text to sanitize.

    Returns:
        `text` with a space for each control character.
    """
    return _UNPRINTABLE.sub(" ", text)


def format_duration(seconds: float) -> str:
    """Format a duration in the largest unit in which it is at least 2.

    Args:
        seconds: Non-negative elapsed or estimated time.

    Returns:
        The duration with one decimal, in days, hours, minutes or seconds.
    """
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds:.1f} s"
