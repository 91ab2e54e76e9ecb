"""Full-resolution imagery from external tiles, and from the crops that the page embeds for the random sample."""

import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.windows import plan_windows
from dmgbench.geo.mapping import image_tiles
from dmgbench.geo.mapping.image_tiles import CONTEXT_PX, encode_window_tiles, get_tile_paths, list_tile_boxes
from dmgbench.report.scene.page import write_scene_page
from tests.geo.synthetic_scenes import (
    BUILDING_BOXES,
    generate_scene_pair,
    make_map_box,
    run_scene_assessment,
    write_vector_file,
)
from tests.report.scene.browser_helpers import capture_pixels, press_label_keys, read_details


@pytest.fixture
def low_resolution_previews(monkeypatch):
    """Reduce the preview size so that the default synthetic scene has 4 m preview pixels and needs tiles."""
    monkeypatch.setattr(image_tiles, "PREVIEW_PX", 48)
    monkeypatch.setattr(image_tiles, "TILE_PX", 64)


def make_striped_pair():
    """Return an image pair with 1 m stripes on every post-disaster roof, which a preview cannot resolve."""
    pre_image, post_image = generate_scene_pair()
    for left, top, right, bottom, _ in BUILDING_BOXES:
        post_image[top:bottom, left:right, :2] = np.where(np.arange(right - left) // 2 % 2, 120, 10)[:, None]
    return pre_image, post_image


def has_visible_stripes(page, selector):
    bounding_box = page.locator(selector).bounding_box()
    return (
        capture_pixels(
            page, bounding_box["x"] + bounding_box["width"] / 2, bounding_box["y"] + bounding_box["height"] / 2, 24
        )[..., 1].std()
        > 20
    )


def wait_for_stripes(page, selector):
    assert any(has_visible_stripes(page, selector) for _ in range(20))


def test_map_loads_external_tiles_and_labeling_uses_embedded_crops(open_page, tmp_path, low_resolution_previews):
    output_directory = run_scene_assessment(tmp_path, *make_striped_pair()).directory
    moved_directory = shutil.copytree(output_directory, tmp_path / "else where #1")
    page = open_page(moved_directory / "report.html", asset_directory=moved_directory)
    page.click("#rows tr")
    wait_for_stripes(page, "#map")
    assert page.is_hidden("#no-tiles")

    page = open_page(
        shutil.copy(output_directory / "report.html", tmp_path / "mailed.html"),
        asset_directory=tmp_path,
        allow_missing_files=True,
    )
    page.wait_for_selector("#map.ready")
    page.wait_for_selector("#no-tiles")
    page.click("#start")
    for _ in BUILDING_BOXES:
        page.wait_for_selector("#label-dialog[aria-busy=false]")
        assert has_visible_stripes(page, "#label-post") and page.is_hidden("#low-resolution-warning")
        press_label_keys(page, "1")


def test_labeling_without_tiles_shows_low_resolution_warning(open_page, tmp_path, low_resolution_previews):
    output_directory = run_scene_assessment(tmp_path, *make_striped_pair()).directory
    shutil.rmtree(output_directory / "report-tiles")
    page = open_page(write_scene_page(output_directory))
    page.click("#rows tr")
    assert read_details(page)
    page.keyboard.press("g")
    page.wait_for_selector("#low-resolution-warning")
    assert not has_visible_stripes(page, "#label-post")


def test_tiles_cover_footprints_and_are_replaced_on_overwrite(tmp_path, low_resolution_previews):
    def is_covered(x, y):
        return any(
            left <= x < right and top <= y < bottom for left, top, right, bottom in list_tile_boxes(output_directory)
        )

    footprints_path = write_vector_file(tmp_path / "background.gpkg", [make_map_box(20, 340, 30, 350)])
    output_directory = run_scene_assessment(tmp_path, footprints=footprints_path).directory
    assert is_covered(25, 345) and is_covered(30, 30)
    run_scene_assessment(tmp_path, overwrite=True)
    assert is_covered(30, 30) and not is_covered(25, 345)

    get_tile_paths(output_directory, list_tile_boxes(output_directory)[0])[0].write_bytes(b"truncated")
    with pytest.raises(DmgbenchError, match=r"_pre\.jpg is missing or corrupt"):
        write_scene_page(output_directory)


def test_small_scene_writes_no_tiles(tmp_path):
    assert not (run_scene_assessment(tmp_path).directory / "report-tiles").exists()


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 1500), st.integers(1, 1500), st.floats(0, 0.999), st.floats(0, 0.999))
def test_tiles_cover_building_context_without_overlap(height, width, row_fraction, column_fraction):
    image, building_mask = np.zeros((height, width, 3), np.uint8), np.zeros((height, width), np.uint8)
    row, column = int(row_fraction * height), int(column_fraction * width)
    building_mask[row, column] = 1
    coverage_counts = np.zeros_like(building_mask)
    for window in plan_windows(height, width, 704):
        for tile in encode_window_tiles(
            window, image[window.read_bounds], image[window.read_bounds], building_mask[window.read_bounds]
        ):
            left, top, right, bottom = tile.box
            decoded_tile = cv2.imdecode(np.frombuffer(tile.jpegs[1], np.uint8), cv2.IMREAD_GRAYSCALE)
            coverage_counts[top:bottom, left:right] += 1 + decoded_tile
    context_slices = [slice(max(center - CONTEXT_PX, 0), center + CONTEXT_PX + 1) for center in (row, column)]
    assert coverage_counts.max() == 1 and coverage_counts[*context_slices].all()
