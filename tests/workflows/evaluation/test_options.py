"""Tests of tile selection, saved masks, content hashes and provenance."""

import operator
import shutil
import subprocess
import sys

import numpy as np
import pytest

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.model_metadata import ModelCard
from dmgbench.results.reader import read_result
from dmgbench.workflows.evaluation.evaluate import evaluate, evaluate_predictions
from tests.fakes import ChannelModel, save_image, save_label, save_tile


@pytest.fixture
def data_directory(tmp_path):
    for tile_name in [
        *(f"joplin-tornado_{index:08}" for index in range(4)),
        "socal-fire_00000000",
        "socal-fire_00000001",
    ]:
        save_tile(tmp_path / "data", tile_name)
    return tmp_path / "data"


def make_named_model(name):
    model = ChannelModel()
    model.card = ModelCard(name=name, weights_sha256=name)
    return model


def test_split_with_missing_events_is_marked_partial(run_cli, data_directory, tmp_path):
    cli_result = run_cli(
        "eval", data_directory, "--model", "tests.fakes:ChannelModel", "--split", "ood-1", "--json", tmp_path / "e.json"
    )

    assert read_result(tmp_path / "e.json").missing_events == ["pinery-bushfire", "sunda-tsunami"]
    assert "ood-1 is partial: no tile of pinery-bushfire, sunda-tsunami" in cli_result.stderr
    assert evaluate(ChannelModel(), data_directory, split="without-socal-fire").missing_events == []


def test_limit_samples_each_event_in_proportion(data_directory):
    result = evaluate(ChannelModel(), data_directory, limit=3)

    tile_counts = {event: scores.tiles for event, scores in result.results[0].events.items()}
    assert (result.limit, tile_counts) == (3, {"joplin-tornado": 2, "socal-fire": 1})
    assert evaluate(ChannelModel(), data_directory, limit=6).limit is None


def test_unlabelled_pairs_are_skipped_only_on_request(data_directory):
    save_tile(data_directory, "nepal-flooding_00000000", label_directory_name=None)

    with pytest.raises(DmgbenchError, match="add --skip-unlabelled"):
        evaluate(ChannelModel(), data_directory)
    result = evaluate(ChannelModel(), data_directory, skip_unlabelled=True)

    assert (result.unlabelled_tiles, result.results[0].tiles) == (1, 6)


def test_saved_predictions_of_each_model_reproduce_its_counts(data_directory, tmp_path):
    models = [make_named_model("mine:Net"), make_named_model("other")]

    result = evaluate(models, data_directory, save_predictions=tmp_path / "masks")

    rescored_result = evaluate_predictions(tmp_path / "masks" / "mine-Net", data_directory)
    assert rescored_result.results[0].tile_counts == result.results[0].tile_counts
    assert rescored_result.images_sha256 == result.images_sha256


def test_masks_of_another_model_are_replaced_only_with_overwrite(data_directory, tmp_path):
    for _ in range(2):
        evaluate(make_named_model("first"), data_directory, save_predictions=tmp_path / "masks")

    with pytest.raises(DmgbenchError, match="add --overwrite"):
        evaluate(make_named_model("second"), data_directory, save_predictions=tmp_path / "masks")
    evaluate(make_named_model("second"), data_directory, save_predictions=tmp_path / "masks", overwrite=True)


def test_content_hashes_depend_on_content_and_not_on_layout(data_directory, tmp_path):
    def compute_hashes(directory):
        result = evaluate(ChannelModel(), directory)
        return result.images_sha256, result.labels_sha256

    copy_directory = shutil.copytree(data_directory, tmp_path / "copy" / "nested")
    images_sha256, labels_sha256 = compute_hashes(data_directory)
    assert compute_hashes(copy_directory.parent) == (images_sha256, labels_sha256)

    save_image(copy_directory / "images" / "socal-fire_00000000_post_disaster.png", np.full((32, 32, 3), 9, np.uint8))
    save_label(data_directory / "labels" / "socal-fire_00000000_post_disaster.json", [])
    assert list(map(operator.eq, compute_hashes(copy_directory), (images_sha256, labels_sha256))) == [False, True]
    assert list(map(operator.eq, compute_hashes(data_directory), (images_sha256, labels_sha256))) == [True, False]


def test_result_records_git_commit_and_packages_of_user_model(data_directory, tmp_path, monkeypatch):
    def run_git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    source_path = tmp_path / "versioned_model.py"
    source_path.write_text("def predict(pre, post):\n    return post[..., 1].clip(0, 4)\n")
    assert evaluate("versioned_model:predict", data_directory).results[0].provenance.git_commit is None
    for arguments in (["init"], ["add", source_path.name], ["commit", "-m", "Add a model"]):
        run_git(*arguments)

    provenance = evaluate("versioned_model:predict", data_directory).results[0].provenance
    source_path.write_text(source_path.read_text() + "# edited\n")

    assert (provenance.git_commit, provenance.has_uncommitted_changes) == (run_git("rev-parse", "HEAD"), False)
    assert provenance.packages["numpy"] == np.__version__
    assert evaluate("versioned_model:predict", data_directory).results[0].provenance.has_uncommitted_changes
