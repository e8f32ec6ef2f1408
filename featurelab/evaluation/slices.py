"""Estimate the gain on slices of the test rows, grouped by day or by a column's values."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from featurelab.data.binning import compute_quantile_edges
from featurelab.data.targets import Targets
from featurelab.evaluation.gains import ScorePair, estimate_gain
from featurelab.evaluation.results import SliceGain
from featurelab.spec.backends.polars import encode_values
from featurelab.spec.ops import Bucketize
from featurelab.spec.state.calendar import format_day
from featurelab.spec.values import convert_to_number

MAX_PERIODS = 31
MAX_VALUES = 12
BIN_COUNT = 5
MIN_INFORMATIVE_ROW_COUNT = 5
Slices = dict[str, np.ndarray]  # a boolean mask for each name


def slice_rows_by_day(days: np.ndarray) -> Slices:
    """Return a row mask per distinct value of `days`, merged into at most MAX_PERIODS ranges."""
    distinct_days = np.unique(days)
    return {
        " to ".join(dict.fromkeys(format_day(int(day)) for day in period_days[[0, -1]])): np.isin(
            days, period_days
        )
        for period_days in np.array_split(distinct_days, min(len(distinct_days), MAX_PERIODS))
    }


def slice_rows_by_value(text_column: pl.Series, is_numeric: bool) -> Slices:
    """Return a row mask per frequent value of `text_column`, or per quantile if `is_numeric`."""
    frequency_table = (
        text_column.alias("value").value_counts().sort("count", "value", descending=[True, False])
    )
    if is_numeric and len(frequency_table) > MAX_VALUES:
        numeric_values = convert_to_number(text_column).to_numpy()
        value_counts = np.unique(numeric_values[np.isfinite(numeric_values)], return_counts=True)
        field = Bucketize.from_column(
            "", tuple(compute_quantile_edges(*value_counts, BIN_COUNT).tolist())
        )
        codes = encode_values(field, text_column).to_numpy()
        return {field.list_labels()[code]: codes == code for code in np.unique(codes)}
    mask_by_value = {
        "(missing)" if value is None else value: text_column.eq_missing(value).to_numpy()
        for value in frequency_table["value"][:MAX_VALUES]
    }
    other_mask = ~np.any(list(mask_by_value.values()), 0)
    return mask_by_value | ({"(other)": other_mask} if other_mask.any() else {})


def estimate_slice_gains(
    targets: Targets, pairs: Sequence[ScorePair], slices: Slices
) -> list[SliceGain]:
    """Return a `SliceGain` of `pairs` for each mask in `slices`.

    `gain` is None for a slice of `targets` with fewer than MIN_INFORMATIVE_ROW_COUNT informative
    rows.
    """
    slice_gains = []
    for slice_name, row_mask in slices.items():
        slice_targets, gain = targets[row_mask], None
        if slice_targets.count_informative_rows() >= MIN_INFORMATIVE_ROW_COUNT:
            slice_pairs = [
                (
                    [seed_scores[row_mask] for seed_scores in old_scores],
                    [seed_scores[row_mask] for seed_scores in new_scores],
                )
                for old_scores, new_scores in pairs
            ]
            gain = estimate_gain(slice_targets, slice_pairs)
        slice_gains.append(SliceGain(value=slice_name, rows=len(slice_targets), gain=gain))
    return slice_gains
