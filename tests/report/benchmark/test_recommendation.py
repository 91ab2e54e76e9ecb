import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from dmgbench.metrics.scores import compute_score_difference
from dmgbench.report.benchmark.accuracy_blocks import build_event_blocks
from dmgbench.report.benchmark.comparisons import format_most_common_error
from dmgbench.report.benchmark.leaderboard import group_scores_by_tiles, group_timings_by_device
from dmgbench.report.benchmark.paper_tables import build_paper_table
from dmgbench.report.benchmark.recommendation import recommend_model
from dmgbench.report.tables.scores import build_eval_tables
from dmgbench.results.evaluation import BuildingCounts
from tests.report.factories import (
    make_eval_result,
    make_model_scores,
    make_result_files,
    make_speed_result,
    make_tile_counts,
    score_tile_counts,
)

# Each tile's correct pixel counts for the models a and b. Pooling the unseen tiles favors a; the event mean favors b.
CORRECT_COUNTS = {
    **{f"joplin-tornado_{index}": (80, 60) for index in range(6)},
    **{f"hurricane-ida_{index}": (10, 40) for index in range(2)},
    "socal-fire_1": (99, 10),
}


def build_recommendation(*results):
    result_files = make_result_files(*results)
    return recommend_model(group_scores_by_tiles(result_files), group_timings_by_device(result_files))


def evaluate_tiles(tile_names):
    return make_eval_result(
        *(
            make_model_scores(
                model_name, [CORRECT_COUNTS[tile_name][index] for tile_name in tile_names], tile_names, ["socal-fire"]
            )
            for index, model_name in enumerate("ab")
        )
    )


def make_undamaged_tile(tile_name):
    """Return counts with 100 undamaged buildings, and 12 damaged ones that the model classifies as undamaged."""
    return replace(
        make_tile_counts(tile_name, 100),
        confusion=[[0, 1000, 0, 0, 0], *[[0, 40, 0, 0, 0]] * 3],
        buildings=[(112, 0, 0), (100, 12, 0), *[(0, 0, 4)] * 3],
    )


def test_header_reports_model_score_worst_event_time_and_cost():
    building_counts = {
        "hurricane-ida": BuildingCounts(true=[0, 900, 100, 7, 0], predicted=[0, 950, 15, 4, 0], false=[0] * 5)
    }
    model_scores = make_model_scores(
        "a", [80, 80, 80, 10, 10], list(CORRECT_COUNTS)[3:8], building_counts=building_counts
    )

    recommendation = build_recommendation(
        make_eval_result(model_scores), make_speed_result({"a": 1e6}, price_per_hour=0.9)
    )

    # The two event scores are 0.86 and 0.37.
    assert [recommendation.headline, *recommendation.summary] == [
        "Use the “a” model: it scores 0.62 out of 1 on average over 2 unseen events.",
        "On its worst event, hurricane-ida, it scores 0.37 and reports 19 damaged buildings where there are 107.",
        "It would assess 1,000 km² in about 67 minutes on 4 CPU cores (Test CPU), at a cost of 1.00.",
    ]
    assert recommendation.warnings == ["It reports fewer than half of the damaged buildings on hurricane-ida."]


@settings(max_examples=8)
@given(st.lists(st.integers(0, 2), min_size=len(CORRECT_COUNTS), max_size=len(CORRECT_COUNTS)))
def test_recommendation_is_independent_of_division_into_directories(directory_indices):
    results = [
        evaluate_tiles(
            [name for name, index in zip(CORRECT_COUNTS, directory_indices, strict=True) if index == directory_index]
        )
        for directory_index in set(directory_indices)
    ]

    recommendation = build_recommendation(*results)

    assert recommendation == build_recommendation(evaluate_tiles(list(CORRECT_COUNTS)))
    assert recommendation.table.text_rows == [
        ["b", "0.650", "0.580", "hurricane-ida"],
        ["a", "0.615", "0.370", "hurricane-ida"],
    ]


def test_tiles_in_two_results_are_counted_once():
    tile_names = list(CORRECT_COUNTS)
    assert build_recommendation(evaluate_tiles(tile_names[:3]), evaluate_tiles(tile_names)) == build_recommendation(
        evaluate_tiles(tile_names)
    )


def test_model_scored_on_fewer_events_does_not_remove_events():
    joplin_tile_names, ida_tile_names = list(CORRECT_COUNTS)[:6], list(CORRECT_COUNTS)[6:8]
    results = evaluate_tiles(joplin_tile_names), evaluate_tiles(ida_tile_names)

    recommendation = build_recommendation(*results, make_eval_result(make_model_scores("c", 90, ida_tile_names)))

    assert recommendation.table == build_recommendation(*results).table
    assert "Not scored on all of these tiles, and so not considered: c." in recommendation.warnings


def test_model_with_significantly_lower_score_is_not_recommended():
    variable_scores, fast_scores, slim_scores = (
        make_model_scores("variable", [99, 40, 99, 40, 99]),
        make_model_scores("fast", 72),
        make_model_scores("slim", 70),
    )
    speed_result = make_speed_result({"variable": 1e5, "fast": 1e6, "slim": 2e6})

    assert compute_score_difference([(variable_scores, slim_scores)]).within_noise
    assert (
        build_recommendation(make_eval_result(variable_scores, fast_scores, slim_scores), speed_result).model == "fast"
    )
    assert build_recommendation(make_eval_result(fast_scores, slim_scores), speed_result).model == "fast"


def test_no_model_is_recommended_below_minimum_score():
    recommendation = build_recommendation(make_eval_result(make_model_scores("a", 10)), make_speed_result({"a": 1e6}))

    assert recommendation.model is None
    assert recommendation.headline.startswith("No model is recommended: the best, “a”, scores 0.37")
    assert recommendation.summary[1] == "A recommendation requires a score of 0.40."


def test_event_with_too_little_damage_is_not_scored():
    building_counts = {
        "mexico-earthquake": BuildingCounts(true=[0, 100, 4, 4, 4], predicted=[0, 112, 0, 0, 0], false=[0] * 5)
    }
    earthquake_tile = make_undamaged_tile("mexico-earthquake_1")
    result = make_eval_result(
        score_tile_counts(
            "a", [make_tile_counts("joplin-tornado_1", 50), earthquake_tile], building_counts=building_counts
        )
    )

    recommendation = build_recommendation(result)
    _, hazard_chart, *_ = build_event_blocks(group_scores_by_tiles(make_result_files(result))[0])

    assert "0.65 out of 1 on one unseen event" in recommendation.headline
    assert any("mexico-earthquake (12 damaged buildings)" in reason for reason in recommendation.reasons)
    assert {row.name: len(row.markers) for row in hazard_chart.groups["Unseen in training"]} == {
        "earthquake": 0,
        "wind": 1,
    }
    for table in (build_paper_table("events", make_result_files(result)), build_eval_tables(result)[0]):
        assert "too little damage to score" in table.text_rows[1]
        assert not any("10 buildings" in note for note in table.notes)
    assert build_recommendation(make_eval_result(score_tile_counts("a", [earthquake_tile]))).headline == (
        "No model is recommended: these tiles have too little damage to score."
    )


@pytest.mark.parametrize(
    ("image_hashes", "expected_groups"),
    [
        (["1", "1"], [["a", "b"]]),
        (["1", "2"], [["a"], ["b"]]),
        (["1", None], [["a", "b"]]),
        (["1", "2", None], [["a"], ["b"], ["c"]]),
    ],
)
def test_results_with_different_imagery_are_ranked_separately(image_hashes, expected_groups):
    results = [
        make_eval_result(make_model_scores(name, 50), images_sha256=images_hash, labels_sha256=images_hash and "0")
        for name, images_hash in zip("abc", image_hashes, strict=False)
    ]

    tile_sets = group_scores_by_tiles(make_result_files(*results))

    assert [list(tile_set.entries_by_name) for tile_set in tile_sets] == expected_groups
    assert len({tile_set.title for tile_set in tile_sets}) == len(tile_sets)
    notes = build_paper_table("leaderboard", make_result_files(*results)).notes
    assert any("have no content hash" in note for note in notes) == (None in image_hashes)


def test_partial_split_is_reported_in_header_and_tables():
    result = make_eval_result(make_model_scores("a", 50), split="ood-1", missing_events=["nepal-flooding"])

    assert "ood-1 is partial" in build_recommendation(result).warnings[0]
    assert "ood-1 is partial" in " ".join(build_paper_table("events", make_result_files(result)).notes)


@pytest.mark.parametrize(
    ("major_row", "expected_phrase"),
    [([0, 75, 0, 25, 0], "classify “major” as “no damage”, on 75%"), ([60, 0, 0, 40, 0], "the class “major”, on 60%")],
)
def test_most_common_error_names_largest_confusion(major_row, expected_phrase):
    tile = make_tile_counts("joplin-tornado_1", 90)
    tile = replace(tile, confusion=[*tile.confusion[:2], major_row, tile.confusion[3]])
    [tile_set] = group_scores_by_tiles(make_result_files(make_eval_result(score_tile_counts("a", [tile]))))

    assert expected_phrase in format_most_common_error(tile_set.entries[0])
