"""Parse Hive partition keys and dates from file paths."""

import datetime as dt
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from featurelab.errors import FeaturelabError
from featurelab.io.locations import Location

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
DATE_KEYS = ("dt", "ds", "date", "event_date", "year", "month", "day")
DATE_PATTERNS = (
    r"year=(\d{4})/month=(\d\d?)/day=(\d\d?)",
    r"(?<!\d)(\d{4})[-_/](\d\d)[-_/](\d\d)(?!\d)",
    r"(?<![0-9A-Za-z])(20\d\d)(\d\d)(\d\d)(?![0-9A-Za-z])",
)
# These patterns are ambiguous or may match spuriously, so one of them must match every path.
DIRECTORY_DATE_FORMATS = {
    r"(20\d\d)[-_./](\d\d?)[-_./](\d\d?)": ["%Y %m %d"],
    r"(20\d\d)(\d\d)(\d\d)(?:[01]\d|2[0-3])?": ["%Y %m %d"],
    r"(\d\d?)[-_.](\d\d?)[-_.](20\d\d)": ["%d %m %Y", "%m %d %Y"],
    r"(\d\d)(\d\d)(20\d\d)": ["%d %m %Y", "%m %d %Y"],
    r"(\d\d?)[-_]?([A-Za-z]{3})[-_]?(20\d\d)": ["%d %b %Y"],
}
PARTIAL_DATE = re.compile(
    rf"(?:^|(?<=/))(?:(?:{'|'.join(DATE_KEYS)})=[^/]*\d[^/]*/)+"
    r"|(?<![0-9A-Za-z])20\d\d[-_/](?:0[1-9]|1[0-2])(?![0-9A-Za-z])",
    re.IGNORECASE,
)
MIN_DATED_FRACTION = 0.1  # of the paths; fewer matches may be spurious
Partition = tuple[str, ...]  # its `key=value` directory names


def format_partition(values: Mapping[str, Any]) -> Partition:
    return tuple(f"{quote(key, '')}={_format_value(value)}" for key, value in values.items())


def _format_value(value: Any) -> str:
    if value is None:
        return HIVE_NULL
    return quote(value if isinstance(value, bytes) else str(value), "")


def parse_hive_values(file: Location) -> dict[str, str | None]:
    """Return the keys and values of the `key=value` directories in the path of `file`."""
    key_value_pairs = (
        directory.split("=", 1) for directory in file.parent.parts if "=" in directory
    )
    return {
        unquote(key): None if value == HIVE_NULL else unquote(value)
        for key, value in key_value_pairs
    }


def list_hive_keys(files: Sequence[Location], root: Location) -> list[str]:
    """Return the distinct keys of the `key=value` directories under `root`."""
    directories = (name for file in files for name in file.parts[len(root.parts) : -1])
    return list(
        dict.fromkeys(unquote(name.split("=")[0]) for name in directories if "=" in name[1:])
    )


def is_date_key(key: str, file: Location) -> bool:
    return (
        key.lower() in DATE_KEYS
        or parse_path_date([parse_hive_values(file).get(key) or ""]) is not None
    )


def parse_path_date(path_components: Sequence[str]) -> dt.date | None:
    for pattern in DATE_PATTERNS:
        if match := re.search(pattern, "/".join(path_components)):
            try:
                return dt.date(*map(int, match.groups()))
            except ValueError:
                continue
    return None


def to_epoch_day(date: dt.date) -> int:
    return (date - dt.date(1970, 1, 1)).days


def get_file_date(file: Location, root: Location) -> dt.date | None:
    """Return the date in the path of `file` below `root`, or None if there is no date.

    The directory names take precedence over the file name, which may contain the export date.
    """
    path_components = file.parts[len(root.parts) :]
    return parse_path_date(path_components[:-1]) or parse_path_date(path_components)


def assign_series(files: Collection[Location]) -> dict[Location, str]:
    """Return a series name for each of `files`. Paths that differ only in date share a name.

    Each series, such as a region, may have a different retention period. Digits in a directory name
    that occurs on only one date, such as a batch number, are ignored.
    """
    series_by_file, dates_by_series = {}, dict[str, set[dt.date | None]]()
    for file in files:
        series_by_file[file] = series_name = re.sub(
            "|".join(DATE_PATTERNS), "", "/".join(file.parent.parts)
        )
        dates_by_series.setdefault(series_name, set()).add(
            parse_path_date(file.parts[:-1]) or parse_path_date([file.name])
        )
    return {
        file: series_name
        if len(dates_by_series[series_name]) > 1
        else re.sub(r"\d+", "", series_name)
        for file, series_name in series_by_file.items()
    }


def _to_epoch_days(dates: Mapping[Location, dt.date | None]) -> dict[Location, int]:
    day_by_file = {file: to_epoch_day(date) for file, date in dates.items() if date}
    return day_by_file if len(day_by_file) == len(dates) else {}


def get_file_days(files: Sequence[Location], root: Location) -> dict[Location, int]:
    """Return the epoch day of each of `files`, or {} if any date is missing or ambiguous."""
    if day_by_file := _to_epoch_days({file: get_file_date(file, root) for file in files}):
        return day_by_file
    interpretations = [
        _to_epoch_days(date_by_file) for date_by_file in _list_date_interpretations(files, root)
    ]
    interpretations = [day_by_file for day_by_file in interpretations if day_by_file]
    return (
        interpretations[0]
        if interpretations
        and all(day_by_file == interpretations[0] for day_by_file in interpretations)
        else {}
    )


def _get_relative_path(file: Location, root: Location) -> str:
    return "/".join(file.parts[len(root.parts) :])


def _list_date_interpretations(
    files: Sequence[Location], root: Location
) -> Iterator[dict[Location, dt.date | None]]:
    """Yield a mapping from `files` to dates for each of `DIRECTORY_DATE_FORMATS`."""
    relative_paths = {file: _get_relative_path(file, root) for file in files}
    for pattern, date_formats in DIRECTORY_DATE_FORMATS.items():
        for date_format in date_formats:
            yield {
                file: _parse_date(path, pattern, date_format)
                for file, path in relative_paths.items()
            }


def _parse_date(path: str, pattern: str, date_format: str) -> dt.date | None:
    if match := re.search(rf"(?<!\d){pattern}(?!\d)", path):
        with suppress(ValueError):
            return dt.datetime.strptime(" ".join(match.groups()), date_format).date()
    return None


def find_unparsed_date(files: Sequence[Location], root: Location) -> str | None:
    """Return the reason why the dates in the paths of `files` cannot be parsed, or None.

    The result is None unless the paths below `root` appear to contain several dates.
    """
    min_count = MIN_DATED_FRACTION * len(files)
    standard_dates = {file: get_file_date(file, root) for file in files}
    interpretations = [standard_dates, *_list_date_interpretations(files, root)]
    date_by_file = max(
        interpretations, key=lambda interpretation: sum(map(bool, interpretation.values()))
    )
    undated_files = [file for file in files if not date_by_file[file]]
    if (
        len(set(date_by_file.values()) - {None}) > 1
        and len(files) - len(undated_files) >= min_count
    ):
        if undated_files:
            return f"{undated_files[0]} has no date in its path, unlike other files"
        return f"the date in {files[-1]} may have its day or its month first"
    matches = (PARTIAL_DATE.search(_get_relative_path(file, root)) for file in files)
    partial_dates = [match[0] for match in matches if match]
    if len(set(partial_dates)) > 1 and len(partial_dates) >= min_count:
        return (
            f"the paths under {root} contain dates with no known day, such as {partial_dates[-1]!r}"
        )
    return None


def get_partition_days(
    files: Sequence[Location], root: Location, keys: Collection[str]
) -> dict[Location, int]:
    """Return the epoch day of each of `files`, or {} if any is unknown.

    The day is parsed from the `key=value` directories whose lowercase key is in `keys`.
    """

    def parse_partition_date(file: Location) -> dt.date | None:
        directories = file.parts[len(root.parts) : -1]
        return parse_path_date(
            [name for name in directories if name.partition("=")[0].lower() in keys]
        )

    return _to_epoch_days({file: parse_partition_date(file) for file in files})


def raise_if_partly_undated(files: Sequence[Location], root: Location) -> None:
    undated_files = [file for file in files if not get_file_date(file, root)]
    if 0 < len(undated_files) < len(files):
        raise FeaturelabError(
            f"{undated_files[0]} has no date in its path, unlike the other files; "
            f"move it out of {root}"
        )
