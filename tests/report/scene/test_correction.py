"""End-to-end correction: infer, label the sample in a browser, export the labels, correct, and read the counts."""

import shlex

from click.testing import CliRunner

from dmgbench.cli import main
from dmgbench.core.damage_classes import Damage
from dmgbench.report.scene.page import write_scene_page
from tests.geo.synthetic_scenes import (
    fix_sample_seed,
    generate_scene_pair,
    make_map_box,
    run_scene_assessment,
    write_vector_file,
)
from tests.report.factories import write_synthetic_scene
from tests.report.scene.browser_helpers import (
    get_current_building_id,
    in_each_browser,
    press_label_keys,
    read_column,
    read_csv,
    read_details,
    save_labels,
)

# Eight rows of eight buildings. The model predicts the northern two rows as destroyed and the rest as undamaged.
BUILDING_BOXES = [(x, y, x + 20, y + 20, 4 if y < 100 else 1) for y in range(12, 384, 48) for x in range(12, 384, 48)]
TRUE_CLASSES = {
    building_id: 4 if building_id <= 16 else 2 if building_id <= 32 else 1 for building_id in range(1, 65)
}  # rows 3 and 4 have minor damage


def label_sample(page, key_getters):
    """Press one key per function in `key_getters`. Each function maps the displayed building's id to a key."""
    page.wait_for_selector("#map.ready")
    page.click("#start")
    for get_key in key_getters:
        press_label_keys(page, str(get_key(get_current_building_id(page))))


def save_and_apply_labels(page, output_directory):
    rows = save_labels(page, labels_path := output_directory.parent / "labels.csv")
    cli_result = CliRunner().invoke(main, ["correct", str(output_directory), "--labels", str(labels_path)])
    assert cli_result.exit_code == 0, cli_result.output
    page.reload()
    page.wait_for_selector("#map.ready")
    return rows


def test_labels_round_trip_through_correct_across_browsers(open_page, tmp_path):
    footprints_path = write_vector_file(tmp_path / "footprints.gpkg", [make_map_box(*box) for box in BUILDING_BOXES])
    districts_path = write_vector_file(
        tmp_path / "wards.gpkg", [make_map_box(0, 0, 384, 192), make_map_box(0, 192, 384, 384)], name=["Ward"] * 2
    )
    # force=True, because this many red roofs trigger the false-color check.
    with fix_sample_seed():
        output_directory = run_scene_assessment(
            tmp_path,
            *generate_scene_pair(BUILDING_BOXES),
            footprints=footprints_path,
            districts=districts_path,
            force=True,
        ).directory
    sample_ids = [int(row["building_id"]) for row in read_csv(output_directory / "sample.csv")]
    page = open_page(output_directory / "report.html")
    assert page.locator("#totals b").all_text_contents()[:4] == ["16", "0", "0", "48"]

    label_sample(page, [TRUE_CLASSES.get] * 39 + [lambda _: 6])
    assert [int(row["building_id"]) for row in save_and_apply_labels(page, output_directory)] == sample_ids[:40]
    assert "Unchecked" not in page.inner_text("body")
    lower_bound, upper_bound = map(
        int, page.text_content("[data-estimate=damaged] small").partition(":")[2].split("to")
    )
    assert lower_bound < 32 < upper_bound
    misclassified_id = next(
        building_id for building_id in sample_ids[:39] if TRUE_CLASSES[building_id] == Damage.MINOR_DAMAGE
    )
    page.fill("#search", str(misclassified_id))
    page.keyboard.press("Enter")
    details = read_details(page)
    assert (details["class"], details["Classified by"], details["Model prediction"]) == (
        "Minor damage",
        "Your label",
        "No damage",
    )
    assert details["District"] == "Ward (#1)"

    second_page = open_page(output_directory / "report.html")  # a separate browser context with empty localStorage
    label_sample(second_page, [TRUE_CLASSES.get] * 24)
    second_page.keyboard.press("Escape")
    second_page.fill("#search", str(sample_ids[39]))
    second_page.keyboard.press("Enter")
    assert read_details(second_page)["Your label"] == "Cannot tell"
    second_page.click("#relabel")
    press_label_keys(second_page, str(TRUE_CLASSES[sample_ids[39]]))
    assert len(save_and_apply_labels(second_page, output_directory)) == 64
    assert second_page.locator("#estimates b").all_text_contents() == ["32", "16", "16"]
    assert second_page.locator("#totals b").all_text_contents()[:4] == ["16", "0", "16", "32"]
    assert read_column(second_page, "#districts figure:first-of-type", 4) == ["32 (32 to 32)", "0 (0 to 0)"]

    page.reload()  # the applied label from second_page overrides this page's exported "cannot tell"
    page.wait_for_selector("#map.ready")
    assert save_labels(page, tmp_path / "again.csv") == read_csv(tmp_path / "labels.csv")


@in_each_browser
def test_displayed_command_applies_each_saved_file_and_later_label_persists_after_reload(
    open_page, tmp_path, run_cli, monkeypatch
):
    def save_and_get_command():
        save_labels(page, tmp_path / "download")
        arguments = shlex.split(page.text_content("#command"))[1:]
        (tmp_path / "download").rename(tmp_path / arguments[-1])
        return arguments

    monkeypatch.setattr("platformdirs.user_downloads_path", lambda: tmp_path)
    outputs = run_scene_assessment(tmp_path, out=tmp_path / "İzmir's 100% map")
    label_sample(page := open_page(outputs.directory / "report.html"), [lambda _: 5])
    first_command = save_and_get_command()
    assert run_cli(*first_command).exit_code == 0
    press_label_keys(page, "u3")
    second_command = save_and_get_command()

    page.reload()
    page.wait_for_selector("#map.ready")
    assert [row["damage"] for row in save_labels(page, tmp_path / "again.csv")] == ["major-damage"]
    assert run_cli(*second_command).exit_code == 0
    assert "adds no new label" in run_cli(*first_command).stderr
    assert [row["damage"] for row in read_csv(next(outputs.directory.glob("labels-*")))] == ["major-damage"]


def test_first_release_output_warns_correction_is_unavailable(tmp_path):
    expected_warning = "Run <code>dmgbench infer</code> again"
    assert expected_warning in write_scene_page(write_synthetic_scene(tmp_path / "old", 4)).read_text()
    assert expected_warning not in (run_scene_assessment(tmp_path).directory / "report.html").read_text()
