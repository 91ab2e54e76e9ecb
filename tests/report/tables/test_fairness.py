import numpy as np
import pytest

from dmgbench.metrics.fairness import compute_fairness, compute_gap_percent
from dmgbench.report.tables.fairness import build_fairness_block_tables
from dmgbench.report.tables.published_fairness import PUBLISHED_FAIRNESS_METRICS


@pytest.mark.parametrize(
    ("study", "model_name", "expected_gaps", "expected_percents"),
    [
        ("fairness-a", "U-Net", [0.044, 0.0114, -0.021, 0.011, 0.037], "6.9 10.8 -4.4 2.2 5.0"),
        ("fairness-a", "DeepLabV3+", [0.035, 0.0086, 0, 0.015, 0.034], "5.5 8.8 n/a 3.0 4.6"),
        ("fairness-b", "No adaptation", [-0.122, 0.065, -0.183, -0.219, -0.049], "-25 33 -75 -69 -7.7"),
        ("fairness-b", "CBST", [-0.149, 0.110, -0.345, -0.304, -0.038], "-28 51 -95 -76 -5.9"),
        ("fairness-b", "IAST", [-0.117, 0.088, -0.202, -0.250, -0.042], "-24 39 -87 -76 -6.6"),
    ],
)
def test_published_gaps_match_published_metrics(study, model_name, expected_gaps, expected_percents):
    rural_metrics, urban_metrics = PUBLISHED_FAIRNESS_METRICS[study][model_name].values()

    assert np.subtract(rural_metrics, urban_metrics) == pytest.approx(expected_gaps, abs=5e-4)
    for rural_value, urban_value, published_percent in zip(
        rural_metrics, urban_metrics, expected_percents.split(), strict=True
    ):
        tolerance = 0.1 if "." in published_percent else 1
        assert compute_gap_percent(rural_value, urban_value) == (
            None if published_percent == "n/a" else pytest.approx(float(published_percent), abs=tolerance)
        )


def test_table_reports_lowest_iou_group_and_class():
    confusion_counts = {
        "rural": np.array([[[1, 0, 1], [1, 0, 3]]] * 5),
        "urban": np.array([[[3, 1, 0], [0, 0, 0]]] * 5),
    }

    metrics_table, class_iou_table = build_fairness_block_tables(
        compute_fairness(confusion_counts, ["road", "barren"]), "custom-model"
    )

    assert metrics_table.notes[0] == "Worst group: rural (mean IoU 0.375; worst class barren)."
    assert metrics_table.text_rows[-2][:3] == ["gap: rural - urban", "", "-0.375"]
    assert metrics_table.text_rows[-1][2] == "-50.0%"
    assert class_iou_table.text_rows[1] == ["urban", "0.750", "n/a"]


def test_unlabeled_tiles_produce_empty_table_with_note():
    [table] = build_fairness_block_tables(compute_fairness({"sparse": np.zeros((2, 5, 3))}, "abcde"), "custom-model")

    assert table.text_rows == []
    assert "Nothing is labelled in: sparse." in table.notes
