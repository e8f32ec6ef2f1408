"""Torch device selection, bfloat16 support and random seeding."""

import ctypes
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from featurelab.errors import FeaturelabError
from featurelab.models.gpus import list_supported_gpus, select_gpu

SOFT_PAUSE = 1
_RNG_LOCK = threading.RLock()  # serializes use of torch's process-wide RNG


def resolve_device(name: str) -> torch.device:
    """Return the torch device for `name`. `auto` selects a supported GPU, or otherwise the CPU."""
    device = torch.device("cuda" if name == "auto" else name)
    if device.type != "cuda":
        return device
    supported_indices = list_supported_gpus()
    if name == "auto" and not supported_indices:
        if torch.cuda.is_available():
            _warn_once(f"Using the CPU: {_describe_unsupported_gpu(0)}.")
        return torch.device("cpu")
    if device.index is None and supported_indices:
        gpu_index = select_gpu(supported_indices)
        return torch.device("cuda", gpu_index) if gpu_index else device
    gpu_index = device.index or 0
    if gpu_index >= torch.cuda.device_count() or not torch.cuda.is_available():
        raise FeaturelabError(f"no device {name!r} is available to torch; use --device cpu")
    if gpu_index not in supported_indices:
        raise FeaturelabError(f"{_describe_unsupported_gpu(gpu_index)}; use --device cpu")
    return device


def _describe_unsupported_gpu(index: int) -> str:
    major_version, minor_version = torch.cuda.get_device_capability(index)
    return (
        f"GPU {index} has compute capability {major_version}.{minor_version}, but torch "
        f"{torch.__version__} has kernels only for {', '.join(torch.cuda.get_arch_list())}"
    )


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def get_gpu_memory(name: str) -> int | None:
    """Return the total memory in bytes of the device `name`, or None if it is not a GPU."""
    device = resolve_device(name)
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def use_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch with `seed` on the CPU and `device`, for the duration of the block.

    Denormals, which are slow, are flushed to zero in the block.
    """
    with _RNG_LOCK, ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        stack.callback(_flush_denormals, False)
        torch.manual_seed(seed)
        _flush_denormals(True)
        yield


def _flush_denormals(enabled: bool) -> None:
    """Set flush-to-zero mode to `enabled`, and restart OpenMP's threads.

    A thread inherits the mode only at creation.
    """
    torch.set_flush_denormal(enabled)
    if pause_openmp := _load_openmp_pause():
        pause_openmp(SOFT_PAUSE)


@cache
def _load_openmp_pause() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
