"""Test leak detection for snapshot columns, and the derivation of list membership features."""

from collections import defaultdict

import numpy as np
import polars as pl
import pytest
from support import prepare_table

from featurelab import CrossFinder, FeaturelabError

ROW_COUNT, USER_COUNT, ITEM_COUNT = 8000, 150, 200
RNG = np.random.default_rng(0)
LOG = pl.DataFrame(
    {
        "at": 1_709_251_200 + np.sort(RNG.integers(20 * 86_400, size=ROW_COUNT)),
        "user": [f"u{user}" for user in RNG.integers(USER_COUNT, size=ROW_COUNT)],
        "item": [f"i{item}" for item in RNG.integers(ITEM_COUNT, size=ROW_COUNT)],
        "y": (RNG.random(ROW_COUNT) < 0.2).astype(int),
    }
)


def join_snapshot(length, keys=("user",), source=LOG, label=1):
    """Return `LOG` with a snapshot list column `seen`, joined on `keys`.

    Each list contains the last `length` items of its key in `source` whose label equals `label`.
    """
    day_expression = (pl.col("at") // 86_400).alias("day")
    snapshot = (
        source.with_columns(day_expression)
        .filter(y=label)
        .group_by(keys)
        .agg(seen=pl.col("item").tail(length))
    )
    return (
        LOG.with_columns(day_expression)
        .join(snapshot, keys, "left", maintain_order="left")
        .drop("day")
    )


@pytest.mark.parametrize(
    ("table", "settings"),
    [
        (join_snapshot(10), {"time": "at"}),
        (join_snapshot(2), {"time": "at"}),
        (join_snapshot(1000), {"time": "at"}),
        (join_snapshot(10, ("user", "day")), {"time": "at"}),
        (join_snapshot(10, source=LOG[:6000]), {"time": "at"}),
        (join_snapshot(10)[:6000], {"time": "at"}),
        (join_snapshot(5).drop("at").sample(fraction=1, shuffle=True, seed=0), {}),
        (join_snapshot(10, label=0), {"time": "at"}),
        (join_snapshot(1000, label=0), {"time": "at"}),
        (join_snapshot(30, label=0).drop("at").sample(fraction=1, shuffle=True, seed=0), {}),
    ],
    ids=[
        "last",
        "short",
        "all",
        "daily",
        "within_log",
        "after_log",
        "untimed",
        "last_negatives",
        "all_negatives",
        "untimed_negatives",
    ],
)
def test_snapshot_list_raises(tmp_path, table, settings):
    with pytest.raises(FeaturelabError, match=r"^column 'seen' leaks the label"):
        prepare_table(table, tmp_path, **settings)


def test_allowed_snapshot_list_passes(tmp_path):
    dataset = prepare_table(join_snapshot(10), tmp_path, time="at", allow_leaks="seen")
    assert "item_in_seen" in dataset.feature_names


def simulate_leak_free_log(update_list, member_rate, other_rate, update_label=True):
    """Return a log whose label rate is `member_rate` for items in the list, else `other_rate`.

    After each row whose label is `update_label`, `update_list` returns the user's new list.
    """
    rng = np.random.default_rng(1)
    items_by_user = defaultdict(
        lambda: [f"i{item_id}" for item_id in rng.permutation(ITEM_COUNT)[:15]]
    )
    rows = []
    for event_time, user_id, item_id, _ in LOG.iter_rows():
        seen_items = items_by_user[user_id]
        if seen_items and rng.random() < 0.2:
            item_id = seen_items[rng.integers(len(seen_items))]
        label = rng.random() < (member_rate if item_id in seen_items else other_rate)
        rows.append((event_time, user_id, item_id, int(label), seen_items))
        if label == update_label:
            items_by_user[user_id] = update_list(seen_items, item_id)
    return pl.DataFrame(rows, [*LOG.columns, "seen"], orient="row")


@pytest.mark.parametrize(
    "update_list",
    [
        lambda seen_items, item: seen_items,
        lambda seen_items, item: [*seen_items, item][-15:],
        lambda seen_items, item: [member for member in seen_items if member != item],
    ],
    ids=["before_log", "point_in_time", "cart"],
)
@pytest.mark.parametrize("label_rates", [(0.85, 0.1), (0.3, 0.02), (0, 0.3)])
def test_leak_free_membership_effect_passes(tmp_path, update_list, label_rates):
    dataset = prepare_table(simulate_leak_free_log(update_list, *label_rates), tmp_path, time="at")
    assert "item_in_seen" in dataset.feature_names


def test_point_in_time_list_of_negatives_passes(tmp_path):
    log = simulate_leak_free_log(
        lambda seen_items, item: [*seen_items, item][-15:], 0.85, 0.2, update_label=False
    )
    assert "item_in_seen" in prepare_table(log, tmp_path, time="at").feature_names


@pytest.mark.parametrize("has_only_members", [False, True])
def test_snapshot_check_does_not_treat_row_order_as_time(tmp_path, has_only_members):
    rng = np.random.default_rng(5)
    favorite_items = np.array([rng.permutation(40)[:5] for _ in range(400)])
    user_ids, item_ids = rng.integers(400, size=ROW_COUNT), rng.integers(40, size=ROW_COUNT)
    is_home = np.arange(ROW_COUNT) >= 0.4 * ROW_COUNT * (2 - has_only_members)
    if has_only_members:
        item_ids = np.where(is_home, favorite_items[user_ids, item_ids % 5], item_ids)
    is_member = (favorite_items[user_ids] == item_ids[:, None]).any(axis=1)
    table = pl.DataFrame(
        {
            "item_id": item_ids,
            "items": favorite_items[user_ids].tolist(),
            "is_home": is_home,
            "y": rng.logistic(size=ROW_COUNT) < is_member * np.where(is_home, 2.8, 0.7) - 2,
        }
    )
    assert "item_id_in_items" in prepare_table(table, tmp_path).feature_names


def test_membership_is_derived_within_one_domain(tmp_path):
    rng = np.random.default_rng(2)
    tag_lists = [rng.permutation(68)[:3].tolist() for _ in range(ROW_COUNT)]
    topic_ids = rng.integers(40, size=ROW_COUNT)
    is_member = np.array(
        [topic_id in row_tags for topic_id, row_tags in zip(topic_ids, tag_lists, strict=True)]
    )
    table = pl.DataFrame(
        {
            "tags": tag_lists,
            "onehot_feat2": rng.integers(50, size=ROW_COUNT),
            "slot": rng.integers(68, size=ROW_COUNT),
            "favorite_tag": rng.integers(30, size=ROW_COUNT),
            "topic": topic_ids,
            "y": rng.random(ROW_COUNT) < 0.2 + 0.3 * is_member,
        }
    )
    dataset = prepare_table(table, tmp_path)
    assert set(dataset.feature_names[dataset.model_input_count :]) == {
        "favorite_tag_in_tags",
        "topic_in_tags",
    }


def test_selected_feature_that_determines_the_label_raises():
    rng = np.random.default_rng(3)
    slot_ids, labels = rng.integers(4, size=2000), rng.integers(2, size=2000)
    table = pl.DataFrame({"slot_id": slot_ids, "next_slot_id": (slot_ids + labels) % 4})
    with pytest.raises(FeaturelabError, match="'slot_id' and 'next_slot_id' leak the label"):
        CrossFinder(detector="screen").fit(table, labels)
    finder = CrossFinder(detector="screen", allow_leaks=["next_slot_id"]).fit(table, labels)
    assert finder.spec_.columns == ["slot_id", "next_slot_id"]


def test_selected_cross_with_scalar_snapshot_raises():
    rng = np.random.default_rng(4)
    log = pl.DataFrame(
        {
            "user": rng.integers(1500, size=6000),
            "item_id": rng.integers(20, size=6000),
            "y": rng.random(6000) < 0.3,
        }
    )
    last_clicked_item = pl.col("item_id").filter("y").last().over("user")
    table = log.select("item_id", last_clicked_id=last_clicked_item)
    with pytest.raises(FeaturelabError, match=r"'last_clicked_id' leak the label.*snapshot"):
        CrossFinder(detector="screen").fit(table, log["y"])


def test_selected_cross_with_delimited_snapshot_raises():
    rng = np.random.default_rng(6)
    item_names = [f"sku-{item_id}" for item_id in rng.integers(12, size=6000)]
    log = pl.DataFrame(
        {"user": rng.integers(1000, size=6000), "item": item_names, "y": LOG["y"][:6000]}
    )
    last_clicks = pl.col("item").filter(y=1).tail(2).str.join(", ").over("user")
    with pytest.raises(FeaturelabError, match=r"'clicked' and 'item' leak the label.*snapshot"):
        CrossFinder(detector="screen").fit(log.select("item", clicked=last_clicks), log["y"])
