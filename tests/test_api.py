import inspect
import re
from pathlib import Path

import pytest

import dmgbench

API_DOCS = (Path(__file__).parents[1] / "docs" / "python-api.md").read_text("utf-8")


def test_documented_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", API_DOCS, re.S)), namespace)

    assert dmgbench.read_result("eval.json") == namespace["result"]
    assert namespace["prediction"].damage.shape == (300, 400)


def test_every_public_name_loads_and_is_documented():
    assert [getattr(dmgbench, name).__name__ for name in dmgbench.__all__ if name in API_DOCS] == dmgbench.__all__


def test_public_functions_have_no_var_keyword_parameters():
    functions = filter(inspect.isfunction, (getattr(dmgbench, name) for name in dmgbench.__all__))
    assert [function.__name__ for function in functions if inspect.getfullargspec(function).varkw] == []


def test_scalar_argument_is_accepted_as_single_item_list(tmp_path):
    result_path = Path(__file__).with_name("results") / "released" / "eval.json"
    for path_argument in (result_path, str(result_path)):
        assert dmgbench.write_report(path_argument, tmp_path / "one.md") == dmgbench.write_report(
            [result_path], tmp_path / "list.md"
        )
        assert dmgbench.write_table(path_argument, "events", tmp_path / "events.md").rows

    [fairness_block] = dmgbench.with_fairness(dmgbench.read_result(result_path), "event").results[0].fairness
    assert fairness_block.by == "event"
    with pytest.raises(dmgbench.DmgbenchError, match="no model or file"):
        dmgbench.measure_speed(tmp_path / "missing.onnx", modes="cold")
