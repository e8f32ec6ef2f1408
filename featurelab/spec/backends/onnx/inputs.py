"""The ONNX model's inputs, and their conversion from a table's columns."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from featurelab.spec import ops
from featurelab.spec.aliases import normalize_keys
from featurelab.spec.backends.dispatch import Dispatcher
from featurelab.spec.backends.polars import parse_time, validate_floats
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.graph import sort_nodes
from featurelab.spec.lists import split_lists
from featurelab.spec.time_zones import convert_local_to_utc
from featurelab.spec.values import convert_to_number, get_text_converter

InputKind = Literal["list", "text", "number"]  # a time is a number of seconds
# For each operator with a raw input: a function that returns a `Reader` per raw input.
READERS = Dispatcher("ONNX")


class Reader(NamedTuple):
    """A conversion of one column to an input tensor."""

    column: str
    input_kind: InputKind
    convert: Callable[[CrossSpec, pl.Series], np.ndarray]


def list_readers(node: ops.Op) -> list[Reader]:
    has_raw_input = any(isinstance(input_node, ops.Input) for input_node in node.inputs)
    return READERS.get_function(node)(node) if has_raw_input else []


def get_input_names(spec: CrossSpec) -> dict[tuple[str, InputKind], str]:
    """Return the ONNX input names of `spec`, keyed by `(column, input_kind)`.

    An input is named after its column. Further inputs of that column have the suffix `.input_kind`.
    """
    nodes = sort_nodes([*spec.nodes, *([spec.history.time_guard] if spec.history else [])])
    input_names: dict[tuple[str, InputKind], str] = {}
    for column, input_kind, _ in (reader for node in nodes for reader in list_readers(node)):
        input_names.setdefault(
            (column, input_kind),
            f"{column}.{input_kind}" if column in input_names.values() else column,
        )
    return input_names


def create_inputs(spec: CrossSpec, frame: pl.DataFrame) -> dict[str, np.ndarray]:
    """Return the model's input tensors for `frame`, omitting the optional time input."""
    input_names = get_input_names(spec)
    for field in spec.fields:
        validate_floats(field, frame)
    return {
        input_names[column, input_kind]: convert_column(spec, frame[column])
        for node in spec.nodes
        for column, input_kind, convert_column in list_readers(node)
    }


@READERS.register(ops.ParseNumber)
def _read_number(op: ops.ParseNumber) -> list[Reader]:
    return [
        Reader(op.columns[0], "number", lambda spec, column: convert_to_number(column).to_numpy())
    ]


@READERS.register(ops.ParseTime)
def _read_time(op: ops.ParseTime) -> list[Reader]:
    return [Reader(op.column, "number", partial(_convert_times, op))]


@READERS.register(ops.Categorize)
def _read_category(op: ops.Categorize) -> list[Reader]:
    return [Reader(op.column, "text", partial(_convert_texts, op.value_type == "times"))]


@READERS.register(ops.CategorizeList, ops.ListLength)
def _read_list(op: ops.ListParser) -> list[Reader]:
    return [Reader(op.columns[0], "list", partial(_convert_lists, op))]


@READERS.register(ops.ListContains)
def _read_list_and_value(op: ops.ListContains) -> list[Reader]:
    return [*_read_list(op), Reader(op.columns[-1], "text", partial(_convert_texts, False))]


def _convert_times(op: ops.ParseTime, spec: CrossSpec, column: pl.Series) -> np.ndarray:
    epoch_seconds, is_local = parse_time(op, column)
    epoch_seconds[is_local] = convert_local_to_utc(
        epoch_seconds[is_local], spec.source.get("time_zone", "UTC")
    )
    return epoch_seconds


def _convert_texts(has_times: bool, spec: CrossSpec, column: pl.Series) -> np.ndarray:
    texts = get_text_converter(spec.format_version)(column)
    return (normalize_keys(texts, "times") if has_times else texts).fill_null("").to_numpy()


def _convert_lists(op: ops.ListParser, spec: CrossSpec, column: pl.Series) -> np.ndarray:
    element_lists: list[Any] = split_lists(column, op.separator, op.decodes_json).to_list()
    if not op.decodes_json:  # the model rejects a bracket in the first element
        element_lists = [
            ["", *elements] if elements and elements[0][0] == "[" else elements
            for elements in element_lists
        ]
    max_length = max(map(len, element_lists), default=0)
    padded_lists = [elements + [""] * (max_length - len(elements)) for elements in element_lists]
    return np.array(padded_lists, object).reshape(len(element_lists), max_length)
