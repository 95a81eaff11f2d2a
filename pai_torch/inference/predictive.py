"""Runs of a program with its latent sites fixed, and all others sampled."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pai_torch.core.devices import create_generator
from pai_torch.core.errors import InputError
from pai_torch.core.seeding import seed_global_generators
from pai_torch.core.validation import check_count, check_seed
from pai_torch.inference.density import Sites
from pai_torch.inference.program import (
    BoundProgram,
    SiteHandler,
    bind_program,
    call_with_dtype_fallback,
    report_program_errors,
)
from pai_torch.inference.site_samples import stack_sites
from pai_torch.inference.structure import is_deterministic, is_factor

_CHUNK_SIZE = 1024


def set_latent_site(site: Any, value: Tensor) -> None:
    if value.shape != (expected := site["fn"].batch_shape + site["fn"].event_shape):
        raise InputError(
            f"site {site['name']!r} has shape {tuple(expected)} with these arguments, "
            f"but {tuple(value.shape)} in the posterior"
        )
    site["value"] = value


def sample_forward(program: BoundProgram, latents: Sites, num_runs: int, seed: int | None) -> Sites:
    """Return (run, ...) values of each site that is not in `latents`. Observed sites are sampled again."""
    check_seed(seed)
    latents = {name: values.to(program.device) for name, values in latents.items()}

    def run(values: Sites, _: Tensor | None = None) -> Sites:
        outputs: Sites = {}

        def visit(site: Any) -> None:
            if site["name"] in values:
                set_latent_site(site, values[site["name"]])
            elif not is_factor(site):
                if not is_deterministic(site):
                    site["value"] = _expand_to_observation(site).sample()
                outputs[site["name"]] = site["value"]

        with report_program_errors(handler := SiteHandler(visit)):
            program.run(handler)
        return outputs

    with (
        torch.no_grad(),
        seed_global_generators(create_generator(seed, torch.device("cpu")).initial_seed(), program.device),
    ):
        try:
            outputs = torch.vmap(run, randomness="different", chunk_size=_CHUNK_SIZE)(latents, torch.empty(num_runs))
        except (InputError, RuntimeError, ValueError):
            # Some distributions sample in place, and a program may branch on a value.
            outputs = stack_sites(lambda index: run({name: x[index] for name, x in latents.items()}), num_runs)
    return {name: values.cpu() for name, values in outputs.items()}


def sample_prior_predictive(
    program: Callable[..., Any],
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    *,
    num_samples: int = 1000,
    seed: int | None = None,
) -> Sites:
    """Sample a Pyro program from its prior. Observed sites are sampled too, and their data gives their shape.

    Args:
        program: A function that calls `pyro.sample`. It runs on the device of the tensors among its arguments.
        model_args: Its positional arguments. Arrays and data frames become tensors.
        model_kwargs: Its keyword arguments, converted in the same way.
        seed: Repeats a result on the same device. The global generators are left unchanged.

    Returns:
        CPU tensors of shape (num_samples, *site_shape), for each sample site and each deterministic site.
    """
    check_count(num_samples, "num_samples")
    bound = bind_program(program, model_args, model_kwargs)
    return call_with_dtype_fallback(lambda converted: sample_forward(converted, {}, num_samples, seed), bound)


def _expand_to_observation(site: Any) -> Any:
    """A distribution that is shared by many observations, with no plate, gives one sample for each."""
    distribution = site["fn"]
    if site["value"] is None or (shape := torch.as_tensor(site["value"]).shape).numel() <= distribution.shape().numel():
        return distribution
    return distribution.expand(shape[: len(shape) - len(distribution.event_shape)])
