"""Serialization of run identities to text that is independent of Python class, field and enum names.

The text is a stored format. If the text of a value changes, existing output directories no longer resume.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import PurePath, PureWindowsPath
from typing import Any, Protocol, runtime_checkable

import numpy as np


@dataclass(frozen=True)
class IdentityText:
    """Text that `serialize_identity` emits verbatim, without quotes."""

    text: str


@runtime_checkable
class Identifiable(Protocol):
    """An object that can be part of a run identity."""

    @property
    def identity(self) -> object:
        """The value that `serialize_identity` serializes in place of this object."""


def serialize_record(label: str, fields: Mapping[str, object]) -> IdentityText:
    """Serialize a record as `label(key=value, ...)`.

    Args:
        label: The stored name of the record, as a string literal.
        fields: The values that identify the record, in stored order, under string literal keys.

    Returns:
        The serialized record.

    Raises:
        TypeError: If `serialize_identity` does not support a value in `fields`.
    """
    items = (f"{key}={serialize_identity(value)}" for key, value in fields.items())
    return IdentityText(f"{label}({', '.join(items)})")


def serialize_identity(value: Any) -> str:
    """Serialize a value to the text that identifies it.

    Args:
        value: None, a bool, int, float, str, bytes, path, UTC datetime, NumPy scalar, `IdentityText` or
            `Identifiable`, or a tuple, list or dict of these. A subclass of a builtin type, such as an enum or a
            named tuple, must be `Identifiable`.

    Returns:
        Text that is the same in every supported version of Python.

    Raises:
        TypeError: If `value` or one of its elements has any other type.
    """
    value_type = type(value)
    if value is None or value_type in (bool, int, float, str, bytes):
        return repr(value)
    if value_type is tuple:
        return f"({', '.join(map(serialize_identity, value))}{',' if len(value) == 1 else ''})"
    if value_type is list:
        return f"[{', '.join(map(serialize_identity, value))}]"
    if value_type is dict:
        items = (f"{serialize_identity(key)}: {serialize_identity(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    match value:
        case IdentityText():
            return value.text
        case PurePath():
            return f"{'WindowsPath' if isinstance(value, PureWindowsPath) else 'PosixPath'}({value.as_posix()!r})"
        case datetime() if value.tzinfo is UTC:
            return _serialize_datetime(value)
        case np.bool_():
            return f"np.{value}_"
        case np.integer() | np.floating():
            return f"np.{value.dtype.name}({value!s})"
        case np.str_():
            return f"np.str_({value.item()!r})"
        case Identifiable():
            return serialize_identity(value.identity)
    raise TypeError(
        f"A value of type {value_type.__qualname__} cannot be part of a run identity. "
        "Convert it to builtin types, or give its class an `identity` property."
    )


def _serialize_datetime(timestamp: datetime) -> str:
    components = [timestamp.year, timestamp.month, timestamp.day, timestamp.hour, timestamp.minute]
    if timestamp.second or timestamp.microsecond:
        components.append(timestamp.second)
    if timestamp.microsecond:
        components.append(timestamp.microsecond)
    return f"datetime.datetime({', '.join(map(str, components))}, tzinfo=datetime.timezone.utc)"


def compute_fingerprint(*values: object) -> str:
    """Hash values by their identity text.

    Args:
        *values: Values that `serialize_identity` supports.

    Returns:
        The SHA-256 digest, in hexadecimal.

    Raises:
        TypeError: If `serialize_identity` does not support one of `values`.
    """
    return hashlib.sha256(serialize_identity(values).encode()).hexdigest()
