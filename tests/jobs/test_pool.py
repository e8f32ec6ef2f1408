import os
import time
from pathlib import Path

import pytest

from featurelab import FeaturelabError
from featurelab.jobs.job import Job
from featurelab.jobs.pool import create_process_pool, estimate_worker_count
from featurelab.jobs.runner import SequentialRunner


def test_pool_runs_jobs_concurrently_once_and_propagates_failures(tmp_path):
    barrier_directory = str(tmp_path)

    def wait_for_peer(directory, job_name, peer_name):
        """Record this execution, then block until the job `peer_name` has started."""
        with Path(barrier_directory, job_name).open("a") as file:
            file.write("x")
        deadline = time.monotonic() + 60
        while not Path(barrier_directory, peer_name).exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def raise_error(directory):
        raise FeaturelabError("error raised by the job")

    def create_job(name, function, **arguments):
        return Job(tmp_path / "work" / name, function, arguments, Path)

    background_job = create_job("a", wait_for_peer, job_name="a", peer_name="b")
    foreground_job = create_job("b", wait_for_peer, job_name="b", peer_name="a")
    with (
        pytest.raises(FeaturelabError, match="out of memory"),
        create_process_pool(2, SequentialRunner()) as pool,
    ):
        pool.submit_background_jobs([background_job])
        pool.run_jobs("first", [foreground_job])
        pool.run_jobs("second", [background_job, foreground_job])
        assert [(tmp_path / name).read_text() for name in "ab"] == ["x", "x"]
        with pytest.raises(FeaturelabError, match="error raised by the job"):
            pool.run_jobs("third", [create_job("c", raise_error)])
        pool.run_jobs("fourth", [create_job("d", lambda directory: os._exit(1))])


def test_estimate_worker_count_respects_cpu_memory_and_gpu_limits(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("loky.cpu_count", lambda: 6)
    monkeypatch.setattr("distributed.system.MEMORY_LIMIT", 160)
    assert [estimate_worker_count(job_bytes, None) for job_bytes in (1, 40, 1000)] == [6, 3, 1]
    assert estimate_worker_count(10, 30) == 2
