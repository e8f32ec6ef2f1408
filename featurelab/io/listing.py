"""List the live data files of a directory, excluding metadata and temporary files."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from featurelab.errors import FeaturelabError
from featurelab.io.delta import DELTA_LOG
from featurelab.io.iceberg import ICEBERG_METADATA_NAME
from featurelab.io.locations import Location, get_relative_path, list_files, open_file
from featurelab.io.table_formats import list_partition_files

# As in Spark and Hive, but `_key=value` is a partition.
HIDDEN_FILE_NAME = re.compile(r"\..*|_[^=]*|~\$.*", re.DOTALL)
NON_DATA_FILE_NAME = re.compile(
    r".*(_\$folder\$|~|\._copying_|manifest(\.json|\.csv)?)|thumbs\.db|desktop\.ini"
    r"|(readme|license|schema|metadata)(\.txt|\.json)?"
    r"|.*\.(bak|orig|tmp|temp|swp|inprogress|crdownload|lock|done|crc|md5|sha1|sha256|metadata"
    r"|md|rst|html|pdf|png|jpg|py|ipynb|sql|sh|yaml|yml|toml|avsc)",
    re.IGNORECASE,
)
COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst|zip)$", re.IGNORECASE)
TABLE_LOGS = {DELTA_LOG: "Delta", ".hoodie": "Hudi"}
STREAM_LOG = "_spark_metadata"


def list_data_files(path: Location) -> list[Location]:
    """Return the unique data files at `path`, sorted, without markers such as `_SUCCESS`."""
    if not ((is_file := path.is_file()) or path.is_dir()):
        raise FeaturelabError(f"{path} does not exist")
    if is_file and not ICEBERG_METADATA_NAME.fullmatch(path.name):
        return [path]
    if data_files := list_partition_files(path):
        return data_files
    path_depth, all_files = len(path.parts), list_files(path)
    data_files = [
        file
        for file in all_files
        if not any(map(HIDDEN_FILE_NAME.fullmatch, file.parts[path_depth:]))
        and not NON_DATA_FILE_NAME.fullmatch(file.name)
    ]
    if broken_links := [
        data_file
        for data_file in data_files
        if isinstance(data_file, Path) and not data_file.exists()
    ]:
        raise FeaturelabError(f"{broken_links[0]} is a broken symbolic link; repair or remove it")
    resolved_paths = {data_file: data_file.resolve() for data_file in data_files}
    root = path.resolve()
    link_directories = {
        file.parent for file in resolved_paths.values() if get_relative_path(file, root) is None
    }
    for directory, table_format in (
        *_find_nested_tables(path, all_files),
        *_find_enclosing_tables({root, *link_directories}),
    ):
        hint = (
            "export its live rows to Parquet"
            if table_format == "Hudi"
            else "pass that directory as the data path"
        )
        raise FeaturelabError(
            f"{directory} is a table in {table_format} format, whose files include deleted rows; "
            f"{hint}"
        )
    # A symlink such as `latest` must not duplicate rows or replace their partition's name.
    files_by_priority = sorted(
        data_files,
        key=lambda data_file: resolved_paths[data_file].parts[-2:] != data_file.parts[-2:],
    )
    unique_files = set(
        {resolved_paths[data_file]: data_file for data_file in reversed(files_by_priority)}.values()
    )
    data_files = _filter_committed_files(
        [data_file for data_file in data_files if data_file in unique_files], all_files
    )
    if not data_files:
        raise FeaturelabError(f"the directory {path} contains no data files")
    for data_file in data_files:
        if (
            uncompressed_path := data_file.parent / COMPRESSION_SUFFIX.sub("", data_file.name)
        ) != data_file and uncompressed_path in unique_files:
            raise FeaturelabError(
                f"{uncompressed_path} is present twice, also compressed as {data_file.name}; "
                "remove either the compressed or the uncompressed file"
            )
    return data_files


def _find_nested_tables(path: Location, files: list[Location]) -> Iterator[tuple[Location, str]]:
    for file in files:
        directory = path
        for name in file.parts[len(path.parts) : -1]:
            if name in TABLE_LOGS:
                yield directory, TABLE_LOGS[name]
            if HIDDEN_FILE_NAME.fullmatch(name):
                break
            directory /= name
        else:
            if ICEBERG_METADATA_NAME.fullmatch(file.name) and directory.name == "metadata":
                yield directory.parent, "Iceberg"


def _find_enclosing_tables(directories: set[Location]) -> Iterator[tuple[Location, str]]:
    ancestors = set()
    for directory in directories:
        while directory.parts and directory not in ancestors:
            ancestors.add(directory)
            directory = directory.parent
    for directory in sorted(ancestors, key=str):
        with suppress(OSError):  # permissions may be restricted to one prefix
            yield from (
                (directory, table_format)
                for log_name, table_format in TABLE_LOGS.items()
                if (directory / log_name).is_dir()
            )
            if any(
                ICEBERG_METADATA_NAME.fullmatch(file.name)
                for file in list_files(directory / "metadata", False)
            ):
                yield directory, "Iceberg"


def _filter_committed_files(
    data_files: list[Location], all_files: list[Location]
) -> list[Location]:
    """Return `data_files` without the uncommitted output of failed Spark streaming tasks.

    The commit logs are among `all_files`.
    """
    log_files = [
        file for file in all_files if file.parent.name == STREAM_LOG and file.name[0].isdigit()
    ]
    committed_names = set()
    for log_file in log_files:
        with open_file(log_file) as stream:
            log_entries = stream.read().splitlines()[1:]
        try:
            committed_names |= {
                unquote(json.loads(entry)["path"]).rpartition("/")[2] for entry in log_entries
            }
        except (ValueError, KeyError, TypeError) as error:
            raise FeaturelabError(
                f"cannot parse the Spark streaming commit log {log_file}"
            ) from error
    stream_roots = {log_file.parent.parent for log_file in log_files}
    return [
        data_file
        for data_file in data_files
        if data_file.name in committed_names
        or not any(get_relative_path(data_file, root) for root in stream_roots)
    ]
