"""Loading TorchScript and `torch.export` files."""

import os
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import torch
from msgspec.structs import replace
from torch import nn

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import compute_sha256
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.models.external.described_model import translate_errors
from dmgbench.models.external.description import Description, read_description
from dmgbench.models.external.torch_network import DescribedTorchModel
from dmgbench.models.runtime.devices import select_runtime
from dmgbench.models.runtime.weight_files import build_format_error

SUPPORTED_FORMATS = "a TorchScript, torch.export or ONNX model"
EXPORTED_PROGRAM_MEMBERS = {"archive_format", "serialized_exported_program.json"}  # torch >= 2.8 and < 2.8
UNSAFE_MEMBER_MARKERS = ("custom_obj_", "opaque_obj_", "aotinductor")


def load_torch_file(model_path: Path, spec: ModelSpec) -> DescribedTorchModel:
    """Load a TorchScript or `torch.export` file.

    Args:
        model_path: Model file, with a TOML description of the same base name.
        spec: Device, precision and weights selected by the caller.

    Returns:
        The inference model.

    Raises:
        DmgbenchError: If the file or its description is invalid, or the file contains pickled objects or compiled code,
            or was exported in training mode.
    """
    # The constants of a traced graph keep their dtype, so 16-bit precision is used only on request.
    spec = replace(spec, precision="fp32") if spec.precision in ("auto", "float") else spec
    member_paths = _list_archive_members(model_path)
    member_names = {member_path.rpartition("/")[2] for member_path in member_paths}
    if not member_names & {"constants.pkl", *EXPORTED_PROGRAM_MEMBERS}:
        raise DmgbenchError(
            f"{model_path} is not {SUPPORTED_FORMATS}. "
            "A file from torch.save cannot run by itself: save the network with "
            "torch.export.save, or pass its code as package.module:callable and this file with --weights."
        )
    if any(marker in member_path.lower() for member_path in member_paths for marker in UNSAFE_MEMBER_MARKERS):
        raise DmgbenchError(f"{model_path} contains pickled objects or compiled code. Export the network without them.")
    description = read_description(model_path)
    device = select_runtime(spec.device, spec.precision).device
    with translate_errors(
        f"torch {torch.__version__} cannot load {model_path}", "Export it again with this torch, or as ONNX"
    ):
        if member_names & EXPORTED_PROGRAM_MEMBERS:
            network, description = _load_exported_program(model_path, description, device)
        else:
            network = _load_torchscript(model_path, device)
    model = DescribedTorchModel(network, description, spec, str(model_path), compute_sha256(model_path))
    network.to(model.runtime.dtype)
    model.detect_crop()
    return model


def _list_archive_members(model_path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(model_path) as archive:
            return archive.namelist()
    except zipfile.BadZipFile as error:
        raise build_format_error(model_path, SUPPORTED_FORMATS) from error


def _load_torchscript(model_path: Path, device: torch.device) -> nn.Module:
    from torch.jit._serialization import load  # torch 2.16 removed the public alias `torch.jit.load`

    with warnings.catch_warnings(action="ignore"):  # suppresses the TorchScript deprecation warning
        return load(model_path, map_location=device).eval()


def _load_exported_program(
    model_path: Path, description: Description, device: torch.device
) -> tuple[nn.Module, Description]:
    from torch.export.passes import move_to_device_pass

    # Without this variable, torch.export.load unpickles non-tensor objects without restriction.
    with mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"), model_path.open("rb") as file:
        program = torch.export.load(file)
    if any(_is_training_node(node) for node in program.graph.nodes):
        raise DmgbenchError(
            f"{model_path} was exported in training mode. Call .eval() on the network and export it again."
        )
    first_input = next(node for node in program.graph.nodes if node.name == program.graph_signature.user_inputs[0])
    height, width = (
        dimension if isinstance(dimension, int) else None for dimension in first_input.meta["val"].shape[-2:]
    )
    return move_to_device_pass(program, device).module(), description.apply_fixed_size(height, width, model_path)


def _is_training_node(node: torch.fx.Node) -> bool:
    """Return whether a dropout or batch norm node was recorded in training mode, which `eval` cannot change."""
    argument_names = [argument.name for argument in getattr(getattr(node.target, "_schema", None), "arguments", ())]
    arguments_by_name = dict(zip(argument_names, node.args, strict=False))
    return arguments_by_name.get("train") is True or (
        arguments_by_name.get("training") is True and arguments_by_name.get("running_mean") is not None
    )
