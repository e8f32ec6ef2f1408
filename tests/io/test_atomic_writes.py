"""Test atomic writes: the cleanup after a writer is killed, and the error messages."""

import os
import subprocess
import sys

import polars as pl
import pytest

from featurelab import FeaturelabError
from featurelab.io.locations import write_atomically
from featurelab.io.partials import generate_partial_name

BLOCKED_WRITER = """
import pathlib, sys
from featurelab.io.storage import replace_atomically
with replace_atomically(pathlib.Path(sys.argv[1])) as partial:
    partial.write_text("other")
    print("started", flush=True)
    sys.stdin.read()
"""


def write_text(path, text):
    with write_atomically(path) as partial_path:
        partial_path.write_text(text)


@pytest.mark.parametrize("is_killed", [True, False])
def test_write_removes_partials_of_dead_writers_only(tmp_path, is_killed):
    command = [sys.executable, "-c", BLOCKED_WRITER, tmp_path / "other"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer_process:
        assert writer_process.stdout.readline() == b"started\n"
        if is_killed:
            writer_process.kill()
            writer_process.wait()
        write_text(tmp_path / "output", "output")
    content_by_name = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert content_by_name == {
        name: name for name in (["output"] if is_killed else ["output", "other"])
    }


@pytest.mark.parametrize("lock_content", [None, "another-host"])
def test_partial_without_local_lock_is_removed_by_age(tmp_path, lock_content):
    (user_file := tmp_path / ".partial-notes").touch()
    (partial_path := tmp_path / generate_partial_name()).touch()
    if lock_content:
        partial_path.with_name(f"{partial_path.name}.lock").write_text(lock_content)
    write_text(tmp_path / "output", "")
    assert partial_path.exists()
    for file in tmp_path.iterdir():
        os.utime(file, (0, 0))
    write_text(tmp_path / "output", "")
    assert set(tmp_path.iterdir()) == {user_file, tmp_path / "output"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_library_write_error_becomes_single_line_message(tmp_path):
    message_pattern = r"\Acannot write .*output: .*No space left.*\Z"
    with (
        pytest.raises(FeaturelabError, match=message_pattern),
        write_atomically(tmp_path / "output"),
    ):
        pl.DataFrame({"a": range(10_000)}).write_parquet("/dev/full")
    assert not list(tmp_path.iterdir())
