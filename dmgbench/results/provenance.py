"""The software versions and source code revisions that result files record."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from msgspec import Struct


class ModelProvenance(Struct, frozen=True, kw_only=True):
    """The origin of the code of a user's model.

    Attributes:
        git_commit: The commit that is checked out, or None if the code is not in a git repository.
        has_uncommitted_changes: Whether the model's source files differ from `git_commit`.
        module_sha256: The checksum of the module that `package.module:callable` names. None for a script.
        packages: The versions of the installed packages that the model may use, by distribution name.
    """

    git_commit: str | None = None
    has_uncommitted_changes: bool = False
    module_sha256: str | None = None
    packages: dict[str, str] = {}


def get_package_versions() -> dict[str, str]:
    """Return the versions of Python, dmgbench and its installed numerical libraries, by name."""
    versions_by_name = {"python": platform.python_version()}
    for package in ("dmgbench", "torch", "timm", "onnxruntime", "numpy", "kornia-rs", "opencv-python-headless"):
        with suppress(PackageNotFoundError):
            versions_by_name[package] = version(package)
    return versions_by_name
