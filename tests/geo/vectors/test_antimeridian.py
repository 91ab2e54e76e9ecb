import numpy as np
import pytest
import shapely
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st

from dmgbench.geo.grid import LON_LAT, reproject_geometries, transform_points
from dmgbench.geo.vectors.geometries import wrap_longitudes
from tests.geo.synthetic_scenes import (
    BUILDING_BOXES,
    EXPECTED_BUILDINGS,
    generate_scene_pair,
    run_scene_assessment,
    write_geotiff,
    write_vector_file,
)

FIJI_CRS = "EPSG:32760"
MERIDIAN_X, MERIDIAN_Y = transform_points(np.array([[180, -16.8]]), LON_LAT, FIJI_CRS)[0].round()
FIJI_TRANSFORM = Affine(0.5, 0, MERIDIAN_X - 124, 0, -0.5, MERIDIAN_Y)  # the meridian intersects building 3
BUILDING_GEOMETRIES = reproject_geometries(
    [
        shapely.box(*FIJI_TRANSFORM @ building_box[:2], *FIJI_TRANSFORM @ building_box[2:4])
        for building_box in BUILDING_BOXES
    ],
    FIJI_CRS,
    LON_LAT,
)


def shift_longitude_range(geometries, min_longitude):
    return shapely.transform(
        geometries, lambda xy: np.column_stack([(xy[:, 0] - min_longitude) % 360 + min_longitude, xy[:, 1]])
    )


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(-1800, 1800), st.integers(1, 300), st.sampled_from([-180, 0]))
def test_wrapping_preserves_area_and_position_for_both_longitude_ranges(west_longitude, width_degrees, min_longitude):
    west_longitude, width_degrees = west_longitude / 10 + 0.05, width_degrees / 10
    input_geometries = shift_longitude_range(
        np.array([shapely.box(west_longitude, 10, west_longitude + width_degrees, 12)]), min_longitude
    )

    (geometry,) = wrap_longitudes(input_geometries)

    assert geometry.area == pytest.approx(2 * width_degrees)
    assert shapely.box(-180, 10, 180, 12).covers(geometry)
    assert shapely.intersects_xy(geometry, (west_longitude + width_degrees / 2 + 180) % 360 - 180, 11)


@pytest.mark.parametrize("bounds", [(-180, -10, 180, 10), (-179, -80, 179, 80), (-120, 30, 120, 40)])
def test_global_box_is_unchanged(bounds):
    assert wrap_longitudes(np.array([shapely.box(*bounds)]))[0] == shapely.box(*bounds)


@pytest.mark.parametrize("min_longitude", [-180, 0])
@pytest.mark.parametrize("file_name", [None, "f.geojson", "f.csv"])
def test_scene_across_antimeridian_is_assessed_and_split(tmp_path, file_name, min_longitude):
    pre_path, post_path = (
        write_geotiff(tmp_path / f"{index}.tif", image, FIJI_TRANSFORM, FIJI_CRS)
        for index, image in enumerate(generate_scene_pair())
    )
    geometries, footprints_path = (
        shift_longitude_range(BUILDING_GEOMETRIES, min_longitude),
        file_name and tmp_path / file_name,
    )
    if file_name == "f.csv":
        footprints_path.write_text("geometry\n" + "".join(f'"{geometry.wkt}"\n' for geometry in geometries))
    elif file_name:
        write_vector_file(footprints_path, geometries, LON_LAT)
    district_geometries = shift_longitude_range(
        np.array([shapely.box(179, -17, 181, -16), shapely.box(180.0002, -17, 181, -16)]), min_longitude
    )

    outputs = run_scene_assessment(
        tmp_path,
        pre_path,
        post_path,
        footprints=footprints_path,
        districts=write_vector_file(tmp_path / "d.gpkg", district_geometries, LON_LAT),
    )

    assert outputs.classes_and_areas == EXPECTED_BUILDINGS
    assert [row.counts.building_count for row in outputs.result.districts] == [3, 1]
    assert [len(shapely.get_parts(geometry)) for geometry in select_geometries(outputs, "major-damage")] == [2]
    west_longitudes, _, east_longitudes, _ = shapely.bounds(shapely.get_parts(select_geometries(outputs))).T
    assert (
        (east_longitudes - west_longitudes).max() < 0.001
        and west_longitudes.min() == -180
        and east_longitudes.max() == 180
    )


def select_geometries(outputs, damage_label=None):
    selected_features = [
        feature for feature in outputs.features if damage_label in (None, feature["properties"]["damage"])
    ]
    return [shapely.geometry.shape(feature["geometry"]) for feature in selected_features]
