"""Selection of imagery from STAC catalogs."""

import numpy as np
import pytest
import shapely
from affine import Affine

import dmgbench
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.data.cloud_codes import CLEAR
from dmgbench.geo.grid import parse_bbox
from dmgbench.geo.sources import stac
from dmgbench.geo.sources.acquisitions import ImageryOptions
from dmgbench.geo.sources.inputs import find_imagery
from tests.geo.stac_catalogs import (
    format_bbox,
    make_lon_lat_box,
    write_cog,
    write_maxar_catalog,
    write_stac_collection,
    write_stac_document,
    write_stac_item,
    write_vantor_catalog,
)
from tests.geo.synthetic_scenes import (
    EXPECTED_BUILDINGS,
    SCENE_SIZE_PX,
    SCENE_TRANSFORM,
    ColorModel,
    SceneOutputs,
    generate_scene_pair,
    run_scene_assessment,
    write_geotiff,
)

PRE_IMAGE, POST_IMAGE = generate_scene_pair()
CLEAR_MASK = np.ones((SCENE_SIZE_PX, SCENE_SIZE_PX), np.uint8)


def select_imagery(catalog_location, event_date="2023-02-06", bbox=None):
    return find_imagery(catalog_location, [], ImageryOptions(bbox or format_bbox(), event_date=event_date))


def get_acquisition_dates(imagery):
    return sorted(set(map(str, imagery.pre.dates))), [str(post.date) for post in imagery.posts]


def write_single_asset_collection(directory, *items):
    """Write a collection of `items`, which are (date, properties) tuples, to `directory`. All share one image file."""
    write_cog(directory / "a.tif", PRE_IMAGE)
    for index, (iso_date, properties) in enumerate(items):
        write_stac_item(directory / f"{index}.json", iso_date, {"visual": "a.tif"}, **properties)
    return write_stac_collection(directory / "all.json", item_hrefs=[f"{index}.json" for index in range(len(items))])


def test_maxar_catalog_selects_latest_clear_pre_and_post_acquisitions_within_90_days(file_server):
    dates_by_acquisition_id = {
        "old": "2021-05-01",
        "clear": "2022-12-01",
        "cloudy": "2023-02-01",
        "first": "2023-02-07",
    }
    dates_by_acquisition_id |= {"second": "2023-02-11", "rebuilt": "2024-06-01"}
    write_maxar_catalog(
        file_server.directory,
        {
            name: (iso_date, PRE_IMAGE, CLEAR_MASK * 2 if name == "cloudy" else None)
            for name, iso_date in dates_by_acquisition_id.items()
        },
    )

    imagery = select_imagery(file_server.build_url("catalog.json"))

    assert get_acquisition_dates(imagery) == (["2022-12-01"], ["2023-02-11", "2023-02-07"])
    assert (len(imagery.pre.files), imagery.pre.credit) == (2, "Maxar, CC-BY-NC-4.0")
    assert imagery.messages == (
        "Pre imagery, the best by resolution, cloud cover and date: clear (2022-12-01, 2 tiles).",
        "Post imagery, within 90 days of the first: first (2023-02-07, 2 tiles), second (2023-02-11, 2 tiles).",
        "Excluded, pre imagery that is coarser, cloudier, older or outside the area: old (2021-05-01, 2 tiles), "
        "cloudy (2023-02-01, 100% cloud, 2 tiles).",
        "Excluded, over 90 days after the first post acquisition: rebuilt (2024-06-01, 2 tiles).",
    )
    assert not [path for path in file_server.requests if "never-opened" in path or "pan.tif" in path or "old-" in path]


def test_only_tiles_in_bbox_are_opened(file_server):
    write_maxar_catalog(
        file_server.directory, {"A": ("2023-01-01", PRE_IMAGE, None), "B": ("2023-02-08", POST_IMAGE, None)}
    )

    select_imagery(file_server.build_url("catalog.json"), bbox=format_bbox(10, 10, 100, 100))

    assert {path.split("/")[4] for path in file_server.requests if path.endswith(".tif")} == {"0"}


def test_vantor_catalog_requires_no_event_date(file_server, tmp_path):
    write_vantor_catalog(
        file_server.directory,
        file_server.build_url,
        {"A": ("2026-01-16", PRE_IMAGE, "pre"), "B": ("2026-02-15", POST_IMAGE, "post")},
    )

    result = dmgbench.assess_scene(ColorModel(), file_server.build_url("catalog.json"), None, tmp_path / "out")

    assert SceneOutputs(tmp_path / "out", result).classes_and_areas == EXPECTED_BUILDINGS
    assert (result.post.dates, result.post.files, result.post.credit) == (["2026-02-15"], 1, "Vantor, CC-BY-NC-4.0")


def test_item_cloud_mask_is_applied(tmp_path):
    cloud_mask = CLEAR_MASK.copy()
    cloud_mask[140:180, 310:370], cloud_mask[10:50, 10:50] = 2, 3
    catalog_path = write_maxar_catalog(
        tmp_path, {"A": ("2023-01-01", PRE_IMAGE, None), "B": ("2023-02-08", POST_IMAGE, cloud_mask)}
    )

    result = dmgbench.assess_scene(
        ColorModel(), catalog_path, None, tmp_path / "out", event_date="2023-02-06", bbox=format_bbox()
    )

    assert (result.totals.not_assessed, len(result.post.cloud_masks)) == ({"cloud": 1, "shadow": 1}, 2)


def test_older_pre_acquisition_and_its_cloud_mask_apply_only_in_gaps(tmp_path):
    for name, image in (
        ("west", PRE_IMAGE[:, :200]),
        ("full", PRE_IMAGE),
        ("clouds", CLEAR_MASK[..., None] * 2),
        ("after", POST_IMAGE),
    ):
        write_cog(tmp_path / f"{name}.tif", image)
    write_stac_item(
        tmp_path / "a.json", "2023-01-01", {"visual": "west.tif"}, make_lon_lat_box(0, 0, 200, SCENE_SIZE_PX)
    )
    write_stac_item(tmp_path / "b.json", "2022-01-01", {"visual": "full.tif", "cloud-mask-raster": "clouds.tif"})

    outputs = run_scene_assessment(
        tmp_path, write_stac_collection(tmp_path / "c.json", item_hrefs=["b.json", "a.json"]), tmp_path / "after.tif"
    )

    assert outputs.result.pre.date_label == "2022-01-01 to 2023-01-01"
    assert [damage for damage, _ in outputs.classes_and_areas] == [
        "minor-damage",
        "no-damage",
        "not-assessed",
        "not-assessed",
    ]


@pytest.mark.parametrize(
    ("event_date", "properties", "is_post"),
    [
        ("2023-02-06", {}, True),
        ("2023-02-06", {"phase": "pre"}, False),
        ("2023-02-06T12:00Z", {}, False),
        ("2023-02-06T10:00+03:00", {}, True),
    ],
)
def test_event_day_acquisition_is_split_by_phase_or_time(tmp_path, event_date, properties, is_post):
    imagery = select_imagery(
        write_single_asset_collection(tmp_path, ("2023-01-01", {}), ("2023-02-06", properties), ("2023-02-09", {})),
        event_date,
    )

    assert get_acquisition_dates(imagery) == (
        (["2023-01-01"], ["2023-02-09", "2023-02-06"]) if is_post else (["2023-02-06"], ["2023-02-09"])
    )
    assert any("add the time" in expected_message for expected_message in imagery.messages) == (
        is_post and "T" not in event_date
    )


@pytest.mark.parametrize("event_date", ["2023-02-06T00:00:00Z", "2023-02-06:T00.00.00Z"])
def test_catalog_event_date_overrides_phase_and_conflict_is_reported(tmp_path, event_date):
    write_single_asset_collection(tmp_path, ("2023-02-04", {"phase": "post"}), ("2023-02-09", {"phase": "post"}))
    catalog_path = write_stac_collection(
        tmp_path / "all.json", item_hrefs=["0.json", "1.json"], **{"odp:event_date": event_date}
    )

    imagery = select_imagery(catalog_path, None)

    assert get_acquisition_dates(imagery) == (["2023-02-04"], ["2023-02-09"])
    assert "on 2023-02-06, but `phase` is post: 0 (2023-02-04)" in imagery.messages[-1]


def test_post_argument_that_predates_catalog_event_date_is_rejected(tmp_path):
    catalog_path = write_single_asset_collection(
        tmp_path, ("2023-02-04", {"phase": "post", "odp:event_date": "2023-02-06"})
    )

    with pytest.raises(DmgbenchError, match="no imagery in this area from after the event"):
        find_imagery(tmp_path / "a.tif", [catalog_path], ImageryOptions())


@pytest.mark.parametrize(
    ("iso_date", "properties"),
    [
        ("2023-02-05", {"phase": "pre"}),
        ("2023-02-04", {"phase": "pre"}),
        ("2023-02-01", {"phase": "pre", "start_datetime": "2023-02-01T00:00Z", "end_datetime": "2023-02-05T00:00Z"}),
        ("2023-02-01", {"odp:event_date": "2023-02-06"}),
        ("2023-02-09", {"odp:event_date": "2023-02-06"}),
    ],
)
def test_post_phase_that_catalog_dates_contradict_requires_event_date(tmp_path, iso_date, properties):
    catalog_path = write_single_asset_collection(
        tmp_path, ("2023-01-01", {"phase": "pre"}), ("2023-02-04", {"phase": "post"}), (iso_date, properties)
    )

    with pytest.raises(DmgbenchError, match=r"contradict.*--event-date"):
        select_imagery(catalog_path, None)
    assert get_acquisition_dates(select_imagery(catalog_path, "2023-01-15"))[0] == ["2023-01-01"]


@pytest.mark.parametrize("nominal_time", [None, "2023-02-20T00:00:00Z"])
def test_item_that_spans_event_is_neither_pre_nor_post(tmp_path, nominal_time):
    period_properties = {"start_datetime": "2023-02-01T00:00:00Z", "end_datetime": "2023-02-28T00:00:00Z"}
    catalog_path = write_single_asset_collection(
        tmp_path,
        ("2023-01-01", {}),
        ("2023-02-01", {"datetime": nominal_time, **period_properties}),
        ("2023-02-09", {}),
    )

    imagery = select_imagery(catalog_path)

    assert get_acquisition_dates(imagery) == (["2023-01-01"], ["2023-02-09"])
    assert "a period that includes the event: 1 (" in imagery.messages[-1]


def test_finer_resolution_outranks_later_date(tmp_path):
    gsd_by_date = {"01-01": 0.5, "01-20": 1.5, "02-01": 3.0, "02-07": 0.7, "02-08": 0.3, "02-09": 1.5, "02-10": 4.1}
    items = [(f"2023-{iso_date}", {"gsd": gsd_m}) for iso_date, gsd_m in gsd_by_date.items()]

    imagery = select_imagery(write_single_asset_collection(tmp_path, *items))

    assert get_acquisition_dates(imagery) == (["2023-01-01"], ["2023-02-08", "2023-02-07", "2023-02-09"])
    assert "Excluded, pixels larger than 2 m: 2 (2023-02-01, 3 m), 6 (2023-02-10, 4.1 m)." in imagery.messages


def test_clear_pre_imagery_outranks_finer_overcast_imagery(tmp_path):
    items = ("2023-01-01", {"gsd": 1.0}), ("2023-01-20", {"gsd": 0.5, "eo:cloud_cover": 90}), ("2023-02-09", {})

    assert get_acquisition_dates(select_imagery(write_single_asset_collection(tmp_path, *items)))[0] == ["2023-01-01"]


def test_adjacent_newline_delimited_items_form_one_acquisition(tmp_path):
    item_paths = []
    for name, left, right in (("west", 0, 210), ("east", 170, SCENE_SIZE_PX), ("repeat", 0, 200)):
        write_cog(tmp_path / f"{name}.tif", POST_IMAGE[:, left:right], SCENE_TRANSFORM @ Affine.translation(left, 0))
        geometry = make_lon_lat_box(left, 0, right, SCENE_SIZE_PX)
        item_paths.append(write_stac_item(tmp_path / f"{name}.json", "2023-02-08", {"cog": f"{name}.tif"}, geometry))
    (tmp_path / "items.ndjson").write_text("".join(path.read_text() + "\r\n\n" for path in item_paths))

    post_acquisitions = find_imagery(None, [tmp_path / "items.ndjson"], ImageryOptions(event_date="2023-02-06")).posts

    assert [[file.location.stem for file in post.files] for post in post_acquisitions] == [["west", "east"], ["repeat"]]


@pytest.mark.parametrize("is_directory", [False, True])
def test_planet_udm2_mask_is_applied(tmp_path, is_directory):
    udm2_bands = np.zeros((SCENE_SIZE_PX, SCENE_SIZE_PX, 8), np.uint8)
    udm2_bands[..., 0], udm2_bands[..., 6] = 1, 90  # clear, with a confidence of 90
    for area, band_number in ((np.s_[140:180, 310:370], 6), (np.s_[10:50, 10:50], 3), (np.s_[220:280, 220:280], 4)):
        udm2_bands[area][..., :6] = np.arange(1, 7) == band_number  # cloud, shadow and light haze
    write_geotiff(tmp_path / "planet/3B_udm2.tif", udm2_bands, photometric="minisblack")
    write_geotiff(tmp_path / "planet/3B_Visual.tif", POST_IMAGE)
    assets = {"ortho_visual": "3B_Visual.tif", "ortho_udm2": "3B_udm2.tif"}
    item_path = write_stac_item(tmp_path / "planet/item.json", "2023-02-08", assets)

    result = run_scene_assessment(tmp_path, post=item_path.parent if is_directory else item_path).result

    assert result.totals.not_assessed == {"cloud": 1, "shadow": 1}


@pytest.mark.parametrize("bands_field", ["bands", "raster:bands"])
def test_cloud_classes_are_read_from_band_metadata(tmp_path, bands_field):
    write_cog(tmp_path / "a.tif", POST_IMAGE), write_cog(tmp_path / "mask.tif", CLEAR_MASK[..., None])
    mask_classes = [{"value": 0, "name": "not_clear"}, {"value": 1, "name": "clear"}]
    mask_asset = {"href": "mask.tif", "roles": ["cloud"], bands_field: [{"classification:classes": mask_classes}]}
    item_path = write_stac_item(tmp_path / "item.json", "2023-02-08", {"visual": "a.tif", "mask": mask_asset})

    (post,) = find_imagery(None, [item_path], ImageryOptions(event_date="2023-02-06")).posts

    assert post.cloud_masks[0].codes == ((0, OcclusionReason.CLOUD), (1, CLEAR))


def test_downloaded_item_resolves_assets_against_self_link(file_server, tmp_path):
    write_cog(file_server.directory / "b.tif", POST_IMAGE)
    links = [
        {"rel": "self", "href": file_server.build_url("b.json")},
        {"rel": "root", "href": file_server.build_url("root.json")},
    ]

    assert (
        run_scene_assessment(
            tmp_path, post=write_stac_item(tmp_path / "b.json", "2023-02-08", {"visual": "./b.tif"}, None, links)
        ).classes_and_areas
        == EXPECTED_BUILDINGS
    )
    assert set(file_server.requests) == {"/b.tif"}


@pytest.mark.parametrize("make_href", [str, lambda path: path.as_uri(), lambda path: f"/vsigzip/{path}"])
@pytest.mark.parametrize("target_type", ["asset", "item"])
def test_remote_catalog_cannot_reference_local_files(file_server, tmp_path, make_href, target_type):
    local_path = write_cog(tmp_path / "private.tif", POST_IMAGE)
    if target_type == "asset":
        write_stac_item(file_server.directory / "b.json", "2023-02-08", {"visual": make_href(local_path)})
    else:
        write_stac_collection(
            file_server.directory / "b.json",
            item_hrefs=[make_href(write_stac_item(tmp_path / "i.json", "2023-02-08", {"visual": str(local_path)}))],
        )

    with pytest.raises(DmgbenchError, match=r"may link only to http|server has no file"):
        run_scene_assessment(tmp_path, post=file_server.build_url("b.json"))


@pytest.mark.parametrize(
    ("selection_options", "expected_message"),
    [
        ({"event_date": None}, "2023-01-01, 2023-02-09. Specify --event-date"),
        ({"event_date": "06/02/2023"}, "Cannot read --event-date"),
        (
            {"event_date": "2024-01-01"},
            "no imagery in this area from after the event, only from 2023-01-01, 2023-02-09",
        ),
        ({"event_date": "2020-01-01"}, "no imagery in this area from before the event.*--footprints"),
        ({"bbox": "10,10,11,11"}, "No item of .*all.json intersects --bbox"),
    ],
)
def test_catalog_without_both_phases_is_rejected(tmp_path, selection_options, expected_message):
    with pytest.raises(DmgbenchError, match=expected_message):
        select_imagery(
            write_single_asset_collection(tmp_path, ("2023-01-01", {}), ("2023-02-09", {})), **selection_options
        )


@pytest.mark.parametrize(
    ("write_document", "expected_message"),
    [
        (lambda path: path.write_text("<html>"), "not JSON"),
        (lambda path: path.write_text("[1]"), "not a STAC item"),
        (lambda path: write_stac_document(path, {"type": "Feature", "properties": {}}), "not a STAC item"),
        (lambda path: write_stac_item(path, "soon", {"visual": "a.tif"}), "not a STAC item"),
        (lambda path: write_stac_item(path, "2023-01-01", {"pan": "a.tif", "ms": "b.tif"}), "has a `visual` asset"),
        (
            lambda path: write_stac_item(path, "2023-01-01", {"visual": "missing.tif"}),
            r"missing\.tif, which does not exist",
        ),
    ],
)
def test_invalid_stac_document_error_names_file(tmp_path, write_document, expected_message):
    write_document(tmp_path / "malformed.json")

    with pytest.raises(DmgbenchError, match=expected_message) as error:
        select_imagery(tmp_path / "malformed.json")
    assert "malformed.json" in str(error.value)


@pytest.mark.parametrize("dates", [["2023-02-09"], ["2023-01-01", "2023-02-09"]])
def test_post_only_catalog_requires_event_date(tmp_path, dates):
    catalog_path = write_single_asset_collection(tmp_path, *((date, {}) for date in dates))

    with pytest.raises(DmgbenchError, match="Specify --event-date"):
        find_imagery(None, [catalog_path], ImageryOptions())
    assert len(find_imagery(None, [catalog_path], ImageryOptions(event_date="2023-02-06")).posts) == 1


def test_document_limit_is_enforced_before_items_are_read(file_server, monkeypatch):
    monkeypatch.setattr(stac, "MAX_DOCUMENTS", 3)
    write_stac_collection(file_server.directory / "all.json", item_hrefs=[f"{index}.json" for index in range(4)])

    with pytest.raises(DmgbenchError, match="over 3 files"):
        select_imagery(file_server.build_url("all.json"))
    assert file_server.requests == ["/all.json"]


def test_items_are_found_across_antimeridian(tmp_path):
    write_cog(tmp_path / "a.tif", PRE_IMAGE)
    for name, west in (("east", -179.9), ("west", 179.8), ("far", 0)):
        write_stac_item(
            tmp_path / f"{name}.json", "2023-01-01", {"visual": "a.tif"}, shapely.box(west, -17, west + 0.1, -16)
        )
    extent = {"spatial": {"bbox": [[179, -18, -179, -15]]}, "temporal": {"interval": [[None, None]]}}
    root_path = write_stac_collection(
        tmp_path / "all.json", item_hrefs=["east.json", "west.json", "far.json"], extent=extent
    )

    items, _ = stac.find_items(root_path, parse_bbox("179.5,-17,-179.5,-16"))

    assert [stac_item.acquisition_id for stac_item in items] == ["east", "west"]
