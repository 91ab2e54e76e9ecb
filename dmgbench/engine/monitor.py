"""Hardware description, and resource monitoring of timed runs."""

import platform
import re
import statistics
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil
import pynvml

from dmgbench.core.hardware import count_usable_cores, get_nvml_handles
from dmgbench.results.base import Gpu, Hardware
from dmgbench.results.speed import ResourceUsage

SAMPLE_INTERVAL_S = 0.1
# Inductor starts one idle process with this name per core. These processes are excluded from the memory measurement.
COMPILE_WORKER_NAME = "compile_worker"


def describe_hardware() -> Hardware:
    """Return the CPU, memory, operating system and NVIDIA GPUs of this machine."""
    gpus = []
    for handle in get_nvml_handles():
        with suppress(pynvml.NVMLError):  # a partitioned GPU may deny the memory query
            memory_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).total
            gpus.append(Gpu(pynvml.nvmlDeviceGetName(handle), memory_bytes, pynvml.nvmlSystemGetDriverVersion()))
    return Hardware(_read_cpu_name(), count_usable_cores(), psutil.virtual_memory().total, platform.platform(), gpus)


def _read_cpu_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo_path.read_text()) if cpuinfo_path.exists() else None
    return match[1] if match else platform.processor() or platform.machine()


class ResourceMonitor:
    """A context manager that samples the resource usage of this process, its children and one GPU.

    GPU measurements cover the whole device, including other processes.

    Args:
        gpu_uuid: The GPU to monitor, if any. A UUID is required because NVML and CUDA indices differ.
        include_self: Whether to count the memory of this process as well as that of its children.

    Attributes:
        usage: The measurements, which are set on exit.
    """

    def __init__(self, gpu_uuid: str | None = None, include_self: bool = True) -> None:
        self._include_self = include_self
        self._gpu_handle = None
        if gpu_uuid:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._gpu_handle = pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid)
        self._samples: list[tuple[int, int | None, float | None, float | None]] = []
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_sampling_loop, daemon=True)
        self.usage = ResourceUsage()

    def __enter__(self) -> Self:
        self._start_time_and_energy = time.perf_counter(), self._query_gpu(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        elapsed_seconds, end_energy_millijoules = (
            time.perf_counter() - self._start_time_and_energy[0],
            self._query_gpu(pynvml.nvmlDeviceGetTotalEnergyConsumption),
        )
        self._stop_event.set()
        self._thread.join()
        self._record_sample()
        memory_samples, gpu_memory_samples, utilization_samples, power_samples = (
            [value for value in column if value is not None] for column in zip(*self._samples, strict=True)
        )
        if end_energy_millijoules is not None and end_energy_millijoules > self._start_time_and_energy[1]:
            # The V100 and later GPUs have an energy counter.
            power_samples = [(end_energy_millijoules - self._start_time_and_energy[1]) / elapsed_seconds]
        self.usage = ResourceUsage(
            peak_memory_bytes=max(memory_samples),
            peak_gpu_bytes=max(gpu_memory_samples, default=None),
            gpu_utilisation=statistics.mean(utilization_samples) / 100 if utilization_samples else None,
            gpu_watts=statistics.mean(power_samples) / 1000 if power_samples else None,
        )

    def _run_sampling_loop(self) -> None:
        while not self._stop_event.wait(SAMPLE_INTERVAL_S):
            self._record_sample()

    def _record_sample(self) -> None:
        resident_bytes, process = 0, psutil.Process()
        for monitored_process in [process] * self._include_self + process.children(recursive=True):
            with suppress(psutil.Error):
                if not any(COMPILE_WORKER_NAME in argument for argument in monitored_process.cmdline()):
                    resident_bytes += monitored_process.memory_info().rss
        memory_info, utilization = (
            self._query_gpu(pynvml.nvmlDeviceGetMemoryInfo),
            self._query_gpu(pynvml.nvmlDeviceGetUtilizationRates),
        )
        self._samples.append(
            (
                resident_bytes,
                memory_info and memory_info.used,
                utilization and utilization.gpu,
                self._query_gpu(pynvml.nvmlDeviceGetPowerUsage),
            )
        )

    def _query_gpu(self, nvml_function: Any) -> Any:
        with suppress(pynvml.NVMLError):  # some GPUs do not support every query
            return None if self._gpu_handle is None else nvml_function(self._gpu_handle)
        return None
