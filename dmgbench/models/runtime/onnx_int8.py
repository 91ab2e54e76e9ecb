"""Construction of int8 ONNX graphs on channels-last uint8 tensors.

ONNX Runtime's quantizer uses one scale per tensor and rounds each weight independently. Here each channel has its own
scale, which has no runtime cost once folded into the adjacent weights, and rounding errors are compensated.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor, nn

from dmgbench.models.runtime.onnx_calibration import ChannelRange, Int8Calibration
from dmgbench.models.runtime.onnx_graph import OPSET

CONTRIB_DOMAIN = "com.microsoft"
IR_VERSION = 9
# The minimum range of a channel, as a fraction of the median channel's range. A channel that is inactive during
# calibration may be active on other images.
MIN_RANGE_FRACTION = 0.5
DAMPING = 0.01
# x86 CPUs without VNNI sum two u8 x s8 products in a saturating int16, and 2 * 255 * 64 is the largest sum that fits.
MAX_WEIGHT = 64


class QuantizationParameters(NamedTuple):
    """The affine quantization of a uint8 tensor.

    The value `b` in channel `c` represents `scales[c] * (b - zero_point)`. If `zero_point` is 0, saturation acts as
    a ReLU.
    """

    scales: Tensor
    zero_point: int = 0


class QuantizedTensor(NamedTuple):
    """A uint8 tensor in the graph, (1, height, width, channels)."""

    name: str
    quantization: QuantizationParameters


class QuantizedKernel(NamedTuple):
    """A convolution that computes `scales * (weights * (input - zero_point)) + bias`."""

    weights: Tensor  # integer values
    scales: Tensor
    bias: Tensor


def compute_quantization_parameters(*channel_ranges: ChannelRange) -> list[QuantizationParameters]:
    """Compute quantization parameters with proportional scales, as required for tensors that are summed.

    Args:
        *channel_ranges: Calibrated range of each tensor.

    Returns:
        The parameters for each range, in order.
    """
    relative_scales = torch.stack(
        [
            channel_range.max_magnitude / channel_range.max_magnitude.mean().clamp_min(1e-12)
            for channel_range in channel_ranges
        ]
    ).amax(0)
    relative_scales = relative_scales.clamp_min(max(MIN_RANGE_FRACTION * float(relative_scales.median()), 1e-3))
    quantization_parameters = []
    for channel_range in channel_ranges:
        lower_bound, upper_bound = (
            float((channel_range.low / relative_scales).min()),
            float((channel_range.high / relative_scales).max()),
        )
        scale = max(upper_bound - lower_bound, 1e-6) / 255
        quantization_parameters.append(QuantizationParameters(scale * relative_scales, round(-lower_bound / scale)))
    return quantization_parameters


def quantize_kernel(conv: nn.Conv2d, input_scales: Tensor, calibration: Int8Calibration) -> QuantizedKernel:
    """Quantize a convolution's weights with GPTQ (Frantar et al. 2022).

    The weights are rounded one input at a time, and the remaining weights compensate for each rounding error.

    Args:
        conv: Float convolution.
        input_scales: Quantization scale of each input channel.
        calibration: Patch statistics recorded for `conv`.

    Returns:
        The quantized kernel, with its bias corrected for the mean rounding error.
    """
    patch_scales = input_scales.repeat_interleave(conv.weight[0, 0].numel())
    mean, covariance = calibration.compute_patch_statistics(conv)
    float_weights = conv.weight.double().flatten(1) * patch_scales
    scales = float_weights.abs().amax(1).clamp_min(1e-12) / MAX_WEIGHT
    covariance = covariance / torch.outer(patch_scales, patch_scales)
    covariance.diagonal().add_(DAMPING * covariance.diagonal().mean() + 1e-6)
    inverse_cholesky = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(covariance)), upper=True)
    weights = (float_weights / scales[:, None]).T.contiguous()
    for input_index, input_weights in enumerate(weights):
        rounding_error = input_weights - input_weights.round().clamp(-MAX_WEIGHT, MAX_WEIGHT)
        weights[input_index:].addr_(
            inverse_cholesky[input_index, input_index:] / inverse_cholesky[input_index, input_index],
            rounding_error,
            alpha=-1,
        )
    weights = weights.T.round()
    bias = (float_weights - weights * scales[:, None]) @ (mean / patch_scales) + (0 if conv.bias is None else conv.bias)
    return QuantizedKernel(weights.reshape(conv.weight.shape), scales, bias)


class Int8Graph:
    """Builder for one int8 ONNX graph."""

    def __init__(self, calibration: Int8Calibration) -> None:
        self.calibration = calibration
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []

    def add_node(self, operator: str, *inputs: str | np.ndarray | np.generic, **attributes: Any) -> str:
        """Append a node.

        Args:
            operator: ONNX operator type.
            *inputs: Tensor names, or arrays to store as constants.
            **attributes: Passed to `onnx.helper.make_node`.

        Returns:
            The name of the node's output.
        """
        output_name = f"{operator}{len(self._nodes)}"
        input_names = [
            node_input if isinstance(node_input, str) else f"{output_name}.{index}"
            for index, node_input in enumerate(inputs)
        ]
        for node_input, input_name in zip(inputs, input_names, strict=True):
            if not isinstance(node_input, str):
                self._constants.append(numpy_helper.from_array(np.asarray(node_input), input_name))
        self._nodes.append(helper.make_node(operator, input_names, [output_name], output_name, **attributes))
        return output_name

    def add_conv(
        self, input_tensor: QuantizedTensor, conv: nn.Conv2d, output_quantization: QuantizationParameters
    ) -> QuantizedTensor:
        """Quantize and append a convolution.

        Args:
            input_tensor: Quantized NHWC activations.
            conv: Calibrated float convolution.
            output_quantization: Per-channel scales and zero point of the result.

        Returns:
            The uint8 activations, in `output_quantization`.
        """
        kernel = quantize_kernel(conv, input_tensor.quantization.scales, self.calibration)
        return self.add_quantized_conv(
            input_tensor, kernel, output_quantization, conv.stride[0], conv.kernel_size[0] // 2
        )

    def add_conv_relu(self, input_tensor: QuantizedTensor, conv: nn.Conv2d) -> QuantizedTensor:
        """Quantize and append a convolution with a fused ReLU.

        Args:
            input_tensor: Quantized NHWC activations.
            conv: Calibrated float convolution.

        Returns:
            The uint8 activations, with zero point 0.
        """
        return self.add_conv(
            input_tensor, conv, *compute_quantization_parameters(self.calibration.get_output_range(conv).apply_relu())
        )

    def add_quantized_conv(
        self,
        input_tensor: QuantizedTensor,
        kernel: QuantizedKernel,
        output_quantization: QuantizationParameters,
        stride: int = 1,
        padding: int = 0,
    ) -> QuantizedTensor:
        """Append a convolution whose kernel is already quantized.

        Args:
            input_tensor: Quantized NHWC activations.
            kernel: Quantized weights and bias.
            output_quantization: Per-channel scales and zero point of the result.
            stride: Stride along both axes.
            padding: Padding on each side, in pixels.

        Returns:
            The uint8 activations, in `output_quantization`.
        """
        # The standard NCHW QLinearConv is used because ONNX Runtime prevents overflow on older CPUs only for that
        # operator. Its graph optimizer removes the Transpose nodes.
        output_name = self.add_node(
            "QLinearConv",
            *(
                self.add_node("Transpose", input_tensor.name, perm=[0, 3, 1, 2]),
                np.float32(1),
                np.uint8(input_tensor.quantization.zero_point),
            ),
            kernel.weights.to(torch.int8).numpy(),
            (kernel.scales / output_quantization.scales).float().numpy(),
            np.zeros(len(kernel.scales), np.int8),
            *(np.float32(1), np.uint8(output_quantization.zero_point)),
            (kernel.bias / kernel.scales).round().clamp(-(2**30), 2**30).int().numpy(),
            strides=[stride] * 2,
            pads=[padding] * 4,
        )
        return QuantizedTensor(self.add_node("Transpose", output_name, perm=[0, 2, 3, 1]), output_quantization)

    def add_float_conv(self, input_tensor: QuantizedTensor, conv: nn.Conv2d) -> str:
        """Append a 1 x 1 convolution with float weights and output.

        Args:
            input_tensor: Quantized NHWC activations.
            conv: Convolution, which must have a bias.

        Returns:
            The name of the float output.
        """
        assert conv.bias is not None
        dequantized_name = self.add_node(
            "DequantizeLinear", input_tensor.name, np.float32(1), np.uint8(input_tensor.quantization.zero_point)
        )
        weights = (conv.weight.flatten(1) * input_tensor.quantization.scales).T.float().numpy()
        return self.add_node("Add", self.add_node("MatMul", dequantized_name, weights), conv.bias.numpy())

    def add_sum(
        self, first_tensor: QuantizedTensor, second_tensor: QuantizedTensor, output_quantization: QuantizationParameters
    ) -> QuantizedTensor:
        """Append an elementwise sum.

        Args:
            first_tensor: Quantized NHWC activations.
            second_tensor: Activations with the shape of `first_tensor`.
            output_quantization: Quantization of the sum. Its scales must be proportional to those of both operands.

        Returns:
            The uint8 sum, in `output_quantization`.
        """

        def get_operand_inputs(input_tensor: QuantizedTensor) -> tuple[str, np.generic, np.generic]:
            return (
                input_tensor.name,
                np.float32(input_tensor.quantization.scales[0] / output_quantization.scales[0]),
                np.uint8(input_tensor.quantization.zero_point),
            )

        output_name = self.add_node(
            "QLinearAdd",
            *get_operand_inputs(first_tensor),
            *get_operand_inputs(second_tensor),
            np.float32(1),
            np.uint8(output_quantization.zero_point),
            domain=CONTRIB_DOMAIN,
        )
        return QuantizedTensor(output_name, output_quantization)

    def add_concat(self, first_tensor: QuantizedTensor, second_tensor: QuantizedTensor) -> QuantizedTensor:
        """Append a concatenation along the channel axis.

        Args:
            first_tensor: Leading channels.
            second_tensor: Trailing channels, with the same zero point as `first_tensor`.

        Returns:
            The concatenated activations, in which each channel keeps its scale.
        """
        quantization = QuantizationParameters(
            torch.cat([first_tensor.quantization.scales, second_tensor.quantization.scales]),
            first_tensor.quantization.zero_point,
        )
        return QuantizedTensor(self.add_node("Concat", first_tensor.name, second_tensor.name, axis=3), quantization)

    def add_max_pool(self, input_tensor: QuantizedTensor) -> QuantizedTensor:
        """Append a 3 x 3 max pooling with stride 2.

        Args:
            input_tensor: Quantized NHWC activations.

        Returns:
            The activations at half resolution, with unchanged quantization.
        """
        output_name = self.add_node(
            "NhwcMaxPool", input_tensor.name, domain=CONTRIB_DOMAIN, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
        )
        return QuantizedTensor(output_name, input_tensor.quantization)

    def add_upsample_2x(self, input_tensor: QuantizedTensor, shape_reference: QuantizedTensor) -> QuantizedTensor:
        """Append a 2x nearest-neighbor upsampling. It uses block copies, because ONNX's Resize copies single bytes.

        Args:
            input_tensor: Quantized NHWC activations.
            shape_reference: Tensor that has the shape of the output.

        Returns:
            The activations at twice the resolution, with unchanged quantization.
        """
        repeated_pixels = self.add_node("Concat", input_tensor.name, input_tensor.name, axis=3)
        repeated_rows = self.add_node("Concat", repeated_pixels, repeated_pixels, axis=2)
        return QuantizedTensor(
            self.add_node("Reshape", repeated_rows, self.add_node("Shape", shape_reference.name)),
            input_tensor.quantization,
        )

    def serialize(
        self, input_names: Sequence[str], output_names: Sequence[str], float_output_names: Sequence[str] = ()
    ) -> bytes:
        """Serialize the graph as an ONNX model.

        Args:
            input_names: Names of the uint8 inputs.
            output_names: Names of the uint8 outputs.
            float_output_names: Names of the float outputs, which follow the uint8 outputs.

        Returns:
            The model's protobuf bytes.
        """

        def build_value_infos(names: Sequence[str], element_type: int) -> list[Any]:
            return [helper.make_tensor_value_info(name, element_type, [1, None, None, None]) for name in names]

        graph_outputs = build_value_infos(output_names, TensorProto.UINT8) + build_value_infos(
            float_output_names, TensorProto.FLOAT
        )
        graph = helper.make_graph(
            self._nodes, "int8", build_value_infos(input_names, TensorProto.UINT8), graph_outputs, self._constants
        )
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(CONTRIB_DOMAIN, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()
