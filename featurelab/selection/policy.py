"""The thresholds of screening and acceptance."""

from dataclasses import dataclass

from scipy import stats


@dataclass(frozen=True)
class ScreenPolicy:
    """The budget of successive halving. Work is counted in sets × rows."""

    max_work: int = 5_000_000_000  # of one round of pairs; each higher order gets half
    max_work_per_row: int = 20_000  # likewise, but each higher order gets an eighth
    min_row_count: int = 10_000
    survival_fraction: float = 1 / 8  # of the sets of one round, beyond the shortlist
    shortlist_range: tuple[int, int] = (40, 100)  # sets that are scored on all rows
    # The maximum set count of a full scan, for order 3, 4, ... Beyond it, parents are extended.
    max_full_scans: tuple[int, ...] = (200_000, 20_000)
    parent_count: int = 10


@dataclass(frozen=True)
class AcceptancePolicy:
    """The acceptance thresholds. A validation z-score is a loss reduction in standard errors."""

    false_rate: float = 0.01  # the probability of first accepting a null set, for each order
    threshold_growth: int = 2  # the exponent of the number of accepted features
    min_z: float = 2.5  # a weaker candidate is not tested
    # The maximum expected z-score increase from better bins, shrinkage and the validation rows.
    z_margin: float = 1.0
    # The sets that are materialized regardless of screening z-scores, which cross-fitted residuals
    # bias downwards for sparse keys.
    min_proposal_count: int = 40
    min_validation_z: float = -1.0  # the validation rows are few, so they can only reject
    min_disjoint_validation_z: float = 1.0  # other days or groups must confirm
    validation_step: float = 1.0  # the fraction of the fitted effect that is validated
    # A certain candidate's p-value is below this fraction of the threshold, with disjoint
    # validation rows. Otherwise it is label-free, with a p-value below `certain_p_value`.
    certain_fraction: float = 1e-5
    certain_p_value: float = 1e-20
    # A subset, which has fewer keys, is tested first if it has this fraction of the best z-score.
    subset_fraction: float = 0.55
    prunes_tail: bool = True
    # A tail is pruned if it saves less than both: a fraction of the total, and standard errors.
    negligible_fraction: float = 0.05
    negligible_z: float = 2.0
    retests_crosses: bool = True  # a low-order set may only be a proxy for a larger one
    # For `TemporalEvaluator`: the p-value with errors summed by day, unless validation is clear.
    max_daily_p_value: float = 0.02
    clear_validation_z: float = 3.0
    # If the best validation z-score of a search has a higher p-value, only required features stay.
    max_search_p_value: float | None = None

    def compute_p_value_threshold(self, selected_count: int, hypothesis_count: int) -> float:
        """Return the p-value threshold, which increases with `selected_count`."""
        return self.false_rate * (selected_count + 1) ** self.threshold_growth / hypothesis_count

    def compute_min_z(self, p_value_threshold: float) -> float:
        """Return the minimum z-score at which a candidate may still reach `p_value_threshold`."""
        return float(stats.norm.isf(min(p_value_threshold, 0.5))) - self.z_margin


CROSS_FIT_POLICY = AcceptancePolicy()
HOLDOUT_POLICY = AcceptancePolicy(
    threshold_growth=1,
    min_z=2.0,
    z_margin=2.0,
    min_proposal_count=1,
    min_disjoint_validation_z=0.5,
    validation_step=0.5,
    subset_fraction=1,
    prunes_tail=False,
)
TEMPORAL_POLICY = AcceptancePolicy(
    threshold_growth=0,
    min_z=3.0,
    z_margin=2.0,
    min_proposal_count=1,
    min_disjoint_validation_z=1.5,
    prunes_tail=False,
    retests_crosses=False,
    max_search_p_value=0.02,
)
