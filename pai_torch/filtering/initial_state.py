"""Flat and very wide priors on the initial state, by de Jong's (1991) augmentation.

The initial state is m + A δ + N(0, P), with a moderate P. The solvers carry A as further columns of the means, so they
never subtract large covariances. The whitened innovations are v + V δ, and δ has a least-squares posterior.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pai_torch.filtering.arguments import can_inspect_values
from pai_torch.filtering.factors import compute_lower_root
from pai_torch.filtering.model import split_diffuse_part
from pai_torch.filtering.system import Moments, Solution, System

# The smoother's relative error can reach the machine epsilon times the square of this ratio to the noise.
_MAX_VARIANCE_RATIO = 1e3
_MIN_SINGULAR_VALUE = 1e-12
_MAX_INFORMATION_GAIN = 1e5
_MAX_NUM_SEGMENT_VALUES = 2**19


class InitialPosterior(NamedTuple):
    """δ is `mean` + `root` ε, plus an unknown vector in the span of `null_basis`. Axes are (series, time or 1, ...).

    `scales` is the column of the units in which `null_basis` is orthonormal, apart from its zero columns.
    """

    mean: Tensor
    root: Tensor
    null_basis: Tensor
    scales: Tensor

    def marginalize(self, state: Moments, matrix: Tensor | None = None) -> Moments:
        """Return the moments of `matrix` x over δ. An undetermined entry has an infinite variance."""
        size = self.root.shape[-1]
        projected = project_moments(state, matrix)
        means, loadings = projected.means[..., :-size], projected.means[..., -size:]
        spread = loadings @ self.root
        covariances = (spread @ spread.mT).add_(projected.covariances)
        if self.null_basis.any():
            magnitudes = (state.means[..., -size:] @ self.scales.squeeze(-1).diag_embed()).norm(dim=-1, keepdim=True)
            magnitudes = magnitudes.amax(1, keepdim=True) if self.root.shape[1] == 1 else magnitudes
            tolerances = 1e-8 * (magnitudes if matrix is None else matrix.abs() @ magnitudes)
            is_unknown = (loadings @ self.null_basis).norm(dim=-1) > tolerances[..., 0]
            covariances.diagonal(0, -2, -1).masked_fill_(is_unknown, torch.inf)
        return Moments(means + loadings @ self.mean, covariances)


def project_moments(state: Moments, matrix: Tensor | None) -> Moments:
    return state if matrix is None else Moments(matrix @ state.means, matrix @ state.covariances @ matrix.mT)


def augment_system(system: System) -> tuple[System, Tensor | None]:
    """Return the system with A, and the root of δ's prior precision. That is None if the prior needs no A."""
    noise_variances = system.transition_covariance[:, :1].detach().diagonal(0, -2, -1)
    observation_noise = system.observation_covariance[:, :1].detach().diagonal(0, -2, -1).amin(-1, keepdim=True)
    design_scale = system.observation_matrix.detach().square().amax((1, 2, 3))[:, None, None]
    # The variance of each state that one step adds, or that one observation leaves.
    scales = noise_variances + (observation_noise / design_scale).nan_to_num(0.0, 0.0)
    if can_inspect_values() and (system.initial_covariance.diagonal(0, -2, -1) <= _MAX_VARIANCE_RATIO * scales).all():
        return system, None
    largest = scales.amax(-1, keepdim=True)
    scales = scales.where(scales > 0, largest.where(largest > 0, 1.0))
    covariance, is_diffuse = split_diffuse_part(system.initial_covariance)
    constant = covariance.detach()
    fraction = (scales / constant.diagonal(0, -2, -1).abs()).amin(-1).clamp(max=0.5)[..., None, None]
    loadings = compute_lower_root(constant) * (1 - fraction).sqrt() + is_diffuse.diag_embed()
    # The difference is zero, and carries the gradient. Adding a finite variance leaves a flat prior flat.
    remainder = fraction * constant + (covariance - constant) + (scales * is_diffuse).diag_embed()
    num_series = len(system.observations)
    means = torch.cat([x.expand(num_series, -1, -1, -1) for x in (system.initial_means, loadings)], -1)
    prior_root = (~is_diffuse).diag_embed().to(means.dtype)[:, 0].expand(num_series, -1, -1)
    return system._replace(initial_means=means, initial_covariance=remainder), prior_root


def integrate_likelihood(
    system: System, solution: Solution, prior_root: Tensor | None
) -> tuple[Tensor, InitialPosterior | None]:
    """Return the log-likelihood of each series with δ integrated out, and the posterior of δ if there is one."""
    if prior_root is None:
        posterior, squares = None, solution.innovations.square().sum((1, 2, 3))
    else:
        posterior, squares = _infer_initial_state(solution.innovations, prior_root)
    num_observed = system.is_observed.sum((1, 2, 3))
    return -0.5 * (squares + solution.log_determinant).add(num_observed, alpha=math.log(2 * math.pi)), posterior


def _infer_initial_state(innovations: Tensor, prior_root: Tensor) -> tuple[InitialPosterior, Tensor]:
    """Return δ's posterior, and for the first column −2 log ∫ exp(−|v + V δ|² / 2) p(δ) dδ, which is differentiable."""
    size = prior_root.shape[-1]
    rows = _stack_rows(_pad_prior(prior_root, innovations), innovations)
    posterior, singular_values = _solve_least_squares(_compress_rows(rows.detach(), size), size)
    is_null = singular_values <= _MIN_SINGULAR_VALUE
    residuals = rows[..., size : size + 1] + rows[..., :size] @ posterior.mean[:, 0, :, :1]
    squares = residuals.square().sum((1, 2))
    log_determinant = 2 * (
        singular_values.masked_fill(is_null, 1.0).log().sum(-1) - posterior.scales.log().sum((1, 2, 3))
    )
    if rows.requires_grad or not can_inspect_values() or is_null.any():
        # In these coordinates the normal equations are the identity, and the Newton step is zero but has a derivative.
        whitened, null_basis = rows[..., :size] @ posterior.root[:, 0], posterior.null_basis[:, 0]
        factor = torch.linalg.cholesky_ex(whitened.mT @ whitened + is_null.diag_embed()).L
        step = torch.linalg.solve_triangular(factor, whitened.mT @ residuals, upper=False)
        squares = squares - step.square().sum((1, 2))
        log_determinant = (
            log_determinant
            + 2 * factor.diagonal(0, -2, -1).log().sum(-1)
            + torch.linalg.slogdet(null_basis.mT @ null_basis + (~is_null).diag_embed())[1]
        )
    num_flat = size - prior_root.sum((1, 2)) - is_null.sum(-1)
    return posterior, squares + log_determinant - num_flat * math.log(2 * math.pi)


def infer_initial_state_by_step(innovations: Tensor, prior_root: Tensor) -> InitialPosterior:
    """Return δ's posterior given the first t steps, for t from 0 to their count.

    A segment of steps that adds little to the information before it takes a cumulative sum, and any other step a QR.
    """
    (num_series, num_steps), size = innovations.shape[:2], prior_root.shape[-1]
    rows, identity = _pad_prior(prior_root, innovations), torch.eye(size).to(prior_root)
    segments, start, max_length = [], 0, 1
    while start <= num_steps:
        base = _solve_least_squares(rows, size)[0]
        window = innovations[:, start : start + max_length]
        whitened = window[..., -size:] @ base.root
        is_moderate = whitened.square().sum((2, 3)).cumsum(1) <= _MAX_INFORMATION_GAIN
        has_same_rank = (window[..., -size:] @ base.null_basis).norm(dim=(2, 3)) <= _MIN_SINGULAR_VALUE
        length = int((is_moderate & has_same_rank).all(0).cumprod(0).sum())
        whitened, residuals = whitened[:, :length], (window[..., :-size] + window[..., -size:] @ base.mean)[:, :length]
        sums = torch.nn.functional.pad(whitened.mT @ torch.cat([whitened, residuals], -1), (0, 0, 0, 0, 1, 0)).cumsum(1)
        factor = torch.linalg.cholesky(identity + sums[..., :size])
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        root = base.root @ inverse.mT
        mean = base.mean - root @ (inverse @ sums[..., size:])
        segments.append((mean, root, base.null_basis.expand_as(root), base.scales.expand(-1, length + 1, -1, -1)))
        rows = _compress_rows(_stack_rows(rows, innovations[:, start : start + length + 1]), size)
        start, max_length = start + length + 1, min(8 * length + 1, _MAX_NUM_SEGMENT_VALUES // (num_series * size**2))
    return InitialPosterior(*(torch.cat(parts, 1) for parts in zip(*segments, strict=True)))


def _pad_prior(prior_root: Tensor, innovations: Tensor) -> Tensor:
    return torch.nn.functional.pad(prior_root, (0, innovations.shape[-1] - prior_root.shape[-1]))


def _stack_rows(rows: Tensor, innovations: Tensor) -> Tensor:
    """Return the innovations as rows [V | v], above the earlier `rows`."""
    return torch.cat([innovations.flatten(1, 2).roll(rows.shape[1], -1), rows], 1)


def _compress_rows(rows: Tensor, size: int) -> Tensor:
    return torch.linalg.qr(rows.nan_to_num(0.0, 0.0, 0.0), mode="r").R[:, :size]


def _solve_least_squares(rows: Tensor, size: int) -> tuple[InitialPosterior, Tensor]:
    """Minimize |v + V δ| for a square V, with its columns normalized so that the rank does not depend on units."""
    norms = rows[..., :size].norm(dim=-2, keepdim=True)
    scales = norms.where(norms > 0, 1.0).reciprocal()
    left, singular_values, right = torch.linalg.svd(rows[..., :size] * scales)
    basis, is_null = (right * scales).mT, singular_values[:, None] <= _MIN_SINGULAR_VALUE
    root = (basis / singular_values[:, None]).masked_fill(is_null, 0.0)
    parts = -root @ (left.mT @ rows[..., size:]), root, basis * is_null, scales.mT
    return InitialPosterior(*(x[:, None] for x in parts)), singular_values
