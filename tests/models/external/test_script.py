import gc
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.models.external import script
from dmgbench.models.external.settings import read_settings
from dmgbench.models.registry import get_script_path, load_model

SCRIPT_HEADER = """
import os, subprocess, sys, time
from pathlib import Path
from PIL import Image
pre, post, buildings, damage = sys.argv[1:5]
"""
# The pre image's red channel defines buildings; the post image's green channel divided by 10 is the damage class.
VALID_SCRIPT_BODY = """
Image.open(pre).getchannel("R").point(lambda red: 255 * (red > 127)).save(buildings)
Image.open(post).getchannel("G").point(lambda green: green // 10).save(damage)
"""
COMMAND = '"{python}", "run.py", "{pre}", "{post}", "{buildings}", "{damage}"'
PRE_IMAGES = np.array([[[[200, 9, 9], [200, 9, 9], [9, 9, 200]]]], np.uint8)
POST_IMAGES = np.array([[[[9, 10, 9], [9, 40, 9], [9, 20, 9]]]], np.uint8)


@pytest.fixture
def solution_writer(tmp_path):
    directory = tmp_path / "my solution; $HOME {pre}"  # detects shell expansion and repeated substitution
    directory.mkdir()

    def write_solution(script_body=VALID_SCRIPT_BODY, settings="", command=COMMAND):
        (directory / "run.py").write_text(SCRIPT_HEADER + textwrap.dedent(script_body))
        (directory / "solution.toml").write_text(f"command = [{command}]\n{settings}")
        return directory / "solution.toml"

    return write_solution


def wait_for_exit(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_script_receives_rgb_files_and_returns_masks(solution_writer):
    model = load_model(solution_writer(settings='name = "custom-model"\nmultiple = 32'))

    (prediction,) = model.predict(PRE_IMAGES, POST_IMAGES)

    assert prediction.buildings.tolist() == [[1, 1, 0]]
    assert prediction.damage.tolist() == [[1, 4, 0]]  # the third pixel has class 2 but is outside the building mask
    assert (model.card.name, model.in_process) == ("custom-model", False)


def test_damage_mask_defines_buildings_without_building_mask(solution_writer):
    toml_path = solution_writer(VALID_SCRIPT_BODY.splitlines()[2], command=COMMAND.replace("{buildings}", "unused"))

    (prediction,) = load_model(toml_path).predict(PRE_IMAGES, POST_IMAGES)

    assert (prediction.buildings.tolist(), prediction.damage.tolist()) == ([[1, 1, 1]], [[1, 4, 2]])


def test_stale_output_is_not_reused(solution_writer):
    model = load_model(
        solution_writer(
            "if Path(damage).with_name('ran').exists(): sys.exit()\nPath(damage).with_name('ran').touch()"
            + VALID_SCRIPT_BODY
        )
    )
    pair_files = model.prepare(PRE_IMAGES, POST_IMAGES)
    model.forward(pair_files)

    with pytest.raises(DmgbenchError, match="wrote nothing"):
        model.forward(pair_files)


def test_cleanup_deletes_temporary_files_and_keeps_symlink_targets(solution_writer):
    toml_path = solution_writer(settings="isolate = true")
    pair_files = load_model(toml_path).prepare(PRE_IMAGES, POST_IMAGES)
    temporary_directory = pair_files[0].root

    del pair_files
    gc.collect()

    assert not temporary_directory.exists()
    assert toml_path.with_name("run.py").is_file()


@pytest.mark.parametrize(
    ("script_body", "message"),
    [
        (
            "print('noise\\n' * 9999, file=sys.stderr); import absent_module",
            "(?s)status 1.*No module named 'absent_module'",
        ),
        ("print('no weights found')", r"(?s)wrote nothing to \{buildings\}.*no weights found"),
        (
            VALID_SCRIPT_BODY + "Image.new('L', (8, 8)).save(damage)",
            r"damage mask of .* has the shape \(8, 8\), not \(1, 3\)",
        ),
        (VALID_SCRIPT_BODY + "Image.new('L', (3, 1), 5).save(damage)", "damage mask of .* contains 5"),
        (VALID_SCRIPT_BODY + "Image.new('L', (3, 1), 130).save(buildings)", "building mask of .* contains 130"),
        (VALID_SCRIPT_BODY + "Image.open(pre).save(damage)", r"invalid \{damage\} file.*colour image"),
        (VALID_SCRIPT_BODY + "Path(damage).write_text('invalid')", r"invalid \{damage\} file"),
    ],
)
def test_script_error_reports_cause(solution_writer, script_body, message):
    with pytest.raises(DmgbenchError, match=message) as error_info:
        load_model(solution_writer(script_body)).predict(PRE_IMAGES, POST_IMAGES)
    assert len(str(error_info.value)) < 1000


@pytest.mark.parametrize("exceeds_timeout", [True, False])
def test_child_processes_are_killed_on_exit_and_timeout(solution_writer, exceeds_timeout):
    script_body = "Path('child').write_text(str(subprocess.Popen(['sleep', '120']).pid))\n"
    toml_path = solution_writer(
        script_body + ("time.sleep(120)" if exceeds_timeout else VALID_SCRIPT_BODY),
        f"timeout_s = {3 if exceeds_timeout else 100}",
    )

    if exceeds_timeout:
        with pytest.raises(DmgbenchError, match="timed out after 3 s"):
            load_model(toml_path).predict(PRE_IMAGES, POST_IMAGES)
    else:
        load_model(toml_path).predict(PRE_IMAGES, POST_IMAGES)

    assert wait_for_exit(int(toml_path.with_name("child").read_text()))


def test_isolation_links_weights_and_leaves_checkout_unmodified(solution_writer, tmp_path):
    script_body = (
        "Path('scratch').touch()"
        + VALID_SCRIPT_BODY
        + "Image.new('L', (3, 1), int(Path('weights/w').read_text())).save(damage)"
    )
    toml_path = solution_writer(script_body, 'isolate = true\nweights = "weights"')
    (tmp_path / "released").mkdir()
    (tmp_path / "released/w").write_text("3")

    (prediction,) = load_model(toml_path, weights=tmp_path / "released").predict(PRE_IMAGES, POST_IMAGES)

    assert prediction.damage.tolist() == [[3, 3, 0]]
    assert sorted(path.name for path in toml_path.parent.iterdir()) == ["run.py", "solution.toml"]


@pytest.mark.parametrize(
    ("device", "flags", "expected_invocation"),
    [
        ("auto", '["--gpu"]', "['--gpu'] '5'"),
        ("cuda:1", "[]", "[] '7'"),
        ("cpu", '["--gpu"]', "[] ''"),
        ("auto", None, "[] ''"),
    ],
)
def test_gpu_flags_are_passed_only_on_gpu(solution_writer, monkeypatch, device, flags, expected_invocation):
    monkeypatch.setattr(script, "list_visible_gpus", lambda: ["5", "7"])
    script_body = (
        """Path('invocation').write_text(f"{sys.argv[5:]} {os.environ['CUDA_VISIBLE_DEVICES']!r}")"""
        + VALID_SCRIPT_BODY
    )
    toml_path = solution_writer(script_body, f"gpu_flags = {flags}" if flags else "")

    load_model(toml_path, device=device).predict(PRE_IMAGES, POST_IMAGES)

    assert toml_path.with_name("invocation").read_text() == expected_invocation


def test_shell_script_uses_specified_interpreter(solution_writer, tmp_path):
    (tmp_path / "bin").mkdir()
    interpreter_path = tmp_path / "bin/python"
    interpreter_path.write_text(f'#!/bin/sh\ntouch used\nexec "{sys.executable}" "$@"\n')
    interpreter_path.chmod(0o755)
    toml_path = solution_writer(command=COMMAND.replace('"{python}", "run.py"', '"sh", "run.sh"'))
    toml_path.with_name("run.sh").write_text('python run.py "$@"')

    (prediction,) = load_model(toml_path, python=os.path.relpath(interpreter_path)).predict(PRE_IMAGES, POST_IMAGES)

    assert prediction.damage.tolist() == [[1, 4, 0]]
    assert toml_path.with_name("used").exists()


@pytest.mark.parametrize(
    ("solution_options", "options", "message"),
    [
        ({"settings": "time_out = 3"}, {}, "unknown field `time_out`"),
        ({"settings": "invalid\n"}, {}, "line 2"),
        ({"command": COMMAND + ', "{output}"'}, {}, r"has \{output\}, which is not one of"),
        ({"command": '"python", "run.py"'}, {}, "must pass"),
        ({"command": COMMAND + ', "{weights}"'}, {}, "no weights"),
        ({}, {"weights": "w.pth"}, r"no \{weights\} in `command`"),
        ({}, {"python": "no-such-python"}, "no-such-python is not an executable"),
        ({}, {"checkout": Path(__file__).parent}, r"There is no .*run\.py"),
        ({}, {"device": "cuda"}, "runs on the CPU"),
    ],
)
def test_invalid_configuration_is_rejected_at_load_time(solution_writer, solution_options, options, message):
    with pytest.raises(DmgbenchError, match=message):
        load_model(solution_writer(**solution_options), **options)


def test_toml_with_bom_and_crlf_is_parsed(solution_writer):
    toml_path = solution_writer(settings='[trained_on]\nsplits = ["tier3"]\ntiles = ["Socal-Fire_00000001"]')
    toml_path.write_text(toml_path.read_text(), encoding="utf-8-sig", newline="\r\n")

    training_data = load_model(toml_path).trained_on

    assert training_data.tiles == {"socal-fire_00000001"}
    assert len(training_data.events) == 10  # nine tier3 events and socal-fire
    assert "joplin-tornado" in training_data.events


@pytest.mark.parametrize("name", ["xview2-1", "xview2-5"])
def test_bundled_script_configuration_is_valid_and_requires_checkout(name):
    toml_path = get_script_path(ModelSpec(name, checkout="somewhere"))

    assert read_settings(toml_path, script.Script).name == name
    with pytest.raises(DmgbenchError, match=r"Clone https://github\.com/DIUx-xView/.* --checkout"):
        load_model(toml_path)


def test_running_a_script_does_not_import_torch(solution_writer):
    source_code = (
        "import sys, numpy; from dmgbench.models.registry import load_model; image = numpy.ones((1, 2, 2, 3), 'uint8');"
        "load_model(sys.argv[1]).predict(image, image); print('torch' in sys.modules)"
    )

    assert (
        subprocess.check_output([sys.executable, "-c", source_code, solution_writer()], text=True, timeout=120)
        == "False\n"
    )
