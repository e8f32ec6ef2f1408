"""Temporary paths for atomic writes, and cleanup after killed writers.

A writer holds a file lock on `<partial>.lock`, which the operating system releases when the process
exits. The lock file contains the hostname, since some network file systems lock per host.
"""

import os
import re
import shutil
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PARTIAL_PREFIX = ".partial-"
PARTIAL_NAME = re.compile(rf"({re.escape(PARTIAL_PREFIX)}[0-9a-f]{{32}})(\.lock)?")
ABANDONED_AFTER_SECONDS = 24 * 3600  # for a partial path that has no lock file from this host


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def generate_partial_name() -> str:
    return PARTIAL_PREFIX + uuid.uuid4().hex


@contextmanager
def reserve_partial_path(directory: Path) -> Iterator[Path]:
    """Yield an unused path in `directory`, and remove that path on exit."""
    _remove_abandoned_partials(directory)
    partial_path = directory / generate_partial_name()
    lock_path = _get_lock_path(partial_path)
    try:
        with lock_path.open("xb", buffering=0) as lock_file:
            with suppress(OSError):  # without file locks, only the age identifies a dead writer
                _acquire_lock(lock_file)
                lock_file.write(socket.gethostname().encode())
            try:
                yield partial_path
            finally:
                remove_path(partial_path)
    finally:
        lock_path.unlink(missing_ok=True)


def _get_lock_path(partial_path: Path) -> Path:
    return partial_path.with_name(f"{partial_path.name}.lock")


def _acquire_lock(file: IO[bytes]) -> None:
    """Lock `file` until it is closed. Raise BlockingIOError if `file` is already locked."""
    if sys.platform == "win32":
        raise OSError(f"flock is not available on platform {sys.platform!r}")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned_partials(directory: Path) -> None:
    file_names = []
    with suppress(PermissionError):  # a directory may be writable and not readable
        file_names = os.listdir(directory)  # noqa: PTH208, since a mirror may contain many files
    for partial_name in {match[1] for match in map(PARTIAL_NAME.fullmatch, file_names) if match}:
        with suppress(OSError):  # another writer removed it first, or another user owns it
            if _is_abandoned(partial_path := directory / partial_name):
                remove_path(partial_path)
                _get_lock_path(partial_path).unlink(missing_ok=True)


def _is_abandoned(partial_path: Path) -> bool:
    lock_path = _get_lock_path(partial_path)
    try:
        with lock_path.open("r+b") as lock_file:
            _acquire_lock(lock_file)
            if lock_file.read() == socket.gethostname().encode():
                return True
    except BlockingIOError:
        return False
    except OSError:  # there is no lock file, or no support for locks
        pass
    modified_times = [path.stat().st_mtime for path in (partial_path, lock_path) if path.exists()]
    return time.time() - max(modified_times, default=0) > ABANDONED_AFTER_SECONDS
