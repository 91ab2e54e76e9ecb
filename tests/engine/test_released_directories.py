"""Output directories written by commit 33dc543 still resume. See `released/generate.py` for their contents."""

import csv
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import filelock
import pytest

import dmgbench
from dmgbench.engine.resume import resolve_model_for_directory

ARCHIVE_PATH = Path(__file__).parent / "released" / "33dc543.tar.xz"
# Run identities include absolute input paths, so the archive must be extracted where it was written.
EXTRACTION_DIRECTORY = Path("/tmp/dmgbench-33dc543")

pytestmark = pytest.mark.skipif(
    EXTRACTION_DIRECTORY.resolve() != EXTRACTION_DIRECTORY, reason="/tmp is not a canonical path on this platform"
)


@pytest.fixture(scope="module")
def auto_precision_model():
    """The `fast` model with precision "auto", which now selects int8. The archive was written in fp32."""
    return dmgbench.load_model("fast", device="cpu")


@pytest.fixture
def manifest(monkeypatch):
    """Extract the archive with its original mtimes into `EXTRACTION_DIRECTORY`, and make that the working directory."""
    with filelock.FileLock(EXTRACTION_DIRECTORY.with_suffix(".lock"), mode=0o666):
        shutil.rmtree(EXTRACTION_DIRECTORY, ignore_errors=True)
        with tarfile.open(ARCHIVE_PATH) as archive:
            archive.extractall(EXTRACTION_DIRECTORY, filter="data")
        manifest_content = json.loads((EXTRACTION_DIRECTORY / "manifest.json").read_text())
        for name, mtime_ns in manifest_content["mtimes_ns"].items():
            os.utime(EXTRACTION_DIRECTORY / name, ns=(mtime_ns, mtime_ns))
        monkeypatch.chdir(EXTRACTION_DIRECTORY)
        yield manifest_content
        shutil.rmtree(EXTRACTION_DIRECTORY)


def find_modified_files(manifest, directory):
    return [
        name
        for name, mtime_ns in manifest["mtimes_ns"].items()
        if name.startswith(f"{directory}/") and not name.endswith(".lock") and Path(name).stat().st_mtime_ns != mtime_ns
    ]


def read_labels(path):
    return {row["building_id"]: row["damage"] for row in csv.DictReader(Path(path).read_text().splitlines())}


def read_saved_labels(directory):
    (path,) = Path(directory).glob("labels*.csv")
    return read_labels(path)


def test_finished_scene_is_not_recomputed(manifest, auto_precision_model):
    result = dmgbench.assess_scene(
        auto_precision_model, out="finished-scene", **manifest["arguments"]["finished-scene"]
    )

    assert result.job == manifest["jobs"]["finished-scene"]
    assert result.correction.labels == 3
    assert find_modified_files(manifest, "finished-scene") == []


def test_finished_scene_rejects_modified_input(manifest, auto_precision_model):
    os.utime("post.tif", (0, 0))

    with pytest.raises(dmgbench.DmgbenchError, match="--overwrite"):
        dmgbench.assess_scene(auto_precision_model, out="finished-scene", **manifest["arguments"]["finished-scene"])


def test_correct_adds_to_saved_labels_of_finished_scene(manifest, run_cli):
    result = run_cli("correct", "finished-scene", "--labels", "more-labels.csv")

    assert result.exit_code == 0, result.output
    assert dmgbench.read_result(EXTRACTION_DIRECTORY / "finished-scene" / "scene.json").correction.labels == 5
    assert read_saved_labels("finished-scene") == read_labels("first-labels.csv") | read_labels("more-labels.csv")


def test_changed_title_retains_run_id_labels_and_sample_order(manifest, auto_precision_model):
    arguments = manifest["arguments"]["finished-scene"] | {"title": "Another title"}
    with pytest.warns(dmgbench.BackupWarning, match="previous-outputs"):
        result = dmgbench.assess_scene(auto_precision_model, out="finished-scene", **arguments)

    assert (result.title, result.job) == ("Another title", manifest["jobs"]["finished-scene"])
    assert result.windows_resumed == result.windows and result.correction.labels == 3
    sample_path = Path("finished-scene/sample.csv")
    sample_path.write_text(sample_path.read_text().replace(",\n", ",destroyed\n", 10))
    assert dmgbench.correct_scene("finished-scene", sample_path).estimates.sampled == 10


def test_interrupted_scene_resumes_and_accepts_labels(manifest, auto_precision_model):
    result = dmgbench.assess_scene(
        auto_precision_model, out="interrupted-scene", **manifest["arguments"]["interrupted-scene"]
    )

    assert (result.windows_resumed, result.windows) == (1, 2)
    assert result.job == manifest["jobs"]["interrupted-scene"]
    # Floating-point differences between CPUs can add or remove a borderline building in the second window.
    assert result.totals.building_count == pytest.approx(manifest["uninterrupted_building_count"], abs=1)

    assert dmgbench.correct_scene("interrupted-scene", "wide-labels.csv").correction.labels == 4
    assert read_saved_labels("interrupted-scene") == read_labels("wide-labels.csv")


def test_finished_pair_is_not_recomputed(manifest, auto_precision_model):
    result = dmgbench.infer_pair(auto_precision_model, out="finished-pair", **manifest["arguments"]["finished-pair"])

    assert result.resumed == 1
    assert find_modified_files(manifest, "finished-pair") == []


@pytest.mark.parametrize(("precision", "overwrite"), [("int8", False), ("auto", True)])
def test_explicit_precision_or_overwrite_ignores_recorded_precision(manifest, monkeypatch, precision, overwrite):
    monkeypatch.setattr("dmgbench.models.runtime.int8_files.is_int8_faster_than_float", lambda: True)
    model = dmgbench.load_model("fast", device="cpu", precision=precision)

    assert resolve_model_for_directory(model, Path("finished-pair"), overwrite) is model


def test_infer_command_without_model_resumes_results_of_fast(manifest, run_cli):
    arguments = ["infer", "pre.png", "post.png", "--cloud-mask=cloud.png", "--pixel-size=0.5", "--offset=1,0", "-o"]
    assert "fast reported" in " ".join(run_cli(*arguments, "finished-pair").stdout.split())
    assert find_modified_files(manifest, "finished-pair") == []


def test_training_identity_is_unchanged(manifest):
    def read_identities():
        lines = Path("interrupted-training", ".dmgbench-run.jsonl").read_text().strip().splitlines()
        return [(entry["name"], entry["identity"]) for entry in map(json.loads, lines)]

    def raise_interrupt(progress_title, completed_count, total_count):
        raise KeyboardInterrupt

    expected_identities = read_identities()
    with pytest.raises(KeyboardInterrupt):
        dmgbench.train(
            out="interrupted-training", progress=raise_interrupt, **manifest["arguments"]["interrupted-training"]
        )

    assert expected_identities
    assert read_identities()[len(expected_identities) :] == expected_identities


def test_external_model_digests_are_unchanged(manifest, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    network_model = dmgbench.load_model("released_network:build", device="cpu", allow_random_weights=True)
    script_model = dmgbench.load_model("solution.toml", device="cpu", checkout="checkout")

    assert network_model.card.settings_sha256 == manifest["settings_sha256"]["network"]
    assert script_model.card.settings_sha256 == manifest["settings_sha256"]["script"]
