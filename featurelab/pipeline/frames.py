"""Decode an arm's exact codes into the pandas frames that a custom model receives."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from featurelab.data.dataset import Dataset
from featurelab.spec.codes import FIRST, MASKED
from featurelab.spec.feature import Feature
from featurelab.spec.values import convert_to_number


@dataclass(frozen=True)
class FrameDecoder:
    """A callable that decodes a code matrix into a pandas frame.

    A categorical column has the same categories in every frame, with "" for missing values.
    """

    data: Dataset
    spec_columns: list[
        tuple[str, int | None]
    ]  # the spec's (column name, id count); None if ordered

    @classmethod
    def from_crosses(cls, dataset: Dataset, crosses: Sequence[Feature]) -> Self:
        return cls(
            dataset, [(cross.name, None if cross.ordered else cross.size) for cross in crosses]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameDecoder, (self.data, self.spec_columns)

    @cached_property
    def _values_by_code(self) -> list[Any]:
        """For each feature, the array that maps its exact codes to raw values."""
        import pandas as pd

        value_arrays: list[Any] = []
        for column_index, is_numeric in enumerate(
            self.data.is_numeric[: self.data.model_input_count]
        ):
            raw_values = self.data.read_exact_values(column_index)
            if is_numeric:
                value_arrays.append(convert_to_number(raw_values).to_numpy())
            else:
                categories = raw_values.fill_null("").unique().sort()
                category_codes = categories.search_sorted(raw_values.fill_null("")).to_numpy()
                value_arrays.append(pd.Categorical.from_codes(category_codes, categories.to_list()))
        return value_arrays

    def __call__(self, codes: np.ndarray) -> Any:
        import pandas as pd

        dataset = self.data
        raw_columns = zip(
            dataset.feature_names, self._values_by_code, codes.clip(0).T, strict=False
        )
        columns_by_name = {
            column_name: values_by_code[column_codes]
            for column_name, values_by_code, column_codes in raw_columns
        }
        reserved_names = {*columns_by_name, *(column_name for column_name, _ in self.spec_columns)}
        for column_index, bags in dataset.bags.items():
            element_labels = dataset.element_fields[column_index].list_labels()[FIRST:]
            for element_label, indicator in zip(
                element_labels, bags.encode_multi_hot(codes[:, column_index]).T, strict=False
            ):
                column_name = (
                    f"{dataset.feature_names[column_index]}_has_"
                    + re.sub(r"\W+", "_", element_label)[:40]
                )
                while column_name in reserved_names or column_name in columns_by_name:
                    column_name += "_"
                columns_by_name[column_name] = indicator
        for (column_name, id_count), feature_codes in zip(
            self.spec_columns, codes.T[dataset.model_input_count :], strict=True
        ):
            columns_by_name[column_name] = (
                feature_codes
                if id_count is None
                else pd.Categorical.from_codes(feature_codes, range(id_count))
            )
        return pd.DataFrame(columns_by_name)

    def compute_baseline_codes(self) -> list[int]:
        """Return each feature's masking code.

        A numeric feature gets the code whose value is nearest its mean, and any other gets
        `MASKED`.
        """
        return [
            MASKED
            if column_mean is None
            else int(np.nan_to_num(abs(values_by_code - column_mean), nan=np.inf).argmin())
            for values_by_code, column_mean in zip(
                self._values_by_code, self.data.means, strict=False
            )
        ]
