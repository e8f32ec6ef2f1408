"""The stage that reads the files into a dataset."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from featurelab.catalog import FAMILIES
from featurelab.data import prepare as data_preparation
from featurelab.data.columns import select_columns
from featurelab.data.dataset import Dataset
from featurelab.data.parsing import parse_source
from featurelab.data.sources import (
    Listing,
    Source,
    compute_data_fingerprint,
    find_sources,
    resolve_decimal_comma,
)
from featurelab.data.time_leaks import validate_label_delays
from featurelab.errors import FeaturelabError
from featurelab.io.locations import Location
from featurelab.io.storage import compute_json_digest
from featurelab.pipeline.context import Run
from featurelab.pipeline.run_directory import lock_directory
from featurelab.pipeline.select import parse_required_crosses
from featurelab.settings import ColumnSettings, RowSettings, Settings, get_home_directory
from featurelab.spec.state.calendar import format_day


def prepare_dataset(run: Run, search_only: bool = False) -> Dataset:
    data_settings = Settings.build(**run.settings.dump_groups(RowSettings, ColumnSettings))
    data_settings = data_settings.model_copy(
        update={"data": data_settings.data_path}
    )  # a worker's home differs
    sources = resolve_decimal_comma(find_sources(run.settings))
    run.input_files[:] = [str(file) for source in sources for file in source.files]
    source_listing = Listing(compute_data_fingerprint(sources), sources)
    with _parse_partitions(run, sources) as parsed_directories:
        job = run.create_job(
            "prepare",
            data_preparation.prepare_dataset,
            Dataset,
            settings=data_settings,
            search_only=search_only,
            listing=source_listing,
            parsed_directories=parsed_directories,
        )
        dataset = run.execute_job("prepare", job)
    if run.settings.history_period and not run.settings.label_time:
        validate_label_delays(dataset.directory, run.settings)
    # Parsed here, so that an invalid --require fails before training.
    required_crosses = parse_required_crosses(dataset, run.settings.require)
    family = FAMILIES.get(run.recipe.encoding or run.settings.encoding)  # None for "auto"
    if (
        family
        and not family.pools_lists
        and any(cross[0] in dataset.list_indices for cross in required_crosses)
    ):
        raise FeaturelabError(
            f"--require {','.join(run.settings.require)} names a list column, whose elements need "
            "the rate encoding; remove --recipe paper and --encoding id"
        )
    return dataset


@dataclass(frozen=True)
class DayPartition:
    """The input files of one day. The job fingerprint is independent of the other days."""

    digest: str
    source: Source = field(compare=False)
    files: list[Location] = field(compare=False)

    @property
    def name(self) -> str:
        return f"{format_day(self.source.days[self.files[0]])}-{self.digest[:8]}"

    @classmethod
    def from_files(
        cls, source: Source, files: list[Location], column_names: list[str]
    ) -> "DayPartition":
        schemas = [str(source.table.schemas.get(file)) for file in files]
        fingerprint_inputs = [
            column_names,
            repr(source.layout),
            schemas,
            list(map(source.get_file_identity, files)),
        ]
        return cls(compute_json_digest(fingerprint_inputs), source, files)


def parse_day_partition(directory: Path, day: DayPartition, column_names: list[str]) -> None:
    parse_source(directory, day.source, column_names, day.files)
    # Otherwise the new content would be cached under the old digest.
    if DayPartition.from_files(day.source, day.files, column_names) != day:
        raise FeaturelabError(
            f"the input of partition {day.name} changed while it was being read; run again"
        )


@contextmanager
def _parse_partitions(run: Run, sources: list[Source]) -> Iterator[list[Path]]:
    """Parse each dated partition of `sources` in a separate job, and yield the job directories.

    Without --out, the directories are cached for the next run with the same --name.
    """
    source = sources[0]
    if not source.days:
        yield []
        return
    column_names = select_columns(sources, run.settings).read_columns
    partitions = [
        DayPartition.from_files(source, list(day_files), column_names)
        for _, day_files in itertools.groupby(source.files, source.days.get)
    ]
    with ExitStack() as stack:
        if not run.settings.out:
            # If another run has locked the cache, parse into this run's directory.
            with suppress(FeaturelabError):
                stack.enter_context(
                    lock_directory(
                        cache_directory := get_home_directory() / "parsed" / run.settings.run_name
                    )
                )
                run = replace(run, directory=cache_directory)
        jobs = [
            run.create_job(
                f"parse-{partition.name}",
                parse_day_partition,
                Path,
                day=partition,
                column_names=column_names,
            )
            for partition in partitions
        ]
        for outdated_directory in set(run.directory.glob("work/parse-*")) - {
            job.directory for job in jobs
        }:
            shutil.rmtree(outdated_directory)
        yield run.execute_jobs("prepare", jobs)
