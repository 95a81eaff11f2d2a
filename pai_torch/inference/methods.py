"""`infer_posterior`: the choice and the run of an inference method."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pai_torch.core.devices import create_generator, sample_standard_normal
from pai_torch.core.errors import ConvergenceWarning, InputError
from pai_torch.core.progress import show_activity
from pai_torch.core.seeding import draw_seed, seed_global_generators
from pai_torch.core.validation import check_choice, check_count, check_nonnegative, check_seed
from pai_torch.inference import diagnostics as checks
from pai_torch.inference.density import ProgramDensity
from pai_torch.inference.diagnostics import Diagnostics
from pai_torch.inference.hmc import EnsembleHMC
from pai_torch.inference.langevin import MAX_TEMPERATURE_ERROR, LangevinSampler
from pai_torch.inference.laplace import find_mode, fit_laplace
from pai_torch.inference.nuts import SequentialNUTS
from pai_torch.inference.posterior import Posterior
from pai_torch.inference.program import bind_program
from pai_torch.inference.site_samples import SiteSamples
from pai_torch.inference.stopping import Sampler, run_until_converged
from pai_torch.inference.svi import fit_guide
from pai_torch.inference.target import Target

# The values that `infer_posterior` accepts for `method` and for `guide`.
METHODS = ("hmc", "nuts", "laplace", "svi", "sgld", "sghmc")
GUIDES = ("auto", "full_rank", "mean_field")

_MAX_DENSE_GAUSSIAN_SIZE, _MAX_AUTO_FULL_RANK_SIZE = 2000, 100
_MAX_NUM_SAMPLE_VALUES = 2**29
# A batched gradient on a CPU takes about as long for this many intermediate values as for its calls.
_NUM_OVERHEAD_VALUES = 400_000
_NUM_DIAGNOSED_SAMPLES = 2048
_MAX_NUM_GRADIENTS = 40_000


def infer_posterior(
    program: Callable[..., Any],
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    *,
    method: str = "hmc",
    num_chains: int | None = None,
    num_samples: int | None = None,
    min_ess: float = 1000,
    guide: str = "auto",
    seed: int | None = None,
    device: str | torch.device = "auto",
    show_progress: bool = True,
) -> Posterior:
    """Sample the posterior of a Pyro program. If the diagnostics fail, warn, and set `converged` to False.

    Args:
        program: A function that calls `pyro.sample`, with `obs=` at the observed sites.
        model_args: Its positional arguments. Arrays and data frames become tensors. Floating-point ones are
            float64, or float32 if the program holds float32 tensors or modules that require that.
        model_kwargs: Its keyword arguments, converted in the same way.
        method: "hmc" runs many chains as one batch, and becomes "nuts" for a program that cannot be vectorized.
            "laplace" and "svi" fit a Gaussian. "svi", "sgld" and "sghmc" use minibatches where a plate has a
            `subsample_size`; the others use all rows.
        num_chains: Default: 16 or 32 by the program's cost, more for a high `min_ess`, and 4 for "nuts".
        num_samples: For each chain, at least. Sampling continues until the diagnostics pass. For "laplace" and
            "svi" it is the total, 4,000 by default.
        min_ess: The bulk and tail effective sample size to reach.
        guide: For "svi": "mean_field", "full_rank", or "auto", which is full rank up to 100 latent values.
        seed: Repeats a result on the same device. The global generators are left unchanged.
        device: "auto" is the device of the tensors among the arguments, or else the CPU.
        show_progress: Whether to show a spinner with the elapsed time, on a terminal.

    Raises:
        InputError: For an invalid argument, a program that raises, or one that has no fixed, finite density.
    """
    check_choice(method, METHODS, "method")
    check_choice(guide, GUIDES, "guide")
    check_nonnegative(min_ess, "min_ess")
    check_seed(seed)
    check_count(2 if num_chains is None else num_chains, "num_chains")
    check_count(8 if num_samples is None else num_samples, "num_samples", minimum=8)
    bound = bind_program(program, model_args, model_kwargs, device)
    generator = create_generator(seed, bound.device)
    with (
        # Pyro's distributions and its NUTS kernel take no generator.
        seed_global_generators(draw_seed(generator), bound.device),
        show_activity("Inferring", enabled=show_progress),
        torch.no_grad(),
    ):
        target = Target(ProgramDensity(bound))
        if (discrete := target.density.structure.discrete_supports) and method not in ("hmc", "nuts"):
            raise InputError(
                f"method={method!r} does not support the discrete site {next(iter(discrete))!r}; use 'nuts'"
            )
        if method == "hmc" and not target.is_vectorized:
            method = "nuts"
        if method in ("laplace", "svi") or not target.size:
            posterior = _approximate(target, method, guide, num_samples or 4000, generator)
        else:
            posterior = _sample_chains(target, method, num_chains, num_samples, min_ess, generator)
    if not posterior.converged:
        warnings.warn(posterior.describe_convergence(), ConvergenceWarning, stacklevel=2)
    return posterior


def _collect_samples(target: Target, positions: Tensor) -> SiteSamples:
    return SiteSamples(target.density, positions, target.cost, is_vectorized=target.is_vectorized)


def _check_sample_count(count: int, target: Target) -> None:
    if count * target.size > _MAX_NUM_SAMPLE_VALUES:
        raise InputError(f"{count:,} samples of {target.size:,} values exceed the limit of {_MAX_NUM_SAMPLE_VALUES:,}")


def _select_num_chains(target: Target, method: str, min_ess: float) -> int:
    if method == "nuts" or not target.is_vectorized:
        return 4
    affordable = _NUM_OVERHEAD_VALUES * (1 + (min_ess > 8000)) // target.cost if target.device.type == "cpu" else 1024
    # Each chain needs over 100 samples for its R-hat, so only a long run gains from many.
    return max(16, min(1024, 32 * math.ceil(min_ess / 8000), 16 * (affordable // 16)))


def _sample_chains(
    target: Target,
    method: str,
    num_chains: int | None,
    num_samples: int | None,
    min_ess: float,
    generator: torch.Generator,
) -> Posterior:
    num_chains = num_chains or _select_num_chains(target, method, min_ess)
    num_samples = num_samples or max(160, int(1.6 * min_ess / num_chains))
    _check_sample_count(num_chains * num_samples, target)
    is_nested = (
        method == "hmc" and num_chains >= checks.MIN_NUM_NESTED_CHAINS and not num_chains % checks.SUPERCHAIN_SIZE
    )
    sampler: Sampler
    if method in ("sgld", "sghmc"):
        sampler = LangevinSampler(target, num_chains, generator, has_momentum=method == "sghmc")
    else:
        starts = target.draw_starting_points(num_chains, generator)
        starts = starts[:: checks.SUPERCHAIN_SIZE].repeat_interleave(checks.SUPERCHAIN_SIZE, 0) if is_nested else starts
        sampler = (EnsembleHMC if method == "hmc" else SequentialNUTS)(target, starts, generator)

    def build_posterior(positions: Tensor, is_divergent: Tensor) -> Posterior:
        samples = _collect_samples(target, positions)
        diagnostics = checks.diagnose_chains(samples.stack_columns(), is_divergent, min_ess, is_nested=is_nested)
        problems = list(diagnostics.problems)
        if (positions == positions[:, :1]).flatten(1).all(1).any():
            problems.append("a chain did not move")
        if (
            isinstance(sampler, LangevinSampler)
            and sampler.measure_temperature_error(positions) > MAX_TEMPERATURE_ERROR
        ):
            problems.append("the step size or the minibatch noise biases the samples")
        diagnostics = replace(diagnostics, problems=tuple(problems))
        return Posterior(samples, method, diagnostics, is_divergent.cpu(), target.density)

    return run_until_converged(sampler, build_posterior, num_samples, _MAX_NUM_GRADIENTS)


def _approximate(target: Target, method: str, guide: str, num_samples: int, generator: torch.Generator) -> Posterior:
    """A program with discrete sites alone has an empty Gaussian, and exact samples."""
    is_dense = (
        method == "laplace" or guide == "full_rank" or (guide == "auto" and target.size <= _MAX_AUTO_FULL_RANK_SIZE)
    )
    if is_dense and target.size > _MAX_DENSE_GAUSSIAN_SIZE:
        raise InputError(
            f"a full-rank Gaussian takes at most {_MAX_DENSE_GAUSSIAN_SIZE:,} latent values, got {target.size:,}"
        )
    _check_sample_count(num_samples, target)
    positions, diagnostics = sample_standard_normal((num_samples, target.size), generator), Diagnostics()
    if target.size:
        if method == "laplace":
            gaussian = fit_laplace(target, find_mode(target, generator))
        else:
            gaussian = fit_guide(target, generator, is_full_rank=is_dense)
        noise, positions = positions, gaussian.mean + gaussian.root.apply(positions)
        values, gradients = target.evaluate(positions[:_NUM_DIAGNOSED_SAMPLES])
        whitened = noise[:_NUM_DIAGNOSED_SAMPLES], values, gaussian.root.apply_transpose(gradients)
        diagnostics = checks.diagnose_gaussian(*whitened, is_optimal=gaussian.converged)
    is_divergent = torch.zeros(1, num_samples, dtype=torch.bool)
    return Posterior(_collect_samples(target, positions[None]), method, diagnostics, is_divergent, target.density)
