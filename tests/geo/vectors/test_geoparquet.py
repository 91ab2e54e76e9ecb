"""GeoParquet 2.0 geometry types, and datasets that consist of several files."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely
from pyproj import CRS

from dmgbench.core.errors import DmgbenchError
from dmgbench.geo.grid import LON_LAT, reproject_geometries
from dmgbench.geo.vectors.reading import read_features

BOXES = np.array([shapely.box(lon, 10, lon + 0.001, 10.001) for lon in range(6)])
REGION = shapely.box(2.9, 9.9, 3.1, 10.1), LON_LAT  # contains the fourth box
MERCATOR_PROJJSON = CRS("EPSG:3857").to_json()


class WkbType(pa.ExtensionType):
    """pyarrow writes this extension type as Parquet's GEOMETRY type."""

    def __init__(self, crs):
        self.crs = crs
        super().__init__(pa.binary(), "geoarrow.wkb")

    def __arrow_ext_serialize__(self):
        return json.dumps({"crs": self.crs} if self.crs else {}).encode()

    @classmethod
    def __arrow_ext_deserialize__(cls, _, serialized_metadata):
        return cls(json.loads(serialized_metadata).get("crs"))


def write_native_parquet(path, geometries, crs="OGC:CRS84"):
    path.parent.mkdir(parents=True, exist_ok=True)
    wkb = WkbType(crs).wrap_array(pa.array(shapely.to_wkb(geometries)))
    table = pa.table({"names": [{"primary": path.stem}] * len(wkb), "shape": wkb})
    with pq.ParquetWriter(path, table.schema, store_schema=False) as writer:
        writer.write_table(table, row_group_size=2)
        writer.add_key_value_metadata({"projection": MERCATOR_PROJJSON})
    return path


@pytest.mark.parametrize(
    "crs",
    ["OGC:CRS84", "EPSG:3857", "srid:3857", "projjson:projection", json.loads(MERCATOR_PROJJSON)],
    ids=lambda crs: crs if isinstance(crs, str) else "inline projjson",
)
def test_native_geometry_type_provides_crs_and_row_group_bounds(tmp_path, monkeypatch, crs):
    geometries = BOXES if crs == "OGC:CRS84" else reproject_geometries(BOXES, LON_LAT, "EPSG:3857")
    read_row_groups, iter_batches = [], pq.ParquetFile.iter_batches
    monkeypatch.setattr(
        pq.ParquetFile,
        "iter_batches",
        lambda file, batch_size, row_group_indices, **read_options: (
            read_row_groups.extend(row_group_indices)
            or iter_batches(file, batch_size, row_group_indices, **read_options)
        ),
    )

    features = read_features(write_native_parquet(tmp_path / "f.parquet", geometries, crs), region=REGION)

    assert (features.fids.tolist(), features.excluded_count, read_row_groups) == ([4], 5, [1])
    assert features.transform_to(LON_LAT)[0].bounds == pytest.approx(BOXES[3].bounds)


def test_unknown_native_crs_is_rejected(tmp_path):
    with pytest.raises(DmgbenchError, match="has no CRS"):
        read_features(write_native_parquet(tmp_path / "f.parquet", BOXES, None))


def test_binary_column_named_geom_is_read(tmp_path):
    pq.write_table(pa.table({"id": range(6), "geom": shapely.to_wkb(BOXES)}), tmp_path / "f.parquet")

    assert read_features(tmp_path / "f.parquet", region=REGION).attributes.to_pylist() == [{"id": 3}]


@pytest.mark.parametrize("directory_name", ["buildings", "buildings.parquet"])
def test_directory_of_parts_is_read_as_one_file(tmp_path, directory_name):
    write_native_parquet(tmp_path / directory_name / "zone=a/part-0.parquet", BOXES[:3])
    write_native_parquet(tmp_path / directory_name / "zone=b/part-1.parquet", BOXES[3:])
    for unrelated_file_name in ("_SUCCESS", "zone=a/._part-0.parquet"):
        (tmp_path / directory_name / unrelated_file_name).touch()

    features = read_features(tmp_path / directory_name, region=REGION)

    assert (features.fids.tolist(), features.excluded_count) == ([4], 5)
    assert features.attributes.to_pylist() == [{"names": '{"primary":"part-1"}'}]


def test_parts_with_different_crs_are_rejected(tmp_path):
    write_native_parquet(tmp_path / "a.parquet", BOXES)
    write_native_parquet(tmp_path / "b.parquet", BOXES, "EPSG:3857")

    with pytest.raises(DmgbenchError, match=r"b\.parquet and .*a\.parquet differ in CRS"):
        read_features(tmp_path)
