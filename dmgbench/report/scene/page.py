"""Writer for a scene's report.html: building counts, labeling dialog, map, building list and district tables."""

from pathlib import Path, PurePath

from msgspec.structs import replace

from dmgbench.core.threads import ParallelMap, map_on_threads
from dmgbench.geo.labels.label_store import read_saved_labels
from dmgbench.geo.mapping.image_tiles import TILE_DIRECTORY_NAME, list_tile_boxes
from dmgbench.report.html import write_page
from dmgbench.report.scene.embedded_imagery import extract_building_crops, read_preview
from dmgbench.report.scene.label_options import LABEL_OPTIONS
from dmgbench.report.scene.map_data import PackedBuildings, pack_map_data
from dmgbench.report.scene.script_bundler import bundle_scripts
from dmgbench.report.tables import correction as correction_tables
from dmgbench.report.tables import counts as count_tables
from dmgbench.report.tables import scene as scene_tables
from dmgbench.results.correction import REFIT_NPZ, Estimates
from dmgbench.results.reader import read_typed_result
from dmgbench.results.scene import POST_PREVIEW, PRE_PREVIEW, SCENE_JSON, SceneResult

SCENE_PAGE = "report.html"


def write_scene_page(
    output_directory: Path,
    output_path: Path | None = None,
    result: SceneResult | None = None,
    buildings: PackedBuildings | None = None,
    parallel_map: ParallelMap = map_on_threads,
) -> Path:
    """Write the HTML report of a scene run.

    Args:
        output_directory: Output directory of the run.
        output_path: File to write. Defaults to report.html beside the files of `buildings`.
        result: Record of the run. Defaults to the contents of scene.json.
        buildings: Buildings already in memory. Defaults to the contents of buildings.geojson. If they belong to a
            staging directory, the districts and labels are read from there.
        parallel_map: Map function that reads the previews and extracts the building crops in parallel.

    Returns:
        The path of the written page.

    Raises:
        DmgbenchError: If a file of the run is missing or invalid, or the page cannot be written.
    """
    scene_result = result or read_typed_result(output_directory / SCENE_JSON, SceneResult)
    buildings = buildings or PackedBuildings.from_directory(output_directory, scene_result)
    layer_directory = buildings.path.parent
    page_path = output_path or layer_directory / SCENE_PAGE
    previews = list(parallel_map(read_preview, (output_directory / PRE_PREVIEW, output_directory / POST_PREVIEW)))
    # An uncorrected run may have renumbered the buildings, so saved labels do not apply to it.
    labels_by_id = read_saved_labels(layer_directory, scene_result.job) if scene_result.correction else {}
    map_data = pack_map_data(output_directory, scene_result, buildings, labels_by_id)
    tile_boxes = list_tile_boxes(output_directory)
    crops = extract_building_crops(output_directory, tile_boxes, map_data.unlabeled_bounds, parallel_map)
    write_page(
        page_path,
        "scene/page.html.j2",
        title=scene_result.title or "Building damage",
        is_in_output_directory=page_path.parent.resolve() == layer_directory.resolve(),
        warnings=_strip_directory_prefixes(
            [*scene_result.warnings, *(scene_result.correction.warnings if scene_result.correction else [])],
            scene_result,
        ),
        is_correctable=(output_directory / REFIT_NPZ).exists(),
        result=replace(scene_result, chosen=_strip_directory_prefixes(scene_result.chosen, scene_result)),
        scene_tables=scene_tables,
        count_tables=count_tables,
        correction_tables=correction_tables,
        estimated_districts=_list_district_estimates(scene_result),
        label_options=LABEL_OPTIONS,
        map_data=map_data,
        previews=previews,
        tiles={"directory": TILE_DIRECTORY_NAME, "boxes": tile_boxes},
        crops=crops,
        script=bundle_scripts(),
    )
    return page_path


def _list_district_estimates(scene_result: SceneResult) -> list[tuple[str, Estimates]]:
    """Return each district's name and estimates.

    Districts without assessed buildings are omitted, because an estimate of 0 would suggest no damage.
    """
    district_labels, district_rows = (
        count_tables.build_district_labels(scene_result.districts),
        count_tables.sort_districts_by_severity(scene_result.districts),
    )
    return [
        (district_labels[row.district_id], row.estimates)
        for row in district_rows
        if row.estimates and row.estimates.buildings
    ]


def _strip_directory_prefixes(messages: list[str], scene_result: SceneResult) -> list[str]:
    """Reduce the input paths in messages to file names, because the page is shared with third parties."""
    scene_inputs = [
        *filter(None, [scene_result.pre]),
        scene_result.post,
        *(acquisition.scene for acquisition in scene_result.passes),
    ]
    input_paths = {
        scene_result.footprints,
        *(path for scene_input in scene_inputs for path in (scene_input.path, *scene_input.cloud_masks)),
    }
    path_variants = {
        path_variant for path in input_paths if path for path_variant in (path, str(Path(path).absolute()))
    }
    for path_variant in sorted(path_variants, key=len, reverse=True):
        if file_name := PurePath(path_variant).name:
            messages = [message.replace(path_variant, file_name) for message in messages]
    return messages
