"""Test the detection of duplicate rows and of columns that leak the label."""

import numpy as np
import polars as pl
import pytest
from support import generate_click_log, prepare_table, write_table

from featurelab.errors import FeaturelabError

WIDE_LOG = generate_click_log(4000)
NARROW_LOG = generate_click_log(20_000).select("p", "site", "ad", "y")


def concat_and_shuffle(*tables):
    return pl.concat(tables).sample(fraction=1, shuffle=True, seed=0)


@pytest.mark.parametrize(
    ("table", "count_pattern"),
    [
        (concat_and_shuffle(*[WIDE_LOG] * 5), "16,000 of 20,000"),
        (concat_and_shuffle(WIDE_LOG, WIDE_LOG).with_row_index("line"), "4,000 of 8,000"),
        (concat_and_shuffle(WIDE_LOG, WIDE_LOG[:2500]), "2,50[0-9] of 6,500"),
        (concat_and_shuffle(*[NARROW_LOG[:600]] * 3), "1,200 of 1,800"),
        (
            concat_and_shuffle(WIDE_LOG, *[WIDE_LOG.filter(y=1)] * 2),
            "[0-9,]+ of",
        ),  # positives oversampled
        (concat_and_shuffle(NARROW_LOG[:3000], *[NARROW_LOG[:3000].filter(y=1)] * 4), "[0-9,]+ of"),
        (
            concat_and_shuffle(
                WIDE_LOG, WIDE_LOG.filter(y=1).sample(3000, with_replacement=True, seed=0)
            ),
            "3,0.. of",
        ),
        (
            concat_and_shuffle(
                *(WIDE_LOG.with_columns(batch=batch_index) for batch_index in range(3))
            ),
            "8,0.. of 12,000",
        ),
        (
            concat_and_shuffle(
                *[
                    WIDE_LOG.with_row_index("line").with_columns(pl.col("line").shuffle(seed))
                    for seed in range(3)
                ]
            ),
            "8,0.. of 12,000",
        ),
    ],
)
def test_many_duplicates_raise_with_count_unless_allowed(tmp_path, table, count_pattern):
    with pytest.raises(FeaturelabError, match=f"{count_pattern}.* duplicates.*--allow-copies"):
        prepare_table(table, tmp_path / "rejected")
    assert sum(prepare_table(table, tmp_path, allow_copies=True).row_counts.values()) == len(table)


def test_few_duplicates_are_excluded_with_a_note(tmp_path):
    table = WIDE_LOG.unique(maintain_order=True)
    dataset = prepare_table(concat_and_shuffle(table, table[:200]), tmp_path)
    assert sum(dataset.row_counts.values()) == len(table)
    assert dataset.notes[0].startswith("Excluded 200 duplicate rows")


@pytest.mark.parametrize("table", [WIDE_LOG, NARROW_LOG, NARROW_LOG[:500]])
def test_test_file_that_duplicates_the_data_raises(tmp_path, table):
    with pytest.raises(FeaturelabError, match=r"duplicates.*--allow-copies"):
        prepare_table(table, tmp_path, test=write_table(table, tmp_path, "test.parquet"))


def test_training_split_excludes_duplicates_of_test_rows(tmp_path):
    test_table = pl.concat([generate_click_log(1000, seed=1), WIDE_LOG[:100]])
    dataset = prepare_table(
        WIDE_LOG, tmp_path, test=write_table(test_table, tmp_path, "test.parquet")
    )
    train_rows, test_rows = (
        dataset.read_raw_rows(split, dataset.raw_columns) for split in ("train", "test")
    )
    assert len(test_rows) == len(test_table)
    assert train_rows.join(test_rows, on=train_rows.columns).is_empty()


def test_distribution_shift_in_test_file_is_not_duplication(tmp_path):
    base_table, test_table = (
        generate_click_log(6000, seed=seed).select("user", "ad", "y") for seed in (0, 1)
    )
    skewed_table = pl.concat(
        [base_table, generate_click_log(20_000, seed=2).select(base_table.columns).filter(ad="ad1")]
    )
    dataset = prepare_table(
        skewed_table,
        tmp_path,
        test=write_table(test_table.filter(ad="ad1"), tmp_path, "test.parquet"),
    )
    assert dataset.notes == [
        "The rows are split at random, since no event time was found (see --time)."
    ]


def generate_returning_user_log(label_rate):
    """Return a log with `label_rate` whose features are functions of the user and the ad.

    Duplicate rows are therefore far more frequent than with independent columns.
    """
    rng = np.random.default_rng(0)
    user_ids, ad_ids = rng.integers(3000, size=30_000), rng.integers(5, size=30_000)
    columns = {
        f"{cardinality}_id": rng.integers(cardinality, size=3000)[user_ids]
        for cardinality in (30, 40, 50, 60)
    }
    row_label_rates = rng.beta(1, 1 / label_rate - 1, 3000)[user_ids]
    return pl.DataFrame(columns).with_columns(ad_id=ad_ids, y=rng.random(30_000) < row_label_rates)


@pytest.mark.parametrize(
    "table",
    [
        NARROW_LOG,
        NARROW_LOG[:500],
        NARROW_LOG.with_row_index("line"),
        NARROW_LOG.with_columns(y=(pl.col("site") < "site4") ^ (pl.col("ad") < "ad5")),
        generate_returning_user_log(0.3),
        generate_returning_user_log(0.01),
    ],
)
def test_naturally_repeated_rows_are_retained(tmp_path, table):
    assert sum(prepare_table(table, tmp_path).row_counts.values()) == len(table)


def generate_leaking_log(label_rate, leak_recall, leak_type):
    rng = np.random.default_rng(0)
    labels = rng.random(20_000) < label_rate
    is_leaked = (labels if label_rate <= 0.5 else ~labels) & (rng.random(len(labels)) < leak_recall)
    values_by_type = {
        "seconds": pl.Series(is_leaked * rng.exponential(30, len(labels))),
        "ids": pl.Series(
            [
                f"c{row_index}" if has_value else None
                for row_index, has_value in enumerate(is_leaked)
            ]
        ),
    }
    return generate_click_log(20_000).with_columns(y=labels, dwell=values_by_type[leak_type])


@pytest.mark.parametrize("leak_type", ["seconds", "ids"])
@pytest.mark.parametrize("leak_recall", [0.97, 0.5])
@pytest.mark.parametrize("label_rate", [0.005, 0.1, 0.5, 0.97])
def test_leaking_column_raises_with_its_name(tmp_path, label_rate, leak_recall, leak_type):
    with pytest.raises(FeaturelabError, match=r"^column 'dwell' leaks the label[^']*$"):
        prepare_table(generate_leaking_log(label_rate, leak_recall, leak_type), tmp_path)


def test_allow_leaks_retains_leaking_column(tmp_path):
    table = generate_leaking_log(0.1, 1, "seconds")
    assert "dwell" in prepare_table(table, tmp_path, allow_leaks="dwell").feature_names


def test_category_without_positives_is_not_a_leak(tmp_path):
    table = generate_click_log(20_000).with_columns(y=pl.col("y") * (pl.col("p") == "p0"))
    assert "p" in prepare_table(table, tmp_path).feature_names
