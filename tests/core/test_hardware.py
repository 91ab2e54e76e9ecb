import os

import pytest

from dmgbench.core import hardware


@pytest.mark.parametrize(
    ("process_cgroup", "text_by_file_name", "expected_core_count"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/jobs/7", {"jobs/cpu.max": "400000 100000", "jobs/7/cpu.max": "max 100000"}, 4),
        (
            "3:cpu,cpuacct:/docker/ab",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cgroup_quota_limits_core_count(tmp_path, monkeypatch, process_cgroup, text_by_file_name, expected_core_count):
    for file_name, text in {**text_by_file_name, "cgroup": process_cgroup}.items():
        (tmp_path / file_name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file_name).write_text(text + "\n")
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(hardware, "_read_cpu_quotas", hardware._read_cpu_quotas.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)

    assert hardware.count_usable_cores() == expected_core_count
