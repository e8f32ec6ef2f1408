"""Compute digests of files and JSON values, read and write JSON, and replace paths atomically."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from featurelab.io.partials import remove_path, reserve_partial_path


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def compute_json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path: Path, value: Any) -> None:
    json_text = json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)
    path.write_text(json_text + "\n", encoding="utf-8")


@contextmanager
def replace_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `target` on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with reserve_partial_path(target.parent) as partial_path:
        yield partial_path
        if partial_path.is_dir():
            remove_path(target)
        partial_path.replace(target)
