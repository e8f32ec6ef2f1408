"""An exclusive lease on a directory in an object store, built on create-only writes.

The object `.lease-N` with the highest N represents the lease. Its owner rewrites it periodically. A
contender that observes no rewrite within the timeout acquires the lease by creating `.lease-(N+1)`,
which succeeds for only one writer. Clocks of different machines are never compared.
"""

import logging
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from featurelab.errors import FeaturelabError, format_error_cause
from featurelab.io.locations import Location, list_files

LEASE_NAME = re.compile(r"\.lease-(\d+)")
TIMEOUT_SECONDS = 60.0
RENEWALS_PER_TIMEOUT = 12
log = logging.getLogger(__name__)
_active_leases: dict[Location, "_Lease"] = {}  # of this process, by directory


class _Lease:
    def __init__(self, directory: Any, owner_id: str, timeout_seconds: float) -> None:
        self._directory, self._owner_id = directory, owner_id
        self._timeout_seconds = timeout_seconds
        self._interval_seconds = timeout_seconds / RENEWALS_PER_TIMEOUT
        self._generation = 0
        self.stop_event = threading.Event()

    def _get_path(self, generation: int) -> str:
        return (self._directory / f".lease-{generation}").path

    def _list_generations(self) -> list[int]:
        matches = (LEASE_NAME.fullmatch(file.name) for file in list_files(self._directory, False))
        return sorted(int(match[1]) for match in matches if match)

    def _read_latest_generation(self) -> tuple[int, str]:
        """Return the highest generation and its content, or `(0, "")` if there is no lease."""
        with suppress(FileNotFoundError):
            if generations := self._list_generations():
                content = self._directory.fs.cat_file(self._get_path(generations[-1]))
                return generations[-1], content.decode()
        return 0, ""

    def _write_generation(self, mode: str) -> None:
        content = f"{self._owner_id} {uuid.uuid4().hex}".encode()
        self._directory.fs.pipe_file(self._get_path(self._generation), content, mode=mode)

    def is_held(self) -> bool:
        generation, content = self._read_latest_generation()
        return generation == self._generation and content.startswith(f"{self._owner_id} ")

    def acquire(self) -> None:
        conflict_error = FeaturelabError(
            f"another run is using {self._directory}; wait, or change --out"
        )
        generation, content = initial_state = self._read_latest_generation()
        if generation and not content.startswith(f"{self._owner_id} "):
            log.info(
                f"{self._directory} is leased to another run. Waiting up to "
                f"{self._timeout_seconds:.0f} s for the lease to expire."
            )
            for _ in range(RENEWALS_PER_TIMEOUT):
                time.sleep(self._interval_seconds)
                if self._read_latest_generation() != initial_state:
                    raise conflict_error
        self._generation = generation + 1
        try:
            self._write_generation("create")
        except Exception as error:  # the exception class of a failed precondition varies
            if self._read_latest_generation() == initial_state:
                raise FeaturelabError(
                    f"cannot write to {self._directory}: {format_error_cause(error)}; --out needs "
                    "write access, in a store that supports conditional writes"
                ) from error
        if not self.is_held():
            raise conflict_error
        for old_generation in self._list_generations():
            if old_generation < self._generation:
                self._directory.fs.rm_file(self._get_path(old_generation))

    def renew_until_stopped(self) -> None:
        while not self.stop_event.wait(self._interval_seconds):
            with suppress(Exception):  # a failed request is retried at the next interval
                if not self.is_held():
                    return
                self._write_generation("overwrite")

    def release(self) -> None:
        with suppress(Exception):  # an unreleased lease expires
            if self.is_held():
                self._directory.fs.rm_file(self._get_path(self._generation))


@contextmanager
def hold_lease(
    directory: Location, owner_id: str, timeout_seconds: float = TIMEOUT_SECONDS
) -> Iterator[None]:
    """Hold and renew the lease on `directory` for the duration of the context.

    Raise if another running process holds the lease. A lease with the same `owner_id` is acquired
    immediately, so the caller must ensure that no two running processes have the same `owner_id`.
    """
    lease = _Lease(directory, owner_id, timeout_seconds)
    lease.acquire()
    renewal_thread = threading.Thread(target=lease.renew_until_stopped, daemon=True)
    renewal_thread.start()
    _active_leases[directory] = lease
    try:
        yield
    finally:
        _active_leases.pop(directory, None)
        lease.stop_event.set()
        renewal_thread.join()
        lease.release()


def raise_if_lease_lost(directory: Location) -> None:
    """Raise if this process's lease on `directory` was acquired by another process."""
    if (lease := _active_leases.get(directory)) and not lease.is_held():
        raise FeaturelabError(
            f"the lease on {directory} expired before it was renewed, and another run acquired "
            "the lease; use a different --out directory"
        )
