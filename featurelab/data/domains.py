"""Determine whether two columns share a value domain, such as item ids."""

import re

import numpy as np
import polars as pl

from featurelab.data.inference import ID_NAME
from featurelab.spec.values import convert_to_number

MIN_OVERLAP = 0.1  # the Jaccard index of the distinct values
MIN_OVERLAP_RATIO = 2  # observed / expected intersection size, for independent integers
MIN_RANGE_OVERLAP = 0.9
MIN_LARGE_DOMAIN_SIZE = 100  # smaller codes often have equal ranges by coincidence
MIN_EFFECT_Z, MIN_ODDS_RATIO, MIN_EFFECT_VALUE_COUNT = 4.5, 1.5, 3
GENERIC_WORDS = {"id", "ids", "list", "seq", "num", "count", "type", "feat", "feature", "last"}


def compute_overlap(values: pl.Series, other_values: pl.Series) -> float:
    """Return the Jaccard index of `values` and `other_values`, which have no duplicates."""
    intersection_size = int(values.is_in(other_values.implode()).sum())
    return intersection_size / (len(values) + len(other_values) - intersection_size)


def has_same_domain(
    list_name: str, elements: pl.Series, column_name: str, values: pl.Series
) -> bool:
    """Return whether the distinct `elements` and `values` overlap significantly.

    Unrelated integer codes also overlap, so dense integers additionally require a common word in
    `list_name` and `column_name`, or an equal range.
    """
    shared_numbers = convert_to_number(elements.filter(elements.is_in(values.implode())))
    if 2 * (shared_numbers % 1 == 0).sum() <= len(shared_numbers):
        return True
    if _split_words(list_name) & _split_words(column_name):
        return True
    element_numbers, value_numbers = (
        convert_to_number(series).drop_nulls().drop_nans().to_numpy()
        for series in (elements, values)
    )
    range_minimums, range_maximums = (
        sorted([element_numbers.min(), value_numbers.min()]),
        sorted([element_numbers.max(), value_numbers.max()]),
    )
    shared_width = range_maximums[0] - range_minimums[1] + 1
    if shared_width >= MIN_RANGE_OVERLAP * (range_maximums[1] - range_minimums[0] + 1) and (
        len(shared_numbers) >= MIN_LARGE_DOMAIN_SIZE or ID_NAME.search(column_name)
    ):
        return True
    return len(shared_numbers) >= MIN_OVERLAP_RATIO * _compute_expected_overlap(
        element_numbers, value_numbers
    )


def _split_words(column_name: str) -> set[str]:
    words = re.findall("[a-z]{3,}", re.sub("(?<=[a-z])(?=[A-Z])", "_", column_name).lower())
    return {re.sub("(ies|y|s)$", "", word) for word in words if word not in GENERIC_WORDS}


def _compute_expected_overlap(element_numbers: np.ndarray, value_numbers: np.ndarray) -> float:
    """Return the expected intersection size of `element_numbers` and `value_numbers`.

    The size is estimated with `element_numbers` shifted by one. The shift preserves the local
    density of both sets, which is highest among small integers.
    """
    return (
        float(np.mean([np.isin(element_numbers + shift, value_numbers).sum() for shift in (-1, 1)]))
        + 1
    )


def has_membership_effect(is_member: np.ndarray, value_ids: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether `is_member` predicts `labels` among rows with equal `value_ids`.

    This is the Mantel-Haenszel test. Its variance is also estimated across the values, since the
    main effects of a few elements would otherwise be mistaken for an effect of membership.
    """
    row_counts = np.bincount(value_ids).clip(1)
    member_rates, label_rates = (
        np.bincount(value_ids, indicators) / row_counts for indicators in (is_member, labels)
    )
    excess_positive_counts = (
        np.bincount(value_ids, is_member * labels) - row_counts * member_rates * label_rates
    )
    variances = row_counts * member_rates * (1 - member_rates) * label_rates * (1 - label_rates)
    if variances.sum() ** 2 <= MIN_EFFECT_VALUE_COUNT * (variances @ variances):
        return False  # a few values have nearly all the weight
    log_odds_ratio = excess_positive_counts.sum() / variances.sum()  # Peto's estimate
    weights = variances / variances.sum()
    residuals = excess_positive_counts - log_odds_ratio * variances
    between_variance = np.sum(residuals**2 / (1 - weights) ** 2)
    standard_error = max(variances.sum(), between_variance) ** 0.5
    return bool(
        abs(log_odds_ratio) >= np.log(MIN_ODDS_RATIO)
        and abs(excess_positive_counts.sum()) >= MIN_EFFECT_Z * standard_error
    )
