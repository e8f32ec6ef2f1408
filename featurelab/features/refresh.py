"""Add new keys to a spec without changing its existing ids."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from featurelab.data.inference import BOOLEAN_ALIASES, MAX_VOCABULARY_SIZE, fit_categorical_field
from featurelab.data.targets import Targets
from featurelab.data.times import compute_day_end_times
from featurelab.errors import FeaturelabError
from featurelab.features.family import create_family
from featurelab.features.spec_builder import create_samples
from featurelab.features.tables import FitRows, FrequentKeys, compute_key_capacity
from featurelab.spec.backends.polars import encode_values, evaluate_nodes, explode_keys, find_keys
from featurelab.spec.codes import UNSEEN
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.folds import ALL_FOLDS, FOLDS, get_excluded_folds
from featurelab.spec.graph import find_fields, sort_nodes, substitute_nodes
from featurelab.spec.lists import flatten_lists, split_lists
from featurelab.spec.ops import (
    Bucketize,
    BucketizeTime,
    Buckets,
    Categorize,
    CategorizeList,
    Field,
    FoldByCode,
    FoldByRow,
    Lookup,
    LookupTable,
    Op,
)
from featurelab.spec.scalars import DAY
from featurelab.spec.time_zones import compute_local_days
from featurelab.spec.values import convert_to_number
from featurelab.spec.vocabularies import extend_vocabulary

NEW_GROUP_FOLDS = 5  # each adds a column to every rate table, at each refresh


@dataclass(frozen=True)
class NewRows:
    text: pl.DataFrame  # the spec's columns
    labels: np.ndarray
    weights: np.ndarray
    times: np.ndarray | None

    def filter_rows(self, mask: np.ndarray) -> "NewRows":
        times = None if self.times is None else self.times[mask]
        return NewRows(self.text.filter(mask), self.labels[mask], self.weights[mask], times)


def refresh_keys(spec: CrossSpec, rows: NewRows) -> tuple[CrossSpec, dict[str, int]]:
    """Return `spec` with the new keys in `rows` added, and the overflow count of each feature.

    The overflow count is the number of new keys that exceed the feature's capacity.
    """
    source_metadata = spec.source | {"ancestors": sorted(spec.compatible_lineages)}
    spec = _extend_fields(spec, rows)
    fold_node, row_folds = spec.folds, np.arange(len(rows.labels)) % FOLDS
    if fold_node and fold_node.by != "day":  # by day, the folds only choose the smoothing
        row_folds = evaluate_nodes([fold_node], rows.text)[0].folds
    if fold_node and fold_node.by == "group":
        has_group = row_folds != ALL_FOLDS  # the rate of a row with none would include its label
        if not has_group.any():
            raise FeaturelabError(
                f"the group column {fold_node.columns[0]!r} is missing in every new row; "
                "provide a group value for at least one row"
            )
        rows, row_folds = rows.filter_rows(has_group), get_excluded_folds(row_folds[has_group])
    new_rows = FitRows(Targets(rows.labels, rows.weights), fold_node, row_folds)
    max_keys = spec.source.get("max_keys") or compute_key_capacity(len(spec.crosses))
    remaining_capacity = max_keys - sum(feature.key_count for feature in spec.crosses)
    replacements, overflow_counts, value_cache = dict[Op, Op](), {}, dict[Op, Any]()
    for feature in spec.crosses:
        if lookup := feature.lookup:
            key_codes = evaluate_nodes(lookup.key_nodes, rows.text, value_cache)
            table, overflow_counts[feature.name] = _extend_table(
                lookup, key_codes, new_rows, remaining_capacity
            )
            remaining_capacity -= len(table) - len(lookup.table)
            replacements[lookup] = lookup.replace(table=table)
    refreshed_spec = replace(spec.replace_nodes(replacements), source=source_metadata)
    return replace(
        refreshed_spec, samples=create_samples(refreshed_spec, rows.text)
    ), overflow_counts


def _extend_fields(spec: CrossSpec, rows: NewRows) -> CrossSpec:
    """Return `spec` with its fields extended by the new values in `rows`.

    Key fields are extended with new categories, and the fold field with new days or groups.
    """
    key_fields = {field for feature in spec.crosses for field in feature.fields}
    extended_key_fields: dict[Op, Op] = {
        field: _extend_field(field, rows.text) for field in spec.fields if field in key_fields
    }
    if not (fold_node := spec.folds):
        return spec.replace_nodes(extended_key_fields)
    # The folds get separate fields, since a longer vocabulary would move rows' folds.
    fold_field_copies = {field: field.replace() for field in find_fields(fold_node)}
    if isinstance(fold_node, FoldByRow):
        new_folds = substitute_nodes(
            sort_nodes([fold_node]), dict[Op, Op](fold_field_copies.items())
        )[fold_node]
    else:
        ((original_field, copied_field),) = fold_field_copies.items()
        if fold_node.by == "day":
            time_zone = spec.source.get("time_zone", "UTC")
            fold_field_copies[original_field], by_code = _add_days(
                copied_field, fold_node, rows, time_zone
            )
        else:
            fold_field_copies[original_field], by_code = _add_groups(copied_field, fold_node, rows)
        new_folds = fold_node.replace(
            inputs=(fold_field_copies[original_field],), folds=tuple(by_code)
        )
    updated_fields: list[Any] = [
        fold_field_copies.get(field) or extended_key_fields[field] for field in spec.fields
    ]
    updated_fields += [
        extended_key_fields[field] for field in extended_key_fields if field in fold_field_copies
    ]
    return replace(
        spec.replace_nodes(extended_key_fields | {fold_node: new_folds}), fields=updated_fields
    )


def _extend_field(field: Field, rows: pl.DataFrame) -> Field:
    if not isinstance(field, Categorize):
        return field
    column_text = rows[field.column]
    if isinstance(field, CategorizeList):
        column_text = flatten_lists(split_lists(column_text, field.separator, field.decodes_json))
    unseen_values = column_text.alias("value").filter(encode_values(field, column_text) == UNSEEN)
    new_entries = fit_categorical_field(
        field.column, unseen_values.value_counts(), field.pattern
    ).vocabulary
    # The field adds a value's aliases itself, by the rules of its format.
    is_flag = pl.col("value").is_in([*BOOLEAN_ALIASES["true"], *BOOLEAN_ALIASES["false"]])
    new_entries = new_entries.filter(pl.col("code").is_first_distinct() | is_flag)
    new_entries = new_entries.join(field.vocabulary, on="value", how="anti", maintain_order="left")
    new_codes = (pl.col("code").rank("dense") - 1 + field.size).cast(pl.Int32)
    return extend_vocabulary(
        field,
        new_entries.with_columns(code=new_codes).head(max(0, MAX_VOCABULARY_SIZE - field.size)),
    )


def _add_days(day: Field, folds: FoldByCode, rows: NewRows, zone: str) -> tuple[Field, list[int]]:
    """Return the field `day` extended to cover `rows`, and the output column index of each code.

    The days of `rows` retain their previous outputs, and later days use a new output column.
    Otherwise the bucket of a new key would leak the labels of the rows that it was fitted on.
    """
    if rows.times is None:
        raise FeaturelabError(
            "the spec assigns folds by day, which requires a timestamp for each new row; "
            f"provide the column {day.column!r}"
        )
    time_text, current_fold = rows.text[day.column].alias(""), folds.folds[UNSEEN]
    is_later = np.array(folds.folds)[encode_values(day, time_text).to_numpy()] == current_fold
    by_code = [fold + (fold == current_fold) for fold in folds.folds]
    if is_later.any():
        if isinstance(day, BucketizeTime):
            last_day = compute_local_days(rows.times[is_later], zone).max(keepdims=True)
            day_edges = day.edges + compute_day_end_times(last_day, zone)
            epoch_days = (*day.days, last_day.item())
            day = BucketizeTime.from_days(day.column, day.parser.time_format, day_edges, epoch_days)
        else:
            day = _add_days_v1(day, time_text.filter(is_later), rows.times[is_later])
        by_code.insert(len(by_code) - isinstance(day, Buckets), current_fold)
    return day, by_code


def _add_days_v1(day: Field, text: pl.Series, seconds: np.ndarray) -> Field:
    """Return the format 1 field `day`, extended with the new days in `text`.

    In format 1, a day field either bins a numeric time or categorizes the date prefix of a string.
    """
    numeric_times = convert_to_number(text)
    if numeric_times.is_finite().all() != isinstance(day, Bucketize):
        raise FeaturelabError(
            f"the time column {day.column!r} changed format since fitting "
            f"(first value: {text[0]!r:.80}); restore the original format or refit the spec"
        )
    if isinstance(day, Bucketize):
        return day.replace(edges=(*day.edges, float(numeric_times.to_numpy().max())))
    assert isinstance(day, Categorize)
    date_strings = text.str.extract(day.pattern) if day.pattern else text
    day_table = pl.DataFrame({"value": date_strings, "day": (seconds // DAY).astype(np.int64)})
    day_table = day_table.group_by("value").agg(pl.min("day")).sort("day", "value")
    # The same day may come back as a date type, which reads as ISO text.
    date_aliases = pl.concat([day_table["value"], day_table["day"].cast(pl.Date).cast(pl.String)])
    new_entries = date_aliases.drop_nulls().unique(maintain_order=True).to_frame("value")
    return extend_vocabulary(day, new_entries.with_columns(code=pl.lit(day.size, pl.Int32)))


def _add_groups(group: Field, folds: FoldByCode, rows: NewRows) -> tuple[Field, list[int]]:
    """Return the field `group` extended to cover `rows`, and the output column index of each code.

    New groups use new output columns. In those columns, existing keys have the outputs of an unseen
    group, and new keys have the rates computed from the other groups.
    """
    assert isinstance(group, Categorize)
    group_text = rows.text[group.column]
    new_groups = (
        group_text.filter(encode_values(group, group_text) == UNSEEN)
        .unique()
        .sort()
        .to_frame("value")
    )
    new_codes = group.size + pl.int_range(pl.len(), dtype=pl.Int32) % NEW_GROUP_FOLDS
    extended_field = extend_vocabulary(
        group, new_groups.with_columns(code=new_codes.cast(pl.Int32))
    )
    new_output_columns = range(folds.size, folds.size + extended_field.size - group.size)
    return extended_field, [*folds.folds, *new_output_columns]


def _extend_table(
    lookup: Lookup, codes: list[Any], rows: FitRows, capacity: int
) -> tuple[LookupTable, int]:
    """Return the table of `lookup` with the new keys in `codes` added, and the overflow count.

    The overflow count is the number of new keys that exceed `capacity` or the table's own limit.
    """
    key_columns, row_indices = explode_keys(codes)
    rows = rows if row_indices is None else rows.explode_rows(row_indices)
    table, family, keys = lookup.table, create_family(lookup.encoding), FrequentKeys(key_columns)
    usable_codes = keys.codes[: family.count_usable_keys(keys)]
    unseen_indices = np.flatnonzero(find_keys(table, list(usable_codes.T)) == 0)
    added_indices = unseen_indices[
        : max(0, min(family.get_key_capacity(lookup) - len(table), capacity))
    ]
    outputs = family.refresh_feature(lookup, keys, added_indices, rows).astype(table.outputs.dtype)
    return LookupTable(np.vstack([table.keys, keys.codes[added_indices]]), outputs), len(
        unseen_indices
    ) - len(added_indices)
