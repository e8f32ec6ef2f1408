"""Test the `featurelab apply` command: inputs, outputs, incremental runs and drift warnings."""

import datetime as dt
import uuid
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fitting import fit_crosses
from support import STORED_SPEC, generate_click_log, prepare_table, write_table

from featurelab import CrossSpec
from featurelab.batch.drift import DriftCounter
from featurelab.cli import main
from featurelab.spec.backends.polars import encode_values
from featurelab.spec.feature import Feature
from featurelab.spec.ops import Bucketize, FoldByCode, FoldLookup, LookupTable
from featurelab.spec.vocabularies import create_category


@pytest.fixture
def run_apply(capsys):
    """Return a function that runs `featurelab apply` and returns the captured output.

    The output is stdout if `exit_code` is 0, and stderr otherwise.
    """

    def run_command(source, output, spec=STORED_SPEC, exit_code=0):
        assert main(["apply", str(spec), str(source), str(output)]) == exit_code
        captured_output = capsys.readouterr()
        return captured_output.err if exit_code else captured_output.out

    return run_command


def test_apply_preserves_input_columns_and_records_spec_digest(tmp_path, run_apply):
    table = generate_click_log(50).with_columns(tags=pl.concat_list("p", "q"))
    spec = CrossSpec.load(STORED_SPEC)
    run_apply(write_table(table, tmp_path), tmp_path / "out.parquet")
    assert pl.read_parquet(tmp_path / "out.parquet").equals(spec.transform(table))
    metadata = pq.read_metadata(tmp_path / "out.parquet").metadata
    assert metadata[b"featurelab.spec_digest"].decode() == spec.digest


@pytest.mark.parametrize("row_count", [0, 1, 30])
def test_apply_preserves_all_null_csv_rows(tmp_path, run_apply, row_count):
    table = pl.concat(
        [
            generate_click_log(row_count + 1)[:row_count],
            generate_click_log(1).clear(min(row_count, 1)),
        ]
    )
    stdout = run_apply(write_table(table, tmp_path, "a.csv"), tmp_path / "out.parquet")
    assert ("every value is empty" in stdout) == (row_count > 0)
    expected_features = CrossSpec.load(STORED_SPEC).cross_columns(table)
    assert (
        pl.read_parquet(tmp_path / "out.parquet")
        .select(expected_features.columns)
        .equals(expected_features)
    )


def test_apply_reports_unseen_values_with_examples(tmp_path, run_apply):
    table = generate_click_log(200).with_columns(pl.col("ad").str.to_uppercase())
    stdout = run_apply(write_table(table, tmp_path), tmp_path / "out.parquet")
    assert "Column 'ad' is 100% unseen" in stdout
    assert f"'{table['ad'][0]}'" in stdout
    assert "Column 'site'" not in stdout
    assert "100.0%" in next(line for line in stdout.splitlines() if "site_x_ad" in line)


def test_apply_reads_headerless_files_with_or_without_label(tmp_path, run_apply):
    table = generate_click_log(600).select("y", "site", "ad")
    table.write_csv(tmp_path / "train.txt", include_header=False, separator="\t")
    table.drop("y").write_csv(tmp_path / "new.txt", include_header=False, separator="\t")
    dataset = prepare_table(tmp_path / "train.txt", tmp_path, label="column_0", no_header=True)
    fit_crosses(dataset, [(0, 1)], "id").save(tmp_path / "spec")
    for file_stem in ("train", "new"):
        run_apply(
            tmp_path / f"{file_stem}.txt", tmp_path / f"{file_stem}.parquet", tmp_path / "spec"
        )
    id_columns = [
        pl.read_parquet(tmp_path / f"{file_stem}.parquet")[:, -1] for file_stem in ("train", "new")
    ]
    assert id_columns[0].equals(id_columns[1])
    assert len(id_columns[0]) == 600
    assert (id_columns[0] > 0).mean() > 0.9


def test_apply_recomputes_only_new_or_changed_parts(tmp_path, run_apply):
    log_directory, output_directory = tmp_path / "logs", tmp_path / "out"
    for day in (1, 2, 3):
        write_table(
            generate_click_log(10, seed=day).drop("site"),
            log_directory / f"dt=2024-03-0{day}" / "site=site1",
            "part-0.csv",
        )
    assert "Wrote 30 rows" in run_apply(log_directory, output_directory)
    assert "Wrote 0 rows" in run_apply(log_directory, output_directory)
    write_table(
        generate_click_log(20).drop("site"),
        log_directory / "dt=2024-03-01" / "site=site1",
        "part-0.csv",
    )
    renamed_part = log_directory / "dt=2024-03-02" / "site=site1" / "part-0.csv"
    renamed_part.rename(renamed_part.with_name("part-9.csv"))
    assert "1 file was up to date" in run_apply(log_directory, output_directory)
    rows = pl.read_parquet(output_directory, hive_partitioning=True)
    assert len(rows) == 40
    expected_features = CrossSpec.load(STORED_SPEC).cross_columns(
        rows[:, :7].with_columns(rows["site"])
    )
    assert rows["site_x_ad"].equals(expected_features["site_x_ad"])


def test_apply_retains_output_of_expired_partition(tmp_path, run_apply):
    daily_files = [
        write_table(generate_click_log(5), tmp_path / "logs" / "year=2024", f"2024-03-0{day}.csv")
        for day in (1, 2)
    ]
    run_apply(tmp_path / "logs", tmp_path / "out")
    daily_files[0].unlink()
    run_apply(tmp_path / "logs", tmp_path / "out")
    assert len(pl.read_parquet(tmp_path / "out")) == 10


def test_apply_rejects_output_directory_of_another_spec(tmp_path, run_apply):
    source_path = write_table(generate_click_log(600), tmp_path / "logs")
    fit_crosses(prepare_table(source_path, tmp_path), [(0, 1)], "id").save(tmp_path / "other")
    run_apply(source_path.parent, tmp_path / "out")
    for output_path in (tmp_path / "out", tmp_path / "out" / "more.parquet"):
        assert "a separate output directory" in run_apply(
            source_path, output_path, tmp_path / "other", exit_code=1
        )


def test_apply_failure_leaves_existing_files_unchanged(tmp_path, run_apply):
    source_path = write_table(generate_click_log(20), tmp_path, "a.csv")
    output_path = tmp_path / "out.parquet"
    run_apply(source_path, output_path)
    original_bytes = output_path.read_bytes()
    source_path.write_text(source_path.read_text() + "p0,q0\n")
    assert "Row #22" in run_apply(source_path, output_path, exit_code=1)
    assert "overlap" in run_apply(output_path, output_path, exit_code=1)
    assert "must end in .parquet" in run_apply(source_path, tmp_path / "out.csv", exit_code=1)
    assert output_path.read_bytes() == original_bytes
    assert {path.name for path in tmp_path.iterdir()} == {"a.csv", "out.parquet"}


def test_apply_rejects_conflicting_column_types_for_single_file_output(tmp_path, run_apply):
    write_table(generate_click_log(5).with_columns(zip=870), tmp_path / "logs", "0.parquet")
    write_table(
        generate_click_log(5).with_columns(zip=pl.lit("0870")), tmp_path / "logs", "1.parquet"
    )
    assert "column 'zip'" in run_apply(tmp_path / "logs", tmp_path / "out.parquet", exit_code=1)


def test_apply_accepts_added_columns_and_widened_types(tmp_path, run_apply):
    old_part = (
        generate_click_log(5).drop("site").with_columns(n=pl.lit(1, pl.Int32), note=None).to_arrow()
    )
    new_part = generate_click_log(5, seed=1).with_columns(
        n=pl.Series([2**40, None] * 2 + [3]), note=pl.lit("a")
    )
    write_table(new_part, tmp_path / "logs" / "dt=2", "a.parquet")
    (tmp_path / "logs" / "dt=1").mkdir()
    (tmp_path / "logs" / "dt=1" / "empty.csv").touch()
    non_nullable_schema = pa.schema(
        [field.with_nullable(field.name == "note") for field in old_part.schema]
    )
    pq.write_table(old_part.cast(non_nullable_schema), tmp_path / "logs" / "dt=1" / "a.parquet")
    combined_rows = pl.concat([pl.DataFrame(old_part), new_part], how="diagonal_relaxed")
    expected_rows = CrossSpec.load(STORED_SPEC).transform(combined_rows)

    assert "'site' counts as missing" in run_apply(tmp_path / "logs", tmp_path / "all.parquet")
    rows = pl.read_parquet(tmp_path / "all.parquet")
    assert rows.drop("dt").equals(expected_rows)
    assert rows["dt"].to_list() == ["1"] * 5 + ["2"] * 5
    run_apply(tmp_path / "logs", tmp_path / "out")
    id_columns = [
        pl.read_parquet(tmp_path / f"out/dt={day}/a.parquet")["site_x_ad"] for day in (1, 2)
    ]
    assert pl.concat(id_columns).equals(expected_rows["site_x_ad"])

    write_table(new_part.drop("ad"), tmp_path / "logs" / "dt=3", "a.parquet")
    assert "dt=3/a.parquet has no column 'ad'" in run_apply(
        tmp_path / "logs", tmp_path / "out", exit_code=1
    )


def test_apply_parses_decimal_commas_only_in_feature_columns(tmp_path, run_apply):
    table = generate_click_log(50).with_columns(tags=pl.lit("1,2"))
    table.write_csv(tmp_path / "a.csv", separator=";", decimal_comma=True)
    run_apply(tmp_path / "a.csv", tmp_path / "out.parquet")
    expected_features = CrossSpec.load(STORED_SPEC).cross_columns(table).with_columns(table["tags"])
    assert (
        pl.read_parquet(tmp_path / "out.parquet")
        .select(expected_features.columns)
        .equals(expected_features)
    )


def test_apply_encodes_binary_uuids_as_their_text(tmp_path, run_apply):
    table = generate_click_log(600).select("site", "ad", "y")
    uuids = [uuid.uuid5(uuid.NAMESPACE_OID, site) for site in table["site"]]
    uuid_bytes = pa.array([uuid_value.bytes for uuid_value in uuids], pa.binary(16))
    binary_table = table.to_arrow().set_column(0, "site", uuid_bytes)
    pq.write_table(binary_table, tmp_path / "in")
    spec = fit_crosses(prepare_table(tmp_path / "in", tmp_path), [(0, 1)], "id")
    spec.save(tmp_path / "spec")
    expected_features = spec.cross_columns(table.with_columns(site=pl.Series(map(str, uuids))))
    assert expected_features.n_unique() > 10
    run_apply(tmp_path / "in", tmp_path / "out.parquet", tmp_path / "spec")
    assert pl.read_parquet(tmp_path / "out.parquet", columns=expected_features.columns).equals(
        expected_features
    )
    assert pl.DataFrame(spec.transform(binary_table).select(expected_features.columns)).equals(
        expected_features
    )


def test_apply_preserves_leading_spaces_present_at_fit_time(tmp_path, run_apply):
    table = generate_click_log(600).select("site", " " + pl.col("ad").alias("ad"), "y")
    table.columns = ["site", "ad", "y"]
    spec = fit_crosses(prepare_table(table, tmp_path), [(0, 1)], "id")
    spec.save(tmp_path / "spec")
    (tmp_path / "a.csv").write_text("site, ad, y\n" + table.write_csv(include_header=False))
    run_apply(tmp_path / "a.csv", tmp_path / "out.parquet", tmp_path / "spec")
    assert pl.read_parquet(tmp_path / "out.parquet")[:, -1].equals(spec.transform(table)[:, -1])


def test_apply_passes_through_int96_timestamps_and_uncommon_types(tmp_path, run_apply):
    max_timestamp, table = (
        dt.datetime(9999, 12, 31, tzinfo=dt.UTC),
        generate_click_log(1).to_arrow(),
    )
    extra_columns = {
        "until": max_timestamp,
        "nested": {"n": 1, "times": [max_timestamp]},
        "wide": Decimal(10**50),
    }
    for column_name, column_value in extra_columns.items():
        table = table.append_column(column_name, pa.array([column_value]))
    table = table.set_column(3, "site", table["site"].cast(pa.binary()))
    with pq.ParquetWriter(
        tmp_path / "a", table.schema, use_deprecated_int96_timestamps=True, store_schema=False
    ) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"org.apache.spark.sql.parquet.row.metadata": "{}"})
    run_apply(tmp_path / "a", tmp_path / "out.parquet")
    [row] = pq.read_table(tmp_path / "out.parquet").to_pylist()
    expected_ids = CrossSpec.load(STORED_SPEC).cross_columns(generate_click_log(1)).to_dicts()[0]
    assert row == table.to_pylist()[0] | expected_ids
    assert not any(
        b"spark" in metadata_key
        for metadata_key in pq.read_metadata(tmp_path / "out.parquet").metadata
    )


@pytest.mark.parametrize("partition", ["dt=2024-03-01", "site=site1", ""])
def test_apply_replaces_output_of_partition_rewritten_by_athena(tmp_path, run_apply, partition):
    name_template = "2024070{}_144951_00037_v74wa_1ad6"
    part_path = write_table(
        generate_click_log(5), tmp_path / "logs" / partition, name_template.format(1)
    )
    run_apply(tmp_path / "logs", tmp_path / "out")
    part_path.rename(part_path.with_name(name_template.format(2)))
    stdout = run_apply(tmp_path / "logs", tmp_path / "out")
    assert f"Removed {tmp_path / 'out' / partition / name_template.format(1)}.parquet" in stdout
    assert [file.stem for file in (tmp_path / "out").rglob("*.parquet")] == [
        name_template.format(2)
    ]


@pytest.mark.parametrize("partition", ["dt=2024-03-01", ""])
def test_apply_preserves_outputs_of_another_source(tmp_path, run_apply, partition):
    for day, file_name in enumerate(["part-a.csv", "part-b.csv", "part-a.csv"]):
        write_table(generate_click_log(5 + day), tmp_path / f"day{day}" / partition, file_name)
    run_apply(tmp_path / "day0", tmp_path / "out")
    stdout = run_apply(tmp_path / "day1", tmp_path / "out")
    assert "Preserved the outputs of a different input" in stdout
    assert "another directory" in run_apply(tmp_path / "day2", tmp_path / "out", exit_code=1)
    assert len(pl.read_parquet(tmp_path / "out")) == 11


@pytest.mark.parametrize("file_kind", ["log", "text", "damaged", "transformed", "edited"])
def test_apply_never_overwrites_or_deletes_unmanaged_file(tmp_path, run_apply, file_kind):
    source_path = write_table(generate_click_log(5), tmp_path / "logs", "part-0.csv")
    unmanaged_file = tmp_path / "out/part-0.parquet"
    run_apply(source_path.parent, unmanaged_file.parent)
    {
        "log": lambda: generate_click_log(5).write_parquet(unmanaged_file),
        "text": lambda: unmanaged_file.write_text("notes"),
        "damaged": lambda: unmanaged_file.write_bytes(unmanaged_file.read_bytes()[:-9]),
        "transformed": lambda: pq.write_table(
            CrossSpec.load(STORED_SPEC).transform(generate_click_log(5).to_arrow()), unmanaged_file
        ),
        "edited": lambda: pq.write_table(pq.ParquetFile(unmanaged_file).read()[:2], unmanaged_file),
    }[file_kind]()
    original_bytes = unmanaged_file.read_bytes()
    for output_path in (unmanaged_file, unmanaged_file.parent):
        assert "not written by featurelab" in run_apply(
            source_path.parent, output_path, exit_code=1
        )
    source_path.rename(source_path.with_name("part-1.csv"))
    run_apply(source_path.parent, unmanaged_file.parent)
    assert unmanaged_file.read_bytes() == original_bytes


def test_apply_reports_empty_and_unparsable_columns(tmp_path, run_apply):
    write_table(generate_click_log(200), tmp_path / "logs", "0.parquet")
    assert "Column" not in run_apply(tmp_path / "logs", tmp_path / "out.parquet")
    invalid_rows = (
        generate_click_log(30).with_columns(site=None, price=pl.lit("$5"), r=None).cast(pl.String)
    )
    write_table(invalid_rows, tmp_path / "logs", "1.parquet")
    stdout = " ".join(run_apply(tmp_path / "logs", tmp_path / "all" / "out").split())
    assert "Column 'site' is 100% empty in " in stdout
    assert "Column 'price' is unreadable in 30 rows" in stdout
    assert "Column 'ad'" not in stdout


DATE_VOCABULARY = pl.DataFrame(
    {"value": ["2024-03-01"], "code": [2]}, {"value": pl.String, "code": pl.Int32}
)


@pytest.mark.parametrize(
    ("day_field", "future_value", "invalid_values"),
    [
        (
            Bucketize.from_column("t", (1.7e9,)),
            1.8e9,
            [dt.datetime(2024, 3, 1), 1.7e12, 1.7e6, None],
        ),
        (
            create_category("t", DATE_VOCABULARY, "^([^ T]+)"),
            "2025-01-01 10:00",
            ["01/03/2024", 1.7e9, None],
        ),
    ],
)
def test_drift_counter_warns_on_invalid_but_not_future_day_values(
    day_field, future_value, invalid_values
):
    def collect_warnings(value):
        fold_node = FoldByCode(inputs=(day_field,), by="day", folds=(0,) * day_field.size)
        lookup_table = LookupTable.create_empty(1)
        rate_lookup = FoldLookup(
            inputs=(day_field, fold_node), table=lookup_table, encoding="rate", edges=()
        )
        drift_counter = DriftCounter(
            CrossSpec([Feature("rate", rate_lookup)], {}, unseen_shares={"columns": {}})
        )
        rows = pl.DataFrame({"t": [value]})
        drift_counter.add_batch(
            STORED_SPEC, rows.to_arrow(), [encode_values(day_field, rows["t"])], pl.DataFrame()
        )
        return drift_counter.list_warnings()

    assert not collect_warnings(future_value)
    for value in invalid_values:
        assert "Column 't'" in collect_warnings(value)[0]


@pytest.mark.parametrize("near_duplicate", [" site1", "Site1", "site1."])
def test_apply_reports_near_duplicate_of_known_value(tmp_path, run_apply, near_duplicate):
    table = pl.concat(
        [generate_click_log(50), generate_click_log(1).with_columns(site=pl.lit(near_duplicate))]
    )
    stdout = run_apply(write_table(table, tmp_path), tmp_path / "out.parquet")
    assert f"Column 'site' has '{near_duplicate}' as well as 'site1'" in stdout


@pytest.mark.slow
def test_apply_output_round_trips_through_spark(tmp_path, run_apply, monkeypatch):
    from pyspark.sql import SparkSession

    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    spark_settings = {
        "spark.ui.enabled": False,
        "spark.driver.host": "127.0.0.1",
        "spark.sql.warehouse.dir": str(tmp_path / "warehouse"),
        "spark.sql.session.timeZone": "Asia/Tokyo",
    }
    extra_expressions = [
        "timestamp'9999-12-31 01:02:03.456789' AS until",
        "timestamp_ntz'2024-03-01 10:00:00' AS local",
        "named_struct('at', array(timestamp'3000-01-01')) AS nested",
        "map('k', timestamp'2024-03-01') AS keyed",
        "date'2024-03-01' AS day",
        "cast(1.5 AS decimal(9, 2)) AS cost",
    ]
    notes = ['5" pad', 'a\\b,"c"', "\\N", "C:\\dir"] * 5
    table = generate_click_log(20).with_columns(note=pl.Series(notes))
    with SparkSession.builder.master("local[1]").config(map=spark_settings).getOrCreate() as spark:
        spark_frame = spark.read.parquet(str(write_table(table, tmp_path)))
        spark_frame.write.csv(str(tmp_path / "text"), header=True)
        spark_frame.selectExpr("*", *extra_expressions).write.parquet(str(tmp_path / "logs"))
        run_apply(tmp_path / "logs", tmp_path / "crossed")
        input_frame, output_frame = (
            spark.read.parquet(str(tmp_path / directory_name))
            for directory_name in ("logs", "crossed")
        )
        assert output_frame.columns == input_frame.columns + list(CrossSpec.load(STORED_SPEC).sizes)
        assert output_frame.select(input_frame.columns).dtypes == input_frame.dtypes
        assert (
            output_frame.select(input_frame.columns).toJSON().collect()
            == input_frame.toJSON().collect()
        )
    run_apply(tmp_path / "text", tmp_path / "text.parquet")
    assert pl.read_parquet(tmp_path / "text.parquet")["note"].to_list() == notes
