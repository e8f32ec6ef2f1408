"""Selection of the input columns that are features."""

import re
from dataclasses import dataclass

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from featurelab.data.sources import Source
from featurelab.data.time_detection import (
    find_date_parts,
    find_time_formats,
    has_event_time_name,
    has_time_name,
)
from featurelab.errors import FeaturelabError
from featurelab.io.layout import UNNAMED_COLUMN_KEY, require_columns
from featurelab.io.parquet import (
    get_value_type,
    has_uuids,
    is_binary_type,
    is_list_type,
    normalize_column_type,
)
from featurelab.io.partitions import is_date_key
from featurelab.settings import Settings
from featurelab.spec.scalars import QUOTED_TOKEN
from featurelab.spec.values import convert_to_text

MAX_FEATURES = 1000
MAX_PROBED_ROWS = 1_000_000  # scanned for the first values of a sparse column
FLOAT_LIST_REASON = "it contains lists of floats; if they are ids, add it to --lists"
SAVED_INDEX_PATTERN = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: 0(\.\d+)*")


@dataclass(frozen=True)
class ColumnSelection:
    names: list[str]  # every column of the input
    features: list[str]
    read_columns: list[str]  # the features, the columns that have roles, and `excluded_times`
    exclusion_reasons: dict[str, str]  # the exclusion reason, by column name
    list_columns: list[str]  # the features whose type is a list
    excluded_times: list[str]  # not features, but read since they may contain times


def select_columns(sources: list[Source], settings: Settings) -> ColumnSelection:
    schema, source_name = sources[0].schema, sources[0].name
    preset = settings.preset_definition
    role_columns = settings.role_columns
    typed_columns = settings.typed_columns
    preset_columns = [
        column_name
        for column_name in preset.categorical + preset.numeric
        if column_name not in settings.drop
    ]
    preset_columns = [
        column_name
        for column_name in preset_columns
        if column_name in (settings.columns or preset_columns)
    ]
    require_columns(settings.referenced_columns + preset_columns, schema.names, source_name)
    excluded_columns = {*role_columns, *settings.drop, *preset.drop} - set(typed_columns)
    excluded_columns -= {settings.time} & set(preset.patterns)
    if settings.columns:
        excluded_columns |= set(schema.names) - set(settings.columns)
    for column_name in role_columns if sources[0].files else []:
        for source in sources:
            for file in source.table.list_files_without_column(column_name):
                require_columns([column_name], source.table.schemas[file].names, str(file))
    candidate_columns = [column for column in schema if column.name not in excluded_columns]
    requested_columns = {*typed_columns, *preset_columns, *settings.columns}
    reasons_by_column = {
        column.name: _get_unsupported_type_reason(column, sources[0], column.name in settings.lists)
        or (
            None
            if column.name in requested_columns
            else _get_default_exclusion_reason(column, sources)
        )
        for column in candidate_columns
    }
    feature_names = [
        column_name
        for column_name, exclusion_reason in reasons_by_column.items()
        if not exclusion_reason
    ]
    exclusion_reasons = {
        column_name: exclusion_reason
        for column_name, exclusion_reason in reasons_by_column.items()
        if exclusion_reason
    }
    crossable_columns = [
        column_name for column_name in feature_names if column_name not in settings.never_cross
    ]
    if len(crossable_columns) < 2:
        raise FeaturelabError(
            f"nothing to cross: expected at least 2 crossable feature columns in {source_name}, "
            f"got {crossable_columns}"
        )
    if len(feature_names) > MAX_FEATURES:
        raise FeaturelabError(
            f"{source_name} has {len(feature_names):,} feature columns and the limit is "
            f"{MAX_FEATURES:,}; exclude columns with --drop"
        )
    read_columns = list(dict.fromkeys(feature_names + role_columns + settings.breakdown_columns))
    list_columns = [
        column_name
        for column_name in feature_names
        if _is_list_or_json_type(schema.field(column_name).type)
    ]
    excluded_times = []
    if settings.split == "auto":
        excluded_times = _find_excluded_times(sources, read_columns, settings.time_zone)
    return ColumnSelection(
        schema.names,
        feature_names,
        read_columns + excluded_times,
        exclusion_reasons,
        list_columns,
        excluded_times,
    )


def _find_excluded_times(sources: list[Source], read_columns: list[str], zone: str) -> list[str]:
    """Return the columns of `sources`, except `read_columns`, whose first values may be timestamps.

    A dropped column may still contain the event time, or the time at which each label became
    available.
    """
    training_source = sources[0]
    pending_columns = [
        column.name
        for column in training_source.schema
        if column.name not in (*read_columns, *training_source.keys)
        and all(column.name in source.schema.names for source in sources)
        and _can_contain_times(get_value_type(column.type))
    ]
    time_named_columns = {
        column_name
        for column_name in pending_columns
        if has_time_name(column_name) or has_event_time_name(column_name)
    }
    time_named_columns.update(*find_date_parts(training_source.schema.names))
    time_columns, row_count = set(), 0
    for _, batch in training_source.read_batches(list(pending_columns)) if pending_columns else []:
        for column_name in list(pending_columns):
            text = convert_to_text(
                pl.Series(
                    column_name, normalize_column_type(batch, column_name, training_source.name)
                )
            ).drop_nulls()
            if text.n_unique() and (
                column_name in time_named_columns or find_time_formats(text, zone)
            ):
                time_columns.add(column_name)
            if (
                column_name in time_columns or text.n_unique() > 1
            ):  # a single value may be a placeholder
                pending_columns.remove(column_name)
        row_count += len(batch)
        if not pending_columns or row_count >= MAX_PROBED_ROWS:
            break
    return [
        column_name for column_name in training_source.schema.names if column_name in time_columns
    ]


def _can_contain_times(data_type: pa.DataType) -> bool:
    type_predicates = (
        *(pa.types.is_timestamp, pa.types.is_date, pa.types.is_integer, pa.types.is_floating),
        *(pa.types.is_decimal, pa.types.is_string, pa.types.is_large_string),
        pa.types.is_string_view,
    )
    return any(predicate(data_type) for predicate in type_predicates)


def _is_list_or_json_type(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.JsonType) or is_list_type(data_type)


def _get_unsupported_type_reason(
    column: pa.Field, source: Source, is_declared_list: bool
) -> str | None:
    """Return the reason why the type of `column` is unsupported for a feature, or None."""
    data_type = get_value_type(column.type)
    if has_uuids(data_type):
        return None
    if isinstance(data_type, pa.JsonType):
        return None if _contains_flat_arrays(column.name, source) else "it contains nested values"
    if is_list_type(data_type) and not pa.types.is_nested(
        element_type := get_value_type(data_type.value_type)
    ):
        if pa.types.is_temporal(element_type) or is_binary_type(element_type):
            return "it contains lists of times or bytes"
        is_vector = pa.types.is_floating(element_type) and not is_declared_list
        return FLOAT_LIST_REASON if is_vector else None
    if pa.types.is_nested(data_type):
        return "it contains nested values"
    if pa.types.is_temporal(data_type) and not (
        pa.types.is_date(data_type) or pa.types.is_timestamp(data_type)
    ):
        return "it contains durations or times of day; write them as numbers"
    if isinstance(data_type, pa.BaseExtensionType):
        return f"it has the type {data_type.extension_name}; write it as text or numbers"
    if is_binary_type(data_type) and not _contains_text(column.name, source):
        return "it contains raw bytes"
    return None


def _find_first_non_null_batch(name: str, source: Source) -> pa.Table | None:
    """Return the first batch of `source` with a non-null value in column `name`, or None."""
    batches = (batch for _, batch in source.read_batches([name]))
    return next((batch for batch in batches if batch[name].null_count < len(batch)), None)


def _contains_flat_arrays(name: str, source: Source) -> bool:
    if (batch := _find_first_non_null_batch(name, source)) is None:
        return False
    text = pc.replace_substring_regex(
        normalize_column_type(batch, name, source.name), QUOTED_TOKEN, ""
    )
    return pc.all(pc.match_substring_regex(text, r"^\[[^\[{]*$")).as_py()


def _contains_text(name: str, source: Source) -> bool:
    if (batch := _find_first_non_null_batch(name, source)) is None:
        return True
    try:
        text = normalize_column_type(batch, name, source.name)
    except FeaturelabError:
        return False
    if is_binary_type(text.type):  # UUIDs
        return True
    return not pc.any(pc.match_substring_regex(text, r"[\x00-\x08]")).as_py()


def _get_default_exclusion_reason(column: pa.Field, sources: list[Source]) -> str | None:
    """Return the exclusion reason if `column` would be unavailable at prediction time, or None."""
    column_name, training_source = column.name, sources[0]
    if not training_source.files:
        return None
    hint = "; add it to --categorical or --numeric to include it"
    index_columns = (training_source.schema.pandas_metadata or {}).get("index_columns", [])
    if column_name in index_columns or SAVED_INDEX_PATTERN.fullmatch(column_name):
        return "it is a saved row index" + hint
    if UNNAMED_COLUMN_KEY in (column.metadata or {}):
        return "it has no name, like a saved row index" + hint
    if column_name in training_source.keys and is_date_key(column_name, training_source.files[-1]):
        return "it is the partitions' date; see --time"
    if column_name in training_source.keys and any(
        column_name not in source.schema.names for source in sources
    ):
        return "it is a partition key that the held-out rows lack"
    if (
        column_name
        not in training_source.table.schemas[
            last_file := list(training_source.table.schemas)[-1]
        ].names
    ):
        return f"the last file, {last_file}, lacks it" + hint
    return None
