"""Plan which files `apply` writes and removes. `apply` modifies only its own output files."""

import datetime as dt
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from featurelab.batch.output_metadata import OutputMetadata, read_metadata
from featurelab.errors import FeaturelabError
from featurelab.io.files import compute_input_digest
from featurelab.io.listing import COMPRESSION_SUFFIX
from featurelab.io.locations import Location, get_relative_path, list_files
from featurelab.io.partitions import assign_series, get_file_date, parse_path_date
from featurelab.io.storage import compute_json_digest
from featurelab.io.table_formats import PINNED_VERSION_SUFFIX, is_table_partition
from featurelab.spec.cross_spec import CrossSpec

EXTENSION = re.compile(r"\.(csv|tsv|txt|parquet|json|jsonl|ndjson)$", re.IGNORECASE)
ATHENA_NAME = re.compile(r"\d{8}_\d{6}_\d{5}_\w{5}[_-]")  # starts with the time of the query


@dataclass(frozen=True)
class Output:
    name: str  # for progress reports
    file: Location
    input_files: list[Location]
    metadata: OutputMetadata
    previous: OutputMetadata | None = None  # of the existing file
    date: dt.date | None = None  # in its path below the mirror
    # Outputs to remove, because their input files are no longer in this partition.
    outdated: list["Output"] = field(default_factory=list)

    @property
    def is_current(self) -> bool:
        """Whether the existing file was generated from the current content of its input."""
        if not self.previous:
            return False
        has_same_origin = self.previous.directory_digest in ("", self.metadata.directory_digest)
        return has_same_origin and self.previous.input_digest == self.metadata.input_digest

    @property
    def is_pending(self) -> bool:
        return bool(self.outdated) or not self.is_current


@dataclass(frozen=True)
class Plan:
    outputs: list[Output]  # one for each input file, or one for all
    expired_outputs: list[Output] = field(default_factory=list)  # these files replace their inputs
    foreign_outputs: list[Location] = field(default_factory=list)  # outputs of another input


def is_single_file(output: Location) -> bool:
    return output.name.lower().endswith(".parquet") and not output.is_dir()


def plan_outputs(
    spec: CrossSpec, source: Location, input_files: list[Location], output: Location
) -> Plan:
    """Return the `Plan` that writes `input_files` to `output`.

    `output` is one file if it ends in .parquet, or else a directory with one file per input file.
    """
    input_paths = {source, *(input_file.resolve() for input_file in input_files)}
    if source.is_dir():  # a directory behind a link is input too
        input_paths |= {input_file.parent.resolve() for input_file in input_files}
    if any(
        get_relative_path(output, path) is not None or get_relative_path(path, output) is not None
        for path in input_paths
    ):
        raise FeaturelabError(
            f"the output {output} and the input {source} overlap; specify a different output path"
        )
    if is_single_file(output):
        if output.is_file():
            _validate_managed_file(output, read_metadata(output))
        sibling_metadata = _read_all_metadata(output.parent, recursive=False)
        _validate_lineages(
            {file: metadata for file, metadata in sibling_metadata.items() if file != output}, spec
        )
        return Plan([Output(output.name, output, input_files, OutputMetadata(spec.lineage))])
    if output.is_file() or (not output.is_dir() and _get_stem(output) != output.name):
        raise FeaturelabError(
            f"the output must end in .parquet or be a directory, not {output.name}"
        )
    return _plan_mirror(spec, source, input_files, output)


def _plan_mirror(
    spec: CrossSpec, source: Location, input_files: list[Location], output: Location
) -> Plan:
    existing_metadata = _read_all_metadata(output)
    _validate_lineages(existing_metadata, spec)
    root_directory = source if (is_directory := input_files != [source]) else source.parent
    relative_paths = {
        input_file: get_relative_path(input_file, root_directory) or PurePosixPath()
        for input_file in input_files
    }
    inputs_by_target = {
        output
        / str(relative_paths[input_file].with_name(f"{_get_stem(input_file)}.parquet")): input_file
        for input_file in input_files
    }
    if len(inputs_by_target) < len(input_files):
        colliding_file = next(file for file in input_files if file not in inputs_by_target.values())
        raise FeaturelabError(
            f"{colliding_file} and another file in its directory differ only in their extension; "
            "rename one"
        )
    # Writers replace a partition's files under new names. Other absent inputs may have expired.
    orphaned_files: dict[Location, list[Location]] = {}
    for file, metadata in existing_metadata.items():
        if (
            is_directory
            and file not in inputs_by_target
            and metadata.is_managed
            and metadata.input_digest
        ):
            orphaned_files.setdefault(file.parent, []).append(file)

    def describe_existing_output(file: Location) -> Output:
        metadata = existing_metadata[file]
        return Output(
            str(get_relative_path(file, output)),
            file,
            [file],
            metadata,
            metadata,
            get_file_date(file, output),
        )

    outputs, foreign_outputs = [], []
    deleted_files = (
        _find_deleted_outputs(source, output, existing_metadata, inputs_by_target)
        if is_table_partition(input_files[0])
        else []
    )
    for target_path, input_file in reversed(
        inputs_by_target.items()
    ):  # a directory's last task removes files
        directory_digest = compute_json_digest(str(input_file.parent))
        metadata = OutputMetadata(
            spec.lineage, compute_input_digest(input_file), directory_digest, True
        )
        if previous_metadata := existing_metadata.get(target_path):
            _validate_managed_file(target_path, previous_metadata)
            if (
                previous_metadata.directory_digest not in ("", metadata.directory_digest)
                and previous_metadata.input_digest != metadata.input_digest
            ):
                raise FeaturelabError(
                    f"{target_path} was generated from another directory than {input_file.parent}; "
                    "use a separate output directory per input, or remove that file"
                )
        outdated_files, deleted_files = deleted_files, []
        if not previous_metadata and parse_path_date(
            target_path.parts[len(output.parts) : -1]
        ):  # it may be a compaction
            for directory in [
                orphan_directory
                for orphan_directory in orphaned_files
                if orphan_directory != target_path.parent
                and get_relative_path(orphan_directory, target_path.parent)
            ]:
                outdated_files += [
                    orphaned_file
                    for orphaned_file in orphaned_files.pop(directory)
                    if _is_from_source(
                        source, output, orphaned_file, existing_metadata[orphaned_file]
                    )
                ]
        for file in orphaned_files.pop(target_path.parent, []):
            if existing_metadata[file].directory_digest not in ("", metadata.directory_digest):
                foreign_outputs.append(file)
            elif _is_partition_fragment(
                relative_path := get_relative_path(file, output) or PurePosixPath()
            ):
                if not existing_metadata[file].directory_digest and not relative_path.parent.parts:
                    raise FeaturelabError(
                        f"{file} does not record its input, which may not be {source}; "
                        "remove it if it is outdated, or specify a different output path"
                    )
                outdated_files.append(file)
        input_name, removed_outputs = (
            PINNED_VERSION_SUFFIX.sub("", str(relative_paths[input_file])),
            list(map(describe_existing_output, outdated_files)),
        )
        outputs.append(
            Output(
                input_name,
                target_path,
                [input_file],
                metadata,
                previous_metadata,
                get_file_date(target_path, output),
                removed_outputs,
            )
        )
    if spec.history:
        outputs = _cancel_expired_removals(outputs)
    replaced_files = {
        *inputs_by_target,
        *(removed_output.file for new_output in outputs for removed_output in new_output.outdated),
    }
    expired_outputs = [
        describe_existing_output(file)
        for file, metadata in existing_metadata.items()
        if is_directory
        and file not in replaced_files
        and _is_from_source(source, output, file, metadata)
    ]
    return Plan(outputs[::-1], expired_outputs, foreign_outputs)


def _cancel_expired_removals(outputs: list[Output]) -> list[Output]:
    """Return `outputs`, removing from each `outdated` list the files whose inputs have expired.

    An input has expired if it is older than every existing file of its series, or if it belongs to
    the oldest partition of the series and that partition is unchanged.
    """
    removed_files = [
        removed_output.file for output in outputs for removed_output in output.outdated
    ]
    series_by_file = assign_series([*(output.file for output in outputs), *removed_files])
    changed_dates = {output.date for output in outputs if not output.is_current}
    oldest_dates: dict[str, dt.date] = {}
    for output in outputs:
        if date := output.date:
            oldest_dates[series_by_file[output.file]] = min(
                date, oldest_dates.get(series_by_file[output.file], date)
            )

    def has_expired(removed_output: Output) -> bool:
        oldest_date = oldest_dates.get(series_by_file[removed_output.file])
        if not (removed_output.date and oldest_date):
            return False
        return removed_output.date < oldest_date or (
            removed_output.date == oldest_date and oldest_date not in changed_dates
        )

    return [
        replace(
            output,
            outdated=[
                outdated_output
                for outdated_output in output.outdated
                if not has_expired(outdated_output)
            ],
        )
        for output in outputs
    ]


def _is_from_source(
    source: Location, output: Location, file: Location, metadata: OutputMetadata
) -> bool:
    """Return whether `apply` generated `file` from the corresponding subdirectory of `source`."""
    source_directory = source.joinpath(*file.parts[len(output.parts) : -1])
    return metadata.is_managed and metadata.directory_digest == compute_json_digest(
        str(source_directory)
    )


def _find_deleted_outputs(
    table: Location,
    output: Location,
    existing_metadata: Mapping[Location, OutputMetadata],
    live_files: Collection[Location],
) -> list[Location]:
    """Return the files in `output` whose partitions of `table` were deleted or moved.

    A file that is older than all `live_files` is considered expired, and is not returned.
    """

    def get_directories(file: Location) -> tuple[str, ...]:
        return tuple(file.parts[len(output.parts) : -1])

    oldest_date = min(
        filter(None, (parse_path_date(get_directories(file)) for file in live_files)),
        default=dt.date.min,
    )
    return [
        file
        for file, metadata in existing_metadata.items()
        if file not in live_files
        and _is_from_source(table, output, file, metadata)
        and (parse_path_date(get_directories(file)) or oldest_date) >= oldest_date
    ]


def _read_all_metadata(
    directory: Location, recursive: bool = True
) -> dict[Location, OutputMetadata]:
    files = list_files(directory, recursive)
    return {file: read_metadata(file) for file in files if file.name.lower().endswith(".parquet")}


def _is_partition_fragment(path: PurePosixPath) -> bool:
    """Return whether `path` is one of a partition's files, rather than a complete partition."""
    if parse_path_date(path.parent.parts) or ATHENA_NAME.match(path.name):
        return True
    return ("=" in path.parent.name or path.name.startswith("part-")) and not parse_path_date(
        [path.name]
    )


def _get_stem(file: Location) -> str:
    return EXTENSION.sub("", COMPRESSION_SUFFIX.sub("", PINNED_VERSION_SUFFIX.sub("", file.name)))


def _validate_managed_file(file: Location, metadata: OutputMetadata) -> None:
    if not metadata.is_managed:
        raise FeaturelabError(
            f"{file} was not written by featurelab, or has changed since; "
            "move it, or specify a different output path"
        )


def _validate_lineages(
    metadata_by_file: Mapping[Location, OutputMetadata], spec: CrossSpec
) -> None:
    for file, metadata in metadata_by_file.items():
        if metadata.lineage not in ("", *spec.compatible_lineages):
            raise FeaturelabError(
                f"{file} was written by a spec of lineage {metadata.lineage[:12]}, whose ids "
                f"differ from those of {spec.lineage[:12]}; use a separate output directory per "
                "lineage"
            )
