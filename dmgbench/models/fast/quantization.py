"""Quantization of a float `FastNet`, with folded batch norms, into the three graphs that `Int8Model` runs."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from dmgbench.core.damage_classes import Image
from dmgbench.models.fast.int8 import Int8Graphs
from dmgbench.models.fast.network import FastNet, ResidualBlock
from dmgbench.models.runtime.onnx_calibration import ChannelRange, Int8Calibration
from dmgbench.models.runtime.onnx_int8 import (
    Int8Graph,
    QuantizationParameters,
    QuantizedKernel,
    QuantizedTensor,
    compute_quantization_parameters,
    quantize_kernel,
)

# Damaged buildings are rare, so their damage probability is added to the sampling weight.
BACKGROUND_SAMPLING_WEIGHT, INTACT_SAMPLING_WEIGHT = 0.03, 0.3
LOGIT_SCALE = 1 / 64
# Multipliers of the observed activation ranges, tuned on training tiles. Early layers are most sensitive to rounding
# error, so their outliers are clipped. In late layers, outlier activations encode damage and must not be clipped.
EARLY_HEADROOM, LATE_HEADROOM = 0.9, 1.3
EARLY_LAYERS = ("trunk.conv1", "trunk.layer1", "trunk.layer2")


@torch.no_grad()
def calibrate_network(network: FastNet, pairs: Iterable[Iterable[Image]]) -> Int8Calibration:
    """Collect activation statistics on unlabeled image pairs.

    Args:
        network: Float network with folded batch norms.
        pairs: (pre, post) RGB uint8 images whose height and width are multiples of 32.

    Returns:
        The calibration for `build_int8_graphs`.
    """
    calibration = Int8Calibration(
        {
            layer: EARLY_HEADROOM if name.startswith(EARLY_LAYERS) else LATE_HEADROOM
            for name, layer in network.named_modules()
            if isinstance(layer, nn.Conv2d | ResidualBlock)
        }
    )
    with calibration.record_activations():
        for pair in pairs:
            building_logits, damage_logits = network(
                *(torch.tensor(image)[None].permute(0, 3, 1, 2) / 255 for image in pair)
            )
            damage_probability = 1 - F.interpolate(damage_logits, building_logits.shape[2:]).softmax(1)[0, 0]
            calibration.sample_patches(
                torch.where(
                    building_logits[0, 0] > 0, INTACT_SAMPLING_WEIGHT + damage_probability, BACKGROUND_SAMPLING_WEIGHT
                )
            )
    return calibration


@torch.no_grad()
def build_int8_graphs(network: Any, calibration: Int8Calibration) -> Int8Graphs:
    """Quantize a network.

    Args:
        network: Float `FastNet` with a ResNet-18 backbone and folded batch norms.
        calibration: Output of `calibrate_network` for that network.

    Returns:
        The serialized encoder, building and damage graphs, and the feature scales.
    """
    encoder_graph, building_graph, damage_graph = (Int8Graph(calibration) for _ in range(3))
    encoder_features = _add_encoder(encoder_graph, network)
    pre_features, post_features = (
        [QuantizedTensor(f"{name_prefix}{level}", tensor.quantization) for level, tensor in enumerate(encoder_features)]
        for name_prefix in ("before", "after")
    )
    mask_output = _add_mask_head(
        building_graph, _add_pyramid(building_graph, network.buildings, pre_features), network.building_head[0]
    )
    change_features = _add_pyramid(
        damage_graph, network.damage, list(map(damage_graph.add_concat, pre_features[1:], post_features[1:]))
    )
    logits_name = damage_graph.add_float_conv(change_features, network.damage_head)
    return Int8Graphs(
        encoder=encoder_graph.serialize(["image"], [tensor.name for tensor in encoder_features]),
        buildings=building_graph.serialize([tensor.name for tensor in pre_features], [mask_output.name]),
        damage=damage_graph.serialize(
            [tensor.name for tensor in pre_features[1:] + post_features[1:]], [change_features.name], [logits_name]
        ),
        feature_steps=[
            tensor.quantization.scales.tolist() for tensor in (*pre_features[:3], *post_features[:3], change_features)
        ],
        has_reduced_range=True,
    )


def _add_encoder(graph: Int8Graph, network: Any) -> list[QuantizedTensor]:
    encoder_features: list[QuantizedTensor] = []
    for blocks in (network.trunk.layer1, network.trunk.layer2, network.trunk.layer3):
        entry_quantization, *block_quantizations = compute_quantization_parameters(
            *_compute_residual_ranges(graph.calibration, blocks)
        )
        features = (
            encoder_features[-1]
            if encoder_features
            else graph.add_max_pool(_add_stem(graph, network, entry_quantization))
        )
        for block, branch_quantization, sum_quantization in zip(
            blocks, block_quantizations[::2], block_quantizations[1::2], strict=True
        ):
            shortcut = (
                graph.add_conv(features, block.downsample[0], entry_quantization) if block.downsample else features
            )
            features = graph.add_sum(
                shortcut,
                graph.add_conv(graph.add_conv_relu(features, block.conv1), block.conv2, branch_quantization),
                sum_quantization,
            )
        encoder_features.append(features)
    for conv, *_ in network.context:
        features = graph.add_conv_relu(features, conv)
    return [*encoder_features, features]


def _compute_residual_ranges(calibration: Int8Calibration, blocks: Any) -> list[ChannelRange]:
    """Return the ranges of the tensors that a stage sums: its first shortcut, then each block's branch and output."""
    first_block = blocks[0]
    channel_ranges = [
        calibration.get_output_range(first_block.downsample[0])
        if first_block.downsample
        else calibration.get_input_range(first_block)
    ]
    for block in blocks:
        branch_range = calibration.get_output_range(block.conv2)
        # Branch values below the negated shortcut maximum always give 0 after the ReLU.
        channel_ranges += [
            ChannelRange(torch.maximum(branch_range.low, -channel_ranges[-1].high), branch_range.high),
            calibration.get_output_range(block),
        ]
    return channel_ranges


def _add_stem(graph: Int8Graph, network: Any, output_quantization: QuantizationParameters) -> QuantizedTensor:
    """Append the first convolution, on the output of `pack_image`, with the input normalization folded in."""
    weights, scales, bias = quantize_kernel(network.trunk.conv1, 1 / (255 * network.std.flatten()), graph.calibration)
    bias = bias - scales * (weights * 255 * network.mean).sum((1, 2, 3))
    # A 7 x 7 kernel at stride 2 is a 4 x 4 kernel over 2 x 2 px blocks.
    packed_weights = (
        F.pad(weights, (1, 0, 1, 0)).reshape(-1, 3, 4, 2, 4, 2).permute(0, 3, 5, 1, 2, 4).reshape(-1, 12, 4, 4)
    )
    return graph.add_quantized_conv(
        QuantizedTensor("image", QuantizationParameters(torch.ones(12))),
        QuantizedKernel(packed_weights, scales, bias),
        output_quantization,
    )


def _add_pyramid(graph: Int8Graph, pyramid: Any, features: list[QuantizedTensor]) -> QuantizedTensor:
    calibration = graph.calibration
    coarsest_features = graph.add_conv(
        features[-1],
        pyramid.lateral[-1],
        *compute_quantization_parameters(calibration.get_output_range(pyramid.lateral[-1])),
    )
    merged_features = graph.add_conv_relu(coarsest_features, pyramid.mix[-1][0])
    for level in reversed(range(len(pyramid.narrow))):
        lateral_conv, reduction_conv, fusion_conv = pyramid.lateral[level], pyramid.narrow[level], pyramid.mix[level][0]
        quantizations = compute_quantization_parameters(
            *map(calibration.get_output_range, (lateral_conv, reduction_conv)), calibration.get_input_range(fusion_conv)
        )
        lateral_features = graph.add_conv(features[level], lateral_conv, quantizations[0])
        upsampled_features = graph.add_upsample_2x(
            graph.add_conv(merged_features, reduction_conv, quantizations[1]), shape_reference=lateral_features
        )
        merged_features = graph.add_conv_relu(
            graph.add_sum(lateral_features, upsampled_features, quantizations[2]), fusion_conv
        )
    return merged_features


def _add_mask_head(graph: Int8Graph, features: QuantizedTensor, head_conv: nn.Conv2d) -> QuantizedTensor:
    """Append the building head `head_conv` to `graph`.

    The uint8 output is positive where the logit is positive. Adding `LOGIT_SCALE / 2` to the bias rounds the output up.
    """
    kernel = quantize_kernel(head_conv, features.quantization.scales, graph.calibration)
    output_quantization = QuantizationParameters(torch.full_like(kernel.scales, LOGIT_SCALE))
    return graph.add_quantized_conv(features, kernel._replace(bias=kernel.bias + LOGIT_SCALE / 2), output_quantization)
