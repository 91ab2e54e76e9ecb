"""Resolution and hashing of `package.module:callable` references."""

import inspect
import pkgutil
import sys
from pathlib import Path
from typing import Any

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import compute_sha256
from dmgbench.core.identity import compute_fingerprint
from dmgbench.models.external.described_model import translate_errors
from dmgbench.models.external.source_files import list_imported_files


def instantiate_reference(reference: str) -> Any:
    """Import a reference and call it if it is a factory. The working directory is added to `sys.path`.

    Args:
        reference: `package.module:callable`.

    Returns:
        The result of calling the target if it accepts no arguments and is not a torch module, otherwise the target.

    Raises:
        DmgbenchError: If the import or the call fails, or the target is a class with required arguments.
    """
    # An installed command does not search the working directory. Append it, so that it shadows no library.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    with translate_errors(
        f"Cannot import {reference}", "Run from the directory that contains the module, or install it"
    ):
        referenced_object = pkgutil.resolve_name(reference)
    if inspect.isclass(referenced_object) and not accepts_argument_count(referenced_object, 0):
        raise DmgbenchError(
            f"{reference} requires arguments. Add default values, or specify a function that builds it."
        )
    if is_torch_module(referenced_object) or not accepts_argument_count(referenced_object, 0):
        return referenced_object
    with translate_errors(f"{reference}() failed", "Check that it runs by itself"):
        return referenced_object()


def compute_code_digest(reference: str) -> str:
    """Hash the local source files of an imported reference.

    Args:
        reference: `package.module:callable` whose module is already imported.

    Returns:
        The combined digest of the files.
    """
    return compute_fingerprint(*map(compute_sha256, list_imported_files(reference.partition(":")[0])))


def accepts_argument_count(referenced_object: Any, argument_count: int) -> bool:
    """Check whether an object can be called with a number of positional arguments.

    Args:
        referenced_object: Object to inspect.
        argument_count: Number of arguments.

    Returns:
        False if the signature rejects them or cannot be inspected.
    """
    try:
        inspect.signature(referenced_object).bind(*range(argument_count))
    except (TypeError, ValueError):
        return False
    return True


def is_torch_module(referenced_object: Any) -> bool:
    """Check whether an object is a torch module, without importing torch.

    Args:
        referenced_object: Object to inspect.

    Returns:
        True if it is an `nn.Module` instance.
    """
    return "torch" in sys.modules and isinstance(referenced_object, sys.modules["torch"].nn.Module)
