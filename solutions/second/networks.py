"""The second place U-Nets."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from .. import encoders
from ..encoders import Encoder, build_efficientnet_renames, concatenate_pair_channels
from ..unet import Decoder, build_decoder_renames
from ..views import resize_bilinear
from ..weights import Architecture, Renames


class UNet(nn.Module):
    """A U-Net that outputs one building logit for a pre image, or five logits for a pair, sharing the encoder."""

    def __init__(
        self,
        build_encoder: Callable[[], Encoder],
        decoder_widths: Sequence[int],
        gate_reduction: int | None,
        image_count: int,
    ) -> None:
        super().__init__()
        self.encoder = build_encoder()
        *skip_widths, deepest_width = self.encoder.widths
        self.decoder = Decoder(
            [*(image_count * width for width in skip_widths), deepest_width], decoder_widths, gate_reduction
        )
        self.final = nn.Sequential(nn.Conv2d(self.decoder.width, 1 if image_count == 1 else 5, 1))

    def forward(self, pre: Tensor, post: Tensor | None = None) -> Tensor:
        if post is None:
            stage_outputs = self.encoder(pre)
        else:
            *skip_features, deepest_features = self.encoder(torch.cat([pre, post]))
            stage_outputs = [
                *map(concatenate_pair_channels, skip_features),
                deepest_features[len(pre) :],
            ]  # the last stage uses only the post image
        return self.final(resize_bilinear(self.decoder(stage_outputs), pre.shape[2:], align_corners=True))


def _define_architecture(
    build_encoder: Callable[[], Encoder],
    decoder_widths: Sequence[int],
    *,
    image_count: int = 2,
    gate_reduction: int | None = None,
    encoder_renames: Renames = (),
) -> Architecture:
    renames = [*encoder_renames, (r"^encoder\.stages\.", "encoder_stages."), *build_decoder_renames("")]
    return Architecture(partial(UNet, build_encoder, decoder_widths, gate_reduction, image_count), renames, image_count)


ARCHITECTURES = {
    "dpn92_loc": _define_architecture(encoders.build_dpn92, (256, 256, 128, 64), image_count=1),
    "densenet161_loc": _define_architecture(encoders.build_densenet161, (256, 256, 128, 64), image_count=1),
    "dpn92_cls": _define_architecture(encoders.build_dpn92, (256, 256, 128, 64)),
    "densenet161_cls": _define_architecture(encoders.build_densenet161, (256, 192, 96, 64)),
    "seresnext50_cls": _define_architecture(
        partial(encoders.build_senet, "seresnext50_32x4d"),
        (256, 192, 92, 48, 24),
        gate_reduction=2,
        encoder_renames=[(r"^(encoder\.stages\.0)\.0\.", r"\1.conv1."), (r"^(encoder\.stages\.0)\.1\.", r"\1.bn1.")],
    ),
    "efficientnetb2_cls": _define_architecture(
        encoders.build_efficientnet_b2,
        (256, 192, 96, 48),
        encoder_renames=build_efficientnet_renames(
            r"encoder\.stages\.1\.[01]",
            ("_expand_conv", "_bn0", "_depthwise_conv", "_bn1", "_se_reduce", "_se_expand", "_project_conv", "_bn2"),
        ),
    ),
    "resnext101_cls": _define_architecture(partial(encoders.build_resnet, "resnext101_32x8d"), (192, 192, 96, 48)),
}
