"""Accumulate the source and the data of a generated function."""

from collections.abc import Callable, Sequence
from typing import Any

from featurelab.spec.backends.dispatch import Dispatcher
from featurelab.spec.backends.hash_index import KeyIndex
from featurelab.spec.graph import sort_nodes
from featurelab.spec.ops import Op

# Each function takes the node, the builder and the input variables, and returns an expression.
EXPRESSIONS = Dispatcher("row")


class RowBuilder:
    """A builder of the row function's source code and constants.

    A spec's values are passed to the generated code only through `data`, never as source text. If
    `key_index` is None, `data` contains only JSON values.
    """

    def __init__(self, key_index: KeyIndex | None) -> None:
        self.key_index = key_index
        self.data: list[Any] = []
        self.setup_lines: list[str] = []  # run once

    def add_constant(self, value: Any) -> str:
        """Return the name of a generated variable that is bound to `value`."""
        self.data.append(value)
        return self._add_setup(f"data[{len(self.data) - 1}]")

    def add_constants(self, *values: Any) -> str:
        """Add `values` as constants, and return their comma-separated variable names."""
        return ", ".join(map(self.add_constant, values))

    def add_call(self, factory: Callable[..., Any], *arguments: str) -> str:
        """Return the name of a generated variable that is initialized to `factory(*arguments)`.

        `factory` must be defined in `scalars.py`, and is called once.
        """
        return self._add_setup(f"{factory.__name__}({', '.join(arguments)})")

    def _add_setup(self, expression: str) -> str:
        variable_name = f"constant_{len(self.setup_lines)}"
        self.setup_lines.append(f"{variable_name} = {expression}")
        return variable_name

    def compile_nodes(self, roots: Sequence[Op], prefix: str) -> tuple[list[str], list[str]]:
        """Return the statements that compute `roots` from `row`, and the variable of each root."""
        statements, variables_by_node = [], dict[Op, str]()
        for node_index, node in enumerate(sort_nodes(roots)):
            input_variables = [variables_by_node[input_node] for input_node in node.inputs]
            variables_by_node[node] = f"{prefix}_{node_index}"
            expression = EXPRESSIONS.get_function(node)(node, self, *input_variables)
            statements.append(f"{variables_by_node[node]} = {expression}")
        return statements, [variables_by_node[root] for root in roots]
