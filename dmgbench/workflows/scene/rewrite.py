"""Rewriting of a finished scene run's output files with labels or new metadata, without reading the imagery."""

import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely
from numpy.typing import NDArray

from dmgbench.core.damage_classes import BUILDING_CLASSES, DAMAGE_CLASSES, Damage
from dmgbench.core.errors import DmgbenchError
from dmgbench.engine.run_directory import RunDirectory
from dmgbench.geo.grid import Geometries, Grid, reproject_geometries
from dmgbench.geo.labels.building_labels import BuildingLabels
from dmgbench.geo.labels.label_store import has_only_saved_columns, save_labels
from dmgbench.geo.labels.matching import LabelMatcher
from dmgbench.geo.labels.reader import LabelReader, Labels
from dmgbench.geo.outputs.building_predictions import BuildingPredictions, read_building_predictions
from dmgbench.geo.outputs.building_table import BuildingClassifications
from dmgbench.geo.outputs.damage_raster import read_grid, update_damage_raster
from dmgbench.geo.outputs.layers import encode_layer_batches, read_layers, write_layers
from dmgbench.geo.vectors.geometries import transform_geometries
from dmgbench.geo.vectors.layer import Layer
from dmgbench.metrics.correction import LabeledBuildings, is_damage_class
from dmgbench.metrics.refit import Predictors
from dmgbench.metrics.sampling import compute_sample_order
from dmgbench.report.scene.map_data import PackedBuildings
from dmgbench.report.scene.page import write_scene_page
from dmgbench.results.base import write_result
from dmgbench.results.correction import (
    BY_LABEL,
    BY_MODEL,
    BY_REFIT,
    CANNOT_TELL,
    LABEL_VALUES,
    NOT_A_BUILDING,
    Correction,
    RefitSummary,
    get_saved_labels_path,
)
from dmgbench.results.scene import (
    BUILDINGS_GPKG,
    DAMAGE_TIF,
    DEFAULT_SAMPLE_SEED,
    SCENE_JSON,
    DistrictRow,
    SceneResult,
    build_output_metadata,
)

type LabelCodes = NDArray[np.uint8]  # one label code per building; 0 means unlabelled


def rewrite_scene_outputs(
    run_directory: RunDirectory,
    scene_result: SceneResult,
    new_labels: Labels | None = None,
    class_by_label_value: Mapping[str, str] | None = None,
) -> SceneResult:
    """Replace the output files of a scene run as one transaction.

    Args:
        run_directory: The locked output directory.
        scene_result: The record of the run, with the metadata to write.
        new_labels: Labels to merge with the saved ones and with the edits in the GeoPackage. If None, a corrected map
            retains its labels, and a GeoPackage with edited classes is backed up.
        class_by_label_value: Class for each custom label value in the GeoPackage.

    Returns:
        The updated contents of `scene.json`.

    Raises:
        DmgbenchError: If an output file is missing or invalid, or the labels are invalid or from another run.
    """
    output_directory = run_directory.path
    model_output = read_building_predictions(output_directory, scene_result.job)
    building_layer, district_layer = _read_output_layers(output_directory, scene_result, len(model_output.damage))
    grid, assessed_indices = read_grid(output_directory / DAMAGE_TIF), model_output.assessed_indices
    sample_order = compute_sample_order(assessed_indices + 1, scene_result.sample_seed)
    # Only user-supplied footprints can have invalid geometries that need repair.
    project_geometries = transform_geometries if scene_result.footprints else reproject_geometries
    label_matcher = LabelMatcher(
        project_geometries(building_layer.geometries, building_layer.crs, grid.crs),
        grid.crs,
        scene_result.job,
        None if scene_result.sample_seed == DEFAULT_SAMPLE_SEED else assessed_indices[sample_order],
    )
    labels, merged_file_names = BuildingLabels.create_empty(len(model_output.damage)), []
    if (new_labels or scene_result.correction) and (
        saved_path := get_saved_labels_path(output_directory, scene_result.job)
    ).exists():
        labels = label_matcher.match_labels(LabelReader({}).read(saved_path))
        merged_file_names += [saved_path.name] * has_only_saved_columns(saved_path)
    if new_labels:
        labels = _merge_labels(
            labels, output_directory / BUILDINGS_GPKG, new_labels, class_by_label_value or {}, label_matcher
        )
    elif scene_result.correction:
        label_matcher.warnings += scene_result.correction.warnings

    labeled_buildings = LabeledBuildings(
        Predictors.from_features(model_output.features, model_output.probabilities[assessed_indices]),
        model_output.damage[assessed_indices],
        labels.codes[assessed_indices],
        sample_order,
        labels.is_sample_label[assessed_indices],
    )
    refit_summary, refit_probabilities = labeled_buildings.refit_classifier()
    classification = _reclassify_buildings(model_output, refit_probabilities, labels.codes)
    if new_labels or scene_result.correction:
        correction = _build_correction_record(
            model_output, labeled_buildings, refit_summary, classification, labels.codes, label_matcher.warnings
        )
        if new_labels and correction.chosen and "input_building_id" in building_layer.table.column_names:
            correction.warnings.append(
                "Labels are matched on the output's building_id. "
                "The building_id field of the footprints was renamed to input_building_id."
            )
        district_rows = _add_district_estimates(
            scene_result.districts, labeled_buildings, building_layer.table.take(assessed_indices)
        )
        scene_result = msgspec.structs.replace(
            scene_result, districts=district_rows, correction=correction, estimates=labeled_buildings.estimate_counts()
        )

    if _are_edits_retained(building_layer.table, model_output, classification, is_merged=new_labels is not None):
        merged_file_names.append(BUILDINGS_GPKG)
    with run_directory.stage_files(merged_file_names) as staging_directory:
        if scene_result.correction:
            save_labels(staging_directory, labels, label_matcher)
        return _write_outputs(
            output_directory,
            staging_directory,
            scene_result,
            grid,
            label_matcher.buildings,
            building_layer,
            district_layer,
            classification,
        )


def _are_edits_retained(
    building_table: pa.Table,
    model_output: BuildingPredictions,
    classification: BuildingClassifications,
    is_merged: bool,
) -> bool:
    """Return whether rewriting the buildings layer preserves all user-entered text in the classification columns."""
    known_reasons = {None, "", NOT_A_BUILDING, *np.unique(model_output.reasons).astype(str)}
    if (
        "reason" in building_table.column_names
        and not {*building_table["reason"].unique().to_pylist()} <= known_reasons
    ):
        return False
    columns_by_name = classification.to_columns()
    return is_merged or all(
        column_name in building_table.column_names
        and building_table[column_name].equals(pa.chunked_array([columns_by_name[column_name]]))
        for column_name in ("damage", "graded_by")
    )


def _write_outputs(
    output_directory: Path,
    staging_directory: Path,
    scene_result: SceneResult,
    grid: Grid,
    projected_geometries: Geometries,
    building_layer: Layer,
    district_layer: Layer | None,
    classification: BuildingClassifications,
) -> SceneResult:
    """Write the new output files to `staging_directory`, and return `scene_result` with updated counts."""
    output_metadata = build_output_metadata(
        scene_result.model, scene_result.pre, scene_result.post_scenes, scene_result.title, scene_result.run_date
    )
    updated_buildings, packed_buildings = (
        building_layer.with_columns(
            classification.to_columns() | _build_post_date_column(building_layer.table, scene_result)
        ),
        PackedBuildings(staging_directory, scene_result.grid, scene_result.page_fields),
    )
    raster_path = shutil.copyfile(output_directory / DAMAGE_TIF, staging_directory / DAMAGE_TIF)
    with ThreadPoolExecutor(1) as executor:
        raster_future = executor.submit(
            update_damage_raster, raster_path, grid, projected_geometries, classification, output_metadata
        )
        layer_batches = encode_layer_batches(updated_buildings, packed_buildings.add_batch)
        totals, district_rows = write_layers(
            staging_directory,
            layer_batches,
            district_layer,
            scene_result.districts,
            output_metadata,
            output_directory / BUILDINGS_GPKG,
        )
    raster_future.result()
    scene_result = msgspec.structs.replace(scene_result, totals=totals, districts=district_rows)
    write_result(scene_result, staging_directory / SCENE_JSON, indent=True)
    write_scene_page(output_directory, result=scene_result, buildings=packed_buildings)
    return scene_result


def _build_post_date_column(building_table: pa.Table, scene_result: SceneResult) -> dict[str, pa.Array]:
    """Return the current date of each building's post scene, because `--post-date` can change after the mapping."""
    if "post_scene" not in building_table.column_names:
        return {}
    scene_names = pa.array([acquisition.name for acquisition in scene_result.passes], pa.string())
    scene_dates = pa.array(
        [max(acquisition.scene.dates, default=None) for acquisition in scene_result.passes], pa.string()
    )
    return {"post_date": scene_dates.take(pc.index_in(building_table["post_scene"], scene_names))}


def _read_output_layers(
    output_directory: Path, scene_result: SceneResult, building_count: int
) -> tuple[Layer, Layer | None]:
    """Read the GeoPackage, which has the only exact copy of the geometries and the user's attributes."""
    building_layer, district_layer = read_layers(output_directory / BUILDINGS_GPKG)
    # SQLite would apply the pending edits in the write-ahead log to the new file.
    if (output_directory / f"{BUILDINGS_GPKG}-wal").exists():
        raise DmgbenchError(
            f"{output_directory / BUILDINGS_GPKG} is being edited. Save it and close the editor, such as QGIS."
        )
    column_names = building_layer.table.column_names
    building_ids = building_layer.table["building_id"].to_numpy() if "building_id" in column_names else np.zeros(0)
    sort_order = np.argsort(building_ids)
    has_all_districts = len(district_layer.table if district_layer else ()) == sum(
        bool(row.district_id) for row in scene_result.districts
    )
    if not (
        np.array_equal(building_ids[sort_order], np.arange(building_count) + 1)
        and has_all_districts
        and (not district_layer or "district_id" in column_names)
    ):
        raise DmgbenchError(
            f"{output_directory / BUILDINGS_GPKG} has added or deleted buildings, districts or IDs. "
            f"Revert those edits and label false detections as {NOT_A_BUILDING}, "
            "or run `dmgbench infer` with --overwrite, which backs up the edited file."
        )
    geometries = building_layer.geometries[sort_order]
    if scene_result.footprints is None:  # undo the GeoPackage's promotion to MultiPolygon, so the GeoJSON is unchanged
        is_single_part = shapely.get_num_geometries(geometries) == 1
        geometries[is_single_part] = shapely.get_geometry(geometries[is_single_part], 0)
    return replace(building_layer, table=building_layer.table.take(sort_order), geometries=geometries), district_layer


def _merge_labels(
    saved_labels: BuildingLabels,
    geopackage_path: Path,
    new_labels: Labels,
    class_by_label_value: Mapping[str, str],
    label_matcher: LabelMatcher,
) -> BuildingLabels:
    """Merge the saved labels with the GeoPackage's edits and the new labels, and add warnings about the effect."""
    layer_labels = label_matcher.match_labels(LabelReader(class_by_label_value).read(geopackage_path))
    layer_labels.codes[layer_labels.times_ms == 0] = 0  # labels with a zero timestamp duplicate `saved_labels`
    incoming_labels, label_file_name = label_matcher.match_labels(new_labels), new_labels.path.name
    merged_labels = saved_labels.merge(layer_labels).merge(incoming_labels)
    is_incoming, is_changed = incoming_labels.codes > 0, merged_labels.codes != saved_labels.codes
    if replaced_count := np.count_nonzero(is_changed & (saved_labels.codes > 0)):
        label_matcher.warnings.append(f"Saved labels replaced by newer labels: {replaced_count:,}.")
    if outdated_count := np.count_nonzero(is_incoming & (incoming_labels.codes != merged_labels.codes)):
        label_matcher.warnings.append(
            f"Labels in {label_file_name} that are not used, because newer ones exist: {outdated_count:,}."
        )
    if not (is_incoming & (is_changed | (merged_labels.is_sample_label != saved_labels.is_sample_label))).any():
        label_matcher.warnings.append(
            f"{label_file_name} adds no new label. Check that it is the file that you saved last."
        )
    return merged_labels


def _reclassify_buildings(
    model_output: BuildingPredictions, refit_probabilities: NDArray[np.float32] | None, label_codes: LabelCodes
) -> BuildingClassifications:
    damage_classes, probabilities = model_output.damage.copy(), model_output.probabilities.astype(np.float64)
    occlusion_reasons, class_sources = (
        np.full(len(damage_classes), None),
        np.full(len(damage_classes), BY_MODEL, object),
    )
    occlusion_reasons[damage_classes == Damage.NOT_ASSESSED] = model_output.reasons.astype(str)
    if refit_probabilities is not None:
        assessed_indices = model_output.assessed_indices
        damage_classes[assessed_indices], probabilities[assessed_indices], class_sources[assessed_indices] = (
            1 + refit_probabilities.argmax(1),
            refit_probabilities,
            BY_REFIT,
        )
    has_damage_label, is_false_detection = (
        is_damage_class(label_codes),
        label_codes == LABEL_VALUES.index(NOT_A_BUILDING),
    )
    damage_classes[has_damage_label], occlusion_reasons[has_damage_label] = label_codes[has_damage_label], None
    probabilities[has_damage_label] = label_codes[has_damage_label, None] == np.array(DAMAGE_CLASSES)
    damage_classes[is_false_detection], occlusion_reasons[is_false_detection] = Damage.NOT_ASSESSED, NOT_A_BUILDING
    class_sources[has_damage_label | is_false_detection] = BY_LABEL
    return BuildingClassifications(damage_classes, occlusion_reasons, probabilities, model_output.damage, class_sources)


def _build_correction_record(
    model_output: BuildingPredictions,
    labeled_buildings: LabeledBuildings,
    refit_summary: RefitSummary | None,
    classification: BuildingClassifications,
    label_codes: LabelCodes,
    warnings: list[str],
) -> Correction:
    return Correction(
        labels=int(np.count_nonzero(label_codes)),
        chosen=int(
            np.count_nonzero(label_codes)
            - np.count_nonzero(labeled_buildings.label_codes[labeled_buildings.sample_indices])
        ),
        cannot_tell=int(np.count_nonzero(label_codes == LABEL_VALUES.index(CANNOT_TELL))),
        check=labeled_buildings.compute_model_accuracy(),
        refit=refit_summary,
        regraded=int(
            np.count_nonzero((classification.damage != model_output.damage) & (classification.graded_by == BY_REFIT))
        ),
        model_classes={
            damage_class.label: int(np.count_nonzero(model_output.damage == damage_class))
            for damage_class in BUILDING_CLASSES
        },
        warnings=warnings,
    )


def _add_district_estimates(
    district_rows: list[DistrictRow], labeled_buildings: LabeledBuildings, assessed_buildings: pa.Table
) -> list[DistrictRow]:
    if not district_rows:
        return district_rows
    district_ids = assessed_buildings["district_id"].fill_null(0).to_numpy()
    sort_order = np.argsort(district_ids, kind="stable")
    sorted_ids = district_ids[sort_order]

    def get_building_indices(row: DistrictRow) -> NDArray[np.intp]:
        district_id = row.district_id or 0
        return sort_order[slice(*np.searchsorted(sorted_ids, [district_id, district_id + 1]))]

    return [
        msgspec.structs.replace(row, estimates=labeled_buildings.estimate_counts(get_building_indices(row)))
        for row in district_rows
    ]
