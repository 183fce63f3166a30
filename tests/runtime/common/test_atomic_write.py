"""Atomic file replacement."""

import os
import stat
from pathlib import Path

import pytest

from runtime.common.atomic_write import commit_file, write_atomically


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "output" / "file.bin"
    path.parent.mkdir()
    path.write_bytes(b"old")
    return path


@pytest.fixture
def fsync_calls(monkeypatch, path):
    """For each call of os.fsync: whether it was for a directory, and the destination's content at that time."""
    calls = []

    def record_fsync(descriptor):
        calls.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), path.read_bytes()))

    monkeypatch.setattr(os, "fsync", record_fsync)
    return calls


def test_write_syncs_the_file_before_the_rename_and_the_directory_after(path, fsync_calls):
    with write_atomically(path) as file:
        file.write(b"new")
    assert fsync_calls == [(False, b"old"), (True, b"new")]
    assert list(path.parent.iterdir()) == [path]


def test_commit_syncs_the_file_before_the_rename_and_the_directory_after(path, fsync_calls):
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_bytes(b"new")
    commit_file(temporary_path, path)
    assert fsync_calls == [(False, b"old"), (True, b"new")]
    assert list(path.parent.iterdir()) == [path]


def test_interrupted_write_preserves_the_old_content(path):
    def write_and_interrupt():
        with write_atomically(path) as file:
            file.write(b"partial")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_permissions_apply_despite_a_stale_temporary_file(path):
    Path(f"{path}.part").write_bytes(b"left by a crash")
    with write_atomically(path, permissions=0o600) as file:
        file.write(b"new")
    assert path.read_bytes() == b"new"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
