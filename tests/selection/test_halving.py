"""Test successive halving and the batched scores that it uses to rank candidates."""

import itertools
from collections import Counter

import numpy as np
import polars as pl
import pytest
from searches import create_evaluator
from support import generate_click_log

from featurelab.selection import cross_fit, holdout
from featurelab.selection.halving import list_column_sets, sample_by_value, screen_sets
from featurelab.selection.policy import ScreenPolicy


def test_each_round_scores_fewer_sets_on_more_rows():
    set_counts = Counter()

    def score_sets(sets, anchor, fraction):
        set_counts[fraction] += len(sets)
        return [100 * first_column + second_column for first_column, second_column in sets]

    column_pairs = set(itertools.combinations(range(40), 2))
    policy = ScreenPolicy(max_work=0, min_row_count=100, shortlist_range=(4, 4))
    shortlist = screen_sets(score_sets, max, 100_000, column_pairs, {(0, 1)}, policy)
    assert list(shortlist) == [(38, 39), (37, 39), (37, 38), (36, 39)]
    assert [set_counts[fraction] for fraction in sorted(set_counts)] == [780, 98, 13, 4]
    assert max(set_counts) == 1


def test_list_sets_extends_parents_above_scan_limit():
    policy = ScreenPolicy(max_full_scans=(10,))
    assert len(list_column_sets(range(5), 3, [], policy)[0]) == 10
    scanned_sets, extended_sets = list_column_sets(range(6), 3, [(0, 1)], policy)
    assert not scanned_sets and extended_sets == {
        (0, 1, column_index) for column_index in range(2, 6)
    }


def test_sample_by_value_includes_all_or_no_rows_of_each_value():
    codes = np.random.default_rng(0).integers(200, size=20_000)
    sampled_counts = np.bincount(codes[sample_by_value(codes, [(20_000, 0.2)], [0])], minlength=200)
    assert 2000 < sampled_counts.sum() < 6000
    assert (sampled_counts == np.bincount(codes))[sampled_counts > 0].all()


def load_rows(evaluator):
    """Return a frame of the training rows with the inputs of the reference score.

    The columns are `site`, `ad`, `fold`, the negative gradient `g`, the Hessian `h` and the weight
    `w`.
    """
    rows, feature_names = evaluator.rows, evaluator.space.dataset.feature_names
    probabilities, weights = evaluator.scores.sigmoid().numpy(), rows.targets.weights
    codes_by_column = {
        column_name: rows.load_codes(feature_names.index(column_name))
        for column_name in ("site", "ad")
    }
    derivatives = {
        "g": weights * (rows.targets.labels - probabilities),
        "h": weights * probabilities * (1 - probabilities),
    }
    return pl.DataFrame(codes_by_column | derivatives | {"fold": rows.folds, "w": weights})[
        : rows.validation_start
    ]


def compute_z_score(rows):
    row_variances = rows["w"] * rows["h"] * rows["offset"] ** 2
    return (rows["g"] * rows["offset"]).sum() / row_variances.sum() ** 0.5


def compute_batched_score(evaluator):
    site_index, ad_index, user_index = map(
        evaluator.space.dataset.feature_names.index, ("site", "ad", "user")
    )
    return evaluator.score_keys(
        [(site_index, ad_index, user_index), (site_index, ad_index), (ad_index, user_index)]
    )[1]


@pytest.mark.parametrize("group", [None, "shop_id"])
def test_cross_fit_score_leaves_out_the_row_or_its_fold(tmp_path, group):
    table = generate_click_log(3000).with_columns(shop_id=pl.int_range(3000) % 300)
    evaluator = create_evaluator(table, tmp_path, group=group)
    gradient_sum, hessian_sum = (
        pl.sum(column_name).over("site", "ad")
        - (pl.sum(column_name).over("site", "ad", "fold") if group else pl.col(column_name))
        for column_name in "gh"
    )
    rows = load_rows(evaluator).with_columns(
        offset=gradient_sum / (hessian_sum + cross_fit.SHRINKAGES[0])
    )
    assert compute_batched_score(evaluator) == pytest.approx(compute_z_score(rows), rel=1e-3)


def test_holdout_score_uses_offsets_of_the_fit_rows(tmp_path):
    evaluator = create_evaluator(generate_click_log(6000), tmp_path, is_long=True)
    rows, fit_end = load_rows(evaluator), evaluator.rows.fit_end
    offset_expression = pl.sum("g") / (pl.sum("h") + holdout.SHRINKAGE)
    offset_table = rows[:fit_end].group_by("site", "ad").agg(offset=offset_expression)
    expected_z_score = compute_z_score(rows[fit_end:].join(offset_table, on=["site", "ad"]))
    assert compute_batched_score(evaluator) == pytest.approx(expected_z_score, rel=1e-3)
