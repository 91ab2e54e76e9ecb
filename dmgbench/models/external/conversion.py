"""Conversion of a user's torch network to an ONNX graph, in fp32 or int8."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from itertools import tee
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.models.external.architecture import DescribedArchitecture
from dmgbench.models.external.described_model import translate_errors
from dmgbench.models.external.description import Description
from dmgbench.models.external.references import instantiate_reference
from dmgbench.models.external.settings import TrainingData
from dmgbench.models.external.torch_network import EXAMPLE_SIDE_PX, DescribedTorchModel, extract_output_tensors
from dmgbench.models.runtime.onnx_calibration import Int8Calibration
from dmgbench.models.runtime.onnx_graph import trace_to_onnx
from dmgbench.models.runtime.onnx_session import import_onnxruntime

INPUT_NAMES = {"two-images": ("pre", "post"), "six-channels": ("images",)}
SAMPLING_WEIGHT_BY_CLASS = (0.03, 0.3, 1.3, 1.3, 1.3)  # by `Damage` value; damaged buildings are rare
WEIGHTED_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class _TupleOutputNetwork(nn.Module):
    def __init__(self, model: DescribedTorchModel) -> None:
        super().__init__()
        self.network, self.description, self.source = model.network, model.description, model.source

    def forward(self, first_input: Tensor, second_input: Tensor | None = None) -> tuple[Tensor, ...]:
        network_output = self.network(first_input) if second_input is None else self.network(first_input, second_input)
        return tuple(extract_output_tensors(network_output, self.description, self.source))


def load_float_network(reference: str, weights_path: str | Path | None) -> DescribedTorchModel:
    """Load a user's network in fp32 on the CPU, for conversion.

    Args:
        reference: `package.module:callable` that builds a torch module.
        weights_path: Weights file, or None if the code loads its own weights.

    Returns:
        The wrapped module and its description, for `trace_described_model`.

    Raises:
        DmgbenchError: If `reference` is not a torch module, or its description or weights are missing or invalid.
    """
    spec = ModelSpec(
        reference, str(weights_path) if weights_path else None, device="cpu", precision="fp32", compile=False
    )
    model = DescribedArchitecture(reference, instantiate_reference(reference)).load_model(spec)
    assert isinstance(model, DescribedTorchModel)
    return model


def trace_described_model(model: DescribedTorchModel) -> tuple[Any, Description]:
    """Export a user's network to an in-memory ONNX model with the same inputs.

    Args:
        model: The network, loaded in fp32 on the CPU.

    Returns:
        The `ModelProto`, and the network's description with the license and training tiles of its checkpoint.

    Raises:
        DmgbenchError: If torch cannot export the network, or can export it only for one input size.
    """
    description = model.description
    # The sides differ, so that the exporter does not assume a square input.
    arguments = model.build_example_arguments(EXAMPLE_SIDE_PX, EXAMPLE_SIDE_PX + description.multiple)
    example_inputs = dict(
        zip(INPUT_NAMES[description.inputs], (tensor.contiguous() for tensor in arguments), strict=True)
    )
    output_names = [f"ignore{index}" if role == "ignore" else role for index, role in enumerate(description.outputs)]
    error_hint = "Remove control flow that depends on tensor values, or set `size` in its TOML file"
    with translate_errors(f"torch cannot export {model.source} to ONNX", error_hint):
        onnx_model = trace_to_onnx(
            _TupleOutputNetwork(model), example_inputs, () if description.size else (2, 3), output_names
        )
    if not description.size and any(
        axis.dim_value for axis in onnx_model.graph.input[0].type.tensor_type.shape.dim[2:]
    ):
        raise DmgbenchError(f"torch can export {model.source} only for one input size. Set `size` in its TOML file.")
    declared_training_data = description.trained_on or TrainingData()
    if model.trained_on and model.trained_on.tiles - set(map(str.lower, declared_training_data.tiles)):
        description = replace(
            description, trained_on=replace(declared_training_data, tiles=tuple(sorted(model.trained_on.tiles)))
        )
    return onnx_model, replace(description, licence=model.card.licence)


def quantize_graph(onnx_model: Any, model: DescribedTorchModel, pairs: Iterable[Image]) -> bytes:
    """Quantize an exported network with ONNX Runtime's static quantizer.

    The first and last weighted layers stay in float, because they have few MACs and the highest rounding sensitivity.

    Args:
        onnx_model: The `ModelProto` from `trace_described_model`, which is modified in place.
        model: The float model, which normalizes and tiles the calibration images.
        pairs: Calibration images. Each element is a pre and post image, stacked along the first axis.

    Returns:
        The serialized int8 model, with per-channel weights between -64 and 64.

    Raises:
        DmgbenchError: If ONNX Runtime cannot quantize the graph, or it has no other weighted layer.
    """
    import_onnxruntime()
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    from dmgbench.models.runtime.onnx_equalization import equalize_and_round_convs, list_supported_convs

    convs, float_node_names = list_supported_convs(model.network), _find_boundary_nodes(onnx_model.graph)
    if all(node.name in float_node_names for node in onnx_model.graph.node if node.op_type in WEIGHTED_OPERATORS):
        raise DmgbenchError(f"{model.source} has no layer to quantize between its first and last. Run it in float.")
    calibration = Int8Calibration(dict.fromkeys(convs, 1))
    sampling_pairs, calibration_pairs = tee(pairs)
    with calibration.record_activations():
        for arguments in _iter_patch_arguments(model, sampling_pairs):
            calibration.sample_patches(_compute_sampling_weights(model, arguments))
    weight_overrides = equalize_and_round_convs(onnx_model.graph, convs, calibration, float_node_names)
    input_names = INPUT_NAMES[model.description.inputs]
    input_feeds = (
        {name: tensor.contiguous().numpy() for name, tensor in zip(input_names, arguments, strict=True)}
        for arguments in _iter_patch_arguments(model, calibration_pairs)
    )

    class PatchReader(CalibrationDataReader):
        def get_next(self) -> Any:
            return next(input_feeds, None)

    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        translate_errors(f"onnxruntime cannot quantize {model.source}", "Run it with --precision float"),
    ):
        logging.disable(logging.WARNING)  # the quantizer logs API usage hints to the root logger
        try:
            quantize_static(
                onnx_model,
                output_path := Path(temporary_directory, "int8.onnx"),
                PatchReader(),
                per_channel=True,
                reduce_range=True,
                activation_type=QuantType.QUInt8,
                weight_type=QuantType.QInt8,
                nodes_to_exclude=float_node_names,
                extra_options={"TensorQuantOverrides": weight_overrides},
            )
        finally:
            logging.disable(logging.NOTSET)
        return output_path.read_bytes()


def _iter_patch_arguments(model: DescribedTorchModel, pairs: Iterable[Image]) -> Iterator[list[Tensor]]:
    for pre, post in pairs:
        yield from model.prepare(pre[None], post[None]).pairs[0]


def _compute_sampling_weights(model: DescribedTorchModel, arguments: list[Tensor]) -> Tensor:
    """Run the network on one patch, and weight each pixel by its predicted class."""
    with model.translate_network_errors():
        outputs = list(map(model.download_output, model.run_network(arguments)))
    prediction = model.reader.read(outputs, tuple(side_px - 2 * model.crop_px for side_px in arguments[0].shape[2:]))
    return torch.from_numpy(np.take(SAMPLING_WEIGHT_BY_CLASS, prediction.damage))


def _find_boundary_nodes(graph: Any) -> list[str]:
    """Return the node names from each input and output of `graph` to the nearest weighted layers, inclusive."""

    def trace_nodes(
        nodes: Iterable[Any], start_values: Iterable[Any], source_field: str, target_field: str
    ) -> Iterator[str]:
        reached_tensors = {value.name for value in start_values}
        for node in nodes:
            if reached_tensors.intersection(getattr(node, source_field)):
                yield node.name
                if node.op_type not in (*WEIGHTED_OPERATORS, "Shape"):
                    reached_tensors.update(getattr(node, target_field))

    return [  # the nodes are in topological order
        *trace_nodes(graph.node, graph.input, "input", "output"),
        *trace_nodes(reversed(graph.node), graph.output, "output", "input"),
    ]
