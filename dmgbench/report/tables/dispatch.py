"""Dispatch from the result kind to its table builder."""

from collections.abc import Callable
from typing import Any

from dmgbench.report.tables.fairness import build_adaptation_tables, build_fairness_study_tables, build_fairness_tables
from dmgbench.report.tables.scene import build_scene_tables
from dmgbench.report.tables.scores import build_eval_tables
from dmgbench.report.tables.speed import build_speed_tables
from dmgbench.report.tables.study import build_study_tables
from dmgbench.report.tables.table import Table
from dmgbench.results.base import Result

_TABLE_BUILDERS: dict[str, Callable[[Any], list[Table]]] = {
    "eval": build_eval_tables,
    "speed": build_speed_tables,
    "study": build_study_tables,
    "fairness": build_fairness_tables,
    "fairness-study": build_fairness_study_tables,
    "adapt": build_adaptation_tables,
    "scene": build_scene_tables,
}


def build_result_tables(result: Result) -> list[Table]:
    """Build the tables for a result of any kind.

    Args:
        result: Result record.

    Returns:
        The tables that the originating command printed.
    """
    return _TABLE_BUILDERS[result.kind](result)
