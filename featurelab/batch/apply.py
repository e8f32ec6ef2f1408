"""Apply a spec to input files in batches, and write the output as Parquet."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurelab.batch.drift import DriftCounter
from featurelab.batch.log_files import BackfilledBatch, BackfilledFiles
from featurelab.batch.output_metadata import OutputMetadata
from featurelab.errors import FeaturelabError
from featurelab.io.decimal_commas import NUMBER_PATTERN
from featurelab.io.delimited import drop_blank_rows
from featurelab.io.files import Layout, TableReader, require_columns
from featurelab.io.layout import match_name_case
from featurelab.io.locations import Location, write_atomically
from featurelab.io.parquet import get_value_type, normalize_column_type
from featurelab.io.partitions import parse_hive_values
from featurelab.io.table_formats import is_table_partition
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.frames import DIGEST_KEY, convert_arrow_column
from featurelab.spec.ops import Categorize, ListParser
from featurelab.spec.state.reader import read_seconds

# Other writers' copies of the schema, which would make their readers ignore the new columns.
STALE_METADATA_KEYS = (
    b"org.apache.spark.sql.parquet.row.metadata",
    b"parquet.avro.schema",
    b"avro.schema",
    b"iceberg.schema",
    b"featurelab.",
)


def get_fitted_layout(spec: CrossSpec, charset: str | None = None) -> Layout:
    """Return the `Layout` with which to read input files for `spec`.

    The layout preserves spaces and commas in vocabulary values.
    """
    vocabularies = [
        (field.column, field.vocabulary["value"])
        for field in spec.fields
        if isinstance(field, Categorize)
    ]
    punctuated_values = [
        (column_name, text_values.filter(text_values.str.contains("[.,]")))
        for column_name, text_values in vocabularies
    ]
    list_columns = [node.columns[0] for node in spec.nodes if isinstance(node, ListParser)]
    return replace(
        spec.layout,
        charset=charset or spec.layout.charset,
        decimal_comma=spec.source.get("decimal_comma"),
        verbatim_columns=[
            column_name
            for column_name, text_values in punctuated_values
            if text_values.str.contains(NUMBER_PATTERN).any()
        ]
        + list_columns,
        keep_spaces=any(
            len(vocabulary) > 0 and vocabulary.str.starts_with(" ").all()
            for _, vocabulary in vocabularies
        ),
    )


def open_input(
    spec: CrossSpec,
    files: Sequence[Location],
    partition_keys: Sequence[str],
    charset: str | None = None,
) -> TableReader:
    """Return a reader of `files`, validated against `spec`. `partition_keys` become columns."""
    layout = get_fitted_layout(spec, charset)
    columns = [*layout.expected_columns, *match_name_case(partition_keys, layout.expected_columns)]
    table_reader = TableReader(files, replace(layout, expected_columns=columns))
    # Earlier files may date from before a column was added, but the newest must have it.
    last_file = list(table_reader.schemas)[-1]
    require_columns(spec.feature_columns, table_reader.schemas[last_file].names, str(last_file))
    # Without its time, a historical row could be served a state that includes its label.
    if spec.history and (
        files_without_time := table_reader.list_files_without_column(spec.history.time)
    ):
        raise FeaturelabError(
            f"{files_without_time[0]} has no column {spec.history.time!r}; history features "
            "require each row's time to prevent label leakage"
        )
    spec.validate_no_output_columns(table_reader.schema.names)
    passthrough_columns = [
        column_name
        for column_name in table_reader.schema.names
        if column_name not in layout.expected_columns
    ]
    table_reader.layout = replace(
        table_reader.layout, verbatim_columns=[*layout.verbatim_columns, *passthrough_columns]
    )
    return table_reader


def write_features(
    drift_counter: DriftCounter,
    table_reader: TableReader,
    files: Sequence[Location],
    output: Location,
    metadata: OutputMetadata,
    backfilled_files: BackfilledFiles | None = None,
) -> None:
    """Write the rows of `files` to `output` in order, with the features of `drift_counter.spec`."""
    spec, row_count = drift_counter.spec, 0
    input_schema = _unify_schemas(
        {file: table_reader.schemas[file] for file in files if file in table_reader.schemas},
        table_reader.schema,
    )
    input_schema = pa.schema(
        [field for field in input_schema if field.name not in spec.sizes], input_schema.metadata
    )
    read_columns = spec.feature_columns + spec.select_optional_columns(table_reader.schema.names)
    column_names = list(dict.fromkeys(input_schema.names + read_columns))
    # In a mirror, the directory names contain the partition keys already.
    path_columns = (
        match_name_case(list(parse_hive_values(output)), read_columns)
        if metadata.input_digest
        else []
    )
    is_table = is_table_partition(files[0])
    output_fields = [
        field
        for field in input_schema
        if not (field.name in path_columns and (is_table or field.name in read_columns))
    ]
    inherited_metadata = {
        key: value
        for key, value in (input_schema.metadata or {}).items()
        if not key.startswith(STALE_METADATA_KEYS)
    }
    output_schema = pa.schema(
        output_fields + [pa.field(feature_name, pa.int32()) for feature_name in spec.sizes],
        inherited_metadata | {DIGEST_KEY.encode(): spec.digest},
    )
    with (
        write_atomically(output) as temporary_path,
        pq.ParquetWriter(temporary_path, output_schema) as writer,
    ):
        for file in files:
            first_row_index = row_count
            for batch in filter(len, table_reader.read_file(file, column_names)):
                output_columns = [_cast_column(batch, field, file) for field in output_fields]
                history_batch = (
                    backfilled_files.get_batch(file, row_count - first_row_index, len(batch))
                    if backfilled_files
                    else None
                )
                output_columns += _compute_feature_columns(
                    drift_counter, batch, file, history_batch
                )
                writer.write_table(pa.table(output_columns, schema=output_schema))
                row_count += len(batch)
                drift_counter.blank_row_count += len(batch) - len(drop_blank_rows(batch))
            if backfilled_files and row_count - first_row_index != len(
                backfilled_files.row_ranges[file]
            ):
                raise FeaturelabError(f"{file} changed while it was being read; run again")
        writer.add_key_value_metadata(metadata.to_footer(output_schema.names, row_count))


def _compute_feature_columns(
    drift_counter: DriftCounter,
    batch: pa.Table,
    file: Location,
    backfilled_batch: BackfilledBatch | None,
) -> list[pa.Array]:
    spec = drift_counter.spec
    input_batch = batch.select([])  # it keeps its length even for a spec that reads no column
    for column_name in spec.feature_columns:
        input_batch = input_batch.append_column(
            column_name, normalize_column_type(batch, column_name, str(file))
        )
    try:
        codes = spec.encode_fields(
            input_batch, backfilled_batch.codes if backfilled_batch else None
        )
        if (history := spec.history) and not backfilled_batch:
            event_times = convert_arrow_column(batch[history.time], history.time)
            if history.is_stale_at(event_times):
                drift_counter.is_stale = True
                last_time = np.nanmax(read_seconds(event_times, history))
                history.validate_age(
                    last_time, history.period, bool(spec.source.get("update_every"))
                )
    except FeaturelabError as error:
        raise FeaturelabError(f"in {file}, {error}") from error
    features = spec.compute_features(codes, backfilled_batch.outputs if backfilled_batch else None)
    drift_counter.add_batch(file, input_batch, codes, features)
    return [column.to_arrow() for column in features]


def _unify_schemas(schemas: dict[Location, pa.Schema], default_schema: pa.Schema) -> pa.Schema:
    """Return the union of `schemas`, using each column's widest type.

    Return `default_schema` if `schemas` is empty. Text is never unified with a numeric type,
    because the text `0870` differs from the number 870.
    """
    fields_by_name: dict[str, pa.Field] = {}
    for file, schema in schemas.items():
        for field in schema:
            existing_field = fields_by_name.setdefault(field.name, field)
            if existing_field.type != field.type:
                fields_by_name[field.name] = _widen_field(existing_field, field, file)
    if not fields_by_name:
        return default_schema
    unified_fields = [
        unified_field.with_nullable(True) if len(schemas) > 1 else unified_field
        for unified_field in fields_by_name.values()
    ]
    return pa.schema(unified_fields, next(iter(schemas.values())).metadata)


def _widen_field(existing_field: pa.Field, field: pa.Field, file: Location) -> pa.Field:
    data_types = [get_value_type(existing_field.type), get_value_type(field.type)]
    data_types = [
        pa.large_string() if data_type == pa.string_view() else data_type
        for data_type in data_types
    ]
    try:
        schemas = [pa.schema([(field.name, data_type)]) for data_type in data_types]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0)
    except pa.ArrowException as error:
        raise FeaturelabError(
            f"column {field.name!r} of {file} is {field.type}, but {existing_field.type} in "
            "earlier files; specify a directory as the output"
        ) from error


def _cast_column(batch: pa.Table, field: pa.Field, file: Location) -> pa.ChunkedArray:
    column = batch[field.name]
    try:
        return column if column.type == field.type else column.cast(field.type)
    except pa.ArrowException as error:
        raise FeaturelabError(
            f"column {field.name!r} of {file} would lose values as {field.type}, its type in "
            "other files; specify a directory as the output"
        ) from error
