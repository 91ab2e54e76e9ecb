"""The roles that a network's output tensors can have."""

from typing import Literal

type OutputRole = Literal["buildings", "interior", "damage", "ignore"]
