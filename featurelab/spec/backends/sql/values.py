"""SQL for the category and number parsing that `scalars.py` defines.

The parameter `index` is a column name suffix.
"""

from collections.abc import Sequence

from featurelab.spec import scalars
from featurelab.spec.backends.sql.dialects import Dialect

INFINITY = "CAST('inf' AS DOUBLE)"
UUID_GROUPS = ((1, 8), (9, 4), (13, 4), (17, 4), (21, 12))  # the start and length of each


def cast_to_double(index: int) -> str:
    """Return SQL that parses `text_{index}` as a double. A float32 is widened exactly."""
    return parse_double(f"text_{index}", f"type_{index} = 'float'")


def parse_double(text: str, is_float32: str) -> str:
    widened_float = f"CAST(TRY_CAST({text} AS FLOAT) AS DOUBLE)"
    return f"CASE WHEN {is_float32} THEN {widened_float} ELSE TRY_CAST({text} AS DOUBLE) END"


def format_double(sql: Dialect, number: str, max_integer: float = scalars.INT64_LIMIT) -> str:
    """Return SQL that formats `number` as a lookup key, or as NULL if `number` is NaN.

    An integer whose magnitude is below `max_integer` is formatted without a fraction or exponent.
    """
    return (
        f"CASE WHEN isnan({number}) THEN NULL"
        f" WHEN {number} % 1 = 0 AND abs({number}) < {max_integer:.18e}"
        f" THEN CAST(CAST({number} AS BIGINT) AS STRING)"
        f" ELSE {sql.fraction.format(number)} END"
    )


def reject_inexact_floats(sql: Dialect, name: str, text: str, type_name: str, max_bits: int) -> str:
    """Return WHEN clauses that fail where `scalars.is_inexact_float` is true in column `name`."""
    when_clauses = []
    for bit_width, float_type in ((32, "float"), (64, "double")):
        if bit_width <= max_bits:
            magnitude = f"abs(CAST(TRY_CAST({text} AS {float_type}) AS DOUBLE))"
            is_large = (
                f"{magnitude} >= {scalars.FLOAT_LIMITS[bit_width]:.17e}"
                f" AND {magnitude} < {INFINITY}"
            )
            error_expression = sql.raise_error(scalars.describe_rounding(name, bit_width))
            when_clauses.append(
                f" WHEN {type_name} = '{float_type}' AND {is_large} THEN {error_expression}"
            )
    return "".join(when_clauses)


def decode_bytes(sql: Dialect, name: str, text: str) -> str:
    """Return SQL for `scalars.decode_bytes`. `text` is the binary column `name`, cast to text."""
    hex_digits = f"lower({sql.hex_digits.format(text)})"
    uuid_groups = [
        f"substr({hex_digits}, {group_start}, {group_length})"
        for group_start, group_length in UUID_GROUPS
    ]
    error_message = (
        f"column {name!r} has bytes that are neither UTF-8 text nor a UUID; cast it to text"
    )
    return (
        f"coalesce({sql.utf8_text.format(text)}, CASE WHEN {text} IS NULL THEN NULL"
        f" WHEN length({hex_digits}) = {2 * scalars.UUID_BYTES}"
        f" THEN concat_ws('-', {', '.join(uuid_groups)})"
        f" ELSE {sql.raise_error(error_message)} END)"
    )


def normalize_key(sql: Dialect, value_type: str, index: int) -> str:
    """Return SQL for the lookup key of `text_{index}` under `value_type`, or NULL if missing."""
    is_float = f"type_{index} IN ('float', 'double')"
    if value_type == "text_v1":
        normalized_text = sql.extract_first_group(f"text_{index}", scalars.INTEGRAL_FLOAT_TEXT_V1)
    else:
        normalized_text = sql.extract_first_group(f"text_{index}", scalars.INTEGRAL_FLOAT_TEXT)
        normalized_text = f"nullif({normalized_text}, {sql.quote_string(scalars.NULL_TEXT)})"
        unpadded_text, is_decimal = (
            sql.extract_first_group(normalized_text, scalars.PADDED_FRACTION),
            f"type_{index} LIKE 'decimal%'",
        )
        if value_type == "numbers":
            normalized_text = unpadded_text
        else:
            normalized_text = (
                f"CASE WHEN {is_decimal} THEN {unpadded_text} ELSE {normalized_text} END"
            )
        # Outside its ANSI mode, Spark writes a small decimal with an exponent, as in 0E-18.
        is_float = f"({is_float} OR {is_decimal} AND text_{index} LIKE '%E%')"
    key_expression = (
        f"CASE WHEN type_{index} LIKE 'timestamp%' THEN substr(text_{index}, 1, 19)"
        f" WHEN NOT ({is_float}) THEN nullif({normalized_text}, '')"
        f" ELSE {format_double(sql, f'({cast_to_double(index)})')} END"
    )
    return (
        f"coalesce(CAST(written_{index} AS STRING), {key_expression})"
        if value_type == "times"
        else key_expression
    )


def parse_number(sql: Dialect, index: int) -> str:
    number_pattern = sql.quote_pattern(f"^{scalars.NUMBER_TEXT}$")
    is_parsable = f"{sql.match_function}(lower(trim(text_{index})), {number_pattern})"
    return (
        f"CASE WHEN type_{index} = 'boolean'"
        f" THEN CASE text_{index} WHEN 'true' THEN 1e0 WHEN 'false' THEN 0e0 END"
        f" WHEN {is_parsable} THEN {cast_to_double(index)} END"
    )


def search_edges(number: str, edges: Sequence[float], values: Sequence[int] = ()) -> str:
    """Return SQL that binary-searches `edges` for `number`.

    The SQL yields the bucket's code, or the bucket's element of `values` if `values` is given.
    """

    def build_search(low: int, high: int) -> str:
        if low == high:
            return str(values[low] if values else scalars.FIRST + low)
        middle_index = (low + high) // 2
        lower_sql, upper_sql = build_search(low, middle_index), build_search(middle_index + 1, high)
        return (
            f"CASE WHEN {number} <= {edges[middle_index]:.17e}"
            f" THEN {lower_sql} ELSE {upper_sql} END"
        )

    return build_search(0, len(edges))


def format_missing_condition(sql: Dialect, index: int) -> str:
    missing_tokens = ", ".join(map(sql.quote_string, scalars.MISSING_NUMBERS))
    return f"coalesce(word_{index}, '') IN ({missing_tokens})"
