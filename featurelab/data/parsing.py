"""Parsing of input files into chunk files of dictionary-encoded text columns."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from featurelab.data.sources import Source
from featurelab.errors import FeaturelabError
from featurelab.io.files import coalesce_batches
from featurelab.io.locations import Location
from featurelab.io.parquet import get_value_type, is_list_type, is_parquet, normalize_column_type
from featurelab.io.storage import read_json, write_json
from featurelab.io.table_formats import is_table_partition
from featurelab.io.text import find_line
from featurelab.spec.dictionary_columns import create_column_executor, create_dictionary_array
from featurelab.spec.lists import join_lists
from featurelab.spec.values import convert_to_text

MAX_VALUE_BYTES = 131_072
ROW_COUNTS_FILE = "part_row_counts.json"  # the row count of each file, in reading order
Item = TypeVar("Item")
Result = TypeVar("Result")
TextConverter = Callable[[pl.Series], pl.Series]


def map_columns(function: Callable[[Item], Result], columns: Iterable[Item]) -> list[Result]:
    """Return `function` applied to each of `columns`, computed in a thread pool."""
    with create_column_executor() as executor:
        return list(executor.map(function, columns))


@dataclass(frozen=True)
class Chunk:
    file: Path
    row_count: int
    day: int | None  # from the path of the chunk's input file

    def read_column(self, index: int) -> pa.DictionaryArray:
        read_options = pa.ipc.IpcReadOptions(included_fields=[index], use_threads=False)
        with pa.OSFile(str(self.file)) as stream:
            return pa.ipc.open_file(stream, options=read_options).get_batch(0).column(0)


def read_chunks(directory: Path) -> list[Chunk]:
    entries = enumerate(read_json(directory / "chunks.json"))
    return [
        Chunk(directory / f"{chunk_index}.arrow", row_count, day)
        for chunk_index, (row_count, day) in entries
    ]


def parse_source(
    output_directory: Path,
    source: Source,
    names: Sequence[str],
    files: Sequence[Location] | None = None,
    to_text: TextConverter = convert_to_text,
) -> None:
    """Write the columns `names` of `files` (default: all files) as chunks in `output_directory`."""
    chunk_entries: list[tuple[int, int | None]] = []
    row_offset, previous_file = 0, None
    row_counts: dict[Location | None, int] = dict.fromkeys(files or source.files, 0)
    for file, batch in coalesce_batches(source.read_batches(names, files)):
        row_offset = row_offset if file == previous_file else 0
        encode_column = partial(_encode_column, batch, file, source, row_offset, to_text)
        table = pa.table(map_columns(encode_column, names), list(names))
        with pa.ipc.new_file(
            output_directory / f"{len(chunk_entries)}.arrow", table.schema
        ) as writer:
            writer.write_table(table)
        chunk_entries.append((len(batch), source.days.get(file) if file else None))
        row_offset, previous_file = row_offset + len(batch), file
        row_counts[file] = row_offset
    write_json(output_directory / "chunks.json", chunk_entries)
    write_json(output_directory / ROW_COUNTS_FILE, list(row_counts.values()))


def _encode_column(
    chunk: pa.Table,
    file: Location | None,
    source: Source,
    row_offset: int,
    to_text: TextConverter,
    name: str,
) -> pa.DictionaryArray:
    """Return column `name` of `chunk` as dictionary-encoded text.

    Only the distinct values are converted to text, so the dictionary may contain duplicates.
    """
    source_name = str(file or source.name)
    column = normalize_column_type(chunk, name, source_name)
    if is_list_type(column.type):
        column = pa.chunked_array([join_lists(pl.Series(name, column)).to_arrow()])
    to_text(pl.Series(name, column.slice(0, 0)))  # raises on nested values
    data_type = pa.string() if column.type == pa.null() else get_value_type(column.type)
    encoded_column = pc.dictionary_encode(
        column.cast(data_type), null_encoding="encode"
    ).combine_chunks()
    text, value_ids = (
        to_text(pl.Series(name, encoded_column.dictionary)),
        encoded_column.indices.to_numpy(),
    )
    if len(oversized_indices := (text.str.len_bytes() > MAX_VALUE_BYTES).arg_true()):
        is_text = file and not (is_table_partition(file) or is_parquet(file))
        line_number = (
            file and is_text and find_line(file, text[oversized_indices[0]], source.layout.charset)
        )
        location = (
            f"line {line_number}"
            if line_number
            else f"row {row_offset + np.argmax(value_ids == oversized_indices[0]) + 1}"
        )
        raise FeaturelabError(
            f"column {name!r} of {source_name} has a value over {MAX_VALUE_BYTES:,} bytes "
            f"in {location}; exclude the column with --drop"
        )
    return create_dictionary_array(value_ids, text)
