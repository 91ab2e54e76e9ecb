import json
from pathlib import Path

import msgspec
import pytest

from dmgbench.metrics.verification import find_metric_mismatches
from dmgbench.results.reader import RESULT_TYPE_BY_KIND, read_result

RELEASED_DIRECTORY = Path(__file__).parents[1] / "results" / "released"


@pytest.mark.parametrize("kind", RESULT_TYPE_BY_KIND)
def test_released_result_has_no_mismatch(kind):
    assert find_metric_mismatches(read_result(RELEASED_DIRECTORY / f"{kind}.json")) == []


@pytest.mark.parametrize(
    ("kind", "field_path", "expected_message"),
    [
        ("eval", ("results", 0, "overall", "score"), "fast: overall.score is 0.5, but recomputes to 0.27489"),
        ("eval", ("results", 0, "overall", "intervals", "score", 1), "fast: overall.intervals.score[1] is 0.5"),
        ("eval", ("results", 0, "events", "joplin-tornado", "dmg_2"), "fast: events.joplin-tornado.dmg_2 is 0.5"),
        ("eval", ("results", 0, "fairness", 0, "union", "worst"), "fast: fairness.hazard.union.worst is 0.5"),
        ("eval", ("comparisons", 0, "difference"), "fast minus siamese-unet: comparison.difference is 0.5"),
        ("speed", ("results", 0, "pixels_per_second"), "fast: network.pixels_per_second is 0.5"),
        ("speed", ("results", 0, "cost_per_1000_km2"), "fast: network.cost_per_1000_km2 is 0.5"),
        ("study", ("experiments", 0, "scores", "bld_1"), "tier1: scores.bld_1 is 0.5, but recomputes to 0"),
    ],
)
def test_edited_metric_is_reported(kind, field_path, expected_message):
    node = result_json = json.loads((RELEASED_DIRECTORY / f"{kind}.json").read_bytes())
    for key in field_path[:-1]:
        node = node[key]
    node[field_path[-1]] = 0.5

    mismatch, *_ = find_metric_mismatches(msgspec.convert(result_json, RESULT_TYPE_BY_KIND[kind]))

    assert mismatch.startswith(expected_message)
