"""Normalization of Python API arguments."""

from collections.abc import Iterable
from typing import Any


def to_list(value: Any) -> list[Any]:
    """Convert an argument that accepts one value or several to a list.

    Args:
        value: A scalar, an iterable or None. A string is treated as a scalar.

    Returns:
        The values as a list, which is empty if `value` is None.
    """
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
