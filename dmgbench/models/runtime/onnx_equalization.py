"""Preparation of the convolutions in any ONNX graph for ONNX Runtime's quantizer.

That quantizer has one scale per activation tensor, and rounds each weight independently. Here the channels are first
rescaled to equal ranges, which the adjacent weights undo (Nagel et al. 2019), and the weights are rounded with GPTQ.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from onnx import helper, numpy_helper
from torch import nn

from dmgbench.models.runtime.onnx_calibration import Int8Calibration
from dmgbench.models.runtime.onnx_int8 import compute_quantization_parameters, quantize_kernel

MAX_PATCH_SIZE = 512 * 3 * 3  # GPTQ needs memory and time in proportion to the square of a kernel's input count
# For these operators, scaling a channel of every operand by a positive factor scales that channel of the output.
UNARY_OPERATORS = {"Relu", "LeakyRelu", "Abs", "Identity", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize"}
ELEMENTWISE_OPERATORS = {"Add", "Sub", "Max", "Min"}
UNSCALED = ("", 0)

type Channel = tuple[str, int]  # a key that names the inputs or outputs of a kernel, and an index into them


def list_supported_convs(network: nn.Module) -> list[nn.Conv2d]:
    """List the convolutions that `equalize_and_round_convs` can process.

    Args:
        network: Network to inspect.

    Returns:
        The dense, square and undilated convolutions with at most `MAX_PATCH_SIZE` inputs.
    """
    return [
        layer
        for layer in network.modules()
        if type(layer) is nn.Conv2d
        and (layer.groups, layer.dilation) == (1, (1, 1))
        and len({*layer.kernel_size}) == len({*layer.stride}) == 1
        and layer.weight[0].numel() <= MAX_PATCH_SIZE
    ]


@torch.no_grad()
def equalize_and_round_convs(
    graph: Any, convs: Iterable[nn.Conv2d], calibration: Int8Calibration, float_node_names: Collection[str]
) -> dict[str, list[dict[str, Any]]]:
    """Rewrite the weights and biases of a graph's convolutions in place. Only the rounding changes its outputs.

    Args:
        graph: `GraphProto` that was exported from the network that contains `convs`.
        convs: Result of `list_supported_convs`.
        calibration: Statistics recorded for `convs`.
        float_node_names: Nodes that will not be quantized, and whose weights are therefore not rounded.

    Returns:
        The scales of the rounded weights, in the format of ONNX Runtime's `TensorQuantOverrides` option.
    """
    constants = {initializer.name: numpy_helper.to_array(initializer) for initializer in graph.initializer}
    convs_by_content = {conv.weight.numpy().tobytes(): conv for conv in convs}  # the exporter may rename a weight
    convs_by_weight = {
        node.input[1]: conv
        for node in graph.node
        if node.op_type == "Conv"
        and node.input[1] in constants
        and (conv := convs_by_content.get(constants[node.input[1]].tobytes()))
        and np.array_equal(constants.get([*node.input, ""][2], 0), 0 if conv.bias is None else conv.bias.numpy())
    }
    channel_groups = _group_channels(graph, convs_by_weight, constants)
    scales_by_group: dict[Channel, float] = {}
    for weight_name, conv in convs_by_weight.items():
        [quantization] = compute_quantization_parameters(calibration.get_input_range(conv))
        for channel, scale in zip(_list_channels(weight_name, conv)[0], quantization.scales.tolist(), strict=True):
            scales_by_group[channel_groups.find_root(channel)] = max(
                scales_by_group.get(channel_groups.find_root(channel), 0), 255 * scale
            )
    scales_by_group[channel_groups.find_root(UNSCALED)] = 1

    weight_overrides = {}
    for weight_name, conv in convs_by_weight.items():
        conv_nodes = [node for node in graph.node if node.op_type == "Conv" and node.input[1] == weight_name]
        input_scales, output_scales = (
            torch.tensor(
                [scales_by_group.get(channel_groups.find_root(channel), 1) for channel in channels], dtype=torch.float64
            )
            for channels in _list_channels(weight_name, conv)
        )
        if any(node.name in float_node_names for node in conv_nodes):
            weights = conv.weight * input_scales[:, None, None]
            bias = torch.zeros(conv.out_channels) if conv.bias is None else conv.bias
        else:
            integer_weights, weight_scales, bias = quantize_kernel(conv, input_scales, calibration)
            weights = integer_weights * weight_scales[:, None, None, None]
            weight_overrides[f"{weight_name}.weight"] = [
                {"axis": 0, "scale": np.array(scale, np.float32), "zero_point": np.array(0, np.int8)}
                for scale in (weight_scales / output_scales).tolist()
            ]
        for suffix, initializer_values in (
            ("weight", weights / output_scales[:, None, None, None]),
            ("bias", bias / output_scales),
        ):
            graph.initializer.append(
                numpy_helper.from_array(initializer_values.float().contiguous().numpy(), f"{weight_name}.{suffix}")
            )
        for node in conv_nodes:
            node.input[1:] = f"{weight_name}.weight", f"{weight_name}.bias"
    used_names = {weight_name for node in graph.node for weight_name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]
    return weight_overrides


class _ChannelGroups:
    """A union-find structure of the channels that must have the same scale."""

    def __init__(self) -> None:
        self._parents: dict[Channel, Channel] = {}

    def find_root(self, channel: Channel) -> Channel:
        while (parent := self._parents.get(channel, channel)) != channel:
            channel = parent
        return channel

    def merge_channels(self, *channel_lists: list[Channel] | None) -> list[Channel] | None:
        """Merge the channels at each index of `channel_lists`.

        If a list is None or the lengths differ, every channel is merged with `UNSCALED`.
        """
        known_channel_lists = [channel_list for channel_list in channel_lists if channel_list]
        is_scalable = len(known_channel_lists) == len(channel_lists) and len({*map(len, known_channel_lists)}) == 1
        for channel_list in known_channel_lists:
            for index, channel in enumerate(channel_list):
                self._parents[self.find_root(channel)] = self.find_root(
                    known_channel_lists[0][index] if is_scalable else UNSCALED
                )
        return known_channel_lists[0] if is_scalable else None


def _list_channels(weight_name: str, conv: nn.Conv2d) -> tuple[list[Channel], list[Channel]]:
    return (
        [(f"{weight_name} input", index) for index in range(conv.in_channels)],
        [(f"{weight_name} output", index) for index in range(conv.out_channels)],
    )


def _group_channels(
    graph: Any, convs_by_weight: Mapping[str, nn.Conv2d], constants: Mapping[str, np.ndarray]
) -> _ChannelGroups:
    """Group each kernel's output channels with the kernel input channels that read them in `graph`.

    A channel that an unsupported operator reads is grouped with `UNSCALED`.
    """
    channel_groups, channels_by_tensor = _ChannelGroups(), dict[str, list[Channel] | None]()
    for node in graph.node:
        input_channel_lists = [channels_by_tensor.get(name) for name in node.input]
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        # The exporter gives every Slice its axes as the fourth input. An unknown axis is treated as the channel axis.
        axes = constants.get([*node.input, "", "", ""][3], 1) if node.op_type == "Slice" else attributes.get("axis", 0)
        is_along_channels = np.isin(axes, (1, -3)).any()
        if node.op_type == "Conv" and (conv := convs_by_weight.get(node.input[1])):
            input_channels, output_channels = _list_channels(node.input[1], conv)
            channel_groups.merge_channels(input_channels, input_channel_lists[0])
            node_output_channels: list[Channel] | None = output_channels
        elif node.op_type == "Concat" and is_along_channels and all(input_channel_lists):
            node_output_channels = [channel for channel_list in input_channel_lists for channel in channel_list or ()]
        elif node.op_type in ELEMENTWISE_OPERATORS or (node.op_type == "Concat" and not is_along_channels):
            node_output_channels = channel_groups.merge_channels(*input_channel_lists)
        elif node.op_type in UNARY_OPERATORS or (node.op_type in ("Slice", "Split") and not is_along_channels):
            node_output_channels = input_channel_lists[0]
        else:
            node_output_channels = (
                None if node.op_type == "Shape" else channel_groups.merge_channels(*input_channel_lists, None)
            )
        channels_by_tensor |= dict.fromkeys(node.output, node_output_channels)
    channel_groups.merge_channels(*(channels_by_tensor.get(output.name) for output in graph.output), None)
    return channel_groups
