"""The ten test functions of Tsang, Cheng and Liu (2018), and their true interactions."""

from collections.abc import Callable

import numpy as np
from numpy import arccos, arcsin, arctan, cos, exp, log, pi, sin, sinh, sqrt, tanh

Function = Callable[[np.ndarray], np.ndarray]  # x[1] to x[10] are the features


def compute_f3(x: np.ndarray) -> np.ndarray:
    log_term = log(x[4] ** 2 + x[5] ** 2 + x[7] ** 2 + x[8] ** 2)
    pair_terms = exp(abs(x[1] - x[2])) + abs(x[2] * x[3]) - (x[3] ** 2) ** abs(x[4])
    return pair_terms + log_term + x[9] + 1 / (1 + x[10] ** 2)


# fmt: off
FUNCTIONS: dict[str, tuple[Function, list[tuple[int, ...]]]] = {
    "F1": (lambda x: pi ** (x[1] * x[2]) * sqrt(2 * x[3]) - arcsin(x[4]) + log(x[3] + x[5])
           - x[9] / x[10] * sqrt(x[7] / x[8]) - x[2] * x[7],
           [(1, 2, 3), (3, 5), (7, 8, 9, 10), (2, 7)]),
    "F2": (lambda x: pi ** (x[1] * x[2]) * sqrt(2 * abs(x[3])) - arcsin(0.5 * x[4])
           + log(abs(x[3] + x[5]) + 1) - x[2] * x[7]
           + x[9] / (1 + abs(x[10])) * sqrt(abs(x[7]) / (1 + abs(x[8]))),
           [(1, 2, 3), (3, 5), (7, 8, 9, 10), (2, 7)]),
    "F3": (compute_f3, [(1, 2), (2, 3), (3, 4), (4, 5, 7, 8)]),
    "F4": (
        lambda x: compute_f3(x) + (x[1] * x[4]) ** 2, [(1, 2), (2, 3), (3, 4), (1, 4), (4, 5, 7, 8)]
    ),
    "F5": (lambda x: 1 / (1 + x[1] ** 2 + x[2] ** 2 + x[3] ** 2) + sqrt(exp(x[4] + x[5]))
           + abs(x[6] + x[7]) + x[8] * x[9] * x[10],
           [(1, 2, 3), (4, 5), (6, 7), (8, 9, 10)]),
    "F6": (lambda x: exp(abs(x[1] * x[2]) + 1) - exp(abs(x[3] + x[4]) + 1)
           + cos(x[5] + x[6] - x[8]) + sqrt(x[8] ** 2 + x[9] ** 2 + x[10] ** 2),
           [(1, 2), (3, 4), (5, 6, 8), (8, 9, 10)]),
    "F7": (lambda x: (arctan(x[1]) + arctan(x[2])) ** 2 + np.maximum(x[3] * x[4] + x[6], 0)
           - 1 / (1 + x[4:9].prod(0) ** 2) + (abs(x[7]) / (1 + abs(x[9]))) ** 5 + x[1:].sum(0),
           [(1, 2), (3, 4, 6), (4, 5, 6, 7, 8), (7, 9)]),
    "F8": (lambda x: x[1] * x[2] + 2 ** (x[3] + x[5] + x[6]) + 2 ** (x[3] + x[4] + x[5] + x[7])
           + sin(x[7] * sin(x[8] + x[9])) + arccos(0.9 * x[10]),
           [(1, 2), (3, 5, 6), (3, 4, 5, 7), (7, 8, 9)]),
    "F9": (lambda x: tanh(x[1] * x[2] + x[3] * x[4]) * sqrt(abs(x[5])) + exp(x[5] + x[6])
           + log(x[6:9].prod(0) ** 2 + 1) + x[9] * x[10] + 1 / (1 + abs(x[10])),
           [(1, 2, 3, 4, 5), (5, 6), (6, 7, 8), (9, 10)]),
    "F10": (lambda x: sinh(x[1] + x[2]) + arccos(tanh(x[3] + x[5] + x[7])) + cos(x[4] + x[5])
            + 1 / cos(x[7] * x[9]),
            [(1, 2), (3, 5, 7), (4, 5), (7, 9)]),
}
# fmt: on


def generate_dataset(
    function_name: str, row_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray, list[tuple[int, ...]]]:
    """Return `(X, y, true_sets)` for the function `function_name`.

    X has shape (`row_count`, 10), and the true interactions are tuples of zero-based indices.
    """
    lower_bounds = np.full((11, 1), 0.0 if function_name == "F1" else -1.0)
    if function_name == "F1":
        lower_bounds[[4, 5, 8, 10]] = 0.6
    x = np.random.default_rng([seed, int(function_name[1:])]).uniform(
        lower_bounds, 1, (11, row_count)
    )
    function, true_sets = FUNCTIONS[function_name]
    return (
        x[1:].T,
        function(x),
        [tuple(feature_number - 1 for feature_number in fields) for fields in true_sets],
    )
