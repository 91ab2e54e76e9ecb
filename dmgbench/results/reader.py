"""Reading and validation of result files of every kind, which may be untrusted."""

import json
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from dmgbench.core.errors import DmgbenchError
from dmgbench.results.base import SCHEMA_VERSION, Result
from dmgbench.results.evaluation import EvalResult
from dmgbench.results.fairness import AdaptResult, FairnessResult, FairnessStudyResult
from dmgbench.results.scene import SceneResult
from dmgbench.results.speed import SpeedResult
from dmgbench.results.study import StudyResult

RESULT_TYPES = (EvalResult, SpeedResult, StudyResult, FairnessResult, FairnessStudyResult, AdaptResult, SceneResult)
RESULT_TYPE_BY_KIND = {str(result_type.__struct_config__.tag): result_type for result_type in RESULT_TYPES}
MAX_FILE_BYTES = 256 << 20  # a result for all of xBD is 3 MB per model
REGENERATE_HINT = "Regenerate it with the command that wrote it."


def read_result(path: str | Path) -> Result:
    """Read and validate a result file.

    Args:
        path: A JSON file written by `--json` or `write_result`.

    Returns:
        An instance of the `Result` subclass for the file's `kind`.

    Raises:
        DmgbenchError: If the file is unreadable, too large or corrupt, or has an unsupported schema or kind.
    """
    path = Path(path)
    document = _read_json(path)
    if not isinstance(document, dict) or type(document.get("schema")) is not int or "kind" not in document:
        raise DmgbenchError(
            f"{path} is not a dmgbench result: it has no schema and kind. Specify a file written by --json."
        )
    if document["schema"] > SCHEMA_VERSION:
        raise DmgbenchError(
            f"{path} has schema {document['schema']}, and this dmgbench reads up to {SCHEMA_VERSION}. Upgrade dmgbench."
        )
    if (kind := str(document["kind"])) not in RESULT_TYPE_BY_KIND:
        raise DmgbenchError(
            f"{path} has the result kind {kind!r}, and this dmgbench reads {', '.join(RESULT_TYPE_BY_KIND)}. "
            "Omit the file, or upgrade dmgbench."
        )
    try:
        return msgspec.convert(document, RESULT_TYPE_BY_KIND[kind])
    except msgspec.ValidationError as error:
        raise DmgbenchError(f"{path} is corrupt: {error}. {REGENERATE_HINT}") from error


def read_typed_result[R: Result](path: str | Path, result_type: type[R]) -> R:
    """Read a result file that must be of a specific kind.

    Args:
        path: The result file.
        result_type: The expected `Result` subclass.

    Returns:
        The result.

    Raises:
        DmgbenchError: If `read_result` rejects the file, or it is of another kind.
    """
    result = read_result(path)
    if not isinstance(result, result_type):
        raise DmgbenchError(
            f"{path} has the result kind {result.kind!r}, not {result_type.__struct_config__.tag!r}. "
            "Specify a file of the expected kind."
        )
    return result


def _read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DmgbenchError(
                f"{path} exceeds the {MAX_FILE_BYTES >> 20} MB limit for result files. "
                "Specify a file written by --json."
            )
        return json.loads(path.read_bytes(), parse_constant=_reject_constant)
    except OSError as error:
        raise DmgbenchError(f"Cannot read {path}: {error.strerror}. Specify a file written by --json.") from error
    except (ValueError, RecursionError) as error:
        raise DmgbenchError(f"{path} is corrupt, or is not JSON: {error}. {REGENERATE_HINT}") from error


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"Invalid JSON constant: {constant}")
