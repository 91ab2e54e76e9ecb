"""Test-time augmentation: input transforms, and the average of a network's outputs over them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

ENCODER_STRIDE = 32  # of every encoder's last stage
VERTICAL, HORIZONTAL, BOTH_AXES = (2,), (3,), (2, 3)

softmax = partial(torch.softmax, dim=1)


@dataclass(frozen=True)
class View:
    """A test-time transform: resize, flip, then transpose. A 90° rotation is a flip and a transpose."""

    flips: tuple[int, ...] = ()
    transposed: bool = False
    scale: float = 1.0  # sides are rounded to multiples of the stride, which is exact at 256, 512 and 1024 px
    align_corners: bool = False

    def transform_images(self, images: Tensor) -> Tensor:
        """Apply the transform.

        Args:
            images: Images, `(batch, channels, height, width)`.

        Returns:
            The transformed images, in channels-last memory format.
        """
        if self.scale != 1:
            output_size = [
                ENCODER_STRIDE * round(side_px * self.scale / ENCODER_STRIDE) for side_px in images.shape[2:]
            ]
            images = resize_bilinear(images, output_size, self.align_corners)
        images = images.flip(self.flips) if self.flips else images
        return (images.mT if self.transposed else images).contiguous(memory_format=torch.channels_last)

    def invert_transform(self, scores: Tensor, output_size: Sequence[int]) -> Tensor:
        """Map a network's output back to the original orientation and size.

        Args:
            scores: Output for the transformed images.
            output_size: Height and width of the original images.

        Returns:
            Scores that are aligned with the original images.
        """
        scores = scores.mT if self.transposed else scores
        return resize_bilinear(scores.flip(self.flips) if self.flips else scores, output_size, self.align_corners)


FOUR_FLIPS = (View(), View(VERTICAL), View(HORIZONTAL), View(BOTH_AXES))


def average_over_views(
    views: Sequence[View],
    network: Callable[..., Tensor],
    images: Sequence[Tensor],
    activation: Callable[[Tensor], Tensor],
) -> Tensor:
    """Run a network on each view and average the activated outputs.

    Args:
        views: Test-time transforms.
        network: Called with one transformed batch per element of `images`.
        images: The pre batch and, for a damage network, the post batch.
        activation: Converts logits to probabilities.

    Returns:
        The mean at the input size. The activation and the mean use fp32, whatever the network's precision.
    """
    output_size = images[0].shape[2:]
    return average_tensors(
        view.invert_transform(activation(network(*map(view.transform_images, images)).float()), output_size)
        for view in views
    )


def average_tensors(tensors: Iterable[Tensor]) -> Tensor:
    """Average tensors with a running sum, so that only one term is in memory at a time.

    Args:
        tensors: At least one tensor, all of the same shape.

    Returns:
        The element-wise mean.
    """
    tensor_iterator = iter(tensors)
    running_sum, tensor_count = next(tensor_iterator), 1
    for tensor in tensor_iterator:
        running_sum, tensor_count = running_sum + tensor, tensor_count + 1
    return running_sum / tensor_count


def resize_bilinear(features: Tensor, output_size: Sequence[int], align_corners: bool = False) -> Tensor:
    """Resize feature maps with bilinear interpolation.

    Args:
        features: Feature maps, `(batch, channels, height, width)`.
        output_size: Target height and width.
        align_corners: As in `torch.nn.functional.interpolate`.

    Returns:
        The resized maps, or `features` itself if it already has that size.
    """
    if tuple(output_size) == features.shape[2:]:
        return features
    return F.interpolate(features, tuple(output_size), mode="bilinear", align_corners=align_corners)
