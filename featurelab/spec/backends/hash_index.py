"""Hash tables over a spec's vocabularies and keys that, unlike a `dict`, do not copy them."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

from featurelab.spec.codes import UNSEEN
from featurelab.spec.ops import Lookup

WORD_MASK = (1 << 64) - 1
HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio, for Fibonacci hashing
NOT_FOUND = -1


class ChainedTables:
    """Concatenated hash tables with separate chaining, bucketed by the high bits of a hash."""

    def __init__(
        self, entry_counts: Sequence[int], get_hashes: Callable[[int], np.ndarray]
    ) -> None:
        """Build one table per element of `entry_counts`.

        `get_hashes(table_index)` returns the uint64 hashes of that table's entries.
        """
        bucket_bits = np.array(
            [max(round(np.log2(entry_count + 1)), 1) for entry_count in entry_counts], int
        )
        self.shifts = (64 - bucket_bits).astype(np.uint64)
        self.starts, self._bucket_starts = (
            np.cumsum([0, *entry_counts]),
            np.cumsum([0, *1 << bucket_bits]),
        )
        self._heads = np.full(self._bucket_starts[-1], NOT_FOUND, np.int32)
        self.links = np.empty(self.starts[-1], np.int32)
        for table_index in range(len(entry_counts)):
            bucket_heads = self.get_heads(table_index)
            bucket_indices = (get_hashes(table_index) >> self.shifts[table_index]).view(int)
            entry_indices = np.arange(*self.starts[table_index : table_index + 2], dtype=np.int32)
            while len(entry_indices):  # each bucket gains the one entry that is written last
                self.links[entry_indices] = bucket_heads.take(bucket_indices)
                bucket_heads[bucket_indices] = entry_indices
                pending_indices = np.flatnonzero(bucket_heads.take(bucket_indices) != entry_indices)
                entry_indices, bucket_indices = (
                    entry_indices.take(pending_indices),
                    bucket_indices.take(pending_indices),
                )

    def get_heads(self, table_index: int) -> np.ndarray:
        return self._heads[self._bucket_starts[table_index] : self._bucket_starts[table_index + 1]]

    def find_entries(
        self, hashes: np.ndarray, compute_mismatch_mask: Callable[[np.ndarray, np.ndarray], Any]
    ) -> np.ndarray:
        """Return the entry index of each of `hashes`, of shape (tables, rows), or NOT_FOUND.

        `compute_mismatch_mask(entries, query_indices)` is true where an entry differs from the
        query at that flat index.
        """
        bucket_indices = (hashes >> self.shifts[:, None]).view(int) + self._bucket_starts[:-1, None]
        entry_indices = self._heads.take(bucket_indices.ravel())
        query_indices = (entry_indices != NOT_FOUND).nonzero()[0]
        pending_entries = entry_indices.take(query_indices)
        while len(query_indices):
            mismatch_indices = compute_mismatch_mask(pending_entries, query_indices).nonzero()[0]
            query_indices, pending_entries = (
                query_indices.take(mismatch_indices),
                self.links.take(pending_entries.take(mismatch_indices)),
            )
            entry_indices[query_indices] = pending_entries
            pending_indices = (pending_entries != NOT_FOUND).nonzero()[0]
            query_indices, pending_entries = (
                query_indices.take(pending_indices),
                pending_entries.take(pending_indices),
            )
        return entry_indices.reshape(hashes.shape)


class KeyIndex:
    """A hash index of the keys of several lookups. Keys are padded and compared as 64-bit words."""

    def __init__(self, lookups: Sequence[Lookup]) -> None:
        self.lookups = lookups
        self.key_nodes = list(dict.fromkeys(node for op in lookups for node in op.key_nodes))
        max_size = max((node.size for node in self.key_nodes), default=0)
        self._dtype = np.dtype("<u2" if max_size <= 1 << 16 else "<u4")
        codes_per_word = 8 // self._dtype.itemsize
        padded_width = (
            -(-max((len(op.key_nodes) for op in lookups), default=1) // codes_per_word)
            * codes_per_word
        )
        # The index after the last key node selects a row of zeros.
        self._node_indices = np.full((len(lookups), padded_width), len(self.key_nodes))
        key_counts = [len(op.table) for op in lookups]
        all_keys = np.zeros((sum(key_counts), padded_width), self._dtype)
        self._words = all_keys.view("<u8")

        def load_keys(lookup_index: int) -> np.ndarray:
            lookup, start_index = lookups[lookup_index], sum(key_counts[:lookup_index])
            key_length = len(lookup.key_nodes)
            self._node_indices[lookup_index, :key_length] = list(
                map(self.key_nodes.index, lookup.key_nodes)
            )
            lookup_keys = all_keys[start_index : start_index + key_counts[lookup_index]]
            for column_index, codes in enumerate(lookup.table.keys.T):
                lookup_keys[:, column_index] = codes
            # Share the array: a second copy would be a sixth of a large spec's memory.
            object.__setattr__(lookup.table, "keys", lookup_keys[:, :key_length])
            return _hash_words(lookup_keys.view("<u8"))

        self._tables = ChainedTables(key_counts, load_keys)

    def find_keys(self, codes: np.ndarray) -> np.ndarray:
        """Return the 1-based table row index of each key in `codes`, or 0 if it is absent.

        `codes` has shape (key_nodes, rows), and the result has shape (lookups, rows).
        """
        padded_codes = np.vstack([codes, np.zeros_like(codes[:1])]).astype(self._dtype)
        key_words = np.stack(
            [padded_codes[node_indices] for node_indices in self._node_indices.T], 2
        ).view("<u8")
        flat_keys = key_words.reshape(-1, key_words.shape[2])

        def compute_mismatch_mask(entries: np.ndarray, query_indices: np.ndarray) -> np.ndarray:
            mismatch_mask = self._words.take(entries, 0) != flat_keys.take(query_indices, 0)
            return mismatch_mask.any(1) if mismatch_mask.shape[1] > 1 else mismatch_mask.ravel()

        hashes = _hash_words(flat_keys).reshape(key_words.shape[:2])
        entries = self._tables.find_entries(hashes, compute_mismatch_mask)
        return np.maximum(entries - (self._tables.starts[:-1, None] - 1), 0)

    def create_lookup_function(self, lookup: Lookup) -> Callable[[tuple[int, ...]], int | None]:
        """Return a function that maps a key to its 0-based index in `lookup.table`, or None."""
        lookup_index, tables, byte_count = (
            self.lookups.index(lookup),
            self._tables,
            self._words.strides[0],
        )
        bucket_heads, next_entry_indices = tables.get_heads(lookup_index).data, tables.links.data
        table_words, word_count = self._words.ravel().data, byte_count // 8
        hash_shift, start_index = int(tables.shifts[lookup_index]), int(tables.starts[lookup_index])
        key_length = len(lookup.key_nodes)
        padding_byte_count = byte_count - key_length * self._dtype.itemsize
        pack_codes = struct.Struct(f"<{key_length}{self._dtype.char}{padding_byte_count}x").pack
        unpack_words = struct.Struct(f"<{word_count}Q").unpack

        def find_word(codes: tuple[int, ...]) -> int | None:
            (word,) = unpack_words(pack_codes(*codes))
            entry_index = bucket_heads[(word * HASH_MULTIPLIER & WORD_MASK) >> hash_shift]
            while entry_index >= 0:
                if table_words[entry_index] == word:
                    return entry_index - start_index
                entry_index = next_entry_indices[entry_index]
            return None

        def find_words(codes: tuple[int, ...]) -> int | None:
            key_words, hash_value = unpack_words(pack_codes(*codes)), 0
            for word in key_words:
                hash_value = (hash_value + word) * HASH_MULTIPLIER & WORD_MASK
            entry_index = bucket_heads[hash_value >> hash_shift]
            while (
                entry_index >= 0
                and tuple(table_words[entry_index * word_count : (entry_index + 1) * word_count])
                != key_words
            ):
                entry_index = next_entry_indices[entry_index]
            return entry_index - start_index if entry_index >= 0 else None

        return find_word if word_count == 1 else find_words


def _hash_words(words: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(words), np.uint64)
    for word_column in words.T:
        hashes += word_column
        hashes *= HASH_MULTIPLIER
    return hashes


class TextIndex:
    """A hash index of several text vocabularies. The Polars hashes are never persisted."""

    def __init__(self, vocabularies: Sequence[pl.DataFrame]) -> None:
        self._values, codes = pl.concat(vocabularies, rechunk=True)
        self._codes = np.r_[codes.to_numpy(), UNSEEN].astype(np.int32)  # NOT_FOUND takes the last
        self._seed = 0
        while (hashes := self._values.hash(self._seed)).n_unique() < self._values.n_unique():
            self._seed += 1  # until no two texts share a hash
        self._hashes, entry_counts = hashes.to_numpy(), list(map(len, vocabularies))
        self._tables = ChainedTables(
            entry_counts, np.split(self._hashes, np.cumsum(entry_counts)).__getitem__
        )

    def find_codes(self, texts: pl.Series) -> np.ndarray:
        """Return the codes of `texts`, with shape (vocabularies, rows).

        `texts` is the concatenation of one column per vocabulary.
        """
        hashes = texts.hash(self._seed).to_numpy()
        entries = self._tables.find_entries(
            hashes.reshape(len(self._tables.shifts), -1),
            lambda entries, queries: self._hashes.take(entries) != hashes.take(queries),
        )
        is_match = self._values[np.maximum(entries, 0).ravel().astype(np.uint32)].eq_missing(texts)
        return self._codes.take(entries) * is_match.to_numpy().reshape(entries.shape)


class CompactVocabulary:
    """A vocabulary with the interface of `dict.get`, in a tenth of the memory of a `dict`."""

    def __init__(self, values: pl.Series, codes: np.ndarray) -> None:
        texts = values.to_list()
        hashes = np.fromiter(map(hash, texts), np.int64, len(texts)).view(np.uint64)
        hash_table, concatenated_text = (
            ChainedTables([len(texts)], lambda _: hashes),
            "".join(texts),
        )
        end_offsets = np.r_[0, values.str.len_chars().to_numpy().cumsum()].astype(np.uint32).data
        bucket_heads, next_entry_indices, hash_shift = (
            hash_table.get_heads(0).data,
            hash_table.links.data,
            int(hash_table.shifts[0]),
        )
        code_view = codes.data

        def get_code(text: str, default: int) -> int:
            # A negative index wraps around to the bucket of the unsigned hash.
            entry_index = bucket_heads[hash(text) >> hash_shift]
            while entry_index >= 0:
                if (
                    concatenated_text[end_offsets[entry_index] : end_offsets[entry_index + 1]]
                    == text
                ):
                    return code_view[entry_index]
                entry_index = next_entry_indices[entry_index]
            return default

        self.get = get_code
