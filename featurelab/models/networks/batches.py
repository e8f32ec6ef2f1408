"""Generate shuffled batches on the device, from rows in memory or on disk."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from featurelab.models.inputs import Codes, Examples, split_row_blocks

SHUFFLE_BUFFER_BLOCKS = 24  # shuffled together, so a batch spans a time-ordered log
Batch = tuple[Tensor, Tensor, Tensor]  # codes, labels, weights


def generate_batches(train: Examples, batch_size: int, device: torch.device) -> Iterator[Batch]:
    """Yield shuffled batches of `batch_size` rows of `train` on `device`, indefinitely.

    The last partial batch of each shuffle buffer is dropped.
    """
    for codes, labels, weights in _iter_shuffle_buffers(train, device):
        row_permutation = torch.randperm(len(labels), device=device)
        for row_indices in row_permutation[: len(row_permutation) // batch_size * batch_size].view(
            -1, batch_size
        ):
            yield (
                codes.index_select(0, row_indices).long(),
                labels[row_indices],
                weights[row_indices],
            )


def _iter_shuffle_buffers(train: Examples, device: torch.device) -> Iterator[Batch]:
    """Yield shuffle buffers of `train` as `(codes, labels, weights)` tensors on `device`.

    In-memory rows are transferred once, and on-disk rows are prefetched.
    """

    def load_buffer(selected_blocks: list[slice]) -> Batch:
        def concatenate_blocks(values: Codes, dtype: type) -> Tensor:
            buffer_array: np.ndarray = np.concatenate(
                [values[block_slice] for block_slice in selected_blocks], dtype=dtype
            )
            return torch.from_numpy(np.ascontiguousarray(buffer_array))

        labels, weights = (
            concatenate_blocks(train.labels, np.float32),
            concatenate_blocks(train.weights, np.float32),
        )
        return concatenate_blocks(train.codes, np.int32), labels, weights

    def to_device(buffer: Batch) -> Batch:
        return buffer[0].to(device), buffer[1].to(device), buffer[2].to(device)

    if isinstance(train.codes, np.ndarray):
        full_buffer = to_device(load_buffer([slice(None)]))
        while True:
            yield full_buffer
    row_slices = split_row_blocks(train.codes)
    with ThreadPoolExecutor(1) as executor:
        next_future = None
        while True:
            for block_indices in torch.randperm(len(row_slices)).tensor_split(
                -(-len(row_slices) // SHUFFLE_BUFFER_BLOCKS)
            ):
                current_future, next_future = (
                    next_future,
                    executor.submit(
                        load_buffer, [row_slices[block_index] for block_index in block_indices]
                    ),
                )
                if current_future:
                    yield to_device(current_future.result())
