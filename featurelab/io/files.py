"""Stream files of any supported format, or directories of them, as Arrow batches."""

import itertools
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property

import pyarrow as pa

from featurelab.errors import FeaturelabError, format_error_cause
from featurelab.io.decimal_commas import convert_decimal_commas, has_decimal_comma
from featurelab.io.delimited import read_delimited
from featurelab.io.json_lines import read_json_lines
from featurelab.io.layout import (
    SEMICOLON_DELIMITER_KEY,
    Layout,
    match_name_case,
    require_columns,
    validate_unique_names,
)
from featurelab.io.listing import list_data_files
from featurelab.io.locations import Location, compute_content_digest
from featurelab.io.parquet import BATCH_ROWS, is_parquet, read_parquet
from featurelab.io.partitions import parse_hive_values
from featurelab.io.table_formats import (
    compute_partition_digest,
    is_table_partition,
    read_table_partition,
)
from featurelab.io.text import read_utf8_chunks

__all__ = ["BATCH_ROWS", "Layout", "list_data_files", "require_columns", "validate_unique_names"]

ROW_GROUP_SIZE = 65_536  # in Parquet files of codes, which training reads in shuffled blocks
CHUNK_VALUES = 20_000_000  # a larger chunk has fewer distinct values for each row
CODES_FORMAT = {"write_statistics": False, "use_dictionary": False, "compression": "lz4"}
# Also matches JSON in an array or after a comment, for which the reader raises a specific error.
JSON_START = re.compile(rb'((#|//|```).*\n)?\s*+(\[\s*)?\{\s*("([^"\\]|\\.)*"\s*:|\})')


class TableReader:
    """A reader for the files of one table, which may have missing columns or different types."""

    def __init__(self, files: Sequence[Location], layout: Layout) -> None:
        self.layout = layout
        self.schemas: dict[Location, pa.Schema] = {}  # of the non-empty files
        self._fields: dict[str, pa.Field] = {}
        for file in files:
            with closing(_read_file(file, layout)) as batches:
                for empty_table in itertools.islice(batches, 1):
                    self._add_schema(file, empty_table)
        if not self.schemas:
            raise FeaturelabError(f"{files[0]} is empty")
        first_schema = next(iter(self.schemas.values()))
        self.schema = pa.schema(self._fields.values(), first_schema.metadata)

    def _add_schema(self, file: Location, empty_table: pa.Table) -> None:
        known_fields = self._fields
        named_fields = zip(
            empty_table.schema, match_name_case(empty_table.column_names, known_fields), strict=True
        )
        schema = pa.schema(
            [field.with_name(name) for field, name in named_fields], empty_table.schema.metadata
        )
        if known_fields and (mismatched_columns := known_fields.keys() ^ set(schema.names)):
            # Headerless columns are identified by index, so all files must have the same ones.
            is_positional = not self.layout.header and not self.layout.names
            common_columns = known_fields.keys() & set(schema.names)
            expected_columns = set(self.layout.expected_columns)
            has_majority_overlap = 2 * len(common_columns) > min(len(known_fields), len(schema))
            if is_positional or not (
                has_majority_overlap
                or (len(expected_columns) > 1 and expected_columns <= common_columns)
            ):
                raise FeaturelabError(
                    f"{file} and {next(iter(self.schemas))} have different columns: "
                    f"{min(mismatched_columns)[:60]!r} is in only one; use a separate "
                    "directory for each table"
                )
        self.schemas[file] = schema
        for field in schema:
            if field.name not in known_fields or known_fields[field.name].type == pa.null():
                known_fields[field.name] = field.with_nullable(True)

    def has_semicolons(self, file: Location) -> bool:
        return file in self.schemas and SEMICOLON_DELIMITER_KEY in (
            self.schemas[file].metadata or {}
        )

    @cached_property
    def has_decimal_comma(self) -> bool:
        """Whether the semicolon-delimited files use decimal commas. Detection may scan all rows."""
        if self.layout.decimal_comma is not None:
            return self.layout.decimal_comma
        semicolon_files = filter(self.has_semicolons, self.schemas)
        batches = (batch for file in semicolon_files for batch in _read_file(file, self.layout))
        return any(map(has_decimal_comma, filter(len, batches)))

    def _convert_numbers(self, file: Location, batch: pa.Table) -> pa.Table:
        """Return `batch` of `file` with decimal commas converted to points.

        `has_decimal_comma` is evaluated only if the result depends on it.
        """
        if not (len(batch) and self.has_semicolons(file)) or self.layout.decimal_comma is False:
            return batch
        converted_batch = convert_decimal_commas(
            batch, [*self.layout.verbatim_columns, *parse_hive_values(file)]
        )
        return (
            converted_batch
            if not converted_batch.equals(batch) and self.has_decimal_comma
            else batch
        )

    def list_files_without_column(self, name: str) -> list[Location]:
        return [file for file, schema in self.schemas.items() if name not in schema.names]

    def read_file(self, file: Location, names: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the columns `names` of `file` in batches. Columns absent from `file` are null."""
        if file not in self.schemas:
            return
        file_schema = self.schemas[file]
        for batch in _read_file(file, self.layout):
            if len(batch.schema) != len(file_schema):
                raise FeaturelabError(f"{file} changed while it was being read; rerun the command")
            columns = dict(
                zip(file_schema.names, self._convert_numbers(file, batch).columns, strict=True)
            )
            for name in set(names) - columns.keys():
                columns[name] = pa.nulls(len(batch), self._fields[name].type)
            yield pa.table({name: columns[name] for name in names})


def compute_input_digest(file: Location) -> str:
    return (
        compute_partition_digest(file) if is_table_partition(file) else compute_content_digest(file)
    )


def read_batches(files: Sequence[Location], layout: Layout) -> Iterator[pa.Table]:
    """Yield all rows of `files`, with the union of their columns. Text files yield strings."""
    reader = TableReader(files, layout)
    return (batch for file in files for batch in reader.read_file(file, reader.schema.names))


def coalesce_batches(
    batches: Iterable[tuple[Location | None, pa.Table]],
) -> Iterator[tuple[Location | None, pa.Table]]:
    """Yield `batches`, concatenating consecutive batches that have the same file and schema.

    A concatenated batch is yielded once it has at least `CHUNK_VALUES` values.
    """
    pending_batches: list[pa.Table] = []
    previous_file = None
    for file, batch in batches:
        is_full = sum(map(len, pending_batches)) * batch.num_columns >= CHUNK_VALUES
        if pending_batches and (
            is_full or file != previous_file or batch.schema != pending_batches[0].schema
        ):
            yield previous_file, pa.concat_tables(pending_batches)
            pending_batches = []
        if len(batch) > 0:
            pending_batches.append(batch)
        previous_file = file
    if pending_batches:
        yield previous_file, pa.concat_tables(pending_batches)


def _read_file(file: Location, layout: Layout) -> Generator[pa.Table, None, None]:
    """Yield an empty table with the schema of `file`, then its rows in batches.

    Yield nothing if `file` is empty.
    """
    partition_values = parse_hive_values(file)
    partition_values = dict(
        zip(
            match_name_case(list(partition_values), layout.expected_columns),
            partition_values.values(),
            strict=True,
        )
    )
    try:
        for batch in _dispatch_reader(file, layout):
            validate_unique_names(batch.column_names, str(file))
            if (
                column_names := match_name_case(batch.column_names, layout.expected_columns)
            ) != batch.column_names:
                batch = batch.rename_columns(column_names).replace_schema_metadata(
                    batch.schema.metadata
                )
            for partition_key, partition_value in partition_values.items():
                if partition_key in layout.expected_columns and partition_key not in column_names:
                    partition_column = pa.repeat(
                        pa.scalar(partition_value, pa.string()), len(batch)
                    )
                    batch = batch.append_column(partition_key, partition_column)
            yield batch
    except FeaturelabError:
        raise
    except UnicodeError as error:
        raise FeaturelabError(
            f"{file} is not Parquet, nor valid text in {layout.charset or 'one character set'}; "
            "specify the encoding with --charset, or save it as CSV in UTF-8"
        ) from error
    except Exception as error:  # exception classes differ between the decompressors
        raise FeaturelabError(f"cannot read {file}: {format_error_cause(error)}") from error


def _dispatch_reader(file: Location, layout: Layout) -> Iterator[pa.Table]:
    if is_table_partition(file):
        return read_table_partition(file)
    if is_parquet(file):
        return read_parquet(file)
    chunks = read_utf8_chunks(file, layout.charset)
    first_chunk = next(chunks, b"")
    if JSON_START.match(first_chunk):
        return read_json_lines(file, layout.charset)
    return read_delimited(file, itertools.chain([first_chunk], chunks), layout)
