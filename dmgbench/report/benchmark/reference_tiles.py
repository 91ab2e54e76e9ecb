"""Pooling of the scored events on which the model recommendation is based."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from dmgbench.core.text_formatting import format_list
from dmgbench.metrics.scores import score_tiles
from dmgbench.report.benchmark.leaderboard import LeaderboardEntry, TileSet
from dmgbench.report.tables.score_cells import has_scorable_damage
from dmgbench.results.evaluation import BuildingCounts, ModelScores, TileCounts

type EventSource = tuple[TileSet, str]  # the tiles of one event in one tile set


def pool_reference_tiles(tile_sets: Sequence[TileSet]) -> tuple[TileSet, list[TileSet]]:
    """Pool the events that best predict accuracy on a new disaster, however their tiles are divided among results.

    Real data is preferred, then tile sets with several models. Among their events, the unseen ones are used, or those
    of unknown status if no unseen event has scorable damage, or else the seen ones. A model that lacks scores
    on some of these events is excluded.

    Args:
        tile_sets: At least one tile set.

    Returns:
        The pooled tile set, in which every model has scores on every event, and the tile sets that contribute to it.
    """
    candidate_tile_sets = [tile_set for tile_set in tile_sets if not tile_set.synthetic] or tile_sets
    candidate_tile_sets = [
        tile_set for tile_set in candidate_tile_sets if len(tile_set.entries) > 1
    ] or candidate_tile_sets
    pools = [
        pool
        for in_training_set in (False, None, True)
        if (pool := _pool_widest_coverage(candidate_tile_sets, in_training_set))
    ]
    return next((pool for pool in pools if list_scorable_events(pool[0])), pools[0])


def list_scorable_events(tile_set: TileSet) -> list[str]:
    """List the events whose scores satisfy `has_scorable_damage`.

    Args:
        tile_set: Models scored on identical tiles.

    Returns:
        The event names.
    """
    return [event for event, scores in tile_set.entries[0].scores.events.items() if has_scorable_damage(scores)]


def _pool_widest_coverage(
    tile_sets: Sequence[TileSet], in_training_set: bool | None
) -> tuple[TileSet, list[TileSet]] | None:
    """Pool the events whose status equals `in_training_set`, for the models that share the most scorable events."""
    sources = [
        (tile_set, event)
        for tile_set in tile_sets
        for event in tile_set.entries[0].scores.events
        if tile_set.is_event_in_training_set(event) is in_training_set
    ]
    sources.sort(key=lambda source: (-len(_get_tiles(source)), source[1], source[0].title))
    model_name_sets = dict.fromkeys(frozenset(tile_set.entries_by_name) for tile_set, _ in sources)
    pools = [_pool_events(model_names, _select_sources(sources, model_names)) for model_names in model_name_sets]
    return max(pools, key=lambda pool: (len(list_scorable_events(pool[0])), len(pool[0].entries)), default=None)


def _select_sources(sources: list[EventSource], model_names: frozenset[str]) -> list[EventSource]:
    """Select the `sources` that have scores for all `model_names` and share no tile with a source selected earlier."""
    selected_sources, pooled_tile_names = [], set[str]()
    for source in sources:
        tile_names = {tile.name.lower() for tile in _get_tiles(source)}
        if model_names <= source[0].entries_by_name.keys() and pooled_tile_names.isdisjoint(tile_names):
            selected_sources.append(source)
            pooled_tile_names |= tile_names
    return selected_sources


def _get_tiles(source: EventSource, model_name: str | None = None) -> list[TileCounts]:
    tile_set, event = source
    entry = tile_set.entries_by_name[model_name] if model_name else tile_set.entries[0]
    return [tile for tile in entry.scores.tile_counts if tile.event == event]


def _pool_events(model_names: frozenset[str], sources: list[EventSource]) -> tuple[TileSet, list[TileSet]]:
    tile_sets = list(dict.fromkeys(tile_set for tile_set, _ in sources))
    entries = [
        replace(entry, scores=_pool_scores(entry, sources))
        for entry in tile_sets[0].entries
        if entry.name in model_names
    ]
    entries.sort(key=lambda entry: (-entry.score, entry.name))
    title = format_list(tile_set.title for tile_set in tile_sets)
    return TileSet(title, tile_sets[0].synthetic, entries), tile_sets


def _pool_scores(entry: LeaderboardEntry, sources: list[EventSource]) -> ModelScores:
    tiles = [tile for source in sources for tile in _get_tiles(source, entry.name)]
    tiles.sort(key=lambda tile: tile.name.lower())
    scores_by_tile_set = {tile_set: tile_set.entries_by_name[entry.name].scores for tile_set, _ in sources}
    scores_by_event, building_counts = {}, {}
    for event in sorted({event for _, event in sources}):
        event_model_scores = [
            scores_by_tile_set[tile_set] for tile_set, source_event in sources if source_event == event
        ]
        scores_by_event[event] = score_tiles(
            [tile for tile in tiles if tile.event == event], event_model_scores[0].events[event].seen
        )
        if all(event in model_scores.building_counts for model_scores in event_model_scores):
            summed_counts = np.sum(
                [structs.astuple(model_scores.building_counts[event]) for model_scores in event_model_scores], 0
            ).tolist()
            building_counts[event] = BuildingCounts(
                **dict(zip(BuildingCounts.__struct_fields__, summed_counts, strict=True))
            )
    # If every event is unseen, no pooled tile can be a training tile.
    is_held_out = all(scores.seen is False for scores in scores_by_event.values())
    return structs.replace(
        entry.scores,
        tiles=len(tiles),
        overall=score_tiles(tiles),
        events=scores_by_event,
        tile_counts=tiles,
        building_counts=building_counts,
        trained_tiles_scored=0
        if is_held_out
        else sum(model_scores.trained_tiles_scored for model_scores in scores_by_tile_set.values()),
    )
