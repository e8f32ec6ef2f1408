"""Quantile binning that is robust to very frequent values."""

import numpy as np

FLOAT32_INTEGER_LIMIT = 2**24  # below this, float32 represents every integer exactly


def compute_quantile_edges(values: np.ndarray, counts: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the upper edges of about `bin_count` equal-frequency bins of sorted distinct `values`.

    A value whose count is at least the bin size is assigned a separate bin, and no bin is empty.
    Where possible, a float edge is chosen so that rounding to float32 does not change any number's
    bin.
    """
    edges = _compute_bin_maximums(values, counts, bin_count)
    return (
        _align_edges_to_float32(edges, values)
        if values.dtype == np.float64 and len(edges)
        else edges
    )


def _compute_bin_maximums(values: np.ndarray, counts: np.ndarray, bin_count: int) -> np.ndarray:
    if len(values) <= bin_count:
        return values[:-1]
    top_counts = np.sort(counts)[::-1][:bin_count]
    # The bin size after each of the k most frequent values has been assigned a separate bin.
    bin_sizes = (counts.sum() - np.cumsum(top_counts) + top_counts) / np.arange(bin_count, 0, -1)
    bin_size = bin_sizes[np.argmax(top_counts <= bin_sizes)]
    is_frequent = counts >= bin_size
    bin_fractions = np.minimum(counts / bin_size, 1)
    bin_indices = np.floor(np.cumsum(bin_fractions) - bin_fractions / 2)
    return values[:-1][(np.diff(bin_indices) > 0) | is_frequent[:-1] | is_frequent[1:]]


def _align_edges_to_float32(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each of `edges` increased to the largest float64 that rounds to the same float32.

    An edge is left unchanged if the next bin would otherwise contain none of `values`, which occurs
    between large adjacent integers.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        float32_edges = edges.astype(np.float32)
        midpoints = (
            float32_edges.astype(np.float64) + np.nextafter(float32_edges, np.float32(np.inf))
        ) / 2
        adjusted_edges = np.where(
            midpoints.astype(np.float32) == float32_edges,
            midpoints,
            np.nextafter(midpoints, -np.inf),
        )
    is_unchanged = ~((edges <= adjusted_edges) & (adjusted_edges < np.r_[edges[1:], values[-1]]))
    if (values == np.floor(values)).all():
        is_unchanged |= np.abs(edges) < FLOAT32_INTEGER_LIMIT
    return np.where(is_unchanged, edges, adjusted_edges)
