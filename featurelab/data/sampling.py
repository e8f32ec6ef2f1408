"""Sample a table's rows."""

import numpy as np

CLUSTER_SAMPLING_ROW_LIMIT = 5000  # a value with fewer rows is sampled as one cluster


def sample_row_indices(row_count: int, limit: int) -> np.ndarray:
    """Return at most `limit` sorted indices below `row_count`, sampled with a fixed seed.

    The sample is random, since a fixed stride would alias with a log that has several rows per
    request.
    """
    if row_count <= limit:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(0).choice(row_count, limit, replace=False, shuffle=False))


def compute_inclusion_probabilities(
    counts: np.ndarray, fraction: float, uniform_draws: np.ndarray
) -> np.ndarray:
    """Return each value's row inclusion probability, for a sample of `fraction` of the rows.

    `uniform_draws` has one draw per value. Rare values are sampled as clusters of rows, so that
    sparse keys still occur in several rows.
    """
    value_probabilities = np.clip(counts / CLUSTER_SAMPLING_ROW_LIMIT, fraction, 1)
    return ((uniform_draws < value_probabilities) * fraction / value_probabilities).astype(
        np.float32
    )
