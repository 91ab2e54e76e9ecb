"""Tests for reading vector files in the formats and encodings that users provide."""

import csv
import datetime
import gzip
import json
import shutil
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
import pytest
import shapely
from pyproj import CRS

from dmgbench.core.errors import DmgbenchError
from dmgbench.geo.grid import LON_LAT, reproject_geometries
from dmgbench.geo.vectors import geoparquet, text_files
from dmgbench.geo.vectors.reading import read_features
from tests.geo.synthetic_scenes import (
    BUILDING_BOXES,
    EXPECTED_BUILDINGS,
    SCENE_SIZE_PX,
    UTM_CRS,
    make_map_box,
    run_scene_assessment,
    write_vector_file,
)

FOOTPRINTS = [make_map_box(*building_box) for building_box in BUILDING_BOXES]
SCENE_REGION = (make_map_box(0, 0, SCENE_SIZE_PX, SCENE_SIZE_PX), UTM_CRS)
# In order: a distant polygon, the four buildings, a polygon just outside the scene, and another distant polygon.
REGIONAL_GEOMETRIES = [
    shapely.box(10, 10, 10.001, 10.001),
    *reproject_geometries([*FOOTPRINTS, make_map_box(390, 0, 400, 9)], UTM_CRS, LON_LAT),
]
REGIONAL_GEOMETRIES.append(shapely.box(-94, 20, -93.999, 20.001))
LARGE_ID = 2**62 + 1
ROWS = [
    {"osm": None if row_index == 2 else LARGE_ID + row_index, "name": "Київ 東京", "code": f"00{row_index}"}
    for row_index in range(7)
]


def save_parquet(path, geometries=REGIONAL_GEOMETRIES, columns=None, include_bbox=True, **geometry_metadata):
    table = pa.Table.from_pylist(ROWS) if columns is None else pa.table(columns)
    table = table.append_column("geometry", pa.array(shapely.to_wkb(geometries)))
    if include_bbox:
        boxes = [dict(zip(geoparquet.BBOX_FIELDS, shape.bounds, strict=True)) for shape in geometries]
        table = table.append_column("bbox", pa.array(boxes))
    geo_metadata = {"primary_column": "geometry", "columns": {"geometry": {"encoding": "WKB", **geometry_metadata}}}
    pq.write_table(table.replace_schema_metadata({"geo": json.dumps(geo_metadata)}), path, row_group_size=2)
    return path


def save_geojson_lines(path, geometries=REGIONAL_GEOMETRIES):
    features = (
        {"type": "Feature", "properties": row, "geometry": shape and shape.__geo_interface__}
        for row, shape in zip(ROWS, geometries, strict=True)
    )
    with gzip.open(path, "wt") as file:
        file.writelines(json.dumps(feature) + "\n" for feature in features)
    return path


def save_csv(path, encoding="utf-8", delimiter=",", title=""):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding=encoding, newline="") as file:
        file.write(title)
        rows = ([*row.values(), shape.wkt] for row, shape in zip(ROWS, REGIONAL_GEOMETRIES, strict=True))
        csv.writer(file, delimiter=delimiter).writerows([[*ROWS[0], "geometry"], *rows])
    return path


REGIONAL_WRITERS = {
    "overture.parquet": save_parquet,
    "no-boxes.parquet": lambda path: save_parquet(path, include_bbox=False),
    "utm.parquet": lambda path: save_parquet(
        path, reproject_geometries(REGIONAL_GEOMETRIES, LON_LAT, "EPSG:3857"), crs=CRS("EPSG:3857").to_json_dict()
    ),
    "microsoft.csv.gz": save_geojson_lines,
    "google.csv": save_csv,
    "google.csv.gz": save_csv,
    "excel.csv": lambda path: save_csv(path, "utf-8-sig", ";", "Buildings of May\r\n\r\n"),
    "unicode.csv": lambda path: save_csv(path, "utf-16", "\t"),
}


@pytest.mark.parametrize("file_name", REGIONAL_WRITERS)
def test_regional_file_is_filtered_to_scene(tmp_path, monkeypatch, file_name):
    monkeypatch.setattr(text_files, "BATCH_BYTES", 700)
    path = REGIONAL_WRITERS[file_name](tmp_path / file_name)

    features = read_features(path, region=SCENE_REGION)

    assert (features.excluded_count, features.fids.tolist()) == (3, [2, 3, 4, 5])
    assert features.attributes.select(list(ROWS[0])).to_pylist() == ROWS[1:5]
    assert shapely.equals_exact(features.transform_to(UTM_CRS), FOOTPRINTS, 1e-3).all()
    assert len(read_features(path)) == 7


@pytest.mark.parametrize("name", ["overture.parquet", "microsoft.csv.gz", "google.csv.gz"])
def test_regional_footprints_are_classified_and_attributes_exported(tmp_path, name):
    outputs = run_scene_assessment(tmp_path, footprints=REGIONAL_WRITERS[name](tmp_path / name))

    assert (outputs.classes_and_areas, outputs.result.footprints_left_out) == (EXPECTED_BUILDINGS, 3)
    geopackage_rows = pyogrio.read_arrow(outputs.directory / "buildings.gpkg", "buildings")[1].to_pylist()
    for rows in (geopackage_rows, [feature["properties"] for feature in outputs.features]):
        assert [{name: row[name] for name in ROWS[0]} for row in rows] == ROWS[1:5]


def test_footprint_without_geometry_is_not_excluded(tmp_path):
    features = read_features(
        save_geojson_lines(tmp_path / "f.csv.gz", [None, *REGIONAL_GEOMETRIES[1:]]), region=SCENE_REGION
    )

    assert (features.excluded_count, features.geometries[0]) == (2, None)


def test_headerless_google_csv_uses_default_columns(tmp_path):
    (tmp_path / "f.csv").write_text(f'37.0,-94.5,100.25,0.7120,"{REGIONAL_GEOMETRIES[1].wkt}",8Q7X+2V\n  \n,,,,,\n')

    (row,) = read_features(tmp_path / "f.csv").attributes.to_pylist()

    assert (row["area_in_meters"], row["confidence"], row["full_plus_code"]) == (100.25, 0.712, "8Q7X+2V")


def test_parquet_attribute_types_are_preserved(tmp_path):
    columns = {
        "cell": pa.array([2**64 - 3], pa.uint64()),
        "height": pa.array([0.8], pa.float32()),
        "names": [{"primary": "Café", "rules": [1, 2]}],
        "kind": pa.array(["house"]).dictionary_encode(),
        "built": [datetime.date(1999, 12, 31)],
        "seen": pa.array([1], pa.timestamp("ns")),
        "key": [b"\x01\xff"],
        "nothing": [None],
    }

    outputs = run_scene_assessment(
        tmp_path, footprints=save_parquet(tmp_path / "f.parquet", REGIONAL_GEOMETRIES[1:2], columns)
    )

    assert [outputs.features[0]["properties"][name] for name in columns] == [
        *("18446744073709551613", 0.8, '{"primary":"Café","rules":[1,2]}', "house", "1999-12-31"),
        *("1970-01-01 00:00:00.000000001", "01ff", None),
    ]


@pytest.mark.parametrize("file_name", ["f.gpkg", "f.geojson", "f.shp"])
def test_large_nullable_ids_preserve_precision(tmp_path, file_name):
    osm_ids = np.ma.masked_array([LARGE_ID, 0, 3, 4], [False, True, False, False])
    path = write_vector_file(tmp_path / file_name, REGIONAL_GEOMETRIES[1:5], LON_LAT, osm=osm_ids)

    assert [feature["properties"]["osm"] for feature in run_scene_assessment(tmp_path, footprints=path).features] == [
        LARGE_ID,
        None,
        3,
        4,
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_geojson_properties_are_not_coerced(tmp_path, encoding):
    rows = [{"cell": 2**63 + 5, "open": [True, False], "floors": True}, {"cell": None, "open": "غالبا", "floors": 3}]
    features = [
        {"type": type_name, "id": feature_id, "properties": row, "geometry": REGIONAL_GEOMETRIES[1].__geo_interface__}
        for type_name, feature_id, row in zip(("Feature", "feature"), ("way/1", 7), rows, strict=True)
    ]
    (path := tmp_path / "f.geojson").write_text(json.dumps({"features": features}, ensure_ascii=False), encoding)

    assert read_features(path).attributes.to_pydict() == {
        "cell": ["9223372036854775813", None],
        "open": ["[true,false]", "غالبا"],
        "floors": ["true", "3"],
        "id": ["way/1", "7"],
    }


def save_shapefile(path, text, encoding, with_cpg, language_id=0):
    wkb, names = shapely.to_wkb(FOOTPRINTS[:1]), [np.array([text], object)]
    pyogrio.raw.write(path, wkb, names, ["name"], crs=UTM_CRS, geometry_type="Polygon", encoding=encoding)
    dbf_bytes = bytearray(path.with_suffix(".dbf").read_bytes())
    dbf_bytes[29] = language_id
    path.with_suffix(".dbf").write_bytes(dbf_bytes)
    if not with_cpg:
        path.with_suffix(".cpg").unlink()
    return path


@pytest.mark.parametrize(
    ("text", "encoding", "with_cpg", "language_id"),
    [
        ("Київ", "cp1251", True, 0),
        ("東京", "cp932", True, 0),
        ("حلب", "UTF-8", False, 0),
        ("Şanlıurfa", "UTF-8", False, 87),  # noqa: RUF001
        ("Côte", "cp1252", False, 87),
    ],
)
def test_shapefile_text_is_decoded_correctly(tmp_path, text, encoding, with_cpg, language_id):
    path = save_shapefile(tmp_path / "f.shp", text, encoding, with_cpg, language_id)

    assert read_features(path).attributes["name"].to_pylist() == [text]


def test_shapefile_with_unknown_code_page_is_rejected(tmp_path):
    with pytest.raises(DmgbenchError, match=r"f\.shp.*code page"):
        read_features(save_shapefile(tmp_path / "f.shp", "Київ", "cp1251", with_cpg=False))


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize("suffix", [".shp", ".dbf", ".shx"])
def test_truncated_shapefile_is_rejected(tmp_path, suffix, is_zipped):
    (directory := tmp_path / "wards").mkdir()
    path = write_vector_file(directory / "f.shp", FOOTPRINTS, name=list("abcd"))
    path.with_suffix(suffix).write_bytes(path.with_suffix(suffix).read_bytes()[:-10])
    if is_zipped:
        path = tmp_path / shutil.make_archive(tmp_path / "f", "zip", directory)

    with pytest.raises(DmgbenchError, match=rf"f\{suffix} is truncated"):
        read_features(path)


def test_curved_and_3d_geometries_become_2d_polygons(tmp_path):
    circle_wkb = struct.pack("<BIIBII6d", 1, 10, 1, 1, 8, 3, 0, 0, 2, 0, 0, 0)  # a CurvePolygon of one CircularString
    wkb = np.array([circle_wkb, shapely.force_3d(shapely.box(0, 0, 1, 2), 5).wkb], object)
    pyogrio.write_arrow(
        pa.table({"g": wkb}), tmp_path / "f.gpkg", geometry_name="g", geometry_type="Unknown", crs=UTM_CRS
    )

    geometries = read_features(tmp_path / "f.gpkg").geometries

    assert (shapely.area(geometries), shapely.has_z(geometries).any()) == (pytest.approx([np.pi, 2], abs=0.01), False)


@pytest.mark.parametrize("file_name", ["all.gpkg", "all.zip"])
def test_layer_is_selected_by_name(tmp_path, file_name):
    (directory := tmp_path / "files").mkdir()
    for layer_name, geometries in {"houses": FOOTPRINTS, "wards": [SCENE_REGION[0]]}.items():
        write_vector_file(tmp_path / "all.gpkg", geometries, layer=layer_name)
        write_vector_file(directory / f"{layer_name}.shp", geometries)
    shutil.make_archive(tmp_path / "all", "zip", directory)
    file_options = {"footprints": tmp_path / file_name, "districts": tmp_path / file_name}

    result = run_scene_assessment(tmp_path, **file_options, footprints_layer="houses", districts_layer="Wards").result

    assert [row.counts.building_count for row in result.districts] == [4]
    with pytest.raises(DmgbenchError, match=r"2 layers \(.*houses.*--districts-layer"):
        run_scene_assessment(tmp_path, **file_options, footprints_layer="houses")
    with pytest.raises(DmgbenchError, match=r"no layer called roads\. Choose from: .*houses"):
        run_scene_assessment(tmp_path, **file_options, footprints_layer="roads")


def make_truncating_writer(write_file):
    return lambda path: path.write_bytes(write_file(path).read_bytes()[:-30])


def save_lon_lat_features(path, feature_count=4):
    return write_vector_file(path, REGIONAL_GEOMETRIES[:feature_count], LON_LAT, name=list("abcd")[:feature_count])


def save_mismatched_shapefile(path):
    save_lon_lat_features(path.with_stem("old"), 3).with_suffix(".dbf").replace(
        save_lon_lat_features(path).with_suffix(".dbf")
    )


@pytest.mark.parametrize(
    ("file_name", "write_file", "expected_message"),
    [
        ("f.geojsonl", make_truncating_writer(save_lon_lat_features), "Only 3 of the 4 features|Cannot read"),
        ("f.shp", save_mismatched_shapefile, "Only 3 of the 4 features"),
        ("f.gpkg", lambda path: path.write_bytes(save_lon_lat_features(path).read_bytes()[:-9000]), "Cannot read"),
        ("f.fgb", make_truncating_writer(save_lon_lat_features), "Cannot read"),
        ("f.parquet", make_truncating_writer(save_parquet), "as GeoParquet"),
        ("f.parquet", lambda path: pq.write_table(pa.table({"a": [1]}), path), "no column of WKB"),
        ("f.parquet", lambda path: save_parquet(path, crs=None), "has no CRS"),
        ("f.parquet", lambda path: save_parquet(path, [REGIONAL_GEOMETRIES[0]] * 7), "None of the 7 footprints"),
        ("f.csv.gz", make_truncating_writer(save_geojson_lines), "truncated"),
        ("f.csv", make_truncating_writer(save_csv), "row 7 has no valid geometry"),
        ("f.csv", lambda path: path.write_bytes(gzip.decompress(save_geojson_lines(path).read_bytes())[:-30]), "row 7"),
        ("f.csv", lambda path: path.write_text("geometry\nPOINT (1 1)\nnonsense\n"), "row 2 has no valid geometry"),
        ("f.csv", lambda path: path.write_text("geometry,name\nPOINT (1 1),Côte\n", "cp1252"), "not UTF-8"),
        ("f.csv", lambda path: path.touch(), "no layer with geometry"),
    ],
)
def test_invalid_vector_file_error_names_file_and_cause(tmp_path, file_name, write_file, expected_message):
    write_file(tmp_path / file_name)

    with pytest.raises(DmgbenchError, match=f"{file_name}.*({expected_message})|({expected_message}).*{file_name}"):
        read_features(tmp_path / file_name, region=SCENE_REGION)
