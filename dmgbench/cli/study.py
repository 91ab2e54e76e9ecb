"""Command-line interface for training and scoring the experiments of a damage study or a fairness study."""

from pathlib import Path
from typing import Any

import click

from dmgbench.cli import _options, _training
from dmgbench.cli._help import SectionedCommand

DAMAGE_STUDIES = ("paper", "tier1", "leave-one-out")
FAIRNESS_STUDIES = ("fairness-a", "fairness-b", "fairness-c")
FAIRNESS_OPTIONS = ("steps", "backbone", "crop", "pretrained", "device", "overwrite")


@click.command("study", cls=SectionedCommand)
@click.argument("name", type=click.Choice([*DAMAGE_STUDIES, *FAIRNESS_STUDIES], case_sensitive=False), metavar="NAME")
@_options.data_argument
@_options.output_option
@click.option("--dry-run", is_flag=True, default=None, help="Show the runs, and an estimate of their time.")
@_training.training_options
def run_command(name: str, data_directory: Path, output_directory: Path, **options: Any) -> None:
    """Train and score a set of experiments. Repeat the command to resume.

    \b
    NAME           DATA    Experiments
    paper          xBD     Table III of Gholami et al.: random split, Joplin and Nepal held out
    tier1          xBD     Its Table II: the train split alone
    leave-one-out  xBD     Each event held out in turn
    fairness-a|b|c LoveDA  The fairness studies; they take --steps, --backbone, --crop,
                           --no-pretrained, --device and --overwrite
    """
    specified_options = _training.drop_unset_options(options)
    if name in DAMAGE_STUDIES:
        _run_damage_study(name, data_directory, output_directory, **specified_options)
    elif unsupported_options := [option for option in specified_options if option not in FAIRNESS_OPTIONS]:
        raise click.UsageError(f"{name} does not take --{unsupported_options[0].replace('_', '-')}.")
    else:
        _run_fairness_study(name, data_directory, output_directory, **specified_options)


def _run_damage_study(study_name: str, data_directory: Path, output_directory: Path, **options: Any) -> None:
    from dmgbench.cli._output import get_command_line, print_tables, show_progress
    from dmgbench.report.tables.study import build_study_tables
    from dmgbench.workflows.training.studies import run_study

    with show_progress() as progress:
        result = run_study(
            study_name, data_directory, output_directory, command=get_command_line(), progress=progress, **options
        )
    if result:
        print_tables(build_study_tables(result))


def _run_fairness_study(
    study_name: str, data_directory: Path, output_directory: Path, device: str, overwrite: bool, **settings: Any
) -> None:
    from dmgbench.cli._output import get_command_line, print_tables, show_progress
    from dmgbench.report.tables.fairness import build_fairness_study_tables
    from dmgbench.results.fairness import LandSettings
    from dmgbench.workflows.fairness.study import fairness_study

    with show_progress() as progress:
        result = fairness_study(
            study_name,
            data_directory,
            output_directory,
            LandSettings(**settings),
            device=device,
            overwrite=overwrite,
            command=get_command_line(),
            progress=progress,
        )
    print_tables(build_fairness_study_tables(result))
