"""Browser tests of labelling the random sample."""

import msgspec
import numpy as np
import pytest

from dmgbench.metrics.sampling import compute_sample_order
from dmgbench.report.scene.page import write_scene_page
from dmgbench.results.reader import read_result
from dmgbench.results.scene import DEFAULT_SAMPLE_SEED
from tests.report.factories import write_synthetic_scene
from tests.report.scene.browser_helpers import (
    HORIZONTAL_OVERFLOW_JS,
    PHONE_OPTIONS,
    MapDriver,
    advance_clock,
    get_current_building_id,
    in_each_browser,
    press_label_keys,
    read_column,
    read_details,
    save_labels,
)

LABELS = ["no-damage", "minor-damage", "major-damage", "destroyed", "not-a-building", "cannot-tell"]
ASSESSED_IDS = np.array([building_id for building_id in range(1, 301) if building_id % 5])
SAMPLE_IDS = ASSESSED_IDS[compute_sample_order(ASSESSED_IDS, DEFAULT_SAMPLE_SEED)].tolist()
PREDICTED_CLASS_NAMES = [
    None,
    "No damage",
    "Minor damage",
    "Major damage",
    "Destroyed",
]  # indexed by building id modulo 5


def write_page_for_job(output_directory, job_id):
    return write_scene_page(
        output_directory, result=msgspec.structs.replace(read_result(output_directory / "scene.json"), job=job_id)
    )


@pytest.fixture
def scene_directory(tmp_path):
    return write_synthetic_scene(tmp_path, 300)


def start_labeling(page):
    page.wait_for_selector("#map.ready")
    page.click("#start")
    return page


@in_each_browser
def test_keyboard_labels_support_undo_reload_and_csv_export(open_page, scene_directory):
    page = start_labeling(open_page(write_page_for_job(scene_directory, "first")))
    assert get_current_building_id(page) == SAMPLE_IDS[0] and "model" not in page.inner_text("#label-dialog")
    press_label_keys(page, "12345")
    assert page.text_content("#label-feedback").endswith(
        f"Not a building; model prediction: {PREDICTED_CLASS_NAMES[SAMPLE_IDS[4] % 5]}."
    )
    for _ in range(2):
        advance_clock(page)
        page.keyboard.down("1")  # auto-repeat must not add a second label
    page.keyboard.up("1")
    page.reload()
    assert get_current_building_id(start_labeling(page)) == SAMPLE_IDS[6]
    press_label_keys(page, "u")
    assert get_current_building_id(page) == SAMPLE_IDS[5] and "model" not in page.inner_text("#label-dialog")
    press_label_keys(page, "6")
    assert page.text_content("#label-dialog .labeled-count") == "6 of 100 labelled"

    rows = save_labels(page, scene_directory / "labels.csv")
    assert list(rows[0]) == ["building_id", "lon", "lat", "damage", "run", "labelled_at", "in_sample"]
    assert [(int(row["building_id"]), row["damage"], row["run"]) for row in rows] == [
        (building_id, label, "first") for building_id, label in zip(SAMPLE_IDS, LABELS, strict=False)
    ]
    write_page_for_job(scene_directory, "second")  # a different run at the same URL
    page.reload()
    assert get_current_building_id(start_labeling(page)) == SAMPLE_IDS[0]


@in_each_browser
def test_double_tap_labels_only_the_displayed_building(open_page, scene_directory):
    page = open_page(write_page_for_job(scene_directory, "run"))
    page.wait_for_selector("#map.ready")
    page.evaluate("() => { performance.now = () => 0 }")
    start_labeling(page).click("#label-options .destroyed")
    assert page.text_content("#label-dialog .labeled-count") == "0 of 100 labelled"
    advance_clock(page)
    page.dblclick("#label-options .destroyed")
    page.keyboard.press("1")
    assert page.text_content("#label-dialog .labeled-count") == "1 of 100 labelled"


@in_each_browser
def test_relabeling_from_list_retains_other_labels_and_keyboard_focus(open_page, scene_directory):
    press_label_keys(page := start_labeling(open_page(write_page_for_job(scene_directory, "run"))), "1")
    page.keyboard.press("Escape")
    page.select_option("#class", label="Destroyed")
    listed_ids = read_column(page, "#rows")
    page.click("#rows tr")
    page.keyboard.press("g")
    press_label_keys(page, "u2")  # the building leaves the filtered list
    assert read_column(page, "#rows")[0] == listed_ids[1]
    page.keyboard.press("ArrowDown")
    assert read_details(page)["id"] == f"Building {listed_ids[1]}"
    rows = save_labels(page, scene_directory / "labels.csv")
    assert [(row["building_id"], row["in_sample"]) for row in rows] == [
        (str(SAMPLE_IDS[0]), "yes"),
        (listed_ids[0], "no"),
    ]


@in_each_browser
def test_second_tab_does_not_overwrite_label(open_page, scene_directory):
    first_tab = start_labeling(open_page(path := write_page_for_job(scene_directory, "run")))
    second_tab = start_labeling(open_page(path, context=first_tab.context))
    press_label_keys(first_tab, "4")
    second_tab.wait_for_selector(f"#label-dialog[data-building='{SAMPLE_IDS[1]}']")
    press_label_keys(second_tab, "1")
    assert [row["damage"] for row in save_labels(second_tab, scene_directory / "a.csv")] == ["destroyed", "no-damage"]


def test_unsaved_labels_of_released_page_are_retained(open_page, scene_directory):
    press_label_keys(page := start_labeling(open_page(write_page_for_job(scene_directory, "run"))), "4")
    page.evaluate("""() => {
        const [{ i, at, label }] = JSON.parse(localStorage["dmgbench-labels-run"]).steps;
        const steps = [{ i, at, label, was: null, saved: false }];
        localStorage["dmgbench-labels-run"] = JSON.stringify({ steps, unsaved: true });
    }""")
    page.reload()
    assert get_current_building_id(start_labeling(page)) == SAMPLE_IDS[1]


def test_sample_ends_after_200_labels(open_page, scene_directory):
    page = start_labeling(open_page(write_page_for_job(scene_directory, "run")))
    advance_clock(page)
    page.evaluate("""() => {
        let time = performance.now();
        performance.now = () => (time += 1000);
        for (let i = 0; i < 199; i++) document.querySelector("#label-options button").click();
    }""")
    assert get_current_building_id(page) == SAMPLE_IDS[199] and page.is_visible("#target-reached")
    press_label_keys(page, "11")
    assert page.text_content("#label-dialog-title") == "The sample is labelled"
    assert [int(row["building_id"]) for row in save_labels(page, scene_directory / "labels.csv")] == SAMPLE_IDS[:200]


def test_touch_input_labels_selected_building(open_page, tmp_path):
    map_driver = MapDriver(
        page := open_page(write_page_for_job(write_synthetic_scene(tmp_path, 16), "run"), **PHONE_OPTIONS), 160
    )
    page.touchscreen.tap(*map_driver.get_screen_point(20, 60))
    page.tap("#relabel")
    assert get_current_building_id(page) == 5 and page.evaluate(HORIZONTAL_OVERFLOW_JS) == 0
    assert page.eval_on_selector("#label-dialog", "dialog => dialog.scrollHeight <= dialog.clientHeight")
    advance_clock(page)
    page.tap("#label-options .destroyed")
    details = read_details(page)
    assert (details["class"], details["Model prediction"]) == ("Destroyed", "Not assessed")
    page.select_option("#class", label="Labelled by you")
    assert read_column(page, "#rows") == ["5"]
    assert [(row["building_id"], row["damage"]) for row in save_labels(page, tmp_path / "a.csv")] == [
        ("5", "destroyed")
    ]


@in_each_browser
def test_storage_failure_shows_warning_and_still_exports_csv(open_page, scene_directory):
    page = open_page(write_page_for_job(scene_directory, "run"))
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new DOMException('full') } }")
    press_label_keys(start_labeling(page), "4")
    assert "save before you close" in page.text_content("#check .saving")
    assert len(save_labels(page, scene_directory / "labels.csv")) == 1


def test_post_only_scene_hides_pre_image(open_page, tmp_path):
    result = msgspec.structs.replace(read_result(write_synthetic_scene(tmp_path, 16) / "scene.json"), pre=None)
    map_driver = MapDriver(page := open_page(write_scene_page(tmp_path, result=result)), 160)
    map_driver.canvas.press("b")
    assert map_driver.read_color(40, 120) == pytest.approx([0, 0, 200], abs=5)
    assert "No pre image" in page.inner_text("header") and page.is_hidden("#swipe")
    start_labeling(page).wait_for_selector("#label-dialog[aria-busy=false]")
    assert page.locator(".tag:text('Before'):visible").count() == 0
