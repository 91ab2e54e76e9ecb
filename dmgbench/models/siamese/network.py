"""The two-stage Siamese U-Net of Gholami et al. 2022."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dmgbench.models.runtime.blocks import build_conv_block

CHANNELS_BY_LEVEL = {1: 16, 2: 32, 3: 64, 4: 128}


def build_double_conv(name_prefix: str, in_channels: int, out_channels: int) -> nn.Sequential:
    """Build two convolution blocks with the layer names of the authors' checkpoint.

    Args:
        name_prefix: Start of each layer's state dict key.
        in_channels: Channel count of the feature map that the first block receives.
        out_channels: Number of output channels of both blocks.

    Returns:
        The six layers in sequence.
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for block_number, block_in_channels in ((1, in_channels), (2, out_channels)):
        for layer_type, layer in zip(
            ("conv", "norm", "relu"), build_conv_block(block_in_channels, out_channels), strict=True
        ):
            layers[f"{name_prefix}{layer_type}{block_number}"] = layer
    return nn.Sequential(layers)


class SiameseUNet(nn.Module):
    """The network of Gholami et al. 2022, with the key names of its authors' checkpoint.

    Each image is standardized by its per-channel mean and standard deviation. Building logits are
    (background, building); damage logits are (background, DMG-0..3); both are full size.
    """

    def __init__(self) -> None:
        super().__init__()
        for level, channel_count in CHANNELS_BY_LEVEL.items():
            self.add_module(
                f"encoder{level}",
                build_double_conv(f"enc{level}", 3 if level == 1 else channel_count // 2, channel_count),
            )
            self.add_module(f"upconv{level}", nn.ConvTranspose2d(2 * channel_count, channel_count, 2, 2))
            self.add_module(f"decoder{level}", build_double_conv(f"dec{level}", 2 * channel_count, channel_count))
            self.add_module(f"upconv{level}_c", nn.ConvTranspose2d(min(4 * channel_count, 256), channel_count, 2, 2))
            self.add_module(f"conv{level}_c", build_double_conv(f"conv{level}", 2 * channel_count, 2 * channel_count))
        self.bottleneck = build_double_conv("bottleneck", 128, 256)
        self.conv_s = nn.Conv2d(16, 2, 1)
        self.conv_c = nn.Conv2d(32, 5, 1)

    @staticmethod
    def standardize_images(images: Tensor) -> Tensor:
        """Standardize each image by its per-channel mean and standard deviation.

        Args:
            images: Batch, (n, 3, height, width).

        Returns:
            The standardized batch, in the same dtype.
        """
        std, mean = torch.std_mean(images.float(), (2, 3), correction=0, keepdim=True)
        return ((images - mean) / std.clamp_min(1e-3)).to(images.dtype)

    def encode_images(self, standardized_images: Tensor) -> list[Tensor]:
        """Run the encoder.

        Args:
            standardized_images: Output of `standardize_images`.

        Returns:
            The feature maps at strides 1, 2, 4, 8 and 16.
        """
        features, activations = [], standardized_images
        for level in CHANNELS_BY_LEVEL:
            features.append(getattr(self, f"encoder{level}")(activations))
            activations = F.max_pool2d(features[-1], 2)
        return [*features, self.bottleneck(activations)]

    def localize_buildings(self, features: list[Tensor]) -> Tensor:
        """Run the localization decoder.

        Args:
            features: Output of `encode_images`.

        Returns:
            The full-resolution (background, building) logits.
        """
        activations = features[-1]
        for level in reversed(CHANNELS_BY_LEVEL):
            activations = getattr(self, f"upconv{level}")(activations)
            activations = getattr(self, f"decoder{level}")(torch.cat([activations, features[level - 1]], 1))
        return self.conv_s(activations)

    def classify_damage(self, pre_features: list[Tensor], post_features: list[Tensor]) -> Tensor:
        """Run the damage decoder on the feature differences.

        Args:
            pre_features: Encoded pre images.
            post_features: Encoded post images.

        Returns:
            The full-resolution (background, DMG-0..3) logits.
        """
        differences = [post_map - pre_map for pre_map, post_map in zip(pre_features, post_features, strict=True)]
        activations = differences[-1]
        for level in reversed(CHANNELS_BY_LEVEL):
            activations = getattr(self, f"upconv{level}_c")(activations)
            activations = getattr(self, f"conv{level}_c")(torch.cat([differences[level - 1], activations], 1))
        return self.conv_c(activations)

    def forward(self, pre: Tensor, post: Tensor) -> tuple[Tensor, Tensor]:
        pre_features, post_features = (
            self.encode_images(self.standardize_images(pre)),
            self.encode_images(self.standardize_images(post)),
        )
        return self.localize_buildings(pre_features), self.classify_damage(pre_features, post_features)
