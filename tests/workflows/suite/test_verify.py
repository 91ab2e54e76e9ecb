import json
import sys
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from dmgbench import evaluate, verify_result, write_result
from tests.fakes import save_image, save_label


@pytest.fixture
def eval_result(suite_path, monkeypatch):
    """The scores of a perfect model on seven tiles, also saved as eval.json in the working directory."""
    monkeypatch.chdir(suite_path.parent)
    result = evaluate("suite_models:Exact", "data", save_predictions="masks")
    write_result(result, "eval.json")
    return result


def test_unchanged_result_passes_every_check(run_cli, eval_result):
    cli_result = run_cli("verify", "eval.json", "--data", "data", "--limit", 3)

    assert (cli_result.exit_code, cli_result.stdout.splitlines()) == (
        0,
        [
            "eval.json: the metrics match the counts.",
            "eval.json: the images of 7 tiles match their content hash.",
            "eval.json: the labels of 7 tiles match their content hash.",
            "eval.json: exact reproduces its counts on 3 tiles.",
            "Verified.",
        ],
    )
    assert len(Path("calls.txt").read_text()) == 7 + 3


def test_edited_score_exits_3(run_cli, eval_result):
    result_fields = json.loads(Path("eval.json").read_bytes())
    result_fields["results"][0]["overall"]["score"] = 0.5
    Path("eval.json").write_text(json.dumps(result_fields))

    cli_result = run_cli("verify", "eval.json")

    assert (cli_result.exit_code, "exact: overall.score is 0.5, but recomputes to 1" in cli_result.stdout) == (3, True)


@pytest.mark.parametrize(
    ("modify_files", "expected_message"),
    [
        (
            lambda: save_image(Path("data/images/socal-fire_00000001_pre_disaster.png"), np.ones((32, 32, 3), "uint8")),
            "the images of socal-fire_00000001 differ",
        ),
        (
            lambda: save_label(Path("data/labels/socal-fire_00000001_post_disaster.json"), []),
            "the labels of socal-fire_00000001 differ",
        ),
        (lambda: [path.unlink() for path in Path("data").glob("*/socal*1_*")], "the data lacks socal-fire_00000001"),
        (lambda: Path("checksum.txt").write_text("2"), "exact: the weights on this machine differ"),
    ],
)
def test_changed_data_or_weights_are_mismatches(eval_result, modify_files, expected_message):
    modify_files()

    [mismatch] = verify_result(eval_result, "data").mismatches

    assert expected_message in mismatch


def test_consistent_counts_of_another_model_fail_only_when_tiles_run_again(eval_result):
    [weak_scores] = evaluate("suite_models:predict_undamaged", "data").results
    modified_result = replace(
        eval_result, results=[replace(eval_result.results[0], spec=weak_scores.spec, card=weak_scores.card)]
    )

    assert verify_result(modified_result).verified
    [mismatch] = verify_result(modified_result, "data").mismatches
    assert "the pixel counts of 7 tiles differ by 75.00%" in mismatch  # 3 of 4 buildings are in another class


def test_saved_masks_verify_result_without_model(eval_result):
    Path("suite_models.py").unlink()

    assert (
        verify_result(eval_result, "data", predictions="masks").passed[-1].endswith("reproduces its counts on 7 tiles.")
    )
    save_image(Path("masks/socal-fire_00000000_damage.png"), np.ones((32, 32), np.uint8))
    assert not verify_result(eval_result, "data", predictions="masks").verified


def test_module_with_other_checksum_is_imported_only_if_trusted(eval_result):
    Path("suite_models.py").write_text(Path("suite_models.py").read_text() + "# edited\n")
    del sys.modules["suite_models"]

    [warning] = verify_result(eval_result, "data").warnings

    assert ("add --trust exact" in warning, "suite_models" in sys.modules) == (True, False)
    assert verify_result(eval_result, "data", trusted_models="exact").warnings == []


def test_model_file_without_suffix_requires_trust(eval_result):
    Path(".onnx").touch()  # has no suffix, so the registry would load it as a torch file
    [model_scores] = eval_result.results
    model_scores = replace(model_scores, spec=replace(model_scores.spec, model=".onnx"), predictions=None)

    [warning] = verify_result(replace(eval_result, results=[model_scores]), "data").warnings

    assert "--trust" in warning
