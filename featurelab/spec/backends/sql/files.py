"""The tables and statements of a SQL export."""

import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.io.locations import Location, format_hadoop_uri
from featurelab.spec.backends.sql.dialects import Dialect
from featurelab.spec.backends.sql.query import compile_query, create_node_tables, get_view_name
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.status import describe_state, get_stale_time

TITLE = "-- featurelab spec {}"


def _get_expected_column_names(spec: CrossSpec) -> dict[str, str]:
    return {
        feature_name: f"featurelab_expected_{feature_index}"
        for feature_index, feature_name in enumerate(spec.sizes)
    }


def create_tables(spec: CrossSpec, sql: Dialect) -> dict[str, pl.DataFrame]:
    column_names = [*spec.feature_columns, *spec.sizes]
    if len({column_name.lower() for column_name in column_names}) < len(column_names):
        lower_names = [column_name.lower() for column_name in column_names]
        colliding_names = [
            column_name
            for column_name in column_names
            if lower_names.count(column_name.lower()) > 1
        ]
        raise FeaturelabError(
            f"the spec's columns {colliding_names} differ only in case, which SQL ignores"
        )
    tables = create_node_tables(spec, sql)
    if spec.samples and spec.crosses:
        tables["samples"] = pl.DataFrame(
            [
                [
                    *map(sample["row"].get, spec.feature_columns),
                    *map(sample["expected"].get, spec.sizes),
                ]
                for sample in spec.samples
            ],
            dict.fromkeys(spec.feature_columns, pl.String)
            | dict.fromkeys(_get_expected_column_names(spec).values(), pl.Int32),
            orient="row",
        )
    return tables


def create_statements(
    spec: CrossSpec, sql: Dialect, table_paths: dict[str, Location]
) -> dict[str, str]:
    """Return the SQL statements of `spec` by file name. `table_paths` is keyed by table name."""
    format_uri = format_hadoop_uri if sql.name == "spark" else str
    view_statements = [
        sql.create_view(get_view_name(spec, name), format_uri(path))
        for name, path in table_paths.items()
    ]
    expected_columns = _get_expected_column_names(spec)
    is_mismatch = " OR ".join(
        f"{sql.quote_identifier(name)} <> {expected_column}"
        for name, expected_column in expected_columns.items()
    )
    check_query = "SELECT 0 AS wrong_rows"
    if "samples" in table_paths:
        sample_query = compile_query(spec, sql, get_view_name(spec, "samples"))
        check_query = (
            f"SELECT count(*) AS wrong_rows FROM (\n{sample_query}\n) checked\nWHERE {is_mismatch}"
        )
    feature_query = compile_query(spec, sql, "input")
    header_comment = f"{TITLE.format(spec.digest)}, for {sql.name}.\n"
    if cutoff := spec.cutoff:
        header_comment += f"-- Its history has the cutoff {cutoff}. status.sql gives its age.\n"
    return {
        "tables.sql": f"{header_comment}-- Run this first. Change the paths if the tables move.\n"
        + sql.preamble
        + "".join(view_statement + "\n" for view_statement in view_statements),
        "crosses.sql": f"{header_comment}-- Reads the table or view `input`.\n{feature_query}\n",
        "self_check.sql": (
            f"{header_comment}-- Returns 0 if the sample outputs match.\n{check_query}\n"
        ),
    } | ({"status.sql": header_comment + _select_status(spec, sql)} if spec.history else {})


def _select_status(spec: CrossSpec, sql: Dialect) -> str:
    """Return a one-row monitoring query for the digest, lineage and age of `spec.history`."""
    assert spec.history
    state_description, current_time_expression = (
        describe_state(spec),
        f"CAST(floor({sql.epoch_now}) AS BIGINT)",
    )
    columns = [f"{sql.quote_string(value)} AS {name}" for name, value in state_description.items()]
    columns += [
        f"{current_time_expression} - CAST({spec.history.cutoff} AS BIGINT) AS age_seconds",
        f"{current_time_expression} >= {get_stale_time(spec.history)} AS is_stale",
    ]
    return "SELECT\n  " + ",\n  ".join(columns) + "\n"
