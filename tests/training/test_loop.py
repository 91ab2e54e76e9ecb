import json
import os
import resource
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from dmgbench.core.errors import DmgbenchError
from dmgbench.training.loop import STATE_FILE, Objective, Schedule, fit_network
from dmgbench.training.processes import initialize_processes
from dmgbench.training.trainer import METRICS_FILE


class LinearObjective(Objective):
    """Fits y = 3x through a batch norm layer, using both NumPy's and torch's random number generators."""

    def __init__(self, selection_scores=()):
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.selection_scores, self.saved_weights = list(selection_scores), {}

    def create_optimizer(self):
        return torch.optim.Adam(self.network.parameters(), 0.1)

    def load_batch(self, rng):
        return rng.normal(size=(64, 1))

    def compute_loss(self, batch):
        inputs = torch.tensor(batch).float()
        return (self.network(inputs) - 3 * inputs + 0.01 * torch.randn_like(inputs)).square().mean()

    def validate(self, network):
        return {"quality": self.selection_scores.pop(0)} if self.selection_scores else {}

    def save_best_network(self, network, step):
        self.saved_weights[step] = network[0].weight.clone()


def run_training(objective, output_directory, step_count=20, validate_at_start=False, **options):
    schedule = Schedule(step_count, validate_at_start=validate_at_start)
    return fit_network(
        objective,
        schedule,
        output_directory,
        initialize_processes("cpu", "fp32"),
        metrics_path=output_directory / METRICS_FILE,
        **options,
    )


def read_log(directory):
    return [json.loads(line) for line in (directory / METRICS_FILE).read_text().splitlines()]


def test_training_converges_and_logs_each_step(tmp_path):
    objective = LinearObjective()
    summary = run_training(objective, tmp_path, step_count=100)
    assert objective.network(torch.ones(1, 1)).item() == pytest.approx(3, abs=0.3)
    assert summary.best_step == 100
    assert [row["step"] for row in read_log(tmp_path)] == list(range(1, 101))


@pytest.mark.parametrize("interrupt_step", [3, 5, 12, 20])
def test_resumed_run_reproduces_weights_and_log(tmp_path, interrupt_step):
    def interrupt_training(title, completed_count, total_count):
        if completed_count == interrupt_step:
            raise KeyboardInterrupt

    uninterrupted_objective, resumed_objective = LinearObjective(), LinearObjective()
    run_training(uninterrupted_objective, tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        run_training(LinearObjective(), tmp_path / "interrupted", progress=interrupt_training)
    reported_steps = []
    run_training(
        resumed_objective,
        tmp_path / "interrupted",
        progress=lambda title, completed_count, total_count: reported_steps.append(completed_count),
    )

    assert reported_steps[0] == interrupt_step // 5 * 5  # the state is saved at each of four validations
    torch.testing.assert_close(
        resumed_objective.network.state_dict(), uninterrupted_objective.network.state_dict(), rtol=0, atol=0
    )
    assert [row["loss"] for row in read_log(tmp_path / "interrupted")] == [
        row["loss"] for row in read_log(tmp_path / "uninterrupted")
    ]


def test_weights_with_best_validation_quality_are_selected(tmp_path):
    objective = LinearObjective([0.2, 0.7, 0.1, 0.6])
    summary = run_training(objective, tmp_path)
    assert (summary.best_step, summary.validation, list(objective.saved_weights)) == (10, {"quality": 0.7}, [5, 10])
    assert torch.equal(objective.network[0].weight, objective.saved_weights[10])


def test_initial_weights_are_selected_if_no_step_improves_quality(tmp_path):
    objective = LinearObjective([0.5, 0.2, 0.4, 0.1, 0.3])
    summary = run_training(objective, tmp_path, validate_at_start=True)
    assert (summary.best_step, summary.at_start, read_log(tmp_path)[0]["step"]) == (0, {"quality": 0.5}, 0)
    torch.testing.assert_close(objective.network.state_dict(), LinearObjective().network.state_dict())


def test_weight_averaging_preserves_integer_buffers(tmp_path):
    objective = LinearObjective()
    objective.network.register_buffer("index", torch.arange(1000))
    run_training(objective, tmp_path, step_count=60)
    assert objective.network.index.tolist() == list(range(1000))


def test_corrupt_resume_state_is_rejected(tmp_path):
    (tmp_path / STATE_FILE).write_bytes(b"PK")
    with pytest.raises(DmgbenchError, match="is corrupt"):
        run_training(LinearObjective(), tmp_path)


def test_failed_state_write_raises_and_leaves_no_partial_file(tmp_path):
    objective = LinearObjective()
    objective.network.register_buffer("large_buffer", torch.zeros(2**21))
    file_size_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, file_size_limits[1]))
    try:
        with pytest.raises(DmgbenchError, match=r"Cannot write .*resume\.pt"):
            run_training(objective, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, file_size_limits)
    assert [path.name for path in tmp_path.iterdir()] == [METRICS_FILE]


def test_non_finite_loss_stops_training_without_saving(tmp_path):
    objective = LinearObjective()
    objective.network[0].weight.data.fill_(float("nan"))
    with pytest.raises(DmgbenchError, match="not finite at step 1"):
        run_training(objective, tmp_path)
    assert not objective.saved_weights and not list(tmp_path.iterdir())


def test_warm_up_length_scales_with_step_count():
    assert [Schedule(60).compute_learning_rate_factor(step) for step in (3, 6, 7, 60)] == pytest.approx(
        [0.5, 1, 1, 0.01]
    )
    assert Schedule(20_000).compute_learning_rate_factor(75) == 0.5  # the warm-up is capped at 150 steps


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 500), st.integers(1, 10))
def test_schedule_values_are_in_range_and_last_step_validates(step_count, validation_count):
    schedule, all_steps = Schedule(step_count, validation_count=validation_count), range(1, step_count + 1)
    assert (
        all(0 < schedule.compute_learning_rate_factor(step) <= 1 for step in all_steps) and 0 <= schedule.ema_decay < 1
    )
    assert sum(map(schedule.is_validation_step, all_steps)) == min(step_count, validation_count)
    assert schedule.is_validation_step(step_count)


class RankGradientObjective(LinearObjective):
    """One weight whose gradient is 1 + rank, so that two processes average to 1.5."""

    def __init__(self, rank):
        super().__init__()
        self.network, self.rank = nn.Linear(1, 1, bias=False), rank
        nn.init.constant_(self.network.weight, 10 * (1 + rank))

    def create_optimizer(self):
        return torch.optim.SGD(self.network.parameters(), 1)

    def compute_loss(self, batch):
        return self.network.weight.sum() * (1 + self.rank)

    def save_best_network(self, network, step):
        pass


def test_torchrun_averages_gradients_and_writes_outputs_once(tmp_path, twelve_tile_directory):
    torchrun_command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    process = subprocess.run(
        [*torchrun_command, "--nproc-per-node=2", __file__, twelve_tile_directory, tmp_path],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    assert [(tmp_path / f"weight-{rank}").read_text() for rank in (0, 1)] == ["7.0", "7.0"]  # 10 - 2 * 1.5
    assert process.stdout.count("Wrote") == 2 and process.stdout.count("tiles and budget") == 1
    assert (tmp_path / "fast" / "best.safetensors").is_file()


if __name__ == "__main__":
    from pathlib import Path

    from dmgbench.cli import main

    data_directory, output_directory, processes = sys.argv[1], Path(sys.argv[2]), initialize_processes("cpu", "fp32")
    objective = RankGradientObjective(processes.rank)
    fit_network(objective, Schedule(2, final_learning_rate_fraction=1), output_directory / "gradient", processes)
    (output_directory / f"weight-{processes.rank}").write_text(str(objective.network.weight.item()))
    minimal_options = ["--steps=1", "--crop=64", "--batch-size=1", "--device=cpu"]
    main(
        [
            "study",
            "tier1",
            data_directory,
            "-o",
            str(output_directory / "study"),
            "--model=siamese-unet",
            *minimal_options,
        ],
        standalone_mode=False,
    )
    for _ in range(2):  # the second run skips the completed job
        main(["train", data_directory, "-o", str(output_directory / "fast"), *minimal_options], standalone_mode=False)
