"""The matrices of each structural component.

`steps` is (time or 1, 1, 1), and a standard deviation is (..., 1, 1, 1), so that both broadcast against matrices.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.filtering.arguments import can_inspect_values


class Block(NamedTuple):
    """An `initial_covariance` of None is diffuse."""

    transition_matrix: Tensor
    transition_covariance: Tensor
    observation_matrix: Tensor
    initial_covariance: Tensor | None = None


def build_block_diagonal(matrices: Sequence[Tensor]) -> Tensor:
    """Like `torch.block_diag` for square matrices, with batch axes that broadcast."""
    size, start, padded = sum(x.shape[-1] for x in matrices), 0, []
    for matrix in matrices:
        padded.append(torch.nn.functional.pad(matrix, (start, size - start - matrix.shape[-1]) * 2))
        start += matrix.shape[-1]
    return sum(padded[1:], padded[0])


def _build_level(steps: Tensor, level_std: Tensor) -> Block:
    return Block(steps.new_ones(1, 1), level_std**2 * steps, steps.new_ones(1, 1))


def _build_trend(steps: Tensor, level_std: Tensor, slope_std: Tensor) -> Block:
    """Whole steps repeat the textbook's discrete transition. With any other step, the slope is a Brownian motion."""
    transition, slope_noise = _integrate_brownian_motion(steps)
    if _are_whole(steps):
        cross = steps * (steps - 1) / 2
        slope_noise = _stack_matrix([[cross * (2 * steps - 1) / 3, cross], [cross, steps]])
    design = steps.new_tensor([[1, 0]])
    return Block(transition, level_std**2 * steps * design.T @ design + slope_std**2 * slope_noise, design)


def _build_velocity(steps: Tensor, num_dimensions: int, acceleration_std: Tensor) -> Block:
    identity = torch.eye(num_dimensions).to(steps)
    transition, noise = (torch.kron(x, identity[None]) for x in _integrate_brownian_motion(steps))
    return Block(transition, acceleration_std**2 * noise, torch.eye(num_dimensions, 2 * num_dimensions).to(steps))


def _build_seasonal(steps: Tensor, period: float, num_harmonics: int | None, seasonal_std: Tensor) -> Block:
    if num_harmonics is None:
        _check_unit_steps(steps, "a seasonal component without num_harmonics")
        return _build_companion(-steps.new_ones(1, int(period) - 1), seasonal_std)
    rotations = []
    for harmonic in range(1, num_harmonics + 1):
        angles = 2 * math.pi * (steps * harmonic / period % 1)
        cosines, sines = angles.cos(), angles.sin()
        # At whole steps, the highest harmonic of an even period only alternates in sign.
        is_alternating = 2 * harmonic == period and _are_whole(steps)
        rotations.append(cosines if is_alternating else _stack_matrix([[cosines, sines], [-sines, cosines]]))
    transition = build_block_diagonal(rotations)
    identity = torch.eye(transition.shape[-1]).to(steps)
    return Block(transition, seasonal_std**2 * steps * identity, identity[::2].sum(0, keepdim=True))


def _build_autoregression(
    steps: Tensor, order: int, autoregressive_coefficients: Tensor, innovation_std: Tensor
) -> Block:
    """The start is stationary: P = F P Fᵀ + Q."""
    _check_unit_steps(steps, "an autoregressive component")
    if autoregressive_coefficients.shape[-1:] != (order,):
        shape = tuple(autoregressive_coefficients.shape)
        raise InputError(f"autoregressive_coefficients must have shape (..., {order}), got {shape}")
    block = _build_companion(autoregressive_coefficients[..., None, None, :], innovation_std)
    transition, identity = block.transition_matrix[..., 0, :, :], torch.eye(order**2).to(steps)
    operator = identity - torch.einsum("...ij,...kl->...ikjl", transition, transition).flatten(-4, -3).flatten(-2)
    covariance = torch.linalg.inv_ex(operator).inverse[..., 0].unflatten(-1, (order, order))
    is_stationary = (torch.linalg.cholesky_ex(covariance).info == 0) & covariance.isfinite().all(-1).all(-1)
    if can_inspect_values() and not is_stationary.all():
        raise InputError("autoregressive_coefficients must describe a stationary process")
    covariance = innovation_std[..., 0] ** 2 * covariance.where(is_stationary[..., None, None], torch.nan)
    return block._replace(initial_covariance=covariance)


def _build_companion(first_row: Tensor, std: Tensor) -> Block:
    identity = torch.eye(first_row.shape[-1]).to(first_row)
    transition = torch.cat([first_row, identity[:-1].expand(*first_row.shape[:-2], -1, -1)], -2)
    return Block(transition, std**2 * identity[0].diag(), identity[:1])


def _integrate_brownian_motion(steps: Tensor) -> tuple[Tensor, Tensor]:
    ones = torch.ones_like(steps)
    noise = _stack_matrix([[steps**3 / 3, steps**2 / 2], [steps**2 / 2, steps]])
    return _stack_matrix([[ones, steps], [0 * ones, ones]]), noise


def _stack_matrix(rows: list[list[Tensor]]) -> Tensor:
    return torch.cat([torch.cat(row, -1) for row in rows], -2)


def _are_whole(steps: Tensor) -> bool:
    return torch.equal(steps, steps.round())


def _check_unit_steps(steps: Tensor, subject: str) -> None:
    if not torch.equal(steps, torch.ones_like(steps)):
        raise InputError(f"{subject} needs times that are 1 apart; mark the gaps with NaN observations")


BLOCK_BUILDERS: dict[str, Callable[..., Block]] = {
    "local_level": _build_level,
    "local_linear_trend": _build_trend,
    "constant_velocity": _build_velocity,
    "seasonal": _build_seasonal,
    "autoregressive": _build_autoregression,
}
