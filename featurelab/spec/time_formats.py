"""Time formats, as regular expressions that Python, Polars, DuckDB and Spark match identically."""

import re
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.spec.scalars import (
    CENTURY_PIVOT,
    DAY,
    EARLIEST_EPOCH,
    EPOCH_UNITS,
    LATEST_TIME,
    MISSING_NUMBERS,
    MONTHS,
    TIME_FLOAT_BITS,
)
from featurelab.spec.values import convert_to_number, convert_to_text, validate_float_precision

# (duration of one unit, time of number 0), in milliseconds. Days are local calendar days.
UNITS = {
    "excel": (DAY * 1e3, -25_569 * DAY * 1e3),
    "days": (DAY * 1e3, 0.0),
    "seconds": (1e3, 0.0),
    "%s": (1e3, 0.0),
    "milliseconds": (1.0, 0.0),
    "microseconds": (1e-3, 0.0),
    "nanoseconds": (1e-6, 0.0),
}
GROUP_NAMES = (
    *("year", "month", "day", "hour", "minute", "second", "fraction", "half"),
    *("zone", "sign", "zonehour", "zoneminute"),
)
SHORTHANDS = {"%F": "%Y-%m-%d", "%D": "%m/%d/%y", "%T": "%H:%M:%S", "%R": "%H:%M"}
DIRECTIVE_ALIASES = {
    "e": "d",
    "k": "H",
    "I": "H",
    "l": "H",
    "B": "b",
    "h": "b",
    "A": "a",
    "P": "p",
    "Z": "z",
}
NUMERIC_DIRECTIVES = {"m": "month", "d": "day", "H": "hour", "M": "minute", "S": "second"}
TOKEN = re.compile(r"%[-_0:#]*\.?[369]?.?| +|.", re.DOTALL)
MERIDIEM = "(?P<half>[ap])[.]?m[.]?"
OFFSET = "(?P<sign>[+-])(?P<zonehour>[01]?[0-9])(?::?(?P<zoneminute>[0-5][0-9]))?"
# A zone name after an offset is ignored: -0800 PST, or -08:00[America/Los_Angeles].
ZONE = rf"(?P<zone>z|utc|gmt|(?:utc|gmt)? ?{OFFSET}(?: ?[\[(]?[a-z][a-z/_ ]*[\])]?)?)"
TIME_OF_DAY = (
    "(?:[t_:-]|,? +(?:at )?)(?P<hour>[0-9]{1,2})"
    "(?::?(?P<minute>[0-9]{2})(?::?(?P<second>[0-9]{2})(?:[.,](?P<fraction>[0-9]+))?)?)?"
    f"(?:[ \u202f]?{MERIDIEM})?"
)
ISO_DATE = "(?P<year>[1-9][0-9]{3})[-/.](?P<month>[0-9]{1,2})[-/.](?P<day>[0-9]{1,2})"


@dataclass(frozen=True)
class TimeFormat:
    """A parser for the format `name`, and for timestamps, dates, ISO text and epoch numbers."""

    name: str | None = None  # a strftime format, or one of UNITS
    local_names: tuple[str, ...] = ()  # the names of the local time zone, such as PST

    @property
    def unit(self) -> tuple[float, float] | None:
        return UNITS.get(self.name or "")

    @cached_property
    def patterns(self) -> list[str]:
        """The regular expressions, in priority order, to match against a full lower-case string."""
        zone_pattern = f"(?: ?(?:{'|'.join([ZONE, *map(_escape_literal, self.local_names)])}))?"
        iso_pattern = f"{ISO_DATE}(?:{TIME_OF_DAY}{zone_pattern})?"
        return (
            [iso_pattern]
            if not self.name or self.unit
            else [_translate_strftime(self.name, zone_pattern), iso_pattern]
        )

    def parse_column(self, column: pl.Series) -> pl.DataFrame:
        """Parse `column`, and return a frame with the columns `seconds`, `zoned` and `offset`.

        `seconds` is the time since 1970: null if missing, and NaN if unparsable. It is UTC where
        `zoned` is true, and otherwise local. `offset` is the UTC offset in the text, in seconds.
        """
        validate_float_precision(column, TIME_FLOAT_BITS)
        if column.dtype in (pl.Datetime, pl.Date):
            is_utc = bool(getattr(column.dtype, "time_zone", None))
            seconds_frame = (column.dt.epoch("ms") / 1000).to_frame("seconds")
            return seconds_frame.with_columns(zoned=is_utc, offset=0)
        if len(self.patterns) == 1 and column.dtype != pl.Boolean:
            numbers = convert_to_number(column.head(1))
            if (
                not numbers.is_nan().any()
                and not (numbers := convert_to_number(column)).is_nan().any()
            ):
                return self._parse_epochs(numbers)
        normalized_texts = (
            convert_to_text(column).str.strip_chars(" ").str.to_lowercase().alias("text")
        )
        distinct_texts = normalized_texts.unique()
        parsed_times = self.parse_text(distinct_texts)
        if parsed_times["seconds"].has_nulls():
            epoch_times = self._parse_epochs(convert_to_number(distinct_texts))
            parsed_times = parsed_times.select(
                pl.when(pl.col("seconds").is_null())
                .then(epoch_times[name])
                .otherwise(name)
                .alias(name)
                for name in parsed_times.columns
            )
        time_by_text = parsed_times.with_columns(distinct_texts).filter(
            ~distinct_texts.is_in(MISSING_NUMBERS)
        )
        return (
            normalized_texts.to_frame()
            .join(time_by_text, on="text", how="left", maintain_order="left")
            .drop("text")
        )

    def parse_text(self, text: pl.Series) -> pl.DataFrame:
        """Parse the stripped, lower-case strings `text` into the columns of `parse_column`.

        `seconds` is null where no pattern matches.
        """
        time_parts = None
        for pattern in self.patterns:
            matched_groups = text.str.extract_groups(f"^{pattern}$").struct.unnest()
            matched_groups = matched_groups.select(
                pl.col(group_name)
                if group_name in matched_groups
                else pl.lit(None, pl.String).alias(group_name)
                for group_name in GROUP_NAMES
            )
            if time_parts is not None:
                is_unmatched = time_parts["year"].is_null()
                matched_groups = pl.DataFrame(
                    [
                        matched_groups[group_name].zip_with(is_unmatched, time_parts[group_name])
                        for group_name in GROUP_NAMES
                    ]
                )
            time_parts = matched_groups
            if not time_parts["year"].has_nulls():
                break
        assert time_parts is not None
        return time_parts.select(_TIME_EXPRESSIONS)

    def _parse_epochs(self, numbers: pl.Series) -> pl.DataFrame:
        """Parse epoch `numbers` into the columns of `parse_column`.

        The unit is `self.unit` if that gives a time in range, and is otherwise inferred.
        """
        number, is_utc = pl.first(), pl.lit(True)
        epoch_seconds = pl.when(number.is_not_null()).then(float("nan"))
        for units_per_second in EPOCH_UNITS:
            candidate_seconds = _divide_by_constant(number, units_per_second)
            is_in_range = candidate_seconds.is_between(EARLIEST_EPOCH, LATEST_TIME, "left")
            epoch_seconds = pl.when(is_in_range).then(candidate_seconds).otherwise(epoch_seconds)  # type: ignore[assignment]
        if self.unit:
            epoch_milliseconds = number * self.unit[0] + self.unit[1]
            is_in_range = epoch_milliseconds.abs() < LATEST_TIME * 1000
            unit_seconds = _divide_by_constant((epoch_milliseconds + 0.5).floor(), 1000)
            epoch_seconds = pl.when(is_in_range).then(unit_seconds).otherwise(epoch_seconds)  # type: ignore[assignment]
            is_utc = ~is_in_range | (self.unit[0] < DAY * 1000)
        return numbers.to_frame().select(seconds=epoch_seconds, zoned=is_utc, offset=0)


def _divide_by_constant(numbers: pl.Expr, divisor: float) -> pl.Expr:
    """Return `numbers / divisor` by true division.

    Polars would multiply by a constant's reciprocal, which rounds midnight into the previous day.
    """
    return numbers / (numbers * 0 + divisor)


def _create_time_expressions() -> list[pl.Expr]:
    """Return the expressions for `seconds`, `zoned` and `offset` from the matched groups."""

    def parse_part(part: str) -> pl.Expr:
        return pl.col(part).cast(pl.Int64, strict=False).fill_null(0)

    year, hour, minute, second = map(parse_part, ("year", "hour", "minute", "second"))
    year += pl.when(year < CENTURY_PIVOT).then(2000).when(year < 100).then(1900).otherwise(0)
    month = pl.col("month").replace(MONTHS, [str(month_number) for month_number in range(1, 13)])
    date = pl.concat_str(year, month, "day", separator="-").str.to_date("%Y-%m-%d", strict=False)
    is_valid = (hour < 24) & (minute < 60) & (second < 61)
    meridiem = pl.col("half")
    hour = pl.when(meridiem.is_null()).then(hour).otherwise(hour % 12 + 12 * (meridiem == "p"))
    utc_offset = parse_part("zonehour") * 3600 + parse_part("zoneminute") * 60
    utc_offset = pl.when(pl.col("sign") == "-").then(-utc_offset).otherwise(utc_offset)
    fractional_seconds = ("0." + pl.col("fraction").str.head(6)).cast(pl.Float64).fill_null(0)
    integer_seconds = date.cast(pl.Int64) * DAY + hour * 3600 + minute * 60 + second - utc_offset
    epoch_seconds = (
        pl.when(is_valid).then(integer_seconds + fractional_seconds).fill_null(float("nan"))
    )
    return [
        pl.when(pl.col("year").is_not_null()).then(epoch_seconds).alias("seconds"),
        pl.col("zone").is_not_null().alias("zoned"),
        utc_offset.cast(pl.Int32).alias("offset"),
    ]


_TIME_EXPRESSIONS = _create_time_expressions()


def _escape_literal(text: str) -> str:
    """Return `text` as a lower-case regex literal, using hex escapes that all engines support."""
    return "".join(
        character if character.isalnum() or not character.isascii() else rf"\x{ord(character):02x}"
        for character in text.lower()
    )


def _translate_strftime(strftime_format: str, zone_pattern: str) -> str:
    """Return the regex for `strftime_format`. A time of day and a zone may follow any date."""
    expanded_format = re.sub(r"(?<!%)(Z|UTC|GMT)$", "%z", strftime_format.strip(" "))
    for shorthand, expansion in SHORTHANDS.items():
        expanded_format = expanded_format.replace(shorthand, expansion)
    adjacent_numbers = re.search(
        "%[YymdHIMS]%[YymdHIMS]", expanded_format
    )  # only widths delimit these
    digit_pattern = "[0-9]{2}" if adjacent_numbers else "[0-9]{1,2}"
    directive_patterns = {
        directive_letter: f"(?P<{group_name}>{digit_pattern})"
        for directive_letter, group_name in NUMERIC_DIRECTIVES.items()
    }
    directive_patterns |= {
        "Y": "(?P<year>19[7-9][0-9]|20[0-9]{2})" if adjacent_numbers else "(?P<year>[1-9][0-9]{3})",
        "y": "(?P<year>[0-9]{2})",
        "b": f"(?P<month>{'|'.join(MONTHS)})[a-z]{{0,6}}",
        "a": "[a-z]{3,9}",
        "p": MERIDIEM,
        "z": zone_pattern,
        "f": "(?P<fraction>[0-9]+)",
        ".f": "(?:[.,](?P<fraction>[0-9]+))?",
        "%": _escape_literal("%"),
    }
    pattern = ""
    for token in TOKEN.findall(expanded_format):
        if not token.startswith("%"):
            pattern += "[ \u202f]+" if token.startswith(" ") else _escape_literal(token)
            continue
        directive_letter = re.sub("[-_0:#369]", "", token[1:])
        if (
            directive_letter := DIRECTIVE_ALIASES.get(directive_letter, directive_letter)
        ) not in directive_patterns:
            raise FeaturelabError(
                f"--time-format {strftime_format!r} has the unsupported directive {token!r}"
            )
        pattern += directive_patterns[directive_letter]
    if "<hour>" not in pattern:
        pattern += f"(?:{TIME_OF_DAY}{zone_pattern})?"
    elif "<zone>" not in pattern:
        pattern += zone_pattern
    group_names = re.findall(r"\(\?P<(\w+)>", pattern)
    if (
        len(strftime_format) > 100
        or len(set(group_names)) < len(group_names)
        or not {"year", "month", "day"} <= set(group_names)
    ):
        raise FeaturelabError(
            f"--time-format {strftime_format!r} must be a strftime format with one year, month "
            "and day, such as '%d/%m/%Y %H:%M', or one of excel, days, seconds and milliseconds"
        )
    return pattern
