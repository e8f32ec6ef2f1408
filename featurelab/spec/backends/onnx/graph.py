"""Build an ONNX graph from expressions."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

INT, DOUBLE, TEXT = TensorProto.INT64, TensorProto.DOUBLE, TensorProto.STRING
OPSETS = {"": 20, "ai.onnx.ml": 4}  # the first with regular expressions
IR_VERSION = 9


@dataclass(frozen=True)
class Value:
    """A tensor in an ONNX graph. An `int` operand is cast to int64, and a `float` to double."""

    graph: "Graph"
    name: str

    def apply_op(self, op_type: str, *other_inputs: Any, **attributes: Any) -> "Value":
        return self.graph.apply_op(op_type, self, *other_inputs, **attributes)

    def __add__(self, other: Any) -> "Value":
        return self.apply_op("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.apply_op("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.apply_op("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.apply_op("Div", other)

    def __mod__(self, other: int) -> "Value":
        return self.apply_op("Mod", other)

    def __gt__(self, other: Any) -> "Value":
        return self.apply_op("Greater", other)

    def __lt__(self, other: Any) -> "Value":
        return self.apply_op("Less", other)

    def __invert__(self) -> "Value":
        return self.apply_op("Not")

    def compare_equal(self, other: Any) -> "Value":
        return self.apply_op("Equal", other)

    def select_values(self, if_true: Any, if_false: Any) -> "Value":
        return self.apply_op("Where", if_true, if_false)

    def cast_to_type(self, data_type: int) -> "Value":
        return self.apply_op("Cast", to=data_type)

    def match_regex(self, pattern: str) -> "Value":
        return self.apply_op("RegexFullMatch", pattern=pattern)

    def append_axis(self) -> "Value":
        """Return the tensor with a trailing axis of length 1."""
        return self.apply_op("Unsqueeze", [-1])

    def reduce_rows(self, op_type: str = "ReduceSum") -> "Value":
        """Return the tensor reduced along axis 1 by the operator `op_type`.

        With axis -1, onnxruntime 1.24 and older would not reduce an empty batch.
        """
        return self.apply_op(op_type, [1], keepdims=0)

    def count_edges_below(self, edges: Sequence[float]) -> "Value":
        """Return an int64 tensor with the number of `edges` below each element."""
        return (self.append_axis() > np.array([*edges, np.inf])).cast_to_type(INT).reduce_rows()

    def gather_from_table(self, table: Any) -> "Value":
        return self.graph.apply_op("Gather", table, self)

    def map_keys(self, keys: Sequence[Any], values: Sequence[int], default: int) -> "Value":
        """Return each element mapped from the non-empty `keys` to `values`, or to `default`."""
        key_type = "strings" if isinstance(keys[0], str) else "int64s"
        mapping_attributes = {f"keys_{key_type}": keys, "values_int64s": values}
        return self.apply_op(
            "LabelEncoder", domain="ai.onnx.ml", default_int64=default, **mapping_attributes
        )

    def split_text(self, delimiter: str) -> tuple["Value", "Value"]:
        """Return the text before `delimiter`, and a mask of the elements that contain `delimiter`.

        The elements must be non-empty strings.
        """
        text_parts, part_count = self.graph.add_node(
            "StringSplit", [self], 2, delimiter=delimiter, maxsplit=1
        )
        first_part = text_parts.apply_op("Slice", [0], [1], [-1])  # a Gather would fail on no rows
        return first_part.apply_op("Reshape", self.apply_op("Shape"), allowzero=1), part_count > 1


class Graph:
    def __init__(self, reserved_names: Iterable[str]) -> None:
        """Create an empty graph whose generated names avoid `reserved_names`."""
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._checks: list[Value] = []
        reserved_name_set = set(reserved_names)
        self._names = (
            name for index in itertools.count() if (name := f"fl_{index}") not in reserved_name_set
        )

    def add_constant(self, value: Any, name: str | None = None) -> Value:
        array = np.asarray(value, object if isinstance(value, str) else None)
        self.constants.append(numpy_helper.from_array(array, name or next(self._names)))
        return Value(self, self.constants[-1].name)

    def add_node(
        self, op_type: str, inputs: Sequence[Any], output_count: int, **attributes: Any
    ) -> list[Value]:
        input_names = [
            (input_value if isinstance(input_value, Value) else self.add_constant(input_value)).name
            for input_value in inputs
        ]
        output_names = [next(self._names) for _ in range(output_count)]
        self.nodes.append(helper.make_node(op_type, input_names, output_names, **attributes))
        return [Value(self, output_name) for output_name in output_names]

    def apply_op(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        return self.add_node(op_type, inputs, 1, **attributes)[0]

    def add_failure_check(self, condition: Value, message: str) -> None:
        """Add an assertion node named `message` that fails if `condition` is true.

        The node fails with an out-of-range index.
        """
        violation_count = condition.cast_to_type(INT).apply_op("ReduceSum", keepdims=0)
        self._checks.append(
            self.apply_op(
                "Gather", [0], violation_count, name=f"{message} ({violation_count.name})"
            )
        )

    def add_output(self, value: Value, name: str) -> None:
        """Add `value` as the graph output `name`.

        The output depends on every assertion node, each of which evaluates to 0.
        """
        self._checks = [sum(self._checks[1:], self._checks[0])] if self._checks else []
        checked_value = sum(self._checks, value)
        self.nodes.append(helper.make_node("Identity", [checked_value.name], [name]))
