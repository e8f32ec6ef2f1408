"""Read a log from files, and slice its backfilled features by file."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.io.files import TableReader, coalesce_batches
from featurelab.io.locations import Location
from featurelab.io.partitions import parse_hive_values
from featurelab.io.storage import compute_json_digest
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.frames import to_polars
from featurelab.spec.state.backfill import BackfillResult, Outputs
from featurelab.spec.state.history import History
from featurelab.spec.state.log import Log
from featurelab.spec.state.log_file import LogFile
from featurelab.spec.state.reader import (
    LogReader,
    parse_label_times,
    read_seconds,
    select_log_columns,
)


def find_max_label_delay(history: History, table_reader: TableReader) -> float:
    """Return the maximum label delay in seconds, over `history` and all files of `table_reader`.

    A label's delay may exceed all previous delays, so no file can be skipped based on its date
    alone.
    """
    max_delay, column_names = (
        float(history.max_label_delay),
        [history.time, history.label_time or ""],
    )
    for file, schema in table_reader.schemas.items():
        if set(column_names) <= set(schema.names):
            for batch in table_reader.read_file(file, column_names):
                frame = to_polars(batch, column_names)
                label_times = parse_label_times(frame[column_names[1]], history)
                label_delays = label_times - read_seconds(frame[history.time], history)
                max_delay = float(np.fmax.reduce(label_delays, initial=max_delay))
    return max_delay


class LogFileReader:
    """A reader that concatenates files into one log.

    `row_ranges` maps each file to the range of its row indices in the log.
    """

    def __init__(self, spec: CrossSpec) -> None:
        self._spec, self._reader = spec, LogReader(spec)
        self.row_ranges: dict[Location, range] = {}
        self._tables: dict[Location, TableReader] = {}

    def add_files(self, table_reader: TableReader, files: Iterable[Location]) -> None:
        for file in files:
            start_index, self._tables[file] = self._reader.row_count, table_reader
            if file in table_reader.schemas:
                column_names = select_log_columns(self._spec, table_reader.schemas[file].names)
                batches = coalesce_batches(
                    (file, batch) for batch in table_reader.read_file(file, column_names)
                )
                self._reader.add_batches(to_polars(batch, column_names) for _, batch in batches)
            self.row_ranges[file] = range(start_index, self._reader.row_count)

    def list_log_files(self, series_by_file: Mapping[Location, str]) -> list[LogFile]:
        """Return a `LogFile` for each file read, with its series name from `series_by_file`."""
        return [
            LogFile(row_range, series_by_file[file], partial(self._hash_full_rows, file))
            for file, row_range in self.row_ranges.items()
        ]

    def _hash_full_rows(self, file: Location) -> np.ndarray:
        """Return a hash of each row of `file`, excluding partition keys and feature columns."""
        table_reader, excluded_columns = (
            self._tables[file],
            {*parse_hive_values(file), *self._spec.sizes},
        )
        column_names = sorted(set(table_reader.schemas[file].names) - excluded_columns)
        frames = (pl.DataFrame(batch) for batch in table_reader.read_file(file, column_names))
        categoricals_as_text = pl.col(pl.Categorical).cast(pl.String)
        row_hashes = pl.concat(
            frame.with_columns(categoricals_as_text).hash_rows() for frame in frames
        )
        if len(row_hashes) != len(self.row_ranges[file]):
            raise FeaturelabError(f"{file} changed while it was being read; run again")
        return row_hashes.to_numpy()

    def get_first_time(self) -> float:
        return self._reader.get_first_time()

    def build_log(self, skipped_days: Collection[int]) -> Log | None:
        return self._reader.build_log(skipped_days)


@dataclass(frozen=True)
class BackfilledBatch:
    codes: dict[int, pl.Series]  # by the index of each history field
    outputs: Outputs


@dataclass(frozen=True)
class BackfilledFiles:
    result: BackfillResult
    row_ranges: dict[Location, range]  # each file's row indices in the full log

    def get_batch(self, file: Location, start_index: int, row_count: int) -> BackfilledBatch:
        row_indices = self.row_ranges[file][start_index : start_index + row_count]
        if len(row_indices) < row_count:
            raise FeaturelabError(f"{file} changed while it was being read; run again")
        row_slice = slice(row_indices.start, row_indices.stop)
        outputs = {
            feature_name: feature_values[row_slice]
            for feature_name, feature_values in self.result.outputs.items()
        }
        return BackfilledBatch(self.result.get_codes(row_slice), outputs)

    def compute_digest(self, file: Location) -> str | None:
        """Return the digest of the features of `file`, or None if a row's history is incomplete."""
        row_slice = slice(self.row_ranges[file].start, self.row_ranges[file].stop)
        if self.result.has_incomplete_history[row_slice].any():
            return None
        feature_buffers = (
            feature_values[row_slice].data for feature_values in self.result.outputs.values()
        )
        return compute_json_digest(
            [hashlib.sha256(feature_values).hexdigest() for feature_values in feature_buffers]
        )
