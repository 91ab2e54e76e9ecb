"""Serialization of tables to Markdown, CSV and LaTeX, with all cell text escaped."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import batched

from dmgbench.core.spreadsheets import escape_formula
from dmgbench.report.tables.table import Cell, NumberCell, Table, replace_control_characters

_MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\`*_\[\]<>|~&$#]")
_LATEX_ESCAPES = {character: rf"\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "†": r"\dag{}",
    "²": r"\textsuperscript{2}",
    # After a row terminator, LaTeX would parse these as its optional arguments.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
MAX_LATEX_ROWS = 40  # a float cannot break across pages, so longer tables are split


@dataclass(frozen=True)
class PaperTable(Table):
    """A table for a publication. It is never paginated, so that the text can reference it.

    Attributes:
        label: LaTeX `\\label` key.
        group_start_rows: Indices of the rows that are preceded by a horizontal rule.
    """

    label: str = ""
    group_start_rows: tuple[int, ...] = ()


def format_markdown_table(table: Table) -> str:
    """Serialize a table to Markdown.

    Args:
        table: Table to serialize.

    Returns:
        A level-3 heading, the pipe table and one paragraph per note.
    """
    header, *rows = ([_format_markdown_cell(cell) for cell in row] for row in (table.columns, *table.rows))
    alignment_row = ["---" if index < table.text_column_count else "---:" for index in range(len(header))]
    pipe_table = "\n".join(f"| {' | '.join(row)} |" for row in (header, alignment_row, *rows))
    return "\n\n".join(
        [f"### {escape_markdown(table.title)}", pipe_table, *map(escape_markdown_paragraph, table.notes)]
    )


def escape_markdown(text: str) -> str:
    """Escape inline Markdown syntax.

    Args:
        text: Literal text.

    Returns:
        Single-line Markdown that renders as `text`.
    """
    return _MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\g<0>", replace_control_characters(text).strip())


def _format_markdown_cell(cell: Cell) -> str:
    text = escape_markdown(str(cell))
    return f"**{text}**" if isinstance(cell, NumberCell) and cell.is_best else text


def escape_markdown_paragraph(text: str) -> str:
    """Escape inline Markdown syntax and any leading list marker.

    Args:
        text: Literal text.

    Returns:
        A Markdown paragraph that renders as `text`.
    """
    return re.sub(r"^(\d*)([-+.)])", r"\1\\\2", escape_markdown(text))


def format_csv(tables: Iterable[Table]) -> str:
    """Serialize tables to one CSV document.

    Args:
        tables: Tables in output order.

    Returns:
        CSV text with a byte order mark. Each table is its title, header, rows, notes and an empty line.
    """
    buffer = io.StringIO()
    buffer.write("\ufeff")  # Excel needs the byte order mark to detect UTF-8
    writer = csv.writer(buffer, quoting=csv.QUOTE_ALL)
    for table in tables:
        writer.writerows(
            [
                [escape_formula(table.title)],
                [escape_formula(replace_control_characters(column)) for column in table.columns],
            ]
        )
        writer.writerows(map(_format_csv_cell, row) for row in table.rows)
        writer.writerows([*([escape_formula(note)] for note in table.notes), []])
    return buffer.getvalue()


def format_latex(tables: Iterable[Table]) -> str:
    """Serialize tables to a LaTeX fragment for `\\input`.

    Args:
        tables: Tables in output order.

    Returns:
        One `table` float per table. Long tables other than a `PaperTable` are split every `MAX_LATEX_ROWS` rows.
    """
    float_environments = [_format_latex_table(page) for table in tables for page in _paginate_table(table)]
    return "\n\n".join([r"% Needs \usepackage{booktabs,graphicx}", *float_environments]) + "\n"


def _paginate_table(table: Table) -> list[Table]:
    if isinstance(table, PaperTable):
        return [table]
    return [replace(table, rows=list(rows)) for rows in batched(table.rows, MAX_LATEX_ROWS)]


def _format_latex_table(table: Table) -> str:
    header, *body_rows = (" & ".join(map(_format_latex_cell, row)) + r" \\" for row in (table.columns, *table.rows))
    numeric_column_count = len(table.columns) - table.text_column_count
    column_spec = (
        "l" * table.text_column_count + "r" * numeric_column_count
        if numeric_column_count
        else "l" * (len(table.columns) - 1) + r"p{0.7\linewidth}"
    )
    label, group_start_rows = (table.label, table.group_start_rows) if isinstance(table, PaperTable) else ("", ())
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\small",
        rf"\caption{{{escape_latex(table.title)}}}",
        *[rf"\label{{{label}}}"] * bool(label),
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{column_spec}}}",
        r"\toprule",
        header,
        *("\\midrule\n" * (index in (0, *group_start_rows)) + row for index, row in enumerate(body_rows)),
        r"\bottomrule",
        r"\end{tabular}}",
        *(rf"\par\smallskip{{\footnotesize\raggedright {escape_latex(note)}\par}}" for note in table.notes),
        r"\end{table}",
    ]
    return "\n".join(lines)


def escape_latex(text: str) -> str:
    """Escape LaTeX special characters and dash ligatures.

    Args:
        text: Literal text.

    Returns:
        Single-line LaTeX that typesets as `text`.
    """
    escaped_text = "".join(
        _LATEX_ESCAPES.get(character, character) for character in replace_control_characters(text).strip()
    )
    return re.sub("-(?=-)", "-{}", escaped_text)  # prevent the en dash ligature in text such as --model


def _format_latex_cell(cell: Cell) -> str:
    text = escape_latex(str(cell))
    return rf"\textbf{{{text}}}" if isinstance(cell, NumberCell) and cell.is_best else text


def _format_csv_cell(cell: Cell) -> str:
    return cell.text.replace(",", "") if isinstance(cell, NumberCell) else escape_formula(cell)
