"""SQL for the list parsing that `scalars.py` defines. `index` is a column name suffix."""

from featurelab.spec import scalars
from featurelab.spec.backends.sql.dialects import Dialect
from featurelab.spec.backends.sql.values import format_double, parse_double, reject_inexact_floats
from featurelab.spec.ops import ListParser


def _format_list_condition(type_name: str) -> str:
    return f"({type_name} LIKE '%]' OR {type_name} LIKE 'array%')"


def join_elements(sql: Dialect, name: str, column: str, max_bits: int) -> str:
    """Return SQL for the elements of the typed list `column` joined by `|`.

    A `column` of any other type is cast to text. `name` is the column name for error messages.
    """
    type_name = f"lower(typeof({column}))"
    element_type = f"regexp_extract({type_name}, '^(?:array<)?([a-z]+)', 1)"
    number_expression = parse_double("element", f"{element_type} = 'float'")
    bytes_error = sql.raise_error(f"column {name!r} has lists of bytes; cast the elements to text")
    unpadded_text = sql.extract_first_group("element", scalars.PADDED_FRACTION)
    element_expression = (
        f"CASE{reject_inexact_floats(sql, name, 'element', element_type, max_bits)}"
        f" WHEN {element_type} IN ('float', 'double')"
        f" THEN {format_double(sql, f'({number_expression})')}"
        f" WHEN {element_type} = 'decimal' THEN {unpadded_text}"
        f" WHEN {element_type} IN ('blob', 'binary') THEN {bytes_error} ELSE element END"
    )
    array_expression = sql.transform.format(
        sql.as_array.format(column), f"coalesce({element_expression}, '')"
    )
    joined_text = sql.join_array.format(array_expression)
    is_list = _format_list_condition(type_name)
    return f"CASE WHEN {is_list} THEN {joined_text} ELSE CAST({column} AS STRING) END"


def _decode_token(sql: Dialect) -> str:
    """Return SQL for `scalars.decode_token` of `element`."""
    unquoted_text = escaped_text = "substr(element, 2, length(element) - 2)"
    for old_text, new_text in scalars.ESCAPE_REPLACEMENTS:
        escaped_text = (
            f"replace({escaped_text}, {sql.quote_string(old_text)}, {sql.quote_string(new_text)})"
        )
    unescaped_text = sql.replace_all_matches(escaped_text, scalars.VALID_ESCAPE, "")
    is_valid = (
        f"NOT {sql.match_function}({unescaped_text}, {sql.quote_pattern(scalars.INVALID_IN_JSON)})"
    )
    has_escape = "instr(element, {}) > 0".format(sql.quote_string("\\"))
    is_quoted = "substr(element, 1, 1) IN ({}, '\"')".format(sql.quote_string("'"))
    number_expression = format_double(
        sql, "TRY_CAST(element AS DOUBLE)", scalars.MIN_EXPONENT_FLOAT
    )
    literal_cases = " ".join(
        f"WHEN '{old_text}' THEN '{new_text}'"
        for old_text, new_text in scalars.LITERAL_TOKENS.items()
    )
    return (
        f"CASE WHEN {is_quoted} THEN CASE WHEN {has_escape} AND {is_valid}"
        f" THEN {sql.json_string.format(escaped_text)} ELSE {unquoted_text} END"
        f" WHEN {sql.match_full_text('element', scalars.INTEGRAL_FLOAT_TEXT[1:-1])} THEN element"
        f" WHEN {sql.match_full_text('element', scalars.FLOAT_TOKEN)} THEN {number_expression}"
        f" ELSE CASE element {literal_cases} ELSE element END END"
    )


def _parse_brackets(sql: Dialect, decodes_json: bool, index: int) -> str:
    text_column = f"text_{index}"
    token_pattern = scalars.LIST_TOKEN if decodes_json else scalars.BRACKETED_ELEMENT
    token_array = f"regexp_extract_all({text_column}, {sql.quote_pattern(token_pattern)}, 0)"
    if not decodes_json:
        return (
            f"CASE WHEN {text_column} LIKE '[%]'"
            f" THEN {sql.join_array.format(token_array)} ELSE {text_column} END"
        )
    return (
        f"CASE WHEN {_format_list_condition(f'type_{index}')}"
        f" OR {text_column} NOT LIKE '[%]' THEN {text_column}"
        f" WHEN {text_column} LIKE '[|%' THEN substr({text_column}, 2, length({text_column}) - 2)"
        f" ELSE {sql.join_array.format(sql.transform.format(token_array, _decode_token(sql)))} END"
    )


def delimit_elements(sql: Dialect, op: ListParser, index: int) -> str:
    """Return SQL for the list in `text_{index}`, with each element enclosed in `|` characters."""
    list_expression, separator = _parse_brackets(sql, op.decodes_json, index), op.separator
    list_expression = (
        f"replace(coalesce({list_expression}, ''), {sql.quote_string(separator)}, '|')"
    )
    list_expression, padding_pattern = (
        f"concat('|', replace({list_expression}, '|', '||'), '|')",
        f"[{scalars.ELEMENT_STRIP_CHARACTERS}]*",
    )
    list_expression = sql.replace_all_matches(
        list_expression, f"{padding_pattern}[|]{padding_pattern}", "|"
    )
    list_expression = sql.replace_all_matches(
        list_expression, f"[|]{scalars.INTEGRAL_FLOAT_TEXT[1:-1]}[|]", f"|{sql.first_group}|"
    )
    return f"replace({list_expression}, {sql.quote_string(f'|{scalars.NULL_TEXT}|')}, '')"


def split_elements(delimited_list: str) -> str:
    """Return SQL for the array of elements in `delimited_list`, a result of `delimit_elements`."""
    return f"regexp_extract_all({delimited_list}, '[^|]+', 0)"
