"""Compare MADEX's speed and recall with a reference loop that fits one surrogate per row.

The reference uses the published surrogate model. Both methods explain the same generated black
boxes, which have main effects and five planted product terms.
"""

import argparse
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from featurelab import madex
from featurelab.explain.local import DETECTORS
from featurelab.explain.masks import sample_masks
from featurelab.explain.nid import rank_by_nid
from featurelab.explain.ranking import Ranking
from featurelab.models.inputs import Column
from featurelab.models.networks.network import Network
from featurelab.spec.codes import MASKED

INTERACTION_ORDERS = (2, 2, 2, 3, 4)
TOP_K = 10


@dataclass
class BlackBox:
    slopes: np.ndarray
    planted_sets: list[tuple[int, ...]]
    rows: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self.slopes + sum(x[:, fields].prod(1) for fields in self.planted_sets)

    def compute_recall(self, rankings: list[Ranking]) -> float:
        top_sets_by_row = [
            {interaction.fields for interaction in ranking[:TOP_K]} for ranking in rankings
        ]
        return float(
            np.mean(
                [fields in top_sets for top_sets in top_sets_by_row for fields in self.planted_sets]
            )
        )


def create_black_box(field_count: int, row_count: int, rng: np.random.Generator) -> BlackBox:
    field_groups = np.split(rng.permutation(field_count), np.cumsum(INTERACTION_ORDERS))[:-1]
    feature_values = rng.uniform(0.7, 1.3, (row_count, field_count)) * rng.choice(
        [-1, 1], (row_count, field_count)
    )
    return BlackBox(
        rng.normal(size=field_count),
        [tuple(sorted(field_group.tolist())) for field_group in field_groups],
        feature_values,
    )


def run_reference_madex(black_box: BlackBox, row: np.ndarray, rng: np.random.Generator) -> Ranking:
    """Return the NID ranking of the published surrogate, fitted around `row`.

    The surrogate is a 256-128-64 ReLU MLP on 5,000/500/500 masks: batch size 100, Adam at 0.01,
    L1 1e-4, and early stopping after 5 epochs without improvement.
    """
    masks = sample_masks(6000, len(row), rng)
    scores = black_box(masks * row)
    mask_tensor = torch.tensor(masks, dtype=torch.float32)
    standardized_scores = torch.tensor(
        (scores - scores.mean()) / scores.std(), dtype=torch.float32
    )[:, None]
    layers = [
        nn.Linear(input_size, output_size)
        for input_size, output_size in [(len(row), 256), (256, 128), (128, 64), (64, 1)]
    ]
    mlp = nn.Sequential(*[module for layer in layers for module in (layer, nn.ReLU())][:-1])
    optimizer = torch.optim.Adam(mlp.parameters(), 0.01)
    best_loss, best_state, stale_epoch_count = np.inf, {}, 0
    for _ in range(100):
        for batch_indices in torch.randperm(5000).split(100):
            optimizer.zero_grad()
            l1_norm = sum(layer.weight.abs().sum() for layer in layers)
            (
                nn.functional.mse_loss(
                    mlp(mask_tensor[batch_indices]), standardized_scores[batch_indices]
                )
                + 1e-4 * l1_norm
            ).backward()
            optimizer.step()
        with torch.no_grad():
            validation_loss = nn.functional.mse_loss(
                mlp(mask_tensor[5000:5500]), standardized_scores[5000:5500]
            ).item()
        if validation_loss < best_loss:
            best_loss, best_state, stale_epoch_count = (
                validation_loss,
                copy.deepcopy(mlp.state_dict()),
                0,
            )
        elif (stale_epoch_count := stale_epoch_count + 1) == 5:
            break
    mlp.load_state_dict(best_state)
    input_weights, *later_weights = (layer.weight.detach().abs().numpy() for layer in layers)
    return rank_by_nid(
        input_weights, np.linalg.multi_dot(later_weights[::-1])[0], max(INTERACTION_ORDERS)
    )


def benchmark_explainer(
    name: str, black_boxes: list[BlackBox], explain: Callable[[BlackBox], list[Ranking]]
) -> float:
    start_time = time.perf_counter()
    rankings_by_black_box = [explain(black_box) for black_box in black_boxes]
    seconds_per_row = (time.perf_counter() - start_time) / sum(map(len, rankings_by_black_box))
    mean_recall = np.mean(
        [
            black_box.compute_recall(rankings)
            for black_box, rankings in zip(black_boxes, rankings_by_black_box, strict=True)
        ]
    )
    print(
        f"{name:18} {seconds_per_row * 1000:8.1f} ms/row   "
        f"recall in the top {TOP_K}: {mean_recall:.3f}"
    )
    return seconds_per_row


def benchmark_autoint(row_count: int, device: torch.device) -> None:
    """Print MADEX's run time on `row_count` rows of an untrained Criteo-shaped AutoInt."""
    network = Network("autoint", [Column(1000)] * 39).to(device)
    codes = torch.randint(1000, (row_count, 39), device=device)
    for detector in DETECTORS:
        for input_codes in (codes[:2], codes):  # the first iteration is a warm-up
            start_time = time.perf_counter()
            options = {"detector": detector, "device": str(device)}
            madex(network.predict_on_device, input_codes, baseline=MASKED, **options)
        print(
            f"{detector}, {row_count} rows of AutoInt on {device}: "
            f"{time.perf_counter() - start_time:.1f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fields", type=int, default=39)
    parser.add_argument("--boxes", type=int, default=4)
    parser.add_argument("--rows", type=int, default=64, help="rows to explain per black box")
    parser.add_argument("--plain-rows", type=int, default=3, help="rows for the reference loop")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--autoint", type=int, metavar="ROWS", help="time a network instead")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # denormals from L1 would slow the reference loop
    torch.manual_seed(args.seed)
    if args.autoint:
        benchmark_autoint(args.autoint, torch.device(args.device))
        return
    rng = np.random.default_rng(args.seed)
    black_boxes = [create_black_box(args.fields, args.rows, rng) for _ in range(args.boxes)]
    # Warm-up: imports torch's optimizers.
    madex(black_boxes[0], black_boxes[0].rows[:1], baseline=0, device=args.device)

    reference_seconds = benchmark_explainer(
        "reference loop",
        black_boxes,
        lambda black_box: [
            run_reference_madex(black_box, row, rng) for row in black_box.rows[: args.plain_rows]
        ],
    )
    for detector in DETECTORS:
        elapsed_seconds = benchmark_explainer(
            detector,
            black_boxes,
            lambda black_box, detector_name=detector: madex(  # type: ignore[misc]
                black_box, black_box.rows, baseline=0, detector=detector_name, device=args.device
            ),
        )
        print(f"{'':18} {reference_seconds / elapsed_seconds:8.1f} times as fast")


if __name__ == "__main__":
    main()
