"""Store a dataset's fields, with a summary of each that can be read without its vocabulary."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from featurelab.data.description import FieldEntry
from featurelab.spec.graph import sort_nodes
from featurelab.spec.ops import Bucketize, BucketizeTime, Categorize, Field, Op, is_derived
from featurelab.spec.serialization import read_nodes, serialize_nodes, write_tables

FIELD_KINDS = {Categorize: "category", Bucketize: "number", BucketizeTime: "time"}


def get_field_kind(field: Field) -> str:
    return next(kind for op_type, kind in FIELD_KINDS.items() if isinstance(field, op_type))


def write_fields(fields: Sequence[Field], directory: Path) -> list[FieldEntry]:
    """Write the vocabularies of `fields` under `directory`, and return a `FieldEntry` per field."""
    entries = []
    for field_index, field in enumerate(fields):
        nodes, field_directory = sort_nodes([field]), directory / f"field_{field_index}"
        if isinstance(field, Categorize):
            field_directory.mkdir()
            write_tables(nodes, field_directory)
        entries.append(
            FieldEntry(
                column=field.column,
                kind=get_field_kind(field),
                size=field.size,
                is_derived=is_derived(field),
                has_pattern=isinstance(field, Categorize) and bool(field.pattern),
                nodes=serialize_nodes(nodes),
            )
        )
    return entries


def read_fields(entries: Sequence[FieldEntry], directory: Path) -> list[Field]:
    return [
        cast(Field, read_nodes(entry.nodes, directory / f"field_{field_index}")[-1])
        for field_index, entry in enumerate(entries)
    ]


def read_derived_numbers(entries: Sequence[FieldEntry]) -> dict[Op, str]:
    """Return the column name of each derived field in `entries`, keyed by its operator node."""
    return {
        read_nodes(entry.nodes, Path())[-1].inputs[0]: entry.column
        for entry in entries
        if entry.is_derived
    }
