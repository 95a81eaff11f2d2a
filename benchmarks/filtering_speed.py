"""The Kalman smoother beside statsmodels, dynamax and FilterPy. Each line has a measured ratio and its target.

A time includes building the model. All results are float64, and are checked against the peer's.
"""

import argparse
import json
import math
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filterpy.kalman import KalmanFilter
from statsmodels.datasets import co2, nile
from statsmodels.tsa.statespace.kalman_smoother import SMOOTHER_STATE, SMOOTHER_STATE_COV, KalmanSmoother
from statsmodels.tsa.statespace.structural import UnobservedComponents

from benchmarks.filtering_workers import Case, create_problem, load_own_smoother
from pai_torch.filtering import (
    LinearGaussianStateSpaceModel,
    OnlineKalmanFilter,
    build_local_level,
    build_local_linear_trend,
    build_seasonal,
    fit_state_space_model,
)

SIZES = (2, 1), (2, 2), (4, 1), (4, 2), (13, 1), (13, 3)
PROCESS_SIZES = (2, 1), (4, 2), (13, 1)
LARGE_CASES = [(*shape, *sizes) for shape in ((1, 100_000), (1000, 200)) for sizes in SIZES]
SHORT_CASES = [(1, 100, *sizes) for sizes in SIZES]


def measure_alternately(functions: list[Callable[[], Any]], num_repetitions: int) -> tuple[list[float], list[Any]]:
    """Return each function's least time and its result. Taking turns exposes them to the same machine load."""
    seconds, results = [math.inf] * len(functions), [None] * len(functions)
    for index, function in list(enumerate(functions)) * num_repetitions:
        start_time = time.perf_counter()
        results[index] = function()
        seconds[index] = min(seconds[index], time.perf_counter() - start_time)
    return seconds, results


def report_ratio(label: str, seconds: float, peer_seconds: float, target: float | None, note: str = "") -> None:
    ratio = peer_seconds / seconds
    verdict = "no target" if target is None else f"target {target:g}x: {'met' if ratio >= target else 'MISSED'}"
    print(
        f"  {label:<36} {seconds * 1e3:9.3f} ms, peer {peer_seconds * 1e3:9.3f} ms: {ratio:5.2f}x ({verdict}){note}",
        flush=True,
    )


def describe_case(case: Case) -> str:
    return "{:,} x {:,}, state {}, observed {}".format(*case)


def smooth_with_statsmodels(matrices: list[Any], y: np.ndarray) -> Any:
    """It is asked for the state's moments alone. The last series' results are returned."""
    transition, transition_noise, design, noise, mean, covariance = matrices
    options = {"transition": transition, "state_cov": transition_noise, "design": design, "obs_cov": noise}
    for series in y:
        smoother = KalmanSmoother(len(design), len(mean), selection=np.eye(len(mean)), **options)
        smoother.bind(series)
        if covariance is None:
            smoother.initialize_diffuse()
        else:
            smoother.initialize_known(mean, covariance)
        result = smoother.smooth(smoother_output=SMOOTHER_STATE | SMOOTHER_STATE_COV)
    return result.smoothed_state.T, result.smoothed_state_cov.T


def compare_with_statsmodels(case: Case, target: float | None, *, is_diffuse: bool = False) -> None:
    matrices, y = create_problem(case, 0.15)
    matrices = [*matrices[:-1], None] if is_diffuse else matrices
    functions = [partial(smooth, matrices, y) for smooth in (load_own_smoother(), smooth_with_statsmodels)]
    seconds, (actual, expected) = measure_alternately(functions, 200 if case in SHORT_CASES else 2)
    # The exact diffuse smoother of statsmodels loses digits in its first steps.
    steps = slice(50 * is_diffuse, None)
    for own_values, peer_values in zip(actual, expected, strict=False):
        np.testing.assert_allclose(own_values[-1][steps], peer_values[steps], atol=1e-6)
    report_ratio(describe_case(case), *seconds, target)


def run_worker(python: str | Path, library: str, case: Case) -> dict[str, float]:
    command = [python, "-m", "benchmarks.filtering_workers", library, json.dumps(case)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=Path(__file__).parents[1]).stdout)


def compare_with_dynamax(python: Path) -> None:
    if not python.exists():
        print(f"  NOT MEASURED: {python} does not exist; pass --dynamax-python")
        return
    for case in (x for x in LARGE_CASES if x[2:] in PROCESS_SIZES):
        own, peer = run_worker(sys.executable, "pai_torch", case), run_worker(python.absolute(), "dynamax", case)
        np.testing.assert_allclose(own["log_likelihood"], peer["log_likelihood"], rtol=1e-6)
        note = (
            f"; compilation {peer['first'] - peer['second']:.2f} s, second call {peer['second'] / own['second']:.2f}x, "
            f"with the imports {(peer['import'] + peer['first']) / (own['import'] + own['first']):.2f}x"
        )
        report_ratio(describe_case(case), own["first"], peer["first"], 2, note)


def measure_growth() -> None:
    for sizes in PROCESS_SIZES:
        short, long = (run_worker(sys.executable, "pai_torch", (1, length, *sizes)) for length in (10**5, 10**6))
        print(
            f"  state {sizes[0]}, observed {sizes[1]}: time {long['second'] / short['second']:.1f}x, memory "
            f"{long['megabytes'] / short['megabytes']:.1f}x (target about 10x or less); {long['second']:.2f} s and "
            f"{long['megabytes']:,.0f} MB"
        )


def compare_online_steps(state_size: int, size: int, num_steps: int = 500) -> None:
    matrices, (y,) = create_problem((1, num_steps, state_size, size), 0.0)
    online, peer = OnlineKalmanFilter(LinearGaussianStateSpaceModel(*matrices)), KalmanFilter(state_size, size)

    def filter_own() -> np.ndarray:
        state = online.initial_state
        for row in y:
            state = online.predict(online.update(state, row))
        return state.mean

    def filter_with_filterpy() -> np.ndarray:
        peer.F, peer.Q, peer.H, peer.R, peer.x, peer.P = matrices
        for row in y:
            peer.update(row)
            peer.predict()
        return peer.x

    seconds, means = measure_alternately([filter_own, filter_with_filterpy], 10)
    np.testing.assert_allclose(*means, atol=1e-9)
    report_ratio(f"state {state_size}, observed {size}", *(x / num_steps for x in seconds), 1)


def compare_fits() -> None:
    """statsmodels scores both optima, since the two diffuse likelihoods differ by a constant."""
    volume = nile.load_pandas().data["volume"].to_numpy()
    monthly = co2.load_pandas().data["co2"].resample("MS").mean().to_numpy()
    for name, y, structure, options in (
        ("Nile", volume, build_local_level(), {"level": "llevel"}),
        ("CO2", monthly, build_local_linear_trend() + build_seasonal(12), {"level": "lltrend", "seasonal": 12}),
    ):
        peer = UnobservedComponents(y, use_exact_diffuse=True, **options)
        with warnings.catch_warnings(action="ignore"):
            functions = [partial(fit_state_space_model, structure, y, device="cpu"), partial(peer.fit, disp=False)]
            seconds, (fit, peer_fit) = measure_alternately(functions, 2)
        actual = peer.loglike([float(std) ** 2 for std in fit.parameters.values()])
        verdict = "met" if actual >= peer_fit.llf - 1e-6 else "MISSED"
        report_ratio(name, *seconds, None, f"; log-likelihood {actual:.6f}, peer {peer_fit.llf:.6f}: {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dynamax-python", type=Path, default=Path(".venv-3.14/bin/python"), help="It has dynamax.")
    dynamax_python = parser.parse_args().dynamax_python
    print("statsmodels, with 15% of the values missing (series x steps)")
    for case in SHORT_CASES + LARGE_CASES:
        compare_with_statsmodels(case, 0.5 if case in SHORT_CASES else 5 if case[2] <= 4 else 2)
    print("statsmodels, with an exact diffuse start")
    for case in (SHORT_CASES[0], SHORT_CASES[4], LARGE_CASES[0], LARGE_CASES[4]):
        compare_with_statsmodels(case, None, is_diffuse=True)
    print("FilterPy, one update and one prediction")
    for sizes in SIZES:
        compare_online_steps(*sizes)
    print("statsmodels, maximum likelihood")
    compare_fits()
    print("From 100,000 to 1,000,000 steps")
    measure_growth()
    print("dynamax, the first call in a process")
    compare_with_dynamax(dynamax_python)


if __name__ == "__main__":
    main()
