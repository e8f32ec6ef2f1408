"""Test the parsing of rounded floats, UUIDs, JSON lists and time zones at fit time."""

import datetime as dt
import json
import uuid
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import generate_click_log, prepare_table

from featurelab import FeaturelabError
from featurelab.spec.backends.polars import compute_number

LOG = generate_click_log(600).select("site", "ad", "y")
ROW_INDICES = np.arange(len(LOG))
EPOCH_SECONDS = 1_709_856_000 + 1500 * ROW_INDICES


@pytest.mark.parametrize(
    ("name", "values", "settings"),
    [
        ("user_id", (10**17 + ROW_INDICES % 6).astype(float), {}),
        ("user_id", (2**24 + ROW_INDICES % 6).astype(np.float32), {}),
        ("user_id", [repr(123456789012345678.0 + 64 * (index % 6)) for index in range(600)], {}),
        ("seen", [[1e17, 7.0]] * len(LOG), {"lists": "seen"}),
        ("t", EPOCH_SECONDS.astype(np.float32), {"time": "t"}),
    ],
)
def test_fit_rejects_rounded_floats(name, values, settings, tmp_path):
    with pytest.raises(FeaturelabError, match=rf"column '{name}' has a \d\d-bit float"):
        prepare_table(LOG.with_columns(pl.Series(name, values)), tmp_path, **settings)


def test_fit_accepts_large_float_quantities_and_nanoseconds(tmp_path):
    log = LOG.with_columns(
        t=EPOCH_SECONDS * 1e9, revenue=(2.0**25 + ROW_INDICES % 50 * 8).astype(np.float32)
    )
    assert "revenue" in prepare_table(log, tmp_path, time="t").feature_names


def test_fit_reads_uuids_as_text(tmp_path):
    uuids = [uuid.UUID(int=2**127 + row_index % 6) for row_index in range(len(LOG))]
    table = LOG.to_arrow().append_column(
        "user", pa.array([uuid_value.bytes for uuid_value in uuids], pa.uuid())
    )
    pq.write_table(table, tmp_path / "log.parquet")
    dataset = prepare_table(tmp_path / "log.parquet", tmp_path)
    assert set(dataset.fields[dataset.feature_names.index("user")].list_labels()[2:]) == set(
        map(str, uuids)
    )


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_fit_reads_same_list_elements_from_each_format(suffix, tmp_path):
    tags = [["[x]"], ['a"b', None, "é"], ["{k}", "[x]"]] * (len(LOG) // 3)
    log, path = LOG.with_columns(pl.Series("tags", tags)), tmp_path / f"log.{suffix}"
    if suffix == "csv":
        log.with_columns(pl.Series("tags", map(json.dumps, tags))).write_csv(path)
    else:
        (log.write_parquet if suffix == "parquet" else log.write_ndjson)(path)
    dataset = prepare_table(path, tmp_path)
    element_field = dataset.element_fields[dataset.feature_names.index("tags")]
    assert set(element_field.list_labels()[2:]) == {"[x]", 'a"b', "é", "{k}"}


def test_hour_operator_uses_local_time_outside_training_years(tmp_path):
    zone = ZoneInfo("America/New_York")
    dataset = prepare_table(
        LOG.with_columns(t=EPOCH_SECONDS), tmp_path, time="t", time_zone=zone.key
    )
    hour_node = dataset.fields[dataset.feature_names.index("t_hour")].inputs[0]
    noon_times = [
        dt.datetime(year, month, 1, 12, tzinfo=zone) for year in (1995, 2080) for month in (1, 7)
    ]
    assert (
        compute_number(
            hour_node, [pl.Series([noon_time.timestamp() for noon_time in noon_times])]
        ).to_list()
        == [12] * 4
    )
