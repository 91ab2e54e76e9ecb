"""Command-line interface for generating a synthetic dataset in the xBD or LoveDA directory layout."""

from pathlib import Path

import click

from dmgbench.cli._help import SectionedCommand


@click.command("sample", cls=SectionedCommand)
@click.argument("output_directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--tiles", "tile_count", type=click.IntRange(min=1), default=12, show_default=True, help="Number of tiles."
)
@click.option("--size", type=click.IntRange(min=1), metavar="PX", help="Tile size.  [default: 1024; --loveda: 256]")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Random seed.")
@click.option("--loveda", is_flag=True, help="Generate land cover in LoveDA's layout instead.")
def run_command(output_directory: Path, tile_count: int, size: int | None, seed: int, loveda: bool) -> None:
    """Generate a small synthetic dataset in xBD's layout."""
    from dmgbench.cli._output import print_lines
    from dmgbench.core.text_formatting import format_noun_count
    from dmgbench.data.synthetic.land_sample import write_land_sample
    from dmgbench.data.synthetic.sample import write_sample

    write_dataset, item_name, default_size = (
        (write_land_sample, "tile", 256) if loveda else (write_sample, "pair", 1024)
    )
    size = size or default_size
    write_dataset(output_directory, tile_count, size, seed)
    print_lines(
        f"Generated {format_noun_count(tile_count, f'synthetic {item_name}')} of {size} px, with labels, "
        f"in {output_directory}."
    )
    print_lines("They are not satellite images: scores on them do not predict accuracy on real imagery.")
