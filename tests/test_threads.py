"""Test thread pool sizes under a cgroup CPU quota, and denormal flushing in worker threads."""

import os
import subprocess
import sys

from servers import wrap_in_mount_namespace

THREAD_COUNT_SCRIPT = """
import pyarrow, threadpoolctl, torch
from featurelab.jobs.threads import apply_cpu_quota
apply_cpu_quota()
thread_counts = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
print(max(torch.get_num_threads(), pyarrow.cpu_count(), *thread_counts))
"""


def test_apply_cpu_quota_limits_thread_pools_to_one_cpu():
    """Simulate the CPU quota by writing `cpu.max` to a tmpfs in a private mount namespace."""
    script = 'mount -t tmpfs tmpfs /sys/fs/cgroup && echo "100000 100000" >/sys/fs/cgroup/cpu.max'
    environment = {
        variable_name: variable_value
        for variable_name, variable_value in os.environ.items()
        if not variable_name.endswith("_NUM_THREADS")
    }
    command = wrap_in_mount_namespace(
        "sh", "-c", f'{script} && exec "$0" -c "$1"', sys.executable, THREAD_COUNT_SCRIPT
    )
    assert subprocess.check_output(command, env=environment, text=True).strip() == "1"


DENORMAL_COUNT_SCRIPT = """
import torch
from featurelab.models.devices import use_seed

torch.set_num_threads(2)
values = torch.full((1_000_000,), 1e-20)
with use_seed(0, torch.device("cpu")):
    print(int((values * values).view(torch.int32).count_nonzero()))
print(int((values * values).view(torch.int32).count_nonzero()))
"""


def test_use_seed_flushes_denormals_in_all_threads_until_exit():
    stdout = subprocess.check_output([sys.executable, "-c", DENORMAL_COUNT_SCRIPT], text=True)
    assert stdout.split() == ["0", "1000000"]
