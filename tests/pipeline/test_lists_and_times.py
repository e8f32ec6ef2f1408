"""Test list columns, and the columns that are derived from lists and timestamps."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from specs import START, fit_list_spec, generate_list_log, refresh_with_rows
from support import get_field_sets, prepare_table, run_quick_pipeline, write_table

from featurelab import CrossFinder, CrossSpec, FeaturelabError
from featurelab.data import dataset as dataset_module
from featurelab.data.dataset import Dataset
from featurelab.metrics import compute_auc, sigmoid
from featurelab.models.logistic import train_logistic
from featurelab.models.training import create_learner, train_model
from featurelab.pipeline.arms import Arm
from featurelab.spec import lists, scalars

SCREEN_SETTINGS = {"detector": "screen", "source_model": None, "instances": None, "drop": "truth"}
LOG = generate_list_log(24_000)


@pytest.mark.parametrize("log_kind", ["short", "timed", "long"])
def test_run_recovers_planted_list_and_time_crosses(tmp_path, monkeypatch, log_kind):
    if log_kind == "long":
        monkeypatch.setattr(dataset_module, "SAMPLE_ROWS", 10_000)
    split_settings = {"time": "t"} if log_kind == "timed" else {"split": "random"}
    run_results = run_quick_pipeline(
        write_table(LOG, tmp_path), tmp_path / "out", **SCREEN_SETTINGS, **split_settings
    )
    planted_crosses = [("tags", "group"), ("seen", "item_id"), ("device", "t")]
    assert get_field_sets(run_results["crosses"]) >= set(map(frozenset, planted_crosses))
    test_rows = LOG[Dataset(tmp_path / "out" / "work" / "prepare").read_row_indices("test")]
    oracle_auc = compute_auc(
        test_rows["y"].to_numpy(), test_rows["truth"].to_numpy(), np.ones(len(test_rows))
    )
    assert run_results["models"]["logistic"]["crossed_auc"] > oracle_auc - 0.015
    assert "joined" not in CrossSpec.load(tmp_path / "out").columns


@pytest.mark.parametrize("log_kind", ["short", "timed", "long"])
def test_required_list_cross_uses_mean_pooling(monkeypatch, log_kind):
    if log_kind == "long":
        monkeypatch.setattr(dataset_module, "SAMPLE_ROWS", 1000)
    columns, time_settings = ["tags", "group", "device"], {}
    if log_kind == "timed":
        columns.append("t")
        time_settings = {"time": "t", "update_every": "1d"}
    log = LOG[::8]
    finder = CrossFinder(detector="screen", require=["device*tags"], **time_settings)
    spec = finder.fit(log.select(columns), log["y"]).spec_
    pooling_functions = {
        tuple(cross.field_names): cross.pool.function for cross in spec.crosses if cross.pool
    }
    assert pooling_functions["tags", "device"] == "mean"


@pytest.fixture(scope="module")
def additive_list_log():
    """Return a log whose logit is the sum of the effects of its list elements.

    Almost all lists are distinct.
    """
    rng, row_count = np.random.default_rng(0), 8000
    tag_lists = [
        rng.permutation(60)[:list_length] for list_length in rng.integers(3, 8, size=row_count)
    ]
    tag_effects = rng.normal(0, 0.7, 60)
    logits = np.array([tag_effects[tags].sum() for tags in tag_lists])
    return pl.DataFrame(
        {
            "tags": [tags.tolist() for tags in tag_lists],
            "site_id": rng.integers(5, size=row_count),
            "slot_id": rng.integers(9, size=row_count),
            "truth": logits,
            "y": rng.random(row_count) < sigmoid(logits),
        }
    )


@pytest.mark.parametrize(
    ("model_name", "is_long"),
    [
        ("logistic", False),
        ("logistic", True),
        ("lightgbm", False),
        ("deepfm", False),
        ("dcn", False),
    ],
)
def test_baseline_learns_list_element_effects(
    additive_list_log, tmp_path, monkeypatch, model_name, is_long
):
    if is_long:
        monkeypatch.setattr(dataset_module, "SAMPLE_ROWS", 1000)
    dataset = prepare_table(additive_list_log, tmp_path, drop="truth")
    arm = Arm(dataset)
    if model_name == "logistic":
        model, _ = train_logistic(arm.build_problem())
    else:
        initial_setting = create_learner(model_name).get_initial_setting(5600)
        model, _ = train_model(model_name, arm.build_problem(), initial_setting, 0, "cpu")
    examples = arm.load_examples("test")
    true_logits = additive_list_log["truth"].to_numpy()[dataset.read_row_indices("test")]
    oracle_auc = compute_auc(examples.labels, true_logits, examples.weights)
    model_auc = compute_auc(examples.labels, examples.compute_logits(model), examples.weights)
    assert oracle_auc - model_auc < 0.035


def test_additive_list_effects_give_empty_spec(additive_list_log, tmp_path):
    data_path = write_table(additive_list_log, tmp_path)
    assert run_quick_pipeline(data_path, tmp_path / "out", **SCREEN_SETTINGS)["features"] == []


def test_list_column_parses_identically_across_formats(tmp_path):
    log = LOG[:600].select("group", "device", "tags", "y")
    join_tags = pl.col("tags").list.join
    log.write_ndjson(tmp_path / "a.jsonl")
    log.to_pandas().to_csv(tmp_path / "numpy.csv", index=False)
    python_repr_log = log.with_columns(tags=pl.Series(list(map(str, log["tags"].to_list()))))
    semicolon_log = log.with_columns(join_tags("; "))
    settings_by_path = {
        write_table(log, tmp_path): {},
        tmp_path / "a.jsonl": {},
        tmp_path / "numpy.csv": {},
        write_table(python_repr_log, tmp_path, "python.csv"): {},
        write_table(log.with_columns(join_tags("|")), tmp_path, "pipes.csv"): {},
        write_table(semicolon_log, tmp_path, "semicolons.csv"): {"lists": "tags"},
    }
    parsed_columns = []
    for path, settings in settings_by_path.items():
        dataset = prepare_table(path, tmp_path / f"prepared-{path.name}", **settings)
        list_codes = dataset.load_split("train").codes[:, 2]
        row_indices, element_codes = dataset.bags[2].gather_elements(list_codes)
        element_labels = np.array(dataset.element_fields[2].list_labels())[element_codes]
        parsed_columns.append((row_indices.tolist(), element_labels.tolist()))
    assert all(column == parsed_columns[0] for column in parsed_columns)
    assert set(parsed_columns[0][1]) == set("abcdefghijkl")


def test_list_detection_skips_composite_keys_and_vectors(tmp_path):
    log = LOG[:600].select(
        "group",
        "y",
        key=pl.concat_str("group", "device", separator="|"),
        declared=pl.col("tags").list.join("|"),
        vector=pl.concat_list("truth", "truth"),
    )
    dataset = prepare_table(log, tmp_path, categorical="declared")
    assert (dataset.feature_names, dataset.list_indices) == (["group", "key", "declared"], [])
    assert "--lists" in dataset.exclusion_reasons["vector"]
    log.write_ndjson(tmp_path / "a.jsonl")
    json_dataset = prepare_table(tmp_path / "a.jsonl", tmp_path / "json")
    assert json_dataset.exclusion_reasons == dataset.exclusion_reasons


@given(st.lists(st.none() | st.text("ab7.0|,; []'\"\n\\N", max_size=12), min_size=1, max_size=5))
def test_split_lists_matches_scalar_split_list(values):
    text_column = pl.Series(values, dtype=pl.String)
    list_column = pl.Series([values, None], dtype=pl.List(pl.String))
    for separator in "|; ":
        expected_lists = [scalars.split_list(value, separator) for value in values]
        assert lists.split_lists(text_column, separator).to_list() == expected_lists
        expected_lists = [scalars.split_list(values, separator), []]
        assert lists.split_lists(list_column, separator).to_list() == expected_lists


def test_derived_time_and_list_columns_match_polars(tmp_path):
    log, time_zone = LOG[:6000:2], "America/New_York"
    log = log.with_columns(t=pl.col("t") + pl.duration(days=pl.int_range(pl.len()) % 300))
    dataset = prepare_table(log, tmp_path, drop="truth", time_zone=time_zone, split="random")
    event_time = pl.col("t").dt.convert_time_zone(time_zone)
    signup_time = pl.col("joined").dt.convert_time_zone(time_zone)
    account_age = event_time.dt.replace_time_zone(None) - signup_time.dt.replace_time_zone(None)
    expected_columns = log.select(
        t_hour=event_time.dt.hour(),
        joined_weekday=signup_time.dt.weekday() - 1,
        joined_age_at_t=account_age.dt.total_seconds(),
        seen_length=pl.col("seen").list.len(),
        item_id_in_seen=pl.col("seen").list.contains(pl.col("item_id")),
    )
    for expected_column in expected_columns:
        actual_column = dataset.load_column(expected_column.name).decode_rows()
        assert actual_column.to_list() == expected_column.cast(float).to_list()
    assert "t" not in dataset.feature_names
    assert dataset.feature_names[dataset.model_input_count :] == ["item_id_in_seen"]


def test_prepare_excludes_or_rejects_post_event_timestamp(tmp_path):
    log = LOG[:3000].with_columns(updated=pl.col("t") + pl.duration(minutes=pl.col("y") * 5))
    dataset = prepare_table(log, tmp_path / "timed", time="t", drop="truth")
    assert "--allow-leaks" in dataset.exclusion_reasons["updated"]
    assert not [feature_name for feature_name in dataset.feature_names if "updated" in feature_name]
    with pytest.raises(FeaturelabError, match=r"leaks the label.*_age_at_"):
        prepare_table(log, tmp_path / "untimed", drop="truth", split="random")


def fit_millisecond_spec(required_cross):
    """Return a spec that contains only `required_cross`, fitted on epoch-millisecond times."""
    X = LOG[:6000].select("group", "device", "item_id", t=pl.col("t").dt.epoch("ms"))
    finder = CrossFinder(
        detector="screen", time="t", time_format="milliseconds", top_k=1, require=[required_cross]
    )
    return finder.fit(X, LOG["y"][:6000]).spec_


def test_spec_omits_unused_time_column():
    assert fit_millisecond_spec("group*device").columns == ["group", "device"]


def test_transform_rejects_wrong_time_unit():
    spec = fit_millisecond_spec("device*t_hour")
    assert spec.transform_row({"device": "d0", "t": START * 1000})["device_x_t_hour"] > 0
    for transform in (spec.transform_row, lambda row: spec.transform(pl.DataFrame([row]))):
        with pytest.raises(FeaturelabError, match=r"cannot read.*time column 't'"):
            transform({"device": "d0", "t": START})


def test_list_history_matches_backfill_and_ignores_future_labels(tmp_path):
    log = generate_list_log(2500, days=14)
    day_numbers = log["t"].dt.date().rank("dense")
    spec = fit_list_spec(tmp_path, log.filter(day_numbers <= 12), is_timed=True)
    backfill_features = spec.cross_columns(log)
    for day_number in (13, 14):
        day_mask = day_numbers == day_number
        rows = log.filter(day_mask)
        assert spec.cross_columns(rows.drop("y")).equals(backfill_features.filter(day_mask))
        spec = refresh_with_rows(spec, rows)
    flipped_log = log.with_columns(y=pl.when(day_numbers >= 6).then(1 - pl.col("y")).otherwise("y"))
    flipped_features = spec.cross_columns(flipped_log)
    unaffected_mask = day_numbers <= 6
    assert flipped_features.filter(unaffected_mask).equals(
        backfill_features.filter(unaffected_mask)
    )
    assert not flipped_features.equals(backfill_features)
