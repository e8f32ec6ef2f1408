"""Assign rows to the training, validation, promotion and test splits."""

import itertools

import numpy as np

from featurelab.errors import FeaturelabError

SPLITS = ("train", "valid", "promotion", "test")
TRAIN, VALID, PROMOTION, TEST = range(4)
EXCLUDED = -1
HELD_OUT_FRACTION = 0.15  # for the validation rows, and again for the test rows
PROMOTION_FRACTION = 1 / 3  # of the validation rows
MIN_LATEST_FRACTION, MAX_LATEST_FRACTION = 0.02, 0.75  # of the rows, in a cut by an inferred time
MIN_CLASS_ROWS = 2
RARE_CLASS_ROW_LIMIT = 300  # with fewer of a label, an unstratified split could have too few


def assign_splits(
    input_splits: np.ndarray,
    labels: np.ndarray,
    times: np.ndarray | None,
    groups: np.ndarray | None,
    seed: int,
    search_only: bool,
    is_time_inferred: bool = False,
) -> np.ndarray:
    """Return each row's split index.

    Splits that are absent from `input_splits` are taken from the training rows. With `times`, the
    latest rows are held out, and rows with equal times are in the same split. A random split
    assigns each of `groups` to a single split, and is stratified if a class in `labels` is rare. If
    `is_time_inferred`, a split is random when `times` are too coarse for a chronological split.
    """
    splits = input_splits.copy()
    rng = np.random.default_rng(seed)

    class_counts = np.bincount(labels[input_splits != EXCLUDED], minlength=2)
    is_rare = (labels == class_counts.argmin()) & (class_counts.min() < RARE_CLASS_ROW_LIMIT)
    if groups is not None:  # a group is in the rare stratum if any of its rows is
        is_rare = np.isin(groups, groups[is_rare & (input_splits != EXCLUDED)])

    def sample_stratified(row_indices: np.ndarray, count: int, min_rare_count: int) -> np.ndarray:
        """Return about `count` of `row_indices`, stratified by label.

        The sample has at least `min_rare_count` rows or groups with the rare label.
        """
        if groups is None:
            sort_keys = rng.permutation(len(row_indices))
        else:
            sort_keys = rng.permutation(groups.max() + 1)[groups[row_indices]]
        is_rare_row = is_rare[row_indices]
        rare_count = round(count * is_rare_row.sum() / max(len(row_indices), 1))
        if len(rare_keys := np.unique(sort_keys[is_rare_row])):
            rare_count = max(
                rare_count,
                int(np.count_nonzero(sort_keys[is_rare_row] >= rare_keys[-min_rare_count:][0])),
            )
        strata = (is_rare_row, rare_count), (~is_rare_row, count - rare_count)
        return np.concatenate(
            [
                row_indices[mask][_compute_top_rows_mask(sort_keys[mask], sample_size)]
                for mask, sample_size in strata
            ]
        )

    held_out_count = round(HELD_OUT_FRACTION * np.count_nonzero(input_splits == TRAIN))
    random_splits = [TRAIN]  # the splits between which a group may be moved
    for split in (VALID,) if search_only else (TEST, VALID):
        if not (input_splits == split).any():
            row_indices, min_rare_count = (
                np.flatnonzero(splits == TRAIN),
                MIN_CLASS_ROWS * (2 if split == VALID else 1),
            )
            latest_indices = (
                None
                if times is None
                else row_indices[_compute_top_rows_mask(times[row_indices], held_out_count)]
            )
            if is_time_inferred and latest_indices is not None:
                is_usable = (
                    MIN_LATEST_FRACTION
                    <= len(latest_indices) / len(row_indices)
                    <= MAX_LATEST_FRACTION
                )
                latest_indices = latest_indices if is_usable else None
            splits[
                sample_stratified(row_indices, held_out_count, min_rare_count)
                if latest_indices is None
                else latest_indices
            ] = split
            if latest_indices is None:
                random_splits.append(split)
    # At random even with times: a third of a short period may be a single instant.
    if not search_only:
        validation_indices = np.flatnonzero(splits == VALID)
        promotion_count = round(PROMOTION_FRACTION * len(validation_indices))
        if groups is None and not is_rare.any():
            splits[rng.permutation(validation_indices)[:promotion_count]] = PROMOTION
        else:
            splits[sample_stratified(validation_indices, promotion_count, MIN_CLASS_ROWS)] = (
                PROMOTION
            )
    if groups is not None:
        _fill_empty_splits(splits, labels, groups, random_splits, search_only)
    if times is not None and not is_time_inferred:
        _validate_time_order(splits, times, (TRAIN, VALID) if search_only else (TRAIN, VALID, TEST))
    return splits


def _fill_empty_splits(
    splits: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    random_splits: list[int],
    search_only: bool,
) -> None:
    """Move one of `groups` into each empty split of `random_splits`, updating `splits` in place.

    Raise if there are too few groups.
    """
    split_sets = [[VALID, PROMOTION], random_splits] if not search_only else [random_splits]
    if VALID in random_splits and not search_only:
        split_sets = [[*random_splits, PROMOTION]]
    for split_set in split_sets:
        is_pooled = np.isin(splits, split_set)
        if not is_pooled.any() or np.isin(split_set, splits).all():
            continue
        if (group_count := len(np.unique(groups[is_pooled]))) < len(split_set):
            split_names = ", ".join(SPLITS[split] for split in sorted(split_set))
            raise FeaturelabError(
                f"--group needs at least {len(split_set)} groups for the splits {split_names}, "
                f"but their rows have {group_count}; provide more groups, or omit --group"
            )
        for split in np.setdiff1d(split_set, splits):
            source_split = max(
                split_set, key=lambda candidate: len(np.unique(groups[splits == candidate]))
            )
            is_in_source = splits == source_split
            class_counts = [
                np.bincount(groups[is_in_source & (labels == label)], minlength=groups.max() + 1)
                for label in (0, 1)
            ]
            lacks_class = np.minimum(*class_counts) < MIN_CLASS_ROWS
            row_counts = np.add(*class_counts)
            group_id = np.lexsort([row_counts, lacks_class, row_counts == 0])[0]
            splits[is_in_source & (groups == group_id)] = split


def _compute_top_rows_mask(sort_keys: np.ndarray, count: int) -> np.ndarray:
    """Return a mask of about `count` rows with the largest `sort_keys`, without splitting ties."""
    if not len(sort_keys):
        return np.zeros(0, bool)
    pivot_index = len(sort_keys) - int(np.clip(count, 1, len(sort_keys)))
    pivot_key = np.partition(sort_keys, pivot_index)[pivot_index]
    candidate_masks = [
        mask
        for mask in (sort_keys >= pivot_key, sort_keys > pivot_key)
        if mask.any() and not mask.all()
    ]
    return min(
        candidate_masks,
        key=lambda mask: abs(mask.sum() - count),
        default=np.zeros(len(sort_keys), bool),
    )


def _validate_time_order(
    splits: np.ndarray, times: np.ndarray, split_order: tuple[int, ...]
) -> None:
    for earlier_split, later_split in itertools.pairwise(split_order):
        earlier_times, later_times = times[splits == earlier_split], times[splits == later_split]
        if not len(earlier_times) or not len(later_times):
            raise FeaturelabError(
                "the --time column needs at least three different times for a chronological "
                f"split, got {len(np.unique(times[splits != EXCLUDED]))}; provide more rows, or "
                "omit --time"
            )
        if later_times.min() < earlier_times.max():
            raise FeaturelabError(
                f"some {SPLITS[later_split]} rows are earlier than {SPLITS[earlier_split]} rows; "
                "pass --data, --valid and --test in time order, or omit --time"
            )


def describe_inferred_split(splits: np.ndarray, times: np.ndarray, time_title: str) -> str:
    """Return a message stating whether held-out `splits` follow the training rows in `times`."""
    training_end = times[splits == TRAIN].max()
    split_titles = {VALID: "validation", TEST: "test"}
    overlapping_titles = [
        title
        for split, title in split_titles.items()
        if (times[splits == split] < training_end).any()
        or ((splits == split).any() and times[splits == split].max() == training_end)
    ]
    if overlapping_titles:
        return (
            f"By {time_title}, the {' and '.join(overlapping_titles)} rows are not later than the "
            "training rows, so their gain may not hold on later rows."
        )
    return f"The latest rows by {time_title} are held out (change with --time or --split random)."


def describe_random_split(group_column: str | None, is_requested: bool) -> str:
    message = (
        f"The rows are split at random by {group_column!r}"
        if group_column
        else "The rows are split at random"
    )
    return (
        f"{message}." if is_requested else f"{message}, since no event time was found (see --time)."
    )


def validate_class_counts(
    splits: np.ndarray, labels: np.ndarray, search_only: bool, hint: str = ""
) -> None:
    for split, split_name in enumerate(SPLITS[:PROMOTION] if search_only else SPLITS):
        negative_count, positive_count = np.bincount(labels[splits == split], minlength=2)
        if min(negative_count, positive_count) < MIN_CLASS_ROWS:
            raise FeaturelabError(
                f"the {split_name} rows have {positive_count} positive and "
                f"{negative_count} negative labels; each split needs {MIN_CLASS_ROWS} of both, "
                f"so provide more rows or groups, or check --positive{hint}"
            )
