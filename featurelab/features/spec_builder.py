"""Fit feature definitions to the training rows, and assemble them into a spec."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from featurelab.data.dataset import Dataset
from featurelab.data.sampling import sample_row_indices
from featurelab.data.targets import Targets
from featurelab.features.family import create_family
from featurelab.features.folds import fit_folds
from featurelab.features.tables import FitRows, compute_key_capacity
from featurelab.selection.history_log import HistoryLog
from featurelab.selection.records import FeatureDefinition
from featurelab.selection.space import CrossSpace
from featurelab.spec.codes import MISSING, UNSEEN
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.feature import Feature
from featurelab.spec.lists import flatten_lists
from featurelab.spec.ops import Categorize, Op
from featurelab.spec.subsets import select_features
from featurelab.spec.vocabularies import match_boolean_aliases

SAMPLE_COUNT = 8
MIN_LATEST_ROWS, MAX_LATEST_ROWS = 200, 500_000


class FittedSpec(NamedTuple):
    spec: CrossSpec
    definitions: dict[str, FeatureDefinition]  # by the feature's name


def fit_spec(
    dataset: Dataset, definitions: Sequence[FeatureDefinition], max_keys: int | None = None
) -> FittedSpec:
    """Fit the non-history `definitions` to `dataset` as a spec, omitting features without keys."""
    empty_spec = CrossSpec([], dataset.source | {"max_keys": max_keys})
    if not definitions:
        return _add_features(empty_spec, [], [], dataset)
    space = CrossSpace(dataset)
    families = [create_family(definition.family) for definition in definitions]
    fold_node, row_folds = None, np.empty(0)
    if any(family.needs_folds for family in families):
        fold_node, row_folds = fit_folds(space, [definition.fields for definition in definitions])
    training_rows = FitRows(
        Targets.concatenate_rows(dataset.load_split("train", with_codes=False)),
        fold_node,
        row_folds,
    )

    def fit_feature(index: int, max_keys: int | None = None) -> Feature | None:
        node = families[index].fit_feature(definitions[index], space, training_rows, max_keys)
        return node and Feature("", node)

    def count_keys(index: int) -> int:
        return feature.key_count if (feature := fitted_features[index]) else 0

    fitted_features = list(map(fit_feature, range(len(definitions))))
    remaining_capacity = max_keys or compute_key_capacity(len(definitions))
    # The capacity that smaller tables do not use is divided among the larger ones.
    for size_rank, index in enumerate(sorted(range(len(fitted_features)), key=count_keys)):
        if count_keys(index) > (
            key_limit := max(1, remaining_capacity // (len(fitted_features) - size_rank))
        ):
            fitted_features[index] = fit_feature(index, key_limit)
        remaining_capacity -= count_keys(index)
    fitted_nodes = [
        (definition, feature.node)
        for definition, feature in zip(definitions, fitted_features, strict=True)
        if feature and feature.key_count
    ]
    return _add_features(empty_spec, fitted_nodes, space.fields, dataset)


def add_history_features(
    spec: CrossSpec, log: HistoryLog, definitions: Sequence[FeatureDefinition]
) -> FittedSpec:
    """Return `spec` with the history features in `definitions` appended.

    The features have fitted bucket edges, but their state is empty.
    """
    # History renumbers its fields, so it has copies that no other feature reads.
    field_indices = sorted({field for definition in definitions for field in definition.fields})
    field_copies = {
        field_index: log.space.fields[field_index].replace() for field_index in field_indices
    }
    fitted_nodes = [
        (
            definition,
            create_family(definition.family).fit_feature(
                definition, log, tuple(map(field_copies.get, definition.fields))
            ),
        )
        for definition in definitions
    ]
    spec, by_name = _add_features(
        replace(spec, history=log.history),
        fitted_nodes,
        list(field_copies.values()),
        log.space.dataset,
    )
    latest_rows = _select_latest_rows(log)
    for feature_name, definition in by_name.items():
        family = create_family(definition.family)
        unseen_fraction = family.measure_unseen_fraction(definition, log, latest_rows)
        spec.unseen_shares["crosses"][feature_name] = round(unseen_fraction, 4)
    replacements: dict[Op, Op] = {
        field: field.replace(vocabulary=field.vocabulary.filter(match_boolean_aliases(field)))
        for field in field_copies.values()
        if isinstance(field, Categorize)
    }
    return FittedSpec(spec.replace_nodes(replacements), by_name)


def _select_latest_rows(log: HistoryLog) -> np.ndarray:
    """Return the indices of the held-out rows in the latest period of `log`.

    Earlier periods are included as needed to reach MIN_LATEST_ROWS rows.
    """
    dataset = log.space.dataset
    held_out_indices = np.concatenate(
        [
            dataset.read_row_indices(split_name)
            for split_name in dataset.row_counts
            if split_name != "train"
        ]
    )
    row_periods = log.log.periods[held_out_indices]
    latest_indices = np.sort(
        held_out_indices[row_periods >= np.sort(row_periods)[-MIN_LATEST_ROWS:][0]]
    )
    return latest_indices[sample_row_indices(len(latest_indices), MAX_LATEST_ROWS)]


def _add_features(
    spec: CrossSpec,
    nodes: Sequence[tuple[FeatureDefinition, Op]],
    fields: Sequence[Any],
    dataset: Dataset,
) -> FittedSpec:
    """Return `spec` with a feature appended for each of `nodes`.

    The generated feature names need no quoting, and are unique under case-insensitive comparison.
    """
    used_names = {
        feature_name.lower()
        for feature_name in (*dataset.columns, *dataset.feature_names, *spec.sizes)
    }
    features, by_name = list(spec.crosses), {}
    for definition, node in nodes:
        feature = Feature("", node)
        feature_name = "_x_".join(
            re.sub(r"\W+", "_", column)[:40] for column in feature.field_names
        )
        feature_name += f"_{feature.pool.function}" if feature.pool else ""
        if (aggregation := feature.aggregation) and spec.history:
            horizon_text = spec.history.calendar.format_duration(aggregation.horizon)
            feature_name += f"_{aggregation.name}_{horizon_text}"
        elif not feature.has_implicit_encoding:
            feature_name += f"_{feature.encoding}"
        while feature_name.lower() in used_names:
            feature_name += "_"
        used_names.add(feature_name.lower())
        features.append(Feature(feature_name, node))
        by_name[feature_name] = definition
    spec = replace(spec, crosses=features, fields=[*spec.fields, *fields])
    return FittedSpec(subset_spec(spec, spec.sizes, dataset), by_name)


def subset_spec(spec: CrossSpec, names: Collection[str], dataset: Dataset) -> CrossSpec:
    """Return `spec` with only the features in `names`, and samples recomputed from `dataset`."""
    spec = select_features(spec, names)
    validation_codes = spec.encode_fields(dataset.read_raw_sample("valid", spec.feature_columns))
    samples = create_samples(
        spec, dataset.read_raw_rows("train", spec.feature_columns, slice(SAMPLE_COUNT))
    )
    return replace(
        spec, samples=samples, unseen_shares=measure_unseen_fractions(spec, validation_codes)
    )


def create_samples(spec: CrossSpec, text: pl.DataFrame) -> list[dict[str, Any]]:
    """Return the first SAMPLE_COUNT rows of `text` and an all-null row, with `spec`'s outputs."""
    sample_rows = pl.DataFrame(
        {
            column_name: [*text[column_name][:SAMPLE_COUNT], None]
            for column_name in spec.feature_columns
        },
        dict.fromkeys(spec.feature_columns, pl.String),
    )
    return spec.replace_samples(sample_rows).samples if spec.crosses else []


def measure_unseen_fractions(
    spec: CrossSpec, codes: list[pl.Series]
) -> dict[str, dict[str, float]]:
    """Return the value of `CrossSpec.unseen_shares`, computed from the per-field `codes`."""

    def measure_fraction(column: pl.Series, code: int = UNSEEN) -> float:
        column = flatten_lists(column) if column.dtype == pl.List else column
        return round(float((column == code).sum() / max(len(column), 1)), 4)

    by_column = {field.column: column for field, column in zip(spec.fields, codes, strict=True)}
    return {
        "columns": {name: measure_fraction(column) for name, column in by_column.items()},
        "missing": {name: measure_fraction(column, MISSING) for name, column in by_column.items()},
        "crosses": {
            column.name: measure_fraction(column) for column in spec.compute_features(codes)
        },
    }
