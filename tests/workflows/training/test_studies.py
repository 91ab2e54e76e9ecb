import shutil

import msgspec
import pytest

from dmgbench.core.errors import DmgbenchError
from dmgbench.models.checkpoint_model import read_checkpoint
from dmgbench.models.registry import load_model
from dmgbench.report.tables.study import build_study_tables
from dmgbench.results.study import StudyResult
from dmgbench.workflows.evaluation.evaluate import evaluate
from dmgbench.workflows.training.studies import run_study

TINY_RUN_OPTIONS = {"steps": 1, "crop": 64, "batch_size": 2, "device": "cpu"}


@pytest.fixture(scope="module")
def paper_study(twelve_tile_directory, tmp_path_factory, run_cli):
    output_directory = tmp_path_factory.mktemp("paper")
    options = [f"--{name.replace('_', '-')}={value}" for name, value in TINY_RUN_OPTIONS.items()]
    cli_result = run_cli(
        "study", "paper", str(twelve_tile_directory), "-o", str(output_directory), "--model=siamese-unet", *options
    )
    assert cli_result.exit_code == 0, cli_result.output
    return (
        output_directory,
        msgspec.json.decode((output_directory / "study.json").read_bytes(), type=StudyResult),
        cli_result.stdout,
    )


def test_paper_study_runs_five_experiments_with_three_localization_stages(paper_study):
    output_directory, result, stdout = paper_study
    assert [experiment.steps for experiment in result.experiments] == [2, 2, 1, 2, 1]
    assert len(list(output_directory.glob("*/buildings"))) == 3
    localization_f1s = [experiment.scores.bld_1 for experiment in result.experiments]
    assert (localization_f1s[1], localization_f1s[3]) == (localization_f1s[2], localization_f1s[4])
    for experiment in result.experiments:
        training_tiles = read_checkpoint(output_directory / experiment.checkpoint).training_tiles
        assert len(training_tiles) == experiment.training_tiles + experiment.validation_tiles
        assert not training_tiles & {tile.name for tile in experiment.tile_counts}
    assert [{tile.event for tile in experiment.tile_counts} for experiment in result.experiments[2:4]] == [
        {"joplin-tornado"},
        {"nepal-flooding"},
    ]
    assert "0.64 0.54 0.12 0.27 0.073 0.14" in " ".join(stdout.split()) and "synthetic" in stdout


def test_eval_and_study_use_identical_split(paper_study, twelve_tile_directory):
    output_directory, result, _ = paper_study
    eval_result = evaluate(
        load_model(output_directory / result.experiments[0].checkpoint, device="cpu"),
        twelve_tile_directory,
        split="random",
    )
    assert eval_result.results[0].tile_counts == result.experiments[0].tile_counts


def test_study_resumes_only_missing_experiments(paper_study, twelve_tile_directory, tmp_path):
    output_directory = shutil.copytree(paper_study[0], tmp_path / "out")
    shutil.rmtree(output_directory / "without-nepal-flooding-flood")
    initial_counts_by_task = {}
    resumed_result = run_study(
        "paper",
        twelve_tile_directory,
        output_directory,
        model="siamese-unet",
        progress=lambda task, completed_count, _: initial_counts_by_task.setdefault(task, completed_count),
        **TINY_RUN_OPTIONS,
    )
    assert [task for task, completed_count in initial_counts_by_task.items() if not completed_count] == [
        "Nepal held out, floods only: damage",
        "Nepal held out, floods only: scoring",
    ]
    assert [experiment.scores for experiment in resumed_result.experiments] == [
        experiment.scores for experiment in paper_study[1].experiments
    ]


def test_dry_run_estimates_durations_and_reports_skips_without_writing(twelve_tile_directory, tmp_path):
    data_directory = shutil.copytree(
        twelve_tile_directory, tmp_path / "data", ignore=shutil.ignore_patterns("nepal*.json")
    )
    result = run_study("paper", data_directory, tmp_path / "out", dry_run=True, **TINY_RUN_OPTIONS)
    assert [experiment.seconds > 0 for experiment in result.experiments] == [True, True, True, False, False]
    [table] = build_study_tables(result)
    assert "Nepal held out: not run, because the data has no labelled pair of nepal-flooding." in table.notes
    assert result.unlabelled_tiles == 2 and not (tmp_path / "out").exists()


def test_leave_one_out_table_has_event_mean_and_worst_rows(twelve_tile_directory, tmp_path):
    data_directory = shutil.copytree(
        twelve_tile_directory, tmp_path / "data", ignore=shutil.ignore_patterns("hurricane*", "m*")
    )
    result = run_study("leave-one-out", data_directory, tmp_path / "out", **TINY_RUN_OPTIONS)
    experiments = [
        msgspec.structs.replace(experiment, scores=msgspec.structs.replace(experiment.scores, bld_1=localization_f1))
        for experiment, localization_f1 in zip(result.experiments, (0.8, 0.5), strict=True)
    ]
    rows = build_study_tables(msgspec.structs.replace(result, experiments=experiments))[0].text_rows
    assert [(row[0], row[2]) for row in rows] == [
        ("joplin-tornado", "0.800"),
        ("nepal-flooding", "0.500"),
        ("mean", "0.650"),
        ("worst", "0.500"),
    ]


def test_corrupt_test_tile_aborts_study_before_training(twelve_tile_directory, tmp_path):
    data_directory = shutil.copytree(twelve_tile_directory, tmp_path / "data")
    next(data_directory.glob("images/nepal*")).write_bytes(b"")
    with pytest.raises(DmgbenchError, match="is empty"):
        run_study("paper", data_directory, tmp_path / "out", **TINY_RUN_OPTIONS)
    assert not (tmp_path / "out").exists()


def test_tier1_notes_report_subset_and_extra_events(twelve_tile_directory, tmp_path):
    data_directory = shutil.copytree(
        twelve_tile_directory, tmp_path / "data", ignore=shutil.ignore_patterns("hurricane*", "m*")
    )
    result = run_study("tier1", data_directory, tmp_path / "out", **TINY_RUN_OPTIONS)
    notes = " ".join(build_study_tables(msgspec.structs.replace(result, synthetic=False))[0].notes)
    assert "From 4 labelled pairs of tier 1's 2,799" in notes and "not tier 1 alone" in notes
