"""Read new labelled rows, and refresh a fitted spec with them."""

import datetime as dt
import logging
import math
import shlex
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from featurelab.batch.apply import get_fitted_layout
from featurelab.batch.log_files import LogFileReader, find_max_label_delay
from featurelab.data.float_precision import validate_source_floats
from featurelab.data.sources import Source, select_files
from featurelab.data.splits import TRAIN
from featurelab.data.target_columns import read_weights
from featurelab.data.text_table import TextTable
from featurelab.data.times import read_times
from featurelab.errors import FeaturelabError
from featurelab.io.files import TableReader, require_columns
from featurelab.io.listing import list_data_files
from featurelab.io.locations import Location, list_files, parse_location
from featurelab.io.partitions import assign_series
from featurelab.objectives.binary import BINARY
from featurelab.settings import Settings
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.ops import BucketizeTime
from featurelab.spec.scalars import DAY
from featurelab.spec.state.calendar import Dates, format_day, parse_days
from featurelab.spec.state.completeness import CheckOptions
from featurelab.spec.state.features import list_value_columns
from featurelab.spec.state.history import STALE_PERIODS
from featurelab.spec.state.refresh import refresh_state
from featurelab.spec.time_zones import compute_local_days
from featurelab.spec.values import get_text_converter

REGISTER_TIMEOUT_SECONDS = 300
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RefreshOutcome:
    old_spec: CrossSpec
    new_spec: CrossSpec
    dropped_key_counts: dict[str, int]  # by cross: the count of new keys that exceeded its capacity
    spec_location: str  # the path or models:/ URI of the new spec


def refresh_and_save_spec(
    spec: str,
    data: Location,
    last_days: int | None,
    out: str | None = None,
    name: str | None = None,
    jump_tolerance: float = 1,
    skip_dates: Dates = (),
    charset: str | None = None,
) -> RefreshOutcome:
    """Refresh `spec` with `data`, save the result in `out`, and register the result as `name`.

    If `out` and `name` are None, `spec` must be a models:/ URI, whose model name is used. Return
    the `RefreshOutcome`.
    """
    if out and list_files(parse_location(out)):
        raise FeaturelabError(f"{out} is not empty; set --out to a new or empty directory")
    Settings.build(preset="demo", jump_tolerance=jump_tolerance)  # raises unless it is positive
    skipped_days = parse_days(skip_dates)
    if not (out or name or spec.startswith("models:/")):
        raise FeaturelabError(
            f"the refreshed spec has no destination, since {spec} is not a models:/ URI; set --out "
            "to a directory, or --name to a registry name"
        )
    start_time, old_spec = dt.datetime.now().timestamp(), CrossSpec.load(spec)
    if name or not out:
        from featurelab.registry import client, labels, tracking  # imports MLflow

        name = name or client.parse_model_uri(spec)[0]
        Settings.build(preset="demo", name=name)  # raises if the name is invalid for a run
        with client.open_store() as store:
            labels.validate_label(store, name, labels.Label.from_source(old_spec.source))
    new_spec, dropped_key_counts = refresh_spec(
        old_spec, data, last_days, jump_tolerance, skipped_days, charset
    )
    if spec_location := out or "":
        new_spec.save(spec_location)
        log.info(f"Saved spec {new_spec.digest[:12]} to {out}")
    if name:
        parent_name = client.parse_model_uri(spec)[0] if spec.startswith("models:/") else name
        register_spec = partial(
            tracking.register_refreshed_spec,
            name,
            new_spec,
            (parent_name, old_spec.digest),
            start_time,
        )
        model_version, is_champion = client.retry_with_backoff(
            register_spec, REGISTER_TIMEOUT_SECONDS
        )
        spec_location = f"models:/{name}/{model_version}"
        if new_spec.history:
            champion_note = ", the champion" if is_champion else ""
            log.info(f"Registered the spec as {spec_location}{champion_note}.")
        else:
            log.info(
                f"Make it the champion with: featurelab promote {shlex.quote(name)} {model_version}"
            )
    return RefreshOutcome(old_spec, new_spec, dropped_key_counts, spec_location)


def refresh_history(
    spec: CrossSpec, input_files: TableReader, tolerance: float, skipped_days: Collection[int]
) -> CrossSpec:
    """Return `spec` with the history state updated from `input_files`, and otherwise unchanged."""
    history, newest_file = spec.history, list(input_files.schemas)[-1]
    assert history
    # Earlier files may date from before a key column was added.
    required_columns = [*spec.history_columns, history.time, spec.source["label"]]
    required_columns += list_value_columns(spec)
    require_columns(required_columns, input_files.schemas[newest_file].names, str(newest_file))
    (reader := LogFileReader(spec)).add_files(input_files, input_files.schemas)
    if (log_rows := reader.build_log(skipped_days)) is None:
        raise FeaturelabError(
            f"--data has no labelled row to aggregate in {newest_file} or an earlier file; "
            "provide labelled rows"
        )
    current_time = dt.datetime.now(dt.UTC).timestamp()
    check_options = CheckOptions(
        tolerance, reader.list_log_files(assign_series(input_files.schemas))
    )
    new_spec = refresh_state(spec, log_rows, check_options, current_time)
    assert new_spec.history
    last_row_time = history.to_datetime(new_spec.history.latest_time)
    log.info(
        f"The history now ends at {new_spec.cutoff}, and its last row is from {last_row_time}."
    )
    if new_spec.digest == spec.digest and new_spec.history.time_buckets.equals(
        history.time_buckets
    ):
        log.info("Nothing changed, since the state already includes these rows.")
    if history.calendar.get_period(int(current_time)) >= new_spec.history.period + STALE_PERIODS:
        log.warning("The history is still stale, since the log has no later rows with labels.")
    key_count, max_keys = (
        sum(cross.key_count for cross in new_spec.crosses),
        spec.source.get("max_keys"),
    )
    if max_keys and key_count > max_keys:
        log.warning(
            f"The spec has {key_count:,} keys, above --max-keys {max_keys:,}, since a refresh "
            "does not evict active history keys."
        )
    return new_spec


def refresh_spec(
    spec: CrossSpec,
    data: Location,
    last_days: int | None,
    jump_tolerance: float = 1,
    skipped_days: Collection[int] = (),
    charset: str | None = None,
) -> tuple[CrossSpec, dict[str, int]]:
    """Return `spec` refreshed with `data`, and each cross's count of new keys that exceed capacity.

    The label, weight and time column names are read from `spec.source`. With `last_days`, dated
    partition files before that range are not read.
    """
    layout = replace(get_fitted_layout(spec, charset), keep_blank_rows=False)
    if history := spec.history:
        if last_days and history.label_time:  # older rows may have received their labels
            max_delay = find_max_label_delay(history, TableReader(list_data_files(data), layout))
            last_days += int(max_delay + history.calendar.lag) // DAY + 1
        input_files = TableReader(select_files(data, last_days, history.time), layout)
        new_spec = refresh_history(spec, input_files, jump_tolerance, skipped_days)
        return new_spec, dict.fromkeys(spec.sizes, 0)
    label_column, weight_column, time_column = (
        spec.source[role] for role in ("label", "weight", "time")
    )
    column_names = [
        column_name
        for column_name in (*spec.feature_columns, label_column, weight_column, time_column)
        if column_name
    ]
    layout = replace(layout, expected_columns=column_names)
    skip_dates = [dt.date.fromisoformat(format_day(epoch_day)) for epoch_day in skipped_days]
    with tempfile.TemporaryDirectory(prefix="featurelab-") as temporary_directory:
        source = Source(
            str(data), TRAIN, select_files(data, last_days, time_column, 0, skip_dates), layout
        )
        table = TextTable(
            [source],
            column_names,
            Path(temporary_directory),
            get_text_converter(spec.format_version),
        )
        validate_source_floats([source], table, spec.fields)
        text_frame = pl.DataFrame(
            {column_name: table.read_text(column_name) for column_name in table.names}
        )
    time_zone = spec.source.get("time_zone", "UTC")
    # Reuse the fitted time format: inference from a few new days may be ambiguous.
    fitted_formats = (
        field.parser.time_format for field in spec.fields if isinstance(field, BucketizeTime)
    )
    time_format = next(fitted_formats, spec.source["time_format"])
    event_times = (
        read_times(text_frame[time_column].alias(""), time_column, time_format, time_zone)
        if time_column
        else None
    )
    if event_times is not None:
        local_days = compute_local_days(event_times, time_zone)
        is_included = (local_days > local_days.max() - (last_days or math.inf)) & ~np.isin(
            local_days, list(skipped_days)
        )
        text_frame, event_times = text_frame.filter(is_included), event_times[is_included]
    labels = BINARY.parse_labels(
        text_frame[label_column].alias(""), label_column, spec.source["positive"]
    ).astype(float)
    if len(np.unique(labels)) < 2:
        raise FeaturelabError(
            f"--data {data} has fewer than 2 distinct labels in column {label_column!r}; "
            "provide positive and negative rows"
        )
    weights = (
        read_weights(text_frame[weight_column], weight_column)
        if weight_column
        else np.ones(len(text_frame))
    )
    from featurelab.features.refresh import NewRows, refresh_keys  # history needs no torch

    return refresh_keys(spec, NewRows(text_frame, labels, weights / weights.mean(), event_times))
