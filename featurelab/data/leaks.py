"""Detection of features that leak the label, in all rows or in a large subset."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from featurelab.data.dataset import Dataset
from featurelab.data.snapshot_leaks import Memberships, find_snapshot_evidence
from featurelab.errors import FeaturelabError
from featurelab.metrics import compute_auc
from featurelab.spec.codes import UNSEEN
from featurelab.spec.ops import ListContains

CHECKED_SPLITS = ("train", "valid")
NamedCodes = Iterable[tuple[str, np.ndarray]]  # in the samples of CHECKED_SPLITS, concatenated
MIN_LEAK_AUC = 0.95
MIN_CLASS_ROWS = 20  # of each class; fewer can be separated at random
CHECK_FOLDS = 5
MIN_UNPOOLED_ROWS = 3  # rarer values are pooled: an id set only for positives leaks by its presence
PRIOR_ROWS = 0.25  # little smoothing, since a leak may be spread over many small bins
MIN_PURE_RATE = 0.9  # a value is pure if its out-of-fold rate of one label is at least this
# The recall, precision and likelihood ratio at which the pure values are a leak.
MIN_LEAK_RECALL, MIN_LEAK_PRECISION, MIN_LEAK_LIKELIHOOD_RATIO = 0.25, 0.98, 100


def compute_univariate_aucs(dataset: Dataset) -> dict[str, float]:
    """Return the univariate out-of-fold AUC of each feature of `dataset`, by name."""
    column_statistics = _score_columns(dataset, _read_column_codes(dataset), min_class_rows=1)
    return {
        column_name: _compute_grouped_auc(*rates_and_counts)
        for column_name, rates_and_counts in column_statistics
    }


def validate_columns(dataset: Dataset, allowed_columns: Sequence[str]) -> None:
    """Raise if a column of `dataset` that is not in `allowed_columns` leaks the label.

    The error reports a derived column under the name of its first input.
    """
    source_columns = {
        column_name: derivation.columns[0]
        for derivation, column_name in dataset.derived_columns.items()
    }
    evidence_by_column = find_label_leaks(dataset, _read_column_codes(dataset))
    for derivation, column_name in dataset.derived_columns.items():
        if isinstance(derivation, ListContains) and column_name not in evidence_by_column:
            membership_column = dataset.load_column(column_name)
            is_member = (
                (membership_column.values == 1).fill_null(False).to_numpy()[membership_column.ids]
            )
            list_column, value_column = derivation.columns
            if description := find_snapshot_leak(dataset, list_column, value_column, is_member):
                evidence_by_column[column_name] = description
    leaks: dict[tuple[str, ...], str] = {}
    for column_name, description in evidence_by_column.items():
        column = source_columns.get(column_name, column_name)
        if not {column_name, column} & set(allowed_columns):
            leaks[(column,)] = (
                description if column_name == column else f"{description}, as {column_name!r}"
            )
    raise_if_leaks(leaks)


def raise_if_leaks(leaks: Mapping[tuple[str, ...], str]) -> None:
    """Raise unless `leaks`, which maps tuples of column names to evidence, is empty."""
    leak_messages = []
    for column_names, evidence in leaks.items():
        quoted_names = " and ".join(map(repr, column_names))
        message_subject = (
            f"column {quoted_names} leaks"
            if len(column_names) == 1
            else f"columns {quoted_names} leak"
        )
        leak_messages.append(f"{message_subject} the label ({evidence})")
    if leak_messages:
        column_reference = "it" if max(map(len, leaks)) == 1 else "the leaking column"
        raise FeaturelabError(
            f"{'; '.join(leak_messages)}; exclude {column_reference} with --drop, or if it is "
            "known before the label, allow it with --allow-leaks"
        )


def find_label_leaks(
    dataset: Dataset, columns: NamedCodes, min_auc: float = MIN_LEAK_AUC
) -> dict[str, str]:
    """Return the leak evidence, by name, for each of `columns` that determines the label by itself.

    An AUC of at least `min_auc` on the sampled rows of `dataset` is sufficient evidence.
    """
    column_statistics = _score_columns(dataset, columns, MIN_CLASS_ROWS)
    return {
        column_name: evidence
        for column_name, rates_and_counts in column_statistics
        if (evidence := _find_leak_evidence(*rates_and_counts, min_auc))
    }


def find_snapshot_leak(
    dataset: Dataset, snapshot_column: str, value_column: str, is_member: np.ndarray
) -> str | None:
    """Return evidence that `snapshot_column` lists one class's `value_column` values, or None.

    `is_member` has one element per input row. The test rows are included, since a snapshot is most
    detectable in the latest rows.
    """
    splits = [
        dataset.load_split(name, with_codes=False)
        for name, row_count in dataset.row_counts.items()
        if row_count
    ]
    row_indices = np.concatenate([dataset.read_row_indices(name) for name in dataset.row_counts])
    has_times = splits[0].days is not None
    times = dataset.load_times()[row_indices] if has_times else row_indices
    time_order = np.lexsort([row_indices, times])
    labels = np.concatenate([split.labels for split in splits])[time_order].astype(np.int8)
    row_indices = row_indices[time_order]
    list_ids, value_ids = (
        dataset.load_column(name).ids[row_indices] for name in (snapshot_column, value_column)
    )
    evidence = find_snapshot_evidence(
        Memberships(is_member[row_indices], labels, list_ids, value_ids, has_times)
    )
    return evidence and f"{evidence}, like a snapshot that was taken after the events"


def _read_column_codes(dataset: Dataset) -> NamedCodes:
    samples = [dataset.load_sample(split) for split in CHECKED_SPLITS]
    for feature_index, feature_name in enumerate(dataset.feature_names):
        yield feature_name, np.concatenate([sample.codes[:, feature_index] for sample in samples])


def _score_columns(
    dataset: Dataset, columns: NamedCodes, min_class_rows: int
) -> Iterator[tuple[str, tuple[np.ndarray, np.ndarray]]]:
    """Yield `(name, (out-of-fold label rates, label counts))` for each of `columns`.

    All rows of a group are assigned to the same fold. Yield nothing if a class has fewer than
    `min_class_rows` rows.
    """
    samples = [
        dataset.load_split(split, dataset.sample_row_count, with_codes=False)
        for split in CHECKED_SPLITS
    ]
    labels = np.concatenate([sample.labels for sample in samples])
    if min(labels.sum(), (1 - labels).sum()) < min_class_rows:
        return
    rng = np.random.default_rng(0)
    fold_indices = rng.integers(CHECK_FOLDS, size=len(labels))
    if dataset.has_groups:
        groups = np.concatenate([np.asarray(sample.groups) for sample in samples])
        fold_indices = rng.integers(CHECK_FOLDS, size=groups.max() + 1)[groups]
    for column_name, codes in columns:
        yield column_name, _compute_out_of_fold_rates(codes, labels, fold_indices)


def _compute_out_of_fold_rates(
    codes: np.ndarray, labels: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the out-of-fold mean of `labels` and the row counts, per pair of `codes` and `folds`.

    The shapes are (pairs,) and (2, pairs), where the first axis of the counts is the label.
    """
    code_counts = np.bincount(codes)
    pooled_codes = (
        np.cumsum(code_counts >= MIN_UNPOOLED_ROWS) * (code_counts >= MIN_UNPOOLED_ROWS)
    )[codes] * (codes != UNSEEN)
    pair_indices, pair_count = (
        pooled_codes * CHECK_FOLDS + folds,
        (pooled_codes.max() + 1) * CHECK_FOLDS,
    )
    label_counts = np.stack(
        [np.bincount(pair_indices, indicators, pair_count) for indicators in (1 - labels, labels)]
    )
    fold_counts = label_counts.reshape(2, -1, CHECK_FOLDS)
    out_of_fold_counts = (fold_counts.sum(2, keepdims=True) - fold_counts).reshape(2, -1)
    return (out_of_fold_counts[1] + PRIOR_ROWS * labels.mean()) / (
        out_of_fold_counts.sum(0) + PRIOR_ROWS
    ), label_counts


def _compute_grouped_auc(rates: np.ndarray, label_counts: np.ndarray) -> float:
    return compute_auc(np.repeat([0, 1], len(rates)), np.tile(rates, 2), label_counts.ravel())


def _find_leak_evidence(rates: np.ndarray, label_counts: np.ndarray, min_auc: float) -> str | None:
    if (auc := _compute_grouped_auc(rates, label_counts)) >= min_auc:
        return f"AUC {auc:.3f} as a single feature"
    for label, class_name in ((1, "positive"), (0, "negative")):
        class_counts, other_class_counts = label_counts[label], label_counts[1 - label]
        # Values with only negatives are expected when negatives are the majority.
        if label == 0 and class_counts.sum() > other_class_counts.sum():
            break
        is_pure = (rates if label else 1 - rates) >= MIN_PURE_RATE
        true_count, false_count = class_counts[is_pure].sum(), other_class_counts[is_pure].sum()
        recall = true_count / class_counts.sum()
        likelihood_ratio = recall / ((false_count + 1) / other_class_counts.sum())
        if (
            recall >= MIN_LEAK_RECALL
            and true_count >= MIN_LEAK_PRECISION * (true_count + false_count)
            and likelihood_ratio >= MIN_LEAK_LIKELIHOOD_RATIO
        ):
            return f"{recall:.0%} of the {class_name} rows have values that almost no other row has"
    return None
