"""Inference on georeferenced scenes, which produces a damage raster, a building layer and per-district counts."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path

import rasterio
from msgspec.structs import replace

from dmgbench.core.arguments import to_list
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import check_accessible, check_path_encoding
from dmgbench.core.progress import Progress, ignore_progress
from dmgbench.data.urls import Location, parse_location
from dmgbench.engine.executor import ExecutionOptions, Executor, open_executor
from dmgbench.engine.resume import resolve_model_for_directory
from dmgbench.engine.run_directory import RunDirectory, RunIdentity
from dmgbench.engine.scene_windows import map_scene
from dmgbench.geo.imagery.views import SceneValidationOptions
from dmgbench.geo.labels.label_store import check_no_correction, describe_unused_labels
from dmgbench.geo.sources.acquisitions import ImageryOptions
from dmgbench.geo.sources.datasets import close_datasets
from dmgbench.geo.sources.inputs import find_imagery
from dmgbench.geo.sources.remote import RemoteFileChangedError, verify_remote_versions
from dmgbench.geo.vectors.gdal_files import check_vector_path
from dmgbench.models.damage_model import DamageModel
from dmgbench.report.scene.page import write_scene_page
from dmgbench.results.base import write_result
from dmgbench.results.reader import read_typed_result
from dmgbench.results.scene import BUILDINGS_GPKG, DEFAULT_SAMPLE_SEED, SCENE_JSON, SceneResult
from dmgbench.results.validation_findings import ValidationFinding
from dmgbench.validation.alignment import parse_offset
from dmgbench.workflows.scene.inputs import (
    SceneInputs,
    VectorOptions,
    check_scene_order,
    open_scene_inputs,
)
from dmgbench.workflows.scene.metadata import RunMetadata, resolve_page_fields, update_metadata
from dmgbench.workflows.scene.outputs import get_output_paths, write_scene_outputs
from dmgbench.workflows.scene.post_only import validate_post_only_dates, validate_post_only_options
from dmgbench.workflows.scene.rewrite import rewrite_scene_outputs

# GDAL's default cache is a fraction of total memory. Striped (untiled) files need one row of windows in the cache.
READ_CACHE_BYTES = 224 << 20
JOB_NAME = "the scene"
OBSOLETE_METADATA_OPTION = "title, dates or credit"  # part of the identity of runs that used `DEFAULT_SAMPLE_SEED`

type PathOrPaths = str | Path | Sequence[str | Path]


def assess_scene(
    model: DamageModel | str,
    pre: str | Path | None,
    post: PathOrPaths | None,
    out: str | Path,
    *,
    footprints: str | Path | None = None,
    footprints_layer: str | None = None,
    districts: str | Path | None = None,
    districts_layer: str | None = None,
    district_field: str | None = None,
    bbox: str | Sequence[float] | None = None,
    bands: str | None = None,
    event_date: str | date | None = None,
    cloud_mask: PathOrPaths = (),
    pre_date: str | date | None = None,
    post_date: str | date | None = None,
    credit: str | None = None,
    title: str | None = None,
    page_fields: str | Sequence[str] = (),
    offset: str | Sequence[float] | None = None,
    force: bool = False,
    workers: int | None = None,
    batch_size: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
    source_findings: Sequence[ValidationFinding] | None = None,
) -> SceneResult:
    """Map building damage in georeferenced imagery of any size.

    Writes `damage.tif`, `buildings.gpkg`, `scene.json`, `report.html` and related files. An interrupted run resumes
    from its last completed window. A scene is a raster file, a directory of rasters, a URL or a STAC file.

    Args:
        model: A loaded model, or a model name, which is loaded with the default options.
        pre: Pre-disaster scene or, if `post` is None, a STAC catalog that contains both scenes. None classifies
            `footprints` from `post` alone, which requires a model that supports post-only input, the date of
            `post` and `event_date`.
        post: One or more post-disaster scenes. Each building is classified from the latest scene in which it is
            visible, by date or, if there are no dates, by position in the list.
        out: Output directory. It is created if necessary.
        footprints: Vector file of building polygons to classify. None detects the buildings with the model.
        footprints_layer: Layer to read, if the `footprints` file has several.
        districts: Vector file of areas for which building counts are reported.
        districts_layer: Layer to read, if the `districts` file has several.
        district_field: Attribute of `districts` that contains their names.
        bbox: Area to process in degrees, as `(west, south, east, north)` or "W,S,E,N".
        bands: Numbers of the red, green and blue bands, as "R,G,B", or "R,G,B/R,G,B" if pre and post differ.
        event_date: Date that divides STAC items into pre and post, such as "2023-02-06". The day itself is post.
            Without a pre scene, it is required and `post` must not be older.
        cloud_mask: One or more raster or polygon files that mark clouds in the post scenes.
        pre_date: Acquisition date of the pre scene. It overrides the date in the scene's metadata or path.
        post_date: Acquisition date of the post scene or, if there are several, of the only undated one.
        credit: Attribution and license of the imagery. None takes it from the metadata.
        title: Title of the HTML report. Changing it, a date, `credit` or `page_fields` does not rerun inference.
        page_fields: Attributes of `footprints` that the HTML report shows and searches. It contains no others.
        offset: Estimated offset of the post scene relative to the pre scene in meters, as `(east, north)` or
            "EAST,NORTH". It is needed only if the offset is too large to be detected automatically.
        force: Whether to process imagery that fails scene-level or per-area validation. Scene-level findings
            are recorded in the result.
        workers: Number of worker processes, or 0 for threads only. None chooses by job size, cores and memory.
        batch_size: Number of 1024 px pairs per forward pass. None uses the model's default.
        scheduler: Address of a Dask scheduler whose workers run the model. None runs it locally.
        overwrite: Whether to discard saved progress and replace existing results in `out`.
        progress: Callback, called as `progress(task, done, total)`.
        source_findings: If the scenes are copies of other files, the validation findings about those files. They
            replace the check of the scenes' names and dates.

    Returns:
        The building counts, coverage and warnings, as written to `scene.json`.

    Raises:
        DmgbenchError: If an argument or input file is invalid, the imagery fails validation and `force` is False, an
            output would replace an input, or `out` is locked or contains a different job.
    """
    post_locations, mask_locations, out = _parse_locations(post), _parse_locations(cloud_mask), Path(out)
    vector_options = VectorOptions(footprints, footprints_layer, districts, districts_layer, district_field)
    imagery_options = ImageryOptions(bbox, bands, event_date, mask_locations, pre_date, post_date, credit)
    initial_offset = parse_offset(offset)
    model = resolve_model_for_directory(model, out, overwrite)
    execution_options = ExecutionOptions(workers, batch_size, scheduler)
    start_time = time.perf_counter()
    _validate_paths([*_parse_locations(pre), *post_locations, *mask_locations, *vector_options.vector_paths], out)
    if pre is None and post_locations:
        validate_post_only_options(model, vector_options)
    with (
        RunDirectory(out, overwrite) as run_directory,
        _manage_raster_resources(),
        open_executor(model, execution_options) as executor,
    ):
        validation_options = SceneValidationOptions(
            executor.predictor.predict_with_reference_model,
            check_scene_order if source_findings is None else lambda *_: list(source_findings),
            initial_offset,
            force,
        )
        imagery = find_imagery(pre, post_locations, imagery_options)
        if pre is None:
            validate_post_only_dates(imagery.posts, event_date)
        scene_inputs = open_scene_inputs(executor.model, imagery, vector_options, validation_options)
        field_names = resolve_page_fields(to_list(page_fields), scene_inputs)
        try:
            return _run_assessment(executor, scene_inputs, run_directory, title, field_names, start_time, progress)
        except RemoteFileChangedError:
            run_directory.discard_partial_results(JOB_NAME)
            raise


def _run_assessment(
    executor: Executor,
    scene_inputs: SceneInputs,
    run_directory: RunDirectory,
    title: str | None,
    page_fields: list[str],
    start_time: float,
    progress: Progress,
) -> SceneResult:
    model = executor.model
    output_directory, output_paths = run_directory.path, get_output_paths(run_directory.path)
    run_identity = _resolve_identity(run_directory, scene_inputs, model)
    run_metadata = RunMetadata(run_identity.digest, _derive_sample_seed(run_identity), title, page_fields)
    required_paths = get_output_paths(
        output_directory, with_districts=scene_inputs.districts is not None, with_points=False
    )
    if run_directory.is_finished(JOB_NAME, run_identity, required_paths):
        stored_result = read_typed_result(output_directory / SCENE_JSON, SceneResult)
        if (result := update_metadata(stored_result, scene_inputs, run_metadata)) != stored_result:
            result = rewrite_scene_outputs(run_directory, replace(result, chosen=scene_inputs.selection_notes))
        return replace(result, windows_resumed=result.windows)
    if not run_directory.overwrite:
        check_no_correction(output_directory)
    mapped_scene = map_scene(
        executor,
        scene_inputs.views,
        scene_inputs.footprints,
        run_directory.begin_job(JOB_NAME, run_identity, output_paths),
        progress,
    )
    for scene in filter(None, (scene_inputs.views.pre, *scene_inputs.views.posts)):
        verify_remote_versions(scene.acquisition.remote_versions)
    run_warnings = [
        *(finding.override_warning for finding in scene_inputs.views.forced_findings),
        *run_directory.get_warnings(),
        *describe_unused_labels(output_directory),
    ]
    run_directory.back_up_modified_files(output_paths)
    result, packed_buildings = write_scene_outputs(
        output_directory, model, scene_inputs, mapped_scene, run_metadata, executor.map
    )
    result = replace(
        result, warnings=[*run_warnings, *result.warnings], seconds=round(time.perf_counter() - start_time, 2)
    )
    write_result(result, output_directory / SCENE_JSON, indent=True)
    write_scene_page(output_directory, buildings=packed_buildings, parallel_map=executor.map)
    written_paths = [path for path in output_paths if path in required_paths or path.exists()]
    run_directory.finish_job(JOB_NAME, run_identity, written_paths)
    return result


def _resolve_identity(run_directory: RunDirectory, scene_inputs: SceneInputs, model: DamageModel) -> RunIdentity:
    """Return the identity of the run. Commit 33dc543 did not record whether `--force` disabled validation by area."""
    recorded_identity = run_directory.resolve_identity(
        JOB_NAME, scene_inputs.compute_run_identity(model, with_region_validation=False), OBSOLETE_METADATA_OPTION
    )
    is_released_run = OBSOLETE_METADATA_OPTION in recorded_identity.runtime_options
    return recorded_identity if is_released_run else scene_inputs.compute_run_identity(model)


def _derive_sample_seed(run_identity: RunIdentity) -> int:
    """Return a 48-bit seed, which a float64 JSON number represents exactly."""
    return (
        DEFAULT_SAMPLE_SEED
        if OBSOLETE_METADATA_OPTION in run_identity.runtime_options
        else int(run_identity.digest[:12], 16)
    )


def _parse_locations(paths: PathOrPaths | None) -> list[Location]:
    return list(map(parse_location, to_list(paths)))


def _validate_paths(input_locations: list[Location], output_directory: Path) -> None:
    output_paths = [output_path.resolve() for output_path in get_output_paths(output_directory)]
    for input_path in (location for location in input_locations if isinstance(location, Path)):
        check_path_encoding(input_path)
        if not input_path.exists():
            check_accessible(input_path)
            raise DmgbenchError(f"{input_path} does not exist.")
        if any(output_path.is_relative_to(input_path.resolve()) for output_path in output_paths):
            raise DmgbenchError(
                f"Outputs in {output_directory} would overwrite or modify the input {input_path}. "
                "Choose another output directory."
            )
    check_vector_path(output_directory / BUILDINGS_GPKG)


@contextmanager
def _manage_raster_resources() -> Iterator[None]:
    """Set the GDAL cache size for the block, and close all open datasets on exit."""
    try:
        with rasterio.Env(GDAL_CACHEMAX=READ_CACHE_BYTES):
            yield
    finally:
        close_datasets()
