"""The git commit and package versions that identify the code of a user's model."""

import os
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

from dmgbench.core.files import compute_sha256
from dmgbench.models.catalog import is_callable_reference
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.external.script import ScriptModel
from dmgbench.models.external.source_files import list_imported_files
from dmgbench.results.provenance import ModelProvenance

COMMAND_TIMEOUT_SECONDS = 30


def describe_provenance(model: DamageModel) -> ModelProvenance | None:
    """Describe the code of a `package.module:callable` model or an external script.

    Args:
        model: A model that this process has loaded.

    Returns:
        The provenance, or None for any other kind of model, which its checksums identify.
    """
    if isinstance(model, ScriptModel):
        return _describe_script(model.checkout, model.python)
    if model.spec and is_callable_reference(model.spec.model):
        return _describe_module(model.spec.model.partition(":")[0])
    return None


def _describe_module(module_name: str) -> ModelProvenance | None:
    """Describe an imported module, with the versions of all imported packages."""
    if not (module_file := getattr(sys.modules.get(module_name), "__file__", None)):
        return None
    git_commit, has_uncommitted_changes = _read_git_state(Path(module_file), list_imported_files(module_name))
    imported_distributions = {
        distribution
        for package, distributions in _get_distributions_by_package().items()
        if package in sys.modules
        for distribution in distributions
    }
    return ModelProvenance(
        git_commit=git_commit,
        has_uncommitted_changes=has_uncommitted_changes,
        module_sha256=compute_sha256(Path(module_file)),
        packages={name: metadata.version(name) for name in sorted(imported_distributions)},
    )


def _describe_script(checkout_directory: Path, interpreter: str | Path) -> ModelProvenance:
    """Describe a script's checkout, with the versions of all packages that are installed for `interpreter`."""
    # The interpreter may be older than importlib.metadata, so it only reports its search path.
    search_path = _read_command_output(interpreter, "-c", r"import sys; print('\n'.join(sys.path[1:]))") or ""
    distributions = metadata.distributions(path=search_path.splitlines()[::-1])  # the first entry takes precedence
    git_commit, has_uncommitted_changes = _read_git_state(checkout_directory, [checkout_directory])
    return ModelProvenance(
        git_commit=git_commit,
        has_uncommitted_changes=has_uncommitted_changes,
        packages=dict(
            sorted(
                {distribution.name: distribution.version for distribution in distributions if distribution.name}.items()
            )
        ),
    )


_get_distributions_by_package = cache(metadata.packages_distributions)


def _read_git_state(code_path: Path, source_paths: Sequence[Path]) -> tuple[str | None, bool]:
    """Return the commit of the repository that contains `code_path`, and whether `source_paths` differ from it."""
    git_command = ("git", "--no-optional-locks", "-C", code_path if code_path.is_dir() else code_path.parent)
    commit_hash = _read_command_output(*git_command, "rev-parse", "HEAD")
    # An ignored path, such as a package in the repository's virtual environment, is not part of the commit.
    if not commit_hash or _read_command_output(*git_command, "check-ignore", code_path.absolute()):
        return None, False
    python_cache_exclusion = ":(exclude,glob)**/__pycache__/**"
    status_output = _read_command_output(
        *git_command, "status", "--porcelain", "--", *map(Path.absolute, source_paths), python_cache_exclusion
    )
    return commit_hash, status_output != ""


def _read_command_output(*command: str | Path) -> str | None:
    """Return the standard output of a command, or None if it is not installed, fails or times out."""
    try:
        completed_process = subprocess.run(command, capture_output=True, check=True, timeout=COMMAND_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(completed_process.stdout).strip()
