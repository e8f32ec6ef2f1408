"""Run jobs on Dask workers, each in a subprocess that can be killed at any time."""

import multiprocessing
import pickle
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import cloudpickle
from distributed import Client, WorkerPlugin, get_worker
from distributed.scheduler import KilledWorker

from featurelab.errors import FeaturelabError
from featurelab.jobs.job import RUN_MARKER_FILE, Job, compute_code_digest
from featurelab.jobs.processes import start_processes, translate_worker_crash
from featurelab.jobs.runner import Runnable, Runner, Step

CONNECT_TIMEOUT_SECONDS = 10
IDLE_TIMEOUT_SECONDS = 60  # then a job process exits, and releases its RAM and GPU memory
_idle_processes: list[Any] = []  # on a worker: processes that have already imported their libraries
_busy_processes: dict[Any, Any] = {}  # by task key
_lock = threading.Lock()


class CancellationPlugin(WorkerPlugin):
    """A worker plugin that kills the subprocess of a released task.

    When a client cancels, disconnects or crashes, Dask releases its tasks without stopping them.
    """

    name, idempotent = "featurelab", True

    def transition(self, key: Any, start: str, finish: str, **_: Any) -> None:
        if (start, finish) == ("executing", "released") and (
            process := _busy_processes.pop(key, None)
        ):
            process.shutdown(wait=False, kill_workers=True)


@dataclass(frozen=True)
class DaskRunner:
    client: Client
    progress_runner: Runner  # waits for the jobs in order, and displays their progress

    def run_jobs(self, stage: str, jobs: Sequence[Runnable]) -> None:
        futures = list(map(self._submit_job, jobs))
        self.progress_runner.run_jobs(
            stage,
            [Step(job.name, future.result) for job, future in zip(jobs, futures, strict=True)],
        )

    def _submit_job(self, job: Runnable) -> Any:
        """Submit `job` as pickled bytes, and return the Dask future.

        The worker does not unpickle `job`, so its memory stays low and Dask never pauses the
        worker.
        """
        assert isinstance(job, Job)
        task_key, pickled_job = f"{job.name}-{uuid4()}", cloudpickle.dumps(job)
        return self.client.submit(
            run_job_on_worker, job.directory.parents[1], job.code_digest, pickled_job, key=task_key
        )


@contextmanager
def connect_to_cluster(address: str, progress_runner: Runner) -> Iterator[DaskRunner]:
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise FeaturelabError(
            f"cannot connect to a Dask scheduler at {address}; check --dask"
        ) from error
    with client:
        client.register_plugin(CancellationPlugin())
        try:
            yield DaskRunner(client, progress_runner)
        except KilledWorker as error:
            raise FeaturelabError(
                f"several Dask workers of {address} crashed while running one job, probably out of "
                "memory; increase their memory limit, and rerun with the same --out"
            ) from error


def run_job_on_worker(run_directory: Path, expected_digest: str, pickled_job: bytes) -> None:
    worker = get_worker()
    if not (run_directory / RUN_MARKER_FILE).exists():
        raise FeaturelabError(
            f"the Dask worker {worker.address} cannot access {run_directory}; "
            "set --out to a path on shared storage"
        )
    if expected_digest != compute_code_digest():
        raise FeaturelabError(
            f"featurelab code digest mismatch on Dask worker {worker.address}: expected "
            f"{expected_digest[:12]}, got {compute_code_digest()[:12]}; install the client's "
            "build on the worker"
        )
    multiprocessing.current_process().daemon = (
        False  # a nanny's daemon process cannot have children
    )
    run_job_in_subprocess(worker.get_current_task(), pickled_job)


def run_job_in_subprocess(task_key: Any, pickled_job: bytes) -> None:
    """Run `pickled_job` in a subprocess that is registered under the Dask task `task_key`.

    The subprocess is reused unless the job raises an unexpected error.
    """
    with _lock:
        process = (
            _idle_processes.pop()
            if _idle_processes
            else start_processes(1, idle_timeout=IDLE_TIMEOUT_SECONDS)
        )
        _busy_processes[task_key] = process
    try:
        with translate_worker_crash("increase the Dask workers' memory limit"):
            job_error = process.submit(_run_pickled_job, pickled_job).result()
    except BaseException:
        if _busy_processes.pop(
            task_key, None
        ):  # otherwise the task was cancelled, and the process is stopped
            process.shutdown(kill_workers=True)
        raise
    if _busy_processes.pop(task_key, None):
        _idle_processes.append(process)
    if job_error:
        raise job_error


def _run_pickled_job(pickled_job: bytes) -> Exception | None:
    try:
        pickle.loads(pickled_job)()
    except FeaturelabError as error:  # an expected error, so the process can be reused
        return error
    return None
