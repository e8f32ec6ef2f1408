"""Test the key refresh of lookup features, `featurelab diff` and `--last-days`."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from fitting import fit_crosses
from specs import fit_grouped_spec
from support import STORED_SPEC, generate_click_log, prepare_table, write_table

from featurelab import CrossSpec, FeaturelabError
from featurelab.cli import main
from featurelab.features.refresh import NewRows, refresh_keys
from featurelab.metrics import compute_auc

NEW_SITES = pl.col("site").replace({"site0": "fresh0", "site1": "fresh1"})


@pytest.fixture(scope="module")
def click_dataset(tmp_path_factory):
    return prepare_table(generate_click_log(), tmp_path_factory.mktemp("clicks"))


def run_refresh(directory, old_spec, log_path, *options):
    """Run `featurelab refresh` on `old_spec` with the log at `log_path`; return the new spec."""
    old_spec.save(directory / "old")
    arguments = [
        "refresh",
        str(directory / "old"),
        "--data",
        str(log_path),
        "--out",
        str(directory / "new"),
    ]
    assert main([*arguments, *options]) == 0
    return CrossSpec.load(directory / "new")


def add_date_column(table, first_day, day_count, create_date=dt.date):
    return table.with_columns(
        t=pl.Series(
            [
                create_date(2024, 1, first_day + row_index % day_count)
                for row_index in range(len(table))
            ]
        )
    )


def compute_epoch_seconds(*date):
    return int(dt.datetime(*date, tzinfo=dt.UTC).timestamp())


@pytest.mark.parametrize("encoding", ["id", "rate", "count"])
def test_refresh_adds_keys_and_preserves_ids_and_sizes(click_dataset, tmp_path, encoding, capsys):
    old_spec = fit_crosses(click_dataset, [(3, 4), (4, 6)], encoding)
    new_rows = generate_click_log(seed=1).with_columns(NEW_SITES)
    new_spec = run_refresh(tmp_path, old_spec, write_table(new_rows, tmp_path, "later.csv"))
    assert new_spec.sizes == old_spec.sizes
    assert new_spec.digest != old_spec.digest
    test_rows = generate_click_log(seed=2).with_columns(NEW_SITES)
    old_outputs, new_outputs = (
        spec.cross_columns(test_rows).to_numpy() for spec in (old_spec, new_spec)
    )
    assert (new_outputs == old_outputs)[old_outputs > 0].all()
    assert (old_outputs[:, 0] == 0).mean() > 0.2
    assert (new_outputs[:, 0] > 0).all()
    assert (new_outputs < list(new_spec.sizes.values())).all()
    if encoding == "rate":
        is_new_key = old_outputs[:, 0] == 0
        assert (
            compute_auc(
                test_rows["y"].to_numpy()[is_new_key],
                new_outputs[is_new_key, 0],
                np.ones(is_new_key.sum()),
            )
            > 0.7
        )
    assert main(["diff", str(tmp_path / "old"), str(tmp_path / "new")]) == 0
    assert "80 → 100" in capsys.readouterr().out.split("unseen")[-1]


@pytest.mark.parametrize("create_date", [dt.date, compute_epoch_seconds])
def test_refresh_with_day_folds_serves_new_keys_only_on_later_days(tmp_path, create_date):
    old_spec = fit_crosses(
        prepare_table(
            add_date_column(generate_click_log(), 1, 10, create_date), tmp_path, time="t"
        ),
        [(3, 4)],
        "rate",
    )
    new_rows = add_date_column(
        generate_click_log(seed=1).with_columns(NEW_SITES), 11, 5, create_date
    )
    new_spec = run_refresh(tmp_path, old_spec, write_table(new_rows, tmp_path, "later.parquet"))
    for rows in (add_date_column(generate_click_log(), 1, 10, create_date), new_rows):
        assert new_spec.cross_columns(rows).equals(old_spec.cross_columns(rows))
    serving_rows = add_date_column(new_rows, 16, 5, create_date)
    old_outputs, new_outputs = (
        spec.cross_columns(serving_rows).to_numpy() for spec in (old_spec, new_spec)
    )
    assert (new_outputs > 0).all()
    assert (new_outputs == old_outputs)[old_outputs > 0].all()


def test_refresh_parses_days_with_fitted_format_and_zone(tmp_path):
    def add_march_dates(table, first_day, day_count):
        dates = [
            f"{first_day + row_index % day_count:02}/03/2024 23:30"
            for row_index in range(len(table))
        ]
        return table.with_columns(t=pl.Series(dates))

    settings = {"time": "t", "time_zone": "America/New_York"}
    old_spec = fit_crosses(
        prepare_table(add_march_dates(generate_click_log(), 10, 10), tmp_path, **settings),
        [(3, 4)],
        "rate",
    )
    new_rows = generate_click_log(seed=1).with_columns(NEW_SITES, t=pl.lit("02/04/2024 23:30"))
    new_spec = run_refresh(tmp_path, old_spec, write_table(new_rows, tmp_path, "later.csv"))
    outputs_before_midnight, outputs_at_midnight = (
        new_spec.cross_columns(new_rows.with_columns(t=pl.lit(f"2024-04-03T{time_of_day}Z")))
        for time_of_day in ("03:59:59", "04:00:00")
    )
    assert outputs_before_midnight.equals(old_spec.cross_columns(new_rows))
    assert (outputs_at_midnight.to_numpy() > 0).all()


def test_refresh_with_group_folds_preserves_ids_without_label_leakage(tmp_path):
    def generate_refresh_log(iteration):
        """Return a log with 50% new users, 25% new sites, and some rows without a user."""
        user = pl.col("user").str.replace("([0-4])$", f"$1 of turn {iteration}")
        site_expression = pl.col("site").str.replace("([01])$", f"$1 of turn {iteration}")
        return generate_click_log(1500, seed=iteration).with_columns(
            site_expression, pl.when(pl.col("price") < 2).then(user)
        )

    def refresh_with_table(spec, table):
        rows = NewRows(table, table["y"].to_numpy().astype(float), np.ones(len(table)), None)
        return refresh_keys(spec, rows)[0]

    fitted_rows = generate_click_log(1500)
    old_spec = fit_grouped_spec(tmp_path, fitted_rows, "user")
    for iteration in (1, 2):
        new_rows = generate_refresh_log(iteration)
        refresh_with_table(old_spec, new_rows).save(tmp_path / "spec")
        new_spec, fitted_rows = (
            CrossSpec.load(tmp_path / "spec"),
            pl.concat([fitted_rows, new_rows]),
        )
        unseen_user_rows = new_rows.with_columns(user=pl.lit("unseen user"))
        for rows in (fitted_rows, unseen_user_rows):
            old_outputs, new_outputs = (
                spec.cross_columns(rows)["site_x_ad"].to_numpy() for spec in (old_spec, new_spec)
            )
            assert (new_outputs == old_outputs)[old_outputs > 0].all()
            assert (old_outputs == 0).mean() > 0.05 > 0.01 > (new_outputs == 0).mean()

        # A key that occurs in only one group is unseen for that group, and known for all others.
        for user in ("user7", f"user3 of turn {iteration}", None):
            single_group_rows = new_rows[:8].with_columns(
                user=pl.lit(user, pl.String), site=pl.lit("exclusive"), ad=pl.lit("ad0")
            )
            spec = refresh_with_table(old_spec, pl.concat([new_rows, single_group_rows]))
            assert spec.cross_columns(single_group_rows)["site_x_ad"].max() == 0
            assert (
                spec.transform_row(single_group_rows.row(0, named=True) | {"user": "other"})[
                    "site_x_ad"
                ]
                > 0
            ) == bool(user)
        old_spec = new_spec


def test_refresh_uses_format_1_normalization_for_format_1_spec(tmp_path):
    old_spec = CrossSpec.load(STORED_SPEC.parent / "awkward_v1" / "spec")
    rows = pl.read_parquet(STORED_SPEC.parent / "awkward_v1" / "rows_0.parquet").drop(
        *old_spec.sizes
    )
    raw_values = pl.Series(["7.00", "7", "2.50", "\\N"] * 15)
    new_rows = rows.with_columns(word=raw_values, t=pl.lit(compute_epoch_seconds(2024, 4, 1)))
    new_spec = run_refresh(tmp_path, old_spec, write_table(new_rows, tmp_path))
    assert new_spec.format_version == 1
    added_vocabulary = new_spec.fields[0].vocabulary[len(old_spec.fields[0].vocabulary) :]
    assert sorted(added_vocabulary["value"]) == ["2.50", "7", "7.00"]
    assert new_spec.cross_columns(rows).equals(old_spec.cross_columns(rows))
    assert (
        new_spec.cross_columns(new_rows.with_columns(t=compute_epoch_seconds(2024, 4, 2)))[
            :, 0
        ].min()
        > 0
    )


def test_refresh_reports_and_omits_keys_over_capacity(click_dataset, tmp_path, capsys):
    old_spec = fit_crosses(click_dataset, [(0, 1)], "id")
    new_rows = generate_click_log().with_columns(p="user")
    new_spec = run_refresh(tmp_path, old_spec, write_table(new_rows, tmp_path, "later.csv"))
    assert new_spec.cross_columns(new_rows)["p_x_q"].max() == old_spec.sizes["p_x_q"] - 1
    assert "keys over capacity" in capsys.readouterr().out


def test_diff_lists_added_removed_and_retained_features(click_dataset, tmp_path, capsys):
    fit_crosses(click_dataset, [(0, 1), (3, 4)], "id").save(tmp_path / "a")
    fit_crosses(click_dataset, [(3, 4), (1, 2)], "rate").save(tmp_path / "b")
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    output_lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "site × ad kept id → rate 80 0.0%",
        "q × r in rate 4 0.0%",
        "p × q out id 4 0.0%",
    } <= set(output_lines)


@pytest.mark.parametrize(
    "layout",
    ["dt=2024-03-{:02}/part.csv", "clicks_202403{:02}.csv", "year=2024/month=3/day={}/a.csv"],
)
def test_last_days_reads_only_newest_partitions(tmp_path, layout):
    for day in (7, 8, 10, 11):
        file = tmp_path / "logs" / layout.format(day)
        write_table(generate_click_log(100 * day, seed=day), file.parent, file.name)
    (tmp_path / "logs" / layout.format(7)).write_bytes(b"\xff never read")
    assert sum(prepare_table(tmp_path / "logs", tmp_path, last_days=4).row_counts.values()) == 2900


def test_time_setting_accepts_partition_key(tmp_path):
    for day in range(1, 9):
        write_table(generate_click_log(100, seed=day), tmp_path / "logs" / f"dt=2024-03-0{day}")
    dataset = prepare_table(tmp_path / "logs", tmp_path, time="dt")
    assert len(set(dataset.load_split("test").days)) == 1


def test_last_days_filters_by_time_column(tmp_path):
    table = add_date_column(generate_click_log(2000), 1, 20)
    assert sum(prepare_table(table, tmp_path, time="t", last_days=7).row_counts.values()) == 700


def test_last_days_requires_time_column_for_unpartitioned_log(tmp_path):
    table = add_date_column(generate_click_log(2000), 1, 20)
    with pytest.raises(FeaturelabError, match="--last-days needs --time"):
        prepare_table(table, tmp_path, last_days=7)
