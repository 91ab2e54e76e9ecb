"""Checkpoints: safetensors files with a network's weights, architecture, training configuration and tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import nn

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import check_accessible, write_bytes
from dmgbench.models.runtime.weight_files import build_format_error, load_state_dict_strictly

FORMAT_VERSION = 1
type Options = dict[str, Any]  # JSON-serializable constructor arguments of a network


@dataclass(frozen=True)
class Checkpoint:
    architecture: str
    network: nn.Module
    options: Options
    training_tiles: frozenset[str]  # all tiles whose labels were used to train or select the weights
    recipe: dict[str, Any]  # training configuration
    licence: str = ""


def read_checkpoint_file(checkpoint_path: Path, build_network: Callable[[str, Options], nn.Module]) -> Checkpoint:
    """Read a checkpoint file and load its weights into a new network.

    Args:
        checkpoint_path: Safetensors file.
        build_network: Builds the network from the stored architecture name and options, or raises to reject them.

    Returns:
        The checkpoint, with its network in evaluation mode.

    Raises:
        DmgbenchError: If the file is missing, invalid or in a newer format, or its tensors do not match the network.
    """
    metadata = read_checkpoint_metadata(checkpoint_path)
    try:
        if int(metadata.get("dmgbench_format", 1)) > FORMAT_VERSION:
            raise DmgbenchError(f"{checkpoint_path} was written by a newer dmgbench. Upgrade to read it.")
        options, training_config = (
            msgspec.json.decode(metadata.get(key, "{}"), type=dict) for key in ("options", "recipe")
        )
        if "segmenter" in metadata:  # land-cover metadata written by 0.1.0
            metadata["architecture"], options = metadata["segmenter"], {"backbone": metadata["backbone"]}
        training_tiles = msgspec.json.decode(metadata["training_tiles"], type=frozenset[str])
        network = build_network(metadata["architecture"], options)
    except (KeyError, TypeError, ValueError, RuntimeError, msgspec.DecodeError) as error:
        raise DmgbenchError(
            f"{checkpoint_path} has no valid dmgbench architecture and training metadata ({error}). "
            "Specify a file written by `dmgbench train`."
        ) from error
    load_state_dict_strictly(
        network, safetensors.torch.load_file(checkpoint_path), metadata["architecture"], checkpoint_path
    )
    return Checkpoint(
        metadata["architecture"], network.eval(), options, training_tiles, training_config, metadata.get("licence", "")
    )


def read_checkpoint_metadata(checkpoint_path: Path) -> dict[str, str]:
    """Read the metadata of a safetensors file without loading its tensors.

    Args:
        checkpoint_path: Safetensors file.

    Returns:
        The metadata, which may be empty.

    Raises:
        DmgbenchError: If the file is missing, inaccessible or not in safetensors format.
    """
    if not checkpoint_path.is_file():
        check_accessible(checkpoint_path)
        raise DmgbenchError(f"There is no checkpoint {checkpoint_path}. Check the path.")
    try:
        with safe_open(checkpoint_path, "pt") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise build_format_error(checkpoint_path, "a safetensors checkpoint") from error


def write_checkpoint(checkpoint: Checkpoint, checkpoint_path: Path) -> None:
    """Write a checkpoint atomically.

    Args:
        checkpoint: Network and training metadata.
        checkpoint_path: Destination safetensors file.
    """
    metadata = {
        "dmgbench_format": str(FORMAT_VERSION),
        "architecture": checkpoint.architecture,
        "licence": checkpoint.licence,
        "options": msgspec.json.encode(checkpoint.options).decode(),
        "recipe": msgspec.json.encode(checkpoint.recipe).decode(),
        "training_tiles": msgspec.json.encode(sorted(checkpoint.training_tiles)).decode(),
    }
    # Clone because safetensors rejects tensors that share memory, such as those of a tied encoder.
    state_dict = {name: tensor.cpu().contiguous().clone() for name, tensor in checkpoint.network.state_dict().items()}
    write_bytes(checkpoint_path, safetensors.torch.save(state_dict, metadata))
