"""Spec factories and log generators shared by several test files."""

from dataclasses import replace

import numpy as np
import polars as pl
from fitting import add_windows, fit_crosses
from support import STORED_SPEC, prepare_table

from featurelab import CrossSpec
from featurelab.features.refresh import NewRows, refresh_keys
from featurelab.features.spec_builder import create_samples, measure_unseen_fractions
from featurelab.metrics import sigmoid
from featurelab.selection.space import CrossSpace
from featurelab.spec.feature import Feature
from featurelab.spec.lists import POOL_NAMES
from featurelab.spec.ops import IdLookup, LookupTable
from featurelab.spec.state.aggregations import Count, Rate, Recency
from featurelab.spec.state.calendar import Calendar
from featurelab.spec.state.completeness import CheckOptions
from featurelab.spec.state.reader import read_log
from featurelab.spec.state.refresh import refresh_state


def create_id_feature(name, nodes, keys):
    """Return a lookup feature that maps `keys` to consecutive ids, starting at 1.

    Each key contains one code per node in `nodes`.
    """
    keys = np.array(keys, np.int32)
    lookup_table = LookupTable(keys, np.arange(1, len(keys) + 1, dtype=np.int32)[:, None])
    return Feature(name, IdLookup(inputs=tuple(nodes), table=lookup_table, id_count=len(keys) + 1))


def create_code_feature(name, field):
    """Return a lookup whose output is the code of `field`."""
    return create_id_feature(name, [field], np.arange(1, field.size)[:, None])


def create_spec(features, rows=None, **source):
    """Return a spec that can be saved, with samples from the string columns of `rows`, if given."""
    spec = CrossSpec(features, CrossSpec.load(STORED_SPEC).source | source)
    samples = [] if rows is None else create_samples(spec, rows)
    if rows is None:
        rows = pl.DataFrame(schema=dict.fromkeys(spec.columns, pl.String)).clear(1)
    unseen_fractions = measure_unseen_fractions(spec, spec.encode_fields(rows))
    return replace(spec, samples=samples, unseen_shares=unseen_fractions)


def fit_grouped_spec(directory, table, group):
    """Fit a rate encoding of site × ad, with folds assigned by the column `group`."""
    return fit_crosses(prepare_table(table, directory, group=group), [(3, 4)], "rate")


START = 1_709_856_000  # 8 March 2024 in UTC; US daylight saving time starts two days later


def generate_timed_log(rows=3000, days=12, seed=0):
    """Return a log sorted by time, whose label depends only on `ad`.

    Each ad occurs within a 3-day window.
    """
    rng = np.random.default_rng(seed)
    times = np.sort(rng.integers(days * 86_400, size=rows))
    ad_ids = times // 8640 + rng.integers(30, size=rows)
    ad_effects = np.random.default_rng(99).normal(0, 1.5, ad_ids.max() + 1)
    return pl.DataFrame(
        {
            "t": START + times,
            "ad": pl.Series([f"ad{ad_id}" for ad_id in ad_ids]).set(
                pl.Series(ad_ids % 37 == 0), None
            ),
            "user_id": rng.integers(40, size=rows),
            "new": rng.random(rows) < 0.5,
            "price": rng.normal(size=rows).round(2),
            "y": (rng.random(rows) < sigmoid(ad_effects[ad_ids] - 0.5)).astype(int),
        }
    )


def fit_history_spec(directory, log, period=86_400, skip_hours=0, zone="UTC", **settings):
    """Return a stateless spec with an id cross and rate, recency and count history features.

    The horizons are 2 to 4 days, and `period` is in seconds.
    """
    periods_per_day = -(-86_400 // period)
    windows = [
        ((0,), Rate(horizon=4 * periods_per_day, prior_rate=0.4, prior_rows=5.0)),
        ((0,), Recency(horizon=2 * periods_per_day)),
        ((0, 1), Count(horizon=3 * periods_per_day)),
        ((1, 2, 3), Rate(horizon=2 * periods_per_day, prior_rate=0.4, prior_rows=2.0)),
    ]
    return fit_aggregation_spec(directory, log, windows, period, skip_hours, zone, **settings)


def fit_aggregation_spec(directory, log, windows, period, skip_hours=0, zone="UTC", **settings):
    """Return a stateless spec with an id cross and one history feature per item of `windows`.

    Each item is `(field_indices, aggregation)`.
    """
    dataset = prepare_table(log, directory, time="t", time_zone=zone, **settings)
    calendar = Calendar.from_first_time(log["t"].min(), period, skip_hours, zone, ())
    return add_windows(fit_crosses(dataset, [(1, 2)], "id"), dataset, calendar, windows)


def refresh_with_rows(spec, rows, now=4e9, tolerance=1):
    """Return `spec` with `rows` merged into its state. `now` is in epoch seconds."""
    return refresh_state(spec, read_log(spec, [rows]), CheckOptions(tolerance), now)


def generate_list_log(rows, words=tuple("abcdefghijkl"), seed=0, days=21):
    """Return a log with list columns, sorted by time.

    The label depends on group × tag, on device × hour, and on whether `seen` contains `item_id`.
    """
    rng, effect_rng = np.random.default_rng(seed), np.random.default_rng(99)
    times = START + np.sort(rng.integers(days * 86_400, size=rows))
    group_codes, device_codes, item_codes = (rng.integers(size, size=rows) for size in (5, 3, 30))
    tag_indices = [rng.permutation(len(words))[:size] for size in rng.integers(4, size=rows)]
    seen_items = [rng.permutation(30)[:size] for size in rng.integers(12, size=rows)]
    tag_effects = effect_rng.normal(0, 1, (5, len(words)))
    logits = np.array(
        [
            tag_effects[group_and_tags].sum()
            for group_and_tags in zip(group_codes, tag_indices, strict=True)
        ]
    )
    logits += 1.5 * np.array(
        [item_id in item_ids for item_id, item_ids in zip(item_codes, seen_items, strict=True)]
    )
    logits += effect_rng.normal(0, 0.8, (3, 4))[device_codes, times % 86_400 // 21_600] - 1
    return pl.DataFrame(
        {
            "group": [f"g{code}" for code in group_codes],
            "device": [f"d{code}" for code in device_codes],
            "item_id": item_codes,
            "tags": [[words[tag_index] for tag_index in row_tags] for row_tags in tag_indices],
            "seen": [item_ids.tolist() for item_ids in seen_items],
            "t": (times * 1000).astype("datetime64[ms]"),
            "joined": ((times - rng.integers(10**8, size=rows)) * 1000).astype("datetime64[ms]"),
            "y": (rng.random(rows) < sigmoid(logits)).astype(int),
            "truth": logits,
        }
    ).with_columns(pl.col("t", "joined").dt.replace_time_zone("UTC"))


def fit_list_spec(directory, log, zone="UTC", is_timed=False):
    """Return a refreshed spec that covers every derived column and every pooling.

    The pooled features are history features if `is_timed`, and lookup tables otherwise.
    """
    settings = {"time": "t"} if is_timed else {"split": "random"}
    dataset = prepare_table(log, directory, drop="truth", time_zone=zone, **settings)
    space = CrossSpace(dataset)

    def get_field_indices(*names):
        return space.get_default_fields([dataset.feature_names.index(name) for name in names])

    scalar_keys = [
        get_field_indices("device", "t_hour"),
        get_field_indices("t_weekday"),
        get_field_indices("joined_age" if is_timed else "joined_age_at_t"),
        get_field_indices("seen_length"),
        get_field_indices("item_id_in_seen"),
    ]
    list_keys = [
        get_field_indices("tags", "group"),
        get_field_indices("seen"),
        get_field_indices("tags", "t_hour", "device"),
    ]
    pooled_keys = list(zip(list_keys, POOL_NAMES, strict=True))
    if is_timed:
        rate_aggregation = Rate(horizon=90, prior_rate=0.4, prior_rows=5.0)
        windows = [(key, rate_aggregation, pooling) for key, pooling in pooled_keys]
        windows += [(scalar_keys[0], rate_aggregation), (list_keys[0], Count(horizon=40), "sum")]
        calendar = Calendar.from_first_time(int(dataset.load_times().min()), 86_400, 0, zone, ())
        spec = add_windows(fit_crosses(dataset, scalar_keys, "id"), dataset, calendar, windows)
        return refresh_with_rows(spec, log)
    spec = fit_crosses(dataset, scalar_keys, "id", pooled_keys)
    raw_rows, validation_split = (
        dataset.read_raw_rows("valid", spec.columns),
        dataset.load_split("valid"),
    )
    return refresh_keys(
        spec, NewRows(raw_rows, validation_split.labels, validation_split.weights, None)
    )[0]
