"""State-space models from a user's functions, with additive Gaussian noise."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from pai_torch.core.devices import get_float64_device, resolve_device
from pai_torch.core.errors import InputError, NonFiniteError
from pai_torch.core.validation import TensorLike, check_positive
from pai_torch.filtering.arguments import (
    align_steps,
    broadcast_batch_shapes,
    convert_covariance,
    convert_sequence,
    flatten_batch,
)
from pai_torch.filtering.factors import compute_lower_root, mask_covariance
from pai_torch.filtering.model import convert_initial_mean
from pai_torch.filtering.system import Layout


class NonlinearStateSpaceModel:
    """x[t + 1] = f(x[t]) + N(0, Q), or f(x[t], u[t]) with controls, and y[t] = h(x[t]) + N(0, R), where x[0] ~ N(m, P).

    f and h map one float64 vector to another with torch operations, and `torch.vmap` batches them. The arrays have the
    shapes of those in `LinearGaussianStateSpaceModel`, and P is finite. `angular_states` and `angular_observations`
    are the indices of the entries that repeat after `angle_period`, which is 360 for degrees.
    """

    def __init__(
        self,
        transition_function: Callable[..., Tensor],
        transition_covariance: TensorLike,
        observation_function: Callable[[Tensor], Tensor],
        observation_covariance: TensorLike,
        initial_mean: TensorLike,
        initial_covariance: TensorLike,
        *,
        angular_states: Sequence[int] = (),
        angular_observations: Sequence[int] = (),
        angle_period: float = 2 * math.pi,
    ) -> None:
        self.transition_function, self.observation_function = transition_function, observation_function
        self.initial_mean = convert_initial_mean(initial_mean, None)
        self.state_size = self.initial_mean.shape[-1]
        self.initial_covariance = convert_covariance(initial_covariance, "initial_covariance", self.state_size)
        self.transition_covariance = convert_covariance(transition_covariance, "transition_covariance", self.state_size)
        self.observation_covariance = convert_covariance(observation_covariance, "observation_covariance", None)
        self.observation_size = self.observation_covariance.shape[-1]
        self.angular_states = _check_indices(angular_states, "angular_states", self.state_size)
        self.angular_observations = _check_indices(angular_observations, "angular_observations", self.observation_size)
        check_positive(angle_period, "angle_period")
        self.angle_period = angle_period


class NonlinearSystem:
    """A model and its data with one axis for the series. Points are (series, point, size)."""

    def __init__(
        self,
        model: NonlinearStateSpaceModel,
        observations: TensorLike,
        controls: TensorLike | None,
        device: str | torch.device,
    ) -> None:
        if not isinstance(model, NonlinearStateSpaceModel):
            raise InputError(f"model must be a NonlinearStateSpaceModel, got {type(model).__name__}")
        y = convert_sequence(observations, "observations", model.observation_size, allow_missing=True)
        tensors = {
            "observations": y[..., None],
            "transition_covariance": model.transition_covariance,
            "observation_covariance": model.observation_covariance,
            "initial_mean": model.initial_mean[..., None, None, :],
            "initial_covariance": model.initial_covariance.unsqueeze(-3),
        }
        if controls is not None:
            tensors["controls"] = convert_sequence(controls, "controls", None).unsqueeze(-2)
        self.model, self.num_steps = model, y.shape[-2]
        self.layout = Layout(broadcast_batch_shapes({name: x.shape[:-3] for name, x in tensors.items()}), y.device)
        # The user's functions may hold tensors of their own, so the computation stays with the observations.
        self.device = y.device if device == "auto" else get_float64_device(resolve_device(device))
        tensors = {
            name: align_steps(
                flatten_batch(x.detach().to(self.device), self.layout.batch_shape, 3), name, self.num_steps
            )
            for name, x in tensors.items()
        }
        shape = math.prod(self.layout.batch_shape), self.num_steps, -1, -1
        self._observations = tensors["observations"].expand(shape).mT
        self.is_observed = ~self._observations.isnan()
        self._controls = tensors["controls"].expand(shape) if controls is not None else None
        self.initial_mean = tensors["initial_mean"].expand(shape)[:, 0]
        self.initial_root = compute_lower_root(tensors["initial_covariance"]).expand(shape)[:, 0]
        self.transition_roots = compute_lower_root(tensors["transition_covariance"]).expand(shape)
        self.observation_roots = compute_lower_root(
            mask_covariance(tensors["observation_covariance"], self.is_observed.mT)
        )

    def split_steps(self, num_blocks: int, length: int) -> Self:
        """Return the system whose series are the first `num_blocks` blocks of `length` steps of each series."""
        blocks = copy.copy(self)
        for name in ("_observations", "is_observed", "_controls", "transition_roots", "observation_roots"):
            if (values := getattr(self, name)) is not None:
                setattr(blocks, name, values[:, : num_blocks * length].reshape(-1, length, *values.shape[2:]))
        return blocks

    def propagate(self, states: Tensor, step: int) -> Tensor:
        controls = () if self._controls is None else (self._controls[:, step].expand(*states.shape[:2], -1),)
        return self._call("transition_function", self.model.state_size, step, states, *controls)

    def observe(self, states: Tensor, step: int) -> Tensor:
        return self._call("observation_function", self.model.observation_size, step, states)

    def wrap_states(self, values: Tensor) -> Tensor:
        return self._wrap(values, self.model.angular_states)

    def wrap_observations(self, values: Tensor) -> Tensor:
        return self._wrap(values, self.model.angular_observations)

    def whiten_residuals(self, predictions: Tensor, root: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """Return `root`⁻¹ (y − `predictions`), and the (series, point) log densities of the observed entries."""
        is_observed = self.is_observed[:, step]
        residuals = self.wrap_observations(self._observations[:, step] - predictions).where(is_observed, 0.0)
        whitened = torch.linalg.solve_triangular(root.mT, residuals, upper=True, left=False)
        log_scale = (math.sqrt(2 * math.pi) * root.diagonal(0, -2, -1).abs()).log()[:, None] * is_observed
        return whitened, -(whitened.square() / 2 + log_scale).sum(-1)

    def _wrap(self, values: Tensor, indices: list[int]) -> Tensor:
        if indices:
            values = values.clone()
            values[..., indices] -= self.model.angle_period * (values[..., indices] / self.model.angle_period).round()
        return values

    def _call(self, name: str, size: int, step: int, *arguments: Tensor) -> Tensor:
        try:
            values = torch.vmap(getattr(self.model, name))(*(x.flatten(0, 1).clone() for x in arguments))
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{name} must take a float64 state{' and a control' * (len(arguments) - 1)}, and return a tensor by "
                f"torch operations with no branch on values: {str(error)[:300]}"
            ) from error
        if not isinstance(values, Tensor) or values[0].numel() != size:
            actual = tuple(values.shape[1:]) if isinstance(values, Tensor) else type(values).__name__
            raise InputError(f"{name} must return a tensor of shape ({size},), got {actual}")
        if not math.isfinite(values.detach().sum()):
            raise NonFiniteError(f"{name} returned NaN or infinity at step {step}")
        return values.double().reshape(*arguments[0].shape[:2], size)


def _check_indices(indices: Sequence[int], name: str, size: int) -> list[int]:
    if not set(indices) <= set(range(size)):
        raise InputError(f"{name} must have indices from 0 to {size - 1}, got {list(indices)}")
    return list(indices)
