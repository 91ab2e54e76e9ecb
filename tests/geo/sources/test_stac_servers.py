"""Tests of imagery selection from STAC APIs, redirected URLs and partly unavailable catalogs."""

import json
from urllib.parse import parse_qs, urlsplit

import pytest

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.urls import Url
from dmgbench.geo.grid import parse_bbox
from dmgbench.geo.sources import stac
from dmgbench.geo.sources.acquisitions import ImageryOptions
from dmgbench.geo.sources.inputs import find_imagery
from dmgbench.geo.sources.stac_links import add_search_parameters, convert_bucket_uri
from tests.geo.sources.test_stac import PRE_IMAGE, get_acquisition_dates, select_imagery
from tests.geo.stac_catalogs import (
    format_bbox,
    make_lon_lat_box,
    write_cog,
    write_stac_collection,
    write_stac_document,
    write_stac_item,
)
from tests.geo.synthetic_scenes import SCENE_SIZE_PX

EXPECTED_DATES = (["2023-01-01"], ["2023-02-09"])


def write_item_pair(directory):
    write_cog(directory / "a.tif", PRE_IMAGE)
    dates_by_phase = {"pre": "2023-01-01", "post": "2023-02-09"}
    return [
        write_stac_item(directory / f"{phase}.json", iso_date, {"visual": "a.tif"})
        for phase, iso_date in dates_by_phase.items()
    ]


def write_api_pages(file_server, first_page_name, **next_link_fields):
    """Write two STAC API result pages, `first_page_name` and "page-2", with one item each."""
    pre_item, post_item = (json.loads(path.read_text()) for path in write_item_pair(file_server.directory))
    next_link = {"rel": "next", "href": file_server.build_url("page-2?token=next:1&key=k"), **next_link_fields}
    for page_name, item, links in ((first_page_name, pre_item, [next_link]), ("page-2", post_item, [])):
        write_stac_document(
            file_server.directory / page_name, {"type": "FeatureCollection", "features": [item], "links": links}
        )


def get_queries(file_server, path):
    return [parse_qs(url_parts.query) for url_parts in map(urlsplit, file_server.requests) if url_parts.path == path]


def test_search_follows_next_links_and_assets_inherit_only_access_key(file_server):
    write_api_pages(file_server, "search")

    imagery = select_imagery(file_server.build_url("search?collections=storm&limit=1&key=k"))

    assert get_acquisition_dates(imagery) == EXPECTED_DATES
    assert {path for path in file_server.requests if "a.tif" in path} == {"/a.tif?key=k"}
    assert get_queries(file_server, "/search")[-1].items() >= {"limit": ["1"], "bbox": [format_bbox()]}.items()


@pytest.mark.parametrize(("stac_type", "relation"), [("Collection", "items"), ("Catalog", "search")])
def test_api_receives_bbox_and_dates(file_server, stac_type, relation):
    write_api_pages(file_server, relation)
    links = [
        {"rel": relation, "href": "page.html", "type": "text/html"},
        {"rel": relation, "href": relation, "type": "application/geo+json"},
    ]
    write_stac_collection(file_server.directory / "storm", stac_type=stac_type, links=links)

    assert get_acquisition_dates(select_imagery(file_server.build_url("storm"))) == EXPECTED_DATES
    assert get_queries(file_server, f"/{relation}") == [
        {"limit": ["100"], "bbox": [format_bbox()], "datetime": ["2018-02-05T00:00:00Z/2024-02-06T00:00:00Z"]}
    ]


def test_search_bbox_wraps_at_antimeridian():
    url = add_search_parameters(Url("http://127.0.0.1/search?limit=5"), parse_bbox("179,-17,-179,-16"), None)

    assert urlsplit(url.address).query == "limit=5&bbox=179.0,-17.0,-179.0,-16.0"


@pytest.mark.parametrize(
    ("next_link_fields", "expected_message"),
    [({"href": "page-3"}, "no file at .*page-3"), ({"method": "POST"}, "POST request")],
)
def test_unreadable_next_page_stops_run(file_server, next_link_fields, expected_message):
    write_api_pages(file_server, "search", **next_link_fields)

    with pytest.raises(DmgbenchError, match=expected_message):
        select_imagery(file_server.build_url("search"))


def test_paged_items_count_toward_document_limit(file_server, monkeypatch):
    monkeypatch.setattr(stac, "MAX_DOCUMENTS", 2)
    write_api_pages(file_server, "search")

    with pytest.raises(DmgbenchError, match="over 2 files or items"):
        select_imagery(file_server.build_url("search"))
    assert not get_queries(file_server, "/page-2")


def test_relative_links_resolve_against_redirect_target(file_server):
    write_item_pair(file_server.directory / "v2")
    write_stac_collection(file_server.directory / "v2/all.json", item_hrefs=["pre.json", "post.json"])
    file_server.get_fault = lambda request: (
        (302, {"Location": "/v2/all.json"}) if request.path.startswith("/latest") else None
    )

    assert get_acquisition_dates(select_imagery(file_server.build_url("latest.json?sig=s"))) == EXPECTED_DATES
    assert "/v2/a.tif?sig=s" in file_server.requests


@pytest.mark.parametrize(
    ("href", "expected_url"),
    [
        ("s3://bucket/a b/c+d.tif", "https://bucket.s3.amazonaws.com/a%20b/c%2Bd.tif"),
        ("s3://my.bucket/a.tif", "https://s3.amazonaws.com/my.bucket/a.tif"),
        ("gs://bucket/a.tif", "https://storage.googleapis.com/bucket/a.tif"),
        ("./s3/a.tif", "./s3/a.tif"),
    ],
)
def test_bucket_uri_is_converted_to_https(href, expected_url):
    assert convert_bucket_uri(href) == expected_url


def test_http_alternate_is_preferred_to_bucket_uri(file_server, tmp_path):
    alternates = {"other": {"href": "gs://bucket/a.tif"}, "https": {"href": file_server.build_url("a.tif")}}
    asset = {"href": "s3://bucket/a.tif", "alternate": alternates}

    (item,), _ = stac.find_items(write_stac_item(tmp_path / "item.json", "2023-02-08", {"visual": asset}), None)

    assert item.visual == Url(file_server.build_url("a.tif"))


INVALID_ITEM_WRITERS = {
    "HTTP 404": lambda path, geometry: None,
    "denied.tif (HTTP 403)": lambda path, geometry: write_stac_item(
        path, "2023-02-10", {"visual": "denied.tif"}, geometry
    ),
    "abfs: address": lambda path, geometry: write_stac_item(path, "2023-02-10", {"visual": "abfs://c/a.tif"}, geometry),
    "missing or invalid": lambda path, geometry: write_stac_item(
        path, "2023-02-10:T00.00.00Z", {"visual": "a.tif"}, geometry
    ),
    "not JSON": lambda path, geometry: path.write_text("<html>"),
}


@pytest.mark.parametrize("cause", INVALID_ITEM_WRITERS)
def test_invalid_item_is_skipped_unless_it_leaves_gap(file_server, cause):
    write_item_pair(file_server.directory)
    west_box, east_box = (
        make_lon_lat_box(0, 0, 200, SCENE_SIZE_PX),
        make_lon_lat_box(200, 0, SCENE_SIZE_PX, SCENE_SIZE_PX),
    )
    write_stac_item(file_server.directory / "post.json", "2023-02-09", {"visual": "a.tif"}, west_box)
    INVALID_ITEM_WRITERS[cause](file_server.directory / "invalid.json", make_lon_lat_box(100, 0, 200, 100) | east_box)
    write_stac_collection(file_server.directory / "all.json", item_hrefs=["pre.json", "post.json", "invalid.json"])
    file_server.get_fault = lambda request: 403 if "denied" in request.path else None

    imagery = select_imagery(file_server.build_url("all.json"), bbox=format_bbox(10, 10, 150, 150))

    assert get_acquisition_dates(imagery) == EXPECTED_DATES
    assert imagery.messages[-1].startswith("Skipped: ") and cause in imagery.messages[-1]
    for bbox in (format_bbox(), None):
        with pytest.raises(DmgbenchError, match="no other post-event imagery") as error:
            find_imagery(file_server.build_url("all.json"), [], ImageryOptions(bbox, event_date="2023-02-06"))
        assert cause in str(error.value)


def test_unavailable_pre_asset_is_replaced_by_next_best(file_server):
    write_item_pair(file_server.directory)
    write_stac_item(file_server.directory / "later.json", "2023-02-01", {"visual": "missing.tif"})
    write_stac_collection(file_server.directory / "all.json", ["missing.json"], ["pre.json", "later.json", "post.json"])

    imagery = select_imagery(file_server.build_url("all.json"), bbox=format_bbox(20, 20, 300, 300))

    assert get_acquisition_dates(imagery) == EXPECTED_DATES
    assert "Excluded, an asset is unavailable: later (2023-02-01)." in imagery.messages


def test_transient_failure_is_not_skipped(file_server):
    write_item_pair(file_server.directory)
    write_stac_collection(file_server.directory / "all.json", ["busy.json"], ["pre.json", "post.json"])
    file_server.get_fault = lambda request: 503 if "busy" in request.path else None

    with pytest.raises(DmgbenchError, match="HTTP 503"):
        select_imagery(file_server.build_url("all.json"))


def test_unparsable_catalog_event_date_is_reported(tmp_path):
    write_item_pair(tmp_path)
    catalog_path = write_stac_collection(
        tmp_path / "all.json", item_hrefs=["pre.json", "post.json"], **{"odp:event_date": "TBD"}
    )

    assert "odp:event_date" in select_imagery(catalog_path).messages[-1]
