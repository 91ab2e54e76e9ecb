"""Tests of the data that the scene page embeds, and of the completeness of its building counts."""

import base64
import gzip
import re

import pytest
import shapely

import dmgbench
from dmgbench.geo.grid import LON_LAT, reproject_geometries
from dmgbench.report.scene.page import write_scene_page
from tests.geo.synthetic_scenes import (
    BUILDING_BOXES,
    UTM_CRS,
    generate_scene_pair,
    make_map_box,
    run_scene_assessment,
    write_geotiff,
    write_vector_file,
)
from tests.report.scene.browser_helpers import in_each_browser, read_column


def write_footprints(directory, boxes=BUILDING_BOXES):
    values_by_field = {name: [f"{name} {index}" for index in range(len(boxes))] for name in ("Phone", "confidence")}
    return write_vector_file(directory / "houses.gpkg", [make_map_box(*box) for box in boxes], **values_by_field)


def read_embedded_fields(directory):
    field_matches = re.findall(r'data-field="(\w+)">([^<]*)', (directory / "report.html").read_text())
    return {name: gzip.decompress(base64.b64decode(content)).decode() for name, content in field_matches}


def test_page_embeds_only_named_fields(tmp_path):
    footprints_path = write_footprints(tmp_path)
    assert read_embedded_fields(run_scene_assessment(tmp_path, footprints=footprints_path).directory) == {}

    outputs = run_scene_assessment(tmp_path, footprints=footprints_path, page_fields=["CONFIDENCE"])

    [(name, values)] = read_embedded_fields(outputs.directory).items()
    assert name == "input_confidence" and "confidence 1" in values
    with pytest.raises(dmgbench.DmgbenchError, match=r"no field named tel\..*Phone, confidence"):
        run_scene_assessment(tmp_path, footprints=footprints_path, page_fields="tel")


def test_page_contains_no_directory_name(tmp_path):
    (directory := tmp_path / "client-name").mkdir()
    footprints_path = write_footprints(directory)
    outputs = run_scene_assessment(directory, footprints=footprints_path, out=directory / "private-project")
    boxes = [make_map_box(*BUILDING_BOXES[0]), make_map_box(900, 900, 920, 920)]
    labels_path = write_vector_file(directory / "survey.gpkg", boxes, damage=["destroyed"] * 2)
    result = dmgbench.correct_scene(outputs.directory, labels_path)
    result.warnings.append(f"{directory / 'post.tif'} is coarse.")

    for path in (outputs.directory / "report.html", write_scene_page(outputs.directory, tmp_path / "a.html", result)):
        html = path.read_text()
        assert "labels in survey.gpkg" in html and "client-name" not in html and "private-project" not in html


def test_page_contains_no_directory_of_post_scenes_with_equal_file_names(tmp_path):
    post_paths = [tmp_path / f"client-name-{index}" / "post.tif" for index in range(2)]
    for post_path in post_paths:
        post_path.parent.mkdir()
        write_geotiff(post_path, generate_scene_pair()[1])

    outputs = run_scene_assessment(tmp_path, post=post_paths)

    assert "client-name" in outputs.read_layer()["post_scene"][0]
    assert (outputs.directory / "report.html").read_text().count("client-name") == 0


def test_not_assessed_counts_agree_after_correction(tmp_path):
    footprints_path = write_footprints(tmp_path, [*BUILDING_BOXES, (900, 900, 920, 920)])
    sample_path = run_scene_assessment(tmp_path, footprints=footprints_path).directory / "sample.csv"
    sample_path.write_text(
        sample_path.read_text().replace(",\n", ",not-a-building\n", 1).replace(",\n", ",destroyed\n")
    )
    dmgbench.correct_scene(sample_path.parent, sample_path)
    html = sample_path.with_name("report.html").read_text()
    assert "Not assessed: 2, including 1 labelled as not a building." in html and "Not assessed</span><b>2</b>" in html


@in_each_browser
def test_buildings_without_footprint_are_listed_and_located(open_page, tmp_path):
    outputs = run_scene_assessment(tmp_path, footprints=write_footprints(tmp_path, BUILDING_BOXES[1:]))
    page = open_page(outputs.directory / "report.html")
    page.wait_for_selector("#map.ready")
    page.click("[data-class=no-footprint] a")
    page.wait_for_selector("#without-footprint td a")
    [lat_lon] = read_column(page, "#without-footprint")
    point = reproject_geometries(shapely.points([list(map(float, lat_lon.split(",")))[::-1]]), LON_LAT, UTM_CRS)[0]
    assert make_map_box(*BUILDING_BOXES[0]).contains(point)
    page.click("#without-footprint td a")
