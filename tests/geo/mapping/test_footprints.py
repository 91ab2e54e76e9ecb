"""Classification of footprints from a vector file."""

import json
import shutil

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.polygonization import PixelRuns
from dmgbench.geo.grid import LON_LAT, reproject_geometries
from dmgbench.geo.mapping import buildings as scene_buildings
from dmgbench.geo.vectors.scanlines import rasterize_polygons
from tests.geo.synthetic_scenes import (
    BUILDING_BOXES,
    EXPECTED_BUILDINGS,
    UTM_CRS,
    generate_scene_pair,
    make_map_box,
    run_scene_assessment,
    to_map_geometry,
    write_vector_file,
)

LABELS = ["no-damage", "minor-damage", "major-damage", "destroyed"]
FOOTPRINTS = [make_map_box(*building) for building in BUILDING_BOXES]


@pytest.mark.parametrize(
    ("file_name", "crs"), [("f.geojson", LON_LAT), ("f.shp", "EPSG:3857"), ("f.gpkg", "EPSG:2274"), ("f.gml", UTM_CRS)]
)
def test_footprints_load_from_relative_path_in_any_format_and_crs(tmp_path, monkeypatch, file_name, crs):
    write_vector_file(
        tmp_path / file_name, reproject_geometries(FOOTPRINTS, UTM_CRS, crs), crs, owner=["Zoë", "b", "c", "d"]
    )
    monkeypatch.chdir(tmp_path)

    layer = run_scene_assessment(tmp_path, footprints=file_name).read_layer()

    assert (layer["damage"], layer["owner"]) == (LABELS, ["Zoë", "b", "c", "d"])
    assert layer["area_m2"] == pytest.approx([100, 150, 225, 200], abs=0.1)


def test_each_footprint_is_written_once_and_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(scene_buildings, "BUILDING_BATCH_SIZE", 5)
    cases_by_name = {
        "simple": (FOOTPRINTS[3], "destroyed", None),
        "duplicate": (FOOTPRINTS[3], "destroyed", None),
        "self-intersecting": (
            to_map_geometry(shapely.Polygon([(320, 150), (360, 170), (360, 150), (320, 170)])),
            "destroyed",
            None,
        ),
        # The major-damage part (225 m2) is larger than the minor-damage part (150 m2).
        "multipart": (shapely.MultiPolygon([FOOTPRINTS[1], FOOTPRINTS[2]]), "major-damage", None),
        "subpixel": (make_map_box(250.1, 250.1, 250.3, 250.3), "major-damage", None),
        "point": (to_map_geometry(shapely.Point(144, 70)), "minor-damage", None),
        "degenerate": (to_map_geometry(shapely.Polygon([(325, 155), (335, 155), (330, 155)])), "destroyed", None),
        "collection": (
            shapely.GeometryCollection([FOOTPRINTS[1], to_map_geometry(shapely.Point(1, 1))]),
            "minor-damage",
            None,
        ),
        "outside": (make_map_box(900, 900, 920, 920), "not-assessed", "outside"),
        "mostly outside": (make_map_box(380, 10, 420, 30), "not-assessed", "outside"),
        "null": (None, "not-assessed", "no-geometry"),
    }
    geometries, expected_labels, expected_reasons = map(list, zip(*cases_by_name.values(), strict=True))

    outputs = run_scene_assessment(
        tmp_path, footprints=write_vector_file(tmp_path / "f.gpkg", geometries, case=list(cases_by_name))
    )

    layer = outputs.read_layer()
    assert (layer["case"], layer["damage"], layer["reason"]) == (list(cases_by_name), expected_labels, expected_reasons)
    assert layer["geometry"] == geometries
    assert [feature["properties"]["building_id"] for feature in outputs.features] == list(range(1, 12))
    assert outputs.result.totals.not_assessed == {"outside": 2, "no-geometry": 1}


def test_only_pixels_inside_footprint_are_counted(tmp_path):
    pre_image, post_image = generate_scene_pair([])
    triangle_mask = np.add.outer(np.arange(60), np.arange(60)) < 60
    post_image[100:160, 100:160][triangle_mask] = 70, 70, 230
    geometries = [
        to_map_geometry(shapely.Polygon([(100, 100), (160, 100), (100, 160)])),
        make_map_box(-90, -90, -60, -60),
    ]

    outputs = run_scene_assessment(
        tmp_path, pre_image, post_image, footprints=write_vector_file(tmp_path / "f.gpkg", geometries)
    )

    layer = outputs.read_layer()
    assert (layer["damage"], layer["p_destroyed"][0]) == (["destroyed", "not-assessed"], 1)
    assert (outputs.raster[110, 110], outputs.raster[150, 150]) == (4, 0)


def test_attribute_values_are_preserved_and_conflicting_names_prefixed(tmp_path):
    property_rows = [
        {"Damage": "old", "fid": "x", "floors": 2, "lived_in": True, "tags": ["a", "b"], "built": "1999/12/31"},
        {"Damage": None, "fid": "x", "floors": None, "lived_in": None, "tags": None, "built": None},
    ]
    property_rows[0]["flags"] = [True, False]
    out_of_domain_box = shapely.box(-3, 0, -2.999, 0.001)  # outside the domain of the scene's UTM zone
    geometries = [reproject_geometries(FOOTPRINTS, UTM_CRS, LON_LAT)[3], out_of_domain_box]
    features = [
        {"type": "Feature", "id": 7, "properties": row, "geometry": geometry.__geo_interface__}
        for row, geometry in zip(property_rows, geometries, strict=True)
    ]
    (tmp_path / "f.json").write_text(json.dumps({"type": "FeatureCollection", "features": features}))

    first_properties, second_properties = (
        feature["properties"] for feature in run_scene_assessment(tmp_path, footprints=tmp_path / "f.json").features
    )

    column_names = ("damage", "input_Damage", "input_fid", "floors", "lived_in", "tags", "built")
    assert [first_properties[name] for name in column_names] == [
        "destroyed",
        "old",
        "x",
        2,
        True,
        '["a","b"]',
        "1999/12/31",
    ]
    assert [second_properties[name] for name in column_names] == ["not-assessed", None, "x", None, None, None, None]
    assert (type(first_properties["floors"]), first_properties["source_fid"], second_properties["reason"]) == (
        int,
        7,
        "outside",
    )
    assert (first_properties["flags"], second_properties["flags"]) == ("[true,false]", None)


def test_empty_footprints_file_yields_no_buildings(tmp_path):
    assert run_scene_assessment(tmp_path, footprints=write_vector_file(tmp_path / "f.gpkg", [])).classes_and_areas == []


def test_warns_if_all_footprints_are_outside_scene(tmp_path):
    outputs = run_scene_assessment(
        tmp_path, footprints=write_vector_file(tmp_path / "f.gpkg", [make_map_box(900, 900, 920, 920)])
    )

    assert "Every footprint lies outside" in outputs.result.warnings[0]


def test_closed_linestring_is_classified_as_polygon(tmp_path):
    rings = [shapely.LineString(geometry.exterior) for geometry in FOOTPRINTS]

    assert (
        run_scene_assessment(tmp_path, footprints=write_vector_file(tmp_path / "f.gpkg", rings)).classes_and_areas
        == EXPECTED_BUILDINGS
    )


def test_shapefile_is_read_from_zipped_directory(tmp_path):
    (tmp_path / "my city").mkdir()
    write_vector_file(tmp_path / "my city" / "f.shp", FOOTPRINTS)
    (tmp_path / "my city" / "._f.shp").write_text("from a Mac")

    assert (
        run_scene_assessment(
            tmp_path, footprints=shutil.make_archive(tmp_path / "f", "zip", tmp_path, "my city")
        ).classes_and_areas
        == EXPECTED_BUILDINGS
    )


def write_shapefile_with_wrong_encoding(path):
    dbf_path = write_vector_file(path, FOOTPRINTS, name=["ôx"] * 4).with_suffix(".dbf")
    dbf_path.write_bytes(dbf_path.read_bytes().replace("ôx".encode(), "ôxx".encode("latin-1")))


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize(
    ("file_name", "write_file", "expected_message"),
    [
        ("f.shp", lambda path: write_vector_file(path, FOOTPRINTS, None), "has no CRS"),
        ("f.geojson", lambda path: write_vector_file(path, FOOTPRINTS, None), "outside the valid range"),
        ("f.geojson", lambda path: path.write_text("{"), "Cannot read"),
        ("f.shp", write_shapefile_with_wrong_encoding, "not in the encoding"),
        ("f.zip", lambda path: path.write_text("PK"), "Cannot read"),
        ("new!.gpkg", lambda path: path.touch(), "Use another name"),
        ("f.csv", lambda path: path.write_text("a,b\n1,2\n"), "no layer with geometry"),
        (
            "f.gpkg",
            lambda path: [write_vector_file(path, FOOTPRINTS, layer=name) for name in "ab"],
            r"2 layers \(a, b\)",
        ),
        ("f.gpkg", lambda path: write_vector_file(path, shapely.centroid(FOOTPRINTS)), "has no polygons"),
    ],
)
def test_invalid_vector_file_error_names_file_and_cause(tmp_path, file_name, write_file, expected_message):
    write_file(tmp_path / file_name)

    with pytest.raises(DmgbenchError, match=f"{file_name}.*{expected_message}|{expected_message}.*{file_name}"):
        run_scene_assessment(tmp_path, districts=tmp_path / file_name)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 10**6))
def test_rasterization_selects_pixels_with_centers_inside(seed):
    random_polygons = shapely.polygons(np.random.default_rng(seed).uniform(-8, 38, (4, 7, 2)))
    geometries = shapely.make_valid(random_polygons, method="structure")
    row_indices, column_indices = np.divmod(np.arange(20 * 30), 30)

    instances = rasterize_polygons(geometries, 20, 30).to_instances((20, 30), 4)

    decoded_instances = PixelRuns.from_instances(instances).to_instances((20, 30), 4)
    for index, geometry in enumerate(geometries):
        expected_pixels = np.flatnonzero(
            shapely.contains_xy(geometry, column_indices + 0.5, row_indices + 0.5)
        ).tolist()
        assert (
            instances.pixels[instances.ids == index].tolist()
            == decoded_instances.pixels[decoded_instances.ids == index].tolist()
            == expected_pixels
        )
