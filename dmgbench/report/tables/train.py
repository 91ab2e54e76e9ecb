"""Summary table for the `train` command."""

from dmgbench.core.text_formatting import select_applicable_notes
from dmgbench.models.catalog import is_callable_reference
from dmgbench.report.tables.score_cells import METRIC_HEADINGS
from dmgbench.report.tables.table import SYNTHETIC_NOTE, Cell, Table, format_duration_cell, format_number
from dmgbench.results.evaluation import METRIC_NAMES
from dmgbench.training.trainer import TrainingResult

SMALL_DATASET_TILE_COUNT = 10


def build_training_table(result: TrainingResult, held_out_pair_count: int, unlabeled_tile_count: int) -> Table:
    """Build the table of validation metrics of a training run.

    Args:
        result: Result of the training run.
        held_out_pair_count: Number of labeled pairs reserved for evaluation.
        unlabeled_tile_count: Number of tiles skipped because they have no labels.

    Returns:
        One row per training stage, preceded by a row for the initial weights if they were evaluated.
    """
    config = result.config
    rows: list[list[Cell]] = (
        [["start", "0", "", *_format_metric_cells(result.initial_metrics)]] if result.initial_metrics else []
    )
    for stage_name, stage in result.stages.items():
        rows.append(
            [
                stage_name,
                f"{stage.best_step:,} of {config.steps:,}",
                format_duration_cell(stage.seconds),
                *_format_metric_cells(stage.validation),
            ]
        )
    tiles_description = f"the {result.validation_tiles} validation tiles used to select the checkpoint"
    if result.initial_metrics and not result.validation_tiles:
        tiles_description = "training tiles, which inflates the result"
    columns = ["Stage", "Best step", "Time", *METRIC_HEADINGS]
    return Table(
        f"{config.model}: pixel F1 on {tiles_description}",
        columns,
        rows,
        _build_training_notes(result, held_out_pair_count, unlabeled_tile_count),
    )


def _build_training_notes(result: TrainingResult, held_out_pair_count: int, unlabeled_tile_count: int) -> list[str]:
    config, last_stage = result.config, [*result.stages.values()][-1]
    usage_hint = (
        f"Pass it as --weights, with --model {config.model},"
        if is_callable_reference(str(config.model))
        else "Pass it as --model"
    )
    notes = [
        (
            f"Trained on {result.training_tiles:,} tiles, in batches of {config.batch_size} crops of {config.crop} px "
            f"({config.device}, {config.precision}, {config.augmentation} augmentation).",
            True,
        ),
        (f"{result.post_only_tiles:,} of them have no pre image.", result.post_only_tiles),
        (_format_damaged_fractions(result.initial_metrics, last_stage.validation), result.initial_metrics),
        (
            "No step improved on the initial weights, so they were kept.",
            not any(stage.best_step for stage in result.stages.values()),
        ),
        ("No tile was reserved for validation, so the final weights were kept.", not result.validation_tiles),
        (
            "With so few tiles, --all-tiles trains on the validation tiles too.",
            result.initial_metrics and result.validation_tiles and result.training_tiles < SMALL_DATASET_TILE_COUNT,
        ),
        (f"{held_out_pair_count:,} labelled pairs were held out, and never read.", held_out_pair_count),
        (
            "No pair was held out, so eval needs other data. --hold-out and --split reserve evaluation pairs.",
            not held_out_pair_count,
        ),
        (f"{unlabeled_tile_count:,} tiles without labels were skipped.", unlabeled_tile_count),
        (SYNTHETIC_NOTE, result.synthetic),
        (f"Wrote {result.checkpoint}. {usage_hint} to infer, eval or speed.", True),
        (
            "For a CPU, `dmgbench quantise` doubles its throughput.",
            config.model in ("fast", "slim") and not config.backbone,
        ),
    ]
    return select_applicable_notes(notes)


def _format_metric_cells(metrics: dict[str, float]) -> list[Cell]:
    return [format_number(metrics.get(metric_name), placeholder="-") for metric_name in METRIC_NAMES]


def _format_damaged_fractions(initial_metrics: dict[str, float], final_metrics: dict[str, float]) -> str:
    true_fraction, initial_fraction, final_fraction = (
        final_metrics.get("truly_damaged", 0),
        initial_metrics.get("called_damaged", 0),
        final_metrics.get("called_damaged", 0),
    )
    return (
        f"Damaged building area in these tiles: {true_fraction:.0%} true, "
        f"{initial_fraction:.0%} predicted before training, {final_fraction:.0%} after."
    )
