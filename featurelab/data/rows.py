"""Row filtering, split assignment and target parsing for a run."""

import logging
from dataclasses import dataclass

import numpy as np
import polars as pl

from featurelab.data.base_scores import read_scores, recalibrate_scores
from featurelab.data.dataset import Dataset
from featurelab.data.duplicates import ALLOW_DUPLICATES_HINT, find_duplicate_rows
from featurelab.data.profile import Profiler
from featurelab.data.sources import Source
from featurelab.data.splits import (
    EXCLUDED,
    TRAIN,
    assign_splits,
    describe_inferred_split,
    describe_random_split,
    validate_class_counts,
)
from featurelab.data.target_columns import read_groups, read_weights
from featurelab.data.targets import Targets
from featurelab.data.text_table import TextTable
from featurelab.data.time_inference import InferredTime, infer_time
from featurelab.data.times import DAY, compute_literal_days, read_times
from featurelab.errors import FeaturelabError
from featurelab.io.partitions import to_epoch_day
from featurelab.settings import Settings
from featurelab.spec.time_zones import compute_local_days, convert_utc_to_local


@dataclass(frozen=True)
class PreparedRows:
    splits: np.ndarray
    times: np.ndarray | None  # of --time, or of `inferred_time`
    targets: pl.DataFrame  # label; and if set, weight, day, group, within, base and base_bin
    profiler: Profiler
    notes: list[str]  # for the user
    is_included: np.ndarray  # boolean mask of the rows in the run's time window, sampled or not
    inferred_time: InferredTime | None


def read_rows(
    table: TextTable, source: Source, features: list[str], settings: Settings, search_only: bool
) -> PreparedRows:
    time_column = settings.time
    if time_column:
        event_times = read_times(
            table.read_text(time_column), time_column, settings.time_format, settings.time_zone
        )
        local_times = convert_utc_to_local(event_times, settings.time_zone)
        local_days = (local_times // DAY).astype(np.int32)
        is_included = _compute_window_mask(table.input_splits, event_times, local_days, settings)
        if settings.skip_dates:
            _warn_if_dates_differ(
                compute_literal_days(table.read_text(time_column), event_times, settings),
                local_days,
                settings,
            )
    else:  # excluded partitions were not read
        event_times, local_times, local_days, is_included = (
            None,
            None,
            table.get_row_days(),
            np.ones(len(table.input_splits), bool),
        )

    def read_column(name: str) -> pl.Series:
        """Return column `name` as text.

        Excluded rows may be null, so their values are replaced with that of an included row.
        """
        text = table.read_text(name)
        return (
            text
            if is_included.all()
            else text.set(pl.Series(~is_included), text[int(is_included.argmax())])
        )

    objective, label_column = Dataset.objective, str(settings.label)
    labels = objective.parse_labels(read_column(label_column), label_column, settings.positive)
    groups = read_groups(table.read_text(settings.group)) if settings.group else None
    input_splits = np.where(is_included, table.input_splits, EXCLUDED).astype(np.int8)
    duplicate_indices = find_duplicate_rows(table, features, input_splits, labels, settings)
    input_splits[duplicate_indices] = EXCLUDED
    notes = (
        [f"Excluded {len(duplicate_indices):,} duplicate rows; {ALLOW_DUPLICATES_HINT}."]
        if len(duplicate_indices)
        else []
    )
    if settings.sample:
        shuffled_indices = np.random.default_rng([settings.seed, 1]).permutation(
            np.flatnonzero(input_splits == TRAIN)
        )
        input_splits[shuffled_indices[settings.sample :]] = EXCLUDED
    inferred_time = None if time_column else infer_time(table, source, features, settings)
    if inferred_time:
        event_times = inferred_time.fill_missing(table.input_splits)
    splits = assign_splits(
        input_splits, labels, event_times, groups, settings.seed, search_only, bool(inferred_time)
    )
    hint = ""
    if inferred_time and event_times is not None:
        notes.append(describe_inferred_split(splits, event_times, inferred_time.title))
        if groups is not None:
            notes.append("A --group may span the splits; --split random keeps it in one split.")
        hint = f". The rows are split by {inferred_time.title}; --split random stratifies them"
    elif not time_column and ((splits != input_splits) & (input_splits == TRAIN)).any():
        notes.append(describe_random_split(settings.group, settings.split == "random"))
    validate_class_counts(splits, labels, search_only, hint)

    weights = (
        read_weights(read_column(settings.weight), settings.weight) if settings.weight else None
    )
    if weights is not None:
        weights = weights / weights[splits == TRAIN].mean()
    row_days = None if event_times is None else compute_local_days(event_times, settings.time_zone)
    target_columns = {"label": labels, "weight": weights, "day": row_days, "group": groups}
    if settings.auc_within:
        target_columns["within"] = read_groups(table.read_text(settings.auc_within))
    target_frame = pl.DataFrame(
        {
            name: column_values
            for name, column_values in target_columns.items()
            if column_values is not None
        }
    )
    if name := settings.base_score:
        weights = np.ones(len(labels)) if weights is None else weights
        base_scores = read_scores(read_column(name), name, objective)
        targets = Targets(labels, weights, objective=objective)
        target_frame = target_frame.hstack(
            recalibrate_scores(base_scores, targets, splits == TRAIN, name)
        )
    profiler = Profiler(is_included, labels, local_days, local_times)
    return PreparedRows(
        splits, event_times, target_frame, profiler, notes, is_included, inferred_time
    )


def _compute_window_mask(
    input_splits: np.ndarray, times: np.ndarray, days: np.ndarray, settings: Settings
) -> np.ndarray:
    """Return a mask of the rows in the time window of `settings`, by their `times` and `days`.

    The window is defined by --skip-hours, --skip-dates and --last-days.
    """
    is_included = np.ones(len(input_splits), bool)
    if settings.skip_hours:
        is_included &= times <= times.max() - 3600 * settings.skip_hours
    is_included &= ~np.isin(days, list(map(to_epoch_day, settings.skip_dates)))
    if not (is_training := is_included & (input_splits == TRAIN)).any():
        raise FeaturelabError(
            "--skip-hours and --skip-dates leave no rows; skip fewer hours or dates than "
            f"--skip-hours {settings.skip_hours} and "
            f"--skip-dates {','.join(map(str, settings.skip_dates))!r}"
        )
    if settings.last_days:
        is_included &= (input_splits != TRAIN) | (
            days > days[is_training].max() - settings.last_days
        )
    return is_included


def _warn_if_dates_differ(literal_days: np.ndarray, days: np.ndarray, settings: Settings) -> None:
    skipped_days = list(map(to_epoch_day, settings.skip_dates))
    is_skipped_by_text, is_skipped_by_zone = (
        np.isin(literal_days, skipped_days),
        np.isin(days, skipped_days),
    )
    if (is_skipped_by_text != is_skipped_by_zone).any():
        logging.getLogger(__name__).warning(
            f"Days end at midnight in {settings.time_zone}, but {settings.time!r} is written with "
            f"another offset. So --skip-dates keeps "
            f"{(is_skipped_by_text & ~is_skipped_by_zone).sum():,} rows written with those dates, "
            f"and excludes {(is_skipped_by_zone & ~is_skipped_by_text).sum():,} written with "
            "others. To filter by the written dates, set --time-zone to the log's time zone."
        )
