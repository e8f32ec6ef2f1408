"""Save a spec to a directory, and load and validate a saved spec."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
from pydantic import ValidationError

from featurelab.errors import FeaturelabError, format_error_cause
from featurelab.io.locations import Location, list_files, open_local_copy, write_atomically
from featurelab.io.storage import compute_file_digest, compute_json_digest, write_json
from featurelab.spec import schema
from featurelab.spec.cross_spec import FORMAT_VERSION, CrossSpec
from featurelab.spec.feature import Feature
from featurelab.spec.graph import name_tables
from featurelab.spec.migrations.downgrade import downgrade_graph
from featurelab.spec.migrations.upgrade import upgrade_graph
from featurelab.spec.ops import Field
from featurelab.spec.ops.base import require_condition
from featurelab.spec.serialization import (
    GRAPH_FORMAT_VERSION,
    read_nodes,
    serialize_graph,
    write_tables,
)
from featurelab.spec.state.calendar import Calendar
from featurelab.spec.state.history import TIME_BUCKETS_FILE, History
from featurelab.spec.state.stored_state import STATE_KEY, restore_state, serialize_state
from featurelab.spec.time_formats import TimeFormat
from featurelab.spec.validation import validate_contents, validate_structure

SPEC_FILE = re.compile(rf"spec\.json|{schema.TABLE_FILE}")
METADATA_KEYS = ("format_version", "source", "unseen_shares", "samples")  # as in `CrossSpec`
NON_GRAPH_KEYS = {*METADATA_KEYS, "history", "digest", "checksums"}
# The exceptions that reading a corrupt spec can raise.
READ_ERRORS = (ValueError, OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException)


class NewerFormatError(Exception):
    """Raised if a spec's format version exceeds FORMAT_VERSION. `args[0]` is that version."""


def save_spec(spec: CrossSpec, location: Location) -> None:
    validate_structure(spec)
    _validate_replaceable(location)
    document = {"format_version": spec.format_version} | _describe_graph(spec)
    document |= {key: getattr(spec, key) for key in METADATA_KEYS}
    with write_atomically(location) as directory:
        directory.mkdir()
        write_tables(spec.nodes, directory)
        if spec.history:
            document["history"] = _write_history(spec.history, directory)
            document["source"] = spec.source | {STATE_KEY: serialize_state(spec.history)}
        document["digest"] = spec.digest
        document["checksums"] = {
            file.name: compute_file_digest(file) for file in sorted(directory.iterdir())
        }
        write_json(directory / "spec.json", document | {"checksum": compute_json_digest(document)})


def load_spec(location: Location) -> CrossSpec:
    """Read and validate the spec at `location`: its directory, spec.json or a run directory."""
    if location.is_file():
        location = location.parent
    elif (location / "spec").is_dir():
        location /= "spec"
    if not (location / "spec.json").is_file():
        raise FeaturelabError(f"there is no spec.json in {location}")
    with open_local_copy(location) as directory:
        try:
            document = read_document(directory)
            spec = read_spec(directory, document)
            require_condition(
                spec.digest == document["digest"],
                f"digest mismatch: expected {document['digest']}, got {spec.digest}",
            )
            return spec
        except NewerFormatError as error:
            raise FeaturelabError(
                f"the spec in {location} has format version {error}, but the maximum supported "
                f"version is {FORMAT_VERSION}; upgrade featurelab"
            ) from None
        except READ_ERRORS as error:
            raise FeaturelabError(
                f"the spec in {location} is corrupt: {format_error_cause(error)}; restore it from "
                "its source"
            ) from error


def read_document(directory: Path) -> dict[str, Any]:
    """Return the parsed spec.json of `directory`, without `checksum`; verify all checksums."""
    json_bytes = (directory / "spec.json").read_bytes()
    try:
        document = json.loads(json_bytes)
        is_newer = document["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(
            "spec.json cannot be read as a JSON object with a format_version"
        ) from None
    if is_newer:
        raise NewerFormatError(document["format_version"])
    require_condition(
        document.pop("checksum", None) == compute_json_digest(document),
        "spec.json does not match its checksum",
    )
    schema.validate_document(json_bytes)

    def validate_file(name: str) -> None:
        require_condition((directory / name).is_file(), f"{name} is missing")
        require_condition(
            compute_file_digest(directory / name) == document["checksums"][name],
            f"{name} does not match its checksum",
        )

    with ThreadPoolExecutor(pl.thread_pool_size()) as executor:
        list(executor.map(validate_file, document["checksums"]))
    return document


def read_spec(directory: Path, document: dict[str, Any]) -> CrossSpec:
    """Return the validated spec built from `document` and the tables in `directory`.

    `document` is a result of `read_document`. This function does not verify the spec digest.
    """
    graph_entries = _parse_graph(document)
    nodes = read_nodes(graph_entries.nodes, directory)
    require_condition(
        all(entry.node < len(nodes) for entry in graph_entries.crosses),
        f"in spec.json, a node index in crosses is out of range: expected below {len(nodes)}",
    )
    spec = CrossSpec(
        [Feature(entry.name, nodes[entry.node]) for entry in graph_entries.crosses],
        fields=[node for node in nodes if isinstance(node, Field)],
        history=_read_history(directory, document),
        **{key: document[key] for key in METADATA_KEYS},
    )
    validate_structure(spec)
    validate_contents(spec)
    _compare_entries(spec, document)
    if spec.history is None:
        return spec
    state_entry = spec.source.pop(STATE_KEY, None)
    return replace(spec, history=restore_state(spec.history, state_entry))


def _describe_graph(spec: CrossSpec) -> dict[str, Any]:
    """Return the spec.json entries derived from the graph of `spec`, in `spec.format_version`."""
    is_graph = spec.format_version >= GRAPH_FORMAT_VERSION
    graph_entries = serialize_graph(spec) if is_graph else downgrade_graph(spec)
    return {"columns": spec.feature_columns} | graph_entries


def _parse_graph(document: dict[str, Any]) -> schema.GraphEntries:
    graph_entries = document.get("nodes"), document.get("crosses")
    if document["format_version"] < GRAPH_FORMAT_VERSION:
        graph_entries = upgrade_graph(document)
    try:
        return schema.GraphEntries.model_validate(
            {"nodes": graph_entries[0], "crosses": graph_entries[1]}
        )
    except ValidationError as error:
        raise ValueError(f"in spec.json{schema.describe_validation_error(error)}") from None


def _compare_entries(spec: CrossSpec, document: dict[str, Any]) -> None:
    """Raise ValueError unless the graph entries of `document` match the serialized `spec`."""
    expected_entries = _describe_graph(spec)
    for key in sorted((document.keys() | expected_entries.keys()) - NON_GRAPH_KEYS):
        require_condition(
            key in document and key in expected_entries,
            f"spec.json has a missing or unexpected key {key!r}",
        )
        actual_value, expected_value = document[key], expected_entries[key]
        if (
            isinstance(actual_value, list)
            and isinstance(expected_value, list)
            and len(actual_value) == len(expected_value)
        ):
            for index, element_pair in enumerate(zip(actual_value, expected_value, strict=True)):
                require_condition(
                    element_pair[0] == element_pair[1],
                    f"in spec.json, {key}.{index} contradicts the graph",
                )
        require_condition(
            actual_value == expected_value, f"in spec.json, {key} contradicts the graph"
        )
    table_files = [f"{name}.parquet" for name in name_tables(spec.nodes).values()]
    if spec.history:
        table_files += [
            TIME_BUCKETS_FILE,
            *(entry["table"] for entry in document["history"]["cells"]),
        ]
    require_condition(
        sorted(table_files) == sorted(document["checksums"]),
        f"each table needs one checksum: expected {sorted(table_files)!r:.80}, "
        f"got {sorted(document['checksums'])!r:.80}",
    )


def _write_history(history: History, directory: Path) -> dict[str, Any]:
    """Write the tables of `history` into `directory`, and return spec.json's `history` entry."""
    history.time_buckets.write_parquet(directory / TIME_BUCKETS_FILE)
    table_entries = []
    for table_index, (field_indices, table) in enumerate(history.period_aggregates.items()):
        table.write_parquet(directory / f"cells_{table_index}.parquet")
        table_entries.append(
            {"fields": list(field_indices), "table": f"cells_{table_index}.parquet"}
        )
    state_entries = {
        "serves": history.period,
        "since": history.first_backfill_period,
        "latest": history.latest_time,
    }
    return (
        history.to_lineage_dict()
        | state_entries
        | {"cutoff": history.cutoff, "cells": table_entries}
    )


def _read_history(directory: Path, document: dict[str, Any]) -> History | None:
    if not (history_entry := document.get("history")):
        return None
    calendar_settings = (history_entry[key] for key in ("period", "lag", "zone", "origin"))
    return History(
        Calendar(*calendar_settings, tuple(history_entry["skipped_days"])),  # type: ignore[call-arg]
        history_entry["time"],
        TimeFormat(history_entry["format"], tuple(history_entry["local_names"])),
        history_entry["serves"],
        history_entry["since"],
        history_entry["latest"],
        {
            tuple(table_entry["fields"]): pl.read_parquet(
                directory / table_entry["table"], glob=False
            )
            for table_entry in history_entry["cells"]
        },
        pl.read_parquet(directory / TIME_BUCKETS_FILE, glob=False),
        history_entry.get("weight"),
        history_entry.get("weight_unit", 1.0),
        history_entry.get("label_time"),
        history_entry.get("label_delay", 0),
    )


def _validate_replaceable(location: Location) -> None:
    """Raise unless `location` is absent, an empty directory or an unmodified saved spec."""
    error = FeaturelabError(
        f"{location} is not an empty directory or an intact spec; save the spec to a new directory"
    )
    if location.is_file():
        raise error
    # Locally, links and empty directories count as well.
    existing_files = (
        list(location.glob("*")) if isinstance(location, Path) else list_files(location)
    )
    if not all(
        file.parent == location and SPEC_FILE.fullmatch(file.name) for file in existing_files
    ):
        raise error
    if existing_files:
        with open_local_copy(location) as directory:
            try:
                expected_names = {"spec.json", *read_document(directory)["checksums"]}
            except (*READ_ERRORS, NewerFormatError):
                raise error from None
        if expected_names != {file.name for file in existing_files}:
            raise error
