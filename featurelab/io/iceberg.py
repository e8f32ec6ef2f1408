"""Find an Iceberg table's current metadata file, and read its snapshot with pyiceberg."""

import datetime as dt
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

import pyarrow as pa

from featurelab.errors import FeaturelabError
from featurelab.io.locations import Location, list_files
from featurelab.io.partitions import DATE_KEYS, Partition, format_partition, to_epoch_day
from featurelab.io.text import open_decompressed

ICEBERG_METADATA_NAME = re.compile(r"v?(\d*).*\.metadata\.json(\.gz)?")
# A Hadoop catalog commits by renaming a file to this form, so such a file is never uncommitted.
HADOOP_METADATA_NAME = re.compile(r"v\d+(\.gz)?\.metadata\.json(\.gz)?")
TABLES_VARIABLE = "FEATURELAB_ICEBERG_TABLES"
CATALOG_HINT = (
    f"set {TABLES_VARIABLE}=CATALOG.NAMESPACE.TABLE, or pass the catalog's metadata location "
    "as the table's URI"
)
DAY_TRANSFORMS = ("day", "hour")
log = logging.getLogger(__name__)


def list_metadata_files(root: Location) -> list[Location]:
    """Return the metadata files of the table at `root`, or `[root]` if it is a metadata file."""
    if ICEBERG_METADATA_NAME.fullmatch(root.name):
        return [root]
    files = list_files(root / "metadata", recursive=False)
    return [file for file in files if ICEBERG_METADATA_NAME.fullmatch(file.name)]


def select_current_metadata(root: Location, files: list[Location]) -> Location:
    """Return the current metadata file among `files`.

    This is the file that `root` or a catalog specifies, or otherwise the file with the highest
    version.
    """
    if files == [root]:
        return root
    if committed_file := _query_catalogs(files):
        return committed_file
    files_by_version: dict[int, list[Location]] = defaultdict(list)
    for file in files:
        files_by_version[int(ICEBERG_METADATA_NAME.findall(file.name)[0][0] or 0)].append(file)
    oldest_files, newest_files = (
        files_by_version[min_or_max(files_by_version)] for min_or_max in (min, max)
    )
    # A failed commit duplicates a version number. A dropped table leaves files with another UUID.
    if (
        len(newest_files) > 1
        or len({_read_metadata(file).table_uuid for file in oldest_files + newest_files}) > 1
    ):
        raise FeaturelabError(
            f"the current metadata file is ambiguous in {root / 'metadata'}; {CATALOG_HINT}"
        )
    if not HADOOP_METADATA_NAME.fullmatch(newest_files[0].name):
        _warn_unconfirmed_version(str(newest_files[0]))
    return newest_files[0]


@cache
def _warn_unconfirmed_version(metadata_file: str) -> None:
    log.warning(
        f"No catalog confirmed that {metadata_file} is the current Iceberg version; a failed "
        f"writer may have left it uncommitted. To verify it, {CATALOG_HINT}."
    )


def _query_catalogs(files: list[Location]) -> Location | None:
    """Return the file in `files` that a catalog reports as current, or None.

    Only the tables listed in the environment variable `TABLES_VARIABLE` are queried.
    """
    from pyiceberg.catalog import load_catalog

    # A catalog's file names contain a UUID, so they identify a table under any alias of its path.
    files_by_name = {
        file.name: file for file in files if not HADOOP_METADATA_NAME.fullmatch(file.name)
    }
    for table_identifier in os.environ.get(TABLES_VARIABLE, "").replace(",", " ").split():
        catalog_name, _, table_name = table_identifier.partition(".")
        with load_catalog(catalog_name) as catalog:
            metadata_name = catalog.load_table(table_name).metadata_location.rpartition("/")[2]
        if metadata_name in files_by_name:
            return files_by_name[metadata_name]
    return None


def _read_metadata(file: Location) -> Any:
    from pyiceberg.table.metadata import TableMetadataUtil

    with open_decompressed(file) as stream:
        return TableMetadataUtil.parse_raw(stream.read().decode())


def _create_file_io() -> Any:
    from pyiceberg.io.fsspec import FsspecFileIO

    class ConfiguredFileIO(FsspecFileIO):
        def get_fs(self, scheme: str, hostname: str | None = None) -> Any:
            if scheme in ("", "file"):
                return super().get_fs("file")
            from featurelab.io.object_stores import get_file_system, parse_azure_account

            return get_file_system(scheme, parse_azure_account(hostname or ""))

    return ConfiguredFileIO({})


class IcebergSnapshot:
    def __init__(self, root: Location, metadata_name: str) -> None:
        from pyiceberg.catalog.noop import NoopCatalog
        from pyiceberg.table import StaticTable

        metadata_file = root if root.name == metadata_name else root / "metadata" / metadata_name
        metadata, catalog = _read_metadata(metadata_file), NoopCatalog("none")
        self._table = StaticTable(
            ("table",), metadata, str(metadata_file), _create_file_io(), catalog
        )
        self.version, self.schema = metadata.current_snapshot_id or 0, metadata.schema().as_arrow()
        lowercase_names = {name.lower() for name in self.schema.names}
        self._date_key = next((key for key in DATE_KEYS if key not in lowercase_names), None)
        self._tasks: dict[Partition, list[Any]] = defaultdict(list)
        for task in sorted(self._table.scan().plan_files(), key=lambda task: task.file.file_path):
            self._tasks[self._get_partition(task.file)].append(task)
        self.file_ids = {
            partition: [
                task_file.file_path
                for task in tasks
                for task_file in (task.file, *task.delete_files)
            ]
            for partition, tasks in self._tasks.items()
        }

    def _list_partition_values(self, file: Any) -> Iterator[tuple[str, str, str | None]]:
        """Yield `(source column, transform, value as text)` for each partition field of `file`."""
        schema = self._table.schema()
        for index, field in enumerate(self._table.specs()[file.spec_id].fields):
            if (column := schema.find_column_name(field.source_id)) is not None:
                value = file.partition[index]
                value_text = field.transform.to_human_string(
                    schema.find_type(field.source_id), value
                )
                yield column, str(field.transform), None if value is None else value_text

    def _get_partition(self, file: Any) -> Partition:
        """Return the partition of `file`.

        It consists of the identity transform values, and the date of the last day or hour
        transform.
        """
        partition_values = {}
        for column, transform, value_text in self._list_partition_values(file):
            if transform == "identity":
                partition_values[column] = value_text
            elif transform in DAY_TRANSFORMS and self._date_key:
                partition_values[self._date_key] = value_text and value_text[:10]
        return format_partition(partition_values)

    def _get_day(self, file: Any, column: str) -> int | None:
        for source_column, transform, value_text in self._list_partition_values(file):
            if (
                value_text
                and transform in DAY_TRANSFORMS
                and source_column.lower() == column.lower()
            ):
                return to_epoch_day(dt.date.fromisoformat(value_text[:10]))
        return None

    def get_latest_days(self, column: str) -> dict[Partition, int]:
        latest_days = {}
        for partition, tasks in self._tasks.items():
            file_days = [self._get_day(task.file, column) for task in tasks]
            if None in file_days:
                return {}
            latest_days[partition] = max(day for day in file_days if day is not None)
        return latest_days

    def read_partition(self, partition: Partition) -> Iterator[pa.RecordBatch]:
        from pyiceberg.expressions import AlwaysTrue
        from pyiceberg.io.pyarrow import ArrowScan

        table = self._table
        scan = ArrowScan(table.metadata, table.io, table.schema(), AlwaysTrue())
        return (
            batch for task in self._tasks[partition] for batch in scan.to_record_batches([task])
        )
