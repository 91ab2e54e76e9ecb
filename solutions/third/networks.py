"""The third place U-Nets and feature pyramids. Each shares one encoder between the pre and post images."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from dmgbench.models.runtime.blocks import build_conv_block

from .. import encoders
from ..encoders import Encoder, build_efficientnet_renames, concatenate_pair_channels
from ..unet import Decoder, build_decoder_renames
from ..views import resize_bilinear
from ..weights import Architecture, Renames

PYRAMID_WIDTH = 256


class UNet(nn.Module):
    def __init__(self, build_encoder: Callable[[], Encoder], decoder_widths: Sequence[int]) -> None:
        super().__init__()
        self.encoder = build_encoder()
        self.decoder = Decoder([2 * width for width in self.encoder.widths], [*decoder_widths, decoder_widths[-1]])
        self.head = nn.Conv2d(self.decoder.width, 5, 1)

    def forward(self, pre: Tensor, post: Tensor) -> Tensor:
        return self.head(
            self.decoder(
                [concatenate_pair_channels(stage_output) for stage_output in self.encoder(torch.cat([pre, post]))]
            )
        )


class FeaturePyramid(nn.Module):
    def __init__(self, build_encoder: Callable[[], Encoder]) -> None:
        super().__init__()
        self.encoder = build_encoder()
        self.laterals = nn.ModuleList(nn.Conv2d(2 * width, PYRAMID_WIDTH, 1) for width in self.encoder.widths[1:])
        self.levels = nn.ModuleList(_build_level_block() for _ in self.laterals)
        concatenated_width = len(self.levels) * PYRAMID_WIDTH
        self.join = build_conv_block(concatenated_width, concatenated_width)
        self.head = nn.Conv2d(concatenated_width, 5, 3, padding=1)

    def forward(self, pre: Tensor, post: Tensor) -> Tensor:
        stage_outputs = self.encoder(torch.cat([pre, post]))[1:]
        merged_features = [
            lateral_block(concatenate_pair_channels(stage_output))
            for lateral_block, stage_output in zip(self.laterals, stage_outputs, strict=True)
        ]
        for index in reversed(range(len(merged_features) - 1)):
            merged_features[index] = merged_features[index] + resize_bilinear(
                merged_features[index + 1], merged_features[index].shape[2:]
            )
        level_features = [
            resize_bilinear(level_block(features), merged_features[0].shape[2:])
            for level_block, features in zip(self.levels, merged_features, strict=True)
        ]
        return resize_bilinear(self.head(self.join(torch.cat(level_features, 1))), pre.shape[2:])


def _build_level_block() -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for layer_number in (1, 2):
        layers[f"conv{layer_number}"] = nn.Conv2d(PYRAMID_WIDTH, PYRAMID_WIDTH, 3, padding=1, bias=False)
        layers[f"abn{layer_number}"] = nn.BatchNorm2d(PYRAMID_WIDTH)
        layers[f"act{layer_number}"] = nn.LeakyReLU(0.01, inplace=True)
    return nn.Sequential(layers)


def _build_stem_renames(conv_name: str, norm_name: str) -> Renames:
    return [
        (r"^encoder\.stages\.0\.0\.", f"encoder.layer0.{conv_name}."),
        (r"^encoder\.stages\.0\.1\.", f"encoder.layer0.{norm_name}."),
    ]


_STAGE_RENAME = (r"^encoder\.stages\.", "encoder.layer")
_FIRST_STAGE_RENAME = (r"^encoder\.stages\.1\.1\.", "encoder.layer1.")
RESNET_RENAMES = [*_build_stem_renames("conv0", "bn0"), _FIRST_STAGE_RENAME, _STAGE_RENAME]
SENET_RENAMES = [*_build_stem_renames("conv1", "bn1"), _FIRST_STAGE_RENAME, _STAGE_RENAME]
DENSENET_RENAMES = [
    *_build_stem_renames("conv0", "bn0"),
    (r"^encoder\.stages\.(\d)\.1\.", r"encoder.layer\1.0."),
    (r"^encoder\.stages\.(\d)\.2\.", r"encoder.layer\1.1."),
]
EFFICIENTNET_RENAMES = [
    (r"^encoder\.stages\.0\.conv\.", "encoder.stem.conv."),
    (r"^encoder\.stages\.0\.norm\.", "encoder.stem.abn."),
    (r"^encoder\.stages\.\d\.", "encoder.block"),
    *build_efficientnet_renames(
        r"encoder\.block0\.\d",
        (
            "expand_conv",
            "abn0",
            "depthwise_conv",
            "abn1",
            "se_block.squeeze",
            "se_block.expand",
            "project_conv",
            "abn2",
        ),
    ),
]
TRAINING_HEAD_PREFIXES = ("disaster_type_classifier.", "damage_types_classifier.")


def _define_unet(
    build_encoder: Callable[[], Encoder], encoder_renames: Renames, decoder_widths: Sequence[int]
) -> Architecture:
    renames = [*encoder_renames, *build_decoder_renames("decoder."), (r"^head\.", "decoder.final.")]
    return Architecture(
        partial(UNet, build_encoder, decoder_widths), renames, ignored_key_prefixes=TRAINING_HEAD_PREFIXES
    )


def _define_feature_pyramid(
    build_encoder: Callable[[], Encoder], encoder_renames: Renames, min_input_size: int = 32
) -> Architecture:
    renames = [
        *encoder_renames,
        (r"^laterals\.(\d)\.", r"decoder.fpn.bottlenecks.\1.conv."),
        (r"^levels\.", "decoder.fpn.predictors."),
        (r"^join\.0\.", "decoder.final_block.conv1."),
        (r"^join\.1\.", "decoder.final_block.abn1."),
        (r"^head\.", "decoder.final_block.conv2."),
    ]
    return Architecture(
        partial(FeaturePyramid, build_encoder),
        renames,
        min_input_size=min_input_size,
        ignored_key_prefixes=TRAINING_HEAD_PREFIXES,
    )


ARCHITECTURES = {
    "resnet34_unet_v2": _define_unet(partial(encoders.build_resnet, "resnet34"), RESNET_RENAMES, (256, 256, 128, 64)),
    "resnet101_unet_v2": _define_unet(partial(encoders.build_resnet, "resnet101"), RESNET_RENAMES, (384, 256, 128, 64)),
    "seresnext50_unet_v2": _define_unet(
        partial(encoders.build_senet, "seresnext50_32x4d"), SENET_RENAMES, (256, 256, 128, 64)
    ),
    "densenet169_unet_v2": _define_unet(
        partial(encoders.build_transition_densenet, "densenet169"), DENSENET_RENAMES, (256, 256, 128, 128)
    ),
    "resnet101_fpncatv2_256": _define_feature_pyramid(partial(encoders.build_resnet, "resnet101"), RESNET_RENAMES),
    "densenet201_fpncatv2_256": _define_feature_pyramid(
        partial(encoders.build_transition_densenet, "densenet201"), DENSENET_RENAMES
    ),
    "efficientb4_fpncatv2_256": _define_feature_pyramid(encoders.build_efficientnet_b4, EFFICIENTNET_RENAMES),
    "inceptionv4_fpncatv2_256": _define_feature_pyramid(
        encoders.build_inception_v4, [_STAGE_RENAME], min_input_size=75
    ),
}
