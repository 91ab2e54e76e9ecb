"""Tables for `fairness`, `eval --by`, the fairness studies and `adapt`."""

from collections.abc import Mapping, Sequence

from dmgbench.metrics.fairness import compute_gap_percent
from dmgbench.metrics.scores import MIN_COMPARISON_TILE_COUNT
from dmgbench.report.tables.published_fairness import PUBLISHED_FAIRNESS_METRICS
from dmgbench.report.tables.table import (
    SYNTHETIC_NOTE,
    Cell,
    Table,
    format_count,
    format_number,
    format_synthetic_suffix,
)
from dmgbench.results.fairness import (
    FAIRNESS_METRIC_NAMES,
    AdaptResult,
    FairnessBlock,
    FairnessMetrics,
    FairnessResult,
    FairnessStudyResult,
    GroupFairness,
    StudyRow,
)

FAIRNESS_HEADINGS = ["Mean IoU", "Class-std", "Worst", "Bottom 30%", "Top 30%"]
ALL_GROUPS_LABEL = "(all)"


def build_fairness_tables(result: FairnessResult) -> list[Table]:
    """Build the tables of the `fairness` command.

    Args:
        result: Result of `fairness`.

    Returns:
        The tables of `build_fairness_block_tables`, with notes on the excluded tiles.
    """
    notes = [f"{tile_count} tiles were excluded: {reason}." for reason, tile_count in result.left_out.items()]
    return build_fairness_block_tables(result.block, result.model, result.synthetic, notes)


def build_fairness_block_tables(
    fairness_block: FairnessBlock, model_name: str, is_synthetic: bool = False, notes: Sequence[str] = ()
) -> list[Table]:
    """Build the tables for one grouping of tiles.

    Args:
        fairness_block: Fairness metrics of each group.
        model_name: Name shown in the titles.
        is_synthetic: Whether to append the synthetic data marker to the title.
        notes: Additional footnotes for the first table.

    Returns:
        The table of the five fairness metrics and their gaps, then the per-class IoU table if any pixel is
        labeled.
    """
    title_suffix = format_synthetic_suffix(is_synthetic)
    named_groups = [
        *fairness_block.groups.items(),
        *(
            [(ALL_GROUPS_LABEL, fairness_block.union)]
            if fairness_block.union and len(fairness_block.groups) > 1
            else []
        ),
    ]
    rows = [
        [name, format_count(group.tiles), *_format_metric_cells(group), _format_mean_iou_interval(group)]
        for name, group in named_groups
    ]
    if gap := fairness_block.gap:
        rows.append(
            [
                f"gap: {gap.first} - {gap.second}",
                "",
                *_format_metric_cells(gap, "+"),
                _format_mean_iou_interval(gap, "+"),
            ]
        )
        rows.append(
            ["gap, % of the larger", "", *(_format_percent(gap.percent[name]) for name in FAIRNESS_METRIC_NAMES), ""]
        )
    heading = fairness_block.by.capitalize()
    metrics_table = Table(
        f"{model_name}: fairness by {fairness_block.by}{title_suffix}",
        [heading, "Tiles", *FAIRNESS_HEADINGS, "Mean IoU, 95%"],
        rows,
        [
            format_fairness_summary(fairness_block),
            *_build_block_notes(fairness_block),
            *notes,
            *([SYNTHETIC_NOTE] if is_synthetic else []),
        ],
    )
    if fairness_block.union is None:
        return [metrics_table]
    iou_rows = [[name, *map(_format_iou, group.class_iou.values())] for name, group in named_groups]
    return [
        metrics_table,
        Table(
            f"{model_name}: IoU of each class by {fairness_block.by}{title_suffix}",
            [heading, *fairness_block.union.class_iou],
            iou_rows,
        ),
    ]


def format_fairness_summary(fairness_block: FairnessBlock) -> str:
    """Summarize which group has the lowest mean IoU.

    Args:
        fairness_block: Fairness metrics of each group.

    Returns:
        Text that names the group, and states if the gap is untested or not statistically significant.
    """
    if fairness_block.gap is None:
        return "There is no gap to measure: it requires two groups with labelled pixels."
    if fairness_block.worst_served is None:
        return "There is no gap: the groups have equal mean IoU."
    group = fairness_block.groups[fairness_block.worst_served]
    if not fairness_block.gap.intervals:
        significance_note = f" An interval for the gap requires {MIN_COMPARISON_TILE_COUNT} tiles in each group."
    else:
        significance_note = " The gap is not statistically significant." if fairness_block.gap.within_noise else ""
    details = f"mean IoU {group.mean_iou:.3f}; worst class {_get_lowest_iou_class(group)}"
    return f"Worst group: {fairness_block.worst_served} ({details}).{significance_note}"


def build_fairness_study_tables(result: FairnessStudyResult) -> list[Table]:
    """Build the tables of a fairness study.

    Args:
        result: Result of the study.

    Returns:
        The measured metrics, then the published metrics in the same layout if the paper reports this task.
    """
    settings = result.settings
    initialization = "ImageNet" if settings.pretrained else "random"
    notes = [
        result.protocol,
        f"{settings.backbone} from {initialization} weights, "
        f"{settings.steps:,} steps of {settings.batch} crops of {settings.crop} px.",
        *(f"{row.name}: {format_fairness_summary(row.fairness)}" for row in result.rows),
        *([SYNTHETIC_NOTE] if result.synthetic else []),
    ]
    columns = ["Model", "Scored on", *FAIRNESS_HEADINGS]
    measured_rows = [
        table_row for row in result.rows for table_row in _build_study_rows(row.name, _get_metrics_by_area(row))
    ]
    if result.study not in PUBLISHED_FAIRNESS_METRICS:
        notes.append("No published values are available for this task.")
    tables = [
        Table(
            f"{result.study}: measured{format_synthetic_suffix(result.synthetic)}",
            columns,
            measured_rows,
            notes,
            text_column_count=2,
        )
    ]
    if published_metrics := PUBLISHED_FAIRNESS_METRICS.get(result.study):
        published_rows = [
            table_row
            for name, metrics_by_area in published_metrics.items()
            for table_row in _build_study_rows(name, metrics_by_area)
        ]
        note = "On all of LoveDA, with ResNet-50. The gaps are recomputed from the published values."
        tables.append(
            Table(
                f"{result.study}: quoted from Zhang et al. 2022", columns, published_rows, [note], text_column_count=2
            )
        )
    return tables


def build_adaptation_tables(result: AdaptResult) -> list[Table]:
    """Build the summary of an unsupervised adaptation run.

    Args:
        result: Result of `adapt`.

    Returns:
        One table with the model, settings and checkpoint.
    """
    rows = [
        ["Model", result.model],
        ["Event", result.event],
        ["Method", result.method],
        ["Image pairs", str(len(result.tiles))],
        ["Labels read", "none"],
        *([name.replace("_", " ").capitalize(), f"{value:g}"] for name, value in result.settings.items()),
        ["Checkpoint", result.checkpoint],
    ]
    notes = [
        "Adaptation can reduce accuracy. Label a few tiles, and compare both models with `dmgbench eval`.",
        *(["The model had already trained on labels of this event."] if result.trained_on_event else []),
        *([SYNTHETIC_NOTE] if result.synthetic else []),
    ]
    return [
        Table(
            f"Adaptation{format_synthetic_suffix(result.synthetic)}",
            ["Item", "Value"],
            rows,
            notes,
            text_column_count=2,
        )
    ]


def _get_metrics_by_area(study_row: StudyRow) -> dict[str, list[float]]:
    return {
        area: [getattr(group, metric_name) for metric_name in FAIRNESS_METRIC_NAMES]
        for area, group in study_row.fairness.groups.items()
    }


def _build_study_rows(model_name: str, metrics_by_area: Mapping[str, Sequence[float]]) -> list[list[Cell]]:
    rows = [[model_name, area, *map(_format_iou, metrics)] for area, metrics in metrics_by_area.items()]
    if metrics_by_area.keys() == {"rural", "urban"}:
        value_pairs = zip(metrics_by_area["rural"], metrics_by_area["urban"], strict=True)
        rows.append(
            [
                model_name,
                "gap",
                *(
                    f"{rural_iou - urban_iou:+.3f} ({_format_percent(compute_gap_percent(rural_iou, urban_iou))})"
                    for rural_iou, urban_iou in value_pairs
                ),
            ]
        )
    return rows


def _build_block_notes(fairness_block: FairnessBlock) -> list[str]:
    notes = []
    if fairness_block.dense_share is not None:
        notes.append(f"A tile is dense if labelled buildings cover {fairness_block.dense_share:.0%} of it or more.")
    if len(fairness_block.groups) > 2:
        notes.append("The gap is between the two extreme groups, so sampling variance inflates it.")
    if any(None in group.class_iou.values() for group in fairness_block.groups.values()):
        notes.append("A class absent from a group's ground truth (n/a) is excluded from that group's metrics.")
    if fairness_block.unlabelled_groups:
        notes.append(f"Nothing is labelled in: {', '.join(fairness_block.unlabelled_groups)}.")
    return notes


def _get_lowest_iou_class(group: GroupFairness) -> str:
    return next((class_name for class_name, iou in group.class_iou.items() if iou == group.worst), "unknown")


def _format_metric_cells(metrics: FairnessMetrics, sign_option: str = "") -> list[Cell]:
    return [
        format_number(getattr(metrics, metric_name), f"{{:{sign_option}.3f}}") for metric_name in FAIRNESS_METRIC_NAMES
    ]


def _format_mean_iou_interval(metrics: FairnessMetrics, sign_option: str = "") -> str:
    return " to ".join(f"{bound:{sign_option}.3f}" for bound in metrics.intervals.get("mean_iou", ()))


def _format_percent(percent: float | None) -> Cell:
    return format_number(percent, "{:+.1f}%", "n/a")


def _format_iou(iou: float | None) -> Cell:
    return format_number(iou, placeholder="n/a")
