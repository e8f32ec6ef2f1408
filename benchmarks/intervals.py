"""Measure how often the 95% interval covers the true gain, on generated scores.

Every trial samples new test rows and new seeds. A seed changes both a model's noise scale and its
per-row noise. The true gain is estimated as the mean over a large number of rows and seeds.
"""

import argparse
from dataclasses import dataclass

import numpy as np

from featurelab.data.targets import Targets
from featurelab.evaluation.gains import ScorePair, estimate_gain
from featurelab.evaluation.results import Gain
from featurelab.metrics import sigmoid


@dataclass(frozen=True)
class Scenario:
    name: str
    row_count: int = 3000
    model_count: int = 5
    seed_count: int = 3
    cross_effect: float = 0.3  # the effect that only the crossed arm models
    seed_noise: float = 0.05
    day_count: int = 0  # if nonzero, the cross effect varies by day
    negative_sampling_rate: float = 1  # sampling rate of negatives, which are reweighted

    def run_trial(self, rng: np.random.Generator, scale: int = 1) -> Gain:
        row_count = self.row_count * scale
        baseline_signal, cross_signal = rng.normal(size=(2, row_count))
        day_count = self.day_count * scale**3  # the true gain is averaged over many days
        day_indices = rng.integers(day_count, size=row_count) if self.day_count else None
        effect_multiplier = 1 if day_indices is None else rng.normal(1, 1, day_count)[day_indices]
        labels = rng.random(row_count) < sigmoid(
            baseline_signal + self.cross_effect * effect_multiplier * cross_signal - 1.2
        )
        sample_mask = labels | (rng.random(row_count) < self.negative_sampling_rate)
        weights = np.where(labels, 1, 1 / self.negative_sampling_rate)

        def simulate_scores(signal: np.ndarray) -> list[np.ndarray]:
            noise_scales = rng.normal(0.3, self.seed_noise, self.seed_count)
            return [
                (signal + noise_scale * rng.normal(size=row_count))[sample_mask]
                for noise_scale in noise_scales
            ]

        score_pairs: list[ScorePair] = [
            (
                simulate_scores(baseline_signal),
                simulate_scores(baseline_signal + self.cross_effect * cross_signal),
            )
            for _ in range(self.model_count)
        ]
        targets = Targets(
            labels[sample_mask] * 1.0,
            weights[sample_mask],
            None if day_indices is None else day_indices[sample_mask],
        )
        return estimate_gain(targets, score_pairs)


SCENARIOS = [
    Scenario("five models"),
    Scenario("no true gain", cross_effect=0),
    Scenario("one model", model_count=1),
    Scenario("one model, high-variance seeds", model_count=1, seed_noise=0.2),
    Scenario("ten days that differ", day_count=10),
    Scenario("four days that differ", day_count=4),
    Scenario("four days that differ greatly, one model", 20_000, 1, 1, seed_noise=0, day_count=4),
    Scenario("three days that differ greatly, one model", 20_000, 1, 1, seed_noise=0, day_count=3),
    Scenario("two days that differ greatly, one model", 20_000, 1, 1, seed_noise=0, day_count=2),
    Scenario("five models, one seed", seed_count=1),
    Scenario("five models, one high-variance seed", seed_count=1, seed_noise=0.2),
    Scenario("downsampled negatives", negative_sampling_rate=0.2),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    for scenario in SCENARIOS:
        true_gain = np.mean(
            [scenario.run_trial(rng, scale=4).value for _ in range(args.trials // 4)]
        )
        gains = [scenario.run_trial(rng) for _ in range(args.trials)]
        coverage = np.mean([gain.low <= true_gain <= gain.high for gain in gains])
        print(f"{scenario.name:42} true gain {true_gain:+.4f}   covered {coverage:.1%}", flush=True)


if __name__ == "__main__":
    main()
