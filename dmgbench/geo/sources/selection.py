"""Selects the pre-event and post-event imagery from a table of STAC items, and records the reason for each decision."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, time, timedelta

import shapely

from dmgbench.core.errors import DmgbenchError
from dmgbench.geo.sources.stac import SkippedEntry
from dmgbench.geo.sources.stac_items import Phase, StacItem
from dmgbench.validation.findings import MAX_PIXEL_SIZE_M

MAX_FINE_RESOLUTION_M = 0.8  # the models expect a resolution of 0.5 m
MAX_CLEAR_CLOUD_PERCENT, OVERCAST_CLOUD_PERCENT = 10, 50
MAX_POST_DELAY = timedelta(days=90)  # time since the first post acquisition; later imagery may show reconstruction
MIN_COVERAGE_FRACTION = 0.001  # fraction of the target area; a smaller coverage gap is ignored
MAX_LISTED_ENTRIES = 12


@dataclass(frozen=True)
class SelectionCriteria:
    """The requirements of a run.

    Attributes:
        catalog_name: Path or URL of the catalog, for messages.
        phases: Phases to select imagery for.
        bbox: Box in degrees, or None.
        event_time: Value of `--event-date`, which overrides the catalog's event date.
        default_phase: Phase of an item that has neither an event date nor a `phase` property. None rejects it.
    """

    catalog_name: str
    phases: tuple[Phase, ...]
    bbox: shapely.Geometry | None = None
    event_time: datetime | None = None
    default_phase: Phase | None = None


@dataclass(frozen=True)
class Selection:
    """The result of `select_items`.

    Attributes:
        pre_items: Selected pre-event items, in order of precedence.
        post_items: Selected post-event items, in catalog order.
        messages: The reason why each acquisition was selected or excluded, and any conflicts in the metadata.
    """

    pre_items: list[StacItem]
    post_items: list[StacItem]
    messages: list[str]


def select_items(
    items: Sequence[StacItem], skipped_entries: Sequence[SkippedEntry], criteria: SelectionCriteria
) -> Selection:
    """Exclude the unusable items and rank the others.

    Args:
        items: Candidates. Their geometries must be on the same side of the antimeridian as `criteria.bbox`.
        skipped_entries: Parts of the catalog that could not be read.
        criteria: Phases, area and event date.

    Returns:
        The selected items, and messages that explain the selection.

    Raises:
        DmgbenchError: If the phase of an item is unknown, a required phase has no imagery, or an unavailable item or
            document may cover an area that the selected items do not.
    """
    candidate_table = _CandidateTable(items, skipped_entries, criteria)
    post_items: list[StacItem] = []
    pre_items: list[StacItem] = []
    if "post" in criteria.phases:
        post_items = candidate_table.select_post_items()
    if "pre" in criteria.phases:
        pre_items = candidate_table.select_pre_items(post_items)
    return Selection(pre_items, post_items, list(candidate_table.iter_messages()))


def get_resolution_tier(item: StacItem) -> int:
    """Classify the resolution of an item.

    Args:
        item: Item whose `gsd_m` is classified.

    Returns:
        0 up to `MAX_FINE_RESOLUTION_M` or if it is unknown, 1 up to `MAX_PIXEL_SIZE_M`, and otherwise 2.
    """
    return sum((item.gsd_m or 0) > limit_m for limit_m in (MAX_FINE_RESOLUTION_M, MAX_PIXEL_SIZE_M))


class _CandidateTable:
    """The phase of each item with color imagery, and the decision for each item."""

    def __init__(
        self, items: Sequence[StacItem], skipped_entries: Sequence[SkippedEntry], criteria: SelectionCriteria
    ) -> None:
        self.criteria, self.skipped_entries = criteria, skipped_entries
        self.candidates = [item for item in items if item.visual or item.error]
        self.decisions = dict.fromkeys(items, "Excluded, no `visual` asset")
        self.notes: dict[str, list[StacItem]] = {}
        self.phases = {item: self._determine_phase(item) for item in self.candidates}
        self._validate_phase_order()
        for item, phase in self.phases.items():
            self.decisions[item] = (
                f"Excluded, acquired {'after' if phase == 'post' else 'before'} the event"
                if phase
                else "Excluded, acquired during a period that includes the event"
            )

    def select_post_items(self) -> list[StacItem]:
        usable_items = self._exclude_unusable_items("post")
        selected_items = []
        if usable_items:
            cutoff_time = min(item.acquired_at for item in usable_items) + MAX_POST_DELAY
            selected_items = [item for item in usable_items if item.acquired_at <= cutoff_time]
        self._set_decision(usable_items, f"Excluded, over {MAX_POST_DELAY.days} days after the first post acquisition")
        self._set_decision(selected_items, f"Post imagery, within {MAX_POST_DELAY.days} days of the first")
        self._validate_coverage("post", selected_items, self.criteria.bbox or self._compute_catalog_extent("post"))
        return selected_items

    def select_pre_items(self, post_items: Sequence[StacItem]) -> list[StacItem]:
        ranked_items = sorted(self._exclude_unusable_items("pre"), key=_get_pre_sort_key)
        bbox = self.criteria.bbox
        target_area = _merge_geometries(post_items) if post_items else bbox or self._compute_catalog_extent("pre")
        uncovered_area = target_area = target_area & bbox if bbox else target_area
        selected_items: list[StacItem] = []
        selected_ids: set[str] = set()
        for item in ranked_items:
            if not selected_items or item.acquisition_id in selected_ids:
                is_selected = (item.geometry & target_area).area > 0
            else:
                is_selected = (item.geometry & uncovered_area).area > MIN_COVERAGE_FRACTION * target_area.area
            if is_selected:
                selected_items.append(item)
                selected_ids.add(item.acquisition_id)
                uncovered_area -= item.geometry
        self._validate_coverage("pre", selected_items or ranked_items[:1], target_area)
        selected_items = selected_items or ranked_items[:1]
        self._set_decision(ranked_items, "Excluded, pre imagery that is coarser, cloudier, older or outside the area")
        self._set_decision(selected_items, "Pre imagery, to fill gaps")
        self._set_decision(
            [item for item in selected_items if item.acquisition_id == selected_items[0].acquisition_id],
            "Pre imagery, the best by resolution, cloud cover and date",
        )
        return selected_items

    def iter_messages(self) -> Iterator[str]:
        items_by_decision: dict[str, list[StacItem]] = {}
        for item, decision in self.decisions.items():
            items_by_decision.setdefault(decision, []).append(item)
        for message_prefix, items in (*sorted(items_by_decision.items(), reverse=True), *self.notes.items()):
            yield f"{message_prefix}: {_format_acquisitions(items)}."
        error_messages = [entry.error for entry in self.skipped_entries] + [
            item.error for item in self.phases if item.error
        ]
        for error_message in _truncate_list(list(dict.fromkeys(error_messages))):
            yield f"Skipped: {error_message}"

    def _determine_phase(self, item: StacItem) -> Phase | None:
        """Return the phase by date, or by the `phase` property if the date is inconclusive. None means neither."""
        event_time, (start_time, end_time) = self.criteria.event_time or item.event_time, item.time_range
        if event_time is None:
            if item.phase == "post":
                self._add_note(item, "Classified as post-event from `phase` alone. Specify --event-date to verify it")
            if phase := item.phase or self.criteria.default_phase:
                return phase
            raise self._build_event_date_error("has no event date")
        if event_time.time() == time() and end_time.date() == event_time.date():  # the time of day is unknown
            if item.phase == "pre":
                return "pre"
            if item.phase is None and start_time >= event_time:
                self._add_note(item, "Classified as post-event. To verify it, add the time of day to --event-date")
        phase = "post" if start_time >= event_time else "pre" if end_time <= event_time else None
        if phase and item.phase not in (None, phase):
            self._add_note(
                item,
                f"Classified as {phase}-event, since the event was on {event_time.date()}, but `phase` is {item.phase}",
            )
        return phase

    def _validate_phase_order(self) -> None:
        """Reject a `post` item without an event date if another item's time range or event date contradicts it."""
        post_start_times = [item.time_range[0] for item in self.phases if item.phase == "post" and not item.event_time]
        if self.criteria.event_time or not post_start_times:
            return
        first_post_time = min(post_start_times)
        if any(
            item.event_time > first_post_time
            if item.event_time
            else item.phase == "pre" and item.time_range[1] >= first_post_time
            for item in self.phases
        ):
            raise self._build_event_date_error(
                "has `post` items without an event date, and the dates of its other items contradict that `phase`"
            )

    def _exclude_unusable_items(self, phase: Phase) -> list[StacItem]:
        items = [item for item in self.candidates if self.phases[item] == phase]
        self._set_decision(items, "Excluded, an asset is unavailable")
        available_items = [item for item in items if not item.error]
        self._set_decision(available_items, f"Excluded, pixels larger than {MAX_PIXEL_SIZE_M:g} m")
        # If all imagery is too coarse, scene validation rejects it or falls back to a post-only run.
        return [item for item in available_items if get_resolution_tier(item) < 2] or available_items

    def _validate_coverage(
        self, phase: Phase, selected_items: Sequence[StacItem], target_area: shapely.Geometry
    ) -> None:
        uncovered_area = target_area - _merge_geometries(selected_items)
        for entry in self._list_unavailable_entries(phase):
            uncovered_region = uncovered_area if entry.region is None else uncovered_area & entry.region
            if uncovered_region.area > MIN_COVERAGE_FRACTION * target_area.area:
                raise DmgbenchError(
                    f"{entry.error} That part of {self.criteria.catalog_name} may cover an area that has no other "
                    f"{phase}-event imagery. To run without it, specify a --bbox that the other imagery covers."
                )
        if not selected_items:
            hint = "." if phase == "post" else ", or run post-only with --post and --footprints."
            raise DmgbenchError(
                f"{self.criteria.catalog_name} has no imagery in this area from "
                f"{'after' if phase == 'post' else 'before'} the event, only from {_format_dates(self.candidates)}. "
                f"Check --event-date{hint}"
            )

    def _list_unavailable_entries(self, phase: Phase) -> list[SkippedEntry]:
        item_entries = [
            SkippedEntry(item.error, item.geometry) for item in self.phases if item.error and self.phases[item] == phase
        ]
        return [*item_entries, *self.skipped_entries]

    def _compute_catalog_extent(self, phase: Phase) -> shapely.Geometry:
        """Return the area that a run without `--bbox` would cover if the whole catalog were available."""
        geometries = [item.geometry for item in self.candidates if self.phases[item] == phase]
        return shapely.union_all([*geometries, *(entry.region for entry in self.skipped_entries)])

    def _set_decision(self, items: Sequence[StacItem], decision: str) -> None:
        self.decisions.update(dict.fromkeys(items, decision))

    def _add_note(self, item: StacItem, note: str) -> None:
        self.notes.setdefault(note, []).append(item)

    def _build_event_date_error(self, cause: str) -> DmgbenchError:
        return DmgbenchError(
            f"{self.criteria.catalog_name} {cause}. Its imagery in this area is from {_format_dates(self.candidates)}. "
            "Specify --event-date, such as 2023-02-06."
        )


def _get_pre_sort_key(item: StacItem) -> tuple[float, ...]:
    return (
        item.cloud_percent > OVERCAST_CLOUD_PERCENT,
        get_resolution_tier(item),
        max(item.cloud_percent, MAX_CLEAR_CLOUD_PERCENT),
        -item.acquired_at.timestamp(),
    )


def _merge_geometries(items: Sequence[StacItem]) -> shapely.Geometry:
    return shapely.union_all([item.geometry for item in items])


def _format_acquisitions(items: Sequence[StacItem]) -> str:
    tiles_by_acquisition_id: dict[str, list[StacItem]] = {}
    for item in sorted(items, key=lambda item: item.acquired_at):
        tiles_by_acquisition_id.setdefault(item.acquisition_id, []).append(item)
    descriptions = []
    for acquisition_id, tiles in tiles_by_acquisition_id.items():
        cloud_percent = sum(tile.cloud_percent for tile in tiles) / len(tiles)
        details = [
            str(tiles[0].acquired_at.date()),
            f"{tiles[0].gsd_m:.2g} m" if tiles[0].gsd_m else "",
            f"{cloud_percent:.0f}% cloud" if cloud_percent else "",
            f"{len(tiles):,} tiles" if len(tiles) > 1 else "",
        ]
        descriptions.append(f"{acquisition_id} ({', '.join(filter(None, details))})")
    return ", ".join(_truncate_list(descriptions))


def _truncate_list(entries: list[str]) -> list[str]:
    omitted_count = len(entries) - MAX_LISTED_ENTRIES
    return entries if omitted_count <= 0 else [*entries[:MAX_LISTED_ENTRIES], f"{omitted_count:,} more"]


def _format_dates(items: Sequence[StacItem]) -> str:
    periods = sorted(
        {" to ".join(dict.fromkeys(str(range_endpoint.date()) for range_endpoint in item.time_range)) for item in items}
    )
    if len(periods) <= MAX_LISTED_ENTRIES:
        return ", ".join(periods)
    return f"{len(periods)} dates between {periods[0]} and {periods[-1]}"
