import csv
import json
import sqlite3
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import numpy as np
import pyarrow as pa
import pytest
import shapely
from click.testing import CliRunner

from dmgbench.cli import main
from dmgbench.core.errors import DmgbenchError
from dmgbench.geo.grid import LON_LAT, reproject_geometries
from dmgbench.geo.outputs.layers import encode_layer, read_layers, write_layers
from dmgbench.geo.vectors.districts import Districts
from dmgbench.geo.vectors.features import Features
from dmgbench.report.scene.page import write_scene_page
from dmgbench.report.tables.counts import build_district_counts_table
from dmgbench.results.correction import Estimate, Estimates
from dmgbench.results.scene import DamageCounts, DistrictRow
from tests.geo.synthetic_scenes import (
    BUILDING_BOXES,
    UTM_CRS,
    ColorModel,
    generate_scene_pair,
    make_map_box,
    run_scene_assessment,
    write_geotiff,
    write_vector_file,
)

FOOTPRINTS = [make_map_box(*building_box) for building_box in BUILDING_BOXES]
HALF_SCENE_BOXES = [make_map_box(0, 0, 192, 384), make_map_box(192, 0, 384, 384)]


def read_district_rows(outputs):
    return list(csv.DictReader((outputs.directory / "districts.csv").read_text("utf-8-sig").splitlines()))


def build_district_names(columns, field_name=None):
    features = Features(Path("d.gpkg"), UTM_CRS, np.array(FOOTPRINTS[:3]), np.arange(3), pa.table(columns))
    return Districts(features, field_name).names[1:]


@pytest.mark.parametrize(
    ("columns", "field_name", "expected_names"),
    [
        ({"OBJECTID": [1, 2, 3], "ward": [7, 3, 12], "city": ["Joplin"] * 3}, None, ["7", "3", "12"]),
        ({"WARD_NO": [7.0, 3.0, 12.0], "area": [1.5, 2.5, 3.5]}, None, ["7", "3", "12"]),
        ({"OBJECTID": [7, 3, 12]}, None, ["(OBJECTID 7)", "(OBJECTID 3)", "(OBJECTID 12)"]),
        ({"pcode": list("abc"), "ADM2_EN": ["Centro", "Centro", "Sur"]}, None, ["Centro", "Centro", "Sur"]),
        ({"pcode": list("abc"), "name": ["Centro"] * 3}, None, list("abc")),
        ({"pcode": list("abc"), "name": list("xyz")}, "PCODE", list("abc")),
        ({"name": ["district 2", None, " "]}, None, ["district 2", "(unnamed #2)", "(unnamed #3)"]),
        ({}, None, ["(unnamed #1)", "(unnamed #2)", "(unnamed #3)"]),
    ],
)
def test_district_names_use_best_or_specified_field(columns, field_name, expected_names):
    assert build_district_names(columns, field_name) == expected_names


def test_unknown_field_error_lists_available_fields():
    with pytest.raises(DmgbenchError, match=r"d\.gpkg has no field called ward.*pcode, name"):
        build_district_names({"pcode": list("abc"), "name": list("xyz")}, "ward")


def test_district_outputs_contain_counts_and_attributes(tmp_path):
    pre_image, post_image = generate_scene_pair()
    post_image[50:90, 122:172] = 0
    # The boundary crosses the third building, whose centroid is at x=249. The village is inside the eastern district.
    geometries = [
        make_map_box(100, 0, 240, 384),
        make_map_box(240, 0, 528, 384),
        make_map_box(300, 100, 380, 200),
        make_map_box(900, 0, 950, 50),
    ]
    district_names = ["Côte", "=SUM(A1)", "village", "far"]
    attributes = {"code": list("abcd"), "NAME_1": ["x"] * 4, "NAME_2": district_names, "Destroyed": [9] * 4}
    districts_path = write_vector_file(
        tmp_path / "d.geojson", reproject_geometries(geometries, UTM_CRS, LON_LAT), LON_LAT, **attributes
    )

    outputs = run_scene_assessment(tmp_path, pre_image, post_image, districts=districts_path)

    column_names = ("district", "buildings", "destroyed", "reason_no_data", "share_not_assessed", "imaged_share")
    column_names += ("assessed_share_destroyed", "code", "NAME_2", "input_Destroyed")
    assert [[row[name] for name in column_names] for row in read_district_rows(outputs)] == [
        ["Côte", "1", "0", "1", "1.0", "1.0", "", "a", "Côte", "9"],
        ["'=SUM(A1)", "1", "0", "0", "0.0", "0.5", "0.0", "b", "'=SUM(A1)", "9"],
        ["village", "1", "1", "0", "0.0", "1.0", "1.0", "c", "village", "9"],
        ["far", "0", "0", "0", "", "0.0", "", "d", "far", "9"],
        ["(no district)", "1", "0", "0", "0.0", "", "0.0", "", "", ""],
    ]
    layer = outputs.read_layer("districts")
    assert (layer["district"], layer["major_damage"], layer["code"]) == (district_names, [0, 1, 0, 0], list("abcd"))
    assert {
        (feature["properties"]["district"], feature["properties"]["district_id"]) for feature in outputs.features
    } == {*(("(no district)", None), ("Côte", 1), ("=SUM(A1)", 2), ("village", 3))}


def test_pre_scene_nodata_reduces_district_visible_fraction(tmp_path):
    pre_image, post_image = generate_scene_pair()
    pre_image[:288, 192:] = 0

    outputs = run_scene_assessment(
        tmp_path, pre_image, post_image, districts=write_vector_file(tmp_path / "d.gpkg", HALF_SCENE_BOXES)
    )

    fraction_rows = [(row["destroyed"], row["imaged_share"], row["seen_share"]) for row in read_district_rows(outputs)]
    assert fraction_rows == [("0", "1.0", "1.0"), ("0", "1.0", "0.25")]
    assert [row[-1] for row in build_district_counts_table(outputs.result.districts).text_rows] == ["100%", "25%"]


def test_buildings_without_footprints_are_counted_once_per_district(tmp_path):
    # The only footprint is that of the first building, offset by (-2, -3) px.
    geometries_by_option = {
        "footprints": [make_map_box(18, 17, 38, 37)],
        "districts": HALF_SCENE_BOXES,
    }

    outputs = run_scene_assessment(
        tmp_path,
        **{
            name: write_vector_file(tmp_path / f"{name}.gpkg", geometries)
            for name, geometries in geometries_by_option.items()
        },
    )

    # One unmatched building crosses a window edge, and another crosses a window corner.
    unmatched_counts = outputs.result.without_footprint
    assert (
        outputs.result.totals.building_count,
        unmatched_counts.building_count,
        unmatched_counts.classes["destroyed"],
    ) == (
        1,
        3,
        1,
    )
    column_names = ("buildings", "without_footprint", "without_footprint_destroyed")
    assert [[row[name] for name in column_names] for row in read_district_rows(outputs)] == [
        ["1", "1", "0"],
        ["0", "2", "1"],
    ]
    assert "3 more buildings" in (outputs.directory / "report.html").read_text().partition("</header>")[0]


@pytest.mark.parametrize("geometries", [FOOTPRINTS, shapely.points([shape.bounds[2:] for shape in FOOTPRINTS])])
def test_footprints_match_buildings_across_window_boundaries(tmp_path, geometries):
    result = run_scene_assessment(tmp_path, footprints=write_vector_file(tmp_path / "f.gpkg", geometries)).result

    assert result.without_footprint.building_count == 0


def test_global_and_distant_districts_have_correct_counts(tmp_path):
    cases_by_name = {
        "world": (shapely.box(-180, -90, 180, 90), 0),
        "far side": (shapely.box(-10, -40, 100, 60), 0),
        "americas": (shapely.box(-170, -56, -30, 75), 3),
        "town": (reproject_geometries([make_map_box(0, 0, 100, 100)], UTM_CRS, LON_LAT)[0], 1),
    }
    geometries, expected_counts = zip(*cases_by_name.values(), strict=True)

    rows = run_scene_assessment(
        tmp_path, districts=write_vector_file(tmp_path / "d.gpkg", geometries, LON_LAT)
    ).result.districts

    assert tuple(row.counts.building_count for row in rows) == expected_counts
    assert [row[-1] for row in build_district_counts_table(rows).text_rows] == ["<1%", "100%", "<1%", "0%"]


def test_long_boundary_follows_parallel_after_reprojection(tmp_path):
    # The buildings are 600 m north of the boundary. As a straight line in UTM, it would pass north of them.
    district_geometries = [shapely.box(-96, 37.03, -93, 38), shapely.box(-96, 36, -93, 37.03)]

    result = run_scene_assessment(
        tmp_path, districts=write_vector_file(tmp_path / "d.gpkg", district_geometries, LON_LAT)
    ).result

    assert [row.counts.building_count for row in result.districts] == [4, 0]


def test_disjoint_or_missing_district_geometries_emit_warnings(tmp_path):
    districts_path = write_vector_file(
        tmp_path / "d.gpkg", [make_map_box(900, 900, 920, 920), None], name=["far", "lost"]
    )

    geometry_warning, overlap_warning = run_scene_assessment(tmp_path, districts=districts_path).result.warnings

    assert geometry_warning.endswith("lost.") and "No building lies in any" in overlap_warning


def test_districts_sort_by_destroyed_fraction_and_duplicate_names_include_ids():
    def build_row(district_id, destroyed_count, undamaged_count, occluded_count):
        counts_by_class = {
            ("destroyed", None): destroyed_count,
            ("no-damage", None): undamaged_count,
            ("not-assessed", "cloud"): occluded_count,
        }
        return DistrictRow(
            district_id=district_id,
            name="Centro",
            imaged_share=1,
            counts=DamageCounts.from_building_counts(counts_by_class),
        )

    table = build_district_counts_table([build_row(1, 200, 200, 0), build_row(2, 106, 1, 850)])

    column_index = table.columns.index("Destroyed of assessed")
    assert [(cells[0], cells[column_index]) for cells in table.text_rows] == [
        ("Centro (#2)", "99%"),
        ("Centro (#1)", "50%"),
    ]


def test_layers_round_trip_and_accept_updated_damage_classes(tmp_path):
    outputs = run_scene_assessment(
        tmp_path,
        footprints=write_vector_file(tmp_path / "f.gpkg", FOOTPRINTS, graded_by=list("abcd")),
        districts=write_vector_file(tmp_path / "d.gpkg", HALF_SCENE_BOXES, pcode=["US01", "US02"]),
    )
    original_contents = {
        name: (outputs.directory / name).read_bytes() for name in ("buildings.geojson", "districts.csv")
    }
    buildings, districts = read_layers(outputs.directory / "buildings.gpkg")
    west_row, east_row = outputs.result.districts

    metadata = json.loads((outputs.directory / "buildings.geojson").read_bytes())["metadata"]
    assert write_layers(outputs.directory, [encode_layer(buildings)], districts, [west_row, east_row], metadata) == (
        outputs.result.totals,
        [west_row, east_row],
    )
    assert {name: (outputs.directory / name).read_bytes() for name in original_contents} == original_contents

    estimate = Estimate(count=2, interval=(1, 2))
    sample_sizes = {"buildings": 2, "sampled": 1, "undecided": 0, "more_to_halve": None}
    west_row = msgspec.structs.replace(
        west_row, estimates=Estimates(damaged=estimate, major_or_worse=estimate, destroyed=estimate, **sample_sizes)
    )
    reclassified_buildings = buildings.with_columns({"damage": ["destroyed"] * 4, "graded_by": ["label"] * 4})
    write_layers(outputs.directory, [encode_layer(reclassified_buildings)], districts, [west_row, east_row], metadata)

    column_names = ("pcode", "destroyed", "estimated_damaged_low")
    assert [[row[name] for name in column_names] for row in read_district_rows(outputs)] == [
        ["US01", "2", "1"],
        ["US02", "2", ""],
    ]
    assert outputs.read_layer()["input_graded_by"] == list("abcd")


@pytest.mark.parametrize("error", [DmgbenchError("no third batch"), KeyboardInterrupt()])
def test_batch_error_propagates_and_preserves_existing_layers(tmp_path, error):
    output_directory = run_scene_assessment(tmp_path).directory
    contents_by_path = {path: path.read_bytes() for path in output_directory.iterdir() if path.is_file()}
    buildings, _ = read_layers(output_directory / "buildings.gpkg")

    def iter_failing_batches():
        yield from [encode_layer(buildings)] * 2
        raise error

    with pytest.raises(type(error)):
        write_layers(output_directory, iter_failing_batches(), None, [], {})
    assert {path: path.read_bytes() for path in output_directory.iterdir() if path.is_file()} == contents_by_path


def test_page_regenerated_from_files_is_identical(tmp_path, monkeypatch):
    monkeypatch.setattr("dmgbench.geo.mapping.buildings.BUILDING_BATCH_SIZE", 3)
    output_directory = run_scene_assessment(
        tmp_path,
        footprints=write_vector_file(tmp_path / "f.gpkg", FOOTPRINTS, height=[1.5, np.nan, 2, 3]),
        districts=write_vector_file(tmp_path / "d.gpkg", HALF_SCENE_BOXES),
    ).directory
    assert (output_directory / "report.html").read_bytes() == write_scene_page(
        output_directory, output_directory / "again.html"
    ).read_bytes()


def test_cli_reports_missing_footprints_first_and_replaces_control_characters(tmp_path, monkeypatch):
    monkeypatch.setattr("dmgbench.models.registry.load_model_from_spec", lambda spec: ColorModel())
    scene_paths = [
        write_geotiff(tmp_path / name, image)
        for name, image in zip(("a.tif", "b.tif"), generate_scene_pair(), strict=True)
    ]
    district_names = ["\x1b[2J\x9b1mWest\a", "می\u200cرود"]
    districts_path = write_vector_file(
        tmp_path / "d.gpkg", HALF_SCENE_BOXES, code=["a", "b"], **{"\x1b]0;x\a": [1, 2], "label": district_names}
    )
    file_arguments = [
        "--footprints",
        write_vector_file(tmp_path / "f.gpkg", FOOTPRINTS[:1]),
        "--districts",
        districts_path,
    ]
    command = list(map(str, ["infer", *scene_paths, "-o", tmp_path / "out", *file_arguments, "--district-field"]))

    failed_result, successful_result = (
        CliRunner().invoke(main, [*command, field_name], color=True) for field_name in ("ward", "label")
    )

    assert (failed_result.exit_code, successful_result.exit_code) == (1, 0)
    assert not {*"\x1b\x9b\a"} & {*failed_result.output, *successful_result.output}
    assert "West" in successful_result.stdout and district_names[1] in successful_result.stdout
    assert "3 more buildings have no footprint" in successful_result.stdout.splitlines()[1]


def test_qgis_style_uses_assessed_fraction_and_marks_mostly_unassessed_districts(tmp_path):
    pre_image, post_image = generate_scene_pair()
    # Set most of the western district, and one of the two buildings of the eastern district, to nodata.
    pre_image[45:, :192] = post_image[220:280, 220:280] = 0
    outputs = run_scene_assessment(
        tmp_path, pre_image, post_image, districts=write_vector_file(tmp_path / "d.gpkg", HALF_SCENE_BOXES)
    )
    style = ElementTree.fromstring(outputs.read_layer("layer_styles")["styleQML"][1])

    with closing(sqlite3.connect(outputs.directory / "buildings.gpkg")) as connection:  # QGIS's `if` is `iif` in SQLite
        style_values = connection.execute(f"SELECT i{style.find('renderer-v2').get('attr')} FROM districts").fetchall()

    assert style_values == [(-1,), (1,)]
