"""The query that adds a spec's features to a table."""

from typing import NamedTuple

import polars as pl

from featurelab.spec import scalars
from featurelab.spec.backends.sql import expressions  # noqa: F401 (it registers the operators)
from featurelab.spec.backends.sql.builder import Query, SqlBuilder, format_select
from featurelab.spec.backends.sql.dialects import ROW, Dialect
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.graph import name_tables
from featurelab.spec.state.history import History


class _CompiledQuery(NamedTuple):
    text: str
    query: Query


def get_view_name(spec: CrossSpec, table_name: str) -> str:
    """Return the view name of `table_name`, prefixed with `spec.digest` to keep specs separate."""
    return f"spec_{spec.digest[:12]}_{table_name}"


def compile_query(spec: CrossSpec, sql: Dialect, source: str) -> str:
    """Return a query that selects all columns of `source`, followed by the features of `spec`."""
    return _compile_spec(spec, sql, source).text


def create_node_tables(spec: CrossSpec, sql: Dialect) -> dict[str, pl.DataFrame]:
    """Return the tables that the query of `spec` joins, keyed by table name."""
    table_names, table_factories = (
        name_tables(spec.nodes),
        _compile_spec(spec, sql, "input").query.tables,
    )
    return {table_names[node]: create_frame() for node, create_frame in table_factories.items()}


def _compile_spec(spec: CrossSpec, sql: Dialect, source: str) -> _CompiledQuery:
    view_names = {node: get_view_name(spec, name) for node, name in name_tables(spec.nodes).items()}
    query = Query(sql, source, view_names)
    if not spec.crosses:
        return _CompiledQuery(f"SELECT * FROM {source}", query)
    builder = SqlBuilder(query, _reject_output_columns(spec, sql, source), "featurelab")
    outputs = builder.compile_nodes([feature.node for feature in spec.crosses])
    output_columns = [
        f"{output.expression} AS {sql.quote_identifier(name)}"
        for name, output in zip(spec.sizes, outputs, strict=True)
    ]
    trailing_clauses = list(
        dict.fromkeys(join_clause for output in outputs for join_clause in output.joins)
    )
    if spec.history:
        trailing_clauses.append(_reject_early_times(builder, spec.history, str(spec.cutoff)))
    select_statement = format_select(
        ["source.*", *output_columns], builder.last_step, trailing_clauses
    )
    return _CompiledQuery(f"WITH {', '.join(builder.list_steps())}\n{select_statement}", query)


def _reject_output_columns(spec: CrossSpec, sql: Dialect, source: str) -> str:
    """Return a subquery of `source` that fails to compile if a column has a feature's name.

    Neither dialect can test whether a column exists, but both report the name of an ambiguous
    column reference.
    """
    quoted_names = list(map(sql.quote_identifier, spec.sizes))
    placeholder_columns = ", ".join(f"0 AS {quoted_name}" for quoted_name in quoted_names)
    return (
        f"(SELECT {ROW}.* FROM {source} {ROW}"
        f" CROSS JOIN (SELECT {placeholder_columns}) rename_or_drop_the_input_column"
        f" WHERE 0 IN ({', '.join(quoted_names)}))"
    )


def _reject_early_times(builder: SqlBuilder, history: History, cutoff: str) -> str:
    """Return a WHERE clause that fails if the column `history.time` has a value before `cutoff`."""
    dialect, query = builder.sql, builder.query
    time_column = dialect.quote_identifier(history.time)
    # The inner name is the input's column if it has one, and otherwise the outer NULL.
    time_subquery = (
        f"(SELECT given.featurelab_time AS {time_column}"
        f" FROM (SELECT CAST(NULL AS STRING) AS {time_column}) absent,"
        f" LATERAL (SELECT {time_column} AS featurelab_time FROM {query.source}) given)"
    )
    time_builder = SqlBuilder(query, time_subquery, "featurelab_time")
    (guard_code,) = time_builder.compile_nodes([history.time_guard])
    builder.add_steps(*time_builder.list_steps())
    error_expression = dialect.raise_error(scalars.format_early_time_error(history.time, cutoff))
    error_count = (
        f"count(CASE WHEN {guard_code.expression} = {scalars.EARLY} THEN {error_expression} END)"
    )
    return f"WHERE (SELECT {error_count} FROM {time_builder.last_step}) = 0"
