import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from featurelab.data.binning import compute_quantile_edges
from featurelab.spec.ops.fields import format_edge


@given(st.lists(st.integers(1, 10_000), min_size=1, max_size=300), st.integers(2, 50))
def test_quantile_edges_give_nonempty_bins_within_the_limit(counts, bin_count):
    distinct_values = np.arange(len(counts))
    bin_edges = compute_quantile_edges(distinct_values, np.array(counts), bin_count)
    assert set(np.searchsorted(bin_edges, distinct_values)) == set(range(len(bin_edges) + 1))
    assert len(bin_edges) < 2 * bin_count


def test_quantile_edges_isolate_a_frequent_value():
    distinct_values = np.arange(-50, 451)
    bin_edges = compute_quantile_edges(distinct_values, np.where(distinct_values == 0, 9500, 1), 20)
    bin_indices = np.searchsorted(bin_edges, distinct_values)
    assert (bin_indices == bin_indices[distinct_values == 0]).sum() == 1
    assert 19 <= len(bin_edges) <= 21


@given(st.sets(st.integers(-(10**6), 10**6), min_size=2), st.floats(-1e4, 1e4), st.integers(2, 50))
def test_quantile_edges_are_invariant_to_float32_rounding(cents, extra_value, bin_count):
    distinct_values = np.array(sorted({*cents, 1})) / 100
    bin_edges = compute_quantile_edges(distinct_values, np.ones(len(distinct_values)), bin_count)
    probe_values = np.r_[distinct_values, extra_value, bin_edges, np.nextafter(bin_edges, np.inf)]
    assert (
        np.searchsorted(bin_edges, probe_values)
        == np.searchsorted(bin_edges, probe_values.astype("f4"))
    ).all()
    assert {float(format_edge(edge)) for edge in bin_edges} <= set(distinct_values)


@given(st.sets(st.floats(allow_nan=False, allow_infinity=False) | st.integers(2**24, 2**24 + 9)))
def test_quantile_edges_separate_values_that_are_equal_in_float32(numbers):
    distinct_values = np.unique(np.array([0.5, *numbers]))
    bin_edges = compute_quantile_edges(
        distinct_values, np.ones(len(distinct_values)), len(distinct_values)
    )
    assert np.searchsorted(bin_edges, distinct_values).tolist() == list(range(len(distinct_values)))
