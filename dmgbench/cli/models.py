"""Command-line interface for listing the named models with their licenses and missing requirements."""

import click

from dmgbench.cli._help import SectionedCommand


@click.command("models", cls=SectionedCommand)
def run_command() -> None:
    """List the models and their missing requirements."""
    from dmgbench.cli._output import print_lines
    from dmgbench.models.registry import list_models

    for model_entry in list_models():
        click.echo(f"{click.style(model_entry.name.ljust(17), bold=True)}{model_entry.summary}")
        details_by_heading = {
            "licence": model_entry.licence,
            "downloaded": model_entry.download_summary,
            "runs": model_entry.available_commands,
            "lacks": model_entry.missing_requirements,
        }
        print_lines(*(f"{'':17}{heading}: {text}" for heading, text in details_by_heading.items() if text))
