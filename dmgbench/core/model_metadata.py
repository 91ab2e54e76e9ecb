"""Records that describe a model: its load arguments, its card and its training set."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct

from dmgbench.core.events import SPLIT_EVENTS, UNKNOWN_EVENT, is_synthetic_tile, parse_event_name


class ModelSpec(Struct, frozen=True):
    """The arguments needed to load a model, in this process or another.

    Attributes:
        model: A model name, a file path, or "package.module:callable".
        weights: A file or directory that replaces the model's default weights.
        checkout: A checkout of a solution's repository. If it is set, the solution's original script is run.
        python: The interpreter for that script.
        device: The device name, or "auto".
        precision: The numeric precision, or "auto".
        compile: Whether to compile the network. None compiles it if the workload amortizes the compile time.
        allow_random_weights: Whether to accept random weights, which are valid only for timing.
        skip: Whether to skip the second stage, and a scene's post imagery, where there are no buildings.
        trained_on: The training splits and events that the user declares for the weights.
    """

    model: str = "slim"
    weights: str | None = None
    checkout: str | None = None
    python: str | None = None
    device: str = "auto"
    precision: str = "auto"
    compile: bool | None = None
    allow_random_weights: bool = False
    skip: bool = True
    trained_on: tuple[str, ...] | None = None


class ModelCard(Struct, frozen=True, kw_only=True):
    """Model metadata, as recorded in result files."""

    name: str
    device: str = "cpu"
    precision: str = "fp32"
    parameters: int | None = None  # parameter count
    passes: int | None = None  # forward passes per pair
    weights_sha256: str | None = None
    settings_sha256: str | None = None  # checksum of the model description and code, or of the int8 graphs
    random_weights: bool = False
    licence: str | None = None  # license of the weights; None if unspecified
    remarks: tuple[str, ...] = ()  # performance warnings


@dataclass(frozen=True)
class TrainedOn:
    """The labeled data in a model's training set."""

    tiles: frozenset[str] = frozenset()
    splits: frozenset[str] = frozenset()  # whole official splits, whose tiles are not listed in `tiles`
    split_events: frozenset[str] = frozenset()  # the events of `splits` that are in the training set

    @classmethod
    def from_names(cls, names: Sequence[str], tiles: Iterable[str] = ()) -> "TrainedOn":
        """Describe a training set by its splits, events and tiles.

        Args:
            names: Split and event names. An event implies its tiles in the official train and tier3 splits.
            tiles: The names of individual training tiles.

        Returns:
            The training set description.
        """
        splits, events = frozenset(names).intersection(SPLIT_EVENTS), frozenset(names).difference(SPLIT_EVENTS)
        return cls(
            frozenset(map(str.lower, tiles)),
            splits | {"train", "tier3"} if events else splits,
            events.union(*(SPLIT_EVENTS[split] for split in splits)),
        )

    @cached_property
    def events(self) -> frozenset[str]:
        return self.split_events | {parse_event_name(tile) for tile in self.tiles}

    def includes_tile(self, tile_name: str, split: str | None) -> bool:
        """Test whether a tile is in the training set.

        Args:
            tile_name: Name in the form `EVENT_NUMBER`, from which the event is parsed.
            split: The split directory that contains the tile, if known.

        Returns:
            True if the tile is listed, or is non-synthetic and in a training split and a training or unknown event.
        """
        # Other datasets also have train directories. Tile names from the xView2 competition have no event.
        is_training_event = parse_event_name(tile_name) in self.split_events | {
            UNKNOWN_EVENT
        } and not is_synthetic_tile(tile_name)
        return tile_name.lower() in self.tiles or (split in self.splits and is_training_event)
