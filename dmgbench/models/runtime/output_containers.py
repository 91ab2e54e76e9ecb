"""Flattening of the containers in which networks return their tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any


def flatten_outputs(network_output: Any, roles: Sequence[str] = ()) -> list[Any]:
    """Flatten the containers in a model's return value.

    Args:
        network_output: An output, or any nesting of tuples, lists, mappings, dataclasses and namespaces of outputs.
        roles: The expected outputs. Fields that have exactly these names are returned in this order.

    Returns:
        The outputs in depth-first order, without None values.
    """
    if isinstance(network_output, tuple) and hasattr(network_output, "_asdict"):
        network_output = network_output._asdict()
    elif is_dataclass(network_output) and not isinstance(network_output, Mapping):
        network_output = {field.name: getattr(network_output, field.name) for field in fields(network_output)}
    elif isinstance(network_output, SimpleNamespace):
        network_output = vars(network_output)
    if isinstance(network_output, Mapping):
        field_names = [name for name, value in network_output.items() if value is not None]
        network_output = [network_output[name] for name in (roles if set(field_names) == set(roles) else field_names)]
    if isinstance(network_output, list | tuple):
        return [output for item in network_output for output in flatten_outputs(item, roles)]
    return [] if network_output is None else [network_output]
