"""Conversion of result files to an HTML report or to tables for a paper."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from dmgbench.core.arguments import to_list
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import check_writable, compute_shortest_unique_names
from dmgbench.core.output_files import write_output_file
from dmgbench.core.text_formatting import format_truncated_list
from dmgbench.data.error_collection import run_collecting_errors
from dmgbench.metrics.verification import find_metric_mismatches
from dmgbench.report.benchmark.blocks import Report
from dmgbench.report.benchmark.leaderboard import ResultFile
from dmgbench.report.benchmark.page import format_markdown_report, write_benchmark_page
from dmgbench.report.benchmark.paper_tables import build_paper_table
from dmgbench.report.benchmark.sections import build_report
from dmgbench.report.tables.formats import format_csv, format_latex, format_markdown_table
from dmgbench.report.tables.table import Table
from dmgbench.results.base import Result
from dmgbench.results.reader import REGENERATE_HINT, read_result
from dmgbench.results.scene import SceneResult
from dmgbench.workflows.report.gallery import build_gallery

TABLE_SUFFIXES = (".md", ".csv", ".tex")
REPORT_SUFFIXES = (".html", ".htm", *TABLE_SUFFIXES)


def write_report(
    results: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    gallery: bool = True,
    quoted: bool = False,
    fairness: bool = False,
) -> Report:
    """Write a report from result files, without running a model.

    Args:
        results: One or more JSON result files. A single `scene.json` produces that scene's interactive page.
        out: Output file. Its extension selects the format: `.html` or `.htm` for a page, and `.md`, `.csv` or `.tex`
            for the page's tables.
        gallery: Whether an HTML benchmark report embeds imagery of each model's best and worst tiles.
        quoted: Whether to include published scores and speed ratios beside the measured ones.
        fairness: Whether to derive fairness tables from `eval` results.

    Returns:
        The report's contents, including its tables and galleries.

    Raises:
        DmgbenchError: If a result file is missing or invalid, or `out` has an unsupported extension, is one of
            `results` or is not writable.
    """
    out, result_paths = Path(out), [Path(path) for path in to_list(results)]
    result_files, suffix = _validate_and_read_results(result_paths, out, REPORT_SUFFIXES)
    report = build_report(
        result_files,
        build_gallery if gallery and suffix not in TABLE_SUFFIXES else None,
        include_published_scores=quoted,
        include_fairness=fairness,
    )
    if suffix in TABLE_SUFFIXES:
        _write_tables(out, report.tables, format_markdown_report(report))
    elif len(result_files) == 1 and isinstance(scene_result := result_files[0].result, SceneResult):
        from dmgbench.report.scene.page import write_scene_page  # deferred: importing it loads PROJ

        with write_output_file(out) as temporary_path:
            write_scene_page(result_paths[0].parent, temporary_path, scene_result)
    else:
        with write_output_file(out) as temporary_path:
            write_benchmark_page(report, temporary_path)
    return report


def write_table(
    results: str | Path | Sequence[str | Path], name: str, out: str | Path, *, quoted: bool = False
) -> Table:
    """Write one table from result files, formatted for a paper.

    Args:
        results: One or more JSON result files.
        name: "recommendation", "leaderboard", "datasets", "events", "hazards", "buildings", "robustness",
            "calibration", "speed", "machines", "study", "gholami-scores" or "gholami-speed".
        out: Output file. Its extension selects the format: `.md`, `.csv` or `.tex`.
        quoted: Whether the leaderboard includes published scores.

    Returns:
        The table that was written.

    Raises:
        DmgbenchError: If a result file is missing or invalid, `name` is unknown, the results have no data for the
            table, or `out` has an unsupported extension, is one of `results` or is not writable.
    """
    result_files, _ = _validate_and_read_results([Path(path) for path in to_list(results)], Path(out), TABLE_SUFFIXES)
    table = build_paper_table(name, result_files, quoted)
    _write_tables(Path(out), [table], format_markdown_table(table) + "\n")
    return table


def _validate_and_read_results(
    result_paths: Sequence[Path], output_path: Path, allowed_suffixes: Sequence[str]
) -> tuple[list[ResultFile], str]:
    if output_path.suffix.lower() not in allowed_suffixes:
        raise DmgbenchError(
            f"Cannot write {output_path}: unsupported extension. Use one of {', '.join(allowed_suffixes)}."
        )
    if output_path.resolve() in {path.resolve() for path in result_paths}:
        raise DmgbenchError(f"{output_path} is one of the input result files. Choose another output path.")
    result_files = read_result_files(result_paths)
    check_writable(output_path)
    return result_files, output_path.suffix.lower()


def _write_tables(output_path: Path, tables: Sequence[Table], markdown_text: str) -> None:
    suffix = output_path.suffix.lower()
    file_content = (
        markdown_text if suffix == ".md" else format_csv(tables) if suffix == ".csv" else format_latex(tables)
    )
    with write_output_file(output_path) as temporary_path:
        temporary_path.write_bytes(file_content.encode(errors="replace"))


def read_result_files(result_paths: Sequence[Path]) -> list[ResultFile]:
    """Read result files, skipping duplicate paths.

    Args:
        result_paths: JSON result files.

    Returns:
        One source per file, named after the file. Parent directories are added to names that are not unique.

    Raises:
        DmgbenchError: If `result_paths` is empty or any file is invalid or has metrics that do not follow from its
            counts. The message lists all such files.
    """
    if not result_paths:
        raise DmgbenchError("There are no results to report. Specify one or more files written by --json.")
    unique_paths = {path.resolve(): path for path in result_paths}
    results = run_collecting_errors(*(partial(_read_consistent_result, path) for path in unique_paths.values()))
    return list(map(ResultFile, compute_shortest_unique_names(list(unique_paths)), results))


def _read_consistent_result(result_path: Path) -> Result:
    result = read_result(result_path)
    if mismatches := find_metric_mismatches(result):
        raise DmgbenchError(
            f"{result_path} was edited or is corrupt: {format_truncated_list(mismatches, 3)}. {REGENERATE_HINT}"
        )
    return result
