"""The time of a suggestion on Hartmann-6, beside BoTorch's defaults and Optuna's GPSampler.

Target: a quarter of the time of BoTorch's defaults, at 30 and at 300 trials. Each method gets the same random trials,
and then runs its own loop. Its first suggestion has no earlier fit to start from, as in `pai-torch optimize`.
"""

import argparse
import time

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.optimization_methods import METHODS
from benchmarks.optimization_problems import REPORTED_PROBLEMS

_METHOD_NAMES = ("pai-torch", "BoTorch", "GPSampler")
# A number of trials, and the numbers of seeds and of suggestions that are timed.
_CASES = ((30, 4, 10), (300, 3, 6))


def measure_suggestions(method_name: str, num_trials: int, num_suggestions: int, seed: int) -> list[float]:
    """Return the milliseconds of consecutive suggestions."""
    problem = REPORTED_PROBLEMS["hartmann6"]
    method, durations = METHODS[method_name](problem, seed), []
    for point in np.random.default_rng(seed).random((num_trials, len(problem.space))).tolist():
        params = dict(zip(problem.space, point, strict=True))
        method.add(params, problem.evaluate(params))
    for _ in range(num_suggestions):
        start_time = time.perf_counter()
        params = method.suggest()
        durations.append(1000 * (time.perf_counter() - start_time))
        method.add(params, problem.evaluate(params))
    return durations


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    for name in _METHOD_NAMES:
        # The first call of each library imports modules.
        measure_suggestions(name, 12, 2, seed=0)
    for num_trials, num_seeds, num_suggestions in _CASES:
        durations = np.array(
            [
                [measure_suggestions(name, num_trials, num_suggestions, seed) for name in _METHOD_NAMES]
                for seed in range(num_seeds)
            ]
        )
        for label, part in ((f"mean of {num_suggestions}", durations), ("first alone", durations[..., :1])):
            own, botorch, optuna = part.mean((0, 2))
            print(
                f"{num_trials} trials, {label}: {own:.0f} ms; BoTorch {botorch:.0f} ms, ratio {own / botorch:.2f} "
                f"(target: 0.25 or less); GPSampler {optuna:.0f} ms, ratio {own / optuna:.2f} (target: near 1)",
                flush=True,
            )


if __name__ == "__main__":
    # At these sizes, a second thread slows the peers down.
    with threadpool_limits(1):
        main()
