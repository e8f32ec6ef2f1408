"""Limit thread pools to a container's CPU quota."""

import os
import sys


def apply_cpu_quota() -> None:
    """Limit the Torch, OpenMP, BLAS and Arrow thread pools to the CPU quota.

    These pools default to the host's core count, whereas Polars reads the quota.
    """
    import joblib
    import pyarrow
    from threadpoolctl import threadpool_limits

    cpu_limit = joblib.cpu_count()
    if "OMP_NUM_THREADS" in os.environ or cpu_limit >= (os.cpu_count() or 1):
        return
    threadpool_limits(cpu_limit)
    pyarrow.set_cpu_count(cpu_limit)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(min(cpu_limit, torch.get_num_threads()))
