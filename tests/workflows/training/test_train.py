import json
import re
import shutil
import subprocess
import sys
from statistics import fmean
from unittest import mock

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from dmgbench.cli import main
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import compute_sha256
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.data.xbd.tiles import find_pairs
from dmgbench.metrics.scores import SCORED_CLASS_NAMES
from dmgbench.models.catalog import get_checkpoint_path, load_architecture
from dmgbench.models.checkpoint import Checkpoint
from dmgbench.models.checkpoint_model import build_checkpoint_model, read_checkpoint
from dmgbench.models.registry import load_model
from dmgbench.training.crops import CropSampler
from dmgbench.workflows.evaluation.evaluate import evaluate
from dmgbench.workflows.training.train import train

TINY_RUN_OPTIONS = {"steps": 2, "crop": 64, "batch_size": 2, "device": "cpu"}
MODEL_NAMES = ("fast", "siamese-unet")
HELD_OUT_EVENTS = ["joplin-tornado", "nepal-flooding"]


def assert_same_weights(first_directory, second_directory):
    torch.testing.assert_close(
        load_file(first_directory / "best.safetensors"),
        load_file(second_directory / "best.safetensors"),
        rtol=0,
        atol=0,
    )


@pytest.fixture
def dataset_copy(twelve_tile_directory, tmp_path):
    return shutil.copytree(twelve_tile_directory, tmp_path / "data")


@pytest.fixture(scope="module")
def parent_checkpoint(twelve_tile_directory, tmp_path_factory):
    return train(
        twelve_tile_directory, tmp_path_factory.mktemp("parent"), hold_out=HELD_OUT_EVENTS, **TINY_RUN_OPTIONS
    ).trained.checkpoint


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_short_training_improves_scores_on_unseen_events(twelve_tile_directory, tmp_path, model_name):
    # The step count makes the outcome independent of the seed.
    result = train(
        twelve_tile_directory, tmp_path, model=model_name, hold_out=HELD_OUT_EVENTS, steps=100, crop=64, batch_size=4
    )
    untrained_model = build_checkpoint_model(
        Checkpoint(model_name, load_architecture(model_name).build_network({}), {}, frozenset(), {}),
        ModelSpec(model_name),
    )
    trained_scores, untrained_scores = evaluate(
        [load_model(result.trained.checkpoint), untrained_model], twelve_tile_directory, events=HELD_OUT_EVENTS
    ).results
    assert trained_scores.overall.bld_1 > max(0.4, untrained_scores.overall.bld_1)
    trained_f1, untrained_f1 = (
        fmean(getattr(model_scores.overall, name) for name in SCORED_CLASS_NAMES)
        for model_scores in (trained_scores, untrained_scores)
    )
    assert trained_f1 > untrained_f1 + 0.2
    assert [scores.seen for scores in trained_scores.events.values()] == [False, False]
    assert not (tmp_path / "decoded-tiles").exists()


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_held_out_files_are_never_opened(twelve_tile_directory, tmp_path, model_name):
    opened_paths, hook_enabled = [], [True]
    sys.addaudithook(lambda event, args: hook_enabled and event == "open" and opened_paths.append(str(args[0])))
    try:
        result = train(
            twelve_tile_directory,
            tmp_path,
            model=model_name,
            hold_out=["Joplin Tornado"],
            split="ood-2",
            **TINY_RUN_OPTIONS,
        )
    finally:
        hook_enabled.clear()
    opened_tiles = {name_match[1] for path in opened_paths if (name_match := re.search(r"([a-z-]+_\d{8})_p", path))}
    assert opened_tiles == {tile.name for tile in find_pairs(twelve_tile_directory) if "tornado" not in tile.name}
    checkpoint = read_checkpoint(result.trained.checkpoint)
    assert checkpoint.training_tiles == opened_tiles > set(checkpoint.recipe["validation_tiles"])
    assert (result.held_out_pairs, result.trained.training_tiles) == (4, 7)


def test_killed_run_resumes_to_identical_weights(twelve_tile_directory, tmp_path):
    def build_arguments(directory_name):
        return [
            "train",
            str(twelve_tile_directory),
            "-o",
            str(tmp_path / directory_name),
            "--steps=6",
            "--crop=64",
            "--device=cpu",
        ]

    # The child process kills itself during step 5, so that the interruption point is deterministic.
    child_source = f"""
import os, signal, sys, torch
from dmgbench.workflows.training.train import train
torch.set_num_threads({torch.get_num_threads()})
kill_at_step_5 = lambda title, step, step_count: step == 5 and os.kill(os.getpid(), signal.SIGKILL)
train(*sys.argv[1:], steps=6, crop=64, device="cpu", progress=kill_at_step_5)
"""
    assert (
        subprocess.run(
            [sys.executable, "-c", child_source, twelve_tile_directory, tmp_path / "resumed"], timeout=600
        ).returncode
        == -9
    )
    resumed_run, uninterrupted_run = (
        CliRunner().invoke(main, build_arguments(directory_name)) for directory_name in ("resumed", "uninterrupted")
    )
    assert "1/6" in uninterrupted_run.stderr and "1/6" not in resumed_run.stderr and "4/6" in resumed_run.stderr
    assert_same_weights(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_augmentation_defaults_to_robust_and_is_kept_on_resume(twelve_tile_directory, parent_checkpoint, tmp_path):
    assert read_checkpoint(parent_checkpoint).recipe["augmentation"] == "robust"
    options = TINY_RUN_OPTIONS | {"model": "slim"}
    first_result = train(twelve_tile_directory, tmp_path, augmentation="basic", **options)

    assert train(twelve_tile_directory, tmp_path, **options).trained == first_result.trained
    with pytest.raises(DmgbenchError, match="differs in augmentation"):
        train(twelve_tile_directory, tmp_path, augmentation="robust", **options)


def test_fine_tuning_slim_changes_each_kernel_in_proportion_to_its_norm(twelve_tile_directory, tmp_path):
    options = TINY_RUN_OPTIONS | {"steps": 1, "hold_out": HELD_OUT_EVENTS, "all_tiles": True}
    training_result = train(twelve_tile_directory, tmp_path, start="slim", **options).trained
    initial_weights, final_weights = (
        load_file(path) for path in (get_checkpoint_path("slim"), training_result.checkpoint)
    )

    kernel_names = [name for name, tensor in final_weights.items() if tensor.ndim == 4]
    relative_changes = [
        float((final_weights[name] - initial_weights[name]).norm() / final_weights[name].norm())
        for name in kernel_names
    ]
    assert relative_changes == pytest.approx([training_result.config.rate] * len(relative_changes), rel=0.05)


def test_damage_stage_resumes_with_localization_weights_frozen(twelve_tile_directory, tmp_path):
    def interrupt_damage_stage(title, completed_count, total_count):
        if (title, completed_count) == ("Training damage", 1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(
            twelve_tile_directory,
            tmp_path / "resumed",
            model="siamese-unet",
            progress=interrupt_damage_stage,
            **TINY_RUN_OPTIONS,
        )
    for directory_name in ("resumed", "uninterrupted"):
        train(twelve_tile_directory, tmp_path / directory_name, model="siamese-unet", **TINY_RUN_OPTIONS)
    assert_same_weights(tmp_path / "resumed", tmp_path / "uninterrupted")
    localization_weights = load_file(tmp_path / "resumed" / "buildings" / "stage.safetensors")
    final_weights = load_file(tmp_path / "resumed" / "best.safetensors")
    changed_modules = {
        name.split(".")[0] for name in final_weights if not torch.equal(final_weights[name], localization_weights[name])
    }
    assert len(changed_modules) == 9 and all(name.endswith("_c") for name in changed_modules)


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_damage_labels_of_other_hazards_do_not_affect_weights(
    twelve_tile_directory, dataset_copy, tmp_path, model_name
):
    for label_path in [*dataset_copy.glob("labels/*flooding*post*"), *dataset_copy.glob("labels/*harvey*post*")]:
        label_path.write_text(re.sub(r"(no|minor|major)-damage", "destroyed", label_path.read_text()))
    train(twelve_tile_directory, tmp_path / "original", model=model_name, damage_hazard="wind", **TINY_RUN_OPTIONS)
    train(dataset_copy, tmp_path / "relabeled", model=model_name, damage_hazard="wind", **TINY_RUN_OPTIONS)
    assert_same_weights(tmp_path / "original", tmp_path / "relabeled")


@pytest.mark.parametrize("role", ["start", "teacher"])
def test_checkpoint_inherits_training_tiles_and_rejects_held_out_leakage(
    twelve_tile_directory, parent_checkpoint, tmp_path, role
):
    for path in twelve_tile_directory.rglob("joplin*0_p*"):
        shutil.copy(path, tmp_path / path.name.upper())
    child_result = train(tmp_path, tmp_path / "out", **{role: parent_checkpoint}, **TINY_RUN_OPTIONS).trained
    assert read_checkpoint(child_result.checkpoint).training_tiles - read_checkpoint(
        parent_checkpoint
    ).training_tiles == {"joplin-tornado_90000000"}
    assert read_checkpoint(child_result.checkpoint).training_tiles > read_checkpoint(parent_checkpoint).training_tiles
    with pytest.raises(DmgbenchError, match="trained on moore-tornado, which this run holds out"):
        train(
            twelve_tile_directory,
            tmp_path / "leak",
            hold_out=["moore-tornado"],
            **{role: parent_checkpoint},
            **TINY_RUN_OPTIONS,
        )


def test_training_excludes_test_and_unlabelled_tiles_but_uses_post_only_tiles(dataset_copy, tmp_path):
    (dataset_copy / "test").mkdir()
    for path in list(dataset_copy.rglob("joplin*")):
        path.rename(dataset_copy / "test" / path.name)
    for path in [*dataset_copy.glob("labels/nepal*"), *dataset_copy.glob("images/moore*pre*")]:
        path.unlink()
    result = train(dataset_copy, tmp_path / "out", **TINY_RUN_OPTIONS)
    assert (result.held_out_pairs, result.unlabelled_tiles, result.trained.post_only_tiles) == (2, 2, 2)


def test_offline_error_suggests_no_pretrained_flag(twelve_tile_directory, tmp_path, monkeypatch):
    def raise_connection_error(*args, **options):
        raise ConnectionError

    monkeypatch.setitem(sys.modules, "timm", type("Timm", (), {"create_model": raise_connection_error}))
    with pytest.raises(DmgbenchError, match=r"ImageNet weights .* --no-pretrained"):
        train(twelve_tile_directory, tmp_path, pretrained=True, **TINY_RUN_OPTIONS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--hold-out=nonexistent"], "has no event nonexistent"),
        (["--split=hold"], "directory named hold"),
        (["--damage-hazard=Fire"], "No training pair has the hazard fire. Choose from: flood, wind"),
        (["--damage-hazard=frost", "--crop=100"], "2 errors"),
        (["--model=siamese-unet", "--teacher=fast"], "cannot be distilled from fast"),
        (["--model=siamese-unet", "--from=fast"], "contains fast"),
        (["--from=missing.safetensors"], "no checkpoint missing.safetensors"),
    ],
)
def test_invalid_options_exit_with_error_message(twelve_tile_directory, tmp_path, options, message):
    cli_result = CliRunner().invoke(main, ["train", str(twelve_tile_directory), "-o", str(tmp_path), *options])
    assert cli_result.exit_code == 1 and message in cli_result.stderr


def test_different_run_is_not_overwritten(twelve_tile_directory, parent_checkpoint):
    with pytest.raises(DmgbenchError, match=r"another job .* model.* --overwrite"):
        train(twelve_tile_directory, parent_checkpoint.parent, model="siamese-unet", **TINY_RUN_OPTIONS)
    assert not (parent_checkpoint.parent / "buildings").exists()


@pytest.mark.parametrize("fine_tune", [False, True])
def test_checkpoint_without_run_record_is_not_overwritten(
    twelve_tile_directory, parent_checkpoint, tmp_path, fine_tune
):
    checkpoint_copy = shutil.copy(parent_checkpoint, tmp_path)
    with pytest.raises(DmgbenchError, match="would overwrite" if fine_tune else "already contains"):
        train(twelve_tile_directory, tmp_path, start=checkpoint_copy if fine_tune else None, **TINY_RUN_OPTIONS)
    assert compute_sha256(tmp_path / "best.safetensors") == compute_sha256(parent_checkpoint)


def test_eval_excludes_validation_tiles(twelve_tile_directory, parent_checkpoint):
    result = evaluate(load_model(parent_checkpoint), twelve_tile_directory)
    assert (list(result.results[0].events), result.trained_tiles_left_out) == (HELD_OUT_EVENTS, 8)


def test_fine_tuning_reuses_parent_validation_tiles(twelve_tile_directory, parent_checkpoint, tmp_path):
    assert (
        train(
            twelve_tile_directory, tmp_path, start=parent_checkpoint, hold_out=HELD_OUT_EVENTS, **TINY_RUN_OPTIONS
        ).trained.validation_tiles
        == 1
    )


def test_two_tile_fine_tuning_disables_balancing_and_reports_initial_score(twelve_tile_directory, tmp_path, run_cli):
    data_directory = shutil.copytree(
        twelve_tile_directory, tmp_path / "data", ignore=shutil.ignore_patterns("hurricane*", "m*", "nepal*")
    )
    with mock.patch("dmgbench.training.trainer.CropSampler", wraps=CropSampler) as sampler_mock:
        stdout = run_cli(
            "train", data_directory, "-o", tmp_path / "out", "--from=fast", "--steps=1", "--crop=64"
        ).stdout

    _, tiles, _, _, is_balanced, synthesize_damage = sampler_mock.call_args.args
    assert len(tiles) == 2 and not is_balanced
    assert not synthesize_damage
    initial_log_row = json.loads((tmp_path / "out" / "metrics.jsonl").read_text().splitlines()[0])
    expected_scores = evaluate(load_model("fast", precision="float"), data_directory).results[0].overall
    assert (initial_log_row["step"], initial_log_row["validation"]["bld_1"]) == (
        0,
        pytest.approx(expected_scores.bld_1, abs=0.002),
    )
    damaged_fraction = sum(expected_scores.support[name] for name in SCORED_CLASS_NAMES[2:]) / sum(
        expected_scores.support[name] for name in SCORED_CLASS_NAMES[1:]
    )
    assert initial_log_row["validation"]["truly_damaged"] == pytest.approx(damaged_fraction)
    assert re.search(rf"start .* {initial_log_row['validation']['bld_1']:.3f}", stdout) and "inflates" in stdout


def test_all_tiles_option_disables_validation_set(twelve_tile_directory, parent_checkpoint, tmp_path):
    training_result = train(
        twelve_tile_directory, tmp_path, start=parent_checkpoint, all_tiles=True, **TINY_RUN_OPTIONS
    ).trained
    assert (
        training_result.training_tiles,
        training_result.validation_tiles,
        training_result.stages["fast"].best_step,
    ) == (12, 0, 2)


def test_run_locks_directory_and_is_reused_unless_overwritten(twelve_tile_directory, tmp_path):
    def assert_directory_locked(*_):
        with pytest.raises(DmgbenchError, match="Another dmgbench process has locked"):
            train(twelve_tile_directory, tmp_path, **TINY_RUN_OPTIONS)

    first_result = train(twelve_tile_directory, tmp_path, progress=assert_directory_locked, **TINY_RUN_OPTIONS)
    assert (
        train(
            twelve_tile_directory,
            tmp_path,
            progress=lambda *_: pytest.fail("a completed run was repeated"),
            **TINY_RUN_OPTIONS,
        )
        == first_result
    )
    train(twelve_tile_directory, tmp_path, seed=1, overwrite=True, **TINY_RUN_OPTIONS)
    assert read_checkpoint(first_result.trained.checkpoint).recipe["seed"] == 1
