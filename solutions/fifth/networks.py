"""The fifth place network: one HRNetV2-W32 per image, with feature fusion before every stage."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn

from ..views import resize_bilinear
from ..weights import Architecture

BRANCH_WIDTHS = (32, 64, 128, 256)


class DualHRNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.loc_net, self.cls_net = HRNetStream(logit_count=2), HRNetStream(logit_count=4)

    def forward(self, pre: Tensor, post: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the logits of a batch of pairs.

        Args:
            pre: Normalized pre images, `(batch, 3, height, width)`.
            post: Normalized post images of the same shape.

        Returns:
            The building and damage logits, at stride 4.
        """
        pre_branches, post_branches = [self.loc_net.stem(pre)], [self.cls_net.stem(post)]
        for stage_index in range(len(self.loc_net.stages)):
            branch_pairs = zip(
                self.loc_net.apply_transition(stage_index, pre_branches),
                self.cls_net.apply_transition(stage_index, post_branches),
                strict=True,
            )
            pair_features = [torch.cat(branch_pair, 1) for branch_pair in branch_pairs]
            pre_branches, post_branches = (
                self.loc_net.run_stage(stage_index, pair_features),
                self.cls_net.run_stage(stage_index, pair_features),
            )
        return self.loc_net.compute_logits(pre_branches), self.cls_net.compute_logits(post_branches)


class HRNetStream(nn.Module):
    """One of the two HRNets. `trades`, a state dict key, holds the 1 x 1 convolutions that fuse their features."""

    def __init__(self, logit_count: int) -> None:
        super().__init__()
        backbone: Any = timm.create_model("hrnet_w32", pretrained=False)
        for layer in backbone.modules():
            if isinstance(layer, nn.Upsample):
                layer.mode = "bilinear"
        # The first ReLU comes after the second convolution, not before it as in HRNet.
        self.stem = nn.Sequential(
            backbone.conv1, backbone.bn1, backbone.conv2, backbone.act1, backbone.bn2, backbone.act2, backbone.layer1
        )
        self.transitions: Any = nn.ModuleList([backbone.transition1, backbone.transition2, backbone.transition3])
        self.trades: Any = nn.ModuleList(
            nn.ModuleList(
                _build_pointwise_block(2 * width, width, bias=False) for width in BRANCH_WIDTHS[:branch_count]
            )
            for branch_count in (2, 3, 4)
        )
        self.stages = nn.ModuleList([backbone.stage2, backbone.stage3, backbone.stage4])
        width = sum(BRANCH_WIDTHS)
        self.last_layer = _build_pointwise_block(width, width, bias=True).append(nn.Conv2d(width, logit_count, 1))

    def apply_transition(self, stage_index: int, branches: Sequence[Tensor]) -> list[Tensor]:
        """Add a lower-resolution branch, derived from the coarsest existing one.

        Args:
            stage_index: Index of the next stage.
            branches: Feature maps, from fine to coarse.

        Returns:
            The input branches of that stage.
        """
        return [
            transition(branches[min(index, len(branches) - 1)])
            for index, transition in enumerate(self.transitions[stage_index])
        ]

    def run_stage(self, stage_index: int, pair_features: Sequence[Tensor]) -> list[Tensor]:
        """Fuse the features of both streams and run one stage.

        Args:
            stage_index: Position of the HRNet stage, which selects its fusion convolutions and blocks.
            pair_features: For each branch, the pre and post features concatenated along the channel axis.

        Returns:
            The stage's output branches.
        """
        return self.stages[stage_index](
            [fusion(features) for fusion, features in zip(self.trades[stage_index], pair_features, strict=True)]
        )

    def compute_logits(self, branches: Sequence[Tensor]) -> Tensor:
        """Apply the segmentation head.

        Args:
            branches: Output branches of the last stage, from fine to coarse.

        Returns:
            Logits at the resolution of the finest branch.
        """
        return self.last_layer(
            torch.cat([resize_bilinear(features, branches[0].shape[2:]) for features in branches], 1)
        )


def _build_pointwise_block(input_channel_count: int, output_channel_count: int, bias: bool) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(input_channel_count, output_channel_count, 1, bias=bias),
        nn.BatchNorm2d(output_channel_count),
        nn.ReLU(inplace=True),
    )


_STEM_LAYER_NAMES = {0: "conv1", 1: "bn1", 2: "conv2", 4: "bn2", 6: "layer1"}
_RENAMES = [
    *((rf"\.stem\.{index}\.", f".{name}.") for index, name in _STEM_LAYER_NAMES.items()),
    *((rf"\.stages\.{stage_index}\.", f".stage{stage_index + 2}.") for stage_index in range(3)),
    *((rf"^(loc|cls)_net\.trades\.{stage_index}\.", rf"fuse_\1_stage{stage_index + 1}.") for stage_index in range(3)),
]
ARCHITECTURES = {"dual_hrnet": Architecture(DualHRNet, _RENAMES)}
