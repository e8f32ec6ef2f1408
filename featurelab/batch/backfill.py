"""Backfill history features for the outputs of `apply`, and select the outputs to write.

The files of a mirror contain all input columns, so they are read in place of expired input
partitions.
"""

import datetime as dt
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from featurelab.batch.log_files import BackfilledFiles, LogFileReader, find_max_label_delay
from featurelab.batch.mirror import Output, Plan
from featurelab.errors import FeaturelabError
from featurelab.io.files import TableReader, require_columns
from featurelab.io.locations import Location
from featurelab.io.partitions import assign_series, to_epoch_day
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.scalars import DAY
from featurelab.spec.state.backfill import backfill_log, list_skipped_days
from featurelab.spec.state.calendar import format_day
from featurelab.spec.state.completeness import CheckOptions
from featurelab.spec.state.features import list_value_columns, list_window_periods
from featurelab.spec.state.log import Log
from featurelab.spec.state.profiles import MIN_Z_SCORE
from featurelab.spec.state.reader import is_log

PATH_MARGIN_DAYS = 3  # a partition's date may be in another time zone than its rows


@dataclass(frozen=True)
class Backfill:
    features: BackfilledFiles
    outputs: list[Output]  # those that must be written
    expired_reader: TableReader | None  # reads the outputs that replace expired input files


def plan_backfill(
    spec: CrossSpec,
    table_reader: TableReader,
    plan: Plan,
    tolerance: float,
    skipped_days: Collection[int],
    start_date: dt.date | None,
) -> Backfill | None:
    """Return the backfilled features of `spec` and the outputs of `plan` to write.

    Return None if no row has a label. Rows before `start_date` are used only as history.
    """
    if not (spec.history and is_log(spec, table_reader.schema.names)):
        return None
    require_columns(list_value_columns(spec), table_reader.schema.names, "the input")
    log_reader = LogFileReader(spec)
    log_reader.add_files(
        table_reader, [input_file for output in plan.outputs for input_file in output.input_files]
    )
    expired_outputs = _select_required_outputs(
        spec, table_reader, plan.expired_outputs, log_reader.get_first_time()
    )
    if (
        expired_reader := _open_expired_outputs(table_reader, expired_outputs)
        if expired_outputs
        else None
    ):
        log_reader.add_files(expired_reader, [output.file for output in expired_outputs])
    previous_metadata = [
        output.previous for output in [*plan.outputs, *plan.expired_outputs] if output.previous
    ]
    recorded_days = {day for metadata in previous_metadata for day in metadata.skipped_days}
    if (log := log_reader.build_log([*skipped_days, *recorded_days])) is None:
        return None
    time_spans = _TimeSpans(log, log_reader.row_ranges)
    _validate_rewritten_partitions(
        plan.outputs, log_reader.row_ranges, tolerance, log.calendar.skipped_days
    )
    accepted_days = time_spans.find_accepted_days(plan)
    first_read_day = None
    if unread_dates := [
        output.date
        for output in plan.expired_outputs
        if output.date
        and output.metadata.backfill_digest
        and output.file not in log_reader.row_ranges
    ]:
        first_read_day = to_epoch_day(max(unread_dates)) + 2  # a partition may span two days
        accepted_days = frozenset(day for day in accepted_days if day >= first_read_day)
    series_by_file = _assign_input_series([*plan.outputs, *expired_outputs])
    outputs = _flag_late_arrivals(plan.outputs, expired_outputs, time_spans, series_by_file)
    if start_date:
        outputs = _select_outputs_from_date(outputs, time_spans, start_date)
    day_ranges = filter(None, map(time_spans.get_days, outputs))
    first_day = min(
        (day_range.start for day_range in day_ranges), default=log.calendar.get_day(log.span[1])
    )
    check_options = CheckOptions(
        tolerance, log_reader.list_log_files(series_by_file), accepted_days, first_read_day
    )
    first_period = log.calendar.get_period(log.calendar.get_day_bounds(first_day)[0])
    backfilled_files = BackfilledFiles(
        backfill_log(spec, log, check_options, first_period), log_reader.row_ranges
    )
    has_schedule = bool(spec.source.get("update_every"))
    spec.history.validate_age(
        backfilled_files.result.last_time, backfilled_files.result.last_period, has_schedule
    )
    if not outputs[0].metadata.input_digest:  # a single file
        backfilled_files.result.require_complete_history()
        return Backfill(backfilled_files, outputs, None)
    all_skipped_days = tuple(sorted({*list_skipped_days(spec.history, log), *recorded_days}))
    pending_outputs = _select_pending_outputs(
        outputs + expired_outputs, backfilled_files, all_skipped_days, recorded_days
    )
    return Backfill(backfilled_files, pending_outputs, expired_reader)


def _select_required_outputs(
    spec: CrossSpec, table_reader: TableReader, expired_outputs: Sequence[Output], first_time: float
) -> list[Output]:
    """Return the `expired_outputs` that may overlap a history window at or after `first_time`."""
    history, expired_outputs = (
        spec.history,
        [output for output in expired_outputs if output.metadata.backfill_digest],
    )
    assert history
    calendar = history.calendar
    window_seconds = (max(list_window_periods(spec)) + 1.0) * calendar.period + calendar.lag
    if history.label_time and expired_outputs:
        window_seconds += find_max_label_delay(
            history, _open_expired_outputs(table_reader, expired_outputs)
        )
    first_day = (first_time - window_seconds) / DAY - PATH_MARGIN_DAYS
    return [
        output
        for output in expired_outputs
        if output.date is None or to_epoch_day(output.date) >= first_day
    ]


def _open_expired_outputs(
    table_reader: TableReader, expired_outputs: Sequence[Output]
) -> TableReader:
    """Return a reader of `expired_outputs`, with missing columns' types from `table_reader`."""
    return TableReader(
        [list(table_reader.schemas)[-1], *(output.file for output in expired_outputs)],
        table_reader.layout,
    )


class _TimeSpans:
    """The times of the first and the last row of each output."""

    def __init__(self, log: Log, row_ranges: dict[Location, range]) -> None:
        self._log, self._row_ranges = log, row_ranges
        times_by_file = {
            input_file: log.times[row_range.start : row_range.stop]
            for input_file, row_range in row_ranges.items()
        }
        self._bounds = {
            input_file: (int(file_times.min()), int(file_times.max()))
            for input_file, file_times in times_by_file.items()
            if len(file_times)
        }

    def get_bounds(self, output: Output) -> tuple[int, int] | None:
        file_bounds = [
            self._bounds[input_file]
            for input_file in output.input_files
            if input_file in self._bounds
        ]
        return (
            (min(file_bounds)[0], max(last_time for _, last_time in file_bounds))
            if file_bounds
            else None
        )

    def get_days(self, output: Output) -> range:
        if not (time_bounds := self.get_bounds(output)):
            return range(0)
        first_day, last_day = map(self._log.calendar.get_day, time_bounds)
        return range(first_day, last_day + 1)

    def has_included_rows(self, output: Output) -> bool:
        row_range = self._row_ranges[output.input_files[0]]
        return bool(self._log.is_included[row_range.start : row_range.stop].any())

    def find_accepted_days(self, plan: Plan) -> frozenset[int]:
        """Return the epoch days that an earlier backfill validated and that `plan` leaves
        unchanged.
        """
        time_bounds, changed_days = list[int](), set[int]()
        for output in [*plan.outputs, *plan.expired_outputs]:
            is_unchanged = output.is_current and output.previous and output.previous.backfill_digest
            if is_unchanged and not output.outdated:
                time_bounds.extend(self.get_bounds(output) or ())
                continue
            changed_days.update(self.get_days(output))
            partition_dates = [removed_output.date for removed_output in output.outdated]
            if output.previous:  # its rows of other days may have been removed
                partition_dates.append(output.date)
            if None in partition_dates:
                return frozenset()
            for day in map(to_epoch_day, filter(None, partition_dates)):
                changed_days.update(
                    [day - 1, day, day + 1] if self._is_offset_from_path_date(output) else [day]
                )
        if not time_bounds:
            return frozenset()
        calendar = self._log.calendar
        end_day = calendar.get_day(calendar.get_cutoff(calendar.get_period(max(time_bounds))))
        return frozenset(range(calendar.get_day(min(time_bounds)), end_day)) - changed_days

    def _is_offset_from_path_date(self, output: Output) -> bool:
        return not output.date or list(self.get_days(output)) != [to_epoch_day(output.date)]


def _validate_rewritten_partitions(
    outputs: list[Output],
    row_ranges: dict[Location, range],
    tolerance: float,
    skipped_days: Collection[int],
) -> None:
    """Raise if the row count of a partition in `outputs` decreased by more than `tolerance`."""
    previous_row_counts, current_row_counts = Counter[dt.date | str](), Counter[dt.date | str]()
    for output in outputs:
        if not (output.date and to_epoch_day(output.date) in skipped_days):
            previous_metadata = [
                output.previous,
                *(removed_output.metadata for removed_output in output.outdated),
            ]
            partition = output.date or str(output.input_files[0].parent)
            previous_row_counts[partition] += sum(
                metadata.row_count for metadata in previous_metadata if metadata
            )
            current_row_counts[partition] += len(row_ranges[output.input_files[0]])
    for partition, previous_row_count in previous_row_counts.items():
        current_row_count = current_row_counts[partition]
        if (
            previous_row_count > max(current_row_count, 1) * (1 + tolerance)
            and previous_row_count > MIN_Z_SCORE**2
        ):
            raise FeaturelabError(
                f"the partition {partition} has {current_row_count:,} rows, but "
                f"{previous_row_count:,} in the mirror. Restore it, or accept the loss with "
                "--skip-dates or --jump-tolerance"
            )


def _flag_late_arrivals(
    live_outputs: list[Output],
    expired_outputs: list[Output],
    time_spans: _TimeSpans,
    series_by_file: Mapping[Location, str],
) -> list[Output]:
    """Return `live_outputs`, setting `is_late` on each that is older than one of `expired_outputs`.

    Input files expire in chronological order, so raise if an input file is missing while an older
    one exists.
    """
    newest_expired_by_series: dict[str, tuple[int, Output]] = {}
    for output in filter(time_spans.has_included_rows, expired_outputs):
        first_time, series_name = (
            (time_spans.get_bounds(output) or (0, 0))[0],
            series_by_file[output.file],
        )
        if (
            series_name not in newest_expired_by_series
            or first_time > newest_expired_by_series[series_name][0]
        ):
            newest_expired_by_series[series_name] = first_time, output
    updated_outputs = []
    for output in live_outputs:
        time_bounds, newest_entry = (
            time_spans.get_bounds(output),
            newest_expired_by_series.get(series_by_file[output.input_files[0]]),
        )
        is_late = bool(time_bounds and newest_entry and time_bounds[1] < newest_entry[0])
        if (
            newest_entry
            and is_late
            and output.is_current
            and not (output.previous or output.metadata).is_late
        ):
            day_text = format_day(time_spans.get_days(newest_entry[1]).start)
            raise FeaturelabError(
                f"the input of {newest_entry[1].file}, with rows of {day_text}, is absent, but the "
                f"older {output.input_files[0]} exists. Restore it, or exclude the day with "
                "--skip-dates"
            )
        updated_outputs.append(replace(output, metadata=output.metadata._replace(is_late=is_late)))
    return updated_outputs


def _assign_input_series(outputs: Sequence[Output]) -> dict[Location, str]:
    """Return the series name of each input file of `outputs`.

    For a mirror, the series are derived from the output paths, since the path of an expired input
    file is unavailable.
    """
    paths_by_input = {
        input_file: output.file if output.metadata.input_digest else input_file
        for output in outputs
        for input_file in output.input_files
    }
    series_by_file = assign_series(paths_by_input.values())
    return {input_file: series_by_file[path] for input_file, path in paths_by_input.items()}


def _select_outputs_from_date(
    outputs: list[Output], time_spans: _TimeSpans, start_date: dt.date
) -> list[Output]:
    if not outputs[0].metadata.input_digest:
        raise FeaturelabError(
            "--start-date requires a directory as the output, not a single file "
            f"({outputs[0].file})"
        )
    start_day = to_epoch_day(start_date)
    selected_outputs = [
        output for output in outputs if time_spans.get_days(output).start >= start_day
    ]
    if not selected_outputs:
        raise FeaturelabError(f"no input file starts on or after --start-date {start_date}")
    return selected_outputs


def _select_pending_outputs(
    outputs: list[Output],
    backfilled_files: BackfilledFiles,
    skipped_days: tuple[int, ...],
    recorded_days: set[int],
) -> list[Output]:
    """Return the `outputs` whose input or features have changed, with updated metadata."""
    pending_outputs = []
    for output_index, output in enumerate(outputs):
        backfill_digest = backfilled_files.compute_digest(output.input_files[0])
        if backfill_digest is None:
            if output.is_pending:
                backfilled_files.result.require_complete_history(
                    "or pass --start-date to use the earlier files only as history"
                )
            continue
        must_record = output_index == 0 and recorded_days != set(skipped_days)
        if (
            output.is_pending
            or must_record
            or backfill_digest != (output.previous or output.metadata).backfill_digest
        ):
            metadata = output.metadata._replace(
                backfill_digest=backfill_digest, skipped_days=skipped_days
            )
            pending_outputs.append(replace(output, metadata=metadata))
    return pending_outputs
