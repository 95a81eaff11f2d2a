"""The joint log density of a program, as a function of one flat, unconstrained vector."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyro.poutine as poutine
import torch
from pyro.infer import config_enumerate, infer_discrete
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from torch import Tensor
from torch.distributions import biject_to

from pai_torch.core.errors import InputError
from pai_torch.inference.likelihoods import sum_log_density
from pai_torch.inference.program import BoundProgram, SiteHandler, call_with_dtype_fallback, report_program_errors
from pai_torch.inference.structure import (
    ProgramStructure,
    get_unconstrained_shape,
    inspect_program,
    is_deterministic,
    is_factor,
    iterate_supports,
)

type Sites = dict[str, Tensor]

# Scalar discrete sites with this many joint values are summed one run at a time, so a program may branch on them.
_MAX_NUM_ASSIGNMENTS = 64


class ProgramDensity:
    """Each evaluation rebuilds the transforms, since a support may depend on another latent value."""

    def __init__(self, program: BoundProgram) -> None:
        self.program, self.structure = call_with_dtype_fallback(lambda x: (x, inspect_program(x)), program)
        self.size, supports = self.structure.size, self.structure.discrete_supports
        scalar_supports = [support for support in supports.values() if support is not None]
        self._assignments: list[Sites] | None = None
        if len(scalar_supports) == len(supports) and math.prod(map(len, scalar_supports)) <= _MAX_NUM_ASSIGNMENTS:
            self._assignments = [dict(zip(supports, x, strict=True)) for x in itertools.product(*scalar_supports)]

    def compute_log_density(self, position: Tensor, rows: Mapping[str, Tensor] | None = None) -> Tensor:
        """Discrete sites are summed out. With `rows`, the indices of subsampled plates, it is an estimate."""
        if self._assignments is None:
            handler = _DensityHandler(self.structure, position.to(self.program.dtype), rows or {}, None)
            traced = poutine.trace(poutine.enum(self._prepare_enumeration(handler), -1 - self.structure.plate_nesting))
            handler.run(self.program, traced)
            evaluator = TraceEinsumEvaluator(traced.trace, True, self.structure.plate_nesting)
            return (evaluator.log_prob(traced.trace) + handler.compute_total()).double()
        totals = [self._run(position, rows, assignment).compute_total() for assignment in self._assignments]
        return (totals[0] if len(totals) == 1 else torch.stack(totals).logsumexp(0)).double()

    def compute_sites(self, position: Tensor, discrete_values: Sites | None = None) -> Sites:
        """Return the value of each continuous latent site and each deterministic one."""
        return self._run(position, None, discrete_values or {}, is_scored=False).values

    def sample_discrete_sites(self, position: Tensor) -> Sites:
        """Sample from the conditional posterior, with the global generator."""
        if self._assignments is not None:
            totals = torch.stack([self._run(position, None, x).compute_total() for x in self._assignments])
            return self._assignments[int(torch.distributions.Categorical(logits=totals).sample())]
        handler = _DensityHandler(self.structure, position.to(self.program.dtype), {}, None)
        traced = poutine.trace(infer_discrete(self._prepare_enumeration(handler), -1 - self.structure.plate_nesting))
        handler.run(self.program, traced)
        return {name: traced.trace.nodes[name]["value"] for name in self.structure.discrete_supports}

    def explain_failure(self, position: Tensor) -> str | None:
        """Return the first site whose log density is not finite, and raise InputError if the program raises."""
        assignment = self._assignments[0] if self._assignments else {}
        handler = _DensityHandler(self.structure, position.to(self.program.dtype), {}, assignment)
        with report_program_errors(handler):
            handler.run(self.program, validate=True)
        return next((name for name, term in handler.terms if not term.isfinite()), None)

    def _prepare_enumeration(self, handler: "_DensityHandler") -> Any:
        return config_enumerate(handler(self.program.function))

    def _run(
        self, position: Tensor, rows: Mapping[str, Tensor] | None, discrete_values: Sites, *, is_scored: bool = True
    ) -> "_DensityHandler":
        handler = _DensityHandler(
            self.structure, position.to(self.program.dtype), rows or {}, discrete_values, is_scored
        )
        handler.run(self.program)
        return handler


class _DensityHandler(SiteHandler):
    """Sets the latent sites. With `discrete_values` of None, Pyro enumerates, and `terms` has the Jacobians alone."""

    def __init__(
        self,
        structure: ProgramStructure,
        position: Tensor,
        rows: Mapping[str, Tensor],
        discrete_values: Sites | None,
        is_scored: bool = True,
    ) -> None:
        super().__init__(self._visit_site)
        self._structure, self._rows, self._discrete_values = structure, rows, discrete_values
        sizes = [site.shape.numel() for site in structure.latents.values()]
        self._parts = dict(zip(structure.latents, position.split(sizes) if sizes else (), strict=True))
        self._position, self._is_scored = position, is_scored
        self.terms: list[tuple[str, Tensor]] = []
        self.values: Sites = {}

    def run(self, program: BoundProgram, wrapped: Any = None, *, validate: bool = False) -> None:
        """`wrapped` replaces the program's function, and already applies this handler."""
        if wrapped is not None:
            program = replace(program, function=wrapped)
        self.is_validating = validate
        handler = self if wrapped is None else SiteHandler(lambda site: None)
        program.run(handler, lambda name, size, subsample_size: self._rows.get(name), validate=validate)
        if missing := self._structure.latents.keys() - self.values.keys():
            raise _build_structure_error(min(missing))

    def compute_total(self) -> Tensor:
        terms = [term for _, term in self.terms]
        return sum(terms[1:], terms[0]) if terms else self._position.new_zeros(())

    def _visit_site(self, site: Any) -> None:
        name = site["name"]
        if is_deterministic(site):
            self.values[name] = site["value"]
            return
        if site["is_observed"]:
            if not is_factor(site):
                site["value"] = self._structure.convert_observation(site)
        elif name in self._structure.latents:
            self._set_latent(site)
        elif name not in self._structure.discrete_supports:
            raise _build_structure_error(name)
        elif self._discrete_values is not None:
            site["value"] = self._discrete_values[name] if name in self._discrete_values else site["fn"].sample()
        if self._is_scored and self._discrete_values is not None and site["mask"] is not False:
            is_masked = isinstance(site["mask"], Tensor)
            if name in self._structure.bounded_observations:
                # Without validation, `log_prob` can be finite outside the support.
                for support, value in iterate_supports(site["fn"], site["value"], is_masked=is_masked):
                    self.terms.append((name, torch.where(support.check(value).all(), 0.0, -torch.inf)))
            is_fractional = name in self._structure.fractional_observations
            if self.is_validating or is_masked or is_fractional or isinstance(site["scale"], Tensor):
                self._add_term(site, site["fn"].log_prob(site["value"]))
            else:
                self._add_term(site, sum_log_density(site["fn"], site["value"]))

    def _set_latent(self, site: Any) -> None:
        name, distribution = site["name"], site["fn"]
        unconstrained = self._parts[name].view(self._structure.latents[name].shape)
        transform = biject_to(distribution.support)
        event_dim = len(get_unconstrained_shape(distribution, distribution.event_shape))
        # Subsampling scales the Jacobian, and `poutine.scale` does not.
        jacobian_scale = 1.0
        for frame in site["cond_indep_stack"]:
            if frame.name in self._rows:
                if not frame.vectorized:
                    raise InputError(f"the plate {frame.name!r} of site {name!r} subsamples, so it must be vectorized")
                unconstrained = unconstrained.index_select(frame.dim - event_dim, self._rows[frame.name])
                jacobian_scale *= frame.full_size / len(self._rows[frame.name])
        if isinstance(site["mask"], Tensor):
            # An entry that a mask leaves out would have an improper density. It keeps its prior instead.
            site["mask"] = None
        site["value"] = self.values[name] = transform(unconstrained)
        # Pyro's enumeration takes a site with a value for a latent one only if it is marked as observed.
        site["is_observed"] = True
        if self._is_scored and site["value"] is not unconstrained:
            log_jacobian = transform.log_abs_det_jacobian(unconstrained, site["value"])
            self._add_term(site | {"mask": None, "scale": jacobian_scale}, log_jacobian)

    def _add_term(self, site: Any, log_densities: Tensor) -> None:
        if isinstance(site["mask"], Tensor):
            log_densities = log_densities.where(site["mask"], 0.0)
        is_scaled = isinstance(site["scale"], Tensor) or site["scale"] != 1
        self.terms.append((site["name"], (log_densities * site["scale"] if is_scaled else log_densities).sum()))


def _build_structure_error(name: str) -> InputError:
    return InputError(f"the latent site {name!r} exists in some runs of the program only; sample it before the branch")
