"""Browser tests of the building list, its filters and search, and the district links."""

import json
import shutil
import subprocess

import msgspec
import pytest

from dmgbench.report.scene import extra_fields
from dmgbench.report.scene.page import write_scene_page
from dmgbench.results.base import write_result
from dmgbench.results.reader import read_result
from tests.report.factories import SPECIAL_CHARACTER_NAME, write_synthetic_scene
from tests.report.scene.browser_helpers import MapDriver, in_each_browser, read_column, read_details

LARGE_ID = 2**62 + 1


def add_building_fields(output_directory, **field_getters):
    """Add properties to buildings.geojson. Each keyword argument maps a building id to the property's value."""
    buildings_path = output_directory / "buildings.geojson"
    features = json.loads(buildings_path.read_bytes())["features"]
    for properties in (feature["properties"] for feature in features):
        properties |= {name: get_value(properties["building_id"]) for name, get_value in field_getters.items()}
    buildings_path.write_text('{"features":[\n' + ",\n".join(map(json.dumps, features)) + "\n]}\n")
    result = msgspec.structs.replace(read_result(output_directory / "scene.json"), page_fields=list(field_getters))
    write_result(result, output_directory / "scene.json")
    return output_directory


@pytest.fixture(scope="module")
def scene_page(tmp_path_factory):
    """A page with a 4 x 4 grid of buildings and one district per column."""
    output_directory = write_synthetic_scene(
        tmp_path_factory.mktemp("scene"), 16, ["10", "2", SPECIAL_CHARACTER_NAME, "1"]
    )
    names_by_building_id = {7: "École Saint-Jean", 8: SPECIAL_CHARACTER_NAME}
    return write_scene_page(
        add_building_fields(
            output_directory, osm_id=lambda building_id: LARGE_ID + 10 * building_id, name=names_by_building_id.get
        )
    )


@in_each_browser
def test_list_filters_sorts_by_severity_and_centers_selected_building(open_page, scene_page):
    map_driver = MapDriver(page := open_page(scene_page), 160)
    assert read_column(page, "#rows")[:6] == ["4", "9", "14", "3", "8", "13"]
    page.select_option("#class", label="Not assessed")
    assert read_column(page, "#rows") == ["5", "10", "15"]
    page.select_option("#class", label="Any damage")
    page.select_option("#district", label="2")
    assert read_column(page, "#rows") == ["14", "2"]
    page.click("#rows tr")
    assert read_details(page)["id"] == "Building 14"
    page.press("#rows button", "ArrowDown")
    page.keyboard.press("Escape")
    assert map_driver.click(80, 80)["id"] == "Building 2"  # the map is now centered on it


@in_each_browser
def test_search_matches_id_and_user_fields(open_page, scene_page):
    page = open_page(scene_page)
    page.wait_for_selector("#map.ready")
    for query, expected_ids in [("12", ["12"]), ("ECOLE saint", ["7"]), (str(LARGE_ID + 30), ["3"]), ("東京", ["8"])]:
        page.fill("#search", query)
        page.keyboard.press("Enter")
        assert read_column(page, "#rows")[:1] == expected_ids
        assert read_details(page)["id"] == f"Building {expected_ids[0]}"
    assert (read_details(page)["name"], read_details(page)["osm_id"]) == (SPECIAL_CHARACTER_NAME, str(LARGE_ID + 80))
    page.select_option("#class", label="Destroyed")
    page.fill("#search", "1")
    assert read_column(page, "#rows") == ["1", "4", "9", "14"]  # only the exact id ignores the filter
    page.fill("#search", "nonexistent")
    assert read_column(page, "#rows") == [] and page.text_content("#match-count") == "No building matches."


def test_districts_sort_numerically_and_link_to_map(open_page, scene_page):
    page = open_page(scene_page)
    page.wait_for_selector("#map.ready")
    page.click("#districts th:has-text('District') button")
    assert read_column(page, "#districts") == [SPECIAL_CHARACTER_NAME, "1", "2", "10"]
    assert page.locator("#district option").all_text_contents()[1:] == [SPECIAL_CHARACTER_NAME, "1", "2", "10"]
    page.get_by_role("link", name="10", exact=True).click()
    assert read_column(page, "#rows") == ["9", "13", "1", "5"]
    # The map is centered on the district, at 0.9 times the scale of the full scene view.
    assert MapDriver(page, 160).click(76, 80 - 0.9 * 60)["id"] == "Building 1"


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="pdftotext is not on PATH")
def test_printed_table_repeats_header_on_every_page(open_page, tmp_path):
    page = open_page(write_scene_page(write_synthetic_scene(tmp_path, 4, [f"Ward {index}" for index in range(100)])))
    page.wait_for_selector("#map.ready")
    pdf_text = subprocess.run(["pdftotext", "-layout", "-", "-"], input=page.pdf(), capture_output=True).stdout.decode()
    pdf_pages = [pdf_page for pdf_page in pdf_text.split("\f") if "Ward" in pdf_page]
    assert len(pdf_pages) > 1 and all("District " in pdf_page for pdf_page in pdf_pages)


@in_each_browser
def test_printed_list_has_every_matching_building(open_page, tmp_path):
    page = open_page(write_scene_page(write_synthetic_scene(tmp_path, 300)))
    page.wait_for_selector("#map.ready")
    page.select_option("#class", label="Destroyed")
    for event, expected_count in (("beforeprint", 60), ("afterprint", 50)):
        page.evaluate("(name) => dispatchEvent(new Event(name))", event)
        assert len(read_column(page, "#rows")) == expected_count


def test_oversized_fields_are_omitted_and_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(extra_fields, "MAX_TOTAL_BYTES", 200)
    output_directory = add_building_fields(
        write_synthetic_scene(tmp_path, 16),
        source_id=str,
        oversized_field=lambda building_id: str(7 ** (99 + building_id)),
    )
    html = write_scene_page(output_directory).read_text()
    assert 'data-field="source_id"' in html and 'data-field="oversized_field"' not in html
    assert "only in buildings.gpkg: oversized_field." in html
