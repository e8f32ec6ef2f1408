"""MADEX on the rows of a table."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featurelab.errors import FeaturelabError
from featurelab.explain.local import Explainer
from featurelab.explain.masks import MaskScorer, create_mask_scorer, validate_scores
from featurelab.explain.ranking import Ranking

Predict = Callable[[Any], Any]
AdaptedRows = tuple[list[Any], MaskScorer, int]  # field names, scorer, row count


def madex(predict: Predict, rows: Any, *, baseline: Any, **options: Any) -> list[Ranking]:
    """Return one ranking per row of `rows`: an array, a tensor, or a pandas or Polars frame.

    `predict` receives rows of the same type, with some fields set to their `baseline` value, and
    returns one score per row. The scores should be logits, since a sigmoid makes every pair of
    fields interact. `baseline` is a scalar, one value per field, or (for a frame) a mapping from
    column name to value. `options` are `detector`, `max_order`, `masks`, `seed` and `device`.
    """
    explainer = Explainer(**options)
    adapt_rows = _adapt_frame if hasattr(rows, "columns") else _adapt_array
    adapt_rows = _adapt_tensor if isinstance(rows, Tensor) else adapt_rows
    field_names, scorer, row_count = adapt_rows(predict, rows, baseline)
    return [
        ranking.rename_fields(field_names)
        for ranking in explainer(scorer, len(field_names), row_count)
    ]


def _broadcast_baseline(baseline: Any, field_count: int) -> list[Any]:
    baseline_values = np.asarray(baseline, object).ravel().tolist()
    if len(baseline_values) not in (1, field_count):
        raise FeaturelabError(
            f"baseline has {len(baseline_values)} values; "
            f"expected 1, or one per field ({field_count})"
        )
    return baseline_values * (field_count // len(baseline_values))


def _adapt_tensor(predict: Predict, rows: Any, baseline: Any) -> AdaptedRows:
    """Return `(field_names, scorer, row_count)`. The scorer runs on the device of `rows`."""
    rows = torch.atleast_2d(rows)
    baseline_values = rows.new_tensor(
        _broadcast_baseline(torch.as_tensor(baseline).tolist(), rows.shape[1])
    )

    def score_batch(input_indices: Tensor, masks: Tensor) -> Tensor:
        perturbed_rows = torch.where(
            masks.to(rows.device), rows[input_indices.to(rows.device)], baseline_values
        )
        return validate_scores(predict(perturbed_rows), len(masks))

    return list(range(rows.shape[1])), score_batch, len(rows)


def _adapt_array(predict: Predict, rows: Any, baseline: Any) -> AdaptedRows:
    row_array = np.atleast_2d(rows)
    if row_array.ndim != 2:
        raise FeaturelabError(f"rows must have shape (rows, fields), not {row_array.shape}")
    baseline_values = np.array(
        _broadcast_baseline(baseline, row_array.shape[1]),
        object if row_array.dtype == object else None,
    )
    if (
        np.can_cast(baseline_values.dtype, row_array.dtype, "same_kind")
        and row_array.dtype.kind in "if"
    ):
        baseline_values = baseline_values.astype(
            row_array.dtype
        )  # preserves a float32 model's input dtype

    scorer = create_mask_scorer(
        predict,
        lambda input_indices, masks: np.where(masks, row_array[input_indices], baseline_values),
    )
    return list(range(row_array.shape[1])), scorer, len(row_array)


def _adapt_frame(predict: Predict, rows: Any, baseline: Any) -> AdaptedRows:
    import narwhals as nw

    frame = nw.from_native(rows, eager_only=True)
    column_names = frame.columns
    if hasattr(baseline, "columns"):
        baseline = nw.from_native(baseline, eager_only=True).rows(named=True)[0]
    if hasattr(baseline, "keys"):
        if missing_columns := [name for name in column_names if name not in baseline]:
            raise FeaturelabError(f"baseline has no value for the column {missing_columns[0]!r}")
        baseline = [baseline[name] for name in column_names]
    backend = nw.get_native_namespace(frame)
    extended_columns = []  # each column's values, followed by its baseline
    for name, baseline_value in zip(
        column_names, _broadcast_baseline(baseline, len(column_names)), strict=True
    ):
        dtype = frame.schema[name]
        if dtype.is_integer() and isinstance(baseline_value, float):  # probably a mean
            dtype = nw.Float64()
        if dtype in (nw.Categorical, nw.Enum) and frame.implementation.is_pandas():
            extended_columns.append(
                nw.from_native(_append_category(rows[name], baseline_value), series_only=True)
            )
            continue
        extended_values = [*frame.get_column(name).cast(dtype).to_list(), baseline_value]
        extended_columns.append(nw.new_series(name, extended_values, dtype, backend=backend))

    def apply_masks(input_indices: np.ndarray, masks: np.ndarray) -> Any:
        indices_by_column = np.where(masks, input_indices[:, None], len(frame)).T
        columns = [
            nw.maybe_reset_index(column[row_indices]).to_frame()
            for column, row_indices in zip(extended_columns, indices_by_column, strict=True)
        ]
        return nw.concat(columns, how="horizontal").to_native()

    return column_names, create_mask_scorer(predict, apply_masks), len(frame)


def _append_category(column: Any, baseline_value: Any) -> Any:
    """Return the categorical pandas `column` with `baseline_value` appended.

    Existing categories are preserved, since a model may validate them.
    """
    extended_column = column.reset_index(drop=True).reindex(range(len(column) + 1))
    if (
        baseline_value is not None
        and baseline_value == baseline_value
        and baseline_value not in column.cat.categories
    ):
        extended_column = extended_column.cat.add_categories([baseline_value])
    extended_column.iloc[-1] = baseline_value
    return extended_column
