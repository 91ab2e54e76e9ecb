"""Types shared by all result files. See docs/result-files.md for the fields."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from dmgbench.core.files import write_json

SCHEMA_VERSION = 1
type Count = Annotated[int, Meta(ge=0, le=2**48)]
type Fraction = Annotated[float, Meta(ge=0, le=1.001)]  # the official harmonic mean can exceed 1 by 1e-6
type ConfusionCounts = tuple[Count, Count, Count]  # true positives, false positives, false negatives
type Interval = tuple[float, float]


class Result(Struct, frozen=True, kw_only=True, tag_field="kind"):
    """Base class of result files. A subclass sets its `kind` with the `tag` class argument."""

    schema: int = SCHEMA_VERSION
    command: list[str] = []
    versions: dict[str, str] = {}

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


def write_result(result: Result, path: str | Path, *, indent: bool = False) -> None:
    """Write a result to a JSON file atomically.

    Args:
        result: Record of any result kind.
        path: The destination file. Missing parent directories are created.
        indent: Whether to pretty-print the JSON, which suits short records.

    Raises:
        DmgbenchError: If the file cannot be written.
    """
    write_json(Path(path), result, indent)


class Gpu(Struct, frozen=True):
    name: str
    memory_bytes: Count
    driver: str


class Hardware(Struct, frozen=True):
    cpu: str
    cores: int
    memory_bytes: Count
    system: str
    gpus: list[Gpu]
