"""Adapter for external torch networks: modules, TorchScript and `torch.export` programs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.identity import compute_fingerprint
from dmgbench.core.model_metadata import ModelCard, ModelSpec
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.external.described_model import DescribedModel
from dmgbench.models.external.description import Description
from dmgbench.models.runtime.output_containers import flatten_outputs
from dmgbench.models.runtime.torch_model import TorchModel, count_parameters
from dmgbench.models.runtime.transfers import copy_to_device, copy_to_numpy

EXAMPLE_SIDE_PX = 128


class DescribedTorchModel(DescribedModel, TorchModel):  # type: ignore[misc]
    """Runs a network unmodified. `optimize_network` applies the built-in models' optimizations to an eager module."""

    memory_format = torch.contiguous_format  # a graph traced in this format may contain views that fail in others
    prepare_images = DamageModel.prepare_images  # `DescribedModel.prepare` defines the input

    def __init__(
        self, network: nn.Module, description: Description, spec: ModelSpec, source: str, weights_sha256: str | None
    ) -> None:
        TorchModel.__init__(self, spec)
        self.apply_description(description, source)
        self.network, self.default_batch_size = network, 1
        self.card = ModelCard(
            name=description.name or spec.model,
            device=str(self.runtime.device),
            precision=self.runtime.precision,
            parameters=count_parameters(network),
            passes=None if description.size else 1,
            licence=description.licence,
            weights_sha256=weights_sha256,
            settings_sha256=compute_fingerprint(description),
        )
        self.normalization_tensors = [
            torch.tensor(values, device=self.runtime.device) for values in (self.divisor, self.offset)
        ]

    def optimize_network(self) -> None:
        """Select the fastest supported memory format and optimize the network in place.

        Raises:
            DmgbenchError: If the network fails on an example input or does not return tensors.
        """
        example_inputs = [argument.float().cpu() for argument in self.build_example_arguments(EXAMPLE_SIDE_PX)]
        with self.translate_network_errors():
            with torch.no_grad():
                extract_output_tensors(
                    self.network.float().cpu().eval()(*example_inputs), self.description, self.source
                )
                self.memory_format = _select_memory_format(self.network, example_inputs)
            self.optimize_for_inference(self.network, example_inputs)
        if self.memory_format != torch.channels_last:
            self.add_warnings("The network fails on channels-last tensors, so it uses the slower contiguous format.")
        self.detect_crop()

    def upload_images(self, images: Sequence[Image]) -> Tensor:
        divisor, offset = self.normalization_tensors
        pixels = copy_to_device(np.stack(images), self.runtime.device).permute(0, 3, 1, 2)
        stacked_images = (pixels / divisor - offset).flatten(0, 1)[None]
        return stacked_images.to(self.runtime.dtype).contiguous(memory_format=self.memory_format)

    def run_network(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        return extract_output_tensors(
            self.run_optimized(self.compute_scores, *arguments), self.description, self.source
        )

    def compute_scores(self, *arguments: Tensor) -> Any:  # type: ignore[override]
        return self.network(*arguments)

    def download_output(self, output: Tensor) -> NDArray[Any]:
        return copy_to_numpy(output.float())


def _select_memory_format(network: Any, example_inputs: Sequence[Tensor]) -> torch.memory_format:
    """Convert to channels-last unless the network fails with it, as some `view` calls and 3D convolutions do."""
    try:
        network.to(memory_format=torch.channels_last)(
            *(tensor.to(memory_format=torch.channels_last) for tensor in example_inputs)
        )
    except RuntimeError:
        network.to(memory_format=torch.contiguous_format)
        return torch.contiguous_format
    return torch.channels_last


def extract_output_tensors(network_output: Any, description: Description, source: str) -> list[Tensor]:
    """Extract the tensors from a network's return value.

    Args:
        network_output: A tensor, or a container that `flatten_outputs` supports.
        description: The network's description, whose `outputs` order any fields of the same names.
        source: File path or callable reference, for error messages.

    Returns:
        The output tensors as a flat sequence.

    Raises:
        DmgbenchError: If an output is not a tensor.
    """
    outputs = flatten_outputs(network_output, description.outputs)
    for output in outputs:
        if not isinstance(output, Tensor):
            raise DmgbenchError(
                f"{source} returns a value of type {type(output).__name__}. "
                "Make it return a tensor, or a tuple, list, dictionary or dataclass of tensors."
            )
    return outputs
