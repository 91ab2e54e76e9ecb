"""Vectorized batch augmentation on the training device: degradations or color jitter, and CutMix."""

from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from dmgbench.models.architecture import TrainingBatch
from dmgbench.models.losses import NO_PRE
from dmgbench.training.degradation import degrade_images

JITTER_PROBABILITY = 0.7  # per image
# (neutral value, amplitude) of blur, saturation, contrast, haze, gain, noise, gamma and the three channel gains.
JITTER_RANGES = ((0, 0.9), (1, 0.35), (1, 0.35), (0, 0.06), (1, 0.25), (0, 0.015), (1, 0.2), *[(1, 0.07)] * 3)


def build_augmented_batch(
    crops: Tensor, device: torch.device, cutmix_fraction: float = 0, *, degrade: bool = False, has_teacher: bool = False
) -> TrainingBatch:
    """Move crops to the device and augment them.

    Args:
        crops: uint8 crops on the host, `(n, 7, size, size)`: pre RGB, post RGB and labels.
        device: Training device.
        cutmix_fraction: Fraction of the crops that receive a region of another crop.
        degrade: Apply `degrade_images` instead of the milder `apply_color_jitter`.
        has_teacher: Whether a teacher reads the batch. With `degrade`, it receives the images without degradations.

    Returns:
        The images and labels. Pre pixels are 0 where the labels have the `NO_PRE` flag.
    """
    crops, crop_size_px = crops.to(device, non_blocking=True), crops.shape[-1]
    labels = crops[:, 6].contiguous()
    images = torch.cat([crops[:, :3], crops[:, 3:6]]).contiguous(memory_format=torch.channels_last) / 255
    augmented_images = degrade_images(images) if degrade else apply_color_jitter(images)
    image_pairs = [augmented_images.chunk(2), *([images.chunk(2)] if degrade and has_teacher else [])]
    for pre_images, _ in image_pairs:
        pre_images.mul_((labels < NO_PRE)[:, None])
    # CutMix: paste a region of another crop, so that the event's appearance does not predict the class.
    if cutmix_count := int(len(crops) * cutmix_fraction):
        top, left = torch.randint(crop_size_px // 2, (2,)).tolist()
        height, width = torch.randint(crop_size_px // 3, crop_size_px * 3 // 4, (2,)).tolist()
        for batch in (labels, *chain(*image_pairs)):
            region = batch[..., top : top + height, left : left + width]
            region[:cutmix_count] = region[-cutmix_count:].clone()
    pre_images, post_images = image_pairs[0]
    return TrainingBatch(pre_images, post_images, labels, teacher_images=image_pairs[-1])


def apply_color_jitter(images: Tensor) -> Tensor:
    """Randomize color, haze, sharpness and noise per image, to simulate other illumination and sensors.

    Args:
        images: Float images in 0..1, `(n, 3, height, width)`.

    Returns:
        New images of the same shape and range. Each is jittered with probability `JITTER_PROBABILITY`.
    """
    neutral_values, amplitudes = torch.tensor(JITTER_RANGES).T[..., None, None]
    is_jittered = torch.rand(len(images), 1, 1, 1) < JITTER_PROBABILITY
    jitter_parameters = neutral_values + is_jittered * amplitudes * torch.empty(
        len(images), len(JITTER_RANGES), 1, 1
    ).uniform_(-1, 1)
    blur_weight, saturation, contrast, haze_offset, gain, noise_sigma, gamma, channel_gains = jitter_parameters.to(
        images.device
    ).split([1] * 7 + [3], 1)
    jittered_images = torch.lerp(images, F.avg_pool2d(images, 3, 1, 1, count_include_pad=False), blur_weight)
    jittered_images = torch.lerp(jittered_images.mean(1, keepdim=True), jittered_images, saturation)
    jittered_images = torch.lerp(jittered_images.mean((2, 3), keepdim=True), jittered_images, contrast)
    jittered_images = torch.addcmul(haze_offset, jittered_images, gain * channel_gains)
    return jittered_images.addcmul_(torch.randn_like(jittered_images), noise_sigma).clamp_(0, 1).pow_(gamma)
