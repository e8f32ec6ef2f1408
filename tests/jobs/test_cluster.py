"""Test the lifetime of the subprocesses in which a Dask worker runs jobs."""

import os

import cloudpickle
import psutil
import pytest
from servers import wait_until

from featurelab import FeaturelabError
from featurelab.jobs import cluster


def test_failed_and_idle_job_processes_exit(monkeypatch):
    def run_failing_job(error_type):
        def raise_process_id():
            raise error_type(str(os.getpid()))

        with pytest.raises(error_type) as error_info:
            cluster.run_job_in_subprocess("task", cloudpickle.dumps(raise_process_id))
        return int(str(error_info.value))

    monkeypatch.setattr(cluster, "_idle_processes", [])
    monkeypatch.setattr(cluster, "IDLE_TIMEOUT_SECONDS", 3)
    idle_process_id = run_failing_job(FeaturelabError)
    assert run_failing_job(FeaturelabError) == idle_process_id
    wait_until(lambda: not psutil.pid_exists(idle_process_id), 60)

    failed_process_id = run_failing_job(MemoryError)
    assert not psutil.pid_exists(failed_process_id)
    assert not cluster._busy_processes
    assert not cluster._idle_processes
