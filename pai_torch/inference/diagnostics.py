"""Convergence diagnostics, from ArviZ."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from arviz_stats.base import array_stats
from torch import Tensor

MAX_R_HAT, MAX_PARETO_K = 1.01, 0.7
_MAX_GRADIENT_ERROR = 0.5
# Consecutive chains in groups of this size start from one point.
SUPERCHAIN_SIZE, MIN_NUM_NESTED_CHAINS = 4, 32
# One divergence is tolerated in this many transitions.
_NUM_TRANSITIONS_PER_DIVERGENCE = 5000
_MAX_NUM_SCREENED_VALUES, _MAX_NUM_DIAGNOSED_SAMPLES = 32, 10_000


@dataclass(frozen=True)
class Diagnostics:
    """The worst value of each diagnostic over the sites. Those that do not apply to a method are None.

    Attributes:
        r_hat: The rank-normalized split R-hat. It must be under 1.01.
        nested_r_hat: The R-hat between groups of chains that share a starting point, for "hmc" with 32 chains or more.
        ess_bulk: The bulk effective sample size, over all chains.
        ess_tail: The effective sample size of the 5% and 95% quantiles.
        pareto_k: The tail index of the importance weights of a Gaussian approximation. It must be at most 0.7.
        problems: One message for each convergence condition that failed.
    """

    r_hat: float | None = None
    nested_r_hat: float | None = None
    ess_bulk: float | None = None
    ess_tail: float | None = None
    num_divergences: int = 0
    pareto_k: float | None = None
    problems: tuple[str, ...] = ()


def compute_chain_statistics(values: Tensor) -> dict[str, np.ndarray]:
    """Return the rank-normalized R-hat and the bulk and tail ESS of (chain, sample, column) values."""
    array = values.cpu().double().permute(2, 0, 1).numpy()
    with warnings.catch_warnings(action="ignore"):
        return {
            "ess_bulk": array_stats.ess(array, method="bulk"),
            "ess_tail": array_stats.ess(array, method="tail", prob=(0.05, 0.95)),
            "r_hat": array_stats.rhat(array) if len(values) > 1 else np.full(len(array), np.nan),
        }


def has_excess_divergences(is_divergent: Tensor) -> bool:
    return int(is_divergent.sum()) > is_divergent.numel() // _NUM_TRANSITIONS_PER_DIVERGENCE


def diagnose_chains(values: Tensor, is_divergent: Tensor, min_ess: float, *, is_nested: bool) -> Diagnostics:
    """Judge (chain, sample, column) values. The ESS of a long run is extrapolated from some chains."""
    num_divergences, problems = int(is_divergent.sum()), []
    if has_excess_divergences(is_divergent):
        problems.append(f"{num_divergences:,} transitions diverged")
    values = _screen_columns(values.double())
    # Ranking every sample of a long run would take longer than drawing it, so ArviZ gets a part of the chains.
    num_chains = SUPERCHAIN_SIZE * math.ceil(_MAX_NUM_DIAGNOSED_SAMPLES / (SUPERCHAIN_SIZE * values.shape[1]))
    subset = values[: max(num_chains, MIN_NUM_NESTED_CHAINS if is_nested else SUPERCHAIN_SIZE)]
    statistics = {
        key: np.nan_to_num(x, nan=1.0 if key == "r_hat" else np.inf)
        for key, x in compute_chain_statistics(subset).items()
    }
    bulk, tail = (float(statistics[key].min()) * len(values) / len(subset) for key in ("ess_bulk", "ess_tail"))
    r_hat, nested_r_hat = float(statistics["r_hat"].max()), None
    if len(subset) < len(values):
        r_hat = max(r_hat, float(_compute_classic_r_hat(values).max()))
    if is_nested:
        array, superchains = subset.cpu().permute(2, 0, 1).numpy(), np.arange(len(subset)) // SUPERCHAIN_SIZE
        with warnings.catch_warnings(action="ignore"):
            nested_r_hat = float(np.nan_to_num(array_stats.rhat_nested(array, superchains), nan=1.0).max())
    if (worst := max(r_hat, nested_r_hat or 1)) >= MAX_R_HAT:
        problems.append(f"the chains disagree (R-hat {worst:.3f}, above {MAX_R_HAT})")
    if min(bulk, tail) < min_ess:
        problems.append(f"the effective sample size is {min(bulk, tail):.0f}, below {min_ess:.0f}")
    return Diagnostics(r_hat, nested_r_hat, bulk, tail, num_divergences, None, tuple(problems))


def diagnose_gaussian(noise: Tensor, values: Tensor, gradients: Tensor, *, is_optimal: bool) -> Diagnostics:
    """Judge a Gaussian by the log density and its whitened gradients at samples, which are `noise` when whitened."""
    pareto_k = compute_pareto_k(values + noise.square().sum(1) / 2)
    # Pareto k misses even a correlation of 0.95 that a diagonal guide ignores. This is its square.
    gradient_error = float((gradients + noise).square().mean(0).max())
    problems = [] if is_optimal else ["the optimizer did not reach an optimum"]
    if pareto_k > MAX_PARETO_K or gradient_error > _MAX_GRADIENT_ERROR:
        measures = f"Pareto k {pareto_k:.2f}, squared gradient error {gradient_error:.2g}"
        problems.append(f"the Gaussian fits the posterior poorly ({measures}); use 'hmc'")
    return Diagnostics(pareto_k=pareto_k, problems=tuple(problems))


def compute_pareto_k(log_weights: Tensor) -> float:
    """Return the tail index of importance weights. Above 0.7, the proposal misses a part of the posterior."""
    log_weights = log_weights.cpu() - log_weights.max().cpu()
    if not log_weights.isfinite().any():
        return math.inf
    weights = log_weights.exp()
    # Nearly equal weights have no tail, and the fit would describe rounding error or a slight skew.
    if weights.max() < 3 * weights.mean():
        return 0.0
    with warnings.catch_warnings(action="ignore"):
        k = float(array_stats.pareto_khat(weights.numpy()[None], r_eff=1.0, tail="right"))
    return k if math.isfinite(k) else math.inf


def _screen_columns(values: Tensor) -> Tensor:
    """Keep the columns whose half-chains differ most in location or in scale."""
    if values.shape[2] <= _MAX_NUM_SCREENED_VALUES:
        return values
    r_hats = torch.maximum(*map(_compute_classic_r_hat, (values, (values - values.mean((0, 1))).abs())))
    return values[..., r_hats.topk(_MAX_NUM_SCREENED_VALUES).indices]


def _compute_classic_r_hat(values: Tensor) -> Tensor:
    """Return the split R-hat of each column, without ranks."""
    length = values.shape[1] // 2
    variances, means = torch.var_mean(values[:, : 2 * length].unflatten(1, (2, length)), 2)
    return (1 - 1 / length + means.var((0, 1)) / variances.mean((0, 1))).sqrt().nan_to_num(1.0)
