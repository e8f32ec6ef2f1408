"""Assemble a query's common table expressions (CTEs) from the SQL of each node.

A node with no code among its dependencies is an expression of the parsed input columns, and is
selected in the CTE `codes`. A node that depends on a code is computed in a later CTE.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from featurelab.spec import scalars
from featurelab.spec.aliases import ISO
from featurelab.spec.backends.dispatch import Dispatcher
from featurelab.spec.backends.sql import lists, times, values
from featurelab.spec.backends.sql.dialects import ROW, Dialect
from featurelab.spec.graph import find_dependents, sort_nodes
from featurelab.spec.ops import Kind, ListParser, Op
from featurelab.spec.time_formats import TimeFormat

# Each function takes the node, the builder and the inputs' values, and returns the node's value.
EXPRESSIONS = Dispatcher("SQL")
CODE_KINDS = (Kind.CODE, Kind.CODE_LIST)


@dataclass(frozen=True)
class Scalar:
    """The SQL expression of a code, a number or a local time. A missing number or time is NULL."""

    expression: str
    joins: tuple[str, ...] = ()  # the JOIN clauses that `expression` requires
    null_code: str = str(scalars.MISSING)  # the code of a NULL number


@dataclass(frozen=True)
class CodeList:
    """A list of codes, as an SQL expression of `member`, the column of list elements."""

    row_columns: tuple[str, ...]  # read by `expression`; the first is the delimited list
    expression: str
    joins: tuple[str, ...]


@dataclass
class Query:
    """The state shared by the builders of one query."""

    sql: Dialect
    source: str
    view_names: dict[Op, str]
    tables: dict[Op, Callable[[], pl.DataFrame]] = field(default_factory=dict)
    indices: Iterator[int] = field(default_factory=itertools.count)  # suffixes of names


def format_select(columns: Sequence[str], source: str, joins: Sequence[str] = ()) -> str:
    return "\n".join(["SELECT\n  " + ",\n  ".join(columns), f"FROM {source}", *joins])


class SqlBuilder:
    def __init__(self, query: Query, source: str, prefix: str) -> None:
        """Create a builder whose CTEs read `source` and have names that start with `prefix`."""
        self.query, self.sql = query, query.sql
        self._source, self._prefix = source, prefix
        self._columns = {
            "cells": [f"{self.sql.row_struct} AS source"],
            "parts": ["*"],
            "moments": ["*"],
            "keys": ["source"],
            "derived": ["*"],
            "codes": ["source"],
        }
        self._code_joins: list[str] = []
        self._derived_columns: dict[str, str] = {}
        self._readers: dict[Hashable, int] = {}
        self._code_dependent_steps: list[str] = []
        self._is_code_dependent = False  # of the node that is being compiled
        self.last_step = f"{prefix}_codes"  # has the rows of `source`, with the compiled codes

    def compile_nodes(self, roots: Sequence[Op]) -> list[Any]:
        """Return the SQL value of each of `roots`, in terms of the columns of `last_step`."""
        nodes, values_by_node = sort_nodes(roots), dict[Op, Any]()
        code_dependent_nodes = find_dependents(
            nodes, [node for node in nodes if node.kind in CODE_KINDS]
        )
        consumed_nodes = {input_node for node in nodes for input_node in node.inputs}
        for node in nodes:
            self._is_code_dependent = node in code_dependent_nodes
            independent_input_kinds = {
                input_node.kind
                for input_node in node.inputs
                if input_node not in code_dependent_nodes
            }
            if self._is_code_dependent and not independent_input_kinds <= set(CODE_KINDS):
                self._columns["codes"][0] = "{previous}.*"  # it needs the readers' columns
            compile_node = EXPRESSIONS.get_function(node)
            node_value = compile_node(
                node, self, *(values_by_node[input_node] for input_node in node.inputs)
            )
            if node.kind is Kind.CODE and (node in consumed_nodes or not self._is_code_dependent):
                node_value = Scalar(
                    self.add_column("code", node_value.expression, node_value.joins)
                )
            values_by_node[node] = node_value
        return [values_by_node[root] for root in roots]

    def list_steps(self) -> list[str]:
        cte_definitions, previous_step = [], f"{self._source} {ROW}"
        derived_columns = ",\n  ".join(
            f"{expression} AS {name}" for expression, name in self._derived_columns.items()
        )
        for name, (first_column, *columns) in self._columns.items():
            if name == "derived" and derived_columns:
                columns = [self.sql.evaluate_once.format(derived_columns)]
            if columns or first_column != "*":
                joins = self._code_joins if name == "codes" else []
                select_statement = format_select(
                    [first_column.format(previous=previous_step), *columns], previous_step, joins
                )
                previous_step = f"{self._prefix}_{name}"
                cte_definitions.append(f"{previous_step} AS (\n{select_statement}\n)")
        return cte_definitions + self._code_dependent_steps

    def create_index(self) -> int:
        return next(self.query.indices)

    def add_table(self, node: Op, create_frame: Callable[[], pl.DataFrame]) -> str:
        """Register `create_frame` as the table factory of `node`, and return the view name."""
        self.query.tables[node] = create_frame
        return self.query.view_names[node]

    def add_steps(self, *steps: str) -> None:
        """Append the CTE definitions `steps`, which subsequent CTEs may join."""
        self._code_dependent_steps += steps

    def extend_rows(self, columns: Sequence[str], joins: Sequence[str] = ()) -> None:
        """Append a CTE that adds `columns` to `last_step` using `joins`; update `last_step`."""
        select_statement = format_select([f"{self.last_step}.*", *columns], self.last_step, joins)
        self.last_step = f"{self._prefix}_step_{self.create_index()}"
        self.add_steps(f"{self.last_step} AS (\n{select_statement}\n)")

    def add_column(self, name_prefix: str, expression: str, joins: Sequence[str] = ()) -> str:
        """Add `expression` as a column of `last_step`, and return the column's name."""
        column_name = f"{name_prefix}_{self.create_index()}"
        if self._is_code_dependent:
            self.extend_rows([f"{expression} AS {column_name}"], joins)
        else:
            self._columns["codes"].append(f"{expression} AS {column_name}")
            self._code_joins += joins
        return column_name

    def materialize_number(self, expression: str) -> str:
        """Return the name of a column that stores `expression`, so that it is computed once."""
        if expression.isidentifier():
            return expression
        if self._is_code_dependent:
            return self.add_column("number", expression)
        return self._derived_columns.setdefault(expression, f"number_{self.create_index()}")

    def read_number(self, column: str) -> int:
        """Parse `column` as a number, and return the suffix of `number_N` and `word_N`."""
        reader_index = self._read_text(column)
        number_column = f"{values.parse_number(self.sql, reader_index)} AS number_{reader_index}"
        self._columns["keys"] += [
            f"lower(trim(text_{reader_index})) AS word_{reader_index}",
            number_column,
        ]
        return reader_index

    def read_key(self, column: str, value_type: str, max_bits: int) -> str:
        """Return the name of an SQL column with the lookup key of `column`, NULL if missing."""
        if (cache_key := ("key", column, value_type, max_bits)) not in self._readers:
            time_format = ISO if value_type == "times" else None
            reader_index = self._readers[cache_key] = self._read_text(column, time_format, max_bits)
            key_expression = values.normalize_key(self.sql, value_type, reader_index)
            self._columns["keys"].append(f"{key_expression} AS key_{reader_index}")
        return f"key_{self._readers[cache_key]}"

    def read_time(self, column: str, time_format: TimeFormat) -> int:
        """Parse `column` as a time; return the suffix of `seconds_N`, `zoned_N` and `word_N`."""
        if (cache_key := ("time", column, time_format)) not in self._readers:
            reader_index = self._read_text(column, time_format, scalars.TIME_FLOAT_BITS)
            count_column = f"{values.parse_number(self.sql, reader_index)} AS count_{reader_index}"
            self._columns["moments"].append(count_column)
            self._columns["keys"] += times.select_time(time_format, reader_index)
            self._readers[cache_key] = reader_index
        return self._readers[cache_key]

    def read_list(self, column: str, op: ListParser) -> str:
        """Return the name of an SQL column with the elements of `column`, each enclosed in `|`."""
        cache_key = "list", column, op.separator, op.decodes_json, op.lossy_float_bits
        if cache_key not in self._readers:
            reader_index = self._readers[cache_key] = self.create_index()
            raw_column = f"{ROW}.{self.sql.quote_identifier(column)}"
            joined_text = lists.join_elements(self.sql, column, raw_column, op.lossy_float_bits)
            type_name = f"lower(typeof({raw_column})) AS type_{reader_index}"
            self._columns["cells"] += [type_name, f"{joined_text} AS text_{reader_index}"]
            delimited_list = lists.delimit_elements(self.sql, op, reader_index)
            self._columns["keys"].append(f"{delimited_list} AS list_{reader_index}")
        return f"list_{self._readers[cache_key]}"

    def _read_text(
        self, column: str, time_format: TimeFormat | None = None, max_bits: int = 0
    ) -> int:
        """Cast `column` to text, and return the suffix of the SQL columns `text_N` and `type_N`.

        A possibly rounded float of at most `max_bits` bits fails the query.
        """
        dialect, reader_index = self.sql, self.create_index()
        raw_column = f"{ROW}.{dialect.quote_identifier(column)}"
        text_expression, type_name = f"CAST({raw_column} AS STRING)", f"lower(typeof({raw_column}))"
        decoded_text = values.decode_bytes(dialect, column, text_expression)
        when_clauses = f" WHEN {type_name} IN ('blob', 'binary') THEN {decoded_text}"
        when_clauses += values.reject_inexact_floats(
            dialect, column, text_expression, type_name, max_bits
        )
        if time_format:
            when_clauses += (
                f" WHEN {type_name} = 'timestamp' THEN {dialect.zoned_text.format(raw_column)}"
            )
            self._columns["parts"] += times.select_date_parts(dialect, time_format, reader_index)
            seconds_expression = times.combine_date_parts(dialect, reader_index)
            self._columns["moments"].append(f"{seconds_expression} AS written_{reader_index}")
        self._columns["cells"] += [
            f"{type_name} AS type_{reader_index}",
            f"CASE{when_clauses} ELSE {text_expression} END AS text_{reader_index}",
        ]
        return reader_index
