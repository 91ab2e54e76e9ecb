"""The first place U-Nets: four backbones, each with a localization and a damage variant."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from .. import encoders
from ..encoders import Encoder, concatenate_pair_channels
from ..unet import Decoder
from ..weights import Architecture, Renames

WIDE_DECODER_WIDTHS = (320, 160, 96, 64, 48)
NARROW_DECODER_WIDTHS = (256, 128, 64, 48, 32)


class UNet(nn.Module):
    """A U-Net that outputs one building logit for a pre image, or five logits for a pair, sharing all its weights."""

    def __init__(
        self,
        build_encoder: Callable[[], Encoder],
        decoder_widths: Sequence[int],
        gate_reduction: int | None,
        image_count: int,
    ) -> None:
        super().__init__()
        self.encoder = build_encoder()
        self.decoder = Decoder(self.encoder.widths, decoder_widths, gate_reduction)
        self.res = nn.Conv2d(image_count * self.decoder.width, 1 if image_count == 1 else 5, 1)

    def forward(self, pre: Tensor, post: Tensor | None = None) -> Tensor:
        if post is None:
            return self.res(self.decoder(self.encoder(pre)))
        return self.res(concatenate_pair_channels(self.decoder(self.encoder(torch.cat([pre, post])))))


def _build_renames(has_gates: bool) -> Renames:
    merge_suffix = "_2.0" if has_gates else "_2"
    return [
        *((rf"^encoder\.stages\.{stage}\.", f"conv{1 + stage}.") for stage in range(5)),
        *((rf"^decoder\.rise\.{step}\.1\.", f"conv{6 + step}.layer.0.") for step in range(5)),
        *((rf"^decoder\.merge\.{step}\.0\.", f"conv{6 + step}{merge_suffix}.layer.0.") for step in range(4)),
        *((rf"^decoder\.merge\.{step}\.2\.", f"conv{6 + step}_2.1.") for step in range(4)),
    ]


FAMILIES: dict[str, tuple[Callable[[], Encoder], Sequence[int], int | None]] = {
    "res34": (partial(encoders.build_resnet, "resnet34"), WIDE_DECODER_WIDTHS, None),
    "res50": (partial(encoders.build_senet, "seresnext50_32x4d"), NARROW_DECODER_WIDTHS, None),
    "dpn92": (encoders.build_dpn92, NARROW_DECODER_WIDTHS, 16),
    "se154": (partial(encoders.build_senet, "senet154"), WIDE_DECODER_WIDTHS, None),
}

ARCHITECTURES = {
    f"{family}_{task}": Architecture(
        partial(UNet, encoder, widths, gate_reduction, image_count), _build_renames(bool(gate_reduction)), image_count
    )
    for family, (encoder, widths, gate_reduction) in FAMILIES.items()
    for task, image_count in (("loc", 1), ("cls", 2))
}
