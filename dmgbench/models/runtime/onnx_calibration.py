"""Collection of the per-layer activation statistics used for int8 quantization."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PATCHES_PER_PASS = 256


class ChannelRange(NamedTuple):
    """Per-channel lower and upper activation bounds."""

    low: Tensor
    high: Tensor

    @property
    def max_magnitude(self) -> Tensor:
        return torch.maximum(-self.low, self.high)

    def apply_relu(self) -> "ChannelRange":
        """Return the range after a ReLU."""
        return ChannelRange(torch.zeros_like(self.low), self.high.relu())


class Int8Calibration:
    """Activation statistics. Run the network inside `record_activations`, and call `sample_patches` after each pass."""

    def __init__(self, headroom_by_layer: Mapping[nn.Module, float]) -> None:
        """Create an empty calibration.

        Args:
            headroom_by_layer: Layers to record, each with the factor that scales its observed extremes to its range.
        """
        self._headroom_by_layer = headroom_by_layer
        self._extremes: dict[tuple[nn.Module, str], list[Tensor]] = defaultdict(list)
        self._moments: dict[nn.Module, Tensor] = {}
        self._inputs: dict[nn.Conv2d, Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)

    @contextmanager
    def record_activations(self) -> Iterator[None]:
        """Install forward hooks that record activations for the duration of the context."""
        hooks = [layer.register_forward_hook(self._record_layer) for layer in self._headroom_by_layer]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def sample_patches(self, sampling_weights: Tensor) -> None:
        """Sample each convolution's input patches from the last forward pass, and accumulate their moments.

        Args:
            sampling_weights: Relative sampling probability of each pixel, (height, width).
        """
        pixel_indices = torch.multinomial(
            sampling_weights.flatten(), PATCHES_PER_PASS, replacement=True, generator=self._generator
        )
        for conv, inputs in self._inputs.items():
            (kernel_size, _), (stride, _) = conv.kernel_size, conv.stride
            patches = (
                F.pad(inputs, (kernel_size // 2,) * 4).unfold(2, kernel_size, stride).unfold(3, kernel_size, stride)
            )
            rows = pixel_indices // sampling_weights.shape[1] * patches.shape[2] // sampling_weights.shape[0]
            columns = pixel_indices % sampling_weights.shape[1] * patches.shape[3] // sampling_weights.shape[1]
            sampled_patches = patches.permute(0, 2, 3, 1, 4, 5)[
                torch.arange(len(pixel_indices)) % len(inputs), rows, columns
            ]
            augmented_patches = F.pad(sampled_patches.flatten(1), (0, 1), value=1)
            self._moments[conv] = self._moments.get(conv, 0) + augmented_patches.T @ augmented_patches

    def get_input_range(self, layer: nn.Module) -> ChannelRange:
        """Return the calibrated range of a layer's input.

        Args:
            layer: A recorded layer.

        Returns:
            The per-channel range, including headroom.
        """
        return self._compute_range(layer, "input")

    def get_output_range(self, layer: nn.Module) -> ChannelRange:
        """Return the calibrated range of a layer's output.

        Args:
            layer: A recorded layer.

        Returns:
            The per-channel range, including headroom.
        """
        return self._compute_range(layer, "output")

    def compute_patch_statistics(self, conv: nn.Conv2d) -> tuple[Tensor, Tensor]:
        """Compute the statistics of a convolution's sampled input patches.

        Args:
            conv: A recorded convolution.

        Returns:
            The mean and covariance of the flattened patches.
        """
        moments = self._moments[conv].double() / self._moments[conv][-1, -1]
        mean = moments[-1, :-1]
        return mean, moments[:-1, :-1] - torch.outer(mean, mean)

    def _record_layer(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        for tensor_role, activations in (("input", inputs[0]), ("output", output)):
            self._extremes[layer, tensor_role].append(
                torch.stack([-activations.amin((0, 2, 3)), activations.amax((0, 2, 3))])
            )
        if isinstance(layer, nn.Conv2d):
            self._inputs[layer] = inputs[0]

    def _compute_range(self, layer: nn.Module, tensor_role: str) -> ChannelRange:
        negative_extent, positive_extent = (
            torch.stack(self._extremes[layer, tensor_role]).double().amax(0).relu() * self._headroom_by_layer[layer]
        )
        return ChannelRange(-negative_extent, positive_extent)
