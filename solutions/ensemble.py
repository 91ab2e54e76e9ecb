"""The base class and input preprocessing of the published models."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from dmgbench.core.files import compute_sha256
from dmgbench.core.model_metadata import ModelCard, ModelSpec
from dmgbench.models.runtime.blocks import IMAGENET_MEAN, IMAGENET_STD
from dmgbench.models.runtime.torch_model import TorchModel, count_parameters

from .views import View
from .weights import Architecture, Member, find_checkpoint_files


class Ensemble(TorchModel):
    """A published model that consists of one or more checkpoints.

    A subclass sets `architectures`, `members` and `views`, and implements `compute_scores` and `decide`.

    Args:
        spec: Model name, device, precision and weights path. Without a path, the weights are random.

    Raises:
        DmgbenchError: If a checkpoint is missing, ambiguous or incompatible with its architecture.
    """

    architectures: ClassVar[Mapping[str, Architecture]]
    members: ClassVar[Sequence[Member]]
    views: ClassVar[Sequence[View]]

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        checkpoint_paths = (
            None
            if spec.weights is None
            else find_checkpoint_files(Path(spec.weights).expanduser(), self.members, spec.model)
        )
        self.networks: dict[Member, nn.Module] = {}
        parameter_count = 0
        for index, member in enumerate(self.members):
            architecture = self.architectures[member.architecture]
            if checkpoint_paths is None:
                network = architecture.build_random_network(seed=index)
            else:
                network = architecture.load_network(checkpoint_paths[index], spec.model)
            parameter_count += count_parameters(network)
            self.networks[member] = self.optimize_for_inference(network, architecture.build_example_inputs())
        self.card = ModelCard(
            name=spec.model,
            device=str(self.runtime.device),
            precision=self.runtime.precision,
            parameters=parameter_count,
            passes=len(self.members) * len(self.views),
            weights_sha256=None if checkpoint_paths is None else compute_sha256(*checkpoint_paths),
            random_weights=checkpoint_paths is None,
        )

    def get_networks(self, architecture_name: str) -> list[nn.Module]:
        """Return the member networks that have an architecture.

        Args:
            architecture_name: Key of `architectures`.

        Returns:
            The networks, in the order of `members`.
        """
        return [network for member, network in self.networks.items() if member.architecture == architecture_name]


def normalize_imagenet(images: Tensor) -> Tensor:
    """Normalize images with ImageNet's mean and standard deviation, by channel index regardless of color order.

    Args:
        images: Images in 0..1, `(batch, 3, height, width)`.

    Returns:
        Normalized images of the same dtype.
    """
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=images.device)[..., None, None]
    return ((images - mean) / std).to(images.dtype)


def convert_to_bgr(images: Tensor) -> Tensor:
    """Reverse the channel order.

    Args:
        images: RGB images, `(batch, 3, height, width)`.

    Returns:
        BGR images.
    """
    return images.flip(1)


def quantize_probabilities(probabilities: Tensor) -> Tensor:
    """Truncate probabilities to 8 bits, as the original solutions do when they save intermediate results.

    Args:
        probabilities: Values in 0..1.

    Returns:
        Integers in 0..255, in the same floating-point dtype.
    """
    return (probabilities * 255).floor()
