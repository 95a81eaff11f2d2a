"""The sites of a program, found by running it once with validation."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from pai_torch.core.errors import InputError
from pai_torch.inference.program import BoundProgram, SiteHandler, report_program_errors


@dataclass(frozen=True)
class LatentSite:
    """A continuous site, which is the `span` of the flat vector, reshaped to its unconstrained `shape`."""

    span: slice
    shape: torch.Size


@dataclass
class ProgramStructure:
    """`discrete_supports` has the values of each discrete site, and None for one that is not a scalar."""

    latents: dict[str, LatentSite] = field(default_factory=dict)
    discrete_supports: dict[str, Tensor | None] = field(default_factory=dict)
    deterministic_shapes: dict[str, torch.Size] = field(default_factory=dict)
    observations: dict[str, Tensor] = field(default_factory=dict)
    # The singleton axes that an observed value needs, where it has others than its distribution.
    singleton_axes: dict[str, list[bool]] = field(default_factory=dict)
    # The full size and the subsample size.
    subsampled_plates: dict[str, tuple[int, int]] = field(default_factory=dict)
    # The names of the plates of each site.
    plates: dict[str, set[str]] = field(default_factory=dict)
    # The observed sites that are inside their support for some latent values only.
    bounded_observations: set[str] = field(default_factory=set)
    # The observed sites of a discrete distribution that have fractional values, such as soft labels.
    fractional_observations: set[str] = field(default_factory=set)
    size: int = 0
    plate_nesting: int = 0

    def convert_observation(self, site: Any, *, keep_masked: bool = False) -> Tensor:
        """Return the observed value with the shape and the dtype of its distribution."""
        value, distribution = torch.as_tensor(site["value"]), site["fn"]
        if site["name"] in self.singleton_axes:
            sizes = iter(size for size in value.shape if size != 1)
            value = value.reshape(
                [1 if is_singleton else next(sizes) for is_singleton in self.singleton_axes[site["name"]]]
            )
        base = distribution
        while hasattr(base, "base_dist"):
            base = base.base_dist
        mask = site["mask"] if isinstance(site["mask"], Tensor) else getattr(distribution, "_mask", None)
        if isinstance(mask, Tensor) and not keep_masked:
            # A masked NaN would still reach the gradient.
            is_kept = mask.reshape(mask.shape + (1,) * len(distribution.event_shape))
            value = value.where(is_kept, _find_supported_value(distribution))
        return value if isinstance(base, torch.distributions.Categorical) else value.to(torch.get_default_dtype())


def get_unconstrained_shape(distribution: Any, shape: torch.Size) -> torch.Size:
    support = distribution.support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    # An elementwise transform keeps the shape, and asking it would import SymPy.
    return torch.Size(biject_to(distribution.support).inverse_shape(shape) if support.event_dim else shape)


def _find_supported_value(distribution: Any) -> Tensor:
    if distribution.support.is_discrete:
        return torch.zeros(())
    transform = biject_to(distribution.support)
    return transform(torch.zeros(get_unconstrained_shape(distribution, distribution.event_shape))).detach()


def iterate_supports(distribution: Any, value: Tensor, *, is_masked: bool) -> Iterator[tuple[Any, Tensor]]:
    """Yield each constraint with the value that must satisfy it. A transform's codomain omits that of its base."""
    yield distribution.support, value
    while isinstance(distribution, torch.distributions.Independent):
        distribution = distribution.base_dist
    if type(distribution) is dist.TransformedDistribution and not is_masked:
        for transform in reversed(distribution.transforms):
            value = transform.inv(value)
        yield from iterate_supports(distribution.base_dist, value, is_masked=False)


def _depends_on_latents(support: Any, value: Tensor) -> bool:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    if support is constraints.real or support.is_discrete:
        return False
    return any(isinstance(x, Tensor) and x.requires_grad for x in (value, *vars(support).values()))


def is_deterministic(site: Any) -> bool:
    """`poutine.reparam` leaves an observed, masked Delta at the site that it replaces."""
    distribution = site["fn"]
    is_masked = site["is_observed"] and getattr(distribution, "_mask", None) is False
    return bool(site["infer"].get("_deterministic") or (is_masked and isinstance(distribution.base_dist, dist.Delta)))


def is_factor(site: Any) -> bool:
    return bool(site["is_observed"] and site["infer"].get("is_auxiliary"))


def inspect_program(program: BoundProgram) -> ProgramStructure:
    structure = ProgramStructure()

    def visit(site: Any) -> None:
        name, distribution = site["name"], site["fn"]
        if name in structure.plates:
            raise InputError(f"the program has two sites named {name!r}")
        structure.plates[name] = {frame.name for frame in site["cond_indep_stack"]}
        dims = [-frame.dim for frame in site["cond_indep_stack"] if frame.vectorized]
        structure.plate_nesting = max(structure.plate_nesting, len(distribution.batch_shape), *dims)
        if is_deterministic(site):
            structure.deterministic_shapes[name] = site["value"].shape
        elif site["is_observed"]:
            if not is_factor(site):
                _check_observation(site, structure)
        elif distribution.support.is_discrete:
            if not distribution.has_enumerate_support:
                raise InputError(
                    f"the discrete site {name!r} cannot be enumerated: pass its data as obs=, or give it a finite "
                    "support and put it in a plate instead of to_event"
                )
            support = distribution.enumerate_support()
            structure.discrete_supports[name], site["value"] = support if support.ndim == 1 else None, support[0]
        elif isinstance(distribution, dist.Delta):
            raise InputError(f"the latent site {name!r} is a Delta, which has no density; use pyro.deterministic")
        else:
            transform = biject_to(distribution.support)
            shape = get_unconstrained_shape(distribution, distribution.batch_shape + distribution.event_shape)
            structure.latents[name] = LatentSite(slice(structure.size, structure.size + shape.numel()), shape)
            structure.size += shape.numel()
            site["value"] = transform(torch.linspace(0.1, 0.2, shape.numel()).view(shape).requires_grad_())

    def record_plate(name: str, size: int, subsample_size: int) -> None:
        structure.subsampled_plates[name] = size, subsample_size

    handler = SiteHandler(visit)
    # Whatever depends on a continuous latent site then has `requires_grad`.
    with report_program_errors(handler), torch.enable_grad():
        program.run(handler, record_plate)
    if not (structure.latents or structure.discrete_supports):
        raise InputError("the program has no latent site: call pyro.sample without obs=")
    return structure


def _check_observation(site: Any, structure: ProgramStructure) -> None:
    name, shape = site["name"], torch.as_tensor(site["value"]).shape
    expected = site["fn"].batch_shape + site["fn"].event_shape
    if shape != expected and [x for x in shape if x != 1] == [x for x in expected if x != 1]:
        structure.singleton_axes[name] = [size == 1 for size in expected]
    else:
        pairs = list(zip(reversed(shape), reversed(expected), strict=False))
        is_repeated = math.prod(expected[: max(0, len(expected) - len(shape))]) > 1 or any(x == 1 < y for x, y in pairs)
        if (is_repeated and shape.numel() > 1) or any(1 != x != y != 1 for x, y in pairs):
            raise InputError(
                f"site {name!r} has observations of shape {tuple(shape)} and a distribution of shape "
                f"{tuple(expected)}, which do not match or would count each observation several times"
            )
    value = structure.convert_observation(site, keep_masked=True)
    structure.observations[name] = value.detach()
    # A user's distribution need not define `support`.
    with suppress(NotImplementedError, AttributeError):
        if any(_depends_on_latents(*pair) for pair in iterate_supports(site["fn"], value, is_masked=False)):
            structure.bounded_observations.add(name)
        if site["fn"].support.is_discrete and (value % 1 > 0).any():
            structure.fractional_observations.add(name)
