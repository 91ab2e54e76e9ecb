import json

import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.accuracy.regression_gate import NOISE_LEVELS, simulate_comparison
from dmgbench import DmgbenchError, compare_results, run_suite, write_result
from dmgbench.metrics.timing import add_timing_statistics
from dmgbench.results.evaluation import ModelFailure
from dmgbench.results.speed import Timing
from tests.fakes import save_image
from tests.report.factories import TILE_NAMES, make_eval_result, make_model_scores, make_speed_result

BASE_SCORES = make_eval_result(make_model_scores("old", [70, 80, 90, 60, 75]))


def make_timings(sample_seconds, model_name="model", **options):
    result = make_speed_result({model_name: 1e6}, **options)
    timing = replace(result.results[0], seconds=list(sample_seconds), pixels_per_sample=10**6)
    return replace(result, results=[add_timing_statistics(timing)])


@pytest.mark.parametrize(
    ("correct_counts", "expected_verdict", "expected_status"),
    [
        ([70, 80, 90, 60, 75], "within tolerance", 0),
        ([69, 79, 89, 59, 74], "within tolerance", 0),  # significant, but only 0.7 x 0.01
        ([64, 76, 85, 55, 70], "regression", 3),
        ([30, 95, 95, 60, 70], "inconclusive", 0),
        ([80, 91, 99, 70, 85], "improvement", 0),
    ],
)
def test_score_verdict_sets_exit_status(run_cli, tmp_path, correct_counts, expected_verdict, expected_status):
    write_result(BASE_SCORES, tmp_path / "base.json")
    write_result(make_eval_result(make_model_scores("new", correct_counts)), tmp_path / "new.json")

    cli_result = run_cli("compare", tmp_path / "base.json", tmp_path / "new.json", "--json", tmp_path / "out.json")

    change = json.loads((tmp_path / "out.json").read_bytes())["scores"][0]
    assert (cli_result.exit_code, change["verdict"]) == (expected_status, expected_verdict)
    assert change["difference"] == pytest.approx(0.7 * (sum(correct_counts) - 375) / 500, abs=1e-6)
    assert f"{change['interval'][0]:+.3f} to {change['interval'][1]:+.3f}" in cli_result.stdout


def test_score_interval_equals_paired_t_interval_for_linear_metric():
    new_scores = make_eval_result(make_model_scores("new", [64, 76, 85, 55, 70]))

    change = compare_results(BASE_SCORES, new_scores, max_score_drop=0.04).scores[0]

    # The differences 6, 4, 5, 5, 5 have a standard error of sqrt(0.1), and t(4) is 2.776.
    assert change.interval == pytest.approx([0.007 * (-5 + sign * 2.776 * 0.1**0.5) for sign in (-1, 1)], abs=1e-5)
    assert change.verdict == "within tolerance"


@pytest.mark.parametrize(
    ("new_seconds", "expected_verdict"),
    [
        ([1.02, 1.03, 1.04], "within tolerance"),
        ([1.19, 1.2, 1.21], "regression"),
        ([0.9, 1.2, 1.6], "inconclusive"),
        ([2], "inconclusive"),
        ([0.5, 0.5, 0.5], "improvement"),
    ],
)
def test_timing_verdict(new_seconds, expected_verdict):
    [change] = compare_results(make_timings([0.99, 1, 1.01]), make_timings(new_seconds, "renamed")).timings

    assert (change.slowdown, change.verdict) == (
        pytest.approx(new_seconds[len(new_seconds) // 2] - 1),
        expected_verdict,
    )


def test_false_positive_rate_is_at_most_5_percent_and_slowdown_is_detected():
    assert sum(simulate_comparison(seed, NOISE_LEVELS[1]).regressed for seed in range(100)) <= 5
    assert all(simulate_comparison(seed, NOISE_LEVELS[1], slowdown=0.3).regressed for seed in range(10))


@pytest.mark.parametrize(
    ("base_result", "new_result", "expected_message"),
    [
        (BASE_SCORES, make_eval_result(make_model_scores("old", 70, TILE_NAMES[:4])), r"other tiles \(5 and 4\)"),
        (BASE_SCORES, make_timings([1]), "no scores or timings of the same model"),
        (BASE_SCORES, replace(BASE_SCORES, failures=[ModelFailure("old", "Out of memory.")]), "old failed"),
        (make_timings([1]), make_timings([1], cpu="Other CPU"), "different hardware"),
        (make_timings([1]), make_timings([1], device="cuda:0"), "different hardware"),
        (make_timings([1]), make_timings([1], mode="cold"), "the same --mode"),
        (make_timings([1]), replace(make_timings([1]), size=(256, 256)), "the same --size"),
        (make_timings([1]), replace(make_timings([1]), price_per_hour=1), "was edited"),
    ],
)
def test_incomparable_results_are_rejected(base_result, new_result, expected_message):
    with pytest.raises(DmgbenchError, match=expected_message):
        compare_results(base_result, new_result)


def test_failed_timing_of_renamed_model_is_rejected():
    base_results = [make_timings([1], "old", mode=mode) for mode in ("network", "pipeline")]
    failed_result = replace(make_timings([1]), results=[Timing(model="new", mode="pipeline", error="Out of memory.")])

    with pytest.raises(DmgbenchError, match="new failed"):
        compare_results(base_results, [make_timings([1], "new", mode="network"), failed_result])


def test_scores_only_ignores_timings_from_other_hardware():
    result = compare_results(
        [BASE_SCORES, make_timings([1])], [BASE_SCORES, make_timings([1], cpu="Other CPU")], scores_only=True
    )

    assert (result.timings, result.scores[0].difference) == ([], 0)


def test_run_directories_are_paired_by_model_and_data(run_cli, suite_path):
    for directory_name in ("base", "new"):
        run_suite(suite_path, directory_name)
    for _ in range(2):  # the second comparison ignores the output of the first
        assert run_cli("compare", "base", "new", "--json", "new/comparison.json").exit_code == 0

    verdicts_by_model_and_dataset = {
        (change.model, change.dataset): change.verdict for change in compare_results("base", "new").scores[::6]
    }
    assert list(verdicts_by_model_and_dataset.values()) == ["within tolerance"] * 4

    image_path = suite_path.parent / "data" / "images" / "socal-fire_00000000_post_disaster.png"
    save_image(image_path, np.full((32, 32, 3), 1, np.uint8))
    run_suite(suite_path, "new")
    cli_result = run_cli("compare", "base", "new")
    assert (cli_result.exit_code, "different data, with other images" in cli_result.stderr) == (1, True)
