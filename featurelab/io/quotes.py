"""Split delimited text into complete rows, and normalize their quoting to RFC 4180.

Arrow's parser accepts nonstandard quoting, and corrupts those fields. Its escape option cannot
handle Spark's `\\"`, since it also removes the backslash from an unquoted `\\N`. A sniffer inspects
only the first rows. Therefore every chunk is validated here, and rewritten if its quoting is
nonstandard.
"""

import re

import pyarrow as pa
import pyarrow.compute as pc

from featurelab.io.text import find_last_line_end

ALWAYS_QUOTED_DELIMITERS = b",;"  # writers of other delimiters often do not escape quotes
MAX_BACKTRACK_LINES = 200  # the lines to search backwards for one that ends outside quotes


class UnclosedQuoteError(Exception):
    def __init__(self, line_offset: int) -> None:
        self.line_offset = line_offset


def split_complete_rows(
    text: bytes, delimiter: bytes, column_count: int, is_last: bool
) -> tuple[bytes, bytes]:
    """Return the complete rows at the start of `text`, and the remainder for the next chunk."""
    end_offset = len(text) if is_last else find_last_line_end(text)
    if b'"' not in text:
        return text[:end_offset], text[end_offset:]
    end_offset = end_offset if is_last else _find_unquoted_line_end(text, end_offset)
    row_bytes, terminators = text[:end_offset], re.escape(delimiter) + rb"\r\n"
    is_always_quoted = delimiter in ALWAYS_QUOTED_DELIMITERS
    if _matches_quote_style(
        row_bytes, rb'"(?:[^"%b]|"")*"' % (b"" if is_always_quoted else terminators), terminators
    ):
        return row_bytes, text[end_offset:]

    # If every line is a complete row, a quote that appears to span lines or fields is a literal.
    has_literal_quotes = not is_always_quoted and all(
        line.count(delimiter) == column_count - 1 for line in row_bytes.splitlines() if line.strip()
    )
    excluded_bytes = terminators if has_literal_quotes else b""
    doubled_pattern, escaped_pattern = (
        rb'"(?:[^"%b]|"")*"' % excluded_bytes,
        rb'"(?:[^"\\%b]|\\[^\r\n])*"' % excluded_bytes,
    )
    quote_patterns = [b"(?P<doubled>%b)" % doubled_pattern, b"(?P<escaped>%b)" % escaped_pattern]
    if b'\\"' in row_bytes and _matches_quote_style(row_bytes, escaped_pattern, terminators):
        quote_patterns.reverse()
    quoted_pattern = b"|".join(quote_patterns).replace(
        b")*", b")*+"
    )  # no backtracking, which costs memory
    field_pattern = rb'(?=")(?<![^%b])(?:(?:%b)(?![^%b])|"[^%b]*)' % (
        terminators,
        quoted_pattern,
        terminators,
        terminators,
    )
    # Defer the second half, so that a truncated field is not parsed as an unmatched quote.
    end_offset = end_offset if is_last else find_last_line_end(text, len(text) // 2)
    return _normalize_quotes(text, re.compile(field_pattern), end_offset, is_last, is_always_quoted)


def _find_unquoted_line_end(text: bytes, end_offset: int) -> int:
    quote_count, line_end_offset = text.count(b'"', 0, end_offset), end_offset
    for _ in range(MAX_BACKTRACK_LINES):
        if quote_count % 2 == 0:
            return line_end_offset or end_offset
        previous_offset = find_last_line_end(text, line_end_offset - 1)
        quote_count, line_end_offset = (
            quote_count - text.count(b'"', previous_offset, line_end_offset),
            previous_offset,
        )
    return end_offset


def _matches_quote_style(row_bytes: bytes, quoted_pattern: bytes, terminators: bytes) -> bool:
    field_pattern = rb'(?:%b|[^"%b]*)' % (quoted_pattern, terminators)
    rows_pattern = rb"\A%b(?:[%b]%b)*\z" % (field_pattern, terminators, field_pattern)
    return pc.match_substring_regex(pa.scalar(row_bytes, pa.large_binary()), rows_pattern).as_py()


def _normalize_quotes(
    text: bytes, field_pattern: re.Pattern[bytes], end_offset: int, is_last: bool, must_close: bool
) -> tuple[bytes, bytes]:
    segments, copied_offset = [], 0
    for match in field_pattern.finditer(text):
        if match.start() >= end_offset:
            break
        if match.end() > end_offset:
            line_break = re.compile(rb"[\r\n]").search(text, match.end())
            if not line_break and not is_last:
                return b"", text
            end_offset = line_break.end() if line_break else len(text)
        if match["doubled"]:
            continue
        field_bytes = match[0]
        if match["escaped"]:
            field_bytes = re.sub(rb'\\(["\\])', rb"\1", field_bytes[1:-1])
        elif must_close and field_bytes.count(b'"') == 1:
            raise UnclosedQuoteError(text.count(b"\n", 0, match.start()))
        segments += [
            text[copied_offset : match.start()],
            b'"',
            field_bytes.replace(b'"', b'""'),
            b'"',
        ]
        copied_offset = match.end()
    return b"".join([*segments, text[copied_offset:end_offset]]), text[end_offset:]


def find_merged_row(table: pa.Table, delimiter: str) -> int | None:
    """Return the index of the first row of `table` with a field that merges rows, or None.

    Such a field results when two literal quotes are parsed as enclosing quotes. The field then
    contains line breaks and `delimiter`.
    """
    last_index = table.num_columns - 1
    for column_index, column in enumerate(table.columns if last_index else []):
        if not any(b"\n" in chunk.buffers()[2].to_pybytes() for chunk in column.chunks):
            continue
        newline_counts, delimiter_counts = (
            pc.count_substring(column, "\n"),
            pc.count_substring(column, delimiter),
        )
        candidate_mask = pc.and_(
            pc.greater(newline_counts, 0),
            pc.equal(delimiter_counts, pc.multiply(newline_counts, last_index)),
        )
        is_prose = pc.equal(delimiter_counts, pc.count_substring(column, delimiter + " "))
        for row_index in pc.indices_nonzero(pc.and_not(candidate_mask, is_prose)).to_pylist():
            first_count, *middle_counts, _ = (
                line.count(delimiter) for line in column[row_index].as_py().split("\n")
            )
            if first_count == last_index - column_index and set(middle_counts) <= {last_index}:
                return row_index
    return None
