import shlex
import sys

import pytest

from dmgbench.core.errors import build_missing_extra_error

METADATA = """Name: dmgbench
Version: 1
Requires-Dist: numpy>=2
Requires-Dist: onnx>=1.18; extra == "onnx"
Requires-Dist: dask[distributed]>=2025.11; extra == "cluster"
Requires-Dist: dmgbench[cluster,onnx]; extra == "test"
"""


@pytest.mark.parametrize(
    ("installer", "expected_prefix"),
    [("uv", ["uv", "pip", "install", "--python", sys.executable]), ("pip", [sys.executable, "-m", "pip", "install"])],
)
def test_missing_extra_command_targets_running_environment(tmp_path, monkeypatch, installer, expected_prefix):
    (metadata_directory := tmp_path / "dmgbench-1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text(METADATA)
    (metadata_directory / "INSTALLER").write_text(f"{installer}\n")
    monkeypatch.syspath_prepend(tmp_path)

    command = str(build_missing_extra_error("--scheduler", "cluster")).partition("Run: ")[2]

    assert shlex.split(command) == [*expected_prefix, "dask[distributed]>=2025.11"]
