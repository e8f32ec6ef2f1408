"""Serialize the history metadata in spec.json that serving a spec does not need.

It is stored under `source`, where every format allows additional keys.
"""

import datetime as dt
from dataclasses import replace
from typing import Annotated, Any

import polars as pl
from pydantic import BaseModel, ConfigDict, Field

from featurelab.io.partitions import to_epoch_day
from featurelab.spec.scalars import LATEST_TIME
from featurelab.spec.state.calendar import format_day
from featurelab.spec.state.history import History, RemovedKeys
from featurelab.spec.state.profiles import Profile

STATE_KEY = "history_state"
Fraction = Annotated[float, Field(ge=0)]


class _State(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    # Each day's row count, label rate and missing fractions.
    days: dict[dt.date, tuple[Annotated[float, Field(gt=0)], Fraction, dict[str, Fraction]]]
    skipped_days: list[dt.date]
    duplicate_days: list[dt.date] = []
    max_label_delay: int = Field(ge=0, lt=LATEST_TIME)
    revision: int = Field(ge=0, lt=LATEST_TIME)
    removed_keys: dict[str, RemovedKeys] = {}


def serialize_state(history: History) -> dict[str, Any]:
    return {
        "days": {
            format_day(day): [
                profile.row_count,
                profile.label_rate,
                dict(profile.missing_fractions),
            ]
            for day, profile in history.day_profiles.items()
        },
        "skipped_days": list(map(format_day, history.skipped_days)),
        "duplicate_days": list(map(format_day, history.duplicate_days)),
        "max_label_delay": history.max_label_delay,
        "revision": history.revision,
        "removed_keys": history.removed_keys,
    }


def restore_state(history: History, entry: dict[str, Any] | None) -> History:
    """Return `history` updated from `entry`, which is None in specs from earlier releases."""
    if entry is None:
        return replace(history, day_profiles=_estimate_day_profiles(history))
    state = _State.model_validate(entry)
    return replace(
        history,
        day_profiles={
            to_epoch_day(date): Profile(*profile_values)
            for date, profile_values in state.days.items()
        },
        skipped_days=tuple(map(to_epoch_day, state.skipped_days)),
        duplicate_days=tuple(map(to_epoch_day, state.duplicate_days)),
        max_label_delay=state.max_label_delay,
        revision=state.revision,
        removed_keys=state.removed_keys,
    )


def _estimate_day_profiles(history: History) -> dict[int, Profile]:
    """Return each day's profile, estimated from the time buckets and counts of `history`.

    This is for format 2 states, which store no profiles.
    """
    if not history.period_aggregates or history.time_buckets.is_empty():
        return {}
    aggregate_tables = history.period_aggregates.values()
    period_counts = pl.concat(
        table.select("period", "rows", "clicks") for table in aggregate_tables
    )
    period_rates = period_counts.group_by("period").agg(rate=pl.sum("clicks") / pl.sum("rows"))
    calendar = history.calendar
    time_buckets = calendar.add_day_column(history.time_buckets).join(
        period_rates, on="period", how="left"
    )
    weighted_rate = (pl.col("rows") * pl.col("rate").fill_null(strategy="mean")).sum() / pl.sum(
        "rows"
    )
    day_totals = (
        time_buckets.group_by("day")
        .agg(pl.sum("rows"), rate=weighted_rate.round(6).fill_null(0))
        .sort("day")
    )
    # The buckets may contain only the end of their first day.
    if first_period := history.time_buckets["period"][0]:
        day_totals = day_totals.filter(
            pl.col("day") > calendar.get_day(calendar.get_cutoff(first_period) - 1)
        )
    return {
        day: Profile(float(row_count), day_rate) for day, row_count, day_rate in day_totals.rows()
    }
