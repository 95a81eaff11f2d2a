"""HMC, SGLD and SGHMC on a network's weights, with each chain started from its own mode.

A network's weights have too many symmetries for chains to agree on them, so the diagnostics look at its outputs.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pai_torch.core.devices import create_generator
from pai_torch.core.errors import NonFiniteError
from pai_torch.core.progress import track_progress
from pai_torch.core.seeding import derive_seed, seed_global_generators
from pai_torch.inference.diagnostics import compute_chain_statistics
from pai_torch.inference.hmc import ChainState, step_hmc
from pai_torch.inference.langevin import step_langevin
from pai_torch.inference.preconditioning import Preconditioner
from pai_torch.models.networks.density import NetworkDensity
from pai_torch.models.networks.posterior import WeightPosterior
from pai_torch.models.posterior_fitting import select_batch_size

_NUM_WARMUP_ITERATIONS, _WINDOW_LENGTH = 24, 6
_NUM_FISHER_BATCHES, _NUM_POWER_ITERATIONS = 32, 8
_NUM_DIAGNOSED_ROWS = 64
_MAX_NUM_RETRIES = 8


@dataclass(frozen=True)
class Chains:
    """A checkpoint stores these fields. `curvature` is the largest eigenvalue of the Hessian, in units of `scales`."""

    weights: Tensor
    scales: Tensor
    curvature: Tensor
    step_factors: Tensor
    momenta: Tensor
    samples: tuple[Tensor, ...] = ()
    iteration: int = 0


def sample_chains(
    density: NetworkDensity, weights: Tensor, method: str, num_samples: int, num_steps: int, stage: str
) -> WeightPosterior:
    """Return `num_samples` for each chain, `num_steps` gradients apart, with the chains varying fastest."""
    fit, ones = density.fit, torch.ones_like(weights[:, :1])
    saved = fit.checkpoint.load_stage(stage, lambda: vars(Chains(weights, ones, ones, ones, torch.zeros_like(weights))))
    chains = Chains(**saved | {name: x.to(weights) for name, x in saved.items() if isinstance(x, Tensor)})
    total = _NUM_WARMUP_ITERATIONS + num_samples
    with track_progress("Sampling", total - chains.iteration, enabled=fit.settings.show_progress) as advance:
        for iteration in range(chains.iteration, total):
            seed = derive_seed(fit.settings.seed, stage, iteration)
            generator, is_warmup = create_generator(seed, weights.device), iteration < _NUM_WARMUP_ITERATIONS
            with seed_global_generators(seed // 2):
                if is_warmup and not iteration % _WINDOW_LENGTH:
                    chains = _adapt_metric(density, chains, generator)
                scaled = replace(density, scales=chains.scales)
                if method == "hmc":
                    chains = _advance_hmc(scaled, chains, num_steps, generator, is_warmup)
                else:
                    chains = _advance_langevin(scaled, chains, num_steps, generator, method)
            samples = () if is_warmup else (*chains.samples, chains.weights.cpu())
            chains = replace(chains, samples=samples, iteration=iteration + 1)
            fit.checkpoint.store_stage(stage, vars(chains))
            advance(1)
    return WeightPosterior(torch.cat(chains.samples).to(weights), density.statistics)


def compute_output_r_hat(density: NetworkDensity, posterior: WeightPosterior) -> float:
    """Return the median split R-hat of the centered outputs at some rows."""
    rows = density.rows.select_rows(torch.linspace(0, len(density.rows) - 1, _NUM_DIAGNOSED_ROWS).long())
    outputs = density.fit.compute_outputs(posterior, rows)
    whitened = density.fit.likelihood.whiten_outputs(outputs, outputs.mean(0))
    values = whitened.flatten(1).unflatten(0, (-1, len(density.statistics))).transpose(0, 1).cpu()
    return float(torch.as_tensor(compute_chain_statistics(values)["r_hat"]).nan_to_num(1e6).median())


def _adapt_metric(density: NetworkDensity, chains: Chains, generator: torch.Generator) -> Chains:
    """The scales come from the diagonal of the Fisher information, which is the variance of a row's gradient."""
    rows, num_chains = density.rows, len(chains.weights)
    batch_size = min(32, math.ceil(len(rows) / 4))
    batches = rows.sample_batches(_NUM_FISHER_BATCHES, num_chains, batch_size, generator)
    squares = sum(density.evaluate_likelihood(chains.weights, [batch])[1].square() for batch in batches)
    scales = (squares * batch_size / len(rows) / _NUM_FISHER_BATCHES + density.prior_stds**-2).rsqrt()
    density, positions = replace(density, scales=scales), chains.weights / scales
    batch = list(rows.sample_batches(1, 1, rows.chunk_size, generator))
    direction = torch.randn(positions.shape, generator=generator, dtype=positions.dtype, device=positions.device)
    gradients = density.evaluate(positions, batch)[1]
    for _ in range(_NUM_POWER_ITERATIONS):
        unit = torch.nn.functional.normalize(direction)
        direction = (gradients - density.evaluate(positions + 0.1 * unit, batch)[1]) / 0.1
    curvature = direction.norm(dim=1, keepdim=True).nan_to_num(1e6).clamp(min=1)
    return replace(chains, scales=scales, curvature=curvature, step_factors=chains.step_factors.sqrt())


def _advance_hmc(
    density: NetworkDensity, chains: Chains, num_steps: int, generator: torch.Generator, is_warmup: bool
) -> Chains:
    positions = (chains.weights / chains.scales).double()
    jitter = torch.rand(len(positions), 1, generator=generator, dtype=torch.float64, device=positions.device)
    step_sizes = 0.7 * chains.step_factors * chains.curvature.rsqrt() * (0.4 + 0.6 * jitter)
    state, metric = ChainState(positions, *density.evaluate(positions)), Preconditioner(torch.ones_like(positions[0]))
    transition = step_hmc(density, state, metric, step_sizes, num_steps, generator)
    change = (0.5 * is_warmup * (transition.acceptance_rates[:, None] - 0.8)).exp().float()
    weights = (transition.state.positions * chains.scales).float()
    return replace(chains, weights=weights, step_factors=chains.step_factors * change)


def _advance_langevin(
    density: NetworkDensity, chains: Chains, num_steps: int, generator: torch.Generator, method: str
) -> Chains:
    """A batch's noise adds to the temperature its variance, N/B, times half of the step size over the friction."""
    rows, curvature = density.rows, float(chains.curvature.max())
    batch_size = select_batch_size(method, len(rows)) or len(rows)
    noise_limit = min(0.1, 2 / curvature) * batch_size / len(rows) if batch_size < len(rows) else math.inf
    for _ in range(_MAX_NUM_RETRIES):
        factor, weights, memory = float(chains.step_factors.min()), chains.weights, chains.momenta
        step_size, friction = factor * min(0.5 / curvature, noise_limit), None
        if method == "sghmc":
            step_size = factor * min(0.3 / curvature**0.5, noise_limit**0.5)
            friction = max(step_size / noise_limit, 2 / (num_steps * step_size))
        log_likelihoods = []
        for batch in rows.sample_batches(num_steps, len(weights), batch_size, generator):
            values, gradients = density.evaluate_likelihood(weights, [batch])
            noise = torch.randn(weights.shape, generator=generator, dtype=weights.dtype, device=weights.device)
            move, memory = step_langevin(
                density.add_prior_gradients(weights, gradients), memory, noise, step_size, friction
            )
            weights = weights.addcmul(move, chains.scales)
            log_likelihoods.append(values)
        # An unstable step size shows as a fall of the likelihood by more than a nat for each row.
        if (log_likelihoods[0] - torch.stack(log_likelihoods) < len(rows) + 20).all() and weights.isfinite().all():
            return replace(chains, weights=weights, momenta=memory)
        chains = replace(chains, step_factors=chains.step_factors / 2, momenta=torch.zeros_like(weights))
    raise NonFiniteError(f"method={method!r} diverges even at a step size of {step_size:.1e}; use method='hmc'")
