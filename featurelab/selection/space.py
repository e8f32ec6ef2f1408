"""The input fields of features: the dataset's fields, coarser binnings, and list elements."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from featurelab.data.binning import compute_quantile_edges
from featurelab.data.dataset import Dataset, Split
from featurelab.spec.backends.polars import assign_folds
from featurelab.spec.codes import FIRST
from featurelab.spec.folds import ALL_FOLDS, FOLDS
from featurelab.spec.graph import sort_nodes
from featurelab.spec.ops import Bucketize, Field, Fold, FoldByCode, FoldByRow, Kind

COARSE_BIN_COUNTS = (16, 6, 40)  # the first is the one that is screened
MAX_FOLD_COLUMNS = 8
MIN_FOLD_DAYS = 5
MAX_EXCESS_RETURN_FRACTION = 0.1


class CrossSpace:
    """The candidate input fields of features.

    The dataset's fields are first, so a column's index is also the index of its finest field.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.fields: list[Field] = list(dataset.fields)
        self.binnings: list[list[int]] = []  # each column's fields, the default first
        self.varying_columns: list[int] = []
        # By coarse field: its column, and its code for each of that column's codes.
        self._coarse_codes: dict[int, tuple[int, np.ndarray]] = {}
        train_sample, entropies = dataset.load_sample("train"), []
        for column, field in enumerate(dataset.features):
            code_counts = np.bincount(train_sample.codes[:, column], minlength=field.size)
            code_fractions = code_counts[code_counts > 0] / len(train_sample)
            entropies.append(float(-code_fractions @ np.log(code_fractions)))
            coarse_fields = (
                self._add_binnings(column, field, code_counts)
                if isinstance(field, Bucketize)
                else []
            )
            self.binnings.append([*coarse_fields, column])
            if len(code_fractions) > 1:
                self.varying_columns.append(column)
        self.crossable_columns = [
            column for column in self.varying_columns if dataset.is_crossable[column]
        ]
        # By list column: the field of its elements, which has no code for a row.
        self.element_fields = {
            column: len(self.fields) + list_index
            for list_index, column in enumerate(dataset.list_indices)
        }
        self.fields += dataset.element_fields.values()
        self.sizes = {list_index: field.size for list_index, field in enumerate(self.fields)}
        self.folds = _choose_folds(dataset, train_sample, entropies)
        self.has_clustered_folds = self.folds is None or self.folds.by != "row"
        self.has_disjoint_validation = dataset.has_days or dataset.has_groups

    def _add_binnings(self, column: int, field: Bucketize, counts: np.ndarray) -> list[int]:
        filled_bins, first_added = np.flatnonzero(counts[FIRST:]), len(self.fields)
        for bin_count in (
            coarse_bin_count
            for coarse_bin_count in COARSE_BIN_COUNTS
            if coarse_bin_count < len(filled_bins)
        ):
            last_bins = compute_quantile_edges(filled_bins, counts[FIRST:][filled_bins], bin_count)
            coarse_codes = FIRST + np.searchsorted(last_bins, np.arange(field.size - FIRST))
            self._coarse_codes[len(self.fields)] = (
                column,
                np.r_[range(FIRST), coarse_codes].astype("i4"),
            )
            self.fields.append(
                field.replace(edges=tuple(field.edges[edge_index] for edge_index in last_bins))
            )
        return list(range(first_added, len(self.fields)))

    def get_default_fields(self, columns: Sequence[int]) -> tuple[int, ...]:
        """Return the fields that represent `columns` until their binnings are selected."""
        return tuple(
            self.element_fields.get(column, self.binnings[column][0]) for column in columns
        )

    def find_list_column(self, field: int) -> int | None:
        """Return the index of the list column whose elements `field` encodes, or None."""
        return next(
            (column for column, field_index in self.element_fields.items() if field_index == field),
            None,
        )

    def get_anchor(self, columns: Sequence[int]) -> int:
        """Return the list column in `columns`, or else the column with the highest cardinality."""
        return max(
            columns,
            key=lambda column: (
                column in self.element_fields,
                self.sizes[self.binnings[column][0]],
            ),
        )

    def get_all_codes(self, split: Split) -> list[np.ndarray]:
        """Return the codes of `split` for every field except the list-element fields."""
        field_codes = [np.ascontiguousarray(column) for column in split.codes.T]
        return field_codes + [
            code_mapping[field_codes[column]]
            for column, code_mapping in self._coarse_codes.values()
        ]

    def load_codes(self, field: int, split: str = "train") -> np.ndarray:
        """Return the codes of `field` for every row of `split`."""
        if field in self._coarse_codes:
            column, code_mapping = self._coarse_codes[field]
            return code_mapping[self.load_codes(column, split)]
        return self.dataset.scan_split(split).select(pl.nth(field)).collect().to_series().to_numpy()


def _choose_folds(dataset: Dataset, sample: Split, entropies: Sequence[float]) -> Fold | None:
    """Return a fold node that leaks no more information to a training row than to a new row.

    Return None if the node would have to read a group column that is not crossable.
    """
    day_folds = _create_day_folds(dataset)
    if day_folds and not (
        dataset.has_groups and _has_short_lived_groups(dataset, sample, day_folds)
    ):
        return day_folds
    if dataset.has_groups:
        group_field_index = len(dataset.fields) - 1
        by_code = [ALL_FOLDS] * FIRST + list(range(dataset.fields[group_field_index].size - FIRST))
        fold_node = FoldByCode(
            inputs=(dataset.fields[group_field_index],), by="group", folds=tuple(by_code)
        )
        return fold_node if dataset.is_crossable[group_field_index] else None
    ranked_columns = np.argsort(-np.array(entropies), kind="stable").tolist()
    crossable_columns = [column for column in ranked_columns if dataset.is_crossable[column]]
    # Serving should need a time only for a feature that uses it.
    time_columns = {
        dataset.feature_names.index(column_name)
        for number_node, column_name in dataset.derived_columns.items()
        if any(fold_node.kind is Kind.TIME for fold_node in sort_nodes([number_node]))
    }
    non_time_columns = [column for column in crossable_columns if column not in time_columns]
    hashed_columns = sorted((non_time_columns or crossable_columns)[:MAX_FOLD_COLUMNS])
    return FoldByRow(inputs=tuple(dataset.fields[column] for column in hashed_columns))


def _create_day_folds(dataset: Dataset) -> Fold | None:
    time_field_index = len(dataset.features)
    if not (dataset.has_time_column and dataset.is_crossable[time_field_index]):
        return None
    code_count = dataset.fields[time_field_index].size
    day_codes = range(FIRST, code_count - 1)  # the last code is for later times
    by_code = [code % FOLDS if code in day_codes else ALL_FOLDS for code in range(code_count)]
    fold_node = FoldByCode(
        inputs=(dataset.fields[time_field_index],), by="day", folds=tuple(by_code)
    )
    return fold_node if len(day_codes) >= MIN_FOLD_DAYS else None


def _has_short_lived_groups(dataset: Dataset, sample: Split, day_folds: Fold) -> bool:
    """Return whether groups recur on other training days much more often than in validation."""
    folds = assign_folds(day_folds, [sample.codes[:, len(dataset.features)]]).folds
    group_fold_frame = pl.DataFrame({"group": sample.groups, "fold": folds})
    fitted_fraction = group_fold_frame.select((pl.n_unique("fold").over("group") > 1).mean()).item()
    later_groups = np.asarray(
        dataset.load_split("valid", dataset.sample_row_count, with_codes=False).groups
    )
    later_fraction = np.isin(later_groups, group_fold_frame["group"]).mean()
    return fitted_fraction > later_fraction + MAX_EXCESS_RETURN_FRACTION
