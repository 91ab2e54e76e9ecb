"""timm backbones, split into five stages (strides 2 to 32) at the same layers as in the xView2 winners' code."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn

from .weights import Renames

BOTTLENECK_WIDTHS = (64, 256, 512, 1024, 2048)


class Encoder(nn.Module):
    def __init__(self, stages: Sequence[nn.Module], widths: Sequence[int]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.widths = tuple(widths)

    def forward(self, features: Tensor) -> list[Tensor]:
        """Run the stages in sequence.

        Args:
            features: Input images, `(batch, 3, height, width)`.

        Returns:
            The output of each stage, from fine to coarse.
        """
        stage_outputs = []
        for stage in self.stages:
            features = stage(features)
            stage_outputs.append(features)
        return stage_outputs


def concatenate_pair_channels(features: Tensor) -> Tensor:
    """Concatenate the pre and post halves of a batch along the channel axis.

    Args:
        features: `n` pre feature maps followed by `n` post feature maps.

    Returns:
        `n` feature maps with twice the channels.
    """
    return torch.cat(features.chunk(2), 1)


def build_resnet(model_name: str) -> Encoder:
    """Build a ResNet or ResNeXt encoder.

    Args:
        model_name: timm identifier: "resnet34" or a model with bottleneck blocks.

    Returns:
        An encoder without trained weights.
    """
    classifier = _create_classifier(model_name)
    stem = nn.Sequential(classifier.conv1, classifier.bn1, classifier.act1)
    widths = (64, 64, 128, 256, 512) if model_name == "resnet34" else BOTTLENECK_WIDTHS
    return Encoder(
        [
            stem,
            nn.Sequential(classifier.maxpool, classifier.layer1),
            classifier.layer2,
            classifier.layer3,
            classifier.layer4,
        ],
        widths,
    )


def build_senet(model_name: str) -> Encoder:
    """Build an SENet encoder from timm's legacy models, which have the winners' unpadded, ceil-mode max pool.

    Args:
        model_name: timm model name, without the "legacy_" prefix.

    Returns:
        An encoder without trained weights.
    """
    classifier = _create_classifier(f"legacy_{model_name}")
    stages = [
        nn.Sequential(*classifier.layer0),
        nn.Sequential(classifier.pool0, classifier.layer1),
        classifier.layer2,
        classifier.layer3,
        classifier.layer4,
    ]
    return Encoder(stages, (classifier.layer0[-2].num_features, *BOTTLENECK_WIDTHS[1:]))


def build_dpn92() -> Encoder:
    stem, *layers = _create_classifier("dpn92").features
    # The layers are a pool, stages of 3, 4, 20 and 3 blocks, and a final norm.
    stage_layers = [layers[:4], layers[4:8], layers[8:28], layers[28:]]
    stages = [nn.Sequential(stem.conv, stem.bn), *(nn.Sequential(*layer_group) for layer_group in stage_layers)]
    return Encoder(stages, (64, 336, 704, 1552, 2688))


def build_densenet161() -> Encoder:
    """Build a DenseNet-161 encoder whose stages end after each dense block."""
    layers = list(_create_classifier("densenet161").features)
    stage_layers = [layers[:2], layers[2:4], layers[4:6], layers[6:8], layers[8:]]
    return Encoder([nn.Sequential(*layer_group) for layer_group in stage_layers], (96, 384, 768, 2112, 2208))


def build_transition_densenet(model_name: str) -> Encoder:
    """Build a DenseNet encoder whose stages end before each transition's pool, and before the final norm.

    Args:
        model_name: timm identifier of a DenseNet variant.

    Returns:
        An encoder without trained weights.
    """
    classifier = _create_classifier(model_name)
    conv, norm, pool, *layers, last_block, _ = classifier.features
    stages, widths = [nn.Sequential(conv, norm)], [conv.out_channels]
    for block, transition in zip(layers[::2], layers[1::2], strict=True):
        stages.append(
            nn.Sequential(pool, block, nn.Sequential(OrderedDict(norm=transition.norm, conv=transition.conv)))
        )
        widths.append(transition.conv.out_channels)
        pool = transition.pool
    return Encoder([*stages, nn.Sequential(pool, last_block)], [*widths, classifier.num_features])


def build_inception_v4() -> Encoder:
    layers = _create_classifier("inception_v4").features  # slices retain their indices, which match the checkpoints
    return Encoder([layers[:3], layers[3:5], layers[5:10], layers[10:18], layers[18:]], (64, 192, 384, 1024, 1536))


def build_efficientnet_b2() -> Encoder:
    classifier = _create_classifier("tf_efficientnet_b2")
    block_groups = [classifier.blocks[:2], classifier.blocks[2:3], classifier.blocks[3:5], classifier.blocks[5:]]
    stages = [
        nn.Sequential(*(block for block_sequence in layer_group for block in block_sequence))
        for layer_group in block_groups
    ]
    return Encoder([nn.Sequential(classifier.conv_stem, classifier.bn1), *stages], (32, 24, 48, 120, 352))


def build_efficientnet_b4() -> Encoder:
    """Build pytorch-toolbelt's 2019 EfficientNet-B4, with ReLU in the SE blocks and an activation after every norm."""
    classifier = _create_classifier("efficientnet_b4")
    for layer_name, layer in list(classifier.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            layer.eps, layer.act = 1e-3, nn.SiLU(inplace=True)
        elif layer_name.endswith(".se"):
            layer.act1 = nn.ReLU(inplace=True)
    block_sequences = classifier.blocks  # slices retain their indices
    stem = nn.Sequential(
        OrderedDict([("conv", classifier.conv_stem), ("norm", classifier.bn1), ("0", block_sequences[0])])
    )
    return Encoder(
        [stem, block_sequences[1:2], block_sequences[2:3], block_sequences[3:5], block_sequences[5:]],
        (24, 32, 56, 160, 448),
    )


def build_efficientnet_renames(unexpanded_block_pattern: str, layer_names: Sequence[str]) -> Renames:
    """Build the rules that map timm's EfficientNet state dict keys to a checkpoint's keys.

    Args:
        unexpanded_block_pattern: Regex for the blocks without an expansion, whose layers timm names differently.
        layer_names: The checkpoint's names for the eight layers of a block, in order.

    Returns:
        `(pattern, replacement)` pairs.
    """
    timm_names = ("conv_pw", "bn1", "conv_dw", "bn2", "se.conv_reduce", "se.conv_expand", "conv_pwl", "bn3")
    shifted_names = (("conv_pw", "conv_pwl"), ("bn2", "bn3"), ("bn1", "bn2"))
    return [
        *(
            (rf"^({unexpanded_block_pattern})\.{timm_name}\.", rf"\1.{replacement}.")
            for timm_name, replacement in shifted_names
        ),
        *(
            (rf"\.{timm_name}\.", f".{replacement}.")
            for timm_name, replacement in zip(timm_names, layer_names, strict=True)
        ),
    ]


def _create_classifier(model_name: str) -> Any:
    return timm.create_model(model_name, pretrained=False)
