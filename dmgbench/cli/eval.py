"""Command-line interface for scoring models and saved predictions against ground-truth labels."""

from pathlib import Path
from typing import Any

import click

from dmgbench.cli import _options
from dmgbench.cli._help import SectionedCommand


@click.command("eval", cls=SectionedCommand)
@_options.data_argument
@_options.models_option
@click.option(
    "--predictions",
    multiple=True,
    type=_options.PATH_TYPE,
    metavar="DIR",
    help="Score these saved masks. May be repeated.",
)
@_options.events_option
@click.option("--split", metavar="NAME", help="Score only the test tiles of this named split.")
@click.option(
    "--by",
    multiple=True,
    type=click.Choice(["event", "hazard", "density"], case_sensitive=False),
    help="Also report fairness metrics across these groups. May be repeated.",
)
@_options.advanced_option(
    "--trained-on",
    multiple=True,
    metavar="[NAME=]LIST",
    help="That model's training data: comma-separated events and xBD splits, or none.",
)
@_options.advanced_option("--include-trained", is_flag=True, help="Also score the tiles that a model trained on.")
@click.option("--skip-unlabelled", is_flag=True, help="Skip the pairs that have no labels.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Score a fixed sample of at most N tiles.")
@click.option(
    "--save-predictions",
    type=_options.PATH_TYPE,
    metavar="DIR",
    help="Keep the predicted masks, which --predictions can score again.",
)
@_options.advanced_option("--overwrite", is_flag=True, help="Replace other masks in the --save-predictions directory.")
@click.option("--robustness", is_flag=True, help="Also score each model on blurred, hazy and other degraded imagery.")
@_options.json_option
@_options.workers_option
@_options.batch_size_option
@_options.machine_name_option
@_options.scheduler_option
@_options.model_loading_options
def run_command(
    data_directory: Path,
    models: tuple[str, ...],
    predictions: tuple[Path, ...],
    events: tuple[str, ...],
    split: str | None,
    by: tuple[str, ...],
    include_trained: bool,
    skip_unlabelled: bool,
    limit: int | None,
    save_predictions: Path | None,
    overwrite: bool,
    machine_name: str | None,
    robustness: bool,
    json_file: Path | None,
    workers: int | None,
    batch_size: int | None,
    scheduler: str | None,
    **loading_options: Any,
) -> None:
    """Score models and saved predictions on labelled tiles.

    DATA is a directory of tiles in xBD's layout.
    """
    runs_models = bool(models or not predictions)
    if not runs_models and (loading_options["weights"] or loading_options["trained_on"] or robustness):
        raise click.UsageError(
            "--predictions runs no model. Add --model, or omit --weights, --trained-on and --robustness."
        )
    from dmgbench.cli._output import check_result_file, print_tables, print_warnings, save_result, show_progress
    from dmgbench.core.errors import raise_validation_errors
    from dmgbench.report.tables.coverage import build_coverage_warnings
    from dmgbench.report.tables.fairness import build_fairness_block_tables
    from dmgbench.report.tables.scores import build_eval_tables
    from dmgbench.workflows.evaluation.evaluate import evaluate, with_fairness

    check_result_file(json_file)
    journal_path = json_file.with_name(f".{json_file.name}.unfinished") if json_file and robustness else None
    with show_progress() as progress:
        result = evaluate(
            _options.build_model_specs(models, **loading_options) if runs_models else [],
            data_directory,
            predictions=predictions,
            events=events,
            split=split,
            include_trained=include_trained,
            skip_unlabelled=skip_unlabelled,
            limit=limit,
            save_predictions=save_predictions,
            overwrite=overwrite,
            machine_name=machine_name,
            robustness=robustness,
            journal=journal_path,
            workers=workers,
            batch_size=batch_size,
            scheduler=scheduler,
            progress=progress,
        )
    result = with_fairness(result, by)
    save_result(result, json_file)
    if journal_path and not result.failures:
        journal_path.unlink(missing_ok=True)
    print_tables(build_eval_tables(result))
    for model_scores in result.results:
        for fairness_block in model_scores.fairness:
            print_tables(build_fairness_block_tables(fairness_block, model_scores.model, result.synthetic))
    print_warnings(
        f"{model_scores.model}: {warning}"
        for model_scores in result.results
        if model_scores.card
        for warning in model_scores.card.remarks
    )
    print_warnings(build_coverage_warnings(result))
    raise_validation_errors([f"{failure.model} was not scored in full. {failure.error}" for failure in result.failures])
