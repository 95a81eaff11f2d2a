"""The linear Gaussian state-space model."""

from typing import Any, Self

import torch
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.core.validation import TensorLike
from pai_torch.filtering.arguments import (
    broadcast_batch_shapes,
    can_inspect_values,
    convert_array,
    convert_covariance,
    convert_matrix,
)

MATRIX_NAMES = "transition_matrix", "transition_covariance", "observation_matrix", "observation_covariance"


class LinearGaussianStateSpaceModel:
    """x[t + 1] = F x[t] + B u[t] + N(0, Q) and y[t] = H x[t] + N(0, R), where x[0] ~ N(m, P).

    F, Q, H, R and B are each one matrix, or (..., time, row, column), where a time axis of length 1 is constant.
    m is (..., state) and P is (..., state, state). Leading axes broadcast against those of the observations.

    `initial_mean` defaults to zero. Infinity on the diagonal of `initial_covariance` gives that state a flat prior
    (an exact diffuse start), and None gives one to every state. `check_transition_covariance=False` saves a
    factorization of each step's Q, for a caller whose formulas make it positive semi-definite.
    """

    def __init__(
        self,
        transition_matrix: TensorLike,
        transition_covariance: TensorLike,
        observation_matrix: TensorLike,
        observation_covariance: TensorLike,
        initial_mean: TensorLike | None = None,
        initial_covariance: TensorLike | None = None,
        control_matrix: TensorLike | None = None,
        *,
        check_transition_covariance: bool = True,
    ) -> None:
        self.transition_matrix = convert_matrix(transition_matrix, "transition_matrix", None, None)
        self.state_size = size = self.transition_matrix.shape[-1]
        if self.transition_matrix.shape[-2] != size:
            raise InputError(f"transition_matrix must be square, got shape {tuple(self.transition_matrix.shape)}")
        self.transition_covariance = (
            convert_covariance(transition_covariance, "transition_covariance", size)
            if check_transition_covariance
            else convert_matrix(transition_covariance, "transition_covariance", size, size)
        )
        self.observation_matrix = convert_matrix(observation_matrix, "observation_matrix", None, size)
        self.observation_size = self.observation_matrix.shape[-2]
        self.observation_covariance = convert_covariance(
            observation_covariance, "observation_covariance", self.observation_size
        )
        self.initial_mean = convert_initial_mean([0.0] * size if initial_mean is None else initial_mean, size)
        self.initial_covariance = _convert_initial_covariance(initial_covariance, size)
        self.control_matrix = (
            None if control_matrix is None else convert_matrix(control_matrix, "control_matrix", size, None)
        )
        shapes = {name: matrix.shape[:-3] for name, matrix in self.get_matrices().items()}
        shapes |= {
            "initial_mean": self.initial_mean.shape[:-1],
            "initial_covariance": self.initial_covariance.shape[:-2],
        }
        self.batch_shape = broadcast_batch_shapes(shapes)

    def get_matrices(self) -> dict[str, Tensor]:
        """Return the matrices that may vary with time."""
        names = MATRIX_NAMES if self.control_matrix is None else (*MATRIX_NAMES, "control_matrix")
        return {name: getattr(self, name) for name in names}

    def build_distribution(self, num_steps: int, controls: TensorLike | None = None) -> Any:
        """Return the Pyro distribution of (num_steps, observation_size) observations, with the states summed out."""
        from pai_torch.filtering.distribution import StateSpaceDistribution

        return StateSpaceDistribution(self, num_steps, controls)

    def export_state(self) -> dict[str, Any]:
        return self.get_matrices() | {"initial_mean": self.initial_mean, "initial_covariance": self.initial_covariance}

    @classmethod
    def from_state(cls, state: dict[str, Any], user_objects: dict[str, Any]) -> Self:
        return cls(**state)


def convert_initial_mean(values: TensorLike, size: int | None) -> Tensor:
    mean = convert_array(values, "initial_mean")
    if size not in (None, mean.shape[-1] if mean.ndim else 1):
        raise InputError(f"initial_mean must have shape (..., {size}), got {tuple(mean.shape)}")
    matrix = convert_matrix(mean, "initial_mean", None, size)
    return matrix if mean.ndim > 1 else matrix[0]


def split_diffuse_part(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the covariance with zeros for the states that have a flat prior, and the mask of those states."""
    is_diffuse = covariance.diagonal(0, -2, -1).isposinf()
    is_unused = (is_diffuse[..., None] | is_diffuse[..., None, :]) & covariance.isfinite()
    return covariance.masked_fill(is_unused | is_diffuse.diag_embed(), 0.0), is_diffuse


def _convert_initial_covariance(values: TensorLike | None, size: int) -> Tensor:
    if values is None:
        return torch.full((size,), torch.inf, dtype=torch.float64).diag()
    covariance = convert_array(values, "initial_covariance")
    if can_inspect_values() and covariance.numel() and covariance.numpy(force=True).max() < torch.inf:
        return convert_covariance(covariance, "initial_covariance", size)
    if (covariance := torch.atleast_2d(covariance)).shape[-2:] != (size, size):
        raise InputError(f"initial_covariance must have shape (..., {size}, {size}), got {tuple(covariance.shape)}")
    finite_part, is_diffuse = split_diffuse_part(covariance)
    return convert_covariance(finite_part, "initial_covariance", size).masked_fill(is_diffuse.diag_embed(), torch.inf)
