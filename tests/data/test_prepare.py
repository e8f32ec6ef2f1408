import datetime as dt

import numpy as np
import polars as pl
import pytest
from support import generate_click_log, prepare_table, write_table

from featurelab import FeaturelabError
from featurelab.data.splits import SPLITS
from featurelab.pipeline.arms import Arm
from featurelab.presets import PRESETS
from featurelab.spec.backends.polars import encode_values
from featurelab.spec.codes import FIRST, MISSING, UNSEEN
from featurelab.spec.ops import Bucketize, Categorize

ROW_COUNT = 600
TABLE = generate_click_log(ROW_COUNT)


def create_table_with_column(name, values):
    """Return TABLE with a column `name` that repeats `values` cyclically."""
    return TABLE.with_columns(pl.Series(name, (values * ROW_COUNT)[:ROW_COUNT], strict=False))


def get_field(dataset, name):
    return dataset.features[dataset.feature_names.index(name)]


def test_splits_partition_the_rows(tmp_path):
    dataset = prepare_table(TABLE.with_row_index("row_id"), tmp_path)
    assert dataset.row_counts == {"train": 420, "valid": 60, "promotion": 30, "test": 90}
    split_rows = [dataset.read_raw_rows(split, dataset.raw_columns) for split in SPLITS]
    assert sorted(pl.concat(split_rows)["row_id"].cast(int)) == list(range(ROW_COUNT))


def test_sample_setting_limits_row_count(tmp_path):
    assert sum(prepare_table(TABLE, tmp_path, sample=400).row_counts.values()) == 400


def test_fields_are_fitted_on_the_training_rows_only(tmp_path):
    test_path = write_table(
        TABLE.with_columns(site=pl.lit("new"), price=1e6), tmp_path, "test.parquet"
    )
    dataset = prepare_table(TABLE, tmp_path, test=test_path)
    assert (
        dataset.load_split("test").codes[:, dataset.feature_names.index("site")] == UNSEEN
    ).all()
    assert max(get_field(dataset, "price").edges) < 10


def test_csv_and_parquet_give_equal_codes(tmp_path):
    parquet_dataset = prepare_table(TABLE, tmp_path / "a")
    csv_dataset = prepare_table(write_table(TABLE, tmp_path, "a.csv"), tmp_path / "b")
    assert np.array_equal(
        parquet_dataset.load_split("train").codes, csv_dataset.load_split("train").codes
    )


@pytest.mark.parametrize(
    ("name", "values", "expected_type"),
    [
        ("x", ["1", "2.5", " ", "NA", "-3e2", "inf"], Bucketize),
        ("x", ["0870", "870"], Categorize),
        ("x", ["12345678901234567890", "1"], Categorize),
        ("user_id", [1, 2], Categorize),
        ("paid", [1, 2], Bucketize),
        ("x", ["10.0.0.1", "10.0.0.2"], Categorize),
        ("x", [True, False], Categorize),
        ("x", [None], Categorize),
    ],
)
def test_field_type_is_inferred(tmp_path, name, values, expected_type):
    assert isinstance(
        get_field(prepare_table(create_table_with_column(name, values), tmp_path), name),
        expected_type,
    )


def test_settings_override_inferred_field_types(tmp_path):
    table = create_table_with_column("user_id", [1, 2])
    dataset = prepare_table(table, tmp_path, categorical="price", numeric="user_id", drop="p,q")
    assert isinstance(get_field(dataset, "price"), Categorize)
    assert isinstance(get_field(dataset, "user_id"), Bucketize)
    assert not {"p", "q", "y"} & set(dataset.feature_names)


def test_similar_ids_and_missing_values_get_distinct_codes(tmp_path):
    id_values = [
        "0870",
        "870",
        "1e5",
        "100000",
        "16777216",
        "16777217",
        "NA",
        str(2**64),
        str(2**64 + 1),
    ]
    field = get_field(prepare_table(create_table_with_column("x", id_values), tmp_path), "x")
    assert sorted(encode_values(field, pl.Series(id_values))) == list(
        range(FIRST, FIRST + len(id_values))
    )
    assert encode_values(field, pl.Series([None, "", "other"])).to_list() == [
        MISSING,
        MISSING,
        UNSEEN,
    ]
    assert encode_values(field, pl.Series([870.0])).equals(
        encode_values(field, pl.Series(["870.0"]))
    )


def test_nested_column_is_excluded(tmp_path):
    dataset = prepare_table(create_table_with_column("tags", [[{"a": 1}], []]), tmp_path)
    assert "tags" in dataset.exclusion_reasons
    assert "tags" not in dataset.feature_names


@pytest.fixture(scope="module")
def expected_train_labels(tmp_path_factory):
    return prepare_table(TABLE, tmp_path_factory.mktemp("labels")).load_split("train").labels


@pytest.mark.parametrize(
    ("negative_value", "positive_value", "positive"),
    [
        ("no", "Yes", None),
        ("N", "Y", None),
        (False, True, None),
        (-1, 1, None),
        (0.0, 1.0, None),
        (" <=50K", " >50K", ">50K,>50K."),
    ],
)
def test_label_representations_give_equal_labels(
    tmp_path, expected_train_labels, negative_value, positive_value, positive
):
    table = TABLE.with_columns(
        y=pl.Series([positive_value if label else negative_value for label in TABLE["y"]])
    )
    labels = prepare_table(table, tmp_path, positive=positive).load_split("train").labels
    assert np.array_equal(labels, expected_train_labels)


@pytest.mark.parametrize(
    ("table", "settings", "expected_message"),
    [
        (create_table_with_column("y", ["a", "b", "c"]), {}, "'a', 'b', 'c'.*--positive"),
        (create_table_with_column("y", [-1, 0, 1]), {}, "--positive"),
        (
            create_table_with_column("y", [0, 1, None]),
            {},
            "missing in 200 rows, first in data row 3",
        ),
        (create_table_with_column("y", ["a", "a.", "b"]), {"positive": "a"}, "list both variants"),
        (TABLE, {"positive": "7"}, "matches no label"),
        (create_table_with_column("y", [0]), {}, "0 positive"),
        (TABLE, {"label": "clicked"}, "no column 'clicked'"),
        (TABLE, {"numeric": "site"}, "'site0', which is not a number"),
        (TABLE.select("site", "y"), {}, "nothing to cross"),
        (TABLE.with_columns(paid=pl.col("y") * 9.99), {}, "'paid' leaks the label"),
        (create_table_with_column("x", ["1,5", "2,25"]), {}, "formatted numbers such as '1,5'"),
        (
            create_table_with_column("x", [*map(str, range(99)), "#REF!"]),
            {},
            "'#REF!', which is not a number",
        ),
        (create_table_with_column("w", [1, -1]), {"weight": "w"}, "'-1' in data row 2"),
        (create_table_with_column("x", ["a", "b" * 140_000]), {}, "'x'.*over 131,072 bytes"),
        (
            TABLE.with_columns(**{f"x{index}": pl.lit(1) for index in range(1000)}),
            {},
            "limit is 1,000",
        ),
        (
            create_table_with_column("t", ["01/02/2024", "02/03/2024", "03/04/2024"]),
            {"time": "t"},
            "ambiguous",
        ),
        (
            create_table_with_column("t", ["2024-01-01", "soon"]),
            {"time": "t"},
            "cannot read 'soon'",
        ),
        (create_table_with_column("t", ["2024-01-01"]), {"time": "t"}, "three different times"),
    ],
)
def test_invalid_data_raises_with_the_cause(tmp_path, table, settings, expected_message):
    with pytest.raises(FeaturelabError, match=expected_message):
        prepare_table(table, tmp_path, **settings)


@pytest.mark.parametrize(
    "format_time",
    [
        lambda time: time,
        dt.datetime.date,
        dt.datetime.isoformat,
        lambda time: time.isoformat() + "Z",
        lambda time: int(time.replace(tzinfo=dt.UTC).timestamp()),
        lambda time: int(time.replace(tzinfo=dt.UTC).timestamp()) * 1000,
        lambda time: time.strftime("%y%m%d%H"),
        lambda time: time.strftime("%Y%m%d"),
        lambda time: time.strftime("%d/%m/%Y"),
        lambda time: f"{time.month}/{time.day}/{time.year} {time:%H:%M}",
    ],
)
def test_time_split_is_chronological_in_every_format(tmp_path, format_time):
    times = [
        dt.datetime(2023, 12, 10, 5) + dt.timedelta(days=int(day_offset))
        for day_offset in np.arange(40) * 7 % 40
    ]
    dataset = prepare_table(
        create_table_with_column("t", list(map(format_time, times))), tmp_path, time="t"
    )
    first_day = (dt.date(2023, 12, 10) - dt.date(1970, 1, 1)).days
    days_by_split = {split: set(dataset.load_split(split).days - first_day) for split in SPLITS}
    assert days_by_split["train"] == set(range(28))
    assert days_by_split["valid"] | days_by_split["promotion"] == set(range(28, 34))
    assert days_by_split["test"] == set(range(34, 40))
    assert "t" not in dataset.feature_names


def test_criteo_preset_reads_the_original_layout(tmp_path):
    rng = np.random.default_rng(0)
    lines = [
        "\t".join(
            [
                str(row_index % 2),
                "",
                *map(str, rng.integers(-2, 9, 12)),
                *["00012345"] * 25,
                "12e34567",
            ]
        )
        for row_index in range(200)
    ]
    (tmp_path / "train.txt").write_text("\n".join(lines))
    dataset = prepare_table(tmp_path / "train.txt", tmp_path, preset="criteo", label=None)
    assert dataset.feature_names == PRESETS["criteo"].column_names[1:]
    assert sum(dataset.row_counts.values()) == 200
    assert get_field(dataset, "I2").edges[0] == -2
    assert get_field(dataset, "C26").list_labels()[FIRST:] == ["12e34567"]


def test_avazu_preset_drops_the_id_and_keeps_the_hour_of_day(tmp_path):
    columns = {column_name: ["1005"] * 1000 for column_name in PRESETS["avazu"].categorical}
    hour_values = ["14102100", "14102200", "14102223", "14102323"] * 250
    row_ids = [str(2**63 + row_index) for row_index in range(1000)]
    table = pl.DataFrame(
        {"id": row_ids, "click": [0, 0, 1, 1, 1] * 200} | columns | {"hour": hour_values}
    )
    dataset = prepare_table(
        write_table(table, tmp_path, "train.csv"), tmp_path, preset="avazu", label=None
    )
    assert "id" not in dataset.feature_names
    assert sorted(get_field(dataset, "hour").list_labels()[FIRST:]) == ["00", "23"]


@pytest.mark.parametrize("slot_count", [2, 3, 4])
def test_sample_covers_periodic_rows_uniformly(tmp_path, slot_count):
    table = generate_click_log(2400).with_columns(
        slot=np.arange(2400) % slot_count, t=np.arange(2400) // slot_count
    )
    dataset = prepare_table(table, tmp_path, time="t")
    row_limit = dataset.row_counts["train"] // slot_count
    sampled_rows = dataset.load_split("train", row_limit)
    slot_row_counts = np.bincount(sampled_rows.codes[:, dataset.feature_names.index("slot")])[
        FIRST:
    ]
    assert slot_row_counts / row_limit == pytest.approx([1 / slot_count] * slot_count, abs=0.06)
    examples = Arm(dataset).load_examples("train", row_limit)
    assert np.array_equal(examples.labels, sampled_rows.labels)
    assert np.array_equal(examples.codes[:, 0], sampled_rows.codes[:, 0])


def test_invalid_number_outside_training_rows_raises(tmp_path):
    price_text = pl.col("price").cast(pl.String)
    table = generate_click_log(2000).with_columns(
        t=np.datetime64("2024-01-01") + np.arange(2000) // 100
    )
    corrupted_price = (
        pl.when(pl.int_range(pl.len()) >= 1900).then("$" + price_text).otherwise(price_text)
    )
    with pytest.raises(FeaturelabError, match=r"numeric column 'price' contains '\$"):
        prepare_table(table.with_columns(price=corrupted_price), tmp_path, time="t")


def test_empty_partition_is_reported_in_notes(tmp_path):
    for day, row_count in ((1, 500), (2, 500), (3, 0)):
        write_table(
            generate_click_log(500, seed=day).head(row_count),
            tmp_path / "log" / f"dt=2024-03-0{day}",
            "a.csv",
        )
    assert prepare_table(tmp_path / "log", tmp_path, split="random").notes == [
        "The rows are split at random.",
        "The partition of 2024-03-03 has no rows.",
    ]


def test_columns_setting_restricts_features(tmp_path):
    dataset = prepare_table(TABLE, tmp_path, columns="price,site,ad", gain_by="p")
    assert dataset.feature_names == ["site", "ad", "price"]


def test_columns_setting_rejects_unknown_column(tmp_path):
    with pytest.raises(FeaturelabError, match="'sight'"):
        prepare_table(TABLE, tmp_path, columns="sight,ad")


def test_positive_accepts_numeric_comparison(tmp_path):
    table = create_table_with_column("y", [1.0, 2.5, 4.0, 4.5, 10.0, 3.0])
    dataset = prepare_table(table, tmp_path, positive=">=4")
    expected_labels = (table["y"] >= 4).gather(dataset.read_row_indices("train"))
    assert dataset.load_split("train").labels.tolist() == expected_labels.to_list()


def test_positive_comparison_rejects_text_label(tmp_path):
    table = create_table_with_column("y", ["1.0", "2.5", "4.0", "4.5", "10.0", "good"])
    with pytest.raises(FeaturelabError, match=r"requires a numeric label.*'good'"):
        prepare_table(table, tmp_path, positive=">=4")


@pytest.mark.parametrize("group", [None, "user"])
@pytest.mark.parametrize("seed", range(4))
def test_split_is_stratified_for_a_rare_label(tmp_path, seed, group):
    table = generate_click_log(3000)
    is_first_user_row = pl.col("user").is_first_distinct()
    table = table.with_columns(y=is_first_user_row & (is_first_user_row.cum_sum() <= 10))
    dataset = prepare_table(table, tmp_path, seed=seed, group=group)
    assert [dataset.load_split(split_name).labels.sum() for split_name in dataset.row_counts] == [
        4,
        2,
        2,
        2,
    ]


@pytest.mark.parametrize("group_sizes", [[100] * 4, [100] * 8, [400, 300] + [30] * 18])
def test_every_split_gets_a_group_when_groups_are_few(tmp_path, group_sizes):
    table = generate_click_log(sum(group_sizes)).with_columns(
        shop=np.arange(len(group_sizes)).repeat(group_sizes)
    )
    for seed in range(3):
        dataset = prepare_table(table, tmp_path / str(seed), group="shop", seed=seed)
        group_counts = [
            dataset.read_raw_rows(split, ["shop"]).n_unique() for split in dataset.row_counts
        ]
        assert min(group_counts) > 0
        assert sum(group_counts) == len(group_sizes)


def test_too_few_groups_raise(tmp_path):
    with pytest.raises(FeaturelabError, match=r"at least 4 groups .* have 3"):
        prepare_table(
            generate_click_log(900).with_columns(shop=np.arange(900) % 3), tmp_path, group="shop"
        )
