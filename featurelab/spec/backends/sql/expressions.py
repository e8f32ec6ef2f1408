"""The SQL of each operator.

A raw value is a column's name, a time is a `ParsedTime`, and a fold is a tuple of column names: the
fold, and whether the row is new if there is a bitmap. Other values are `Scalar` or `CodeList`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import polars as pl

from featurelab.spec import ops, scalars
from featurelab.spec.backends.sql.builder import (
    EXPRESSIONS,
    CodeList,
    Scalar,
    SqlBuilder,
    format_select,
)
from featurelab.spec.backends.sql.lists import split_elements
from featurelab.spec.backends.sql.times import ParsedTime, switch_on_zone
from featurelab.spec.backends.sql.values import format_missing_condition, search_edges
from featurelab.spec.codes import FIRST, MISSING, UNSEEN
from featurelab.spec.scalars import ALL_FOLDS, DAY, FIRST_WEEKDAY, HASH_MODULUS, HOUR, WORD_BITS

POOL_AGGREGATES = {
    "sum": "CAST(sum({}) AS DOUBLE)",
    "max": "CAST(max({}) AS DOUBLE)",
    "mean": "CAST(sum({}) AS DOUBLE) / count(*)",
}


@EXPRESSIONS.register(ops.Input)
def read_column(op: ops.Input, builder: SqlBuilder) -> str:
    return op.column


@EXPRESSIONS.register(ops.ParseNumber)
def parse_number(op: ops.ParseNumber, builder: SqlBuilder, column: str) -> Scalar:
    reader_index = builder.read_number(column)
    null_code = (
        f"CASE WHEN {format_missing_condition(builder.sql, reader_index)}"
        f" THEN {MISSING} ELSE {UNSEEN} END"
    )
    return Scalar(f"number_{reader_index}", null_code=null_code)


@EXPRESSIONS.register(ops.ParseTime)
def parse_time(op: ops.ParseTime, builder: SqlBuilder, column: str) -> ParsedTime:
    return ParsedTime(op, builder.read_time(column, op.time_format))


@EXPRESSIONS.register(ops.LocalTime)
def convert_to_local_time(
    op: ops.LocalTime, builder: SqlBuilder, parsed_time: ParsedTime
) -> Scalar:
    utc_offset = search_edges(parsed_time.seconds, op.zone_edges, op.zone_offsets)
    local_seconds = f"{parsed_time.seconds} + {utc_offset}"
    return Scalar(
        switch_on_zone(builder.sql, parsed_time, "NULL", local_seconds, parsed_time.seconds)
    )


@EXPRESSIONS.register(ops.Hour)
def compute_hour(op: ops.Hour, builder: SqlBuilder, local_time: Scalar) -> Scalar:
    return Scalar(f"((floor({local_time.expression} / {HOUR:e}) % 24 + 24) % 24)")


@EXPRESSIONS.register(ops.Weekday)
def compute_weekday(op: ops.Weekday, builder: SqlBuilder, local_time: Scalar) -> Scalar:
    return Scalar(f"((floor({local_time.expression} / {DAY:e}) % 7 + 7 + {FIRST_WEEKDAY}) % 7)")


@EXPRESSIONS.register(ops.Age)
def compute_age(op: ops.Age, builder: SqlBuilder, start_time: Scalar, end_time: Scalar) -> Scalar:
    return Scalar(f"({end_time.expression} - {start_time.expression})")


@EXPRESSIONS.register(ops.ListLength)
def count_elements(op: ops.ListLength, builder: SqlBuilder, column: str) -> Scalar:
    return Scalar(f"{builder.sql.length}({split_elements(builder.read_list(column, op))})")


@EXPRESSIONS.register(ops.ListContains)
def compute_membership(
    op: ops.ListContains, builder: SqlBuilder, list_column: str, value_column: str
) -> Scalar:
    elements_expression = split_elements(builder.read_list(list_column, op))
    key_column = builder.read_key(value_column, "text", op.lossy_float_bits)
    return Scalar(
        f"CASE WHEN array_contains({elements_expression}, {key_column}) THEN 1 ELSE 0 END"
    )


def _reject_exponents(op: ops.Categorize, builder: SqlBuilder, text: str, template: str) -> str:
    """Return SQL for `text` that fails on a rounded key such as `1e+17`.

    Return `text` unchanged if `op.rejects_exponents` is false.
    """
    if not op.rejects_exponents:
        return text
    dialect = builder.sql
    pattern = dialect.quote_pattern(template.format(scalars.EXPONENT_TEXT))
    error_expression = dialect.raise_error(scalars.describe_rounding(op.column, 64))
    return (
        f"CASE WHEN {dialect.match_function}({text}, {pattern})"
        f" THEN {error_expression} ELSE {text} END"
    )


@EXPRESSIONS.register(ops.Categorize)
def categorize_value(op: ops.Categorize, builder: SqlBuilder, column: str) -> Scalar:
    key_column = value_expression = builder.read_key(column, op.value_type, op.lossy_float_bits)
    if op.pattern is not None:
        value_expression = (
            f"regexp_extract({key_column}, {builder.sql.quote_pattern(op.pattern)}, 1)"
        )
    view_name, table_alias = builder.add_table(op, op.to_frame), f"f{builder.create_index()}"
    return Scalar(
        f"CASE WHEN {_reject_exponents(op, builder, key_column, '^{}$')} IS NULL"
        f" THEN {MISSING} ELSE coalesce({table_alias}.code, {UNSEEN}) END",
        (f"LEFT JOIN {view_name} {table_alias} ON {table_alias}.value = {value_expression}",),
    )


@EXPRESSIONS.register(ops.CategorizeList)
def categorize_list(op: ops.CategorizeList, builder: SqlBuilder, column: str) -> CodeList:
    list_expression = _reject_exponents(op, builder, builder.read_list(column, op), "[|]{}[|]")
    join_clause = f"JOIN {builder.add_table(op, op.to_frame)} f ON f.value = member"
    return CodeList((builder.add_column("list", list_expression),), "f.code", (join_clause,))


@EXPRESSIONS.register(ops.Bucketize)
def bucketize_number(op: ops.Bucketize, builder: SqlBuilder, number: Scalar) -> Scalar:
    number_column = builder.materialize_number(number.expression)
    bucket_expression = search_edges(number_column, op.edges)
    return Scalar(
        f"CASE WHEN {number_column} IS NOT NULL THEN {bucket_expression}"
        f" ELSE {number.null_code} END"
    )


@EXPRESSIONS.register(ops.BucketizeTime)
def bucketize_time(op: ops.BucketizeTime, builder: SqlBuilder, parsed_time: ParsedTime) -> Scalar:
    zoned_code, local_code = (
        search_edges(parsed_time.seconds, edges) for edges in (op.edges, op.local_edges)
    )
    return Scalar(switch_on_zone(builder.sql, parsed_time, str(MISSING), zoned_code, local_code))


def _explode_lists(builder: SqlBuilder, lists: CodeList, step: str) -> str:
    """Return a subquery with a row per element of each distinct value of `lists` in `step`."""
    distinct_lists = f"(SELECT DISTINCT {', '.join(lists.row_columns)} FROM {step}) lists"
    element_column = f"{builder.sql.unnest}({split_elements(lists.row_columns[0])}) AS member"
    return f"({format_select([*lists.row_columns, element_column], distinct_lists)}) members"


@EXPRESSIONS.register(ops.HashList)
def hash_list(op: ops.HashList, builder: SqlBuilder, lists: CodeList) -> Scalar:
    # Spark inlines a step at each use, so this reads the list again without the other fields.
    step_index = builder.create_index()
    list_builder = SqlBuilder(builder.query, builder.query.source, f"featurelab_list_{step_index}")
    (code_list,) = list_builder.compile_nodes(op.inputs)
    builder.add_steps(*list_builder.list_steps())
    code_expression, list_column, table_alias = (
        code_list.expression,
        code_list.row_columns[0],
        f"h{step_index}",
    )
    hash_sum = (
        f"sum(CAST({code_expression} AS BIGINT) * {code_expression}"
        f" % {HASH_MODULUS}) % {HASH_MODULUS}"
    )
    hash_query = format_select(
        [f"{list_column} AS hashed_list", f"CAST({hash_sum} AS BIGINT) AS list_hash"],
        _explode_lists(builder, code_list, list_builder.last_step),
        [*code_list.joins, f"WHERE {code_expression} >= {FIRST} GROUP BY {list_column}"],
    )
    join_clause = (
        f"LEFT JOIN ({hash_query}) {table_alias}"
        f" ON {table_alias}.hashed_list = {lists.row_columns[0]}"
    )
    return Scalar(f"coalesce({table_alias}.list_hash, 0)", (join_clause,))


@EXPRESSIONS.register(ops.FoldByRow)
def assign_row_fold(op: ops.FoldByRow, builder: SqlBuilder, *codes: Scalar) -> tuple[str, ...]:
    hash_sql = "CAST(1 AS BIGINT)"
    for code in codes:
        hash_sql = f"({hash_sql} + {code.expression}) * {scalars.HASH_MULTIPLIER} % {HASH_MODULUS}"
    fold_column = f"CAST({hash_sql} % {scalars.FOLDS} AS INTEGER) AS fold"
    if op.bitmap is None:
        builder.extend_rows([fold_column])
        return ("fold",)
    view_name = builder.add_table(op, partial(_create_bitmap_frame, op))
    is_new = f"floor(m.word / power(2, {hash_sql} % {WORD_BITS})) % 2 = 0 AS is_new"
    join_clause = f"LEFT JOIN {view_name} m ON m.word_index = {hash_sql} % {len(op.bitmap)}"
    builder.extend_rows([fold_column, is_new], [join_clause])
    return "fold", "is_new"


def _create_bitmap_frame(op: ops.FoldByRow) -> pl.DataFrame:
    return op.to_frame().select(word_index=pl.int_range(pl.len()), word="word")


@EXPRESSIONS.register(ops.FoldByCode)
def assign_code_fold(op: ops.FoldByCode, builder: SqlBuilder, code: Scalar) -> tuple[str, ...]:
    when_clauses = " ".join(
        f"WHEN {code_value} THEN {fold}" for code_value, fold in enumerate(op.folds)
    )
    builder.extend_rows([f"CAST(CASE {code.expression} {when_clauses} END AS INTEGER) AS fold"])
    return ("fold",)


@EXPRESSIONS.register(ops.IdLookup, ops.BucketLookup, ops.WindowLookup)
def look_up_key(op: ops.Lookup, builder: SqlBuilder, *keys: Any) -> Scalar | CodeList:
    table_alias = f"c{builder.create_index()}"
    return _join_table(
        op, builder, table_alias, keys, builder.sql.element.format(f"{table_alias}.outputs", 1)
    )


@EXPRESSIONS.register(ops.FoldLookup)
def look_up_key_by_fold(op: ops.FoldLookup, builder: SqlBuilder, *inputs: Any) -> Scalar | CodeList:
    (*keys, fold_columns), table_alias = inputs, f"c{builder.create_index()}"
    output_expression, new_row_output = (
        builder.sql.element.format(f"{table_alias}.outputs", output_index)
        for output_index in ("fold + 1", ALL_FOLDS + 1)
    )
    if "is_new" in fold_columns:
        new_row_condition = f"is_new AND {new_row_output} <> {UNSEEN}"
        output_expression = (
            f"CASE WHEN {new_row_condition} THEN {new_row_output} ELSE {output_expression} END"
        )
    return _join_table(op, builder, table_alias, keys, output_expression, fold_columns)


def _join_table(
    op: ops.Lookup,
    builder: SqlBuilder,
    alias: str,
    keys: Sequence[Any],
    output: str,
    fold_columns: Sequence[str] = (),
) -> Scalar | CodeList:
    """Return the SQL value `output`, with a clause that joins `op.table` as `alias` on `keys`."""
    first_key, code_expressions = keys[0], [key.expression for key in keys]
    join_condition = " AND ".join(
        f"{alias}.key_{key_index} = {code_expression}"
        for key_index, code_expression in enumerate(code_expressions)
    )
    view_name = builder.add_table(op, partial(_create_lookup_frame, op.table))
    output_expression, join_clause = (
        f"coalesce({output}, {UNSEEN})",
        f"LEFT JOIN {view_name} {alias} ON {join_condition}",
    )
    if not isinstance(first_key, CodeList):
        return Scalar(output_expression, (join_clause,))
    row_columns = dict.fromkeys([*first_key.row_columns, *code_expressions[1:], *fold_columns])
    return CodeList(tuple(row_columns), output_expression, (*first_key.joins, join_clause))


def _create_lookup_frame(table: ops.LookupTable) -> pl.DataFrame:
    output_lists = pl.Series("outputs", table.outputs.astype("int32")).arr.to_list()
    return table.to_frame()[:, : table.keys.shape[1]].with_columns(output_lists)


@EXPRESSIONS.register(ops.Pool)
def pool_codes(op: ops.Pool, builder: SqlBuilder, lists: CodeList) -> Scalar:
    """Return SQL for the bucket code of `op`, and add a CTE that pools each distinct list."""
    step_index, key_columns = builder.create_index(), lists.row_columns
    step_name, table_alias = f"featurelab_pool_{step_index}", f"p{step_index}"
    element_subquery = _explode_lists(builder, lists, builder.last_step)
    output_query = format_select(
        [*key_columns, f"{lists.expression} AS output"], element_subquery, lists.joins
    )
    when_clauses = " ".join(f"WHEN {code} THEN {level}" for code, level in enumerate(op.levels))
    level = POOL_AGGREGATES[op.function].format(f"CASE output {when_clauses} END")
    level_query = format_select(
        [*(f"{key_column} AS of_{key_column}" for key_column in key_columns), f"{level} AS level"],
        f"({output_query}) outputs WHERE output <> {UNSEEN} GROUP BY {', '.join(key_columns)}",
    )
    builder.add_steps(f"{step_name} AS (\n{level_query}\n)")
    join_condition = " AND ".join(
        f"{table_alias}.of_{key_column} = {key_column}" for key_column in key_columns
    )
    bucket_expression = search_edges(f"{table_alias}.level", op.edges)
    return Scalar(
        f"CASE WHEN {table_alias}.level IS NULL THEN {UNSEEN} ELSE {bucket_expression} END",
        (f"LEFT JOIN {step_name} {table_alias} ON {join_condition}",),
    )
