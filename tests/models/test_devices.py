"""Test device selection, with the GPU queries of `torch.cuda` mocked."""

from unittest import mock

import pytest
import torch

from featurelab import FeaturelabError
from featurelab.jobs.processes import start_processes
from featurelab.jobs.runner import redirect_log_messages
from featurelab.models.devices import resolve_device

CUDA_13 = ["sm_75", "sm_80", "sm_90", "sm_100"]
V100, L4, H100 = (7, 0), (8, 9), (9, 0)


def mock_gpus(capabilities, architectures=CUDA_13):
    return mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: len(capabilities),
        get_device_capability=lambda index: capabilities[index],
        get_arch_list=lambda: architectures,
    )


@pytest.mark.parametrize(
    ("capabilities", "architectures", "expected"),
    [
        ([L4], CUDA_13, "cuda"),
        ([(10, 3)], CUDA_13, "cuda"),
        ([(12, 0)], CUDA_13, "cpu"),
        ([(12, 0)], [*CUDA_13, "compute_100"], "cuda"),
        ([(6, 0)], [*CUDA_13, "compute_100"], "cpu"),
        ([V100, H100], CUDA_13, "cuda:1"),
        ([H100, H100], CUDA_13, "cuda"),
        ([(9, 4)], ["gfx942"], "cuda"),
    ],
)
def test_auto_selects_a_supported_gpu(capabilities, architectures, expected):
    with mock_gpus(capabilities, architectures):
        assert str(resolve_device("auto")) == expected


def test_unsupported_gpu_warns_for_auto_and_raises_if_requested():
    messages = []
    with mock_gpus([V100]), redirect_log_messages(messages.append):
        assert [resolve_device("auto").type for _ in range(2)] == ["cpu", "cpu"]
        for device_name in ("cuda", "cuda:0"):
            with pytest.raises(FeaturelabError, match=r"compute capability 7\.0.*sm_75"):
                resolve_device(device_name)
    [message] = messages
    assert message.startswith("Using the CPU: GPU 0 has compute capability 7.0")


def test_worker_processes_use_different_gpus(tmp_path):
    def resolve_device_indices():
        with mock.patch("featurelab.models.devices.list_supported_gpus", lambda: [0, 1]):
            return [resolve_device(device_name).index or 0 for device_name in ("auto", "cuda")]

    executors = [start_processes(1, {"TMPDIR": str(tmp_path)}) for _ in range(2)]
    try:
        futures = [executor.submit(resolve_device_indices) for executor in executors]
        assert sorted(future.result() for future in futures) == [[0, 0], [1, 1]]
    finally:
        for executor in executors:
            executor.shutdown(kill_workers=True)
