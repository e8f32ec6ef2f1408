"""Compute the profile of each day from the merged buckets of a state and a log."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from featurelab.spec.state.merge import MergePlan
from featurelab.spec.state.profiles import Profile
from featurelab.spec.state.time_buckets import MISSING_PREFIX

DECIMALS = 6


def merge_day_profiles(plan: MergePlan) -> dict[int, Profile]:
    """Return the profile of each non-empty day after the merge that `plan` describes.

    If only some of a day's stored buckets are retained, its stored profile is weighted by their
    fraction of the stored rows.
    """
    calendar, stored_profiles = plan.calendar, plan.history.day_profiles
    log_profiles, added_profiles = (
        _profile_days(plan.log_buckets),
        _profile_days(plan.added_buckets),
    )
    state_row_counts, retained_row_counts = (
        dict(time_buckets.group_by("day").agg(pl.sum("rows")).rows())
        for time_buckets in (plan.state_buckets, plan.retained_buckets)
    )
    # The state's buckets may cover this day only partially, and cover no earlier day.
    oldest_day = calendar.get_day(calendar.get_cutoff(plan.oldest_period) - 1)
    first_day = calendar.get_day(calendar.get_cutoff(plan.first_complete_period) - 1) + 1
    if plan.is_from_origin:
        first_day = calendar.get_day(calendar.origin)
    profiles = {}
    for day in sorted({*stored_profiles, *log_profiles} - set(calendar.skipped_days)):
        if day in stored_profiles and day <= oldest_day:
            is_replaced = day in log_profiles and first_day <= day < calendar.get_day(plan.end)
            profiles[day] = log_profiles[day] if is_replaced else stored_profiles[day]
            continue
        components = [(added_profiles[day], 1.0)] if day in added_profiles else []
        if day in stored_profiles and day in retained_row_counts:
            components.append(
                (stored_profiles[day], retained_row_counts[day] / state_row_counts[day])
            )
        if components:
            profiles[day] = _combine_profiles(components)
    return profiles


def _profile_days(buckets: pl.DataFrame) -> dict[int, Profile]:
    day_totals = buckets.drop("slot", "period", "is_new", "checksum").group_by("day").sum()
    return {
        row["day"]: Profile(
            row["weight"],
            row["positives"] / row["weight"],
            {
                name.removeprefix(MISSING_PREFIX): weight / row["weight"]
                for name, weight in row.items()
                if name.startswith(MISSING_PREFIX) and weight
            },
        )
        for row in day_totals.filter(pl.col("rows") > 0).iter_rows(named=True)
    }


def _combine_profiles(components: list[tuple[Profile, float]]) -> Profile:
    """Return the combined profile of `components`, which are (profile, row fraction) pairs."""
    component_weights = [profile.row_count * row_fraction for profile, row_fraction in components]

    def compute_weighted_mean(values: list[float]) -> float:
        return round(float(np.average(values, weights=component_weights)), DECIMALS)

    columns = sorted({column for profile, _ in components for column in profile.missing_fractions})
    missing_fractions: Mapping[str, float] = {
        column: compute_weighted_mean(
            [profile.missing_fractions.get(column, 0) for profile, _ in components]
        )
        for column in columns
    }
    label_rate = compute_weighted_mean([profile.label_rate for profile, _ in components])
    return Profile(round(sum(component_weights), DECIMALS), label_rate, missing_fractions)
