from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmgbench.core.errors import BackupWarning
from dmgbench.core.output_files import OutputWriter, write_output_file


def read_files(directory):
    return {path.relative_to(directory).as_posix(): path.read_text() for path in directory.rglob("*") if path.is_file()}


def write_text(path, text):
    with write_output_file(path) as temporary_path:
        temporary_path.write_text(text)


def test_single_file_is_replaced_only_if_unmodified(tmp_path):
    write_text(path := tmp_path / "table.md", "first")
    write_text(path, "second")
    assert read_files(tmp_path) == {"table.md": "second"}

    path.write_text("edited")
    with pytest.warns(BackupWarning, match=r"table\.md to table-edited-1\.md"):
        write_text(path, "third")
    assert read_files(tmp_path) == {"table.md": "third", "table-edited-1.md": "edited"}


def test_failed_write_leaves_existing_file(tmp_path):
    (path := tmp_path / "notes.md").write_text("notes")
    with pytest.raises(ZeroDivisionError), write_output_file(path):
        raise ZeroDivisionError
    assert read_files(tmp_path) == {"notes.md": "notes"}


def test_file_recorded_without_checksum_is_moved_unless_identical(tmp_path):
    writer = OutputWriter(tmp_path, {"a.txt": None, "b.txt": None})
    for file_name, new_content in (("a.txt", b"old"), ("b.txt", b"new")):
        (tmp_path / file_name).write_text("old")
        writer.write_bytes(tmp_path / file_name, new_content)
    assert read_files(tmp_path) == {"a.txt": "old", "b.txt": "new", "previous-outputs/b-1.txt": "old"}


def test_sqlite_write_ahead_log_moves_with_its_database(tmp_path):
    (writer := OutputWriter(tmp_path)).write_bytes(tmp_path / "a.gpkg", b"old")
    (tmp_path / "a.gpkg-wal").write_text("edits")
    writer.write_bytes(tmp_path / "a.gpkg", b"new")
    assert read_files(tmp_path) == {"a.gpkg": "new", "a-edited-1.gpkg": "old", "a-edited-1.gpkg-wal": "edits"}


@given(st.lists(st.booleans(), max_size=8))
def test_exactly_the_user_versions_are_backed_up(tmp_path_factory, user_write_flags):
    writer = OutputWriter(directory := tmp_path_factory.mktemp("out"))
    for index, is_user_write in enumerate(user_write_flags):
        if is_user_write:
            (directory / "a.txt").write_text(f"user {index}")
        writer.write_bytes(directory / "a.txt", str(index).encode())
    backup_texts = {text for file_name, text in read_files(directory).items() if file_name != "a.txt"}
    assert backup_texts == {f"user {index}" for index, is_user_write in enumerate(user_write_flags) if is_user_write}


def test_sample_command_backs_up_edited_label_file(tmp_path, run_cli):
    arguments = ("sample", tmp_path, "--tiles", 1, "--size", 128)
    run_cli(*arguments)
    next(tmp_path.glob("labels/*_post_*")).write_text("edited")
    stderr = run_cli(*arguments, "--size", 160).stderr
    assert stderr.startswith("Warning: Files in") and stderr.count("-edited-1") == 1
    assert [path.read_text() for path in tmp_path.glob("*/*-edited-*")] == ["edited"]


def test_report_command_backs_up_file_that_it_did_not_write(tmp_path, run_cli):
    (path := tmp_path / "notes.md").write_text("notes")
    for file_name in ("eval.json", "speed.json"):
        assert (
            run_cli("report", Path(__file__).parents[1] / "results" / "released" / file_name, "-o", path).exit_code == 0
        )
    assert read_files(tmp_path).keys() == {"notes.md", "notes-edited-1.md"}
    assert read_files(tmp_path)["notes-edited-1.md"] == "notes"
