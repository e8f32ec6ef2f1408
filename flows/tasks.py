"""Run the pipeline's jobs as Prefect tasks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from featurelab.jobs.runner import Runnable, redirect_log_messages


class PrefectTaskRunner:
    def run_jobs(self, stage: str, jobs: Sequence[Runnable]) -> None:
        for job in jobs:
            _run_job_as_task(stage, job.name, job)


def _run_job_as_task(stage: str, job_name: str, job: Callable[[], None]) -> None:
    """Run `job` as a Prefect task with caching disabled, since the run directory caches outputs.

    The task is called directly, not submitted, so that it stops promptly on cancellation.
    """

    def run_job() -> None:
        job()

    task(name=stage, task_run_name=job_name, cache_policy=NO_CACHE)(run_job)()


@contextmanager
def open_task_runner() -> Iterator[PrefectTaskRunner]:
    """Yield a task runner, and redirect featurelab's log messages to the flow run's logger."""
    logger = get_run_logger()
    with redirect_log_messages(lambda message: logger.info("%s", message)):
        yield PrefectTaskRunner()
