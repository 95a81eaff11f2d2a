"""Unconstrained coordinates for a model's parameters. A parameter's name says what values it may take."""

import math
import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.core.validation import TensorLike, convert_to_float64

type Transform = Callable[[Tensor], Tensor]

# A std's coordinate is logarithmic down to this fraction of the first value, and linear below it, so that an optimum
# at zero is an ordinary minimum.
_LINEAR_FRACTION = 1e-3
# The least std, as a fraction of the first value. It bounds the likelihood of a series that has no noise.
_MIN_FRACTION = 1e-8


class ParameterSpace:
    """`origin` is the position of the initial values, and `scale_indices` are its coordinates of stds and variances."""

    def __init__(self, initial_values: Mapping[str, TensorLike]) -> None:
        parts = {name: _build_transform(name, convert_to_float64(x, name)) for name, x in initial_values.items()}
        self._transforms = {name: (start.shape, transform) for name, (start, transform) in parts.items()}
        self.origin = torch.cat(
            [torch.empty(0, dtype=torch.float64), *(start.flatten() for start, _ in parts.values())]
        )
        is_scale = [_is_scale(name) for name, (start, _) in parts.items() for _ in range(start.numel())]
        self.scale_indices = [index for index, flag in enumerate(is_scale) if flag]

    def compute_values(self, position: Tensor) -> dict[str, Tensor]:
        """`position` is (..., size), and the values have its batch axes."""
        pieces = (
            position.split([shape.numel() for shape, _ in self._transforms.values()], -1) if self._transforms else ()
        )
        return {
            name: transform(piece.reshape(position.shape[:-1] + shape))
            for piece, (name, (shape, transform)) in zip(pieces, self._transforms.items(), strict=True)
        }

    def multiply_stds(self, position: Tensor, factor: float) -> Tensor:
        """Return the position at which each std, and the root of each variance, is `factor` times as large."""
        result = position.clone()
        result[self.scale_indices] = (factor * position[self.scale_indices].sinh()).asinh()
        return result

    def compute_log_prior(self, position: Tensor) -> Tensor:
        """Half-Cauchy for a std, with three times its first value as the scale, and uniform for a correlation."""
        is_scale = torch.zeros_like(self.origin, dtype=torch.bool)
        is_scale[self.scale_indices] = True
        half_cauchy = position.cosh().log() - ((_LINEAR_FRACTION * position.sinh() / 3) ** 2).log1p()
        return torch.where(is_scale, half_cauchy, -2 * position.cosh().log()).sum(-1)


def compute_scale_coordinate(fraction: float) -> float:
    """Return the coordinate at which a std is `fraction` of its first value."""
    return math.asinh(fraction / _LINEAR_FRACTION)


def _is_scale(name: str) -> bool:
    return bool(re.search(r"(^|_)(std|variance)(_\d+)?$", name))


def _build_transform(name: str, value: Tensor) -> tuple[Tensor, Transform]:
    if _is_scale(name):
        if not (value > 0).all():
            raise InputError(f"the initial {name} must be positive, got {value.tolist()}")
        power = 0.5 if re.search(r"std(_\d+)?$", name) else 1.0
        start = torch.full_like(value, compute_scale_coordinate(1.0))
        return start, lambda x: value * ((_LINEAR_FRACTION * x.sinh()) ** 2 + _MIN_FRACTION**2) ** power
    if name.endswith("covariance"):
        value = torch.atleast_2d(value)
        if value.shape[-1] != value.shape[-2] or torch.linalg.cholesky_ex(value).info.any():
            raise InputError(f"the initial {name} must be a positive definite matrix")
        root = torch.linalg.cholesky(value)

        def build_covariance(x: Tensor) -> Tensor:
            factor = root @ x.sinh().tril()
            return factor @ factor.mT

        return math.asinh(1) * torch.eye(value.shape[-1]).to(value).expand_as(value), build_covariance
    if name.startswith("autoregressive_coefficients"):
        return _convert_to_partial_correlations(torch.atleast_1d(value), name).atanh(), _build_stationary_coefficients
    return torch.zeros_like(value), lambda x: value + x * value.abs().where(value != 0, 1.0)


def _build_stationary_coefficients(position: Tensor) -> Tensor:
    """The Durbin–Levinson recursion, from partial autocorrelations in (−1, 1)."""
    coefficients = position[..., :0]
    for correlation in ((1 - 1e-7) * position.tanh()).split(1, -1):
        coefficients = torch.cat([coefficients - correlation * coefficients.flip(-1), correlation], -1)
    return coefficients


def _convert_to_partial_correlations(coefficients: Tensor, name: str) -> Tensor:
    if not coefficients.shape[-1]:
        return coefficients
    rest, last = coefficients[..., :-1], coefficients[..., -1:]
    if (last.abs() >= 1).any():
        raise InputError(f"the initial {name} must describe a stationary process")
    return torch.cat([_convert_to_partial_correlations((rest + last * rest.flip(-1)) / (1 - last**2), name), last], -1)
