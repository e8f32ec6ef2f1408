"""Compile a spec to one Python function of a row."""

from collections.abc import Callable, Mapping
from textwrap import indent
from typing import TYPE_CHECKING, Any

from featurelab.spec import scalars
from featurelab.spec.backends.hash_index import KeyIndex
from featurelab.spec.backends.row import expressions  # noqa: F401 (it registers the operators)
from featurelab.spec.backends.row.builder import RowBuilder

if TYPE_CHECKING:
    from featurelab.spec.cross_spec import CrossSpec

RowFunction = Callable[[Mapping[str, Any]], dict[str, int]]
TEMPLATE = """\
def create_row_function(data):
{setup}

    def transform_row(row):
        try:
{body}
        except KeyError as error:
            message = f"the row has no column {{error}}; pass None for a missing value"
            raise KeyError(message) from None

    return transform_row
"""


def generate_source(spec: "CrossSpec", key_index: KeyIndex | None = None) -> tuple[str, list[Any]]:
    """Return the source of `create_row_function(data)` for `spec`, and its `data` argument."""
    builder, body_lines = RowBuilder(key_index), []
    if history := spec.history:
        statements, (code_variable,) = builder.compile_nodes([history.time_guard], "time")
        column_variable, cutoff_variable = (
            builder.add_constant(history.time),
            builder.add_constant(str(spec.cutoff)),
        )
        statements.append(
            f"validate_request_time({code_variable}, {column_variable}, {cutoff_variable})"
        )
        body_lines += [
            f"if {column_variable} in row:",
            *(f"    {statement}" for statement in statements),
        ]
    statements, output_variables = builder.compile_nodes(
        [feature.node for feature in spec.crosses], "node"
    )
    dict_items = [
        f"{builder.add_constant(feature_name)}: {output_variable}"
        for feature_name, output_variable in zip(spec.sizes, output_variables, strict=True)
    ]
    body_lines += [*statements, f"return {{{', '.join(dict_items)}}}"]
    setup_source = indent("\n".join(builder.setup_lines), " " * 4)
    return TEMPLATE.format(
        setup=setup_source, body=indent("\n".join(body_lines), " " * 12)
    ), builder.data


def compile_row_function(spec: "CrossSpec", key_index: KeyIndex) -> RowFunction:
    """Return the `transform_row` function of `spec`, which uses `key_index` for large tables."""
    source_code, constants = generate_source(spec, key_index)
    namespace = dict(vars(scalars))
    exec(compile(source_code, "<featurelab row function>", "exec"), namespace)
    return namespace["create_row_function"](constants)
