import json
import shutil

import pytest
import torch
from torch import nn

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.progress import ignore_progress
from dmgbench.data.codecs import encode_png
from dmgbench.data.synthetic.sample import write_sample
from dmgbench.data.xbd.tiles import find_pairs
from dmgbench.models.catalog import get_checkpoint_path, load_architecture
from dmgbench.models.checkpoint_model import read_checkpoint
from dmgbench.models.runtime.devices import select_runtime
from dmgbench.training.adaptation import AdaptationObjective, AdaptSettings, reestimate_batch_norms
from dmgbench.workflows.training.adapt import adapt

EVENT_NAME = "joplin-tornado"
SMALL_SETTINGS = AdaptSettings(steps=2, batch=2, crop=64)


@pytest.fixture(scope="module")
def adaptation_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("synthetic")
    write_sample(directory, tiles=2, size=136)
    return directory


@pytest.mark.parametrize(("model_name", "method"), [("fast", "bn"), ("fast", "cbst"), ("siamese-unet", "iast")])
def test_adaptation_updates_weights_without_reading_labels(adaptation_directory, tmp_path, model_name, method):
    corrupt_directory = shutil.copytree(adaptation_directory, tmp_path / "corrupt")
    for label_path in corrupt_directory.glob("labels/*"):
        label_path.write_text("invalid JSON")

    for name, data_directory in (("valid_labels", adaptation_directory), ("corrupt_labels", corrupt_directory)):
        adapt(
            data_directory,
            EVENT_NAME,
            tmp_path / name,
            method=method,
            model=model_name,
            settings=SMALL_SETTINGS,
            device="cpu",
        )

    adapted_checkpoint, corrupt_label_checkpoint = (
        read_checkpoint(tmp_path / name / "adapted.safetensors") for name in ("valid_labels", "corrupt_labels")
    )
    initial_checkpoint = read_checkpoint(get_checkpoint_path(model_name))
    torch.testing.assert_close(adapted_checkpoint.network.state_dict(), corrupt_label_checkpoint.network.state_dict())
    adapted_state = adapted_checkpoint.network.state_dict()
    changed_names = {
        name
        for name, tensor in initial_checkpoint.network.state_dict().items()
        if not tensor.equal(adapted_state[name])
    }
    assert any("running" in name for name in changed_names) == (method == "bn")
    assert any(name.endswith("weight") for name in changed_names) == (method != "bn")
    assert adapted_checkpoint.training_tiles == initial_checkpoint.training_tiles
    [adaptation_record] = adapted_checkpoint.recipe["adaptations"]
    assert (adaptation_record["images_seen"], adaptation_record["labels_seen"]) == ([f"{EVENT_NAME}_90000000"], [])


def test_batch_norm_statistics_are_interpolated_by_event_weight(tmp_path):
    class SingleBatchNorm(nn.BatchNorm2d):
        def forward(self, pre, post):
            return super().forward(pre), post

    for phase in ("pre", "post"):
        gray_image = torch.full((64, 64, 3), 51, dtype=torch.uint8).numpy()
        (tmp_path / f"quake_1_{phase}_disaster.png").write_bytes(encode_png(gray_image))
    settings = AdaptSettings(steps=2, crop=64, event_weight=0.25)
    objective = AdaptationObjective(
        SingleBatchNorm(3),
        load_architecture("siamese-unet"),
        find_pairs(tmp_path),
        None,
        settings,
        select_runtime("cpu", "fp32"),
    )

    reestimate_batch_norms(objective, ignore_progress)

    # Interpolation with weight 0.25 from mean 0 and variance 1 to mean 51 / 255 and variance 0.
    assert objective.network.running_mean.tolist() == pytest.approx([0.05] * 3, abs=1e-4)
    assert objective.network.running_var.tolist() == pytest.approx([0.75] * 3, abs=1e-4)


def test_adapt_command_writes_result_and_does_not_overwrite_input(run_cli, adaptation_directory, tmp_path):
    arguments = ["adapt", str(adaptation_directory), "--event", "Joplin Tornado", "-o", str(tmp_path), "--steps", "1"]

    first_cli_result = run_cli(*arguments)
    second_cli_result = run_cli(*arguments, "--model", str(tmp_path / "adapted.safetensors"))

    result = json.loads((tmp_path / "adapt.json").read_text())
    assert (first_cli_result.exit_code, result["kind"], result["event"], result["method"]) == (
        0,
        "adapt",
        EVENT_NAME,
        "cbst",
    )
    assert result["command"][0] == "dmgbench" and [path.name for path in tmp_path.glob("*.json")] == ["adapt.json"]
    assert second_cli_result.exit_code == 1 and "would overwrite" in second_cli_result.stderr


def test_unknown_event_error_lists_available_events(adaptation_directory, tmp_path):
    with pytest.raises(DmgbenchError, match=f"Choose from: {EVENT_NAME}"):
        adapt(adaptation_directory, "nonexistent", tmp_path)


def test_replacing_different_adaptation_requires_overwrite(run_cli, sample_directory, tmp_path):
    def run_adapt_command(step_count, *extra_arguments):
        return run_cli(
            "adapt",
            sample_directory,
            "--event",
            "joplin-tornado",
            "-o",
            tmp_path,
            "--steps",
            step_count,
            *extra_arguments,
        )

    assert [run_adapt_command(1).exit_code, run_adapt_command(1).exit_code] == [0, 0]
    assert "Choose another" in run_adapt_command(2).stderr
    assert run_adapt_command(2, "--overwrite").exit_code == 0
    assert read_checkpoint(tmp_path / "adapted.safetensors").recipe["adaptations"][0]["steps"] == 2
