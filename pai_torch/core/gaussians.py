"""Factorizations of dense float64 covariance matrices."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from scipy.linalg import lapack
from threadpoolctl import ThreadpoolController
from torch import Tensor

from pai_torch.core.errors import InputError, NumericalError

_RELATIVE_JITTERS = (0.0, 1e-14, 1e-12, 1e-10, 1e-8, 1e-6)
# After a call, SciPy's idle BLAS threads spin and compete with torch's. Only a larger matrix repays that.
_MIN_THREADED_SIZE = 1500


def compute_cholesky(covariance: Tensor) -> Tensor:
    """Return the lower factor from the lower triangle, with the least jitter that makes the matrix definite."""
    scale = float(covariance.diagonal().abs().mean()) or 1e-100
    factor = torch.empty_like(covariance, memory_format=torch.contiguous_format)
    for jitter in _RELATIVE_JITTERS:
        factor.copy_(covariance).diagonal().add_(jitter * scale)
        if factor.is_cpu:
            # On AMD processors, SciPy's LAPACK is about twice as fast as torch's. It sees the transpose, in place.
            with _limit_blas_threads(len(factor)):
                status = lapack.dpotrf(factor.numpy().T, overwrite_a=True)[1]
        else:
            factor, status = torch.linalg.cholesky_ex(factor)
        if not status and factor.diagonal().isfinite().all():
            return factor
    raise NumericalError("the covariance matrix is not finite and positive semi-definite")


def invert_from_cholesky(factor: Tensor) -> Tensor:
    """Return the lower triangle of (L Lᵀ)⁻¹, with zeros above it. `factor` may be overwritten."""
    if not factor.is_cpu:
        return torch.cholesky_inverse(factor).tril_()
    with _limit_blas_threads(len(factor)):
        return torch.from_numpy(lapack.dpotri(factor.numpy().T, overwrite_c=True)[0].T)


def solve_lower(factor: Tensor, values: Tensor, *, transpose: bool = False) -> Tensor:
    """Return L⁻¹ `values`, or L⁻ᵀ `values`, for a vector or a matrix."""
    matrix = factor.mT if transpose else factor
    solution: Tensor = torch.linalg.solve_triangular(matrix, values.reshape(len(values), -1), upper=transpose)
    return solution.reshape(values.shape)


def compute_covariance_root(covariance: Tensor, name: str) -> Tensor:
    """Return S with S Sᵀ = `covariance`, which may be singular and may mix very different scales."""
    scales = covariance.diagonal(dim1=-2, dim2=-1).abs().sqrt()
    scales = scales.where(scales > 0, 1.0)[..., None]
    correlations = covariance / scales / scales.mT
    eigenvalues, eigenvectors = torch.linalg.eigh(correlations)
    if not torch.allclose(correlations, correlations.mT, rtol=0, atol=1e-6) or eigenvalues.min() < -1e-6:
        raise InputError(f"{name} must be symmetric and positive semi-definite")
    root: Tensor = scales * eigenvectors * eigenvalues.clamp(min=0).sqrt()[..., None, :]
    return root


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openblas")


def _limit_blas_threads(size: int) -> AbstractContextManager[Any]:
    return _get_blas_controller().limit(limits=1) if size < _MIN_THREADED_SIZE else nullcontext()
