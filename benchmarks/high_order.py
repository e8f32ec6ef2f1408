"""Compare MADEX with the `screen` detector on planted 3-way and 4-way crosses of 39 columns.

The table is generated.
"""

import argparse
import time

import numpy as np
import polars as pl

from featurelab import CrossFinder
from featurelab.metrics import sigmoid

COLUMN_COUNT = 39
PLANTED_CROSSES = [(0, 1), (2, 3, 4), (5, 6, 7, 8)]


def generate_table(row_count: int, seed: int, effect: float) -> tuple[pl.DataFrame, np.ndarray]:
    """Return a table of `row_count` rows, and its labels.

    The crosses are parity functions scaled by `effect`, so their subsets have no marginal effect.
    """
    rng = np.random.default_rng(seed)
    cardinalities = [2] * 9 + rng.integers(2, 9, COLUMN_COUNT - 9).tolist()
    codes = [rng.integers(cardinality, size=row_count) for cardinality in cardinalities]
    logits = np.full(row_count, -1.0)
    logits += sum(
        rng.normal(0, 0.15, cardinality)[column_codes]
        for cardinality, column_codes in zip(cardinalities, codes, strict=True)
    )
    logits += sum(
        effect * (-1.0) ** sum(codes[column_index] for column_index in cross)
        for cross in PLANTED_CROSSES
    )
    table = pl.DataFrame(
        {f"c{column_index}_id": column_codes for column_index, column_codes in enumerate(codes)}
    )
    return table, rng.random(row_count) < sigmoid(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--effect", type=float, default=0.6, help="cross effect in log-odds")
    parser.add_argument("--source-model", default="autoint")
    args = parser.parse_args()
    planted_crosses = {
        tuple(f"c{column_index}_id" for column_index in cross) for cross in PLANTED_CROSSES
    }
    for seed in args.seeds:
        table, labels = generate_table(args.rows, seed, args.effect)
        for finder_name, finder in {
            "screen": CrossFinder(detector="screen", seed=seed),
            "with MADEX": CrossFinder(source_model=args.source_model, seed=seed),
        }.items():
            start_time = time.perf_counter()
            selected_crosses = {
                tuple(cross["fields"]) for cross in finder.fit(table, labels).crosses_
            }
            print(
                f"seed {seed}, {finder_name}: recovered orders "
                f"{sorted(map(len, selected_crosses & planted_crosses))} and "
                f"{len(selected_crosses - planted_crosses)} others "
                f"in {time.perf_counter() - start_time:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
