"""Test `CrossFinder`, the scikit-learn transformer."""

import pickle
import tempfile

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support import generate_click_log, get_field_sets

from featurelab import CrossFinder, FeaturelabError

FINDER = CrossFinder(instances=8, source_model="lightgbm", encoding="id")


def test_finder_in_sklearn_pipeline_lets_linear_model_fit_xor(tmp_path, monkeypatch, home):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("FEATURELAB_HOME", str(tmp_path / "home"))
    train_frame, test_frame = (
        generate_click_log(3000, [("p", "q")], seed, strength=3).to_pandas() for seed in (0, 1)
    )
    column_names = ["p", "q", "site"]
    pipeline = make_pipeline(clone(FINDER), OneHotEncoder(), LogisticRegression())
    pipeline.fit(train_frame[column_names], train_frame["y"].map({0: "no", 1: "yes"}))
    restored_pipeline = pickle.loads(pickle.dumps(pipeline))
    assert (
        restored_pipeline.score(test_frame[column_names], test_frame["y"].map({0: "no", 1: "yes"}))
        > 0.85
    )
    assert list(pipeline[0].get_feature_names_out()) == [*column_names, "p_x_q"]
    assert not [path for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")]


def test_finder_returns_polars_frame_for_polars_input():
    table = generate_click_log(3000).rename({"price": "y", "y": "click"})
    finder = clone(FINDER).fit(table.drop("click"), table["click"], sample_weight=[2.0] * 3000)
    assert get_field_sets(finder.crosses_) == {frozenset(["site", "ad"])}
    assert finder.transform(table).drop("site_x_ad").equals(table)


@pytest.mark.parametrize("convert_frame", [pd.DataFrame.copy, pl.from_pandas, pa.Table.from_pandas])
def test_finder_treats_categorical_dtype_as_categorical_field(convert_frame):
    table = generate_click_log(3000).to_pandas()
    X = table[["site", "ad"]].assign(ad=table["ad"].str[2:].astype("category"))
    finder = CrossFinder(detector="screen", encoding="id").fit(convert_frame(X), table["y"])
    assert [field.name for field in finder.spec_.fields] == ["categorize"] * 2


def test_finder_trains_no_network_by_default(monkeypatch):
    monkeypatch.delattr("featurelab.models.networks.trainer.train_network")
    table = generate_click_log(2000)
    finder = CrossFinder(instances=8).fit(table.drop("y"), table["y"])
    assert finder.interactions_
    assert get_field_sets(finder.crosses_) == {frozenset(["site", "ad"])}


def test_transform_raises_before_fit():
    with pytest.raises(NotFittedError):
        FINDER.transform(generate_click_log(200).to_pandas())


def test_fit_rejects_mismatched_row_counts():
    with pytest.raises(FeaturelabError, match=r"^y has shape \(2,\), expected \(200,\)"):
        clone(FINDER).fit(generate_click_log(200).to_pandas(), pd.Series([0, 1]))


def test_fit_rejects_invalid_setting():
    table = generate_click_log(200).to_pandas()
    with pytest.raises(FeaturelabError, match="top_k = 0"):
        CrossFinder(top_k=0).fit(table.drop(columns="y"), table["y"])
