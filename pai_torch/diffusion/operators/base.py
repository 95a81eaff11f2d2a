"""The interface of a measurement operator."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol, Self, runtime_checkable

import torch
from torch import Tensor


@runtime_checkable
class LinearOperator(Protocol):
    """A linear map A. Both methods take a batch along the first axis.

    An object may omit `apply_adjoint`, and a plain function may stand for `apply`: autograd then supplies the adjoint.
    Before sampling, its linearity and its adjoint are checked on random vectors. It is called on the device of the
    measurement's `y`, and in the dtype of `y` unless it accepts only the other of float32 and float64.
    """

    def apply(self, signals: Tensor) -> Tensor:
        """Return A x."""

    def apply_adjoint(self, measurements: Tensor) -> Tensor:
        """Return Aᵀ y."""


type OperatorLike = LinearOperator | Callable[[Tensor], Tensor]


class Operator(ABC):
    """Base class of the built-in operators, which work in the precision of their input and need no validation."""

    @abstractmethod
    def apply(self, signals: Tensor) -> Tensor:
        """Return A x for each signal along the first axis."""

    @abstractmethod
    def apply_adjoint(self, measurements: Tensor) -> Tensor:
        """Return Aᵀ y for each measurement along the first axis."""

    def to(self, device: torch.device) -> Self:
        """Return a copy with its tensors on `device`."""
        moved = copy.copy(self)
        vars(moved).update({name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)})
        return moved
