"""Measure the false positive rate and the power of selection and of promotion.

Every run generates a new log. Selection on noise nearly always yields an empty spec, which is never
promoted, so the promotion runs use the `require` setting to force a spec with one cross.
"""

import argparse
import datetime as dt
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from promotion_runs import fit_champion, simulate_promotion

from featurelab import CrossFinder, FeaturelabError
from featurelab.metrics import sigmoid
from featurelab.pipeline.champion import ChampionEvaluation

CARDINALITIES = {"site": 8, "ad": 10, "slot": 4, "device": 3}
USER_CARDINALITIES = {"age": 8, "city": 12, "plan": 5}
PLANTED_CROSS = ("site", "ad")
CHAMPION_CROSS = ("slot", "device")
CHAMPION_SEED = 1_000_000


@dataclass(frozen=True)
class Scenario:
    name: str
    row_count: int = 12_000
    user_count: int = 0  # attributes, click rate and ad slot effects vary by user
    day_count: int = 0  # click rate, ad distribution and site effects vary by day
    noise_column_count: int = 0
    base_logit: float = -1
    # The standard deviation of PLANTED_CROSS's effect, and of its per-key effects. Both are
    # resampled with mean 0 per day, or per user if there are no days.
    redrawn_scale: float = 0
    has_history: bool = False  # the forced spec is PLANTED_CROSS's history, not its ids
    # With a champion: CHAMPION_CROSS's effect in the champion's log, and in every later log.
    champion_effects: tuple[float, float] | None = None

    def generate_log(
        self, rng: np.random.Generator, effect: float
    ) -> tuple[pl.DataFrame, np.ndarray]:
        codes = {
            column_name: rng.integers(cardinality, size=self.row_count)
            for column_name, cardinality in CARDINALITIES.items()
        }
        role_columns: dict[str, np.ndarray] = {}
        logits = np.full(self.row_count, float(self.base_logit))
        if self.user_count:
            activity_weights = rng.lognormal(size=self.user_count)
            user_ids = role_columns["user"] = rng.choice(
                self.user_count, self.row_count, p=activity_weights / activity_weights.sum()
            )
            codes |= {
                column_name: rng.integers(cardinality, size=self.user_count)[user_ids]
                for column_name, cardinality in USER_CARDINALITIES.items()
            }
            logits += rng.normal(0, 1.5, self.user_count)[user_ids]
            logits += rng.normal(0, 0.5, (self.user_count, CARDINALITIES["slot"]))[
                user_ids, codes["slot"]
            ]
        if self.day_count:
            day_indices = rng.integers(self.day_count, size=self.row_count)
            role_columns["date"] = np.datetime64(dt.date(2024, 3, 1)) + day_indices
            codes |= {
                "weekday": day_indices % 7,
                "campaign": day_indices // 2 + rng.integers(3, size=self.row_count),
            }
            logits += rng.normal(0, 0.7, self.day_count)[day_indices]
            logits += rng.normal(0, 0.5, (self.day_count, CARDINALITIES["site"]))[
                day_indices, codes["site"]
            ]
        for column_codes in codes.values():
            logits += rng.normal(0, 0.3, column_codes.max() + 1)[column_codes]
        logits += effect * (-1.0) ** sum(codes[column_name] for column_name in PLANTED_CROSS)
        if self.redrawn_scale:
            cluster_indices = day_indices if self.day_count else user_ids
            effect_shape = (
                cluster_indices.max() + 1,
                *(CARDINALITIES[column_name] for column_name in PLANTED_CROSS),
            )
            cluster_effects = rng.normal(0, self.redrawn_scale, effect_shape)
            parity_signs = (-1.0) ** np.indices(effect_shape[1:]).sum(0)
            cluster_effects += (
                rng.normal(0, self.redrawn_scale, (effect_shape[0], 1, 1)) * parity_signs
            )
            logits += cluster_effects[
                cluster_indices, *(codes[column_name] for column_name in PLANTED_CROSS)
            ]
        if self.champion_effects:
            parity_signs = (-1.0) ** sum(codes[column_name] for column_name in CHAMPION_CROSS)
            logits += self.champion_effects[1] * parity_signs
        for column_index in range(self.noise_column_count):
            codes[f"noise{column_index}"] = rng.integers(2 + column_index % 7, size=self.row_count)
        table = (
            pl.DataFrame(codes).cast(pl.String).cast(pl.Categorical).with_columns(**role_columns)
        )
        return table, rng.random(self.row_count) < sigmoid(logits)

    @property
    def role_settings(self) -> dict[str, Any]:
        return {
            "group": "user" if self.user_count else None,
            "time": "date" if self.day_count else None,
        }

    def select_crosses(self, seed: int, effect: float) -> list[tuple[str, ...]]:
        finder = CrossFinder(detector="screen", seed=seed, **self.role_settings)
        finder.fit(*self.generate_log(np.random.default_rng(seed), effect))
        return [cross["fields"] for cross in finder.crosses_]

    def generate_table(self, seed: int, effect: float) -> pl.DataFrame:
        table, labels = self.generate_log(np.random.default_rng(seed), effect)
        return table.with_columns(y=labels)

    def build_settings(self, crosses: list[tuple[str, ...]]) -> dict[str, Any]:
        """Return the settings of a run whose spec contains exactly `crosses`."""
        settings = {"require": ["*".join(cross) for cross in crosses], "top_k": len(crosses)}
        return settings | self.role_settings | {"encoding": "history" if self.has_history else "id"}

    def create_champion(self, directory: Path) -> ChampionEvaluation | None:
        if not self.champion_effects:
            return None
        champion_scenario = replace(self, champion_effects=(self.champion_effects[0],) * 2)
        table = champion_scenario.generate_table(CHAMPION_SEED, 0)
        return fit_champion(table, self.build_settings([CHAMPION_CROSS]), directory)

    def run_promotion(
        self, seed: int, effect: float, champion: ChampionEvaluation | None
    ) -> dict[str, Any]:
        """Return the promotion decision for a log generated from `seed` and `effect`.

        The spec contains `PLANTED_CROSS`, and `CHAMPION_CROSS` if that cross's effect is unchanged.
        """
        crosses: list[tuple[str, ...]] = [PLANTED_CROSS]
        if self.champion_effects and len(set(self.champion_effects)) == 1:
            crosses.append(CHAMPION_CROSS)
        settings = self.build_settings(crosses) | {"seed": seed}
        return simulate_promotion(self.generate_table(seed, effect), settings, champion)


REDRAWN_SCENARIO = Scenario("", redrawn_scale=0.6)
SCENARIOS = {
    "plain": Scenario("Independent rows"),
    "rare": Scenario("Independent rows, 2% clicks", 40_000, base_logit=-4),
    "groups": Scenario("200 users", user_count=200),
    "days": Scenario("28 days", day_count=28),
    "week": Scenario("7 days", day_count=7),
    "both": Scenario("200 users and 28 days", user_count=200, day_count=28),
    "wide": Scenario("1,000 columns", 2000, noise_column_count=1000 - len(CARDINALITIES)),
    **{
        f"redrawn-{count}": replace(
            REDRAWN_SCENARIO, name=f"{count} days, redrawn", day_count=count
        )
        for count in (4, 7, 14, 28)
    },
    "redrawn-groups": replace(REDRAWN_SCENARIO, name="20 users, redrawn", user_count=20),
    "history": replace(
        REDRAWN_SCENARIO, name="7 days, redrawn, history", day_count=7, has_history=True
    ),
    "champion": replace(
        REDRAWN_SCENARIO,
        name="7 days, redrawn, valid champion",
        day_count=7,
        champion_effects=(0.6, 0.6),
    ),
    "stale": replace(
        REDRAWN_SCENARIO,
        name="7 days, redrawn, stale champion",
        day_count=7,
        champion_effects=(0.6, -0.6),
    ),
}


def measure_selection(scenario: Scenario, seeds: range, effect: float) -> str:
    false_count = sum(bool(scenario.select_crosses(seed, 0)) for seed in seeds)
    crosses_by_run = [scenario.select_crosses(seed, effect) for seed in seeds[::5]]
    recovered_count = sum(PLANTED_CROSS in selected_crosses for selected_crosses in crosses_by_run)
    other_count = sum(map(len, crosses_by_run)) - recovered_count
    return (
        f"no cross: {false_count} of {len(seeds)} runs selected any; one cross: recovered in "
        f"{recovered_count} of {len(crosses_by_run)}, with {other_count} others in total"
    )


def list_passed_rules(decision: dict[str, Any]) -> list[str]:
    """Return the names of the promotion conditions that `decision` meets, tested separately."""
    comparison_key = "over_champion" if "over_champion" in decision else "over_none"
    gains = [decision[name] for name in {"over_none", comparison_key}]
    cluster_gains = [gain for name, gain in decision.items() if "_across_" in name]
    conditions = {
        "promoted": decision["promoted"],
        "promotion rows": all(gain["gain_ci"][0] > 0 for gain in gains),
        "across clusters": cluster_gains and all(gain["passes"] for gain in cluster_gains),
        "by the sign test only": decision["promoted"]
        and any(gain["gain_ci"][0] <= 0 for gain in cluster_gains),
    }
    return [name for name, is_met in conditions.items() if is_met]


def collect_decisions(
    scenario: Scenario, seeds: range, effect: float, champion: ChampionEvaluation | None
) -> list[dict[str, Any]]:
    """Return one promotion decision per seed in `seeds`, omitting runs that raise an error."""
    decisions = []
    for seed in seeds:
        try:
            decisions.append(scenario.run_promotion(seed, effect, champion))
        except FeaturelabError as error:  # few groups can leave a split empty
            print(f"{scenario.name}, seed {seed}: {error}", flush=True)
    return decisions


def measure_promotion(scenario: Scenario, seeds: range, effect: float) -> str:
    with tempfile.TemporaryDirectory() as temporary_directory:
        champion = scenario.create_champion(Path(temporary_directory))
        null_decisions = collect_decisions(scenario, seeds, 0, champion)
        planted_decisions = collect_decisions(scenario, seeds[::10], effect, champion)
    pass_counts = Counter(
        rule_name for decision in null_decisions for rule_name in list_passed_rules(decision)
    )
    return (
        f"null spec: promoted in {pass_counts.pop('promoted', 0)} of "
        f"{len(null_decisions)} runs, single "
        f"conditions met {dict(pass_counts)}; true cross: promoted in "
        f"{sum(decision['promoted'] for decision in planted_decisions)} of {len(planted_decisions)}"
    )


BENCHMARKS = {"selection": measure_selection, "promotion": measure_promotion}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SCENARIOS), default=list(SCENARIOS))
    parser.add_argument("--measure", nargs="+", choices=list(BENCHMARKS), default=list(BENCHMARKS))
    parser.add_argument(
        "--runs", type=int, default=100, help="number of runs with no cross; fewer runs have one"
    )
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--effect", type=float, default=0.6, help="cross effect in log-odds")
    parser.add_argument(
        "--rows", type=int, help="rows per log; 330,000 or more use holdout selection"
    )
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.runs)
    for scenario in map(SCENARIOS.__getitem__, args.only):
        scenario = replace(scenario, row_count=args.rows or scenario.row_count)
        effect_size = (
            args.effect + 2 * scenario.redrawn_scale
        )  # so that it is positive on almost every day
        for measurement_name in args.measure:
            print(
                f"{scenario.name:32} {BENCHMARKS[measurement_name](scenario, seeds, effect_size)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
