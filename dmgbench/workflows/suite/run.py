"""Execution of a benchmark suite."""

from collections.abc import Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import asdict, replace

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import write_bytes, write_json
from dmgbench.core.progress import Progress, ignore_progress
from dmgbench.core.text_formatting import convert_to_file_name
from dmgbench.data.error_collection import run_collecting_errors
from dmgbench.data.synthetic.sample import write_sample
from dmgbench.data.xbd.splits import find_split, partition_tiles
from dmgbench.data.xbd.tiles import check_has_images, find_pairs, find_tiles
from dmgbench.engine.run_directory import RunDirectory, RunIdentity
from dmgbench.report.benchmark.blocks import Report
from dmgbench.report.metric_rows import format_metrics_csv
from dmgbench.report.tables.coverage import build_coverage_warnings
from dmgbench.results.evaluation import EvalResult
from dmgbench.results.speed import SpeedResult
from dmgbench.workflows.evaluation.selection import TileSelection, select_tiles, validate_declared_events
from dmgbench.workflows.report.write import write_report
from dmgbench.workflows.suite.cells import CellRunner
from dmgbench.workflows.suite.definition import (
    DatasetEntry,
    Suite,
    includes_dataset,
    list_names,
    locate_errors,
    read_suite,
)

REPORT_FILE_NAME, CSV_FILE_NAME, SYNTHETIC_DIRECTORY_NAME = "report.html", "results.csv", "data"
OUTPUTS_JOB = "the suite's results"


@dataclass(frozen=True)
class SuiteRun:
    """The outcome of `run_suite`.

    Attributes:
        results: The results by the path of their file: one `eval` and one `speed` result for each dataset.
        report: The contents of `report.html`, or None if every model failed.
        failures: One message for each model that failed. The results contain all the others.
        warnings: Messages about datasets that were skipped or are incomplete.
        reused_count: The number of scores and timings that were reused from an earlier run.
    """

    results: dict[Path, EvalResult | SpeedResult]
    report: Report | None
    failures: list[str]
    warnings: list[str]
    reused_count: int


def run_suite(
    suite: str | Path,
    out: str | Path,
    *,
    data: str | Path | Mapping[str, str | Path] | None = None,
    machine_name: str | None = None,
    overwrite: bool = False,
    command: Sequence[str] = (),
    progress: Progress = ignore_progress,
) -> SuiteRun:
    """Score and time every model of a suite on every dataset. Repeat the call to resume an interrupted run.

    While the models run, the working directory of the process is that of the suite file.

    Args:
        suite: A TOML file, or the name of a built-in suite: "quick" or "gholami-2022".
        out: Output directory for the result files, `report.html` and `results.csv`.
        data: A directory for the datasets that have no `path`, or directories by dataset name, which replace `path`.
        machine_name: Name of this machine, which replaces the suite's `machine_name`.
        overwrite: Whether to run everything again, and to replace the results of another suite in `out`.
        command: The command line to record in the results.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        The results. A model that fails is listed in `failures`, and the others still run.

    Raises:
        DmgbenchError: If the suite or a dataset is invalid, or `out` is locked or contains other results.
    """
    suite_definition, output_directory = read_suite(suite, data), Path(out).absolute()
    selections_by_dataset = _select_real_datasets(suite_definition)
    warnings = [
        f"Skipped the dataset {dataset.name}, because {dataset.path} has no test tiles of the split {dataset.split}."
        for dataset in suite_definition.datasets
        if dataset.path and dataset.name not in selections_by_dataset
    ]
    run_identity = RunIdentity.from_settings({"suite": suite_definition.name})
    with RunDirectory(output_directory, overwrite) as run_directory:
        reserved_names = [REPORT_FILE_NAME, CSV_FILE_NAME] + [
            _format_file_name(kind, dataset_name)
            for kind in ("eval", "speed")
            for dataset_name in [dataset.name for dataset in suite_definition.datasets] or [""]
        ]
        run_directory.begin_job(OUTPUTS_JOB, run_identity, [output_directory / name for name in reserved_names])
        for table_number, dataset in enumerate(suite_definition.datasets, 1):
            if dataset.synthetic:
                with locate_errors(suite_definition.path, f"[[datasets]] {table_number}"):
                    selections_by_dataset[dataset.name] = _select_dataset(_generate_dataset(dataset, run_directory))
        cell_runner = CellRunner(suite_definition, run_directory, progress)
        with chdir(suite_definition.path.parent):  # package.module:callable is imported from the working directory
            results = _run_cells(suite_definition, selections_by_dataset, cell_runner)
        result_metadata = {
            "suite": suite_definition.name,
            "machine_name": machine_name or suite_definition.machine_name,
        }
        results_by_name = {
            _format_file_name(result.kind, result.dataset): replace(result, command=list(command), **result_metadata)
            for result in results
        }
        with run_directory.stage_files() as staging_directory:
            report = _write_outputs(staging_directory, results_by_name, suite_definition.quoted)
            file_names = [path.name for path in staging_directory.iterdir()]
        run_directory.finish_job(OUTPUTS_JOB, run_identity, [output_directory / name for name in file_names])
        cell_runner.record_completion()
    warnings += [
        f"{result.dataset}: {warning}"
        for result in results
        if isinstance(result, EvalResult)
        for warning in build_coverage_warnings(result)
    ]
    results_by_path = {Path(out) / name: result for name, result in results_by_name.items()}
    return SuiteRun(
        results_by_path, report, list(dict.fromkeys(cell_runner.failures)), warnings, cell_runner.reused_count
    )


def _select_real_datasets(suite: Suite) -> dict[str, TileSelection]:
    """Validate the suite against the datasets that have a path, and return their tiles by dataset name."""
    selections_by_dataset = {}

    def select_dataset(table_number: int, dataset: DatasetEntry) -> None:
        with locate_errors(suite.path, f"[[datasets]] {table_number}"):
            if dataset.path and not _is_optional_and_empty(dataset, Path(dataset.path)):
                selections_by_dataset[dataset.name] = tile_selection = _select_dataset(dataset)
                if any(entry.model and includes_dataset(entry.datasets, dataset) for entry in suite.models):
                    check_has_images(tile_selection.tiles, tile_selection.data_directory)

    run_collecting_errors(*(partial(select_dataset, *entry) for entry in enumerate(suite.datasets, 1)))
    data_directories = [tile_selection.data_directory for tile_selection in selections_by_dataset.values()]
    for table_number, entry in enumerate(suite.models, 1):
        with locate_errors(suite.path, f"[[models]] {table_number}"):
            validate_declared_events(set(entry.to_spec().trained_on or ()) if entry.model else set(), data_directories)
    return selections_by_dataset


def _is_optional_and_empty(dataset: DatasetEntry, data_directory: Path) -> bool:
    if not (dataset.optional and dataset.split):
        return False
    return not partition_tiles(find_split(dataset.split), find_tiles(data_directory)).test


def _select_dataset(dataset: DatasetEntry) -> TileSelection:
    assert dataset.path is not None
    data_directory, events = Path(dataset.path), list_names(dataset.events)
    if dataset.timing_only and not dataset.split:
        return TileSelection(data_directory, find_pairs(data_directory, events))
    tile_selection = select_tiles(data_directory, events, dataset.split, skip_unlabelled=True)
    if tile_selection.unlabeled_count and not dataset.skip_unlabelled:
        raise DmgbenchError(
            f"{tile_selection.unlabeled_count} of the pairs under {data_directory} have no labels. "
            "Add skip_unlabelled = true, or select the labelled events with events."
        )
    return tile_selection


def _generate_dataset(dataset: DatasetEntry, run_directory: RunDirectory) -> DatasetEntry:
    """Write a synthetic dataset unless it is already complete, and return the entry with its path."""
    assert dataset.synthetic is not None
    sample_arguments = asdict(dataset.synthetic)
    data_directory = (
        run_directory.path / SYNTHETIC_DIRECTORY_NAME / "{tiles}x{size}-seed{seed}".format(**sample_arguments)
    )
    job_name, run_identity = f"synthetic data {data_directory.name}", RunIdentity.from_settings({})
    if not (data_directory.is_dir() and run_directory.is_finished(job_name, run_identity, [])):
        write_sample(data_directory, **sample_arguments)
        run_directory.finish_job(job_name, run_identity, [])
    return replace(dataset, path=str(data_directory))


def _run_cells(
    suite: Suite, selections_by_dataset: Mapping[str, TileSelection], cell_runner: CellRunner
) -> list[EvalResult | SpeedResult]:
    datasets = [dataset for dataset in suite.datasets if dataset.name in selections_by_dataset]
    results: list[EvalResult | SpeedResult | None] = []
    if scored_datasets := [dataset for dataset in datasets if not dataset.timing_only]:
        cell_runner.load_models()
        results += [
            cell_runner.score_dataset(dataset, selections_by_dataset[dataset.name]) for dataset in scored_datasets
        ]
        cell_runner.unload_models()
    if suite.speed:
        timed_datasets = [dataset for dataset in datasets if includes_dataset(suite.speed.datasets, dataset)]
        results += [
            cell_runner.time_dataset(dataset, selections_by_dataset[dataset.name]) for dataset in timed_datasets
        ]
        results += [] if suite.datasets else [cell_runner.time_dataset(None, None)]
    return [result for result in results if result is not None]


def _write_outputs(
    output_directory: Path, results_by_file_name: Mapping[str, EvalResult | SpeedResult], with_published_metrics: bool
) -> Report | None:
    for file_name, result in results_by_file_name.items():
        write_json(output_directory / file_name, result, indent=False)
    write_bytes(output_directory / CSV_FILE_NAME, format_metrics_csv(results_by_file_name.values()).encode())
    if not results_by_file_name:
        return None
    return write_report(
        [output_directory / file_name for file_name in results_by_file_name],
        output_directory / REPORT_FILE_NAME,
        quoted=with_published_metrics,
    )


def _format_file_name(result_kind: str, dataset_name: str | None) -> str:
    return f"{result_kind}-{convert_to_file_name(dataset_name)}.json" if dataset_name else f"{result_kind}.json"
