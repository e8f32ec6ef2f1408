"""Test that specs saved by earlier releases retain their original digest and lineage."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from specs import refresh_with_rows
from support import ROOT

from featurelab import CrossSpec
from featurelab.features.refresh import NewRows, refresh_keys
from featurelab.io.storage import read_json
from featurelab.spec.export import export_spec

FIXTURES = ROOT / "tests" / "fixtures"


def assert_refreshed_identity(name, spec, refreshed_spec, directory):
    refreshed_spec.save(directory / "spec")
    refreshed_spec = CrossSpec.load(directory / "spec")
    assert refreshed_spec.format_version == 2
    assert read_json(FIXTURES / name / "identity.json") == {
        "digest": spec.digest,
        "lineage": spec.lineage,
        "refreshed_digest": refreshed_spec.digest,
        "refreshed_lineage": refreshed_spec.lineage,
    }


def test_key_refresh_matches_digest_of_earlier_release(tmp_path):
    spec = CrossSpec.load(FIXTURES / "lists_v2")
    log = pl.read_parquet(FIXTURES / "lists_v2" / "log.parquet")
    rows = NewRows(log, log["y"].to_numpy().astype(float), np.ones(len(log)), None)
    assert_refreshed_identity("lists_v2", spec, refresh_keys(spec, rows)[0], tmp_path)


def test_backfill_and_state_refresh_match_earlier_release(tmp_path):
    spec = CrossSpec.load(FIXTURES / "list_history_v2")
    expected_rows = pl.read_parquet(FIXTURES / "list_history_v2" / "log.parquet")
    log = expected_rows.drop(*spec.sizes)
    assert spec.backfill(log).equals(expected_rows)
    refreshed_spec = refresh_with_rows(spec, log, now=log["t"].max().timestamp())
    assert refreshed_spec.cutoff > spec.cutoff
    assert_refreshed_identity("list_history_v2", spec, refreshed_spec, tmp_path)


@pytest.mark.parametrize("name", ["awkward_v2", "lists_v2", "list_history_v2"])
def test_migration_to_format_3_preserves_outputs(name, tmp_path):
    stored_spec = CrossSpec.load(FIXTURES / name)
    replace(stored_spec, format_version=3).save(tmp_path / "spec")
    assert "nodes" in read_json(tmp_path / "spec" / "spec.json")
    spec = CrossSpec.load(tmp_path / "spec")
    expected_rows = pl.read_parquet(FIXTURES / name / "rows_1.parquet")
    assert spec.transform(expected_rows.drop(*spec.sizes)).equals(expected_rows)
    assert spec.lineage != stored_spec.lineage


def test_feature_store_export_describes_bins_in_stored_format(tmp_path):
    export_spec(CrossSpec.load(FIXTURES / "lists_v2"), "tables", tmp_path)
    fields = read_json(FIXTURES / "lists_v2" / "spec" / "spec.json")["fields"]
    bins_by_feature = json.loads((tmp_path / "bins.json").read_text())
    assert bins_by_feature["t_weekday_id"]["t_weekday_bin"] in fields
    assert bins_by_feature["t_weekday_id"]["t_weekday_bin"]["derivation"]["part"] == "weekday"
