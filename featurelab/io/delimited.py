"""Read CSV and other delimited text as string columns."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import clevercsv
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from featurelab.errors import FeaturelabError
from featurelab.io.layout import SEMICOLON_DELIMITER_KEY, UNNAMED_COLUMN_KEY, Layout
from featurelab.io.locations import Location
from featurelab.io.quotes import UnclosedQuoteError, find_merged_row, split_complete_rows
from featurelab.io.text import MAX_ROW_BYTES, find_last_line_end, raise_if_row_too_long

DELIMITERS = [",", "\x01", "\t", ";", "|"]
MAX_HEADER_LINES = 50  # the number of lines that are searched for a header
MAX_SNIFFED_CHARACTERS = 4000  # per line
BLOCK_BYTES = 1 << 20
TOTALS_LABELS = ("total", "totals", "grand total", "sum")
QUOTING_HINT = "enclose the field in quotes, and double each quote inside it"


@dataclass(frozen=True)
class _Header:
    delimiter: str
    schema: pa.Schema
    lines: list[str]  # the lines before the first data row
    skip_initial_space: bool = False  # a space follows each delimiter


def read_delimited(file: Location, chunks: Iterator[bytes], layout: Layout) -> Iterator[pa.Table]:
    """Yield an empty table with the schema of `file`, then the rows in `chunks` as batches.

    Yield nothing if `file` is blank.
    """
    prefix_bytes = b""
    for chunk in chunks:
        prefix_bytes += chunk
        if (
            len(prefix_bytes.split(b"\n", MAX_HEADER_LINES)) > MAX_HEADER_LINES
            or len(prefix_bytes) > MAX_ROW_BYTES
        ):
            raise_if_row_too_long(
                file,
                prefix_bytes[find_last_line_end(prefix_bytes) :],
                prefix_bytes.count(b"\n") + 1,
            )
            break
    if not prefix_bytes.strip():
        return
    lines = [
        line.decode() for line in itertools.islice(_split_lines(prefix_bytes), MAX_HEADER_LINES)
    ]
    if not any(line.strip() for line in lines):
        raise FeaturelabError(f"{file} starts with {len(lines)} blank lines; remove them")
    if "\0" in lines[0][:200]:
        raise UnicodeError
    header = _detect_header(lines, layout)
    _raise_if_not_split(file, lines, header, layout)
    yield header.schema.with_metadata(
        {SEMICOLON_DELIMITER_KEY: b""} if header.delimiter == ";" else {}
    ).empty_table()

    remaining_bytes = prefix_bytes[len("".join(header.lines).encode()) :]
    last_batch = header.schema.empty_table()
    for table in _parse_chunks(file, remaining_bytes, chunks, header):
        if not layout.keep_blank_rows:
            table = drop_blank_rows(table)
        last_batch = table if len(table) else last_batch
        yield table
    _raise_if_totals_row(file, last_batch)


def _raise_if_not_split(file: Location, lines: list[str], header: _Header, layout: Layout) -> None:
    """Raise if `file` parses as one column, and `layout` expects other columns."""
    first_line = next(line.strip("\r\n") for line in lines if line.strip())
    if header.lines:
        expected_columns = {name.casefold() for name in layout.expected_columns}
        is_unexpected = (
            bool(expected_columns) and header.schema.names[0].casefold() not in expected_columns
        )
    else:
        is_unexpected = len(layout.names) > 2 if layout.names else len(layout.expected_columns) > 0
    if not is_unexpected:
        return
    if len(header.schema) > 1 and any(
        len(fields) > 1 for fields, _ in _split_rows(lines, header.delimiter)
    ):
        return
    separator_counts = Counter(re.findall(r"[^\w.\"'-]+", first_line)).most_common(1)
    cause = "it may use a delimiter that is not supported"
    if separator_counts and separator_counts[0][0].strip(" ") in DELIMITERS:
        cause = "quotes may enclose each entire line"
    elif separator_counts:
        cause = f"its delimiter is probably {separator_counts[0][0]!r}, which is not supported"
    raise FeaturelabError(
        f"{file} parses as one column, with the first line {first_line[:100]!r}; {cause}. "
        "Separate the columns with commas, semicolons, tabs, pipes or Ctrl-A"
    )


def drop_blank_rows(table: pa.Table) -> pa.Table:
    if not all(column.null_count for column in table.columns):
        return table
    return table.filter(sum(column.is_valid().to_numpy() for column in table.columns) > 0)


def _raise_if_totals_row(file: Location, table: pa.Table) -> None:
    """Raise if the last row of `table` is a totals row.

    Such a row contains a null, and starts with a `TOTALS_LABELS` value that no other row starts
    with.
    """
    last_row = [column[-1].as_py() for column in table.columns] if len(table) > 2 else [None]
    has_totals_label = (last_row[0] or "").strip(" :").lower() in TOTALS_LABELS and None in last_row
    if has_totals_label and pc.index(table.column(0), last_row[0]).as_py() == len(table) - 1:
        raise FeaturelabError(f"{file} ends with a row of totals, {last_row[0]!r}; remove that row")


def _split_lines(text: bytes) -> Iterator[bytes]:
    return (line_match[0] for line_match in re.finditer(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text))


def _detect_delimiter(lines: list[str], expected_columns: set[str], column_count: int) -> str:
    """Return the delimiter of `lines`.

    Fields may contain lists, so the sniffer is restricted to the delimiters that best match
    `expected_columns` and `column_count`.
    """
    lines = [line.strip("\r\n").casefold() for line in lines if line.strip()]

    def score_delimiter(delimiter: str) -> tuple[int, int, bool, bool]:
        """Return a sort key for `delimiter`; higher is better.

        The criteria, in priority order, are the number of expected column names matched, the index
        of the first line with that many matches, whether the column count matches, and whether
        `delimiter` is a control character that occurs in most lines.
        """
        rows = [line.split(delimiter) if delimiter in line else [] for line in lines]
        match_counts = [
            len(expected_columns & {field.strip(' "') for field in row}) for row in rows
        ]
        matches_column_count = len(rows[0]) > 0 and len(rows[0]) in (column_count, column_count - 1)
        is_control = not delimiter.isprintable() and 2 * sum(map(bool, rows)) > len(rows)
        return (
            max(match_counts),
            -match_counts.index(max(match_counts)),
            matches_column_count,
            is_control,
        )

    delimiter_scores = {delimiter: score_delimiter(delimiter) for delimiter in DELIMITERS}
    candidate_delimiters = [
        candidate
        for candidate in DELIMITERS
        if delimiter_scores[candidate] == max(delimiter_scores.values())
    ]
    # Field values are masked, since the sniffer's type detection is slow.
    sample_text = "\n".join(line[:MAX_SNIFFED_CHARACTERS] for line in lines)
    masked_sample = re.sub(r'(?:"[^"\t\x01]*"|[^,;|\t\x01\n])+', "x", sample_text)
    dialect = clevercsv.Sniffer().sniff(masked_sample, candidate_delimiters)
    return (dialect and dialect.delimiter) or candidate_delimiters[0]


def _detect_header(lines: list[str], layout: Layout) -> _Header:
    expected_columns = {name.casefold() for name in layout.expected_columns if layout.header}
    rows = _split_rows(
        lines, delimiter := _detect_delimiter(lines, expected_columns, len(layout.names))
    )
    max_field_count = max(sum(map(bool, row_values)) for row_values, _ in rows)

    def score_header_row(row: tuple[list[str], int]) -> tuple[int, bool]:
        """Return `(expected name count, has enough values)` for `row`, as a sort key.

        Title lines and blank lines sort last, since they have few values and no expected column
        name.
        """
        nonempty_values = [value.strip().casefold() for value in row[0] if value]
        if match_count := len(expected_columns.intersection(nonempty_values)):
            return match_count, 2 * len(nonempty_values) > max_field_count
        return 0, len(nonempty_values) >= min(max_field_count, 2)

    first_row, end_line = max(rows, key=score_header_row)
    if layout.header or 2 * len(set(first_row) & set(layout.names)) > len(first_row):
        fields = [
            pa.field(name.strip(), pa.string())
            if name.strip()
            else pa.field(f"column_{column_index}", pa.string(), metadata={UNNAMED_COLUMN_KEY: b""})
            for column_index, name in enumerate(first_row)
        ]
        has_initial_space = 0 < len(first_row) - 1 == lines[end_line - 1].count(delimiter + " ")
        has_initial_space = (
            has_initial_space and lines[end_line - 1].count(delimiter) == len(first_row) - 1
        )
        return _Header(
            delimiter,
            pa.schema(fields),
            lines[:end_line],
            has_initial_space and not layout.keep_spaces,
        )
    column_names = list(layout.names) or [
        f"column_{column_index}" for column_index in range(len(first_row))
    ]
    if len(first_row) == len(column_names) - 1:
        column_names = [name for name in column_names if name != layout.optional_column]
    return _Header(delimiter, pa.schema([(name, pa.string()) for name in column_names]), [])


def _split_rows(lines: list[str], delimiter: str) -> list[tuple[list[str], int]]:
    """Return `(fields, last line number)` for each row in `lines`."""
    previous_limit = csv.field_size_limit(4 * MAX_ROW_BYTES)  # the limit is process-wide
    try:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return [(fields, reader.line_num) for fields in reader]
    finally:
        csv.field_size_limit(previous_limit)


def _parse_chunks(
    file: Location, remainder: bytes, chunks: Iterator[bytes], header: _Header
) -> Iterator[pa.Table]:
    delimiter, line_offset = header.delimiter.encode(), len(header.lines)
    space_pattern = re.compile(rb'("[^"]*(?:"|\Z))|(%b) +' % re.escape(delimiter))
    for chunk in itertools.chain(chunks, [None]):
        remainder += chunk or b""
        if header.skip_initial_space:
            remainder = space_pattern.sub(rb"\1\2", remainder)
        try:
            row_bytes, remainder = split_complete_rows(
                remainder, delimiter, len(header.schema), is_last=chunk is None
            )
        except UnclosedQuoteError as error:
            raise FeaturelabError(
                f"{file} has a quote that is never closed, in line "
                f"{line_offset + error.line_offset + 1}; {QUOTING_HINT}"
            ) from None
        if row_bytes:
            table = _parse_rows(file, row_bytes, header, line_offset)
            if (
                b'"' in row_bytes
                and (row_index := find_merged_row(table, header.delimiter)) is not None
            ):
                raise FeaturelabError(
                    f"{file} has a quote in line {line_offset + row_index + 1} that merges the "
                    f"following rows into one field; {QUOTING_HINT}, or save the table as Parquet"
                )
            line_offset += len(table)
            yield table
        raise_if_row_too_long(file, remainder, line_offset + 1)


def _compute_block_size(row_bytes: bytes) -> int:
    """Return the block size in bytes for parsing `row_bytes`.

    A block that fits in the CPU cache parses twice as fast, but no row may exceed the block size.
    """
    half_block = BLOCK_BYTES // 2
    has_short_rows = all(
        row_bytes.find(b"\n", byte_offset, byte_offset + half_block) >= 0
        for byte_offset in range(0, len(row_bytes) - half_block, half_block)
    )
    return BLOCK_BYTES if has_short_rows and b'"' not in row_bytes else len(row_bytes) + 1


def _parse_rows(
    file: Location, row_bytes: bytes, header: _Header, line_offset: int, use_threads: bool = True
) -> pa.Table:
    invalid_rows = []

    def handle_invalid_row(invalid_row: pyarrow.csv.InvalidRow) -> str:
        if not invalid_row.text.strip():
            return "skip"
        invalid_rows.append(invalid_row)
        return "error"

    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(row_bytes),
            pyarrow.csv.ReadOptions(
                use_threads=use_threads,
                block_size=_compute_block_size(row_bytes),
                column_names=header.schema.names,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter,
                newlines_in_values=b'"' in row_bytes,
                invalid_row_handler=None if use_threads else handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=header.schema, null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid:
        if use_threads:  # Arrow numbers invalid rows only when single-threaded
            return _parse_rows(file, row_bytes, header, line_offset, use_threads=False)
        row_bytes.decode()  # raises UnicodeError, which has a separate message
        if not invalid_rows:
            raise
        invalid_row = invalid_rows[0]
        raise FeaturelabError(
            f"cannot read {file}: Row #{line_offset + invalid_row.number}: Expected "
            f"{invalid_row.expected_columns} columns, got {invalid_row.actual_columns}: "
            f"{invalid_row.text[:80]!r}; fix or remove that row"
        ) from None
    return pa.table(table.columns, schema=header.schema)
