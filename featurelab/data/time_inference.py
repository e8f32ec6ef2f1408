"""Infer the event time when --time is not set, so that the latest rows can be held out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from featurelab.data.parsing import map_columns
from featurelab.data.sampling import sample_row_indices
from featurelab.data.sources import MARGIN_DAYS, Source
from featurelab.data.splits import TEST, TRAIN, VALID
from featurelab.data.text_table import TextTable
from featurelab.data.time_detection import (
    find_date_parts,
    find_time_formats,
    has_calendar_word,
    has_event_time_name,
    is_time_column,
    parse_times,
)
from featurelab.data.times import are_dates
from featurelab.data.unparsed_times import describe_unparsed_column, describe_unparsed_paths
from featurelab.errors import FeaturelabError
from featurelab.settings import Settings
from featurelab.spec.dictionary_columns import DictionaryColumn
from featurelab.spec.scalars import DAY, HOUR
from featurelab.spec.time_formats import TimeFormat
from featurelab.spec.time_zones import convert_local_to_utc
from featurelab.spec.values import convert_to_number

BIRTH_DATE_NAME = re.compile(r"birth|(^|[\W_])(dob|born)($|[\W_])", re.IGNORECASE)
SAMPLE_ROW_COUNT = 20_000
MAX_MISSING_FRACTION = 0.1  # an event time is set in nearly every row
MAX_SPARSE_FRACTION = 0.5  # of missing values; a sparser time marks an occasional event
MIN_AGREEMENT = 0.99  # of the rows, for two candidates to be one time
MAX_ZONE_OFFSET = 14 * HOUR


@dataclass(frozen=True)
class InferredTime:
    column: str | None  # None for the dates in the partitions' paths
    seconds: np.ndarray  # of every row, since 1970 in UTC; NaN where missing
    zone: str
    ambiguous_formats: Sequence[str] = ()
    missing_fraction: float = 0
    part_columns: Sequence[str] = ()  # the year, month and day, if `column` is only the day

    @property
    def title(self) -> str:
        if self.part_columns:
            return "-".join(map(repr, self.part_columns))
        return repr(self.column) if self.column else "the partitions' dates"

    @cached_property
    def is_date(self) -> bool:
        return are_dates(self.seconds, self.zone)

    @property
    def is_sparse(self) -> bool:
        """Whether the time is missing in too many rows to be used without an explicit --time."""
        is_named = has_event_time_name(self.column or "")
        return self.missing_fraction > (MAX_SPARSE_FRACTION if is_named else MAX_MISSING_FRACTION)

    @property
    def max_delay(self) -> int:
        """The maximum delay in seconds between a row's time value and its actual event time."""
        if self.column is None:
            return (MARGIN_DAYS + 1) * DAY
        return DAY + MAX_ZONE_OFFSET if self.is_date else 0

    def fill_missing(self, input_splits: np.ndarray) -> np.ndarray:
        """Return `seconds` with the missing times filled in, according to `input_splits`.

        Rows of --data get the earliest time, and rows of --valid or --test get a time after the
        latest.
        """
        min_seconds, max_seconds = np.nanmin(self.seconds), np.nanmax(self.seconds)
        fill_values = np.where(input_splits == TRAIN, min_seconds, max_seconds + DAY)
        return np.where(np.isnan(self.seconds), fill_values, self.seconds)


def infer_time(
    table: TextTable, source: Source, features: Sequence[str], settings: Settings
) -> InferredTime | None:
    """Return the inferred event time of `table`, or None.

    Raise if the event time is ambiguous and a split depends on it.
    """
    if settings.split == "random":
        return None
    partition_time = _read_partition_time(table, settings.time_zone)
    if settings.split == "partitions":
        if partition_time is None:
            raise FeaturelabError(
                "--split partitions needs two or more dates in the paths under --data, such as "
                f"dt=2024-03-25/; check the paths under {source.name}"
            )
        return partition_time
    column_names = [
        name
        for name in table.names
        if name not in settings.role_columns and not BIRTH_DATE_NAME.search(name)
    ]
    row_indices = np.flatnonzero(table.input_splits == TRAIN)
    row_indices = row_indices[sample_row_indices(len(row_indices), SAMPLE_ROW_COUNT)]
    column_times = map_columns(
        lambda name: _read_column_time(table.load_column(name), name, row_indices, settings),
        column_names,
    )
    column_times += [
        _read_date_parts(table, part_columns, row_indices, settings)
        for part_columns in find_date_parts(column_names)
    ]
    inferred_times = list(filter(None, [*column_times, partition_time]))
    candidates = _remove_redundant(
        [inferred_time for inferred_time in inferred_times if not inferred_time.is_sparse], features
    )
    has_explicit_splits = {VALID, TEST} <= set(np.unique(table.input_splits))
    if len(candidates) > 1 or (candidates and candidates[0].ambiguous_formats):
        if has_explicit_splits:
            return None
        raise FeaturelabError(_describe_ambiguity(candidates))
    event_time = candidates[0] if candidates else None
    if event_time and (settings.last_days or settings.skip_hours or settings.skip_dates):
        _validate_window(event_time, table, source)
    if has_explicit_splits:
        return event_time
    error_messages = (
        []
        if event_time
        else [*map(_describe_sparse_time, inferred_times), describe_unparsed_paths(source)]
    )
    parsed_names = {inferred_time.column for inferred_time in inferred_times}
    error_messages += [
        describe_unparsed_column(
            table, name, row_indices, event_time.seconds if event_time else None
        )
        for name in column_names
        if name not in parsed_names
    ]
    if error_message := next(filter(None, error_messages), None):
        raise FeaturelabError(error_message)
    return event_time


def _validate_window(event_time: InferredTime, table: TextTable, source: Source) -> None:
    """Raise if the partition dates that were used to select files do not match `event_time`."""
    if event_time.column is None or (partition_days := table.get_row_days()) is None:
        return
    partition_time = InferredTime(
        None, convert_local_to_utc(partition_days * float(DAY), event_time.zone), event_time.zone
    )
    if not _is_same_time(partition_time, event_time):
        raise FeaturelabError(
            f"{source.name} is not partitioned by the event time {event_time.title}, so "
            "--last-days, --skip-hours and --skip-dates need --time"
        )


def _describe_sparse_time(time: InferredTime) -> str:
    return (
        f"{time.title} may be the event time, but it is missing in {time.missing_fraction:.0%} of "
        "the rows; remove those rows to hold out the latest ones, or pass --split random"
    )


def _describe_ambiguity(candidates: Sequence[InferredTime]) -> str:
    if len(candidates) == 1:
        format_names = " and ".join(candidates[0].ambiguous_formats)
        return (
            f"the time {candidates[0].title} is ambiguous: it fits {format_names}; choose one with "
            "--time-format, or pass --split random"
        )
    candidate_titles = ", ".join(candidate.title for candidate in candidates)
    by_partition = "" if candidates[-1].column else "--split partitions or "
    return (
        f"the latest rows are held out, but the event time could be any of {candidate_titles}; "
        "name it with --time (and --update-every never for no history features), or pass "
        f"{by_partition}--split random"
    )


def _read_partition_time(table: TextTable, zone: str) -> InferredTime | None:
    chunk_days = np.array([chunk.day for chunk in table.chunks], float)  # NaN for an undated file
    is_dated = ~np.isnan(chunk_days)
    if len(np.unique(chunk_days[is_dated])) < 2 or not is_dated[0]:
        return None
    chunk_days[is_dated] = convert_local_to_utc(chunk_days[is_dated] * DAY, zone)
    return InferredTime(None, chunk_days.repeat([chunk.row_count for chunk in table.chunks]), zone)


def _read_date_parts(
    table: TextTable, names: Sequence[str], row_indices: np.ndarray, settings: Settings
) -> InferredTime | None:
    """Return the dates in the year, month and day columns `names`."""
    date_text = pl.select(
        pl.concat_str(list(map(table.read_text, names)), separator="-")
    ).to_series()
    inferred_time = _read_column_time(
        DictionaryColumn.from_series(date_text), names[-1], row_indices, settings
    )
    return inferred_time and replace(inferred_time, part_columns=names)


def _read_column_time(
    column: DictionaryColumn, name: str, row_indices: np.ndarray, settings: Settings
) -> InferredTime | None:
    """Return the times in `column` if it is an event time candidate, or None.

    `row_indices` are the indices of the sampled rows that are tested.
    """
    sample_text, time_zone = column.decode_rows(row_indices), settings.time_zone
    max_missing_fraction = 1 if has_event_time_name(name) else MAX_SPARSE_FRACTION
    if sample_text.null_count() >= max_missing_fraction * len(sample_text):
        return None
    time_formats = find_time_formats(sample_text, time_zone, TimeFormat(settings.time_format))
    if (
        name in settings.categorical
        and not has_calendar_word(name)
        and convert_to_number(sample_text).is_finite().any()
    ):
        # A declared code is a time only if it parses as a full date, which is rare for a code.
        time_formats = [
            time_format for time_format in time_formats if "%Y" in (time_format.name or "")
        ]
    by_format = {
        time_format.name: parse_times(column.values, time_format, time_zone)
        for time_format in time_formats
        if is_time_column(
            name, sample_text, parse_times(sample_text, time_format, time_zone), time_format
        )
    }
    if not by_format:
        return None
    best_name = min(by_format, key=lambda name: np.count_nonzero(np.isnan(by_format[name])))
    best_seconds = by_format[best_name]
    sample_seconds = best_seconds[column.ids[row_indices]]
    is_missing = np.isnan(sample_seconds)
    if is_missing.mean() >= max_missing_fraction or not np.ptp(sample_seconds[~is_missing]):
        return None
    other_names = [
        name
        for name, parsed_seconds in by_format.items()
        if name
        and (np.isnan(parsed_seconds) == np.isnan(best_seconds)).all()
        and np.nansum(abs(parsed_seconds - best_seconds))
    ]
    is_ambiguous = other_names and best_name and best_name != settings.time_format
    ambiguous_formats = [str(best_name), *other_names] if is_ambiguous else []
    return InferredTime(
        name, best_seconds[column.ids], time_zone, ambiguous_formats, float(is_missing.mean())
    )


def _remove_redundant(
    candidates: Sequence[InferredTime], features: Sequence[str]
) -> list[InferredTime]:
    """Return `candidates` without the redundant times.

    A candidate is redundant if it duplicates a more precise candidate, or if the user dropped its
    column and another candidate is in `features`.
    """

    def is_dropped(candidate: InferredTime) -> bool:
        return candidate.column is not None and candidate.column not in features

    def is_redundant(candidate: InferredTime, other: InferredTime) -> bool:
        is_much_later = np.nanmedian(candidate.seconds - other.seconds) >= DAY
        if is_dropped(candidate) and other.column in features and not is_much_later:
            return True  # a dropped time that is much later may be the event's, and `other` not
        return _is_same_time(candidate, other)

    remaining_candidates = list(candidates)
    for candidate in reversed(candidates):
        other_candidates = [other for other in remaining_candidates if other is not candidate]
        if any(is_redundant(candidate, other) for other in other_candidates):
            remaining_candidates = other_candidates
    return remaining_candidates


def _is_same_time(candidate: InferredTime, other: InferredTime) -> bool:
    """Return whether `candidate` equals `other`, or equals `other` truncated to a date."""
    delays = other.seconds - candidate.seconds
    delays = delays[~np.isnan(delays)]
    min_delay, max_delay = -1, 1
    if candidate.column is None or (candidate.is_date and not other.is_date):
        min_delay, max_delay = DAY - candidate.max_delay, candidate.max_delay
    return bool(np.mean((min_delay <= delays) & (delays <= max_delay)) >= MIN_AGREEMENT)
