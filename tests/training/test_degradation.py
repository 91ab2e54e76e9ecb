import numpy as np
import pytest
import torch

from dmgbench.data.degradations import ROBUSTNESS_SUITE
from dmgbench.training.augmentation import build_augmented_batch
from dmgbench.training.degradation import apply_gaussian_blur, apply_jpeg_compression, degrade_images


@pytest.fixture(scope="module")
def noise_image():
    noise = np.random.default_rng(0).integers(60, 200, (16, 16, 3), np.uint8)
    return noise.repeat(3, 0).repeat(3, 1)


def convert_to_batch(image):
    return torch.tensor(image).permute(2, 0, 1)[None] / 255


def apply_suite_degradation(image, degradation_kind, level):
    [degradation] = (entry for entry in ROBUSTNESS_SUITE if (entry.kind, entry.level) == (degradation_kind, level))
    return convert_to_batch(degradation.apply(image, image, "tile")[1])


def test_blur_matches_opencv(noise_image):
    sigma = torch.tensor([2.0])
    blurred_images = apply_gaussian_blur(convert_to_batch(noise_image), sigma, sigma)
    torch.testing.assert_close(blurred_images, apply_suite_degradation(noise_image, "blur", 2), rtol=0, atol=1.5 / 255)


@pytest.mark.parametrize(("level", "jpeg_quality"), [(1, 50.0), (3, 10.0)])
def test_jpeg_simulation_matches_libjpeg(noise_image, level, jpeg_quality):
    original_images, expected_images = (
        convert_to_batch(noise_image),
        apply_suite_degradation(noise_image, "jpeg", level),
    )
    simulated_images = apply_jpeg_compression(original_images, torch.tensor([jpeg_quality]))
    assert (simulated_images - expected_images).abs().mean() < 0.15 * (original_images - expected_images).abs().mean()


def test_degradations_vary_by_image_and_ignore_autocast(noise_image):
    images = convert_to_batch(noise_image).repeat(64, 1, 1, 1)
    torch.manual_seed(0)
    degraded_images = degrade_images(images)
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(degrade_images(images), degraded_images)

    assert degraded_images.min() >= 0 and degraded_images.max() <= 1
    assert len(degraded_images.mean((1, 2, 3)).unique()) > 50
    assert torch.equal(images, convert_to_batch(noise_image).expand_as(images))


def test_teacher_receives_undegraded_images_with_same_cutmix():
    crops = torch.arange(1, 5, dtype=torch.uint8).view(4, 1, 1, 1).repeat(1, 7, 64, 64)
    torch.manual_seed(0)
    batch = build_augmented_batch(crops, torch.device("cpu"), 0.5, degrade=True, has_teacher=True)

    assert batch.labels[0].unique().tolist() == [1, 3]
    for teacher_images in batch.teacher_images:
        torch.testing.assert_close(teacher_images[:, 0] * 255, batch.labels.float())
    assert not torch.allclose(batch.post, batch.teacher_images[1])
