import pytest

from dmgbench.data import http_client
from tests.geo.file_server import serve_directory


@pytest.fixture
def file_server(tmp_path, monkeypatch):
    monkeypatch.setattr(http_client, "RETRY_DELAYS_S", (0, 0, 0))
    (tmp_path / "www").mkdir()
    with serve_directory(tmp_path / "www") as running_server:
        yield running_server
