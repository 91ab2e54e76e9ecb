"""Downloads from a local mirror that serves mock checkpoints, packaged like the real releases."""

import dataclasses
import hashlib
import io
import json
import os
import random
import shutil
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dmgbench.core.errors import DmgbenchError
from dmgbench.models.catalog import MODELS
from dmgbench.models.published.archives import extract_archive, group_archive_parts
from dmgbench.models.published.release import Asset
from dmgbench.models.published.resumable_download import compute_git_blob_id
from dmgbench.models.registry import load_model
from dmgbench.models.siamese.network import SiameseUNet
from dmgbench.workflows.weights.download import download
from tests.geo.file_server import IGNORE_RANGE, TRUNCATE_BODY, serve_directory
from tests.solutions.test_weights import get_kernel_values, write_tiny_checkpoint

FIRST_PLACE_RELEASE = "github.com/DIUx-xView/xView2_first_place/releases/download/final"
SECOND_PLACE_RELEASE = "github.com/selimsef/xview2_solution/releases/download/0.0.1"
THIRD_PLACE_RELEASE = "github.com/BloodAxe/xView2-Solution/releases/download/v1.0"
THIRD_PLACE_LISTING = "api.github.com/repos/BloodAxe/xView2-Solution/releases/tags/v1.0"
FIFTH_PLACE_ASSET = "github.com/DIUx-xView/xView2_fifth_place/releases/download/final/weight.pth"


def build_checkpoint_bytes(seed):
    """Return a loadable checkpoint of just under 3 MB."""
    buffer, values = io.BytesIO(), bytearray(random.Random(seed).randbytes(2_990_000))
    torch.save({"weight": torch.frombuffer(values, dtype=torch.uint8)}, buffer)
    return buffer.getvalue()


ASSET_CONTENT, REPLACED_CONTENT = build_checkpoint_bytes(0), build_checkpoint_bytes(1)


@pytest.fixture
def mirror_server(tmp_path, monkeypatch):
    monkeypatch.setattr("dmgbench.data.http_client.RETRY_DELAYS_S", (0, 0))
    monkeypatch.setenv("DMGBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    with serve_directory(tmp_path / "mirror") as server:
        monkeypatch.setenv("DMGBENCH_MIRROR", server.build_url(""))
        yield server


def write_mirror_file(mirror_server, relative_path, content):
    (mirror_server.directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
    (mirror_server.directory / relative_path).write_bytes(content)


def build_checkpoint_files(model_name, tmp_path):
    """Return each member's checkpoint bytes by file name. Its kernel value is the member's index."""
    file_names = [names[-1] for names in MODELS[model_name].release.checkpoints]
    return {
        file_name: write_tiny_checkpoint(tmp_path / "checkpoint", kernel_value=float(index)).read_bytes()
        for index, file_name in enumerate(file_names)
    }


def build_archive(content_by_name, archive_format):
    buffer = io.BytesIO()
    if archive_format == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in content_by_name.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(fileobj=buffer, mode=f"w:{archive_format}") as archive:
            for name, content in content_by_name.items():
                (member := tarfile.TarInfo(name)).size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def split_bytes(content, part_count):
    return [
        content[len(content) * index // part_count : len(content) * (index + 1) // part_count]
        for index in range(part_count)
    ]


def publish_first_place(mirror_server, archive_bytes):
    for letter, part in zip("abcde", split_bytes(archive_bytes, 5), strict=True):
        write_mirror_file(mirror_server, f"{FIRST_PLACE_RELEASE}/split-weights-a{letter}", part)


def publish_third_place(mirror_server, content_by_asset_name):
    write_mirror_file(
        mirror_server,
        THIRD_PLACE_LISTING,
        json.dumps({"assets": [{"name": name, "digest": None} for name in content_by_asset_name]}).encode(),
    )
    for name, content in content_by_asset_name.items():
        write_mirror_file(mirror_server, f"{THIRD_PLACE_RELEASE}/{name}", content)


def publish_mock_asset(mirror_server, monkeypatch, model_name, content, checksum):
    """Serve `content` at the model's URL, and replace the registered checksum with `checksum`."""
    release = MODELS[model_name].release
    asset = Asset(release.assets[0].name, checksum)
    write_mirror_file(mirror_server, f"{release.base_url.removeprefix('https://')}/{asset.name}", content)
    release = dataclasses.replace(release, assets=(asset,))
    monkeypatch.setitem(MODELS, model_name, dataclasses.replace(MODELS[model_name], release=release))


def test_first_place_split_archive_is_extracted_listed_and_loaded(mirror_server, tmp_path, tiny_model_loader, run_cli):
    content_by_name = build_checkpoint_files("xview2-1", tmp_path)
    publish_first_place(
        mirror_server, build_archive({f"weights/{name}": content for name, content in content_by_name.items()}, "gz")
    )
    with pytest.raises(DmgbenchError, match="run `dmgbench download xview2-1`"):
        tiny_model_loader("xview2-1")
    assert tiny_model_loader("xview2-1", allow_random_weights=True).card.random_weights
    assert "downloaded" not in run_cli("models").stdout and not mirror_server.requests  # no implicit download

    stdout = run_cli("download", "xView2-1").stdout

    assert "Licence: MIT" in stdout and "No checksum is published" in stdout
    assert get_kernel_values(tiny_model_loader("xview2-1", allow_random_weights=True)) == list(range(24))
    assert f"downloaded: 1 MB in {tmp_path / 'cache/xview2-1/weights'}" in run_cli("models").stdout
    assert not (tmp_path / "cache/xview2-1/incoming").exists()
    mirror_server.requests.clear()
    assert "already downloaded" in run_cli("download", "xview2-1").stdout and not mirror_server.requests


def test_second_place_redownloads_only_corrupt_file(mirror_server, tmp_path, tiny_model_loader, run_cli):
    content_by_name = build_checkpoint_files("xview2-2", tmp_path)
    for name, content in content_by_name.items():
        write_mirror_file(mirror_server, f"{SECOND_PLACE_RELEASE}/{name}", content)
    result = download("xview2-2")
    assert {name: asset.sha256 for name, asset in result.manifest.assets.items()} == {
        name: hashlib.sha256(content).hexdigest() for name, content in content_by_name.items()
    }

    (path := result.weights_directory / next(iter(content_by_name))).write_bytes(path.read_bytes()[::-1])
    with pytest.raises(DmgbenchError, match=f"{path.name} is missing, or has changed"):
        tiny_model_loader("xview2-2")
    assert "lacks: intact files" in run_cli("models").stdout
    intact_inode = (result.weights_directory / list(content_by_name)[1]).stat().st_ino
    download("xview2-2")

    assert get_kernel_values(tiny_model_loader("xview2-2")) == list(range(21))
    assert (result.weights_directory / list(content_by_name)[1]).stat().st_ino == intact_inode


@pytest.mark.parametrize("packaging", ["zip", "split zip", "loose"])
def test_third_place_assets_are_discovered_from_release_listing(mirror_server, tmp_path, tiny_model_loader, packaging):
    content_by_name = build_checkpoint_files("xview2-3", tmp_path)
    archive_bytes = build_archive(
        {f"solution/ensemble/{name}": content for name, content in content_by_name.items()} | {"run.py": b""}, "zip"
    )
    parts_by_name = {f"full.zip.{index:03}": part for index, part in enumerate(split_bytes(archive_bytes, 3), 1)}
    content_by_asset_name = {"zip": {"full.zip": archive_bytes}, "split zip": parts_by_name, "loose": content_by_name}[
        packaging
    ]
    publish_third_place(mirror_server, content_by_asset_name | {"notes.txt": b"Notes"})

    assert {path.name for path in download("xview2-3").weights_directory.iterdir()} == set(content_by_name)
    assert get_kernel_values(tiny_model_loader("xview2-3")) == list(range(13))


def test_siamese_authors_checkpoint_is_verified_by_git_hash_and_evaluated(
    mirror_server, tmp_path, monkeypatch, sample_directory, run_cli
):
    torch.save({"state_dict": SiameseUNet().state_dict()}, tmp_path / "w", _use_new_zipfile_serialization=False)
    publish_mock_asset(
        mirror_server,
        monkeypatch,
        "siamese-authors",
        (tmp_path / "w").read_bytes(),
        f"git:{compute_git_blob_id(tmp_path / 'w')}",
    )
    assert load_model("siamese-authors", allow_random_weights=True).card.random_weights

    assert "matches the published checksum" in run_cli("download", "siamese-authors").stdout
    eval_result = run_cli(
        "eval", sample_directory, "--event", "joplin-tornado", "--model", "siamese-authors", "--json", tmp_path / "e"
    )

    card = json.loads((tmp_path / "e").read_text())["results"][0]["card"]
    assert (eval_result.exit_code, card["licence"]) == (0, "MIT")
    assert card["weights_sha256"] == hashlib.sha256((tmp_path / "w").read_bytes()).hexdigest()
    (tmp_path / "w").write_bytes(b"hello\n")
    assert (
        compute_git_blob_id(tmp_path / "w") == "ce013625030ba8dba906f756967f9e9ca394464a"
    )  # the output of `git hash-object`


def test_file_with_wrong_published_checksum_is_deleted(mirror_server, tmp_path, monkeypatch):
    publish_mock_asset(
        mirror_server,
        monkeypatch,
        "changeos-swin-t",
        ASSET_CONTENT,
        MODELS["changeos-swin-t"].release.assets[0].checksum,
    )
    with pytest.raises(DmgbenchError, match="not sha256:81ae6386"):
        download("changeos-swin-t")
    assert not list((tmp_path / "cache").rglob("model*"))

    publish_mock_asset(
        mirror_server,
        monkeypatch,
        "changeos-swin-t",
        ASSET_CONTENT,
        f"sha256:{hashlib.sha256(ASSET_CONTENT).hexdigest()}",
    )
    monkeypatch.delenv("DMGBENCH_MIRROR")
    monkeypatch.setenv("HF_ENDPOINT", mirror_server.build_url("huggingface.co"))
    assert (download("changeos-swin-t").weights_directory / "model.safetensors").read_bytes() == ASSET_CONTENT


@pytest.mark.parametrize("is_hub", [True, False])
def test_hugging_face_token_is_sent_only_to_hub(mirror_server, monkeypatch, is_hub):
    checksum = f"sha256:{hashlib.sha256(ASSET_CONTENT).hexdigest()}"
    publish_mock_asset(mirror_server, monkeypatch, "changeos-swin-t", ASSET_CONTENT, checksum)
    if is_hub:
        monkeypatch.delenv("DMGBENCH_MIRROR")
        monkeypatch.setenv("HF_ENDPOINT", mirror_server.build_url("huggingface.co"))
    mirror_headers, storage_headers = set(), set()

    with serve_directory(mirror_server.directory) as storage_server:
        storage_server.get_fault = lambda request: storage_headers.add(request.headers["Authorization"])
        mirror_server.get_fault = lambda request: (
            mirror_headers.add(request.headers["Authorization"])
            or (302, {"Location": storage_server.build_url(request.path[1:])})
        )
        result = download("changeos-swin-t")

    assert (mirror_headers, storage_headers) == ({"Bearer hf_test" if is_hub else None}, {None})
    assert "hf_test" not in result.manifest_path.read_text()


def test_unloadable_file_without_published_checksum_is_rejected(mirror_server, tmp_path, run_cli):
    write_mirror_file(mirror_server, FIFTH_PLACE_ASSET, random.Random(0).randbytes(25_000))

    result = run_cli("download", "xview2-5")

    assert result.exit_code == 1 and "do not load" in result.stderr and "Use it with" not in result.stdout
    assert not list((tmp_path / "cache").rglob("weight.pth")) and not list((tmp_path / "cache").rglob("receipt*"))
    write_mirror_file(mirror_server, FIFTH_PLACE_ASSET, ASSET_CONTENT)
    assert download("xview2-5").fetched


def test_redownload_is_verified_against_recorded_checksum(mirror_server):
    write_mirror_file(mirror_server, FIFTH_PLACE_ASSET, ASSET_CONTENT)
    path = download("xview2-5").weights_directory / "weight.pth"
    original_stat = path.stat()
    path.write_bytes(ASSET_CONTENT[::-1])
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))  # simulates silent disk corruption
    write_mirror_file(mirror_server, FIFTH_PLACE_ASSET, ASSET_CONTENT[::-1])

    with pytest.raises(DmgbenchError, match="as first downloaded"):
        download("xview2-5")


def interrupt_at_two_megabytes(task_title, completed_count, total_count):
    if completed_count == 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("fault", "content", "expected_sent_mb"),
    [(None, ASSET_CONTENT, 2), (IGNORE_RANGE, ASSET_CONTENT, None), (None, REPLACED_CONTENT, 3)],
    ids=["resumed", "no ranges", "replaced"],
)
def test_interrupted_download_resumes_unless_ranges_unsupported_or_file_changed(
    mirror_server, fault, content, expected_sent_mb
):
    write_mirror_file(mirror_server, FIFTH_PLACE_ASSET, ASSET_CONTENT)
    mirror_server.get_fault = lambda _: fault
    with pytest.raises(KeyboardInterrupt):
        download("xview2-5", progress=interrupt_at_two_megabytes)
    with pytest.raises(DmgbenchError, match="requires its authors' weights"):
        load_model("xview2-5")
    if content != ASSET_CONTENT:
        write_mirror_file(mirror_server, FIFTH_PLACE_ASSET, content)
    mirror_server.bytes_sent, progress_updates = 0, []

    result = download("xview2-5", progress=lambda _, *update: progress_updates.append(update))

    assert (result.weights_directory / "weight.pth").read_bytes() == content
    assert progress_updates[-2:] == [(2, 3), (3, 3)]
    assert expected_sent_mb is None or round(mirror_server.bytes_sent / 1e6) == expected_sent_mb


def test_download_recovers_from_repeated_disconnects(mirror_server):
    write_mirror_file(mirror_server, FIFTH_PLACE_ASSET, ASSET_CONTENT)
    pending_faults = [TRUNCATE_BODY] * 4  # more than the three attempts
    mirror_server.get_fault = lambda request: (
        pending_faults.pop()
        if pending_faults and request.headers["Range"].endswith(f"-{len(ASSET_CONTENT) - 1}")
        else None
    )

    assert (download("xview2-5").weights_directory / "weight.pth").read_bytes() == ASSET_CONTENT and not pending_faults


@pytest.mark.parametrize(
    ("content", "fault", "expected_message"),
    [
        (ASSET_CONTENT, 503, r"failed 3 times \(HTTP 503\)"),
        (ASSET_CONTENT, 404, "has no file at .*/weight.pth"),
        (b"\n<!DOCTYPE html><title>Log in</title>", None, "a text page"),
    ],
    ids=["http 503", "http 404", "login page"],
)
def test_server_error_omits_credentials(mirror_server, run_cli, content, fault, expected_message):
    write_mirror_file(mirror_server, FIFTH_PLACE_ASSET, content)
    mirror_server.get_fault = lambda _: fault
    with pytest.raises(DmgbenchError, match=expected_message) as exception_info:
        download("xview2-5", mirror=mirror_server.build_url("?key=secret", "me:secret@"))
    assert "secret" not in str(exception_info.value) and mirror_server.requests[0].endswith("weight.pth?key=secret")


def test_concurrent_downloads_fetch_file_once(mirror_server):
    write_mirror_file(mirror_server, FIFTH_PLACE_ASSET, ASSET_CONTENT)
    with ThreadPoolExecutor() as pool:
        assert sorted(result.fetched for result in pool.map(download, ["xview2-5"] * 2)) == [False, True]


def test_dry_run_and_full_disk_download_nothing(mirror_server, monkeypatch, run_cli):
    publish_first_place(mirror_server, ASSET_CONTENT)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5e6))

    dry_run_result, full_disk_result = run_cli("download", "xview2-1", "--dry-run"), run_cli("download", "xview2-1")

    assert f"{FIRST_PLACE_RELEASE}/split-weights-ae" in dry_run_result.stdout and "3 MB  total" in dry_run_result.stdout
    assert (
        full_disk_result.exit_code == 1 and "has 5 MB free, and needs 7 MB" in full_disk_result.stderr
    )  # 3 MB for the archive and 3.3 MB for the extracted files
    assert mirror_server.bytes_sent == 2 * 5 * 1024


def test_archive_with_crc_error_is_deleted(mirror_server, tmp_path):
    archive_bytes = bytearray(build_archive(build_checkpoint_files("xview2-1", tmp_path), "gz"))
    archive_bytes[-8] ^= 1
    publish_first_place(mirror_server, archive_bytes)
    with pytest.raises(DmgbenchError, match=r"split-weights-aa is corrupt \(CRC"):
        download("xview2-1")
    assert not list((tmp_path / "cache").rglob("split*")) and not list((tmp_path / "cache").rglob("receipt*"))


def test_unexpected_release_contents_are_retained_and_reported(mirror_server, tmp_path):
    content_by_name = build_checkpoint_files("xview2-3", tmp_path)
    publish_third_place(mirror_server, {"full.7z": b"7z" + ASSET_CONTENT})
    with pytest.raises(DmgbenchError, match=r"lack Dec30.* not tar or zip archives"):
        download("xview2-3")
    assert (tmp_path / "cache/xview2-3/incoming/full.7z").is_file()

    publish_third_place(
        mirror_server,
        {"full.zip": build_archive(content_by_name | {f"old/{next(iter(content_by_name))}": b"other"}, "zip")},
    )
    with pytest.raises(DmgbenchError, match=r"contain Dec30\S* twice"):
        download("xview2-3")

    write_mirror_file(mirror_server, THIRD_PLACE_LISTING, b'{"assets": [{"name": "../outside"}]}')
    with pytest.raises(DmgbenchError, match="does not list a release's files"):
        download("xview2-3")


@given(st.sampled_from(["zip", "gz", "xz", ""]), st.integers(1, 12), st.sampled_from(["", "a/b/", "../../", "/"]))
def test_split_archive_extracts_only_into_target_directory(tmp_path_factory, archive_format, part_count, member_prefix):
    root_directory = tmp_path_factory.mktemp("archive")
    (target_directory := root_directory / "deep" / "weights").mkdir(parents=True)
    for index, part in enumerate(
        split_bytes(
            build_archive({f"{member_prefix}w": ASSET_CONTENT[:9000], "other": b""}, archive_format), part_count
        )
    ):
        (root_directory / f"all.{index}").write_bytes(part)
    (part_paths,) = group_archive_parts(root_directory.glob("all.*"))

    assert list(extract_archive(part_paths, "w".__eq__, target_directory)) == ["w"]
    assert (target_directory / "w").read_bytes() == ASSET_CONTENT[:9000]
    assert set(root_directory.rglob("*")) == {
        *part_paths,
        target_directory.parent,
        target_directory,
        target_directory / "w",
    }


def test_archive_symlink_is_not_extracted(tmp_path):
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        link = tarfile.TarInfo("w")
        link.type, link.linkname = tarfile.SYMTYPE, "all.tar"
        archive.addfile(link)
    assert not list(extract_archive([tmp_path / "all.tar"], "w".__eq__, tmp_path)) and not (tmp_path / "w").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["xview2-4"], "no link is published"),
        (["fast"], "bundled with dmgbench"),
        (["xview2-5", "swin"], "Choose from changeos-swin-t, siamese-authors, xview2-1, xview2-2, xview2-3, xview2-5"),
        (["xview2-5", "--mirror", "folder"], "not an http or https URL"),
    ],
)
def test_invalid_download_arguments_are_rejected_before_any_request(
    mirror_server, run_cli, arguments, expected_message
):
    result = run_cli("download", *arguments)
    assert (result.exit_code, mirror_server.requests) == (1, []) and expected_message in result.stderr


def test_unwritable_cache_error_names_environment_variable(mirror_server):
    Path(os.environ["DMGBENCH_CACHE"]).touch()
    with pytest.raises(DmgbenchError, match=r"Cannot write to .* Set DMGBENCH_CACHE"):
        download("xview2-5")
