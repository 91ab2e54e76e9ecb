"""Deterministic synthetic weights for comparing two implementations of one network.

The stored reference outputs depend on every constant in this file.
"""

from __future__ import annotations

import gzip
import hashlib
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

PARITY_DIRECTORY = Path(__file__).parent

# Layers that end a residual branch or feed a sum. At full scale each of them would double the
# variance, which overflows in networks that are dozens of blocks deep.
_DOWNSCALED_KEY_PATTERN = re.compile(r"(\.bn[23]|\.c1x1_c\.bn|\.fuse_layers\.[\d.]+\.1)\.weight$")


def generate_tensor(key: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return the tensor for an upstream state-dict key; a leading ``module.`` is ignored."""
    if not dtype.is_floating_point:
        return torch.zeros(tuple(shape), dtype=dtype)
    key = key.removeprefix("module.")
    seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:4], "little")
    # RandomState, unlike Generator and torch's RNG, guarantees the same stream in every release.
    noise = 2.0 * np.random.RandomState(seed).random_sample(tuple(shape)) - 1.0
    if len(shape) > 1:  # convolution or linear weight
        values = noise * math.sqrt(5.0 / math.prod(shape[1:]))
    elif key.endswith(".running_var"):
        values = 1.0 + 0.4 * noise
    elif key.endswith(".weight"):  # normalization scale
        values = (0.5 if _DOWNSCALED_KEY_PATTERN.search(key) else 1.0) * (1.0 + 0.2 * noise)
    else:  # bias or running mean
        values = 0.1 * noise
    return torch.from_numpy(np.asarray(values, dtype=np.float32)).to(dtype)


def generate_state_dict(keys_path: str | Path) -> dict[str, torch.Tensor]:
    """Return a full state dict, in upstream's naming, for a ``*.keys.json.gz`` file."""
    spec_by_key = json.loads(gzip.decompress(Path(keys_path).read_bytes()))
    return {
        key: generate_tensor(key, spec["shape"], getattr(torch, spec["dtype"])) for key, spec in spec_by_key.items()
    }
