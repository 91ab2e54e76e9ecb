"""Tests of connection pooling, `Retry-After` handling and rate limit errors in the HTTP client."""

from email.utils import formatdate
from time import time
from types import SimpleNamespace

import pytest

from dmgbench.core.errors import DmgbenchError
from dmgbench.data import http_client
from dmgbench.data.http_client import PROBE_BYTES, call_with_retries, fetch_url
from dmgbench.data.urls import Url
from tests.geo.file_server import serve_directory


@pytest.fixture
def file_server(tmp_path):
    (tmp_path / "file").write_bytes(bytes(5000))
    with serve_directory(tmp_path) as running_server:
        yield running_server


@pytest.fixture
def sleep_durations(monkeypatch):
    durations = []
    monkeypatch.setattr(http_client, "time", SimpleNamespace(sleep=durations.append, time=time))
    return durations


def fetch_file(file_server):
    return call_with_retries(lambda: fetch_url(Url(file_server.build_url("file")), PROBE_BYTES))


def test_requests_reuse_one_connection(file_server):
    for _ in range(3):
        fetch_file(file_server)

    assert (len(file_server.requests), len(file_server.client_ports)) == (3, 1)


@pytest.mark.parametrize(
    ("status_code", "build_headers", "expected_delay_s"),
    [
        (429, lambda: {"Retry-After": "30"}, 30),
        (403, lambda: {"Retry-After": "60"}, 60),
        (503, lambda: {"Retry-After": formatdate(time() + 90, usegmt=True)}, 90),
        (403, lambda: {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(int(time()) + 40)}, 40),
        (503, lambda: {"Retry-After": "soon"}, 0.25),
    ],
)
def test_retry_waits_for_requested_delay(file_server, sleep_durations, status_code, build_headers, expected_delay_s):
    file_server.get_fault = lambda _: (status_code, build_headers()) if len(file_server.requests) == 1 else None

    assert fetch_file(file_server).size_bytes == 5000
    assert sleep_durations == [pytest.approx(expected_delay_s, rel=0.1)]


def test_long_rate_limit_is_reported_without_retry(file_server, sleep_durations):
    file_server.get_fault = lambda _: (
        403,
        {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(int(time()) + 2400)},
    )

    with pytest.raises(DmgbenchError, match=r"rate limiting requests \(HTTP 403\).* in 40 minutes") as error:
        fetch_file(file_server)
    assert "password" not in str(error.value) and not sleep_durations
