"""The fourth place network: a shared ResNeXt-101, one neck per image, and a damage head guided by the building map."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dmgbench.models.runtime.blocks import build_conv_block

from .. import encoders
from ..views import average_tensors, resize_bilinear
from ..weights import Architecture

WIDTH = 256


class GuidedNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = encoders.build_resnet("resnext101_32x4d")
        self.loc_neck, self.dam_neck = Neck(self.encoder.widths[1:]), Neck(self.encoder.widths[1:])
        self.loc_head, self.damage_head = Head(1), Head(5)
        self.fuse_conv = nn.Sequential(*_build_conv_norm(2 * WIDTH, WIDTH, 1), nn.ReLU(inplace=True))
        self.fuse_gate = ChannelGate()
        self.guide = nn.Sequential(*_build_conv_norm(WIDTH, WIDTH, 1), nn.ReLU(inplace=True))

    def forward(self, pre: Tensor, post: Tensor) -> Tensor:
        """Compute the logits of a batch of pairs.

        Args:
            pre: Normalized pre images, `(batch, 3, height, width)`.
            post: Normalized post images of the same shape.

        Returns:
            One building logit, followed by five damage logits, at the input size.
        """
        stage_outputs = self.encoder(torch.cat([pre, post]))[1:]
        pre_features = self.loc_neck([stage_output[: len(pre)] for stage_output in stage_outputs])
        post_features = self.dam_neck([stage_output[len(pre) :] for stage_output in stage_outputs])
        building_logits = self.loc_head(pre_features)
        fused_features = self.fuse_gate(self.fuse_conv(torch.cat([pre_features, post_features], 1)))
        # The authors' code applies `fuse_gate` twice, with shared weights.
        fused_features = (self.fuse_gate(fused_features) + fused_features).relu()
        damage_logits = self.damage_head(fused_features + building_logits.sigmoid() * self.guide(fused_features))
        return resize_bilinear(torch.cat([building_logits, damage_logits], 1), pre.shape[2:], align_corners=True)


def compute_probabilities(logits: Tensor) -> Tensor:
    """Apply a sigmoid to the building logit and a softmax to the damage logits.

    Args:
        logits: Output of `GuidedNet`, `(batch, 6, height, width)`.

    Returns:
        Probabilities of the same shape.
    """
    return torch.cat([logits[:, :1].sigmoid(), logits[:, 1:].softmax(1)], 1)


class Neck(nn.Module):
    """A feature pyramid whose levels are upsampled to stride 4 and averaged."""

    def __init__(self, encoder_widths: Sequence[int]) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Sequential(*_build_conv_norm(width, WIDTH, 1)) for width in encoder_widths)
        self.levels = nn.ModuleList(nn.Sequential(*_build_conv_norm(WIDTH, WIDTH, 3)) for _ in encoder_widths)
        self.climbs = nn.ModuleList(_build_upsampler(upsample_count) for upsample_count in range(len(encoder_widths)))

    def forward(self, stage_outputs: Sequence[Tensor]) -> Tensor:
        merged_features = [
            lateral_block(stage_output)
            for lateral_block, stage_output in zip(self.laterals, stage_outputs, strict=True)
        ]
        for index in reversed(range(len(merged_features) - 1)):
            merged_features[index] = merged_features[index] + F.interpolate(
                merged_features[index + 1], scale_factor=2.0
            )
        return average_tensors(
            upsample_block(level_block(features))
            for upsample_block, level_block, features in zip(self.climbs, self.levels, merged_features, strict=True)
        )


class Head(nn.Module):
    def __init__(self, logit_count: int) -> None:
        super().__init__()
        bottleneck_width = WIDTH // 2
        self.residual = nn.Sequential(
            *_build_conv_norm(WIDTH, bottleneck_width, 1),
            nn.ReLU(inplace=True),
            *_build_conv_norm(bottleneck_width, bottleneck_width, 3),
            *_build_conv_norm(bottleneck_width, WIDTH, 1),
            ChannelGate(),
        )
        self.cls = nn.Conv2d(WIDTH, logit_count, 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.cls((self.residual(features) + features).relu())


class ChannelGate(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.seq = nn.Sequential(nn.Linear(WIDTH, WIDTH // 16), nn.ReLU(), nn.Linear(WIDTH // 16, WIDTH), nn.Sigmoid())

    def forward(self, features: Tensor) -> Tensor:
        return features * self.seq(features.mean((2, 3)))[..., None, None]


def _build_conv_norm(input_channel_count: int, output_channel_count: int, kernel_size: int) -> list[nn.Module]:
    return [
        nn.Conv2d(input_channel_count, output_channel_count, kernel_size, padding=kernel_size // 2),
        nn.BatchNorm2d(output_channel_count),
    ]


def _build_upsampler(upsample_count: int) -> nn.Sequential:
    blocks = [
        build_conv_block(WIDTH, WIDTH).append(nn.UpsamplingBilinear2d(scale_factor=2)) for _ in range(upsample_count)
    ]
    return nn.Sequential(*blocks or [build_conv_block(WIDTH, WIDTH)])


_RENAMES = [
    (r"^encoder\.stages\.0\.0\.", "ops.backbone.resnet.conv1."),
    (r"^encoder\.stages\.0\.1\.", "ops.backbone.resnet.bn1."),
    (r"^encoder\.stages\.1\.1\.", "ops.backbone.resnet.layer1."),
    (r"^encoder\.stages\.", "ops.backbone.resnet.layer"),
    *((rf"\.laterals\.{level}\.", f".0.fpn_inner{level + 1}.") for level in range(4)),
    *((rf"\.levels\.{level}\.", f".0.fpn_layer{level + 1}.") for level in range(4)),
    (r"\.climbs\.", ".1.blocks."),
    (r"\.residual\.", ".blocks.0."),
    (r"^fuse_gate\.", "fuse_conv.se."),
    (r"^guide\.", "gatt.conv."),
]
ARCHITECTURES = {"guided_resnext101": Architecture(GuidedNet, _RENAMES)}
