"""The ChangeOS network: a shared Swin-T backbone, one feature pyramid per image, and a fused damage head."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torchvision.models import swin_t

from ..weights import Architecture

STAGE_WIDTHS = (96, 192, 384, 768)
WIDTH = 256


class ChangeOS(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.swin = swin_t().features
        self.pre_pyramid, self.post_pyramid = FeaturePyramid(), FeaturePyramid()
        self.fuse = nn.Sequential(
            nn.Conv2d(2 * WIDTH, WIDTH, 1),
            LayerNorm2d(WIDTH, eps=1e-6),
            nn.GELU(),
            nn.Conv2d(WIDTH, WIDTH, 1),
            LayerNorm2d(WIDTH, eps=1e-6),
        )
        self.buildings, self.damage = nn.Conv2d(WIDTH, 1, 1), nn.Conv2d(WIDTH, 5, 1)

    def forward(self, pre: Tensor, post: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the logits of a batch of pairs.

        Args:
            pre: Normalized pre images, `(batch, 3, height, width)`.
            post: Normalized post images of the same shape.

        Returns:
            The building logit, and the logits of the background and DMG-0..3, at stride 4.
        """
        pre_features, post_features = (
            self.pre_pyramid(self._extract_stage_outputs(pre)),
            self.post_pyramid(self._extract_stage_outputs(post)),
        )
        return self.buildings(pre_features), self.damage(self.fuse(torch.cat([pre_features, post_features], 1)))

    def _extract_stage_outputs(self, features: Tensor) -> list[Tensor]:
        stage_outputs = []
        for downsample, blocks in zip(self.swin[::2], self.swin[1::2], strict=True):
            features = blocks(downsample(features))
            stage_outputs.append(features.permute(0, 3, 1, 2))  # Swin uses the NHWC layout
        return stage_outputs


class FeaturePyramid(nn.Module):
    """An FPN whose levels are upsampled to stride 4 and averaged."""

    def __init__(self) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(_build_conv_norm(width, 1) for width in STAGE_WIDTHS)
        self.smooth = nn.ModuleList(_build_conv_norm(WIDTH, 3) for _ in STAGE_WIDTHS)
        self.climb = nn.ModuleList(map(_build_upsampler, range(len(STAGE_WIDTHS))))

    def forward(self, stage_outputs: Sequence[Tensor]) -> Tensor:
        level_features = [
            lateral_block(stage_output) for lateral_block, stage_output in zip(self.lateral, stage_outputs, strict=True)
        ]
        for index in reversed(range(len(level_features) - 1)):
            level_features[index] = level_features[index] + F.interpolate(level_features[index + 1], scale_factor=2)
        upsampled_levels = (
            upsample_block(smoothing_block(feature_map))
            for upsample_block, smoothing_block, feature_map in zip(
                self.climb, self.smooth, level_features, strict=True
            )
        )
        return sum(upsampled_levels, next(upsampled_levels)) / len(level_features)


def _build_conv_norm(input_channel_count: int, kernel_size: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(input_channel_count, WIDTH, kernel_size, padding=kernel_size // 2, bias=False), nn.BatchNorm2d(WIDTH)
    )


def _build_upsampler(upsample_count: int) -> nn.Sequential:
    upsample_layers = [nn.UpsamplingBilinear2d(scale_factor=2)] if upsample_count else []
    blocks = (
        nn.Sequential(*_build_conv_norm(WIDTH, 3), nn.ReLU(inplace=True), *upsample_layers)
        for _ in range(max(upsample_count, 1))
    )
    return nn.Sequential(*blocks)


_RENAMES = [
    (r"^swin\.", "encoder.swin.features."),
    *((rf"\.lateral\.{level}\.", f".0.fpn_inner{level + 1}.") for level in range(4)),
    *((rf"\.smooth\.{level}\.", f".0.fpn_layer{level + 1}.") for level in range(4)),
    (r"\.climb\.", ".1.blocks."),
    (r"^pre_pyramid\.", "decoder.loc_neck."),
    (r"^post_pyramid\.", "decoder.dam_neck."),
    (r"^fuse\.", "decoder.fuse_conv."),
    (r"^buildings\.", "head.loc_cls.0."),
    (r"^damage\.", "head.dam_cls.0."),
]
ARCHITECTURES = {"swin_t": Architecture(ChangeOS, _RENAMES)}
