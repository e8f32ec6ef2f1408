"""The stage that checks the selected features for label leaks that span several columns."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl

from featurelab.data.dataset import Dataset
from featurelab.data.domains import MIN_OVERLAP, compute_overlap
from featurelab.data.leaks import (
    CHECKED_SPLITS,
    find_label_leaks,
    find_snapshot_leak,
    raise_if_leaks,
)
from featurelab.data.sampling import sample_row_indices
from featurelab.pipeline.arms import Arm
from featurelab.spec.dictionary_columns import DictionaryColumn

MIN_SUSPICIOUS_GAIN = 0.05  # in validation AUC; below it, the columns alone explain a feature's AUC
FEATURE_LEAK_AUC = 0.98  # higher than for a column, since the search looks for strong features
MIN_DOMAIN_SIZE = 10  # smaller domains, such as flags, overlap by coincidence
PROBE_VALUE_COUNT, MAX_SEPARATOR_COUNT = 1000, 3
ELEMENT_STRIP_CHARACTERS = " '\"()[]{}"


def validate_features(
    baseline_arm: Arm, crossed_arm: Arm | None, allowed_leaks: Sequence[str]
) -> None:
    """Raise if a feature of `crossed_arm` leaks the label.

    A feature is exempt if `allowed_leaks` contains the name of the feature or of one of its inputs.
    """
    if crossed_arm is None or crossed_arm.spec is None:
        return
    spec, dataset = crossed_arm.spec.load_spec(), crossed_arm.data
    inputs_by_derived_name = {
        feature_name: derivation.columns
        for derivation, feature_name in dataset.derived_columns.items()
    }
    checked_features: dict[str, list[str]] = {}  # feature name -> input columns
    for feature in spec.crosses:
        field_names = feature.field_names
        input_columns = [
            column
            for field_name in field_names
            for column in inputs_by_derived_name.get(field_name, [field_name])
        ]
        if not {feature.name, *field_names, *input_columns} & set(allowed_leaks):
            checked_features[feature.name] = list(dict.fromkeys(input_columns))
    raise_if_leaks(_find_scalar_snapshots(dataset, list(checked_features.values())))
    if crossed_arm.regression_auc - baseline_arm.regression_auc < MIN_SUSPICIOUS_GAIN:
        return
    code_samples = [
        crossed_arm.load_examples(split, dataset.sample_row_count).codes for split in CHECKED_SPLITS
    ]
    first_index = code_samples[0].shape[1] - len(spec.crosses)
    codes = (
        (
            feature.name,
            np.concatenate([code_sample[:, column_index] for code_sample in code_samples]),
        )
        for column_index, feature in enumerate(spec.crosses, first_index)
        if feature.name in checked_features
    )
    raise_if_leaks(
        {
            tuple(checked_features[feature_name]): f"{evidence}, as the feature {feature_name!r}"
            for feature_name, evidence in find_label_leaks(dataset, codes, FEATURE_LEAK_AUC).items()
        }
    )


def _find_scalar_snapshots(
    dataset: Dataset, column_sets: list[list[str]]
) -> dict[tuple[str, ...], str]:
    """Return evidence of snapshot leaks, keyed by column pair from `column_sets`.

    Only pairs with a common domain in `dataset` are tested, such as `last_clicked_item` and `item`.
    Either column may be a delimited list that was read as a category, such as `i3,i7`.
    """
    list_names = {dataset.feature_names[column_index] for column_index in dataset.list_indices}
    column_pairs = {
        column_pair
        for columns in column_sets
        for column_pair in itertools.permutations(set(columns) - list_names, 2)
    }
    evidence_by_pair: dict[tuple[str, ...], str] = {}
    for list_name, value_name in sorted(column_pairs):
        is_member = _compute_membership(
            dataset.load_column(list_name), dataset.load_column(value_name)
        )
        if is_member is None:
            continue
        if evidence := find_snapshot_leak(dataset, list_name, value_name, is_member):
            evidence_by_pair.setdefault(tuple(sorted((list_name, value_name))), evidence)
    return evidence_by_pair


def _compute_membership(lists: DictionaryColumn, column: DictionaryColumn) -> np.ndarray | None:
    """Return a boolean mask of the rows where `lists` contains the value of `column`.

    Return None if the domains of `lists` and `column` are too small or overlap too little.
    """
    if min(len(lists.values), len(column.values)) <= MIN_DOMAIN_SIZE:
        return None
    elements = _split_elements(lists.values, _find_separator(lists.values, column.values))
    if compute_overlap(elements["value"].unique(), column.values) < MIN_OVERLAP:
        return None
    matched_elements = elements.join(
        column.values.to_frame("value").with_row_index("value_id"), on="value"
    )
    key_shape = len(lists.values), len(column.values)
    element_keys = np.ravel_multi_index(
        [matched_elements["list_id"], matched_elements["value_id"]], key_shape
    )
    return np.isin(np.ravel_multi_index([lists.ids, column.ids], key_shape), element_keys)


def _find_separator(texts: pl.Series, domain: pl.Series) -> str | None:
    """Return the separator that splits `texts` into the most values of `domain`, or None."""
    texts = texts.gather(sample_row_indices(len(texts), PROBE_VALUE_COUNT)).drop_nulls()
    separator_candidates = (
        texts.str.strip_chars(ELEMENT_STRIP_CHARACTERS).str.extract_all(r"[\W_]+").to_list()
    )
    separator_counts = Counter(itertools.chain.from_iterable(separator_candidates))
    return max(
        [None, *(separator for separator, _ in separator_counts.most_common(MAX_SEPARATOR_COUNT))],
        key=lambda separator: (
            _split_elements(texts, separator)["value"].is_in(domain.implode()).sum()
        ),
    )


def _split_elements(texts: pl.Series, separator: str | None) -> pl.DataFrame:
    """Return a `(list_id, value)` frame of the elements of `texts`, split at `separator`.

    If `separator` is None, each string is one element.
    """
    elements = texts.to_frame("value").with_row_index("list_id").drop_nulls()
    if separator is None:
        return elements
    elements = elements.with_columns(pl.col("value").str.split(separator))
    elements = elements.explode("value", empty_as_null=False)
    return elements.with_columns(pl.col("value").str.strip_chars(ELEMENT_STRIP_CHARACTERS))
