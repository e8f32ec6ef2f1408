"""Buckets of a key's label rate, row count or recency over a window before the row's cutoff."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
import torch

from featurelab.data.binning import compute_quantile_edges
from featurelab.data.dataset import Dataset
from featurelab.data.sampling import sample_row_indices
from featurelab.features.buckets import BUCKET_COUNT
from featurelab.features.frequency import MIN_KEY_COUNT
from featurelab.features.list_pooling import fit_pool
from featurelab.selection.family import FeatureFamily
from featurelab.selection.halving import SetScores, sample_by_value
from featurelab.selection.history_log import HistoryLog, WindowQuery
from featurelab.selection.policy import ScreenPolicy
from featurelab.selection.records import Candidate, ColumnIndices, FeatureDefinition
from featurelab.selection.score_test import compute_z_scores
from featurelab.selection.space import CrossSpace
from featurelab.selection.temporal import ScoredRows, TemporalEvaluator
from featurelab.spec.lists import POOL_NAMES
from featurelab.spec.ops import LookupTable, Op, WindowLookup
from featurelab.spec.scalars import DAY, HOUR
from featurelab.spec.state.aggregations import Aggregation, Count, Rate, Recency, parse_aggregation
from featurelab.spec.state.refresh import RETENTION_SECONDS

SHORT_HORIZONS = (600, HOUR, 6 * HOUR, DAY, 3 * DAY, 7 * DAY, 28 * DAY)  # in seconds
LONG_HORIZONS = (28 * DAY, 91 * DAY, 364 * DAY)
# A count grows until its horizon is full, so that must happen early in the training rows.
MAX_SHORT_FRACTION = 0.4
PRIOR_STRENGTHS = (0.5, 1.2, 3, 8, 20, 50)  # rows × the variance of a label
# A rate with a longer horizon goes first if it has this fraction of the z: for a column, a cross.
LONGER_FRACTIONS = (0.55, 0.9)
MAX_LIST_ELEMENTS, MAX_SCREENED_ELEMENTS = 50_000_000, 1_000_000  # in all the rows
MAX_EDGE_ROWS = 500_000


@dataclass(frozen=True)
class Horizons:
    """The window lengths, in periods, that are selected for the time span of a log."""

    short: list[int]
    long: int
    label_mean: float
    label_variance: float

    @classmethod
    @lru_cache(1)
    def from_log(cls, log: HistoryLog) -> Self:
        calendar, training_indices = log.calendar, log.training_indices
        span_seconds = int(log.log.times[training_indices].max()) - calendar.origin
        short_horizons = {
            calendar.count_periods(horizon_seconds)
            for horizon_seconds in SHORT_HORIZONS
            if horizon_seconds <= MAX_SHORT_FRACTION * span_seconds
        }
        long_horizon_seconds = next(
            (
                horizon_seconds
                for horizon_seconds in LONG_HORIZONS
                if horizon_seconds >= span_seconds
            ),
            LONG_HORIZONS[-1],
        )
        training_split = log.space.dataset.load_split("train", with_codes=False)
        label_mean = float(np.average(training_split.labels, weights=training_split.weights))
        label_variance = float(
            np.average((training_split.labels - label_mean) ** 2, weights=training_split.weights)
        )
        return cls(
            sorted(short_horizons or {1}),
            calendar.count_periods(long_horizon_seconds),
            round(label_mean, 9),
            label_variance,
        )

    def create_rate(self, horizon: int, strength: float = PRIOR_STRENGTHS[1]) -> Rate:
        prior_rows = float(f"{strength / self.label_variance:.2g}")
        return Rate(horizon=horizon, prior_rate=self.label_mean, prior_rows=prior_rows)


class Window(FeatureFamily[TemporalEvaluator]):
    """A family of window aggregations.

    The variant is an (aggregation, pooling) pair. The pooling is None unless the first column is a
    list.
    """

    screen_policy = ScreenPolicy(
        max_work=300_000_000,
        min_row_count=100_000,
        survival_fraction=0,
        shortlist_range=(24, 24),
        max_full_scans=(),
    )
    list_pair_count = 3
    variant_count = 10  # approximately
    is_static = True

    def is_enabled(self, dataset: Dataset) -> bool:
        return True

    def accepts_columns(self, evaluator: TemporalEvaluator, columns: ColumnIndices) -> bool:
        return True

    def list_columns(self, space: CrossSpace, order: int) -> list[int]:
        return space.crossable_columns + (self.list_pooled_columns(space) if order == 1 else [])

    def list_pooled_columns(self, space: CrossSpace) -> list[int]:
        return [
            column
            for column in space.dataset.poolable_indices
            if _count_elements(space, column) <= MAX_LIST_ELEMENTS
        ]

    def propose_candidates(
        self,
        evaluator: TemporalEvaluator,
        order: int,
        parents: Sequence[ColumnIndices],
        suggested: Iterable[ColumnIndices],
    ) -> SetScores:
        """Return the shortlisted column sets of `order`.

        `parents` is ignored: only the column sets of selected features are used as parents.
        """
        if order > 1:
            evaluator = replace(evaluator, later_rows=_add_selected_scores(evaluator))
        parents = [
            feature.columns
            for feature in evaluator.features
            if len(feature.columns) == order - 1 > 1
        ]
        return super().propose_candidates(evaluator, order, parents, suggested)

    def score_sets(
        self,
        evaluator: TemporalEvaluator,
        sets: Sequence[ColumnIndices],
        anchor: int,
        fraction: float,
    ) -> Iterable[float]:
        """Return the maximum z-score of each of `sets` over three aggregations.

        The scores are conditional on the same aggregations of the column `anchor`.
        """
        space, log, horizons = evaluator.space, evaluator.log, Horizons.from_log(evaluator.log)
        if anchor in space.element_fields:
            fraction = MAX_SCREENED_ELEMENTS / _count_elements(space, anchor)
        anchor_codes = log.log.encode_field(space.fields[space.binnings[anchor][0]])[:]
        is_included = sample_by_value(
            anchor_codes, [(len(anchor_codes), fraction)], [self.options.seed, anchor]
        )
        included_indices = np.flatnonzero(is_included)
        scoring_rows = evaluator.later_rows[is_included[evaluator.later_rows.indices]]
        if len(np.unique(scoring_rows.targets.labels)) < 2:
            return [0] * len(sets)
        query_indices = np.searchsorted(included_indices, scoring_rows.indices)
        recent_horizon = horizons.short[len(horizons.short) // 3]
        rate_aggregations = map(horizons.create_rate, (horizons.long, recent_horizon))
        aggregations = *rate_aggregations, Count(horizon=recent_horizon)
        pooling = POOL_NAMES[0] if anchor in space.element_fields else None

        def compute_values(columns: ColumnIndices) -> np.ndarray:
            query = log.query_windows(
                space.get_default_fields(columns), query_indices, included_indices
            )
            return np.stack(
                [query.compute_row_values(aggregation, pooling) for aggregation in aggregations]
            )

        model = scoring_rows.fit_model(torch.device("cpu"), [*compute_values((anchor,))])
        z_scores = (
            compute_z_scores(model, torch.from_numpy(compute_values(columns))) for columns in sets
        )
        return [
            max(long_rate_z, short_rate_z, abs(count_z))
            for long_rate_z, short_rate_z, count_z in z_scores
        ]

    def materialize_batch(
        self, evaluator: TemporalEvaluator, columns: ColumnIndices
    ) -> list[Candidate]:
        log, horizons = evaluator.log, Horizons.from_log(evaluator.log)
        fields = evaluator.space.get_default_fields(columns)
        query = log.query_windows(fields, evaluator.indices)
        end_period = max(int(log.log.periods[evaluator.indices].max()), 1)
        has_counts = query.windows.count_stored_keys(0, end_period)[0] >= MIN_KEY_COUNT
        candidates = []
        for aggregation in _list_aggregations(evaluator, query, has_counts):
            # A horizon that is longer than the log will accumulate more keys.
            horizon = aggregation.horizon
            retention_periods = horizon + log.calendar.count_periods(RETENTION_SECONDS)
            key_count = query.windows.count_stored_keys(end_period - horizon, end_period)[0] * max(
                1, horizon / end_period
            )
            state_size = query.windows.count_stored_keys(
                end_period - retention_periods, end_period
            )[1] * max(1, retention_periods / end_period)
            # The validation model already includes most of a rare key's history, but will age.
            is_persistent = horizon == horizons.long and key_count >= MIN_KEY_COUNT
            for pooling in POOL_NAMES if columns[0] in evaluator.space.element_fields else [None]:
                row_values = query.compute_row_values(aggregation, pooling)
                candidates.append(
                    Candidate(
                        FeatureDefinition(self.name, columns, fields, (aggregation, pooling)),
                        evaluator.model.scores.new_tensor(row_values),
                        is_two_sided=not aggregation.is_monotonic_increasing,
                        is_persistent=is_persistent and columns not in evaluator.modeled_keys,
                        key_count=int(key_count),
                        state_size=int(state_size),
                    )
                )
        return candidates

    def list_controls(self, log: HistoryLog, feature: FeatureDefinition) -> list[FeatureDefinition]:
        """Return one control feature for each raw column of `feature`.

        The controls use the aggregation of `feature` if it belongs to this family, and otherwise
        the long-horizon rate.
        """
        space, horizons = log.space, Horizons.from_log(log)
        aggregation: Aggregation = horizons.create_rate(horizons.long)
        pooling = None
        if feature.family == self.name:
            aggregation, pooling = parse_aggregation(feature.variant[0]), feature.variant[1]
        return [
            FeatureDefinition(
                self.name,
                (column,),
                space.get_default_fields([column]),
                (
                    aggregation,
                    (pooling or POOL_NAMES[0]) if column in space.element_fields else None,
                ),
            )
            for column in feature.columns
            if column < space.dataset.model_input_count
        ]

    def choose_candidate(self, scored: Sequence[tuple[Candidate, float]]) -> Candidate:
        """Return the longest-horizon candidate in `scored` whose z-score is close to the maximum.

        Longer horizons are preferred because a model fitted on early rows is biased toward short
        ones.
        """
        top_candidate, top_z = scored[0]
        aggregation, pooling = top_candidate.feature.variant
        min_z = LONGER_FRACTIONS[len(top_candidate.feature.columns) > 1] * top_z
        comparable_candidates = [
            candidate
            for candidate, z_score in scored
            if aggregation.is_monotonic_increasing
            and z_score >= min_z
            and type(candidate.feature.variant[0]) is type(aggregation)
            and candidate.feature.variant[1] == pooling
        ]
        return max(
            comparable_candidates,
            key=lambda candidate: candidate.feature.variant[0].horizon,
            default=top_candidate,
        )

    def fit_feature(
        self, definition: FeatureDefinition, log: HistoryLog, inputs: tuple[Op, ...]
    ) -> Op:
        """Return the node for `definition`, with fitted bucket edges and an empty table."""
        aggregation, pooling = definition.variant
        row_indices = log.training_indices[
            sample_row_indices(len(log.training_indices), MAX_EDGE_ROWS)
        ]
        query = log.query_windows(definition.fields, row_indices)
        window_values = query.windows.compute_values(aggregation)
        value_counts = np.unique(
            window_values.values[window_values.has_history], return_counts=True
        )
        bucket_edges = compute_quantile_edges(*value_counts, BUCKET_COUNT)
        table = LookupTable.create_empty(len(inputs))
        lookup = WindowLookup(
            inputs=inputs, table=table, edges=tuple(bucket_edges.tolist()), aggregation=aggregation
        )
        if not pooling:
            return lookup
        bucket_codes = window_values.to_buckets(lookup.edges)
        return fit_pool(
            lookup,
            pooling,
            aggregation.to_linear_scale(bucket_edges),
            bucket_codes,
            query.row_indices,
        )

    def measure_unseen_fraction(
        self, definition: FeatureDefinition, log: HistoryLog, indices: np.ndarray
    ) -> float:
        """Return the fraction of the rows at `indices` whose keys have no history (output 0)."""
        query = log.query_windows(definition.fields, indices)
        has_history = query.windows.compute_values(definition.variant[0]).has_history
        return 1 - len(np.unique(query.row_indices[has_history])) / len(indices)


def _list_aggregations(
    evaluator: TemporalEvaluator, query: WindowQuery, has_counts: bool
) -> Iterator[Aggregation]:
    """Yield the aggregations of each horizon, starting with the long-horizon rate.

    The prior strength of each rate is selected by its squared error on the scoring rows.
    """
    horizons, targets = Horizons.from_log(evaluator.log), evaluator.model.targets
    row_indices = query.row_indices - (query.row_count - len(targets))
    is_scored = row_indices >= 0
    scored_indices = row_indices[is_scored]
    labels, weights = targets.labels[scored_indices], targets.weights[scored_indices]

    def compute_squared_error(rate: Rate) -> float:
        return weights @ (query.windows.compute_values(rate).values[is_scored] - labels) ** 2

    for horizon in dict.fromkeys([horizons.long, *horizons.short]):
        candidate_rates = (
            horizons.create_rate(horizon, prior_strength) for prior_strength in PRIOR_STRENGTHS
        )
        yield min(candidate_rates, key=compute_squared_error)
        if has_counts and horizon in horizons.short:
            yield Count(horizon=horizon)
        if has_counts and horizon == horizons.short[-1] > 1:
            yield Recency(horizon=horizon)


def _add_selected_scores(evaluator: TemporalEvaluator) -> ScoredRows:
    """Return `evaluator.later_rows` with an additional score term for the selected features."""
    rows, score_offsets = (
        evaluator.later_rows,
        np.zeros(len(evaluator.later_rows.indices), np.float32),
    )
    coefficients = evaluator.model.coefficients.tolist()
    for feature, coefficient in zip(
        reversed(evaluator.features), reversed(coefficients), strict=False
    ):
        query = evaluator.log.query_windows(feature.fields, rows.indices)
        score_offsets += coefficient * query.compute_row_values(*feature.variant)
    return replace(rows, scores=np.vstack([rows.scores, score_offsets]))


def _count_elements(space: CrossSpace, column: int) -> float:
    """Return the estimated element count of the list `column` over all splits."""
    mean_length = space.dataset.bags[column].lengths[space.load_codes(column)].mean()
    return max(float(mean_length), 1) * sum(space.dataset.row_counts.values())
