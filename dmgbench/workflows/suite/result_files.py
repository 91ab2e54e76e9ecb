"""Reading of the results in a result file or a run directory."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from dmgbench.core.arguments import to_list
from dmgbench.core.errors import DmgbenchError
from dmgbench.results.base import Result
from dmgbench.results.reader import read_result

type ResultSource = str | Path | Result | Sequence[Result]


class _KindField(msgspec.Struct):
    kind: str


def read_results(source: ResultSource) -> dict[str, Result]:
    """Read a result file, or the `eval` and `speed` results in a directory.

    Args:
        source: A result file, a directory whose other files and subdirectories are ignored, or one or more results.

    Returns:
        At least one result, by the path of its file.

    Raises:
        DmgbenchError: If a file is unreadable or corrupt, or the directory contains no such result.
    """
    if not isinstance(source, str | Path):
        return {f"result {result_number}": result for result_number, result in enumerate(to_list(source), 1)}
    if not Path(source).is_dir():
        return {str(source): read_result(source)}
    result_paths = [path for path in sorted(Path(source).glob("[!.]*.json")) if not _is_unrelated_json_file(path)]
    if not result_paths:
        raise DmgbenchError(f"{source} contains no eval or speed result. Specify the output directory of `run`.")
    return {str(path): read_result(path) for path in result_paths}


def _is_unrelated_json_file(json_path: Path) -> bool:
    try:
        return msgspec.json.decode(json_path.read_bytes(), type=_KindField).kind not in ("eval", "speed")
    except msgspec.ValidationError:
        return True
    except (msgspec.DecodeError, OSError):  # the caller passes the file to `read_result`, which reports the error
        return False
