import csv
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyogrio
import pytest
import shapely

from dmgbench import BackupWarning, DmgbenchError, correct_scene
from dmgbench.core.features import FeatureMap, FeatureMaps
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.engine.run_directory import RunDirectory
from dmgbench.geo.grid import LON_LAT, reproject_geometries
from dmgbench.geo.labels.label_store import read_saved_labels
from tests import fakes
from tests.geo.synthetic_scenes import (
    UTM_CRS,
    ColorModel,
    SceneOutputs,
    fix_sample_seed,
    generate_scene_pair,
    make_map_box,
    run_scene_assessment,
    to_map_geometry,
    write_vector_file,
)

CLASS_LABELS = [None, "no-damage", "minor-damage", "major-damage", "destroyed"]
TRUE_CLASSES = np.random.default_rng(0).choice([1, 2, 3, 4], 144, p=[0.5, 0.2, 0.15, 0.15]).tolist()
BUILDING_BOXES = [
    (
        32 * (index % 12) + 8,
        32 * (index // 12) + 8,
        32 * (index % 12) + 20,
        32 * (index // 12) + 20,
        TRUE_CLASSES[index],
    )
    for index in range(144)
]
TRUE_LABELS = {building_id: CLASS_LABELS[damage_class] for building_id, damage_class in enumerate(TRUE_CLASSES, 1)}
OUTSIDE_BUILDING_ID = 145


class NoDamageModel(ColorModel):
    """Predicts no damage for every building, but its features encode the roof color."""

    def decide(self, scores):
        predictions = super().decide((scores[0], scores[0]))
        for index, post in enumerate(scores[1]):
            color_features = (np.digitize(post[::4, ::4, 2:], [155, 185, 215]) == np.arange(4)).astype(np.float32)
            features = FeatureMaps([FeatureMap(color_features, 4)])
            smoothed_probabilities = 0.1 + 0.6 * predictions[index].probabilities
            predictions[index] = replace(predictions[index], probabilities=smoothed_probabilities, features=features)
        return predictions


def run_inference(directory, **options):
    pre_image, post_image = (None, None) if (directory / "pre.tif").exists() else generate_scene_pair(BUILDING_BOXES)
    paths_by_layer = {name: directory / f"{name}.gpkg" for name in ("footprints", "districts")}
    if not paths_by_layer["footprints"].exists():
        geometries = [*(make_map_box(*building) for building in BUILDING_BOXES), make_map_box(900, 900, 920, 920)]
        write_vector_file(paths_by_layer["footprints"], geometries, owner=[f"owner {index}" for index in range(145)])
        write_vector_file(
            paths_by_layer["districts"],
            [make_map_box(0, 0, 192, 384), make_map_box(192, 0, 384, 384)],
            name=["West", "East"],
        )
    return run_scene_assessment(
        directory, pre_image, post_image, NoDamageModel(), force=True, **(paths_by_layer | options)
    )


@pytest.fixture(scope="module")
def initial_outputs(tmp_path_factory):
    with fix_sample_seed():
        return run_inference(tmp_path_factory.mktemp("run"))


@pytest.fixture
def scene_outputs(initial_outputs, tmp_path):
    return SceneOutputs(shutil.copytree(initial_outputs.directory, tmp_path / "out"), initial_outputs.result)


def read_sample_rows(scene_outputs):
    with (scene_outputs.directory / "sample.csv").open() as file:
        return list(csv.DictReader(file))


def write_label_file(scene_outputs, text, file_name="labels.csv"):
    (scene_outputs.directory.parent / file_name).write_text(text)
    return scene_outputs.directory.parent / file_name


def test_plain_pair_inferred_as_scene_can_be_corrected(tmp_path, run_cli):
    pair, output_directory = generate_pair(3, 256), tmp_path / "out"
    image_paths = fakes.save_image(tmp_path / "a.png", pair.pre), fakes.save_image(tmp_path / "b.png", pair.post)
    for _ in range(2):  # the second run reuses the results
        assert run_cli("infer", *image_paths, "--as-scene", "-o", output_directory).exit_code == 0
    sample_path = output_directory / "sample.csv"
    sample_path.write_text(sample_path.read_text().replace(",\n", ",destroyed\n"))

    result = correct_scene(output_directory, sample_path)

    assert result.estimates.destroyed.count == pytest.approx(len(pair.buildings), abs=2)
    assert "made-up coordinates" in result.title


def write_labels_by_id(scene_outputs, labels_by_building_id):
    rows = (
        f"{building_id},{label},{scene_outputs.result.job}\n" for building_id, label in labels_by_building_id.items()
    )
    return write_label_file(scene_outputs, "building_id,damage,run\n" + "".join(rows))


def label_sample(scene_outputs, label_count):
    return {
        int(row["building_id"]): TRUE_LABELS[int(row["building_id"])]
        for row in read_sample_rows(scene_outputs)[:label_count]
    }


def read_label_store(scene_outputs):
    labels = read_saved_labels(scene_outputs.directory, scene_outputs.result.job)
    return {building_id: label.name for building_id, label in labels.items()}


def execute_sql(geopackage_path, statement):
    with closing(sqlite3.connect(geopackage_path)) as connection, connection:
        for (trigger_name,) in connection.execute("select name from sqlite_master where type = 'trigger'").fetchall():
            connection.execute(f'drop trigger "{trigger_name}"')  # the triggers call GDAL functions
        connection.execute(statement)


def test_sample_lists_interior_point_of_each_assessed_building(scene_outputs):
    rows = read_sample_rows(scene_outputs)
    building_ids = [int(row["building_id"]) for row in rows]
    assert list(rows[0]) == ["building_id", "lon", "lat", "damage"]
    assert sorted(building_ids) == list(range(1, 145)) != building_ids and not any(row["damage"] for row in rows)
    points = reproject_geometries(
        shapely.points([[float(row["lon"]), float(row["lat"])] for row in rows]), LON_LAT, UTM_CRS
    )
    assert all(
        make_map_box(*BUILDING_BOXES[building_id - 1]).contains(point)
        for building_id, point in zip(building_ids, points, strict=True)
    )


def test_labelled_sample_updates_all_outputs(scene_outputs):
    labels = label_sample(scene_outputs, 60)
    result = correct_scene(scene_outputs.directory, write_labels_by_id(scene_outputs, labels))

    layer = scene_outputs.read_layer()
    assert layer["damage"] == [*TRUE_LABELS.values(), "not-assessed"]
    assert layer["model_damage"] == ["no-damage"] * 144 + ["not-assessed"]
    assert layer["graded_by"] == [
        *("label" if building_id in labels else "refit" for building_id in TRUE_LABELS),
        "model",
    ]
    assert layer["owner"][5] == "owner 5" and layer["reason"][-1] == "outside"
    assert [feature["properties"]["damage"] for feature in scene_outputs.features] == layer["damage"]
    assert [scene_outputs.raster[top, left] for left, top, *_ in BUILDING_BOXES] == TRUE_CLASSES
    assert result.totals.classes["destroyed"] == TRUE_CLASSES.count(4)
    assert (result.correction.check.recall, result.correction.chosen) == (0, 0)

    damaged_estimate = json.loads((scene_outputs.directory / "scene.json").read_text())["estimates"]["damaged"]
    lower_bound, upper_bound = damaged_estimate["interval"]
    assert (
        lower_bound <= 144 - TRUE_CLASSES.count(1) <= upper_bound < lower_bound + 20
        and lower_bound <= damaged_estimate["count"] <= upper_bound
    )
    west_row = next(csv.DictReader((scene_outputs.directory / "districts.csv").read_text("utf-8-sig").splitlines()))
    assert list(west_row)[:3] == ["district_id", "district", "estimated_damaged"]
    true_destroyed_count = sum(damage_class == 4 and left < 192 for left, *_, damage_class in BUILDING_BOXES)
    assert (
        int(west_row["estimated_destroyed_low"])
        <= int(west_row["destroyed"])
        == true_destroyed_count
        <= int(west_row["estimated_destroyed_high"])
    )


def test_detected_buildings_retain_features_across_window_boundaries(tmp_path):
    shifted_boxes = [
        (left + 4, top + 4, right + 4, bottom + 4, damage_class)
        for left, top, right, bottom, damage_class in BUILDING_BOXES
    ]
    with fix_sample_seed():
        scene_outputs = run_scene_assessment(tmp_path, *generate_scene_pair(shifted_boxes), NoDamageModel(), force=True)
    label_by_centroid = {
        make_map_box(*building).centroid.coords[0]: CLASS_LABELS[building[4]] for building in shifted_boxes
    }
    true_labels = [
        label_by_centroid[geometry.centroid.coords[0]] for geometry in scene_outputs.read_layer()["geometry"]
    ]
    building_mask, geometries = scene_outputs.raster > 0, [feature["geometry"] for feature in scene_outputs.features]
    building_ids = [int(row["building_id"]) for row in read_sample_rows(scene_outputs)[:60]]
    correct_scene(
        scene_outputs.directory,
        write_labels_by_id(scene_outputs, {building_id: true_labels[building_id - 1] for building_id in building_ids}),
    )
    assert scene_outputs.read_layer()["damage"] == true_labels
    assert (
        np.array_equal(scene_outputs.raster > 0, building_mask)
        and [feature["geometry"] for feature in scene_outputs.features] == geometries
    )


def test_fully_labelled_scene_has_exact_estimate(scene_outputs):
    estimates = correct_scene(scene_outputs.directory, write_labels_by_id(scene_outputs, TRUE_LABELS)).estimates
    assert estimates.destroyed.interval == (TRUE_CLASSES.count(4),) * 2 and not estimates.more_to_halve


def test_not_a_building_and_cannot_tell_labels_are_applied_and_reversible(scene_outputs):
    correct_scene(
        scene_outputs.directory,
        write_labels_by_id(scene_outputs, {1: "not-a-building", 2: "cannot-tell", OUTSIDE_BUILDING_ID: "destroyed"}),
    )
    layer = scene_outputs.read_layer()
    assert [
        (layer["damage"][row_index], layer["reason"][row_index], layer["graded_by"][row_index])
        for row_index in (0, 1, -1)
    ] == [
        ("not-assessed", "not-a-building", "label"),
        ("no-damage", None, "model"),
        ("destroyed", None, "label"),
    ]
    assert scene_outputs.raster[10, 10] == 0
    result = correct_scene(
        scene_outputs.directory,
        write_labels_by_id(scene_outputs, {1: "cannot-tell", OUTSIDE_BUILDING_ID: "cannot-tell"}),
    )
    assert (result.totals, scene_outputs.raster[10, 10]) == (scene_outputs.result.totals, 1)


@pytest.mark.parametrize(
    "csv_template",
    [
        "\ufeffBuilding_ID;lon;lat;Damage\r\n{id};{lon_comma};{lat_comma};Major Damage\r\n;;;\r\n",
        "building_id,lon,lat,damage\n{id}.0,{lon:.4f},{lat:.4f},major_damage\n",
        "Longitude,Latitude,damage_gra\n{lon},{lat},Damaged\n",
        'wkt,subtype\n"POINT ({lon} {lat})",major-damage\n',
        "building_id,lon,lat,damage,run\n{id},{lon},{lat},major-damage,{run}\n7,,,,\n",
    ],
)
def test_csv_label_variants_are_parsed(scene_outputs, csv_template):
    row = read_sample_rows(scene_outputs)[0]
    cell_values = {axis: float(row[axis]) for axis in ("lon", "lat")}
    cell_values |= {f"{axis}_comma": row[axis].replace(".", ",") for axis in ("lon", "lat")}
    labels_path = scene_outputs.directory / "labels.csv"
    labels_path.write_bytes(
        csv_template.format(id=row["building_id"], run=scene_outputs.result.job, **cell_values).encode()
    )
    correct_scene(scene_outputs.directory, labels_path)
    assert read_label_store(scene_outputs) == {int(row["building_id"]): "major-damage"}


def test_point_and_polygon_labels_match_buildings_and_unmatched_labels_warn(scene_outputs):
    near_building_1, inside_building_2, distant_point = (
        to_map_geometry(shapely.Point(*xy)) for xy in ((4, 12), (44, 12), (2000, 0))
    )
    geometries = [near_building_1, inside_building_2, inside_building_2, make_map_box(64, 0, 128, 32), distant_point]
    label_values = ["collapsed", "Possibly damaged", "Destroyed", "No visible damage", "Destroyed"]
    labels_path = write_vector_file(
        scene_outputs.directory.parent / "survey.geojson", geometries, state=label_values, building_id=[9] * 5
    )
    result = correct_scene(scene_outputs.directory, labels_path, field="state", mapping={"Collapsed": "destroyed"})
    assert read_label_store(scene_outputs) == {1: "destroyed", 2: "destroyed", 3: "no-damage", 4: "no-damage"}
    assert result.estimates is None
    unmatched_warning, conflict_warning = result.correction.warnings
    assert (
        "1 of 5 labels" in unmatched_warning
        and "feature 4 (-94." in unmatched_warning
        and "building 2" in conflict_warning
    )


def test_only_edited_rows_of_geopackage_copy_become_labels(scene_outputs):
    copy_path = shutil.copy(scene_outputs.directory / "buildings.gpkg", scene_outputs.directory.parent / "copy.gpkg")
    labels = label_sample(scene_outputs, 60)
    correct_scene(scene_outputs.directory, write_labels_by_id(scene_outputs, labels))
    first_id, second_id, third_id = sorted(TRUE_LABELS.keys() - labels)[:3]
    execute_sql(copy_path, f"update buildings set damage = 'destroyed' where building_id = {first_id}")
    execute_sql(copy_path, f"update buildings set graded_by = 'label' where building_id = {second_id}")
    execute_sql(
        scene_outputs.directory / "buildings.gpkg",
        f"update buildings set damage = 'not a building' where building_id = {third_id}",
    )
    correct_scene(scene_outputs.directory, copy_path)
    assert read_label_store(scene_outputs) == labels | {
        first_id: "destroyed",
        second_id: "no-damage",
        third_id: "not-a-building",
    }

    shutil.copy(scene_outputs.directory / "buildings.gpkg", copy_path)
    correct_scene(scene_outputs.directory, write_labels_by_id(scene_outputs, {first_id: "minor-damage"}))
    previous_labels = read_label_store(scene_outputs)
    correct_scene(scene_outputs.directory, copy_path)
    assert read_label_store(scene_outputs) == previous_labels


@pytest.mark.parametrize(("driver", "file_name"), [("CSV", "export.csv"), ("ESRI Shapefile", "export.shp")])
def test_only_edited_rows_of_exported_layer_become_labels(scene_outputs, driver, file_name):
    execute_sql(
        scene_outputs.directory / "buildings.gpkg", "update buildings set damage = 'destroyed' where building_id = 7"
    )
    metadata, table = pyogrio.read_arrow(scene_outputs.directory / "buildings.gpkg", "buildings")
    column_names, export_path = (
        [field[:10] if driver != "CSV" else field for field in table.column_names],
        scene_outputs.directory.parent / file_name,
    )
    geometry_options = {"geometry_name": "geom", "geometry_type": "Polygon", "crs": metadata["crs"]}
    layer_options = {"GEOMETRY": "AS_WKT"} if driver == "CSV" else {}
    pyogrio.write_arrow(
        table.rename_columns(column_names), export_path, driver=driver, layer_options=layer_options, **geometry_options
    )
    execute_sql(scene_outputs.directory / "buildings.gpkg", "update buildings set damage = model_damage")
    correct_scene(scene_outputs.directory, export_path)
    assert read_label_store(scene_outputs) == {7: "destroyed"}


def test_geopackage_with_unsaved_edits_is_not_overwritten(scene_outputs):
    sql_script = "pragma journal_mode = wal; create table notes (text);"
    source_code = (
        f"import sqlite3; db = sqlite3.connect('buildings.gpkg'); db.executescript({sql_script!r}); input('\\n')"
    )
    pipe_options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", source_code], cwd=scene_outputs.directory, **pipe_options
    ) as editor_process:
        editor_process.stdout.readline()
        with pytest.raises(DmgbenchError, match="being edited"):
            correct_scene(scene_outputs.directory, write_labels_by_id(scene_outputs, {1: "destroyed"}))


@pytest.mark.parametrize(
    ("csv_text", "message"),
    [
        ("building_id,damage\n1,rubble\n2,rubble\n3,3\n", r"'rubble' \(2\), '3' \(1\).*--map"),
        ("building_id,damage\n999,destroyed\n", "another run.*999"),
        ("building_id,damage,run\n1,destroyed,abc\n", "another run.*abc"),
        ("building_id,lon,lat,damage\n1,-94.400001,37.000001,destroyed\n", "another run.*line 2"),
        ("building_id,damage,run\n1,destroyed,RUN\n1,no-damage,RUN\n", "conflicting labels for building 1"),
        ("Building ID,lon,lat,damage\n1,-94.400001,37.000001,destroyed\n", "another run.*line 2"),
        ("building_id,damage\n1,destroyed\n", "may belong to another run"),
        ("building_id,lon,lat,damage\n1,-95,37,destroyed\n", "may belong to another run"),
        ("building_id,damage,run,labelled_at\n1,destroyed,RUN,1/2/24\n", "line 2: '1/2/24' is not a valid labelled_at"),
        ("building_id,damage\nA1,destroyed\n", "line 2: 'A1' is not a valid building_id"),
        ("lon,lat,damage\n10.50001,10.5,destroyed\n", "No label .* is within 5 m"),
        ("lon,lat,damage\n-94.573,37.036,destroyed\n", "too few decimals"),
        ("building_id,damage\n1,\n", "contains no labels"),
        ("id,class\n1,destroyed\n", "no header"),
    ],
)
def test_rejected_labels_leave_outputs_unchanged(scene_outputs, csv_text, message):
    original_contents = {path: path.read_bytes() for path in scene_outputs.directory.iterdir() if path.is_file()}
    with pytest.raises(DmgbenchError, match=message):
        correct_scene(
            scene_outputs.directory, write_label_file(scene_outputs, csv_text.replace("RUN", scene_outputs.result.job))
        )
    assert all(path.read_bytes() == content for path, content in original_contents.items())


def test_geopackage_with_deleted_building_is_rejected(scene_outputs):
    execute_sql(scene_outputs.directory / "buildings.gpkg", "delete from buildings where building_id = 3")
    with pytest.raises(DmgbenchError, match="added or deleted buildings"):
        correct_scene(scene_outputs.directory, write_labels_by_id(scene_outputs, {1: "destroyed"}))


def test_locked_directory_or_missing_refit_file_is_rejected(scene_outputs):
    labels_path = write_labels_by_id(scene_outputs, {1: "destroyed"})
    with RunDirectory(scene_outputs.directory), pytest.raises(DmgbenchError, match="Another dmgbench"):
        correct_scene(scene_outputs.directory, labels_path)
    (scene_outputs.directory / "refit.npz").unlink()
    with pytest.raises(DmgbenchError, match="Run `dmgbench infer` again"):
        correct_scene(scene_outputs.directory, labels_path)


def test_shorter_label_file_retains_saved_labels(scene_outputs):
    labels = label_sample(scene_outputs, 60)
    correct_scene(scene_outputs.directory, write_labels_by_id(scene_outputs, labels))
    result = correct_scene(scene_outputs.directory, write_labels_by_id(scene_outputs, label_sample(scene_outputs, 5)))
    assert read_label_store(scene_outputs) == labels and result.estimates.sampled == 60
    assert result.correction.warnings == [
        "labels.csv adds no new label. Check that it is the file that you saved last."
    ]


def test_interrupted_correction_leaves_all_outputs_unchanged(scene_outputs, monkeypatch):
    def read_outputs():
        return {path: path.read_bytes() for path in scene_outputs.directory.rglob("*")}

    original_contents = read_outputs()
    monkeypatch.setattr("dmgbench.workflows.scene.rewrite.write_scene_page", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        correct_scene(scene_outputs.directory, write_labels_by_id(scene_outputs, label_sample(scene_outputs, 60)))
    assert read_outputs() == original_contents


def test_added_layers_columns_and_styles_are_retained_until_overwrite_backs_them_up(tmp_path):
    scene_outputs = run_inference(tmp_path)
    geopackage_path = scene_outputs.directory / "buildings.gpkg"
    write_vector_file(
        geopackage_path, [make_map_box(*BUILDING_BOXES[0])], layer="survey", damage=["destroyed"], note=["photo 17"]
    )
    for table_name in ("buildings", "districts"):
        execute_sql(geopackage_path, f"alter table {table_name} add column visit TEXT")
        execute_sql(geopackage_path, f"update {table_name} set visit = 'Monday' where fid = 2")
    execute_sql(geopackage_path, "update layer_styles set description = 'my style'")

    for _ in range(2):
        correct_scene(scene_outputs.directory, geopackage_path, layer="survey")

    assert read_label_store(scene_outputs) == {1: "destroyed"} and not list(geopackage_path.parent.glob("*-edited-*"))
    assert scene_outputs.read_layer("survey")["note"] == ["photo 17"]
    assert scene_outputs.read_layer()["visit"][:2] == scene_outputs.read_layer("districts")["visit"] == [None, "Monday"]
    assert scene_outputs.read_layer("layer_styles")["description"] == ["my style"] * 2
    assert len(pyogrio.read_arrow(geopackage_path, "buildings", bbox=make_map_box(0, 0, 30, 30).bounds)[1]) == 1
    with pytest.warns(BackupWarning):
        run_inference(tmp_path, overwrite=True)
    assert [backup_path.name for backup_path in geopackage_path.parent.glob("*-edited-*")] == [
        "buildings-edited-1.gpkg"
    ]
    assert "survey" in pyogrio.list_layers(geopackage_path.with_name("buildings-edited-1.gpkg"))


def test_edits_that_correct_cannot_retain_are_backed_up(scene_outputs):
    (scene_outputs.directory / "districts.csv").write_text("my totals")
    execute_sql(scene_outputs.directory / "buildings.gpkg", "update buildings set reason = 'ask owner' where fid = 2")
    with pytest.warns(BackupWarning):
        correct_scene(scene_outputs.directory, write_labels_by_id(scene_outputs, {1: "destroyed"}))
    assert (scene_outputs.directory / "districts-edited-1.csv").read_text() == "my totals"
    assert b"ask owner" in (scene_outputs.directory / "buildings-edited-1.gpkg").read_bytes()


def test_changed_metadata_retains_run_id_map_and_labels(tmp_path):
    original_outputs = run_inference(tmp_path, title="Typpo")
    raster, sample_rows = original_outputs.raster, read_sample_rows(original_outputs)
    retitled_outputs = run_inference(tmp_path, title="Typo")
    assert np.array_equal(retitled_outputs.raster, raster) and retitled_outputs.result.correction is None
    corrected_result = correct_scene(
        original_outputs.directory, write_labels_by_id(original_outputs, label_sample(original_outputs, 60))
    )

    outputs = run_inference(tmp_path, title="Town", credit="Air Photo", post_date="2023-02-08")

    result = outputs.result
    assert (result.job, result.windows_resumed, read_sample_rows(outputs)) == (
        corrected_result.job,
        result.windows,
        sample_rows,
    )
    assert (result.estimates, result.totals) == (corrected_result.estimates, corrected_result.totals)
    assert outputs.read_layer()["post_date"] == ["2023-02-08"] * 144 + [None]
    for file_name in ("scene.json", "report.html", "buildings.geojson", "districts.csv", "damage.tif"):
        content = (outputs.directory / file_name).read_bytes()
        assert b"Town" in content and b"Air Photo" in content and b"Typo" not in content
    assert not list(outputs.directory.glob("*-edited-*"))


def test_id_only_file_is_accepted_only_by_the_run_whose_sample_it_follows(scene_outputs, tmp_path_factory):
    rows = (f"{building_id},{label}\n" for building_id, label in label_sample(scene_outputs, 20).items())
    labels_path = write_label_file(scene_outputs, "building_id,damage\n" + "".join(rows))
    assert correct_scene(scene_outputs.directory, labels_path).estimates.sampled == 20
    other_outputs = [run_inference(tmp_path_factory.mktemp("run")) for _ in range(2)]
    assert read_sample_rows(other_outputs[0]) != read_sample_rows(other_outputs[1])
    with pytest.raises(DmgbenchError, match="may belong to another run"):
        correct_scene(other_outputs[0].directory, labels_path)


def test_newest_label_applies_in_any_file_order(scene_outputs):
    def apply_label(label, timestamp):
        text = f"building_id,damage,run,labelled_at\n1,{label},{scene_outputs.result.job},{timestamp}\n"
        warnings = correct_scene(scene_outputs.directory, write_label_file(scene_outputs, text)).correction.warnings
        return read_label_store(scene_outputs)[1], " ".join(warnings)

    assert apply_label("destroyed", "2024-01-02T10:00:00.000Z") == ("destroyed", "")
    label, warnings = apply_label("no-damage", "2024-01-02T10:30:00+01:00")
    assert label == "destroyed" and "newer ones exist: 1" in warnings and "adds no new label" in warnings
    assert apply_label("minor-damage", "2024-01-02T10:00:00.000Z")[0] == "minor-damage"  # edited in a spreadsheet
    assert apply_label("destroyed", "2024-01-02T10:00:00.000Z")[0] == "minor-damage"
    os.utime(old_labels_path := write_labels_by_id(scene_outputs, {1: "no-damage"}), (1e9, 1e9))
    correct_scene(scene_outputs.directory, old_labels_path)
    assert read_label_store(scene_outputs) == {1: "minor-damage"}


def test_resaved_sample_file_overrides_page_label_only_in_changed_rows(scene_outputs):
    sample_path = scene_outputs.directory / "sample.csv"
    unlabeled_csv, building_ids = sample_path.read_text(), list(label_sample(scene_outputs, 3))

    def apply_sample_labels(modification_time, *labels):
        csv_text = unlabeled_csv
        for label in labels:
            csv_text = csv_text.replace(",\n", f",{label}\n", 1)
        sample_path.write_text(csv_text)
        os.utime(sample_path, (modification_time, modification_time))
        correct_scene(scene_outputs.directory, sample_path)

    apply_sample_labels(1e9, "destroyed", "destroyed")
    page_rows = (f"{building_id},no-damage,{scene_outputs.result.job},2010-01-01\n" for building_id in building_ids[:2])
    page_path = write_label_file(scene_outputs, "building_id,damage,run,labelled_at\n" + "".join(page_rows))
    correct_scene(scene_outputs.directory, page_path)
    apply_sample_labels(1.5e9, "destroyed", "minor-damage", "major-damage")

    expected_labels = dict(zip(building_ids, ["no-damage", "minor-damage", "major-damage"], strict=True))
    assert read_label_store(scene_outputs) == expected_labels


def write_point_labels(path, building_ids, **columns):
    boxes = [make_map_box(*BUILDING_BOXES[building_id - 1]) for building_id in building_ids]
    pyogrio.write_arrow(
        pa.table({**columns, "geometry": shapely.to_wkb(shapely.centroid(boxes))}),
        path,
        geometry_name="geometry",
        geometry_type="Point",
        crs=UTM_CRS,
    )
    return path


def test_copernicus_archive_labels_buildings_but_is_not_the_sample(scene_outputs, tmp_path):
    (layers_directory := tmp_path / "layers").mkdir()
    write_vector_file(layers_directory / "EMSR1_areaOfInterestA_r1.shp", [make_map_box(0, 0, 384, 384)], area_id=["01"])
    write_vector_file(
        layers_directory / "EMSR1_facilitiesA_r1.shp", [make_map_box(0, 0, 384, 384)], damage_gra=["Damaged"]
    )
    write_point_labels(
        layers_directory / "EMSR1_builtUpP_r1.shp", range(1, 141), damage_gra=["Destroyed", "Damaged"] * 70
    )
    with zipfile.ZipFile(tmp_path / "ems.zip", "w") as archive:
        for path in layers_directory.iterdir():
            archive.write(path, path.name)

    result = correct_scene(scene_outputs.directory, tmp_path / "ems.zip")

    assert (result.estimates, result.correction.refit, result.totals.classes["destroyed"]) == (None, None, 70)
    assert scene_outputs.read_layer()["graded_by"][140:] == ["model"] * 5
    saved_path = next(scene_outputs.directory.glob("labels-*.csv"))
    assert correct_scene(scene_outputs.directory, saved_path).estimates is None


def test_unosat_class_names_are_mapped(scene_outputs, tmp_path):
    class_names = [
        "No Visible Damage",
        "Moderate Damage",
        "Severe Damage",
        "Destroyed",
        "Impact Crater (Damage to Road)",
    ]
    correct_scene(
        scene_outputs.directory, write_point_labels(tmp_path / "sites.shp", range(1, 6), Main_Damag=class_names)
    )
    assert read_label_store(scene_outputs) == dict(enumerate(CLASS_LABELS[1:], 1))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"Main_Damage_Site_Class": [1]}, "unknown label values: '1'"),
        ({"Main_Damage_Site_Class": ["Destroyed"], "Main_Damage_Site_Class_2": ["Destroyed"]}, "several dates"),
    ],
)
def test_ambiguous_unosat_file_is_rejected(scene_outputs, tmp_path, columns, message):
    with pytest.raises(DmgbenchError, match=message):
        correct_scene(scene_outputs.directory, write_point_labels(tmp_path / "sites.gpkg", [1], **columns))


def test_labels_persist_after_repeated_inference(tmp_path):
    scene_outputs = run_inference(tmp_path)
    sample_path = scene_outputs.directory / "sample.csv"
    sample_path.write_text(labelled_csv := sample_path.read_text().replace(",\n", ",destroyed\n", 20))
    corrected_result = correct_scene(scene_outputs.directory, sample_path)
    assert (
        sample_path.read_text() == labelled_csv
        and run_inference(tmp_path).result.estimates == corrected_result.estimates
    )
    execute_sql(
        scene_outputs.directory / "buildings.gpkg", "update buildings set damage = 'custom value' where building_id = 1"
    )
    edited_bytes = (scene_outputs.directory / "buildings.gpkg").read_bytes()
    (scene_outputs.directory / "damage.tif").unlink()
    with pytest.raises(DmgbenchError, match=r"corrected.*--overwrite"):
        run_inference(tmp_path)

    with pytest.warns(BackupWarning):
        rerun_outputs = run_inference(tmp_path, overwrite=True, footprints=None)
    assert rerun_outputs.result.estimates is None and len(read_label_store(scene_outputs)) == 20
    assert (scene_outputs.directory / "sample-edited-1.csv").read_text() == labelled_csv
    assert (scene_outputs.directory / "buildings-edited-1.gpkg").read_bytes() == edited_bytes
    run_inference(tmp_path, overwrite=True)
    assert not list(scene_outputs.directory.glob("*-edited-2.*"))


def test_correct_command_prints_accuracy_before_estimates(scene_outputs, run_cli):
    def run_correct_command(labels):
        return run_cli(
            "correct", str(scene_outputs.directory), "--labels", str(write_labels_by_id(scene_outputs, labels))
        ).output

    unsampled_output = run_correct_command({1: "destroyed"})
    assert "Unchecked" in unsampled_output and "95%" not in unsampled_output
    output = run_correct_command(label_sample(scene_outputs, 60))
    assert output.index("recall") < output.index("95% interval") < output.index("West")
    assert "Unchecked" not in output and "halve" in output and "could not assess" in output


def test_correcting_does_not_import_torch():
    source_code = (
        "import sys, dmgbench.cli._verification, dmgbench.workflows.scene.correct; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", source_code], check=False).returncode == 0
