"""Grouping of comparable results: scores by identical tiles, and timings by identical hardware."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from dmgbench.core.damage_classes import PIXELS_IN_1000_KM2
from dmgbench.core.events import EBD_EVENT_HAZARDS
from dmgbench.core.text_formatting import format_list, format_noun_count, select_applicable_notes
from dmgbench.core.timing_modes import TIMING_MODES
from dmgbench.metrics.scores import score_tiles
from dmgbench.report.tables.coverage import build_coverage_warnings
from dmgbench.report.tables.table import format_throughput
from dmgbench.results.base import Result
from dmgbench.results.evaluation import EvalResult, ModelScores, Scores, TileCounts
from dmgbench.results.speed import SpeedResult, Timing

type ContentHashes = tuple[str | None, str | None]  # image and label SHA-256 digests, each None if not recorded


@dataclass(frozen=True)
class ResultFile:
    """A result record and the display name of its file."""

    name: str
    result: Result


@dataclass(frozen=True, eq=False)
class LeaderboardEntry:
    """One model's scores on one tile set.

    Attributes:
        name: Model name, qualified by its precision or file name if it is ambiguous.
        scores: Scores with tiles in name order.
        result: Evaluation that contains the scores.
        file_name: Display name of the result file.
    """

    name: str
    scores: ModelScores
    result: EvalResult
    file_name: str

    @property
    def score(self) -> float:
        return self.scores.overall.ranking_score

    @property
    def content_hashes(self) -> ContentHashes:
        return self.result.images_sha256, self.result.labels_sha256


@dataclass(frozen=True, eq=False)
class TileSet:
    """The models that were scored on identical tiles, in descending order of score."""

    title: str
    synthetic: bool
    entries: list[LeaderboardEntry]

    @property
    def file_names(self) -> list[str]:
        return list(dict.fromkeys(entry.file_name for entry in self.entries))

    @property
    def entries_by_name(self) -> dict[str, LeaderboardEntry]:
        return {entry.name: entry for entry in self.entries}

    @property
    def tile_count(self) -> int:
        return self.entries[0].scores.tiles

    @property
    def is_score_degenerate(self) -> bool:
        """Whether a class is absent or has low support, so that the supported score ranks the models."""
        return self.entries[0].scores.overall.supported is not None

    def is_event_in_training_set(self, event: str) -> bool | None:
        """Check whether any of the models was trained on an event.

        Args:
            event: Disaster identifier, such as "hurricane-florence".

        Returns:
            True or False if a model records it. Otherwise False for events outside xBD, and None for the rest.
        """
        training_statuses = {scores.seen for entry in self.entries if (scores := entry.scores.events.get(event))} - {
            None
        }
        return any(training_statuses) if training_statuses or event in EBD_EVENT_HAZARDS else None

    def count_tiles(self, in_training_set: bool) -> int:
        """Count the tiles of seen or of unseen events.

        Args:
            in_training_set: True to count events in a training set, False to count events in none.

        Returns:
            The tile count. Events whose status is unknown are never counted.
        """
        return sum(
            scores.tiles
            for event, scores in self.entries[0].scores.events.items()
            if self.is_event_in_training_set(event) is in_training_set
        )

    @property
    def is_majority_held_out(self) -> bool:
        return 2 * self.count_tiles(in_training_set=False) > self.tile_count

    @property
    def caveats(self) -> list[str]:
        """Notes on omitted tiles, and on results that have no content hash of their images."""
        notes = [warning for entry in self.entries for warning in build_coverage_warnings(entry.result)]
        if unhashed_names := [entry.name for entry in self.entries if not entry.result.images_sha256]:
            notes.append(
                f"The scores of {format_list(unhashed_names)} have no content hash of the images, "
                "so they are matched to other results by tile names and labels only."
            )
        return list(dict.fromkeys(notes))

    @property
    def training_overlap_label(self) -> str:
        if training_event_tile_count := self.count_tiles(in_training_set=True):
            return (
                "seen events"
                if training_event_tile_count == self.tile_count
                else f"{training_event_tile_count:,} from seen events"
            )
        return "unseen" if self.is_majority_held_out else "training overlap unknown"


@dataclass(frozen=True)
class TimingRun:
    """One timing, with the result and the display name of the file that contain it."""

    timing: Timing
    result: SpeedResult
    file_name: str


@dataclass(frozen=True)
class TimingGroup:
    """The timings from one device type on one machine, at one image size.

    Attributes:
        title: Unique description of the device.
        image_size: Height and width of the timed pairs.
        runs: Distinct timings in input order.
    """

    title: str
    image_size: tuple[int, int]
    runs: list[TimingRun]

    @property
    def timings(self) -> list[Timing]:
        return [run.timing for run in self.runs]

    @property
    def file_names(self) -> list[str]:
        return list(dict.fromkeys(run.file_name for run in self.runs))

    def format_run_name(self, timing: Timing) -> str:
        """Name a timing by its model, and by its run number if it was repeated in the same mode and precision.

        Args:
            timing: An element of `timings`.

        Returns:
            Text such as "fast" or "fast, run 2".
        """
        repeated_timings = [
            other_timing
            for other_timing in self.timings
            if (other_timing.model, other_timing.mode, get_precision(other_timing))
            == (timing.model, timing.mode, get_precision(timing))
        ]
        return (
            f"{timing.model}, run {repeated_timings.index(timing) + 1}" if len(repeated_timings) > 1 else timing.model
        )

    def select_mode(self, model_names: Iterable[str] | None = None) -> str:
        """Select the timing mode that covers the most models. Ties select the highest `realism_rank`.

        Args:
            model_names: Model names to consider, or None for all timed models.

        Returns:
            A key of `TIMING_MODES`.
        """
        selected_model_names = {timing.model for timing in self.timings} if model_names is None else set(model_names)
        model_counts = Counter(
            mode
            for mode, _ in {
                (timing.mode, timing.model) for timing in self.timings if timing.model in selected_model_names
            }
        )
        return max(TIMING_MODES, key=lambda mode: (model_counts[mode], TIMING_MODES[mode].realism_rank))

    def get_mode_timings(self, mode: str) -> list[Timing]:
        """Return every timing of one mode.

        Args:
            mode: A key of `TIMING_MODES`.

        Returns:
            The timings in descending order of throughput.
        """
        return sorted((timing for timing in self.timings if timing.mode == mode), key=get_throughput, reverse=True)

    def find_timings(self, entry: LeaderboardEntry, mode: str) -> list[Timing]:
        """Find the timings that match a scored model by name, parameter count and precision.

        Floating-point precisions may substitute for each other, but not for int8.

        Args:
            entry: One model with its scores on one tile set.
            mode: A key of `TIMING_MODES`.

        Returns:
            The matches in ascending order of throughput. If any has the exact precision, only those.
        """
        candidate_timings = [
            timing for timing in self.get_mode_timings(mode)[::-1] if timing.model == entry.scores.model
        ]
        if not (card := entry.scores.card):
            return candidate_timings
        if card.parameters:  # different networks can share a name
            candidate_timings = [
                timing
                for timing in candidate_timings
                if not timing.card or timing.card.parameters in (card.parameters, None)
            ]
        return [timing for timing in candidate_timings if get_precision(timing) == card.precision] or [
            timing
            for timing in candidate_timings
            if not timing.card or "int8" not in (timing.card.precision, card.precision)
        ]

    def find_timing(self, entry: LeaderboardEntry, mode: str) -> Timing | None:
        """Find the slowest timing that matches a scored model.

        Args:
            entry: One model with its scores on one tile set.
            mode: A key of `TIMING_MODES`.

        Returns:
            The first result of `find_timings`, or None.
        """
        return next(iter(self.find_timings(entry, mode)), None)


@dataclass(frozen=True)
class Leaderboard:
    """Models that were scored on identical tiles, with their timings on one device if there are any."""

    tile_set: TileSet
    timing_group: TimingGroup | None

    @property
    def title(self) -> str:
        return self.tile_set.title + (f"; {self.timing_group.title}" if self.timing_group else "")

    @property
    def mode(self) -> str | None:
        return (
            self.timing_group.select_mode(entry.scores.model for entry in self.tile_set.entries)
            if self.timing_group
            else None
        )

    def find_timing(self, entry: LeaderboardEntry) -> Timing | None:
        """Find a model's timing in this leaderboard's mode.

        Args:
            entry: One model with its scores on one tile set.

        Returns:
            The timing, or None if the model was not timed.
        """
        return self.timing_group.find_timing(entry, self.mode) if self.timing_group and self.mode else None

    def build_timing_notes(self, entry: LeaderboardEntry) -> list[str]:
        """Build the warnings about a model's timing.

        Args:
            entry: One model with its scores on one tile set.

        Returns:
            One sentence per caveat, including the other throughputs if the model was timed more than once.
        """
        timings = self.timing_group.find_timings(entry, self.mode) if self.timing_group and self.mode else []
        if not timings:
            return []
        throughputs_text = format_list(format_throughput(get_throughput(timing)).text for timing in timings)
        repetition_note = (
            f"{entry.name} was timed {len(timings)} times, at {throughputs_text} Mpx/s; the slowest is used."
        )
        return [
            *[repetition_note] * (len(timings) > 1),
            *build_timing_caveats(entry.name, timings[0]),
            *build_precision_notes(entry, timings[0]),
        ]

    @property
    def caveats(self) -> list[str]:
        notes = []
        for entry in self.tile_set.entries:
            if training_tile_count := entry.scores.trained_tiles_scored:
                notes.append(
                    f"{entry.name} trained on {training_tile_count:,} of these tiles, which inflates its score."
                )
            notes += self.build_timing_notes(entry)
        return notes


def build_timing_caveats(display_name: str, timing: Timing) -> list[str]:
    """List the measurement conditions that limit the reliability of a timing.

    Args:
        display_name: Display name of the model or run.
        timing: Measurement whose flags select the sentences.

    Returns:
        One sentence each for extrapolation, skipping, noise and random weights, where applicable.
    """
    caveats = [
        (
            f"The speed of {display_name} is extrapolated from {timing.extrapolated_from_px} px.",
            timing.extrapolated_from_px,
        ),
        (f"{display_name} was timed with skipping on, so its speed depends on the data.", timing.skipping),
        (f"The {timing.mode} timing of {display_name} was noisy.", timing.noisy),
        (f"{display_name} was timed with random weights.", timing.random_weights),
    ]
    return select_applicable_notes(caveats)


def get_precision(timing: Timing) -> str:
    """Return the numeric precision of a timing.

    Args:
        timing: Measurement, with or without a model card.

    Returns:
        The precision in its model card, or an empty string if it has none.
    """
    return timing.card.precision if timing.card else ""


def get_throughput(timing: Timing | None) -> float:
    """Return the throughput of a timing.

    Args:
        timing: Measurement, or None for a model that was not timed.

    Returns:
        Pixels per second, or 0 if unknown.
    """
    return (timing and timing.pixels_per_second) or 0.0


def build_precision_notes(entry: LeaderboardEntry, timing: Timing | None) -> list[str]:
    """Build the note for a model that was scored and timed in different precisions.

    Args:
        entry: One model with its scores on one tile set.
        timing: Its timing, or None.

    Returns:
        One note, or an empty list if the precisions match or are unknown.
    """
    scored_card, timed_card = entry.scores.card, timing and timing.card
    if not (scored_card and timed_card) or scored_card.precision == timed_card.precision:
        return []
    return [f"{entry.name} was scored in {scored_card.precision} and timed in {timed_card.precision}."]


def compute_seconds_per_1000_km2(pixels_per_second: float) -> float:
    """Convert throughput to the processing time for 1,000 km² at 0.5 m per pixel.

    Args:
        pixels_per_second: Positive throughput.

    Returns:
        The time in seconds.
    """
    return PIXELS_IN_1000_KM2 / pixels_per_second


def group_scores_by_tiles(result_files: Sequence[ResultFile]) -> list[TileSet]:
    """Group the evaluation results by the names, labels and content hashes of their tiles, dropping duplicates.

    Args:
        result_files: Result files of any kind. Only `eval` results are used.

    Returns:
        The tile sets: real data before synthetic, then unseen events first, otherwise in input order.
    """
    entries_by_labels: dict[object, list[LeaderboardEntry]] = defaultdict(list)
    for result_file in result_files:
        if isinstance(result_file.result, EvalResult):
            for scores in map(_normalize_scores, result_file.result.results):
                entry = LeaderboardEntry(scores.model, scores, result_file.result, result_file.name)
                entries_by_labels[tuple(map(get_ground_truth_key, scores.tile_counts))].append(entry)
    entry_groups = [
        _drop_duplicate_entries(entry_group)
        for entries in entries_by_labels.values()
        for entry_group in _split_by_content(entries)
    ]
    titles = _disambiguate_names(
        [(_format_tile_set_title(entries[0]), _format_content_label(entries)) for entries in entry_groups]
    )
    tile_sets = [
        TileSet(title, any(entry.result.synthetic for entry in entries), _rank_entries(entries))
        for title, entries in zip(titles, entry_groups, strict=True)
    ]
    return sorted(tile_sets, key=lambda tile_set: (tile_set.synthetic, not tile_set.is_majority_held_out))


def group_timings_by_device(result_files: Sequence[ResultFile]) -> list[TimingGroup]:
    """Group the successful timings by machine name, hardware, device and image size, dropping duplicates.

    Args:
        result_files: Result files of any kind. Only `speed` results are used.

    Returns:
        The groups in input order.
    """
    runs_by_device: dict[object, list[TimingRun]] = defaultdict(list)
    for result_file in result_files:
        if isinstance(result := result_file.result, SpeedResult):
            for timing in result.results:
                if get_throughput(timing) and timing.mode in TIMING_MODES:
                    runs = runs_by_device[repr(result.hardware), _format_machine(result, timing), result.size]
                    if all(run.timing != timing for run in runs):
                        runs.append(TimingRun(timing, result, result_file.name))
    first_runs = [runs[0] for runs in runs_by_device.values()]
    titles = _disambiguate_names(
        [(_format_machine(run.result, run.timing), "{1} x {0} px".format(*run.result.size)) for run in first_runs]
    )
    return [
        TimingGroup(title, runs[0].result.size, runs)
        for title, runs in zip(titles, runs_by_device.values(), strict=True)
    ]


def build_leaderboards(tile_sets: Sequence[TileSet], timing_groups: Sequence[TimingGroup]) -> list[Leaderboard]:
    """Pair each tile set with each timing group that timed any of its models.

    Args:
        tile_sets: Groups of comparable scores.
        timing_groups: Groups of comparable timings.

    Returns:
        One leaderboard per pair. A tile set with no timed model gets one leaderboard without timings.
    """
    leaderboards = []
    for tile_set in tile_sets:
        candidate_leaderboards = [Leaderboard(tile_set, timing_group) for timing_group in timing_groups]
        leaderboards += [
            leaderboard for leaderboard in candidate_leaderboards if any(map(leaderboard.find_timing, tile_set.entries))
        ] or [Leaderboard(tile_set, None)]
    return leaderboards


def get_ground_truth_key(tile: TileCounts) -> object:
    """Return a key that identifies a tile by its name and labels, because a downsampled copy has the same name.

    Args:
        tile: Counts of one scored tile.

    Returns:
        A hashable key that does not depend on the predictions.
    """
    return tile.name.lower(), tile.pixels, tile.building_pixels[0] + tile.building_pixels[2], *map(sum, tile.confusion)


def _normalize_scores(model_scores: ModelScores) -> ModelScores:
    """Sort the tiles by name for the paired bootstrap, and recompute the metrics that older files lack."""
    tiles = sorted(model_scores.tile_counts, key=lambda tile: tile.name.lower())

    def fill_missing_metrics(scores: Scores, event: str | None = None) -> Scores:
        if scores.supported or scores.damaged_f1 is not None:
            return scores
        recomputed_scores = score_tiles([tile for tile in tiles if event in (None, tile.event)])
        return replace(scores, supported=recomputed_scores.supported, damaged_f1=recomputed_scores.damaged_f1)

    scores_by_event = {event: fill_missing_metrics(scores, event) for event, scores in model_scores.events.items()}
    return replace(
        model_scores, tile_counts=tiles, overall=fill_missing_metrics(model_scores.overall), events=scores_by_event
    )


def _split_by_content(entries: list[LeaderboardEntry]) -> list[list[LeaderboardEntry]]:
    """Group `entries` by content hash. An entry that lacks a hash joins a group only if no other group matches it."""

    def is_refinement(hashes: ContentHashes, partial_hashes: ContentHashes) -> bool:
        return all(
            partial_digest in (digest, None) for digest, partial_digest in zip(hashes, partial_hashes, strict=True)
        )

    distinct_hashes = {entry.content_hashes for entry in entries}
    most_specific_hashes = [
        hashes
        for hashes in distinct_hashes
        if not any(is_refinement(other_hashes, hashes) for other_hashes in distinct_hashes - {hashes})
    ]
    entries_by_hashes: dict[ContentHashes, list[LeaderboardEntry]] = defaultdict(list)
    for entry in entries:
        matching_hashes = [hashes for hashes in most_specific_hashes if is_refinement(hashes, entry.content_hashes)]
        entries_by_hashes[matching_hashes[0] if len(matching_hashes) == 1 else entry.content_hashes].append(entry)
    return list(entries_by_hashes.values())


def _drop_duplicate_entries(entries: list[LeaderboardEntry]) -> list[LeaderboardEntry]:
    """Keep one of the `entries` with equal name and tile counts: the first with robustness results, or the first."""
    distinct_entries: list[LeaderboardEntry] = []
    for entry in sorted(entries, key=lambda entry: not entry.scores.robustness):
        key = entry.name, entry.scores.tile_counts
        if all((other_entry.name, other_entry.scores.tile_counts) != key for other_entry in distinct_entries):
            distinct_entries.append(entry)
    return sorted(distinct_entries, key=entries.index)


def _format_content_label(entries: list[LeaderboardEntry]) -> str:
    hashes = max((entry.content_hashes for entry in entries), key=lambda hashes: -hashes.count(None))
    labels = [f"{name} {digest[:6]}" for name, digest in zip(("images", "labels"), hashes, strict=True) if digest]
    return ", ".join(labels) or "no content hash"


def _rank_entries(entries: list[LeaderboardEntry]) -> list[LeaderboardEntry]:
    name_precision_pairs = [
        (entry.name, entry.scores.card.precision if entry.scores.card else "saved") for entry in entries
    ]
    are_precisions_distinct = len(set(name_precision_pairs)) == len(name_precision_pairs)
    unique_names = _disambiguate_names(
        name_precision_pairs if are_precisions_distinct else [(entry.name, entry.file_name) for entry in entries]
    )
    renamed_entries = [
        LeaderboardEntry(name, entry.scores, entry.result, entry.file_name)
        for name, entry in zip(unique_names, entries, strict=True)
    ]
    return sorted(renamed_entries, key=lambda entry: -entry.score)


def _disambiguate_names(name_qualifier_pairs: list[tuple[str, str]]) -> list[str]:
    """Append the qualifier to each duplicate name, and then an index to any name that is still not unique."""
    name_counts = Counter(name for name, _ in name_qualifier_pairs)
    qualified_names = [
        f"{name} ({qualifier})" if name_counts[name] > 1 else name for name, qualifier in name_qualifier_pairs
    ]
    return [
        f"{name} {index}" if qualified_names.count(name) > 1 else name for index, name in enumerate(qualified_names, 1)
    ]


def _format_tile_set_title(entry: LeaderboardEntry) -> str:
    events = list(entry.scores.events)
    tile_count_text = format_noun_count(entry.scores.tiles, "synthetic tile" if entry.result.synthetic else "tile")
    return f"{tile_count_text} of {events[0] if len(events) == 1 else format_noun_count(len(events), 'event')}"


def _format_machine(result: SpeedResult, timing: Timing) -> str:
    device = format_device(result, timing)
    return f"{result.machine_name}, {device}" if result.machine_name else device


def format_device(result: SpeedResult, timing: Timing) -> str:
    """Describe the device on which a timing was measured.

    Args:
        result: Result that contains `timing`.
        timing: Measurement whose model card names the device.

    Returns:
        Text such as "2 CPU cores (AMD EPYC)" or "one NVIDIA H100".
    """
    hardware = result.hardware
    if not (timing.card and timing.card.device.startswith("cuda")):
        cpu = hardware.cpu.replace("(R)", "").replace("(TM)", "").removesuffix(" Processor")
        return f"{format_noun_count(hardware.cores, 'CPU core')} ({cpu})"
    gpu_names = sorted({gpu.name for gpu in hardware.gpus})
    return f"one {gpu_names[0]}" if len(gpu_names) == 1 else f"the GPU {timing.card.device}"
