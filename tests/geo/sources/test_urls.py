"""Remote imagery yields the same results as local files, and URL secrets are never exposed."""

import base64
import itertools
import json
import logging
import os
import pickle
import ssl
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import trustme
from hypothesis import given
from hypothesis import strategies as st
from rasterio.windows import Window

import dmgbench
from dmgbench.core.errors import DmgbenchError
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.data.urls import parse_location
from dmgbench.geo.imagery.layout import build_layout
from dmgbench.geo.sources.acquisitions import ImageryOptions
from dmgbench.geo.sources.datasets import call_with_dataset, close_datasets
from dmgbench.geo.sources.inputs import find_imagery
from dmgbench.geo.sources.remote import RemoteFileChangedError
from dmgbench.geo.sources.scene_files import SceneFile
from tests.geo.file_server import DROP_CONNECTION, IGNORE_RANGE, TRUNCATE_BODY, serve_directory
from tests.geo.stac_catalogs import format_bbox, write_cog, write_maxar_catalog, write_stac_item
from tests.geo.synthetic_scenes import (
    EXPECTED_BUILDINGS,
    SCENE_SIZE_PX,
    ColorModel,
    generate_scene_pair,
    run_scene_assessment,
    write_geotiff,
)

PRE_IMAGE, POST_IMAGE = generate_scene_pair()
CREDENTIALS, SIGNATURE = "ana:hunter2@", "?se=2030&sig=s3cr3t"


def publish_scene_pair(file_server):
    for name, image in (("pre.tif", PRE_IMAGE), ("post.tif", POST_IMAGE)):
        write_cog(file_server.directory / name, image)
    return file_server.build_url("pre.tif"), file_server.build_url("post.tif")


def has_secret(text):
    return "hunter2" in text or "s3cr3t" in text


def test_urls_stac_items_and_catalog_match_local_files(file_server, tmp_path, run_cli):
    pair, web_root, bbox_arguments = (
        generate_pair(0, SCENE_SIZE_PX),
        file_server.directory,
        ("--bbox", format_bbox(10, 10, 370, 370)),
    )
    for name, iso_date, image in (("pre", "2023-01-01", pair.pre), ("post", "2023-02-08", pair.post)):
        write_cog(web_root / f"{name}.tif", image)
        write_stac_item(tmp_path / f"{name}-item.json", iso_date, {"visual": file_server.build_url(f"{name}.tif")})
    write_maxar_catalog(web_root, {"A": ("2023-01-01", pair.pre, None), "B": ("2023-02-08", pair.post, None)})
    inputs_by_case = {
        "local": (web_root / "pre.tif", web_root / "post.tif"),
        "urls": (file_server.build_url("pre.tif"), file_server.build_url("post.tif")),
        "items": (tmp_path / "pre-item.json", tmp_path / "post-item.json"),
        "catalog": (file_server.build_url("catalog.json"), "--event-date", "2023-02-06"),
    }

    cli_outputs = {
        name: run_cli("infer", *inputs, *bbox_arguments, "-o", tmp_path / name).output
        for name, inputs in inputs_by_case.items()
    }

    local_features, *remote_features = (
        json.loads((tmp_path / name / "buildings.geojson").read_text())["features"] for name in inputs_by_case
    )
    for feature in (feature for features in (local_features, *remote_features) for feature in features):
        del feature["properties"]["post_scene"], feature["properties"]["post_date"]
    assert len({feature["properties"]["damage"] for feature in local_features}) > 1
    assert remote_features == [local_features] * 3
    assert "catalog.json (B), 2 file(s), 2023-02-08, Maxar, CC-BY-NC-4.0" in cli_outputs["catalog"]


def test_one_percent_of_cog_transfers_under_five_percent_of_bytes(file_server, tmp_path):
    images = generate_scene_pair([(1020, 1020, 1040, 1040, 4)], size_px=2560)
    scene_paths = [
        write_cog(file_server.directory / name, image) for name, image in zip(("a.tif", "b.tif"), images, strict=True)
    ]

    outputs = run_scene_assessment(
        tmp_path, file_server.build_url("a.tif"), file_server.build_url("b.tif"), bbox=format_bbox(900, 900, 1156, 1156)
    )

    assert outputs.classes_and_areas == [("destroyed", 100)]
    assert file_server.bytes_sent < 0.05 * sum(path.stat().st_size for path in scene_paths)


@pytest.mark.parametrize("fault", [503, TRUNCATE_BODY, DROP_CONNECTION])
def test_pixels_are_unchanged_after_any_single_request_failure(file_server, fault):
    """A non-COG GeoTIFF stores its mask directory at the end of the file, and GDAL ignores a failure to read it."""
    valid_mask = np.full((SCENE_SIZE_PX, SCENE_SIZE_PX), 255, np.uint8)
    valid_mask[20:40] = 0
    path = write_geotiff(file_server.directory / "a.tif", POST_IMAGE, mask=valid_mask, tiled=True, compress="deflate")

    def read_pixels(location, failing_index=None):
        request_counter = itertools.count()
        file_server.get_fault = lambda _: fault if next(request_counter) == failing_index else None
        (scene,) = build_layout(find_imagery(None, [location], ImageryOptions())).posts
        pixels = scene.read((slice(0, 300), slice(0, 100)))
        close_datasets()
        return pixels

    expected_pixels = read_pixels(path)
    assert (read_pixels(file_server.build_url("a.tif")) == expected_pixels).all()
    for failing_index in range(len(file_server.requests)):
        assert (read_pixels(file_server.build_url("a.tif"), failing_index) == expected_pixels).all()


def test_run_resumes_with_new_signature_after_connection_loss(file_server, tmp_path):
    urls = publish_scene_pair(file_server)

    def drop_connections(_, completed_count, total_count):
        if completed_count == 2:
            file_server.get_fault = lambda _: DROP_CONNECTION
            close_datasets()  # otherwise this small scene would be served from the cache

    with pytest.raises(DmgbenchError, match=r"connection.*repeat the command"):
        run_scene_assessment(
            tmp_path, *(url + "?sig=old" for url in urls), model=(model := ColorModel()), progress=drop_connections
        )
    file_server.get_fault = lambda _: None
    outputs = run_scene_assessment(tmp_path, *(url + "?sig=new" for url in urls), model=model)

    assert (outputs.classes_and_areas, outputs.result.coverage.hidden_km2) == (EXPECTED_BUILDINGS, {})
    assert outputs.result.windows_resumed >= 2


def test_changed_remote_file_changes_run_identity(file_server, tmp_path):
    urls = publish_scene_pair(file_server)
    run_scene_assessment(tmp_path, *urls)
    write_cog(file_server.directory / "post.tif", POST_IMAGE + 1)

    with pytest.raises(DmgbenchError, match="differs in the post scene"):
        run_scene_assessment(tmp_path, *urls)


def test_file_replaced_during_run_raises_and_next_run_restarts(file_server, tmp_path):
    urls = publish_scene_pair(file_server)
    write_cog(file_server.directory / "post.tif", generate_scene_pair([(20, 20, 40, 40, 4)])[1])

    def replace_post_file(_, completed_count, total_count):
        if completed_count == 2:
            write_cog(tmp_path / "new.tif", POST_IMAGE).replace(file_server.directory / "post.tif")

    with pytest.raises(RemoteFileChangedError, match=r"post\.tif changed on the server"):
        run_scene_assessment(tmp_path, *urls, progress=replace_post_file)
    outputs = run_scene_assessment(tmp_path, *urls)

    assert (outputs.classes_and_areas, outputs.result.windows_resumed) == (EXPECTED_BUILDINGS, 0)


def test_unpickled_scene_file_rejects_another_version(file_server):
    pickled_file = pickle.dumps(SceneFile.from_location(parse_location(publish_scene_pair(file_server)[1]), None))
    close_datasets()  # a worker process starts with empty caches
    assert (pickle.loads(pickled_file).read(Window(0, 0, 64, 64), (64, 64), True)[0] == POST_IMAGE[:64, :64]).all()
    close_datasets()
    write_cog(file_server.directory / "post.tif", POST_IMAGE + 1)

    with pytest.raises(RemoteFileChangedError):
        pickle.loads(pickled_file).read(Window(0, 0, 64, 64), (64, 64), True)


def test_open_file_is_checked_periodically(file_server, monkeypatch):
    monkeypatch.setattr("dmgbench.geo.sources.remote.VERSION_CHECK_INTERVAL_S", 0)
    scene_file = SceneFile.from_location(parse_location(publish_scene_pair(file_server)[1]), None)
    os.utime(file_server.directory / "post.tif", (0, 0))  # changes only the ETag

    with pytest.raises(RemoteFileChangedError):
        scene_file.read(Window(0, 0, 64, 64), (64, 64), True)


def test_threads_read_one_remote_file_concurrently(file_server):
    url, barrier = parse_location(publish_scene_pair(file_server)[1]), threading.Barrier(3, timeout=20)

    def read_band(dataset):
        barrier.wait()
        return id(dataset), dataset.read(1).tobytes()

    with ThreadPoolExecutor(3) as pool:
        dataset_ids, bands = zip(*pool.map(lambda _: call_with_dataset(url, read_band), range(3)), strict=True)

    assert (len(set(dataset_ids)), set(bands)) == (3, {POST_IMAGE[..., 0].tobytes()})


def test_ca_bundle_variable_applies_to_gdal(tmp_path, monkeypatch):
    certificate_authority, tls_context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate_authority.issue_cert("127.0.0.1").configure_cert(tls_context)
    certificate_authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)

    with serve_directory(tmp_path, tls_context) as file_server:
        url = parse_location(publish_scene_pair(file_server)[1])
        with pytest.raises(DmgbenchError, match="set CURL_CA_BUNDLE"):
            SceneFile.from_location(url, None)
        monkeypatch.setenv("CURL_CA_BUNDLE", str(tmp_path / "ca.pem"))
        assert (call_with_dataset(url, lambda dataset: dataset.read(1)) == POST_IMAGE[..., 0]).all()


def test_secrets_are_sent_to_server_but_not_stored_or_logged(file_server, tmp_path, capfd, caplog):
    write_maxar_catalog(
        file_server.directory,
        {
            "A": ("2023-01-01", PRE_IMAGE, None),
            "B": ("2023-02-08", POST_IMAGE, np.ones((SCENE_SIZE_PX, SCENE_SIZE_PX), np.uint8)),
        },
    )
    expected_authorization, request_counter = (
        "Basic " + base64.b64encode(CREDENTIALS[:-1].encode()).decode(),
        itertools.count(),
    )

    def authorize_request(request):
        if request.headers["Authorization"] != expected_authorization or not request.path.endswith(SIGNATURE):
            return 403
        return TRUNCATE_BODY if next(request_counter) % 11 == 10 else None

    file_server.get_fault = authorize_request
    caplog.set_level(logging.INFO)
    catalog_url = file_server.build_url("catalog.json" + SIGNATURE, CREDENTIALS)
    result = dmgbench.assess_scene(
        ColorModel(), catalog_url, None, tmp_path / "out", event_date="2023-02-06", bbox=format_bbox()
    )

    assert result.totals.building_count == 4
    assert result.post.path == file_server.build_url("catalog.json (B)")
    output_texts = [path.read_text("latin-1") for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not any(map(has_secret, [*output_texts, *capfd.readouterr(), caplog.text]))


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def replace_with_vrt(path):
    rasterio.shutil.copy(write_geotiff(path.parent.parent / "private.tif", POST_IMAGE), path, "VRT")


def add_local_overview_reference(path):
    with rasterio.open(write_geotiff(path, POST_IMAGE), "r+") as dataset:
        dataset.update_tags(
            ns="OVERVIEWS", OVERVIEW_FILE=str(write_geotiff(path.parent.parent / "private.tif", POST_IMAGE))
        )


@pytest.mark.parametrize(
    ("modify_file", "fault", "expected_message"),
    [
        (Path.unlink, None, r"no file at .*HTTP 404"),
        (None, 403, r"denied access to .*may have expired"),
        (None, 503, r"failed 4 times \(HTTP 503\)"),
        (None, DROP_CONNECTION, r"failed 4 times \(ConnectionError\)"),
        (None, IGNORE_RANGE, "does not support range requests"),
        (truncate_file, None, "the file is corrupt"),
        (lambda path: path.write_text("<html>Sign in</html>"), None, "is not a GeoTIFF"),
        (replace_with_vrt, None, "not of a page or a VRT"),
        (add_local_overview_reference, None, "references an external overview file"),
        (lambda path: write_geotiff(path, POST_IMAGE[..., :1]), None, "1 band"),
    ],
)
def test_errors_name_url_without_secrets(file_server, tmp_path, capfd, modify_file, fault, expected_message):
    publish_scene_pair(file_server)
    if modify_file:
        modify_file(file_server.directory / "post.tif")
    file_server.get_fault = lambda _: fault

    with pytest.raises(DmgbenchError, match=expected_message) as error:
        run_scene_assessment(tmp_path, post=file_server.build_url("post.tif" + SIGNATURE, CREDENTIALS))
    assert file_server.build_url("post.tif") in str(error.value)
    assert not has_secret("".join([*traceback.format_exception(error.value), *capfd.readouterr()]))


def test_url_with_special_characters_loads_without_head_requests(file_server, tmp_path):
    urls = (
        publish_scene_pair(file_server)[0],
        file_server.build_url(write_cog(file_server.directory / "İslahiye 2.tif", POST_IMAGE).name),
    )
    file_server.get_fault = lambda request: 403 if request.command == "HEAD" else None

    assert run_scene_assessment(tmp_path, *urls).classes_and_areas == EXPECTED_BUILDINGS


def test_footprints_url_is_rejected_without_exposing_secrets(file_server, tmp_path):
    with pytest.raises(DmgbenchError, match=r"127\.0\.0\.1") as error:
        run_scene_assessment(tmp_path, footprints=file_server.build_url("houses.gpkg" + SIGNATURE, CREDENTIALS))
    assert not has_secret(str(error.value))


@given(st.text("abc:@%!$", min_size=1), st.text("abc=&%/?:", min_size=1), st.sampled_from([str, Path]))
def test_password_and_query_are_redacted(password, query, location_type):
    address = f"http://me:{password}@127.0.0.1:1/a.tif?{query}x"

    assert (
        f"{parse_location(location_type(address))} {[parse_location(address)]}"
        == "http://127.0.0.1:1/a.tif [http://127.0.0.1:1/a.tif]"
    )
    assert str(DmgbenchError(f"Cannot read {address}. Why?")) == "Cannot read http://127.0.0.1:1/a.tif. Why?"


def test_password_is_redacted_in_malformed_url_error():
    with pytest.raises(DmgbenchError, match="%2F") as error:
        parse_location("http://ana:hunter2/x@127.0.0.1/a.tif")
    assert not has_secret(str(error.value))
