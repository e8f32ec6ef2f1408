"""A job: a function call whose output directory is cached by a fingerprint of its inputs."""

import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from featurelab.io.locations import Location, copy_file
from featurelab.io.storage import (
    compute_file_digest,
    compute_json_digest,
    read_json,
    replace_atomically,
    write_json,
)
from featurelab.jobs.threads import apply_cpu_quota

RUN_MARKER_FILE = ".featurelab-run"  # marks a run directory, and contains the output manifest
JOB_MANIFEST_FILE = "receipt.json"
Result = TypeVar("Result")


@cache
def compute_code_digest() -> str:
    """Return a digest of the package's source files.

    The version number is insufficient, since installs from different git commits can share it.
    """
    package_directory = Path(__file__).parents[1]
    return compute_json_digest(
        [compute_file_digest(file) for file in sorted(package_directory.rglob("*.py"))]
    )


@dataclass(frozen=True)
class Job(Generic[Result]):
    """A cached call of `function(directory, **arguments)`.

    A path in `arguments` is another job's directory. The fingerprint covers every argument, so
    `function` must depend on nothing else.
    """

    directory: Path
    function: Callable[..., None]
    arguments: dict[str, Any]
    read_result: Callable[[Path], Result]  # loads the result from the output directory
    remote_directory: Location | None = (
        None  # an object store replica, for resuming on another machine
    )
    code_digest: str = field(default_factory=compute_code_digest)

    @property
    def name(self) -> str:
        return self.directory.name

    def __call__(self) -> None:
        fingerprint = compute_json_digest(
            [self.code_digest, self.function.__name__, _to_json_value(self.arguments)]
        )
        if not (self._is_current(fingerprint) or self._download_output(fingerprint)):
            self._execute_function(fingerprint)
        self._upload_output()

    def _execute_function(self, fingerprint: str) -> None:
        apply_cpu_quota()
        start_time = time.perf_counter()
        with replace_atomically(self.directory) as partial_directory:
            partial_directory.mkdir()
            self.function(partial_directory, **self.arguments)
            duration_seconds = time.perf_counter() - start_time
            manifest = {
                "fingerprint": fingerprint,
                "files": _compute_file_digests(partial_directory),
                "seconds": duration_seconds,
            }
            write_json(partial_directory / JOB_MANIFEST_FILE, manifest)
            _copy_untracked_files(self.directory, partial_directory)

    def _read_remote_manifest(self) -> dict[str, Any]:
        if not (self.remote_directory and (self.remote_directory / JOB_MANIFEST_FILE).is_file()):
            return {}
        return json.loads((self.remote_directory / JOB_MANIFEST_FILE).read_bytes())

    def _download_output(self, fingerprint: str) -> bool:
        """Download `remote_directory` if `fingerprint` matches; return whether that succeeded."""
        if (
            not self.remote_directory
            or (manifest := self._read_remote_manifest()).get("fingerprint") != fingerprint
        ):
            return False
        with suppress(FileNotFoundError), replace_atomically(self.directory) as partial_directory:
            for file_name in [
                file_name
                for file_name in (*manifest["files"], JOB_MANIFEST_FILE)
                if ".." not in file_name
            ]:
                (file := partial_directory / file_name.lstrip("/")).parent.mkdir(
                    parents=True, exist_ok=True
                )
                copy_file(self.remote_directory / file_name, file)
        return self._is_current(fingerprint)

    def _upload_output(self) -> None:
        """Copy `directory` to `remote_directory`, writing the manifest last to mark completion."""
        if (
            self.remote_directory
            and (manifest := read_json(self.directory / JOB_MANIFEST_FILE))
            != self._read_remote_manifest()
        ):
            for file_name in (*manifest["files"], JOB_MANIFEST_FILE):
                copy_file(self.directory / file_name, self.remote_directory / file_name)

    def _is_current(self, fingerprint: str) -> bool:
        try:
            manifest = read_json(self.directory / JOB_MANIFEST_FILE)
            return manifest["fingerprint"] == fingerprint and all(
                compute_file_digest(self.directory / file_name) == expected_digest
                for file_name, expected_digest in manifest["files"].items()
            )
        except (OSError, ValueError, KeyError):
            return False

    @property
    def duration_seconds(self) -> float:
        """The duration of the job's original execution, in seconds."""
        return read_json(self.directory / JOB_MANIFEST_FILE)["seconds"]


def _copy_untracked_files(old_directory: Path, new_directory: Path) -> None:
    """Copy from `old_directory` to `new_directory` the files that the job did not write."""
    try:
        output_files = read_json(old_directory / JOB_MANIFEST_FILE)["files"]
    except (OSError, ValueError, KeyError):
        output_files = {}
    for file in old_directory.rglob("*"):
        relative_path = file.relative_to(old_directory).as_posix()
        if (file.is_file() or file.is_symlink()) and not (
            relative_path in output_files or (new_directory / relative_path).exists()
        ):
            (new_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, new_directory / relative_path, follow_symlinks=False)


def _compute_file_digests(directory: Path) -> dict[str, str]:
    files = (
        file
        for file in sorted(directory.rglob("*"))
        if file.is_file() and file.name != JOB_MANIFEST_FILE
    )
    return {file.relative_to(directory).as_posix(): compute_file_digest(file) for file in files}


def _to_json_value(value: Any) -> Any:
    """Return `value` as JSON values, with each job directory replaced by its file digests."""
    if isinstance(value, os.PathLike):
        return read_json(Path(value) / JOB_MANIFEST_FILE)["files"]
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if is_dataclass(value):
        return {
            attribute.name: _to_json_value(getattr(value, attribute.name))
            for attribute in fields(value)
            if attribute.compare
        }
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    return [_to_json_value(item) for item in value] if isinstance(value, list | tuple) else value
