"""Tracing a torch network into an ONNX graph."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

OPSET = 18


def trace_to_onnx(
    network: nn.Module, example_inputs: Mapping[str, Tensor], dynamic_axes: Sequence[int], output_names: Sequence[str]
) -> Any:
    """Export a network to an in-memory ONNX model.

    Args:
        network: Network to trace. It is set to evaluation mode.
        example_inputs: Example input tensors by name.
        dynamic_axes: Input axes that may have any length.
        output_names: Graph names to assign to the returned tensors, in order.

    Returns:
        The ONNX `ModelProto`, without node metadata.
    """
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network.eval(),
            tuple(example_inputs.values()),
            input_names=list(example_inputs),
            output_names=output_names,
            dynamic_shapes=(dict.fromkeys(dynamic_axes, torch.export.Dim.AUTO),) * len(example_inputs),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    onnx_model = program.model_proto
    for node in onnx_model.graph.node:
        del node.metadata_props[:]  # contains stack traces, which would expose local paths
    return onnx_model
