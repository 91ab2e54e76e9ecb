"""Browser tests of the scene map, run offline."""

import numpy as np
import pytest
import shapely

from dmgbench.core.damage_classes import CLASS_COLORS, Damage
from dmgbench.report.scene.page import write_scene_page
from tests.report.factories import SPECIAL_CHARACTER_NAME, convert_to_lon_lat, write_synthetic_scene
from tests.report.scene.browser_helpers import (
    HORIZONTAL_OVERFLOW_JS,
    PHONE_OPTIONS,
    MapDriver,
    capture_pixels,
    in_each_browser,
    read_column,
    read_details,
)

RED, BLUE = pytest.approx([200, 0, 0], abs=5), pytest.approx([0, 0, 200], abs=5)
SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])


@pytest.fixture(scope="module")
def scene_page(tmp_path_factory):
    """A page with a 4 x 4 grid of buildings, 160 m wide."""
    return write_scene_page(
        write_synthetic_scene(tmp_path_factory.mktemp("scene"), 16, ["West", SPECIAL_CHARACTER_NAME])
    )


def test_page_starts_with_unchecked_warning(open_page, scene_page):
    page = open_page(scene_page)
    assert page.inner_text("body").startswith("Unchecked")
    assert all(word in page.inner_text("header") for word in ("no measurement", "synthetic", "Check this map"))
    assert page.locator("#totals b").all_text_contents() == ["3", "3", "3", "4", "3", "16"]
    assert "3 under cloud" in page.text_content("#totals")


@in_each_browser
def test_swipe_moves_divider_and_updates_image_tags(open_page, scene_page):
    map_driver = MapDriver(open_page(scene_page), 160)

    def read_visible_tags():
        return [
            map_driver.page.text_content(tag)
            for tag in ("#tag-before", "#tag-after")
            if map_driver.page.is_visible(tag)
        ]

    assert (map_driver.read_color(40, 120), map_driver.read_color(120, 120), read_visible_tags()) == (
        RED,
        BLUE,
        ["Before", "After"],
    )
    map_driver.drag((80, 80), (140, 80))
    assert (map_driver.read_color(120, 120), map_driver.read_color(155, 120)) == (RED, BLUE)
    map_driver.page.press("#swipe", "Home")
    assert (map_driver.read_color(40, 120), read_visible_tags()) == (BLUE, ["After"])
    map_driver.canvas.press("b")
    assert (map_driver.read_color(120, 120), read_visible_tags()) == (RED, ["Before"])


def test_details_panel_opens_on_click_and_closes_on_dismiss_or_pan(open_page, scene_page):
    map_driver = MapDriver(open_page(scene_page), 160)
    assert map_driver.read_color(130.1, 20) == pytest.approx(
        CLASS_COLORS[Damage.DESTROYED], abs=30
    )  # the west wall of building 4
    expected_details = {
        "class": "Destroyed",
        "id": "Building 4",
        "Classified by": "The model",
        "District": SPECIAL_CHARACTER_NAME,
        "Area": "364 m²",
    }
    assert map_driver.click(140, 20) == expected_details
    map_driver.page.click("#close-details")
    assert read_details(map_driver.page) is None
    assert map_driver.click(20, 60)["Reason"] == "under cloud"
    map_driver.page.keyboard.press("Escape")
    assert read_details(map_driver.page) is None
    assert map_driver.click(20, 20)
    map_driver.drag((100, 40), (40, 40))
    assert read_details(map_driver.page) is None
    map_driver.page.click("#fit")
    map_driver.page.get_by_label("Destroyed").uncheck()
    assert MapDriver(map_driver.page, 160).click(140, 20) is None


@in_each_browser
def test_unassessed_building_has_black_and_white_boundary(open_page, scene_page):
    map_driver = MapDriver(open_page(scene_page), 160)
    boundary_pixels = capture_pixels(map_driver.page, *map_driver.get_screen_point(10, 60), 24)
    assert boundary_pixels.min(2).max() > 200 and boundary_pixels.max(2).min() < 30


def test_coordinates_lie_inside_polygon_and_can_be_copied_and_printed(open_page, tmp_path):
    polygon_with_hole = shapely.Polygon(convert_to_lon_lat(SQUARE * 36 + 2), [convert_to_lon_lat(SQUARE * 28 + 6)])
    page_path = write_scene_page(
        write_synthetic_scene(tmp_path, 0, extra_geometries=[shapely.geometry.mapping(polygon_with_hole)])
    )
    page = open_page(page_path, permissions=["clipboard-read", "clipboard-write"])
    page.click("#rows tr")
    page.click("#details [data-copy]")
    page.wait_for_selector("text=Copied")
    lat, lon = map(float, page.evaluate("navigator.clipboard.readText()").split(","))
    assert polygon_with_hole.contains(shapely.Point(lon, lat))
    page.emulate_media(media="print")
    assert page.is_visible("#coordinates")


def test_map_pans_and_zooms_and_unmodified_wheel_scrolls_page(open_page, scene_page):
    map_driver = MapDriver(page := open_page(scene_page), 160)
    map_driver.drag((40, 40), (80, 40))
    assert map_driver.click(60, 20)["id"] == "Building 1"
    page.click("#fit")
    page.click("#zoom-in")  # around the center: building 11, at (100, 100), moves to (120, 120)
    assert map_driver.click(120, 120)["id"] == "Building 11"
    page.click("#fit")
    page.mouse.move(*map_driver.get_screen_point(40, 40))
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)  # zoom by 1.5 around (40, 40)
    page.keyboard.up("Control")
    assert map_driver.click(130, 130)["id"] == "Building 11"
    initial_scroll_y = page.evaluate("scrollY")
    page.mouse.wheel(0, -100)
    page.wait_for_function("top => scrollY < top", arg=initial_scroll_y)
    assert page.is_visible("#map-keys kbd >> nth=0")


def test_tap_selects_and_pinch_zooms_on_phone(open_page, scene_page):
    map_driver = MapDriver(page := open_page(scene_page, **PHONE_OPTIONS), 160)
    page.touchscreen.tap(*map_driver.get_screen_point(60, 60))
    assert read_details(page)["id"] == "Building 6"
    details_box, canvas_box = page.locator("#details").bounding_box(), map_driver.canvas.bounding_box()
    assert details_box["y"] >= canvas_box["y"] + canvas_box["height"]  # The panel is below the map canvas.
    assert page.evaluate(HORIZONTAL_OVERFLOW_JS) == 0

    cdp_session = page.context.new_cdp_session(page)
    for event_type, offset_m in (("touchStart", 20), ("touchMove", 30), ("touchMove", 40), ("touchEnd", None)):
        touch_points = (
            [map_driver.get_screen_point(80 + direction * offset_m, 40) for direction in (-1, 1)] if offset_m else []
        )
        cdp_session.send(
            "Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [{"x": x, "y": y} for x, y in touch_points]}
        )
    page.touchscreen.tap(*map_driver.get_screen_point(120, 80))  # (100, 60) after a 2x zoom around (80, 40)
    assert read_details(page)["id"] == "Building 7"


def test_empty_scene_has_no_selectable_buildings(open_page, tmp_path):
    page = open_page(write_scene_page(write_synthetic_scene(tmp_path, 0)))
    assert page.text_content("h1") == "No buildings were detected."
    assert MapDriver(page, 40).click(10, 10) is None
    assert page.is_hidden("#start")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_map_handles_missing_invalid_and_distant_geometries(open_page, tmp_path):
    polygon_parts = [[convert_to_lon_lat(SQUARE * 4 + corner).tolist()] for corner in ([2, 38], [50, 38])]
    geometries = [
        None,
        {"type": "Point", "coordinates": convert_to_lon_lat([20, 36])[0].tolist()},
        {"type": "MultiPolygon", "coordinates": polygon_parts},
        {"type": "Polygon", "coordinates": [(SQUARE * 1e-4 + [85.4, -37]).tolist()]},  # the antipode
        {"type": "Polygon", "coordinates": []},
        {
            "type": "Polygon",
            "coordinates": [(SQUARE[[0, 2, 1, 3, 0]] / 2**14 + [-94.5, 37]).tolist()],
        },  # self-intersecting
    ]
    map_driver = MapDriver(
        page := open_page(write_scene_page(write_synthetic_scene(tmp_path, 4, extra_geometries=geometries))), 80
    )
    assert map_driver.click(20, 36)["id"] == "Building 6"
    assert map_driver.click(52, 40)["id"] == "Building 7"
    page.fill("#search", "5")
    page.keyboard.press("Enter")
    assert read_details(page)["id"] == "Building 5" and page.is_hidden("#coordinates")


def test_selection_and_search_scale_to_100_000_buildings(open_page, tmp_path):
    map_driver = MapDriver(page := open_page(write_scene_page(write_synthetic_scene(tmp_path, 100_000))), 317 * 40)
    assert page.locator("*").count() < 1000
    for _ in range(7):
        map_driver.canvas.press("+")
    map_driver.canvas.press("Enter")  # selects the building at the center: row 158, column 158
    assert read_details(page)["id"] == f"Building {158 * 317 + 158 + 1}"
    page.fill("#search", "9999")
    assert read_column(page, "#rows")[:2] == ["9999", "99994"]
