"""Read Delta and Iceberg tables through their libraries, as one virtual file per partition.

A partition file's path is the table root, the partition's `key=value` directories, and a name
that pins the version, so that concurrent commits do not affect a running command.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, Protocol

import pyarrow as pa

from featurelab.errors import FeaturelabError, format_error_cause
from featurelab.io.delta import DELTA_LOG, DeltaSnapshot, open_delta_table
from featurelab.io.iceberg import IcebergSnapshot, list_metadata_files, select_current_metadata
from featurelab.io.locations import Location
from featurelab.io.partitions import DATE_KEYS, Partition, get_partition_days
from featurelab.io.storage import compute_json_digest

PINNED_VERSION_SUFFIX = re.compile(r"@(delta|iceberg)-(.+)@$")
# Table features that the libraries cannot read, by a pattern in their error messages.
UNSUPPORTED_FEATURE_HINTS = {
    r"equality deletes": "compact the table to apply its equality deletes (rewrite_data_files)",
    r"typeWidening": "drop the table feature typeWidening, or export the table to Parquet",
}


class Snapshot(Protocol):
    version: int
    schema: pa.Schema
    file_ids: dict[Partition, list[str]]  # by partition: the ids of its data and delete files

    def read_partition(self, partition: Partition) -> Iterator[pa.RecordBatch]: ...

    def get_latest_days(self, column: str) -> dict[Partition, int]:
        """Return the last `column` day of each partition, or {} if unknown.

        The days are derived from a hidden partition transform of `column`.
        """


@contextmanager
def _translate_errors(root: Location) -> Iterator[None]:
    try:
        yield
    except FeaturelabError:
        raise
    except Exception as error:  # exception classes differ between the libraries
        message = f"cannot read the table {root}: {format_error_cause(error)}"
        for error_pattern, hint in UNSUPPORTED_FEATURE_HINTS.items():
            if re.search(error_pattern, str(error), re.IGNORECASE):
                message += f"; {hint}"
        raise FeaturelabError(message) from error


@lru_cache(4)
def _load_snapshot(root: Location, table_format: str, version_id: str) -> Snapshot:
    with _translate_errors(root):
        return (
            DeltaSnapshot(root, int(version_id))
            if table_format == "delta"
            else IcebergSnapshot(root, version_id)
        )


def list_partition_files(root: Location) -> list[Location] | None:
    """Return the partition files of the latest version of the table at `root`.

    Return None if `root` is not a Delta or Iceberg table.
    """
    has_delta_log, metadata_files = False, []
    with suppress(OSError):  # permissions may be restricted to one prefix
        has_delta_log = (root / DELTA_LOG).is_dir()
        metadata_files = list_metadata_files(root)
    if not (has_delta_log or metadata_files):
        return None
    with _translate_errors(root):
        if has_delta_log:
            table_format, version_id = "delta", str(open_delta_table(root).version())
        else:
            table_format, version_id = "iceberg", select_current_metadata(root, metadata_files).name
    _load_snapshot.cache_clear()  # the table at `root` may have been replaced
    if not (file_ids := _load_snapshot(root, table_format, version_id).file_ids):
        raise FeaturelabError(f"the table {root} has no rows")
    return [
        root.joinpath(*partition, f"part-0@{table_format}-{version_id}@")
        for partition in sorted(file_ids)
    ]


@lru_cache(100_000)
def _parse_partition_path(partition_file: Location) -> tuple[Location, str, str, Partition]:
    """Return `(table root, format, pinned version, partition)` for `partition_file`."""
    version_match = PINNED_VERSION_SUFFIX.search(partition_file.name)
    assert version_match
    table_format, version_id = version_match.groups()
    for table_root in partition_file.parents:
        log_directory = (
            table_root / DELTA_LOG if table_format == "delta" else table_root / "metadata"
        )
        if "=" not in table_root.name or log_directory.is_dir():
            return (
                table_root,
                table_format,
                version_id,
                tuple(partition_file.parts[len(table_root.parts) : -1]),
            )
    raise FeaturelabError(f"{partition_file} is not inside a Delta or Iceberg table")


def is_table_partition(partition_file: Location) -> bool:
    return bool(PINNED_VERSION_SUFFIX.search(partition_file.name))


def read_table_partition(partition_file: Location) -> Iterator[pa.Table]:
    """Yield an empty table with the schema, then the live rows of `partition_file` in batches."""
    table_root, table_format, version_id, partition = _parse_partition_path(partition_file)
    snapshot = _load_snapshot(table_root, table_format, version_id)
    schema = pa.schema([field.remove_metadata() for field in snapshot.schema])
    yield schema.empty_table()
    with _translate_errors(table_root):
        for batch in snapshot.read_partition(partition):
            yield pa.Table.from_batches([batch]).select(schema.names).cast(schema)


def compute_partition_digest(partition_file: Location) -> str:
    """Return a digest of the schema and the data file names of `partition_file`.

    The names identify the content, since data files are immutable.
    """
    table_root, table_format, version_id, partition = _parse_partition_path(partition_file)
    snapshot = _load_snapshot(table_root, table_format, version_id)
    return compute_json_digest([str(snapshot.schema), sorted(snapshot.file_ids[partition])])


def get_table_metadata(partition_file: Location) -> dict[str, Any]:
    """Return the URI, format and version of the table that contains `partition_file`.

    For an Iceberg table, the version is the snapshot id.
    """
    table_root, table_format, version_id, _ = _parse_partition_path(partition_file)
    return {
        "address": str(table_root),
        "format": table_format,
        "version": _load_snapshot(table_root, table_format, version_id).version,
    }


def get_pruning_days(
    partition_files: Sequence[Location], root: Location, time_column: str
) -> dict[Location, int]:
    """Return the approximate last `time_column` day of each of `partition_files`, or {} if unknown.

    A table's date partition key is used only if it is in the table's schema, since a hidden
    partition of another column does not bound `time_column`.
    """
    if not is_table_partition(partition_files[0]):
        return get_partition_days(partition_files, root, DATE_KEYS)
    snapshot = _load_snapshot(*_parse_partition_path(partition_files[0])[:3])
    if days_by_partition := snapshot.get_latest_days(time_column):
        return {
            partition_file: days_by_partition[_parse_partition_path(partition_file)[3]]
            for partition_file in partition_files
        }
    column_names = {name.lower() for name in snapshot.schema.names}
    return get_partition_days(partition_files, root, column_names.intersection(DATE_KEYS))


def list_time_columns(partition_files: Sequence[Location]) -> list[str]:
    """Return the date and timestamp column names of the table of `partition_files`.

    Return [] unless a hidden partition transforms one of these columns.
    """
    if not is_table_partition(partition_files[0]):
        return []
    snapshot = _load_snapshot(*_parse_partition_path(partition_files[0])[:3])
    time_column_names = [
        field.name
        for field in snapshot.schema
        if pa.types.is_timestamp(field.type) or pa.types.is_date(field.type)
    ]
    return time_column_names if any(map(snapshot.get_latest_days, time_column_names)) else []
