"""Conversion of raw files to a prepared dataset, processed in batches of columns."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from featurelab.data.columns import select_columns
from featurelab.data.dataset import Dataset
from featurelab.data.description import DESCRIPTION_FILE, DatasetDescription, FieldEntry
from featurelab.data.features import FittedFeatures, fit_features
from featurelab.data.field_storage import write_fields
from featurelab.data.float_precision import validate_source_floats
from featurelab.data.inference import fit_group_field
from featurelab.data.leaks import validate_columns
from featurelab.data.parsing import map_columns
from featurelab.data.rows import PreparedRows, read_rows
from featurelab.data.sources import (
    Listing,
    Source,
    compute_data_fingerprint,
    find_sources,
    get_table_versions,
    resolve_decimal_comma,
)
from featurelab.data.splits import SPLITS, TRAIN
from featurelab.data.target_columns import extend_labels
from featurelab.data.text_table import TextTable
from featurelab.data.time_leaks import find_later_times, write_label_delays
from featurelab.data.times import fit_day_field
from featurelab.errors import FeaturelabError
from featurelab.io.files import CODES_FORMAT, ROW_GROUP_SIZE
from featurelab.settings import Settings
from featurelab.spec.dictionary_columns import EncodedColumn
from featurelab.spec.labels import UNLABELLED
from featurelab.spec.state.calendar import format_day
from featurelab.spec.time_zones import compute_local_days

SOURCE_SETTINGS = {
    *("label", "positive", "weight", "charset"),
    *("time", "label_time", "time_format", "time_zone"),
}


def prepare_dataset(
    output_directory: Path,
    settings: Settings,
    search_only: bool = False,
    listing: Listing | None = None,
    parsed_directories: Sequence[Path] = (),
) -> None:
    """Write each split's rows and codes to `output_directory`. Fit fields on training rows only.

    With `search_only`, the promotion and test splits are empty. `listing` is the snapshot of the
    sources at the start of the run. `parsed_directories` contains the chunks of --data, if they are
    already parsed.
    """
    listing = listing or Listing("", resolve_decimal_comma(find_sources(settings)))
    sources, digest = listing.sources, listing.digest
    column_selection = select_columns(sources, settings)
    feature_names = column_selection.features
    table = TextTable(
        sources,
        column_selection.read_columns,
        output_directory / "raw",
        parsed_directories=parsed_directories,
    )
    if digest and digest != compute_data_fingerprint(sources):
        raise FeaturelabError(
            "the data changed while it was being read from "
            f"{', '.join(source.name for source in sources)}; run again"
        )
    prepared_rows = read_rows(table, sources[0], feature_names, settings, search_only)
    splits, training_indices = prepared_rows.splits, np.flatnonzero(prepared_rows.splits == TRAIN)
    np.save(table.directory / "splits.npy", splits)
    day_field = None
    if (time_column := settings.time) and prepared_rows.times is not None:
        day_field = fit_day_field(
            time_column,
            table.load_column(time_column).decode_rows(training_indices),
            prepared_rows.times[training_indices],
            settings,
        )
        _write_history_labels(table, prepared_rows, prepared_rows.times, settings)
    if prepared_rows.times is not None:
        np.save(table.directory / "times.npy", np.floor(prepared_rows.times).astype(np.int64))
    later_times = find_later_times(table, column_selection, prepared_rows, day_field, settings)
    write_label_delays(output_directory, later_times)
    leak_reasons = {
        name: later_time.reason
        for name, later_time in later_times.items()
        if name in feature_names and name not in settings.allow_leaks
    }
    feature_names = [name for name in feature_names if name not in leak_reasons]
    column_selection = replace(
        column_selection,
        features=feature_names,
        exclusion_reasons=column_selection.exclusion_reasons | leak_reasons,
    )
    for name in feature_names:
        prepared_rows.profiler.add_column(name, table.load_column(name).ids == 0)
    feature_set = fit_features(
        table,
        column_selection,
        splits,
        prepared_rows.targets["label"].to_numpy(),
        day_field,
        settings,
    )
    fitted_features, feature_names = list(feature_set.columns.values()), list(feature_set.columns)
    fields = [
        *(feature.encoded_column.field for feature in fitted_features),
        *filter(None, [day_field]),
    ]
    if settings.group:
        fields.append(
            fit_group_field(
                settings.group, table.load_column(settings.group).decode_rows(training_indices)
            )
        )
    scalar_fields = [field for field in fields if field.column not in feature_set.lists]
    list_fields = [fitted_list.element_field for fitted_list in feature_set.lists.values()]
    validate_source_floats(sources, table, scalar_fields + list_fields)
    auxiliary_columns = [
        EncodedColumn.from_column(field, table.load_column(field.column))
        for field in fields[len(feature_names) :]
    ]
    _write_splits(
        [feature.encoded_column for feature in fitted_features] + auxiliary_columns,
        splits,
        prepared_rows.targets,
        output_directory,
    )

    source_settings = {
        "headerless_columns": column_selection.names if settings.no_header else [],
        **settings.model_dump(include=SOURCE_SETTINGS),
        **({"decimal_comma": True} if sources[0].layout.decimal_comma else {}),
    }
    base_bin_count = (
        prepared_rows.targets["base_bin"].to_numpy().max() + 1 if settings.base_score else 0
    )
    DatasetDescription(
        fields=write_fields(fields, output_directory),
        feature_count=len(feature_names),
        candidate_only_count=feature_set.candidate_only_count,
        list_members=_write_lists(feature_set, output_directory / "lists"),
        group=settings.group,
        fingerprint=digest,
        tables=get_table_versions(sources),
        columns=column_selection.names,
        raw_columns=table.names,
        excluded_columns=[*column_selection.excluded_times, *leak_reasons],
        left_out=column_selection.exclusion_reasons | feature_set.exclusion_reasons,
        never_cross=settings.never_cross,
        source=source_settings,
        has_days=prepared_rows.times is not None,
        repeated_code_counts=[feature.repeated_code_count for feature in fitted_features],
        means=[feature.mean for feature in fitted_features],
        rows={name: int((splits == split).sum()) for split, name in enumerate(SPLITS)},
        notes=prepared_rows.notes + _describe_empty_partitions(sources[0], table),
        base_bin_count=int(base_bin_count),
        profile=prepared_rows.profiler.compute_profile(),
    ).save_json(output_directory / DESCRIPTION_FILE)
    validate_columns(Dataset(output_directory), settings.allow_leaks)


def _write_lists(feature_set: FittedFeatures, output_directory: Path) -> list[FieldEntry]:
    output_directory.mkdir()
    for list_index, fitted_list in enumerate(feature_set.lists.values()):
        fitted_list.bags.save_arrays(output_directory / str(list_index))
    return write_fields(
        [fitted_list.element_field for fitted_list in feature_set.lists.values()], output_directory
    )


def _write_history_labels(
    table: TextTable, rows: PreparedRows, times: np.ndarray, settings: Settings
) -> None:
    """Write labels.npy to `table.directory` for history features.

    The file also has labels for the `rows` that are excluded from all splits.
    """
    labels = rows.targets["label"].to_numpy()
    labels = extend_labels(table.load_column(str(settings.label)), labels, rows.is_included)
    labels[
        compute_local_days(times, settings.time_zone)
        < rows.targets["day"].filter(rows.is_included).min()
    ] = UNLABELLED
    np.save(table.directory / "labels.npy", labels)


def _describe_empty_partitions(source: Source, table: TextTable) -> list[str]:
    empty_days = sorted(set(source.days.values()) - {chunk.day for chunk in table.chunks})
    return [f"The partition of {format_day(day)} has no rows." for day in empty_days]


def _write_splits(
    columns: list[EncodedColumn], splits: np.ndarray, targets: pl.DataFrame, output_directory: Path
) -> None:
    column_names = [f"field_{field_index}" for field_index in range(len(columns))]
    schema = pa.schema(
        [*((column_name, pa.int32()) for column_name in column_names), *targets.to_arrow().schema]
    )

    def write_split(split: int) -> None:
        file, row_indices = (
            output_directory / f"{SPLITS[split]}.codes.parquet",
            np.flatnonzero(splits == split),
        )
        with pq.ParquetWriter(file, schema, **CODES_FORMAT) as writer:
            for start_index in range(0, len(row_indices), ROW_GROUP_SIZE):
                row_group = row_indices[start_index : start_index + ROW_GROUP_SIZE]
                codes = [column[row_group] for column in columns]
                writer.write(pa.table([*codes, *targets[row_group].to_arrow()], schema=schema))

    map_columns(write_split, range(len(SPLITS)))
