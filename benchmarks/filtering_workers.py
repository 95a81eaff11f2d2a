"""The problems of `filtering_speed`, and its measurements that need a process of their own.

The dynamax worker runs in an environment without torch, so each library is imported where it is used.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

type Case = tuple[int, int, int, int]


def create_problem(case: Case, missing_fraction: float) -> tuple[list[np.ndarray], np.ndarray]:
    """Return [F, Q, H, R, m, P], and observations, for (num_series, num_steps, state_size, observation_size)."""
    num_series, num_steps, state_size, size = case
    random, identity = np.random.default_rng(0), np.eye(state_size)
    transition = 0.95 * np.linalg.qr(random.normal(size=(state_size, state_size)))[0]
    design, noise = random.normal(size=(size, state_size)), 0.7 * np.eye(size) + 0.3
    y = random.normal(size=(num_series, num_steps, size))
    y[random.random(y.shape) < missing_fraction] = np.nan
    return [transition, 0.1 * identity, design, noise, np.zeros(state_size), 10 * identity], y


def load_own_smoother() -> Callable[..., Any]:
    from pai_torch.filtering import LinearGaussianStateSpaceModel, run_kalman_smoother

    def smooth(matrices: list[np.ndarray], y: np.ndarray) -> Any:
        result = run_kalman_smoother(LinearGaussianStateSpaceModel(*matrices), y, device="cpu")
        return result.smoothed_means.numpy(), result.smoothed_covariances.numpy(), result.log_likelihood.numpy()

    return smooth


def load_dynamax_smoother() -> Callable[..., Any]:
    import jax
    from dynamax.linear_gaussian_ssm.inference import lgssm_smoother, make_lgssm_params

    jax.config.update("jax_enable_x64", True)

    @jax.jit
    def smooth(matrices: list[np.ndarray], y: np.ndarray) -> Any:
        transition, transition_noise, design, noise, mean, covariance = matrices
        parameters = make_lgssm_params(mean, covariance, transition, transition_noise, design, noise)
        if len(y) == 1:
            result = lgssm_smoother(parameters, y[0])
        else:
            result = jax.vmap(lambda series: lgssm_smoother(parameters, series))(y)
        return result.smoothed_means, result.smoothed_covariances, result.marginal_loglik

    return lambda *arguments: jax.block_until_ready(smooth(*arguments))


def main() -> None:
    """Smooth one case twice. dynamax takes no missing values, so there are none."""
    library, problem = sys.argv[1], create_problem(json.loads(sys.argv[2]), 0.0)
    start_time = time.perf_counter()
    smooth = load_dynamax_smoother() if library == "dynamax" else load_own_smoother()
    results, initial_memory = {"import": time.perf_counter() - start_time}, read_peak_megabytes()
    for name in ("first", "second"):
        start_time = time.perf_counter()
        results["log_likelihood"] = float(smooth(*problem)[2].sum())
        results[name] = time.perf_counter() - start_time
    print(json.dumps(results | {"megabytes": read_peak_megabytes() - initial_memory}))


def read_peak_megabytes() -> float:
    """Unlike `ru_maxrss`, Linux's VmHWM does not start from the parent's peak."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


if __name__ == "__main__":
    main()
