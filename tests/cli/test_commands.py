import json
import os
import re
import subprocess
import sys

import pytest

from dmgbench.cli import main

METRIC_NAMES = {"bld_1", "dmg_0", "dmg_1", "dmg_2", "dmg_3", "dmg_mean", "score"}


def test_model_scores_equal_saved_mask_scores(run_cli, sample_directory, tmp_path):
    infer_result = run_cli("infer", sample_directory, "-o", tmp_path / "masks")
    eval_result = run_cli("eval", sample_directory, "--by", "hazard", "--json", tmp_path / "a.json")
    run_cli("eval", sample_directory, "--predictions", tmp_path / "masks", "--json", tmp_path / "b.json")

    model_record, mask_record = (json.loads((tmp_path / name).read_text()) for name in ("a.json", "b.json"))
    assert (model_record["schema"], model_record["kind"], model_record["synthetic"]) == (1, "eval", True)
    [model_scores] = model_record["results"]
    assert (model_scores["model"], model_scores["tiles"]) == ("slim", 6)
    assert model_scores["events"]["joplin-tornado"].keys() >= METRIC_NAMES
    assert model_scores["overall"] == mask_record["results"][0]["overall"]
    assert all(word in eval_result.stdout for word in ("synthetic", "unseen", "fairness by hazard"))
    assert ("destroyed" in infer_result.stdout, "6/6" in infer_result.stderr) == (True, True)


@pytest.mark.parametrize(
    ("arguments", "expected_exit_code", "expected_message"),
    [
        ("eval DATA --model fsat", 1, "no model or file 'fsat'"),
        ("eval DATA --event nonexistent", 1, "no event nonexistent"),
        ("eval DATA --model xview2-1", 1, "--weights"),
        ("eval DATA --device tpu", 1, "Unknown device"),
        ("eval DATA --device cuda:99", 1, "--device cpu"),
        ("eval DATA --weights other=x", 2, "NAME=PATH"),
        ("eval nonexistent", 1, "nonexistent is not a directory"),
        ("infer a.png b.png -o OUT", 1, "no file a.png"),
        ("infer DATA -o OUT --districts d.gpkg", 2, "georeferenced"),
        ("speed --size 9", 2, "--size"),
        ("eval DATA --model mine:predict --device tpu", 1, "Unknown device"),
        ("eval DATA --model code/mine.py:predict", 1, "with --model mine:predict"),
        ("eval DATA --model xview2-5 --python python", 1, "Add --checkout"),
        ("speed --budget nan", 1, "budget"),
        ("eval DATA --json DATA", 1, "it is a directory"),
        ("eval DATA --json .", 1, "it is a directory"),
        ("eval DATA --json LABEL", 1, "not a result"),
        ("infer DATA -o LABEL", 1, "it is not a directory"),
        ("eval DATA --predictions DATA --weights w", 2, "--weights"),
    ],
)
def test_invalid_arguments_report_error_without_output(
    run_cli, sample_directory, tmp_path, arguments, expected_exit_code, expected_message
):
    paths_by_placeholder = {
        "DATA": sample_directory,
        "OUT": tmp_path / "out",
        "LABEL": min(sample_directory.glob("labels/*")),
    }
    result = run_cli(*(paths_by_placeholder.get(argument, argument) for argument in arguments.split()))
    assert (result.exit_code, result.stdout) == (expected_exit_code, "")
    assert expected_message in result.stderr
    assert not (tmp_path / "out").exists()


def test_missing_model_dependency_is_reported_before_output(run_cli, sample_directory, tmp_path, monkeypatch):
    (tmp_path / "needs_cuda.py").write_text("import selective_scan_cuda")
    monkeypatch.syspath_prepend(tmp_path)
    result = run_cli("infer", sample_directory, "-o", tmp_path / "out", "--model", "needs_cuda:predict")
    assert (result.exit_code, "No module named 'selective_scan_cuda'" in result.stderr) == (1, True)
    assert not (tmp_path / "out").exists()


def test_json_option_rejects_named_pipe(run_cli, sample_directory, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "device or pipe" in run_cli("eval", sample_directory, "--json", tmp_path / "pipe").stderr
    assert (tmp_path / "pipe").is_fifo()


def test_os_error_is_reported_without_traceback(run_cli, tmp_path):
    result = run_cli("infer", tmp_path / ("x" * 300), "-o", tmp_path)
    assert (result.exit_code, "File name too long" in result.stderr) == (1, True)


def test_unencodable_output_is_escaped(tmp_path):
    command = [sys.executable, "-m", "dmgbench", "sample", tmp_path / "東京", "--tiles", "1", "--size", "128"]
    process = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "latin-1"}, check=True)
    assert b"\\u6771" in process.stdout


def test_models_command_lists_missing_requirements(run_cli):
    assert all(text in run_cli("models").stdout for text in ("siamese-unet", "--weights xview2-4=PATH"))


def parse_help_sections(help_text):
    """Return the command or option names under each heading, in order."""
    sections = re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", help_text, re.MULTILINE)
    return {heading: re.findall(r"^  (?:-\w, )?(\S+)", body, re.MULTILINE) for heading, body in sections}


def test_help_lists_every_command_once_with_main_commands_first(run_cli):
    names_by_section = parse_help_sections(run_cli("--help").stdout)
    del names_by_section["Options"]

    assert next(iter(names_by_section.items())) == ("Main commands", ["infer", "speed", "eval"])
    assert sorted(name for names in names_by_section.values() for name in names) == main.list_commands(None)


@pytest.mark.parametrize("command_name", main.list_commands(None))
def test_command_help_lists_every_option_once_with_advanced_options_last(run_cli, command_name):
    names_by_section = parse_help_sections(run_cli(command_name, "--help").stdout)
    command_parameters = main.get_command(None, command_name).params
    option_names = ["--help", *(name for option in command_parameters for name in option.opts if name.startswith("--"))]

    assert sorted(name for names in names_by_section.values() for name in names) == sorted(option_names)
    assert {"--help", "--model", "--out"} & {*option_names} <= {*names_by_section["Options"]}
    if advanced_names := {"--checkout", "--python", "--scheduler", "--cache"} & {*option_names}:
        assert list(names_by_section)[-1] == "Advanced options"
        assert advanced_names <= {*names_by_section["Advanced options"]}


def list_imported_modules(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "dmgbench", *map(str, arguments)]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in import_log.splitlines()}


def test_slow_libraries_are_imported_lazily(sample_directory, tmp_path):
    assert list_imported_modules("--help") & {"click", "numpy", "torch", "rich"} == {"click"}
    infer_modules = list_imported_modules("infer", sample_directory, "-o", tmp_path, "--geojson")
    assert infer_modules & {"cv2", "rasterio", "pyogrio", "pyarrow", "timm"} == {"cv2"}
    assert list_imported_modules("eval", sample_directory, "--predictions", tmp_path) & {"cv2", "torch"} == {"cv2"}
