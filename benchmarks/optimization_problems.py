"""The objectives of the optimization benchmarks. All are minimized.

`REPORTED_PROBLEMS` measure the optimizer. `DEVELOPMENT_PROBLEMS` are for choosing its defaults.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from botorch import test_functions
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from sklearn.datasets import load_diabetes, load_wine
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import KFold
from sklearn.preprocessing import scale
from sklearn.svm import SVR


@dataclass(frozen=True)
class Problem:
    """A run succeeds if the noise-free value at its recommended setting is within `tolerance` of `minimum`."""

    space: dict[str, BaseDistribution]
    evaluate: Callable[[dict[str, Any]], float]
    minimum: float
    tolerance: float
    num_trials: int
    noise_std: float = 0.0


def build_synthetic_problem(function: Any, tolerance: float, num_trials: int, noise_std: float = 0.0) -> Problem:
    space = {f"x{index}": FloatDistribution(*bounds) for index, bounds in enumerate(function.bounds.T.tolist())}

    def evaluate(params: dict[str, float]) -> float:
        return float(function.evaluate_true(torch.tensor([[params[name] for name in space]], dtype=torch.float64)))

    return Problem(space, evaluate, function.optimal_value, tolerance, num_trials, noise_std)


def shift_bounds(half_width: float, num_dimensions: int) -> list[tuple[float, float]]:
    """Move the box off the origin, so that a method gains nothing from trying its center."""
    shifts = np.random.default_rng(num_dimensions).uniform(-0.5, 0.5, num_dimensions) * half_width
    return [(shift - half_width, shift + half_width) for shift in shifts.tolist()]


def evaluate_mixed(params: dict[str, Any]) -> float:
    """The best rate and momentum depend on the activation and on the depth. The minimum is 0."""
    offset, best_log_rate, best_momentum = {"relu": (0.3, -2, 0.5), "tanh": (0.6, -4, 0.3), "gelu": (0, -3.3, 0.8)}[
        params["activation"]
    ]
    rate_error = math.log10(params["rate"]) - best_log_rate + 0.1 * (params["layers"] - 6)
    momentum_error = params["momentum"] - best_momentum
    return offset + math.log1p(rate_error**2) + 3 * momentum_error**2 + 0.04 * (params["layers"] - 6) ** 2


def evaluate_mixed_camel(params: dict[str, Any]) -> float:
    x, y = params["x"] + 0.2 * "abcd".index(params["kind"]), params["y"]
    camel = (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + (4 * y**2 - 4) * y**2 + 1.0316284535
    return camel + {"a": 1.0, "b": 0.0, "c": 0.4, "d": 2.0}[params["kind"]] + 0.1 * abs(params["count"] - 13)


def evaluate_wells(params: dict[str, float]) -> float:
    """Three anisotropic wells in five dimensions, of which the deepest is at the first center."""
    generator = np.random.default_rng(3)
    centers, precisions = generator.uniform(0.1, 0.9, (3, 5)), np.exp(generator.uniform(0, 3, (3, 5)))
    distances = (precisions * (np.array(list(params.values())) - centers) ** 2).sum(1)
    return float(-(np.array([2.0, 1.7, 1.0]) * np.exp(-distances)).max())


def evaluate_mixed_wells(params: dict[str, Any]) -> float:
    """Each kind has its own well, and the deepest is the narrowest."""
    index = "abcd".index(params["kind"])
    center = np.random.default_rng(5).uniform(0.15, 0.85, (4, 2))[index]
    squared_distance = (params["x"] - center[0]) ** 2 + (params["y"] - center[1]) ** 2
    return [0.2, 0.5, 0.0, 0.8][index] + math.sqrt(1 + [20, 10, 40, 10][index] * squared_distance) - 1


@cache
def load_table(name: str) -> tuple[np.ndarray, np.ndarray]:
    X, y = {"diabetes": load_diabetes, "wine": load_wine}[name](return_X_y=True)
    return scale(X), scale(y)


def cross_validate(model: Any, table_name: str) -> float:
    X, y = load_table(table_name)
    folds = KFold(3, shuffle=True, random_state=0).split(X)
    return float(np.mean([np.mean((model.fit(X[a], y[a]).predict(X[b]) - y[b]) ** 2) for a, b in folds]))


REPORTED_PROBLEMS = {
    "branin": build_synthetic_problem(test_functions.Branin(), 0.01, 30),
    "hartmann6": build_synthetic_problem(test_functions.Hartmann(6), 0.1, 60),
    "ackley5": build_synthetic_problem(test_functions.Ackley(5, bounds=shift_bounds(32.768, 5)), 5.0, 60),
    "noisy_hartmann3": build_synthetic_problem(test_functions.Hartmann(3), 0.1, 40, noise_std=0.2),
    "mixed": Problem(
        {
            "rate": FloatDistribution(1e-5, 1e-1, log=True),
            "momentum": FloatDistribution(0, 1),
            "layers": IntDistribution(1, 8),
            "activation": CategoricalDistribution(["relu", "tanh", "gelu"]),
        },
        evaluate_mixed,
        0.0,
        0.01,
        35,
    ),
    # The cross-validated squared error. Its minimum is from 3,000 evaluations of differential evolution.
    "svr_diabetes": Problem(
        {
            "C": FloatDistribution(1e-2, 1e2, log=True),
            "gamma": FloatDistribution(1e-4, 1, log=True),
            "epsilon": FloatDistribution(1e-2, 1, log=True),
        },
        lambda params: cross_validate(SVR(**params), "diabetes"),
        0.47664,
        0.005,
        30,
    ),
}
DEVELOPMENT_PROBLEMS = {
    "camel": build_synthetic_problem(test_functions.SixHumpCamel(), 0.01, 30),
    "rosenbrock3": build_synthetic_problem(test_functions.Rosenbrock(3, bounds=[(-2, 2)] * 3), 1.0, 40),
    "levy4": build_synthetic_problem(test_functions.Levy(4), 0.5, 50),
    "griewank6": build_synthetic_problem(test_functions.Griewank(6, bounds=shift_bounds(600, 6)), 1.0, 50),
    "styblinski3": build_synthetic_problem(test_functions.StyblinskiTang(3), 1.0, 40),
    "shekel": build_synthetic_problem(test_functions.Shekel(), 5.0, 60),
    "wells5": Problem({f"x{index}": FloatDistribution(0, 1) for index in range(5)}, evaluate_wells, -2.0, 0.1, 50),
    "noisy_camel": build_synthetic_problem(test_functions.SixHumpCamel(bounds=[(-2, 2), (-1, 1)]), 0.1, 40, 0.2),
    "mixed_camel": Problem(
        {
            "x": FloatDistribution(-2, 2),
            "y": FloatDistribution(-1, 1),
            "count": IntDistribution(1, 20),
            "kind": CategoricalDistribution(list("abcd")),
        },
        evaluate_mixed_camel,
        0.0,
        0.1,
        40,
    ),
    "mixed_wells": Problem(
        {"x": FloatDistribution(0, 1), "y": FloatDistribution(0, 1), "kind": CategoricalDistribution(list("abcd"))},
        evaluate_mixed_wells,
        0.0,
        0.05,
        30,
    ),
    "ridge_wine": Problem(
        {"alpha": FloatDistribution(1e-6, 1e2, log=True), "gamma": FloatDistribution(1e-5, 10, log=True)},
        lambda params: cross_validate(KernelRidge(kernel="rbf", **params), "wine"),
        0.056475,
        0.001,
        25,
    ),
}
