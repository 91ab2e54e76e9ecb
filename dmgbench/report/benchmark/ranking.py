"""Ranking of models by their mean score, with significance tests of their differences."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from statistics import fmean

from msgspec.structs import replace

from dmgbench.core.text_formatting import format_list
from dmgbench.metrics.scores import MIN_COMPARISON_TILE_COUNT, compute_score_difference
from dmgbench.report.benchmark.leaderboard import LeaderboardEntry, TileSet
from dmgbench.report.tables.score_cells import format_signed_interval, has_scorable_damage
from dmgbench.results.evaluation import ModelScores, ScoreDifference

MIN_RECOMMENDED_SCORE = 0.4  # perfect localization with no damage classification scores 0.30


class Ranking:
    """Models in descending order of their mean score over groups of tiles.

    Args:
        scores_by_entry: Each model's scores on each group. The groups are the same, in the same order, for all models.

    Attributes:
        mean_scores: The mean ranking score of every model, highest first.
        eligible_entries: The models that did not train on the tiles, or all models if all did, highest score first.
    """

    def __init__(self, scores_by_entry: Mapping[LeaderboardEntry, Sequence[ModelScores]]) -> None:
        mean_scores = {
            entry: fmean(scores.overall.ranking_score for scores in group_scores)
            for entry, group_scores in scores_by_entry.items()
        }
        self.mean_scores = dict(sorted(mean_scores.items(), key=lambda item: -item[1]))
        uncontaminated_entries = [entry for entry in self.mean_scores if not entry.scores.trained_tiles_scored]
        self.eligible_entries = uncontaminated_entries or list(self.mean_scores)
        self._compare: Callable[[LeaderboardEntry, LeaderboardEntry], ScoreDifference] = cache(
            lambda first_entry, second_entry: compute_score_difference(
                list(zip(scores_by_entry[first_entry], scores_by_entry[second_entry], strict=True))
            )
        )

    def select_entry(self, get_throughput: Callable[[LeaderboardEntry], float]) -> LeaderboardEntry | None:
        """Select the fastest eligible model whose score is not significantly below any higher score.

        Args:
            get_throughput: Returns a model's throughput, or 0 if it was not timed.

        Returns:
            The model, or None if none reaches `MIN_RECOMMENDED_SCORE`. An untested difference is not a tie.
        """
        for entry in sorted(self.eligible_entries, key=lambda entry: -get_throughput(entry)):
            higher_entries = self.eligible_entries[: self.eligible_entries.index(entry)]
            if self.mean_scores[entry] >= MIN_RECOMMENDED_SCORE and all(
                self._compare(higher_entry, entry).within_noise for higher_entry in higher_entries
            ):
                return entry
        return None

    @property
    def significance_notes(self) -> list[str]:
        """A note on the significance of the difference between the two highest scores, if there are two."""
        if len(self.eligible_entries) < 2:
            return []
        top_entry, runner_up, *other_entries = self.eligible_entries
        difference = self._compare(top_entry, runner_up)
        subject = f"The lead of {top_entry.name} over {runner_up.name}, {difference.difference:.3f},"
        if difference.interval is None:
            return [
                f"{subject} was not tested: a significance test requires {MIN_COMPARISON_TILE_COUNT} tiles, "
                "and a mean over events requires two of each."
            ]
        tied_names = [entry.name for entry in other_entries if self._compare(top_entry, entry).within_noise]
        tie_note = f" Its lead over {format_list(tied_names)} is not statistically significant." if tied_names else ""
        significance = "not statistically significant" if difference.within_noise else "statistically significant"
        return [f"{subject} is {significance} (95%: {format_signed_interval(difference)}).{tie_note}"]


def build_overall_significance_notes(tile_set: TileSet) -> list[str]:
    """Test the difference between the two highest overall scores of a tile set for statistical significance.

    Args:
        tile_set: Models scored on identical tiles.

    Returns:
        One note, or an empty list if there is one model or `has_scorable_damage` is false.
    """
    if not has_scorable_damage(tile_set.entries[0].scores.overall):
        return []
    return Ranking({entry: [entry.scores] for entry in tile_set.entries}).significance_notes


def rank_by_event_mean(tile_set: TileSet, events: Sequence[str]) -> Ranking:
    """Rank models by the unweighted mean of their per-event scores.

    Args:
        tile_set: Models scored on identical tiles.
        events: At least one event of `tile_set`.

    Returns:
        The ranking, whose tests resample the tiles within each event.
    """

    def select_event(model_scores: ModelScores, event: str) -> ModelScores:
        scores, tiles = model_scores.events[event], [tile for tile in model_scores.tile_counts if tile.event == event]
        return replace(model_scores, tiles=len(tiles), overall=scores, events={event: scores}, tile_counts=tiles)

    return Ranking({entry: [select_event(entry.scores, event) for event in events] for entry in tile_set.entries})
