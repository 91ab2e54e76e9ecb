"""The two-stage network of the `fast` and `slim` models."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dmgbench.models.runtime.blocks import IMAGENET_MEAN, IMAGENET_STD, build_conv_block

DEFAULT_BACKBONE = "resnet18"
RESNET18_WIDTHS = (64, 128, 256)


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, mid_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1, self.bn1, _ = build_conv_block(in_channels, mid_channels, stride)
        self.conv2, self.bn2, _ = build_conv_block(mid_channels, out_channels)
        shortcut_layers = (
            [nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)]
            if stride > 1
            else []
        )
        self.downsample = nn.Sequential(*shortcut_layers)

    def forward(self, features: Tensor) -> Tensor:
        return self.bn2(self.conv2(self.bn1(self.conv1(features)).relu_())).add_(self.downsample(features)).relu_()


class ResNet18Backbone(nn.Module):
    """The first three ResNet-18 stages, with timm's key names. Importing timm would double the startup time."""

    def __init__(
        self, stage_channels: Sequence[int] = RESNET18_WIDTHS, block_channels: Sequence[int] = RESNET18_WIDTHS
    ) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, stage_channels[0], 7, 2, 3, bias=False), nn.BatchNorm2d(stage_channels[0])
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(
                ResidualBlock(in_channels, mid_channels, out_channels, stride),
                ResidualBlock(out_channels, mid_channels, out_channels),
            )
            for in_channels, mid_channels, out_channels, stride in zip(
                (stage_channels[0], *stage_channels[:2]), block_channels, stage_channels, (1, 2, 2), strict=True
            )
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        # Pooling before the ReLU gives the same result and applies the ReLU to a quarter of the values.
        stride4_features = self.layer1(F.max_pool2d(self.bn1(self.conv1(images)), 3, 2, 1).relu_())
        stride8_features = self.layer2(stride4_features)
        return [stride4_features, stride8_features, self.layer3(stride8_features)]


class FeaturePyramid(nn.Module):
    """Merges feature maps, ordered from fine to coarse, into one map at the finest stride."""

    def __init__(self, in_channels: list[int], widths: list[int]) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(
            nn.Conv2d(channel_count, level_width, 1)
            for channel_count, level_width in zip(in_channels, widths, strict=True)
        )
        self.narrow = nn.ModuleList(
            nn.Conv2d(channel_count, level_width, 1, bias=False)
            for channel_count, level_width in zip(widths[1:], widths, strict=False)
        )
        self.mix = nn.ModuleList(build_conv_block(level_width, level_width) for level_width in widths)

    def forward(self, features: list[Tensor]) -> Tensor:
        merged_features = self.mix[-1](self.lateral[-1](features[-1]))
        for level in reversed(range(len(self.narrow))):
            upsampled_features = F.interpolate(self.narrow[level](merged_features), scale_factor=2.0, mode="nearest")
            merged_features = self.mix[level](self.lateral[level](features[level]) + upsampled_features)
        return merged_features


class FastNet(nn.Module):
    """Localizes buildings in the pre image, then classifies damage from both images.

    Inputs are RGB in 0..1, with height and width multiples of 32. Building logits are full resolution: channel 0 is the
    footprint, and channel 1 is its interior (2 px inside the boundary), which separates touching buildings. Damage
    logits are four classes at stride 8. There is no global pooling, so overlapping windows of a scene agree.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: str = DEFAULT_BACKBONE,
        width: int = 16,
        pretrained: bool = False,
        stages: Sequence[int] = RESNET18_WIDTHS,
        middles: Sequence[int] = RESNET18_WIDTHS,
    ) -> None:
        """Build the network. Checkpoints store these argument names in their options.

        Args:
            backbone: Name of a timm model.
            width: Base channel count of the decoders.
            pretrained: Whether to download ImageNet weights for the backbone.
            stages: Output channels of each stage of a ResNet-18 backbone, which pruning changes.
            middles: Channels inside the residual blocks of each stage.
        """
        super().__init__()
        self.trunk: nn.Module
        if backbone.partition(".")[0] == DEFAULT_BACKBONE and not pretrained:
            self.trunk, channel_counts = ResNet18Backbone(stages, middles), list(stages)
        else:
            self.trunk, channel_counts = _build_timm_backbone(backbone, pretrained)
        self.context = None
        if len(channel_counts) == 3:
            # ResNet's last stage has three quarters of its weights; 128 channels give the same accuracy.
            self.context = nn.Sequential(
                build_conv_block(channel_counts[2], 128, 2), build_conv_block(128, 128), build_conv_block(128, 128)
            )
            channel_counts.append(128)
        self.buildings = FeaturePyramid(channel_counts, [3 * width, 4 * width, 6 * width, 8 * width])
        self.building_head = nn.Sequential(nn.Conv2d(3 * width, 2 * 16, 1), nn.PixelShuffle(4))
        self.damage = FeaturePyramid(
            [2 * channel_count for channel_count in channel_counts[1:]], [6 * width, 8 * width, 8 * width]
        )
        self.damage_head = nn.Conv2d(6 * width, 4, 1)
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD).view(1, 3, 1, 1), persistent=False)

    def encode_images(self, images: Tensor) -> list[Tensor]:
        """Normalize and encode images.

        Args:
            images: Batch, (n, 3, height, width), RGB in 0..1.

        Returns:
            The feature maps at strides 4, 8, 16 and 32.
        """
        features = list(self.trunk((images - self.mean) / self.std))
        return features if self.context is None else [*features, self.context(features[-1])]

    def localize_buildings(self, pre_features: list[Tensor]) -> Tensor:
        """Compute the building logits.

        Args:
            pre_features: Encoded pre images.

        Returns:
            The footprint and interior logits, (n, 2, height, width).
        """
        return self.building_head(self.buildings(pre_features))

    def classify_damage(self, pre_features: list[Tensor], post_features: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Compute the damage logits.

        Args:
            pre_features: Encoded pre images.
            post_features: Encoded post images.

        Returns:
            The logits of the four damage classes at stride 8, and the feature maps used for refitting.
        """
        change_features = self.damage(
            [torch.cat(feature_pair, 1) for feature_pair in zip(pre_features[1:], post_features[1:], strict=True)]
        )
        return self.damage_head(change_features), [*pre_features[:3], *post_features[:3], change_features]

    def forward(self, pre: Tensor, post: Tensor, with_features: bool = False) -> tuple[Tensor, ...]:
        pre_features, post_features = map(
            list,
            zip(*(feature_map.chunk(2) for feature_map in self.encode_images(torch.cat([pre, post]))), strict=True),
        )
        damage_logits, features = self.classify_damage(pre_features, post_features)
        return self.localize_buildings(pre_features), damage_logits, *(features if with_features else ())


def _build_timm_backbone(backbone: str, pretrained: bool) -> tuple[nn.Module, list[int]]:
    import timm

    if backbone.startswith("resnet"):
        network = timm.create_model(backbone, pretrained, features_only=True, out_indices=(1, 2, 3))
    else:
        network = timm.create_model(
            backbone, pretrained, features_only=True, out_indices=(-4, -3, -2, -1), drop_path_rate=0.2
        )
    return network, network.feature_info.channels()  # type: ignore[union-attr, operator]
