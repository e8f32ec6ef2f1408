"""Load the held-out rows that a spec's gain is measured on."""

from dataclasses import replace

import numpy as np

from featurelab.data.dataset import Dataset
from featurelab.data.targets import Targets
from featurelab.spec.cross_spec import CrossSpec


def load_evaluation_rows(dataset: Dataset, split: str, spec: CrossSpec) -> Targets:
    """Return the `Targets` of `split`, with per-row cutoffs if `spec` has history features."""
    return replace(
        Targets.concatenate_rows(dataset.load_evaluation_targets(split)),
        cutoffs=compute_cutoffs(dataset, split, spec),
    )


def compute_cutoffs(dataset: Dataset, split: str, spec: CrossSpec) -> np.ndarray | None:
    """Return the cutoff of each row of `split` in epoch seconds, or None without `spec.history`."""
    if spec.history is None:
        return None
    calendar = spec.history.calendar
    row_periods = calendar.get_periods(dataset.load_times()[dataset.read_row_indices(split)])
    distinct_periods, period_indices = np.unique(row_periods, return_inverse=True)
    return np.array([calendar.get_cutoff(period) for period in distinct_periods.tolist()])[
        period_indices
    ]
