"""Tests of the published results in benchmarks/leaderboard/."""

import pytest

from benchmarks.leaderboard.publish import DOCUMENT_PATHS, RESULTS_DIRECTORY, regenerate_tables, remove_local_data
from dmgbench.core.files import compute_sha256
from dmgbench.models.catalog import BUILT_IN_CHECKPOINTS
from dmgbench.results.evaluation import EvalResult
from dmgbench.workflows.suite.result_files import read_results


def test_published_results_pass_verify(run_cli):
    cli_result = run_cli("verify", RESULTS_DIRECTORY)

    assert (cli_result.exit_code, cli_result.stdout.count("the metrics match the counts")) == (0, 3), cli_result.output


@pytest.mark.parametrize("document_path", DOCUMENT_PATHS, ids=lambda path: path.name)
def test_documented_tables_match_published_results(document_path):
    markdown = document_path.read_text("utf-8")
    markdown_with_wrong_cells = markdown.replace("| Joplin tornado", "| Edited")

    assert regenerate_tables(markdown) == markdown
    assert regenerate_tables(markdown_with_wrong_cells) != markdown_with_wrong_cells


def test_published_results_are_of_bundled_weights_and_have_no_local_data():
    results = list(read_results(RESULTS_DIRECTORY).values())
    checksums = {
        (model_scores.model, model_scores.card.weights_sha256)
        for result in results
        if isinstance(result, EvalResult)
        for model_scores in result.results
        if model_scores.card
    }

    assert checksums == {(name, compute_sha256(path)) for name, path in BUILT_IN_CHECKPOINTS.items()}
    assert results == list(map(remove_local_data, results))
