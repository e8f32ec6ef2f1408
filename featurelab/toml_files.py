"""Read a run's settings, and the tables that schedule its flows, from a TOML file."""

import re
import tomllib
from pathlib import Path
from typing import Any

from featurelab.errors import FeaturelabError
from featurelab.settings import PATH_SETTINGS

FLOW_TABLES = ("crosses", "refresh", "apply")


def read_toml(path: Path) -> dict[str, Any]:
    """Return the settings in the TOML file `path`, with paths resolved relative to the file."""
    return {key: value for key, value in _load_document(path).items() if key not in FLOW_TABLES}


def read_flow_tables(path: Path) -> dict[str, dict[str, Any]]:
    """Return the tables of the TOML file `path` whose names are in `FLOW_TABLES`, keyed by name."""
    flow_tables = {key: value for key, value in _load_document(path).items() if key in FLOW_TABLES}
    if invalid_keys := [key for key, value in flow_tables.items() if not isinstance(value, dict)]:
        raise FeaturelabError(
            f"in {path}, {invalid_keys[0]} must be a table, got {flow_tables[invalid_keys[0]]!r}; "
            f"write it as [{invalid_keys[0]}]"
        )
    return {key: _resolve_paths(table, path) for key, table in flow_tables.items()}


def _load_document(path: Path) -> dict[str, Any]:
    try:
        return _resolve_paths(tomllib.loads(path.read_text(encoding="utf-8-sig")), path)
    except (OSError, ValueError) as error:
        raise FeaturelabError(f"cannot read {path}: {error}") from error


def _resolve_paths(table: dict[str, Any], path: Path) -> dict[str, Any]:
    setting_values = {key.replace("-", "_"): value for key, value in table.items()}
    for key in (*PATH_SETTINGS, "spec"):
        if isinstance(setting_values.get(key), str) and not re.search(
            "://|^models:/", setting_values[key]
        ):
            setting_values[key] = path.absolute().parent / Path(setting_values[key]).expanduser()
    return setting_values
