"""Run jobs concurrently in worker processes, within the machine's CPU and memory limits."""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import loky

from featurelab.jobs.job import Job
from featurelab.jobs.processes import start_processes, translate_worker_crash
from featurelab.jobs.runner import Runner, Step

MAX_WORKERS = 8  # a stage rarely has more jobs, so additional cores are used for threads
MEMORY_FRACTION = 0.75
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def get_cpu_count() -> int:
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    return (
        min(loky.cpu_count(), int(thread_limit))
        if thread_limit.isdigit() and int(thread_limit)
        else loky.cpu_count()
    )


def estimate_worker_count(job_bytes: int, device_bytes: int | None) -> int:
    """Return the number of concurrent jobs that fit in memory, at `job_bytes` per job.

    `device_bytes` is the GPU memory, if any. The estimate uses total memory, not free memory, so
    that a resumed run gets the same count.
    """
    from distributed.system import MEMORY_LIMIT  # includes a container's limit

    usable_bytes = MEMORY_FRACTION * min(MEMORY_LIMIT, device_bytes or MEMORY_LIMIT)
    return max(1, min(get_cpu_count(), MAX_WORKERS, int(usable_bytes // job_bytes)))


class ProcessPool:
    """A process pool with a fixed thread count per job, so results do not depend on scheduling."""

    def __init__(
        self, executor: loky.ProcessPoolExecutor, worker_count: int, progress_runner: Runner
    ) -> None:
        self._executor, self.worker_count, self._progress_runner = (
            executor,
            worker_count,
            progress_runner,
        )
        self._futures: dict[Path, Future[None]] = {}
        self._foreground_jobs: list[Job[Any]] = []
        self._background_jobs: list[Job[Any]] = []
        self._running_jobs: dict[Path, bool] = {}  # by directory: whether it is a background job
        self._lock = threading.RLock()

    def run_jobs(self, stage: str, jobs: Sequence[Any]) -> None:
        futures = self._enqueue_jobs(self._foreground_jobs, jobs)
        self._progress_runner.run_jobs(
            stage,
            [Step(job.name, future.result) for job, future in zip(jobs, futures, strict=True)],
        )

    def submit_job(self, job: Job[Any]) -> None:
        """Queue `job` without blocking. A later `run_jobs` call with `job` waits for completion."""
        self._enqueue_jobs(self._foreground_jobs, [job])

    def submit_background_jobs(self, jobs: Sequence[Job[Any]]) -> None:
        """Queue `jobs` at low priority, on at most `worker_count - 1` workers."""
        self._enqueue_jobs(self._background_jobs, jobs)

    def _enqueue_jobs(self, queue: list[Job[Any]], jobs: Sequence[Job[Any]]) -> list[Future[None]]:
        with self._lock:
            futures = [self._futures.setdefault(job.directory, Future()) for job in jobs]
            queue += jobs
            self._dispatch_jobs()
        return futures

    def _dispatch_jobs(self) -> None:
        while len(self._running_jobs) < self.worker_count and (queue := self._select_queue()):
            job = queue.pop(0)
            if not ((future := self._futures[job.directory]).running() or future.done()):
                future.set_running_or_notify_cancel()
                self._running_jobs[job.directory] = queue is self._background_jobs
                threading.Thread(target=self._execute_job, args=(job, future), daemon=True).start()

    def _select_queue(self) -> list[Job[Any]]:
        has_capacity = sum(self._running_jobs.values()) < self.worker_count - 1
        return self._foreground_jobs or (self._background_jobs if has_capacity else [])

    def _execute_job(self, job: Job[Any], future: Future[None]) -> None:
        try:
            future.set_result(self._executor.submit(job).result())
        except BaseException as error:  # re-raised by `future.result()`
            future.set_exception(error)
        with self._lock:
            del self._running_jobs[job.directory]
            self._dispatch_jobs()


@contextmanager
def create_process_pool(worker_count: int, progress_runner: Runner) -> Iterator[ProcessPool]:
    """Yield a pool of `worker_count` processes that reports progress to `progress_runner`."""
    thread_environment = dict.fromkeys(
        THREAD_VARIABLES, str(max(1, get_cpu_count() // worker_count))
    )
    executor = start_processes(worker_count, thread_environment)
    try:
        executor.submit(int)  # starts the workers' imports in the background
        with translate_worker_crash("reduce --jobs"):
            yield ProcessPool(executor, worker_count, progress_runner)
    finally:
        executor.shutdown(kill_workers=True)
