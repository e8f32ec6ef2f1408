"""The row samples on which per-key statistics are fitted and scored."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featurelab.data.dataset import Dataset
from featurelab.data.sampling import sample_row_indices
from featurelab.data.targets import Targets
from featurelab.models.backfit import iter_row_blocks
from featurelab.selection.records import FieldIndices
from featurelab.spec.codes import UNSEEN

FOLD_FIELD = -1  # the pseudo-field whose code is the row's fold
MAX_HASH_BITS = 24
HASH_MULTIPLIER = -1_640_531_535  # 2³² over the golden ratio, as a signed integer
# A long log's validation sample: rows of the rarer label, and of the other for each of those.
MAX_RARE_VALIDATION_ROWS, VALIDATION_RATIO = 100_000, 6


@dataclass(frozen=True, eq=False)
class Rows:
    """A sample of training rows, followed by validation rows from the index `validation_start`.

    The statistics are fitted on the rows before `fit_end`, and scored on the training rows from
    `scoring_start`.
    """

    targets: Targets
    indices: np.ndarray  # within the training or the validation split
    folds: np.ndarray
    fit_end: int
    scoring_start: int
    validation_start: int
    load_codes: Callable[[int], np.ndarray]  # by field, and cached
    sizes: Mapping[int, int]  # the number of codes, by field
    device: torch.device
    sampling_scales: np.ndarray  # by fit row: the factor in its weight that undoes sampling
    _tensors: dict[int, Tensor] = dataclasses.field(default_factory=dict, init=False)
    _has_unseen: dict[int, bool] = dataclasses.field(default_factory=dict, init=False)

    def get_codes(self, field: int) -> Tensor:
        """Return the codes of `field` as a tensor that is cached on `self.device`."""
        if field not in self._tensors:
            codes = self.folds + 1 if field == FOLD_FIELD else self.load_codes(field)
            self._has_unseen[field] = bool((codes[: self.validation_start] == UNSEEN).any())
            self._tensors[field] = torch.from_numpy(codes).to(self.device)
        return self._tensors[field]

    @cached_property
    def labels_and_weights(self) -> tuple[Tensor, Tensor]:
        return self.to_tensor(self.targets.labels), self.to_tensor(self.targets.weights)

    def to_tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.device)

    def gather_values(self, train_values: Any, valid_values: Any) -> np.ndarray:
        """Return the concatenated `train_values` and `valid_values` at `self.indices`."""
        train_indices, valid_indices = np.split(self.indices, [self.validation_start])
        return np.concatenate([train_values[train_indices], valid_values[valid_indices]])

    def take_rows(self, indices: np.ndarray) -> "Rows":
        """Return the rows at the sorted `indices`, which may repeat."""
        range_boundaries = self.fit_end, self.scoring_start, self.validation_start
        fit_end, scoring_start, validation_start = np.searchsorted(
            indices, range_boundaries
        ).tolist()
        return Rows(
            self.targets[indices],
            self.indices[indices],
            self.folds[indices],
            fit_end,
            scoring_start,
            validation_start,
            load_codes=cache(lambda field: self.load_codes(field).take(indices)),
            sizes=self.sizes,
            device=self.device,
            sampling_scales=self.sampling_scales[indices[indices < self.fit_end]],
        )

    def with_codes(self, field: int, codes: np.ndarray) -> "Rows":
        """Return a copy in which the codes of `field` are replaced by `codes`."""
        return replace(
            self,
            load_codes=lambda other: codes if other == field else self.load_codes(other),
            sizes={**self.sizes, field: int(codes.max(initial=0)) + 1},
        )

    def write_keys(self, fields: FieldIndices, keys: Tensor, extra_bits: int = 0) -> int:
        """Write the key indices of `fields` into `keys`, and return their exclusive upper bound.

        `keys` is an int32 tensor that covers the first `len(keys)` rows. If there are more than
        about 2^`extra_bits` possible keys per row, the keys are hashed; collisions only add noise.
        Rows with an unseen value share index 0, as they do in a spec.
        """
        hash_bits = min(len(keys).bit_length() + extra_bits, MAX_HASH_BITS)
        possible_key_count = math.prod(self.sizes[field] for field in fields)
        is_hashed = possible_key_count > 1 << hash_bits
        field_codes = [self.get_codes(field) for field in fields]
        for row_slice in iter_row_blocks(len(keys), self.device):
            key_block = keys[row_slice].copy_(field_codes[0][row_slice])
            for field, column_codes in zip(fields[1:], field_codes[1:], strict=True):
                key_block.mul_(HASH_MULTIPLIER if is_hashed else self.sizes[field]).add_(
                    column_codes[row_slice]
                )
            if is_hashed:
                key_block.mul_(HASH_MULTIPLIER).bitwise_right_shift_(32 - hash_bits)
                key_block.bitwise_and_((1 << hash_bits) - 1)
            for field, column_codes in zip(fields, field_codes, strict=True):
                if self._has_unseen[field]:
                    key_block.mul_(column_codes[row_slice] != UNSEEN)
        return 1 << hash_bits if is_hashed else possible_key_count


def sample_validation_rows(dataset: Dataset) -> tuple[np.ndarray, Targets]:
    """Return the indices and targets of the validation rows that every evaluator uses."""
    valid_targets = Targets.concatenate_rows(dataset.load_split("valid", with_codes=False))
    if not dataset.is_long:
        row_indices = sample_row_indices(len(valid_targets), dataset.sample_row_count // 2)
        return row_indices, valid_targets[row_indices]
    row_indices, sampling_scales = valid_targets.objective.sample_rows(
        valid_targets.labels,
        np.ones(len(valid_targets), bool),
        VALIDATION_RATIO,
        np.random.default_rng(0),
        MAX_RARE_VALIDATION_ROWS,
    )
    return row_indices, replace(
        valid_targets[row_indices], weights=valid_targets.weights[row_indices] * sampling_scales
    )
