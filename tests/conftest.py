import os

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from dmgbench.cli import main
from dmgbench.data.synthetic.sample import write_sample
from dmgbench.models.registry import load_model

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: requires a CUDA GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Isolate tests from the user's weights cache and mirror. Child processes inherit the environment."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("DMGBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        monkeypatch.delenv("DMGBENCH_MIRROR", raising=False)
        yield


@pytest.fixture(scope="session")
def sample_directory(tmp_path_factory):
    """Six synthetic 256 px tiles, one for each event. The directory is shared, so copy it before modifying it."""
    data_directory = tmp_path_factory.mktemp("sample")
    write_sample(data_directory, tiles=6, size=256)
    return data_directory


@pytest.fixture(scope="session")
def fast_model():
    return load_model("fast", device="cpu", precision="fp32")


@pytest.fixture(scope="session")
def run_cli():
    """A function that runs a CLI command in this process. An unhandled exception fails the test."""
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="session")
def twelve_tile_directory(tmp_path_factory):
    """Twelve synthetic 256 px tiles, two for each of six events."""
    data_directory = tmp_path_factory.mktemp("twelve_tiles")
    write_sample(data_directory, tiles=12, size=256)
    return data_directory
