"""Discovery of a run's input sources and selection of their partitions."""

import datetime as dt
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from featurelab.data.description import TableVersion
from featurelab.data.generated import generate_clicks
from featurelab.data.splits import TEST, TRAIN, VALID
from featurelab.data.time_detection import has_event_time_name
from featurelab.errors import FeaturelabError
from featurelab.io.files import (
    Layout,
    TableReader,
    compute_input_digest,
    list_data_files,
    require_columns,
)
from featurelab.io.layout import match_name_case
from featurelab.io.locations import Location
from featurelab.io.partitions import (
    get_file_days,
    get_partition_days,
    list_hive_keys,
    parse_hive_values,
    raise_if_partly_undated,
    to_epoch_day,
)
from featurelab.io.storage import compute_json_digest
from featurelab.io.table_formats import (
    get_pruning_days,
    get_table_metadata,
    is_table_partition,
    list_time_columns,
)
from featurelab.settings import Settings

MARGIN_DAYS = 3  # a partition's date may be in another zone than its rows, or be that of their load


@dataclass(frozen=True)
class Source:
    name: str  # for messages
    split: int
    files: list[Location]  # none for the generated log
    layout: Layout
    days: dict[Location, int] = field(default_factory=dict)  # of files with dates in their paths
    keys: Sequence[str] = ()  # of the `key=value` partition directories
    root: Location | None = None  # the file or directory that the user specified

    @cached_property
    def table(self) -> TableReader:
        return TableReader(self.files, self.layout)

    @property
    def schema(self) -> pa.Schema:
        return self.table.schema if self.files else generate_clicks().to_arrow().schema

    def get_file_identity(self, file: Location) -> tuple[str, dict[str, Any], int | None]:
        """Return the content digest, the partition values and the day number of `file`."""
        return compute_input_digest(file), parse_hive_values(file), self.days.get(file)

    def read_batches(
        self, names: Sequence[str], files: Sequence[Location] | None = None
    ) -> Iterator[tuple[Location | None, pa.Table]]:
        """Return (file, batch) pairs with the columns `names` of `files` (default: all files)."""
        require_columns(names, self.schema.names, self.name)
        if files := files or self.files:
            return ((file, batch) for file in files for batch in self.table.read_file(file, names))
        return iter([(None, generate_clicks().to_arrow().select(names))])


@dataclass(frozen=True)
class Listing:
    """A snapshot of the sources, which isolates a run from files and commits added later."""

    digest: str
    sources: list[Source] = field(compare=False)


def find_sources(settings: Settings) -> list[Source]:
    preset = settings.preset_definition
    named_columns = settings.referenced_columns
    layout = Layout(
        not settings.no_header,
        preset.column_names,
        expected_columns=named_columns,
        verbatim_columns=settings.categorical + settings.lists,
        charset=settings.charset,
    )
    if (data_path := settings.data_path) is None:
        return [Source("the generated click log", TRAIN, [], layout)]
    if settings.data is None and not data_path.is_file() and not data_path.is_dir():
        raise FeaturelabError(
            f"no {settings.preset} data: download it from {preset.download_url} and save it to "
            f"{data_path}, or pass its path with --data"
        )
    window_settings = (settings.last_days, settings.time, settings.skip_hours, settings.skip_dates)
    sources = [_create_source(data_path, TRAIN, select_files(data_path, *window_settings), layout)]
    for split, path in ((VALID, settings.valid), (TEST, settings.test)):
        if path:
            # Held-out files may name columns in another case, or store them as partition keys.
            held_out_layout = replace(layout, expected_columns=sources[0].schema.names)
            sources.append(_create_source(path, split, list_data_files(path), held_out_layout))
    resolved_files = [file.resolve() for source in sources for file in source.files]
    if len(set(resolved_files)) < len(resolved_files):
        shared_file = Counter(resolved_files).most_common(1)[0][0]
        raise FeaturelabError(
            f"--data, --valid and --test have a file in common, {shared_file}; pass disjoint files"
        )
    return sources


def resolve_decimal_comma(sources: list[Source]) -> list[Source]:
    """Return `sources` with a common `Layout.decimal_comma`, if a file is semicolon-delimited."""
    tables = [source.table for source in sources if source.files]
    if not any(table.has_semicolons(file) for table in tables for file in table.schemas):
        return sources
    decimal_comma = any(table.has_decimal_comma for table in tables)
    return [
        replace(source, layout=replace(source.layout, decimal_comma=decimal_comma))
        for source in sources
    ]


def _create_source(path: Location, split: int, files: list[Location], layout: Layout) -> Source:
    partition_keys = match_name_case(list_hive_keys(files, path), layout.expected_columns)
    layout = replace(layout, expected_columns=[*layout.expected_columns, *partition_keys])
    return Source(str(path), split, files, layout, get_file_days(files, path), partition_keys, path)


def select_files(
    data_path: Location,
    last_days: int | None,
    time_column: str | None,
    skip_hours: int = 0,
    skip_dates: Sequence[dt.date] = (),
) -> list[Location]:
    """Return the files under `data_path` that overlap the time window.

    The window is defined by `last_days`, `skip_hours` and `skip_dates`. Without `time_column`,
    files are filtered by the date in their path. With `time_column`, rows are also filtered later.
    """
    files = list_data_files(data_path)
    if not (last_days or skip_hours or skip_dates):
        return files
    skipped_day_count, skipped_days = math.ceil(skip_hours / 24), set(map(to_epoch_day, skip_dates))
    if time_column:
        return _prune_files(
            files, data_path, time_column, (last_days or math.inf) + skipped_day_count, skipped_days
        )
    flag = "--last-days" if last_days else "--skip-hours" if skip_hours else "--skip-dates"
    if not (days_by_file := get_file_days(files, data_path)):
        raise_if_partly_undated(files, data_path)
        raise FeaturelabError(
            f"{flag} needs --time, or dates in the paths under {data_path}, such as dt=2024-03-25/"
        )
    time_columns = list_time_columns(files)
    event_columns = filter(has_event_time_name, time_columns)
    if len(time_columns) > 1 and all(
        get_pruning_days(files, data_path, column_name) != days_by_file
        for column_name in event_columns
    ):
        raise FeaturelabError(
            f"{flag} needs --time: {data_path} has the time columns {time_columns}, and may not be "
            "partitioned by the event time"
        )
    newest_day = max(days_by_file.values()) - skipped_day_count
    if not (
        included_days := {day for day in days_by_file.values() if day <= newest_day} - skipped_days
    ):
        raise FeaturelabError(
            "--skip-hours and --skip-dates leave no rows; skip fewer hours or dates than "
            f"--skip-hours {skip_hours} and --skip-dates {','.join(map(str, skip_dates))!r}"
        )
    cutoff_day = max(included_days) - (last_days or math.inf)
    return [
        file
        for file in files
        if days_by_file[file] in included_days and days_by_file[file] > cutoff_day
    ]


def _prune_files(
    files: list[Location],
    data_path: Location,
    time_column: str,
    window_days: float,
    skipped_days: set[int],
) -> list[Location]:
    """Return the `files` that may contain rows from the most recent `window_days` days."""
    exact_days = get_partition_days(files, data_path, [time_column.lower()])
    days_by_file = exact_days or get_pruning_days(files, data_path, time_column)
    if not (included_days := set(days_by_file.values()) - skipped_days):
        return files
    if exact_days:
        return [
            file
            for file in files
            if days_by_file[file] in included_days
            and days_by_file[file] > max(included_days) - window_days
        ]
    return [
        file
        for file in files
        if days_by_file[file] > max(included_days) - window_days - MARGIN_DAYS
    ]


def compute_data_fingerprint(sources: list[Source]) -> str:
    """Return a digest of the content, dates and partition values of the files in `sources`.

    Modification times do not affect the digest.
    """
    return compute_json_digest(
        [list(map(source.get_file_identity, source.files)) for source in sources]
    )


def get_table_versions(sources: list[Source]) -> list[TableVersion]:
    """Return the version of each Delta or Iceberg table in `sources`."""
    files = [file for source in sources for file in source.files[:1] if is_table_partition(file)]
    return [TableVersion.model_validate(get_table_metadata(file)) for file in files]
