"""Convolution blocks, patch tiling and ImageNet statistics shared by several networks."""

import torch
from torch import Tensor, nn

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def build_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    """Build a 3 x 3 convolution followed by batch normalization and ReLU.

    Args:
        in_channels: Channel count of the feature map that the block receives.
        out_channels: Number of convolution filters.
        stride: Spatial downsampling factor along both axes.

    Returns:
        The three layers in sequence.
    """
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


def split_into_patches(images: Tensor, patch_size_px: int) -> Tensor:
    """Split images into non-overlapping square patches.

    Args:
        images: Batch, (n, channels, height, width), whose height and width are multiples of `patch_size_px`.
        patch_size_px: Side length of a patch.

    Returns:
        A channels-last batch of the patches, in row-major order for each image.
    """
    patch_grid = images.unflatten(3, (-1, patch_size_px)).unflatten(2, (-1, patch_size_px))
    return patch_grid.permute(0, 2, 4, 1, 3, 5).flatten(0, 2).contiguous(memory_format=torch.channels_last)


def join_patches(patches: Tensor, batch_shape: torch.Size) -> Tensor:
    """Reassemble the patches produced by `split_into_patches`.

    Args:
        patches: Batch of patches. Its channel count may differ from that of the original images.
        batch_shape: Shape of the original batch.

    Returns:
        The batch of full images.
    """
    batch_size, _, height, width = batch_shape
    patch_grid = patches.unflatten(0, (batch_size, height // patches.shape[2], width // patches.shape[3]))
    return patch_grid.permute(0, 3, 1, 4, 2, 5).reshape(batch_size, -1, height, width)
