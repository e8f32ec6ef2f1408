"""Read one version of a Delta table by partition, with deltalake."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from featurelab.errors import FeaturelabError
from featurelab.io.locations import Location
from featurelab.io.partitions import Partition, format_partition
from featurelab.io.storage import compute_json_digest

DELTA_LOG = "_delta_log"
ORDERED_SCAN = {"datafusion.execution.target_partitions": "1"}
# deltalake writes a binary partition value as literal escapes, and does not decode them on reading.
ESCAPED_BYTES = re.compile(rb"(\\u00[0-9A-Fa-f]{2})+")


def _get_storage_options(root: Location) -> dict[str, str]:
    if isinstance(root, Path):
        return {}
    from featurelab.io.object_stores import get_delta_options

    return get_delta_options(root)


def open_delta_table(root: Location, version: int | None = None) -> Any:
    from deltalake import DeltaTable

    if isinstance(root, Path):
        return DeltaTable(str(root), version)
    from featurelab.io.object_stores import use_ca_bundle

    with use_ca_bundle(root.protocol):
        return DeltaTable(str(root), version, _get_storage_options(root))


class DeltaSnapshot:
    def __init__(self, root: Location, version: int) -> None:
        self._root, self.version = root, version
        self._open_table()
        self.schema = pa.schema(self._table.schema())
        self.file_ids: dict[Partition, list[str]] = defaultdict(list)
        self._values: dict[Partition, dict[str, Any]] = {}
        self._row_counts: dict[Partition, list[int | None]] = defaultdict(list)  # by file

        partition_keys = self._table.metadata().partition_columns
        add_actions = pa.table(self._table.get_add_actions(flatten=False))
        action_fields = {"path", "partition", "num_records", "deletion_vector"} & set(
            add_actions.column_names
        )
        for action in add_actions.select(sorted(action_fields)).to_pylist():
            partition_values = dict(
                zip(partition_keys, action.get("partition", {}).values(), strict=True)
            )
            partition = format_partition(partition_values | _decode_binary_values(partition_values))
            self._values[partition] = partition_values
            file_id, row_count = action["path"], action.get("num_records")
            if deletion_vector := action.get("deletion_vector"):
                file_id += compute_json_digest(deletion_vector)
                row_count = (
                    None if row_count is None else row_count - deletion_vector["cardinality"]
                )
            self.file_ids[partition].append(file_id)
            self._row_counts[partition].append(row_count)

    def _open_table(self) -> None:
        self._storage_options = _get_storage_options(self._root)
        self._table = open_delta_table(self._root, self.version)

    def read_partition(self, partition: Partition) -> Iterator[pa.RecordBatch]:
        """Yield the live rows of `partition`. Raise if their count differs from the Delta log."""
        if _get_storage_options(self._root) != self._storage_options:
            self._open_table()  # deltalake does not renew the credentials that it was given
        predicates = [
            _build_predicate(self.schema.field(column), value)
            for column, value in self._values[partition].items()
        ]
        scan = self._table.scan(
            predicate=" AND ".join(predicates) or None, session_config=ORDERED_SCAN
        )
        row_count, decoded_values = 0, _decode_binary_values(self._values[partition])
        for batch in pa.RecordBatchReader.from_stream(scan):
            for column, value in decoded_values.items():
                column_index = batch.schema.get_field_index(column)
                batch = batch.set_column(column_index, column, pa.repeat(value, len(batch)))
            row_count += len(batch)
            yield batch
        file_counts = self._row_counts[partition]
        expected_count = sum(filter(None, file_counts))  # a lower bound if a file has no statistics
        if row_count < expected_count or (row_count > expected_count and None not in file_counts):
            raise FeaturelabError(
                f"row count mismatch in {self._root.joinpath(*partition)}: the Delta log records "
                f"{expected_count:,} rows, but deltalake read {row_count:,}; rewrite the "
                "partition, or export the table to Parquet"
            )

    def get_latest_days(self, column: str) -> dict[Partition, int]:
        """Return {} for any `column`, since Delta has no hidden partitioning."""
        return {}


def _decode_binary_values(partition_values: dict[str, Any]) -> dict[str, bytes]:
    """Return the decoded bytes of the `partition_values` that match `ESCAPED_BYTES`, by column."""
    return {
        column: value.decode("unicode_escape").encode("latin-1")
        for column, value in partition_values.items()
        if isinstance(value, bytes) and ESCAPED_BYTES.fullmatch(value)
    }


def _build_predicate(field: pa.Field, value: Any) -> str:
    """Return the SQL predicate that selects the rows whose partition `field` equals `value`."""
    quoted_column = '"' + field.name.replace('"', '""') + '"'
    if value is None:
        # The log lists an empty value as null, while a scan keeps it empty.
        if pa.types.is_string(field.type) or pa.types.is_binary(field.type):
            return f"({quoted_column} IS NULL OR {quoted_column} = '')"
        return f"{quoted_column} IS NULL"
    if isinstance(value, bool):
        return f"{quoted_column} IS {value}"
    if isinstance(value, bytes):
        return f"{quoted_column} = X'{value.hex()}'"
    return f"{quoted_column} = '" + str(value).replace("'", "''") + "'"
