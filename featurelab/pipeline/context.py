"""The context of every stage: the settings, the run directory and the job runner."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Concatenate, ParamSpec

from featurelab.jobs.job import Job, Result
from featurelab.jobs.pool import ProcessPool
from featurelab.jobs.runner import Runner, SequentialRunner
from featurelab.models.devices import resolve_device
from featurelab.pipeline.recipes import RECIPES, Recipe
from featurelab.settings import Settings

Arguments = ParamSpec("Arguments")


@dataclass(frozen=True)
class Run:
    settings: Settings
    directory: Path
    runner: Runner = field(default_factory=SequentialRunner)
    pool: ProcessPool | None = None  # if set, executes the expensive jobs instead of `runner`
    prefix: str = ""  # prepended to job names
    start_time: float = field(default_factory=time.time)
    input_files: list[str] = field(default_factory=list)  # set by `prepare_dataset`, in read order
    _completed_jobs: dict[Path, tuple[str, float]] = field(default_factory=dict)  # (stage, seconds)

    @cached_property
    def device(self) -> str:
        """The resolved device name, so that a change of device invalidates cached fits.

        With --dask, the name is not resolved, since each worker selects a device.
        """
        return (
            self.settings.device
            if self.settings.dask
            else str(resolve_device(self.settings.device))
        )

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.settings.recipe]

    @property
    def seconds_by_stage(self) -> dict[str, float]:
        """The total duration of the completed jobs, by stage."""
        duration_by_stage: dict[str, float] = defaultdict(float)
        for stage, duration_seconds in self._completed_jobs.values():
            duration_by_stage[stage] += duration_seconds
        return dict(duration_by_stage)

    def create_job(
        self,
        name: str,
        function: Callable[Concatenate[Path, Arguments], None],
        read_result: Callable[[Path], Result],
        /,
        *positional_arguments: Arguments.args,
        **inputs: Arguments.kwargs,
    ) -> Job[Result]:
        """Return an unexecuted `Job` named `name`, which calls `function(directory, **inputs)`."""
        assert not positional_arguments, "a job's fingerprint covers only keyword arguments"
        relative_path, remote_output = (
            f"work/{self.prefix}{name}",
            self.settings.remote_output_directory,
        )
        return Job(
            self.directory / relative_path,
            function,
            inputs,
            read_result,
            remote_output and remote_output / relative_path,
        )

    def execute_jobs(self, stage: str, jobs: Sequence[Job[Result]]) -> list[Result]:
        """Execute the `jobs` that this run has not completed, and return one result per job."""
        if pending_jobs := {
            job.directory: job for job in jobs if job.directory not in self._completed_jobs
        }:
            (self.pool or self.runner).run_jobs(stage, list(pending_jobs.values()))
            self._completed_jobs.update(
                {
                    directory: (stage, job.duration_seconds)
                    for directory, job in pending_jobs.items()
                }
            )
        return [job.read_result(job.directory) for job in jobs]

    def execute_job(self, stage: str, job: Job[Result]) -> Result:
        return self.execute_jobs(stage, [job])[0]

    def execute_job_without_pool(self, stage: str, job: Job[Result]) -> Result:
        """Execute `job` on `runner` and return the result, avoiding the overhead of `pool`."""
        return replace(self, pool=None).execute_job(stage, job)
