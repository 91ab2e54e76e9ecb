"""Selection of the inference workflow for the inputs: a pair of plain images, a directory of pairs, or scenes."""

import inspect
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dmgbench.core.arguments import to_list
from dmgbench.core.errors import InvalidArgumentsError
from dmgbench.core.progress import Progress, ignore_progress
from dmgbench.data.images import is_scene
from dmgbench.data.urls import parse_location
from dmgbench.models.damage_model import DamageModel

if TYPE_CHECKING:
    from dmgbench.results.scene import SceneResult
    from dmgbench.workflows.pairs.infer import InferenceResult

DISPATCH_ARGUMENTS = ("model", "inputs", "out", "post", "as_scene")  # all others are forwarded as keyword arguments
IGNORABLE_OPTIONS = ("geojson", "workers", "batch_size", "progress")  # dropped if the workflow does not accept them
UNSUPPORTED_OPTION_MESSAGES = {
    "events": "--event selects pairs from a directory of xBD pairs.",
    "competition_names": "--competition-names is for xBD tiles; specify their directory.",
    "pixel_size": "--pixel-size is for plain images; a scene's comes from its georeferencing.",
    "scheduler": "--scheduler needs a directory of pairs or a scene. One pair runs on this machine.",
    "page_fields": "--page-field needs two georeferenced scenes, such as GeoTIFFs.",
}


def infer(
    model: DamageModel | str,
    inputs: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    post: str | Path | Sequence[str | Path] = (),
    as_scene: bool = False,
    events: Sequence[str] = (),
    geojson: bool = False,
    competition_names: bool = False,
    pixel_size: float | None = None,
    footprints: str | Path | None = None,
    footprints_layer: str | None = None,
    districts: str | Path | None = None,
    districts_layer: str | None = None,
    district_field: str | None = None,
    bbox: str | Sequence[float] | None = None,
    bands: str | None = None,
    event_date: str | date | None = None,
    cloud_mask: str | Path | Sequence[str | Path] = (),
    pre_date: str | date | None = None,
    post_date: str | date | None = None,
    credit: str | None = None,
    title: str | None = None,
    page_fields: str | Sequence[str] = (),
    offset: str | Sequence[float] | None = None,
    force: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    batch_size: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> "InferenceResult | SceneResult":
    """Map building damage with `infer_pair`, `infer_folder` or `assess_scene`, depending on the input type.

    Those functions describe the options in detail.

    Args:
        model: A loaded model, or a model name, which is loaded with the default options.
        inputs: A pre and a post image; a pre scene and its post scenes; a STAC catalog; or a directory of xBD pairs.
        out: Output directory. It is created if necessary.
        post: Additional post scenes. With no `inputs`, `footprints` are classified from them alone.
        as_scene: Whether to assign synthetic coordinates to two plain images and write the outputs of a scene.
        events: For a directory, the names of the events to process.
        geojson: For a directory, whether to also write the building polygons.
        competition_names: For plain images, whether the masks use the file names that the xView2 scorer expects.
        pixel_size: For plain images, the meters per pixel. None means 0.5.
        footprints: For scenes, a vector file of building polygons to classify.
        footprints_layer: Layer to read, if the `footprints` file has several.
        districts: For scenes, a vector file of areas for which building counts are reported.
        districts_layer: Layer to read, if the `districts` file has several.
        district_field: The attribute of `districts` that contains their names.
        bbox: For scenes, the area to process, in degrees.
        bands: For scenes, the numbers of the red, green and blue bands.
        event_date: For scenes, the date that divides pre from post imagery, such as "2023-02-06".
        cloud_mask: Cloud masks of the post scenes, or one for a plain post image.
        pre_date: For scenes, the acquisition date of the pre scene.
        post_date: For scenes, the acquisition date of the post scene.
        credit: For scenes, the attribution and license of the imagery.
        title: For scenes, the title of the HTML report.
        page_fields: For scenes, the attributes of `footprints` that the HTML report shows.
        offset: Estimated offset of the post imagery, in meters east and north.
        force: Whether to process imagery that fails validation.
        overwrite: Whether to discard saved progress and replace existing results in `out`.
        workers: Number of worker processes, or 0 for threads only.
        batch_size: Number of 1024 px pairs per forward pass.
        scheduler: For a directory or scenes, the address of a Dask scheduler.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        A `SceneResult` for scenes and with `as_scene`, otherwise an `InferenceResult`.

    Raises:
        DmgbenchError: If the inputs have an unsupported type, an option does not apply to them, or the workflow fails.
    """
    options = {
        name: value for name, value in locals().items() if name not in DISPATCH_ARGUMENTS and _is_specified(value)
    }
    inputs, post = to_list(inputs), to_list(post)
    # The imports are deferred because each workflow loads its own dependencies.
    if _is_scene_input(inputs, post):
        from dmgbench.workflows.scene.assess import assess_scene

        pre = inputs[0] if inputs else None
        return assess_scene(model, pre, inputs[1:] + post, out, **_select_options(options, assess_scene))
    if as_scene:
        from dmgbench.workflows.scene.assess import assess_scene
        from dmgbench.workflows.scene.plain_pair import assess_plain_pair

        if len(inputs) != 2:
            raise InvalidArgumentsError("--as-scene takes one pair of images, PRE and POST.")
        options.pop("pixel_size", None)
        scene_options = _select_options(options, assess_scene)
        return assess_plain_pair(model, Path(inputs[0]), Path(inputs[1]), Path(out), pixel_size, scene_options)
    from dmgbench.workflows.pairs.infer import infer_folder, infer_pair

    if len(inputs) == 1:
        return infer_folder(model, inputs[0], out, **_select_options(options, infer_folder))
    if cloud_masks := to_list(cloud_mask):
        if len(cloud_masks) > 1:
            raise InvalidArgumentsError("Only one --cloud-mask can be used with a pair of plain images.")
        options["cloud_mask"] = cloud_masks[0]
    return infer_pair(model, inputs[0], inputs[1], out, **_select_options(options, infer_pair))


def _is_specified(option_value: object) -> bool:
    return (
        option_value is not None
        and option_value is not False
        and not (isinstance(option_value, tuple | list) and not option_value)
    )


def _select_options(specified_options: dict[str, Any], workflow: Callable[..., object]) -> dict[str, Any]:
    """Return the options that `workflow` accepts, and raise an error for any other that would have an effect."""
    workflow_parameters = inspect.signature(workflow).parameters
    for option_name in specified_options:
        if option_name not in workflow_parameters and option_name not in IGNORABLE_OPTIONS:
            default_message = f"--{option_name.replace('_', '-')} needs two georeferenced scenes, such as GeoTIFFs."
            raise InvalidArgumentsError(UNSUPPORTED_OPTION_MESSAGES.get(option_name, default_message))
    return {
        option_name: value for option_name, value in specified_options.items() if option_name in workflow_parameters
    }


def _is_scene_input(inputs: list[str | Path], post_scenes: list[str | Path]) -> bool:
    """Return whether the inputs are scenes, as opposed to two plain images or a directory of xBD pairs."""
    local_paths = [location for location in map(parse_location, inputs) if isinstance(location, Path)]
    has_url_or_catalog = len(local_paths) < len(inputs) or any(
        path.suffix.lower() in (".json", ".geojson") for path in local_paths
    )
    if post_scenes or has_url_or_catalog or (len(local_paths) > 1 and any(map(is_scene, local_paths))):
        return True
    if len(local_paths) not in (1, 2) or (len(local_paths) == 1 and local_paths[0].is_file()):
        raise InvalidArgumentsError(
            "Specify two images, PRE and POST, a STAC catalogue, or one directory of xBD pairs. "
            "Only georeferenced scenes can have several POSTs, or no PRE: --post POST --footprints FILE."
        )
    return False
