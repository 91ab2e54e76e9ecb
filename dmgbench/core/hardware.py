"""CPU and GPU detection that does not import torch."""

import ctypes
import os
import platform
import re
import runpy
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any

from dmgbench.core.errors import DmgbenchError

CGROUP_ROOT, PROCESS_CGROUP_FILE = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
GC_THRESHOLD = 100_000  # at the default threshold, garbage collection takes 20% of the polygon processing time
ALL_GPUS = "cuda:all"


def count_usable_cores() -> int:
    """Count the CPU cores that this process can use.

    Returns:
        The minimum of the visible core count and the cgroup CPU quotas, which may be much lower in a container.
    """
    visible_core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([visible_core_count, *_read_cpu_quotas()])


def get_available_memory_bytes() -> int:
    """Return the memory that new processes can use: the machine's available memory, or a lower cgroup limit."""
    import psutil

    memory_limits = _read_cgroup_values(["memory.limit_in_bytes"], ["memory.max"])
    return min([psutil.virtual_memory().available, *(int(limit) for [limit] in memory_limits if limit.isdigit())])


@cache
def _read_cpu_quotas() -> list[int]:
    """Read the cgroup CPU quotas of this process, each rounded up to a core count."""
    quotas = _read_cgroup_values(["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return [-(-int(quota) // int(period)) for quota, period in quotas if quota.isdigit()]


def _read_cgroup_values(v1_file_names: list[str], v2_file_names: list[str]) -> Iterator[list[str]]:
    """Yield the tokens of `v1_file_names` or `v2_file_names` for this process's cgroup and each of its ancestors."""
    for line in PROCESS_CGROUP_FILE.read_text().splitlines() if PROCESS_CGROUP_FILE.exists() else []:
        _, controllers, cgroup_path = line.split(":", 2)
        for ancestor in (Path(cgroup_path), *Path(cgroup_path).parents):
            directory = CGROUP_ROOT / controllers / str(ancestor).lstrip("/")
            file_paths = [directory / name for name in (v1_file_names if controllers else v2_file_names)]
            if file_paths[0].exists():
                yield " ".join(file_path.read_text() for file_path in file_paths).split()


def parse_gpu_index(device: str) -> int:
    """Validate a device name and extract its GPU index.

    Args:
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".

    Returns:
        N for "cuda:N", otherwise 0.

    Raises:
        DmgbenchError: If `device` is not one of these names.
    """
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise DmgbenchError(
            f"Unknown device {device!r}. Use auto, cpu, cuda, cuda:N or mps; for inference also {ALL_GPUS}."
        )
    return int(device.partition(":")[2] or 0)


def get_nvml_handles() -> list[Any]:
    """Return an NVML handle for each NVIDIA GPU, or an empty list if NVML is unavailable."""
    import pynvml

    try:
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:  # no driver or no GPU
        return []


def list_visible_gpus() -> list[str]:
    """List the GPUs that are visible to CUDA.

    Returns:
        For each device `cuda:N`, in order, the `CUDA_VISIBLE_DEVICES` value that selects only that device.
    """
    gpu_count = len(get_nvml_handles())
    device_list = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count))))
    # CUDA stops parsing at the first invalid entry, so "none" and "-1" disable every GPU.
    gpu_ids = takewhile(
        lambda gpu_id: gpu_id.startswith(("GPU-", "MIG-")) or (gpu_id.isdigit() and int(gpu_id) < gpu_count),
        map(str.strip, device_list.split(",")),
    )
    return list(gpu_ids) if gpu_count else []


def has_torch_cuda_build() -> bool:
    """Return whether the installed torch was built with CUDA, according to its `version.py`."""
    torch_spec = find_spec("torch")
    return bool(
        torch_spec
        and torch_spec.origin
        and runpy.run_path(str(Path(torch_spec.origin).with_name("version.py")))["cuda"]
    )


def get_idle_gpu_warnings(requested_device: str, selected_device: str) -> list[str]:
    """Return a warning if a GPU is unused because torch was built without CUDA.

    Args:
        requested_device: The device name that the user specified.
        selected_device: The device that the model runs on.

    Returns:
        A list with one warning, or an empty list.
    """
    if requested_device == "auto" and selected_device == "cpu" and list_visible_gpus() and not has_torch_cuda_build():
        return ["The GPU is idle because torch was built without CUDA. Install a CUDA build: see docs/gpu.md."]
    return []


@cache
def disable_malloc_trimming() -> None:
    """Stop glibc from unmapping freed tensors, because the resulting page faults can triple the forward pass time."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
