"""Exceptions for errors that the user can correct."""

import re
import shlex
import sys
from collections.abc import Sequence

_URL_CREDENTIALS_PATTERN = re.compile(r"(?<=:/)(/?)[^/\s]*@")
_URL_QUERY_PATTERN = re.compile(r"([a-z0-9]:/[^\s?]*|\.tiff?)\?\S+?(?=[.,:;)']*(\s|$))", re.I)


class DmgbenchError(Exception):
    """Raised for invalid input. The message names the file, the cause and the fix."""

    def __init__(self, *messages: object) -> None:
        super().__init__(*(redact_url_secrets(str(message)) for message in messages))

    @property
    def messages(self) -> Sequence[str]:
        return [str(self)]


class MultipleValidationError(DmgbenchError):
    """Several validation errors. `args` holds one message for each."""

    @property
    def messages(self) -> Sequence[str]:
        return self.args

    def __str__(self) -> str:
        return f"{len(self.args)} errors:" + "".join(f"\n- {message}" for message in self.args)


class InvalidArgumentsError(DmgbenchError):
    """Raised for a combination of arguments that is never valid. The CLI reports it as a usage error."""


class OutOfDeviceMemoryError(DmgbenchError):
    """Raised when a batch does not fit in device memory. A smaller batch may fit."""


class BackupWarning(UserWarning):
    """Issued when existing files are renamed instead of replaced, because they may contain the user's work."""


def redact_url_secrets(text: str) -> str:
    """Remove the user name, password and query string from every URL in a text.

    Args:
        text: Text that may contain URLs.

    Returns:
        The redacted text.
    """
    return _URL_QUERY_PATTERN.sub(r"\1", _URL_CREDENTIALS_PATTERN.sub(r"\1", text))


def build_missing_extra_error(feature_name: str, extra_name: str) -> DmgbenchError:
    """Build the error for an optional dependency that is not installed.

    Args:
        feature_name: The command, option or model that requires the dependency.
        extra_name: The name of the package extra that provides it.

    Returns:
        An error whose message includes a command that installs the extra's packages into the running environment.
    """
    from importlib.metadata import distribution

    package_distribution = distribution("dmgbench")
    requirements = [
        line.partition(";")[0].strip()
        for line in package_distribution.requires or ()
        if f'extra == "{extra_name}"' in line.replace("'", '"')
    ]
    is_uv_environment = (
        package_distribution.read_text("INSTALLER") or ""
    ).strip() == "uv"  # uv's environments have no pip
    install_command = (
        ["uv", "pip", "install", "--python", sys.executable]
        if is_uv_environment
        else [sys.executable, "-m", "pip", "install"]
    )
    return DmgbenchError(
        f"{feature_name} needs the {extra_name} extra. Run: {shlex.join([*install_command, *requirements])}"
    )


def raise_validation_errors(messages: Sequence[str]) -> None:
    """Raise all validation errors as one exception, so that a single run reports them all.

    Args:
        messages: The error messages. Duplicates are removed. Nothing is raised if there are none.

    Raises:
        DmgbenchError: If there is one distinct message.
        MultipleValidationError: If there are several.
    """
    unique_messages = list(dict.fromkeys(messages))
    if unique_messages:
        raise (
            DmgbenchError(unique_messages[0])
            if len(unique_messages) == 1
            else MultipleValidationError(*unique_messages)
        )
