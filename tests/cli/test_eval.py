import json
import os
import warnings

import pytest

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.model_metadata import ModelCard
from dmgbench.data.degradations import ROBUSTNESS_SUITE
from dmgbench.workflows.evaluation.evaluate import evaluate
from dmgbench.workflows.pairs.infer import infer_folder
from tests.fakes import ChannelModel, save_tile

FAKE_MODEL_PATH = "tests.fakes:ChannelModel"


@pytest.fixture
def run_eval(tmp_path, monkeypatch, run_cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    save_tile(tmp_path / "data", "socal-fire_1")

    def invoke_eval(*options):
        cli_result, json_path = run_cli("eval", "data", *options, "--json", "e.json"), tmp_path / "e.json"
        return cli_result, json.loads(json_path.read_bytes()) if json_path.exists() else None

    return invoke_eval


def test_models_and_predictions_are_scored_under_unique_names(run_eval):
    for directory in ("a/masks", "b/masks", "c/channel-model"):
        infer_folder(ChannelModel(), "data", directory)

    cli_result, eval_record = run_eval(
        *(f"--predictions={directory}" for directory in ("a/masks", "b/masks", "c/channel-model")),
        "--model",
        FAKE_MODEL_PATH,
    )

    assert [row["model"] for row in eval_record["results"]] == [
        "channel-model",
        "a/masks",
        "b/masks",
        "c/channel-model",
    ]
    assert [comparison["within_noise"] for comparison in eval_record["comparisons"]] == [
        None
    ] * 6  # a significance test needs more than one tile
    assert ("not tested" in cli_result.stdout, "not statistically significant" in cli_result.stdout) == (True, False)


@pytest.mark.parametrize(
    "failing_option", ["--model=needs_cuda:predict", "--model=needs_cuda:absent", "--predictions=data"]
)
def test_failed_model_preserves_other_scores(run_eval, tmp_path, failing_option):
    (tmp_path / "needs_cuda.py").write_text("def predict(pre, post):\n    return scan_cuda.forward(pre, post)\n")

    cli_result, eval_record = run_eval(failing_option, "--model", FAKE_MODEL_PATH)

    [failure] = eval_record["failures"]
    assert (cli_result.exit_code, [row["model"] for row in eval_record["results"]]) == (1, ["channel-model"])
    assert "channel-model: overall" in cli_result.stdout
    assert failure["error"] in cli_result.stderr


def test_random_weights_are_rejected(tmp_path):
    save_tile(tmp_path, "socal-fire_1")
    model = ChannelModel()
    model.card = ModelCard(name="untrained", random_weights=True)
    with pytest.raises(DmgbenchError, match=r"untrained has random weights.*--weights"):
        evaluate(model, tmp_path)


def test_robustness_scores_each_degradation_at_three_levels(run_eval):
    cli_result, eval_record = run_eval("--model", FAKE_MODEL_PATH, "--robustness")

    rows_by_degradation = {(row["kind"], row["level"]): row for row in eval_record["results"][0]["robustness"]}
    assert list(rows_by_degradation) == [(degradation.kind, degradation.level) for degradation in ROBUSTNESS_SUITE]
    assert len(rows_by_degradation) == 24
    # This model detects buildings in the pre image, and reads their class from the post image.
    assert rows_by_degradation["misregistration", 3]["bld_1"] == 1 > rows_by_degradation["coarser-pixels", 3]["bld_1"]
    assert rows_by_degradation["misregistration", 3]["score"] < eval_record["results"][0]["overall"]["score"]
    assert "channel-model: robustness" in cli_result.stdout
    assert run_eval("--predictions", "data", "--robustness")[0].exit_code == 2


def test_robustness_resumes_unless_tiles_changed(run_eval, tmp_path, monkeypatch):
    def run_robustness(max_call_count=None):
        forward_calls = []

        def forward(_, inputs):
            if len(forward_calls) == max_call_count:
                raise DmgbenchError("stopped")
            return forward_calls.append(1) or inputs

        monkeypatch.setattr(ChannelModel, "forward", forward)
        eval_record = run_eval("--model", FAKE_MODEL_PATH, "--robustness")[1]
        return len(forward_calls), eval_record and eval_record["results"][0]["robustness"]

    forward_count, uninterrupted_rows = run_robustness()
    assert (forward_count, list(tmp_path.glob(".e.json*"))) == (25, [])
    run_robustness(max_call_count=20)
    forward_count, resumed_rows = run_robustness()
    assert forward_count < 25 and resumed_rows == uninterrupted_rows
    run_robustness(max_call_count=20)
    os.utime(next(tmp_path.glob("data/images/*")), (1, 1))
    assert run_robustness()[0] == 25


def test_outdated_robustness_journal_is_reported(tmp_path):
    def run_robustness(*precisions):
        models = [ChannelModel() for _ in precisions]
        for model, precision in zip(models, precisions, strict=True):
            model.card = ModelCard(name=f"net-{precision}", precision=precision, weights_sha256="0")
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            evaluate(models, tmp_path / "data", robustness=True, journal=tmp_path / "journal")
        return [str(warning.message) for warning in caught_warnings if "journal" in str(warning.message)]

    save_tile(tmp_path / "data", "socal-fire_1")
    assert run_robustness("fp32") == run_robustness("fp32", "fp16") == []
    [message] = run_robustness("int8")
    assert "in int8 are computed from the start" in message and "--precision" in message


def test_duplicate_model_names_fall_back_to_sources(run_eval, tmp_path):
    (tmp_path / "alias.py").write_text("from tests.fakes import ChannelModel as Alias")
    cli_result, eval_record = run_eval("--model", FAKE_MODEL_PATH, "--model", "alias:Alias")
    assert [row["model"] for row in eval_record["results"]] == [FAKE_MODEL_PATH, "alias:Alias"]
    assert f"{FAKE_MODEL_PATH} - alias:Alias" in cli_result.stdout


def test_duplicate_weights_option_is_rejected(run_eval):
    cli_result, _ = run_eval("--model", "fast", "--weights", "fast=a.safetensors", "--weights", "fast=b.safetensors")
    assert cli_result.exit_code == 2 and "twice for fast" in cli_result.stderr
