"""Read JSON Lines as string columns.

Arrow's reader is not used, since it rounds ids above 64 bits, and raises on a key with mixed types
such as 7 and "a7".
"""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from featurelab.errors import FeaturelabError
from featurelab.io.locations import Location
from featurelab.io.text import read_complete_lines


def read_json_lines(file: Location, charset: str | None) -> Iterator[pa.Table]:
    """Yield an empty table with the schema of `file`, then its rows in batches."""
    is_nested: dict[str, bool] = {}  # writers omit null values, so all rows are scanned for keys
    for rows in _read_objects(file, charset):
        for row in rows:
            for name, value in row.items():
                is_nested[name] = is_nested.get(name) or isinstance(value, dict | list)
    schema = pa.schema(
        [(name, pa.json_() if is_nested[name] else pa.string()) for name in is_nested]
    )
    yield schema.empty_table()
    for rows in _read_objects(file, charset):
        columns = [
            [_format_value(row.get(name), is_nested[name]) for row in rows] for name in is_nested
        ]
        yield pa.table(
            [pa.array(column_values, pa.string()) for column_values in columns], schema=schema
        )


def _format_value(value: Any, is_nested: bool) -> str | None:
    if value is None or value != value:  # Python writes NaN for a missing number
        return None
    is_text = isinstance(value, str) and not is_nested
    return value if is_text else json.dumps(value, ensure_ascii=False)


def _read_objects(file: Location, charset: str | None) -> Iterator[list[dict[str, Any]]]:
    line_offset = 0
    for lines in read_complete_lines(file, charset):
        yield [
            _parse_line(file, line, line_number)
            for line_number, line in enumerate(lines, line_offset + 1)
            if line.strip()
        ]
        line_offset += len(lines)


def _parse_line(file: Location, line: bytes, line_number: int) -> dict[str, Any]:
    try:
        if isinstance(row := json.loads(line.decode()), dict):
            return row
    except (json.JSONDecodeError, RecursionError):
        pass
    raise FeaturelabError(
        f"line {line_number} of {file} is not a complete JSON object; "
        "expected JSON objects, one per line"
    )
