"""Capture a training step as a CUDA graph, since launch overhead dominates its short kernels."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

WARM_UP_CALLS = 3  # eager calls that allocate optimiser state and library workspaces


@cache
def _get_side_stream(device_index: int) -> torch.cuda.Stream:
    """Return the side stream of GPU `device_index`.

    The stream is cached, since cuBLAS never frees a stream's workspace.
    """
    return torch.cuda.Stream(device_index)


class CudaGraphRunner:
    """A callable that runs `function` once per call, as a CUDA graph after warm-up.

    Tensor shapes must be constant, and `function` must not synchronize with the host.
    """

    def __init__(self) -> None:
        self.call_count, self.graph = 0, torch.cuda.CUDAGraph()
        self.stream = _get_side_stream(torch.cuda.current_device())

    def __call__(self, function: Callable[..., None], *tensors: Tensor) -> None:
        self.call_count += 1
        if self.call_count <= WARM_UP_CALLS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                function(*tensors)
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.call_count == WARM_UP_CALLS + 1:
            self.static_inputs = [tensor.clone() for tensor in tensors]
            # Other threads may be scoring on the device concurrently.
            with torch.cuda.graph(self.graph, None, self.stream, "thread_local"):
                function(*self.static_inputs)
        for static_input, new_input in zip(self.static_inputs, tensors, strict=True):
            static_input.copy_(new_input)
        self.graph.replay()
