"""The base class of the typed records that are stored as JSON."""

from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from featurelab.io.storage import read_json, write_json

UNPREFIXED = object()  # annotates a nested record whose keys are written into its parent's object
VALUE_KEY = "value"


class Record(BaseModel):
    """A JSON-serializable model whose field aliases are its JSON keys.

    A field that defaults to None is omitted while it is None. Unknown keys are ignored, so records
    of other versions can be read.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    @classmethod
    def load_json(cls, path: Path) -> Self:
        return cls.model_validate(read_json(path))

    def save_json(self, path: Path) -> None:
        write_json(path, self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """Return the record as a JSON-serializable dict, keyed by field alias."""
        return self.model_dump(mode="json")

    @model_serializer(mode="wrap")
    def _flatten_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields, key_prefixes = type(self).model_fields, _get_key_prefixes(type(self))
        names_by_key = {
            field.alias or field_name: field_name for field_name, field in fields.items()
        }
        flat_entries: dict[str, Any] = {}
        for key, value in serialize(self).items():
            field_name = names_by_key.get(key)
            if field_name and value is None and fields[field_name].default is None:
                continue
            if field_name not in key_prefixes:
                flat_entries[key] = value
                continue
            for nested_key, nested_value in value.items():
                flat_entries[
                    key if nested_key == VALUE_KEY else key_prefixes[field_name] + nested_key
                ] = nested_value
        return flat_entries

    @model_validator(mode="before")
    @classmethod
    def _nest_fields(cls, entries: Any) -> Any:
        if not isinstance(entries, dict):
            return entries
        restructured_entries = dict(entries)
        for field_name, key_prefix in _get_key_prefixes(cls).items():
            if isinstance(entries.get(field_name), Record):
                continue
            nested_entries = {
                entry_key.removeprefix(key_prefix): value
                for entry_key, value in entries.items()
                if entry_key.startswith(key_prefix) and not isinstance(value, Record)
            }
            json_key = cls.model_fields[field_name].alias or field_name
            if json_key in entries:
                nested_entries[VALUE_KEY] = entries[json_key]
            if any(value is not None for value in nested_entries.values()):
                restructured_entries[json_key] = nested_entries
        return restructured_entries


class InlinedRecord(Record):
    """A record that is flattened into its parent's JSON object.

    If the parent's field is `x`, `value` is serialized under the key `x`, and every other key `KEY`
    under `x_KEY`.
    """


@cache
def _get_key_prefixes(record_type: type[Record]) -> dict[str, str]:
    """Return the JSON key prefix of each flattened field of `record_type`, by field name."""
    key_prefixes = {}
    for field_name, field in record_type.model_fields.items():
        annotation = field.annotation
        field_type = get_args(annotation)[0] if isinstance(annotation, UnionType) else annotation
        if UNPREFIXED in field.metadata:
            key_prefixes[field_name] = ""
        elif InlinedRecord in getattr(field_type, "__mro__", ()):
            key_prefixes[field_name] = (field.alias or field_name) + "_"
    return key_prefixes
