"""Backfill the history features of an in-memory table."""

import warnings
from typing import TYPE_CHECKING, Any

import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.io.files import require_columns
from featurelab.spec.frames import list_column_names, to_polars
from featurelab.spec.scalars import format_stale_warning
from featurelab.spec.state.backfill import backfill_log
from featurelab.spec.state.calendar import Dates, parse_days
from featurelab.spec.state.completeness import CheckOptions
from featurelab.spec.state.features import list_value_columns
from featurelab.spec.state.history import History
from featurelab.spec.state.reader import is_log, read_log, select_log_columns

if TYPE_CHECKING:
    from featurelab.spec.cross_spec import CrossSpec

USER_STACK_LEVEL = 4  # this module, two methods of the spec, and their caller


def backfill_if_labelled(
    spec: "CrossSpec", table: Any, jump_tolerance: float, skip_dates: Dates
) -> pl.DataFrame | None:
    """Return the backfilled feature columns for `table`.

    Return None if `spec` has no history or `table` has no labelled row.
    """
    if not is_log(spec, column_names := list_column_names(table)):
        return None
    require_columns(spec.feature_columns + list_value_columns(spec), column_names, "the input")
    batch = to_polars(table, select_log_columns(spec, column_names))
    if (log := read_log(spec, [batch], parse_days(skip_dates))) is None:
        return None
    backfill_result = backfill_log(spec, log, CheckOptions(jump_tolerance))
    backfill_result.require_complete_history()
    for warning in backfill_result.warnings:
        warnings.warn(warning, stacklevel=USER_STACK_LEVEL)
    field_codes = spec.encode_fields(table, backfill_result.get_codes(slice(log.row_count)))
    return spec.compute_features(field_codes, backfill_result.outputs)


def backfill_table(
    spec: "CrossSpec", table: Any, jump_tolerance: float, skip_dates: Dates
) -> pl.DataFrame:
    """Return the feature columns for `table`; raise if it lacks required times or labels."""
    if spec.history is None:
        return spec.cross_columns(table)
    label_column = spec.source["label"]
    require_columns(
        [spec.history.time, label_column], list_column_names(table), "the input of a backfill"
    )
    if (
        output_columns := backfill_if_labelled(spec, table, jump_tolerance, skip_dates)
    ) is not None:
        return output_columns
    if len(to_polars(table, [label_column])):
        raise FeaturelabError(
            f"cannot backfill history: the label {label_column!r} is missing in every row. "
            "Provide the labelled log, or call transform to serve new rows"
        )
    return spec.cross_columns(table)


def validate_request_times(history: History, table: Any) -> None:
    """Raise if `table` has a time before `history.cutoff`; warn if `history` is stale for a row."""
    if history.time not in list_column_names(table):
        return
    if history.is_stale_at(to_polars(table, [history.time])[history.time]):
        message = format_stale_warning(str(history.to_datetime(history.cutoff)))
        warnings.warn(message, stacklevel=USER_STACK_LEVEL)
