"""Checks of the data and the registry that run before training, outside the cached jobs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from featurelab.data.anomalies import find_run_anomalies, select_blocking_anomalies
from featurelab.data.dataset import Dataset
from featurelab.data.history_log import create_calendar, read_label_times
from featurelab.data.profile import DatasetProfile, RunProfile
from featurelab.data.sources import find_sources
from featurelab.errors import FeaturelabError
from featurelab.io.partitions import to_epoch_day
from featurelab.io.storage import compute_json_digest
from featurelab.pipeline.arms import SavedSpec
from featurelab.pipeline.champion import ChampionEvaluation, fetch_champion
from featurelab.pipeline.context import Run
from featurelab.registry.champion import find_champion, read_previous_profiles
from featurelab.registry.client import open_store, retry_with_backoff
from featurelab.registry.labels import Label, release_name, reserve_name
from featurelab.registry.tracking import get_or_create_experiment
from featurelab.settings import Settings
from featurelab.spec.labels import UNLABELLED
from featurelab.spec.near_duplicates import describe_near_duplicates
from featurelab.spec.state.anomalies import Anomaly
from featurelab.spec.state.timeline import find_gaps

STARTUP_TIMEOUT_SECONDS = 120  # for MLflow; short, so that a wrong tracking URI fails early
MAX_LISTED_ANOMALIES = 10
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreflightResult:
    champion_evaluation: ChampionEvaluation | None
    anomalies: list[Anomaly]
    dataset_profile: DatasetProfile
    profile: RunProfile  # the reference for the anomaly checks of later runs

    def find_blocking_anomalies(self, saved_spec: SavedSpec) -> list[str]:
        """Return the messages of the anomalies that block promotion.

        A column's anomaly is included only if `saved_spec` or the champion reads that column.
        """
        specs = [saved_spec]
        if (
            self.champion_evaluation
            and self.champion_evaluation.spec
            and not self.champion_evaluation.error_message
        ):
            specs.append(self.champion_evaluation.spec)
        relevant_columns = {
            None,
            *(column for spec in specs for column in spec.load_spec().columns),
        }
        relevant_anomalies = [
            anomaly for anomaly in self.anomalies if anomaly.column in relevant_columns
        ]
        return list(map(str, select_blocking_anomalies(relevant_anomalies, self.dataset_profile)))


@contextmanager
def run_preflight_checks(run: Run, dataset: Dataset) -> Iterator[PreflightResult]:
    """Validate `dataset`, log a description, and yield a `PreflightResult` with the champion.

    The name of `run` is reserved for the label of `dataset` until the context exits.
    """
    settings, run_name = run.settings, run.settings.run_name
    run_key = compute_json_digest([str(run.directory), dataset.fingerprint])

    def query_registry() -> tuple[ChampionEvaluation | None, list[RunProfile]]:
        with open_store() as client:
            champion, earlier_run_profiles = (
                find_champion(client, run_name),
                read_previous_profiles(client, run_name, run_key),
            )
        return fetch_champion(run, dataset, champion) if champion else None, earlier_run_profiles

    retry_with_backoff(
        partial(_reserve_name, run_name, Label.from_source(dataset.source)), STARTUP_TIMEOUT_SECONDS
    )
    try:
        champion_evaluation, earlier_run_profiles = retry_with_backoff(
            query_registry, STARTUP_TIMEOUT_SECONDS
        )
        exempt_days = _list_exempt_days(dataset, settings)
        anomalies = find_run_anomalies(
            dataset.profile, earlier_run_profiles, settings.jump_tolerance, exempt_days
        )
        if settings.history_period:
            anomalies += _check_history_log(dataset, settings)
        for line in _describe_dataset(dataset, settings) + _list_warnings(
            anomalies, dataset, champion_evaluation
        ):
            log.info(line)
        is_ordinary = not select_blocking_anomalies(anomalies, dataset.profile)
        run_profile = RunProfile(
            profile=dataset.profile.overall, run_key=run_key, is_ordinary=is_ordinary
        )
        yield PreflightResult(champion_evaluation, anomalies, dataset.profile, run_profile)
    finally:
        with suppress(FeaturelabError):  # a failed release must not mask the run's error
            retry_with_backoff(partial(_release_name, run_name), 0)


def _reserve_name(name: str, label: Label) -> None:
    with open_store() as client:
        get_or_create_experiment(client, name)
        reserve_name(client, name, label)


def _release_name(name: str) -> None:
    with open_store() as client:
        release_name(client, name)


def _list_exempt_days(dataset: Dataset, settings: Settings) -> list[int]:
    """Return the epoch days of `dataset` that are exempt from the gap check.

    These are `settings.skip_dates`, and the days in the gaps before the --valid and --test files.
    """
    exempt_days = list(map(to_epoch_day, settings.skip_dates))
    if dataset.has_time_column:
        day_ranges = map(dataset.read_day_range, ("train", "valid", "test"))
        for split_path, range_pair in zip(
            (settings.valid, settings.test), pairwise(day_ranges), strict=True
        ):
            if split_path:
                exempt_days += range(range_pair[0][1], range_pair[1][0])
    elif dataset.profile.days and (settings.valid or settings.test):
        # Without --time, the profile's days are those in the paths, however the rows are split.
        for previous_source, next_source in pairwise(find_sources(settings)):
            if previous_source.days and next_source.days:
                exempt_days += range(
                    max(previous_source.days.values()), min(next_source.days.values())
                )
    return exempt_days


def _check_history_log(dataset: Dataset, settings: Settings) -> list[Anomaly]:
    """Return the gaps in `dataset` that would fail a refresh. Raise on invalid label times."""
    calendar = create_calendar(dataset, settings)
    read_label_times(dataset, calendar)
    if settings.valid or settings.test:
        return []
    event_times = dataset.load_times()[dataset.load_labels() != UNLABELLED]
    return find_gaps(calendar, event_times, settings.jump_tolerance)


def _list_warnings(
    anomalies: list[Anomaly], dataset: Dataset, champion_evaluation: ChampionEvaluation | None
) -> list[str]:
    table_anomalies = [anomaly for anomaly in anomalies if anomaly.column is None]
    blocking_anomalies = select_blocking_anomalies(table_anomalies, dataset.profile)
    old_anomalies = [anomaly for anomaly in table_anomalies if anomaly not in blocking_anomalies]
    warning_lines = [
        f"Too old to block promotion: {anomaly}" for anomaly in old_anomalies[:MAX_LISTED_ANOMALIES]
    ]
    warning_lines += [
        f"This will block promotion: {anomaly}"
        for anomaly in blocking_anomalies[:MAX_LISTED_ANOMALIES]
    ]
    anomalies_by_column = {
        anomaly.column: anomaly
        for anomaly in select_blocking_anomalies(anomalies, dataset.profile)
        if anomaly.column
    }
    warning_lines += [
        f"This will block promotion if the spec reads the column: {anomaly}"
        for anomaly in list(anomalies_by_column.values())[:MAX_LISTED_ANOMALIES]
    ]
    if champion_evaluation and champion_evaluation.error_message:
        warning_lines.append(
            f"This will block promotion: the champion cannot be applied: "
            f"{champion_evaluation.error_message}"
        )
    return warning_lines


def _describe_dataset(dataset: Dataset, settings: Settings) -> list[str]:
    description_lines = [
        "Rows: "
        + ", ".join(f"{row_count:,} {split}" for split, row_count in dataset.row_counts.items())
    ]
    for table in dataset.tables:
        description_lines.append(
            f"Read version {table.version} of the {table.format} table {table.address}."
        )
    if settings.time:
        description_lines.append(
            f"Days end at midnight in {settings.time_zone} (change with --time-zone)."
        )
    list_names, derived_names = (
        [dataset.feature_names[column_index] for column_index in dataset.list_indices],
        [*dataset.derived_columns.values()],
    )
    for is_numeric_section, section_title, override_flag in (
        (True, "Numeric", "categorical"),
        (False, "Categorical", "numeric"),
    ):
        column_types = zip(dataset.feature_names, dataset.is_numeric, strict=True)
        if column_names := [
            column_name
            for column_name, is_numeric in column_types
            if is_numeric == is_numeric_section and column_name not in list_names + derived_names
        ]:
            description_lines.append(
                f"{section_title} (change with --{override_flag}): {', '.join(column_names)}"
            )
    for section_title, column_names in (
        ("Lists (change with --categorical)", list_names),
        ("Derived from time and list columns", derived_names),
    ):
        if column_names:
            description_lines.append(f"{section_title}: {', '.join(column_names)}")
    description_lines += [
        f"Excluded {column_name!r}: {exclusion_reason}"
        for column_name, exclusion_reason in dataset.exclusion_reasons.items()
    ]
    fields = [
        dataset.element_fields.get(column_index, field)
        for column_index, field in enumerate(dataset.features)
    ]
    return [
        *description_lines,
        *filter(None, map(describe_near_duplicates, fields)),
        *dataset.notes,
    ]
