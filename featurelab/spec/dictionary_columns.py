"""Dictionary-encoded columns: the distinct values, and an index into them for each row."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from featurelab.spec.backends.polars import compute_number, encode_values
from featurelab.spec.lists import flatten_lists, get_list_lengths, split_lists
from featurelab.spec.ops import Field, Op, is_derived

DERIVATION_BLOCK_ROWS = 500_000  # per block, since each row may contain a long list
MAX_THREADS = 4  # each thread may load a full column into memory


@dataclass(frozen=True)
class DictionaryColumn:
    """A dictionary-encoded column of strings or numbers."""

    values: pl.Series  # the dictionary of distinct values; index 0 is the missing value
    ids: np.ndarray  # (row_count,) indices into `values`

    @classmethod
    def from_chunks(cls, chunks: Sequence[pa.DictionaryArray]) -> Self:
        """Concatenate `chunks` and merge their dictionaries, which may contain duplicates."""
        dictionaries = [pa.nulls(1, pa.large_string()), *(chunk.dictionary for chunk in chunks)]
        encoded_chunks = pc.dictionary_encode(
            pa.chunked_array(dictionaries), null_encoding="encode"
        ).chunks
        distinct_values = pl.Series("value", encoded_chunks[-1].dictionary)
        id_dtype = np.min_scalar_type(len(distinct_values))
        chunk_ids = [
            encoded_chunk.indices.to_numpy().astype(id_dtype).take(chunk.indices.to_numpy())
            for encoded_chunk, chunk in zip(encoded_chunks[1:], chunks, strict=True)
        ]
        return cls(distinct_values, np.concatenate(chunk_ids))

    @classmethod
    def load_files(cls, directory: Path, column_index: int) -> Self:
        distinct_values = pl.read_ipc(directory / f"values_{column_index}.arrow").to_series()
        return cls(distinct_values, np.load(directory / f"ids_{column_index}.npy", mmap_mode="r"))

    def save_files(self, directory: Path, column_index: int) -> None:
        np.save(directory / f"ids_{column_index}.npy", self.ids)
        self.values.to_frame().write_ipc(
            directory / f"values_{column_index}.arrow", compression="lz4"
        )

    def decode_rows(self, row_indices: np.ndarray | slice = slice(None)) -> pl.Series:
        """Return the decoded values at `row_indices`."""
        return self.values.gather(pl.Series(self.ids[row_indices]))

    @classmethod
    def from_series(cls, column: pl.Series) -> Self:
        """Dictionary-encode a `column` of strings or numbers."""
        padded_column = pl.concat([column.clear(1), column])
        dictionary_array = pc.dictionary_encode(
            padded_column.rechunk().to_arrow(), null_encoding="encode"
        )
        value_ids = dictionary_array.indices.to_numpy()[1:].astype(
            np.min_scalar_type(len(dictionary_array.dictionary))
        )
        return cls(pl.Series("value", dictionary_array.dictionary), value_ids)

    @classmethod
    def from_derivation(cls, number_node: Op, inputs: Sequence["DictionaryColumn"]) -> Self:
        """Compute `number_node` once per distinct combination of its input columns `inputs`."""
        combination_ids, input_values = inputs[0].ids, [column.values for column in inputs]
        if len(inputs) > 1:
            dictionary_sizes = [len(column.values) for column in inputs]
            combination_keys = np.ravel_multi_index(
                [column.ids for column in inputs], dictionary_sizes
            )
            distinct_combinations, combination_ids = np.unique(
                combination_keys, return_inverse=True
            )
            value_indices = np.unravel_index(distinct_combinations, dictionary_sizes)
            input_values = [
                column_values.gather(column_value_indices)
                for column_values, column_value_indices in zip(
                    input_values, value_indices, strict=True
                )
            ]
        block_starts = range(0, len(input_values[0]), DERIVATION_BLOCK_ROWS)
        number_blocks = [
            compute_number(
                number_node,
                [
                    column_values.slice(block_start, DERIVATION_BLOCK_ROWS)
                    for column_values in input_values
                ],
            )
            for block_start in block_starts
        ]
        number_column = cls.from_series(pl.concat(number_blocks))
        return cls(number_column.values, number_column.ids[combination_ids])

    def split_elements(
        self, separator: str, decodes_json: bool = True
    ) -> tuple["DictionaryColumn", np.ndarray]:
        """Parse `values` as lists, and return the concatenated elements and the list lengths."""
        lists = split_lists(self.values, separator, decodes_json)
        return DictionaryColumn.from_series(flatten_lists(lists)), get_list_lengths(lists)

    def count_values(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the count of each of `values` among the rows at `row_indices`."""
        return np.bincount(self.ids.take(row_indices), minlength=len(self.values))


@dataclass(frozen=True)
class EncodedColumn:
    """A column encoded by `field`: a code per distinct value, and a value index per row."""

    field: Field
    value_codes: np.ndarray
    ids: np.ndarray

    @classmethod
    def from_column(cls, field: Field, column: DictionaryColumn) -> Self:
        return cls(field, encode_values(field, column.values).to_numpy(), column.ids)

    def __getitem__(self, row_indices: np.ndarray | slice) -> np.ndarray:
        return self.value_codes.take(self.ids[row_indices])


def get_field_input(
    field: Field, get_column: Callable[[str], DictionaryColumn], derived_columns: Mapping[Op, str]
) -> DictionaryColumn:
    """Return the input column of `field`, which may be a derived number.

    `derived_columns` maps each node that `get_column` has precomputed to its column name.
    """
    if not is_derived(field):
        return get_column(field.column)
    if (number_node := field.inputs[0]) in derived_columns:
        return get_column(derived_columns[number_node])
    return DictionaryColumn.from_derivation(number_node, list(map(get_column, number_node.columns)))


def create_dictionary_array(ids: np.ndarray, dictionary: pl.Series) -> pa.DictionaryArray:
    """Return an Arrow dictionary array, with `ids` cast to the smallest integer type that fits."""
    compact_ids = ids.astype(np.min_scalar_type(len(dictionary)))
    return pa.DictionaryArray.from_arrays(compact_ids, dictionary.to_arrow(), safe=False)


def create_column_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(pl.thread_pool_size(), MAX_THREADS))
