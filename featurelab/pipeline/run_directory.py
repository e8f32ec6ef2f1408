"""Resolve the run directory, and lock it against concurrent runs."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from featurelab.data.sources import find_sources
from featurelab.errors import FeaturelabError
from featurelab.io.leases import LEASE_NAME, hold_lease
from featurelab.io.locations import list_files
from featurelab.io.partials import PARTIAL_NAME, PARTIAL_PREFIX, remove_path
from featurelab.io.storage import compute_json_digest, replace_atomically
from featurelab.jobs.job import RUN_MARKER_FILE
from featurelab.pipeline.outputs import (
    read_output_manifest,
    validate_outputs,
    write_output_manifest,
)
from featurelab.settings import Settings, get_home_directory

OWNER_ID_FILE = ".lease-owner"  # in the local run directory of an --out in an object store


def resolve_run_directory(settings: Settings, run_id: str | None = None) -> Path:
    if isinstance(settings.out, Path):
        return settings.out
    if settings.out:  # in an object store, which receives a copy of each job's directory
        run_id = compute_json_digest(str(settings.out))[:12]
    run_id = run_id or f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"
    return get_home_directory() / "runs" / f"{settings.run_name}-{run_id}"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other runs. The OS releases the lock if this process exits."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if not (directory / RUN_MARKER_FILE).exists() and any(directory.iterdir()):
            raise FeaturelabError(
                f"{directory} contains other files, and no {RUN_MARKER_FILE} from an earlier run; "
                "set --out to a new or empty directory"
            )
        if not (directory / RUN_MARKER_FILE).exists():
            (directory / RUN_MARKER_FILE).write_text("{}")
        lock = FileLock(directory / ".lock")
        lock.acquire(blocking=False)
    except Timeout as error:
        raise FeaturelabError(
            f"another run is using {directory}; wait for it, or change --out"
        ) from error
    except OSError as error:
        raise FeaturelabError(
            f"cannot write to {directory}: {error.strerror}; change --out"
        ) from error
    try:
        for path in [
            *directory.glob(f"{PARTIAL_PREFIX}*"),
            *directory.glob(f"work/{PARTIAL_PREFIX}*"),
        ]:
            if PARTIAL_NAME.fullmatch(path.name):  # left by an interrupted write
                remove_path(path)
        yield
    except Exception as error:
        # Libraries raise different exception types, but all include the OS error string.
        if any(
            os.strerror(error_code) in str(error) for error_code in (errno.ENOSPC, errno.EDQUOT)
        ):
            raise FeaturelabError(
                f"the disk is full; free disk space, then resume with --out {directory}"
            ) from error
        raise
    finally:
        lock.release()


@contextmanager
def lock_remote_output(settings: Settings, run_directory: Path) -> Iterator[None]:
    """Hold the lease on `settings.remote_output_directory`, if set, within the context.

    The caller must have locked `run_directory`.
    """
    if not (remote_output := settings.remote_output_directory):
        yield
        return
    is_new_output = not (remote_output / RUN_MARKER_FILE).is_file()
    if is_new_output and any(
        not LEASE_NAME.fullmatch(file.name) for file in list_files(remote_output)
    ):
        raise FeaturelabError(
            f"{remote_output} contains other files, and no {RUN_MARKER_FILE} from an earlier run; "
            "set --out to a new or empty directory"
        )
    # The local lock proves that an earlier run with this id has exited, so a resume need not wait.
    if not (owner_id_file := run_directory / OWNER_ID_FILE).exists():
        with replace_atomically(owner_id_file) as partial_path:
            partial_path.write_text(uuid.uuid4().hex)
    with hold_lease(remote_output, owner_id_file.read_text()):
        for file in list_files(remote_output, recursive=False):
            if PARTIAL_NAME.fullmatch(file.name):  # staged by a run that was killed
                file.unlink(missing_ok=True)
        write_output_manifest(remote_output, read_output_manifest(remote_output))
        yield


def validate_output_directories(settings: Settings, run_directory: Path) -> None:
    """Raise if outputs in `run_directory` or a remote --out would replace a non-output file."""
    input_files = [file for source in find_sources(settings) for file in source.files]
    validate_outputs(run_directory, input_files)
    if remote_output := settings.remote_output_directory:
        validate_outputs(remote_output, input_files)
