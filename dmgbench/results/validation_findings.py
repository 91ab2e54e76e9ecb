"""Validation findings: evidence that an image pair would produce an incorrect damage map."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from dmgbench.core.errors import raise_validation_errors

type Side = Literal["pre", "post"]


class ValidationFinding(Struct, frozen=True):
    kind: Literal["swapped", "same-pixels", "no-match", "grey", "false-colour", "too-coarse"]
    cause: str  # includes the file names
    fix: str
    side: Side | None = None  # the invalid image, if the finding concerns only one

    @property
    def error_message(self) -> str:
        return f"{self.cause} {self.fix} To process it anyway, add --force."

    @property
    def override_warning(self) -> str:
        """The warning for a run that continued because of `--force`."""
        return f"{self.cause} It was processed anyway, because of --force."


def raise_findings(findings: Sequence[ValidationFinding], force: bool = False) -> None:
    """Raise validation findings as one error.

    Args:
        findings: Failed checks of one input. If empty, nothing is raised.
        force: Whether to ignore the findings.

    Raises:
        DmgbenchError: If there is a finding and `force` is false.
    """
    if not force:
        raise_validation_errors([finding.error_message for finding in findings])
