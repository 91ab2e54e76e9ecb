"""The land-cover networks of Zhang et al. 2022, and their checkpoints."""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.errors import DmgbenchError, build_missing_extra_error
from dmgbench.data.loveda.tiles import CLASSES
from dmgbench.models.checkpoint import Checkpoint, Options, read_checkpoint_file
from dmgbench.models.runtime.blocks import IMAGENET_MEAN, IMAGENET_STD
from dmgbench.models.runtime.devices import Runtime

SEGMENTER_CLASS_NAMES = {"unet": "Unet", "deeplabv3plus": "DeepLabV3Plus"}  # classes in segmentation_models_pytorch
SIZE_MULTIPLE_PX = 32


class Segmenter(nn.Module):
    """Maps RGB images in 0..1, of any size, to LoveDA class logits."""

    mean: Tensor
    std: Tensor

    def __init__(self, architecture: str, backbone: str, pretrained: bool = False) -> None:
        super().__init__()
        self.network = _build_smp_network(architecture, backbone, pretrained)
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD).view(1, 3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        padded_images = F.pad(
            (images - self.mean) / self.std, (0, -width % SIZE_MULTIPLE_PX, 0, -height % SIZE_MULTIPLE_PX)
        )
        return self.network(padded_images)[..., :height, :width]


def compute_land_cover_logits(network: nn.Module, image: Image, runtime: Runtime) -> Tensor:
    """Compute the land-cover logits of one image.

    Args:
        network: Segmenter in evaluation mode on `runtime.device`.
        image: RGB uint8 image, (height, width, 3).
        runtime: Device and precision.

    Returns:
        Float32 logits, (classes, height, width).
    """
    image_batch = torch.tensor(image, device=runtime.device)[None].permute(0, 3, 1, 2) / 255
    with torch.no_grad(), runtime.autocast():
        return network(image_batch)[0].float()


def predict_land_cover(network: nn.Module, image: Image, runtime: Runtime) -> Mask:
    """Predict the land-cover class of each pixel.

    Args:
        network: Segmenter in evaluation mode on `runtime.device`.
        image: RGB uint8 image, (height, width, 3).
        runtime: Device and precision.

    Returns:
        A mask with LoveDA's class indices, which start at 1.
    """
    return (1 + compute_land_cover_logits(network, image, runtime).max(0).indices).to(torch.uint8).cpu().numpy()


def read_segmenter_checkpoint(checkpoint_path: Path) -> Checkpoint:
    """Read a land-cover checkpoint.

    Args:
        checkpoint_path: Safetensors file written by `study fairness-a`.

    Returns:
        The checkpoint, whose network is a `Segmenter`.

    Raises:
        DmgbenchError: If the file is not a valid land-cover checkpoint, or the `loveda` extra is not installed.
    """

    def build_segmenter(architecture: str, options: Options) -> Segmenter:
        if architecture not in SEGMENTER_CLASS_NAMES:
            raise DmgbenchError(
                f"{checkpoint_path} is not a land-cover checkpoint written by `dmgbench study fairness-a`. "
                "For damage models use `eval --by`."
            )
        return Segmenter(architecture, options["backbone"])

    return read_checkpoint_file(checkpoint_path, build_segmenter)


def _build_smp_network(architecture: str, backbone: str, pretrained: bool) -> nn.Module:
    try:
        import segmentation_models_pytorch as smp
    except ImportError as error:
        raise build_missing_extra_error("A land-cover network", "loveda") from error
    import timm

    if ":" in backbone or not timm.is_model(backbone):  # a name with a colon triggers a download
        raise DmgbenchError(f"timm has no backbone {backbone!r}. Use one such as resnet50 or resnet18.")
    network_factory = partial(getattr(smp, SEGMENTER_CLASS_NAMES[architecture]), f"tu-{backbone}", classes=len(CLASSES))
    try:
        network = network_factory(encoder_weights=None)
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        raise DmgbenchError(
            f"Cannot build {architecture} on {backbone} ({error}). Use resnet50 or resnet18."
        ) from error
    try:
        return network_factory(encoder_weights=True) if pretrained else network
    except Exception as error:  # timm, the hub client and its HTTP library raise unrelated exception types
        raise DmgbenchError(
            f"Cannot download the ImageNet weights of {backbone} from the Hugging Face Hub ({type(error).__name__}). "
            "Run once with network access, or add --no-pretrained to start from random weights."
        ) from error
