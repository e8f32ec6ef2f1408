"""Applies a featurelab cross spec to one row, with the standard library alone."""

import datetime
import decimal
import json
import math
import re
import uuid
import warnings
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

UNSEEN = 0  # a rare or new value, or unparsable text in a numeric column
MISSING = 1
FIRST = 2  # the first code of an ordinary value or bin
EARLY, STALE = FIRST, FIRST + 2  # the codes of times before a state's cutoff, and long after it
FOLDS = 20
ALL_FOLDS = FOLDS  # the output column that includes every fold, for new rows
WORD_BITS = 31  # the bits used in each word of the training-row bitmap
HASH_MULTIPLIER, HASH_MODULUS = 1_103_515_245, 2_147_483_647
MISSING_NUMBERS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n")
NUMBER_TEXT = r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)"
INTEGRAL_FLOAT_TEXT = r"^(-?[0-9]+)\.0+$"
INTEGRAL_FLOAT_TEXT_V1 = r"^(-?[0-9]+)\.0$"
PADDED_FRACTION = r"^(-?[0-9]+\.[0-9]*[1-9])0+$"
NULL_TEXT = "\\N"  # as Hive and MySQL write it
NAN = math.nan  # a missing number
UNPARSABLE = float("nan")  # a NaN that is distinguished by object identity
INT64_LIMIT = 2.0**63
# By a float's width in bits: the magnitude from which several integers round to one float.
FLOAT_LIMITS = {16: 2.0**11, 32: 2.0**24, 64: 2.0**53}
TIME_FLOAT_BITS = 32  # floats up to this width round epoch seconds
MIN_EXPONENT_FLOAT = 1e16  # from this magnitude, a float is written with an exponent
EXPONENT_TEXT = r"-?[1-9](?:\.[0-9]+[eE]\+?|[eE]\+)(?:1[6-9]|[2-9][0-9])"  # of such a float
UUID_BYTES = 16
LIST_DELIMITER = "|"  # separates the elements of any list, whatever its configured separator
ELEMENT_STRIP_CHARACTERS = " '\""
BRACKETED_ELEMENT = r"""'[^']*'|"[^"]*"|[^ \n,'"\[\]|]+"""  # without `decodes_json`
QUOTED_TOKEN = "|".join(
    rf"{quote}[^{quote}\\]*(?:\\[\s\S][^{quote}\\]*)*{quote}" for quote in "'\""
)
LIST_TOKEN = QUOTED_TOKEN + r"""|[^ \t\r\n,'"\[\]|]+"""  # as JSON, Python and NumPy write lists
FLOAT_TOKEN = r"-?(?:(?:0|[1-9][0-9]*)\.[0-9]*|[0-9](?:\.[0-9]*)?[eE][+-]?[0-9]{1,3})"
LITERAL_TOKENS = dict.fromkeys(("null", "None", "NaN", "nan", "<NA>"), "")
LITERAL_TOKENS |= {"True": "true", "False": "false", "Infinity": "inf", "-Infinity": "-inf"}
# Applied in order, these turn the content of a Python or JSON string into that of a JSON string.
ESCAPE_REPLACEMENTS = (
    ("\\\\", "\\u005c"),
    ("\\'", "'"),
    ('\\"', '"'),
    ('"', "\\u0022"),
    ("\\x", "\\u00"),
)
VALID_ESCAPE = (  # a surrogate is valid only in a pair
    r"\\(?:[/bfnrt]|u(?:[0-9a-cefA-CEF]H{3}|[dD][0-7]H{2}|[dD][89abAB]H{2}\\u[dD][c-fC-F]H{2}))"
).replace("H", "[0-9a-fA-F]")
INVALID_IN_JSON = r"[\\\x00-\x1f]"  # once the valid escapes are removed

HOUR, DAY = 3600, 86_400
FIRST_WEEKDAY = 3  # 1970 began on a Thursday, and Monday is 0
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
CENTURY_PIVOT = 70  # a two-digit year below this is in the 2000s
EARLIEST_EPOCH, LATEST_TIME = 1e8, 4_102_444_800.0  # in seconds: March 1973, and the year 2100
EPOCH_UNITS = (1.0, 1e3, 1e6, 1e9)  # per second; at most one maps a number into that range

_is_number = re.compile(NUMBER_TEXT).fullmatch
_is_integer = re.compile(INTEGRAL_FLOAT_TEXT).fullmatch
_is_integer_v1 = re.compile(INTEGRAL_FLOAT_TEXT_V1).fullmatch
_is_padded = re.compile(PADDED_FRACTION).fullmatch
_find_bracketed_elements = re.compile(BRACKETED_ELEMENT).findall
_find_list_tokens = re.compile(LIST_TOKEN).findall
_is_float_token = re.compile(FLOAT_TOKEN).fullmatch
_is_exponent_text = re.compile(EXPONENT_TEXT).fullmatch
_EXACT_TYPES = frozenset((str, int, bool, type(None)))
_POOL_FUNCTIONS: dict[str, Callable[[list[int]], float]] = {
    "sum": sum,
    "max": max,
    "mean": lambda values: sum(values) / len(values),
}
_EPOCH_ORDINAL = datetime.date(1970, 1, 1).toordinal()

Time = tuple[float, bool]  # seconds since 1970, and whether it is UTC rather than local time


class InvalidValue(ValueError):
    """Raised for an input value that the spec cannot encode correctly."""


class UnreadableTime(InvalidValue):
    def __init__(self, column: str, value: Any) -> None:
        super().__init__(column, value)

    def __str__(self) -> str:
        return f"cannot read {self.args[1]!r:.80} in {format_time_hint(self.args[0])}"


def format_time_hint(column: str) -> str:
    return (
        f"the time column {column!r}; pass a time in the format of the training data, a "
        "timestamp, ISO text or an epoch number, or a missing value for a new row"
    )


def format_early_time_error(column: str, cutoff: str) -> str:
    return (
        f"a time in {column!r} is before the spec's cutoff, {cutoff}, so its history may include "
        "that row's label; for past rows, pass the log with its labels to `apply` or `transform`"
    )


def format_stale_warning(cutoff: str) -> str:
    return f"The spec's history is stale: it ends at {cutoff}. Run featurelab refresh."


def describe_rounding(column: str, bits: int) -> str:
    """Return the error message for a float of width `bits` in `column` that may be rounded."""
    return (
        f"column {column!r} has a {bits}-bit float of magnitude {FLOAT_LIMITS[bits]:,.0f} or more, "
        "which cannot represent an id or a time exactly; pass the original values as integers or "
        "text (in pandas, with the dtype Int64 or string)"
    )


def is_inexact_float(value: Any, max_bits: int = 64) -> bool:
    """Return whether `value` is a float of up to `max_bits` bits that may be a rounded integer."""
    bit_width = _get_float_bits(value)
    return 0 < bit_width <= max_bits and FLOAT_LIMITS[bit_width] <= abs(float(value)) < math.inf


def _get_float_bits(value: Any) -> int:
    if isinstance(value, float):
        return 64
    return 8 * value.itemsize if type(value).__name__ in ("float16", "float32") else 0


def _validate_float(value: Any, column: str, max_bits: int) -> None:
    if is_inexact_float(value, max_bits):
        raise InvalidValue(describe_rounding(column, _get_float_bits(value)))


def decode_bytes(value: bytes) -> str:
    """Return `value` decoded as UTF-8, or else as a UUID, since Polars reads UUIDs as bytes."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        if len(value) == UUID_BYTES:
            return str(uuid.UUID(bytes=value))
        raise InvalidValue(
            f"the bytes {value!r:.80} are neither UTF-8 text nor a UUID; pass them as text"
        ) from None


def _get_scalar(value: Any) -> Any:
    """Return the NumPy scalar `value` as a Python object; raise InvalidValue for an array."""
    if getattr(value, "size", 1) != 1:
        raise InvalidValue(f"expected a scalar, got the array {value!r:.80}")
    return value.item()


def convert_to_text(value: Any) -> str:
    """Return `value` as normalized text, or an empty string if `value` is missing."""
    if isinstance(value, str):
        if "." in value and (integer_match := _is_integer(value)):
            return integer_match[1]
        return "" if value == NULL_TEXT else value
    if value is None or isinstance(value, (int, float)):
        return convert_to_text_v1(value)
    if type(value).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ", "seconds")
    if isinstance(value, decimal.Decimal):
        return (
            strip_padding(convert_to_text(f"{value:f}"))
            if value.is_finite()
            else convert_to_text(float(value))
        )
    if isinstance(value, bytes):
        return convert_to_text(decode_bytes(value))
    if type(value).__name__ == "datetime64":  # in nanoseconds, its item is an integer
        value = value.astype("datetime64[s]")
    return convert_to_text(_get_scalar(value) if hasattr(value, "item") else str(value))


def convert_to_text_v1(value: Any) -> str:
    """Return `value` as text by the rules of format 1.

    The output must not change, because the vocabularies of stored specs depend on it.
    """
    if isinstance(value, str):
        return value[:-2] if value.endswith(".0") and _is_integer_v1(value) else value
    if isinstance(value, int):
        return str(value).lower()
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return ""
    if isinstance(value, float):
        if value.is_integer() and abs(value) < INT64_LIMIT:
            return str(int(value))
        return "" if math.isnan(value) else repr(float(value))
    if isinstance(value, datetime.datetime):
        return value.strftime("%Y-%m-%d %H:%M:%S")
    return convert_to_text_v1(_get_scalar(value) if hasattr(value, "item") else str(value))


def is_list_value(value: Any) -> bool:
    return isinstance(value, (list, tuple, set)) or getattr(value, "ndim", 0) > 0


def _is_bracketed(text: str) -> bool:
    return text.startswith("[") and text.endswith("]")


def join_list(value: Any) -> str:
    """Return the elements of the list `value` joined by `|`, or a scalar `value` as text.

    If the result would parse as a bracketed list, as with `["[x]"]`, it is enclosed in `[|` and
    `|]`.
    """
    if not is_list_value(value):
        return convert_to_text(value)
    joined_text = LIST_DELIMITER.join(map(convert_to_text, value))
    return (
        f"[{LIST_DELIMITER}{joined_text}{LIST_DELIMITER}]"
        if _is_bracketed(joined_text)
        else joined_text
    )


def _unescape_string(content: str) -> str:
    """Return `content` with its escapes decoded, or unchanged if any escape is invalid."""
    json_content = content
    for escape, replacement in ESCAPE_REPLACEMENTS:
        json_content = json_content.replace(escape, replacement)
    is_valid = not re.search(INVALID_IN_JSON, re.sub(VALID_ESCAPE, "", json_content))
    return json.loads(f'"{json_content}"') if is_valid else content


def decode_token(token: str) -> str:
    """Return the list element `token` as text, equal to that of the element in a typed list."""
    if token[0] in "'\"":
        return _unescape_string(token[1:-1]) if "\\" in token else token[1:-1]
    if token.isdigit() or _is_integer(token):
        return token
    if _is_float_token(token):
        number = float(token)
        return convert_to_text(number) if abs(number) < MIN_EXPONENT_FLOAT else repr(number)
    return LITERAL_TOKENS.get(token, token)


def split_list(value: Any, separator: str, decodes_json: bool = True) -> list[str]:
    """Return the non-missing elements of `value`: a list, or text such as `39|43` or `[39, 43]`."""
    if _is_bracketed(text := join_list(value)):
        if not decodes_json:
            text = LIST_DELIMITER.join(_find_bracketed_elements(text))
        elif text[1] == LIST_DELIMITER:
            text = text[1:-1]
        else:
            text = LIST_DELIMITER.join(map(decode_token, _find_list_tokens(text)))
    tokens = text.replace(separator, LIST_DELIMITER).split(LIST_DELIMITER)
    return [
        element
        for token in tokens
        if (element := convert_to_text(token.strip(ELEMENT_STRIP_CHARACTERS)))
    ]


def strip_padding(text: str) -> str:
    """Return `text` without trailing zeros in its fractional part: `1.50` becomes `1.5`."""
    return padding_match[1] if (padding_match := _is_padded(text)) else text


def _parse_date_parts(parts: dict[str, str]) -> Time | None:
    """Return `(seconds, is_utc)` for the regex groups `parts`, or None if they are invalid."""
    get_part, year, month = parts.get, int(parts["year"]), parts["month"]
    if year < 100:
        year += 2000 if year < CENTURY_PIVOT else 1900
    hour, minute, second = (
        int(get_part("hour") or 0),
        int(get_part("minute") or 0),
        int(get_part("second") or 0),
    )
    if hour > 23 or minute > 59 or second > 60:
        return None
    try:
        month_number = MONTHS.index(month) + 1 if month in MONTHS else int(month)
        epoch_day = (
            datetime.date(year, month_number, int(parts["day"])).toordinal() - _EPOCH_ORDINAL
        )
    except ValueError:
        return None
    if meridiem := get_part("half"):
        hour = hour % 12 + 12 * (meridiem == "p")
    if offset_sign := get_part("sign"):
        hour -= int(offset_sign + parts["zonehour"])
        minute -= int(offset_sign + (get_part("zoneminute") or "0"))
    return epoch_day * DAY + hour * 3600 + minute * 60 + second, bool(get_part("zone"))


def _parse_epoch(number: float, unit: list[float] | None) -> Time | None:
    """Return `(seconds, is_utc)` for an epoch `number`, or None if out of range in every unit.

    `unit` is `[unit_duration, epoch_offset]`, both in milliseconds.
    """
    if unit and abs(epoch_milliseconds := number * unit[0] + unit[1]) < LATEST_TIME * 1000:
        return math.floor(epoch_milliseconds + 0.5) / 1000, unit[0] < DAY * 1000
    for units_per_second in EPOCH_UNITS:
        if EARLIEST_EPOCH <= number / units_per_second < LATEST_TIME:
            return number / units_per_second, True
    return None


def create_time_parser(
    column: str, patterns: list[str], unit: list[float] | None, earliest: float, latest: float
) -> Callable[[Any], Time | None]:
    """Return a function that parses a value of `column` to `(seconds, is_utc)`.

    The function returns None for a missing value.
    """
    matchers = [re.compile(pattern).fullmatch for pattern in patterns]

    def parse_text(text: str) -> Time | None:
        for match_pattern in matchers:
            if time_match := match_pattern(text):
                return _parse_date_parts(time_match.groupdict())
        return _parse_epoch(float(text), unit) if _is_number(text) else None

    def parse_time(value: Any) -> Time | None:
        if not isinstance(value, (str, int, float)):
            _validate_float(value, column, TIME_FLOAT_BITS)
        if (text := convert_to_text(value).strip(" ").lower()) in MISSING_NUMBERS:
            return None
        parsed_time = parse_text(text)
        if parsed_time is None or not earliest <= math.floor(parsed_time[0]) < latest:
            raise UnreadableTime(column, value)
        return math.floor(parsed_time[0]), parsed_time[1]

    return parse_time


def convert_to_local_time(parsed_time: Time | None, edges: list[int], offsets: list[int]) -> float:
    if parsed_time is None:
        return NAN
    epoch_seconds, is_utc = parsed_time
    return epoch_seconds + offsets[bisect_left(edges, epoch_seconds)] if is_utc else epoch_seconds


def bucketize_time(parsed_time: Time | None, edges: list[float], local_edges: list[float]) -> int:
    if parsed_time is None:
        return MISSING
    return FIRST + bisect_left(edges if parsed_time[1] else local_edges, parsed_time[0])


def validate_request_time(code: int, column: str, cutoff: str) -> None:
    """Raise if the `code` of a row's time is EARLY, and warn if it is STALE."""
    if code == EARLY:
        raise InvalidValue(format_early_time_error(column, cutoff))
    if code == STALE:
        warnings.warn(format_stale_warning(cutoff), stacklevel=3)


def parse_number(value: Any) -> float:
    """Return `value` as a float: NaN if it is missing, and UNPARSABLE for non-numeric text."""
    if isinstance(value, (int, float)):
        return float(value)
    if value is None:
        return NAN
    if hasattr(value, "item"):  # a NumPy scalar
        return parse_number(_get_scalar(value))
    text = convert_to_text_v1(value).strip(" ").lower()
    if _is_number(text):
        return float(text)
    return NAN if text in MISSING_NUMBERS else UNPARSABLE


def create_list_parser(
    column: str, separator: str, decodes_json: bool, max_bits: int
) -> Callable[[Any], list[str]]:
    """Return a function that splits a value of `column` at `separator` into a list of strings.

    The function raises on a possibly rounded float of at most `max_bits` bits.
    """

    def parse_list(value: Any) -> list[str]:
        elements = value if is_list_value(value) else [value]
        if max_bits and not _EXACT_TYPES.issuperset(map(type, elements)):
            for element in elements:
                _validate_float(element, column, max_bits)
        return split_list(value, separator, decodes_json)

    return parse_list


def parse_key(value: Any, column: str, max_bits: int) -> str:
    """Return `value` as text; raise if it is a possibly rounded float of up to `max_bits` bits."""
    _validate_float(value, column, max_bits)
    return convert_to_text(value)


def create_time_normalizer(pattern: str) -> Callable[[Any], str]:
    match_pattern = re.compile(pattern).fullmatch

    def normalize_time(value: Any) -> str:
        time_match = match_pattern((text := convert_to_text(value)).strip(" ").lower())
        parsed_time = _parse_date_parts(time_match.groupdict()) if time_match else None
        return str(parsed_time[0]) if parsed_time else text

    return normalize_time


def normalize_number(value: Any) -> str:
    return strip_padding(convert_to_text(value))


def create_category_encoder(
    normalize: Callable[[Any], str],
    vocabulary: Any,
    column: str,
    pattern: str | None,
    max_bits: int,
    rejects_exponents: bool,
) -> Callable[[Any], int]:
    """Return a function that maps a value of `column` to its code, using `vocabulary.get`."""
    get_code = vocabulary.get
    search_pattern = pattern and re.compile(pattern.replace("$", r"\Z")).search

    def encode_value(value: Any) -> int:
        if type(value) not in _EXACT_TYPES:
            _validate_float(value, column, max_bits)
        if not (text := normalize(value)):
            return MISSING
        if search_pattern:
            return (
                get_code(pattern_match[1], UNSEEN)
                if (pattern_match := search_pattern(text))
                else UNSEEN
            )
        code = get_code(text, UNSEEN)
        if code == UNSEEN and rejects_exponents and _is_exponent_text(text):
            raise InvalidValue(describe_rounding(column, 64))
        return code

    def encode_text(value: Any) -> int:
        """Return the code of `value`, skipping normalization where it is a no-op."""
        if type(value) is str and "." not in value and value != NULL_TEXT:
            return get_code(value, UNSEEN) or (encode_value(value) if rejects_exponents else UNSEEN)
        return get_code(str(value), UNSEEN) if type(value) is int else encode_value(value)

    return encode_text if normalize is convert_to_text and not pattern else encode_value


def create_key_finder(columns: list[list[int]]) -> Callable[[tuple[int, ...]], int | None]:
    """Return a function that maps a key to its row index in `columns`, or to None if absent."""
    return {key: index for index, key in enumerate(zip(*columns, strict=True))}.get


def hash_list(codes: list[int]) -> int:
    return sum(code * code for code in codes if code >= FIRST) % HASH_MODULUS


def assign_row_fold(codes: tuple[int, ...], bitmap: Sequence[int] | None) -> tuple[int, int]:
    """Return `(fold, preferred_output_column)` for the row with these `codes`.

    The column is ALL_FOLDS if the row is absent from `bitmap`, and otherwise equals the fold.
    """
    hash_value = 1
    for code in codes:
        hash_value = (hash_value + code) * HASH_MULTIPLIER % HASH_MODULUS
    fold = hash_value % FOLDS
    is_new = bitmap and not bitmap[hash_value % len(bitmap)] >> hash_value % WORD_BITS & 1
    return fold, ALL_FOLDS if is_new else fold


def pool_codes(codes: list[int], function: str, levels: list[int], edges: list[float]) -> int:
    """Map `codes` to `levels`, reduce them by `function`, and bucketize the result by `edges`."""
    if not (element_levels := [levels[code] for code in codes if code != UNSEEN]):
        return UNSEEN
    return FIRST + bisect_left(edges, _POOL_FUNCTIONS[function](element_levels))
