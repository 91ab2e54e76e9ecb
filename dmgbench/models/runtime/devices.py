"""Selection of the torch device and precision."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.hardware import disable_malloc_trimming, get_nvml_handles, list_visible_gpus, parse_gpu_index
from dmgbench.models.runtime.transfers import wait_for_stream

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
MAXWELL_CAPABILITY = (5, 0)  # oldest compute capability that cuDNN 9 has kernels for
VOLTA_CAPABILITY = (7, 0)  # oldest compute capability with tensor cores and torch.compile support
TURING_CAPABILITY = (7, 5)  # oldest compute capability that CUDA 13 supports


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    warnings: tuple[str, ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def synchronize(self) -> None:
        """Wait for the current compute stream, but not for copies on other streams."""
        if self.is_cuda:
            wait_for_stream(torch.cuda.current_stream(self.device))
        elif self.device.type == "mps":
            torch.mps.synchronize()

    def autocast(self) -> torch.autocast:
        """Return an autocast context for this precision. It is disabled for fp32."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.precision != "fp32")


def select_runtime(device: str = "auto", precision: str = "auto") -> Runtime:
    """Select the device and precision, and configure torch for them.

    Args:
        device: `cpu`, `cuda`, `cuda:N`, `mps`, or `auto` for CUDA if it is available.
        precision: A key of `DTYPES`, or `auto` or `float` for 16 bits if the hardware supports them natively.

    Returns:
        The selected runtime.

    Raises:
        DmgbenchError: If the device is unavailable or the precision is unsupported.
    """
    selected_device = _select_device(device)
    if precision in ("auto", "float"):
        precision = _get_native_precision(selected_device)
    if precision not in DTYPES:
        raise DmgbenchError(
            f"Cannot run in {precision} here: only `fast` and `slim`, uncompiled on a CPU, support int8. "
            f"Choose auto, {', '.join(DTYPES)}."
        )
    if selected_device.type == "cpu":
        disable_malloc_trimming()
    elif precision == "fp32":
        torch.backends.cudnn.allow_tf32 = False  # TF32 convolutions keep only 10 mantissa bits
    if selected_device.type == "cuda" and torch.cuda.get_device_capability(selected_device) < MAXWELL_CAPABILITY:
        torch.backends.cudnn.enabled = False
        return Runtime(selected_device, precision, ("cuDNN is disabled because it has no kernels for this GPU.",))
    return Runtime(selected_device, precision)


def _select_device(device_name: str) -> torch.device:
    gpu_index = parse_gpu_index(device_name)
    if device_name == "cpu":
        return torch.device("cpu")
    if device_name == "mps":
        if not torch.backends.mps.is_available():
            raise DmgbenchError("There is no device mps: it requires a Mac with Apple silicon. Use --device cpu.")
        return torch.device(device_name)
    # `device_count` also counts GPUs that the driver is too old to initialize.
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpu_count and torch.version.cuda and list_visible_gpus():
        raise _build_driver_error()
    if not gpu_count and device_name == "auto":
        return torch.device("cpu")
    if gpu_index >= gpu_count:
        raise DmgbenchError(
            f"There is no device {device_name}: torch {torch.__version__} detects {gpu_count} GPUs. "
            "Use --device cpu, or check the driver with nvidia-smi and install a CUDA build of torch."
        )
    check_kernel_support(
        torch.cuda.get_device_name(gpu_index), torch.cuda.get_device_capability(gpu_index), torch.cuda.get_arch_list()
    )
    return torch.device("cuda", gpu_index)


def _build_driver_error() -> DmgbenchError:
    """Build the error for a GPU that torch cannot initialize, such as a K80, whose last driver predates CUDA 12."""
    import pynvml

    gpu_handle = get_nvml_handles()[0]
    capability = pynvml.nvmlDeviceGetCudaComputeCapability(gpu_handle)
    fix_hint = (
        f"install {format_torch_install_hint(capability)}" if capability < TURING_CAPABILITY else "update the driver."
    )
    return DmgbenchError(
        f"torch {torch.__version__} cannot initialize the {pynvml.nvmlDeviceGetName(gpu_handle)} "
        f"with driver {pynvml.nvmlSystemGetDriverVersion()}. Use --device cpu, or {fix_hint}"
    )


def check_kernel_support(gpu_name: str, capability: tuple[int, int], architectures: Sequence[str]) -> None:
    """Check that this torch build has kernels for a GPU, before the first convolution fails on it.

    Args:
        gpu_name: GPU name for the error message.
        capability: Compute capability as (major, minor).
        architectures: Targets of the torch build, from `torch.cuda.get_arch_list()`.

    Raises:
        DmgbenchError: If no target is compatible with the GPU.
    """
    for code_type, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        # Binaries run on later GPUs of the same major version; PTX is compiled for any later GPU.
        if (int(major), int(minor)) <= capability and (code_type == "compute" or int(major) == capability[0]):
            return
    raise DmgbenchError(
        f"torch {torch.__version__} has no kernels for the {gpu_name} "
        f"(compute capability {capability[0]}.{capability[1]}). "
        f"Use --device cpu, or install {format_torch_install_hint(capability)}"
    )


def format_torch_install_hint(capability: tuple[int, int]) -> str:
    """Describe the latest torch build that has kernels for a GPU.

    Args:
        capability: Compute capability as (major, minor).

    Returns:
        A phrase that follows "install" in an error message.
    """
    if capability >= TURING_CAPABILITY:
        return "the newest CUDA build of torch"
    torch_pin, vision_pin, cuda_tag = (
        ("2.7.1", "0.22.1", "cu118") if capability < MAXWELL_CAPABILITY else ("2.14.*", "0.29.*", "cu126")
    )
    requirement_specifiers = f'"torch=={torch_pin}" "torchvision=={vision_pin}"'
    return f"the last compatible torch with: pip install --force-reinstall {requirement_specifiers} --index-url https://download.pytorch.org/whl/{cuda_tag}"


def _get_native_precision(device: torch.device) -> str:
    if device.type == "mps":
        return "fp16"
    if device.type == "cuda":
        return "fp16" if torch.cuda.get_device_capability(device) >= VOLTA_CAPABILITY else "fp32"
    # Emulated bf16 is slower than fp32, so oneDNN's support check, which includes emulation, is unsuitable.
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
