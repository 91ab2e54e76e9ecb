"""Command-line interface for damage inference on image pairs, xBD directories and georeferenced scenes."""

from pathlib import Path
from typing import Any

import click

from dmgbench.cli import _options
from dmgbench.cli._help import SectionedCommand
from dmgbench.core.errors import InvalidArgumentsError

MODEL_LOADING_OPTION_NAMES = ("weights", "checkout", "python", "device", "precision", "compile", "skip")


@click.command("infer", cls=SectionedCommand)
@click.argument("inputs", nargs=-1, metavar="PRE POST [POST...] | CATALOG | DATA")
@_options.output_option
@click.option("--model", metavar="M", help=f"{_options.MODEL_HELP}  [default: slim]")
@_options.events_option
@click.option("--geojson", is_flag=True, help="For DATA: also write each pair's building polygons.")
@_options.advanced_option("--competition-names", is_flag=True, help="Name the masks as the xView2 scorer expects.")
@_options.scene_option("--post", multiple=True, metavar="POST", help="With --footprints: a scene that has no PRE.")
@_options.scene_option(
    "--footprints", type=_options.PATH_TYPE, metavar="FILE", help="Classify these building footprints."
)
@_options.scene_option("--footprints-layer", metavar="NAME", help="Layer of --footprints, if it has several.")
@_options.scene_option(
    "--districts", type=_options.PATH_TYPE, metavar="FILE", help="Count buildings in these polygons."
)
@_options.scene_option("--districts-layer", metavar="NAME", help="Layer of --districts, if it has several.")
@_options.scene_option("--district-field", metavar="NAME", help="Field that contains the district names.")
@_options.scene_option("--bbox", metavar="W,S,E,N", help="Process only this bounding box, in degrees.")
@_options.scene_option(
    "--bands",
    metavar="R,G,B",
    help="Numbers of the red, green and blue bands; PRE/POST if they differ.",
)
@_options.scene_option("--event-date", metavar="DATE", help="For STAC or --post: the date of the event, as 2023-02-06.")
@click.option("--cloud-mask", multiple=True, metavar="FILE", help="Cloud mask for POST: a raster or polygons.")
@_options.scene_option("--pre-date", metavar="DATE", help="Acquisition date of PRE, if its files have none.")
@_options.scene_option("--post-date", metavar="DATE", help="Acquisition date of POST, if its files have none.")
@_options.scene_option(
    "--credit", type=click.format_filename, metavar="TEXT", help="Attribution and licence of the imagery."
)
@_options.scene_option("--title", type=click.format_filename, metavar="TEXT", help="Title of the report page.")
@_options.scene_option(
    "--page-field",
    "page_fields",
    multiple=True,
    metavar="NAME",
    help="Footprint field to show on the page. May be repeated.",
)
@click.option("--pixel-size", type=float, metavar="METRES", help="For plain images: the pixel size, if it is not 0.5.")
@click.option("--as-scene", is_flag=True, help="For two plain images: write the page and sample that `correct` needs.")
@_options.advanced_option("--offset", metavar="EAST,NORTH", help="Approximate offset of POST from PRE, in metres.")
@click.option("--force", is_flag=True, help="Process imagery that fails validation. The result records this.")
@click.option("--overwrite", is_flag=True, help="Replace existing results instead of resuming.")
@_options.workers_option
@_options.batch_size_option
@_options.scheduler_option
@_options.model_loading_options
def run_command(inputs: tuple[str, ...], output_directory: Path, model: str | None, **options: Any) -> None:
    """Map building damage in images or scenes.

    The input is one pair of images or scenes, or a directory DATA of xBD pairs. A scene is a GeoTIFF, a directory of
    GeoTIFFs, a URL or a STAC item. A STAC CATALOG contains both scenes. With several POST scenes, each building is
    classified from its latest unoccluded view: by date, or else by argument order.
    """
    from dmgbench.cli._output import show_progress
    from dmgbench.cli._pairs import print_pair_summary
    from dmgbench.engine.resume import select_default_model
    from dmgbench.models.registry import load_model_from_spec
    from dmgbench.workflows.dispatch import infer
    from dmgbench.workflows.pairs.infer import InferenceResult

    model_name = model or select_default_model(output_directory, options["overwrite"])
    loading_options = {name: options.pop(name) for name in MODEL_LOADING_OPTION_NAMES}
    [model_spec] = _options.build_model_specs([model_name], **loading_options)
    loaded_model = load_model_from_spec(model_spec)
    try:
        with show_progress() as progress:
            result = infer(loaded_model, inputs, output_directory, progress=progress, **options)
    except InvalidArgumentsError as error:
        raise click.UsageError(str(error)) from error
    if isinstance(result, InferenceResult):
        print_pair_summary(result, loaded_model.card)
        return
    from dmgbench.cli._scene import print_scene_summary

    print_scene_summary(result, output_directory)
