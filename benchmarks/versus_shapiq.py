"""Compare MADEX with shapiq's estimators on the same generated black boxes and call budget.

This benchmark requires `pip install shapiq 'galois<0.5'`; SPEX fails with later versions of galois.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import shapiq
import torch
from madex import INTERACTION_ORDERS, BlackBox, create_black_box

from featurelab import madex
from featurelab.explain.ranking import Ranking, rank_interactions

CALL_BUDGET = 6000
ESTIMATORS: dict[str, Callable[[int], Any]] = {
    "ProxySPEX": lambda n: shapiq.ProxySPEX(
        n=n, max_order=max(INTERACTION_ORDERS), index="FBII", random_state=0
    ),
    "SPEX": lambda n: shapiq.SPEX(
        n=n, max_order=max(INTERACTION_ORDERS), index="FBII", random_state=0
    ),
    "SHAP-IQ": lambda n: shapiq.SHAPIQ(
        n=n, max_order=max(INTERACTION_ORDERS), index="k-SII", random_state=0
    ),
    "KernelSHAP-IQ": lambda n: shapiq.KernelSHAPIQ(
        n=n, max_order=max(INTERACTION_ORDERS), random_state=0
    ),
}


def rank_with_shapiq(estimator_name: str, black_box: BlackBox, row: np.ndarray) -> Ranking:
    """Return the ranking of `row`'s interactions by the shapiq estimator `estimator_name`.

    As in MADEX, an interaction that is ranked below one of its supersets is dropped.
    """
    interactions = ESTIMATORS[estimator_name](len(row)).approximate(
        CALL_BUDGET, lambda masks: black_box(masks * row)
    )
    return rank_interactions(
        {
            tuple(map(int, fields)): abs(interaction_value)
            for fields, interaction_value in interactions.dict_values.items()
            if len(fields) > 1
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fields", type=int, default=39)
    parser.add_argument("--boxes", type=int, default=3, help="number of black boxes, one row each")
    parser.add_argument("--estimators", nargs="+", choices=list(ESTIMATORS), default=["SPEX"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    rng = np.random.default_rng(1)
    black_boxes = [create_black_box(args.fields, 1, rng) for _ in range(args.boxes)]
    for explainer_name in ["madex_nid", *args.estimators]:
        recalls, durations = [], []
        for black_box in black_boxes:
            start_cpu_time = time.process_time()
            if explainer_name in ESTIMATORS:
                recalls.append(
                    black_box.compute_recall(
                        [rank_with_shapiq(explainer_name, black_box, black_box.rows[0])]
                    )
                )
            else:
                recalls.append(
                    black_box.compute_recall(
                        madex(black_box, black_box.rows, baseline=0, masks=CALL_BUDGET)
                    )
                )
            durations.append(time.process_time() - start_cpu_time)
        print(
            f"{explainer_name:14} recall {np.mean(recalls):.2f}, "
            f"median {np.median(durations):.2f} CPU s/row"
        )


if __name__ == "__main__":
    main()
