import sys
from pathlib import Path

import dmgbench
from tests.guides import run_guide


def test_researcher_guide_goes_from_suite_to_gate_and_verified_table(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    try:
        *_, compare_output, verify_output, _ = run_guide("guide-researcher.md", run_cli)
        weights_path = Path("run/best.safetensors")
        run_cli(
            "train",
            "data",
            "-o",
            "untrained",
            "--model",
            "mine:Net",
            "--hold-out",
            "joplin-tornado",
            "--steps",
            1,
            "--crop",
            64,
        )
        Path("untrained/best.safetensors").replace(weights_path)
        Path("suite.toml").write_text(Path("suite.toml").read_text().partition("[speed]")[0])
        assert run_cli("run", "suite.toml", "-o", "regressed").exit_code == 0
        regressed_output = run_cli("compare", "baseline", "regressed", "--scores-only")
    finally:
        sys.modules.pop("mine", None)

    model_scores, _ = dmgbench.read_result("candidate/eval-joplin.json").results
    assert {event: scores.seen for event, scores in model_scores.events.items()} == {"joplin-tornado": False}
    assert model_scores.overall.bld_1 > 0.5
    assert compare_output.stdout.endswith("No significant regression.\n")
    assert (regressed_output.exit_code, "the score of MyNet dropped" in regressed_output.stderr) == (3, True)
    assert "MyNet reproduces its counts on 5 tiles" in verify_output.stdout
    assert verify_output.stdout.endswith("Verified.\n")
    latex_table = Path("table.tex").read_text()
    assert all(text in latex_table for text in (r"\label{tab:leaderboard}", "MyNet", "slim", r"\textbf"))
    assert str(tmp_path) not in latex_table
