"""Helpers that drive the scene page in a browser."""

import csv
import io

import numpy as np
import PIL.Image
import pytest

from dmgbench.geo.labels.label_store import PAGE_FILE_PATTERN

in_each_browser = pytest.mark.parametrize("browser_name", ["chromium", "firefox"])
PHONE_OPTIONS = {"width": 360, "has_touch": True, "device_scale_factor": 2}
HORIZONTAL_OVERFLOW_JS = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
WAIT_TWO_FRAMES_JS = "() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


class MapDriver:
    """Page object for the map canvas.

    Coordinates are meters east and south of the top left corner, and are valid while the whole scene is in view.
    """

    def __init__(self, page, scene_size_m):
        page.wait_for_selector("#map.ready")
        page.eval_on_selector("#map", "map => map.scrollIntoView()")
        self.page, self.scene_size_m, self.canvas = page, scene_size_m, page.locator("#map canvas")

    def get_screen_point(self, east_m, south_m):
        canvas_box = self.canvas.bounding_box()
        pixels_per_meter = min(canvas_box["width"], canvas_box["height"]) / self.scene_size_m
        x, y = canvas_box["x"] + canvas_box["width"] / 2, canvas_box["y"] + canvas_box["height"] / 2
        return x + (east_m - self.scene_size_m / 2) * pixels_per_meter, y + (
            south_m - self.scene_size_m / 2
        ) * pixels_per_meter

    def read_color(self, east_m, south_m):
        return capture_pixels(self.page, *self.get_screen_point(east_m, south_m), 1)[0, 0].tolist()

    def drag(self, start_point_m, end_point_m):
        self.page.mouse.move(*self.get_screen_point(*start_point_m))
        self.page.mouse.down()
        self.page.mouse.move(*self.get_screen_point(*end_point_m), steps=2)
        self.page.mouse.up()

    def click(self, east_m, south_m):
        self.page.mouse.click(*self.get_screen_point(east_m, south_m))
        return read_details(self.page)


def capture_pixels(page, x, y, size_px):
    """Return an RGB screenshot of the `size_px` square centered on (`x`, `y`)."""
    page.evaluate(WAIT_TWO_FRAMES_JS)
    screenshot = page.screenshot(
        clip={"x": int(x - size_px / 2), "y": int(y - size_px / 2), "width": size_px, "height": size_px}
    )
    return np.asarray(PIL.Image.open(io.BytesIO(screenshot)).convert("RGB"))


def read_details(page):
    """Return the fields of the selected building's details panel, or None if the panel is hidden."""
    page.evaluate(WAIT_TWO_FRAMES_JS)
    if page.is_hidden("#details"):
        return None
    field_texts = page.locator("#attributes > *").all_text_contents()
    header_fields = {name: page.text_content(f"#details-{name}") for name in ("class", "id")}
    return header_fields | dict(zip(field_texts[::2], field_texts[1::2], strict=True))


def read_column(page, table_selector, column_number=1):
    page.evaluate(WAIT_TWO_FRAMES_JS)
    return page.locator(f"{table_selector} td:nth-child({column_number})").all_text_contents()


def get_current_building_id(page):
    """Return the id of the building in the labelling dialog."""
    return int(page.get_attribute("#label-dialog", "data-building"))


def press_label_keys(page, keys):
    """Press each of `keys` in the labelling dialog after the minimum display time has elapsed."""
    for key in keys:
        advance_clock(page)
        page.keyboard.press(key)


def advance_clock(page):
    """Wait until the labelling dialog has drawn its images, and advance `performance.now` by one second."""
    page.evaluate("""async () => {
        while (document.querySelector("#label-dialog").ariaBusy !== "false") await new Promise(requestAnimationFrame);
        const time = performance.now() + 1000;
        performance.now = () => time;
    }""")


def save_labels(page, csv_path):
    with page.expect_download() as download:
        page.click("#label-dialog .save" if page.is_visible("#label-dialog") else "#check .save")
    assert PAGE_FILE_PATTERN.fullmatch(download.value.suggested_filename)
    download.value.save_as(csv_path)
    return read_csv(csv_path)


def read_csv(csv_path):
    return list(csv.DictReader(csv_path.read_text().splitlines()))
