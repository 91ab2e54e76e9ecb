"""Disaster events, their hazard types, and tile name parsing."""

import re
from collections.abc import Iterable

from dmgbench.core.arguments import to_list

UNKNOWN_EVENT = "unknown"

# The events of xBD.
XBD_EVENT_HAZARDS = {
    "guatemala-volcano": "volcano",
    "hurricane-florence": "flood",
    "hurricane-harvey": "flood",
    "hurricane-matthew": "wind",
    "hurricane-michael": "wind",
    "joplin-tornado": "wind",
    "lower-puna-volcano": "volcano",
    "mexico-earthquake": "earthquake",
    "midwest-flooding": "flood",
    "moore-tornado": "wind",
    "nepal-flooding": "flood",
    "palu-tsunami": "tsunami",
    "pinery-bushfire": "fire",
    "portugal-wildfire": "fire",
    "santa-rosa-wildfire": "fire",
    "socal-fire": "fire",
    "sunda-tsunami": "tsunami",
    "tuscaloosa-tornado": "wind",
    "woolsey-fire": "fire",
}
# Each of the other ten events occurs in the train, test and hold splits.
TIER3_EVENTS = frozenset(
    {
        "joplin-tornado",
        "lower-puna-volcano",
        "moore-tornado",
        "nepal-flooding",
        "pinery-bushfire",
        "portugal-wildfire",
        "sunda-tsunami",
        "tuscaloosa-tornado",
        "woolsey-fire",
    }
)
SPLIT_EVENTS = {"tier3": TIER3_EVENTS} | dict.fromkeys(
    ("train", "test", "hold"), frozenset(XBD_EVENT_HAZARDS) - TIER3_EVENTS
)
# The events of EBD. Ida-BD also covers hurricane-ida.
EBD_EVENT_HAZARDS = {
    "earthquake-turkey": "earthquake",
    "hurricane-delta": "wind",
    "hurricane-dorian": "wind",
    "hurricane-ian": "wind",
    "hurricane-ida": "wind",
    "hurricane-irma": "wind",
    "hurricane-laura": "wind",
    "mount-semeru-eruption": "volcano",
    "pakistan-flooding": "flood",
    "stvincent-volcano": "volcano",
    "texas-tornadoes": "wind",
    "tonga-volcano": "volcano",
}
_IDA_BD_TILE_PATTERN = re.compile(r"aoi\d+-tile[_-]\d+[_-]\d+", re.IGNORECASE)


def get_hazard(event: str) -> str:
    """Return the hazard type of an event.

    Args:
        event: An event name, such as "joplin-tornado".

    Returns:
        The hazard type, such as "wind", or `UNKNOWN_EVENT` if the event is in neither xBD nor EBD.
    """
    return XBD_EVENT_HAZARDS.get(event) or EBD_EVENT_HAZARDS.get(event, UNKNOWN_EVENT)


def parse_training_names(name_lists: str | Iterable[str]) -> tuple[str, ...]:
    """Parse and normalize a user's list of training splits and events.

    Args:
        name_lists: One or more comma-separated lists of names. "none" denotes the empty list.

    Returns:
        The distinct names in lowercase, in order. Known events are spelled with hyphens.
    """
    raw_names = [name.strip().lower() for names in to_list(name_lists) for name in names.split(",")]
    normalized_names = (
        event if get_hazard(event := re.sub("[ _]", "-", name)) != UNKNOWN_EVENT else name for name in raw_names
    )
    return tuple(name for name in dict.fromkeys(normalized_names) if name not in ("", "none"))


def parse_event_name(tile_name: str) -> str:
    """Extract the event name from a tile name.

    Args:
        tile_name: A tile name, such as "joplin-tornado_00000011".

    Returns:
        The event name, such as "joplin-tornado", or `UNKNOWN_EVENT` if the tile name has none, as in the xView2
        competition data.
    """
    if _IDA_BD_TILE_PATTERN.fullmatch(tile_name):
        return "hurricane-ida"
    event, _, tile_number = tile_name.lower().rpartition("_")
    return event if event and tile_number.isdigit() and not event.endswith("_pre") else UNKNOWN_EVENT


def is_synthetic_tile(tile_name: str) -> bool:
    """Test whether a tile is a synthetic sample.

    Args:
        tile_name: Name in the form `EVENT_NUMBER`.

    Returns:
        True if the tile number has eight digits and is at least 90000000, which exceeds all xBD tile numbers.
    """
    tile_number = tile_name.rpartition("_")[2]
    return len(tile_number) == 8 and tile_number.isdigit() and tile_number.startswith("9")
