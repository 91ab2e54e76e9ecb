from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from dmgbench.core.model_metadata import ModelCard
from dmgbench.metrics.scores import score_tiles
from dmgbench.report.benchmark.accuracy_blocks import build_confusion_heatmap
from dmgbench.report.benchmark.comparisons import build_hazards_table, compute_hazard_scores
from dmgbench.report.benchmark.gallery import compute_pixel_accuracy, select_best_and_worst_tiles
from dmgbench.report.benchmark.leaderboard import group_scores_by_tiles, group_timings_by_device
from dmgbench.report.benchmark.plots import render_tradeoff_svg
from dmgbench.report.benchmark.recommendation import format_approximate_duration
from dmgbench.report.benchmark.sections import build_report
from dmgbench.report.benchmark.tradeoff import TradeoffPlot, TradeoffPoint, build_tradeoff_plot
from tests.report.factories import (
    SPECIAL_CHARACTER_NAME,
    TILE_NAMES,
    add_diagnostics,
    make_eval_result,
    make_model_scores,
    make_result_files,
    make_speed_result,
    make_tile_counts,
)


def build_leaderboard_rows(*results):
    section = build_report(make_result_files(*results)).sections[1]
    assert section.key == "leaderboard"
    return [[row[:3] for row in table.text_rows] for table in section.iter_tables()]


def build_recommendation(*results):
    return build_report(make_result_files(*results)).recommendation


def build_plot(*results):
    return build_tradeoff_plot(
        group_scores_by_tiles(make_result_files(*results))[0],
        group_timings_by_device(make_result_files(*results))[0],
        include_published=True,
    )


def test_faster_model_is_recommended_when_difference_is_not_significant():
    eval_result = make_eval_result(
        make_model_scores("slow", [90, 50, 90, 50, 75]), make_model_scores("fast", [50, 90, 50, 90, 70])
    )
    recommendation = build_recommendation(eval_result, make_speed_result({"slow": 1e6, "fast": 1e7}))
    assert recommendation.headline.startswith("Use the “fast” model")
    assert "not significantly lower than that of any other" in recommendation.reasons[0]


def test_untested_difference_is_not_treated_as_tie():
    eval_result = make_eval_result(
        make_model_scores("accurate", 80, TILE_NAMES[:2]), make_model_scores("fast", 10, TILE_NAMES[:2])
    )
    recommendation = build_recommendation(eval_result, make_speed_result({"accurate": 1e6, "fast": 1e8}))
    assert recommendation.headline.startswith("Use the “accurate” model")
    assert "too few" in recommendation.warnings[0]


@pytest.mark.parametrize(
    ("runner_up_scores", "expected_note"),
    [
        (
            make_model_scores("b", 50),
            "The lead of a over b, 0.210, is statistically significant (95%: +0.210 to +0.210).",
        ),
        (make_model_scores("b", [99, 50, 99, 50, 92]), "The lead of a over b, 0.014, is not statistically significant"),
    ],
)
def test_header_and_leaderboard_report_significance_across_files(runner_up_scores, expected_note):
    report = build_report(
        make_result_files(make_eval_result(runner_up_scores), make_eval_result(make_model_scores("a", 80)))
    )
    assert expected_note in report.recommendation.reasons[0]
    assert report.tables[1].notes[0].startswith(expected_note)


def test_degenerate_score_ranks_by_supported_score():
    def make_scores_without_destroyed_class(model_name, correct_count, false_positive_count):
        tiles = [
            replace(tile, confusion=[*tile.confusion[:3], [0] * 5], building_pixels=(400, false_positive_count, 0))
            for tile in make_model_scores(model_name, correct_count).tile_counts
        ]
        # Result files of the first release have neither `supported` nor `damaged_f1`.
        scores = replace(score_tiles(tiles), supported=None, damaged_f1=None)
        return replace(make_model_scores(model_name, correct_count), tile_counts=tiles, overall=scores)

    localizer_scores, classifier_scores = (
        make_scores_without_destroyed_class("localizer", 10, 0),
        make_scores_without_destroyed_class("classifier", 60, 40),
    )
    recommendation = build_recommendation(make_eval_result(localizer_scores, classifier_scores))

    assert localizer_scores.overall.score > classifier_scores.overall.score
    assert recommendation.headline.startswith("Use the “classifier” model")
    assert "so the supported score is used there" in recommendation.table.notes[1]


def test_int8_score_does_not_match_float_timing():
    recommendation = build_recommendation(
        make_eval_result(make_model_scores("a", 80, card=ModelCard(name="a", precision="int8"))),
        make_speed_result({"a": 1e6}),
    )
    assert recommendation.summary[1] == "It was not timed."
    assert "speed --precision int8" in recommendation.reasons[-1]


def test_single_tile_score_has_no_interval():
    assert build_leaderboard_rows(make_eval_result(make_model_scores("a", 50, TILE_NAMES[:1]))) == [
        [["a", "0.650", "no interval"]]
    ]


def test_hazards_table_lists_events_and_class_f1_per_model():
    tile_names = ["nepal-flooding_1", "pakistan-flooding_1"]
    table = build_hazards_table(
        group_scores_by_tiles(
            make_result_files(
                make_eval_result(make_model_scores("a", 69, tile_names), make_model_scores("b", 12, tile_names))
            )
        )[0]
    )
    assert [(*row[:3], row[6]) for row in table.text_rows] == [
        ("flood (unseen)", "nepal-flooding, pakistan-flooding", "a", "0.690"),
        ("", "", "b", "0.120"),
    ]


def test_confusion_note_counts_false_positive_buildings():
    table = build_confusion_heatmap(
        group_scores_by_tiles(make_result_files(make_eval_result(add_diagnostics(make_model_scores("a", 80)))))[
            0
        ].entries[0]
    ).table
    assert table.notes[1].startswith("False-positive buildings: 3 of the 100 predicted.")


def test_model_trained_on_test_tiles_is_not_recommended():
    recommendation = build_recommendation(
        make_eval_result(
            make_model_scores("contaminated", 99, seen_events=["joplin-tornado"], trained_tiles_scored=5),
            make_model_scores("held-out", 50),
        )
    )
    assert recommendation.model == "held-out"


def test_recommendation_prefers_real_data_to_synthetic():
    synthetic_result = make_eval_result(make_model_scores("a", 99, ["moore-tornado_90000000"]), synthetic=True)
    assert build_recommendation(synthetic_result).headline.startswith("On synthetic data")
    assert build_recommendation(synthetic_result, make_eval_result(make_model_scores("b", 50))).headline.startswith(
        "Use the “b” model"
    )


def test_speed_only_report_warns_accuracy_is_unmeasured():
    recommendation = build_recommendation(make_speed_result({"a": 1e6, "b": 4e8}))
    assert recommendation.headline == "The fastest model timed is “b”."
    assert recommendation.summary[0].startswith("It would assess 1,000 km² in about 10 seconds")
    assert "Accuracy was not measured" in recommendation.warnings[0]


@pytest.mark.parametrize(
    ("seconds", "expected_text"),
    [(0.52, "0.52 seconds"), (119, "120 seconds"), (9000, "2.5 hours"), (86400 * 1234, "1,200 days")],
)
def test_approximate_duration_has_two_significant_digits(seconds, expected_text):
    assert format_approximate_duration(seconds) == f"about {expected_text}"


def test_identical_tiles_share_leaderboard_in_any_order():
    first_result, second_result = (
        make_eval_result(make_model_scores("a", 50)),
        make_eval_result(make_model_scores("b", 80, TILE_NAMES[::-1])),
    )
    assert build_leaderboard_rows(first_result, second_result, make_speed_result({"a": 1e6})) == [
        [["b", "0.860", "not timed"], ["a", "0.650", "66.7 min"]]
    ]


def test_different_tiles_or_labels_get_separate_leaderboards():
    downsampled_scores = make_model_scores("c", 90)
    downsampled_scores = replace(
        downsampled_scores, tile_counts=[replace(tile, pixels=2500) for tile in downsampled_scores.tile_counts]
    )
    leaderboards = build_leaderboard_rows(
        make_eval_result(make_model_scores("a", 50)),
        make_eval_result(make_model_scores("b", 80, TILE_NAMES[:4])),
        make_eval_result(downsampled_scores),
    )
    assert [[row[0] for row in rows] for rows in leaderboards] == [["a"], ["b"], ["c"]]


@pytest.mark.parametrize("hardware_options", [{"cpu": "Other CPU"}, {"device": "cuda:0"}])
def test_different_hardware_gets_separate_leaderboards(hardware_options):
    leaderboards = build_leaderboard_rows(
        make_eval_result(make_model_scores("a", 80), make_model_scores("b", 50)),
        make_speed_result({"a": 1e6}),
        make_speed_result({"b": 4e8}, **hardware_options),
    )
    assert [[row[2] for row in rows] for rows in leaderboards] == [["66.7 min", "not timed"], ["not timed", "10.0 s"]]


def test_leaderboard_uses_single_timing_mode():
    eval_result = make_eval_result(make_model_scores("a", 80), make_model_scores("b", 50))
    leaderboards = build_leaderboard_rows(
        eval_result, make_speed_result({"a": 1e6}), make_speed_result({"a": 2e6, "b": 4e8}, mode="network")
    )
    # Only the network mode has timings for both models.
    assert [row[2] for row in leaderboards[0]] == ["33.3 min", "10.0 s"]


def test_duplicate_results_are_dropped_and_duplicate_names_are_qualified():
    leaderboards = build_leaderboard_rows(
        make_eval_result(make_model_scores("a", 50)),
        make_eval_result(make_model_scores("a", 50)),
        make_eval_result(make_model_scores("a", 80)),
    )
    assert [row[0] for row in leaderboards[0]] == ["a (3.json)", "a (1.json)"]


def test_timings_are_matched_by_precision():
    results = []
    for precision, correct_count, throughput in (("fp32", 80, 1e6), ("int8", 50, 2e6)):
        card, speed_result = ModelCard(name="a", precision=precision), make_speed_result({"a": throughput})
        results += [
            make_eval_result(make_model_scores("a", correct_count, card=card)),
            replace(speed_result, results=[replace(speed_result.results[0], card=card)]),
        ]
    assert build_leaderboard_rows(*results) == [[["a (fp32)", "0.860", "66.7 min"], ["a (int8)", "0.650", "33.3 min"]]]


def test_hazard_scores_separate_seen_and_unseen_events():
    tile_names = ["joplin-tornado_1", "moore-tornado_1", "hurricane-michael_1", "socal-fire_1"]
    model_scores = make_model_scores(
        "a", [20, 60, 80, 100], tile_names, seen_events=["moore-tornado", "hurricane-michael"]
    )
    scores_by_group = compute_hazard_scores(
        group_scores_by_tiles(make_result_files(make_eval_result(model_scores)))[0].entries[0]
    )
    expected_f1_by_group = {("wind", True): 0.7, ("wind", False): 0.2, ("fire", False): 1.0}
    assert {key: scores.dmg_0 for key, scores in scores_by_group.items()} == pytest.approx(expected_f1_by_group)


def test_confusion_matrix_is_row_normalized():
    table = build_confusion_heatmap(
        group_scores_by_tiles(make_result_files(make_eval_result(make_model_scores("a", 80))))[0].entries[0]
    ).table
    assert table.text_rows[0] == ["No damage", "80%", "20%", "0%", "0%", "0%", "500"]
    assert table.text_rows[3] == ["Destroyed", "20%", "0%", "0%", "80%", "0%", "500"]


def test_published_scores_are_labeled_and_excluded_from_frontier():
    speed_result = make_speed_result({"a": 1e6, "xview2-1": 1e3, "xview2-5": 1e5})
    plot = build_plot(make_eval_result(make_model_scores("a", 50)), speed_result)
    assert [
        [point.name for point in plot_points] for plot_points in (plot.frontier, plot.published, plot.unscored)
    ] == [
        ["a"],
        ["xview2-1"],
        ["xview2-5"],
    ]
    assert "0.811 quoted" in render_tradeoff_svg(plot)
    assert build_plot(make_eval_result(make_model_scores("a", 50), synthetic=True), speed_result).published == []


def test_plot_escapes_model_names():
    model_name = "$\\nope{$ <b>&\x07東京"
    svg = render_tradeoff_svg(
        build_plot(
            make_eval_result(make_model_scores(model_name, 50)),
            make_speed_result({model_name: 1e6}, cpu=SPECIAL_CHARACTER_NAME),
        )
    )
    assert "$\\nope{$ <b>& 東京" in [node.text for node in ElementTree.fromstring(svg).iter()]


@given(st.sets(st.tuples(st.integers(1, 6), st.integers(0, 5)), min_size=1))
def test_frontier_equals_non_dominated_points(points):
    frontier = TradeoffPlot("", [TradeoffPoint("", throughput, score) for throughput, score in points], [], []).frontier
    non_dominated_points = [
        point
        for point in points
        if not any(
            other_point != point and other_point[0] >= point[0] and other_point[1] >= point[1] for other_point in points
        )
    ]
    assert [(point.pixels_per_second, point.score) for point in frontier] == sorted(non_dominated_points)


def test_gallery_selects_best_and_worst_and_skips_sparse_tiles():
    tiles = [make_tile_counts(f"t_{correct_count}", correct_count) for correct_count in (50, 90, 10, 70, 30)] + [
        make_tile_counts("sparse_1", 100, building_count=2)
    ]
    selected_tiles = [(rank, tile.name) for rank, tile in select_best_and_worst_tiles(tiles)]
    assert selected_tiles == [("Best", "t_90"), ("Best", "t_70"), ("Worst", "t_10"), ("Worst", "t_30")]
    assert [rank for rank, _ in select_best_and_worst_tiles(tiles[:2])] == ["Best", "Worst"]
    assert (
        compute_pixel_accuracy(replace(tiles[0], building_pixels=(400, 100, 0))) == 0.4
    )  # 200 correct / (400 true + 100 false positive)


def test_timing_with_different_parameter_count_is_not_matched():
    speed_result = make_speed_result({"custom-model": 1e6})
    speed_result = replace(
        speed_result, results=[replace(speed_result.results[0], card=ModelCard(name="custom-model", parameters=5))]
    )
    for parameter_count, expect_match in ((5, True), (9, False)):
        recommendation = build_recommendation(
            make_eval_result(
                make_model_scores("custom-model", 80, card=ModelCard(name="custom-model", parameters=parameter_count))
            ),
            speed_result,
        )
        assert ("1,000 km²" in recommendation.summary[1]) == expect_match
