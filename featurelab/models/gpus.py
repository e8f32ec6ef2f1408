"""GPU compatibility checks, and the assignment of GPUs to worker processes."""

import itertools
import os
import re
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock, Timeout

WORKER_VARIABLE = "FEATURELAB_WORKER_PROCESS"  # set in worker processes


def list_supported_gpus() -> list[int]:
    """Return the indices of the visible GPUs for which this torch build has kernels."""
    if not torch.cuda.is_available():
        return []
    return [gpu_index for gpu_index in range(torch.cuda.device_count()) if _has_kernels(gpu_index)]


def _has_kernels(index: int) -> bool:
    """Return whether this torch build has kernels for GPU `index`.

    A binary runs on later minor versions of its architecture, and PTX on any later version.
    """
    compute_capability = torch.cuda.get_device_capability(index)
    build_targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not build_targets or any(  # a ROCm build lists no CUDA targets
        (int(major_version), int(minor_version)) <= compute_capability
        and (target_type == "compute" or int(major_version) == compute_capability[0])
        for target_type, major_version, minor_version in build_targets
    )


def select_gpu(indices: list[int]) -> int:
    """Return this process's GPU index, assigned round-robin from `indices` to local workers."""
    if len(indices) == 1 or WORKER_VARIABLE not in os.environ:
        return indices[0]
    worker_index, _ = _acquire_worker_index()
    return indices[worker_index % len(indices)]


@cache
def _acquire_worker_index() -> tuple[int, FileLock]:
    """Return the lowest unused worker index and its file lock, both cached until process exit."""
    user_id = os.getuid() if hasattr(os, "getuid") else 0
    lock_directory = Path(tempfile.gettempdir(), f"featurelab-gpu-slots-{user_id}")
    worker_indices = itertools.count()
    while True:
        worker_index = next(worker_indices)
        lock = FileLock(lock_directory / f"{worker_index}.lock", thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            return worker_index, lock
