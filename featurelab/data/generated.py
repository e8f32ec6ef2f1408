"""A generated click log with planted crosses, for the demo."""

import numpy as np
import polars as pl

from featurelab.metrics import sigmoid

CARDINALITIES = {
    "site": 20,
    "advertiser": 15,
    "country": 12,
    "app": 25,
    "device": 3,
    "slot": 4,
    "weekday": 7,
    "browser": 6,
}
PLANTED_CROSSES = (("site", "advertiser"), ("country", "app"), ("device", "slot", "weekday"))


def generate_clicks(rows: int = 10_000, seed: int = 0, strength: float = 1) -> pl.DataFrame:
    """Return a synthetic click log with `rows` rows.

    Each column has a main effect. Each cross in `PLANTED_CROSSES` has a pure interaction effect,
    whose standard deviation in logits is `strength`.
    """
    rng = np.random.default_rng(seed)
    codes = {
        column_name: rng.integers(cardinality, size=rows)
        for column_name, cardinality in CARDINALITIES.items()
    }
    prices = rng.lognormal(size=rows).round(2)
    logits = -1.2 - 0.3 * np.log1p(prices)
    for column_name, cardinality in CARDINALITIES.items():
        logits += rng.normal(0, 0.25, cardinality)[codes[column_name]]
    for cross in PLANTED_CROSSES:
        key_effects = rng.normal(size=[CARDINALITIES[column_name] for column_name in cross])
        for axis in range(key_effects.ndim):
            key_effects -= key_effects.mean(axis, keepdims=True)
        logits += (strength * key_effects / key_effects.std())[
            tuple(codes[column_name] for column_name in cross)
        ]
    columns = {
        column_name: np.char.add(f"{column_name}_", column_codes.astype(str))
        for column_name, column_codes in codes.items()
    }
    labels = (rng.random(rows) < sigmoid(logits)).astype(np.int8)
    return pl.DataFrame({"click": labels, **columns, "price": prices})
