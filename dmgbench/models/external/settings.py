"""TOML types and parsing shared by all external model adapters."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.events import parse_training_names
from dmgbench.core.files import build_read_error
from dmgbench.core.identity import IdentityText, serialize_record
from dmgbench.core.model_metadata import TrainedOn

type SizeMultiple = Annotated[int, Meta(ge=1, le=4096)]
type WindowSize = Annotated[int, Meta(ge=256, le=8192, multiple_of=32)]


class TrainingData(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[trained_on]` table."""

    tiles: tuple[str, ...] = ()
    splits: tuple[Literal["train", "tier3", "test", "hold"], ...] = ()
    events: tuple[str, ...] = ()

    @property
    def identity(self) -> IdentityText:
        return serialize_record("TrainingData", {"tiles": self.tiles, "splits": self.splits, "events": self.events})


def parse_training_data(training_data: TrainingData | None) -> TrainedOn | None:
    """Convert a `[trained_on]` table to a `TrainedOn` record.

    Args:
        training_data: The table, or None if it is absent.

    Returns:
        The record, or None if the training data is unknown.

    Raises:
        DmgbenchError: If an event name is unknown.
    """
    return (
        None
        if training_data is None
        else TrainedOn.from_names(
            parse_training_names([*training_data.splits, *training_data.events]), training_data.tiles
        )
    )


def read_settings[Settings](toml_path: Path, settings_type: type[Settings]) -> Settings:
    """Read and validate a TOML file.

    Args:
        toml_path: UTF-8 file, with or without a byte order mark.
        settings_type: Type to decode into.

    Returns:
        The decoded settings.

    Raises:
        DmgbenchError: If the file is unreadable, is not UTF-8 or does not match `settings_type`.
    """
    try:
        return msgspec.toml.decode(toml_path.read_text("utf-8-sig"), type=settings_type)
    except OSError as error:
        raise build_read_error(error) from error
    except UnicodeDecodeError as error:
        raise DmgbenchError(f"{toml_path} is not UTF-8 text. Save it as UTF-8.") from error
    except msgspec.DecodeError as error:
        raise DmgbenchError(f"{toml_path}: {error}. The keys are listed in docs/your-model.md.") from error
