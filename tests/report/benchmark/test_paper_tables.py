import pytest

from dmgbench.core.errors import DmgbenchError
from dmgbench.report.benchmark.page import format_markdown_report
from dmgbench.report.benchmark.paper_tables import TABLE_NAMES, build_paper_table
from dmgbench.report.benchmark.sections import build_report
from dmgbench.results.base import write_result
from dmgbench.workflows.report.write import write_table
from tests.report.factories import (
    TILE_NAMES,
    add_diagnostics,
    make_eval_result,
    make_model_scores,
    make_result_files,
    make_speed_result,
)
from tests.results.test_released import RELEASED_PATHS

CHECKPOINT_PATH = "/home/me/runs/custom-model/best.safetensors"


@pytest.fixture
def result_paths(tmp_path):
    flood_tile_names = [f"nepal-flooding_{index}" for index in range(5)]
    results = [
        make_eval_result(
            add_diagnostics(make_model_scores(CHECKPOINT_PATH, 80)),
            add_diagnostics(make_model_scores("fast", 50)),
            split="without-joplin-tornado",
        ),
        make_eval_result(
            make_model_scores(CHECKPOINT_PATH, 40, flood_tile_names), make_model_scores("fast", 60, flood_tile_names)
        ),
        make_speed_result({CHECKPOINT_PATH: 1e6, "fast": 2e6, "siamese-unet": 6e5, "xview2-5": 2e5}),
    ]
    output_paths = [tmp_path / str(index) / "result.json" for index in range(len(results))]
    for result, path in zip(results, output_paths, strict=True):
        write_result(result, path)
    return output_paths


@pytest.mark.parametrize("table_name", TABLE_NAMES)
def test_table_has_latex_label_and_no_local_paths(result_paths, tmp_path, table_name):
    write_table([*result_paths, RELEASED_PATHS["study"]], table_name, tmp_path / "table.tex")
    latex_source = (tmp_path / "table.tex").read_text("utf-8")
    assert latex_source.count(r"\begin{tabular}") == latex_source.count(rf"\label{{tab:{table_name}}}") == 1
    assert not any(path in latex_source for path in ("/home", ".json", ".safetensors"))


def test_bold_marks_best_measured_score_per_tile_set(result_paths, tmp_path):
    table = write_table(result_paths, "leaderboard", tmp_path / "table.md", quoted=True)

    scores = [row[table.columns.index("Score")] for row in table.rows]
    assert [(row[1], str(score), score.is_best) for row, score in zip(table.rows, scores, strict=True)][:5] == [
        ("custom-model", "0.860", True),
        ("fast", "0.650", False),
        ("fast", "0.720", True),
        ("custom-model", "0.580", False),
        ("xview2-1 (quoted)", "0.811", False),
    ]
    assert "| **0.860** |" in (tmp_path / "table.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("table_name", "file_name", "expected_message"),
    [
        ("scores", "t.tex", "Choose from: recommendation, leaderboard"),
        ("robustness", "t.tex", "dmgbench eval --robustness"),
        ("leaderboard", "t.html", r"one of \.md, \.csv, \.tex"),
    ],
)
def test_invalid_table_request_raises_error(result_paths, tmp_path, table_name, file_name, expected_message):
    with pytest.raises(DmgbenchError, match=expected_message):
        write_table(result_paths[1:], table_name, tmp_path / file_name)


def test_gholami_scores_table_pairs_quoted_and_measured_rows_by_split(result_paths, tmp_path):
    table = write_table(result_paths, "gholami-scores", tmp_path / "table.md")

    assert [(*row[:2], row[-1]) for row in table.text_rows] == [
        ("Joplin held out", "paper (quoted)", "0.56"),
        ("", "custom-model", "0.800"),
        ("", "fast", "0.500"),
    ]


def test_gholami_speed_table_compares_cold_mode_ratios():
    throughputs_by_model = {"siamese-unet": 6e5, "xview2-5": 1.5e5, "xview2-4": 3e5, "xview2-1": 1e3}
    result_files = make_result_files(
        make_speed_result(dict.fromkeys(throughputs_by_model, 1e6), mode="network"),
        make_speed_result(throughputs_by_model, mode="cold", timing_fields={"random_weights": True}),
    )

    table = build_paper_table("gholami-speed", result_files)

    assert table.text_rows == [
        ["Fastest winner", "xview2-5", "3x", "4.0x"],
        ["First place", "xview2-1", "over 50x", "600.0x"],
    ]
    assert "xview2-1 was timed with random weights." in table.notes
    assert "Winners that were not timed: xview2-2, xview2-3." in table.notes


def test_quoted_rows_and_fairness_tables_appear_only_on_request():
    tile_names = [*TILE_NAMES, "nepal-flooding_1", "nepal-flooding_2"]
    result_files = make_result_files(
        make_eval_result(make_model_scores("siamese-unet", 50, tile_names), split="random"),
        make_speed_result({"siamese-unet": 1e6, "xview2-1": 1e3}),
    )

    default_text = format_markdown_report(build_report(result_files))
    requested_text = format_markdown_report(
        build_report(result_files, include_published_scores=True, include_fairness=True)
    )

    for phrase in ("Published scores", "Table III", "Table IV", "Gaps between groups"):
        assert (phrase in default_text, phrase in requested_text) == (False, True)
    assert [row[0] for row in build_paper_table("leaderboard", result_files).rows] == ["siamese-unet"]


def test_speed_table_separates_modes_and_keeps_caveats():
    result_files = make_result_files(
        make_speed_result({"a": 1e6}, timing_fields={"seconds": [0.5, 1, 1.5]}),
        make_speed_result({"a": 4e6}, cpu="Other CPU", mode="network", timing_fields={"random_weights": True}),
    )

    table = build_paper_table("speed", result_files)

    assert [
        {column: cell for column, cell in zip(table.columns, row, strict=True) if "mode" in column and cell}
        for row in table.text_rows
    ] == [{"Pixels/s,\npipeline mode": "1,000,000"}, {"Pixels/s,\nnetwork mode": "4,000,000"}]
    assert {"The pipeline timing of a was noisy.", "a was timed with random weights."} <= {*table.notes}


def test_repeated_timings_are_all_kept():
    result_files = make_result_files(
        make_eval_result(make_model_scores("a", 80)),
        *(make_speed_result({"a": throughput}) for throughput in (1e6, 2e6, 2e6)),
    )

    assert [row[:3:2] for row in build_paper_table("speed", result_files).text_rows] == [
        ["a, run 2", "2,000,000"],
        ["a, run 1", "1,000,000"],
    ]
    assert [row[0] for row in build_paper_table("machines", result_files).rows] == ["a, run 2", "a, run 1"]
    recommendation = build_report(result_files).recommendation
    assert "67 minutes" in recommendation.summary[1]
    assert "a was timed 2 times, at 1.00 and 2.00 Mpx/s; the slowest is used." in " ".join(recommendation.reasons)


def test_machines_table_lists_throughput_latency_time_and_cost():
    timing_fields = {"latency_seconds": [0.01] * 99 + [0.2] * 2}
    result_files = make_result_files(
        make_speed_result({"a": 1e6}, machine_name="laptop"),
        make_speed_result({"a": 4e8}, timing_fields=timing_fields, machine_name="vm", price_per_hour=3.6),
    )

    assert build_paper_table("machines", result_files).text_rows == [
        ["a", "vm, 4 CPU cores (Test CPU)", "fp32", "400", "10.0", "200", "10.0 s", "0.0100"],
        ["a", "laptop, 4 CPU cores (Test CPU)", "fp32", "1.00", "not recorded", "not recorded", "66.7 min", "no price"],
    ]
