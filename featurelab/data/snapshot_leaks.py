"""Detect a column that was populated from the log's labels, e.g. by a join to a current table.

Such a snapshot and a point-in-time history may predict the label equally well. The difference is
that a snapshot contains the row's own value for the rows of one label, especially for the latest
rows.
"""

from dataclasses import dataclass, replace

import numpy as np

MAX_MISS_RATIO = 0.03  # observed / expected count of recorded rows that are not members
MISS_COUNT_MARGIN = 2  # added to the observed count, so that a small sample is not significant
MAX_MEMBER_POSITIVE_RATE = 0.9  # the positive rate that members are assumed to have at most
MAX_BASE_RATE = 0.8  # with a higher rate among other rows, members are positive anyway
MAX_UNMATCHED_RATIO, MIN_EXPECTED_UNMATCHED = 0.1, 20
FINAL_PERIOD_FRACTION = 0.15  # of the rows, compared with the earlier half
MIN_TREND_Z, MIN_TREND_ODDS_RATIO = 4.5, 3
FINAL_ROW_COUNT, MAX_FINAL_MISS_RATIO = 30, 0.15


@dataclass(frozen=True)
class Memberships:
    """The per-row results of testing whether a list column contains a scalar column's value."""

    is_member: np.ndarray
    labels: np.ndarray
    list_ids: np.ndarray
    value_ids: np.ndarray
    is_time_ordered: bool  # else the arrays are in the input's order
    recorded_label: int = 1  # of the rows whose values the lists are suspected to record

    @property
    def is_recorded(self) -> np.ndarray:
        return self.labels == self.recorded_label


def find_snapshot_evidence(memberships: Memberships) -> str | None:
    """Return a message with the evidence that `memberships` comes from a snapshot, or None."""
    for label, class_name in ((1, "positive"), (0, "negative")):
        memberships = replace(memberships, recorded_label=label)
        if _contains_all_selected_rows(
            memberships, memberships.is_recorded, ~memberships.is_recorded
        ):
            return f"nearly every {class_name} row matches"
        if _contains_last_rows(memberships):
            return f"the last {class_name} row of nearly every list matches"
        if _contains_only_recorded_values(memberships):
            return f"nearly every matching value has a {class_name} row in the log"
        if _predicts_latest_rows(memberships) and (
            memberships.is_time_ordered or _ends_with_members(memberships)
        ):
            return "a match predicts the latest rows far better than the earlier ones"
    return None


def _contains_all_selected_rows(
    memberships: Memberships, is_selected: np.ndarray, is_control: np.ndarray
) -> bool:
    """Return whether nearly all `is_selected` rows are members, unlike the `is_control` rows."""
    expected_count = is_selected.sum() * np.mean(~memberships.is_member[is_control])
    miss_count = np.count_nonzero(is_selected & ~memberships.is_member)
    return bool(miss_count + MISS_COUNT_MARGIN <= MAX_MISS_RATIO * expected_count)


def _find_last_rows(memberships: Memberships, is_included: np.ndarray | bool = True) -> np.ndarray:
    """Return the index of the last `is_included` row of each list in `memberships`, or -1."""
    last_row_indices = np.full(int(memberships.list_ids.max()) + 1, -1)
    np.maximum.at(
        last_row_indices,
        memberships.list_ids,
        np.where(is_included, np.arange(len(memberships.list_ids)), -1),
    )
    return last_row_indices


def _contains_last_rows(memberships: Memberships) -> bool:
    """Return whether each list in `memberships` contains the value of its last recorded row.

    Only lists that occur again after that row are tested, because the row may modify a
    point-in-time list, e.g. a purchase modifies a cart. The last rows of the other label are a
    control, since a sorted input may end with member rows only.
    """
    last_row_indices = _find_last_rows(memberships, memberships.is_recorded)
    last_row_indices = last_row_indices[
        (last_row_indices >= 0) & (last_row_indices < _find_last_rows(memberships))
    ]
    is_selected, is_control = np.zeros((2, len(memberships.list_ids)), bool)
    is_selected[last_row_indices] = True
    control_indices = _find_last_rows(memberships, ~memberships.is_recorded)
    is_control[control_indices[control_indices >= 0]] = True
    return all(
        _contains_all_selected_rows(memberships, is_selected, control_mask)
        for control_mask in (~memberships.is_recorded, is_control)
    )


def _contains_only_recorded_values(memberships: Memberships) -> bool:
    """Return whether nearly every (list, member) pair in `memberships` has a recorded row.

    The number of pairs without a recorded row is compared with its expected value. The pair of each
    list's last row is excluded, since that row may have modified the list.
    """
    last_value_ids = memberships.value_ids[_find_last_rows(memberships)]
    is_included = memberships.value_ids != last_value_ids[memberships.list_ids]
    is_member = memberships.is_member & is_included
    if not is_member.any():
        return False
    list_ids, value_ids = (
        ids[is_member].astype(np.int64) for ids in (memberships.list_ids, memberships.value_ids)
    )
    pair_keys = list_ids << 32 | value_ids
    _, pair_ids, row_counts = np.unique(pair_keys, return_inverse=True, return_counts=True)
    is_recorded = memberships.is_recorded[is_member]
    unmatched_count = np.count_nonzero(np.bincount(pair_ids, is_recorded) == 0)
    recorded_rate, other_labels = (
        is_recorded.mean(),
        memberships.labels[is_included & ~memberships.is_member],
    )
    if (
        memberships.recorded_label
    ):  # without a leak, members may all be negative, as purchased items are
        if other_labels.sum() >= MAX_BASE_RATE * len(other_labels):
            return False
        recorded_rate = min(recorded_rate, MAX_MEMBER_POSITIVE_RATE)
    expected_count = np.sum((1 - recorded_rate) ** row_counts)
    return bool(
        expected_count >= MIN_EXPECTED_UNMATCHED
        and unmatched_count <= MAX_UNMATCHED_RATIO * expected_count
    )


def _predicts_latest_rows(memberships: Memberships) -> bool:
    """Return whether the odds ratio of membership increases in the last rows of `memberships`.

    The last `FINAL_PERIOD_FRACTION` of the rows is compared with the first half. An increase
    implies a leak.
    """
    contingency_indices = 2 * memberships.is_member + memberships.is_recorded
    first_half_counts, final_period_counts = (
        np.bincount(period_indices, minlength=4) + 0.5
        for period_indices in (
            contingency_indices[: len(contingency_indices) // 2],
            contingency_indices[round((1 - FINAL_PERIOD_FRACTION) * len(contingency_indices)) :],
        )
    )
    first_half_log_odds, final_period_log_odds = np.log(
        [first_half_counts, final_period_counts]
    ) @ [1, -1, -1, 1]
    standard_error = np.sqrt(np.sum(1 / first_half_counts) + np.sum(1 / final_period_counts))
    log_odds_increase = final_period_log_odds - max(first_half_log_odds, 0)
    return bool(
        log_odds_increase >= max(np.log(MIN_TREND_ODDS_RATIO), MIN_TREND_Z * standard_error)
    )


def _ends_with_members(memberships: Memberships) -> bool:
    """Return whether, in the final rows of `memberships`, only the recorded rows are members.

    A sort by any column may cause a trend in the input order, but not a near-perfect separation.
    """
    recorded_miss_rate, other_miss_rate = (
        np.mean(~memberships.is_member[mask][-FINAL_ROW_COUNT:])
        for mask in (memberships.is_recorded, ~memberships.is_recorded)
    )
    return bool(recorded_miss_rate < MAX_FINAL_MISS_RATIO * other_miss_rate)
