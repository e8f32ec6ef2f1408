"""The encoded table that the detectors and estimators are fitted to."""

from dataclasses import dataclass, replace

import numpy as np

VALIDATION_FRACTION = 0.15


@dataclass(frozen=True)
class EncodedTable:
    x: np.ndarray  # (rows, columns) float32: one or more centred columns for each feature
    feature_by_column: np.ndarray  # each column's feature index, in ascending order
    y: np.ndarray  # standardised values, or zero-based class indices
    class_count: int  # 0 for regression

    def __len__(self) -> int:
        return len(self.y)

    @property
    def feature_count(self) -> int:
        return int(self.feature_by_column[-1]) + 1

    @property
    def output_count(self) -> int:
        """The number of model outputs: 1 for regression and for binary classification."""
        return self.class_count if self.class_count > 2 else 1

    def select_rows(self, row_indices: np.ndarray) -> "EncodedTable":
        return replace(self, x=self.x[row_indices], y=self.y[row_indices])

    def select_features(self, feature_indices: np.ndarray) -> "EncodedTable":
        """Return a table of the features at the sorted `feature_indices`, renumbered from 0."""
        column_mask = np.isin(self.feature_by_column, feature_indices)
        return replace(
            self,
            x=self.x[:, column_mask],
            feature_by_column=np.searchsorted(feature_indices, self.feature_by_column[column_mask]),
        )

    def split_rows(self, seed: int) -> tuple["EncodedTable", "EncodedTable"]:
        """Return `(train, valid)` tables, from a random split of the rows seeded by `seed`."""
        permutation = np.random.default_rng(seed).permutation(len(self))
        valid_count = max(2, round(VALIDATION_FRACTION * len(self)))
        return self.select_rows(permutation[valid_count:]), self.select_rows(
            permutation[:valid_count]
        )
