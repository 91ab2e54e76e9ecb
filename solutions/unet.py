"""The U-Net decoder of the first, second and third place solutions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .weights import Renames


class Decoder(nn.Module):
    """A U-Net decoder. Each of four steps upsamples 2x, convolves, concatenates a skip connection and convolves.

    Args:
        encoder_widths: Channel counts of the encoder stages, from fine to coarse.
        decoder_widths: Channel counts of the steps, from coarse to fine. A fifth adds a step to full resolution.
        gate_reduction: Reduction ratio of an scSE block after each skip connection, or None for no such blocks.
    """

    def __init__(
        self, encoder_widths: Sequence[int], decoder_widths: Sequence[int], gate_reduction: int | None = None
    ) -> None:
        super().__init__()
        self.rise, self.merge = nn.ModuleList(), nn.ModuleList()
        *skip_widths, self.width = encoder_widths
        for width in decoder_widths:
            self.rise.append(nn.Sequential(nn.Upsample(scale_factor=2), *_build_conv_relu(self.width, width)))
            self.width = width
            if skip_widths:
                merge_block = nn.Sequential(*_build_conv_relu(width + skip_widths.pop(), width))
                if gate_reduction:
                    merge_block.append(ConcurrentSqueezeExcitation(width, gate_reduction))
                    self.width = 2 * width
                self.merge.append(merge_block)

    def forward(self, stage_outputs: Sequence[Tensor]) -> Tensor:
        *skip_features, features = stage_outputs
        for step_index, upsample_block in enumerate(self.rise):
            features = upsample_block(features)
            if skip_features:
                features = self.merge[step_index](torch.cat([features, skip_features.pop()], 1))
        return features


class ConcurrentSqueezeExcitation(nn.Module):
    """An scSE block (Roy et al. 2018) that concatenates the channel-gated and the spatially gated features."""

    def __init__(self, width: int, reduction_ratio: int) -> None:
        super().__init__()
        self.fc1 = nn.Conv2d(width, width // reduction_ratio, 1)
        self.fc2 = nn.Conv2d(width // reduction_ratio, width, 1)
        self.spatial_se = nn.Sequential(nn.Conv2d(width, 1, 1, bias=False), nn.Sigmoid())

    def forward(self, features: Tensor) -> Tensor:
        channel_gates = self.fc2(self.fc1(features.mean((2, 3), keepdim=True)).relu()).sigmoid()
        return torch.cat([features * channel_gates, features * self.spatial_se(features)], 1)


def build_decoder_renames(key_prefix: str) -> Renames:
    """Build the rules that map `Decoder` state dict keys to those of the second and third place checkpoints.

    Args:
        key_prefix: Prefix of the decoder's keys in the checkpoint.

    Returns:
        `(pattern, replacement)` pairs.
    """
    return [
        (r"^decoder\.rise\.4\.", f"{key_prefix}last_upsample.layer."),
        *((rf"^decoder\.rise\.{step}\.", f"{key_prefix}decoder_stages.{3 - step}.layer.") for step in range(4)),
        (r"^decoder\.merge\.(\d)\.", rf"{key_prefix}bottlenecks.\1.seq."),
    ]


def _build_conv_relu(input_channel_count: int, output_channel_count: int) -> list[nn.Module]:
    return [nn.Conv2d(input_channel_count, output_channel_count, 3, padding=1), nn.ReLU(inplace=True)]
