"""Process group setup for training, either in one process or under `torchrun`."""

import atexit
import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from dmgbench.models.runtime.devices import Runtime, select_runtime

AMPERE_COMPUTE_CAPABILITY = (8, 0)  # the first GPUs with bf16, which needs no loss scaling
PROCESS_GROUP_TIMEOUT = timedelta(hours=2)  # the other processes block while the main process validates


@dataclass(frozen=True)
class TrainingProcesses:
    """The current process's device and its rank among the processes that train one model."""

    runtime: Runtime
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0. Only rank 0 validates and writes, so no shared file system is needed."""
        return self.rank == 0

    def broadcast[Value](self, value: Value) -> Value:
        """Send a value from the main process to every process.

        Args:
            value: Picklable value. Ignored outside the main process.

        Returns:
            The main process's `value`.
        """
        objects = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects, 0)
        return objects[0]

    def reduce_mean(self, tensor: Tensor) -> Tensor:
        """Average a tensor over all processes.

        Args:
            tensor: This process's tensor. It is overwritten with the sum.

        Returns:
            The element-wise mean.
        """
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor / self.world_size

    def wrap_data_parallel(self, module: nn.Module) -> nn.Module:
        """Wrap a module so that all processes start from the main process's weights and average their gradients.

        Args:
            module: Module to train.

        Returns:
            A `DistributedDataParallel` wrapper, or `module` itself if there is one process.
        """
        if self.world_size == 1:
            return module
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)


def initialize_processes(device: str = "auto", precision: str = "auto") -> TrainingProcesses:
    """Select the device and precision, and join the process group if started by `torchrun`.

    Args:
        device: Device name. Under `torchrun`, "auto" and "cuda" select the GPU of the local rank.
        precision: Precision name. "auto" selects bf16 on Ampere and later GPUs.

    Returns:
        The current process's runtime, rank and world size.

    Raises:
        DmgbenchError: If the device or precision is not available.
    """
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1 and device in ("auto", "cuda") and torch.cuda.is_available():
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    runtime = select_runtime(device, precision)
    if runtime.is_cuda:
        torch.cuda.set_device(runtime.device)
        torch.backends.cudnn.benchmark = True  # every step has the same shapes
        if precision == "auto" and torch.cuda.get_device_capability(runtime.device) >= AMPERE_COMPUTE_CAPABILITY:
            runtime = Runtime(runtime.device, "bf16")
    if world_size == 1:
        return TrainingProcesses(runtime)
    if not distributed.is_initialized():
        distributed.init_process_group("nccl" if runtime.is_cuda else "gloo", timeout=PROCESS_GROUP_TIMEOUT)
        atexit.register(distributed.destroy_process_group)
    return TrainingProcesses(runtime, distributed.get_rank(), world_size)
