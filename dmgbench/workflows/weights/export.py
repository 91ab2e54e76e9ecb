"""Export of a built-in model, a checkpoint or a user's network to a self-describing ONNX file."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import torch

from dmgbench.core.errors import DmgbenchError, build_missing_extra_error
from dmgbench.core.files import check_writable
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.core.output_files import write_output_file
from dmgbench.models.catalog import BUILT_IN_CHECKPOINTS, is_callable_reference, load_architecture
from dmgbench.models.checkpoint import Checkpoint
from dmgbench.models.checkpoint_model import build_checkpoint_model, read_named_checkpoint
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.external.conversion import load_float_network, trace_described_model
from dmgbench.models.external.description import ONNX_METADATA_KEY, Description, read_description
from dmgbench.models.external.settings import TrainingData
from dmgbench.models.output_roles import OutputRole
from dmgbench.models.runtime.onnx_graph import trace_to_onnx


def export_onnx(name: str | Path, path: str | Path, *, weights: str | Path | None = None) -> None:
    """Export a model to ONNX.

    The graph takes one image pair. Its description is embedded as metadata, so it needs no TOML file.

    Args:
        name: Built-in model name, path of a `.safetensors` checkpoint written by `train`, or a
            `package.module:callable` that builds a torch module.
        path: Output file, with the extension `.onnx`.
        weights: Weights file for a built-in model or a callable.

    Raises:
        DmgbenchError: If the model cannot be exported, the `onnx` extra is not installed, or `path` has another
            extension, is not writable or has a different description in a `.toml` file of the same name.
    """
    name, path = str(name), Path(path)
    if not (name in BUILT_IN_CHECKPOINTS or is_callable_reference(name) or Path(name).suffix.lower() == ".safetensors"):
        raise DmgbenchError(
            f"{name} cannot be exported. Use {', '.join(BUILT_IN_CHECKPOINTS)}, a checkpoint from `dmgbench train`, "
            "or --model package.module:Net --weights FILE."
        )
    if path.suffix.lower() != ".onnx":
        raise DmgbenchError(f"{path} would not be recognised as a model. Specify a path that ends in .onnx.")
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise build_missing_extra_error("Export", "onnx")
    check_writable(path)
    graph, description = (
        trace_described_model(load_float_network(name, weights))
        if is_callable_reference(name)
        else _trace_checkpoint(read_named_checkpoint(name, weights))
    )
    if path.with_suffix(".toml").exists() and read_description(path) != description:
        raise DmgbenchError(
            f"{path.with_suffix('.toml')} would override the description and training tiles that are stored in {path}. "
            "Choose another output path."
        )
    graph.metadata_props.add(key=ONNX_METADATA_KEY, value=msgspec.json.encode(description).decode())
    with write_output_file(path) as temporary_path:
        temporary_path.write_bytes(graph.SerializeToString())


def _trace_checkpoint(checkpoint: Checkpoint) -> tuple[Any, Description]:
    # Building the model folds the batch normalization layers of `checkpoint.network` in place.
    model = build_checkpoint_model(checkpoint, ModelSpec(device="cpu", precision="fp32"))
    network, output_roles = load_architecture(checkpoint.architecture).build_export_module(checkpoint.network)
    example_inputs = {phase: torch.zeros(1, 3, 128, 160) for phase in ("pre", "post")}
    return trace_to_onnx(network, example_inputs, (2, 3), output_roles), _build_description(model, output_roles)


def _build_description(model: DamageModel, output_roles: tuple[OutputRole, ...]) -> Description:
    return Description(
        inputs="two-images",
        colours="rgb",
        divide_by=255,
        outputs=output_roles,
        scores="logits",
        upsample="nearest",
        vote=model.votes,
        multiple=model.multiple,
        window=model.window,
        licence=model.card.licence,
        trained_on=TrainingData(tiles=tuple(sorted(model.trained_on.tiles))) if model.trained_on else None,
    )
