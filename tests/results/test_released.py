"""Tests on the files in released/, which dmgbench 0.1.0 wrote for synthetic data."""

import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dmgbench.core.errors import DmgbenchError
from dmgbench.results.reader import RESULT_TYPE_BY_KIND, read_result, read_typed_result
from dmgbench.results.scene import SceneResult
from dmgbench.workflows.report.write import write_report

RELEASED_PATHS = {kind: Path(__file__).with_name("released") / f"{kind}.json" for kind in RESULT_TYPE_BY_KIND}


def collect_leaves(node, node_path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else None
    if children is None:
        return {node_path: node}
    return {
        leaf_path: leaf
        for key, child in children
        for leaf_path, leaf in collect_leaves(child, (*node_path, key)).items()
    }


@pytest.mark.parametrize("kind", RESULT_TYPE_BY_KIND)
def test_released_result_round_trips_every_value(kind):
    result = read_result(RELEASED_PATHS[kind])
    round_tripped_leaves = collect_leaves(json.loads(msgspec.json.encode(result)))
    assert result.kind == kind
    assert collect_leaves(json.loads(RELEASED_PATHS[kind].read_bytes())).items() <= round_tripped_leaves.items()


def test_released_results_of_every_kind_render_in_one_report(tmp_path):
    report = write_report(list(RELEASED_PATHS.values()), tmp_path / "report.html")

    page_html = (tmp_path / "report.html").read_text("utf-8")
    assert {"leaderboard", "speed", "fairness", "studies", "scenes"} <= {section.key for section in report.sections}
    assert all(f"{kind}.json" in page_html for kind in RESULT_TYPE_BY_KIND)
    # The file records a non-significant difference, but three tiles are too few for a significance test.
    assert ("was not tested" in page_html, "not statistically significant" in page_html) == (True, False)


def test_unexpected_result_kind_is_rejected():
    with pytest.raises(DmgbenchError, match=r"eval\.json has the result kind 'eval', not 'scene'"):
        read_typed_result(RELEASED_PATHS["eval"], SceneResult)


@settings(max_examples=150)
@given(
    st.data(),
    st.sampled_from(list(RESULT_TYPE_BY_KIND)),
    st.sampled_from(["delete", None, 0, -1, 10**30, 1e300, "x", [], {}]),
)
def test_mutated_result_produces_report_or_user_error(tmp_path, data, kind, replacement_value):
    node = result_json = json.loads(RELEASED_PATHS[kind].read_bytes())
    leaf_path = data.draw(st.sampled_from(list(collect_leaves(result_json))))
    *parent_keys, key = leaf_path[: data.draw(st.integers(1, len(leaf_path)))]
    for parent_key in parent_keys:
        node = node[parent_key]
    node.pop(key) if replacement_value == "delete" else node.__setitem__(key, replacement_value)
    (tmp_path / "changed.json").write_text(json.dumps(result_json))
    try:
        write_report([tmp_path / "changed.json"], tmp_path / "out.md")
    except DmgbenchError as error:
        assert "changed.json" in str(error)
    else:
        assert (tmp_path / "out.md").read_text("utf-8").startswith("# dmgbench report")
