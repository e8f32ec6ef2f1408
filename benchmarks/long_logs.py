"""Benchmark full runs on long generated logs with 3% positives.

The logs contain weak dense crosses and one sparse cross. The benchmark measures the wall time of
`featurelab run --models logistic --detector screen`.
"""

import argparse
import itertools
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import numpy as np
import polars as pl
from tables import build_run_command

from featurelab.io.storage import read_json
from featurelab.metrics import compute_auc, sigmoid

CLICK_RATE = 0.03
DENSE_EFFECT, SPARSE_EFFECT, MAIN_EFFECT = 0.07, 0.35, 0.25  # standard deviations, in log-odds
SPARSE_KEY_ROWS, CATEGORY_COUNT = 15, 12


def sample_pure_interaction(rng: np.random.Generator, marginals: list[np.ndarray]) -> np.ndarray:
    """Return a random effect per key, centered along every axis under `marginals`.

    The centering removes all lower-order effects.
    """
    key_effects = rng.normal(size=[len(probabilities) for probabilities in marginals])
    for axis, probabilities in enumerate(marginals):
        key_effects -= np.average(key_effects, axis, probabilities, keepdims=True)
    return key_effects


@dataclass(frozen=True)
class LogConfig:
    column_count: int = 12  # of cardinality 8 to 30, excluding user_id and category_id
    pair_count: int = 8
    skew: float = 0  # the exponent of Zipf's law
    has_triple: bool = False
    day_count: int = 0
    has_planted_crosses: bool = True

    def generate_log(self, row_count: int, seed: int) -> tuple[pl.DataFrame, list[set[str]], float]:
        """Return a log of `row_count` rows, its planted crosses, and their oracle AUC gain."""
        rng = np.random.default_rng(seed)
        cardinalities = {
            f"c{column_index}_id": int(rng.integers(8, 31))
            for column_index in range(self.column_count)
        }
        column_pairs = list(itertools.combinations(cardinalities, 2))
        effect_scales: dict[tuple[str, ...], float] = {
            column_pairs[column_index]: DENSE_EFFECT
            for column_index in rng.choice(len(column_pairs), self.pair_count, replace=False)
        }
        if self.has_triple:
            effect_scales[tuple(sorted(cardinalities, key=cardinalities.__getitem__)[:3])] = (
                DENSE_EFFECT
            )
        effect_scales["user_id", "category_id"] = SPARSE_EFFECT
        cardinalities |= {
            "user_id": row_count // SPARSE_KEY_ROWS // CATEGORY_COUNT,
            "category_id": CATEGORY_COUNT,
        }
        marginals = {
            column_name: np.arange(1.0, cardinality + 1) ** -self.skew
            for column_name, cardinality in cardinalities.items()
        }
        marginals = {
            column_name: weights / weights.sum() for column_name, weights in marginals.items()
        }
        codes = {
            column_name: rng.choice(len(probabilities), row_count, p=probabilities).astype(np.int32)
            for column_name, probabilities in marginals.items()
        }
        main_effects, cross_effects = np.zeros(row_count), np.zeros(row_count)
        for column_name, cardinality in cardinalities.items():  # main effects shrink with width
            main_effects += rng.normal(
                0, MAIN_EFFECT * (14 / len(cardinalities)) ** 0.5, cardinality
            )[codes[column_name]]
        for cross, effect_scale in effect_scales.items() if self.has_planted_crosses else []:
            key_effects = sample_pure_interaction(
                rng, [marginals[column_name] for column_name in cross]
            )
            row_effects = key_effects[tuple(codes[column_name] for column_name in cross)]
            cross_effects += effect_scale * row_effects / row_effects.std()
        log = pl.DataFrame(codes)
        if self.day_count:
            offset_seconds = np.sort(rng.integers(self.day_count * 86_400, size=row_count))
            main_effects += rng.normal(0, 0.1, self.day_count)[offset_seconds // 86_400]
            log = log.with_columns(time=1_704_067_200 + offset_seconds)
        logits = (
            main_effects
            + cross_effects
            - np.log(np.exp(main_effects + cross_effects).mean() / CLICK_RATE)
            + 0.07
        )
        labels, unit_weights = (
            (rng.random(row_count) < sigmoid(logits)).astype(np.int8),
            np.ones(row_count),
        )
        oracle_gain = compute_auc(labels, logits, unit_weights) - compute_auc(
            labels, main_effects, unit_weights
        )
        planted_crosses = (
            [set(cross) for cross in effect_scales] if self.has_planted_crosses else []
        )
        return (
            log.with_columns(click=labels),
            planted_crosses,
            oracle_gain,
        )


LOG_CONFIGS = {
    "plain": LogConfig(),
    "skewed": LogConfig(skew=1),
    "wide": LogConfig(column_count=98),
    "triple": LogConfig(has_triple=True),
    "timed": LogConfig(day_count=21),
    "many": LogConfig(column_count=20, pair_count=80),
    "empty": LogConfig(has_planted_crosses=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="a new working directory")
    parser.add_argument("--shapes", nargs="+", choices=list(LOG_CONFIGS), default=list(LOG_CONFIGS))
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000_000])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--given", action="store_true", help="--require the planted crosses")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="NAME=VALUE", help="setting overrides"
    )
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for config_name, row_count in itertools.product(args.shapes, args.rows):
        name_suffix = "-given" if args.given else ""
        output_directory = args.work / f"{config_name}-{row_count}-{args.seed}{name_suffix}"
        log, planted_crosses, oracle_gain = LOG_CONFIGS[config_name].generate_log(
            row_count, args.seed
        )
        log.write_parquet(data_path := output_directory.with_suffix(".parquet"))
        settings = {
            "data": data_path,
            "label": "click",
            "out": output_directory,
            "name": uuid4().hex,
        }
        settings |= {"models": "logistic", "detector": "screen"}
        settings |= {"time": "time"} if "time" in log else {}
        if args.given:
            settings |= {
                "require": ",".join(map("*".join, planted_crosses)),
                "top_k": len(planted_crosses),
            }
        settings |= dict(assignment.split("=") for assignment in args.set)
        del log
        start_time = time.perf_counter()
        subprocess.run(build_run_command(settings), check=True, stdout=subprocess.DEVNULL)
        elapsed_seconds, run_results = (
            time.perf_counter() - start_time,
            read_json(output_directory / "results.json"),
        )
        # A cross can be selected with two encodings.
        selected_crosses = {frozenset(cross["fields"]) for cross in run_results["crosses"]}
        recovered_count = sum(fields in planted_crosses for fields in selected_crosses)
        print(
            f"{config_name} {row_count:,} rows: "
            f"{recovered_count} of {len(planted_crosses)} recovered, "
            f"{len(selected_crosses) - recovered_count} false; "
            f"gain {run_results['mean']['gain']:+.4f} "
            f"of {oracle_gain:.4f}; {elapsed_seconds:.0f} s",
            {stage: round(duration) for stage, duration in run_results["seconds"].items()},
            flush=True,
        )


if __name__ == "__main__":
    main()
