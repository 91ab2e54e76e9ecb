"""Parsing of CSV files saved by spreadsheet programs, and escaping of cell text."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import build_read_error

SEPARATORS = ",;\t|"
WHITESPACE_PATTERN = re.compile(r"[\s\x00-\x1f]+")
REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def escape_formula(cell: str) -> str:
    """Escape text that a spreadsheet program would evaluate as a formula.

    Args:
        cell: The cell text.

    Returns:
        `cell`, with a leading apostrophe if it starts like a formula.
    """
    return f"'{cell}" if cell.startswith(("\t", "\r")) or cell.lstrip().startswith(tuple("=+-@")) else cell


def find_csv_header(text: str, is_header: Callable[[list[str]], bool]) -> tuple[str, int, list[str]] | None:
    """Find the header of a CSV file, and the separator with which it has the expected columns.

    Statistical sniffers are not used, because they mistake the commas in WKT, decimals and titles for separators.

    Args:
        text: The file's content, or its beginning.
        is_header: Predicate on the cells of a row.

    Returns:
        The separator, and the line number and cells of the first row that satisfies `is_header`; or None.

    Raises:
        csv.Error: If the text is malformed.
    """
    for separator in SEPARATORS:
        for line_number, cells in _parse_rows(text, separator):
            if is_header(cells):
                return separator, line_number, cells
    return None


def read_csv_rows(path: Path, *headers: Sequence[str]) -> list[tuple[int, dict[str, str]]]:
    """Read the data rows of a CSV file.

    The header is the first row that contains all columns of one of `headers`, and it determines the separator.
    Rows that are empty in those columns, and repeated headers, are skipped.

    Args:
        path: The CSV file.
        *headers: Alternative sets of required column names, in lowercase.

    Returns:
        For each row, its line number and its cells by lowercase column name.

    Raises:
        DmgbenchError: If the file is unreadable or malformed, has no matching header, or has undecodable text in a
            required column.
    """

    def find_required_columns(cells: list[str]) -> Sequence[str]:
        header = set(_lowercase_cells(cells))
        return next((column_names for column_names in headers if header.issuperset(column_names)), ())

    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content), "replace")  # UTF-8 by default; a BOM overrides it
        if header_match := find_csv_header(text, lambda cells: bool(find_required_columns(cells))):
            separator, header_line_number, header = header_match
            rows = (
                (line_number, _collapse_whitespace(cells))
                for line_number, cells in _parse_rows(text, separator)
                if line_number > header_line_number
            )
            return list(_iter_data_rows(path, _lowercase_cells(header), find_required_columns(header), rows))
    except OSError as error:
        raise build_read_error(error) from error
    except csv.Error as error:
        raise DmgbenchError(f"{path} is not valid CSV: {error}. Put quotes around names with separators.") from error
    expected_columns = ", or ".join(" and ".join(column_names) for column_names in headers[:3])
    raise DmgbenchError(
        f"{path} has no header with the columns {expected_columns}. Save it as CSV, starting: {','.join(headers[0])}"
    )


def _parse_rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for row in reader:
        yield reader.line_num, [cell.strip() for cell in row]


def _iter_data_rows(
    path: Path, header: list[str], required_columns: Sequence[str], rows: Iterator[tuple[int, list[str]]]
) -> Iterator[tuple[int, dict[str, str]]]:
    for line_number, row in rows:
        if any(row[len(header) :]):
            raise csv.Error(f"line {line_number} has more cells than the header")
        cells = dict.fromkeys(header, "") | dict(zip(header, row, strict=False))
        if any(REPLACEMENT_CHARACTER in cells[name] for name in required_columns):
            raise DmgbenchError(f"{path}, line {line_number}: the text is not UTF-8. Save the file as CSV UTF-8.")
        if any(cells[name] for name in required_columns) and _lowercase_cells(row) != header:
            yield line_number, cells


def _lowercase_cells(row: list[str]) -> list[str]:
    return [cell.lower() for cell in _collapse_whitespace(row)]


def _collapse_whitespace(row: list[str]) -> list[str]:
    return [WHITESPACE_PATTERN.sub(" ", cell).strip() for cell in row]
