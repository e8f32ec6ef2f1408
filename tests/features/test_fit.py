"""Test the fitting of lookup features: out-of-fold encodings, fold assignment and key limits."""

import datetime as dt
from functools import cache

import lightgbm
import numpy as np
import polars as pl
import pytest
from fitting import fit_crosses
from support import generate_click_log, prepare_table

from featurelab.data.targets import Targets
from featurelab.features import tables as key_tables
from featurelab.metrics import compute_auc
from featurelab.selection.fold_statistics import compute_smoothed_means
from featurelab.spec.backends.polars import evaluate_nodes
from featurelab.spec.backends.polars.folds import compute_row_folds
from featurelab.spec.codes import UNSEEN
from featurelab.spec.folds import ALL_FOLDS, FOLDS


def compute_split_features(spec, dataset, split):
    return spec.cross_columns(dataset.read_raw_rows(split, dataset.raw_columns)).to_numpy()


def compute_lightgbm_aucs(spec, dataset):
    """Train LightGBM on half of the training rows, with the raw columns and `spec`'s features.

    Return the AUC on the other half of the training rows, and the AUC on the test rows.
    """

    def load_inputs_and_labels(split):
        rows = dataset.load_split(split)
        raw_codes = rows.codes[:, : len(dataset.feature_names)]
        return np.c_[raw_codes, compute_split_features(spec, dataset, split)], rows.labels

    train_inputs, train_labels = load_inputs_and_labels("train")
    categorical_indices = np.flatnonzero(~np.array(dataset.is_numeric)).tolist()
    training_set = lightgbm.Dataset(
        train_inputs[::2], train_labels[::2], categorical_feature=categorical_indices
    )
    model = lightgbm.train({"verbose": -1, "num_leaves": 127}, training_set, 150)
    evaluation_sets = [(train_inputs[1::2], train_labels[1::2]), load_inputs_and_labels("test")]
    return [
        compute_auc(labels, model.predict(inputs), np.ones(len(labels)))
        for inputs, labels in evaluation_sets
    ]


@pytest.fixture(scope="module")
def get_large_dataset(tmp_path_factory):
    """Return a cached factory of 30,000-row datasets, with random labels unless `has_signal`."""

    @cache
    def prepare_large_dataset(has_signal):
        table = generate_click_log(30_000)
        if not has_signal:
            table = table.with_columns(y=np.random.default_rng(1).integers(2, size=len(table)))
        return prepare_table(table, tmp_path_factory.mktemp("dataset"))

    return prepare_large_dataset


@pytest.mark.parametrize("has_signal", [False, True])
@pytest.mark.parametrize("crosses", [[(3, 4)], [(3, 5), (4, 5), (0, 4, 5), (3, 4)]])
def test_rate_encoding_does_not_leak_training_labels(get_large_dataset, has_signal, crosses):
    dataset = get_large_dataset(has_signal)
    spec = fit_crosses(dataset, crosses, "rate")
    assert {cross.encoding for cross in spec.crosses} == {"rate"}
    train_auc, test_auc = compute_lightgbm_aucs(spec, dataset)
    assert train_auc < (test_auc if has_signal else 0.5) + 0.02


@pytest.fixture(scope="module")
def count_case(tmp_path_factory):
    """Return a table, its dataset, and a count encoding of site × user fitted on it."""
    table = generate_click_log(3000)
    dataset = prepare_table(table, tmp_path_factory.mktemp("count"))
    return table, dataset, fit_crosses(dataset, [(3, 5)], "count")


def test_count_encoding_is_out_of_fold(count_case):
    _, dataset, spec = count_case
    [cross], training_rows = spec.crosses, dataset.read_raw_rows("train", dataset.raw_columns)
    assert cross.name == "site_x_user_count"
    assert (cross.ordered, cross.is_monotonic_increasing) == (True, False)
    training_rows = training_rows.with_columns(
        fold=evaluate_nodes([spec.folds], training_rows)[0].folds
    )
    out_of_fold_count = pl.len().over("site", "user") - pl.len().over("site", "user", "fold")
    out_of_fold_counts = training_rows.select(out_of_fold_count).to_series().to_numpy()
    expected_codes = np.where(
        out_of_fold_counts > 0, 2 + np.searchsorted(cross.lookup.edges, out_of_fold_counts), UNSEEN
    )
    assert compute_split_features(spec, dataset, "train")[:, 0].tolist() == expected_codes.tolist()
    assert len(set(expected_codes)) > 4


def test_count_encoding_ignores_labels(count_case, tmp_path):
    table, _, spec = count_case
    flipped_dataset = prepare_table(table.with_columns(y=1 - pl.col("y")), tmp_path)
    assert fit_crosses(flipped_dataset, [(3, 5)], "count").digest == spec.digest


def test_fold_assignment_distinguishes_training_rows_from_new_rows(tmp_path):
    dataset = prepare_table(generate_click_log(8000), tmp_path)
    spec = fit_crosses(dataset, [(3, 4)], "rate")

    def compute_new_row_fraction(split):
        [fold_assignment] = evaluate_nodes(
            [spec.folds], dataset.read_raw_rows(split, dataset.raw_columns)
        )
        return (fold_assignment.columns != fold_assignment.folds).mean()

    assert compute_new_row_fraction("train") == 0
    assert compute_new_row_fraction("test") > 0.9


def generate_user_click_log(day_count=0):
    """Return a log with per-user click rates, which a cross of user attributes could memorize."""
    rng = np.random.default_rng(0)
    user_ids = rng.integers(1500, size=30_000)
    table = pl.DataFrame(
        {column_name: rng.integers(60, size=1500)[user_ids] for column_name in ("a_id", "b_id")}
    )
    table = table.with_columns(noise=rng.random(len(user_ids)), user=user_ids)
    if day_count:  # each user is active on three consecutive days
        table = table.with_columns(
            t=np.datetime64("2024-01-01")
            + user_ids % day_count
            + rng.integers(3, size=len(user_ids))
        )
    return table.with_columns(y=rng.random(len(user_ids)) < rng.beta(0.5, 0.5, 1500)[user_ids])


@pytest.mark.parametrize("settings", [{}, {"time": "t"}])
def test_rate_encoding_excludes_labels_of_same_group(tmp_path, settings):
    dataset = prepare_table(
        generate_user_click_log(40 if settings else 0), tmp_path, group="user", **settings
    )
    spec = fit_crosses(dataset, [(0,), (0, 1)], "rate")
    assert (spec.folds.by, spec.columns[-1]) == ("group", "user")
    rows = dataset.load_split("train")
    assert (
        compute_auc(rows.labels, compute_split_features(spec, dataset, "train")[:, 0], rows.weights)
        < 0.54
    )
    row = {"a_id": 3, "b_id": 4}
    assert spec.transform_row(row | {"user": None}) == spec.transform_row(row | {"user": "new"})


def test_folds_are_by_day_when_groups_recur(tmp_path):
    table = generate_user_click_log().with_columns(
        t=np.datetime64("2024-01-01") + np.arange(30_000) % 20
    )
    spec = fit_crosses(prepare_table(table, tmp_path, group="user", time="t"), [(0, 1)], "rate")
    assert spec.folds.by == "day"


def test_rate_falls_back_to_id_when_group_column_is_excluded(tmp_path):
    dataset = prepare_table(generate_user_click_log(), tmp_path, group="user", never_cross="user")
    spec = fit_crosses(dataset, [(0,)], "rate")
    assert (spec.columns, spec.crosses[0].encoding) == (["a_id"], "id")


def test_rate_encoding_excludes_rows_without_group(tmp_path):
    table = generate_user_click_log()
    tables = [
        table.with_columns(
            user=pl.when(has_no_group).then(None).otherwise("user"),
            y=pl.when(has_no_group).then(label).otherwise("y"),
        )
        for has_no_group in [(pl.col("a_id") == 0) & (pl.col("user") % 2 == 0)]
        for label in (False, True)
    ]
    specs = [
        fit_crosses(
            prepare_table(labelled_table, tmp_path / str(table_index), group="user"), [(0,)], "rate"
        )
        for table_index, labelled_table in enumerate(tables)
    ]
    negative_bucket, positive_bucket = (
        spec.transform_row({"a_id": 0, "user": None})["a_id_rate"] for spec in specs
    )
    assert (
        abs(positive_bucket - negative_bucket) <= 2
    )  # these rows still shift the global rate slightly


def test_rate_encoding_has_equal_auc_on_training_and_test_rows(tmp_path):
    dataset = prepare_table(generate_click_log(20_000), tmp_path)
    spec = fit_crosses(dataset, [(3, 4)], "rate")
    train_auc, test_auc = (
        compute_auc(rows.labels, compute_split_features(spec, dataset, split)[:, 0], rows.weights)
        for split in ("train", "test")
        for rows in [dataset.load_split(split)]
    )
    assert test_auc > 0.75
    assert train_auc == pytest.approx(test_auc, abs=0.02)


def compute_fold_means(positive_weight):
    """Return smoothed means of shape `(4 keys, FOLDS + 1)`, by key and excluded fold.

    Key 1 has positives only in fold 0, each with `positive_weight`. Key 2 has a rate of 0.5 in
    every fold. Keys 0 and 3 have no rows.
    """
    keys, folds = np.repeat([1, 2], 2000), np.arange(4000) % FOLDS
    labels = np.where(keys == 1, folds == 0, np.arange(4000) // FOLDS % 2).astype(float)
    weights = np.where((keys == 1) & (labels == 1), positive_weight, 1.0)
    query_keys_and_folds = np.divmod(np.arange(4 * (FOLDS + 1)), FOLDS + 1)
    return compute_smoothed_means(
        keys, 4, folds, Targets(labels, weights), *query_keys_and_folds
    ).reshape(4, -1)


def test_smoothed_means_are_out_of_fold():
    smoothed_means = compute_fold_means(positive_weight=1.0)
    assert smoothed_means[1, 0] < smoothed_means[1, 1] - 1
    assert np.isnan(smoothed_means[[0, 3]]).all()


def test_smoothed_means_use_row_weights():
    smoothed_means = compute_fold_means(positive_weight=19.0)
    assert smoothed_means[1, ALL_FOLDS] == pytest.approx(smoothed_means[2, ALL_FOLDS], abs=0.01)


def test_rate_falls_back_to_id_when_key_determines_fold(tmp_path):
    dataset = prepare_table(generate_click_log().select("site", "ad", "y"), tmp_path)
    spec = fit_crosses(dataset, [(0, 1)], "rate")
    assert spec.crosses[0].encoding == "id"
    assert (compute_split_features(spec, dataset, "test") != UNSEEN).all()


def test_row_folds_are_balanced():
    codes = np.indices((30, 30, 30)).reshape(3, -1)
    fold_fractions = np.bincount(compute_row_folds(codes, None).folds) / codes.shape[1]
    np.testing.assert_allclose(fold_fractions, 1 / FOLDS, rtol=0.1)


def test_rate_bucket_is_constant_per_key_after_last_training_day(tmp_path):
    dates = pl.date_range(dt.date(2024, 1, 1), dt.date(2024, 1, 20), eager=True)
    dataset = prepare_table(
        generate_click_log().with_columns(t=dates.gather(np.arange(4000) % 20)), tmp_path, time="t"
    )
    spec = fit_crosses(dataset, [(3, 4)], "rate")
    assert spec.columns == ["site", "ad", "t"]

    def compute_max_buckets_per_key(split):
        rows = spec.transform(dataset.read_raw_rows(split, dataset.raw_columns))
        return rows.group_by("site", "ad").agg(pl.n_unique("site_x_ad"))["site_x_ad"].max()

    assert compute_max_buckets_per_key("test") == 1 < compute_max_buckets_per_key("train")


@pytest.fixture(scope="module")
def click_dataset(tmp_path_factory):
    return prepare_table(generate_click_log(), tmp_path_factory.mktemp("clicks"))


def count_ad_user_rows(dataset):
    """Return the number of training rows of each ad × user key."""
    return dataset.read_raw_rows("train", dataset.raw_columns).group_by("ad", "user").len()["len"]


def test_id_encoding_omits_singleton_keys(click_dataset):
    [feature] = fit_crosses(click_dataset, [(4, 5)], "id").crosses
    assert feature.key_count == (count_ad_user_rows(click_dataset) > 1).sum()


def test_id_encoding_retains_most_frequent_keys_up_to_limit(click_dataset, monkeypatch):
    monkeypatch.setattr(key_tables, "MAX_KEYS", 50)
    spec = fit_crosses(click_dataset, [(4, 5)], "id")
    assert spec.sizes == {"ad_x_user": 51}
    encoded_row_count = np.count_nonzero(compute_split_features(spec, click_dataset, "train"))
    assert encoded_row_count == count_ad_user_rows(click_dataset).top_k(50).sum()


def test_feature_name_avoids_collision_with_input_column(tmp_path):
    dataset = prepare_table(
        generate_click_log().with_columns(SITE_x_ad=1), tmp_path, drop="SITE_x_ad"
    )
    assert list(fit_crosses(dataset, [(3, 4)], "id").sizes) == ["site_x_ad_"]
