"""On-disk storage of input columns as dictionary-encoded text."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from featurelab.data.parsing import (
    ROW_COUNTS_FILE,
    Chunk,
    TextConverter,
    map_columns,
    parse_source,
    read_chunks,
)
from featurelab.data.sources import Source
from featurelab.errors import FeaturelabError
from featurelab.io.storage import read_json, write_json
from featurelab.spec.dictionary_columns import DictionaryColumn
from featurelab.spec.values import convert_to_text


class TextTable:
    """The columns `names` of all `sources`, stored in `directory`.

    `parsed_directories` contains existing output of `parse_source` for the first source.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        names: Sequence[str],
        directory: Path,
        to_text: TextConverter = convert_to_text,
        parsed_directories: Sequence[Path] = (),
    ) -> None:
        self.directory, self.names = directory, list(dict.fromkeys(names))
        self.chunks: list[Chunk] = []
        directory.mkdir(exist_ok=True)
        source_row_counts, file_row_counts = [], []
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            for source_index, source in enumerate(sources):
                if source_index or not parsed_directories:
                    (source_directory := Path(temporary_directory, str(source_index))).mkdir()
                    parse_source(source_directory, source, self.names, to_text=to_text)
                    parsed_directories = [source_directory]
                chunks = [
                    chunk
                    for chunk_directory in parsed_directories
                    for chunk in read_chunks(chunk_directory)
                ]
                if not chunks:
                    raise FeaturelabError(f"{source.name} has no data rows")
                self.chunks += chunks
                for chunk_directory in parsed_directories:
                    file_row_counts += read_json(chunk_directory / ROW_COUNTS_FILE)
                source_row_counts.append(sum(chunk.row_count for chunk in chunks))
            map_columns(self._merge_chunks, range(len(self.names)))
        write_json(directory / ROW_COUNTS_FILE, file_row_counts)
        # Each row's split, according to its source: --data, --valid or --test.
        self.input_splits = np.repeat(
            np.array([source.split for source in sources], np.int8), source_row_counts
        )

    def _merge_chunks(self, index: int) -> None:
        DictionaryColumn.from_chunks(
            [chunk.read_column(index) for chunk in self.chunks]
        ).save_files(self.directory, index)

    def add_column(self, name: str, column: DictionaryColumn) -> None:
        column.save_files(self.directory, len(self.names))
        self.names.append(name)

    def get_row_days(self) -> np.ndarray | None:
        """Return each row's day number, or None unless every file's path has a date."""
        chunk_days, row_counts = zip(
            *((chunk.day, chunk.row_count) for chunk in self.chunks), strict=True
        )
        return None if None in chunk_days else np.array(chunk_days, np.int32).repeat(row_counts)

    def load_column(self, name: str) -> DictionaryColumn:
        return DictionaryColumn.load_files(self.directory, self.names.index(name))

    def read_text(self, name: str) -> pl.Series:
        return self.load_column(name).decode_rows()
