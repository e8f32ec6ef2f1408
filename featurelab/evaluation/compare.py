"""Compute the paired gain between two prediction files from any training framework."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import polars as pl
from pydantic import Field

from featurelab.data.base_scores import read_scores
from featurelab.data.target_columns import read_groups, read_weights
from featurelab.data.targets import Targets
from featurelab.data.times import read_times
from featurelab.errors import FeaturelabError
from featurelab.evaluation.gains import (
    average_group_metric,
    average_metric,
    estimate_gain,
    estimate_group_gain,
    estimate_level,
    estimate_loss_change,
)
from featurelab.evaluation.results import Comparison, Gain
from featurelab.evaluation.summary import format_regressions
from featurelab.io.files import Layout, list_data_files, read_batches, require_columns
from featurelab.io.locations import Location
from featurelab.io.zones import parse_time_zone
from featurelab.objectives import Objective
from featurelab.objectives.binary import BINARY
from featurelab.records import InlinedRecord
from featurelab.spec.frames import convert_arrow_column
from featurelab.spec.time_zones import compute_local_days
from featurelab.spec.values import convert_to_number, convert_to_text

DEFAULT_KEY_COLUMNS = ("row", "id")  # the default key is the first of these that both files have
SEED_COLUMN = "seed"
CUTOFF_COLUMN = "cutoff"  # splits the groups, as in a run with history features


@dataclass(frozen=True)
class PredictionColumns:
    """The column names of a predictions file, and the options for parsing them."""

    label: str = "label"
    score: str = "score"
    key: str | None = None
    weight: str | None = None
    group: str | None = None
    time: str | None = None
    time_format: str | None = None
    time_zone: str = "UTC"
    positive: tuple[str, ...] = ()


class FileMetrics(InlinedRecord):
    metric: Annotated[float, Field(alias="auc")]
    group_metric: Annotated[float | None, Field(alias="group_auc")] = None
    loss: Annotated[Gain | None, Field(alias="log_loss")] = None
    calibration: Gain | None = None


class FileComparison(Comparison):
    """The output of `featurelab compare --json`."""

    rows: int
    seeds: int
    unit: str
    old: FileMetrics
    new: FileMetrics
    calibration_change: Gain | None = None


def compare_predictions(
    old_file: Location,
    new_file: Location,
    columns: PredictionColumns,
    objective: Objective = BINARY,
) -> FileComparison:
    """Return the paired comparison of the predictions in `new_file` with those in `old_file`.

    Rows are matched by the key column, or by row index if there is no key column. A `seed` column
    distinguishes several fits in one file.
    """
    prediction_frames = [_read_predictions(old_file, columns), _read_predictions(new_file, columns)]
    key_column = columns.key or next(
        (name for name in DEFAULT_KEY_COLUMNS if all(name in rows for rows in prediction_frames)),
        None,
    )
    old_fits, new_fits = (
        _split_rows_by_seed(rows, key_column, name)
        for rows, name in zip(prediction_frames, (old_file, new_file), strict=True)
    )
    first_fit, seed_frames = old_fits[0], old_fits + new_fits
    for rows in seed_frames:
        if len(rows) != len(first_fit) or (
            key_column and not rows[key_column].equals(first_fit[key_column])
        ):
            row_counts = f"{len(first_fit):,} and {len(rows):,}"
            raise FeaturelabError(
                f"{old_file} and {new_file} must score the same rows, with equal keys; "
                f"got {row_counts} rows"
            )
    labels, *other_labels = (
        objective.parse_labels(rows[columns.label], columns.label, columns.positive)
        for rows in seed_frames
    )
    if any((fit_labels != labels).any() for fit_labels in other_labels):
        raise FeaturelabError(
            f"the labels of {old_file} and {new_file} differ in the column {columns.label!r}; "
            "match their rows with --key"
        )
    if objective.count_informative_rows(labels, np.zeros(len(labels), int))[0] < 2:
        raise FeaturelabError(
            f"the AUC requires at least 2 rows of each class in the column {columns.label!r} "
            f"of {old_file}"
        )
    seed_count = max(len(old_fits), len(new_fits))
    if min(len(old_fits), len(new_fits)) not in (1, seed_count):
        raise FeaturelabError(
            f"{old_file} has {len(old_fits)} seeds, but {new_file} has {len(new_fits)}; "
            "expected equal counts, or 1 seed in either file"
        )

    def get_column(name: str) -> pl.Series:
        rows = first_fit if name in first_fit else new_fits[0]
        require_columns([name], rows.columns, f"{old_file}, like {new_file},")
        return rows[name]

    weight_column, group_column, time_column = columns.weight, columns.group, columns.time
    time_zone = columns.time_zone
    parse_time_zone(time_zone)
    targets = Targets(
        labels.astype(float),
        read_weights(get_column(weight_column), weight_column)
        if weight_column
        else np.ones(len(labels)),
        compute_local_days(
            read_times(get_column(time_column), time_column, columns.time_format, time_zone),
            time_zone,
        )
        if time_column
        else None,
        read_groups(get_column(group_column)) if group_column else None,
        cutoffs=_encode_cutoffs([first_fit, new_fits[0]]),
        objective=objective,
    )
    old_scores, new_scores = (
        [read_scores(rows[columns.score], columns.score, objective) for rows in file_fits]
        * (seed_count // len(file_fits))
        for file_fits in (old_fits, new_fits)
    )
    are_means = all(
        objective.compute_valid_mean_mask(convert_to_number(rows[columns.score]).to_numpy()).all()
        for rows in seed_frames
    )
    return _compare_scores(targets, old_scores, new_scores, are_means)


def _compare_scores(
    targets: Targets, old_scores: list[np.ndarray], new_scores: list[np.ndarray], are_means: bool
) -> FileComparison:
    """Return the `FileComparison` of `new_scores` with `old_scores` on `targets`.

    The loss and calibration are included only if `are_means` is true, which indicates that the
    scores are expected labels, such as probabilities.
    """

    def compute_metrics(scores: list[np.ndarray]) -> FileMetrics:
        metrics = FileMetrics(
            metric=average_metric(targets, scores, Targets.estimate_metric),
            group_metric=average_group_metric(targets, scores),
        )
        if are_means:
            metrics.loss = estimate_level(targets, scores, Targets.estimate_loss)
            metrics.calibration = estimate_level(targets, scores, Targets.estimate_calibration)
        return metrics

    score_pairs = [(old_scores, new_scores)]
    comparison = FileComparison(
        rows=len(targets),
        seeds=len(old_scores),
        unit=targets.cluster_unit,
        old=compute_metrics(old_scores),
        new=compute_metrics(new_scores),
        gain=estimate_gain(targets, score_pairs),
        group_gain=estimate_group_gain(targets, score_pairs),
    )
    if are_means:
        comparison.loss_change = estimate_loss_change(targets, score_pairs)
        comparison.calibration_change = estimate_gain(
            targets, score_pairs, metric=Targets.estimate_calibration
        )
    return comparison


def format_comparison(result: FileComparison) -> str:
    """Return `result` as the text that `featurelab compare` prints."""
    old_metrics, new_metrics, gain = result.old, result.new, result.gain
    lines = [f"AUC: {old_metrics.metric:.4f} → {new_metrics.metric:.4f}, a gain of {gain}"]
    if result.group_gain:
        metric_change_text = f"{old_metrics.group_metric:.4f} → {new_metrics.group_metric:.4f}"
        lines.append(f"AUC within groups: {metric_change_text}, a gain of {result.group_gain}")
    for metric_name, old_value, new_value, metric_change in (
        ("Log loss", old_metrics.loss, new_metrics.loss, result.loss_change),
        (
            "Calibration (predicted / observed)",
            old_metrics.calibration,
            new_metrics.calibration,
            result.calibration_change,
        ),
    ):
        if old_value and new_value:
            lines.append(
                f"{metric_name}: {old_value.value:.4f} → {new_value.value:.4f}, "
                f"a change of {metric_change}"
            )
    if not result.loss_change:
        lines.append("Log loss and calibration need scores that are probabilities.")
    relation_text = "not clearly different from"
    if gain.low > 0 or gain.high < 0:
        relation_text = "better than" if gain.low > 0 else "worse than"
    seed_clause = f" and of {result.seeds} seeds" if result.seeds > 1 else ""
    lines.append(
        f"On these {result.rows:,} rows, B is {relation_text} A by its AUC. "
        "The 95% intervals cover the "
        f"noise of the {result.unit}{seed_clause}."
    )
    if gain.value > 0 and (regressions := format_regressions(result)):
        lines.append(f"But {regressions}.")
    return "\n".join(lines)


def _encode_cutoffs(fits: list[pl.DataFrame]) -> np.ndarray | None:
    """Return an id per row for the cutoffs in `fits`, or None if CUTOFF_COLUMN is absent."""
    cutoff_expressions = [
        pl.lit(rows[CUTOFF_COLUMN]).fill_null("") for rows in fits if CUTOFF_COLUMN in rows
    ]
    if not cutoff_expressions:
        return None
    return read_groups(pl.select(pl.concat_str(cutoff_expressions, separator="|")).to_series())


def _read_predictions(file: Location, columns: PredictionColumns) -> pl.DataFrame:
    required_columns = [
        column_name for column_name in (columns.label, columns.score, columns.key) if column_name
    ]
    selected_columns = {
        *required_columns,
        *DEFAULT_KEY_COLUMNS,
        SEED_COLUMN,
        CUTOFF_COLUMN,
        columns.weight,
        columns.group,
        columns.time,
    }
    frames = []
    for batch in read_batches(list_data_files(file), Layout(expected_columns=required_columns)):
        require_columns(required_columns, batch.column_names, str(file))
        column_names = [
            column_name for column_name in batch.column_names if column_name in selected_columns
        ]
        frames.append(
            pl.DataFrame(
                {
                    column_name: convert_to_text(
                        convert_arrow_column(batch[column_name], column_name)
                    )
                    for column_name in column_names
                }
            )
        )
    if (rows := pl.concat(frames)).is_empty():
        raise FeaturelabError(f"{file} has no data rows")
    return rows


def _split_rows_by_seed(
    rows: pl.DataFrame, key_column: str | None, file: Location
) -> list[pl.DataFrame]:
    seed_frames = (
        rows.sort(SEED_COLUMN, maintain_order=True).partition_by(SEED_COLUMN)
        if SEED_COLUMN in rows
        else [rows]
    )
    if key_column and any(
        seed_frame[key_column].is_duplicated().any() for seed_frame in seed_frames
    ):
        raise FeaturelabError(
            f"{file} has duplicate values in the key column {key_column!r}; "
            "write a separate file for each model and arm"
        )
    return (
        [seed_frame[seed_frame[key_column].arg_sort()] for seed_frame in seed_frames]
        if key_column
        else seed_frames
    )
