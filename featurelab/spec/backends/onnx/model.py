"""Compile a spec to an ONNX model, and check the model on the sample rows."""

import json
import os
from typing import Any

import numpy as np
import polars as pl
from onnx import ModelProto, ValueInfoProto, helper

from featurelab.errors import FeaturelabError
from featurelab.spec import scalars
from featurelab.spec.backends.onnx.graph import DOUBLE, INT, IR_VERSION, OPSETS, TEXT, Graph, Value
from featurelab.spec.backends.onnx.inputs import (
    InputKind,
    create_inputs,
    get_input_names,
    list_readers,
)
from featurelab.spec.backends.onnx.tensors import TENSORS
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.frames import DIGEST_KEY
from featurelab.spec.graph import sort_nodes
from featurelab.spec.ops import Input, Op
from featurelab.spec.status import describe_state

SAMPLES_KEY, SIZES_KEY = "featurelab.self_check", "featurelab.sizes"


def compile_model(spec: CrossSpec) -> ModelProto:
    if not spec.crosses:
        raise FeaturelabError(
            "this spec is empty (0 features), and an ONNX graph must have at least one output"
        )
    input_names = get_input_names(spec)
    graph, tensors_by_node = Graph([*input_names.values(), *spec.sizes]), dict[Op, Any]()
    for node in sort_nodes([*spec.nodes, *([spec.history.time_guard] if spec.history else [])]):
        if type(node) is not Input:
            raw_inputs = (
                Value(graph, input_names[reader.column, reader.input_kind])
                for reader in list_readers(node)
            )
            input_tensors = [
                next(raw_inputs) if type(input_node) is Input else tensors_by_node[input_node]
                for input_node in node.inputs
            ]
            tensors_by_node[node] = TENSORS.get_function(node)(node, *input_tensors)
    required_inputs = {
        (node_reader.column, node_reader.input_kind)
        for node in spec.nodes
        for node_reader in list_readers(node)
    }
    if history := spec.history:
        error_message = scalars.format_early_time_error(history.time, str(spec.cutoff))
        graph.add_failure_check(
            tensors_by_node[history.time_guard].compare_equal(scalars.EARLY), error_message
        )
        if (history.time, "number") not in required_inputs:  # an input with a default is optional
            graph.add_constant([np.nan], input_names[history.time, "number"])
    for feature in spec.crosses:
        graph.add_output(tensors_by_node[feature.node], feature.name)
    input_infos = [
        _declare_input(name, input_key[1], input_key in required_inputs)
        for input_key, name in input_names.items()
    ]
    output_infos = [helper.make_tensor_value_info(name, INT, ["rows"]) for name in spec.sizes]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "featurelab", input_infos, output_infos, graph.constants),
        opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
        ir_version=IR_VERSION,
        producer_name="featurelab",
    )
    metadata = {
        SIZES_KEY: json.dumps(spec.sizes),
        SAMPLES_KEY: json.dumps(_serialize_samples(spec)),
    }
    metadata |= {f"featurelab.{name}": value for name, value in describe_state(spec).items()}
    helper.set_model_props(model, {DIGEST_KEY: spec.digest} | metadata)
    return model


def _declare_input(name: str, input_kind: InputKind, is_required: bool) -> ValueInfoProto:
    shape = ["rows" if is_required else None, *([None] if input_kind == "list" else [])]
    return helper.make_tensor_value_info(name, DOUBLE if input_kind == "number" else TEXT, shape)


def _serialize_samples(spec: CrossSpec) -> dict[str, Any]:
    """Return a JSON-compatible dict of the input tensors and expected ids of `spec.samples`."""
    schema = dict.fromkeys(spec.feature_columns, pl.String)
    sample_frame = pl.DataFrame([sample["row"] for sample in spec.samples], schema)
    input_tensors = create_inputs(spec, sample_frame) if spec.samples else {}
    expected_ids = {
        name: [sample["expected"][name] for sample in spec.samples] for name in spec.sizes
    }
    return {
        "inputs": {name: _serialize_tensor(array) for name, array in input_tensors.items()},
        "expected": expected_ids,
    }


def _serialize_tensor(array: np.ndarray) -> dict[str, Any]:
    is_text, flat_values = array.dtype == object, array.ravel().tolist()
    # Numbers are serialized as strings, since JSON cannot represent NaN.
    value_texts = flat_values if is_text else list(map(json.dumps, flat_values))
    return {"type": "string" if is_text else "float64", "shape": array.shape, "cells": value_texts}


def run_self_check(model: bytes) -> str:
    """Run the serialized `model` on the samples in its metadata, and return their JSON text."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session_options = onnxruntime.SessionOptions()
    session_options.log_severity_level = 3  # suppress the warning about the input with a default
    session = onnxruntime.InferenceSession(model, session_options, ["CPUExecutionProvider"])
    samples = json.loads(samples_json := session.get_modelmeta().custom_metadata_map[SAMPLES_KEY])
    input_tensors = {
        name: np.array(tensor["cells"], object if tensor["type"] == "string" else float).reshape(
            tensor["shape"]
        )
        for name, tensor in samples["inputs"].items()
    }
    for name, expected_ids in samples["expected"].items() if input_tensors else ():
        if (actual_ids := session.run([name], input_tensors)[0].tolist()) != expected_ids:
            raise FeaturelabError(
                f"ONNX self-check failed: id mismatch in the output {name!r} for the sample rows; "
                f"expected {expected_ids}, got {actual_ids}"
            )
    return samples_json
