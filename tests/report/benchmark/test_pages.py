"""Browser tests of the benchmark page, run offline."""

import re

import numpy as np
import pytest

from dmgbench.report.benchmark.blocks import MODEL_COLORS
from dmgbench.report.benchmark.gallery import Gallery, render_example
from dmgbench.report.benchmark.page import write_benchmark_page
from dmgbench.report.benchmark.sections import build_report
from tests.report.factories import (
    SPECIAL_CHARACTER_NAME,
    add_diagnostics,
    make_eval_result,
    make_model_scores,
    make_result_files,
    make_speed_result,
)

PHONE_OPTIONS = {"width": 360, "has_touch": True, "device_scale_factor": 2}
HORIZONTAL_OVERFLOW_JS = "document.documentElement.scrollWidth - document.documentElement.clientWidth"


@pytest.fixture(scope="module")
def benchmark_page(tmp_path_factory):
    def build_gallery(entry):
        image, mask = np.zeros((8, 8, 3), np.uint8), np.ones((8, 8), np.uint8)
        example = render_example("Best", entry.scores.tile_counts[0], image, image, (mask, mask), (mask, mask))
        return Gallery(entry.name, [example])

    eval_result = make_eval_result(
        add_diagnostics(make_model_scores(SPECIAL_CHARACTER_NAME, 90)),
        make_model_scores("hours", 70),
        make_model_scores("untimed", 60),
        make_model_scores("seconds", 50),
    )
    # These throughputs assess 1,000 km2 in 66.7 min, 5.6 h and 100.0 s.
    speed_result = make_speed_result({SPECIAL_CHARACTER_NAME: 1e6, "hours": 2e5, "seconds": 4e7})
    page_path = tmp_path_factory.mktemp("page") / "report.html"
    write_benchmark_page(build_report(make_result_files(eval_result, speed_result), build_gallery), page_path)
    return page_path


def read_column(page, table_selector, column_number=1):
    return page.locator(f"{table_selector} td:nth-child({column_number})").all_text_contents()


def test_leaderboard_sorts_columns_and_escapes_names(open_page, benchmark_page):
    page = open_page(benchmark_page)
    assert SPECIAL_CHARACTER_NAME in page.text_content("h1")
    assert read_column(page, "#leaderboard") == [SPECIAL_CHARACTER_NAME, "hours", "untimed", "seconds"]
    for header, expected_names in [
        ("Time for", ["hours", SPECIAL_CHARACTER_NAME, "seconds", "untimed"]),
        ("Time for", ["seconds", SPECIAL_CHARACTER_NAME, "hours", "untimed"]),
        ("Pixels/s", ["seconds", SPECIAL_CHARACTER_NAME, "hours", "untimed"]),
        ("Score, 95%", [SPECIAL_CHARACTER_NAME, "hours", "untimed", "seconds"]),
        ("Model", [SPECIAL_CHARACTER_NAME, "hours", "seconds", "untimed"]),
    ]:
        page.click(f"#leaderboard th:has-text('{header}') button")
        assert read_column(page, "#leaderboard") == expected_names
    assert page.eval_on_selector_all("img", "images => images.map((image) => image.naturalWidth)") == [560] * 16
    assert page.locator(".plot svg:visible").count() == 3


def test_page_has_no_horizontal_overflow_on_phone_or_in_print(open_page, benchmark_page):
    page = open_page(benchmark_page, **PHONE_OPTIONS)
    assert page.evaluate(HORIZONTAL_OVERFLOW_JS) == 0
    assert page.is_visible("#tradeoff .narrow svg")
    page.set_viewport_size({"width": 688, "height": 900})  # A4 width minus the margins
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("details:not([open])").count() == 0
    assert page.evaluate(HORIZONTAL_OVERFLOW_JS) == 0


def test_enter_key_enlarges_gallery_example(open_page, benchmark_page):
    page = open_page(benchmark_page)
    page.locator(".panels input").first.press("Enter")
    assert page.locator(".panels input").first.is_checked()


def test_model_has_same_color_in_every_chart(tmp_path):
    """Model "b" ranks first in the Nepal charts and second in the Joplin charts, and only it has diagnostics."""
    flood_tile_names = ["nepal-flooding_1", "nepal-flooding_2"]
    result_files = make_result_files(
        make_eval_result(make_model_scores("a", 80), add_diagnostics(make_model_scores("b", 50))),
        make_eval_result(make_model_scores("a", 50, flood_tile_names), make_model_scores("b", 80, flood_tile_names)),
        make_speed_result({"b": 1e6}),
    )
    write_benchmark_page(build_report(result_files), tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text("utf-8")

    assert set(re.findall(r'--color: (#\w+)" title="b:', html)) == {MODEL_COLORS[1]}
    plots = re.findall(r"<svg.*?</svg>", html, re.DOTALL)
    assert {(MODEL_COLORS[0] in plot, MODEL_COLORS[1] in plot) for plot in plots} == {(False, True)}


def test_gallery_zoom_keeps_tapped_panel_in_viewport(open_page, benchmark_page):
    page = open_page(benchmark_page, **PHONE_OPTIONS)
    assert page.locator(".zoom").first.is_visible()
    panel = page.locator(".panels span").nth(3)
    initial_width = panel.bounding_box()["width"]
    panel.tap()
    page.evaluate("() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    panel_box = panel.bounding_box()
    assert panel_box["width"] > 1.9 * initial_width
    assert 0 < panel_box["y"] < panel_box["y"] + panel_box["height"] < 900
