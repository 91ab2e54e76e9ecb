"""Browser test of the acquisition that the page reports for a building."""

from tests.geo.mapping.test_multiple_acquisitions import (
    DESTROYED_BUILDING_AREA,
    POST_IMAGE,
    UNDAMAGED_POST,
    add_clouds,
    assess_post_scenes,
)
from tests.geo.mapping.test_post_only import PostOnlyColorModel
from tests.geo.synthetic_scenes import (
    BUILDING_BOXES,
    generate_scene_pair,
    make_map_box,
    run_scene_assessment,
    write_vector_file,
)
from tests.report.scene.browser_helpers import MapDriver, get_current_building_id, press_label_keys


def test_details_panel_names_post_acquisition(open_page, tmp_path):
    output_directory = assess_post_scenes(
        tmp_path,
        {"a-2023-02-07.tif": UNDAMAGED_POST, "b-2023-02-09.tif": add_clouds(POST_IMAGE, DESTROYED_BUILDING_AREA)},
    ).directory

    map_driver = MapDriver(open_page(output_directory / "report.html"), 192)

    assert [map_driver.click(*point)["Post image"] for point in ((170, 80), (15, 15))] == [
        "a-2023-02-07.tif, 2023-02-07",
        "b-2023-02-09.tif, 2023-02-09",
    ]


def test_pre_pane_explains_missing_image(open_page, tmp_path):
    pre_image, post_image = generate_scene_pair()
    pre_image[:, :96] = 0
    footprints_path = write_vector_file(tmp_path / "houses.gpkg", [make_map_box(*box) for box in BUILDING_BOXES])
    outputs = run_scene_assessment(tmp_path, pre_image, post_image, PostOnlyColorModel(), footprints=footprints_path)
    page, is_post_only = open_page(outputs.directory / "report.html"), outputs.read_layer()["post_only"]
    page.wait_for_selector("#map.ready")
    page.click("#start")
    assert 0 < sum(is_post_only) < len(is_post_only)
    for _ in is_post_only:
        assert page.is_visible("#no-pre-image") == is_post_only[get_current_building_id(page) - 1]
        press_label_keys(page, "1")
