"""Command-line interface for correcting a scene's damage map with user labels."""

from pathlib import Path

import click

from dmgbench.cli import _options
from dmgbench.cli._help import SectionedCommand


def _parse_class_mapping(
    context: click.Context, option: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, str]:
    if invalid_assignments := [assignment for assignment in assignments if "=" not in assignment]:
        raise click.BadParameter(
            f"{invalid_assignments[0]!r} has no =. Use the format VALUE=CLASS, such as collapsed=destroyed."
        )
    return {
        label_value: class_name
        for label_value, _, class_name in (assignment.rpartition("=") for assignment in assignments)
    }


@click.command("correct", cls=SectionedCommand)
@click.argument("output_directory", type=_options.PATH_TYPE, metavar="OUT")
@click.option(
    "--labels",
    required=True,
    type=_options.PATH_TYPE,
    metavar="FILE",
    help="The file that report.html saves, sample.csv filled in, an edited buildings.gpkg, or any points or polygons.",
)
@click.option(
    "--map",
    "mapping",
    multiple=True,
    callback=_parse_class_mapping,
    metavar="VALUE=CLASS",
    help="Damage class for a label value that xBD, Copernicus EMS and UNOSAT do not define. May be repeated.",
)
@click.option("--field", metavar="NAME", help="Field that contains the labels.  [default: damage]")
@click.option("--layer", metavar="NAME", help="Layer that contains the labels, if there are several.")
def run_command(
    output_directory: Path, labels: Path, mapping: dict[str, str], field: str | None, layer: str | None
) -> None:
    """Correct a damage map with your labels.

    Compares the map in OUT with the labels, updates it, and estimates the true counts.
    """
    from dmgbench.cli._verification import print_correction_summary
    from dmgbench.workflows.scene.correct import correct_scene

    print_correction_summary(
        correct_scene(output_directory, labels, mapping=mapping, field=field, layer=layer), output_directory
    )
