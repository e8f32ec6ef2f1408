"""Worker processes that exit when their parent process exits."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import loky
from loky.process_executor import TerminatedWorkerError

from featurelab.errors import FeaturelabError

# By default, loky treats 300 MB of memory growth as a leak, and restarts the worker.
DISABLE_LEAK_DETECTION = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}


def start_processes(
    process_count: int, env: Mapping[str, str] | None = None, idle_timeout: float | None = None
) -> loky.ProcessPoolExecutor:
    """Return an executor with `process_count` workers.

    A worker exits after `idle_timeout` seconds without a job. The next job starts a new worker.
    """
    return loky.ProcessPoolExecutor(
        process_count,
        timeout=idle_timeout,
        initializer=_initialize_worker,
        initargs=(os.getpid(),),
        env={**(env or {})} | DISABLE_LEAK_DETECTION,
    )


@contextmanager
def translate_worker_crash(hint: str) -> Iterator[None]:
    try:
        yield
    except TerminatedWorkerError as error:
        raise FeaturelabError(
            f"a worker process crashed, probably out of memory; {hint}, "
            "and rerun with the same --out"
        ) from error


def _initialize_worker(parent_pid: int) -> None:
    def exit_when_orphaned() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent terminates its workers
    threading.Thread(target=exit_when_orphaned, daemon=True).start()
    import torch._dynamo  # noqa: F401  # preloaded for the first optimizer step

    from featurelab.models.gpus import WORKER_VARIABLE

    os.environ[WORKER_VARIABLE] = "1"
