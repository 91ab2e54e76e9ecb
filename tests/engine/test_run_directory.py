from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmgbench.core.errors import BackupWarning, DmgbenchError
from dmgbench.engine.run_directory import LEGACY_RUN_RECORD_NAME, RunDirectory, RunIdentity

JOB_IDENTITY = RunIdentity.from_settings({"the images": "a"})


def run_job(output_directory, identity=JOB_IDENTITY):
    with RunDirectory(output_directory) as run_directory:
        run_directory.begin_job("map", identity, [output_directory / "map.txt"])
        (output_directory / "map.txt").write_text("done")
        run_directory.finish_job("map", identity, [output_directory / "map.txt"], {"buildings": 3})


def test_concurrent_run_is_rejected(tmp_path):
    with RunDirectory(tmp_path), pytest.raises(DmgbenchError, match="Another dmgbench process has locked"):
        run_job(tmp_path)
    run_job(tmp_path)


def test_job_with_missing_files_is_not_finished(tmp_path):
    run_job(tmp_path)
    with RunDirectory(tmp_path) as run_directory:
        assert run_directory.is_finished("map", JOB_IDENTITY, [tmp_path / "map.txt"])
        assert run_directory.get_summary("map", dict) == {"buildings": 3}
        (tmp_path / "map.txt").unlink()
        assert not run_directory.is_finished("map", JOB_IDENTITY, [tmp_path / "map.txt"])
        with pytest.raises(DmgbenchError, match="was not written"):
            run_directory.finish_job("map", JOB_IDENTITY, [tmp_path / "map.txt"])


def test_legacy_output_requires_overwrite(tmp_path):
    (tmp_path / LEGACY_RUN_RECORD_NAME).touch()
    with pytest.raises(DmgbenchError, match="--overwrite"):
        run_job(tmp_path)


@given(st.text(max_size=200), st.text(max_size=200))
def test_different_job_identity_is_rejected(tmp_path_factory, setting_value, suffix):
    output_directory = tmp_path_factory.mktemp("run")
    run_job(output_directory, RunIdentity.from_settings({"the images": setting_value}))
    with RunDirectory(output_directory) as run_directory:
        assert run_directory.is_finished(
            "map", RunIdentity.from_settings({"the images": setting_value, "a new option": None}), []
        )
        with pytest.raises(DmgbenchError, match="differs in the images"):
            run_directory.is_finished(
                "map", RunIdentity.from_settings({"the images": setting_value + suffix + "!"}), []
            )


def test_modified_stale_file_is_backed_up_instead_of_deleted(tmp_path):
    run_job(tmp_path)
    (tmp_path / "map.txt").write_text("edited")
    with pytest.warns(BackupWarning), RunDirectory(tmp_path, overwrite=True) as run_directory:
        run_directory.finish_job("map", JOB_IDENTITY, [])
    assert {path.name: path.read_text() for path in tmp_path.glob("*.txt")} == {"map-edited-1.txt": "edited"}


def stage_version(output_directory, version):
    with RunDirectory(output_directory) as run_directory, run_directory.stage_files() as staging_directory:
        for file_name in ("a.txt", "b.txt", "c.txt"):
            (staging_directory / file_name).write_text(version)


@pytest.mark.parametrize(("rename_count", "expected_version"), [(0, "old"), (1, "new"), (2, "new"), (3, "new")])
def test_interrupted_transaction_is_discarded_or_completed(tmp_path, monkeypatch, rename_count, expected_version):
    stage_version(tmp_path, "old")
    replace_file, remaining_renames = Path.replace, iter(range(rename_count))

    def replace_or_interrupt(source, destination):
        if next(remaining_renames, None) is None:
            raise KeyboardInterrupt
        return replace_file(source, destination)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_or_interrupt)
        stage_version(tmp_path, "new")
    with RunDirectory(tmp_path):
        assert [path.read_text() for path in tmp_path.rglob("*.txt")] == [expected_version] * 3
    stage_version(tmp_path, "latest")
    assert [path.read_text() for path in tmp_path.rglob("*.txt")] == ["latest"] * 3
