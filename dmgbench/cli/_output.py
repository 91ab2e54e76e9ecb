"""Output of results to stdout and files, and of progress to stderr.

All user-controlled text is printed through this module, which replaces terminal control characters.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import msgspec
import rich.box
import rich.progress
import rich.table
from rich.console import Console
from rich.text import Text

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import check_writable
from dmgbench.core.output_files import write_output_file
from dmgbench.core.progress import Progress
from dmgbench.data.images import IMAGE_SUFFIXES
from dmgbench.data.xbd.file_names import parse_file_name
from dmgbench.report.tables.table import Table, replace_control_characters
from dmgbench.results.base import Result, write_result

INPUT_SUFFIXES = (*IMAGE_SUFFIXES, ".safetensors", ".onnx", ".pt", ".pt2", ".pth", ".tar", ".toml", ".py", ".csv")


class FailedCheckError(click.ClickException):
    """Raised for a regression or a failed verification. The process exits with status 3."""

    exit_code = 3

    def format_message(self) -> str:
        return replace_control_characters(self.message)


def print_lines(*lines: str) -> None:
    """Print lines to stdout.

    Args:
        *lines: Lines to print. Control characters are replaced.
    """
    for line in lines:
        click.echo(replace_control_characters(line))


def print_warnings(warnings: Iterable[str]) -> None:
    """Print warnings to stderr.

    Args:
        warnings: Messages to print, each with the prefix `Warning:`.
    """
    for warning in warnings:
        click.echo(f"Warning: {replace_control_characters(warning)}", err=True)


def print_tables(tables: Iterable[Table]) -> None:
    """Print tables to stdout, with their titles and notes.

    Args:
        tables: Tables to print. Headings are wrapped if a table is wider than the terminal.
    """
    console = Console(highlight=False, markup=False, emoji=False)
    for table in tables:
        rich_table = _build_rich_table(console, table, " ")
        if console.is_terminal and (rich_table.width or 0) > console.width:
            rich_table = _build_rich_table(console, table, "\n")
        console.print(replace_control_characters(table.title), style="bold", soft_wrap=True)
        Console(width=rich_table.width).print(rich_table)
        for note in table.notes:
            console.print(replace_control_characters(note), style="dim", soft_wrap=True)
        console.print()


def _build_rich_table(console: Console, table: Table, heading_word_separator: str) -> rich.table.Table:
    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, column in enumerate(table.columns):
        heading = Text(replace_control_characters(column).replace(" ", heading_word_separator))
        rich_table.add_column(heading, justify="left" if index < table.text_column_count else "right")
    for row in table.text_rows:
        rich_table.add_row(*(Text(replace_control_characters(cell)) for cell in row))
    # A table wider than the terminal overflows, because shrinking it would truncate digits.
    rich_table.width = console.measure(rich_table, options=console.options.update_width(1000)).maximum
    return rich_table


def check_result_file(result_path: Path | None) -> None:
    """Validate `--json` before the job starts. It may replace a result, but not a label, an image or a model.

    Args:
        result_path: Value of `--json`, or None.

    Raises:
        DmgbenchError: If `result_path` is an input file or is not writable.
    """
    if result_path is None:
        return
    if result_path.is_file() and (parse_file_name(result_path) or result_path.suffix.lower() in INPUT_SUFFIXES):
        raise DmgbenchError(f"--json would replace {result_path}, which is not a result. Specify a new file name.")
    check_writable(result_path)


def get_command_line() -> list[str]:
    """Return the current command line, as results record it."""
    return ["dmgbench", *sys.argv[1:]]


def save_result(result: Result, result_path: Path | None) -> None:
    """Write a result as JSON, together with the current command line.

    Args:
        result: Result to save.
        result_path: Output file. If None, nothing is written.

    Raises:
        DmgbenchError: If `result_path` cannot be written.
    """
    if result_path is not None:
        with write_output_file(result_path) as temporary_path:
            write_result(msgspec.structs.replace(result, command=get_command_line()), temporary_path)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Report progress on stderr: as bars on a terminal, otherwise as one line per 10%.

    Yields:
        A callback that takes a task name, a completed count and a total count.
    """
    console = Console(stderr=True)
    progress_columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    task_ids_by_name: dict[str, rich.progress.TaskID] = {}
    with rich.progress.Progress(
        *progress_columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress_display:

        def update_progress(task_name: str, completed_count: int, total_count: int) -> None:
            task_name = replace_control_characters(task_name)
            if task_name not in task_ids_by_name:
                task_ids_by_name[task_name] = progress_display.add_task(
                    task_name, total=total_count, completed=completed_count
                )
            progress_display.update(task_ids_by_name[task_name], completed=completed_count, total=total_count)
            if (
                not console.is_terminal
                and completed_count
                and 10 * completed_count // total_count > 10 * (completed_count - 1) // total_count
            ):
                remaining_s = progress_display.tasks[task_ids_by_name[task_name]].time_remaining
                print(
                    f"{task_name}: {completed_count}/{total_count}"
                    + (f", {remaining_s:.0f} s left" if remaining_s else ""),
                    file=sys.stderr,
                )

        yield update_progress
