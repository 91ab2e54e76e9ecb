"""Checkpoint file discovery and weight loading for the published models."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import Tensor, nn

from dmgbench.core.errors import DmgbenchError
from dmgbench.models.runtime.weight_files import read_state_dict, validate_state_dict

type Renames = Sequence[tuple[str, str]]  # (pattern, replacement) regular expressions, applied in order


@dataclass(frozen=True)
class Architecture:
    """A network constructor, and the mapping from its state dict keys to those of the authors' checkpoints."""

    build_network: Callable[[], nn.Module]
    renames: Renames  # from this network's state dict keys to the checkpoint's
    image_count: int = 2  # 1 if the network takes only the pre image
    min_input_size: int = 32
    ignored_key_prefixes: tuple[str, ...] = ()  # training-only heads, which inference does not use

    def build_example_inputs(self) -> list[Tensor]:
        """Return all-zero inputs of the minimum size, for tracing the network."""
        return [torch.zeros(1, 3, self.min_input_size, self.min_input_size)] * self.image_count

    def get_checkpoint_key(self, key: str) -> str:
        """Translate a state dict key by applying `renames`.

        Args:
            key: Key in this network's state dict.

        Returns:
            The key in the authors' checkpoints.
        """
        for pattern, replacement in self.renames:
            key = re.sub(pattern, replacement, key)
        return key

    def load_network(self, checkpoint_path: Path, model_name: str) -> nn.Module:
        """Build the network and load one of the authors' checkpoints into it.

        Args:
            checkpoint_path: File whose state dict has the authors' key names.
            model_name: Name for error messages.

        Returns:
            The network on the CPU, in `eval` mode.

        Raises:
            DmgbenchError: If the file cannot be read, or its keys or shapes do not match the network.
        """
        network = self._build_uninitialized_network()
        network_state = {self.get_checkpoint_key(key): tensor for key, tensor in network.state_dict().items()}
        checkpoint_state = {
            key: tensor
            for key, tensor in read_state_dict(checkpoint_path, network_state).items()
            if not key.startswith(self.ignored_key_prefixes)
        }
        validate_state_dict(
            {key: tensor.shape for key, tensor in network_state.items()}, checkpoint_state, model_name, checkpoint_path
        )
        for key, tensor in checkpoint_state.items():
            network_state[key].copy_(tensor)
        return network

    def build_random_network(self, seed: int) -> nn.Module:
        """Build the network with random weights, for timing.

        The kernels attenuate the activations and the biases are non-zero, which avoids both overflow and denormals.

        Args:
            seed: Initial state of the noise generator. Equal seeds give equal weights.

        Returns:
            The network on the CPU, in `eval` mode.
        """
        network = self._build_uninitialized_network()
        state_dict = network.state_dict()
        # All tensors share one noise buffer: sampling a billion weights would take longer than the benchmark.
        noise_buffer = torch.empty(len(state_dict) + max(tensor.numel() for tensor in state_dict.values()))
        noise_buffer.uniform_(-1, 1, generator=torch.Generator().manual_seed(seed))
        for offset, (name, tensor) in enumerate(state_dict.items()):
            if tensor.ndim > 1 or name.endswith("bias"):
                scale = tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1
                torch.mul(noise_buffer[offset : offset + tensor.numel()].view_as(tensor), scale, out=tensor)
            else:
                tensor.fill_(name.endswith(("weight", "running_var")))
        return network

    def _build_uninitialized_network(self) -> nn.Module:
        with torch.device("meta"):  # skips weight initialization
            network = self.build_network()
        return network.to_empty(device="cpu").eval()


@dataclass(frozen=True)
class Member:
    """One checkpoint of an ensemble."""

    architecture: str
    file_patterns: tuple[str, ...]  # glob patterns, in order of preference


def find_checkpoint_files(weights_path: Path, members: Sequence[Member], model_name: str) -> list[Path]:
    """Find the checkpoint file of each ensemble member, ignoring letter case.

    Args:
        weights_path: Directory to search recursively or, if there is one member, its checkpoint file.
        members: File name patterns of each required checkpoint.
        model_name: Name for error messages.

    Returns:
        One path per member, in order.

    Raises:
        DmgbenchError: If `weights_path` does not exist, or a member has no matching file or several.
    """
    if not weights_path.exists():
        raise DmgbenchError(f"There is no weights file or directory {weights_path}. Check the path.")
    if not weights_path.is_dir():
        if len(members) > 1:
            raise DmgbenchError(
                f"{weights_path} is one file, but {model_name} has {len(members)} checkpoints. "
                "Extract any archive, and specify the directory that contains them."
            )
        return [weights_path]
    file_paths = sorted(path for path in weights_path.rglob("[!.]*") if path.is_file())
    matches_by_member = [_match_files(file_paths, member) for member in members]
    if missing_patterns := [
        " or ".join(member.file_patterns)
        for member, matching_paths in zip(members, matches_by_member, strict=True)
        if not matching_paths
    ]:
        raise DmgbenchError(
            f"{weights_path} lacks {len(missing_patterns)} of the {len(members)} checkpoints of {model_name}: "
            f"{', '.join(missing_patterns)}. "
            "Specify a directory that contains all the released files, with their original names."
        )
    for matching_paths in matches_by_member:
        if len(matching_paths) > 1:
            raise DmgbenchError(
                f"{matching_paths[0]} and {matching_paths[1]} could be the same checkpoint of {model_name}. "
                "Remove one of them."
            )
    return [matching_paths[0] for matching_paths in matches_by_member]


def _match_files(file_paths: Sequence[Path], member: Member) -> list[Path]:
    for pattern in member.file_patterns:
        if matching_paths := [path for path in file_paths if fnmatchcase(path.name.lower(), pattern.lower())]:
            return matching_paths
    return []
