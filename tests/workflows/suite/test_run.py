import csv
import shutil
from pathlib import Path

import pytest

from dmgbench import DmgbenchError, read_result, run_suite
from dmgbench.results.reader import read_typed_result
from dmgbench.results.speed import SpeedResult
from dmgbench.workflows.suite import cells
from dmgbench.workflows.suite.definition import read_suite
from tests.fakes import ChannelModel, save_tile
from tests.report.factories import make_speed_result


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def count_forward_calls(suite_path):
    return len(suite_path.with_name("calls.txt").read_text())


def test_run_writes_results_report_and_numeric_csv(run_cli, suite_path):
    cli_result = run_cli("run", suite_path, "-o", "out", "--machine-name", "NC6")

    assert cli_result.exit_code == 0, cli_result.output
    file_names = sorted(path.name for path in Path("out").glob("[!.]*"))
    assert file_names == ["eval-fire.json", "eval-wind.json", "report.html", "results.csv"]
    result = read_result("out/eval-wind.json")
    assert (result.suite, result.dataset, result.machine_name) == ("test", "wind", "NC6")
    assert [(comparison.first, comparison.second) for comparison in result.comparisons] == [("exact", "=undamaged")]
    rows = read_csv("out/results.csv")
    metric_values = {(row["model"], row["dataset"], row["event"], row["metric"]): float(row["value"]) for row in rows}
    assert len(metric_values) == len(rows)
    assert metric_values["exact", "wind", "overall", "score"] == pytest.approx(1, abs=1e-5)
    # All four buildings are predicted as undamaged, and one is: F1 = 2 / (2 + 3).
    assert metric_values["'=undamaged", "fire", "socal-fire", "dmg_0"] == pytest.approx(0.4)
    assert all(float(row["low"]) <= float(row["high"]) for row in rows if row["low"] or row["high"])


def test_failed_model_exits_1_and_rerun_computes_only_missing_cells(run_cli, suite_path):
    suite_path.with_name("fail").touch()

    cli_result = run_cli("run", suite_path, "-o", "out")

    assert (cli_result.exit_code, "=undamaged was not scored on fire" in cli_result.stderr) == (1, True)
    assert {row["model"] for row in read_csv("out/results.csv")} == {"exact"}
    assert [failure.model for failure in read_result("out/eval-wind.json").failures] == ["=undamaged"]
    suite_path.with_name("fail").unlink()
    suite_run = run_suite(suite_path, "out")
    assert (suite_run.failures, suite_run.reused_count, count_forward_calls(suite_path)) == ([], 2, 7)


def test_cell_is_recomputed_if_weights_or_data_may_have_changed(suite_path):
    run_suite(suite_path, "out")

    assert run_suite(suite_path, "out").reused_count == 2  # the function has no checksum
    save_tile(suite_path.parent / "data", "socal-fire_00000002")
    run_suite(suite_path, "out")
    assert count_forward_calls(suite_path) == 7 + 3
    suite_path.with_name("checksum.txt").write_text("2")
    assert run_suite(suite_path, "out").reused_count == 0


def test_interrupted_run_resumes_model_without_checksum(suite_path):
    def interrupt_run(task, completed_count, total_count):
        if task == "Scoring exact on fire":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_suite(suite_path, "out", progress=interrupt_run)

    assert run_suite(suite_path, "out").reused_count == 2


def test_results_of_another_suite_are_not_replaced(suite_path):
    run_suite(suite_path, "out")
    suite_path.write_text(suite_path.read_text().replace('"test"', '"other"').replace('"fire"', '"burn"'))

    with pytest.raises(DmgbenchError, match="differs in suite"):
        run_suite(suite_path, "out")
    run_suite(suite_path, "out", overwrite=True)

    assert sorted(path.name for path in Path("out").glob("*.json")) == ["eval-burn.json", "eval-wind.json"]


def test_timings_are_named_after_entries_and_resume(suite_path, monkeypatch):
    timed_tile_counts = []

    def measure_speed(spec, data, *, tile_names, **options):
        timed_tile_counts.append(len(tile_names))
        return make_speed_result({"same-name": 1e6})

    monkeypatch.setattr(cells, "measure_speed", measure_speed)
    suite_path.write_text(suite_path.read_text() + '[speed]\nmachine-name = "NC6"\ndatasets = "fire"\n')

    for _ in range(2):
        run_suite(suite_path, "out")

    result = read_typed_result("out/speed-fire.json", SpeedResult)
    assert [timing.model for timing in result.results] == ["exact", "=undamaged"]
    assert timed_tile_counts == [2, 2, 2]
    [row, _] = [row for row in read_csv("out/results.csv") if row["metric"] == "pixels_per_second"]
    assert (row["machine"], row["mode"], float(row["value"])) == ("NC6", "pipeline", pytest.approx(1e6))


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ('name = "exact"', 'wieghts = "a"', r"\[\[models\]\] 1: unknown key 'wieghts'. Did you mean weights\?"),
        ('name = "exact"', 'weights = "a.pt"', r"\[\[models\]\] 1: weights is 'a.pt', but there is no .*project"),
        ('name = "exact"', 'name = "=undamaged"', "several tables have the name '=undamaged'"),
        ('name = "exact"', 'trained_on = "jopln"', r"\[\[models\]\] 1: --trained-on names jopln"),
        ('name = "exact"', 'datasets = ["flood"]', "there is no dataset 'flood'"),
        ('name = "exact"', 'precision = "int4"', "unknown value 'int4'"),
        ('name = "exact"', "name = exact", r"invalid TOML: .*line 15"),
        ("suite_models:Exact", "fsat", r"\[\[models\]\] 1: There is no model or file 'fsat'"),
        ('path = "data"', 'path = "missing"', r"(?s)2 errors.*\[\[datasets\]\] 1: path.*\[\[datasets\]\] 2: path"),
        ('"socal-fire"', '"nonexistent"', r"\[\[datasets\]\] 2: .* has no event nonexistent"),
        ('name = "fire"', "limit = 0", r"\[\[datasets\]\] 2: Expected `int` >= 1 - at `limit`"),
        ('name = "test"', "[speed]\nmodes = 'warm'", r"\[speed\]: modes has the unknown value 'warm'"),
        ("[[models]]", "[[model]]", "top level: unknown key 'model'. Did you mean models?"),
    ],
)
def test_invalid_suite_is_rejected_before_any_output(suite_path, old_text, new_text, expected_message):
    suite_path.write_text(suite_path.read_text().replace(old_text, new_text))

    with pytest.raises(DmgbenchError, match=expected_message):
        run_suite(suite_path, "out")

    assert not Path("out").exists()


def test_data_argument_replaces_path_of_named_dataset(suite_path, tmp_path):
    dataset_paths = [dataset.path for dataset in read_suite(suite_path, {"fire": tmp_path}).datasets]

    assert dataset_paths == [str(suite_path.parent / "data"), str(tmp_path)]
    with pytest.raises(DmgbenchError, match="write NAME="):
        read_suite(suite_path, tmp_path)


def test_quick_suite_scores_synthetic_data(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "measure_speed", lambda *_, **__: make_speed_result({"model": 1e6}))

    suite_run = run_suite("quick", tmp_path)

    eval_result, speed_result = suite_run.results.values()
    assert (eval_result.synthetic, suite_run.failures) == (True, [])
    assert (
        [model_scores.model for model_scores in eval_result.results]
        == [timing.model for timing in speed_result.results]
        == ["slim", "fast"]
    )


def test_gholami_suite_reports_paper_tables_and_skips_absent_event(twelve_tile_directory, tmp_path, monkeypatch):
    with pytest.raises(DmgbenchError, match="with --data"):
        run_suite("gholami-2022", tmp_path)
    monkeypatch.setattr(cells, "load_trained_model", lambda spec: ChannelModel())
    monkeypatch.setattr(cells, "measure_speed", lambda *_, **__: make_speed_result({"model": 1e6}, mode="cold"))
    data_directory = tmp_path / "xbd"
    shutil.copytree(twelve_tile_directory, data_directory, ignore=shutil.ignore_patterns("nepal*"))

    suite_run = run_suite("gholami-2022", tmp_path / "out", data=data_directory)

    assert [path.name for path in suite_run.results] == ["eval-random.json", "eval-joplin.json", "speed-random.json"]
    assert any(warning.startswith("Skipped the dataset nepal") for warning in suite_run.warnings)
    page_html = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert ("Table III" in page_html, "Table IV" in page_html, "xview2-5" in page_html) == (True, True, True)
