"""The model input for a list column: a bag of element codes per list."""

from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from featurelab.spec.codes import FIRST, UNSEEN
from featurelab.spec.ragged import select_elements

MAX_ELEMENTS = 50_000  # distinct elements with separate weights
MAX_POOLED_ELEMENTS = 100  # elements pooled per list
MAX_INDICATORS = 100
LENGTH_SAMPLE_SIZE = 1000  # non-repeated lists included in the RMS length


@dataclass(frozen=True, eq=False)
class Bags:
    """The elements of each distinct list. List and element codes are sorted by frequency."""

    lengths: np.ndarray  # indexed by list code
    elements: np.ndarray  # the element codes of all lists, concatenated
    repeated_list_count: int  # lists with a lower code occur in at least two training rows
    repeated_element_count: int  # the same bound for element codes

    def gather_elements(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `(row_indices, element_codes)` for every element of the lists in `codes`."""
        row_indices, element_indices = select_elements(self.lengths, codes)
        return row_indices, self.elements[element_indices]

    @property
    def vocabulary_size(self) -> int:
        """The number of element codes that a model distinguishes. Higher codes map to `UNSEEN`."""
        return min(self.repeated_element_count, MAX_ELEMENTS)

    @cached_property
    def padded_elements(self) -> tuple[np.ndarray, np.ndarray]:
        """The last `width` element codes of each list, and their pooling weights.

        `width` is the maximum list length, capped at `MAX_POOLED_ELEMENTS`. The shapes are (lists,
        width) and (lists, width, 2). The first weight gives the mean, and the second gives the sum,
        scaled to a similar magnitude.
        """
        width = int(np.clip(self.lengths.max(), 1, MAX_POOLED_ELEMENTS))
        list_lengths, element_offsets = self.lengths.clip(max=width)[:, None], np.arange(width)
        element_indices = (self.lengths.cumsum()[:, None] - 1 - element_offsets) * (
            is_filled := element_offsets < list_lengths
        )
        element_codes = np.r_[self.elements, UNSEEN][element_indices]
        rms_length = max(
            float(
                np.sqrt(np.mean(list_lengths[: self.repeated_list_count + LENGTH_SAMPLE_SIZE] ** 2))
            ),
            1,
        )
        pooling_weights = np.stack(
            [is_filled / list_lengths.clip(1), is_filled / rms_length], 2, dtype=np.float32
        )
        return np.where(element_codes < self.vocabulary_size, element_codes, UNSEEN).astype(
            np.int32
        ), pooling_weights

    def encode_multi_hot(self, codes: np.ndarray) -> np.ndarray:
        """Return the (rows, elements) multi-hot matrix of the most frequent elements in `codes`."""
        row_indices, element_codes = self.gather_elements(codes.clip(0))
        indicator_matrix = np.zeros(
            (len(codes), min(self.vocabulary_size, FIRST + MAX_INDICATORS)), np.uint8
        )
        indicator_matrix[
            row_indices, np.where(element_codes < indicator_matrix.shape[1], element_codes, UNSEEN)
        ] = 1
        return indicator_matrix[:, FIRST:]

    def save_arrays(self, directory: Path) -> None:
        directory.mkdir()
        for field_name, field_value in asdict(self).items():
            np.save(directory / f"{field_name}.npy", field_value)

    @classmethod
    def load_arrays(cls, directory: Path) -> Self:
        list_lengths, element_codes, *count_fields = (
            np.load(directory / f"{field.name}.npy") for field in fields(cls)
        )
        return cls(list_lengths, element_codes, *map(int, count_fields))
