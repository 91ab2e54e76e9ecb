"""Loading, training and adaptation of a `package.module:callable` torch module described by a TOML file."""

import copy
import dataclasses
import inspect
import sys
from importlib.util import module_from_spec
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dmgbench.core.damage_classes import DAMAGE_CLASSES
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import compute_sha256
from dmgbench.core.identity import compute_fingerprint
from dmgbench.core.model_metadata import ModelSpec, TrainedOn
from dmgbench.models.architecture import Architecture, Stage, TrainingBatch
from dmgbench.models.checkpoint import Checkpoint, Options, read_checkpoint_file, read_checkpoint_metadata
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.external.described_model import translate_errors
from dmgbench.models.external.description import read_description
from dmgbench.models.external.int8_network import Int8NetworkFile, Int8NetworkModel
from dmgbench.models.external.outputs import OutputReader
from dmgbench.models.external.references import compute_code_digest, instantiate_reference
from dmgbench.models.external.settings import parse_training_data
from dmgbench.models.external.torch_network import DescribedTorchModel, extract_output_tensors
from dmgbench.models.losses import compute_damage_loss, compute_footprint_loss, expand_binary_logit
from dmgbench.models.runtime.blocks import join_patches, split_into_patches
from dmgbench.models.runtime.int8_files import get_int8_path, read_selected_int8_file
from dmgbench.models.runtime.weight_files import is_safetensors_file, load_weights

CUTMIX_FRACTION = 0.3
MIN_PROBABILITY = 1e-6


class DescribedArchitecture(Architecture):
    supports_post_only_training = True
    memory_format = torch.contiguous_format  # the only memory format that every network supports

    def __init__(self, reference: str, network: Any) -> None:
        self.reference, self._initial_network, self._unused_networks = reference, network, [network]
        if not isinstance(network, nn.Module):
            raise DmgbenchError(f"{reference} is not a torch module. Specify a class or function that builds one.")
        if any(map(nn.parameter.is_lazy, network.parameters())):
            raise DmgbenchError(
                f"{reference} has lazy layers. Specify their sizes, or run one forward pass when building it."
            )
        self._module = sys.modules[reference.partition(":")[0]]
        self.description = read_description(Path(inspect.getfile(self._module)))
        self.fixed_size_px = self.description.size
        self.trained_on = parse_training_data(self.description.trained_on)
        self.settings_sha256 = compute_fingerprint(self.description, compute_code_digest(reference))
        self._outputs_checked = False

    def build_network(self, options: Options) -> nn.Module:
        return self._unused_networks.pop() if self._unused_networks else self.initialize_network(options, False)

    def initialize_network(self, options: Options, pretrained: bool) -> nn.Module:
        network = instantiate_reference(self.reference)
        # The reference may return the same instance on every call.
        return copy.deepcopy(network) if network is self._initial_network else network

    def read_checkpoint(self, checkpoint_path: Path, architecture_name: str) -> Checkpoint:
        """Read a checkpoint written by `train` or `adapt`, or a plain state dict.

        Args:
            checkpoint_path: A safetensors or `torch.save` file.
            architecture_name: Name to record in the checkpoint and to use in error messages.

        Returns:
            The checkpoint, with its weights loaded.

        Raises:
            DmgbenchError: If the file is invalid or its tensors do not match the network.
        """
        if is_safetensors_file(checkpoint_path) and "training_tiles" in read_checkpoint_metadata(checkpoint_path):
            checkpoint = read_checkpoint_file(checkpoint_path, lambda _, options: self.build_network(options))
            # The module may have been renamed since the checkpoint was written.
            return dataclasses.replace(checkpoint, architecture=architecture_name)
        network = self.build_network({})
        load_weights(network, checkpoint_path, architecture_name)
        return self._build_checkpoint(network)

    def load_embedded_weights(self) -> Checkpoint | None:
        """Return the weights that the code loads itself, or None if a reseeded rebuild shows that they are random."""
        network = self.build_network({})
        with torch.random.fork_rng(devices=[]), _ReseedingMode():
            rebuilt_network = instantiate_reference(self.reference)
            if rebuilt_network is self._initial_network:  # the network was built at import time
                rebuilt_network = self._reimport_network()
        return (
            self._build_checkpoint(network)
            if all(map(torch.equal, network.parameters(), rebuilt_network.parameters()))
            else None
        )

    def _reimport_network(self) -> Any:
        """Build the network from a second execution of its module, without modifying the imported module."""
        module_spec: Any = self._module.__spec__
        with translate_errors(f"Cannot import {self.reference} twice", "Specify a class or function that builds it"):
            module_spec.loader.exec_module(module := module_from_spec(module_spec))
            referenced_object = attrgetter(self.reference.partition(":")[2])(module)
            return referenced_object if isinstance(referenced_object, nn.Module) else referenced_object()

    def load_model(self, spec: ModelSpec) -> DamageModel:
        """Load the network as an inference model.

        Args:
            spec: Load options. Without `weights`, the weights that the code loads itself are used.

        Returns:
            The inference model, which is the quantized one if `spec` selects int8.

        Raises:
            DmgbenchError: If the weights are invalid, or are random and `spec.allow_random_weights` is false.
        """
        if spec.weights:
            weights_path = Path(spec.weights)
            if int8_file := read_selected_int8_file(
                spec,
                weights_path,
                Int8NetworkFile,
                lambda content: (
                    (content.checkpoint_sha256, content.settings_sha256)
                    == (compute_sha256(weights_path), self.settings_sha256)
                ),
            ):
                return Int8NetworkModel(int8_file, get_int8_path(weights_path), spec.model)
            return self.build_model(
                self.read_checkpoint(weights_path, self.reference), spec, compute_sha256(weights_path)
            )
        embedded_checkpoint = self.load_embedded_weights()
        if not (embedded_checkpoint or spec.allow_random_weights):
            raise DmgbenchError(
                f"{self.reference} has random weights. Specify trained weights with --weights FILE. "
                "Only `dmgbench speed` and `dmgbench train` run without them."
            )
        model = self.build_model(embedded_checkpoint or self._build_checkpoint(self._initial_network), spec, None)
        model.card = replace(model.card, random_weights=not embedded_checkpoint)
        return model

    def build_model(self, checkpoint: Checkpoint, spec: ModelSpec, weights_sha256: str | None) -> DamageModel:
        model = DescribedTorchModel(checkpoint.network, self.description, spec, self.reference, weights_sha256)
        weights_license = checkpoint.licence or self.description.licence
        model.card = replace(model.card, settings_sha256=self.settings_sha256, licence=weights_license)
        if checkpoint.training_tiles:
            declared_training_data = self.trained_on or TrainedOn()
            model.trained_on = TrainedOn(
                declared_training_data.tiles | checkpoint.training_tiles,
                declared_training_data.splits,
                declared_training_data.split_events,
            )
        model.optimize_network()
        return model

    def build_stages(self, options: Options, fine_tuning: bool, teacher: nn.Module | None) -> list[Stage]:
        with translate_errors(f"{self.reference} cannot be copied, which training requires", "Remove non-leaf tensors"):
            copy.deepcopy(self._initial_network)
        return [DescribedStage(architecture=self, cutmix_fraction=CUTMIX_FRACTION)]

    def compute_logits(self, network: Any, pre: Tensor, post: Tensor) -> list[Tensor]:
        if self.description.scores == "classes":
            raise DmgbenchError(f"{self.reference} returns class indices; training requires logits.")
        error_hint = "The input here is a batch of pairs. Check `inputs`, `multiple` and `size` in its TOML file"
        with translate_errors(f"{self.reference} failed", error_hint):
            logits_by_role = self._compute_role_logits(network, pre, post)
        damage_logits = logits_by_role["damage"]
        # Without a buildings output, a pixel is a building if a damage logit exceeds the background logit.
        building_logits = (
            logits_by_role["buildings"]
            if "buildings" in logits_by_role
            else damage_logits[:, 1:].amax(1, keepdim=True) - damage_logits[:, :1]
        )
        binary_logits = [building_logits, *([logits_by_role["interior"]] if "interior" in logits_by_role else [])]
        return [
            *(expand_binary_logit(logits) if logits.shape[1] == 1 else logits for logits in binary_logits),
            damage_logits[:, -len(DAMAGE_CLASSES) :],
        ]

    def _compute_role_logits(self, network: nn.Module, pre: Tensor, post: Tensor) -> dict[str, Tensor]:
        """Return the full-resolution logits of each output role, padding and tiling the input as required."""
        description, (height, width) = self.description, pre.shape[2:]
        size_multiple = description.size or description.multiple
        stacked_pair = F.pad(
            self._normalize_pair(pre, post), (0, -width % size_multiple, 0, -height % size_multiple), "replicate"
        )
        patches = split_into_patches(stacked_pair, size_multiple) if description.size else stacked_pair
        arguments = [chunk.contiguous() for chunk in patches.chunk(2 if description.inputs == "two-images" else 1, 1)]
        outputs = extract_output_tensors(network(*arguments), description, self.reference)
        if network.training:  # auxiliary heads come last, and exist only in training mode
            outputs = outputs[: len(description.outputs)]
        if not self._outputs_checked:
            if description.crop:
                raise DmgbenchError(
                    f"{self.reference} crops its output, so it cannot be trained. Use padded convolutions."
                )
            first_outputs = [output[:1].detach().float().cpu().numpy() for output in outputs]
            OutputReader(description, self.reference).read(first_outputs, tuple(patches.shape[2:]))
            self._outputs_checked = True
        logits_by_role: dict[str, Tensor] = {}
        for role, output in zip(description.outputs, outputs, strict=True):
            if role != "ignore":
                logits = self._convert_to_logits(output.float())
                logits = F.interpolate(logits, patches.shape[2:], mode=description.upsample or "nearest")
                logits_by_role[role] = (join_patches(logits, stacked_pair.shape) if description.size else logits)[
                    ..., :height, :width
                ]
        return logits_by_role

    def _normalize_pair(self, pre: Tensor, post: Tensor) -> Tensor:
        description = self.description
        mean, std = (pre.new_tensor(values * 2).view(6, 1, 1) for values in (description.mean, description.std))
        stacked_pair = torch.cat(
            [images.flip(1) if description.colours == "bgr" else images for images in (pre, post)], 1
        )
        return (stacked_pair * (255 / description.divide_by) - mean) / std

    def _convert_to_logits(self, scores: Tensor) -> Tensor:
        scores = scores[:, None] if scores.ndim == 3 else scores
        if self.description.scores == "logits":
            return scores
        return scores.logit(MIN_PROBABILITY) if scores.shape[1] == 1 else (scores + MIN_PROBABILITY).log()

    def _build_checkpoint(self, network: nn.Module) -> Checkpoint:
        return Checkpoint(self.reference, network.eval(), {}, frozenset(), {}, self.description.licence or "")


class _ReseedingMode(TorchFunctionMode):
    """Reseeds before every torch call and ignores explicit generators, so that random values are not reproducible."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        torch.default_generator.seed()
        return func(*args, **{name: value for name, value in (kwargs or {}).items() if name != "generator"})


@dataclasses.dataclass(kw_only=True)
class DescribedStage(Stage):
    architecture: DescribedArchitecture

    def compute_loss(self, network: Any, batch: TrainingBatch) -> Tensor:
        pre, post, labels, _ = batch
        *binary_logits, damage_logits = self.architecture.compute_logits(network, pre, post)
        return compute_footprint_loss(
            torch.cat([logits.diff(dim=1) for logits in binary_logits], 1), labels
        ) + compute_damage_loss(damage_logits, labels)
