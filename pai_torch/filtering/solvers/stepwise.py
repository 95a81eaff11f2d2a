"""The solver for short series and large states: three BLAS and LAPACK calls a step, and the rest for all steps at once.

Each step factors the joint covariance of (y[t], x[t]) given the past as [[S, 0], [K, L]]. S whitens the innovation,
K S⁻¹ is the gain, and L Lᵀ is the filtered covariance. The means then solve one banded triangular system.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg.blas import dgemm, dsyrk
from scipy.linalg.lapack import dpotrf, dtbtrs

from pai_torch.filtering.system import Moments, Output, Solution, System

type Array = NDArray[Any]

# A smaller pivot has lost over 7 digits of its variance to cancellation.
_MIN_RELATIVE_PIVOT = 3e-4


def solve_stepwise(system: System, output: Output) -> Solution | None:
    """Return None if a filtered covariance is singular or nearly so."""
    arrays = [None if x is None else x.numpy(force=True) for x in system]
    results = []
    for index in range(len(system.observations)):
        with np.errstate(all="ignore"):
            result = _solve_series(output, *(None if x is None else x[index % len(x)] for x in arrays))
        if result is None:
            return None
        results.append(result)
    tensors = [torch.from_numpy(np.stack(x) if len(x) > 1 else x[0][None]) for x in zip(*results, strict=True)]
    moments = [Moments(*tensors[i : i + 2]) for i in range(2, len(tensors), 2)]
    if output == Output.ADJOINTS:
        return Solution(tensors[0], tensors[1], filtered=moments[0], adjoints=moments[1])
    return Solution(tensors[0], tensors[1], *moments)


def _solve_series(output: Output, *arrays: Any) -> list[Array] | None:
    transition, noise, design, observation_noise, initial_means, initial_covariance, y, is_observed, offsets = arrays
    (num_steps, size, num_data_columns), (_, state_size, num_columns) = y.shape, initial_means.shape
    transition, noise = _delay(transition, 0.0, num_steps), _delay(noise, initial_covariance[0], num_steps)
    inputs = np.zeros((num_steps, state_size, num_columns))
    inputs[0] = initial_means[0]
    if offsets is not None:
        inputs[1:, :, : offsets.shape[-1]] = offsets[: num_steps - 1]

    joint_design = np.empty((num_steps, size + state_size, state_size))
    joint_design[:, :size], joint_design[:, size:] = design * is_observed, np.eye(state_size)
    factors = joint_design @ noise @ np.ascontiguousarray(joint_design.mT)
    factors[:, :size, :size] += np.where(is_observed & is_observed.mT, observation_noise, np.eye(size))
    joint_transition, roots = joint_design @ transition, factors[:, size:, size:]
    root = np.zeros((state_size, state_size))
    for matrix, factor, next_root in zip(joint_transition, factors.mT, roots, strict=True):
        # The Fortran routines see the transposes, and write in place.
        dpotrf(dsyrk(1.0, matrix.dot(root).T, 1.0, factor, 1, 0, 1), 0, 1, 1)
        root = next_root
    pivots = factors.diagonal(0, 1, 2)
    if not (pivots > _MIN_RELATIVE_PIVOT * np.sqrt(np.einsum("tij,tij->ti", factors, factors))).all():
        return None

    # Each row is [H F | y − H u], whitened.
    rows = np.concatenate([joint_transition[:, :size], -(joint_design[:, :size] @ inputs)], 2)
    rows[:, :, state_size : state_size + num_data_columns] += y
    rows = rows / factors[:, :1, :1] if size == 1 else np.linalg.solve(factors[:, :size, :size], rows)
    corrections = factors[:, size:, :size] @ rows
    closed_loop = transition - corrections[..., :state_size]
    band = _build_band(closed_loop)
    means = _solve_band(band, inputs + corrections[..., state_size:], "N")
    rows[1:, :, state_size:] -= rows[1:, :, :state_size] @ means[:-1]
    results = [rows[..., state_size:], 2 * np.log(pivots[:, :size]).sum()]
    if output >= Output.FILTERED:
        covariances = roots @ np.ascontiguousarray(roots.mT)
        results += [means, covariances]
    if output >= Output.SMOOTHED:
        # The Bryson–Frazier recursion: minus the Hessian, and the gradient, of the later steps' log-likelihood.
        terms = np.zeros((num_steps, state_size, state_size + num_columns))
        np.matmul(rows[1:, :, :state_size].mT, rows[1:], out=terms[:-1])
        scores = _solve_band(band, terms[..., state_size:], "T")
        information = np.ascontiguousarray(terms[..., :state_size])
        later = information[-1]
        for matrix, current in zip(closed_loop.mT[:0:-1], information.mT[-2::-1], strict=True):
            later = dgemm(1.0, matrix.dot(later).T, matrix, 1.0, current, 1, 1, 1)
        if output == Output.ADJOINTS:
            return [*results, scores, information]
        smoothed = covariances - covariances @ information @ covariances
        results += [means + covariances @ scores, (smoothed + smoothed.mT) / 2]
    return results


def _delay(matrices: Array, first: Array | float, num_steps: int) -> Array:
    """Return the matrices of the transition into each step."""
    delayed = np.empty((num_steps, *matrices.shape[1:]))
    delayed[0], delayed[1:] = first, matrices[: num_steps - 1]
    return delayed


def _build_band(matrices: Array) -> Array:
    """Return LAPACK's band storage of the system x[t] − matrices[t] x[t − 1] = b[t]."""
    num_steps, size, _ = matrices.shape
    band = np.zeros((num_steps, 2 * size * size))
    # Entry (i, j) of a block is in column j, at size + i − j below the diagonal.
    band[:-1, size:].reshape(-1, size, 2 * size - 1)[..., :size] = -matrices[1:].mT
    return band.reshape(-1, 2 * size).T


def _solve_band(band: Array, values: Array, transpose: str) -> Array:
    solution = dtbtrs(band, values.reshape(band.shape[1], -1), "L", transpose, "U")[0]
    return np.ascontiguousarray(solution).reshape(values.shape)
