"""ONNX nodes for the text normalization and vocabulary lookup that `scalars.py` defines."""

import re

import numpy as np
import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.spec import scalars
from featurelab.spec.aliases import LONG_INTEGER
from featurelab.spec.backends.onnx.graph import Value
from featurelab.spec.backends.polars import encode_values
from featurelab.spec.codes import MISSING, UNSEEN
from featurelab.spec.ops import Categorize, ListParser
from featurelab.spec.time_formats import ISO_DATE

TERMINATOR = "$"  # the terminator of a text that is being split
ZERO_RUNS = (32, 16, 8, 4, 2, 1)  # in combination, they strip up to 63 zeros
# The timestamp formats that a category of times accepts, besides those in its vocabulary.
TIMESTAMP_FORMATS = [
    f"%Y-%m-%d{separator}%H:%M:%S{zone}"
    for separator in " T"
    for zone in ("", "Z", ".000Z", "+00:00")
]
SUPPORTED_TIME_PATTERN = (
    r"[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9]{2}:[0-9]{2}:[0-9]{2}(|Z|\.000Z|\+00:00))?"
)
MODIFIED_UTF8_PATTERN = r"[\x00\x{10000}-\x{10ffff}]"
FIXED_PATTERN = re.compile(r"(?=\^|.*\$$)([^(]*)\([^+]*\)(.*)")  # anchored, and of one length


def normalize_text(texts: Value, is_format_1: bool = False) -> Value:
    is_integer = texts.match_regex(
        scalars.INTEGRAL_FLOAT_TEXT_V1 if is_format_1 else scalars.INTEGRAL_FLOAT_TEXT
    )
    normalized_texts = is_integer.select_values(
        is_integer.select_values(texts, TERMINATOR).split_text(".")[0], texts
    )
    return (
        normalized_texts
        if is_format_1
        else normalized_texts.compare_equal(scalars.NULL_TEXT).select_values("", normalized_texts)
    )


def normalize_elements(op: ListParser, texts: Value) -> Value:
    """Return `texts` normalized, with shape (rows, elements + 1).

    An empty string is appended to each row, so that no axis has length 0.
    """
    column_name, separator = op.columns[0], op.separator
    padding_pattern, separator_pattern = (
        f"[{scalars.ELEMENT_STRIP_CHARACTERS}]",
        f"[{separator}{scalars.LIST_DELIMITER}]".replace("[^", r"[\^"),
    )
    texts.graph.add_failure_check(
        texts.match_regex(f"(?s){padding_pattern}.*|.*{padding_pattern}|.*{separator_pattern}.*"),
        f"each element of {column_name!r} must be a separate string without padding or quotes",
    )
    padding_shape = texts.apply_op("Shape", end=1).apply_op("Concat", [1], axis=0)
    padded_texts = texts.apply_op(
        "Concat", texts.graph.apply_op("Expand", "", padding_shape), axis=1
    )
    if not op.decodes_json:  # other backends would parse the joined elements as one bracketed list
        starts_with_bracket = padded_texts.apply_op("Slice", [0], [1], [1]).match_regex(r"(?s)\[.*")
        texts.graph.add_failure_check(
            starts_with_bracket.apply_op("And", padded_texts.match_regex(r"(?s).*\]")),
            f"a list in {column_name!r} starts with a bracket; "
            "prepend an empty string to its elements",
        )
    return normalize_text(padded_texts)


def _encode_modified_utf8(text: str) -> bytes:
    """Encode `text` in JNI's modified UTF-8, which uses 2 bytes per NUL and 3 per surrogate."""
    code_units = np.frombuffer(text.encode("utf-16-le"), "<u2").tolist()
    return "".join(map(chr, code_units)).encode(errors="surrogatepass").replace(b"\0", b"\xc0\x80")


def _look_up_codes(text: Value, vocabulary: pl.DataFrame) -> Value:
    """Return the codes of `text` in `vocabulary`. `text` may be UTF-8 or Java's modified UTF-8."""
    java_vocabulary = vocabulary.filter(pl.col("value").str.contains(MODIFIED_UTF8_PATTERN))
    keys = ["", *vocabulary["value"], *map(_encode_modified_utf8, java_vocabulary["value"])]
    return text.map_keys(keys, [MISSING, *vocabulary["code"], *java_vocabulary["code"]], UNSEEN)


def _strip_padding(text: Value) -> Value:
    is_padded = text.match_regex(scalars.PADDED_FRACTION)
    terminated_text = is_padded.select_values(text, "1").apply_op("StringConcat", TERMINATOR)
    for zero_count in ZERO_RUNS:
        stripped_text, has_zeros = terminated_text.split_text("0" * zero_count + TERMINATOR)
        terminated_text = has_zeros.select_values(
            stripped_text.apply_op("StringConcat", TERMINATOR), terminated_text
        )
    return is_padded.select_values(terminated_text.split_text(TERMINATOR)[0], text)


def categorize_text(op: Categorize, text: Value) -> Value:
    """Return the codes of the normalized `text` in the vocabulary of `op`."""
    if op.pattern:
        return text.compare_equal("").select_values(MISSING, _categorize_by_pattern(op, text))
    vocabulary = _list_time_aliases(op) if op.value_type == "times" else op.vocabulary
    text = _strip_padding(text) if op.value_type == "numbers" else text
    codes = _look_up_codes(text, vocabulary)
    if op.vocabulary["value"].str.contains(LONG_INTEGER).any():
        text.graph.add_failure_check(
            text.match_regex(scalars.EXPONENT_TEXT).apply_op("And", codes.compare_equal(UNSEEN)),
            f"the integers in {op.column!r} must be written with all their digits and no exponent",
        )
    if op.value_type == "times":
        is_unsupported_format = text.match_regex(f"(?s) *{ISO_DATE}.*").apply_op(
            "And", ~text.match_regex(SUPPORTED_TIME_PATTERN)
        )
        text.graph.add_failure_check(
            is_unsupported_format.apply_op("And", codes.compare_equal(UNSEEN)),
            f"the times in {op.column!r} must be in UTC, as 2024-03-25 or 2024-03-25T14:05:00Z",
        )
    return codes


def _list_time_aliases(op: Categorize) -> pl.DataFrame:
    values = op.vocabulary["value"]
    epoch_seconds = values.cast(pl.Int64, strict=False).drop_nulls()
    timestamps = (epoch_seconds.filter(epoch_seconds.abs() < scalars.LATEST_TIME) * 1000).cast(
        pl.Datetime("ms")
    )
    aliases = [
        timestamps.dt.strftime(time_format) for time_format in ("%Y-%m-%d", *TIMESTAMP_FORMATS)
    ]
    values = pl.concat([values, *aliases]).unique(maintain_order=True)
    return pl.DataFrame({"value": values, "code": encode_values(op, values)})


def _categorize_by_pattern(op: Categorize, text: Value) -> Value:
    """Return the codes of `text` under `op.pattern`.

    ONNX cannot extract a regex group, so each vocabulary value is substituted for the group and
    matched separately.
    """
    if not (pattern_match := FIXED_PATTERN.fullmatch(str(op.pattern))):
        raise FeaturelabError(
            f"ONNX cannot express the pattern {op.pattern!r} of column {op.column!r}; "
            "expected an anchored regex with one fixed-length group"
        )
    codes = text.graph.add_constant(UNSEEN)
    for value, code in op.vocabulary.rows():
        escaped_value = "".join(rf"\x{{{ord(character):x}}}" for character in value)
        codes = text.match_regex(
            f"(?s).*{pattern_match[1]}{escaped_value}{pattern_match[2]}.*"
        ).select_values(code, codes)
    return codes
