"""The catalog of named models, with lookups of their architectures and checkpoint paths."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from dmgbench.core.errors import DmgbenchError
from dmgbench.models.named_model import NamedModel

if TYPE_CHECKING:
    from dmgbench.models.architecture import Architecture


def _discover_models() -> Iterator[NamedModel]:
    for package_name in ("dmgbench.models", "dmgbench.solutions"):
        for entry_path in Path(import_module(package_name).__path__[0]).glob("*/entry.py"):
            yield from import_module(f"{package_name}.{entry_path.parent.name}.entry").MODELS


MODELS = {model.name: model for model in sorted(_discover_models(), key=lambda model: (not model.weights, model.name))}
MODEL_NAMES = tuple(MODELS)
BUILT_IN_CHECKPOINTS = {name: model.weights for name, model in MODELS.items() if model.weights}
TRAINABLE_ARCHITECTURES = {name: model.architecture for name, model in MODELS.items() if model.architecture}


def load_architecture(model_name: str) -> Architecture:
    """Import and instantiate the architecture of a model.

    Args:
        model_name: Model name, or a `package.module:callable` reference that builds a torch module.

    Returns:
        The architecture.

    Raises:
        DmgbenchError: If the model is not trainable or the reference cannot be loaded.
    """
    if is_callable_reference(model_name):
        from dmgbench.models.external.architecture import DescribedArchitecture
        from dmgbench.models.external.references import instantiate_reference

        return DescribedArchitecture(model_name, instantiate_reference(model_name))
    if model_name not in TRAINABLE_ARCHITECTURES:
        raise DmgbenchError(
            f"Cannot train {model_name!r}. Specify {', '.join(TRAINABLE_ARCHITECTURES)} or package.module:Net."
        )
    return pkgutil.resolve_name(TRAINABLE_ARCHITECTURES[model_name])()


def get_checkpoint_path(model_name: str) -> Path:
    """Resolve a model name to its checkpoint file.

    Args:
        model_name: Name of a built-in model, or a path.

    Returns:
        The bundled checkpoint of a built-in model, otherwise `model_name` as a path.
    """
    return BUILT_IN_CHECKPOINTS.get(model_name, Path(model_name))


def is_callable_reference(model_name: str) -> bool:
    """Check whether a model name has the form `package.module:callable`.

    Args:
        model_name: Value of `--model`.

    Returns:
        True if it has that form. Nothing is imported.
    """
    return re.fullmatch(r"[\w.]+:[\w.]+", model_name) is not None
