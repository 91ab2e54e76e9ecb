"""Strict loading of weight files, without unpickling code."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import build_read_error, check_accessible
from dmgbench.models.runtime.torch_pickle import ObjectStub, UnsupportedContentError, read_torch_checkpoint

WEIGHTS_FORMATS = "a readable torch.save or safetensors file"
STATE_DICT_KEYS = ("model_state_dict", "state_dict", "model", "model_state", "net", "network", "weights")
# Key prefixes added by DataParallel, Lightning and torch.compile. A submodule may be compiled separately.
_WRAPPER_PREFIX = re.compile(r"^(module|model)\.|\b_orig_mod\.")
_HINTS_BY_MAGIC_BYTES = {
    b"\x1f\x8b": "a gzip archive: unpack it first",
    b"<": "a web page: download it again",
    b"version https://git-lfs": "a Git LFS pointer: run `git lfs pull`",
    b"\x89HDF": "an HDF5 file, which Keras writes: export the network to ONNX",
}


def read_state_dict(weights_path: Path, expected_keys: Collection[str]) -> dict[str, Tensor]:
    """Read the state dict of a `torch.save` or safetensors file.

    Args:
        weights_path: File whose format is detected from its content.
        expected_keys: Keys of the target network. Wrapper prefixes are stripped from a key until it matches one.

    Returns:
        The tensors by normalized key.

    Raises:
        DmgbenchError: If the file is missing or invalid, requires unpickling code, or has no unambiguous state dict.
    """
    state_dict = _find_state_dict(_deserialize_weights(weights_path), weights_path)
    normalized_state_dict = {
        _strip_wrapper_prefixes(name, expected_keys): tensor for name, tensor in state_dict.items()
    }
    if len(normalized_state_dict) < len(state_dict):
        raise DmgbenchError(
            f"{weights_path} contains a tensor twice, under two prefixes. Save the state_dict() of one network."
        )
    return normalized_state_dict


def _deserialize_weights(weights_path: Path) -> object:
    if not weights_path.is_file():
        check_accessible(weights_path)
        raise DmgbenchError(f"There is no weights file {weights_path}. Check the path.")
    try:
        return (
            safetensors.torch.load_file(weights_path)
            if is_safetensors_file(weights_path)
            else read_torch_checkpoint(weights_path)
        )
    except UnsupportedContentError as error:
        raise DmgbenchError(f"{weights_path} is not {WEIGHTS_FORMATS}. {error}.") from error
    except PermissionError as error:
        raise build_read_error(error) from error
    except Exception as error:  # a corrupt pickle can raise almost any exception
        raise build_format_error(weights_path, WEIGHTS_FORMATS) from error


def is_safetensors_file(path: Path) -> bool:
    """Identify a safetensors file by its content, which is an 8-byte length followed by a JSON object.

    Args:
        path: Path to test, with any suffix.

    Returns:
        False if the file has another format or cannot be read.
    """
    with suppress(OSError), path.open("rb") as file:
        return file.read(9)[8:] == b"{"
    return False


def _find_state_dict(payload: Any, weights_path: Path) -> Mapping[str, Tensor]:
    """Return the state dict at the top level, under one of `STATE_DICT_KEYS`, or under the only key that has one."""
    if _is_state_dict(payload):
        return payload
    candidate_keys = (
        [key for key, value in payload.items() if _is_state_dict(value)] if isinstance(payload, Mapping) else []
    )
    if standard_keys := [key for key in STATE_DICT_KEYS if key in candidate_keys]:
        return payload[standard_keys[0]]
    if not candidate_keys and (stub := _find_pickled_object(payload)) is not None:
        raise DmgbenchError(
            f"{weights_path} contains a pickled {stub.pickled_name}, which could execute arbitrary code when loaded. "
            "Save the tensors alone: torch.save(network.state_dict(), FILE)."
        )
    if len(candidate_keys) != 1:
        content_description = f"tensors under each of {candidate_keys}" if candidate_keys else "no state dict"
        raise DmgbenchError(
            f"{weights_path} has {content_description}. Save the network's state_dict() alone, or under 'state_dict'."
        )
    return payload[candidate_keys[0]]


def _find_pickled_object(payload: Any) -> ObjectStub | None:
    """Return the `ObjectStub` in `payload` that replaces the state dict or one of its tensors, or None."""
    if isinstance(payload, ObjectStub):
        return payload
    if not isinstance(payload, Mapping):
        return None
    content = next((payload[key] for key in STATE_DICT_KEYS if key in payload), payload)
    values = content.values() if isinstance(content, Mapping) else ()
    return next((value for value in (content, *values) if isinstance(value, ObjectStub)), None)


def _is_state_dict(payload: object) -> bool:
    entries = payload.items() if isinstance(payload, Mapping) else ()
    return bool(entries) and all(isinstance(name, str) and isinstance(value, Tensor) for name, value in entries)


def _strip_wrapper_prefixes(key: str, expected_keys: Collection[str]) -> str:
    while key not in expected_keys and _WRAPPER_PREFIX.search(key):
        key = _WRAPPER_PREFIX.sub("", key, count=1)
    return key


def build_format_error(path: Path, expected_format: str) -> DmgbenchError:
    """Build the error for a file in the wrong format, with a hint based on its magic bytes.

    Args:
        path: Existing file.
        expected_format: Noun phrase that describes the expected format.

    Returns:
        The error, for the caller to raise.
    """
    with path.open("rb") as file:
        header = file.read(max(map(len, _HINTS_BY_MAGIC_BYTES)))
    default_hint = "It is truncated or in another format: download or save it again"
    cause = next(
        (f"It looks like {hint}" for magic, hint in _HINTS_BY_MAGIC_BYTES.items() if header.startswith(magic)),
        default_hint,
    )
    return DmgbenchError(f"{path} is not {expected_format}. {cause}.")


def load_weights(network: nn.Module, weights_path: Path, model_name: str) -> None:
    """Load a weights file into a network.

    Args:
        network: Network to modify in place.
        weights_path: A `torch.save` or safetensors file.
        model_name: Model name for error messages.

    Raises:
        DmgbenchError: If the file is invalid or its tensors do not match the network.
    """
    load_state_dict_strictly(network, read_state_dict(weights_path, network.state_dict()), model_name, weights_path)


def load_state_dict_strictly(
    network: nn.Module, state_dict: Mapping[str, Tensor], model_name: str, weights_path: Path
) -> None:
    """Validate a state dict and load it into a network.

    Args:
        network: Network to modify in place.
        state_dict: Tensors to load.
        model_name: Model name for error messages.
        weights_path: Source file, for error messages.

    Raises:
        DmgbenchError: If a tensor is missing, unexpected or of the wrong shape.
    """
    validate_state_dict(
        {name: tensor.shape for name, tensor in network.state_dict().items()}, state_dict, model_name, weights_path
    )
    network.load_state_dict(state_dict)


def validate_state_dict(
    expected_shapes: Mapping[str, torch.Size], state_dict: Mapping[str, Tensor], model_name: str, weights_path: Path
) -> None:
    """Validate the keys and shapes of a state dict.

    `num_batches_tracked` buffers may be absent, because inference does not use them and old files lack them.

    Args:
        expected_shapes: Required shape for each key.
        state_dict: Tensors to validate.
        model_name: Model name for error messages.
        weights_path: Source file, for error messages.

    Raises:
        DmgbenchError: If a tensor is missing, unexpected or of the wrong shape. The message lists the first five.
    """
    mismatches = [
        f"{name} is missing" for name in expected_shapes if name not in state_dict and "num_batches_tracked" not in name
    ]
    for name, tensor in state_dict.items():
        if name not in expected_shapes:
            mismatches.append(f"{name} is extra")
        elif tensor.shape != expected_shapes[name]:
            mismatches.append(f"{name} has shape {list(tensor.shape)}, not {list(expected_shapes[name])}")
    if mismatches:
        overflow_suffix = f"; and {len(mismatches) - 5} more" if len(mismatches) > 5 else ""
        raise DmgbenchError(
            f"{weights_path} does not match {model_name}: {'; '.join(mismatches[:5])}{overflow_suffix}. "
            "Specify weights for that model."
        )
