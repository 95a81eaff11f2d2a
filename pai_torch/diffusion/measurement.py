"""A linear measurement with Gaussian noise."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pai_torch.core.devices import generate_probes
from pai_torch.core.errors import InputError
from pai_torch.core.validation import TensorLike, check_nonnegative, convert_to_tensor
from pai_torch.diffusion.operators.base import OperatorLike
from pai_torch.diffusion.operators.binding import BoundOperator, bind_operator


@dataclass(frozen=True)
class BoundMeasurement:
    """A validated measurement in float64. `y` has shape (num_measurements, *shape), and is 0 where not observed."""

    operator: BoundOperator
    y: Tensor
    noise_std: float
    is_observed: Tensor
    batch_shape: torch.Size
    squared_operator_norm: float

    def check_pixel_range(self) -> None:
        """Raise InputError if y is far from the measurement of every image in [0, 1]."""
        gray = self.y.new_full((1, *self.operator.shapes[0]), 0.5)
        bound = self.squared_operator_norm**0.5 * gray.norm() + 5 * self.noise_std * self.y[0].numel() ** 0.5
        if ((self.y - self.operator.apply(gray)).flatten(1).norm(dim=1) > 1.5 * bound).any():
            raise InputError(f"y must measure an image in [0, 1], but spans {self.y.min():.3g} to {self.y.max():.3g}")


class LinearMeasurement:
    """y = A x + noise_std · ε, with ε standard normal, in the signal's own units: [0, 1] for an image.

    Args:
        operator: A, as a built-in operator, any `LinearOperator`, or a linear function of a batch of signals.
        y: Has the operator's output shape. Further leading axes hold independent measurements. Values that the
            operator does not observe, such as the hole of a mask, are ignored and may be NaN.
        noise_std: One number for all values, in the units of `y`. At 0 the measurement is exact.
    """

    def __init__(self, operator: OperatorLike, y: TensorLike, noise_std: float = 0.0) -> None:
        check_nonnegative(noise_std, "noise_std")
        values = torch.atleast_1d(convert_to_tensor(y, "y"))
        self.operator = operator
        self.y: Tensor = values if values.dtype in (torch.float32, torch.float64) else values.double()
        self.noise_std = float(noise_std)

    def bind(self, signal_shape: torch.Size, device: torch.device) -> BoundMeasurement:
        """Validate the operator and `y` for signals of `signal_shape`, and convert them to float64 on `device`."""
        operator = bind_operator(self.operator, signal_shape, self.y, device)
        shape = operator.shapes[-1]
        if self.y.shape[-len(shape) :] != shape or not self.y.numel():
            raise InputError(
                f"y has shape {tuple(self.y.shape)}, but the operator maps the prior's shape {tuple(signal_shape)} "
                f"to {tuple(shape)}"
            )
        probes = generate_probes((2, *signal_shape), device)
        is_observed = operator.apply(probes).ne(0).any(0)
        if not is_observed.any():
            raise InputError("the operator observes nothing: its output is 0 for every signal")
        y = torch.where(is_observed, self.y.to(device).double().reshape(-1, *shape), 0.0)
        if not y.isfinite().all():
            raise InputError("y contains NaN or infinity at an observed position")
        batch_shape, squared_norm = self.y.shape[: -len(shape)], operator.estimate_squared_norm(device)
        return BoundMeasurement(operator, y, self.noise_std, is_observed, batch_shape, squared_norm)
