"""Compute and compare profiles: the summary statistics of a set of rows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

ROW_COUNT, LABEL_RATE = "the row count", "the label rate"
DUPLICATED_ROWS = "the row count, with every row repeated,"
# At a tolerance of 1: twice or half the rows, 1.5 times the rate, and 10 percentage points.
MAX_ROW_INCREASE, MAX_RATE_INCREASE, MAX_MISSING_DIFFERENCE = 1.0, 0.5, 0.1
MAX_DUPLICATED_ROW_INCREASE = 0.4  # an exact doubling would be within MAX_ROW_INCREASE
UNCLOSED_TOLERANCE_FACTOR = 4  # rates vary by the hour, and the newest labels may be incomplete
MIN_Z_SCORE = 5
MIN_SLOPE_COUNT = 3


@dataclass(frozen=True)
class Profile:
    row_count: float  # the sum of the weights, in a weighted log
    label_rate: float
    missing_fractions: Mapping[str, float] = field(default_factory=dict)  # fraction, by column
    is_partial: bool = False  # the log starts or ends within the day, so it may have few rows
    is_closed: bool = True  # the cutoff has passed the end of the day
    is_duplicated: bool = False  # every row occurs twice or more


@dataclass(frozen=True)
class Difference:
    statistic: str
    column: str | None = None  # for a missing fraction


def compare_profiles(
    actual: Profile, expected: Profile, tolerance: float, min_z_score: float = MIN_Z_SCORE
) -> dict[Difference, str]:
    """Return the statistics in which `actual` differs from `expected`, with formatted values.

    A difference must exceed both `tolerance` and `min_z_score`.
    """

    def exceeds_ratio(actual_value: float, expected_value: float, max_increase: float) -> bool:
        return max(actual_value, expected_value) > (1 + max_increase) * min(
            actual_value, expected_value
        )

    def is_significant(actual_value: float, expected_value: float) -> bool:
        pooled_rate, inverse_count_sum = (
            min((actual_value + expected_value) / 2, 0.99),
            1 / actual.row_count + 1 / expected.row_count,
        )
        return (actual_value - expected_value) ** 2 > min_z_score**2 * pooled_rate * (
            1 - pooled_rate
        ) * inverse_count_sum

    differences, row_difference = {}, actual.row_count - expected.row_count
    if row_difference**2 > min_z_score**2 * max(actual.row_count, expected.row_count):
        row_counts = max(actual.row_count, 1), expected.row_count
        formatted_values = f"{actual.row_count:,.0f}, expected {expected.row_count:,.0f}"
        may_differ = actual.is_partial and row_difference < 0
        if not may_differ and exceeds_ratio(*row_counts, MAX_ROW_INCREASE * tolerance):
            differences[Difference(ROW_COUNT)] = formatted_values
        is_inflated = actual.is_duplicated and row_difference > 0
        if is_inflated and exceeds_ratio(*row_counts, MAX_DUPLICATED_ROW_INCREASE * tolerance):
            differences[Difference(DUPLICATED_ROWS)] = formatted_values
    if not actual.row_count:
        return differences
    if not actual.is_closed:
        tolerance *= UNCLOSED_TOLERANCE_FACTOR
    label_rates = actual.label_rate, expected.label_rate
    # A floor on the rates, so that a large tolerance accepts a rate of 0.
    min_rate = 0.5 / max(actual.row_count, expected.row_count)
    actual_value, expected_value = (max(rate, min_rate) for rate in label_rates)
    if exceeds_ratio(
        actual_value, expected_value, MAX_RATE_INCREASE * tolerance
    ) and is_significant(*label_rates):
        differences[Difference(LABEL_RATE)] = "{:.2%}, expected {:.2%}".format(*label_rates)
    for column in sorted({*actual.missing_fractions, *expected.missing_fractions}):
        actual_value, expected_value = (
            actual.missing_fractions.get(column, 0),
            expected.missing_fractions.get(column, 0),
        )
        if abs(
            actual_value - expected_value
        ) > MAX_MISSING_DIFFERENCE * tolerance and is_significant(actual_value, expected_value):
            difference = Difference(f"the missing fraction of {column!r}", column)
            differences[difference] = f"{actual_value:.0%}, expected {expected_value:.0%}"
    return differences


def compare_with_baselines(
    actual: Profile, baselines: Sequence[Profile], tolerance: float
) -> dict[Difference, str]:
    """Return the statistics in which `actual` differs from every one of `baselines`.

    The formatted values refer to `baselines[0]`.
    """
    differences = compare_profiles(actual, baselines[0], tolerance)
    for baseline in baselines[1:]:
        if not differences:
            break
        other_differences = compare_profiles(actual, baseline, tolerance)
        differences = {
            difference: formatted_values
            for difference, formatted_values in differences.items()
            if difference in other_differences
        }
    return differences


def estimate_growth(profiles: Mapping[int, Profile], pairs: Iterable[tuple[int, int]]) -> float:
    """Return the median daily slope of `ln(row_count)` in `profiles` over the day `pairs`.

    The result is 0 if there are fewer than MIN_SLOPE_COUNT pairs.
    """
    growth_rates = [
        math.log(profiles[second_day].row_count / profiles[first_day].row_count)
        / (second_day - first_day)
        for first_day, second_day in pairs
    ]
    return median(growth_rates) if len(growth_rates) >= MIN_SLOPE_COUNT else 0


def extrapolate_median(
    peer_profiles: Mapping[int, Profile], index: int, growth: float = 0
) -> Profile:
    """Return the median of `peer_profiles`, extrapolated to the day `index`.

    `growth` is the exponential growth rate of the row count per day.
    """
    profiles = peer_profiles.values()
    columns = {column for profile in profiles for column in profile.missing_fractions}
    return Profile(
        # An invalid date can be decades away, where the exponential would overflow.
        median(
            profile.row_count * math.exp(min(max(growth * (index - peer_index), -20), 20))
            for peer_index, profile in peer_profiles.items()
        ),
        median(profile.label_rate for profile in profiles),
        {
            column: median(
                peer_profile.missing_fractions.get(column, 0) for peer_profile in profiles
            )
            for column in columns
        },
    )
