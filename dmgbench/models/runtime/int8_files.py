"""Selection and reading of the `.int8` file that `quantise` writes next to a weights file."""

import shlex
from collections.abc import Callable
from pathlib import Path

import msgspec

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.hardware import has_torch_cuda_build, list_visible_gpus
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.models.runtime.onnx_session import is_int8_faster_than_float


def get_int8_path(checkpoint_path: Path) -> Path:
    """Return the path of a checkpoint's int8 file.

    Args:
        checkpoint_path: Path of the float checkpoint.

    Returns:
        The same path with the suffix `.int8`.
    """
    return checkpoint_path.with_suffix(".int8")


def read_selected_int8_file[Int8Content](
    spec: ModelSpec,
    checkpoint_path: Path,
    content_type: type[Int8Content],
    is_current: Callable[[Int8Content], bool],
) -> Int8Content | None:
    """Read a checkpoint's int8 file if int8 was requested, or if it is available and is the fastest option.

    Args:
        spec: Device, precision and weights selected by the caller.
        checkpoint_path: Path of the float weights.
        content_type: The type to decode the MessagePack file as.
        is_current: Returns whether the content was quantized from the current weights and code.

    Returns:
        The content, or None if the float weights should be loaded instead.

    Raises:
        DmgbenchError: If int8 was requested but the int8 file is missing, unreadable or outdated.
    """
    if spec.compile or spec.device not in ("auto", "cpu") or not checkpoint_path.is_file():
        return None
    uses_cpu = spec.device == "cpu" or not (list_visible_gpus() and has_torch_cuda_build())
    is_auto_selected = spec.precision == "auto" and uses_cpu and is_int8_faster_than_float()
    if not is_auto_selected and spec.precision != "int8":
        return None
    try:
        if is_current(
            content := msgspec.msgpack.decode(get_int8_path(checkpoint_path).read_bytes(), type=content_type)
        ):
            return content
        failure_reason = "was made from other weights or code"
    except FileNotFoundError:
        failure_reason = "does not exist"
    except (OSError, msgspec.DecodeError):
        failure_reason = "cannot be read"
    if is_auto_selected:
        return None
    cli_arguments = ["--model", spec.model, "--weights", spec.weights] if spec.weights else [str(checkpoint_path)]
    raise DmgbenchError(
        f"{get_int8_path(checkpoint_path)} {failure_reason}. "
        f"Create it with `dmgbench quantise {shlex.join(cli_arguments)} DATA`, or use --precision float."
    )
