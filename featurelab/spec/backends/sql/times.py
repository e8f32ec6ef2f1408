"""SQL for the time parsing that `scalars.py` defines. `index` is a column name suffix."""

import re
from typing import NamedTuple

from featurelab.spec import scalars
from featurelab.spec.aliases import ISO
from featurelab.spec.backends.sql.dialects import Dialect
from featurelab.spec.backends.sql.values import cast_to_double, format_missing_condition
from featurelab.spec.ops import ParseTime
from featurelab.spec.time_formats import GROUP_NAMES, TimeFormat


class ParsedTime(NamedTuple):
    parser: ParseTime
    suffix: int  # of the reader's columns

    @property
    def seconds(self) -> str:
        return f"seconds_{self.suffix}"


def select_date_parts(sql: Dialect, time_format: TimeFormat, index: int) -> list[str]:
    """Return an SQL column per named group of the first matching pattern of `time_format`.

    `index` is the suffix of the input and output columns. An absent group yields an empty string.
    """
    normalized_text = f"lower(trim(text_{index}))"
    if time_format is not ISO:  # a number in a packed format may come as a float or a decimal
        digit_text = f"CAST(TRY_CAST({cast_to_double(index)} AS BIGINT) AS STRING)"
        is_integer = f"type_{index} IN ('float', 'double') AND {cast_to_double(index)} % 1 = 0"
        integer_text = sql.extract_first_group(f"text_{index}", scalars.INTEGRAL_FLOAT_TEXT)
        normalized_text = (
            f"coalesce(CASE WHEN {is_integer} THEN {digit_text} END, lower(trim({integer_text})))"
        )

    def isolate_group(part: str, pattern: str) -> str:
        """Return `pattern` with `part` as its only group, since SQL has no named groups."""
        single_group_pattern = re.sub(
            r"\(\?P<(\w+)>", lambda group: "(" if group[1] == part else "(?:", pattern
        )
        return sql.quote_pattern(f"^{single_group_pattern}$")

    def extract_part(part: str, patterns: list[str]) -> str:
        first_pattern, *other_patterns = patterns
        part_expression = (
            f"regexp_extract({normalized_text}, {isolate_group(part, first_pattern)}, 1)"
            if f"<{part}>" in first_pattern
            else "''"
        )
        if not other_patterns:
            return part_expression
        match_condition = (
            f"{sql.match_function}({normalized_text}, {isolate_group('', first_pattern)})"
        )
        return (
            f"CASE WHEN {match_condition} THEN {part_expression}"
            f" ELSE {extract_part(part, other_patterns)} END"
        )

    part_names = [part for part in GROUP_NAMES if part != "fraction"]
    return [f"{extract_part(part, time_format.patterns)} AS {part}_{index}" for part in part_names]


def combine_date_parts(sql: Dialect, index: int) -> str:
    """Return SQL for `scalars._parse_date_parts` over the columns with the suffix `index`."""
    year, hour, minute, second, offset_hours, offset_minutes = (
        f"coalesce(TRY_CAST({part_name}_{index} AS BIGINT), 0)"
        for part_name in ("year", "hour", "minute", "second", "zonehour", "zoneminute")
    )
    year = (
        f"{year} + CASE WHEN {year} < {scalars.CENTURY_PIVOT} THEN 2000"
        f" WHEN {year} < 100 THEN 1900 ELSE 0 END"
    )
    month_cases = " ".join(
        f"WHEN '{month_name}' THEN '{month_number}'"
        for month_number, month_name in enumerate(scalars.MONTHS, 1)
    )
    date_text = (
        f"concat({year}, '-', CASE month_{index} {month_cases} ELSE month_{index} END,"
        f" '-', day_{index})"
    )
    day_number = sql.day_number.format(f"TRY_CAST({date_text} AS DATE)")
    hour_of_day = (
        f"CASE half_{index} WHEN 'a' THEN {hour} % 12"
        f" WHEN 'p' THEN {hour} % 12 + 12 ELSE {hour} END"
    )
    offset_seconds = (
        f"CASE sign_{index} WHEN '-' THEN -1 ELSE 1 END"
        f" * ({offset_hours} * 3600 + {offset_minutes} * 60)"
    )
    return (
        f"CASE WHEN year_{index} <> '' AND {hour} < 24 AND {minute} < 60 AND {second} < 61"
        f" THEN CAST({day_number} AS BIGINT) * {scalars.DAY} + {hour_of_day} * 3600"
        f" + {minute} * 60 + {second} - {offset_seconds} END"
    )


def select_time(time_format: TimeFormat, index: int) -> list[str]:
    """Return the SQL columns `word_{index}`, `seconds_{index}` and `zoned_{index}`.

    `zoned_{index}` is true where the seconds are in UTC rather than in local time.
    """
    count_column, max_seconds = f"count_{index}", f"{scalars.LATEST_TIME:.17e}"
    case_branches = [
        (
            f"year_{index} <> '' OR type_{index} = 'boolean'",
            f"written_{index}",
            f"zone_{index} <> ''",
        )
    ]
    if time_unit := time_format.unit:
        epoch_milliseconds = f"({count_column} * {time_unit[0]:.17e} + {time_unit[1]:.17e})"
        epoch_seconds, is_zoned = (
            f"floor({epoch_milliseconds} + 5e-1) / 1e3",
            str(time_unit[0] < scalars.DAY * 1000),
        )
        case_branches.append(
            (f"abs({epoch_milliseconds}) < {max_seconds} * 1e3", epoch_seconds, is_zoned)
        )
    for units_per_second in scalars.EPOCH_UNITS:
        epoch_seconds = f"{count_column} / {units_per_second:.0e}"
        case_branches.append(
            (
                f"{epoch_seconds} >= {scalars.EARLIEST_EPOCH:.0e}"
                f" AND {epoch_seconds} < {max_seconds}",
                epoch_seconds,
                "true",
            )
        )
    when_clauses = [
        " ".join(
            f"WHEN {case_branch[0]} THEN {case_branch[result_index]}"
            for case_branch in case_branches
        )
        for result_index in (1, 2)
    ]
    return [
        f"lower(trim(text_{index})) AS word_{index}",
        f"floor(CASE {when_clauses[0]} END) AS seconds_{index}",
        f"CASE {when_clauses[1]} END AS zoned_{index}",
    ]


def switch_on_zone(
    sql: Dialect, parsed_time: ParsedTime, if_missing: str, if_zoned: str, if_local: str
) -> str:
    """Return SQL that selects `if_missing`, `if_zoned` or `if_local` according to `parsed_time`.

    The query fails if `parsed_time` is invalid.
    """
    (parser, reader_index), seconds_column = parsed_time, parsed_time.seconds
    is_valid = (
        f"{seconds_column} >= {parser.earliest:.17e} AND {seconds_column} < {parser.latest:.17e}"
    )
    hint_literal = sql.quote_string(f" in {scalars.format_time_hint(parser.column)}")
    return (
        f"CASE WHEN {format_missing_condition(sql, reader_index)} THEN {if_missing}"
        f" WHEN {is_valid} AND zoned_{reader_index} THEN {if_zoned}"
        f" WHEN {is_valid} THEN {if_local}"
        f" ELSE {sql.error_function}(concat('cannot read ',"
        f" word_{reader_index}, {hint_literal})) END"
    )
