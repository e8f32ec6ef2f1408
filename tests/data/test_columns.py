from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import generate_click_log, prepare_table, write_table

from featurelab import FeaturelabError
from featurelab.data.inference import fit_field, is_numeric
from featurelab.settings import Settings
from featurelab.spec.near_duplicates import describe_near_duplicates
from featurelab.spec.ops import Bucketize, Categorize

TABLE = generate_click_log(600).select("site", "ad", "price", "y")


def get_field_types(dataset):
    return {field.column: type(field) for field in dataset.features}


def create_value_counts(count_by_value):
    return pl.DataFrame({"value": list(count_by_value), "count": list(count_by_value.values())})


def test_partition_key_is_a_feature_and_date_key_is_excluded(tmp_path):
    log_directory = tmp_path / "owner=me" / "logs"
    for (site,), rows in TABLE.group_by("site"):
        write_table(rows.drop("site"), log_directory / "dt=2024-03-01" / f"site={site}")
    dataset = prepare_table(log_directory, tmp_path)
    assert dataset.feature_names == ["ad", "price", "site"]
    assert list(dataset.exclusion_reasons) == ["dt"]
    assert set(TABLE["site"]) <= set(dataset.features[2].list_labels())


@pytest.mark.parametrize("file_format", ["parquet", "named", "csv", "csv twice"])
def test_saved_index_column_is_excluded(tmp_path, file_format):
    frame, file = TABLE.to_pandas().sample(frac=1, random_state=0), tmp_path / "data"
    if file_format == "csv twice":
        frame = frame.reset_index(names="Unnamed: 0")
    frame.index.name = "row" if file_format == "named" else None
    (frame.to_csv if "csv" in file_format else frame.to_parquet)(file)
    dataset = prepare_table(file, tmp_path)
    assert dataset.feature_names == ["site", "ad", "price"]
    assert dataset.exclusion_reasons
    assert all("index" in reason for reason in dataset.exclusion_reasons.values())


def test_parquet_types_are_supported_or_excluded(tmp_path):
    def create_array(values, arrow_type):
        return pa.array(values * 300, arrow_type)

    supported_columns = {
        "wide": create_array([Decimal("1.25"), Decimal(0)], pa.decimal256(76, 38)),
        "narrow": create_array([Decimal("1.25"), None], pa.decimal32(5, 2)),
        "half": create_array([0.5, 1.5], pa.float32()).cast(pa.float16()),
        "impala": create_array(["café".encode(), None], pa.binary()),
        "char": create_array([b"de", b"fr"], pa.binary(2)),
        "uuid": create_array([b"\xff" * 16, None], pa.uuid()),
    }
    unsupported_columns = {
        "json": create_array(["{}", "[]"], pa.json_()),
        "blob": create_array([b"\xff\xfe", b"a"], pa.binary()),
        "wait": create_array([1, 2], pa.duration("s")),
    }
    pq.write_table(
        pa.table(TABLE.to_dict(as_series=False) | supported_columns | unsupported_columns),
        tmp_path / "data",
    )
    dataset = prepare_table(tmp_path / "data", tmp_path)
    assert set(dataset.exclusion_reasons) == set(unsupported_columns)
    assert [get_field_types(dataset)[column_name] for column_name in supported_columns] == [
        Bucketize
    ] * 3 + [Categorize] * 3
    assert "café" in dataset.features[dataset.feature_names.index("impala")].list_labels()


def test_parts_may_have_different_schemas(tmp_path):
    write_table(
        TABLE.cast({"y": pl.Int8}).with_columns(removed=1, n=None), tmp_path / "logs", "0.parquet"
    )
    write_table(TABLE.with_columns(n=2, new=pl.lit("a")), tmp_path / "logs", "1.parquet")
    dataset = prepare_table(tmp_path / "logs", tmp_path, allow_copies=True)
    assert dataset.feature_names == ["site", "ad", "price", "n", "new"]
    assert list(dataset.exclusion_reasons) == ["removed"]
    assert sum(dataset.row_counts.values()) == 1200


def test_part_without_label_column_raises(tmp_path):
    write_table(TABLE.cast({"y": pl.Int8}), tmp_path / "logs", "0.parquet")
    write_table(TABLE, tmp_path / "logs", "1.parquet")
    write_table(TABLE.drop("y"), tmp_path / "logs", "2.parquet")
    with pytest.raises(FeaturelabError, match=r"2\.parquet has no column 'y'"):
        prepare_table(tmp_path / "logs", tmp_path)


def test_oversized_value_raises_with_line_number_unless_dropped(tmp_path):
    table = TABLE.with_columns(note=pl.Series(["a\nb", 'x"' + "x" * 300_000] + ["c"] * 598))
    file = write_table(table, tmp_path, "a.csv")
    with pytest.raises(FeaturelabError, match=r"'note' of .*a\.csv .* line 4"):
        prepare_table(file, tmp_path / "a")
    assert sum(prepare_table(file, tmp_path / "b", drop="note").row_counts.values()) == 600


def test_is_numeric_distinguishes_id_suffixes_from_words():
    integer_counts = create_value_counts({str(integer_value): 1 for integer_value in range(50)})
    id_names = ["campaignid", "userid", "uid", "USERID", "adId", "jobid", "pubid", "orgid", "aid"]
    numeric_names = [
        "bid",
        "paid",
        "BID",
        "max_bid",
        "maxbid",
        "floorBid",
        "amountpaid",
        "is_valid",
    ]
    assert [
        column_name
        for column_name in id_names + numeric_names
        if is_numeric(column_name, integer_counts)
    ] == numeric_names
    assert is_numeric("rawbid", create_value_counts({"0.5": 1, "2": 1}))


@pytest.mark.parametrize(
    "count_by_value",
    [
        {"0": 300, "1": 300, "#DIV/0!": 200},
        {"1": 300, "2": 300, "oops": 3},
        {"0.5": 9, "1.5": 9, "error": 9},
        {"0.5 kg": 9, "1.5 kg": 9},
    ],
)
def test_fit_field_rejects_text_among_few_numeric_values(count_by_value):
    with pytest.raises(FeaturelabError, match=r"'x' contains .*--categorical"):
        fit_field("x", create_value_counts(count_by_value), Settings.build(data="d", label="y"))


def test_is_numeric_rejects_partly_numeric_categories():
    assert not is_numeric("size", create_value_counts({"1": 50, "2": 50, "3+": 50}))
    assert not is_numeric("hash", create_value_counts({"1234": 990, "a1": 1, "b2": 1, "c3": 1}))


def test_describe_near_duplicates_reports_unicode_variants():
    def get_warning(*values):
        value_counts = create_value_counts(dict(zip(values, (2, 1), strict=True)))
        return describe_near_duplicates(
            fit_field("x", value_counts, Settings.build(data="d", label="y"))
        )

    assert r"'cafe\u0301' as well as 'caf\xe9'" in get_warning("café", "cafe\u0301")
    assert get_warning("true", "FALSE") is get_warning("web", "tv") is None
