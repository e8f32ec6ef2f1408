"""Test the conversion of a TOML file to deployment parameters and schedules, without a server."""

import datetime as dt
import json
from zoneinfo import ZoneInfo

import pytest
from featurelab_flows.deployments import (
    build_deployment,
    get_full_name,
    load_toml_entries,
    resolve_cron,
)
from featurelab_flows.schedules import FIXED_OFFSET_ZONES

from featurelab import FeaturelabError


@pytest.fixture
def read_entries(tmp_path):
    def load_entries(text):
        (file := tmp_path / "shop.toml").write_text(f'data = "logs"\nlabel = "y"\n{text}')
        return load_toml_entries(file)

    return load_entries


@pytest.mark.parametrize(
    ("table", "expected_message"),
    [
        ("[refresh]\nout = 'features'", "no setting 'out'; expected one of: schedule, spec, data"),
        ("[crosses]\ntop_k = 3", "no setting 'top_k'"),
        ("[apply]\nout = 'features'", "needs a value for spec$"),
        ("[refresh]\nlast_days = 'a week'", r"\[refresh\] in .*last_days.*valid integer"),
    ],
)
def test_invalid_table_raises(read_entries, table, expected_message):
    with pytest.raises(FeaturelabError, match=expected_message):
        read_entries(table)


def test_table_values_become_json_parameters(read_entries, tmp_path):
    _, entry = read_entries("name = 'shop'\n[refresh]\nlast-days = 3\ndata = 'new'")
    expected_parameters = {
        "spec": "models:/shop@champion",
        "data": str(tmp_path / "new"),
        "last_days": 3,
    }
    assert json.loads(json.dumps(entry["parameters"])) == expected_parameters


def test_table_keys_follow_the_flows_signature(read_entries, monkeypatch):
    from prefect import flow

    @flow
    def refresh(spec: str, data: str, day: dt.date, skip_dates: list[dt.date] | None = None): ...

    def read_dates(table):
        _, entry = read_entries(f"skip_dates = [2024-03-01]\n[refresh]\nday = 2024-03-05\n{table}")
        return entry["parameters"]["day"], entry["parameters"].get("skip_dates")

    monkeypatch.setattr("featurelab_flows.refresh.refresh", refresh)
    assert read_dates("") == ("2024-03-05", ["2024-03-01"])
    assert read_dates("skip-dates = [2024-03-02]") == ("2024-03-05", ["2024-03-02"])
    assert read_dates("data = 'other'") == ("2024-03-05", None)


@pytest.mark.parametrize(
    ("time_zone", "expected"),
    [
        ("America/New_York", "America/New_York"),
        ("UTC-05:00", "Etc/GMT+5"),
        ("+14", "Etc/GMT-14"),
        ("+05:30", "Asia/Kolkata"),
        ("Z", "UTC"),
    ],
)
def test_schedule_uses_the_files_time_zone(read_entries, time_zone, expected):
    for entry in read_entries(f"time_zone = '{time_zone}'\n[refresh]"):
        [schedule] = build_deployment(entry, "10 0 * * *", None).schedules
        assert schedule.schedule.timezone == expected


def test_fixed_offset_zones_have_their_offset_all_year():
    current_year = dt.date.today().year
    for offset_hours, zone_name in FIXED_OFFSET_ZONES.items():
        utc_offsets = {
            ZoneInfo(zone_name).utcoffset(dt.datetime(current_year, month, 1))
            for month in range(1, 13)
        }
        assert utc_offsets == {dt.timedelta(hours=offset_hours)}, zone_name


def test_offset_without_an_iana_zone_raises_only_with_a_schedule(read_entries):
    [entry] = read_entries("time_zone = 'UTC-03:30'")
    assert not build_deployment(entry, None, None).schedules
    with pytest.raises(FeaturelabError, match="time_zone='UTC-03:30'"):
        build_deployment(entry, "10 0 * * *", None)


def test_command_line_schedule_applies_only_to_the_crosses_flow(read_entries):
    entries = read_entries(
        'time = "t"\nname = "shop"\n[crosses]\nschedule = "0 3 * * 1"\n'
        '[refresh]\nschedule = "10 0 * * *"\nspec = "models:/shop/1/latest"\n'
        '[apply]\nspec = "models:/shop/1/latest"\nout = "features"\n'
    )
    assert {get_full_name(entry): resolve_cron(entry, "0 4 * * *") for entry in entries} == {
        "crosses/shop": "0 4 * * *",
        "refresh/shop": "10 0 * * *",
        "apply/shop": None,
    }
