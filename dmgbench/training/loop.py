"""The training loop, for any network. An `Objective` supplies the data, the loss and the optimizer."""

import io
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import write_bytes
from dmgbench.core.hardware import count_usable_cores
from dmgbench.core.progress import Progress, ignore_progress
from dmgbench.core.threads import map_with_prefetch
from dmgbench.training.processes import TrainingProcesses

STATE_FILE = "resume.pt"
SAVE_INTERVAL_SECONDS = 30
MAX_LOADER_THREADS = 8
type Metrics = dict[str, float]


class Objective(ABC):
    """The network, data, loss and optimizer of a training task.

    A step may depend only on the weights and on that step's random numbers, so that resuming is exact.

    Attributes:
        network: Network to train. The loop moves it to the device.
        memory_format: Memory format of the network's tensors.
    """

    network: nn.Module
    memory_format = torch.channels_last

    @abstractmethod
    def create_optimizer(self) -> torch.optim.Optimizer:
        """Return an optimizer over the trainable parameters, at their peak learning rates."""

    @abstractmethod
    def load_batch(self, rng: np.random.Generator) -> Any:
        """Load the data of one step on the host.

        Runs on prefetch threads, so it must not use torch's random number generator.

        Args:
            rng: Generator seeded for this step and process.

        Returns:
            The batch to pass to `compute_loss`.
        """

    @abstractmethod
    def compute_loss(self, batch: Any) -> Tensor:
        """Compute the loss of one step. Runs under autocast, with torch seeded for the step.

        Args:
            batch: Result of `load_batch`.

        Returns:
            The scalar loss.
        """

    def set_training_mode(self) -> None:
        """Put the network in training mode. Override to keep a frozen submodule in `eval` mode."""
        self.network.train()

    def validate(self, network: nn.Module) -> Metrics:
        """Compute validation metrics.

        Args:
            network: Network with the averaged weights.

        Returns:
            Metrics by name. The loop selects the weights with the highest "quality", or the last weights if that
            key is absent.
        """
        return {}

    def save_best_network(self, network: nn.Module, step: int) -> None:  # noqa: B027
        """Handle a network that has the best validation quality so far. Does nothing by default.

        Args:
            network: Network with the averaged weights.
            step: Number of completed steps.
        """


@dataclass(frozen=True)
class Schedule:
    """The length, learning rate schedule and validation frequency of a training run."""

    step_count: int
    seed: int = 0
    validation_count: int = 4
    validate_at_start: bool = False  # also validate the initial weights, and select them if no step is better
    # The learning rate at the end of the cosine decay, as a fraction of the peak. 1 gives a constant learning rate.
    final_learning_rate_fraction: float = 0.01
    average_weights: bool = True
    max_gradient_norm: float = 2.0

    def compute_learning_rate_factor(self, step: int) -> float:
        """Compute the learning rate factor: a linear warm-up followed by a cosine decay.

        Args:
            step: Step number, starting at 1.

        Returns:
            The fraction of the peak learning rate.
        """
        warm_up_step_count = min(150, self.step_count // 10)
        if step <= warm_up_step_count:
            return step / warm_up_step_count
        cosine = math.cos(math.pi * (step - warm_up_step_count - 1) / max(1, self.step_count - warm_up_step_count - 1))
        return self.final_learning_rate_fraction + (1 - self.final_learning_rate_fraction) * (1 + cosine) / 2

    @property
    def ema_decay(self) -> float:
        """Decay of the weights' exponential moving average, which spans 5% of the steps and at most 500."""
        return 1 - 1 / min(500, max(1, self.step_count / 20)) if self.average_weights else 0

    def is_validation_step(self, step: int) -> bool:
        """Check whether validation is due.

        Args:
            step: Step number, starting at 1.

        Returns:
            True at `validation_count` evenly spaced steps, including the last step.
        """
        return step * self.validation_count // self.step_count > (step - 1) * self.validation_count // self.step_count

    def is_logging_step(self, step: int) -> bool:
        """Check whether a log row is due.

        Args:
            step: Step number, starting at 1.

        Returns:
            True at validation steps, and at a fixed interval of at most 100 steps.
        """
        return self.is_validation_step(step) or step % min(100, 1 + self.step_count // 200) == 0


@dataclass(frozen=True)
class FitSummary:
    """The outcome of `fit_network`. Stored in run records.

    Attributes:
        best_step: Step of the selected weights.
        validation: Validation metrics at `best_step`.
        at_start: Metrics of the initial weights. Empty unless `Schedule.validate_at_start` is set.
        seconds: Wall time, including validation, summed over all invocations.
        cpu_seconds: CPU time, including validation, summed over all invocations.
    """

    best_step: int
    validation: Metrics
    at_start: Metrics
    seconds: float
    cpu_seconds: float


def fit_network(
    objective: Objective,
    schedule: Schedule,
    state_directory: Path,
    processes: TrainingProcesses,
    *,
    metrics_path: Path | None = None,
    task_title: str = "Training",
    progress: Progress = ignore_progress,
) -> FitSummary:
    """Train a network, resuming from saved state if there is any.

    On return, the main process's network has the best weights and is in `eval` mode.

    Args:
        objective: Network, data, loss and optimizer.
        schedule: Step count, learning rate schedule and validation frequency.
        state_directory: Directory of the resume state.
        processes: Processes that train together.
        metrics_path: JSON Lines file for the training log, or None to write no log.
        task_title: Task title for `progress`.
        progress: Receives the task title and the completed and total step counts.

    Returns:
        The best step, its metrics and the elapsed time, in every process.

    Raises:
        DmgbenchError: If the loss is not finite, the GPU runs out of memory, or the resume state is corrupt or cannot
            be written.
    """
    state = _TrainingState(objective, schedule, processes)
    state.restore(state_directory / STATE_FILE)
    progress(task_title, state.step, schedule.step_count)
    if schedule.validate_at_start and not state.step:
        state.append_log_row(None, run_validation=True)
    losses, last_save_time = [], time.monotonic()
    for batch in _iter_batches(objective, schedule, processes, state.step + 1):
        losses.append(state.run_step(batch))
        if schedule.is_logging_step(state.step):
            state.append_log_row(
                processes.reduce_mean(torch.stack(losses).mean()).item(), schedule.is_validation_step(state.step)
            )
            losses = []
            if processes.is_main and (
                schedule.is_validation_step(state.step) or time.monotonic() - last_save_time > SAVE_INTERVAL_SECONDS
            ):
                state.save(state_directory / STATE_FILE, metrics_path)
                last_save_time = time.monotonic()
        progress(task_title, state.step, schedule.step_count)
    summary = processes.broadcast(state.load_best_weights() if processes.is_main else None)
    assert summary is not None
    return summary


def _iter_batches(
    objective: Objective, schedule: Schedule, processes: TrainingProcesses, first_step: int
) -> Iterator[Any]:
    thread_count = min(MAX_LOADER_THREADS, count_usable_cores()) if processes.runtime.is_cuda else 1
    steps = range(first_step, schedule.step_count + 1)
    rngs = (np.random.default_rng([schedule.seed, step, processes.rank]) for step in steps)
    return map_with_prefetch(objective.load_batch, rngs, thread_count)


class _LossModule(nn.Module):
    """Wraps the loss for DistributedDataParallel, which must see the whole forward pass, including submodule calls."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.network, self.forward = objective.network, objective.compute_loss


def _create_ema_network(network: nn.Module, decay: float) -> AveragedModel:
    """Create a moving average of weights and batch norm statistics. Skips integer buffers, which rounding corrupts."""
    update_average = get_ema_multi_avg_fn(decay)

    def update_float_tensors(averaged_tensors: Any, current_tensors: Any, update_count: Any) -> None:
        if averaged_tensors[0].is_floating_point():
            update_average(averaged_tensors, current_tensors, update_count)

    return AveragedModel(network, multi_avg_fn=update_float_tensors, use_buffers=True).eval()


class _TrainingState:
    def __init__(self, objective: Objective, schedule: Schedule, processes: TrainingProcesses) -> None:
        self.objective, self.schedule, self.processes = objective, schedule, processes
        runtime = processes.runtime
        objective.network.to(runtime.device, memory_format=objective.memory_format)  # type: ignore[call-overload]
        objective.set_training_mode()
        self.loss_module = processes.wrap_data_parallel(_LossModule(objective))
        self.ema_network = _create_ema_network(objective.network, schedule.ema_decay)
        self.optimizer = objective.create_optimizer()
        self.peak_learning_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.stateful_objects: list[Any] = [objective.network, self.ema_network, self.optimizer, self.scaler]
        self.step, self.best_row_index = 0, -1
        self.best_state_dict: dict[str, Tensor] = {}
        self.log: list[dict[str, Any]] = []
        self.start_times = time.monotonic(), time.process_time()

    def run_step(self, batch: Any) -> Tensor:
        self.step += 1
        seed_sequence = np.random.SeedSequence([self.schedule.seed, self.step, self.processes.rank])
        torch.manual_seed(seed_sequence.generate_state(1)[0])
        for group, peak_learning_rate in zip(self.optimizer.param_groups, self.peak_learning_rates, strict=True):
            group["lr"] = peak_learning_rate * self.schedule.compute_learning_rate_factor(self.step)
        self.optimizer.zero_grad()
        try:
            with self.processes.runtime.autocast():
                loss = self.loss_module(batch)
            self.scaler.scale(loss).backward()
        except torch.OutOfMemoryError as error:
            raise DmgbenchError(
                "The GPU ran out of memory in a training step. Reduce the batch size or --crop."
            ) from error
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.parameters, self.schedule.max_gradient_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.ema_network.update_parameters(self.objective.network)
        return loss.detach().float()

    def append_log_row(self, loss: float | None, run_validation: bool) -> None:
        if loss is not None and not math.isfinite(loss):
            raise DmgbenchError(
                f"The loss is not finite at step {self.step}. Train again in fp32 or with a lower learning rate."
            )
        if not self.processes.is_main:
            return
        log_row = {"step": self.step, "loss": loss, "rate": self.optimizer.param_groups[0]["lr"] if self.step else 0}
        if run_validation:
            log_row["validation"] = self._run_validation()
        seconds, cpu_seconds = time.monotonic() - self.start_times[0], time.process_time() - self.start_times[1]
        self.log.append({**log_row, "seconds": round(seconds, 2), "cpu_seconds": round(cpu_seconds, 2)})

    def _run_validation(self) -> Metrics:
        network = self.ema_network.module
        with torch.no_grad():
            metrics = self.objective.validate(network)
        selection_score = metrics.get("quality", 0)
        if not self.best_state_dict or selection_score >= self.log[self.best_row_index]["validation"].get("quality", 0):
            self.best_state_dict = {name: value.to("cpu", copy=True) for name, value in network.state_dict().items()}
            self.best_row_index = len(self.log)
            self.objective.save_best_network(network, self.step)
        return metrics

    def load_best_weights(self) -> FitSummary:
        self.objective.network.eval().load_state_dict(self.best_state_dict)
        first_row, best_row, last_row = self.log[0], self.log[self.best_row_index], self.log[-1]
        initial_metrics = {} if first_row["step"] else first_row["validation"]
        return FitSummary(
            best_row["step"], best_row["validation"], initial_metrics, last_row["seconds"], last_row["cpu_seconds"]
        )

    def save(self, state_path: Path, metrics_path: Path | None) -> None:
        is_finished = self.step == self.schedule.step_count  # a finished run needs only the best weights
        state_dicts = [] if is_finished else [stateful_object.state_dict() for stateful_object in self.stateful_objects]
        if metrics_path:
            write_bytes(metrics_path, msgspec.json.Encoder().encode_lines(self.log))
        state_buffer = io.BytesIO()  # torch.save to a file would turn a full disk or Ctrl-C into a RuntimeError
        torch.save((state_dicts, self.step, self.best_row_index, self.best_state_dict, self.log), state_buffer)
        write_bytes(state_path, state_buffer.getvalue())

    def restore(self, state_path: Path) -> None:
        if saved_state := self.processes.broadcast(_read_state(state_path) if self.processes.is_main else None):
            state_dicts, self.step, self.best_row_index, self.best_state_dict, self.log = saved_state
            for stateful_object, state_dict in zip(self.stateful_objects, state_dicts, strict=False):
                stateful_object.load_state_dict(state_dict)
            last_row = self.log[-1]
            self.start_times = time.monotonic() - last_row["seconds"], time.process_time() - last_row["cpu_seconds"]


def _read_state(state_path: Path) -> Any:
    try:
        return torch.load(state_path, map_location="cpu", weights_only=True) if state_path.is_file() else None
    except Exception as error:  # a corrupt pickle can raise almost any exception type
        raise DmgbenchError(
            f"{state_path} is corrupt, so training cannot resume. Add --overwrite to restart."
        ) from error
