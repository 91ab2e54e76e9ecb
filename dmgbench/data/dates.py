"""Acquisition dates from raster tags and paths."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Literal

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.identity import IdentityText, serialize_record

ACQUISITION_TAGS = ("ACQUISITIONDATETIME", "ACQUISITION_DATETIME", "ACQUISITION_TIME", "ACQUISITION_DATE", "DATETIME")
FILE_CREATION_TAG = "TIFFTAG_DATETIME"

_ISO_DATE_PATTERN = re.compile(
    r"(?<![0-9A-Za-z])((?:199|20[0-9])[0-9])([-_:.]?)([01][0-9])\2([0-3][0-9])(?=$|[^0-9A-Za-z]|T[0-9])"
)
_MAXAR_DATE_PATTERN = re.compile(r"([0-9]{2}[A-Z]{3}[0-9]{8})-")  # 23FEB07083015-S2AS


@dataclass(frozen=True)
class AcquisitionDate:
    """Acquisition time of an image and the source of that value.

    Attributes:
        time: UTC time; midnight if only the date is known.
        by: Source of `time`. `saved` is the TIFF creation tag, which may be only the export date.
    """

    time: datetime
    by: Literal["option", "stac", "tag", "path", "saved"]

    @property
    def identity(self) -> IdentityText:
        return serialize_record("Dated", {"time": self.time, "by": self.by})

    def __str__(self) -> str:
        return self.time.date().isoformat()


def parse_date(value: str | date, option_name: str) -> datetime:
    """Parse the value of a date option.

    Args:
        value: ISO 8601 date or time.
        option_name: Option name, for the error message.

    Returns:
        The time in UTC.

    Raises:
        DmgbenchError: If `value` is not in ISO 8601 format.
    """
    try:
        return convert_to_utc(datetime.fromisoformat(str(value).strip()))
    except ValueError:
        raise DmgbenchError(
            f"Cannot read {option_name} {value}. Specify year, month and day, as in 2023-02-06 or 2023-02-06T01:17Z."
        ) from None


def convert_to_utc(timestamp: datetime) -> datetime:
    """Convert a time to UTC.

    Args:
        timestamp: Time to convert. A naive time is assumed to be in UTC.

    Returns:
        The timezone-aware time.
    """
    return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def find_date_in_tags(tags: Mapping[str, str]) -> AcquisitionDate | None:
    """Find the acquisition date in raster metadata.

    Args:
        tags: Metadata tags, with names in any letter case.

    Returns:
        The date in an acquisition tag, else in the file creation tag, else None.
    """
    uppercase_tags = {name.upper(): value for name, value in tags.items()}
    for name in (*ACQUISITION_TAGS, FILE_CREATION_TAG):
        if name in uppercase_tags and (timestamp := _extract_date(uppercase_tags[name])):
            return AcquisitionDate(timestamp, "saved" if name == FILE_CREATION_TAG else "tag")
    return None


def find_date_in_names(names: Iterable[str]) -> AcquisitionDate | None:
    """Find an ISO or Maxar date in file or directory names.

    Args:
        names: Names in order of precedence.

    Returns:
        The date in the first name that contains one, or None.
    """
    return next((AcquisitionDate(timestamp, "path") for name in names if (timestamp := _extract_date(name))), None)


def _extract_date(text: str) -> datetime | None:
    with suppress(ValueError):
        if match := _MAXAR_DATE_PATTERN.match(text):
            return convert_to_utc(datetime.strptime(match[1], "%y%b%d%H%M%S"))
        if match := _ISO_DATE_PATTERN.search(text):
            return datetime(int(match[1]), int(match[3]), int(match[4]), tzinfo=UTC)
    return None
