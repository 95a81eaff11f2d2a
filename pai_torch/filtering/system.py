"""A model and its data in the one layout that the solvers read, and what the solvers return."""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from pai_torch.core.devices import get_float64_device, resolve_device
from pai_torch.core.errors import InputError
from pai_torch.core.validation import TensorLike
from pai_torch.filtering.arguments import align_steps, broadcast_batch_shapes, convert_sequence, flatten_batch
from pai_torch.filtering.model import LinearGaussianStateSpaceModel

# With fewer covariance entries than this, a GPU spends its time on kernel launches.
_MIN_NUM_GPU_VALUES = 200_000


class System(NamedTuple):
    """Each tensor is (series, time, row, column), with an axis of length 1 where it is shared.

    Means have one column for each right-hand side, and the columns share the covariances. `observations` and
    `offsets` (B u) are zero in the columns that they lack, and `observations` also where `is_observed` is false.
    """

    transition_matrix: Tensor
    transition_covariance: Tensor
    observation_matrix: Tensor
    observation_covariance: Tensor
    initial_means: Tensor
    initial_covariance: Tensor
    observations: Tensor
    is_observed: Tensor
    offsets: Tensor | None


class Moments(NamedTuple):
    means: Tensor
    covariances: Tensor


class Output(IntEnum):
    """The last result that a solver computes. Only the innovations alone are differentiable."""

    INNOVATIONS, FILTERED, SMOOTHED, ADJOINTS = range(4)


class Solution(NamedTuple):
    """`innovations` are whitened, and `log_determinant` is that of the observations' covariance for each series.

    `adjoints` are the gradient and minus the Hessian of the later steps' log-likelihood in each filtered mean.
    """

    innovations: Tensor
    log_determinant: Tensor
    filtered: Moments | None = None
    smoothed: Moments | None = None
    adjoints: Moments | None = None


class Layout(NamedTuple):
    """The batch shape and the device of the caller's observations."""

    batch_shape: tuple[int, ...]
    device: torch.device

    def restore(self, values: Tensor) -> Tensor:
        return values.reshape(self.batch_shape + values.shape[1:]).to(self.device)


def build_system(
    model: LinearGaussianStateSpaceModel,
    observations: TensorLike,
    controls: TensorLike | None,
    device: str | torch.device,
) -> tuple[System, Layout]:
    if not isinstance(model, LinearGaussianStateSpaceModel):
        hint = "; call its build_state_space_model()" if hasattr(model, "build_state_space_model") else ""
        raise InputError(f"model must be a LinearGaussianStateSpaceModel, got {type(model).__name__}{hint}")
    y = convert_sequence(observations, "observations", model.observation_size, allow_missing=True)
    tensors, shapes = model.get_matrices(), {"model": model.batch_shape, "observations": y.shape[:-2]}
    if (controls is None) != (model.control_matrix is None):
        raise InputError("controls and the model's control_matrix must be given together")
    if controls is not None:
        tensors["controls"] = convert_sequence(controls, "controls", tensors["control_matrix"].shape[-1])[..., None]
        shapes["controls"] = tensors["controls"].shape[:-3]
    layout, (num_steps, size) = Layout(broadcast_batch_shapes(shapes), y.device), y.shape[-2:]
    if device == "auto" and math.prod(layout.batch_shape) * num_steps * model.state_size**2 < _MIN_NUM_GPU_VALUES:
        device = y.device
    else:
        device = get_float64_device(resolve_device(device))
    tensors |= {
        "initial_means": model.initial_mean[..., None, :, None],
        "initial_covariance": model.initial_covariance.unsqueeze(-3),
    }
    tensors = {
        name: align_steps(flatten_batch(values.to(device), layout.batch_shape, 3), name, num_steps)
        for name, values in tensors.items()
    }
    y = y.to(device).expand(*layout.batch_shape, num_steps, size).reshape(-1, num_steps, size, 1)
    offsets = None if controls is None else tensors.pop("control_matrix") @ tensors.pop("controls")
    return System(**tensors, observations=y.nan_to_num(), is_observed=y == y, offsets=offsets), layout


def detach_system(system: System) -> System:
    return System(*(x.detach() if x is not None and x.requires_grad else x for x in system))  # type: ignore[arg-type]


def pad_columns(values: Tensor, num_columns: int, axis: int = -1) -> Tensor:
    if not (num_missing := num_columns - values.shape[axis]):
        return values
    return torch.nn.functional.pad(values, (0, 0) * (-1 - axis) + (0, num_missing))


def predict_moments(system: System, filtered: Moments) -> Moments:
    """Return the moments of each state given the observations before it."""
    covariances = system.transition_matrix @ filtered.covariances @ system.transition_matrix.mT
    covariances = (covariances + covariances.mT) / 2 + system.transition_covariance
    covariances.diagonal(0, -2, -1).clamp_(min=0)
    pairs = (system.initial_means, predict_means(system, filtered.means)), (system.initial_covariance, covariances)
    return Moments(*(torch.cat([first.expand_as(later[:, :1]), later[:, :-1]], 1) for first, later in pairs))


def predict_means(system: System, means: Tensor) -> Tensor:
    means = system.transition_matrix @ means
    return means if system.offsets is None else means + pad_columns(system.offsets, means.shape[-1])
