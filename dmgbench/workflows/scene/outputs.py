"""Output files of a scene run: the rasters, the vector layers and the result record."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np

from dmgbench.core.damage_classes import METRES_PER_PIXEL, Damage
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.core.threads import ParallelMap
from dmgbench.engine.scene_windows import MappedScene
from dmgbench.geo.grid import LON_LAT, Grid, get_crs_name, transform_points
from dmgbench.geo.mapping.buildings import NO_GEOMETRY, BatchTask
from dmgbench.geo.mapping.district_rows import build_district_rows
from dmgbench.geo.mapping.unmatched_buildings import count_buildings_without_footprint
from dmgbench.geo.outputs.building_predictions import PredictionCollector
from dmgbench.geo.outputs.building_table import BuildingLayerBuilder
from dmgbench.geo.outputs.district_table import build_district_layer
from dmgbench.geo.outputs.layers import EncodedLayer, encode_layer, write_layers
from dmgbench.geo.outputs.rasters import write_rasters
from dmgbench.geo.outputs.without_footprint import write_buildings_without_footprint
from dmgbench.models.damage_model import DamageModel
from dmgbench.report.scene.map_data import PackedBuildings
from dmgbench.report.scene.page import SCENE_PAGE
from dmgbench.report.tables.counts import REASON_DESCRIPTIONS
from dmgbench.results import scene as scene_results
from dmgbench.results.correction import REFIT_NPZ, SAMPLE_CSV
from dmgbench.results.scene import Coverage, DamageCounts, DistrictRow, GridRecord, PostAcquisition, SceneResult
from dmgbench.workflows.scene.inputs import SceneInputs
from dmgbench.workflows.scene.metadata import RunMetadata

BASE_OUTPUT_NAMES = (
    *(
        scene_results.SCENE_JSON,
        scene_results.DAMAGE_TIF,
        scene_results.BUILDINGS_GPKG,
        scene_results.BUILDINGS_GEOJSON,
    ),
    *(scene_results.PRE_PREVIEW, scene_results.POST_PREVIEW, SCENE_PAGE, SAMPLE_CSV, REFIT_NPZ),
)
DISTRICT_OUTPUT_NAMES = (scene_results.DISTRICTS_CSV, scene_results.DISTRICTS_GEOJSON)
INVALID_REGION_FIXES = {
    OcclusionReason.SWAPPED: "Check that each file is in the scene of its date.",
    OcclusionReason.NO_MATCH: "Check the georeferencing of the files there.",
    OcclusionReason.FALSE_COLOUR: "Replace the files there with natural-colour imagery.",
    OcclusionReason.TOO_COARSE: "Replace the files there with sharper imagery.",
}


@dataclass(frozen=True)
class _SceneCounts:
    totals: DamageCounts
    districts: list[DistrictRow]
    acquisitions: list[PostAcquisition]


@dataclass(frozen=True)
class _EncodedBatch:
    layer: EncodedLayer
    predictions: PredictionCollector
    packed_buildings: PackedBuildings
    counts_by_view: Counter[int]  # assessed buildings by view index


def get_output_paths(output_directory: Path, with_districts: bool = True, with_points: bool = True) -> list[Path]:
    """Return the paths of the files that a scene run writes.

    Args:
        output_directory: Parent directory of the returned paths.
        with_districts: Whether to include the files that are written only for a run with districts.
        with_points: Whether to include the file that is written only if some buildings have no footprint.

    Returns:
        The paths, whether or not the files exist.
    """
    file_names = (
        BASE_OUTPUT_NAMES
        + DISTRICT_OUTPUT_NAMES * with_districts
        + (scene_results.WITHOUT_FOOTPRINT_GEOJSON,) * with_points
    )
    return [output_directory / name for name in file_names]


def write_scene_outputs(
    output_directory: Path,
    model: DamageModel,
    scene_inputs: SceneInputs,
    mapped_scene: MappedScene,
    run_metadata: RunMetadata,
    parallel_map: ParallelMap,
) -> tuple[SceneResult, PackedBuildings]:
    """Delete the outputs of any earlier run, and write the rasters and vector layers.

    Args:
        output_directory: Destination of the rasters and vector layers.
        model: Model that produced `mapped_scene`.
        scene_inputs: Opened imagery, footprints and districts.
        mapped_scene: Inference results for all windows.
        run_metadata: Identifier, sample seed and report options of the run.
        parallel_map: Map function that processes each window, raster block and batch of buildings.

    Returns:
        The result record, with `seconds` set to 0, and the buildings packed for the HTML report.

    Raises:
        DmgbenchError: If a file cannot be written.
    """
    views, footprints, unmatched_detections = (
        scene_inputs.views,
        scene_inputs.footprints,
        mapped_scene.unmatched_detections,
    )
    pre_record, run_date = views.pre.to_record() if views.pre else None, f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    output_metadata = scene_results.build_output_metadata(
        model.card,
        pre_record,
        scene_results.select_used_post_scenes(views.build_records({})),
        run_metadata.title,
        run_date,
    )
    grid_record = _build_grid_record(views.grid)
    create_packed_buildings = partial(PackedBuildings, output_directory, grid_record, run_metadata.page_fields)
    for stale_path in get_output_paths(output_directory):  # stale files must not be mistaken for new outputs
        stale_path.unlink(missing_ok=True)
    window_plan, saved_windows, buildings = mapped_scene.plan, mapped_scene.saved_windows, mapped_scene.buildings
    coverage = write_rasters(
        output_directory, views.grid, window_plan, saved_windows, buildings, output_metadata, parallel_map
    )
    scene_counts, packed_buildings = _write_vector_layers(
        output_directory,
        scene_inputs,
        mapped_scene,
        run_metadata,
        output_metadata,
        create_packed_buildings,
        parallel_map,
    )
    if unmatched_detections is not None and len(unmatched_detections):
        write_buildings_without_footprint(output_directory, unmatched_detections, views.grid.crs)
    result = SceneResult(
        model=model.card,
        pre=pre_record,
        post=views.primary_pair.post.to_record(),
        passes=scene_counts.acquisitions,
        post_only=sum(acquisition.post_only for acquisition in scene_counts.acquisitions),
        footprints=str(footprints.features.path) if footprints else None,
        grid=grid_record,
        offset=views.primary_pair.offset,
        coverage=coverage,
        totals=scene_counts.totals,
        districts=scene_counts.districts,
        without_footprint=None
        if unmatched_detections is None
        else count_buildings_without_footprint(unmatched_detections),
        without_footprint_sampled=unmatched_detections is not None and bool(mapped_scene.plan.sample_windows),
        footprints_left_out=footprints.features.excluded_count if footprints else 0,
        warnings=[
            *scene_inputs.warnings,
            *views.iter_warnings(scene_counts.acquisitions),
            *_iter_warnings(coverage, scene_counts, footprints is not None),
        ],
        forced=views.forced_findings,
        windows=len(mapped_scene.saved_windows.indices),
        windows_resumed=mapped_scene.resumed_window_count,
        skipping=model.skips_empty_regions,
        seconds=0,
        job=run_metadata.job_digest,
        sample_seed=run_metadata.sample_seed,
        title=run_metadata.title,
        page_fields=run_metadata.page_fields,
        run_date=run_date,
        chosen=scene_inputs.selection_notes,
    )
    return result, packed_buildings


def _write_vector_layers(
    output_directory: Path,
    scene_inputs: SceneInputs,
    mapped_scene: MappedScene,
    run_metadata: RunMetadata,
    output_metadata: dict[str, str],
    create_packed_buildings: Callable[[], PackedBuildings],
    parallel_map: ParallelMap,
) -> tuple[_SceneCounts, PackedBuildings]:
    views, districts, buildings = scene_inputs.views, scene_inputs.districts, mapped_scene.buildings
    district_layer, district_rows = None, []
    if districts:
        district_layer = build_district_layer(districts.features)
        district_rows = build_district_rows(
            districts,
            views.overlap,
            views.grid,
            mapped_scene.plan.windows,
            mapped_scene.saved_windows,
            mapped_scene.unmatched_detections,
            parallel_map,
        )
    encode_batch = partial(
        _encode_batch, BuildingLayerBuilder(buildings, views, districts), views.grid.crs, create_packed_buildings
    )
    prediction_collector, packed_buildings = PredictionCollector(views.grid.crs), create_packed_buildings()
    counts_by_view: Counter[int] = Counter()

    def iter_layer_batches() -> Iterator[EncodedLayer]:
        for batch in parallel_map(encode_batch, buildings.iter_batch_tasks()):
            prediction_collector.extend(batch.predictions)
            packed_buildings.extend(batch.packed_buildings)
            counts_by_view.update(batch.counts_by_view)
            yield batch.layer

    totals, district_rows = write_layers(
        output_directory, iter_layer_batches(), district_layer, district_rows, output_metadata
    )
    prediction_collector.write_files(output_directory, run_metadata.job_digest, run_metadata.sample_seed)
    return _SceneCounts(totals, district_rows, views.build_records(counts_by_view)), packed_buildings


def _encode_batch(
    layer_builder: BuildingLayerBuilder,
    grid_crs: str,
    create_packed_buildings: Callable[[], PackedBuildings],
    task: BatchTask,
) -> _EncodedBatch:
    batch, prediction_collector, packed_buildings = (
        task.load(),
        PredictionCollector(grid_crs),
        create_packed_buildings(),
    )
    prediction_collector.add_batch(batch)
    encoded_layer = encode_layer(layer_builder.build_layer(batch, task.first_building_id), packed_buildings.add_batch)
    counts_by_view = Counter(batch.view_indices[batch.statistics.damage != Damage.NOT_ASSESSED].tolist())
    return _EncodedBatch(encoded_layer, prediction_collector, packed_buildings, counts_by_view)


def _build_grid_record(grid: Grid) -> GridRecord:
    corners = grid.to_map_coordinates(np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * [grid.width, grid.height])
    return GridRecord(
        crs=get_crs_name(grid.crs),
        width=grid.width,
        height=grid.height,
        metres_per_pixel=METRES_PER_PIXEL,
        bounds=grid.bounding_box.bounds,
        corners_lon_lat=[(lon, lat) for lon, lat in transform_points(corners, grid.crs, LON_LAT).tolist()],
    )


def _iter_warnings(coverage: Coverage, scene_counts: _SceneCounts, with_footprints: bool) -> Iterator[str]:
    totals, district_rows = scene_counts.totals, [row for row in scene_counts.districts if row.district_id]
    occluded_km2 = sum(
        area_km2 for reason, area_km2 in coverage.hidden_km2.items() if reason != OcclusionReason.OUTSIDE.label
    )
    if not with_footprints and occluded_km2 > 0.01 * (unoccluded_km2 := coverage.seen_km2 + coverage.unread_km2):
        yield (
            f"{occluded_km2 / (occluded_km2 + unoccluded_km2):.0%} of the overlap is occluded. "
            "Buildings that are occluded in the pre scene are not counted; use --footprints to count them."
        )
    for reason, hint in INVALID_REGION_FIXES.items():
        if area_km2 := coverage.hidden_km2.get(reason.label):
            yield (
                f"{area_km2:.3g} km² is not assessed, {REASON_DESCRIPTIONS[reason.label]}. "
                f"{hint} To assess it anyway, add --force."
            )
    if totals.building_count and totals.not_assessed.get(OcclusionReason.OUTSIDE.label) == totals.building_count:
        yield "Every footprint lies outside the overlap of the scenes. Check the file and its CRS."
    if missing_geometry_count := totals.not_assessed.get(NO_GEOMETRY):
        yield f"{missing_geometry_count:,} of the footprints have no geometry and are not assessed."
    if empty_district_names := [row.name for row in district_rows if row.imaged_share is None]:
        yield (
            f"{len(empty_district_names):,} of the districts have no area and therefore no buildings: "
            f"{', '.join(empty_district_names[:3])}."
        )
    if district_rows and totals.building_count and not any(row.counts.building_count for row in district_rows):
        yield "No building lies in any of the districts. Check the file and its CRS."
