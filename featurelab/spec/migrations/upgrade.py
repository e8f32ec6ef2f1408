"""Convert the `fields`, `folds` and `crosses` of formats 1 and 2 to the nodes of format 3.

The operators validate the result. Keys that this module ignores are validated on load, by comparing
the stored entries with the output of `downgrade.py`.
"""

from typing import Any

from featurelab.spec.ops import BucketizeTime
from featurelab.spec.ops.base import require_condition
from featurelab.spec.state.aggregations import parse_format_2_aggregation
from featurelab.spec.time_formats import TimeFormat

Entry = dict[str, Any]
TIME_OPERATORS = ("hour", "weekday", "age")
LIST_OPERATORS: dict[str, Entry] = {
    "length": {"op": "list_length"},
    "has": {"op": "list_contains", "exact_keys": False},
}


def upgrade_graph(document: Entry) -> tuple[list[Entry], list[Entry]]:
    """Return the format 3 `nodes` and `crosses` of `document`; raise ValueError if malformed."""
    try:
        return _Upgrader(document).upgrade_crosses()
    except (KeyError, IndexError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(
            f"spec.json has a malformed field or cross: {type(error).__name__} {error!s:.80}"
        ) from None


class _Upgrader:
    def __init__(self, document: Entry) -> None:
        self._document = document
        self._nodes: list[Entry] = []
        upgraders_by_kind = {"category": self._add_category, "number": self._add_number}
        if document["format_version"] > 1:
            upgraders_by_kind["time"] = self._add_time
        self._fields = [upgraders_by_kind[entry["kind"]](entry) for entry in document["fields"]]
        self._fold = document["folds"] and self._add_fold(document["folds"])

    def upgrade_crosses(self) -> tuple[list[Entry], list[Entry]]:
        cross_entries = self._document["crosses"]
        return self._nodes, [
            {"name": entry["name"], "node": self._add_cross(entry)} for entry in cross_entries
        ]

    def _add_node(self, op: str, inputs: list[int], **parameters: Any) -> int:
        self._nodes.append({"op": op, "inputs": inputs, **parameters})
        return len(self._nodes) - 1

    def _add_input(self, column: str) -> int:
        return self._add_node("input", [], column=column)

    def _get_fields(self, indices: list[int]) -> list[int]:
        is_in_range = all(0 <= index < len(self._fields) for index in indices)
        require_condition(is_in_range, f"the field indices {indices!r:.80} are out of range")
        return [self._fields[index] for index in indices]

    def _add_category(self, entry: Entry) -> int:
        parameters = _select_keys(entry, "pattern", "table")
        parameters |= {"value_type": entry.get("holds", "text_v1"), "exact_keys": False}
        input_indices = [self._add_input(entry["column"])]
        if "separator" not in entry:
            return self._add_node("categorize", input_indices, **parameters)
        parameters |= {"separator": entry["separator"], "decodes_json": False}
        return self._add_node("categorize_list", input_indices, **parameters)

    def _add_number(self, entry: Entry) -> int:
        if "derivation" in entry:
            require_condition(
                self._document["format_version"] > 1, "format 1 has no derived numbers"
            )
            number_index = self._add_derivation(entry["derivation"])
        else:
            number_index = self._add_node("parse_number", [self._add_input(entry["column"])])
        parameters = {"number_name": entry["column"], "edges": entry["edges"]}
        return self._add_node("bucketize", [number_index], **parameters)

    def _add_derivation(self, entry: Entry) -> int:
        input_indices = list(map(self._add_input, entry["inputs"]))
        if entry["part"] not in TIME_OPERATORS:
            parameters: Entry = {"separator": entry["separator"], "decodes_json": False}
            return self._add_node(
                inputs=input_indices, **parameters, **LIST_OPERATORS[entry["part"]]
            )
        local_time_indices = []
        for input_index, parser_entry in zip(input_indices, entry["times"], strict=True):
            parameters = _select_keys(parser_entry, "format", "local_names", "earliest", "latest")
            time_index = self._add_node("parse_time", [input_index], **parameters)
            zone_parameters = _select_keys(entry, "zone_edges", "zone_offsets")
            local_time_indices.append(self._add_node("local_time", [time_index], **zone_parameters))
        return self._add_node(entry["part"], local_time_indices)

    def _add_time(self, entry: Entry) -> int:
        time_format = TimeFormat(entry["format"], tuple(entry["local_names"]))
        edges, days = tuple(entry["edges"]), tuple(entry["days"])
        field = BucketizeTime.from_days(entry["column"], time_format, edges, days)
        input_index = self._add_input(entry["column"])
        time_index = self._add_node("parse_time", [input_index], **field.parser.dump_parameters())
        return self._add_node("bucketize_time", [time_index], **field.dump_parameters())

    def _add_fold(self, entry: Entry) -> int:
        input_indices = self._get_fields(entry["fields"])
        if entry["by"] != "row":
            return self._add_node(
                "fold_by_code", input_indices, by=entry["by"], folds=entry["by_code"]
            )
        table_parameters = _select_keys(entry, "table") if "table" in entry else {}
        return self._add_node("fold_by_row", input_indices, **table_parameters)

    def _add_cross(self, entry: Entry) -> int:
        input_indices, parameters = (
            self._get_fields(entry["fields"]),
            _select_keys(entry, "encoding", "table"),
        )
        if entry["encoding"] == "id":
            return self._add_node("id_lookup", input_indices, id_count=entry["size"], **parameters)
        parameters["edges"] = entry["edges"]
        if entry["encoding"] == "history":
            aggregation_entry = parse_format_2_aggregation(entry["measure"]).model_dump(mode="json")
            lookup_index = self._add_node(
                "window_lookup", input_indices, aggregation=aggregation_entry, **parameters
            )
        else:
            require_condition(
                entry["encoding"] in ("rate", "count"),
                f"encoding must be id, history, rate or count, got {entry['encoding']!r:.80}",
            )
            require_condition(self._document["folds"], "the rate and count encodings require folds")
            lookup_index = self._add_node("fold_lookup", [*input_indices, self._fold], **parameters)
        if "pool" not in entry:
            return lookup_index
        pool_entry = entry["pool"]
        parameters = {"function": pool_entry["name"], **_select_keys(pool_entry, "levels", "edges")}
        return self._add_node("pool", [lookup_index], **parameters)


def _select_keys(entry: Entry, *keys: str) -> Entry:
    return {key: entry[key] for key in keys}
