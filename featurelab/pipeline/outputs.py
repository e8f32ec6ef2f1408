"""Replace a run's output files, and track those that featurelab wrote in a manifest."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from featurelab.errors import FeaturelabError
from featurelab.io.leases import raise_if_lease_lost
from featurelab.io.locations import (
    Location,
    compute_content_digest,
    copy_file,
    get_relative_path,
    list_files,
    open_file,
    write_atomically,
)
from featurelab.io.partials import generate_partial_name
from featurelab.io.storage import compute_file_digest, write_json
from featurelab.jobs.job import RUN_MARKER_FILE
from featurelab.spec.storage import SPEC_FILE

RESULTS_FILE = "results.json"
OUTPUT_FILES = (RESULTS_FILE, "interactions.json", "predictions.parquet", "report.html")

# Relative path -> [source digest, copy digest]. The list is empty while the file is being
# replaced, and featurelab may then overwrite it regardless of its content.
OutputManifest = dict[str, list[str]]


def read_output_manifest(output_directory: Location) -> OutputManifest:
    if not (output_directory / RUN_MARKER_FILE).is_file():
        return {}
    with open_file(output_directory / RUN_MARKER_FILE) as stream, suppress(ValueError):
        return json.loads(stream.read())
    # A legacy marker file contains no manifest.
    return {output_name: [] for output_name in _list_output_names(output_directory)}


def write_output_manifest(output_directory: Location, manifest: OutputManifest) -> None:
    with write_atomically(output_directory / RUN_MARKER_FILE) as file:
        write_json(file, manifest)


def validate_outputs(output_directory: Location, inputs: Iterable[Location]) -> None:
    """Raise if writing `output_directory` would replace one of `inputs`, or an unmanaged file."""
    output_names, output_root = _list_output_names(output_directory), output_directory.resolve()
    for file in inputs:
        relative_path = get_relative_path(file.resolve(), output_root)
        if relative_path and (
            str(relative_path) in output_names or relative_path.parts[:1] == ("work",)
        ):
            raise FeaturelabError(f"this run would overwrite its input {file}; change --out")
    _raise_if_unmanaged_files(
        output_directory, output_names, read_output_manifest(output_directory)
    )


def replace_outputs(output_directory: Location, files: Mapping[str, Path]) -> None:
    """Replace the outputs with `files`, keyed by path relative to `output_directory`.

    Unchanged files are not rewritten. The old outputs remain until all `files` are staged.
    results.json is then deleted first and written last, so it exists only when the other outputs
    are consistent with results.json.
    """
    manifest, digests_by_name = (
        read_output_manifest(output_directory),
        {name: compute_file_digest(file) for name, file in files.items()},
    )
    _raise_if_unmanaged_files(output_directory, files, manifest)
    changed_names = [
        name
        for name in sorted(files, key=lambda name: (name == RESULTS_FILE, name.endswith(".json")))
        if name == RESULTS_FILE
        or manifest.get(name, [])[:1] != [digests_by_name[name]]
        or not (output_directory / name).is_file()
    ]
    outdated_names = [
        name
        for name in manifest
        if name not in files and _is_managed_output(output_directory, name, manifest)
    ]
    staged_paths = {name: output_directory / generate_partial_name() for name in changed_names}
    try:
        for name, staged_path in staged_paths.items():
            copy_file(files[name], staged_path)
        raise_if_lease_lost(output_directory)
        write_output_manifest(output_directory, manifest | {name: [] for name in changed_names})
        for name in [*reversed(changed_names), *outdated_names]:
            (output_directory / name).unlink(missing_ok=True)
        for name, staged_path in staged_paths.items():
            _move_file(staged_path, output_directory / name)
            manifest[name] = [
                digests_by_name[name],
                compute_content_digest(output_directory / name),
            ]
    finally:
        for staged_path in staged_paths.values():
            staged_path.unlink(missing_ok=True)
    write_output_manifest(output_directory, {name: manifest[name] for name in files})


def _move_file(source: Location, target: Location) -> None:
    if isinstance(source, Path) and isinstance(target, Path):
        target.parent.mkdir(exist_ok=True)
        source.replace(target)
    else:
        copy_file(source, target)


def _list_output_names(output_directory: Location) -> list[str]:
    """Return the paths in `output_directory` that a run may write, whichever spec the run fits."""
    spec_file_names = [file.name for file in list_files(output_directory / "spec", recursive=False)]
    return [
        *OUTPUT_FILES,
        *(f"spec/{file_name}" for file_name in spec_file_names if SPEC_FILE.fullmatch(file_name)),
    ]


def _is_managed_output(output_directory: Location, name: str, manifest: OutputManifest) -> bool:
    if name not in manifest or ".." in name or not (output_directory / name).is_file():
        return False
    return get_relative_path(output_directory / name, output_directory) is not None and (
        not manifest[name] or manifest[name][1] == compute_content_digest(output_directory / name)
    )


def _raise_if_unmanaged_files(
    output_directory: Location, names: Iterable[str], manifest: OutputManifest
) -> None:
    conflicting_names = ["spec"] if (output_directory / "spec").is_file() else []
    conflicting_names += [
        output_name
        for output_name in names
        if ((output_directory / output_name).is_file() or (output_directory / output_name).is_dir())
        and not _is_managed_output(output_directory, output_name, manifest)
    ]
    if conflicting_names:
        raise FeaturelabError(
            f"{output_directory / conflicting_names[0]} was created or modified outside "
            "featurelab, and this run would overwrite it; move it, or change --out"
        )
